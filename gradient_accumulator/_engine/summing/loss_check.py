"""Sums a loss that may not be a sum, and checks the result before the update.

Each micro-batch pushes back the gradient that the loss has for its own outputs, and
keeps those outputs and a sketch of that gradient. The loss then runs once on all the
outputs, without the network. If its gradient has the same sketch, the sums are the
large batch's. The logs, the metrics and the gradients of weights that the loss itself
reads all come from that one run, so they need no check.
"""

from collections.abc import Sequence
from typing import Any, final

import numpy as np
import optree

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._backends.slices import each
from gradient_accumulator._engine.analysis import sketch
from gradient_accumulator._engine.analysis.sketch import Gap, Goal, on_host
from gradient_accumulator._engine.step.forward_pass import ForwardPass, WindowContext
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.summing.objectives import Objective, Outcome
from gradient_accumulator._engine.summing.plan import MicroBatch
from gradient_accumulator._engine.summing.sweeper import Sweeper, WindowResult
from gradient_accumulator._engine.summing.window_loss import (
    WindowLoss,
    output_gradients,
)
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import Sandbox, call_with
from gradient_accumulator._kernel import Tensor


class NotASum(Exception):
    """The window's sums aren't the large batch's."""


class NothingShown(Exception):
    """A gradient isn't finite, for a reason that may not be the loss's form."""


@final
class CheckedObjective(Objective):
    """The outputs times the gradients of their own loss, which `LossCheck` checks."""

    takes_window = True

    def forward(self, batch: Any) -> Any:
        return self.step.loss(batch, self.predict(batch))

    def scalar(
        self, batch: MicroBatch, context: WindowContext
    ) -> tuple[Tensor, Outcome]:
        y_pred, seen = self.watch(self.predict, batch.data, context)
        prediction, detached = self.prediction(y_pred, seen), backend.gradients.detached
        cut = prediction.with_floats(list(map(detached, prediction.floats())))
        own_gradients, weight = self._own_gradients(batch.data, cut, context)
        gradients = [g if g is None else detached(g) for g in own_gradients]
        value = backend.gradients.push_back(gradients, prediction.floats(), self.dtype)
        sketched = sketch.sketches(gradients)
        if self.takes_share:
            share = self.share(batch.data, context)
            value, sketched = value / share, each(lambda x: x / share, sketched)
        kept = cut, sketched, weight
        return seen.through_moments(value), Outcome(weight, seen.moments, kept=kept)

    def _own_gradients(
        self,
        data: Any,
        prediction: Prediction,
        context: WindowContext,
    ) -> tuple[Grads, Tensor]:
        """What a part of the window would push back, and the weight it would have.

        These are the gradients of its own loss, times its `share`. Nothing is written.
        """
        rescaling, counts = None, context.denominators
        if not self.weighs_by_denominator:
            earlier = len(self.dry_run.calls_before_loss.terms)
            counts = counts if counts is None else counts[earlier:]
            rescaling = context._replace(denominators=counts)

        def scalar(floats: list[Tensor]) -> tuple[Tensor, Tensor]:
            seen = ForwardPass(self.samples((data, prediction)), None, rescaling)
            hooks = seen.hooks(add_loss=False, norms=False)
            loss = call_with(hooks, self.loss, data, prediction.with_floats(floats))
            value = self.scaled(self.weighted(loss, seen))
            if self.takes_share:
                value = value * self.share((data, prediction), context)
            return value, self.weight(seen)

        with Sandbox():
            differentiated = backend.gradients.compute(scalar, [], prediction.floats())
        return differentiated[2], differentiated[0]


class LossCheck:
    """Completes the result of a `CheckedObjective`'s sweep, or raises."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._loss = WindowLoss(objective)

    def __call__(
        self, sweeper: Sweeper, window: Window, result: WindowResult
    ) -> WindowResult:
        parts, sketches, weights = map(list, zip(*result.kept, strict=True))
        result.kept.clear()
        data, whole, _ = self._loss.join(sweeper, window, parts, result.context)
        replicas = self._objective.step.replicas
        total = replicas.over_workers(backend.buffers.add_up(weights))
        gradients, contribution = sweeper.once(
            self._loss.add,
            *(data, whole, result.context, total),
            fixed=(sweeper.sums, True),
            writes=sweeper.sums.variables,
        )
        goals = sweeper.once(sketch.goals, gradients)
        del gradients
        # This is the one time in the window that the host waits for the device.
        leaves, structure = optree.tree_flatten((weights, total, sketches, goals))
        weights, total, sketches, goals = structure.unflatten(
            map(on_host, backend.buffers.to_host(leaves))
        )
        shares = [weight / total for weight in weights]
        by_output = zip(zip(*sketches, strict=True), goals, strict=True)
        gaps = [self._gap(*pair, shares, window) for pair in by_output]
        least = sketch.least_rounding([x.dtype for x in whole.floats()])

        def measure() -> Any:
            return sweeper.once(self._rounding, data, whole, result.context)

        if sketch.are_rounding(gaps, least, max(1e-3, 4 * least), measure):
            return result.with_whole(contribution)
        if any(gap.shows_nothing(self._objective.has_half_precision) for gap in gaps):
            raise NothingShown
        raise NotASum

    def _gap(
        self, parts: Sequence[Any], goal: Goal | None, shares: list[Any], window: Window
    ) -> Gap:
        """Compares one output's sketches, each weighted as its gradients were."""
        present = [x for x in (*parts, goal and goal.sketch) if x is not None]
        wanted = goal.sketch if goal else 0.0
        if present and not len(present[0].shape):
            # The loss got a scalar's mean, so each sample has an equal part in it.
            wanted = np.full(window.samples, wanted / window.samples)
            pairs = zip(shares, window.sizes, strict=True)
            shares = [share / max(size, 1) for share, size in pairs]
        by_sample = [
            np.full(size, 0.0 if part is None else part * share)
            for part, share, size in zip(parts, shares, window.sizes, strict=True)
            if size
        ]
        local = np.concatenate([[], *by_sample])
        local = local if window.order is None else local[np.argsort(window.order)]
        joined = self._objective.step.replicas.gather(local)
        norm = goal.norm if goal and len(goal.sketch.shape) else 0.0
        return Gap.of(np.asarray(joined), wanted, norm)

    def _rounding(self, data: Any, whole: Prediction, context: WindowContext) -> Grads:
        objective = self._objective

        def gradients(factor: float) -> Grads:
            with Sandbox():
                return output_gradients(objective, data, whole, factor)

        return objective.as_part(None, context, lambda: sketch.rounding(gradients))
