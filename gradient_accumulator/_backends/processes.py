"""Lets processes that each go at their own pace agree, and fail, together.

A collective waits until all processes have called it. So one that raises an error, or
takes another turn, would leave the others waiting for good. Here every exchange starts
with a message of one fixed size, which any other such message can be paired with. It
names what the exchange is about, or else the error that its sender has run into.
"""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends.protocols import Bytes
from gradient_accumulator._backends.replicas import Replicas, WorkerFailed, WorkerLost
from gradient_accumulator._kernel import Tensor

T = TypeVar("T")

# Counts and flags fit in this many bytes, and so need no second collective.
_OPENING = 512
_LENGTH = 8
_FAILURE = "an error"


class Processes(Replicas):
    in_lockstep = False

    def _all_gather(self, data: Bytes) -> Bytes:
        """Stacks every worker's bytes, of which each must pass as many."""
        raise NotImplementedError

    def exchange(self, topic: str, value: T) -> list[T]:
        if self.workers == 1:
            return [value]
        topics, values = zip(*self._messages((topic, value)), strict=True)
        if _FAILURE in topics and topic != _FAILURE:
            other = topics.index(_FAILURE)
            raise _known(WorkerFailed(f"Process {other} failed with {values[other]}"))
        if len(set(topics)) > 1 and topic != _FAILURE:
            raise _known(
                WorkerLost(
                    f"The processes are out of step: they wait for {list(topics)}. "
                    "Each must make the same calls, with the same model and settings."
                )
            )
        return list(values)

    def _messages(self, message: Any) -> list[Any]:
        # As in torch's own collectives for objects, the job's processes are trusted.
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = len(data).to_bytes(_LENGTH) + data
        rows = self._gathered(data[:_OPENING], _OPENING)
        longest = max(int.from_bytes(row[:_LENGTH]) for row in rows)
        if (rest := _LENGTH + longest - _OPENING) > 0:
            # jax compiles a collective for each size, so the sizes are kept few.
            unit = max(_OPENING, 2 ** rest.bit_length() // 8)
            more = self._gathered(data[_OPENING:], -(-rest // unit) * unit)
            rows = [start + end for start, end in zip(rows, more, strict=True)]
        return [pickle.loads(row[_LENGTH:]) for row in rows]

    def _gathered(self, data: bytes, size: int) -> list[bytes]:
        padded = np.frombuffer(bytearray(data.ljust(size, b"\0")), "uint8")
        return [row.tobytes() for row in reaching(self._all_gather, padded)]

    def gather(self, values: Tensor) -> Tensor:
        if self.workers == 1:
            return values
        if isinstance(values, np.ndarray):
            return np.concatenate(self.exchange("rows", values))
        return _tensor(self.gather(_array(values)))

    def first(self, batch: Any) -> Any:
        if self.workers == 1:
            return batch
        offers = self.exchange("a batch", batch is not None)
        if not any(offers):
            return None
        giver = offers.index(True)
        is_giver = giver == self.worker_index()
        arrays = optree.tree_map(_array, batch) if is_giver else None
        return optree.tree_map(_tensor, self.exchange("that batch", arrays)[giver])

    def together(self, function: Callable[[], T]) -> T:
        try:
            result = function()
        except Exception as error:
            if self.workers > 1 and not vars(error).get("is_known_to_all"):
                self._announce(_known(error))
            raise
        self.exchange("the others to finish", None)
        return result

    def fail_alone(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            _known(error)

    def _announce(self, error: Exception) -> None:
        try:
            self.exchange(_FAILURE, f"{type(error).__name__}: {error}")
        except WorkerLost as lost:
            error.add_note(str(lost))


def reaching(collective: Callable[..., T], *arguments: Any) -> T:
    """Runs a collective, and says what its failure means."""
    try:
        return collective(*arguments)
    except Exception as error:
        raise _known(
            WorkerLost(
                "Another process has died, or can't be reached. Start all of them "
                f"again, and resume from the last checkpoint. The error was: {error}"
            )
        ) from error


def _known(error: Exception) -> Exception:
    """Marks an error of which the other processes need not be told."""
    vars(error)["is_known_to_all"] = True
    return error


def _array(value: Tensor) -> Any:
    return np.asarray(ops.convert_to_numpy(value))


def _tensor(array: Any) -> Tensor:
    return ops.convert_to_tensor(array, array.dtype.name)
