"""Makes a large batch of batches that differ in shape."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import optree
from keras import ops

from gradient_accumulator._engine.batch import can_join, size_of, target_shapes
from gradient_accumulator._engine.summing.joining import with_padding_value
from gradient_accumulator.testing._report import Measurement


def padded_alike(batches: list[Any]) -> list[Any] | None:
    """The batches, each padded to the longest; None if that doesn't make them alike."""
    if len(set(map(optree.tree_structure, batches))) > 1:
        return None
    columns = list(zip(*map(optree.tree_leaves, batches), strict=True))
    if any(len({len(x.shape) for x in column}) > 1 for column in columns):
        return None
    structure, rows = optree.tree_structure(batches[0]), map(_padded, columns)
    padded = list(map(structure.unflatten, zip(*rows, strict=True)))
    return padded if can_join(padded) else None


def _padded(tensors: Any) -> list[Any]:
    shapes = [tuple(x.shape)[1:] for x in tensors]
    if len(set(shapes)) == 1:
        return list(tensors)
    arrays = [np.asarray(ops.convert_to_numpy(x)) for x in tensors]
    padded = with_padding_value(arrays, np.max(shapes, 0))
    return [ops.convert_to_tensor(x, ops.dtype(tensors[0])) for x in padded]


def mean_of(measure: Callable[[Any], Measurement], batches: list[Any]) -> Measurement:
    """The batches' gradients and logs, weighted by their first target's elements."""
    weights = [size_of(x) * math.prod(target_shapes(x)[0]) for x in batches]
    parts = [(each.gradients, each.logs) for each in map(measure, batches)]
    gradients, logs = optree.tree_map(lambda *xs: np.average(xs, 0, weights), *parts)
    return Measurement(gradients, logs=logs)
