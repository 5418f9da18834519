"""What an accumulating optimizer has gathered since its last update."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.gradient_sum import may_be_zero
from gradient_accumulator._engine.noise import Spread
from gradient_accumulator._engine.sums import Pairs, Sums, is_overwritten
from gradient_accumulator._keras import call_with, optimizers, read
from gradient_accumulator._kernel import Tensor, Variable

# Makes one update, given the gradients by their variables' positions.
Update = Callable[[dict[int, Tensor]], None]


class OpenWindow:
    """The sums, and which variables have had a gradient. `pending` counts the calls.

    A variable that has had none must get no update, or it would still decay.
    """

    def __init__(
        self, variables: list[Variable], pending: Variable, spread: Spread | None
    ) -> None:
        self.sums = Sums(variables, spread)
        self.positions = range(len(variables))
        shape = [len(variables)]
        self.given = backend.buffers.control_variable(shape, "float32", "given")
        self._trained, self._pending = variables, pending
        self.saved = [pending, self.given, *self.sums.saved]
        self.variables = [pending, self.given, *self.sums.variables]
        # Whether the latest `add` ran in a trace.
        self.is_traced = False

    def add(self, gradients: Pairs, weight: Any, counts: float) -> list[int]:
        """As `Sums.add`. Returns the positions of the gradients that weren't None."""
        present = sorted(self.sums.add(gradients, weight, may_be_zero(weight), counts))
        known = self._known()
        self.is_traced = known is None
        if known is None:
            self.given.assign(ops.maximum(self.given, self._flags(present)))
        elif not known[present].all():
            flags = np.maximum(known, self._flags(present))
            backend.buffers.assign_control(self.given, flags)
        return present

    def hand_over(
        self,
        update: Update,
        optimizer: keras.Optimizer,
        present: list[int],
        as_mean: bool,
    ) -> None:
        """Has `update` run `optimizer` on the variables that have had a gradient.

        A trace knows that only of those that are `present` in its own micro-batch.
        Another function may have given more earlier in the window, and XLA couldn't
        even raise an error for that. So the trace gets a second branch for that case.
        """

        def update_only(positions: list[int]) -> None:
            update(self.sums.read(positions, as_mean))

        def update_flagged() -> None:
            self._update_flagged(update, optimizer, present, as_mean)

        if (known := self._known()) is not None:
            update_only(np.flatnonzero(known).tolist())
        elif len(present) == len(self.positions):
            update_only(present)
        elif not present:
            update_flagged()
        else:
            has_no_others = ops.all(self.given <= self._flags(present))
            backend.compiling.cond(
                has_no_others, lambda: update_only(present), update_flagged
            )

    def _update_flagged(
        self,
        update: Update,
        optimizer: keras.Optimizer,
        present: list[int],
        as_mean: bool,
    ) -> None:
        """Passes all variables, and has each change only if it has had a gradient."""
        identity = backend.gradients.identity
        gradients = self.sums.read(self.positions, as_mean)
        flags = ops.unstack(read(self.given) > 0)
        others = {i: self._trained[i] for i in set(self.positions) - set(present)}
        by_identity = {identity(variable): flags[i] for i, variable in others.items()}
        for i, variable in others.items():
            # Such a gradient becomes the variable's value, so this one changes nothing.
            if is_overwritten(variable):
                gradients[i] = ops.where(flags[i], gradients[i], read(variable))

        def run_if(variable: Variable, change: Callable[[], None]) -> None:
            if (flag := by_identity.get(identity(variable))) is None:
                change()
            else:
                backend.compiling.cond(flag, change)

        hooks = optimizers.changing_only_if(optimizer, list(others.values()), run_if)
        call_with(hooks, update, gradients)

    def clear(self) -> None:
        self.sums.clear()
        backend.buffers.clear([self.given, self._pending])

    def _known(self) -> Any:
        """The flags of the variables that have had a gradient, or None in a trace."""
        return backend.compiling.concrete(backend.buffers.control_value(self.given))

    def _flags(self, positions: Iterable[int]) -> Any:
        flags = np.zeros(len(self.positions), "float32")
        flags[list(positions)] = 1
        return flags
