"""Compares a summed window's gradient and layer state with the large batch's."""

import math
from typing import Any

import numpy as np

from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.engine import Engine
from gradient_accumulator._engine.known_causes import known_causes
from gradient_accumulator._engine.summing.objectives import CoupledObjective, Objective
from gradient_accumulator._engine.summing.sweeper import Snapshot
from gradient_accumulator._engine.summing.trial import Comparison
from gradient_accumulator._engine.window import Window, size_of
from gradient_accumulator._keras.batch_norm import moving_statistics
from gradient_accumulator._kernel import Tensor
from gradient_accumulator.normalization import _windowed as windowed
from gradient_accumulator.strategies.model._step import ModelStep
from gradient_accumulator.testing import _verify_plugins as plugins
from gradient_accumulator.testing._clauses import Array, agree
from gradient_accumulator.testing._report import Measurement, Report, flat, report


class SumMeter:
    """Runs windows through the engine to see their gradient, and leaves no trace.

    `told` holds causes that were found before, to give if no other is.
    """

    def __init__(
        self, step: ModelStep, found: DryRun, budget: float, told: list[str]
    ) -> None:
        self._engine, self._told = Engine(step, found, budget, told.append), told
        self.objective = objective = self._engine.objective
        moving = [v for x in objective.calls.norm_layers for v in moving_statistics(x)]
        self._listeners = windowed.listeners(step.model)
        gathered = [v for x in self._listeners for v in x.non_trainable_variables]
        self._state = [*moving, *found.layer_state, *gathered]
        metrics = step.model.metrics_variables
        self._snapshot = Snapshot(
            step, [*self._state, *objective.dry_run.written, *metrics]
        )

    def _measure(
        self, batches: list[Any], size: int | None = None, may_trim: bool = False
    ) -> Measurement:
        """Runs these batches as one window, in micro-batches of at most `size`."""
        objective = self.objective
        saved, before = self._snapshot.save(), flat(self._state)
        try:
            window = Window(batches, size, objective.step.replicas)
            result = self._engine.run(window, may_trim)
            gradients = self._engine.sweeper.finish(result, _gradients)
            for layer in self._listeners:
                layer.on_window_end()
            pairs = zip(gradients, objective.variables, strict=True)
            dense = [np.zeros(v.shape) if g is None else g for g, v in pairs]
            return Measurement([flat(dense)], [before], [flat(self._state)])
        finally:
            self._snapshot.restore(saved)

    def _through(self, plugin: Any, each: list[Array], faults: list[str]) -> Array:
        """The gradient that the plugin makes of the batches' gradients."""
        variables = self.objective.variables
        ends = np.cumsum([math.prod(v.shape) for v in variables])[:-1]

        def shaped(whole: Array) -> list[Array]:
            pairs = zip(np.split(whole, ends), variables, strict=True)
            return [part.reshape(variable.shape) for part, variable in pairs]

        found = flat(plugins.combined(plugin, list(map(shaped, each)), variables))
        if not agree([found], [np.mean(each, axis=0)]):
            faults.append(plugins.fault(plugin))
        return found

    def compare(
        self,
        whole: Any,
        batches: list[Any],
        size: int | None,
        reduction: str | None,
        plugin: Any,
    ) -> Report:
        """`reduction` is that of an optimizer, which may be a `plugin`."""
        objective, faults = self.objective, list[str]()

        def window() -> Measurement:
            nonlocal objective
            if reduction is None:
                found = self._measure(batches, size, may_trim=True)
                # A loss that ran on the whole window can't be at fault.
                if self._engine.has_joined:
                    objective = CoupledObjective(objective.step, objective.dry_run)
                return found
            each = (self._measure([batch]).gradients[0] for batch in batches)
            if plugin is not None:
                return Measurement([self._through(plugin, list(each), faults)])
            total: Any = sum(each)
            return Measurement([total if reduction == "sum" else total / len(batches)])

        def blame(tolerance: float) -> list[str]:
            cut = Window(batches, size, objective.step.replicas).micro_batches
            parts = [part for part in cut if size_of(part)]
            comparison = Comparison(objective, by_layer=True)
            is_summed, mixing, _ = comparison.run(parts, tolerance)
            found = [*known_causes(objective), *mixing] or self._told
            if reduction is not None:
                found += _weighting_causes(objective, reduction, parts, is_summed)
            return [*faults, *found]

        model = objective.step.model
        found = report(model, whole, lambda x: self._measure([x]), window, blame)
        # No weight has moved here, so an average of the weights can't show a fault.
        if (
            found.exact
            and objective.step.has_own_step
            and objective.dry_run.layer_state
        ):
            return Report(False, found.error, known_causes(objective))
        return found


def _weighting_causes(
    objective: Objective, reduction: str, parts: list[Any], is_summed: list[bool]
) -> list[str]:
    found = []
    for term in objective.calls.terms:
        if term.is_sum != (reduction == "sum"):
            found.append(messages.other_reduction(term.loss, term.is_sum))
        elif term.is_weighted and not term.is_sum:
            found.append(messages.own_counts(term.loss))
    if reduction == "mean" and len(set(map(size_of, parts))) > 1:
        found.append(messages.unequal_sizes())
    for layer, sums in zip(objective.calls.add_loss_layers, is_summed, strict=True):
        if sums != (reduction == "sum"):
            how = f"the `add_loss` of {layer.name!r} needs another"
            found.append(messages.unequal_micro_batches(how))
    return found


def _gradients(gradients: Grads, loss: Tensor, samples: Tensor) -> Grads:
    return gradients
