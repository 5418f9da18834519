"""Batch norm with the whole window's statistics, and their exact gradient.

Each call `l` of a norm layer is given the window's mean and variance `s[l]` as an
input. These are weighted sums of the micro-batches' moments `h[l]`, which depend
only on the calls before `l`; so one forward sweep per level of depth settles them.

The loss also depends on the weights through `s`. Adding `sum(m[l] * h[l])` to the
objective accounts for that, once each multiplier `m[l]` equals the objective's
gradient for `s[l]`. That gradient depends only on the multipliers after `l`; so
one backward sweep per level settles those, deepest first.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._backends.internals import graph
from gradient_accumulator._kernel import Moments, Tensor
from gradient_accumulator.strategies._sums import Sums
from gradient_accumulator.strategies.model._network import Item, Network
from gradient_accumulator.strategies.model._passes import (
    Pass,
    Reached,
    Statistics,
    Totals,
    dot,
)
from gradient_accumulator.strategies.model._replay import Replay
from gradient_accumulator.strategies.model._statistics import PooledMoments
from gradient_accumulator.strategies.model._window import Window


class Settled(NamedTuple):
    """For each call: the window's moments, and the multipliers of mean and variance.

    A call that the loss doesn't depend on has None, so that its layers get no gradient.
    """

    moments: list[Moments]
    multipliers: list[Tensor | None]

    @property
    def statistics(self) -> Statistics:
        return [(whole.mean, whole.variance) for whole in self.moments]

    def correction(self, seen: Pass, dtype: str) -> Tensor:
        """This micro-batch's part of `sum(m * h)`, in the scale of its objective."""
        parts = []
        for own, whole in zip(seen.moments, self.moments, strict=True):
            share = _kernel.ratio(own.size, whole.size)
            parts += [share * own.mean, share * _kernel.spread_about(own, whole.mean)]
        return dot(self.multipliers, parts, dtype) * seen.inverse_share()


class ExactBatch:
    def __init__(self, network: Network, replay: Replay, pooled: PooledMoments) -> None:
        self._network = network
        self._replay = replay
        self._pooled = pooled
        self._depths = graph.call_depths(network.model, pooled.layers)
        self.levels = max(self._depths)
        rows = [keras.KerasTensor(v.shape[1:], v.dtype) for v in pooled.variables]
        self._sums = Sums([row for row in rows for _ in ("mean", "variance")])
        zeros = [ops.zeros(row.shape, row.dtype) for row in rows]
        # Any finite value will do for a call that hasn't been settled.
        self._unsettled = Settled(
            [Moments(zero, zero, zero + 1) for zero in zeros],
            [None] * (2 * len(zeros)),
        )
        self._reached: set[int] = set()
        self._replicas = [None] * network.replicas.local
        self._take_moments = network.compile(lambda _: pooled.take(), pooled.variables)
        self._take_multipliers = network.compile(
            self._multipliers, self._sums.variables
        )

    def clear(self) -> None:
        self._sums.clear()

    def settle_statistics(self, window: Window) -> Settled:
        moments = list(self._unsettled.moments)
        for level in range(1, self.levels + 1):
            calls = np.flatnonzero(np.equal(self._depths, level)).tolist()
            last_call = None if self._replay.is_recording else calls[-1]
            self._replay.sweep(
                level,
                functools.partial(self._moments, calls, last_call),
                window.micro_batches,
                Settled(moments, []).statistics,
                keep=self._pooled.add,
                own=self._pooled.variables,
            )
            pooled = self._take_moments.map(self._replicas)[0]
            for call in calls:
                moments[call] = pooled[call]
        return self._unsettled._replace(moments=moments)

    def settle_multipliers(
        self, items: list[Item], totals: Totals, settled: Settled
    ) -> Settled:
        if self._take_multipliers.is_eager:
            self._reached.clear()
        for _ in range(self.levels):
            self._replay.sweep(
                "multipliers",
                self._gradients,
                items,
                totals,
                settled,
                keep=self._add,
                own=self._sums.variables,
            )
            taken = enumerate(self._take_multipliers.map(self._replicas)[0])
            multipliers = [m if i in self._reached else None for i, m in taken]
            settled = settled._replace(multipliers=multipliers)
        return settled

    def _moments(
        self,
        calls: list[int],
        last_call: int | None,
        batch: Any,
        statistics: Statistics,
    ) -> list[tuple[int, Moments]]:
        network = self._network
        watch = network.watch(batch, None, statistics=statistics, last_call=last_call)
        with watch as seen, contextlib.suppress(Reached):
            y_pred = network.predict(batch)
            if not network.is_coupled:
                network.loss(batch, y_pred)
        return [(call, seen.moments[call]) for call in calls]

    def _gradients(self, item: Item, totals: Totals, settled: Settled) -> Any:
        network = self._network

        def objective(flat: list[Tensor]) -> tuple[Tensor, None]:
            statistics = list(zip(flat[::2], flat[1::2], strict=True))
            value, seen, _, _ = network.objective(item, totals, statistics)
            return value + settled.correction(seen, network.dtype), None

        flat = [row for pair in settled.statistics for row in pair]
        with network.as_part(item.batch, totals):
            _, _, gradients = backend.gradients(objective, [], flat)
        return gradients, network.samples(item.batch)

    def _add(self, result: tuple[list[Tensor | None], Tensor]) -> None:
        gradients, samples = result
        found = [(i, g) for i, g in enumerate(gradients) if g is not None]
        self._reached.update(position for position, _ in found)
        self._sums.add(found, samples, may_be_zero=self._network.replicas.total > 1)

    def _multipliers(self, _: None) -> list[Tensor]:
        means = self._sums.means(range(2 * len(self._depths)))
        self._sums.clear()
        return means
