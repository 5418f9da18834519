"""Lends an accelerator's free memory to the stores of a window that can be run again.

What the network is going to need of that memory is only an estimate. So stores get
none of it unless a caller is there to take it back, and to run the window without it.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from gradient_accumulator._backends import backend

# The passes need the activations, as much for their gradients, and a kernel's scratch.
_NEEDED_BY_PASSES = 3
# The other part is for gaps between blocks, the loss, and a step's other networks.
_LENT = 1 / 2

_open: ContextVar["DeviceLoan | None"] = ContextVar("device_loan", default=None)


class DeviceLoan:
    """`is_taken` says whether a store has borrowed any since the last `offered`."""

    def __init__(self) -> None:
        self.is_taken = self._is_ended = False

    @contextlib.contextmanager
    def offered(self, can_run_again: bool) -> Iterator[None]:
        self.is_taken = False
        token = _open.set(self if can_run_again and not self._is_ended else None)
        try:
            yield
        finally:
            _open.reset(token)

    def end(self) -> None:
        """Has no store get any of the device's memory from now on."""
        self.is_taken, self._is_ended = False, True


def borrow(activations: float) -> float:
    """The bytes that a store may keep, beside micro-batches with these activations."""
    if (loan := _open.get()) is None:
        return 0
    spare = backend.devices.free_memory() - _NEEDED_BY_PASSES * activations
    loan.is_taken |= spare > 0
    return max(0, _LENT * spare)
