"""Finds running methods on the call stack, where Keras passes no word of them."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from gradient_accumulator._keras.guards import changed


class Call(NamedTuple):
    """A method that is running."""

    frame: FrameType

    @property
    def name(self) -> str:
        return self.frame.f_code.co_name

    @property
    def is_keras(self) -> bool:
        """Whether it is Keras's own method, and not a subclass's."""
        return str(self.frame.f_globals.get("__name__")).startswith("keras.")

    def get(self, name: str) -> Any:
        """A local variable. Keras's own method must have it; a subclass's may not."""
        variables = self.frame.f_locals
        if name not in variables and self.is_keras:
            raise changed(f"its `{self.name}` has no variable `{name}`")
        return variables.get(name)


def running(*names: str) -> Iterator[Call]:
    """The running methods that have one of these names, innermost first."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None:
        if frame.f_code.co_name in names and frame.f_code.co_varnames[:1] == ("self",):
            yield Call(frame)
        frame = frame.f_back
