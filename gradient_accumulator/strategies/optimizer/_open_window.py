"""What an accumulating optimizer has gathered since its last update."""

import functools
import weakref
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
from gradient_accumulator.strategies.optimizer._length import WindowLength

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
        self,
        variables: list[Variable],
        pending: Variable,
        length: WindowLength,
        spread: Spread | None,
    ) -> None:
        self.sums = Sums(variables, spread)
        self.positions = range(len(variables))
        self.given = state_variable([len(variables)], "float32", "given")
        self._pending, self._length = pending, length
        self._ever_given: set[int] = set()
        # For each graph that can't raise, the sets of positions that it updates.
        self._by_graph = weakref.WeakKeyDictionary[Any, set[frozenset[int]]]()
        self.saved = [pending, self.given, *self.sums.saved]
        self.variables = [pending, self.given, *self.sums.variables]
        # Whether the latest `add` ran in a trace.
        self.is_traced = False

    def add(self, gradients: Pairs, weight: Any, counts: float) -> list[int]:
        """As `Sums.add`. Returns the positions of the gradients that weren't None."""
        present = sorted(self.sums.add(gradients, weight, may_be_zero(weight), counts))
        self._ever_given.update(present)
        known, flags = self._known(), self._flags(present)
        self.is_traced = known is None
        if known is None:
            self.given.assign(ops.maximum(self.given, flags))
        elif not known[present].all():
            backend.buffers.remember(self.given, np.maximum(known, flags))
        return present

    def note_loaded(self) -> None:
        """To be called when a file has filled the window."""
        self._ever_given.update(np.flatnonzero(self._known()).tolist())

    def usual(self) -> list[int]:
        """The positions that a flush expects, as it comes with no gradients."""
        return sorted(self._ever_given or self.positions)

    def to_update(self, expected: list[int]) -> list[int]:
        """The positions that have had a gradient. A trace must take them on trust."""
        if (known := self._known()) is not None:
            return list(np.flatnonzero(known).tolist())
        if is_partial := len(expected) < len(self.positions):
            has_no_others = ops.all(self.given <= self._flags(expected))
            backend.compiling.require(has_no_others, _CHANGING_VARIABLES)
        if (graph := backend.compiling.unchecked_graph()) is not None:
            updated = self._by_graph.setdefault(graph, set())
            if is_partial and frozenset(expected) not in updated:
                misses_none = functools.partial(self._misses_none, updated)
                backend.compiling.require_ahead(misses_none, _CHANGING_VARIABLES)
            updated.add(frozenset(expected))
        return expected

    def _misses_none(self, updated: set[frozenset[int]]) -> bool:
        """Whether a graph that updates these sets of positions may be called now.

        The host can't know how many calls of `apply` the graph will make, nor in what
        order. So it assumes that any of them may be the one that closes the window.
        """
        if len(updated) > 1:
            return self._length.most == 1
        # While every step has the same variables, nothing is read from the device.
        others = sorted(self._ever_given.difference(*updated))
        return not (others and self._known()[others].any())

    def _known(self) -> Any:
        """The flags of the variables that have had a gradient, or None in a trace."""
        return backend.compiling.concrete(backend.buffers.remembered(self.given))

    def clear(self) -> None:
        self.sums.clear()
        backend.buffers.clear([self.given, self._pending])

    def _flags(self, positions: Iterable[int]) -> Any:
        flags = np.zeros(len(self.positions), "float32")
        flags[list(positions)] = 1
        return flags
