"""The file in which a store keeps what its memory has no room for.

It has no name and only its owner may read it. The system removes it when it is closed
or the process dies.

It is read into new arrays, and not mapped. Mapping is slower for tensors of a megabyte
or less, and a stretch couldn't be used again while a framework might still read it.
"""

import tempfile
import weakref
from typing import IO, Any

import numpy as np

from gradient_accumulator._backends.protocols import Bytes

# The offset and the length of a stretch of the file.
Extent = tuple[int, int]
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


class StoreFile:
    """One thread at a time may write or read, while another allocates and frees."""

    def __init__(self, directory: str) -> None:
        self._directory, self.size = directory, 0
        self._free: list[Extent] = []
        try:
            self._file: IO[bytes] = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        except OSError as error:
            raise StoreError.at(directory, error) from error
        # A sliced layer's caller may never ask for the gradient that would close it.
        self.close = weakref.finalize(self, _close, self._file)

    def allocate(self, size: int) -> list[Extent]:
        """Fills the gaps first, so the file is never larger than what it must hold."""
        extents = []
        while size and self._free:
            offset, length = self._free.pop()
            if length > size:
                self._free.append((offset + size, length - size))
            extents.append((offset, min(length, size)))
            size -= extents[-1][1]
        if size:
            extents.append((self.size, size))
            self.size += size
        return extents

    def free(self, extents: list[Extent]) -> None:
        self._free += reversed(extents)

    def write(self, data: Bytes, extents: list[Extent]) -> None:
        self._transfer(self._file.write, data, extents)

    def read(self, extents: list[Extent]) -> Bytes:
        size = sum(length for _, length in extents)
        room = np.empty(size + _ALIGNMENT, "uint8")
        start = -room.ctypes.data % _ALIGNMENT
        data = room[start : start + size]
        self._transfer(self._file.readinto, data, extents)  # type: ignore[attr-defined]
        return data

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
