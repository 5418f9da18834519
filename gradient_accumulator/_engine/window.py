"""Cuts a window's batches into micro-batches."""

import copy
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._checks import check_alike
from gradient_accumulator._engine.batch import (
    batch_axis_lengths,
    can_join,
    cut,
    elements_of,
    emptied,
    join,
    sample_shapes,
    sequence_target,
    size_of,
    target_shapes,
)
from gradient_accumulator._kernel import Tensor


class Window:
    """This process's micro-batches, at first in the order of the data.

    Attributes:
        batches: The batches as they were given.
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
        self.batches = batches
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
        shapes = (sample_shapes(first), target_shapes(first))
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
        first, *rest = map(sample_shapes, self.micro_batches)
        is_fixed = all(None not in shape for shape in first)
        is_alike = all(shapes == first for shapes in rest) and not self._unlike[0]
        return is_fixed and is_alike

    def can_be_cut(self) -> bool:
        """Whether each array has a row for each sample. Merged graphs' have not."""
        return len(batch_axis_lengths(self.micro_batches[0])) == 1

    def has_uneven_targets(self) -> bool:
        """Whether the targets differ in length, or the inputs if there are none."""
        shapes = {tuple(target_shapes(batch)) for batch in self.micro_batches}
        return (len(shapes) > 1 or self._unlike[1]) and not self._plain

    def padded_positions(self, replicas: Replicas) -> int | None:
        """`positions_of` the large batch, if that would have to pad some targets."""
        targets: list[Any] = [sequence_target(batch) for batch in self.micro_batches]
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
        return len(batch_axis_lengths(self.shares(replicas)[0])) == 1

    def first_round(self, size: int | None, replicas: Replicas) -> list[Any]:
        """A micro-batch for each local replica, to try the step on."""
        if replicas.are_independent:
            return [self._example(size, replicas)] * replicas.local
        return self.cut(size, replicas).micro_batches[: replicas.local]

    def _example(self, size: int | None, replicas: Replicas) -> Any:
        """One micro-batch for all processes, so that they come to the same plan."""
        shares = self.shares(replicas)
        own = next(filter(size_of, shares), None)
        if own is not None and size and size < size_of(own):
            own = cut(own, [size, size_of(own) - size])[0]
        shared = replicas.first(own)
        return shares[0] if shared is None else shared

    def longest_round(self, size: int | None, replicas: Replicas) -> list[Any]:
        """The same, with the longest samples. A length of 1 would show nothing."""
        own = [] if replicas.are_independent else self.cut(size, replicas).filled()
        longest = max(own, key=elements_of, default=None)
        return [longest] * replicas.local if own else self.first_round(size, replicas)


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
