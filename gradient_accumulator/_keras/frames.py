"""Finds running methods on the call stack, where Keras passes no word of them."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from gradient_accumulator._keras.guards import changed
from gradient_accumulator._registry import PACKAGE


class Caller(NamedTuple):
    """A method that is running."""

    name: str
    # Whether it is Keras's own method, and not a subclass's.
    is_keras: bool
    frame: FrameType

    def get(self, name: str) -> Any:
        """A local variable. Keras's own method must have it; a subclass's may not."""
        variables = self.frame.f_locals
        if name not in variables and self.is_keras:
            raise changed(f"its `{self.name}` has no variable `{name}`")
        return variables.get(name)


def running(*names: str) -> Iterator[Caller]:
    """The running methods that have one of these names, innermost first."""
    return (x for x in _calls(names) if x.frame.f_code.co_varnames[:1] == ("self",))


def callers(*names: str) -> Iterator[str]:
    """Which of Keras's functions with these names are running, innermost first."""
    return (call.name for call in _calls(names) if call.is_keras)


def running_fit() -> Caller | None:
    """The innermost call of Keras's own `fit`."""
    return next((call for call in running("fit") if call.is_keras), None)


def running_step() -> tuple[Any, Caller] | None:
    """The innermost `train_step`, with its model."""
    if (step := next(running("train_step"), None)) is not None:
        return step.get("self"), step
    # The method may have been defined under another name, or converted by AutoGraph.
    if (fit := running_fit()) is None:
        return None
    model = fit.get("self")
    return next(((model, step) for step in _steps_of(model)), None)


def loop_of_running_step() -> Caller | None:
    """The call of Keras's own `fit` or `train_on_batch` whose step the caller is in.

    It may be on any thread, as TensorFlow starts one for each replica's step.
    """
    names = "fit", "train_on_batch"
    # A variable for the frames would form a cycle that keeps the callers' tensors.
    loops = (x for top in sys._current_frames().values() for x in _calls(names, top))
    return next(
        (x for x in loops if x.is_keras and any(_steps_of(x.get("self")))), None
    )


def _steps_of(model: Any) -> Iterator[Caller]:
    """The calls of its `train_step`, under any name that AutoGraph or the user gave."""
    name = getattr(getattr(model, "train_step", None), "__name__", "")
    calls = _calls(("train_step", name, f"tf__{name}"))
    return (x for x in calls if x.frame.f_locals.get("self", model) is model)


def caller(depth: int) -> Caller:
    """The function that is `depth` calls further out than the one that asks."""
    return _call(sys._getframe(depth + 1))


def is_in_users_jit() -> bool:
    """Whether jax traces a `jit` that began after the library's own code last ran."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("jax.") and frame.f_code.co_name == "cache_miss":
            return True
        # The hooks in this package only pass a call on.
        if module.startswith(PACKAGE) and not module.startswith(__package__):
            return False
    return False


def _calls(names: tuple[str, ...], top: FrameType | None = None) -> Iterator[Caller]:
    frame = top or inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in names:
            yield _call(frame)


def _call(frame: FrameType) -> Caller:
    module = frame.f_globals.get("__name__", "")
    return Caller(frame.f_code.co_name, module.startswith("keras."), frame)
