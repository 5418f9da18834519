"""The window's mean and variance for each batch norm call, and their gradients.

They are pooled on the device, so the host can queue the next level without waiting.
Only several replicas send theirs through the host, once for each level.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Function
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._kernel import Moments, Tensor, sum_dtype


class Pooling:
    """The two compiled functions, which all windows share."""

    def __init__(self, like: Function) -> None:
        self._replicas = like.replicas

        def compiled(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
            function = like._replace(call=call, replicas=Replicas(), state=[])
            run = backend.compiling.compile(function._replace(donated=()))
            return lambda first, *shared: run([first], *shared)[0]

        self._pooled, self._correction = compiled(_pooled), compiled(_correction)

    def moments(self, parts: list[Tensor]) -> Tensor:
        return self._pooled(self._everyones(parts))

    def correction(self, parts: list[tuple[Tensor, Tensor]], moments: Tensor) -> Tensor:
        gradients, weights = (self._everyones(x) for x in zip(*parts, strict=True))
        return self._correction(gradients, weights, moments)

    def _everyones(self, parts: Sequence[Tensor]) -> list[Tensor]:
        if self._replicas.total == 1:
            return list(parts)
        own = np.stack(backend.buffers.to_host(parts))
        return list(map(ops.convert_to_tensor, np.asarray(self._replicas.gather(own))))


def _pooled(parts: list[Tensor]) -> Tensor:
    rows = ops.stack(parts, 1)
    # A micro-batch with no samples may have given NaN.
    rows = ops.where(rows[:1] > 0, rows, ops.zeros_like(rows))
    whole = _kernel.pool(
        Moments(*ops.unstack(rows)), lambda values: [ops.sum(x, 0) for x in values]
    )
    return ops.stack(whole)


def _correction(parts: list[Tensor], weights: list[Tensor], moments: Tensor) -> Tensor:
    by_part = ops.reshape(ops.stack(weights), (-1, 1, 1))
    total = ops.sum(_kernel.weighted(ops.stack(parts), by_part, moments.dtype), 0)
    gradient = total / ops.maximum(moments[:1], 1)
    return ops.stack([gradient[1], 2 * gradient[2], moments[1]])


class WindowMoments:
    """Each call's moments are its size, its mean and its variance, stacked."""

    def __init__(self, layers: Sequence[keras.Layer], pooling: Pooling) -> None:
        self._layers, self._pooling = layers, pooling
        self._known: dict[int, Tensor] = {}
        self._parts: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._corrections: dict[int, Tensor] = {}

    def are_known(self, calls: Iterable[int]) -> bool:
        return all(call in self._known for call in calls)

    def pool(self, parts: Sequence[dict[int, Tensor]]) -> None:
        """Takes each local micro-batch's moments, by call."""
        for call in sorted(parts[0]):
            self._known[call] = self._pooling.moments([part[call] for part in parts])

    def tensors(self, calls: Iterable[int]) -> dict[int, Tensor]:
        """Until a call's own are known, any finite moments will do."""
        known = self._known
        return {x: known[x] if x in known else self._ones(x) for x in calls}

    def all(self) -> list[Tensor]:
        return [moments for _, moments in sorted(self._known.items())]

    def add_gradients(self, gradients: dict[int, Tensor], weight: Tensor) -> None:
        """Takes one micro-batch's gradients for `tensors`."""
        for call, gradient in gradients.items():
            self._parts.setdefault(call, []).append((gradient, weight))

    def settle_gradients(self) -> None:
        """Sums what has been added since the last time, in place of any earlier sum."""
        for call, parts in sorted(self._parts.items()):
            self._corrections[call] = self._pooling.correction(parts, self._known[call])
        self._parts.clear()

    def forget_gradients(self) -> None:
        self._parts.clear()
        self._corrections.clear()

    def corrections(self, calls: Iterable[int]) -> dict[int, Tensor]:
        """As in `Shared`, for those of the calls that the loss depends on."""
        return {x: self._corrections[x] for x in calls if x in self._corrections}

    def _ones(self, call: int) -> Any:
        layer = self._layers[call]
        return ops.ones((3, *layer.moving_mean.shape), sum_dtype(layer.compute_dtype))
