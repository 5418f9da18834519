"""A loss over the whole window's outputs: gradient caching (Gao et al. 2021).

A forward sweep keeps the outputs. The loss and its gradient are taken on all of
them at once. The last sweep then pushes each slice of that gradient back.
"""

from typing import Any

from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.step.forward_pass import WindowContext
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.summing import joining
from gradient_accumulator._engine.summing.joining import Joiner, Shape
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.plan import Contribution, MicroBatch, Plan
from gradient_accumulator._engine.summing.sweeper import Sweeper
from gradient_accumulator._engine.update.sums import Sums
from gradient_accumulator._engine.window import Window
from gradient_accumulator._kernel import Tensor


class WindowLoss:
    """Takes the loss and the metrics on a whole window, as the large batch does."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._step = objective.step

    def join(self, window: Window, parts: list[Prediction]) -> tuple[Any, Any, bool]:
        """The window's data and prediction, and whether they had to be padded.

        It empties `parts`, so that the outputs aren't held twice.
        """
        step, replicas = self._step, self._step.replicas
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
            differentiated = backend.gradients.compute(
                scalar, objective.variables, inputs
            )
            return *differentiated, step.update_metrics(data, whole.y_pred())

        loss, gradients, by_output, logs = objective.as_part(None, context, run)
        # These are the gradients of weights that the loss itself reads. They count
        # towards the divisor only if no sweep is going to count the samples.
        counts, share = not step.needs_gradients, weight / step.replicas.total
        if not objective.is_cached:
            sums.spread_shared(gradients, share)
        added = sums.add(enumerate([*gradients, loss]), share, False, counts)
        return list(by_output), Contribution.of(logs, added, len(gradients))


class OutputGradients:
    """The stage that takes the loss and metrics, and the gradient for each output."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._loss = WindowLoss(objective)

    def __call__(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        self._objective.start_window()
        parts, plan = sweeper.replay(self._predict, plan)
        shapes = [[tuple(x.shape) for x in part.floats()] for part in parts]
        data, whole, is_padded = self._loss.join(window, parts)
        for_outputs = bool(self._objective.variables) or is_padded
        gradients, contribution = sweeper.after_replay(
            plan,
            self._loss.add,
            data,
            whole,
            plan.context,
            plan.context.samples,
            fixed=(sweeper.sums, for_outputs),
            writes=sweeper.sums.variables,
        )
        del data, whole
        by_output = zip(gradients, zip(*shapes, strict=True), strict=for_outputs)
        slices = [self._slices(*pair, window, is_padded) for pair in by_output]
        by_batch = [[parts[i] for parts in slices] for i in range(len(window.sizes))]
        plan = plan.with_each("output_gradients", by_batch)
        return plan._replace(contribution=contribution)

    def _predict(self, batch: MicroBatch, context: WindowContext) -> Prediction:
        objective = self._objective.starting_at(batch.boundary)

        def predict() -> Prediction:
            y_pred, seen = objective.watch(objective.forward, batch.data, context)
            return objective.prediction(y_pred, seen)

        return objective.as_part(batch.data, context, predict)

    def _slices(
        self, gradient: Any, shapes: tuple[Shape, ...], window: Window, is_padded: bool
    ) -> Grads:
        """Each local micro-batch's part of an output's gradient, in its own shape."""
        if gradient is None or not len(gradient.shape):
            return [gradient] * len(window.sizes)
        parts = joining.rows(gradient, window)
        if not is_padded:
            return parts
        is_read = any(map(joining.reaches_padding, parts, shapes))
        if self._objective.step.replicas.most(is_read):
            raise joining.ReadsPadding(messages.reads_padding())
        return list(map(joining.cropped, parts, shapes))
