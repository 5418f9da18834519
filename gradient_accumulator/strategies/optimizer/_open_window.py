"""What an accumulating optimizer has gathered since its last update."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.update.gradient_sum import may_be_zero
from gradient_accumulator._engine.update.noise import Spread
from gradient_accumulator._engine.update.sums import Pairs, Sums, is_overwritten
from gradient_accumulator._keras import Hook, call_with, optimizers, read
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
        self.has_gradient = backend.buffers.control_variable(shape, "float32", "given")
        self._trained, self._pending = variables, pending
        self.saved = [pending, self.has_gradient, *self.sums.saved]
        self.variables = [pending, self.has_gradient, *self.sums.variables]
        # Whether the latest `add` ran in a trace.
        self.is_traced = False

    def add(self, gradients: Pairs, weight: Any, counts: float) -> list[int]:
        """As `Sums.add`. Returns the positions of the gradients that weren't None."""
        present = sorted(self.sums.add(gradients, weight, may_be_zero(weight), counts))
        known = self._known()
        self.is_traced = known is None
        if known is None:
            self.has_gradient.assign(
                ops.maximum(self.has_gradient, self._flags(present))
            )
        elif not known[present].all():
            flags = np.maximum(known, self._flags(present))
            backend.buffers.assign_control(self.has_gradient, flags)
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
            update(self.sums.take(positions, as_mean))

        def update_flagged() -> None:
            # Each absent variable gets a flag for whether it had a gradient earlier.
            has_gradient = ops.unstack(read(self.has_gradient) > 0)
            flags = {i: has_gradient[i] for i in set(self.positions) - set(present)}
            gradients = self._take_all(flags, as_mean)
            call_with(self._guards(flags, optimizer), update, gradients)

        if (known := self._known()) is not None:
            update_only(np.flatnonzero(known).tolist())
        elif len(present) == len(self.positions):
            update_only(present)
        elif not present:
            update_flagged()
        else:
            has_no_others = ops.all(self.has_gradient <= self._flags(present))
            backend.compiling.cond(
                has_no_others, lambda: update_only(present), update_flagged
            )

    def _take_all(self, flags: dict[int, Tensor], as_mean: bool) -> dict[int, Tensor]:
        """A gradient for every variable, also for those whose flag is off."""
        gradients = self.sums.take(self.positions, as_mean)
        for i, flag in flags.items():
            # Such a gradient becomes the variable's value, so this one changes nothing.
            if is_overwritten(variable := self._trained[i]):
                gradients[i] = ops.where(flag, gradients[i], read(variable))
        return gradients

    def _guards(self, flags: dict[int, Tensor], optimizer: Any) -> list[Hook]:
        """Hooks that keep the optimizer from changing a variable whose flag is off."""
        identity = backend.gradients.identity
        by_identity = {identity(self._trained[i]): flag for i, flag in flags.items()}

        def run_if(variable: Variable, change: Callable[[], None]) -> None:
            if (flag := by_identity.get(identity(variable))) is None:
                change()
            else:
                backend.compiling.cond(flag, change)

        variables = [self._trained[i] for i in flags]
        return optimizers.changing_only_if(optimizer, variables, run_if)

    def clear(self) -> None:
        self.sums.clear()
        backend.buffers.clear([self.has_gradient, self._pending])

    def _known(self) -> Any:
        """The flags of the variables that have had a gradient, or None in a trace."""
        return backend.compiling.concrete(
            backend.buffers.control_value(self.has_gradient)
        )

    def _flags(self, positions: Iterable[int]) -> Any:
        flags = np.zeros(len(self.positions), "float32")
        flags[list(positions)] = 1
        return flags
