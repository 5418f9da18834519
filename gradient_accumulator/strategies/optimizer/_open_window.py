"""What an accumulating optimizer has gathered since its last update."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.gradient_sum import may_be_zero
from gradient_accumulator._engine.noise import Spread
from gradient_accumulator._engine.sums import Pairs, Sums
from gradient_accumulator._keras import state_variable
from gradient_accumulator._kernel import Variable

_CHANGING_VARIABLES = (
    "A compiled step gave this optimizer no gradient for a variable that had one "
    "earlier in the window. Pass zeros for it, use one optimizer for each set of "
    "variables, or run eagerly."
)


class OpenWindow:
    """The sums, and which variables have had a gradient. `pending` counts the calls.

    A variable that has had none must get no update, or it would still decay.
    """

    def __init__(
        self, variables: list[Variable], pending: Variable, spread: Spread | None
    ) -> None:
        self.sums = Sums(variables, spread)
        self.positions = range(len(variables))
        self.given = state_variable([len(variables)], "float32", "given")
        self._pending = pending
        self._ever_given: set[int] = set()
        self.saved = [pending, self.given, *self.sums.saved]
        self.variables = [pending, self.given, *self.sums.variables]
        # Whether the latest `add` ran in a trace.
        self.is_traced = False

    def add(self, gradients: Pairs, weight: Any, counts: float) -> list[int]:
        """As `Sums.add`. Returns the positions of the gradients that weren't None."""
        present = sorted(self.sums.add(gradients, weight, may_be_zero(weight), counts))
        self._ever_given.update(present)
        known = backend.compiling.concrete(self.given)
        self.is_traced = known is None
        if known is None or not known[present].all():
            self.given.assign(ops.maximum(self.given, self._flags(present)))
        return present

    def usual(self) -> list[int]:
        """The positions that a flush expects, as it comes with no gradients."""
        return sorted(self._ever_given or self.positions)

    def to_update(self, expected: list[int]) -> list[int]:
        """The positions that have had a gradient. A trace must take them on trust."""
        known = backend.compiling.concrete(self.given)
        if known is not None:
            return list(np.flatnonzero(known).tolist())
        if len(expected) < len(self.positions):
            has_no_others = ops.all(self.given <= self._flags(expected))
            backend.compiling.require(has_no_others, _CHANGING_VARIABLES)
        return expected

    def clear(self) -> None:
        self.sums.clear()
        backend.buffers.clear([self.given, self._pending])

    def _flags(self, positions: Iterable[int]) -> Any:
        flags = np.zeros(len(self.positions), "float32")
        flags[list(positions)] = 1
        return flags
