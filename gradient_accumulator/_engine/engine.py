"""Picks each window's route: sum what is known or checked to be a sum.

Keras's own losses are known, and are summed or coupled with no check. A loss or a
metric of the user's is summed and checked on every window. When the check finds a
difference, that window runs again with a coupled loss, and so do all after it. Where
the outputs are too many to keep, the loss is summed, and a check on a few samples
warns.
"""

import functools
import warnings
from collections.abc import Callable

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.replicas import WorkerFailed, WorkerLost
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.known_causes import KnownCauses
from gradient_accumulator._engine.padding.trimmer import Arrange, Trimmer, hint
from gradient_accumulator._engine.run import Check, Route, Stage, run_window, stages_of
from gradient_accumulator._engine.segments.stage import LevelByLevel
from gradient_accumulator._engine.segments.store import StoreError
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.summing.joining import ReadsPadding
from gradient_accumulator._engine.summing.loss_check import LossCheck, NothingShown
from gradient_accumulator._engine.summing.objectives import (
    CheckedObjective,
    CoupledObjective,
    LossObjective,
    Objective,
    OwnStepObjective,
)
from gradient_accumulator._engine.summing.spot_check import SpotCheck
from gradient_accumulator._engine.summing.sweeper import Snapshot, Sweeper, WindowResult
from gradient_accumulator._engine.summing.trial import Trial
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras.guards import KerasChanged


def _quiet(message: str) -> None:
    return


class Engine:
    """Runs the windows of one step and kind of batch.

    Args:
        step: What is computed for one batch.
        found: What its dry run has shown.
        budget: The most bytes of outputs to keep, unless the loss is known to couple.
        warn: Gets each cause of an inexact result.
        tell: Gets a line about each choice that costs something.
    """

    def __init__(
        self,
        step: Step,
        found: DryRun,
        budget: float,
        warn: Callable[[str], None] = _quiet,
        tell: Callable[[str], None] = _quiet,
    ) -> None:
        self._step, self._found, self._budget = step, found, budget
        self._warn, self._tell = warn, functools.cache(tell)
        # All of a step's objectives have the same variables and batch norm layers.
        self.objective = objective = _unchecked_objective(step, found)
        if step.needs_gradients and not objective.variables:
            warnings.warn(
                "The model does not have any trainable weights.", stacklevel=2
            )
        with backend.compiling.outside_trace(), step.replicas.scope():
            self.sweeper = Sweeper(objective)
        self._levels = LevelByLevel(objective, self._tell)
        is_opaque = found.has_opaque_loss or step.has_opaque_metrics()
        is_summed = isinstance(objective, LossObjective)
        self._checks = is_opaque and is_summed and found.is_loss_apart
        self._spot_budget = budget
        self._joins = step.coupled_loss == "auto"
        # Whether a check has shown that the loss is no sum.
        self._differs = False
        # Whether the latest window had its loss taken on all of its outputs at once.
        self.has_joined = False
        self._state = Snapshot(step, [*found.written, *step.model.metrics_variables])
        self._trimmer = Trimmer(objective, self._tell) if step.trim_padding else None
        self._may_hint = step.needs_gradients and not step.trim_padding
        self._arrange: Arrange | None = None

    @property
    def is_coupled(self) -> bool:
        """Whether the loss is known, or has been shown, to be no sum over samples."""
        is_known = any(term.is_known_to_couple for term in self._found.calls.terms)
        return self.objective.is_coupled or is_known or self._differs

    def run(self, window: Window, may_trim: bool = True) -> WindowResult:
        if self._may_hint and window.is_divided:
            self._may_hint = False
            hint(self.objective, window, self._tell)
        # This comes ahead of all routes, as they may take an error for a finding.
        self._arrange = self._trimmer(window) if self._trimmer and may_trim else None
        try:
            return self._run_in_store(window)
        finally:
            self._arrange = None

    def _run_route(self, route: Route, window: Window) -> WindowResult:
        if self._arrange:
            window = self._arrange(route.objective.joins_outputs)
        return run_window(route, window, self.sweeper)

    def _run_in_store(self, window: Window) -> WindowResult:
        if not self.objective.is_exact_batch:
            return self._run(window)
        before = self._state.save()
        while True:
            try:
                return self._run(window)
            except StoreError:
                self._state.restore(before)
                if not self._levels.can_do_with_less():
                    raise

    def _run(self, window: Window) -> WindowResult:
        self.has_joined = False
        if not (self._checks and window.is_divided):
            return self._run_route(self._unchecked, window)
        kept = self._step.replicas.most(self._found.output_bytes(window))
        if self._joins and kept <= self._budget:
            return self._run_joined(window, kept)
        loss = self._step.opaque_loss_name()
        if self._differs:
            self._warn(messages.summed_loss(loss, self._step.coupled_loss))
        elif self._joins and self._found.has_opaque_loss:
            self._tell(
                f"Summing: a window's outputs take over {self._budget // 2**20} MB, so "
                f"{loss} is checked on only a few samples of each. To take it on whole "
                "windows, pass `coupled_loss=True`."
            )
        return self._run_route(self._spot_checked, window)

    def _run_joined(self, window: Window, kept: int) -> WindowResult:
        # Without gradients, the one sweep of a coupled loss is all that there is to do.
        is_checked = bool(self.objective.variables) and not self._differs
        first = self._attempt(self._checked, window) if is_checked else NothingShown()
        if isinstance(first, WindowResult):
            return first
        anywhere = self._step.replicas.anywhere
        if anywhere(backend.devices.is_out_of_memory(first)):
            return self._give_up(window, first)
        # Any other error counts as a difference, as a loss may raise for a micro-batch
        # that has nothing in it to count.
        second = self._attempt(self._coupled, window)
        if not isinstance(second, WindowResult):
            return self._give_up(window, second)
        if anywhere(not isinstance(first, NothingShown)):
            self._differs = True
            self._tell(
                f"Slicing: {self._step.opaque_loss_name()} is no sum over samples, so "
                "it runs on each whole window. That takes one more forward pass, and "
                f"keeps {kept / 2**20:.1f} MB of outputs."
            )
        return second

    def _attempt(self, route: Route, window: Window) -> WindowResult | Exception:
        """Returns the result, or else the error once all state is as it was."""
        before, replicas = self._state.save(), self._step.replicas
        try:
            result = replicas.together(lambda: self._run_route(route, window))
        except WorkerLost:
            raise
        except Exception as error:
            is_final = isinstance(error, Warning | KerasChanged | StoreError)
            is_final |= self._differs and not isinstance(error, ReadsPadding)
            # The worker on which it was raised decides for all.
            if replicas.anywhere(is_final and not isinstance(error, WorkerFailed)):
                raise
            self._state.restore(before)
            # The traceback would keep this run's tensors alive during the next.
            return error.with_traceback(None)
        self.has_joined = True
        return result

    def _give_up(self, window: Window, error: Exception) -> WindowResult:
        """Sums the loss from now on, as it can't be taken on the joined outputs.

        It may take only one size of batch, for example. If the fault lies elsewhere,
        this run raises it again, and nothing has been given up.
        """
        if isinstance(error, ReadsPadding):
            self._warn(str(error))
            # The remedy for anything that a trial found would fail on the padding too.
            self._unchecked = self._route(self.objective, Trial(self.objective, _quiet))
        is_full = self._step.replicas.anywhere(backend.devices.is_out_of_memory(error))
        if is_full:
            self._spot_budget = self._found.output_bytes(window) // 2
        route = self._spot_checked if is_full else self._unchecked
        result = self._run_route(route, window)
        self._joins, self._checks = False, is_full
        return result

    @functools.cached_property
    def _unchecked(self) -> Route:
        return self._route(self.objective, Trial(self.objective, self._warn))

    @functools.cached_property
    def _checked(self) -> Route:
        objective = CheckedObjective(self._step, self._found)
        return self._route(objective, self._network_trial, LossCheck(objective))

    @functools.cached_property
    def _coupled(self) -> Route:
        objective = CoupledObjective(self._step, self._found)
        return self._route(objective, self._network_trial)

    @functools.cached_property
    def _spot_checked(self) -> Route:
        # Only training has anyone to warn. A loss that moves some state can't be run
        # again on what was kept, as that state has moved on by then.
        if not self._step.needs_gradients or self._found.loss_has_state:
            return self._unchecked
        objective = LossObjective(self._step, self._found, keeps_outputs=True)
        check = SpotCheck(objective, self._spot_budget, self._warn)
        route = self._route(objective, self._network_trial, check)
        return route._replace(stages=[*route.stages, check.choose_rows])

    @functools.cached_property
    def _network_trial(self) -> Trial:
        """Leaves out the loss, which these routes see to in their own ways."""
        return Trial(CoupledObjective(self._step, self._found), self._warn)

    def _route(
        self, objective: Objective, trial: Stage, check: Check | None = None
    ) -> Route:
        first: list[Stage] = [KnownCauses(objective, self._warn), trial]
        return Route(
            objective, first + stages_of(objective, self._levels, self._tell), check
        )


def _unchecked_objective(step: Step, found: DryRun) -> Objective:
    if step.has_own_step:
        return OwnStepObjective(step, found)
    is_known = any(term.is_known_to_couple for term in found.terms_in_loss)
    if not (step.coupled_loss is True or (step.coupled_loss == "auto" and is_known)):
        return LossObjective(step, found)
    if found.has_hidden_output:
        raise ValueError(messages.hidden_output(step.model))
    return CoupledObjective(step, found)
