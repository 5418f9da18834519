"""The stage that warns of what won't be exact, when a window is first divided."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine import causes
from gradient_accumulator._engine.comparison import compare_parts
from gradient_accumulator._engine.objectives import Objective
from gradient_accumulator._engine.plan import Plan
from gradient_accumulator._engine.sweeper import Sweeper
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras.variables import Sandbox
from gradient_accumulator._kernel import Tensor


class Trial:
    """Also learns which calls of `add_loss` are sums, for that window and the rest."""

    def __init__(self, objective: Objective, warn: Callable[[str], None]) -> None:
        self._objective = objective
        self._warn = warn
        self._is_summed: list[bool] | None = None

    def __call__(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        if self._is_summed is None and window.is_divided:
            self._is_summed = self._run(window)
        if not any(self._is_summed or ()):
            return plan
        is_summed = np.array(self._is_summed, self._objective.dtype)
        return plan.with_totals(is_summed=is_summed)

    def _run(self, window: Window) -> list[bool] | None:
        """Returns None if this window has nothing to try."""
        objective, step = self._objective, self._objective.step
        for cause in known_causes(objective):
            self._warn(cause)
        replays = objective.is_exact_batch or objective.is_coupled
        if replays and step.needs_gradients and not _repeats(objective, window):
            self._warn(causes.unreplayable())
        has_own_code = (
            step.has_own_step
            or (step.has_own_loss and not objective.is_coupled)
            or objective.calls.add_loss_layers
            or any(term.is_opaque for term in objective.calls.terms)
            or objective.layer_state()
        )
        if not has_own_code:
            return []
        if (parts := window.two_small_parts()) is None:
            return None
        # These are loose, so that rounding never warns. `verify` looks closer.
        tolerance = 5e-2 if objective.has_half_precision else 1e-3
        findings = compare_parts(objective, parts, tolerance)
        for cause in findings.causes:
            self._warn(cause)
        return findings.is_summed


def known_causes(objective: Objective) -> list[str]:
    """What the dry run alone shows."""
    calls = objective.calls
    found = [causes.coupled_loss(t.loss) for t in calls.terms if t.is_known_to_couple]
    if calls.norm_layers and objective.step.batch_norm_mode != "exact_batch":
        found.append(causes.batch_norm(calls.norm_layers))
    return found


def _repeats(objective: Objective, window: Window) -> bool:
    """Whether two passes from the same seeds give the same outputs."""

    def outputs(batch: Any) -> list[Tensor]:
        with Sandbox():
            y_pred, _ = objective.watch(objective.step.predict, batch)
        return [ops.cast(x, "float32") for x in objective.prediction(y_pred).floats()]

    run = backend.compiling.compile(objective.step.function(outputs, is_pure=True))
    batches = window.micro_batches[: objective.step.replicas.local]
    # A GPU may round two runs differently, so a ten-thousandth apart is the same.
    return not any(
        ops.sum(ops.square(first - second)) > 1e-4**2 * ops.sum(ops.square(first))
        for first, second in zip(run(batches)[0], run(batches)[0], strict=True)
    )
