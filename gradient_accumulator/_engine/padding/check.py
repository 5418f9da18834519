"""Finds out by trying whether a model, its loss and its metrics ignore the padding.

A sample goes through the network with one padded position, and with all. In the second
run the padding's embeddings are noise, and no gradient may reach them. The outputs must
agree wherever they count, and so must their gradients. The loss and the metrics must
then come out the same, whatever stands in for the outputs at the padded positions.

The padded length is the real one, as a shorter one could hide what depends on it. So a
prediction is as large as a micro-batch's, and none is kept while the network runs
backward, nor a second one while the loss runs.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
from keras import ops

from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.deferred.operations import by_position
from gradient_accumulator._engine.padding import refusals
from gradient_accumulator._engine.padding.masks import inputs_of, is_mask_name
from gradient_accumulator._engine.padding.runs import OutputAxes, PaddingRuns, Scores
from gradient_accumulator._engine.padding.sequences import Sequences, Stream
from gradient_accumulator._engine.step.packing import Packed, is_packed
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.step.trimmed import padded_back
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._keras import call_with
from gradient_accumulator._kernel import Array, Tensor, is_float

# A mask that subtracts 100 from a score leaves less of a gradient than this share.
_NO_GRADIENT = 1e-30


class Uncheckable(Exception):
    """Says why the check can't be made. Nothing is trimmed then."""


class _Sample(NamedTuple):
    """Copies of one sample, and what is known of outputs that are not kept."""

    sequences: Sequences
    # For each stream, the positions that stay.
    lengths: list[int]
    full: Any
    cut: Any
    # For each tensor of the prediction, its shape at full length and its axes.
    shapes: list[tuple[int, ...]]
    layout: OutputAxes
    # For each float among them, its shape and axes, and which positions are real.
    floats: list[Any]
    real: list[Array]

    def is_padding(self) -> list[Array]:
        """For each stream, the positions that are cut."""
        return list(map(Stream.is_padding, self.sequences.streams, self.lengths))


class PaddingCheck:
    def __init__(self, objective: Objective, names: list[str]) -> None:
        self.runs = PaddingRuns(objective)
        self._model, self._names = objective.step.model, names
        is_opaque = objective.dry_run.has_opaque_loss
        self.is_opaque = is_opaque or objective.step.has_opaque_metrics()
        # Whether the loss and the metrics can do without the targets' padding too.
        self.can_cut_targets = not self.is_opaque
        # These are loose, so that rounding never counts. The noise finds what is faint.
        self._tolerance = 1e-1 if objective.is_narrow else 1e-3

    def run(self, sequences: Sequences, row: int, size: int) -> OutputAxes | None:
        """Raises if trimming would change a sample. `size` is a micro-batch's.

        Returns None if the sample's loss isn't finite, so that it shows nothing.
        """
        # Two copies cost least, but code may be written for the micro-batch's size.
        if size > 2:
            with contextlib.suppress(Uncheckable):
                return self._run(sequences, [row] * 2)
        return self._run(sequences, [row] * size)

    def _run(self, sequences: Sequences, rows: list[int]) -> OutputAxes | None:
        sample = self._sample(sequences, rows)
        with _as_uncheckable("the model or its loss"):
            whole, gradients = self._with_noise(sample)
            scores = (
                self.runs.scores(sample.full, whole) if any(sample.layout) else None
            )
            if scores is not None and not np.isfinite(scores.loss):
                return None
            counted = self.runs.counted(sample.full, whole, sample.real)
        restored = _padded_back(self.runs.predict(sample.cut), sample)
        gap = self.runs.gap(whole, restored, counted)
        has_same_masks = _same_masks(whole, restored)
        del restored
        if scores is not None:
            for guess in _guesses(sample):
                whole, filled = _filled(whole, sample, guess)
                _refuse_other_scores(scores, self.runs.scores(sample.full, filled))
                del filled
        del whole

        is_reached = _reaches_padding(sample, gradients)
        if not is_reached and 0 < gap <= self._tolerance:
            # A fresh model's outputs hardly depend on anything, so a small gap may be a
            # large share of what does. Gradients have no such offset.
            is_reached = self._differ_when_cut(sample, gradients)
        if gap > self._tolerance and not is_reached:
            one, other = (self._with_noise(sample)[0] for _ in range(2))
            if self.runs.gap(one, other, counted) > self._tolerance / 10:
                raise Uncheckable("the model draws numbers that can't be switched off")
        if is_reached or gap > self._tolerance or not has_same_masks:
            is_left = any(stream.is_left for stream in sequences.streams)
            raise ValueError(refusals.network_reads(self._model, is_left))
        if scores is not None and self.can_cut_targets:
            self.can_cut_targets = self._agrees_when_cut(sample, scores)
        return sample.layout

    def _sample(self, sequences: Sequences, rows: list[int]) -> _Sample:
        lengths, streams = sequences.lengths_of(rows[0]), sequences.streams
        full, cut = sequences.batch(rows), sequences.batch(rows, lengths)
        with _as_uncheckable("the model"):
            shapes = self.runs.shapes(full)
        short = self._predict_short(sequences, cut)
        layout = self._layout(short, shapes, streams, lengths)
        is_taken = list(map(is_float, optree.tree_leaves(short)))
        floats = list(itertools.compress(zip(shapes, layout, strict=True), is_taken))
        is_real = [stream.is_real[rows[0]] for stream in streams]
        real = [_entries(*each, streams, is_real) for each in floats]
        return _Sample(sequences, lengths, full, cut, shapes, layout, floats, real)

    def _with_noise(self, sample: _Sample) -> tuple[Prediction, list[Array]]:
        amounts = [x.astype("float32") for x in sample.is_padding()]
        vectors = self._vectors(sample.sequences, sample.full)
        return self.runs.with_noise(sample.full, vectors, amounts, sample.real)

    def _differ_when_cut(self, sample: _Sample, gradients: list[Array]) -> bool:
        amounts = [np.zeros(n, "float32") for n in sample.lengths]
        vectors = self._vectors(sample.sequences, sample.full)
        pairs = zip(sample.real, sample.floats, strict=True)
        real = [_cropped(flags, axes, sample) for flags, (_, axes) in pairs]
        others = self.runs.with_noise(sample.cut, vectors, amounts, real)[1]
        norm = np.linalg.norm
        return any(
            norm(own[~cut] - other) > 3 * self._tolerance * norm(other)
            for own, other, cut in zip(
                gradients, others, sample.is_padding(), strict=True
            )
        )

    def _agrees_when_cut(self, sample: _Sample, scores: Scores) -> bool:
        number = sample.sequences.target_stream(sample.layout)
        if number is None or self.runs.needs_full_targets:
            return False
        # Padding may add a constant, or to a count, whatever the outputs are.
        share = sample.lengths[number] / sample.sequences.streams[number].size
        cut = self.runs.scores(sample.cut, self.runs.predict(sample.cut), share=share)
        return _agree(scores, cut, self._tolerance)

    def adds_up(self, sequences: Sequences, rows: list[int]) -> bool:
        """Whether the loss and the metrics of two samples are those of each, added.

        Only then may a sample change its neighbours.
        """
        batches = map(sequences.batch, (rows, [rows[0]] * 2, [rows[1]] * 2))
        try:
            with _as_uncheckable("the loss"):
                both, one, other = (
                    self.runs.scores(x, self.runs.predict(x)) for x in batches
                )
        except Uncheckable:
            return False
        mean = optree.tree_map(lambda a, b: (a + b) / 2, one, other)
        return _agree(both, mean, self._tolerance / 100)

    def _predict_short(self, sequences: Sequences, batch: Any) -> Prediction:
        try:
            return self.runs.predict(batch)
        except Exception as error:
            if harness.is_final(error):
                raise
            cut = [x for x, y in zip(self._names, sequences.axes, strict=False) if y]
            raise ValueError(refusals.fixed_length(self._model, cut, error)) from error

    def _layout(
        self, short: Prediction, shapes: Any, streams: list[Stream], lengths: list[int]
    ) -> OutputAxes:
        """An axis runs along the stream that has lost as many positions as it has."""
        lost = [stream.size - n for stream, n in zip(streams, lengths, strict=True)]
        layout = []
        for tensor, shape in zip(optree.tree_leaves(short), shapes, strict=True):
            axes = []
            for axis, (own, full) in enumerate(zip(tensor.shape, shape, strict=False)):
                candidates = [i for i, count in enumerate(lost) if count == full - own]
                if own != full and not candidates:
                    cut = tuple(tensor.shape)
                    raise ValueError(refusals.other_shape(self._model, cut, shape))
                if own != full:
                    gaps = [abs(streams[i].size - full) for i in candidates]
                    axes.append((axis, candidates[np.argmin(gaps)]))
            layout.append(tuple(axes))
        return tuple(layout)

    def _vectors(self, sequences: Sequences, batch: Any) -> dict[int, int]:
        inputs = zip(inputs_of(batch), self._names, sequences.axes, strict=False)
        return {
            position: axes[0][1]
            for position, (x, name, axes) in enumerate(inputs)
            if axes and len(x.shape) > 2 and is_float(x) and not is_mask_name(name)
        }


def _refuse_other_scores(goal: Scores, scores: Scores) -> None:
    """Raises if the loss or a metric has changed with the outputs at the padding."""

    def differs(one: Any, other: Any) -> bool:
        # A value that is no probability may give NaN, even at a weight of zero.
        is_valid = np.isfinite(one).all() and np.isfinite(other).all()
        return bool(is_valid) and not np.allclose(one, other, 1e-5, 0)

    if differs(goal.loss, scores.loss):
        raise ValueError(refusals.loss_reads())
    # A metric comes after the one that holds it, and has the better name.
    for key in sorted(goal.metrics, reverse=True):
        if any(map(differs, goal.metrics[key], scores.metrics[key])):
            raise ValueError(refusals.metric_reads(key[1]))


def _agree(one: Scores, other: Any, tolerance: float) -> bool:
    pairs = zip(optree.tree_leaves(one), optree.tree_leaves(other), strict=True)
    return all(np.allclose(a, b, tolerance, 0) for a, b in pairs)


@contextlib.contextmanager
def _as_uncheckable(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if harness.is_final(error):
            raise
        message = str(error).strip().partition("\n")[0][:200]
        raise Uncheckable(f"{what} can't be checked ({message})") from error


def _entries(
    shape: Sequence[int], axes: Any, streams: list[Stream], flags: list[Array]
) -> Array:
    """Which entries of an output are at flagged positions. It broadcasts to `shape`."""
    is_flagged = np.ones([1] * len(shape), bool)
    for axis, number in axes:
        # An output that is longer or shorter than its stream ends where that does.
        step, size = -1 if streams[number].is_left else 1, shape[axis]
        along = np.concatenate([np.ones(size, bool), flags[number][::step]])[-size:]
        is_flagged = is_flagged & along[::step].reshape(
            -1, *[1] * (len(shape) - axis - 1)
        )
    return is_flagged


def _cropped(flags: Array, axes: Any, sample: _Sample) -> Array:
    """Each axis loses as many positions as its stream does."""
    for axis, number in axes:
        stream = sample.sequences.streams[number]
        lost = stream.size - sample.lengths[number]
        kept = np.arange(flags.shape[axis] - lost) + lost * stream.is_left
        flags = flags.take(kept, axis)
    return flags


def _guesses(sample: _Sample) -> Iterator[tuple[int, int]]:
    """Labels, each with a sign, so that the padding's is guessed right and wrong."""
    sequences = sample.sequences
    labels = (sequences.fillers.get(position) for position in sequences.targets)
    numbers = [x.item() for x in labels if x is not None and x.size == 1]
    return itertools.product(dict.fromkeys([0, 1, *numbers]), (1, -1))


def _filled(
    whole: Prediction, sample: _Sample, guess: tuple[int, int]
) -> tuple[Prediction, Prediction]:
    """The prediction with the guess at its padding, and the same for the loss to read.

    They differ for deferred outputs, of which the first has only the operands filled.
    """
    (label, sign), streams = guess, sample.sequences.streams
    stays, floats, is_cut = [~x for x in sample.is_padding()], [], {}

    def fill(output: Tensor, where: Array, classes: Array) -> Tensor:
        values = np.asarray(sign * (0.05 + 0.9 * (classes == label)), "float32")
        return ops.where(where, ops.cast(values, output.dtype), output)

    for output, (shape, axes) in zip(whole.floats(), sample.floats, strict=True):
        has_classes = len(shape) > 1 and len(shape) - 1 not in dict(axes)
        where = np.asarray(~_entries(shape, axes, streams, stays))
        floats.append(
            fill(output, where, np.arange(shape[-1]) if has_classes else np.array(0))
        )
        is_cut[id(floats[-1])] = where

    def fill_deferred(packed: Packed) -> Packed:
        if not packed.deferred:
            return packed
        ((recipe, tensors),) = packed.deferred.items()
        where, logits = is_cut[id(recipe.rows_among(tensors))], recipe.unpacked(tensors)
        filled = call_with(by_position(), fill, logits, where, np.arange(recipe.width))
        return packed._replace(deferred=filled.packed())

    whole = whole.with_floats(floats)
    outputs = optree.tree_map(fill_deferred, whole.outputs, is_leaf=is_packed)
    return whole, whole._replace(outputs=outputs)


def _padded_back(short: Prediction, sample: _Sample) -> Prediction:
    tensors, structure = optree.tree_flatten(short)
    for index, axes in enumerate(sample.layout):
        for axis, number in axes:
            extra = sample.shapes[index][axis] - tensors[index].shape[axis]
            is_left = sample.sequences.streams[number].is_left
            tensors[index] = padded_back(tensors[index], axis, extra, is_left)
    return Prediction(*structure.unflatten(tensors))


def _reaches_padding(sample: _Sample, gradients: list[Array]) -> bool:
    def reaches(gradient: Array, stream: Stream, length: int) -> bool:
        sizes = np.abs(np.nan_to_num(gradient))
        # This takes in the one padded position that stays, if there are any more.
        is_padding = stream.is_padding(length - (length < stream.size))
        return bool((sizes[is_padding] > _NO_GRADIENT * sizes.max()).any())

    return any(map(reaches, gradients, sample.sequences.streams, sample.lengths))


def _same_masks(one: Prediction, other: Prediction) -> bool:
    """Keras's loss divides by what an output's mask counts, whatever its weights."""
    pairs = zip(optree.tree_leaves(one), optree.tree_leaves(other), strict=True)
    return all(ops.all(ops.equal(a, b)) for a, b in pairs if ops.dtype(a) == "bool")
