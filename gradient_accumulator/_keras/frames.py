"""Finds running methods on the call stack, where Keras passes no word of them."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from gradient_accumulator._keras.guards import changed


class Call(NamedTuple):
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

    def last_argument(self) -> Any:
        """That of a train step is its batch, whatever the user has named it."""
        given = inspect.getargvalues(self.frame)
        if given.varargs and given.locals.get(given.varargs):
            return given.locals[given.varargs][-1]
        return given.locals.get(given.args[self.frame.f_code.co_argcount - 1])


def running(*names: str) -> Iterator[Call]:
    """The running methods that have one of these names, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name in names and code.co_varnames[:1] == ("self",):
            module = frame.f_globals.get("__name__", "")
            yield Call(code.co_name, module.startswith("keras."), frame)
