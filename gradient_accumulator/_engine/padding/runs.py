"""The compiled runs that the check of the padding makes. They change no state."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis import harness, traced
from gradient_accumulator._engine.analysis.made_up import opened
from gradient_accumulator._engine.analysis.sketch import on_host
from gradient_accumulator._engine.batch import size_of
from gradient_accumulator._engine.head import chunks, tracing
from gradient_accumulator._engine.padding.sequences import StreamAxes
from gradient_accumulator._engine.step.forward_pass import ForwardPass, WindowContext
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._keras import Sandbox, call_with, graph, losses
from gradient_accumulator._kernel import Array, Tensor, is_float

# For each tensor of a prediction, its axes that run along a stream.
OutputAxes = tuple[StreamAxes, ...]

# Outputs are compared this many entries at a time, as that takes several temporaries.
_PIECE = 2**19


class Scores(NamedTuple):
    """What the loss and the metrics make of a prediction."""

    # Each of its terms is a sum here, so that any that is a mean adds up over samples.
    loss: Any
    # The state of each metric after its first update, by its place and its name.
    metrics: dict[tuple[int, str], list[Any]]


class PaddingRuns:
    def __init__(self, objective: Objective) -> None:
        self._objective, self._step = objective, objective.step
        self._compiled: dict[Any, Any] = {}
        # Whether `with_noise` has found an embedding to add its noise to.
        self.has_lookup = False
        # Whether the loss or a metric is known to need the targets at full length.
        self.needs_full_targets = False

    def _run(self, method: Callable[..., Any], fixed: Any, *arguments: Any) -> Any:
        leaves, structure = optree.tree_flatten(arguments)
        # Each shape has its own trace, so that all sizes are known in it.
        key = method, fixed, structure, *(tuple(leaf.shape) for leaf in leaves)

        def call(tensors: Any) -> Any:
            return method(*fixed, *tensors)

        if key not in self._compiled:
            self._compiled[key] = harness.compiled(
                self._step, call, is_compared=True, is_pure=False
            )
        return self._compiled[key](backend.buffers.to_tensors(arguments))

    def release(self) -> None:
        """Frees the compiled programs, which would otherwise add to training's peak."""
        self._compiled.clear()

    def predict(self, batch: Any) -> Prediction:
        return Prediction(*self._run(self._predict, (), batch))

    def _predict(self, batch: Any) -> Prediction:
        variables = self._step.model.trainable_variables
        with Sandbox((v, opened(v)) for v in variables if is_float(v)):
            return self._forward(batch)

    def _forward(self, batch: Any) -> Prediction:
        seen = ForwardPass(self._objective.samples(batch), "frozen")
        hooks = [*seen.hooks(), *self._step.remat_hooks(batch)]
        y_pred = call_with(hooks, self._step.predict, batch)
        return self._objective.prediction(y_pred, seen)

    def shapes(self, batch: Any) -> list[tuple[int, ...]]:
        """Those of the prediction's tensors, for which nothing need be compiled."""

        def shapes_of(batch: Any, _: Sandbox) -> list[tuple[int, ...]]:
            return [tuple(x.shape) for x in optree.tree_leaves(self._forward(batch))]

        return harness.trace(self._step, shapes_of, [batch] * self._step.replicas.local)

    def with_noise(
        self, batch: Any, vectors: dict[int, int], padding: list[Any], real: list[Any]
    ) -> tuple[Prediction, list[Any]]:
        """The prediction with noise in the padding's embeddings, and what that reaches.

        Args:
            batch: Whole or cut.
            vectors: For the position of each input that holds a vector at each
                position, the number of its stream.
            padding: For each stream, 1 at the padded positions and 0 elsewhere.
            real: For each of the prediction's floats, the positions from which a
                gradient is pushed back.

        Returns:
            The prediction, and for each stream the gradient that each position
            gets. A mask makes that exactly zero, which no distance does.
        """
        fixed = (tuple(vectors.items()),)
        prediction, gradients = self._run(self._with_noise, fixed, batch, padding, real)
        return Prediction(*prediction), list(map(on_host, gradients))

    def _with_noise(
        self, vectors: Any, batch: Any, padding: list[Tensor], real: list[Tensor]
    ) -> Any:
        def scalar(probes: list[Tensor]) -> tuple[Tensor, Prediction]:
            def on_lookup(ids: Tensor, embeddings: Tensor) -> Tensor:
                for probe, is_padding in zip(probes, padding, strict=True):
                    if tuple(ids.shape) == (size_of(batch), probe.shape[0]):
                        self.has_lookup = True
                        # This much wins a maximum, and doesn't yet saturate a gate.
                        embeddings = _plus_noise(
                            embeddings, 2 * is_padding, varies=True
                        )
                        embeddings = _plus_noise(embeddings, probe)
                return embeddings

            leaves, structure = optree.tree_flatten(batch)
            # These get no noise of any size, as their values may decide their mask.
            for position, stream in vectors:
                leaves[position] = _plus_noise(leaves[position], probes[stream])
            hooks = [graph.on_lookup(on_lookup)]
            prediction = call_with(hooks, self._predict, structure.unflatten(leaves))
            sums = map(_weighted_sum, prediction.floats(), real)
            return sum(sums, 0 * sum(map(ops.sum, probes))), prediction

        zeros = list(map(ops.zeros_like, padding))
        prediction, _, gradients = backend.gradients.compute(scalar, [], zeros)
        return prediction, gradients

    def scores(self, batch: Any, prediction: Prediction, share: float = 1) -> Scores:
        """`share` is as in `Trimmed`."""
        left = np.array(share, "float32")
        scores = self._run(
            self._by_chunks, (self._scores, False), batch, prediction, left
        )
        return Scores(*optree.tree_map(on_host, scores))

    def _by_chunks(self, method: Any, is_scalar: bool, *inputs: Any) -> Any:
        """`method(*inputs)`, with no whole logits. Only a scalar has a gradient."""
        if not self._step.head:
            return method(*inputs)
        objective, specs = self._objective, traced.specs_of(inputs)
        made = tracing.trace(lambda x: method(*x), specs, objective.state)
        one = ops.ones((), objective.dtype)
        learning = chunks.Learning(made.results, one, []) if is_scalar else None
        results, pushed = chunks.evaluate(made, made.results, inputs, learning=learning)
        return results + pushed if is_scalar else results

    def _scores(self, batch: Any, prediction: Prediction, share: Tensor) -> Scores:
        step = self._step
        loss = self._loss(batch, prediction)
        self.needs_full_targets |= bool(len(loss.shape))

        updated: list[keras.Metric] = []

        def note(metric: keras.Metric, values: Tensor, weight: Any) -> None:
            updated.append(metric)
            # Only a weight for each position can make up for the padding that is cut.
            self.needs_full_targets |= len(getattr(weight, "shape", ())) < 2

        update = functools.partial(
            step.update_metrics, batch, prediction.y_pred(), None
        )
        hooks = [*losses.on_update(updated.append), losses.instead_of_mean(note)]
        call_with(hooks, update)
        state = step.model.metrics_variables
        with Sandbox((v, ops.zeros(v.shape, v.dtype)) for v in state):
            call_with([losses.weighting_means(list, None, None, share)], update)
            metrics = {
                (index, metric.name): [ops.copy(v.value) for v in metric.variables]
                for index, metric in enumerate(updated)
            }
        return Scores(ops.sum(loss), metrics)

    def _loss(self, batch: Any, prediction: Prediction) -> Tensor:
        objective = self._objective
        samples, terms = objective.samples(batch), objective.dry_run.calls.terms
        context = WindowContext(samples, ops.ones((len(terms),), objective.dtype))
        hooks = ForwardPass(samples, None, context).hooks(add_loss=False, norms=False)
        return call_with(hooks, objective.loss, batch, prediction)

    def counted(
        self, batch: Any, prediction: Prediction, real: list[Array]
    ) -> list[Array]:
        """For each float, the positions that are real or that the loss reads."""
        flags = self._run(self._counted, (), batch, prediction, real)
        return [on_host(x) > 0 for x in flags]

    def _counted(
        self, batch: Any, prediction: Prediction, real: list[Tensor]
    ) -> list[Tensor]:
        def loss(*inputs: Any) -> Tensor:
            return ops.cast(ops.sum(self._loss(*inputs)), self._objective.dtype)

        def scalar(floats: list[Tensor]) -> tuple[Tensor, None]:
            return self._by_chunks(
                loss, True, batch, prediction.with_floats(floats)
            ), None

        def or_read(flags: Tensor, gradient: Tensor | None) -> Tensor:
            if gradient is None:
                return flags
            is_read = _by_position(ops.any, ops.abs(gradient) > 0, flags)
            return ops.logical_or(flags, is_read)

        gradients = backend.gradients.compute(scalar, [], prediction.floats())[2]
        return list(map(or_read, real, gradients))

    def gap(self, one: Prediction, other: Prediction, counted: list[Array]) -> float:
        """The largest difference of two entries at a position that is counted.

        It is relative to the output's size at those positions.
        """
        return max(map(self._gap, one.floats(), other.floats(), counted), default=0)

    def _gap(self, one: Tensor, other: Tensor, counted: Array) -> float:
        if not counted.ndim:
            return self._gap(one[None], other[None], counted[None])
        if not (counted.any() and math.prod(one.shape)):
            return 0
        axis, pieces = _pieces(tuple(one.shape), counted)

        def measure(usual: float) -> Array:
            run = functools.partial(self._run, _measure, (axis,), one, other, counted)
            return np.array([on_host(run(x, np.array(usual, "f"))) for x in pieces])

        # The largest entry would be no measure, as a model may set some to -1e9.
        total, count, _ = measure(1).sum(0)
        return float(np.nan_to_num(measure(total / max(count, 1))[:, 2]).max())


def _pieces(shape: tuple[int, ...], counted: Array) -> tuple[int, Array]:
    """An axis, and rows of indices along it that together cover all that is counted."""
    axis = max(range(len(shape)), key=lambda i: (counted.shape[i], shape[i]))
    is_needed = np.moveaxis(counted, axis, 0).reshape(counted.shape[axis], -1).any(1)
    indices = np.flatnonzero(np.broadcast_to(is_needed, shape[axis])).astype("int32")
    most = math.ceil(_PIECE * shape[axis] / math.prod(shape))
    count = math.ceil(len(indices) / most)
    # The last row is filled up from the first, so that one program serves them all.
    return axis, np.resize(indices, (count, math.ceil(len(indices) / count)))


def _measure(
    axis: int, one: Tensor, other: Tensor, counted: Tensor, piece: Tensor, usual: Tensor
) -> Tensor:
    """The sum of a piece's sizes, how many aren't zero, and its largest gap."""
    if counted.shape[axis] > 1:
        counted = ops.take(counted, piece, axis)
    one, other = (
        ops.where(counted, ops.cast(ops.take(x, piece, axis), "float32"), 0)
        for x in (one, other)
    )
    size = ops.maximum(ops.abs(one), ops.abs(other))
    gap = ops.max(ops.abs(one - other) / (size + usual))
    return ops.stack([ops.sum(ops.minimum(size, 1e3)), ops.sum(ops.sign(size)), gap])


def _by_position(
    reduce: Callable[..., Tensor], values: Tensor, flags: Tensor
) -> Tensor:
    """Reduces `values` to the shape of `flags`, which has one for each position."""
    axes = [axis for axis, size in enumerate(flags.shape) if size == 1]
    return reduce(values, axes, keepdims=True) if axes else values


def _weighted_sum(output: Tensor, is_real: Tensor) -> Tensor:
    """Its gradient is the same at each real position, and zero at any other."""
    sizes = zip(output.shape, is_real.shape, strict=True)
    shape = [n if axis and flags == 1 else 1 for axis, (n, flags) in enumerate(sizes)]
    factors = np.random.default_rng(0).uniform(-1, 1, shape).astype("float32")
    products = ops.multiply(ops.cast(output, "float32"), factors)
    return ops.sum(ops.where(is_real, _by_position(ops.sum, products, is_real), 0))


def _plus_noise(sequences: Tensor, sizes: Tensor, varies: bool = False) -> Tensor:
    """Adds a fixed pattern, times the size that `sizes` has for each position.

    Unless it `varies`, all positions have the same pattern.
    """
    length, *rest = sequences.shape[1:]
    noise = (
        np.random.default_rng(0)
        .uniform(-1, 1, (length if varies else 1, *rest))
        .astype("float32")
    )
    scaled = ops.multiply(ops.reshape(sizes, [length] + [1] * len(rest)), noise)
    return sequences + ops.cast(scaled, sequences.dtype)
