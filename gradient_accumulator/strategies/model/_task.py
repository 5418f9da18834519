"""Runs a wrapped model's windows for training or for testing, in the way chosen."""

import functools
from collections.abc import Callable
from typing import Any

from gradient_accumulator._checks import Warner
from gradient_accumulator._engine.analysis.dry_run import DryRun, dry_run
from gradient_accumulator._engine.padding.refusals import warn_of_no_effect
from gradient_accumulator._engine.slicing.slicer import Slicer
from gradient_accumulator._engine.window import Window, size_of
from gradient_accumulator._keras import loop
from gradient_accumulator._kernel import Logs
from gradient_accumulator.strategies.model._choice import Choice
from gradient_accumulator.strategies.model._devices import first_round, on_each_device
from gradient_accumulator.strategies.model._runner import Runner
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._sliced_runner import SlicedRunner
from gradient_accumulator.strategies.model._step import ModelStep


class Task:
    """For one step and kind of batch. Each runner is made when first needed."""

    def __init__(self, step: ModelStep, settings: Settings, warn: Warner) -> None:
        self._step, self._settings, self._warner = step, settings, warn
        is_told = step.needs_gradients or step.has_own_test
        self._warn: Any = warn if is_told else lambda cause: None
        # The cache has each message told only once.
        self._tell = functools.cache(loop.tell if is_told else lambda message: None)
        self._choice = Choice(step, self._warn, self._tell)
        self._found: DryRun | None = None
        self._runner: Runner | None = None
        # The step as it is summed, which may be on each device apart.
        self._summed, self._may_part = step, step.needs_gradients
        self._sliced: SlicedRunner | None = None
        self._has_described = not step.needs_gradients
        self._should_trim = bool(step.trim_padding)
        self._batches: list[Any] = []
        self._size: int | None = None

    def run(self, batches: list[Any], size: int | None) -> Callable[[], Logs]:
        """Does all that may be tried again. What it returns does the rest."""
        self._batches, self._size = batches, size
        try:
            return self._choice.run(
                self, batches, size and size * self._step.replicas.width
            )
        finally:
            self._batches = []

    def sliced(self, batch: Any, size: int | None, budget: float) -> Callable[[], Logs]:
        runner = self._sliced_runner()
        logs = runner.run(batch, size, budget)
        self._warn_of_padding(self._choice.reason)
        if size and runner.slicer and not self._has_described:
            self._has_described = True
            reason = self._choice.reason
            self._tell(_description(reason, runner.slicer, size_of(batch), size))
        return lambda: logs

    def has_changed(self) -> bool:
        return self._sliced_runner().has_changed

    def dry_run(self) -> DryRun | None:
        step = self._step
        if self._found is None and not step.has_own_test:
            self._found = dry_run(step, first_round(step, self._batches, self._size))
        return self._found

    def summed(self, found: DryRun | None, budget: float) -> Callable[[], Logs]:
        window = Window(self._batches, self._size, self._step.replicas)
        if found is not None:
            if self._may_part and window.is_divided:
                self._may_part = False
                given: Any = self._step, found, self._batches, self._size, self._tell
                if (apart := on_each_device(*given)) is not None:
                    self._summed, self._runner = apart, None
            if self._summed is not self._step:
                window = Window(self._batches, self._size, self._summed.replicas)
            if self._runner is None:
                given = self._summed, found, budget, self._settings, self._warner
                self._runner = Runner(*given)
            return functools.partial(self._runner.finish, *self._runner.run(window))
        # A `test_step` of the user's adds to its own metrics, as it does for any batch.
        self._warn_of_padding(None)
        for batch in window.micro_batches:
            logs = self._sliced_runner().run(batch, None)
        return lambda: logs

    def _warn_of_padding(self, reason: str | None) -> None:
        if self._should_trim:
            self._should_trim = False
            if self._step.has_own_test:
                reason = f"`{type(self._step.model).__name__}` has its own `test_step`"
            warn_of_no_effect(reason or "a layer needs the whole window")

    def _sliced_runner(self) -> SlicedRunner:
        if self._sliced is None:
            findings = self._choice.findings
            self._sliced = SlicedRunner(
                self._step, self._settings, findings, self._warn, self._tell
            )
        return self._sliced


def _description(first: str | None, slicer: Slicer, samples: int, size: int) -> str:
    reasons = [f"{layer!r} {why.reason}" for layer, why in slicer.whole.items()]
    reasons = [first, *reasons] if first else reasons
    why = "; ".join(reasons[:3] + ["and so on"] * (len(reasons) > 3))
    return (
        f"Slicing: {why or 'a part of the model needs the large batch'}. That runs on "
        f"each window of {samples} samples, and all else on {size} at a time, which "
        f"keeps {slicer.kept / 2**20:.1f} MB of outputs."
    )
