"""Keeps each recomputation in a branch, which XLA schedules as one piece of work."""

from collections.abc import Callable, Collection

import jax

from gradient_accumulator._backends.ordering import Ordering
from gradient_accumulator._backends.slices import Tensors


class JaxOrdering(Ordering):
    def vjp_after(
        self,
        function: Callable[[Tensors], Tensors],
        inputs: Tensors,
        wanted: list[bool],
        gradients: Tensors,
        earlier: Tensors,
        held: Collection[int],
    ) -> Tensors:
        """A branch also holds back work that needs no input, as a pooling's indices."""

        def pull() -> Tensors:
            return self._slices.vjp(function, inputs, wanted, gradients)

        def zeros() -> Tensors:
            pairs = zip(inputs, wanted, strict=True)
            return [jax.numpy.zeros_like(x) if flag else None for x, flag in pairs]

        never = self._never(earlier)
        return pull() if never is None else list(jax.lax.cond(never, zeros, pull))
