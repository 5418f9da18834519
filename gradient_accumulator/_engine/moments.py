"""The window's moments for each call of a batch norm layer."""

from collections.abc import Iterable, Sequence

import keras
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._engine.forward_pass import ForwardPass
from gradient_accumulator._engine.plan import Totals
from gradient_accumulator._keras.variables import local_variable
from gradient_accumulator._kernel import Moments, Tensor


class PooledMoments:
    """For each call, a variable whose rows are the count, mean and variance."""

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

    def pooled(self) -> list[Moments]:
        """Each call's moments over all replicas."""
        local = map(self._local, range(len(self.variables)))
        return [_kernel.pool(moments, backend.replicas.all_sum) for moments in local]

    def clear(self) -> None:
        backend.buffers.clear(self.variables)

    def _local(self, index: int) -> Moments:
        return Moments(*ops.unstack(ops.copy(self.variables[index].value)))


def through_moments(value: Tensor, seen: ForwardPass, totals: Totals) -> Tensor:
    """Adds the micro-batch's part of `sum(m * h)`, which `exact_batch` explains."""
    if totals.moments is None or totals.moment_gradients is None:
        return value
    parts = []
    for own, whole in zip(seen.moments, totals.moments, strict=True):
        share = _kernel.ratio(own.size, whole.size)
        parts += [share * own.mean, share * _kernel.spread_about(own, whole.mean)]
    added = _kernel.dot(totals.moment_gradients, parts, value.dtype)
    return value + added * seen.inverse_share()
