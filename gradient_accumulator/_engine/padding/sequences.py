"""A window's samples on the host, from which any rows can be cut to any length."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
from keras.utils import unpack_x_y_sample_weight

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.padding.masks import as_array, is_mask_name
from gradient_accumulator._kernel import Array

# An array's axes that run along a stream, each with the number of that stream.
StreamAxes = tuple[tuple[int, int], ...]


class Stream(NamedTuple):
    """All the sequences that are padded to one size. A source and a target are two."""

    size: int
    is_left: bool
    # For each sample, how many positions must stay, counted from the unpadded end.
    # Those are the real ones and one more, or none if none is real.
    lengths: Array
    # For each sample and position, whether every mask of the stream has it as real.
    is_real: Array

    def kept(self, length: int) -> slice:
        return slice(self.size - length, None) if self.is_left else slice(length)

    def is_padding(self, lengths: Any) -> Array:
        """For each of `lengths`, which positions lie beyond it."""
        steps = np.arange(self.size)[:: -1 if self.is_left else 1]
        return np.asarray(steps >= np.asarray(lengths)[..., None])


class Sequences:
    """The joined batches of a window.

    Attributes:
        streams: Each has the size that it has in the longest batch.
        axes: For each array of a batch, in the order of `optree`.
        fillers: By the position of an array, what it has at a padded position.
    """

    def __init__(
        self,
        batch: Any,
        arrays: list[Array],
        streams: list[Stream],
        axes: list[StreamAxes],
        fillers: dict[int, Array],
    ) -> None:
        self._like, self._structure = optree.tree_flatten(batch)
        self._arrays = arrays
        self.streams, self.axes, self.fillers = streams, axes, fillers
        x, y, _ = map(optree.tree_leaves, unpack_x_y_sample_weight(batch))
        self.inputs, self.targets = range(len(x)), range(len(x), len(x) + len(y))
        self.weights = range(self.targets.stop, len(arrays))
        # Whatever is found out about one window holds for others with the same key.
        self.key = tuple(axes), tuple(stream.is_left for stream in streams)

    def batch(self, rows: Any, lengths: Sequence[int] = ()) -> Any:
        """These samples as tensors, with each stream cut to its one of `lengths`."""
        tensors = []
        for array, like, axes in zip(self._arrays, self._like, self.axes, strict=True):
            index: list[Any] = [np.asarray(rows, int), *[slice(None)] * array.ndim]
            for axis, number in axes if lengths else ():
                index[axis] = self.streams[number].kept(lengths[number])
            part = array[tuple(index[: array.ndim])]
            tensors.append(backend.buffers.from_array(np.asarray(part), like))
        return self._structure.unflatten(tensors)

    def lengths_of(self, row: int) -> list[int]:
        return [int(stream.lengths[row]) for stream in self.streams]

    def target_stream(self, layout: Sequence[StreamAxes]) -> int | None:
        """The stream that all targets and outputs have as their second axis, if any."""
        all_axes = {*layout, *(self.axes[position] for position in self.targets)}
        axes = all_axes.pop() if len(all_axes) == 1 else ()
        return axes[0][1] if [axis for axis, _ in axes] == [1] else None

    def shares(self) -> Array:
        """For each sample, the largest share of a stream that it needs.

        A sample with no real position needs all: attention that has nothing to attend
        to may average over the padding.
        """
        shares = np.array([stream.lengths / stream.size for stream in self.streams])
        return np.where(shares.all(0), shares.max(0), 1.0)

    def kinds(self, usual: dict[int, Array]) -> dict[Hashable, Array]:
        """Groups the samples that can be cut by what their padding is like.

        A check of one sample says nothing of another whose padding holds other values,
        such as a weight that isn't zero, or of one that counts where it didn't.
        """
        traits: list[Any] = [stream.lengths < stream.size for stream in self.streams]
        for position, filler in usual.items():
            if position in self.fillers:
                stream = self.streams[self.axes[position][0][1]]
                differs = _any_after(self._arrays[position] != filler, 2)
                traits.append((differs & stream.is_padding(stream.lengths)).any(1))
        weights = (self._arrays[position] for position in self.weights)
        traits += [_any_after(array != 0, 1) for array in weights if array.ndim]
        groups: dict[Hashable, list[int]] = {}
        for row in np.flatnonzero(self.shares() < 1).tolist():
            kind = self.key, tuple(trait[row] for trait in traits)
            groups.setdefault(kind, []).append(row)
        return {kind: np.array(rows) for kind, rows in groups.items()}


def _any_after(flags: Array, rank: int) -> Array:
    return np.asarray(flags.any(tuple(range(rank, flags.ndim))))


class SequenceReader:
    """Makes `Sequences` of one window after another.

    Args:
        names: Those of the inputs' arrays.
    """

    def __init__(self, names: list[str]) -> None:
        self._names = names
        # By a mask's number, the side on which it was first seen to be padded.
        self._is_left: dict[int, bool] = {}
        # The arrays that have once had another size than any stream. Batches of varying
        # length may come to be as long as a sample has features.
        self._unaligned: set[int] = set()

    def read(self, batches: list[Any], masks: list[list[Array]]) -> Sequences | None:
        """Takes each batch's masks. Returns None if the batches can't be joined."""
        by_sizes: dict[tuple[int, ...], list[tuple[Array, ...]]] = {}
        sides: dict[tuple[int, ...], list[bool]] = {}
        for number, parts in enumerate(zip(*masks, strict=True)):
            sizes = tuple(part.shape[1] for part in parts)
            by_sizes.setdefault(sizes, []).append(parts)
            sides.setdefault(sizes, []).append(self._side(number, parts))
        streams = [_stream(parts, any(sides[x])) for x, parts in by_sizes.items()]
        arrays, all_axes, fillers = [], [], {}
        leaves = zip(*map(optree.tree_leaves, batches), strict=True)
        for position, tensors in enumerate(leaves):
            originals = list(map(as_array, tensors))
            axes = self._axes(position, originals, list(by_sizes))
            if len(axes) == 1 and axes[0][0] == 1:
                filler = _filler(originals, streams[axes[0][1]])
                if filler is not None:
                    fillers[position] = filler
            along = {axis: streams[number] for axis, number in axes}
            if (array := _joined(originals, along, fillers.get(position))) is None:
                return None
            arrays.append(array)
            all_axes.append(axes)
        return Sequences(batches[0], arrays, streams, all_axes, fillers)

    def _side(self, number: int, parts: Sequence[Array]) -> bool:
        mask = np.concatenate([part[part.any(1)][:, [0, -1]] for part in parts])
        if number not in self._is_left and not mask.all():
            self._is_left[number] = bool(mask[:, 1].all())
        return self._is_left.get(number, False)

    def _axes(
        self, position: int, parts: list[Array], streams: list[Any]
    ) -> StreamAxes:
        is_mask = any(map(is_mask_name, self._names[position : position + 1]))
        stream_axes = []
        for axis in range(1, parts[0].ndim if is_mask else min(2, parts[0].ndim)):
            if (sizes := tuple(part.shape[axis] for part in parts)) in streams:
                stream_axes.append((axis, streams.index(sizes)))
        if not stream_axes:
            self._unaligned.add(position)
        return () if position in self._unaligned else tuple(stream_axes)


def _stream(masks: list[tuple[Array, ...]], is_left: bool) -> Stream:
    """Takes each of the stream's masks in its parts, one for each batch."""
    size = max(part.shape[1] for part in masks[0])
    stream = Stream(size, is_left, np.empty(0), np.empty(0))
    joined = np.array([_joined(list(x), {1: stream}, np.False_) for x in masks])
    steps = np.arange(1, size + 1)[:: -1 if is_left else 1]
    lengths = (joined.any(0) * steps).max(1, initial=0)
    # One padded position stays, as `max(x * mask)` has a floor only while any does.
    lengths = np.where(lengths, np.minimum(lengths + 1, size), 0)
    return stream._replace(lengths=lengths, is_real=np.asarray(joined.all(0)))


def _filler(parts: list[Array], stream: Stream) -> Array | None:
    """The outermost position of the sample that has the most padding, if any has."""
    rows = [row for part in parts for row in part]
    spare = np.array(list(map(len, rows))) - stream.lengths
    if spare.max() <= 0:
        return None
    return np.array(rows[spare.argmax()][0 if stream.is_left else -1])


def _joined(parts: list[Array], along: dict[int, Stream], filler: Any) -> Array | None:
    """Batches that are padded each to its own length are padded further, alike."""
    first = parts[0]
    if not first.ndim:
        return first if all(part == first for part in parts) else None
    if all(part.shape[1:] == first.shape[1:] for part in parts):
        return np.concatenate(parts)
    others = [axis for axis in range(1, first.ndim) if axis not in along]
    is_alike = all(x.shape[axis] == first.shape[axis] for x in parts for axis in others)
    if not is_alike or (filler is None and list(along) == [1]):
        return None
    shape = [along[i].size if i in along else n for i, n in enumerate(first.shape)]
    joined = []
    for part in parts:
        joined.append(np.empty([len(part), *shape[1:]], first.dtype))
        # Only a mask over pairs of positions has no filler here.
        joined[-1][...] = 0 if filler is None else filler
        sizes = enumerate(part.shape)
        index = [along[i].kept(n) if i in along else slice(None) for i, n in sizes]
        joined[-1][tuple(index)] = part
    return np.concatenate(joined)
