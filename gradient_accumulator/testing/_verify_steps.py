"""Runs the model's whole step both ways, and compares all that it changes.

Each optimizer's gradients are compared, and with them its state, which they decide. In
its place a small descent step moves the weights: Adam would blow the rounding of a zero
gradient up to a full step. The data makes two windows, as an average of the weights, or
a queue, shows a fault only once the weights have moved.
"""

import contextlib
import functools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._engine.slicing.leveled_call import Levels
from gradient_accumulator._engine.slicing.slicer import Findings, Slicer, switched_off
from gradient_accumulator._engine.state import Rollback
from gradient_accumulator._engine.window import size_of
from gradient_accumulator._keras import (
    call_with,
    calls,
    graph,
    optimizers,
    updates,
)
from gradient_accumulator._keras import random as keras_random
from gradient_accumulator._keras.variables import on_assign
from gradient_accumulator._kernel import Variable
from gradient_accumulator.strategies.model._step import ModelStep
from gradient_accumulator.testing import _verify_plugins as plugins
from gradient_accumulator.testing._clauses import Array, arrays
from gradient_accumulator.testing._report import (
    Measurement,
    Report,
    flat,
    loss_scale,
    report,
)

_WINDOWS = 2
# Each update moves its weights by this share of their norm.
_STEP = 0.02


class OptimizerWindow(NamedTuple):
    steps: int = 1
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

    It accumulates where they would, if `accumulates`.
    """

    def __init__(self, rollback: Rollback, accumulates: bool) -> None:
        self._rollback, self._accumulates = rollback, accumulates
        self._pending: dict[int, list[list[Array]]] = {}
        self.gradients: dict[int, list[Array]] = {}
        self.is_last_batch = True

    def __call__(self, optimizer: Any, grads: Grads, variables: list[Variable]) -> None:
        window = window_of(optimizer) if self._accumulates else None
        steps, reduction, plugin = window or OptimizerWindow()
        pairs = zip(grads, variables, strict=True)
        dense = [np.zeros(v.shape) if g is None else g for g, v in pairs]
        pending = self._pending.setdefault(id(optimizer), [])
        pending.append(arrays(dense))
        if len(pending) < steps and not self.is_last_batch:
            return
        combine: Any = np.sum if reduction == "sum" else np.mean
        gradients = [combine(parts, axis=0) for parts in zip(*pending, strict=True)]
        if plugin is not None:
            gradients = plugins.combined(plugin, pending, variables)
        pending.clear()
        self.gradients.setdefault(id(optimizer), []).append(flat(gradients))
        size = np.linalg.norm(flat(gradients)) + 1e-30
        rate = _STEP * (np.linalg.norm(flat(variables)) + 1) / size
        self._rollback.note(*variables)
        for variable, gradient in zip(variables, gradients, strict=True):
            step = ops.cast(np.asarray(rate * gradient), variable.dtype)
            variable.assign(ops.stop_gradient(ops.subtract(variable, step)))


class StepMeter:
    """Runs the step eagerly and for real, and then undoes it."""

    def __init__(self, step: ModelStep, findings: Findings) -> None:
        self._step, self._model, self._findings = step, step.model, findings
        self.causes: list[str] = []

    def compare(
        self, whole: Any, batches: list[Any], size: int | None, budget: float = math.inf
    ) -> Report:
        """The step runs on each of `batches`, with slices of at most `size`."""
        is_whole = len(batches) == 1

        # Noise that the step draws for the whole window is the same in both runs. Any
        # other is drawn for other shapes, so it is switched off.
        hooks = keras_random.no_randomness(
            lambda: not is_whole or calls.is_inside_layer()
        )
        # This goes first, as it may give up, and builds whatever is still unbuilt.
        found = call_with(hooks, self._measure, batches, size, budget)

        def large(batch: Any) -> Measurement:
            token = switched_off.set(True)
            try:
                plain = [*hooks, *plugins.with_plain_step(self._model)]
                return call_with(plain, self._measure, [batch], None, math.inf)
            finally:
                switched_off.reset(token)

        return report(self._model, whole, large, lambda: found, lambda _: self.causes)

    def _measure(
        self, batches: list[Any], size: int | None, budget: float
    ) -> Measurement:
        model, rollback = self._model, Rollback()
        descent = _Descent(rollback, accumulates=len(batches) > 1)
        levels = Levels(self._step.store, lambda message: None)
        hooks = [
            *updates.on_update(descent, lambda: model.trainable_variables),
            *updates.untouched(loss_scale(model)),
            on_assign(rollback.note),
            plugins.with_new_sums(rollback),
        ]

        def run() -> None:
            for index in list(range(len(batches))) * _WINDOWS:
                descent.is_last_batch = index == len(batches) - 1
                given = self._step.batch_norm_mode, self._findings, self.causes.append
                slicer = Slicer(size, *given, size_of(batches[index]), budget, levels)
                with contextlib.closing(slicer):
                    slicer.run(backend.trainer.run_step, model, True, batches[index])

        rollback.note(*model.trainable_variables)
        rollback.note_layers(model)
        for owner, save in _other_state(model):
            rollback.note_other(owner, save)
        try:
            with backend.trainer.on_other_optimizer(rollback.note_other):
                call_with(hooks, backend.slices.same_draws, run)
            groups = _groups(model)
            after = list(map(flat, groups))
        finally:
            rollback.restore()
        gradients = [x for found in descent.gradients.values() for x in found]
        return Measurement(gradients, list(map(flat, groups)), after)


def _groups(model: keras.Model) -> list[list[Variable]]:
    """The weights of each of the model's parts. A large part would hide a small one."""
    parts = [graph.own_variables(model), *(layer.weights for layer in model.layers)]
    return [
        [v for v in part if v.trainable == flag]
        for part in parts
        for flag in (True, False)
    ]


def _other_state(model: keras.Model) -> list[tuple[Any, Callable[[], Any]]]:
    """Python's and NumPy's generators, and the gradients that the weights hold."""
    return [
        (random, lambda: functools.partial(random.setstate, random.getstate())),
        (np, lambda: functools.partial(np.random.set_state, np.random.get_state())),
        (model, functools.partial(backend.trainer.set_gradients_aside, model)),
    ]
