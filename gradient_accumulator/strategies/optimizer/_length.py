"""The length of each of an accumulating optimizer's windows, in and outside a graph."""

import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._keras import state_variable
from gradient_accumulator._keras.saving import Arrays
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator._schedule import LAST_UPDATE, Schedule

# A graph has room for a schedule of this many entries, or for the one it started with.
_ENTRIES = 32


class WindowLength:
    """A graph reads the schedule from a variable, so that a new one needs no new trace.

    That variable is a setting, and so no part of the optimizer's state. On jax, this
    makes it a constant of the trace.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        # The update and the steps of a window that was open when the schedule changed.
        self._open: dict[int, int] = {}
        self._table: Variable = None

    def build(self) -> None:
        # An open window takes up to two more entries.
        size = max(_ENTRIES, len(self.schedule.pairs)) + 2
        self._table = state_variable((2, size), "int", "schedule")
        self._write()

    def has_room_for(self, schedule: Schedule) -> bool:
        return self._table is None or len(schedule.pairs) + 2 <= self._table.shape[1]

    def change(self, schedule: Schedule, open_update: int | None) -> None:
        """The window that leads to `open_update` keeps the length it began with."""
        kept = {} if open_update is None else {open_update: self._at(open_update)}
        self.schedule, self._open = schedule, kept
        if not self.has_room_for(schedule):
            self.build()
        self._write()

    def forget_open_window(self) -> None:
        if self._open:
            self.change(self.schedule, None)

    @property
    def most(self) -> int:
        return max([self.schedule.most, *self._open.values()])

    @property
    def is_constant(self) -> bool:
        return self.schedule.is_constant and not self._open

    def at(self, iterations: Variable) -> int:
        if self.is_constant:
            return self.most
        return self._at(int(backend.buffers.control_value(iterations)))

    def _at(self, update: int) -> int:
        return self._open.get(update) or self.schedule.at(update)

    def is_reached(self, pending: Tensor, iterations: Variable) -> Tensor:
        if (known := backend.compiling.concrete(pending)) is not None:
            return known >= self.at(iterations)
        firsts, changes = ops.unstack(self._table.value)
        is_past = firsts <= ops.cast(iterations, firsts.dtype)
        steps = ops.sum(changes * ops.cast(is_past, changes.dtype))
        return ops.cast(pending, steps.dtype) >= steps

    def _write(self) -> None:
        if self._table is None:
            return
        firsts = {first for first, _ in self.schedule.pairs}
        firsts.update(update + later for update in self._open for later in (0, 1))
        ordered = sorted(firsts)
        table = np.zeros(self._table.shape, self._table.dtype)
        table[0] = LAST_UPDATE
        changes = np.diff([0, *map(self._at, ordered)])
        table[:, : len(ordered)] = ordered, changes
        self._table.assign(table)

    def export(self) -> Arrays:
        return {"open_length": np.array(*self._open.items())} if self._open else {}

    def restore(self, arrays: Arrays) -> None:
        saved = [arrays["open_length"].tolist()] if "open_length" in arrays else []
        self._open = dict(saved)
        self._write()
