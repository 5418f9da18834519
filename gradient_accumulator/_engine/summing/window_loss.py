"""The loss on a window's joined outputs, which the cache and the loss check share."""

import functools
from typing import Any

import keras
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._engine.step.forward_pass import WindowContext
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.summing.joining import Joiner
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.plan import Contribution
from gradient_accumulator._engine.summing.sweeper import Sweeper
from gradient_accumulator._engine.update.sums import Sums
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import call_with, losses
from gradient_accumulator._kernel import Tensor


class WindowLoss:
    """Takes the loss and the metrics on a whole window, as the large batch does."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._step = objective.step

    def metrics_by_part(self, context: WindowContext) -> list[keras.Metric]:
        """Keras's own metrics, if they would count the padding that joining adds."""
        if context.positions is None or self._step.has_own_metrics:
            return []
        opaque = set(map(id, self._step.opaque_metrics()))
        return [x for x in self._step.metrics() if id(x) not in opaque]

    def _count_part(self, part: tuple[Any, Prediction], context: WindowContext) -> None:
        step, (data, prediction) = self._step, part
        hooks = list(map(losses.no_update, step.opaque_metrics()))
        update = functools.partial(step.update_metrics, data, prediction.y_pred(), None)
        self._objective.as_part(data, context, lambda: call_with(hooks, update))

    def join(
        self,
        sweeper: Sweeper,
        window: Window,
        parts: list[Prediction],
        context: WindowContext,
    ) -> tuple[Any, Any, bool]:
        """The window's data and prediction, and whether they had to be padded.

        It empties `parts`, so that the outputs aren't held twice.
        """
        step, replicas = self._step, self._step.replicas
        if self.metrics_by_part(context):
            pairs = zip(window.micro_batches, parts, strict=True)
            sweeper.each(self._count_part, list(pairs), context)
        gather = replicas.gather if replicas.workers > 1 else None
        joiner = Joiner(window.sizes, window.samples, gather, window.order)
        whole = joiner.predictions(parts)
        parts.clear()
        # Padding the data too would say nothing of the outputs, so this is read first.
        is_padded = joiner.has_padded
        needs_x = step.has_own_loss or step.has_own_metrics
        return joiner.data(window.micro_batches, needs_x), whole, is_padded

    def add(
        self,
        sums: Sums,
        for_outputs: bool,
        data: Any,
        whole: Prediction,
        context: WindowContext,
        weight: Tensor,
    ) -> tuple[Grads, Contribution]:
        """Runs compiled. Adds to the sums, and may return the gradients `for_outputs`.

        `weight` is that of all the window's micro-batches together.
        """
        objective, step = self._objective, self._step

        def scalar(floats: list[Tensor]) -> tuple[Tensor, Tensor]:
            loss = objective.loss(data, whole.with_floats(floats))
            return objective.scaled(ops.sum(loss)), ops.mean(loss)

        def run() -> Any:
            inputs = whole.floats() if for_outputs else []
            loss, *rest = backend.gradients.compute(scalar, objective.variables, inputs)
            update = functools.partial(step.update_metrics, data, whole.y_pred(), loss)
            hooks = list(map(losses.no_update, self.metrics_by_part(context)))
            return loss, *rest, call_with(hooks, objective.with_all_metrics, update)

        loss, gradients, by_output, logs = objective.as_part(None, context, run)
        # These are the gradients of weights that the loss itself reads. They count
        # towards the divisor only if no sweep is going to count the samples.
        counts, share = not step.needs_gradients, weight / step.replicas.total
        if not objective.is_cached:
            sums.spread_shared(gradients, share)
        added = sums.add(enumerate([*gradients, loss]), share, False, counts)
        return list(by_output), Contribution.of(logs, added, len(gradients))


def output_gradients(
    objective: Objective, data: Any, whole: Prediction, factor: float = 1.0
) -> Grads:
    """The gradient of `factor` times the loss, for each of the joined outputs."""

    def scalar(floats: list[Tensor]) -> tuple[Tensor, None]:
        loss = objective.loss(data, whole.with_floats(floats))
        return factor * objective.scaled(ops.sum(loss)), None

    return backend.gradients.compute(scalar, [], whole.floats())[2]
