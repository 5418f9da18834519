"""Warns of what the dry run and the window's shapes show, with nothing to compare."""

from collections.abc import Callable
from typing import Any

from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.plan import Plan
from gradient_accumulator._engine.summing.sweeper import Sweeper
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import Sandbox
from gradient_accumulator._kernel import Tensor
from gradient_accumulator.normalization import _windowed as windowed


class KnownCauses:
    """The stage that does so. A window that isn't divided is exact in any case."""

    def __init__(self, objective: Objective, warn: Callable[[str], None]) -> None:
        self._objective, self._warn = objective, warn
        self._is_told = False
        step = objective.step
        # A step that would be sliced has been told that its batches can't be joined.
        may_slice = step.coupled_loss is not False and step.replicas.total == 1
        is_seen_to = objective.joins_outputs or (step.has_own_step and may_slice)
        terms = [] if is_seen_to else objective.calls.terms
        self._counts_padding = any(term.counts_padding for term in terms)

    def __call__(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        objective = self._objective
        if not (window.is_divided and objective.step.needs_gradients):
            return plan
        if not self._is_told:
            for cause in known_causes(objective):
                self._warn(cause)
            replays = objective.is_exact_batch or objective.is_coupled
            if replays and not _repeats(objective, window.plain):
                self._warn(messages.unreplayable())
            self._is_told = True
        if self._counts_padding and window.has_uneven_targets():
            self._warn(messages.reads_padding())
        return plan


def known_causes(objective: Objective) -> list[str]:
    """What the dry run alone shows."""
    calls, state = objective.calls, objective.dry_run.layer_state
    found = [messages.coupled_loss(t.loss) for t in calls.terms if t.is_known_to_couple]
    if calls.norm_layers and objective.step.batch_norm_mode != "exact_batch":
        found.append(messages.batch_norm(calls.norm_layers))
    if inexact := windowed.declared(objective.step.model, as_exact=False):
        found.append(messages.declared_inexact(inexact))
    is_replicated = objective.step.replicas.total > 1
    if is_replicated and (unpooled := windowed.unpooled(objective.step.model)):
        found.append(messages.unpooled_state(unpooled))
    # A hand-written average starts out equal to its model, so a trial sees no change.
    if objective.step.has_own_step and state:
        found.append(messages.changing_state(state))
    return found


def _repeats(objective: Objective, window: Window) -> bool:
    """Whether two passes from the same seeds give the same outputs."""
    if all(map(stock.runs_only_keras, objective.layers)):
        return True

    def outputs(batch: Any) -> list[Tensor]:
        with Sandbox(), backend.slices.aside():
            y_pred, _ = objective.watch(objective.step.predict, batch)
        return [ops.cast(x, "float32") for x in objective.prediction(y_pred).floats()]

    run = backend.compiling.compile(objective.step.function(outputs, is_pure=True))
    batches = window.micro_batches[: objective.step.replicas.local]
    # A GPU may round two runs differently, so a ten-thousandth apart is the same.
    return not any(
        ops.sum(ops.square(first - second)) > 1e-4**2 * ops.sum(ops.square(first))
        for first, second in zip(run(batches)[0], run(batches)[0], strict=True)
    )
