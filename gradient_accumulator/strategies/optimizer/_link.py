"""What an accumulating optimizer shares with the `fit` or `train_on_batch` over it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from gradient_accumulator._engine.update.updater import Updater
from gradient_accumulator._kernel import Tensor
from gradient_accumulator.strategies.optimizer._length import WindowLength
from gradient_accumulator.strategies.optimizer._open_window import OpenWindow

# An `AccumulatingOptimizer`, whose module imports those that need this name.
Accumulator = Any


class Batch(NamedTuple):
    """The batch whose gradients a model's step is about to add to the sums."""

    samples: Tensor
    # Gives its weight, once its loss has run. Otherwise the step's own `weight` holds.
    weight: Callable[[], Tensor] | None = None
    # What its loss was scaled down by, to keep the gradients within float16.
    divisor: int = 1


running_batch: ContextVar[Batch | None] = ContextVar("running_batch", default=None)


class Holder(Protocol):
    """Has an open window as its batches, where the optimizer would have sums."""

    model: Any
    is_fitting: bool

    def close(self) -> None:
        """Makes the update."""

    def add_held(self, with_norms: bool) -> None:
        """Turns the batches into sums, which a file can keep, if that is exact."""

    def release(self) -> list[Any]:
        """Gives up the batches, with no update."""


class Link:
    # It exists once the optimizer is built.
    window: OpenWindow

    def __init__(self, updater: Updater, length: WindowLength) -> None:
        self.updater, self.length = updater, length
        # Gives the model that was last trained with the optimizer, or None.
        self.model: Callable[[], Any] = lambda: None
        self.holder: Holder | None = None
        # Whether `apply` gets a whole window's gradient, which is clipped already.
        self.gets_windows = False
        # The count of samples or tokens that has the weight 1 in the open window: that
        # of its first batch. It is None if the sums were begun without counting.
        self.unit: Tensor | None = None
        # Counts the assignments that a compiled step would not see.
        self.version = 0
        self.listeners: list[Callable[[], None]] = []

    def tell_listeners(self) -> None:
        """To be called after each update."""
        for listener in self.listeners:
            listener()

    def forget_window(self) -> None:
        self.unit = None
        if self.holder:
            self.holder.release()


def link_of(optimizer: Accumulator) -> Link:
    link: Link = vars(optimizer)["_link"]
    return link
