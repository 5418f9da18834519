"""Runs windows through the engine, and ends each with its update and its logs."""

import warnings
from typing import Any

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._checks import Warner
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.engine import Engine
from gradient_accumulator._engine.summing.drift import Drift
from gradient_accumulator._engine.summing.sweeper import Saved, Snapshot, WindowResult
from gradient_accumulator._engine.update import noise
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import compiled, loop
from gradient_accumulator._keras.batch_norm import moving_statistics
from gradient_accumulator._kernel import Logs, Tensor, is_float
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._step import ModelStep


class Runner:
    """For one step, and the kind of batch that its first window holds.

    A step in training mode that needs no gradients is a preview. It gives the logs
    of a batch that `train_on_batch` holds back, and changes only the metrics.
    """

    def __init__(
        self,
        step: ModelStep,
        found: DryRun,
        budget: float,
        settings: Settings,
        warn: Warner,
    ) -> None:
        self._step, self._updater, model = step, settings.updater, step.model
        reporters = (warn, loop.tell) if step.needs_gradients else ()
        self._engine = Engine(step, found, budget, *reporters)
        objective, self._metric_logs = self._engine.objective, found.metric_logs
        self._trained = objective.variables
        self._updated = self._build_update() if self._trained else []
        self._version = self._updater.version
        self._has_updated, self._measures_noise = False, step.measures_noise
        self._check_noise()
        self._is_preview = step.training and not step.needs_gradients
        self._may_skip = bool(self._trained) and self._updater.skip_nonfinite
        pooled = objective.calls.pooled_layers
        moving = [v for layer in pooled for v in moving_statistics(layer)]
        metrics = model.metrics_variables
        of_metrics, written = set(map(id, metrics)), [*found.written, *moving]
        self._layer_state = [v for v in written if id(v) not in of_metrics]
        # Saving the state costs a call per window, so it is done only where needed.
        state = self._layer_state + ([] if self._is_preview else metrics)
        is_needed = self._is_preview or self._may_skip or settings.finds_size
        is_needed |= backend.compiling.fails_late
        self._snapshot = Snapshot(step, state if is_needed else [])
        self._drift = Drift(step, found, self._trained)
        own = [*model.variables, *self._updated, *found.written]
        step.replicas.broadcast([v for v in own if id(v) not in of_metrics])

    def _build_update(self) -> list[Any]:
        """Returns the variables that an update replaces."""
        model, trained = self._step.model, self._trained
        with backend.compiling.outside_trace(), self._step.replicas.scope():
            if not model.optimizer.built:
                model.optimizer.build(trained)
            # This refuses an optimizer that was built for other variables.
            backend.gradients.positions(model.optimizer, trained)
            self._updater.build(model.trainable_variables)
        return [*trained, *model.optimizer.variables, *self._updater.variables]

    def run(self, window: Window) -> tuple[WindowResult, Saved]:
        """Returns the result, and the state before it. No weight changes."""
        before = self._snapshot.save()
        self._drift.start()
        try:
            result = self._engine.run(window)
            self._check_noise()
            return result, before
        except BaseException:
            self._snapshot.restore(before)
            raise

    def _check_noise(self) -> None:
        """Refuses the noise scale as soon as the samples turn out to be coupled."""
        engine, step = self._engine, self._step
        is_exact_batch = engine.objective.is_exact_batch
        if not (self._measures_noise and (engine.is_coupled or is_exact_batch)):
            return
        cause = '"exact_batch"' if is_exact_batch else step.opaque_loss_name()
        message = noise.refusal(f"{cause} couples the samples, so {noise.COUPLED}")
        if not self._has_updated:
            raise ValueError(message)
        # A diagnostic is no reason to end a training that is under way.
        self._measures_noise = False
        self._updater.monitor.blank("noise_scale")
        warnings.warn(message, stacklevel=2)

    def finish(self, result: WindowResult, before: Saved) -> Logs:
        """Makes the update, and returns the logs."""
        if self._trained and self._version != self._updater.version:
            self._updated, self._version = self._build_update(), self._updater.version
            self._engine.sweeper.forget_finish()
        self._has_updated = True
        skipped = self._updater.skipped_windows if self._may_skip else 0
        results = self._engine.sweeper.finish(result, self._update, self._updated)
        self._drift.end()
        was_skipped = self._may_skip and self._updater.skipped_windows > skipped
        if was_skipped or self._is_preview:
            self._snapshot.restore(before)
        if results is None or was_skipped:
            results = compiled.results_of_all(self._step.model.get_metrics_result)
        names = self._metric_logs
        if not names and not result.logs:
            return dict(results)
        of_metrics = {key: results[x] for key, x in names.items() if x in results}
        return of_metrics | {k: x for k, x in result.logs.items() if k not in names}

    def _update(self, gradients: Grads, loss: Tensor, samples: Tensor) -> Logs | None:
        """Runs compiled, on each replica. Returns the metrics' results, if it can."""
        model, replicas = self._step.model, self._step.replicas.total
        if self._trained:
            state = [loss, *(v.value for v in self._layer_state if is_float(v))]
            given = model.optimizer, gradients, self._trained, state
            self._updater.apply(*given, spread=self._engine.sweeper.sums.spread)
        if not self._step.has_own_step:
            tracker = compiled.loss_tracker(model)
            tracker.update_state(loss, sample_weight=samples / replicas)
        # A replica can read only its own part of a metric.
        return model.get_metrics_result() if replicas == 1 else None
