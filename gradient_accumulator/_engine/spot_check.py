"""Checks a summed loss on a few samples, where a window's outputs are too many to keep.

The last sweep keeps the first rows of each micro-batch's outputs, or of as many as fit.
The loss runs on each of these parts and on all of them joined, without the network. If
it is a sum, each sample gets the same gradient both ways. If not, nothing can be mended
with what was kept, so the user is told.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._backends.slices import each
from gradient_accumulator._engine import causes, sketch
from gradient_accumulator._engine.joining import Joiner
from gradient_accumulator._engine.objectives import Objective
from gradient_accumulator._engine.plan import Plan, Totals
from gradient_accumulator._engine.prediction import Prediction
from gradient_accumulator._engine.sketch import Gap, Goal, on_host
from gradient_accumulator._engine.sweeper import Sweeper, WindowResult
from gradient_accumulator._engine.window import Window, first_rows, size_of
from gradient_accumulator._keras import Sandbox, call_with, losses, random
from gradient_accumulator._kernel import Tensor

# The loss takes several times the memory of the outputs that it is given.
_SHARE_OF_BUDGET = 1 / 4
# A false warning does more harm here than a difference this small.
_LEAST_ROUNDING = 1e-4


class _Measures(NamedTuple):
    """What the loss and the metrics make of some samples."""

    gradients: list[Goal | None]
    # What each metric that is a function of the user's gave: the mean, and its weight.
    means: dict[str, tuple[Tensor, Tensor]]


class SpotCheck:
    """A stage that picks the rows to keep, and a check for after the last sweep."""

    def __init__(
        self, objective: Objective, budget: float, warn: Callable[[str], None]
    ) -> None:
        self._objective, self._step = objective, objective.step
        self._budget, self._warn = budget, warn
        self._windows = 0
        # Each of these is checked until it has been told.
        is_told = any(term.is_known_to_couple for term in objective.calls.terms)
        self._has_own_loss = objective.dry_run.has_opaque_loss
        self._checks_loss = self._has_own_loss and not is_told
        self._checks_metrics = bool(self._step.metric_functions()) and not is_told

    def choose_rows(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        if not (window.is_divided and (self._checks_loss or self._checks_metrics)):
            return plan._replace(keep=lambda index, kept: None)
        self._windows += 1
        share = self._budget / max(1, self._objective.dry_run.output_bytes(window))
        most = max(2, int(min(1, share * _SHARE_OF_BUDGET) * window.samples))
        filled = [index for index, size in enumerate(window.sizes) if size]
        # Each window starts at another micro-batch, so that all pairs get their turn.
        chosen = np.roll(filled, self._windows)[:most].tolist()
        rows = most // max(1, len(chosen))
        unusual: list[int] = []

        def keep(index: int, kept: tuple[Prediction, Tensor]) -> Any:
            prediction, loss = kept
            if index not in chosen:
                # A micro-batch with nothing to count gives 0/0, and may be rare.
                if unusual or index not in filled or np.isfinite(on_host(loss)):
                    return None
                unusual.append(index)
            return first_rows((window.micro_batches[index], prediction), rows)

        return plan._replace(keep=keep)

    def __call__(
        self, sweeper: Sweeper, window: Window, result: WindowResult
    ) -> WindowResult:
        parts = [part for part in result.kept if part is not None]
        result.kept.clear()
        if len(parts) < 2:
            return result
        try:
            self._compare(sweeper, parts, result.totals)
        except Exception as error:
            if not (causes.is_about_shapes(error) or causes.is_out_of_memory(error)):
                raise
            self._checks_loss = self._checks_metrics = False
            self._warn(causes.unchecked(self._step.model, error))
        return result

    def _compare(self, sweeper: Sweeper, parts: list[Any], totals: Totals) -> None:
        step = self._step
        batches, predictions = zip(*parts, strict=True)
        sizes = list(map(size_of, batches))
        joiner = Joiner(sizes, sum(sizes))
        needs_x = step.has_own_loss or step.has_own_metrics
        whole = joiner.data(batches, needs_x), joiner.predictions(predictions)

        def run(function: Any, part: Any) -> Any:
            compiled = sweeper.compiled(function, is_pure=True)
            return compiled([part] * step.replicas.local, totals)[0]

        large, small = run(self._measure, whole), [run(self._measure, x) for x in parts]
        if self._checks_loss and not self._agree(
            large, small, sizes, whole[1], lambda: run(self._rounding, whole)
        ):
            # The remedy cures the metrics as well.
            self._checks_loss = self._checks_metrics = False
            self._warn(causes.summed_loss(step.opaque_loss_name(), step.coupled_loss))
        if self._checks_metrics:
            self._compare_metrics(large, small)

    def _agree(
        self,
        large: _Measures,
        small: list[_Measures],
        sizes: list[int],
        whole: Prediction,
        measure: Callable[[], Grads],
    ) -> bool:
        gaps = []
        columns = zip(*(x.gradients for x in (large, *small)), strict=True)
        for output, (goal, *parts) in zip(whole.floats(), columns, strict=True):
            found = [
                np.full(size if len(output.shape) else 1, _values(part))
                for part, size in zip(parts, sizes, strict=True)
            ]
            joined = np.concatenate(found) if len(output.shape) else sum(found)
            gaps.append(
                Gap.of(joined, _values(goal), on_host(goal.norm if goal else 0))
            )
        may_overflow = self._objective.has_half_precision
        if any(gap.shows_nothing(may_overflow) for gap in gaps):
            return True
        least = sketch.least_rounding([x.dtype for x in whole.floats()])
        return sketch.are_rounding(gaps, max(least, _LEAST_ROUNDING), 1e9, measure)

    def _compare_metrics(self, large: _Measures, small: list[_Measures]) -> None:
        tolerance = 5e-2 if self._objective.has_half_precision else 1e-3
        for name, (mean, _) in large.means.items():
            means, weights = np.array(
                [list(map(on_host, x.means[name])) for x in small]
            ).T
            goal, found = on_host(mean), means @ weights / weights.sum()
            if np.isfinite(goal) and not np.isclose(found, goal, tolerance, 1e-6):
                self._checks_metrics = False
                self._warn(causes.batch_metric(name))

    def _gradients(self, part: Any, totals: Totals, factor: float) -> Grads:
        """The gradients for the outputs, weighted as the sums would weight them."""
        hooks = [*random.no_randomness(), *backend.slices.no_draws()]
        hooks += losses.as_on_one_device()
        run = self._objective.output_gradients
        gradients, weight = call_with(hooks, run, *part, totals, factor)
        dtype = self._objective.dtype
        return each(lambda x: ops.cast(x, dtype) * weight, gradients)

    def _measure(self, part: Any, totals: Totals) -> _Measures:
        gradients = self._gradients(part, totals, 1) if self._has_own_loss else []
        return _Measures(sketch.goals(gradients), self._means(*part))

    def _rounding(self, part: Any, totals: Totals) -> Grads:
        return sketch.rounding(functools.partial(self._gradients, part, totals))

    def _means(self, data: Any, prediction: Prediction) -> dict[str, Any]:
        functions, found = self._step.metric_functions(), {}
        samples = ops.cast(size_of((data, prediction)), "float32")

        def note(metric: Any, values: Tensor) -> None:
            if any(metric is function for function in functions):
                values = ops.cast(values, "float32")
                count = ops.size(values) if len(values.shape) else samples
                found[metric.name] = ops.mean(values), ops.cast(count, "float32")

        if functions:
            with Sandbox():
                update = self._step.update_metrics
                call_with(
                    [losses.instead_of_mean(note)], update, data, prediction.y_pred()
                )
        return found


def _values(goal: Goal | None) -> Any:
    return 0.0 if goal is None else on_host(goal.sketch)
