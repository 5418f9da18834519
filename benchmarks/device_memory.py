"""Measures and caps the memory of the device that Keras computes on."""

import importlib
import os
import platform
from collections.abc import Callable

import keras
import psutil

from benchmarks import common

MB = 2**20
framework = importlib.import_module(common.BACKEND)


class Host:
    """A CPU. Only Linux enforces a cap on a process's memory."""

    def name(self) -> str:
        return f"CPU, {platform.machine()}"

    def total(self) -> float | None:
        """In MB, what `cap` takes a share of; None if there can be no cap."""
        return psutil.virtual_memory().total / MB if psutil.LINUX else None

    def peak(self, run: Callable[[], float]) -> float:
        """By how many MB `run()` raises the memory in use."""
        if psutil.LINUX:
            return common.peak_growth(run)[0]
        process = psutil.Process()
        before = process.memory_info().rss
        run()
        if psutil.WINDOWS:
            return (process.memory_info().peak_wset - before) / MB
        resource = importlib.import_module("resource")
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / MB

    def cap(self, room: float, total: float) -> None:
        """Has allocations fail beyond `room` MB. Nothing may have run on the device."""
        # Threads and compilers take their memory on first use, and abort if they can't.
        warm = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
        warm.compile("sgd", "mse")
        warm.train_on_batch(*[common.normal(2, 4)] * 2)
        resource = importlib.import_module("resource")
        limit = int((common.megabytes("VmData") + room) * MB)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


class TensorflowCpu(Host):
    def total(self) -> float:
        # TensorFlow's caps are given in MB, so no total is needed.
        return 0

    def cap(self, room: float, total: float) -> None:
        # At the system's limit, TensorFlow's kernels abort the process. This has it use
        # the allocator that it has for GPUs, which raises at a limit of its own.
        os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
        os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"] = str(int(room))


class TensorflowGpu(TensorflowCpu):
    def name(self) -> str:
        gpu = framework.config.list_physical_devices("GPU")[0]
        details = framework.config.experimental.get_device_details(gpu)
        return str(details.get("device_name", gpu.name))

    def peak(self, run: Callable[[], float]) -> float:
        config = framework.config.experimental
        config.reset_memory_stats("GPU:0")
        before = config.get_memory_info("GPU:0")["current"]
        run()
        return (config.get_memory_info("GPU:0")["peak"] - before) / MB

    def cap(self, room: float, total: float) -> None:
        config = framework.config
        limited = [config.LogicalDeviceConfiguration(memory_limit=int(room))]
        config.set_logical_device_configuration(
            config.list_physical_devices("GPU")[0], limited
        )


class JaxGpu(Host):
    # The share of a GPU that jax takes for its allocator.
    SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"

    def name(self) -> str:
        return str(framework.devices()[0].device_kind)

    def _stat(self, name: str) -> float:
        return framework.devices()[0].memory_stats()[name] / MB

    def total(self) -> float | None:
        if framework.default_backend() != "gpu":
            return None
        return self._stat("bytes_limit") / float(os.environ.get(self.SHARE, 0.75))

    def peak(self, run: Callable[[], float]) -> float:
        before = self._stat("bytes_in_use")
        run()
        return self._stat("peak_bytes_in_use") - before

    def cap(self, room: float, total: float) -> None:
        os.environ[self.SHARE] = f"{room / total:.6f}"


class TorchGpu(Host):
    """CUDA or XPU."""

    def __init__(self) -> None:
        self._module = framework.get_device_module(keras.ops.zeros(()).device)

    def name(self) -> str:
        return str(self._module.get_device_name())

    def total(self) -> float:
        return self._module.get_device_properties(0).total_memory / MB

    def peak(self, run: Callable[[], float]) -> float:
        self._module.reset_peak_memory_stats()
        before = self._module.memory_allocated()
        run()
        return (self._module.max_memory_allocated() - before) / MB

    def cap(self, room: float, total: float) -> None:
        self._module.set_per_process_memory_fraction(room / total)


class TorchMps(TorchGpu):
    def name(self) -> str:
        return "MPS"

    def total(self) -> float:
        return self._module.recommended_max_memory() / MB

    def peak(self, run: Callable[[], float]) -> float:
        # The allocator keeps what it has taken from the driver, so that is its peak.
        before = self._module.driver_allocated_memory()
        run()
        return (self._module.driver_allocated_memory() - before) / MB


def kind() -> str:
    """The name of the class above that suits the device. It may start the device."""
    if common.BACKEND == "tensorflow":
        has_gpu = framework.config.list_physical_devices("GPU")
        return "TensorflowGpu" if has_gpu else "TensorflowCpu"
    if common.BACKEND == "jax":
        return "Host" if framework.default_backend() == "cpu" else "JaxGpu"
    by_type = {"cpu": "Host", "mps": "TorchMps"}
    return by_type.get(keras.ops.zeros(()).device.type, "TorchGpu")


def device(name: str | None = None) -> Host:
    """Given the `kind`, this starts no device, which then can still be capped."""
    return globals()[name or kind()]()
