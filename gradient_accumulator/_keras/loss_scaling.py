"""Keeps loss scaling inside an optimizer wrapper.

Scaling around an accumulator would drop single micro-batches on overflow, and shift
every later window. Under mixed_float16, `compile` puts a `LossScaleOptimizer`
around any optimizer that isn't one. So a wrapper is one by type, and holds the
real one.
"""

import contextlib
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from gradient_accumulator._keras import frames
from gradient_accumulator._keras.guards import changed, private
from gradient_accumulator._keras.optimizers import stack


class ScaledInside(LossScaleOptimizer):
    """An optimizer that `compile` takes for a loss scaler."""

    def _add_loss_scaling(self) -> None:
        raise NotImplementedError

    def __bool__(self) -> bool:
        # This is all that `compile` asks of an optimizer that it is about to scale.
        call = next((c for c in frames.running("compile") if c.is_keras), None)
        if (
            call
            and call.get("optimizer") is self
            and call.get("auto_scale_loss")
            and call.get("self").dtype_policy.name == "mixed_float16"
        ):
            self._add_loss_scaling()
        return True


class _Asked(BaseException):
    """Ends `compile` before it creates any variable."""


class _Probe(ScaledInside):
    def _add_loss_scaling(self) -> None:
        raise _Asked


def check_compile_asks() -> None:
    """Raises unless `compile` still tells a wrapper when it needs loss scaling."""
    with contextlib.suppress(_Asked):
        model = keras.Model(name="probe", dtype="mixed_float16")
        model.compile(object.__new__(_Probe))
        raise changed("its `compile` decides on loss scaling in another way")


def loss_scaler(optimizer: Any) -> Any:
    """The dynamic loss scaler in the stack, or None."""
    return next(filter(_is_scaler, stack(optimizer)), None)


def _is_scaler(optimizer: Any) -> bool:
    is_wrapper = isinstance(optimizer, ScaledInside)
    return isinstance(optimizer, LossScaleOptimizer) and not is_wrapper


def scaler_around(inner: Any) -> Any:
    """The loss scaler, if any, that is being made or built around `inner`."""
    outers = (call.get("self") for call in frames.running("__init__", "build"))
    holding = (x for x in outers if _is_scaler(x) and any(o is inner for o in stack(x)))
    return next(holding, None)


def report_overflow(scaler: Any) -> None:
    """Halves the scale, as a gradient that isn't finite would."""
    private(scaler, "_stateful_handle_non_finite_grads")()
