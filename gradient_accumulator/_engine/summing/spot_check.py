"""Checks a summed loss on a few samples, where a window's outputs are too many to keep.

The last sweep notes the loss's gradient for each micro-batch's outputs, and keeps the
few rows that have most of it. The loss then runs on all the kept rows together, without
the network. If it is a sum, each row gets the same gradient in this other company. If
not, nothing can be mended with what was kept, so the user is told.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._backends.slices import each, placed, present
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness, sketch
from gradient_accumulator._engine.analysis.sketch import Gap, Goal, on_host
from gradient_accumulator._engine.step.forward_pass import Totals
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.step.trimmed import for_loss
from gradient_accumulator._engine.summing.joining import Joiner
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.plan import Plan
from gradient_accumulator._engine.summing.sweeper import Sweeper, WindowResult
from gradient_accumulator._engine.summing.trial import is_about_shapes
from gradient_accumulator._engine.window import Window, size_of, some_rows
from gradient_accumulator._keras import Sandbox, call_with, losses
from gradient_accumulator._kernel import Tensor

# The loss takes several times the memory of the outputs that it is given.
_SHARE_OF_BUDGET = 1 / 4
# A false warning does more harm here than a difference this small.
_LEAST_ROUNDING = 1e-4
# Takes a method of `SpotCheck` and its `(data, prediction)`, and runs it compiled.
RunCompiled = Callable[[Any, Any], Any]


class _Part(NamedTuple):
    """Some rows of a micro-batch."""

    data: Any
    prediction: Prediction
    # The sketches that they had in the whole micro-batch, by the output's position.
    sketches: dict[int, Any]


class SpotCheck:
    """A stage that picks the rows to keep, and a check for after the last sweep.

    `cause` is what to warn of, if the loss turns out to be no sum.
    """

    def __init__(
        self, objective: Objective, cause: str, warn: Callable[[str], None]
    ) -> None:
        self._objective, self._step = objective, objective.step
        self._cause, self._warn = cause, warn
        self._windows = 0
        dry_run, terms = objective.dry_run, objective.calls.terms
        is_told = dry_run.is_told or any(term.is_known_to_couple for term in terms)
        # Each of these is checked until it has been told.
        self._checks_loss = dry_run.has_opaque_loss and not is_told
        self._checks_metrics = bool(self._step.metric_functions()) and not is_told

    def choose_rows(
        self, budget: float, sweeper: Sweeper, window: Window, plan: Plan
    ) -> Plan:
        self._windows += 1
        filled = [index for index, size in enumerate(window.sizes) if size]
        share = budget / max(1, self._objective.dry_run.output_bytes(window))
        fit = min(1, share) * window.samples
        most = int(max(2, fit * _SHARE_OF_BUDGET, min(fit, len(filled))))
        # Where not even a row of each fits, the micro-batches take turns.
        chosen = np.roll(filled, self._windows)[:most].tolist()
        count, run = most // max(1, len(chosen)), self._runner(sweeper, plan.totals)
        # A loss that sums shows only in a batch of another size.
        count += count * len(chosen) in window.sizes
        unusual: list[int] = []

        def keep(index: int, kept: tuple[Prediction, Tensor]) -> _Part | None:
            prediction, loss = kept
            if not (self._checks_loss or self._checks_metrics) or index not in filled:
                return None
            if index not in chosen:
                # A micro-batch with nothing to count gives 0/0, and may be rare.
                if unusual or np.isfinite(on_host(loss)):
                    return None
                unusual.append(index)
            with self._telling_of_failure():
                data = for_loss(window.micro_batches[index])
                return self._part(data, prediction, count, run)
            return None

        return plan._replace(keep=keep)

    def _part(
        self, data: Any, prediction: Prediction, count: int, run: RunCompiled
    ) -> _Part:
        goals = run(self._goals, (data, prediction)) if self._checks_loss else {}
        sketches = {i: on_host(goal.sketch) for i, goal in goals.items()}
        sizes = sum(
            (abs(x) for x in sketches.values()), np.zeros(size_of((data, prediction)))
        )
        # NumPy sorts NaN last, so such rows are taken first.
        rows = np.sort(np.argsort(sizes)[-count:])
        # A scalar output's gradient belongs to all rows, so it can't be compared.
        by_row = {i: x[rows] for i, x in sketches.items() if x.ndim}
        data, prediction = some_rows((data, prediction), rows)
        return _Part(data, prediction, by_row)

    def __call__(
        self, sweeper: Sweeper, window: Window, result: WindowResult
    ) -> WindowResult:
        parts = [part for part in result.kept if part is not None]
        result.kept.clear()
        if parts:
            with self._telling_of_failure():
                self._compare(parts, self._runner(sweeper, result.totals))
        return result

    def _runner(self, sweeper: Sweeper, totals: Totals) -> RunCompiled:
        def run(method: Any, pair: Any) -> Any:
            compiled = sweeper.compiled(method, is_pure=True)
            return compiled([pair] * self._step.replicas.local, totals)[0]

        return run

    @contextlib.contextmanager
    def _telling_of_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (is_about_shapes(error) or backend.devices.is_out_of_memory(error)):
                raise
            self._end(messages.unchecked(self._step.model, error))

    def _end(self, cause: str) -> None:
        """Any remedy for the loss cures the metrics as well."""
        self._checks_loss = self._checks_metrics = False
        self._warn(cause)

    def _compare(self, parts: list[_Part], run: RunCompiled) -> None:
        step, sizes = self._step, [size_of(part[:2]) for part in parts]
        joiner = Joiner(sizes, sum(sizes))
        needs_x = step.has_own_loss or step.has_own_metrics
        data = joiner.data([part.data for part in parts], needs_x)
        whole = data, joiner.predictions([part.prediction for part in parts])
        if self._checks_loss and not self._loss_adds_up(parts, whole, run):
            self._end(self._cause)
        if not self._checks_metrics:
            return
        tolerance = 5e-2 if self._objective.has_half_precision else 1e-3
        small = [run(self._means, part[:2]) for part in parts]
        for name, pair in run(self._means, whole).items():
            means, counts = np.transpose([on_host(x[name]) for x in small])
            goal, mean = on_host(pair)[0], np.average(means, weights=counts)
            if np.isfinite(goal) and not np.isclose(mean, goal, tolerance, 1e-6):
                self._checks_metrics = False
                self._warn(messages.batch_metric(name))

    def _loss_adds_up(self, parts: list[_Part], whole: Any, run: RunCompiled) -> bool:
        outputs, goals, gaps = whole[1].floats(), run(self._goals, whole), []
        positions = [i for i, output in enumerate(outputs) if len(output.shape)]
        for i in positions:
            sketches = [x.sketches.get(i, np.zeros(size_of(x[:2]))) for x in parts]
            goal = map(on_host, goals.get(i, Goal(0.0, 0.0)))
            gaps.append(Gap.of(np.concatenate(sketches), *goal))
        if any(gap.shows_nothing(self._objective.has_half_precision) for gap in gaps):
            return True

        def measure() -> Grads:
            roundings = run(self._rounding, whole)
            by_output = placed(list(roundings.values()), list(roundings), len(outputs))
            return [by_output[i] for i in positions]

        least = max(_LEAST_ROUNDING, sketch.least_rounding([x.dtype for x in outputs]))
        return sketch.are_rounding(gaps, least, 1e9, measure)

    def _gradients(self, pair: Any, totals: Totals, factor: float) -> Grads:
        """The gradients for the outputs, weighted as the sums would weight them."""
        run = self._objective.output_gradients
        gradients, weight = call_with(harness.comparable(), run, *pair, totals, factor)
        return each(lambda x: ops.cast(x, weight.dtype) * weight, gradients)

    def _goals(self, pair: Any, totals: Totals) -> dict[int, Goal]:
        return dict(present(sketch.goals(self._gradients(pair, totals, 1))))

    def _rounding(self, pair: Any, totals: Totals) -> dict[int, Tensor]:
        gradients = functools.partial(self._gradients, pair, totals)
        return dict(present(sketch.rounding(gradients)))

    def _means(self, pair: Any, totals: Totals) -> dict[str, Tensor]:
        """For each metric that is a function of the user's, its mean and its count."""
        (data, prediction), functions = pair, self._step.metric_functions()
        by_metric = {}

        def note(metric: Any, values: Tensor, _: Any) -> None:
            if any(metric is function for function in functions):
                count = ops.size(values) if len(values.shape) else size_of(pair)
                both = ops.mean(ops.cast(values, "float32")), ops.cast(count, "float32")
                by_metric[metric.name] = ops.stack(both)

        with Sandbox():
            hooks = [losses.instead_of_mean(note)]
            call_with(hooks, self._step.update_metrics, data, prediction.y_pred())
        return by_metric
