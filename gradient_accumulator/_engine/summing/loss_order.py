"""The check of the batches' order, for a loss on a window's joined outputs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis import harness, sketch
from gradient_accumulator._engine.analysis.order import OrderCheck
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.window_loss import output_gradients
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import random
from gradient_accumulator._kernel import Array, Tensor


def check_order(objective: Objective, window: Window, data: Any, whole: Any) -> None:
    """Compares each sample's gradient for its outputs, so no network runs."""
    step, seeds = objective.step, random.seed_states(objective.step.model)
    check = OrderCheck(step.replicas, 5e-2 if objective.is_narrow else 1e-3)
    ends = window.offset + np.cumsum([0, *window.batch_sizes])

    def sketched(rows: Tensor, shift: Tensor, data: Any, whole: Prediction) -> Any:
        data, part = optree.tree_map(
            lambda x: ops.take(x, rows, axis=0) if len(x.shape) else x, (data, whole)
        )
        run = functools.partial(output_gradients, objective, data, part)
        gradients = check.without_draws(seeds, shift, run)
        return [sketch.sketch(g) for g in gradients if g is not None and len(g.shape)]

    compiled = harness.compiled(step, sketched)

    def measure(order: Sequence[int], shift: int) -> Array:
        rows = np.concatenate([np.arange(ends[i], ends[i + 1]) for i in order])
        numbers = [rows.astype("int32"), np.array(shift, "int32")]
        by_row = compiled(*backend.buffers.to_tensors(numbers), data, whole)
        return np.array([np.bincount(rows, sketch.on_host(x)) for x in by_row])

    with harness.restoring(objective.layers):
        check(measure, len(window.batch_sizes))
