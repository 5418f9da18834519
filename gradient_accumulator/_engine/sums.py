"""A window's weighted sums and moments, which stay on each replica until the update."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import initializers, ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._keras.variables import (
    local_variable,
    read,
    state_variable,
)
from gradient_accumulator._kernel import Moments, Tensor, Variable

_LOWEST = float(np.finfo("float32").min)


def is_overwritten(variable: Any) -> bool:
    """Whether the "gradient" is the variable's next value, as for float8 scales."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


class Sums:
    """One running sum, in float32 or wider, for each of `templates`.

    A variable that its gradient overwrites keeps the maximum instead.
    """

    def __init__(self, templates: Sequence[Any]) -> None:
        self._peaks = {i for i, x in enumerate(templates) if is_overwritten(x)}
        self._totals = [
            self._create(x.shape, _kernel.sum_dtype(x.dtype), i in self._peaks)
            for i, x in enumerate(templates)
        ]
        self.dtype = _kernel.sum_dtype(*(x.dtype for x in templates))
        self._weight = local_variable((), self.dtype, "total_weight")
        self.variables = [self._weight, *self._totals]

    @staticmethod
    def _create(shape: Any, dtype: str, is_peak: bool) -> Variable:
        if not is_peak:
            return local_variable(shape, dtype, "sum")
        lowest = initializers.Constant(_LOWEST)
        return state_variable(shape, dtype, "peak", initializer=lowest)

    def add(
        self,
        values: Iterable[tuple[int, Tensor]],
        weight: Tensor,
        may_be_zero: bool,
        counts: float = 1,
    ) -> None:
        """Adds `weight` times each value, and `weight` times `counts` to the divisor.

        Guarding against a weight of zero, whose values may be NaN, costs time. So the
        caller says whether the weight `may_be_zero`.
        """
        totals, addends = [], []
        for position, value in values:
            total = self._totals[position]
            if position in self._peaks:
                total.assign(ops.maximum(total, ops.cast(value, total.dtype)))
            else:
                totals.append(total)
                addends.append(value)
        if counts:
            totals.append(self._weight)
            addends.append(np.array(counts, self.dtype))
        backend.buffers.add_weighted(totals, addends, weight, may_be_zero)

    def totals(
        self, positions: Sequence[int], local: bool = False
    ) -> tuple[list[Tensor], Tensor]:
        """These sums and the total weight; over all replicas, unless `local`."""
        summed = [i for i in positions if i not in self._peaks]
        variables = [self._totals[i] for i in summed] + [self._weight]
        values = [backend.gradients.dense(variable.value) for variable in variables]
        *totals, weight = values if local else backend.replicas.all_sum(values)
        found = dict(zip(summed, totals, strict=True))
        return [
            found[i] if i in found else read(self._totals[i]) for i in positions
        ], weight

    def means(self, positions: Sequence[int]) -> list[Tensor]:
        """These sums over the total weight."""
        totals, weight = self.totals(positions)
        means = _kernel.means(totals, weight)
        return [
            total if position in self._peaks else mean
            for position, total, mean in zip(positions, totals, means, strict=True)
        ]

    def clear(self) -> None:
        summed = [v for i, v in enumerate(self._totals) if i not in self._peaks]
        backend.buffers.clear([self._weight, *summed])
        for total in (self._totals[position] for position in self._peaks):
            total.assign(ops.full(total.shape, _LOWEST, total.dtype))


class PooledMoments:
    """For each call of a batch norm layer, the count, mean and variance so far."""

    def __init__(self, layers: Sequence[keras.Layer]) -> None:
        self.variables = [
            local_variable(
                (len(Moments._fields), layer.moving_mean.shape[0]),
                _kernel.sum_dtype(layer.compute_dtype),
                "pooled_moments",
            )
            for layer in layers
        ]

    def add(self, moments: Iterable[tuple[int, Moments]]) -> None:
        """Takes in a micro-batch's moments, each given with its call's index."""
        for index, part in moments:
            merged = _kernel.merge(self._local(index), part)
            self.variables[index].assign(ops.stack(merged))

    def take(self) -> list[Moments]:
        """Returns each call's moments over all replicas, and clears them."""
        local = map(self._local, range(len(self.variables)))
        pooled = [_kernel.pool(moments, backend.replicas.all_sum) for moments in local]
        self.clear()
        return pooled

    def clear(self) -> None:
        backend.buffers.clear(self.variables)

    def _local(self, index: int) -> Moments:
        return Moments(*ops.unstack(ops.copy(self.variables[index].value)))
