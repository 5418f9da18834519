"""Measures, cuts and joins batches, which are nested arrays of any form."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._kernel import Tensor, is_float

# A step may join a few views of each sample. More rows are a bag's, or tokens.
MOST_VIEWS = 4


def size_of(batch: Any) -> Tensor:
    """The number of samples; a tensor in a graph that doesn't know it yet."""
    for leaf in optree.tree_leaves(batch):
        if len(leaf.shape):
            size = leaf.shape[0]
            return ops.shape(leaf)[0] if size is None else size
    raise ValueError(
        f"A batch must hold an array with a batch axis. Received: {batch!r}."
    )


def is_folded(tensor: Tensor, samples: int) -> bool:
    """Whether its rows are known to be those of bags, such as tiles or frames.

    Rows that are mere vectors are taken for tokens.
    """
    return len(tensor.shape) > 2 and (tensor.shape[0] or 0) > MOST_VIEWS * samples


def sample_shapes(batch: Any) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape[1:]) for leaf in optree.tree_leaves(batch)]


def _targets(batch: Any) -> Any:
    # A step of the user's may take a batch of any form.
    is_pair = isinstance(batch, tuple | list) and len(batch) in (2, 3)
    x, y = batch[:2] if is_pair else (batch, None)
    return x if y is None else y


def target_shapes(batch: Any) -> list[tuple[int, ...]]:
    return sample_shapes(_targets(batch))


def sequence_target(batch: Any) -> Tensor | None:
    leaves = optree.tree_leaves(_targets(batch))
    return next((leaf for leaf in leaves if len(leaf.shape) > 1), None)


def positions_of(batch: Any) -> Tensor:
    """The entries for each sample, in the first target that has several."""
    target = sequence_target(batch)
    return 1 if target is None else math.prod(ops.shape(target)[1:])


def shows_padding(batches: list[Any]) -> bool:
    """Whether some sequences start or end with zeros, other than one that all have.

    A sequence has a token at each position, or a vector of floats.
    """
    inputs = [keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in batches]
    for leaf in optree.tree_leaves(inputs):
        # A batch that is padded to its longest sample has no padding if that is alone.
        is_sequence = len(leaf.shape) == 2 + is_float(leaf) and leaf.shape[0] > 1
        if not (is_sequence and backend.slices.is_dense(leaf)):
            continue
        start, end = (ops.convert_to_numpy(x) == 0 for x in (leaf[:, :2], leaf[:, -2:]))
        for edge in (start, end[:, ::-1]):
            zeros = edge.all(2) if is_float(leaf) else edge
            if zeros.all(1).any() or zeros[:, 0].any() != zeros[:, 0].all():
                return True
    return False


def numbers_in(shape: Iterable[int | None]) -> int:
    """The product of the sizes. One that is zero or isn't known counts as 1."""
    return math.prod(size or 1 for size in shape)


def elements_of(batch: Any) -> int:
    """How many numbers a sample has."""
    return sum(map(numbers_in, sample_shapes(batch)))


def largest_size(batches: Sequence[Any]) -> int:
    """The most numbers that one of the batches has."""
    return int(max(size_of(batch) * elements_of(batch) for batch in batches))


def bytes_of(tensor: Tensor, from_axis: int = 0) -> int:
    """A size that a trace doesn't know counts as 1, and a string as a pointer."""
    dtype = keras.backend.standardize_dtype(tensor.dtype)
    sizes = (x if isinstance(x, int) else 1 for x in tuple(tensor.shape)[from_axis:])
    return math.prod(sizes) * (8 if dtype == "string" else np.dtype(dtype).itemsize)


def cut(batch: Any, sizes: Sequence[int]) -> list[Any]:
    """Cuts every array along its first axis. Scalars go to every part."""
    leaves, structure = optree.tree_flatten(batch)
    if any(len(leaf.shape) and leaf.shape[0] != sum(sizes) for leaf in leaves):
        raise ValueError(
            "To be cut into micro-batches, a batch's arrays must all have its samples "
            f"on their first axis. Received: the shapes {[x.shape for x in leaves]}. "
            "Pass smaller batches and `steps`, in place of `micro_batch_size`."
        )
    parts = [
        backend.buffers.split(leaf, sizes) if len(leaf.shape) else [leaf] * len(sizes)
        for leaf in leaves
    ]
    return [structure.unflatten(part) for part in zip(*parts, strict=True)]


def join(parts: Sequence[Any]) -> Any:
    """Undoes `cut`."""
    if len(parts) == 1:
        return parts[0]
    # TensorFlow joins sparse tensors only if they come as a list.
    return optree.tree_map(
        lambda *xs: ops.concatenate(list(xs)) if len(xs[0].shape) else xs[0], *parts
    )


def can_join(batches: Sequence[Any], are_streams: bool = False) -> bool:
    """Whether the batches are parts of one, with samples on each first axis.

    Only `are_streams` lets the arrays of a batch differ in length.
    """
    first, *rest = batches
    for batch in batches if rest else ():
        leaves, structure = optree.tree_flatten(batch)
        if structure != optree.tree_structure(first):
            return False
        if sample_shapes(batch) != sample_shapes(first):
            return False
        pairs = zip(leaves, optree.tree_leaves(first), strict=True)
        if any(not len(leaf.shape) and leaf != like for leaf, like in pairs):
            return False
        if len(batch_axis_lengths(batch)) > 1 and not are_streams:
            return False
    return True


def are_streams(batches: Sequence[Any]) -> bool:
    """Whether the batches show that each of their entries has its own batch size.

    That is how labelled samples are zipped with three times as many unlabelled ones.
    """
    if (
        len(batches) < 2
        or len(batch_axis_lengths(batches[0])) < 2
        or not can_join(batches, True)
    ):
        return False
    entries = [optree.tree_flatten_one_level(batch)[0] for batch in batches]
    # In a plain `(x, y)`, integers may be indices into the batch, as a graph's are.
    is_zipped = not any(map(optree.tree_is_leaf, entries[0]))
    if not (is_zipped or all(map(is_float, optree.tree_leaves(batches[0])))):
        return False
    return all(map(_is_stream, zip(*entries, strict=True)))


def _is_stream(entries: Sequence[Any]) -> bool:
    # The edges of a batch's graphs vary in number, and once they were joined, their
    # indices would point into the wrong batch. Only a last batch may be short.
    full = entries[: max(2, len(entries) - 1)]
    if len(batch_axis_lengths(list(full))) > 1:
        return False
    # A table that comes with every batch must not be repeated.
    one, other = (map(ops.convert_to_numpy, optree.tree_leaves(x)) for x in full[:2])
    return not (batch_axis_lengths(full[0]) and all(map(np.array_equal, one, other)))


def batch_axis_lengths(nested: Any) -> set[int]:
    return {leaf.shape[0] for leaf in optree.tree_leaves(nested) if len(leaf.shape)}


def emptied(batch: Any) -> Any:
    """A batch like this one, with no samples."""
    return optree.tree_map(
        lambda x: backend.buffers.split(x, [0, x.shape[0]])[0] if len(x.shape) else x,
        batch,
    )
