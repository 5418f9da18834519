"""Names what is at fault, once `verify` has found a summed window to be inexact.

This may use the engine's own analysis, as no verdict rests on it.
"""

from typing import Any

from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.analyzer import Analyzer
from gradient_accumulator._engine.analysis.facts import Facts
from gradient_accumulator._engine.batch import can_join, size_of
from gradient_accumulator._engine.details import known_causes
from gradient_accumulator._engine.summing.cache import CacheObjective
from gradient_accumulator._engine.summing.objectives import (
    LossObjective,
    Objective,
    OwnStepObjective,
)
from gradient_accumulator._engine.window import UncutWindow
from gradient_accumulator.normalization._layers import runs_exactly
from gradient_accumulator.strategies.model._step import ModelStep
from gradient_accumulator.testing._verify_parts import Comparison


def summed_causes(
    step: ModelStep,
    batches: list[Any],
    tolerance: float,
    is_loss_joined: bool = False,
    reduction: str | None = None,
) -> list[str]:
    """Finds the parts that don't add up, by comparing the window with its parts.

    A loss that has run on the window's joined outputs can't be at fault. `reduction` is
    given where the engine doesn't run the window, so that all batches weigh the same.
    """
    window = UncutWindow(batches)
    facts = Facts(
        step.model, has_own_step=step.has_own_step, replicas=step.replicas.total
    )
    facts = Analyzer(step, "auto").with_dry_run(facts, window)
    assert facts.dry_run is not None
    kind: type[Objective] = CacheObjective if is_loss_joined else LossObjective
    objective = (OwnStepObjective if step.has_own_step else kind)(step, facts.dry_run)
    causes = list(known_causes(facts, is_loss_joined))
    # Without the engine, batch norm sees each batch alone, whatever the default is.
    mode, norms = step.batch_norm_mode, objective.calls.pooled_layers
    if norms and (reduction or not runs_exactly(mode, step.model, norms)):
        causes.append(messages.batch_norm(norms))
    parts = window.cut(step.micro_batch_size, step.replicas).filled()
    if not can_join(parts):
        if reduction == "mean":
            causes.append(messages.unequal_micro_batches("their shapes differ"))
        return causes
    result = Comparison(objective).run(parts, tolerance)
    causes += result.causes
    if reduction is not None:
        causes += _weighting_causes(objective, reduction, parts, result.is_summed)
    return causes


def _weighting_causes(
    objective: Objective, reduction: str, parts: list[Any], is_summed: list[bool]
) -> list[str]:
    causes = []
    for term in objective.calls.terms:
        if term.is_sum != (reduction == "sum"):
            causes.append(messages.other_reduction(term.loss, term.is_sum))
        elif term.is_weighted and not term.is_sum:
            causes.append(messages.own_counts(term.loss))
    if reduction == "mean" and len(set(map(size_of, parts))) > 1:
        causes.append(messages.unequal_sizes())
    for layer, sums in zip(objective.calls.add_loss_layers, is_summed, strict=True):
        if sums != (reduction == "sum"):
            how = f"the `add_loss` of {layer.name!r} needs another"
            causes.append(messages.unequal_micro_batches(how))
    return causes
