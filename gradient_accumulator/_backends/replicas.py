"""The devices and processes that share a window. The defaults suit one device."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np

from gradient_accumulator._kernel import Tensor, Variable

T = TypeVar("T")


class WorkerFailed(RuntimeError):
    """Another process has raised an error, and is still there to go on with."""


class WorkerLost(RuntimeError):
    """The processes can no longer talk to each other."""


class Replicas:
    """Those of a model, or of the open scope. A worker is a process."""

    # How many there are on all workers, and on this one.
    total = local = 1
    workers = 1
    # How many devices a single replica spreads its micro-batch over.
    width = 1
    # Whether those devices belong to several processes.
    spans_processes = False
    # Whether the framework runs all replicas together, call for call. It then deals out
    # the data, and keeps their variables alike. Otherwise each goes at its own pace.
    in_lockstep = True
    # Whether batch norm's `synchronized` pools over them, as in Keras on TensorFlow.
    can_synchronize = False
    # Whether reading a metric sums it over the replicas.
    sums_metrics = True
    # What Keras's losses divide by, so that the replicas' gradients add up to a mean.
    loss_divisor = 1

    def __init__(self, model: keras.Model | None = None) -> None:
        """Raises if they are set up in a way that isn't supported."""

    @staticmethod
    def is_one_of_several() -> bool:
        """Whether the caller sees only a share of a batch, however they are set up."""
        return False

    @property
    def are_independent(self) -> bool:
        """Whether there are several workers, each with its own data and pace."""
        return self.workers > 1 and not self.in_lockstep

    def per_device(self) -> "Replicas":
        """The same devices, with a replica on each that can have sums of its own."""
        return self

    def worker_index(self) -> int:
        return 0

    def index(self) -> Tensor:
        """Which replica the caller is."""
        return 0

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Where variables must be created."""
        return contextlib.nullcontext()

    @staticmethod
    def layout_of(variable: Any) -> Any:
        """How it is cut over the devices, for another variable to be cut alike."""
        return None

    def is_any_cut(self, variables: Sequence[Variable]) -> bool:
        """Whether some device lacks a part of one of them."""
        return False

    def run(self, function: Callable[[], None]) -> None:
        """Calls `function` on every replica, from the host or from a replica."""
        function()

    def deal(self, function: Callable[[Any], Any], arguments: Sequence[Any]) -> Any:
        """Calls `function` on each local replica, with that replica's argument."""
        return [function(argument) for argument in arguments]

    def check_inside(self) -> None:
        """Raises unless the caller is one of the replicas."""

    def shares(self, batch: Any) -> list[Any]:
        """The parts of a batch that this process holds."""
        return [batch]

    @staticmethod
    def all_sum(values: list[Tensor]) -> list[Tensor]:
        """Sums each value over the replicas, from inside one."""
        return values

    def gather(self, values: Tensor) -> Tensor:
        """Joins every worker's `values` along the first axis, in worker order."""
        return values

    def over_workers(self, value: Tensor) -> Tensor:
        """The sum of the workers' values. That of a single one stays where it is."""
        if self.workers == 1:
            return value
        own = np.asarray(keras.ops.convert_to_numpy(value))
        return np.sum(np.asarray(self.gather(own[None])), 0)

    def most(self, value: int) -> int:
        """The largest of the workers' values, so that they can all decide alike."""
        return int(np.max(self.gather(np.array([value], "int64"))))

    # The rest is for workers that aren't in lockstep, and does nothing for others.

    def exchange(self, topic: str, value: T) -> list[T]:
        """Every worker's value. Raises unless they all speak of the same `topic`."""
        return [value]

    def anywhere(self, holds: bool) -> bool:
        return any(self.exchange("a decision", holds))

    def first(self, batch: Any) -> Any:
        """The batch of the first worker that doesn't pass None."""
        return batch

    def together(self, function: Callable[[], T]) -> T:
        """Returns `function()`, or raises on every worker if it does on any."""
        return function()

    def fail_alone(self, error: BaseException) -> None:
        """Keeps `together` from telling of the error, where the others can't listen.

        They may wait in a collective of Keras's, which ends when this process does.
        """

    def broadcast(self, variables: Sequence[Variable]) -> None:
        """Gives every worker the first one's values."""
