"""The check of the batches' order, for a step that runs on a whole window."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis import harness, sketch
from gradient_accumulator._engine.analysis.order import OrderCheck
from gradient_accumulator._engine.executors.sliced import SliceExecutor
from gradient_accumulator._engine.state import Rollback
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.window import UncutWindow, join
from gradient_accumulator._keras import graph, random
from gradient_accumulator._kernel import Array, Tensor


def check_step_order(
    step: Step, executor: SliceExecutor, window: UncutWindow, size: int | None
) -> None:
    """Compares the gradients of the step's first update, which it doesn't make."""
    layers, seeds = graph.all_layers(step.model), random.seed_states(step.model)
    # Rounding tips kinks such as ReLU's, which moves a deep network's gradient.
    is_narrow = any("16" in str(layer.compute_dtype) for layer in layers)
    check = OrderCheck(step.replicas, 0.1 if is_narrow else 1e-2)

    def fingerprints(batch: Any, shift: Tensor) -> list[Tensor]:
        # With its moving statistics, batch norm doesn't depend on how slices fall.
        def run() -> list[Tensor]:
            return executor.until_update(batch, size, "frozen")

        gradients = map(backend.gradients.dense, check.without_draws(seeds, shift, run))
        return [sketch.fingerprint(backend.slices.constant(g)) for g in gradients]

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

    check(measure, len(window.batches))
