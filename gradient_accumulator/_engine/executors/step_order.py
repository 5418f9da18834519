"""The check of the batches' order, for a step that runs on a whole window."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._engine.analysis import harness, made_up, sketch
from gradient_accumulator._engine.analysis.order import OrderCheck
from gradient_accumulator._engine.batch import join
from gradient_accumulator._engine.executors.sliced import SliceExecutor
from gradient_accumulator._engine.state import Rollback
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.window import UncutWindow
from gradient_accumulator._keras import attributes, graph, random
from gradient_accumulator._keras.variables import Sandbox, assign, current
from gradient_accumulator._kernel import Array, Tensor, Variable, is_float

# A count of steps by which a ramp has begun.
_LATE = 2**14


def check_step_order(
    step: Step, executor: SliceExecutor, window: UncutWindow, size: int | None
) -> None:
    """Compares the gradients of the step's updates, which it doesn't make."""
    layers, seeds = graph.all_layers(step.model), random.seed_states(step.model)
    # Rounding tips kinks such as ReLU's, which moves a deep network's gradient.
    is_narrow = any("16" in str(layer.compute_dtype) for layer in layers)
    check = OrderCheck(step.replicas, 0.1 if is_narrow else 1e-2)

    def fingerprints(batch: Any, shift: Tensor) -> list[Tensor]:
        run = functools.partial(_fingerprints, executor, batch, size)
        return check.without_draws(seeds, shift, run)

    compiled = harness.compiled(step, fingerprints)

    def measure(order: Sequence[int], shift: int) -> Array:
        chosen = UncutWindow([window.batches[i] for i in order])
        batch, weights = join(chosen.filled(step.replicas)), Rollback()
        if step.has_own_step and not backend.compiling.is_traced(step.mode):
            # Eager code may write to a weight in place, which no sandbox holds back.
            weights.note(*step.model.weights)
        put_back = backend.trainer.set_gradients_aside(step.model)
        try:
            with harness.restoring(layers):
                (count,) = backend.buffers.to_tensors([np.array(shift, "int32")])
                return np.array(list(map(sketch.on_host, compiled(batch, count))))
        finally:
            put_back()
            weights.restore()

    # A zero may hide a term until training moves it, as the weight of a ramp does.
    closed = [v for v in step.model.trainable_variables if is_float(v) and _is_zero(v)]
    switches = [v for v in step.model.non_trainable_variables if _is_switch(v)]
    optimizers = (
        x for x in attributes.held(step.model) if isinstance(x, keras.Optimizer)
    )
    counts = [v for x in optimizers for v in x.variables if not is_float(v)]
    state = Rollback()
    state.note(*closed, *switches, *counts)
    try:
        assign(closed, list(map(made_up.opened, closed)))
        for late in [counts, switches] if switches else [counts]:
            assign(late, [ops.cast(ops.full(v.shape, _LATE), v.dtype) for v in late])
            check(measure, len(window.batches))
    finally:
        state.restore()


def _fingerprints(
    executor: SliceExecutor, batch: Any, size: int | None
) -> list[Tensor]:
    results: list[Tensor] = []

    def collect(gradients: Grads) -> None:
        dense = (backend.gradients.dense(g) for g in gradients if g is not None)
        results.extend(sketch.fingerprint(backend.slices.constant(g)) for g in dense)

    # With its moving statistics, batch norm doesn't depend on how slices fall.
    with Sandbox() as sandbox:
        executor.rehearse(batch, size, "frozen", collect)
    if not results:
        # The step has no optimizer, and moves its weights by itself.
        collect([new - current(v) for v, new in sandbox.writes if v.trainable])
    return results


def _is_switch(variable: Variable) -> bool:
    return math.prod(variable.shape) == 1 and _is_zero(variable)


def _is_zero(variable: Variable) -> bool:
    return variable.dtype != "string" and not ops.any(ops.cast(variable, "bool"))
