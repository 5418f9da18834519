"""A loss over the whole window's outputs: gradient caching (Gao et al. 2021).

A forward sweep keeps the outputs. The loss and its gradient are taken on all of
them at once. The engine's sweep then pushes each slice of that gradient back.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.base import Gradients
from gradient_accumulator._backends.internals import losses
from gradient_accumulator._backends.internals.loop import Logs
from gradient_accumulator._backends.internals.state import only_if
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator.strategies.model._network import (
    Item,
    Network,
    Prediction,
    is_float,
)
from gradient_accumulator.strategies.model._passes import Statistics, Totals
from gradient_accumulator.strategies.model._replay import Replay
from gradient_accumulator.strategies.model._window import Window

Keep = Callable[[Gradients, Tensor, Tensor], None]


class CoupledLoss:
    """Computes the window's loss and metrics, and each micro-batch's cotangents.

    Args:
        network: The model.
        replay: Runs the forward sweep.
        trained: The variables to differentiate the loss itself for.
        keep: Takes their gradients, the loss, and the weight to add both with.
        own: The variables that `keep` writes.
    """

    def __init__(
        self,
        network: Network,
        replay: Replay,
        trained: Sequence[Variable],
        keep: Keep,
        own: Sequence[Variable],
    ) -> None:
        self._network = network
        self._replay = replay
        self._trained = trained
        self._keep = keep
        self._head = network.compile(self._loss, own)
        methods = ("compute_loss", "compute_metrics")
        self._needs_x = any(losses.overrides(network.model, name) for name in methods)

    def run(
        self, window: Window, totals: Totals, statistics: Statistics | None
    ) -> tuple[list[Item], Logs]:
        batches = window.micro_batches
        parts = self._replay.sweep(
            "outputs", self._predict, batches, totals, statistics
        )
        data = [keras.utils.unpack_x_y_sample_weight(batch) for batch in batches]
        data = [(x if self._needs_x else None, y, weight) for x, y, weight in data]
        whole = self._join(data, window), self._join(parts, window)
        del parts
        replicas = [None] * self._network.replicas.local
        cotangents, logs = self._head.map(replicas, *whole, totals)[0]
        del whole
        slices = [_slices(cotangent, window) for cotangent in cotangents]
        return [Item(b, [s[i] for s in slices]) for i, b in enumerate(batches)], logs

    def _predict(self, batch: Any, totals: Totals, statistics: Any) -> Prediction:
        network = self._network
        watch = network.watch(batch, totals, statistics=statistics)
        with network.as_part(batch, totals), watch as seen:
            return network.prediction(network.predict(batch), seen)

    def _join(self, parts: list[Any], window: Window) -> Any:
        gather = self._network.replicas.gather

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
            return gather(backend.join(leaves))

        return optree.tree_map(join, *parts)

    def _loss(self, _: None, data: Any, prediction: Prediction, totals: Totals) -> Any:
        network = self._network
        leaves, structure = optree.tree_flatten(prediction)

        def objective(floats: list[Tensor]) -> tuple[Tensor, Tensor]:
            given = iter(floats or prediction.floats())
            watched: Any = structure.unflatten(
                next(given) if is_float(x) else x for x in leaves
            )
            with losses.with_additions(network.model, watched.additions):
                loss = network.loss(data, watched.y_pred())
            return network.scaled(ops.sum(loss)), ops.mean(loss)

        floats = prediction.floats()
        metrics = network.model.metrics_variables
        with contextlib.ExitStack() as stack:
            # Every replica computes the same; the metrics must count it once.
            if network.replicas.total > 1:
                stack.enter_context(losses.as_on_one_device())
                stack.enter_context(
                    only_if(ops.equal(backend.replica_index(), 0), metrics)
                )
            stack.enter_context(
                losses.weighting_trackers(network.model, totals.samples, 1)
            )
            wanted = floats if self._trained else []
            loss, gradients, cotangents = backend.gradients(
                objective, self._trained, wanted
            )
            logs = network.update_metrics(data, prediction)
        self._keep(gradients, loss, totals.samples / network.replicas.total)
        return cotangents or [None] * len(floats), logs


def _slices(cotangent: Tensor | None, window: Window) -> list[Tensor | None]:
    """Each local micro-batch's part."""
    if cotangent is None or not len(cotangent.shape):
        return [cotangent] * len(window.sizes)
    after = window.samples - window.offset - sum(window.sizes)
    return backend.split(cotangent, [window.offset, *window.sizes, after])[1:-1]


def _window_mean(values: Sequence[Tensor], window: Window, gather: Any) -> Tensor:
    if not is_float(values[0]):
        return values[0]
    pairs = zip(values, window.sizes, strict=True)
    local = sum(value * (size / window.samples) for value, size in pairs if size)
    local = ops.zeros_like(values[0]) + local
    return ops.sum(gather(ops.reshape(local, [1])))
