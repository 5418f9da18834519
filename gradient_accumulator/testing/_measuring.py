"""Runs windows through the engine to see their gradient, and leaves no trace."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._engine.run import make_engine
from gradient_accumulator._engine.sweeper import Snapshot
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import compiled, graph
from gradient_accumulator._keras.batch_norm import moving_statistics
from gradient_accumulator._kernel import Tensor
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._step import ModelStep
from gradient_accumulator.testing._clauses import Array, arrays

# In float16, this is large enough to keep small gradients, yet doesn't overflow.
_LOSS_SCALE = 256.0


class Measurement(NamedTuple):
    """A window's gradient, and the layers' state before and after it."""

    gradient: Any
    before: Any = None
    after: Any = None

    def distance(self, goal: "Measurement") -> float:
        """The larger relative error: of the gradient, or of the state's change."""
        gap: Any = np.linalg.norm(self.gradient - goal.gradient)
        errors = [_relative(gap, goal.gradient)]
        if self.after is not None:
            # Storing a large value rounds a small change to it, by a few last digits.
            lost = 4 * np.finfo("float32").eps * np.linalg.norm(goal.after)
            gap = max(0, np.linalg.norm(self.after - goal.after) - lost)
            errors.append(_relative(gap, goal.after - goal.before))
        return float(np.max(errors))


def _relative(gap: Any, goal: Array) -> Any:
    return gap and gap / max(np.linalg.norm(goal), 1e-30)


class Meter:
    def __init__(self, model: keras.Model, settings: Settings, batch: Any) -> None:
        if backend.trainer.builds_ahead:
            compiled.build_for(model, batch)
        is_float16 = any(x.compute_dtype == "float16" for x in graph.all_layers(model))
        scale = _LOSS_SCALE if is_float16 else 1.0
        step = ModelStep(model, settings, True, True, loss_scale=scale)
        self.engine = make_engine(step, Window([batch], None, step.replicas))
        objective = self.engine.objective
        moving = [v for x in objective.calls.norm_layers for v in moving_statistics(x)]
        self._state = [*moving, *objective.layer_state()]
        touched = [*self._state, *objective.found.written, *model.metrics_variables]
        self._snapshot = Snapshot(step, touched)

    def measure(self, batches: list[Any], size: int | None = None) -> Measurement:
        """Runs these batches as one window, in micro-batches of at most `size`."""
        objective = self.engine.objective
        saved, before = self._snapshot.save(), _flat(self._state)
        try:
            result = self.engine.run(Window(batches, size, objective.step.replicas))
            gradients = self.engine.sweeper.finish(result, _gradients)
            pairs = zip(gradients, objective.variables, strict=True)
            dense = [np.zeros(v.shape) if g is None else g for g, v in pairs]
            return Measurement(_flat(dense), before, _flat(self._state))
        finally:
            self._snapshot.restore(saved)


def _gradients(gradients: Grads, loss: Tensor, samples: Tensor) -> Grads:
    return gradients


def _flat(values: Sequence[Tensor]) -> Array:
    return np.concatenate([[], *(array.ravel() for array in arrays(values))])
