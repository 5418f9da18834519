"""Puts together the objective, the stages and the check that a route calls for."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradient_accumulator._backends import backend
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.analysis.facts import Facts
from gradient_accumulator._engine.choose import Route
from gradient_accumulator._engine.segments.norm_sweeps import NormSweeps
from gradient_accumulator._engine.segments.stage import LevelByLevel
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.summing.cache import OutputGradients
from gradient_accumulator._engine.summing.denominators import Denominators
from gradient_accumulator._engine.summing.loss_check import LossCheck
from gradient_accumulator._engine.summing.objectives import (
    CacheObjective,
    CheckedObjective,
    LossObjective,
    Objective,
    OwnStepObjective,
)
from gradient_accumulator._engine.summing.plan import Plan
from gradient_accumulator._engine.summing.spot_check import SpotCheck
from gradient_accumulator._engine.summing.sweeper import Sweeper, WindowResult
from gradient_accumulator._engine.summing.trial import Trial
from gradient_accumulator._engine.window import Window

# A stage finds something that depends on the whole window, and adds it to the plan.
Stage = Callable[[Sweeper, Window, Plan], Plan]
# A check looks at what the last sweep has kept, before any weight changes.
Check = Callable[[Sweeper, Window, WindowResult], WindowResult]


class Pipeline(NamedTuple):
    objective: Objective
    stages: Sequence[Stage]
    check: Check | None = None


class _Parts:
    """An objective with its stages. Each holds compiled code, so it is made once."""

    def __init__(self, objective: Objective, check: Check | None = None) -> None:
        self.objective, self.check = objective, check
        self.denominators = Denominators(objective)
        self.gradients = [OutputGradients(objective)] if objective.is_cached else []

    @functools.cached_property
    def sweeps(self) -> NormSweeps:
        with backend.compiling.outside_trace(), self.objective.step.replicas.scope():
            return NormSweeps(self.objective)


class Pipelines:
    """Those of one step.

    Attributes:
        objective: That of a window with no check. All of the step's objectives have the
            same variables and batch norm layers as this one.
    """

    def __init__(
        self,
        step: Step,
        dry_run: DryRun,
        first_route: Route,
        warn: Callable[[str], None],
        tell: Callable[[str], None],
    ) -> None:
        self._step, self._dry_run, self._warn, self._tell = step, dry_run, warn, tell
        self._parts: dict[tuple[str, str | None], _Parts] = {}
        self._route = first_route
        is_cached = first_route.name == "cache" and first_route.falls_back == "never"
        self.objective = self._parts_of("cache" if is_cached else "sum").objective
        self._levels = LevelByLevel(self.objective, tell)
        self._trials: dict[bool, Trial] = {}

    def of(self, route: Route, facts: Facts) -> Pipeline:
        self._route = route
        parts = self._parts_of(route.name, route.check)
        stages: list[Stage] = [self._trial(route), parts.denominators]
        if route.batch_norm == "levels":
            parts.objective.resume = self._levels.resume
            levels = self._levels
            stages = [levels.prepare, *stages, levels.forward, *parts.gradients]
        elif route.batch_norm == "sweeps":
            sweeps = parts.sweeps
            if facts.is_divided:
                self._tell(sweeps.describe(route.why_sweeps))
            stages += [sweeps.find_moments, *parts.gradients]
            stages.append(sweeps.find_moment_gradients)
        else:
            stages += parts.gradients
        if isinstance(parts.check, SpotCheck):
            stages.append(functools.partial(parts.check.choose_rows, route.budget))
        return Pipeline(parts.objective, stages, parts.check)

    def can_store_less(self) -> bool:
        """Whether a window whose store has failed is worth another try."""
        return self._levels.can_do_with_less()

    def _parts_of(self, name: str, check: str | None = None) -> _Parts:
        if (name, check) not in self._parts:
            self._parts[name, check] = self._new_parts(name, check)
        return self._parts[name, check]

    def _new_parts(self, name: str, check: str | None) -> _Parts:
        step, dry_run = self._step, self._dry_run
        if step.has_own_step:
            return _Parts(OwnStepObjective(step, dry_run))
        if name == "cache":
            return _Parts(CacheObjective(step, dry_run))
        if check == "loss":
            checked = CheckedObjective(step, dry_run)
            return _Parts(checked, LossCheck(checked))
        objective = LossObjective(step, dry_run, keeps_outputs=check == "spot")
        if check is None:
            return _Parts(objective)
        cause = messages.summed_loss(step.opaque_loss_name(), self._route.reason)
        return _Parts(objective, SpotCheck(objective, cause, self._warn))

    def _trial(self, route: Route) -> Trial:
        """It leaves out a loss that the route sees to in a way of its own."""
        with_loss = route.name == "sum" and route.check is None
        if with_loss not in self._trials:
            objective = self._parts_of("sum" if with_loss else "cache").objective
            self._trials[with_loss] = Trial(objective, self._warn_of_trial)
        return self._trials[with_loss]

    def _warn_of_trial(self, cause: str) -> None:
        if not self._route.hushes_trial:
            self._warn(cause)
