"""Checks each window's padding, and makes trimmed micro-batches of its samples."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np
import optree
from keras import ops
from keras.utils import unpack_x_y_sample_weight

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.traces import Untraceable
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.facts import Replan
from gradient_accumulator._engine.batch import size_of
from gradient_accumulator._engine.padding import masks, refusals
from gradient_accumulator._engine.padding.check import PaddingCheck, Uncheckable
from gradient_accumulator._engine.padding.runs import OutputAxes
from gradient_accumulator._engine.padding.sequences import (
    SequenceReader,
    Sequences,
)
from gradient_accumulator._engine.step.trimmed import Form, TimeAxis, Trimmed
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.window import Window
from gradient_accumulator._kernel import Array

# What a worker has found of its padding. All of them act on the gravest.
CHECKED, UNCHECKABLE, UNCHUNKABLE, REFUSED = range(4)


def bucket(length: int, size: int, is_compiled: bool) -> int:
    """What a micro-batch that needs `length` of its `size` positions is cut to.

    Where each shape is compiled, the lengths are 16, 32, 48, 64, 96, 128, 192 and so
    on. Elsewhere they are multiples of 8. Short sequences have finer steps.
    """
    if not is_compiled:
        step = min(8, math.ceil(size / 4))
        return min(size, step * math.ceil(max(length, 1) / step))
    needed = max(length, min(16, size / 4), 1)
    power = 2 ** math.ceil(math.log2(needed))
    between = power * 3 // 4
    return min(size, between if between >= max(needed, 48) else power)


def hint(model: keras.Model, window: Window, tell: Callable[[str], None]) -> None:
    """Tells of the option, if it is likely to halve the work."""
    if not (window.filled() and _is_plain(window)):
        return
    share = masks.padding_share(model, window.filled())
    if share > 0.5:
        tell(
            f"{share:.0%} of this window is padding. If the model ignores it, "
            "`trim_padding=True` skips most of that work, with the same result."
        )


def _is_plain(window: Window) -> bool:
    leaves = optree.tree_leaves(window.micro_batches[0])
    return window.can_be_cut() and all(map(backend.slices.is_dense, leaves))


def _size_of_longest(window: Window) -> int:
    """The most samples that a micro-batch has at the window's full length."""

    def elements(batch: Any) -> int:
        return sum(math.prod(x.shape[1:]) for x in masks.inputs_of(batch))

    return int(max((elements(x), size_of(x)) for x in window.filled())[1])


class Trimmer:
    """For one step and kind of batch."""

    def __init__(self, objective: Objective, tell: Callable[[str], None]) -> None:
        self._objective, self._step, self._tell = objective, objective.step, tell
        self._is_compiled = backend.compiling.is_traced(self._step.mode)
        # Whether samples may change their neighbours where the outputs aren't joined.
        self._adds_up: bool | None = None
        self._masks: masks.Masks | None = None
        self._windows = 0
        # What the arrays held at their padded positions when they first had any.
        self._usual: dict[int, Array] = {}
        self._checked: set[Hashable] = set()
        self._layouts: dict[Hashable, OutputAxes] = {}

    def __call__(self, window: Window, objective: Objective) -> Window:
        """The window to run for this objective.

        Raises, on every worker, if trimming would change the window's result.
        """
        most, why, own = self._step.replicas.most, None, CHECKED
        sequences, shares = None, np.ones(1)
        try:
            if not _is_plain(window):
                raise Uncheckable(
                    "an array is sparse, ragged, or has no row for each sample"
                )
            if sequences := self._read(window.filled()):
                shares = self._checked_shares(sequences, _size_of_longest(window))
        except Uncheckable as reason:
            why, own = str(reason), UNCHECKABLE
            # Only with a chunked head is the loss traced.
            if isinstance(reason.__cause__, Untraceable):
                why, own = messages.why_untraceable(reason), UNCHUNKABLE
        except ValueError:
            most(REFUSED)
            raise
        verdict = most(own)
        if verdict == REFUSED:
            raise ValueError(refusals.on_other_worker())
        if verdict == UNCHUNKABLE:
            raise Replan(totals=None, why_no_head=why or "fails on another worker")
        if verdict == UNCHECKABLE:
            raise Replan(
                why_untrimmable=why or "another worker can't check its padding"
            )
        if sequences is None or shares.min() == 1:
            return window
        return self._arranged(window, sequences, shares, objective)

    def _read(self, batches: list[Any]) -> Sequences | None:
        if not batches:
            return None
        if self._masks is None:
            names = masks.input_names(self._step.model, batches[0])
            self._reader = SequenceReader(names)
            self._check = PaddingCheck(self._objective, names)
            self._masks = masks.find_masks(self._step, batches[0])
        by_batch = list(map(self._masks, batches))
        if all(mask.all() for each in by_batch for mask in each):
            return None
        return self._reader.read(batches, by_batch)

    def _checked_shares(self, sequences: Sequences, size: int) -> Array:
        """Checks a sample of each new kind. Those that can't be checked stay whole."""
        self._windows += 1
        # With no embedding to put noise into, one sample at one time shows less.
        if self._windows.bit_count() == 1 and not self._check.runs.has_lookup:
            self._checked.clear()
        self._usual = sequences.fillers | self._usual
        shares, checked = sequences.shares(), len(self._checked)
        for kind, rows in sequences.kinds(self._usual).items():
            by_length = rows[np.argsort(shares[rows], kind="stable")]
            # In a short sample, what the padding adds stands out most.
            for row in dict.fromkeys(by_length[[0, len(rows) // 2, -1]]):
                if kind in self._checked:
                    break
                if layout := self._check.run(sequences, row, size):
                    self._checked.add(kind)
                    known = self._layouts.get(sequences.key, layout)
                    merged = (
                        sorted({*a, *b}) for a, b in zip(known, layout, strict=True)
                    )
                    self._layouts[sequences.key] = tuple(map(tuple, merged))
            if kind not in self._checked:
                shares[rows] = 1
        # A kind that has shown nothing is tried in each window, on the same programs.
        if len(self._checked) > checked:
            self._check.runs.release()
        return shares

    def _arranged(
        self, window: Window, sequences: Sequences, shares: Array, objective: Objective
    ) -> Window:
        groups = np.split(np.arange(len(shares)), np.cumsum(window.sizes)[:-1])
        is_joined = objective.takes_window
        can_sort = len(window.filled()) > 1 and max(window.sizes) > 1
        if can_sort and not objective.keeps_order:
            by_length = np.argsort(-shares, kind="stable")
            if is_joined or self._may_regroup(sequences, by_length):
                groups = _dealt(by_length, window.sizes)
        needs = [shares[rows].max(initial=0) for rows in groups]
        # A round's replicas wait for the slowest, and are compiled as one function.
        local = self._step.replicas.local
        by_round = np.repeat(np.reshape(needs, (-1, local)).max(1), local)
        lengths = [_lengths(sequences, share, self._is_compiled) for share in by_round]
        sizes = tuple(stream.size for stream in sequences.streams)
        if all(each == sizes for each in lengths):
            return window
        number = sequences.target_stream(self._layouts[sequences.key])
        cuts_targets = (
            self._check.can_cut_targets and number is not None and not is_joined
        )
        make = self._all_cut if cuts_targets else self._inputs_cut
        batches = list(map(make, itertools.repeat(sequences), groups, lengths))
        return window.rearranged(batches, np.concatenate(groups))

    def _may_regroup(self, sequences: Sequences, by_length: Array) -> bool:
        if not self._check.is_opaque:
            return True
        if self._adds_up is None:
            pair = by_length[[0, -1]].tolist()
            self._adds_up = self._check.adds_up(sequences, pair)
            self._check.runs.release()
            if not self._adds_up:
                self._tell(
                    "Trimming without sorting: the loss or a metric depends on which "
                    "samples share a micro-batch."
                )
        return self._adds_up

    def _all_cut(self, sequences: Sequences, rows: Array, lengths: Any) -> Any:
        x, y, weight = unpack_x_y_sample_weight(sequences.batch(rows, lengths))
        ((_, number),) = self._layouts[sequences.key][0]
        share = lengths[number] / sequences.streams[number].size
        tensor = ops.convert_to_tensor(share, self._objective.dtype)
        return Trimmed({Form(lengths): x}, share=tensor), y, weight

    def _inputs_cut(self, sequences: Sequences, rows: Array, lengths: Any) -> Any:
        x = unpack_x_y_sample_weight(sequences.batch(rows, lengths))[0]
        padded, y, weight = unpack_x_y_sample_weight(sequences.batch(rows))
        sources = {
            number: (position, axis, sequences.streams[number].is_left)
            for position in sequences.inputs
            for axis, number in sequences.axes[position]
        }
        outputs = tuple(
            tuple(TimeAxis(axis, *sources[number]) for axis, number in axes)
            for axes in self._layouts[sequences.key]
        )
        step = self._step
        is_needed = any(outputs) or step.has_own_loss or step.has_own_metrics
        inputs = Trimmed({Form(lengths, outputs): x}, padded if is_needed else None)
        return inputs, y, weight


def _dealt(by_length: Array, sizes: Sequence[int]) -> list[Array]:
    """The rows of each micro-batch, given all rows from the longest to the shortest.

    The longest go to the smallest micro-batch, so that none needs more elements than
    the largest came with. Among equals they go first, so that memory runs out at once
    if it does at all.
    """
    places = np.argsort(sizes, kind="stable")
    groups = np.split(by_length, np.cumsum(np.sort(sizes))[:-1])
    return [np.sort(groups[rank]) for rank in np.argsort(places)]


def _lengths(sequences: Sequences, share: float, is_compiled: bool) -> tuple[int, ...]:
    """The longest stream's bucket decides the others', or shapes would multiply."""
    sizes = [stream.size for stream in sequences.streams]
    most = max(sizes)
    # A whole number may have been rounded upward, and must not count as the next.
    longest = bucket(math.ceil(share * most - 1e-6), most, is_compiled)
    return tuple(
        bucket(math.ceil(longest * size / most), size, is_compiled) for size in sizes
    )
