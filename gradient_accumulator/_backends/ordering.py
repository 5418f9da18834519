"""Has a compiler put some work after other work, by a dependence that changes no value.

Left to itself, a compiler merges a recomputation with the first run, or starts all of
them at once, and nothing is saved. XLA ignores control dependencies, and on a CPU it
drops its own barriers before it schedules. Only a flow of data holds everywhere.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

from keras import ops

from gradient_accumulator._backends.slices import Slices, Tensors, present
from gradient_accumulator._kernel import Tensor


class Ordering:
    """For eager code, which runs in order anyway, it does nothing."""

    def __init__(self, slices: Slices) -> None:
        self._slices = slices

    def link(self, tensors: Tensors) -> Tensor | None:
        """A number that is known only once these are."""
        firsts = [
            ops.sum(
                ops.cast(ops.reshape(self._slices.constant(x), [-1])[:1], "float32")
            )
            for _, x in present(tensors)
            if self._is_ordered(x)
        ]
        return ops.sum(ops.stack(firsts)) if firsts else None

    def after(
        self, earlier: Tensors, tensors: Tensors, held: Collection[int]
    ) -> Tensors:
        """The same tensors, of which the `held` ones come after the `earlier` ones."""
        if (never := self._never(earlier)) is None:
            return tensors
        return [
            ops.where(never, ops.zeros_like(x), x)
            if i in held and self._is_ordered(x)
            else x
            for i, x in enumerate(tensors)
        ]

    def vjp_after(
        self,
        function: Callable[[Tensors], Tensors],
        inputs: Tensors,
        wanted: list[bool],
        gradients: Tensors,
        earlier: Tensors,
        held: Collection[int],
    ) -> Tensors:
        """`Slices.vjp`, which starts only after the `earlier` tensors."""
        inputs = self.after(earlier, inputs, held)
        return self._slices.vjp(function, inputs, wanted, gradients)

    def _never(self, earlier: Tensors) -> Any:
        """No number passes this test, not even NaN, but no compiler works that out."""
        number = self.link(earlier)
        return None if number is None else ops.greater(number, math.inf)

    def _is_ordered(self, tensor: Tensor) -> bool:
        return self._slices.is_symbolic(tensor) and ops.dtype(tensor) != "string"
