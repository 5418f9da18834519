"""Where a window's tensors wait between levels: in the host's memory, then in a file.

The file has no name and only its owner may read it. The system removes it when it is
closed or the process dies. A thread moves the tensors while the network runs. Where a
device allows only one thread at a time, the second handles nothing but the file.
"""

import collections
import functools
import tempfile
import weakref
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Bytes
from gradient_accumulator._engine.segments.values import Value
from gradient_accumulator._engine.window import bytes_of
from gradient_accumulator._kernel import Tensor

K = TypeVar("K")
# The offset and the length of a stretch of the file.
Extent = tuple[int, int]
# A tensor's bytes on the host, and the function that makes it again from those.
Serialized = tuple[Bytes, Callable[[Bytes], Tensor]]
# How many tensors may wait to be moved. Each is still on the device until then.
_BACKLOG = 4
# The frameworks take over an array that is aligned like this, and copy any other.
_ALIGNMENT = 64


class StoreError(OSError):
    """The file couldn't be made, written or read."""

    @classmethod
    def at(cls, directory: str, why: Any) -> "StoreError":
        return cls(
            f"`exact_batch` can't store its tensors in {directory!r}: {why}. Pass "
            'another `store` to `get_normalization("exact_batch", ...)`: a directory '
            'with room, "auto", "memory", or None to store nothing.'
        )


class _Entry(NamedTuple):
    size: int
    # Does the mover's part of loading. What it returns does the rest.
    load: Callable[[], Callable[[], Tensor]]
    is_moved: bool
    extents: list[Extent] | None = None


class Store:
    """Keeps up to `memory` bytes in memory, and the rest in `directory` if given."""

    def __init__(self, memory: float, directory: str | None) -> None:
        self._memory, self._directory = memory, directory
        self._entries: dict[Hashable, dict[str, _Entry]] = {}
        self._in_memory = self._file_size = 0
        self._free: list[Extent] = []
        self._file: _File | None = None
        # One thread does all the moves in order, so no read can overtake a write.
        self._mover = ThreadPoolExecutor(1, "exact_batch")
        self._backlog: collections.deque[Future[Any]] = collections.deque()
        self._callers_device = backend.devices.thread_scope()

    def __contains__(self, name: Hashable) -> bool:
        return name in self._entries

    def put(self, name: Hashable, value: Value) -> None:
        self._entries[name] = {key: self._entry(x) for key, x in value.items()}

    def fetch(self, names: Mapping[K, Hashable]) -> Callable[[], dict[K, Value]]:
        """Begins to load these values. The function that it returns waits for them."""
        wanted = {key: self._entries[name] for key, name in names.items()}

        def load() -> dict[K, dict[str, Callable[[], Tensor]]]:
            return {
                key: {part: entry.load() for part, entry in entries.items()}
                for key, entries in wanted.items()
            }

        is_moved = any(x.is_moved for xs in wanted.values() for x in xs.values())
        loaded = self._submit(load).result if is_moved else load
        return lambda: {
            key: {part: finish() for part, finish in parts.items()}
            for key, parts in loaded().items()
        }

    def drop(self, name: Hashable) -> None:
        for entry in self._entries.pop(name, {}).values():
            if entry.extents is None:
                self._in_memory -= entry.size
            else:
                self._free += reversed(entry.extents)

    def close(self) -> None:
        self._mover.shutdown(cancel_futures=True)
        self._entries.clear()
        self._backlog.clear()
        if self._file:
            self._file.close()

    def _entry(self, tensor: Tensor) -> _Entry:
        size, buffers = bytes_of(tensor), backend.buffers
        is_fixed = not (size and buffers.has_bytes(tensor))
        if self._directory and not is_fixed and self._in_memory + size > self._memory:
            self._file = file = self._file or _File(self._directory)
            extents = self._allocate(size)
            pack = _packing(tensor)
            written = self._move(lambda: file.write(pack(), extents))
            return _moved(tensor, lambda: file.read(written.result(), extents), extents)
        self._in_memory += size
        if is_fixed or buffers.is_on_host(tensor):
            return _Entry(size, lambda: lambda: tensor, False)
        return _moved(tensor, self._move(_packing(tensor)).result)

    def _move(self, function: Callable[[], Any]) -> Future[Any]:
        while len(self._backlog) >= _BACKLOG:
            self._backlog.popleft().result()
        self._backlog.append(self._submit(function))
        return self._backlog[-1]

    def _submit(self, function: Callable[[], Any]) -> Future[Any]:
        def on_callers_device() -> Any:
            with self._callers_device():
                return function()

        return self._mover.submit(on_callers_device)

    def _allocate(self, size: int) -> list[Extent]:
        """Fills the gaps first, so the file is never larger than what it must hold."""
        extents = []
        while size and self._free:
            offset, length = self._free.pop()
            if length > size:
                self._free.append((offset + size, length - size))
            extents.append((offset, min(length, size)))
            size -= extents[-1][1]
        if size:
            extents.append((self._file_size, size))
            self._file_size += size
        return extents


def _packing(tensor: Tensor) -> Callable[[], Serialized]:
    """For the mover to call. A copy that it may not make itself is made now."""
    if backend.devices.allows_background_copy(tensor):
        return functools.partial(backend.buffers.to_bytes, tensor)
    packed = backend.buffers.to_bytes(tensor)
    return lambda: packed


def _moved(
    tensor: Tensor, read: Callable[[], Serialized], extents: list[Extent] | None = None
) -> _Entry:
    """The entry of a tensor whose bytes `read` gives. It doesn't hold the tensor."""
    in_background = backend.devices.allows_background_copy(tensor)

    def load() -> Callable[[], Tensor]:
        data, rebuild = read()
        if not in_background:
            return functools.partial(rebuild, data)
        loaded = rebuild(data)
        return lambda: loaded

    return _Entry(bytes_of(tensor), load, True, extents)


class _File:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        try:
            self._file: IO[bytes] = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        except OSError as error:
            raise StoreError.at(directory, error) from error
        # A sliced layer's caller may never ask for the gradient that would close it.
        self.close = weakref.finalize(self, _close, self._file)

    def write(
        self, packed: Serialized, extents: list[Extent]
    ) -> Callable[[Bytes], Tensor]:
        """Returns the function that makes the tensor again from its bytes."""
        data, rebuild = packed
        self._transfer(self._file.write, data, extents)
        return rebuild

    def read(
        self, rebuild: Callable[[Bytes], Tensor], extents: list[Extent]
    ) -> Serialized:
        size = sum(length for _, length in extents)
        room = np.empty(size + _ALIGNMENT, "uint8")
        start = -room.ctypes.data % _ALIGNMENT
        data = room[start : start + size]
        self._transfer(self._file.readinto, data, extents)  # type: ignore[attr-defined]
        return data, rebuild

    def _transfer(self, move: Any, data: Any, extents: list[Extent]) -> None:
        try:
            for offset, length in extents:
                self._file.seek(offset)
                move(data[:length])
                data = data[length:]
            self._file.flush()
        except OSError as error:
            raise StoreError.at(self._directory, error) from error


def _close(file: Any) -> None:
    # Closing the buffer would try once more to write what a full disk has refused.
    file.raw.close()
