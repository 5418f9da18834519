"""How a window runs, and which stages a step needs."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.coupled_loss import OutputGradients
from gradient_accumulator._engine.denominators import Denominators
from gradient_accumulator._engine.dry_run import dry_run
from gradient_accumulator._engine.exact_batch import ExactBatch
from gradient_accumulator._engine.objectives import Objective, objective_of
from gradient_accumulator._engine.plan import Plan
from gradient_accumulator._engine.step import Step
from gradient_accumulator._engine.sweeper import Sweeper, WindowResult
from gradient_accumulator._engine.trial import Trial
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras.probes import check_hooks

# A stage finds something that depends on the whole window, and adds it to the plan.
Stage = Callable[[Sweeper, Window, Plan], Plan]


def run_window(
    objective: Objective, window: Window, stages: Sequence[Stage], sweeper: Sweeper
) -> WindowResult:
    """Sums the micro-batches' gradients so that their mean is the large batch's."""
    plan = sweeper.start(window)
    for stage in stages:
        plan = stage(sweeper, window, plan)
    return sweeper.accumulate(objective, window, plan)


class Engine(NamedTuple):
    """What `run_window` takes besides the window, for one step and kind of batch."""

    objective: Objective
    stages: list[Stage]
    sweeper: Sweeper

    def run(self, window: Window) -> WindowResult:
        return run_window(self.objective, window, self.stages, self.sweeper)


def make_engine(
    step: Step,
    window: Window,
    warn: Callable[[str], None] = lambda cause: None,
    tell: Callable[[str], None] = lambda message: None,
) -> Engine:
    """Sees in a dry run what the step is made of, and picks the stages for that."""
    check_hooks(backend.buffers.carry_logits)
    found = dry_run(step, window.micro_batches[: step.replicas.local])
    objective = objective_of(step, found)
    if step.needs_gradients and not objective.variables:
        warnings.warn("The model does not have any trainable weights.", stacklevel=2)
    with backend.compiling.outside_trace(), step.replicas.scope():
        sweeper = Sweeper(objective)
        exact = ExactBatch(objective, tell) if objective.is_exact_batch else None
    stages: list[Stage | None] = [
        Trial(objective, warn),
        Denominators(objective),
        exact.find_moments if exact else None,
        OutputGradients(objective) if objective.is_coupled else None,
        exact.find_moment_gradients if exact else None,
    ]
    return Engine(objective, [stage for stage in stages if stage], sweeper)
