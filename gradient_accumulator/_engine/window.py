"""Cuts a window's batches into micro-batches."""

import copy
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._checks import check_alike
from gradient_accumulator._kernel import Tensor, is_float


class Window:
    """This process's micro-batches, at first in the order of the data.

    Attributes:
        micro_batches: With empty ones at the end, so that each replica gets as many.
        sizes: The number of samples in each.
        batch_sizes: The same for each of the batches that they were cut from.
        samples: The number of samples in the window, on all workers.
        offset: How many of those belong to earlier workers.
        is_divided: Whether the samples go through the network in several parts.
        plain: This window as it was given, before `rearranged`.
        order: For each sample in turn, its place in `plain`; None if that is the same.
    """

    def __init__(
        self, batches: Sequence[Any], size: int | None, replicas: Replicas
    ) -> None:
        by_batch = list(map(replicas.shares, batches))
        shares = list(itertools.chain.from_iterable(by_batch))
        self.batch_sizes = [sum(map(size_of, each)) for each in by_batch]
        most = size and size * replicas.width
        self.micro_batches, self.sizes = [], []
        for share in shares:
            count = size_of(share)
            if most and count > most:
                sizes = [min(most, count - start) for start in range(0, count, most)]
                self.micro_batches += cut(share, sizes)
                self.sizes += sizes
            elif count:
                self.micro_batches.append(share)
                self.sizes.append(count)
        self.samples, self.offset = sum(self.sizes), 0
        self.is_divided = len(self.sizes) > 1 or replicas.workers > 1
        # In each round, every local replica takes one micro-batch.
        rounds = max(1, math.ceil(len(self.sizes) / replicas.local))
        # Whether the workers' samples differ in shape, and whether their targets do.
        self._unlike = [False, False]
        if replicas.workers > 1:
            rounds = self._meet_others(rounds, shares[0], replicas)
        if not self.samples:
            raise ValueError(
                "A window must hold a sample. Received: only empty batches."
            )
        missing = rounds * replicas.local - len(self.sizes)
        self.micro_batches += [emptied(shares[0])] * missing if missing else []
        self.sizes += [0] * missing
        self._plain: Window | None = None
        self.order: Any = None

    def _meet_others(self, rounds: int, share: Any, replicas: Replicas) -> int:
        """Learns of the other workers' parts, and returns how many rounds to run."""
        first = next(iter(self.micro_batches), share)
        shapes = (_sample_shapes(first), target_shapes(first))
        own = [self.samples, rounds, *(zlib.crc32(str(x).encode()) for x in shapes)]
        samples, all_rounds, *kinds = np.asarray(replicas.gather(np.array([own]))).T
        self.samples = int(samples.sum())
        self.offset = int(samples[: replicas.worker_index()].sum())
        self._unlike = [len(set(kind[samples > 0])) > 1 for kind in kinds]
        return int(all_rounds.max()) if replicas.in_lockstep else rounds

    @property
    def plain(self) -> "Window":
        return self._plain or self

    def rearranged(self, micro_batches: list[Any], order: Any) -> "Window":
        """The same samples, trimmed, in other micro-batches of the same sizes."""
        other = copy.copy(self)
        is_sorted = (np.diff(order) < 0).any()
        other.micro_batches, other.order = micro_batches, order if is_sorted else None
        other._plain = self  # noqa: SLF001
        return other

    def can_be_merged(self) -> bool:
        leaves = optree.tree_leaves(self.micro_batches[0])
        is_plain = all(len(x.shape) and backend.slices.is_dense(x) for x in leaves)
        return is_plain and can_join(self.micro_batches)

    def merged(self, count: int) -> "Window":
        """The same window, with `count` micro-batches at a time joined as one."""
        other, starts = copy.copy(self), range(0, len(self.sizes), count)
        other.micro_batches = [join(self.micro_batches[i : i + count]) for i in starts]
        other.sizes = [sum(self.sizes[i : i + count]) for i in starts]
        return other

    def filled(self) -> list[Any]:
        """The micro-batches that have any samples."""
        return list(itertools.compress(self.micro_batches, self.sizes))

    def has_one_shape(self) -> bool:
        """Whether the micro-batches differ in nothing but their number of samples.

        Trimmed ones count as they were, which is padded alike.
        """
        if self._plain:
            return not self._unlike[0]
        first, *rest = map(_sample_shapes, self.micro_batches)
        is_fixed = all(None not in shape for shape in first)
        is_alike = all(shapes == first for shapes in rest) and not self._unlike[0]
        return is_fixed and is_alike

    def can_be_cut(self) -> bool:
        """Whether each array has a row for each sample. Merged graphs' have not."""
        return len(_lengths(self.micro_batches[0])) == 1

    def has_uneven_targets(self) -> bool:
        """Whether the targets differ in length, or the inputs if there are none."""
        shapes = {tuple(target_shapes(batch)) for batch in self.micro_batches}
        return (len(shapes) > 1 or self._unlike[1]) and not self._plain

    def padded_positions(self, replicas: Replicas) -> int | None:
        """`positions_of` the large batch, if that would have to pad some targets."""
        targets: list[Any] = [_sequence_target(batch) for batch in self.micro_batches]
        if self._plain or targets[0] is None or None in tuple(targets[0].shape):
            return None
        own = np.array([tuple(target.shape)[1:] for target in targets])
        shapes = np.asarray(replicas.gather(np.stack([own.min(0), own.max(0)])))
        return None if (shapes == shapes[0]).all() else int(shapes.max(0).prod())


class UncutWindow:
    """A window as the user's batches, which remembers how it was last cut.

    They `may_have_layout` if code of the user's has made them, and not only stacked.
    """

    def __init__(self, batches: list[Any], may_have_layout: bool = False) -> None:
        self.batches, self.may_have_layout = batches, may_have_layout
        self._last: tuple[int | None, Replicas, Window] | None = None

    def cut(self, size: int | None, replicas: Replicas) -> Window:
        if self._last is None or self._last[:2] != (size, replicas):
            # An earlier cut may hold a copy of the data, so it is freed first.
            self._last = None
            self._last = size, replicas, Window(self.batches, size, replicas)
        return self._last[2]

    def shares(self, replicas: Replicas) -> list[Any]:
        """Each local replica's batches. Unlike `cut`, this asks no other worker."""
        return [share for batch in self.batches for share in replicas.shares(batch)]

    def filled(self, replicas: Replicas) -> list[Any]:
        """The shares that have any samples, or else one that has none."""
        shares = self.shares(replicas)
        return list(filter(size_of, shares)) or shares[:1]

    def dealt(self, replicas: Replicas) -> list[Any]:
        """Each local replica's share of the large batch, as TensorFlow deals it out."""
        whole = join(self.filled(replicas))
        if replicas.local == 1:
            return [whole]
        leaves, structure = optree.tree_flatten(whole)

        def split(leaf: Tensor) -> Sequence[Tensor]:
            if not len(leaf.shape):
                return [leaf] * replicas.local
            most = math.ceil(leaf.shape[0] / replicas.local)
            ends = np.minimum(most * np.arange(replicas.local + 1), leaf.shape[0])
            return backend.buffers.split(leaf, np.diff(ends).tolist())

        return [structure.unflatten(x) for x in zip(*map(split, leaves), strict=True)]

    def can_be_cut(self, replicas: Replicas) -> bool:
        return len(_lengths(self.shares(replicas)[0])) == 1

    def first_round(self, size: int | None, replicas: Replicas) -> list[Any]:
        """A micro-batch for each local replica, to try the step on."""
        if replicas.are_independent:
            return [example(self.batches, size, replicas)] * replicas.local
        return self.cut(size, replicas).micro_batches[: replicas.local]

    def longest_round(self, size: int | None, replicas: Replicas) -> list[Any]:
        """The same, with the longest samples. A length of 1 would show nothing."""
        own = [] if replicas.are_independent else self.cut(size, replicas).filled()
        longest = max(own, key=elements_of, default=None)
        return [longest] * replicas.local if own else self.first_round(size, replicas)


def size_of(batch: Any) -> Tensor:
    """The number of samples; a tensor in a graph that doesn't know it yet."""
    for leaf in optree.tree_leaves(batch):
        if len(leaf.shape):
            size = leaf.shape[0]
            return ops.shape(leaf)[0] if size is None else size
    raise ValueError(
        f"A batch must hold an array with a batch axis. Received: {batch!r}."
    )


def _sample_shapes(batch: Any) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape[1:]) for leaf in optree.tree_leaves(batch)]


def _targets(batch: Any) -> Any:
    # A step of the user's may take a batch of any form.
    is_pair = isinstance(batch, tuple | list) and len(batch) in (2, 3)
    x, y = batch[:2] if is_pair else (batch, None)
    return x if y is None else y


def target_shapes(batch: Any) -> list[tuple[int, ...]]:
    return _sample_shapes(_targets(batch))


def _sequence_target(batch: Any) -> Tensor | None:
    leaves = optree.tree_leaves(_targets(batch))
    return next((leaf for leaf in leaves if len(leaf.shape) > 1), None)


def positions_of(batch: Any) -> Tensor:
    """The entries for each sample, in the first target that has several."""
    target = _sequence_target(batch)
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


def elements_of(batch: Any) -> int:
    """How many numbers a sample has. A size that isn't known counts as 1."""
    return sum(math.prod(x or 1 for x in shape) for shape in _sample_shapes(batch))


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
        if _sample_shapes(batch) != _sample_shapes(first):
            return False
        pairs = zip(leaves, optree.tree_leaves(first), strict=True)
        if any(not len(leaf.shape) and leaf != like for leaf, like in pairs):
            return False
        if len(_lengths(batch)) > 1 and not are_streams:
            return False
    return True


def are_streams(batches: Sequence[Any]) -> bool:
    """Whether the batches show that each of their entries has its own batch size.

    That is how labelled samples are zipped with three times as many unlabelled ones.
    """
    if len(batches) < 2 or len(_lengths(batches[0])) < 2 or not can_join(batches, True):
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
    if len(_lengths(list(full))) > 1:
        return False
    # A table that comes with every batch must not be repeated.
    one, other = (map(ops.convert_to_numpy, optree.tree_leaves(x)) for x in full[:2])
    return not (_lengths(full[0]) and all(map(np.array_equal, one, other)))


def _lengths(nested: Any) -> set[int]:
    return {leaf.shape[0] for leaf in optree.tree_leaves(nested) if len(leaf.shape)}


def example(batches: Sequence[Any], size: int | None, replicas: Replicas) -> Any:
    """A share to try the step on. Workers that try the same one come to one plan."""
    shares = [share for batch in batches for share in replicas.shares(batch)]
    if not replicas.are_independent:
        return shares[0]
    own = next(filter(size_of, shares), None)
    if own is not None and size and size < size_of(own):
        own = cut(own, [size, size_of(own) - size])[0]
    shared = replicas.first(own)
    return shares[0] if shared is None else shared


def filled_up(batches: list[Any], replicas: Replicas, **settings: Any) -> list[Any]:
    """Adds empty batches, so that this worker has as many as the one with the most.

    Raises unless all workers pass the same `settings`.
    """
    by_worker = replicas.exchange("batches", (len(batches), settings))
    counts, everyones = zip(*by_worker, strict=True)
    check_alike(everyones)
    like = batches[-1] if batches else None
    if max(counts) and not min(counts):
        like = replicas.first(emptied(like) if batches else None)
    return [*batches, *(emptied(like) for _ in range(max(counts) - len(batches)))]


def emptied(batch: Any) -> Any:
    """A batch like this one, with no samples."""
    return optree.tree_map(
        lambda x: backend.buffers.split(x, [0, x.shape[0]])[0] if len(x.shape) else x,
        batch,
    )
