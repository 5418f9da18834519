"""Where a window's tensors wait between levels: the device, the host, then a file.

A level's tensors are read by the next level at once, and then not until the backward
pass, the oldest last. A gradient is read by the next level, and dropped. So a full
memory makes room by moving on the oldest tensors that have been read. If there are
none, all that it holds is needed sooner than the new tensor, which moves on instead.

A thread makes the slow moves while the network runs. Where a device allows only one
thread at a time, the second handles nothing but the file.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Bytes
from gradient_accumulator._engine.batch import bytes_of
from gradient_accumulator._engine.segments.store_file import Extent, StoreFile
from gradient_accumulator._engine.segments.values import Value
from gradient_accumulator._kernel import Tensor

K = TypeVar("K")
T = TypeVar("T")
# A tensor's bytes on the host, and the function that makes it again from those.
Serialized = tuple[Bytes, Callable[[Bytes], Tensor]]
# A tensor that waits to be moved still takes up the memory that it is leaving. So only
# this many may wait, and more than one only within this many bytes.
_BACKLOG, _BACKLOG_BYTES = 4, 8 * 2**20
# Handing fewer bytes than this to the thread costs about as much as copying them.
_WORTH_A_THREAD = 2**21


@dataclasses.dataclass(eq=False, slots=True)
class _Entry:
    size: int
    # Whether the thread may copy the tensor off its device, and back.
    in_background: bool
    is_from_host: bool
    # The tensor until it is moved, and from then on a function that gives its bytes.
    tensor: Tensor | None
    read: Callable[[], Serialized] | None = None
    # Its stretches of the file, if it is there.
    extents: list[Extent] | None = None


class _Memory:
    """The entries that the device or the host holds, within `room` bytes."""

    def __init__(self, room: float) -> None:
        self.room, self.used = room, 0
        self.entries: set[_Entry] = set()
        # Those that have been read, the oldest first.
        self.spent: collections.OrderedDict[_Entry, None] = collections.OrderedDict()

    def add(self, entry: _Entry) -> None:
        self.entries.add(entry)
        self.used += entry.size

    def mark_spent(self, entry: _Entry) -> None:
        if entry in self.entries:
            self.spent[entry] = None

    def discard(self, entry: _Entry) -> None:
        if entry in self.entries:
            self.entries.remove(entry)
            self.spent.pop(entry, None)
            self.used -= entry.size


class Store:
    """Keeps up to `device` bytes on an accelerator, and `memory` bytes on the host.

    The rest goes to a file in `directory`, or without one to the host too.
    """

    def __init__(self, memory: float, directory: str | None, device: float = 0) -> None:
        self._device = _Memory(device)
        self._host = _Memory(memory if directory else math.inf)
        self._directory = directory
        self._entries: dict[Hashable, dict[str, _Entry]] = {}
        self._file: StoreFile | None = None
        self._mover = _Mover()

    def __contains__(self, name: Hashable) -> bool:
        return name in self._entries

    def put(self, name: Hashable, value: Value) -> None:
        self.drop(name)
        self._entries[name] = {key: self._entry(x) for key, x in value.items()}

    def fetch(self, names: Mapping[K, Hashable]) -> Callable[[], dict[K, Value]]:
        """Begins to load these values. The function that it returns waits for them."""
        wanted = {key: self._entries[name] for key, name in names.items()}
        entries = [entry for parts in wanted.values() for entry in parts.values()]
        for entry in entries:
            self._device.mark_spent(entry)
            self._host.mark_spent(entry)
        # An entry may be moved on before the thread gets to it.
        loaders = {
            key: {part: _loader(entry) for part, entry in parts.items()}
            for key, parts in wanted.items()
        }
        moved = [entry for entry in entries if entry.read]
        loaded = self._mover.move_in(lambda: _call_all(loaders), moved)
        return lambda: _call_all(loaded())

    def drop(self, name: Hashable) -> None:
        for entry in self._entries.pop(name, {}).values():
            self._device.discard(entry)
            self._host.discard(entry)
            if self._file and entry.extents:
                self._file.free(entry.extents)

    def close(self) -> None:
        self._mover.close()
        for name in list(self._entries):
            self.drop(name)
        if self._file:
            self._file.close()

    def _entry(self, tensor: Tensor) -> _Entry:
        size, buffers = bytes_of(tensor), backend.buffers
        if not (size and buffers.has_bytes(tensor)):
            return _Entry(size, False, True, tensor)
        in_background = backend.devices.allows_background_copy(tensor)
        entry = _Entry(size, in_background, buffers.is_on_host(tensor), tensor)
        memory = self._host if entry.is_from_host else self._device
        if self._make_room(memory, size):
            memory.add(entry)
        else:
            self._move_on(entry, memory)
        return entry

    def _make_room(self, memory: _Memory, size: int) -> bool:
        while size <= memory.room < memory.used + size and memory.spent:
            oldest = next(iter(memory.spent))
            memory.discard(oldest)
            self._move_on(oldest, memory)
            self._host.mark_spent(oldest)
        return memory.used + size <= memory.room

    def _move_on(self, entry: _Entry, full: _Memory) -> None:
        """Moves the entry to the next place after `full` that has room."""
        pack = entry.read or _packing(entry)
        if full is self._device and self._make_room(self._host, entry.size):
            entry.read = self._mover.move_out(pack, entry)
            self._host.add(entry)
        else:
            assert self._directory is not None
            self._file = file = self._file or StoreFile(self._directory)
            entry.extents = extents = file.allocate(entry.size)

            def write() -> Callable[[Bytes], Tensor]:
                data, rebuild = pack()
                file.write(data, extents)
                return rebuild

            written = self._mover.move_out(write, entry)

            def read() -> Serialized:
                rebuild = written()
                return file.read(extents), rebuild

            entry.read = read
        entry.tensor = None


class _Mover:
    """Makes all the moves in order, so that no read or write can overtake another."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "exact_batch")
        self._callers_device = backend.devices.thread_scope()
        self._pending: set[Future[Any]] = set()
        self._backlog: collections.deque[tuple[Future[Any], int]] = collections.deque()

    def move_in(self, load: Callable[[], T], entries: list[_Entry]) -> Callable[[], T]:
        """Begins to move these entries. The function that it returns waits for that."""
        return self._start(load, entries).result

    def move_out(self, save: Callable[[], T], entry: _Entry) -> Callable[[], T]:
        """The same, but first waits until the backlog has room for the entry."""
        backlog = self._backlog
        while backlog and (
            backlog[0][0].done()
            or len(backlog) >= _BACKLOG
            or sum(size for _, size in backlog) + entry.size > _BACKLOG_BYTES
        ):
            backlog.popleft()[0].result()
        backlog.append((self._start(save, [entry]), entry.size))
        return backlog[-1][0].result

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._backlog.clear()

    def _start(self, move: Callable[[], T], entries: list[_Entry]) -> Future[T]:
        # However small a copy off a device is, it waits for all that is queued there.
        is_quick = all(entry.is_from_host for entry in entries) and (
            sum(entry.size for entry in entries) < _WORTH_A_THREAD
            or backend.devices.needs_every_core()
        )
        if not entries or (is_quick and not self._pending):
            future: Future[T] = Future()
            future.set_result(move())
            return future
        scope = self._callers_device

        def on_callers_device() -> T:
            with scope():
                return move()

        future = self._thread.submit(on_callers_device)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future


def _packing(entry: _Entry) -> Callable[[], Serialized]:
    """For the thread to call. A copy that it may not make itself is made now."""
    if entry.in_background:
        return functools.partial(backend.buffers.to_bytes, entry.tensor)
    packed = backend.buffers.to_bytes(entry.tensor)
    return lambda: packed


def _loader(entry: _Entry) -> Callable[[], Callable[[], Tensor]]:
    """Does the thread's part of loading. What it returns does the rest."""
    tensor, read, in_background = entry.tensor, entry.read, entry.in_background
    if read is None:
        return lambda: lambda: tensor

    def load() -> Callable[[], Tensor]:
        data, rebuild = read()
        if not in_background:
            return functools.partial(rebuild, data)
        loaded = rebuild(data)
        return lambda: loaded

    return load


def _call_all(functions: dict[K, dict[str, Callable[[], T]]]) -> dict[K, dict[str, T]]:
    return {
        key: {part: function() for part, function in parts.items()}
        for key, parts in functions.items()
    }
