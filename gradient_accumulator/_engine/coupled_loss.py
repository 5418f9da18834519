"""A loss over the whole window's outputs: gradient caching (Gao et al. 2021).

A forward sweep keeps the outputs. The loss and its gradient are taken on all of
them at once. The last sweep then pushes each slice of that gradient back.
"""

from collections.abc import Sequence
from typing import Any

import keras
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.objectives import Objective, Prediction
from gradient_accumulator._engine.plan import Contribution, MicroBatch, Plan, Totals
from gradient_accumulator._engine.sums import Sums
from gradient_accumulator._engine.sweeper import Sweeper
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import losses
from gradient_accumulator._kernel import Tensor, is_float


class OutputGradients:
    """The stage that takes the loss and metrics, and the gradient for each output."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._step = objective.step

    def __call__(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        predictions, plan = sweeper.replay(self._predict, plan)
        # Keras's own loss and metrics don't read the inputs, so spare joining them.
        needs_x = self._step.has_own_loss or self._step.has_own_metrics
        data = map(keras.utils.unpack_x_y_sample_weight, window.micro_batches)
        batches = [(x if needs_x else None, y, weight) for x, y, weight in data]
        whole = self._join(batches, window), self._join(predictions, window)
        del predictions
        sums = sweeper.sums
        gradients, contribution = sweeper.once(
            self._on_window, *whole, plan.totals, fixed=(sums,), writes=sums.variables
        )
        del whole
        slices = [_slices(gradient, window) for gradient in gradients]
        by_batch = [[parts[i] for parts in slices] for i in range(len(window.sizes))]
        plan = plan.with_each("output_gradients", by_batch)
        return plan._replace(contribution=contribution)

    def _predict(self, batch: MicroBatch, totals: Totals) -> Prediction:
        objective = self._objective

        def predict() -> Prediction:
            y_pred, seen = objective.watch(objective.forward, batch.data, totals)
            return objective.prediction(y_pred, seen)

        return objective.as_part(batch.data, totals, predict)

    def _join(self, parts: list[Any], window: Window) -> Any:
        gather = self._step.replicas.gather

        def join(*leaves: Tensor) -> Tensor:
            shapes = [tuple(leaf.shape) for leaf in leaves]
            if not shapes[0]:
                return _window_mean(leaves, window, gather)
            if shapes != [(size, *shapes[0][1:]) for size in window.sizes]:
                raise ValueError(
                    "A coupled loss joins the micro-batches' targets and outputs, so "
                    "these must have one row per sample and otherwise the same shape. "
                    f"Received: the shapes {shapes}, for {window.sizes} samples. Pad "
                    "them alike, and compare samples in the loss, not in the model."
                )
            return gather(ops.concatenate(list(leaves)))

        return optree.tree_map(join, *parts)

    def _on_window(
        self, sums: Sums, data: Any, whole: Prediction, totals: Totals
    ) -> tuple[list[Tensor | None], Contribution]:
        step, variables = self._step, self._objective.variables

        def run() -> Any:
            found = backend.gradients.compute(
                lambda floats: self._loss(data, _with_floats(whole, floats)),
                variables,
                whole.floats() if variables else [],
            )
            return *found, step.update_metrics(data, whole.y_pred())

        loss, gradients, by_output, logs = self._objective.as_part(None, totals, run)
        # These are the gradients of weights that the loss itself reads. They don't
        # count towards the divisor, as the last sweep counts every sample.
        weight = totals.samples / step.replicas.total
        given = sums.add(enumerate([*gradients, loss]), weight, False, counts=0)
        by_output = by_output or [None] * len(whole.floats())
        return by_output, Contribution.of(logs, given, len(variables))

    def _loss(self, data: Any, prediction: Prediction) -> tuple[Tensor, Tensor]:
        """The scalar to differentiate, and the one to log."""
        objective, step = self._objective, self._step
        added = [(objective.layers[i], x) for i, x in prediction.added_losses.items()]
        with losses.added_losses(step.model, added, step.freezes_losses):
            loss = step.loss(data, prediction.y_pred())
        return objective.scaled(ops.sum(loss)), ops.mean(loss)


def _with_floats(prediction: Prediction, floats: list[Tensor]) -> Any:
    """The prediction with these tensors, if any, in place of its `floats()`."""
    given = iter(floats or prediction.floats())
    return optree.tree_map(lambda x: next(given) if is_float(x) else x, prediction)


def _slices(gradient: Tensor | None, window: Window) -> list[Tensor | None]:
    """Each local micro-batch's part."""
    if gradient is None or not len(gradient.shape):
        return [gradient] * len(window.sizes)
    after = window.samples - window.offset - sum(window.sizes)
    return backend.buffers.split(gradient, [window.offset, *window.sizes, after])[1:-1]


def _window_mean(values: Sequence[Tensor], window: Window, gather: Any) -> Tensor:
    if not is_float(values[0]):
        return values[0]
    pairs = zip(values, window.sizes, strict=True)
    local = sum(value * (size / window.samples) for value, size in pairs if size)
    local = ops.zeros_like(values[0]) + local
    return ops.sum(gather(ops.reshape(local, [1])))
