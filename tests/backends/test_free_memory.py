"""What each framework says of its device's memory, with stand-ins for the devices."""

import types

import pytest

from gradient_accumulator._backends import backend
from tests.shared.oracle import only_on
from tests.shared.trainers import framework


def test_a_cpu_has_no_memory_of_its_own(on_cpu):
    assert not backend.devices.has_own_memory()
    assert backend.devices.free_memory() == 0


@only_on("tensorflow", because="it is about TensorFlow's devices")
@pytest.mark.parametrize(("system", "has_own"), [("linux", True), ("darwin", False)])
def test_tensorflow_cannot_say_what_is_free(system, has_own, monkeypatch):
    tensor = types.SimpleNamespace(backing_device="/job:localhost/device:GPU:0")
    with monkeypatch.context() as patch:
        patch.setattr(framework, "identity", lambda _: tensor)
        patch.setattr("sys.platform", system)
        answers = backend.devices.has_own_memory(), backend.devices.free_memory()
    assert answers == (has_own, 0)


@only_on("jax", because="it is about jax's devices")
@pytest.mark.parametrize(
    ("second", "free"),
    [
        ({"bytes_limit": 90, "bytes_in_use": 70}, 20),
        ({"bytes_in_use": 5}, 0),
        (None, 0),
    ],
)
def test_jax_counts_its_fullest_device(second, free, monkeypatch):
    stats = [{"bytes_limit": 90, "bytes_in_use": 10}, second]
    devices = [types.SimpleNamespace(memory_stats=lambda x=x: x) for x in stats]
    monkeypatch.setattr(framework, "default_backend", lambda: "gpu")
    monkeypatch.setattr(framework, "local_devices", lambda backend: devices)
    monkeypatch.setattr("sys.platform", "linux")
    assert backend.devices.has_own_memory()
    assert backend.devices.free_memory() == free
    with framework.default_device("cpu"):
        assert not backend.devices.has_own_memory()


def compute_on(kind, monkeypatch, **functions):
    tensor = types.SimpleNamespace(device=framework.device(kind))
    monkeypatch.setattr("keras.ops.zeros", lambda _: tensor)
    for name, result in functions.items():
        monkeypatch.setattr(getattr(framework, kind), name, lambda _, x=result: x)


@only_on("torch", because="it is about torch's devices")
@pytest.mark.parametrize("kind", ["cuda", "xpu"])
@pytest.mark.parametrize(("fraction", "free"), [(1.0, 60), (0.25, 15), (0.05, 0)])
def test_torch_counts_its_cache_and_its_cap(kind, fraction, free, monkeypatch):
    sizes = {"mem_get_info": (40, 100), "memory_reserved": 30, "memory_allocated": 10}
    compute_on(kind, monkeypatch, get_per_process_memory_fraction=fraction, **sizes)
    assert backend.devices.free_memory() == free


@only_on("torch", because="it is about torch's devices")
def test_a_driver_that_cannot_say_has_nothing_free(monkeypatch):
    def refuse(_):
        raise RuntimeError("The device doesn't support querying its free memory.")

    compute_on("xpu", monkeypatch)
    monkeypatch.setattr(framework.xpu, "mem_get_info", refuse)
    assert backend.devices.free_memory() == 0


@only_on("torch", because="it is about torch's devices")
@pytest.mark.parametrize(
    ("kind", "properties", "has_own"),
    [
        ("cuda", {"is_integrated": 0}, True),
        ("cuda", {"is_integrated": 1}, False),
        ("xpu", {"is_integrated_gpu": True}, False),
        ("mps", None, False),
    ],
)
def test_torch_knows_unified_memory(kind, properties, has_own, monkeypatch):
    compute_on(kind, monkeypatch)
    if properties:
        properties = types.SimpleNamespace(**properties)
        compute_on(kind, monkeypatch, get_device_properties=properties)
    assert backend.devices.has_own_memory() == has_own
