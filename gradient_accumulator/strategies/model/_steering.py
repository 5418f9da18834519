"""What a wrapped model shows of its windows, and the settings that may be assigned."""

import math
import weakref
from typing import Any

import keras
import numpy as np

from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._engine.update.monitor import Monitor
from gradient_accumulator._keras import compiled
from gradient_accumulator._keras.saving import Arrays
from gradient_accumulator._schedule import Schedule
from gradient_accumulator.clippers import Clipper, get_clipper
from gradient_accumulator.strategies._assignments import Assignments
from gradient_accumulator.strategies.model._settings import (
    STEPS_HINT,
    Settings,
    checked_size,
)

ASSIGNABLE = ("steps", "micro_batch_size", "clipper")
# Like an optimizer's iterations, the count outlasts the wrapper that has made it.
_WINDOWS: weakref.WeakKeyDictionary[keras.Model, int] = weakref.WeakKeyDictionary()


class Steering:
    """Each window reads the settings as it starts, so assigning only stores them."""

    def __init__(
        self, model: keras.Model, settings: Settings, replicas: Replicas
    ) -> None:
        self._model, self._settings, self._replicas = model, settings, replicas
        self._check_may_find(settings.finds_size)
        self._assignments = Assignments(settings.assignable)
        if settings.updater.clipper is not None:
            settings.updater.clipper.set_model(model)

    @property
    def windows(self) -> int:
        """How many the model has trained on and not skipped, under any wrapper."""
        return _WINDOWS.get(self._model, 0)

    @windows.setter
    def windows(self, count: int) -> None:
        _WINDOWS[self._model] = count

    @property
    def steps(self) -> int:
        return self.next_windows()[0]

    @steps.setter
    def steps(self, steps: Any) -> None:
        schedule = Schedule(steps, STEPS_HINT)
        self._assignments.note("steps")
        self._settings.schedule = schedule

    def next_windows(self) -> tuple[int, float]:
        """How many batches make the next window, and how many windows are that long."""
        schedule = self._settings.schedule
        if schedule.is_constant:
            return schedule.most, math.inf
        optimizer, updates = getattr(self._model, "optimizer", None), self.windows
        if not self._counts_windows:
            updates = 0 if optimizer is None else int(optimizer.iterations.numpy())
        return schedule.at(updates), schedule.lasts(updates)

    @property
    def _counts_windows(self) -> bool:
        """A step of the user's may update any optimizers, and as often as it likes."""
        return compiled.overrides(self._model, "train_step")

    @property
    def micro_batch_size(self) -> int | None:
        return self._settings.size

    @micro_batch_size.setter
    def micro_batch_size(self, value: Any) -> None:
        size, finds_size = checked_size(value)
        self._check_may_find(finds_size)
        self._assignments.note("micro_batch_size")
        self._settings.size, self._settings.finds_size = size, finds_size

    def _check_may_find(self, finds_size: bool) -> None:
        if finds_size and self._replicas.workers > 1:
            raise ValueError(
                '`micro_batch_size="auto"` is not supported on several workers, as one '
                "that ran out of memory would leave the rest waiting. Pass a number."
            )

    @property
    def clipper(self) -> Clipper | None:
        return self._settings.updater.clipper

    @clipper.setter
    def clipper(self, value: Any) -> None:
        clipper = None if value is None else get_clipper(value)
        if clipper is not None:
            clipper.set_model(self._model)
        self._assignments.note("clipper")
        self._settings.updater.set_clipper(clipper)

    @property
    def monitor(self) -> Monitor:
        return self._settings.updater.monitor

    @property
    def skipped_windows(self) -> int:
        return self._settings.updater.skipped_windows

    def export(self) -> Arrays:
        # Otherwise the optimizer has the place in the schedule, or there is none.
        is_needed = self._counts_windows and not self._settings.schedule.is_constant
        place = {"windows": np.array(self.windows)} if is_needed else {}
        return place | self._assignments.export()

    def restore(self, arrays: Arrays) -> None:
        self.windows = int(arrays.get("windows", 0))
        self._assignments.restore(arrays, self)
