"""Runs the routes sum, totals and cache, whose network sees a micro-batch at a time.

Without its weights and stages, a window comes to this loop:

    for micro_batch in window:
        sums += samples(micro_batch) * gradient(objective, micro_batch)
    optimizer.apply(sums / samples(window))
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable

import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._backends.replicas import WorkerFailed, WorkerLost
from gradient_accumulator._engine import messages, out_of_memory
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.analysis.facts import Facts, Replan
from gradient_accumulator._engine.analysis.harness import is_final
from gradient_accumulator._engine.batch import shows_padding
from gradient_accumulator._engine.executors.pipelines import Pipeline, Pipelines
from gradient_accumulator._engine.padding.trimmer import Trimmer, hint
from gradient_accumulator._engine.route import Route
from gradient_accumulator._engine.segments.cost import NormCost
from gradient_accumulator._engine.segments.store_file import StoreError
from gradient_accumulator._engine.state import ReplicaState, Rollback
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.summing.drift import Drift
from gradient_accumulator._engine.summing.early import Done, EarlyBatches
from gradient_accumulator._engine.summing.loss_check import NothingShown
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.sweeper import Sweeper, WindowResult
from gradient_accumulator._engine.totals.objective import CodeChanged, CountsPadding
from gradient_accumulator._engine.update import noise
from gradient_accumulator._engine.update.overflow import as_in_float16
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras.batch_norm import moving_statistics
from gradient_accumulator._kernel import Logs, Tensor, is_float

# What an error in a route that falls back may show. The processes all take the last of
# these that any of them has found. "fatal" is no finding: the error is raised.
_FINDINGS = (
    "inconclusive",
    "differs",
    "unjoinable",
    "padding",
    "changed",
    "no totals",
    "no head",
    "fatal",
)


class SumExecutor:
    """For one step, and the kind of batch that its first window holds.

    A step in training mode that needs no gradients is a preview. It gives the logs
    of a batch that `train_on_batch` holds back, and changes only the metrics.
    """

    def __init__(
        self,
        step: Step,
        dry_run: DryRun,
        first_route: Route,
        warn: Callable[[str], None],
        tell: Callable[[str], None],
        cost: NormCost,
    ) -> None:
        self.step, self._updater, self._warn, self._tell = (
            step,
            step.updater,
            warn,
            tell,
        )
        self._pipelines = Pipelines(step, dry_run, first_route, warn, cost)
        objective, self._metric_logs = self._pipelines.objective, dry_run.metric_logs
        self._trained = objective.variables
        if step.needs_gradients and not self._trained:
            warnings.warn(
                "The model does not have any trainable weights.", stacklevel=2
            )
        sums = (
            sum(math.prod(v.shape) for v in self._trained)
            * np.dtype(objective.dtype).itemsize
        )
        self._note_of_update = out_of_memory.updating(sums)
        with out_of_memory.explaining(self._note_of_update):
            self._updated = step.build_update(self._trained) if self._trained else []
            with backend.compiling.outside_trace(), step.replicas.scope():
                self._sweeper = Sweeper(objective)
        self.early = EarlyBatches(objective, self._sweeper)
        self._version = self._updater.version
        self._has_updated, self._measures_noise = False, step.measures_noise
        self._check_noise(first_route)
        self._trimmer = Trimmer(objective, tell) if step.trim_padding else None
        self._shows_padding = False
        self._may_hint = step.needs_gradients and not step.trim_padding

        self._is_preview = step.training and not step.needs_gradients
        self._may_skip = bool(self._trained) and self._updater.skip_nonfinite
        pooled, metrics = objective.calls.pooled_layers, step.model.metrics_variables
        moving = [v for layer in pooled for v in moving_statistics(layer)]
        of_metrics, written = set(map(id, metrics)), [*dry_run.written, *moving]
        self._layer_state = [v for v in written if id(v) not in of_metrics]
        # A preview puts back its layers' state and keeps its metrics, so it saves them
        # apart. Otherwise one call saves both.
        parts = [self._layer_state, metrics]
        parts = parts if self._is_preview else [self._layer_state + metrics]
        self._state = [ReplicaState(step, part) for part in parts]
        self._rollback = Rollback()
        self._drift = Drift(step, dry_run, self._trained)
        own = [*step.model.variables, *self._updated, *dry_run.written]
        step.replicas.broadcast([v for v in own if id(v) not in of_metrics])

    def run(self, route: Route, facts: Facts, window: Window) -> Callable[[], Logs]:
        """Sums the window's gradients. The function returned makes the update."""
        pipeline = self._pipelines.of(route, facts)
        window = self._trimmed(route, window, pipeline.objective)
        self._check_padding(route, window)
        done = self.early.take(route, pipeline.objective, window)
        self._save_state(route)
        try:
            if route.falls_back or route.chunks_head:
                result = self._sweep_or_replan(route, facts, pipeline, window)
            else:
                result = self._sweep(pipeline, window, done)
            self._check_noise(route)
        except BaseException as error:
            self._rollback.restore()
            if self._pipelines.levels.can_do_with_less(error):
                raise Replan() from error
            raise
        self.early.expect(route, pipeline.objective, window, result.context)
        return functools.partial(self._finish, result)

    def _sweep(
        self, pipeline: Pipeline, window: Window, done: Done | None = None
    ) -> WindowResult:
        """Sums the micro-batches' gradients so that their mean is the large batch's."""
        sweeper = self._sweeper
        window = pipeline.prepare(sweeper, window)
        pipeline.objective.start_window()
        with contextlib.ExitStack() as resources:
            plan = sweeper.start(window, resources, goes_on=bool(done))
            for stage in pipeline.stages:
                plan = stage(sweeper, window, plan)
            if done:
                rest = plan.micro_batches[done.micro_batches :]
                plan = plan._replace(micro_batches=rest)
            result = sweeper.accumulate(pipeline.objective, window, plan)
        if done:
            result = result._replace(missing=result.missing & done.missing)
        return pipeline.check(sweeper, window, result) if pipeline.check else result

    def _sweep_or_replan(
        self, route: Route, facts: Facts, pipeline: Pipeline, window: Window
    ) -> WindowResult:
        replicas = self.step.replicas
        try:
            return replicas.together(lambda: self._sweep(pipeline, window))
        except WorkerLost:
            raise
        except Exception as error:
            own = _finding(route, error), messages.why_untraceable(error)
            everyones = [x for x in replicas.exchange("a finding", own) if x[0]]
            finding, why = max(everyones, key=lambda x: _FINDINGS.index(x[0]))
            if finding == "fatal":
                raise
        # This is outside the handler, whose traceback keeps the run's tensors alive.
        if finding == "changed" and not facts.is_read_anew:
            raise Replan(totals=None, is_read_anew=True)
        if finding in ("changed", "no totals", "no head") and route.chunks_head:
            raise Replan(totals=None, why_no_head=why)
        if finding in ("changed", "no totals"):
            raise Replan(totals=None, why_no_totals=why)
        if finding == "padding":
            raise Replan(counts_padding=True)
        if finding == "unjoinable":
            raise Replan(join_failure=True)
        raise Replan(check=finding)

    def _trimmed(self, route: Route, window: Window, objective: Objective) -> Window:
        if route.why_no_trimming:
            return window
        if self._may_hint and window.is_divided:
            self._may_hint = False
            hint(self.step.model, window, self._tell)
        if not self._trimmer:
            return window
        with out_of_memory.explaining(out_of_memory.checking_padding()):
            return self._trimmer(window, objective)

    def _check_padding(self, route: Route, window: Window) -> None:
        # The host waits for this reading of the data, so it ends with the warning.
        if self._shows_padding or not route.counts_padding:
            return
        if window.has_uneven_targets() and shows_padding(window.filled()):
            self._shows_padding = True
            self._warn(messages.reads_padding())

    def _save_state(self, route: Route) -> None:
        self._rollback.drop()
        self._drift.start()
        # Saving costs a call for each window, so it is done only where it may be used.
        may_replan = (
            route.falls_back or route.chunks_head or route.batch_norm == "levels"
        )
        may_fail = self.step.finds_size or backend.compiling.fails_late
        if may_replan or may_fail or self._may_skip or self._is_preview:
            for state in self._state:
                self._rollback.note_replicas(state)

    def _check_noise(self, route: Route) -> None:
        """Refuses the noise scale as soon as the samples turn out to be coupled."""
        if not (self._measures_noise and route.why_no_noise_scale):
            return
        message = noise.refusal(route.why_no_noise_scale)
        if not self._has_updated:
            raise ValueError(message)
        # A diagnostic is no reason to end a training that is under way.
        self._measures_noise = False
        self._updater.monitor.blank("noise_scale")
        warnings.warn(message, stacklevel=2)

    def _finish(self, result: WindowResult) -> Logs:
        """Makes the update, and returns the logs."""
        step, updater = self.step, self._updater
        if self._trained and self._version != updater.version:
            self._updated = step.build_update(self._trained)
            self._version = updater.version
            self._sweeper.forget_finish()
        self._has_updated = True
        skipped = updater.skipped_windows if self._may_skip else 0
        with out_of_memory.explaining(self._note_of_update):
            results = self._sweeper.finish(result, self._update, self._updated)
        self._drift.end()
        was_skipped = self._may_skip and updater.skipped_windows > skipped
        if self._is_preview:
            self._rollback.restore(but=step.model.metrics_variables)
        elif was_skipped:
            self._rollback.restore()
        self._rollback.drop()
        if results is None or was_skipped:
            results = step.metric_results()
        names = self._metric_logs
        if not names and not result.logs:
            return dict(results)
        of_metrics = {key: results[x] for key, x in names.items() if x in results}
        return of_metrics | {k: x for k, x in result.logs.items() if k not in names}

    def _update(self, gradients: Grads, loss: Tensor, samples: Tensor) -> Logs | None:
        """Runs compiled, on each replica. Returns the metrics' results, if it can."""
        step, replicas = self.step, self.step.replicas.total
        if self._trained:
            optimizer = step.model.optimizer
            self._updater.apply(
                optimizer,
                as_in_float16(step.model, optimizer, gradients, self._trained),
                self._trained,
                also_finite=[
                    loss,
                    *(v.value for v in self._layer_state if is_float(v)),
                ],
                spread=self._sweeper.sums.spread,
            )
        if not step.has_own_step:
            step.track_loss(loss, samples / replicas)
        # A replica can read only its own part of a metric.
        return step.model.get_metrics_result() if replicas == 1 else None


def _finding(route: Route, error: Exception) -> str | None:
    """Which of `_FINDINGS` the error shows. One from another process shows none."""
    if isinstance(error, WorkerFailed):
        return None
    if is_final(error) or isinstance(error, StoreError):
        return "fatal"
    # If the fault is in the data, the last route will raise the error again.
    if route.name == "totals":
        known = {CountsPadding: "padding", CodeChanged: "changed"}
        return known.get(type(error), "no totals")
    if route.chunks_head:
        return "no head"
    if route.name == "cache":
        # The loss may read the padding, or take only one size of batch.
        return "unjoinable"
    # Any other error counts as a difference, as a loss may raise for a micro-batch
    # that has nothing in it to count.
    return "inconclusive" if isinstance(error, NothingShown) else "differs"
