"""Puts together the objective, the stages and the check that a route calls for."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.analysis.facts import Facts
from gradient_accumulator._engine.head.objective import HeadObjective
from gradient_accumulator._engine.route import Route
from gradient_accumulator._engine.segments.cost import NormCost
from gradient_accumulator._engine.segments.norm_sweeps import NormSweeps
from gradient_accumulator._engine.segments.stage import LevelByLevel
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.summing.cache import CacheObjective, OutputGradients
from gradient_accumulator._engine.summing.denominators import Denominators
from gradient_accumulator._engine.summing.loss_check import CheckedObjective, LossCheck
from gradient_accumulator._engine.summing.objectives import (
    LossObjective,
    Objective,
    OwnStepObjective,
)
from gradient_accumulator._engine.summing.plan import Plan
from gradient_accumulator._engine.summing.sweeper import Sweeper, WindowResult
from gradient_accumulator._engine.totals.objective import TotalsObjective
from gradient_accumulator._engine.window import Window

# A stage finds something that depends on the whole window, and adds it to the plan.
Stage = Callable[[Sweeper, Window, Plan], Plan]
# A check completes the result from what the last sweep has kept, ahead of the update.
Check = Callable[[Sweeper, Window, WindowResult], WindowResult]


class Pipeline(NamedTuple):
    objective: Objective
    stages: Sequence[Stage]
    check: Check | None = None
    # Comes before the stages, and returns the window as they are to run it.
    prepare: Callable[[Sweeper, Window], Window] = lambda _, window: window


class _Parts:
    """An objective with its stages. Each holds compiled code, so it is made once.

    Attributes:
        from_data: The stages that run no network.
        from_network: Those that need the window's moments of batch norm.
    """

    def __init__(self, objective: Objective, check: Check | None = None) -> None:
        self.objective, self.check = objective, check
        self.from_data: list[Stage] = [Denominators(objective)]
        self.from_network: list[Stage] = []
        if isinstance(objective, TotalsObjective):
            self.from_data, self.check = [], objective.finish
            self.from_network = [objective.find_network]
        elif isinstance(objective, CacheObjective):
            self.from_network = [OutputGradients(objective)]

    @functools.cached_property
    def sweeps(self) -> NormSweeps:
        with backend.compiling.outside_trace(), self.objective.step.replicas.scope():
            return NormSweeps(self.objective)


class Pipelines:
    """Makes the `Pipeline` for each route that one step takes.

    Attributes:
        objective: That of a window with no check. All of the step's objectives have the
            same variables and batch norm layers as this one.
        levels: Runs exact batch norm for all of them.
    """

    def __init__(
        self,
        step: Step,
        dry_run: DryRun,
        first_route: Route,
        warn: Callable[[str], None],
        cost: NormCost,
    ) -> None:
        self._step, self._dry_run, self._warn = step, dry_run, warn
        self._cost = cost
        self._parts: dict[Hashable, _Parts] = {}
        is_cached = first_route.name == "cache" and not first_route.falls_back
        self._summed = HeadObjective if step.head else LossObjective
        kind = CacheObjective if is_cached else self._summed
        self.objective = (OwnStepObjective if step.has_own_step else kind)(
            step, dry_run
        )
        self.levels = LevelByLevel(self.objective, cost)

    def of(self, route: Route, facts: Facts) -> Pipeline:
        reading = (
            facts.totals.reading if facts.totals and route.name == "totals" else None
        )
        key = route.name, route.is_checked, reading
        if key not in self._parts:
            self._parts[key] = self._new_parts(route, facts)
        parts = self._parts[key]
        stages = list(parts.from_data)
        if isinstance(parts.objective, TotalsObjective):
            known = route.may_join, bool(facts.reads_length)
            stages.append(functools.partial(parts.objective.find_data, *known))
        if facts.checks_order:
            stages.append(lambda _, __, plan: plan._replace(checks_order=True))
        if any(is_summed := facts.summed_add_losses or ()):
            flags = np.array(is_summed, self.objective.dtype)
            stages.append(lambda _, __, plan: plan.with_context(is_summed=flags))
        if route.batch_norm == "levels":
            parts.objective.resume = self.levels.resume
            stages += [self.levels.forward, *parts.from_network]
            # The user's loss may take any amount of memory, or only one size of batch.
            is_stock = not (facts.has_opaque_loss or facts.has_opaque_metrics)
            may_merge = is_stock or route.name == "cache" or route.is_checked
            prepare = functools.partial(self.levels.prepare, may_merge)
            return Pipeline(parts.objective, stages, parts.check, prepare)
        if route.batch_norm == "sweeps":
            sweeps = parts.sweeps
            if facts.is_divided:
                sweeps.report(self._cost, route.why_sweeps)
            stages += [sweeps.find_moments, *parts.from_network]
            stages.append(sweeps.find_moment_gradients)
        else:
            stages += parts.from_network
        return Pipeline(parts.objective, stages, parts.check)

    def _new_parts(self, route: Route, facts: Facts) -> _Parts:
        step, dry_run = self._step, self._dry_run
        if step.has_own_step:
            return _Parts(self.objective)
        if route.name == "totals":
            assert facts.totals is not None
            return _Parts(TotalsObjective(step, dry_run, facts.totals, self._warn))
        if route.name == "cache":
            return _Parts(CacheObjective(step, dry_run))
        if route.is_checked:
            checked = CheckedObjective(step, dry_run)
            return _Parts(checked, LossCheck(checked))
        return _Parts(self._summed(step, dry_run))
