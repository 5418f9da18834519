"""A window's weighted sums and moments, which stay on each replica until the update."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import initializers, ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._engine.update.noise import Spread
from gradient_accumulator._keras.variables import local_variable, read, state_variable
from gradient_accumulator._kernel import Moments, Tensor, Variable, sum_dtype

# Values, each with the position of its sum.
Pairs = Iterable[tuple[int, Tensor | None]]
_LOWEST = float(np.finfo("float32").min)


def is_overwritten(variable: Any) -> bool:
    """Whether the "gradient" is the variable's next value, as for float8 scales."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


class Sums:
    """One running sum, in float32 or wider, for each of `templates`.

    A variable that its gradient overwrites keeps the maximum instead. A `spread` is
    cleared along with the sums. The `spare` variables, by position, are used in place
    of new ones.
    """

    def __init__(
        self,
        templates: Sequence[Any],
        spread: Spread | None = None,
        spare: Mapping[int, Variable] = {},
    ) -> None:
        self.spread = spread
        self._peaks = {i for i, x in enumerate(templates) if is_overwritten(x)}
        self._totals = [
            spare[i] if i in spare else self._create(x) for i, x in enumerate(templates)
        ]
        self.dtype = sum_dtype(*(x.dtype for x in templates))
        self._weight = local_variable((), self.dtype, "total_weight")
        self.saved = [self._weight, *self._totals]
        self._spread = [spread.variable] if spread else []
        self.variables = [*self._spread, *self.saved]

    @staticmethod
    def _create(template: Any) -> Variable:
        shape, dtype = template.shape, sum_dtype(template.dtype)
        if not is_overwritten(template):
            layout = backend.replicas.layout_of(template)
            return local_variable(shape, dtype, "sum", layout)
        lowest = initializers.Constant(_LOWEST)
        return state_variable(shape, dtype, "peak", initializer=lowest)

    @property
    def of_loss(self) -> list[Variable]:
        """The last sum, which a `Sweeper` has for the loss, and the divisor."""
        return [self._totals[-1], self._weight]

    def variables_at(self, positions: Iterable[int]) -> list[Variable]:
        return [self._totals[position] for position in positions]

    def add(
        self, values: Pairs, weight: Tensor, may_be_zero: bool, counts: float = 1
    ) -> set[int]:
        """Adds `weight` times each value, and `weight` times `counts` to the divisor.

        Guarding against a weight of zero, whose values may be NaN, costs time. So the
        caller says whether the weight `may_be_zero`. Returns the positions of the
        values that weren't None.
        """
        present = [(position, value) for position, value in values if value is not None]
        addends = []
        for position, value in present:
            total = self._totals[position]
            if position in self._peaks:
                total.assign(ops.maximum(total, ops.cast(value, total.dtype)))
            else:
                addends.append((total, value))
        if counts:
            addends.append((self._weight, np.array(counts, self.dtype)))
        backend.buffers.add_weighted(addends, weight, may_be_zero)
        return {position for position, _ in present}

    def square(self, values: Pairs, weight: Tensor) -> Tensor:
        """The squared norm of what `add` would add to the sums."""
        present = [x for i, x in values if x is not None and i not in self._peaks]
        square = ops.cast(backend.gradients.squared_norm(present), self.dtype)
        factor = weight if isinstance(weight, float) else ops.cast(weight, self.dtype)
        return square * factor**2

    def spread_shared(self, gradients: Sequence[Tensor | None], weight: Tensor) -> None:
        """Tells the spread of a gradient that all micro-batches share, ahead of `add`.

        Each squared norm grows by twice the product with it, and by its own square.
        """
        pairs = [(i, x) for i, x in enumerate(gradients) if x is not None]
        if self.spread and (pairs := [x for x in pairs if x[0] not in self._peaks]):
            totals = self.local(i for i, _ in pairs)
            shared = [backend.gradients.dense(x) for _, x in pairs]
            product = _kernel.dot(shared, totals, self.dtype)
            self.spread.add_to_squares(2 * product + weight * self.square(pairs, 1.0))

    def local(self, positions: Iterable[int]) -> list[Tensor]:
        """These sums as they stand on this replica, which a later `add` may change."""
        return list(map(backend.buffers.total, self.variables_at(positions)))

    def read(self, positions: Sequence[int]) -> dict[int, Tensor]:
        """These sums over all replicas, divided by the total weight, as new tensors."""
        return self._combined(positions, as_mean=True, in_place=False)

    def take(self, positions: Sequence[int], as_mean: bool = True) -> dict[int, Tensor]:
        """Like `read`, but in the sums' own memory, so that there is no second copy.

        The sums are then of no use until `clear`, even if this or the update fails.
        """
        return self._combined(positions, as_mean, in_place=True)

    def _combined(
        self, positions: Sequence[int], as_mean: bool, in_place: bool
    ) -> dict[int, Tensor]:
        peaks = {i: read(self._totals[i]) for i in positions if i in self._peaks}
        summed = [i for i in positions if i not in self._peaks]
        fetch = backend.buffers.take if in_place else backend.buffers.total
        *totals, weight = backend.replicas.all_sum(
            [
                *map(fetch, self.variables_at(summed)),
                backend.buffers.total(self._weight),
            ]
        )
        totals = _kernel.means(totals, weight, in_place) if as_mean else totals
        return peaks | dict(zip(summed, totals, strict=True))

    def clear(self) -> None:
        summed = [v for i, v in enumerate(self._totals) if i not in self._peaks]
        backend.buffers.clear([self._weight, *summed, *self._spread])
        for total in (self._totals[position] for position in self._peaks):
            total.assign(ops.full(total.shape, _LOWEST, total.dtype))


class PooledMoments:
    """For each call of a batch norm layer, the count, mean and variance so far."""

    def __init__(self, layers: Sequence[keras.Layer]) -> None:
        self.variables = [
            local_variable(
                (3, *x.moving_mean.shape), sum_dtype(x.compute_dtype), "moments"
            )
            for x in layers
        ]

    def add(self, moments: Iterable[tuple[int, Moments]]) -> None:
        """Takes in a micro-batch's moments, each given with its call's index."""
        for index, part in moments:
            merged = _kernel.merge(self._so_far(index), part)
            self.variables[index].assign(ops.stack(merged))

    def take(self) -> list[Moments]:
        """Returns each call's moments over all replicas, and clears them."""
        local = map(self._so_far, range(len(self.variables)))
        pooled = [_kernel.pool(moments, backend.replicas.all_sum) for moments in local]
        self.clear()
        return pooled

    def clear(self) -> None:
        backend.buffers.clear(self.variables)

    def _so_far(self, index: int) -> Moments:
        return Moments(*ops.unstack(ops.copy(self.variables[index].value)))
