"""jax's default device and precision, which belong to a thread."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from gradient_accumulator._backends.devices import Context, Devices


class JaxDevices(Devices):
    general_errors = (RuntimeError, ValueError)

    def full_precision(self) -> Any:
        return jax.default_matmul_precision("highest")

    def _framework_scopes(self) -> list[Callable[[], Context]]:
        options = (jax.default_device, jax.default_matmul_precision, jax.enable_x64)
        return [functools.partial(option, option.value) for option in options]
