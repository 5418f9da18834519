"""torch's CPU and its accelerator, which may be CUDA, MPS, XPU or a plugin's."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil
import torch
from keras import ops

from gradient_accumulator._backends.devices import Context, Devices
from gradient_accumulator._backends.torch.assertions import RaisingOnHost
from gradient_accumulator._kernel import Tensor


class TorchDevices(Devices):
    memory_errors = (torch.OutOfMemoryError,)
    general_errors = (RuntimeError,)

    def has_own_memory(self) -> bool:
        device = ops.zeros(()).device
        if device.type not in ("cuda", "xpu"):
            return device.type not in ("cpu", "mps", "meta")
        # A GPU on the processor's own chip, such as a Jetson's, shares the host's.
        properties = torch.get_device_module(device).get_device_properties(device)
        flags = ("is_integrated", "is_integrated_gpu")
        return not any(getattr(properties, flag, False) for flag in flags)

    def fuses_attention(self, dtype: str) -> bool:
        return True

    def free_memory(self) -> int:
        device = ops.zeros(()).device
        if device.type not in ("cuda", "xpu"):
            return 0
        module = torch.get_device_module(device)
        try:
            free, total = module.mem_get_info(device)
        except RuntimeError:  # Some of Intel's GPUs can't say.
            return 0
        # torch keeps the blocks that it has freed, and the driver counts them as used.
        limit = free + module.memory_reserved(device)
        if fraction := getattr(module, "get_per_process_memory_fraction", None):
            limit = min(limit, fraction(device) * total)
        return max(0, int(limit - module.memory_allocated(device)))

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        root = torch.backends
        cudnn, mkldnn = root.cudnn, root.mkldnn
        # A switch that was never set follows the one above it, so those come first.
        switches = [root, cudnn, mkldnn, root.cuda.matmul, cudnn.conv, cudnn.rnn]
        switches += [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
        with contextlib.ExitStack() as stack:
            stack.callback(_set, switches, [x.fp32_precision for x in switches])
            # torch has two older settings too, and raises when one is read that
            # disagrees with the switches. So those that agree now are kept agreeing.
            with contextlib.suppress(RuntimeError):
                if (before := torch.get_float32_matmul_precision()) != "highest":
                    stack.callback(torch.set_float32_matmul_precision, before)
                    torch.set_float32_matmul_precision("highest")
            with contextlib.suppress(RuntimeError):
                if cudnn.allow_tf32:
                    stack.callback(setattr, cudnn, "allow_tf32", True)
                    cudnn.allow_tf32 = False
            _set(switches, ["ieee"] * len(switches))
            yield

    def raising_on_host(self) -> Any:
        asserts = _accelerator() in ("cuda", "xpu")
        return RaisingOnHost() if asserts else contextlib.nullcontext()

    def is_autocasting(self) -> bool:
        return bool(autocasts())

    def allows_background_copy(self, value: Tensor) -> bool:
        # Two threads that use MPS at once can abort the process, and on a CPU there is
        # nothing to copy. So only the devices that are known to allow it are listed.
        return bool(value.is_cuda or value.is_xpu)

    def needs_every_core(self) -> bool:
        # An operation is divided equally among the threads, and waits for the last.
        return bool(torch.get_num_threads() >= psutil.cpu_count())

    def _framework_scopes(self) -> list[Callable[[], Context]]:
        scopes = autocasts()
        if (default := torch.get_default_device()).type != "cpu":
            scopes.append(lambda: default)
        # MPS has one device and one stream, and so no functions to choose them.
        module: Any = getattr(torch, ops.zeros(()).device.type, None)
        if hasattr(module, "set_device"):
            current = module.current_device(), module.current_stream()
            scopes.append(functools.partial(_on_stream, module, *current))
        return scopes


def _set(switches: Sequence[Any], precisions: Sequence[str]) -> None:
    for switch, precision in zip(switches, precisions, strict=True):
        if switch.fp32_precision != precision:
            switch.fp32_precision = precision


def _on_stream(module: Any, device: Any, stream: Any) -> Any:
    module.set_device(device)
    return module.stream(stream)


def _accelerator() -> str | None:
    """The accelerator's type, if it is in use. Starting it would take its memory."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return None
    # MPS needs no start, and has no function to ask.
    is_started = getattr(torch.get_device_module(device), "is_initialized", None)
    return device.type if is_started is None or is_started() else None


def autocasts() -> list[Callable[[], Context]]:
    """For each `torch.autocast` that is open, a function that makes it again."""
    kinds = filter(torch.is_autocast_enabled, filter(None, ("cpu", _accelerator())))
    # A cached cast of a weight would belong to the graph of an earlier run.
    uncached = functools.partial(torch.autocast, cache_enabled=False)
    return [functools.partial(uncached, x, torch.get_autocast_dtype(x)) for x in kinds]


def rng_states() -> list[Tensor]:
    """The state of the CPU's generator, and of each of the accelerator's."""
    states = [torch.get_rng_state()]
    if kind := _accelerator():
        module = torch.get_device_module(kind)
        states += map(module.get_rng_state, range(module.device_count()))
    return states


def set_rng_states(states: Sequence[Tensor]) -> None:
    """Undoes the draws since `rng_states` gave these."""
    torch.set_rng_state(states[0])
    for index, state in enumerate(states[1:]):
        torch.get_device_module(_accelerator()).set_rng_state(state, index)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Has all generators draw from this seed, and puts their states back afterwards."""
    kind = _accelerator()
    module = torch.get_device_module(kind or "cpu")
    indices = range(module.device_count() if kind else 0)
    with torch.random.fork_rng(indices, device_type=kind or "cpu"):
        # `torch.manual_seed` would also leave the seed for a device that starts later.
        torch.default_generator.manual_seed(seed)
        if kind:
            getattr(module, "manual_seed_all", module.manual_seed)(seed)
        yield
