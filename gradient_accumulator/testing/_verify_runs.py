"""Runs a window for real, in one of three ways, measures it, and then undoes it.

The reference is the model's own step, run eagerly by Keras. None of the engine has a
part in it, so a fault of the engine's can't cancel out.

Each update's gradient is measured, and the optimizers stay as they are. A step of the
user's runs for two windows, as an average of the weights, or a queue, shows a fault
only once the weights have moved. A small descent step moves them: Adam would blow the
rounding of a zero gradient up to a full step.
"""

import copy
import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from keras.utils import unpack_x_y_sample_weight

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads, Save
from gradient_accumulator._engine.analysis import harness, stock
from gradient_accumulator._engine.route import Route
from gradient_accumulator._engine.run import Planner
from gradient_accumulator._engine.slicing.slicer import switched_off, whole_batch_norm
from gradient_accumulator._engine.state import Rollback
from gradient_accumulator._engine.update.updater import Updater
from gradient_accumulator._engine.window import UncutWindow
from gradient_accumulator._keras import (
    Hook,
    attributes,
    call_with,
    calls,
    compiled,
    graph,
    optimizers,
    updates,
)
from gradient_accumulator._keras import random as keras_random
from gradient_accumulator._keras.variables import on_assign, state_variable
from gradient_accumulator._kernel import Array, Logs, Variable, sum_dtype
from gradient_accumulator.normalization import _windowed as windowed
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._step import ModelStep
from gradient_accumulator.testing import _verify_plugins as plugins
from gradient_accumulator.testing._clauses import agree, arrays
from gradient_accumulator.testing._report import Measurement, flat

# Each update moves its weights by this share of their norm.
_STEP = 0.02


class OptimizerWindow(NamedTuple):
    steps: float = 1
    reduction: str = "mean"
    # An optimizer of the user's, which must be run to see what it does.
    plugin: Any = None


def window_of(optimizer: Any) -> OptimizerWindow | None:
    """How the optimizer accumulates, if it does."""
    for inner in optimizers.stack(optimizer):
        if getattr(inner, "accumulates", False):
            return OptimizerWindow(inner.steps, inner.reduction)
        if plugins.is_plugin(inner):
            return OptimizerWindow(plugins.steps_of(inner), plugin=inner)
        if inner.gradient_accumulation_steps:
            return OptimizerWindow(inner.gradient_accumulation_steps)
    return None


class _Descent:
    """Stands in for every optimizer, and notes the gradient of each update.

    `windows(optimizer)` says how that one accumulates.
    """

    def __init__(
        self,
        rollback: Rollback,
        moves_weights: bool,
        windows: Callable[[Any], OptimizerWindow | None] = lambda optimizer: None,
    ) -> None:
        self._rollback, self._moves_weights = rollback, moves_weights
        self._windows = windows
        self._pending: dict[int, list[list[Array]]] = {}
        self.gradients: dict[int, list[Array]] = {}
        self.faulty_plugins: list[Any] = []
        self.is_last_batch = True

    def __call__(self, optimizer: Any, grads: Grads, variables: list[Variable]) -> None:
        window = self._windows(optimizer) or OptimizerWindow()
        dense = [
            np.zeros(v.shape) if g is None else backend.gradients.dense(g)
            for g, v in zip(grads, variables, strict=True)
        ]
        pending = self._pending.setdefault(id(optimizer), [])
        pending.append(arrays(dense))
        if len(pending) < window.steps and not self.is_last_batch:
            return
        gradients = self._combined(window, pending, variables)
        pending.clear()
        self.gradients.setdefault(id(optimizer), []).append(flat(gradients))
        norm = np.linalg.norm(flat(gradients)) + 1e-30
        # As a loss scaler would, this drops an update that has overflowed.
        if not (self._moves_weights and np.isfinite(norm)):
            return
        rate = _STEP * (np.linalg.norm(flat(variables)) + 1) / norm
        self._rollback.note(*variables)
        for variable, gradient in zip(variables, gradients, strict=True):
            step = ops.cast(np.asarray(rate * gradient), variable.dtype)
            variable.assign(ops.stop_gradient(ops.subtract(variable, step)))

    def _combined(
        self, window: OptimizerWindow, parts: list[list[Array]], variables: Any
    ) -> list[Array]:
        by_variable = list(zip(*parts, strict=True))
        if window.reduction == "sum":
            return [np.sum(each, axis=0) for each in by_variable]
        means = [np.mean(each, axis=0) for each in by_variable]
        if window.plugin is None:
            return means
        gradients = plugins.combined(window.plugin, parts, variables)
        if not agree(gradients, means):
            self.faulty_plugins.append(window.plugin)
        return gradients


class _Recorder(Updater):
    """Keeps a summed window's gradient in variables, where compiled code can put it."""

    def __init__(self) -> None:
        super().__init__(clipper=None, skip_nonfinite=False, monitor=None)
        self.trained: list[Variable] = []
        self.gradients: list[Variable] = []

    def record(self, trained: list[Variable]) -> list[Variable]:
        make = functools.partial(state_variable, aggregation="only_first_replica")
        self.trained = trained
        self.gradients = [
            make(v.shape, sum_dtype(v.dtype), "gradient") for v in trained
        ]
        return self.gradients

    def apply(
        self, optimizer: Any, gradients: Grads, *args: Any, **kwargs: Any
    ) -> None:
        for variable, gradient in zip(self.gradients, gradients, strict=True):
            if gradient is None:
                gradient = ops.zeros(variable.shape, variable.dtype)
            variable.assign(gradient)


class _MeasuredStep(ModelStep):
    """The step as training runs it, but for where its gradients go in the end."""

    updater: _Recorder
    descent: _Descent

    def build_update(self, trained: list[Variable]) -> list[Variable]:
        with backend.compiling.outside_trace(), self.replicas.scope():
            return self.updater.record(trained)

    def on_update(self, handler: updates.UpdateHandler) -> list[Hook]:
        def descend(optimizer: Any, gradients: Grads, variables: Any) -> None:
            if (handled := handler(optimizer, gradients, variables)) is not None:
                self.descent(optimizer, handled, variables)

        return super().on_update(descend)


class Meter:
    """Measures one model's windows.

    Attributes:
        step: The model's training step, with no clipper and no monitor.
        loss_scale: What the optimizers scale the loss by, in all runs.
        keeps_noise: Whether noise that a step of the user's draws outside its layers is
            left on. It is the same in two runs that both see the whole window. Any
            other is drawn for other shapes, so it is always switched off.
        causes: What the runs have warned of.
    """

    def __init__(self, model: keras.Model, settings: Settings) -> None:
        settings = copy.copy(settings)
        settings.updater = _Recorder()
        self.step = _MeasuredStep(model, settings, training=True, needs_gradients=True)
        self._model, self._rollback = model, Rollback()
        scalers = map(optimizers.loss_scaler, optimizers.held_by(model))
        scaler = next((x for x in scalers if x is not None), None)
        self.has_dynamic_scale = scaler is not None
        optimizer = model.optimizer if scaler is None else scaler
        self.loss_scale = float(*arrays([optimizer.scale_loss(ops.ones(()))]))
        self.keeps_noise = self.step.has_own_step
        self.causes: list[str] = []

    def plain(self, batch: Any) -> Measurement:
        """Keras's step on one batch, with nothing that accumulates or slices."""
        token = switched_off.set(True)
        try:
            hooks = plugins.with_plain_step(self._model)
            return call_with(hooks, self.each_batch, [batch])
        finally:
            switched_off.reset(token)

    def each_batch(
        self,
        batches: list[Any],
        windows: Callable[[Any], OptimizerWindow | None] = lambda optimizer: None,
    ) -> Measurement:
        """Keras's step on each batch, with optimizers that accumulate as `windows`."""
        model = self._model
        descent = _Descent(self._rollback, self.step.has_own_step, windows)

        def run() -> Logs:
            for index, batch in enumerate(batches):
                descent.is_last_batch = index == len(batches) - 1
                masked = self._metrics_with_masks(batch)
                logs = dict(backend.trainer.run_step(model, True, batch) or {})
            return logs | masked

        hooks = [
            *updates.on_update(descent, lambda: model.trainable_variables),
            *whole_batch_norm(self.step.batch_norm_mode),
            *backend.slices.inlining(),
            on_assign(self._rollback.note),
            plugins.with_new_sums(self._rollback),
        ]
        measurement = self._measure(hooks, run, descent, lambda: self.keeps_noise)
        self.causes += map(plugins.fault, descent.faulty_plugins)
        return measurement

    def _metrics_with_masks(self, batch: Any) -> Logs:
        """On jax, Keras's training step hands its metrics no mask, and ours does."""
        step, metrics = self.step, compiled.metrics(self._model)
        is_stock = not (step.has_own_step or step.has_own_metrics)
        if not (backend.trainer.is_stateless and is_stock and metrics):
            return {}
        _, y, weight = unpack_x_y_sample_weight(batch)
        with harness.sandboxed():
            metrics.update_state(y, step.predict(batch), weight)
            return dict(metrics.result())

    def routed(self, batches: list[Any]) -> tuple[Measurement, Route]:
        """The engine's run of the window, on the route that it chooses.

        This follows a `plain` run, which has shown what variables the step writes.
        """
        step, recorder = self.step, self.step.updater
        step.descent = descent = _Descent(self._rollback, step.has_own_step)
        planner = Planner(
            step, step.options, self.causes.append, lambda line: None, needs_host=True
        )

        def is_sliced() -> bool:
            return planner.route is not None and planner.route.name == "slice"

        def run() -> Logs:
            logs = planner.run(UncutWindow(batches))
            if recorder.trained and not is_sliced():
                descent(self._model.optimizer, recorder.gradients, recorder.trained)
            return logs

        measurement = self._measure(
            [], run, descent, lambda: step.has_own_step and is_sliced()
        )
        assert planner.route is not None
        return measurement, planner.route

    def _measure(
        self,
        hooks: list[Hook],
        run_window: Callable[[], Logs],
        descent: _Descent,
        keeps_noise: Callable[[], bool],
    ) -> Measurement:
        model, rollback = self._model, self._rollback
        hooks = [
            *hooks,
            *updates.untouched(self.loss_scale),
            *keras_random.no_randomness(
                lambda: calls.is_inside_layer() or not keeps_noise()
            ),
        ]

        def run_windows() -> dict[str, Array]:
            """Returns the logs of the first, when the weights are still the same."""
            model.reset_metrics()
            all_logs = []
            for _ in range(2 if self.step.has_own_step else 1):
                logs = {k: x for k, x in run_window().items() if _is_number(x)}
                all_logs.append(dict(zip(logs, arrays([*logs.values()]), strict=True)))
                for layer in windowed.listeners(model):
                    layer.on_window_end()
            return all_logs[0]

        # A metric of the user's may hold its values in a list, which a reset empties.
        metrics = [*model.metrics, *compiled.flat_metrics(model)]
        keeping_metrics = attributes.Replay(
            [x for x in metrics if not stock.is_from_keras(x)]
        )
        rollback.start()
        rollback.note(*model.variables, *model.metrics_variables)
        rollback.note_layers(graph.all_layers(model))
        for owner, save in _other_state(model):
            rollback.note_other(owner, save)
        try:
            with backend.trainer.on_other_optimizer(rollback.note_other):
                logs = keeping_metrics(
                    lambda: call_with(hooks, backend.slices.same_draws, run_windows)
                )
            groups = _groups(model)
            after = list(map(flat, groups))
        finally:
            rollback.restore()
        gradients = [x for each in descent.gradients.values() for x in each if x.size]
        return Measurement(gradients, list(map(flat, groups)), after, logs)


def _is_number(log: Any) -> bool:
    is_array = isinstance(log, int | float | np.number | np.ndarray | keras.Variable)
    return is_array or (ops.is_tensor(log) and ops.dtype(log) != "string")


def _groups(model: keras.Model) -> list[list[Variable]]:
    """The weights of each of the model's parts. A large part would hide a small one."""
    parts = [graph.own_variables(model), *(layer.weights for layer in model.layers)]
    return [
        [v for v in part if v.trainable == flag]
        for part in parts
        for flag in (True, False)
    ]


def _other_state(model: keras.Model) -> list[tuple[Any, Save]]:
    """Python's and NumPy's generators, and the gradients that the weights hold."""
    return [
        (random, lambda: functools.partial(random.setstate, random.getstate())),
        (np, lambda: functools.partial(np.random.set_state, np.random.get_state())),
        (model, functools.partial(backend.trainer.set_gradients_aside, model)),
    ]
