"""jax's default device and precision, which belong to a thread."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from gradient_accumulator._backends.devices import Context, Devices


class JaxDevices(Devices):
    general_errors = (RuntimeError, ValueError)

    def has_own_memory(self) -> bool:
        # A Mac's GPU shares the host's memory.
        return _default_platform() != "cpu" and sys.platform != "darwin"

    def fuses_attention(self, dtype: str) -> bool:
        return "16" in dtype and self.has_own_memory()

    def free_memory(self) -> int:
        # A tensor may lie on any of the devices, or have a copy on each.
        devices = jax.local_devices(backend=_default_platform())
        stats = [device.memory_stats() or {} for device in devices]
        free = (x.get("bytes_limit", 0) - x.get("bytes_in_use", 0) for x in stats)
        return max(0, int(min(free)))

    def full_precision(self) -> Any:
        return jax.default_matmul_precision("highest")

    def _framework_scopes(self) -> list[Callable[[], Context]]:
        options = (jax.default_device, jax.default_matmul_precision, jax.enable_x64)
        return [functools.partial(option, option.value) for option in options]


def _default_platform() -> str:
    # The setting holds a device, a platform's name, or None.
    device = jax.default_device.value
    return str(getattr(device, "platform", device) or jax.default_backend())
