"""How a window runs, and which stages an objective needs."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.segments.norm_sweeps import NormSweeps
from gradient_accumulator._engine.segments.stage import LevelByLevel
from gradient_accumulator._engine.summing.cache import OutputGradients
from gradient_accumulator._engine.summing.denominators import Denominators
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.plan import Plan
from gradient_accumulator._engine.summing.sweeper import Sweeper, WindowResult
from gradient_accumulator._engine.window import Window

# A stage finds something that depends on the whole window, and adds it to the plan.
Stage = Callable[[Sweeper, Window, Plan], Plan]
# A check looks at what the last sweep has kept, before any weight changes.
Check = Callable[[Sweeper, Window, WindowResult], WindowResult]


class Route(NamedTuple):
    """One way to run a step's windows."""

    objective: Objective
    stages: Sequence[Stage]
    check: Check | None = None


def run_window(route: Route, window: Window, sweeper: Sweeper) -> WindowResult:
    """Sums the micro-batches' gradients so that their mean is the large batch's."""
    with contextlib.ExitStack() as resources:
        plan = sweeper.start(window, resources)
        for stage in route.stages:
            plan = stage(sweeper, window, plan)
        result = sweeper.accumulate(route.objective, window, plan)
    return route.check(sweeper, window, result) if route.check else result


def stages_of(
    objective: Objective, levels: LevelByLevel, tell: Callable[[str], None]
) -> list[Stage]:
    sweeps = None
    if objective.is_exact_batch:
        objective.resume = levels.resume
        with backend.compiling.outside_trace(), objective.step.replicas.scope():
            sweeps = NormSweeps(objective, levels, tell)
    stages: list[Stage | None] = [
        Denominators(objective),
        levels if sweeps else None,
        sweeps.find_moments if sweeps else None,
        OutputGradients(objective) if objective.is_coupled else None,
        sweeps.find_moment_gradients if sweeps else None,
    ]
    return [stage for stage in stages if stage]
