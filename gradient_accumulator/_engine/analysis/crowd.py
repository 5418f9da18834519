"""Tries a piece on many copies of a few samples, where no trace has cleared it.

Code that reads its tensors in Python has no trace, and may still count the samples that
go to an expert. A few never reach its limit. In a crowd of their copies, the later ones
would get other results than the first.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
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
from gradient_accumulator._engine.analysis.probe_runs import ProbeRuns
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
                hooks = calls.on_operation(functools.partial(_without_copies, copies))
                crowd = call_with(hooks, runs.run, np.tile(np.arange(count), copies))
                return not agree(crowd, [few] * copies, runs.tolerance)
    return False


def _numbers(specs: Sequence[Spec]) -> int:
    return max(1, sum(math.prod(x or 1 for x in spec.shape) for spec in specs))


def _without_copies(copies: int, operation: Any, function: Any, arguments: Any) -> Any:
    """Keras's own layers do most of the work, so they get each row only once."""
    if not (isinstance(operation, keras.Layer) and operation.weights):
        return function(arguments)
    template, tensors = Template.of(arguments)
    rank = min((len(x.shape) for x in tensors), default=0)
    is_known = (
        all(map(stock.is_made_for_rows, graph.operations(operation)))
        and stock.is_made_for_rows(operation, rank)
        and all(map(backend.slices.is_dense, tensors))
    )
    sizes = {tuple(x.shape[:1]) for x in tensors}
    if not is_known or len(sizes) != 1 or sizes <= {(), (0,)}:
        return function(arguments)
    firsts, places = _distinct_rows(tensors)
    parts, most = [], math.ceil(len(places) / copies)
    for rows in np.split(firsts, range(most, len(firsts), most)):
        part = template.filled([ops.take(x, rows, axis=0) for x in tensors])
        parts.append(Template.of(call_with(calls.on_no_operation(), function, part)))
    results = zip(*(tensors for _, tensors in parts), strict=True)
    return parts[0][0].filled(
        [ops.take(ops.concatenate(x), places, 0) for x in results]
    )


def _distinct_rows(tensors: Sequence[Tensor]) -> tuple[Array, Array]:
    """The first place of each distinct row, and for each row its number among those."""
    arrays = [ops.convert_to_numpy(x) for x in tensors]
    keys = [
        b"".join(x[i : i + 1].tobytes() for x in arrays) for i in range(len(arrays[0]))
    ]
    return np.unique(keys, return_index=True, return_inverse=True)[1:]
