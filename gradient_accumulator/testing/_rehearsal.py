"""Runs windows through a model to see their gradient, and leaves no trace."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.internals import graph, norms
from gradient_accumulator._backends.internals import optimizers as internals
from gradient_accumulator._backends.internals.patching import replaced
from gradient_accumulator._backends.internals.state import without_randomness
from gradient_accumulator._kernel import Tensor, Variable, sum_dtype
from gradient_accumulator.strategies.model._engine import Engine, Role
from gradient_accumulator.strategies.model._experiment import layer_state
from gradient_accumulator.strategies.model._replay import Snapshot
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._window import Window
from gradient_accumulator.testing._clauses import Array, arrays


class Outcome(NamedTuple):
    """A window's gradient, and the layers' state before and after it."""

    gradient: Any
    before: Any
    after: Any

    def distance(self, goal: "Outcome") -> float:
        """The larger relative error: of the gradient, or of the state's change."""
        errors = [
            _relative(np.linalg.norm(self.gradient - goal.gradient), goal.gradient)
        ]
        if self.after is not None:
            # A small change to a large value is mostly lost in storing it.
            lost = 4 * np.finfo("float32").eps * np.linalg.norm(goal.after)
            gap = max(0, np.linalg.norm(self.after - goal.after) - lost)
            errors.append(_relative(gap, goal.after - goal.before))
        return float(np.max(errors))


def _relative(gap: Any, goal: Array) -> Any:
    return gap and gap / max(np.linalg.norm(goal), 1e-30)


class _Recorder(keras.Optimizer):
    """Keeps the gradients that it is given, and applies none."""

    def __init__(self, scale: float | None) -> None:
        super().__init__(learning_rate=0.0, loss_scale_factor=scale)

    def build(self, variables: Sequence[Variable]) -> None:
        super().build(variables)
        self.kept = [
            self.add_variable(v.shape, dtype=sum_dtype(v.dtype)) for v in variables
        ]

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        positions = internals.positions(self, trainable_variables)
        for position, gradient in zip(positions, grads, strict=True):
            if gradient is not None:
                self.kept[position].assign(gradient / (self.loss_scale_factor or 1))


class Rehearsal:
    def __init__(self, model: keras.Model, settings: Settings, batch: Any) -> None:
        self._model = model
        backend.build(model, batch)
        window = self.window([batch], None)
        self._engine = Engine(model, settings, Role.TRAIN, window, warn=None)
        self.network = network = self._engine.network
        layers = network.survey.norm_layers
        self._state = [
            *(v for x in layers for v in norms.statistics(x)),
            *layer_state(network),
        ]
        touched = [*self._state, *network.survey.written, *model.metrics_variables]
        self._snapshot = Snapshot(network, touched)

    def window(self, batches: list[Any], size: int | None) -> Window:
        return Window(batches, size, backend.replicas(self._model))

    def run(self, batches: list[Any], size: int | None = None) -> Outcome:
        taken, before = self._snapshot.take(), _flat(self._state)
        try:
            self._engine.sweep(self.window(batches, size))
            self._engine.finish()
            kept = getattr(self._model.optimizer, "kept", ())
            return Outcome(_flat(kept), before, _flat(self._state))
        finally:
            self._snapshot.restore(taken)


def _flat(variables: Sequence[Variable]) -> Array:
    return np.concatenate([[], *(array.ravel() for array in arrays(variables))])


@contextlib.contextmanager
def rehearsing(
    model: keras.Model, settings: Settings, batch: Any
) -> Iterator[Rehearsal]:
    is_float16 = any(x.compute_dtype == "float16" for x in graph.all_layers(model))
    with backend.replicas(model).scope():
        # Large enough to keep small gradients, and small enough not to overflow.
        recorder = _Recorder(256.0 if is_float16 else None)
    with (
        replaced(model, "optimizer", lambda _: recorder),
        without_randomness(),
        backend.without_tf32(),
    ):
        yield Rehearsal(model, settings, batch)
