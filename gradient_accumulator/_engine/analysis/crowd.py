"""Tries a piece on many copies of a few samples, where no trace has cleared it.

Code that reads its tensors in Python has no trace, and may still count the samples that
go to an expert. A few never reach its limit. In a crowd of their copies, the later ones
would get other results than the first.
"""

import contextlib
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._engine.analysis import harness, stock
from gradient_accumulator._engine.analysis.made_up import with_rows
from gradient_accumulator._engine.analysis.observation import PieceFailed
from gradient_accumulator._engine.analysis.pieces import Piece, Template
from gradient_accumulator._engine.analysis.probe_by_numbers import agree
from gradient_accumulator._engine.analysis.probe_by_trace import judge_by_trace
from gradient_accumulator._engine.analysis.probe_runs import ProbeRuns
from gradient_accumulator._engine.analysis.verdicts import Traits
from gradient_accumulator._engine.batch import numbers_in
from gradient_accumulator._keras import call_with, calls, graph
from gradient_accumulator._kernel import Array, Tensor

_MOST_SAMPLES = 256
# A crowd may always have this many numbers, whatever a micro-batch has.
_FEW_NUMBERS = 2**16


def mixes_in_crowd(piece: Piece, specs: Sequence[Spec], count: int, size: int) -> bool:
    """The crowd is no larger than a micro-batch of `size` real samples, or is small."""
    real = _numbers(with_rows(list(map(Spec.of, piece.tensors)), piece.is_row, size))
    made_up = _numbers(with_rows(specs, piece.is_row, count))
    if 2 * made_up > max(real, _FEW_NUMBERS):
        return False
    with harness.restoring(piece.inside()):
        runs = ProbeRuns(piece, count, specs, records=False)
        few = runs.run()
        room = max(real // made_up, _FEW_NUMBERS // max(made_up, runs.result_size))
        copies = min(_MOST_SAMPLES // count, room)
        # Code may refuse so many samples, as when it has a buffer for a batch.
        with contextlib.suppress(PieceFailed):
            if copies > 1:
                hooks = calls.on_operation(_WithoutCopies(copies))
                crowd = call_with(hooks, runs.run, np.tile(np.arange(count), copies))
                return not agree(crowd, [few] * copies, runs.tolerance)
    return False


def _numbers(specs: Sequence[Spec]) -> int:
    return max(1, sum(numbers_in(spec.shape) for spec in specs))


class _WithoutCopies:
    """Layers with weights do most of the work, so they get each row only once.

    That is, unless the limit could be in one of them.
    """

    def __init__(self, copies: int) -> None:
        self._copies = copies
        self._is_cleared: dict[Hashable, bool] = {}

    def __call__(self, operation: Any, function: Any, arguments: Any) -> Any:
        is_layer = isinstance(operation, keras.Layer) and operation.weights
        alone = functools.partial(call_with, calls.on_no_operation(), function)
        piece = is_layer and Piece.of(None, operation, [operation], alone, arguments)
        if not (piece and self._keeps_rows_apart(piece)):
            return function(arguments)
        firsts, places = _distinct_rows(piece.tensors)
        if any(map(backend.slices.is_recorded, piece.tensors)):
            # The code takes a gradient here, which must reach each copy.
            firsts = places = np.arange(len(places))
        parts, most = [], math.ceil(len(places) / self._copies)
        for rows in np.split(firsts, range(most, len(firsts), most)):
            part = [ops.take(x, rows, axis=0) for x in piece.tensors]
            parts.append(Template.of(alone(piece.arguments.filled(part))))
        results = zip(*(tensors for _, tensors in parts), strict=True)
        return parts[0][0].filled(
            [ops.take(ops.concatenate(x), places, 0) for x in results]
        )

    def _keeps_rows_apart(self, piece: Piece) -> bool:
        layer, tensors = piece.network, piece.tensors
        if not (all(piece.is_row) and all(map(backend.slices.is_dense, tensors))):
            return False
        is_stock = all(map(stock.treats_samples_alone, graph.operations(layer)))
        if is_stock or len(piece.inside()) > 1:
            return is_stock and stock.has_kept_apart(layer, tensors)
        if (key := piece.key()) not in self._is_cleared:
            self._is_cleared[key] = _is_cleared_by_trace(piece)
        return self._is_cleared[key]


def _is_cleared_by_trace(piece: Piece) -> bool:
    try:
        verdict = judge_by_trace(piece, list(map(Spec.of, piece.tensors)), count=2)
    except PieceFailed:
        return False
    return isinstance(verdict, Traits) and all(verdict.is_row)


def _distinct_rows(tensors: Sequence[Tensor]) -> tuple[Array, Array]:
    """The first place of each distinct row, and for each row its number among those."""
    arrays = [ops.convert_to_numpy(x) for x in tensors]
    keys = [
        b"".join(x[i : i + 1].tobytes() for x in arrays) for i in range(len(arrays[0]))
    ]
    return np.unique(keys, return_index=True, return_inverse=True)[1:]
