"""Keras's epoch iterators: their length, and other ways for them to yield batches."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras

from gradient_accumulator._keras.guards import imported, private, set_private

_ArrayAdapter = imported("trainers.data_adapters:ArrayDataAdapter")
# The kinds of `tf.data.Dataset` that stack samples, and those that change no batch.
_STACK = {f"{name}BatchDataset" for name in ("", "Parallel", "Padded")}
_HAND_ON = {
    f"{name}Dataset"
    for name in ("Prefetch", "Options", "Repeat", "Take", "Skip", "Cache", "Shuffle")
}
# Has the form of `WindowedLoop._next_windows`.
Lengths = Callable[[], tuple[int, float]]


class Batches(list[Any]):
    """The batches of one call of the train or test function."""

    # How many of them make a window.
    steps = 1
    # Whether they are known to be no more than stacked samples.
    are_stacked = False
    # Whether they are known to be the last of their epoch.
    are_last = False
    # Whether their source never writes to them again.
    are_safe = False
    # Their iterator, kept as long as Keras would: closing one of `tf.data` can block.
    source: Any = None


def only_stacks(iterator: Any) -> bool:
    """Whether each batch is known to be samples, stacked by Keras or the framework."""
    source = vars(private(iterator, "data_adapter"))
    if (loader := source.get("_dataloader")) is not None:
        is_default = getattr(loader.collate_fn, "__name__", "") == "default_collate"
        return is_default and loader.batch_sampler is not None
    dataset = source.get("_dataset")
    # A dataset that is distributed keeps the one that it was made from.
    dataset = getattr(dataset, "_original_dataset", dataset)
    while type(dataset).__name__.strip("_") in _HAND_ON:
        dataset = vars(dataset).get("_input_dataset")
    return type(dataset).__name__.strip("_") in _STACK or cuts_arrays(iterator)


def cuts_arrays(iterator: Any) -> bool:
    """Whether Keras makes the batches itself."""
    return isinstance(private(iterator, "data_adapter"), _ArrayAdapter)


def limit_of(iterator: Any) -> float:
    """After how many batches `steps_per_epoch` ends an epoch, if the data goes on."""
    limit = private(iterator, "steps_per_epoch")
    batches = private(iterator, "data_adapter").num_batches or math.inf
    return limit if limit and 0 < limit < batches else math.inf


class FirstBatch:
    """Stands in for an epoch iterator while Keras builds, as a process may lack data.

    Keras reads it only if something is still to be built, in one of these two ways.
    """

    def __init__(self, adapter: Any, first_of_any: Callable[[Any], Any]) -> None:
        self._adapter, self._first_of_any = adapter, first_of_any
        self.data_adapter = self

    def get_jax_iterator(self) -> Iterator[Any]:
        # Keras's losses can't be built from a batch that has no samples.
        own = next(filter(_has_samples, self._adapter.get_numpy_iterator()), None)
        if (batch := self._first_of_any(own)) is not None:
            yield batch

    def __iter__(self) -> Iterator[tuple[int, int, list[Any]]]:
        return ((0, 0, [batch]) for batch in self.get_jax_iterator())


def _has_samples(batch: Any) -> bool:
    return any(x.shape[0] for x in keras.tree.flatten(batch) if getattr(x, "ndim", 0))


class InStep:
    """A mixin for Keras's epoch iterator, which then has each batch checked first."""

    check: Callable[[Any], None]

    def __iter__(self) -> Iterator[tuple[int, int, Iterator[Any]]]:
        # Where the data's length is unknown, the step is the one that finds its end.
        end = functools.cache(lambda: self.check(None))

        def checked(source: Iterator[Any]) -> Iterator[Any]:
            while (batch := next(source, None)) is not None:
                self.check(batch)
                yield batch
            end()

        steps = super().__iter__()  # type: ignore[misc]
        for first, last, source in iter(lambda: next(steps), None):
            yield first, last, checked(source)
        end()


class InWindows:
    """A mixin for Keras's epoch iterator, which then yields `most` windows a step."""

    lengths: Lengths
    most: int
    are_stacked = are_safe = False
    # Whether a step is followed by empty ones, to make one for each `most` batches.
    has_all_events = False
    keep: Callable[[Any], Any]
    fill: Callable[[list[Any], int], list[Any]] | None

    def __iter__(self) -> Iterator[tuple[int, int, Iterator[Batches]]]:
        # Keras ends the data's epoch as its batches run out, which may be ahead of the
        # last window. A `PyDataset` expects to find the epoch's training done.
        adapter, ends = private(self, "data_adapter"), []
        set_private(adapter, "on_epoch_end", lambda: ends.append(True))
        try:
            steps = self._with_others(self.fill) if self.fill else self._windows()
            yield from self._with_events(steps) if self.has_all_events else steps
        finally:
            vars(adapter).pop("on_epoch_end", None)
        for _ in ends:
            adapter.on_epoch_end()

    def _with_events(self, steps: Any) -> Iterator[tuple[int, int, Iterator[Batches]]]:
        for first, last, source in steps:
            for start in range(first, last + 1, self.most):
                end = min(start + self.most - 1, last)
                yield start, end, source if start == first else iter([Batches()])

    def _with_others(self, fill: Any) -> Iterator[tuple[int, int, Iterator[Batches]]]:
        """A process whose data has run out goes on, with no samples, until all have."""
        own, done = (next(window) for _, _, window in self._windows()), 0
        while True:
            if not (batches := next(own, Batches())):
                batches.steps, batches.are_stacked = self.lengths()[0], self.are_stacked
            batches[:], batches.are_last = fill(batches, batches.steps), False
            if not (count := len(batches)):
                return
            yield done, done + count - 1, iter([batches])
            done += count

    def _windows(self) -> Iterator[tuple[int, int, Iterator[Batches]]]:
        singles = super().__iter__()  # type: ignore[misc]
        batches = Batches()
        with private(self, "catch_stop_iteration")():
            # Keras's iterator is its own `iter`, so a plain loop would come back here.
            for step, _, source in iter(lambda: next(singles), None):
                if not batches:
                    # This is asked as late as can be, since a callback may change it.
                    batches.steps, count = self.lengths()
                    batches.are_stacked = self.are_stacked
                    batches.are_safe = self.are_safe
                    size = batches.steps * min(count, self.most)
                # Keras gives a list of batches on torch, and an iterator elsewhere.
                batches.append(source.pop() if type(source) is list else next(source))
                batches.source, last = source, step
                if len(batches) == size:
                    batches.are_last = step + 1 == private(self, "num_batches")
                    yield last - len(batches) + 1, last, iter([batches])
                    batches = Batches()
                elif not self.are_safe:
                    batches[-1] = self.keep(batches[-1])
        if batches:
            batches.are_last = True
            yield last - len(batches) + 1, last, iter([batches])
