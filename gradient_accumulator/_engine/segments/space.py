"""Works out, before a window starts, where its tensors can wait and how many fit.

If not all do, the segments are put in groups. Only what passes from one group to
another is kept, and the backward pass computes each group's own tensors again. That
takes one more forward pass, and about the square root of the space (Chen et al. 2016).
"""

import itertools
import math
import shutil
from collections.abc import Iterable
from typing import NamedTuple

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.segments import device_loan, host
from gradient_accumulator._engine.segments.cutting import Segment
from gradient_accumulator._engine.segments.program import Program
from gradient_accumulator._engine.segments.store_file import StoreError

# Where the network runs in the host's memory, "auto" keeps this share of one
# micro-batch's activations there, or this many bytes if that is more. A segment needs
# much less than the network, which makes up for it.
_IN_MEMORY, _LEAST_IN_MEMORY = 1 / 4, 4 * 2**20
# With `remat`, one micro-batch's activations don't fit, so they count as this share.
_LEAN = 1 / 4
# It leaves the other part of the host's free memory and disk space to everyone else.
_OF_HOST = 1 / 2


class Layout(NamedTuple):
    groups: list[list[Segment]]
    # The most bytes that are stored at once.
    size: int
    # As for `Store`.
    memory: float
    directory: str | None
    device: float = 0

    @property
    def is_on_disk(self) -> bool:
        return self.directory is not None and self.size > self.device + self.memory

    def describe(self) -> str:
        if len(self.groups) == 1:
            cost = "one more forward pass"
        else:
            cost = "two more forward passes, as there is no room for every level"
        megabytes = max(0.1, self.size / 2**20)
        return f"which takes {cost}, and stores {megabytes:.1f} MB in {self._places()}"

    def _places(self) -> str:
        file = f"a file in {self.directory!r}"
        if not backend.devices.has_own_memory():
            return file if self.is_on_disk else "memory"
        places = {
            "the device's memory": self.device > 0,
            "the host's memory": self.memory > 0 and self.size > self.device,
            file: self.is_on_disk,
        }
        return ", then ".join(filter(places.__getitem__, places)) or "memory"


class Space:
    """Lays out the windows of one program, for the option `store`.

    `workers` is the number of processes that train together, each with a store.
    """

    def __init__(
        self,
        program: Program,
        segments: list[Segment],
        store: str,
        workers: int,
        is_lean: bool,
    ) -> None:
        self._segments, self._store, self._workers = segments, store, workers
        self._sizes = {key: size or 0 for key, size in program.sizes.items()}
        self._activations = sum(self._sizes.values()) * (_LEAN if is_lean else 1)
        self._peaks: dict[int, tuple[list[list[Segment]], int]] = {}
        # The least space that has run out, though the disk had seemed to have it.
        self._too_much = math.inf
        self._last: Layout | None = None

    def layout(self, scale: float, largest: float) -> Layout | None:
        """Returns None if there is no room.

        The window is `scale` times the size of the batch that the program was read on,
        and its largest micro-batch `largest` times.
        """
        place, room = self._place(largest)
        for count in range(1, len(self._segments) + 1):
            groups, peak = self._grouped(count)
            self._last = place._replace(groups=groups, size=math.ceil(peak * scale))
            if self._last.size <= room:
                return self._last
            if place.directory and self._store != "auto":
                needed, free = self._last.size / 2**20, room / 2**20
                why = f"they take {needed:.1f} MB, and {free:.1f} MB are free"
                raise StoreError.at(place.directory, why)
        return None

    def shrink(self) -> bool:
        """Has the next layout use less of the disk than the last, if it may."""
        if self._store != "auto" or self._last is None:
            return False
        self._too_much = self._last.size - self._last.device - self._last.memory
        return True

    def _place(self, largest: float) -> tuple[Layout, float]:
        """A layout with nothing in it yet, and all the room that it has."""
        if self._store == "memory":
            return Layout([], 0, math.inf, None), math.inf
        if self._store != "auto":
            try:
                free = shutil.disk_usage(self._store).free
            except OSError as error:
                raise StoreError.at(self._store, error) from error
            return Layout([], 0, 0, self._store), free
        activations = self._activations * largest
        share = _OF_HOST / host.processes(self._workers)
        if backend.devices.has_own_memory():
            device = device_loan.borrow(activations)
            memory = share * host.available_memory()
        else:
            device, memory = 0, max(_LEAST_IN_MEMORY, _IN_MEMORY * activations)
        if self._too_much <= 0 or (directory := host.disk_directory()) is None:
            return Layout([], 0, memory, None, device), device + memory
        disk = min(share * shutil.disk_usage(directory).free, self._too_much / 2)
        return Layout([], 0, memory, directory, device), device + memory + disk

    def _grouped(self, count: int) -> tuple[list[list[Segment]], int]:
        """At most `count` groups of about equal size, and the bytes that they need."""
        if count not in self._peaks:
            sizes = [self._bytes(segment.gives) for segment in self._segments]
            starts = itertools.accumulate(sizes, initial=0)
            numbers = (start * count // (sum(sizes) + 1) for start in starts)
            pairs = zip(self._segments, numbers, strict=False)
            by_number = itertools.groupby(pairs, lambda pair: pair[1])
            groups = [[segment for segment, _ in group] for _, group in by_number]
            self._peaks[count] = groups, self._peak(groups)
        return self._peaks[count]

    def _peak(self, groups: list[list[Segment]]) -> int:
        """The most that is stored during any segment's backward pass."""
        stored: set[int] = set()
        peak = passed = 0
        for number, group in enumerate(groups):
            for segment in group:
                stored.update(segment.gives)
                # Each use of a tensor, here or later, leaves a gradient of its size.
                uses = (key for x in self._segments[passed:] for key in x.takes)
                gradients = self._bytes(key for key in uses if key in stored)
                peak, passed = max(peak, self._bytes(stored) + gradients), passed + 1
            stored -= inner_keys(groups, number)
        return peak

    def _bytes(self, keys: Iterable[int]) -> int:
        return sum(map(self._sizes.__getitem__, keys))


def inner_keys(groups: list[list[Segment]], number: int) -> set[int]:
    """The tensors that one group stores only for its own segments."""
    later = {
        key for x in groups[number + 1 :] for segment in x for key in segment.takes
    }
    return {key for segment in groups[number] for key in segment.gives} - later
