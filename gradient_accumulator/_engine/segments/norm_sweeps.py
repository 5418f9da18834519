"""Exact batch norm that stores nothing and reads no graph, at two sweeps a level.

Each call `l` of a norm layer is given the window's mean and variance `s[l]` as an
input. These are weighted sums of the micro-batches' moments `h[l]`, which depend
only on the calls before `l`; so one forward sweep per level of depth finds them.

The loss also depends on the weights through `s`. Adding `sum(m[l] * h[l])` to the
objective accounts for that, once each `m[l]` equals the objective's gradient for
`s[l]`. That gradient depends only on the `m` after `l`; so one backward sweep per
level finds those, deepest first.
"""

import contextlib
import functools

from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._backends.slices import each
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.segments.cost import NormCost, Swept
from gradient_accumulator._engine.step.forward_pass import (
    ForwardPass,
    StopPass,
    WindowContext,
)
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.plan import Contribution, MicroBatch, Plan
from gradient_accumulator._engine.summing.sweeper import Sweeper
from gradient_accumulator._engine.update.sums import Sums
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import call_with, graph
from gradient_accumulator._kernel import Moments, Tensor


class NormSweeps:
    """Two stages, which do nothing for a window that isn't divided."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        layers = objective.calls.pooled_layers
        depths = graph.call_depths(objective.step.model, layers)
        calls = [
            [call for call, depth in enumerate(depths) if depth == level]
            for level in range(1, max(depths) + 1)
        ]
        self._levels = [(x, functools.partial(self._moments, x)) for x in calls]
        dtypes = (_kernel.sum_dtype(layer.compute_dtype) for layer in layers)
        rows = list(map(ops.zeros, (x.moving_mean.shape for x in layers), dtypes))
        self._sums = Sums([row for row in rows for _ in ("mean", "variance")])
        # Any finite moments will do for a call whose own are yet to be found.
        self._placeholders = [Moments(zero, zero, zero + 1) for zero in rows]

    def report(self, cost: NormCost, why: str | None) -> None:
        """`why` says what keeps the window from going level by level."""
        depth = len(self._levels)
        count = 2 * depth + 1 + self._objective.is_cached
        line = messages.sweeps("over each window", count, depth, why)
        cost.report(line, [Swept([self._objective.step.model], depth)], why)

    def find_moments(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        if not window.is_divided:
            return plan
        pooled, moments = sweeper.moments, list(self._placeholders)
        for calls, function in self._levels:
            plan = plan.with_context(moments=list(moments))
            _, plan = sweeper.replay(function, plan, pooled.add, pooled.variables)
            by_call = sweeper.once(pooled.take, writes=pooled.variables)
            for call in calls:
                moments[call] = by_call[call]
        return plan.with_context(moments=moments)

    def _moments(
        self, calls: list[int], batch: MicroBatch, context: WindowContext
    ) -> list[tuple[int, Moments]]:
        objective = self._objective
        # The sweep that notes each micro-batch's state must run to the end.
        stop_at = None if batch.state is None else calls[-1]
        samples = objective.samples(batch.data)
        seen = ForwardPass(samples, "exact_batch", context, stop_at)
        with contextlib.suppress(StopPass):
            call_with(seen.hooks(add_loss=False), objective.forward, batch.data)
        return [(call, seen.moments[call]) for call in calls]

    def find_moment_gradients(
        self, sweeper: Sweeper, window: Window, plan: Plan
    ) -> Plan:
        if plan.context.moments is None or not self._objective.step.needs_gradients:
            return plan
        own, positions = self._sums.variables, range(2 * len(self._placeholders))
        plan = plan.with_context(moment_gradients=[None for _ in positions])
        if backend.compiling.fails_late:
            # A failed window may have left sums that no compiled code can read.
            self._sums.clear()
        for _ in self._levels:
            sweeper.once(self._sums.clear, writes=own)
            parts, plan = sweeper.replay(self._gradients, plan, self._add, own)
            means = sweeper.once(self._sums.read, fixed=(positions,), writes=own)
            # A call that the loss doesn't depend on gets None and not zeros, so that
            # the layers before it get no gradient either.
            unused = set.intersection(*(set(part.missing) for part in parts))
            moment_gradients = [None if i in unused else means[i] for i in positions]
            plan = plan.with_context(moment_gradients=moment_gradients)
        return plan

    def _gradients(
        self, batch: MicroBatch, context: WindowContext
    ) -> tuple[Grads, Tensor]:
        objective, moments = self._objective, context.moments or []

        def value(rows: list[Tensor]) -> tuple[Tensor, None]:
            sizes = [whole.size for whole in moments]
            by_call = list(map(Moments, sizes, rows[::2], rows[1::2]))
            with_moments = context._replace(moments=by_call)
            return objective.shared_scalar(batch, with_moments)[0], None

        rows = [row for whole in moments for row in (whole.mean, whole.variance)]
        _, _, gradients = objective.as_part(
            batch.data, context, lambda: backend.gradients.compute(value, [], rows)
        )
        share = objective.share(batch.data, context)
        return each(lambda g: g / share, gradients), objective.samples(batch.data)

    def _add(self, result: tuple[Grads, Tensor]) -> Contribution:
        gradients, samples = result
        may_be_zero = self._objective.step.replicas.total > 1
        added = self._sums.add(enumerate(gradients), samples, may_be_zero)
        return Contribution.of({}, added, len(gradients))
