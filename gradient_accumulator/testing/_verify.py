"""Compares one window with the large batch, on the user's own model and data."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._checks import check_integer, refuse_keras_2
from gradient_accumulator._engine import causes
from gradient_accumulator._engine.objectives import Objective
from gradient_accumulator._engine.run import make_engine
from gradient_accumulator._engine.sweeper import Snapshot
from gradient_accumulator._engine.trial import compare_parts, known_causes
from gradient_accumulator._engine.window import Window, cut, size_of
from gradient_accumulator._keras import call_with, compiled, graph, optimizers, random
from gradient_accumulator._keras.batch_norm import moving_statistics
from gradient_accumulator._kernel import Tensor
from gradient_accumulator.normalization import AccumulatingBatchNormalization
from gradient_accumulator.strategies.model import _wrapped
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._step import ModelStep
from gradient_accumulator.testing._clauses import Array, arrays

_EXACT = 1e-5
# In half precision, the limit is eight times the gap between numbers near 1.
_HALF_PRECISION = {"float16": 2.0**-7, "bfloat16": 2.0**-4}
# In float16, this is large enough to keep small gradients, yet doesn't overflow.
_LOSS_SCALE = 256.0
_NOT_FINITE = "The gradient isn't finite, so nothing can be compared. Check the data."
_NOTHING_FOUND = (
    "No layer or loss was found at fault. If a loss compares samples, pass "
    "`coupled_loss=True`; if the model is badly conditioned, try it in float64."
)


@dataclasses.dataclass(frozen=True)
class Report:
    """What :func:`verify` found. It is true if exact, and prints readably."""

    exact: bool
    error: float
    causes: list[str]

    def __bool__(self) -> bool:
        return self.exact

    def __str__(self) -> str:
        verdict = "Exact" if self.exact else "Not exact"
        lines = [f"{verdict}: the window is {self.error:.1e} from the large batch."]
        return "\n".join(lines + [f"- {cause}" for cause in self.causes])


class _Strategy(NamedTuple):
    """How the model's strategy trains a window."""

    model: keras.Model
    steps: int
    settings: Settings
    size: int | None = None
    # How an optimizer that sees only gradients combines them.
    reduction: str | None = None


class _Measurement(NamedTuple):
    """A window's gradient, and the layers' state before and after it."""

    gradient: Any
    before: Any = None
    after: Any = None

    def distance(self, goal: "_Measurement") -> float:
        """The larger relative error: of the gradient, or of the state's change."""
        pairs = [(np.linalg.norm(self.gradient - goal.gradient), goal.gradient)]
        if self.after is not None:
            # Storing a large value rounds a small change to it, by a few last digits.
            lost = 4 * np.finfo("float32").eps * np.linalg.norm(goal.after)
            gap = np.maximum(0, np.linalg.norm(self.after - goal.after) - lost)
            pairs.append((gap, goal.after - goal.before))
        # The tiny addend keeps a goal of zero from dividing by zero.
        errors = [gap / (np.linalg.norm(size) + 1e-30) for gap, size in pairs]
        return float(np.max(errors))


class _Meter:
    """Runs windows through the engine to see their gradient, and leaves no trace."""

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
        touched = [*self._state, *objective.dry_run.written, *model.metrics_variables]
        self._snapshot = Snapshot(step, touched)

    def measure(self, batches: list[Any], size: int | None = None) -> _Measurement:
        """Runs these batches as one window, in micro-batches of at most `size`."""
        objective = self.engine.objective
        saved, before = self._snapshot.save(), _flat(self._state)
        try:
            result = self.engine.run(Window(batches, size, objective.step.replicas))
            gradients = self.engine.sweeper.finish(result, _gradients)
            pairs = zip(gradients, objective.variables, strict=True)
            dense = [np.zeros(v.shape) if g is None else g for g, v in pairs]
            return _Measurement(_flat(dense), before, _flat(self._state))
        finally:
            self._snapshot.restore(saved)


def verify(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    sample_weight: Any = None,
) -> Report:
    """Runs the data as one window and as one large batch, and compares the two.

    It compares the gradients, so the optimizer plays no part, and the state that
    layers would move. Random layers, and a GPU's TensorFloat-32, are switched off
    for both runs. The model, its optimizer and the random state are left as they were.

    Args:
        model: A compiled model, under any strategy.
        x: Inputs, as arrays. They must fit in memory as one batch.
        y: Targets.
        batch_size: The size of the batches that make the window. By default the
            data is divided into ``steps`` batches.
        sample_weight: As for ``fit``.

    Returns:
        A report. ``exact`` says whether the two agree to within rounding, ``error``
        is their relative distance, and ``causes`` lists what is at fault, each
        with its remedy.
    """
    strategy = _strategy_of(model)
    whole = _batch(x, y, sample_weight)
    count = size_of(whole)
    if batch_size is None:
        batch_size = math.ceil(count / strategy.steps)
    size = check_integer("batch_size", batch_size)
    batches = cut(whole, [min(size, count - start) for start in range(0, count, size)])
    with backend.compiling.without_tf32():
        return call_with(random.no_randomness(), _compare, strategy, whole, batches)


def _compare(strategy: _Strategy, whole: Any, batches: list[Any]) -> Report:
    meter = _Meter(strategy.model, strategy.settings, whole)
    large = meter.measure([whole])
    error = _window(meter, strategy, batches).distance(large)
    if error <= _EXACT:
        return Report(True, error, [])
    if meter.measure([whole]).distance(large) > _tolerance(strategy.model, 0):
        return Report(False, error, [causes.unreplayable()])
    # The same batch in reverse shows how much of the distance is only rounding.
    backward = optree.tree_map(lambda a: ops.flip(a, 0) if len(a.shape) else a, whole)
    tolerance = _tolerance(strategy.model, meter.measure([backward]).distance(large))
    if error <= tolerance:
        return Report(True, error, [])
    if not math.isfinite(error):
        return Report(False, error, [_NOT_FINITE])
    objective = meter.engine.objective
    window = Window(batches, strategy.size, objective.step.replicas)
    parts = [part for part in window.micro_batches if size_of(part)]
    is_summed, mixing = compare_parts(objective, parts, tolerance, by_layer=True)
    found = [*known_causes(objective), *mixing]
    if strategy.reduction is not None:
        found += _weighting_causes(objective, strategy.reduction, parts, is_summed)
    return Report(False, error, list(dict.fromkeys(found)) or [_NOTHING_FOUND])


def _strategy_of(model: Any) -> _Strategy:
    refuse_keras_2("model", model)
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}.")
    if not model.compiled or model.optimizer is None:
        raise ValueError(f"`model` must be compiled. Received: model={model!r}.")
    if isinstance(model, _wrapped.AccumulatingModel):
        known = _wrapped.accumulation_of(model)
        size = known.micro_batch_size
        return _Strategy(known.model, known.steps, known.settings, size)
    plain = functools.partial(_Strategy, model, settings=Settings(coupled_loss=False))
    for optimizer in optimizers.stack(model.optimizer):
        if getattr(optimizer, "accumulates", False):
            return plain(optimizer.steps, reduction=optimizer.reduction)
        if optimizer.gradient_accumulation_steps:
            return plain(optimizer.gradient_accumulation_steps, reduction="mean")
    for layer in graph.all_layers(model):
        if isinstance(layer, AccumulatingBatchNormalization):
            return plain(layer.steps, reduction="mean")
    raise ValueError(
        f"`model` doesn't accumulate. Received: model={model!r}. Pass the result of "
        "`get_accumulator`, or a model that is compiled with it."
    )


def _batch(x: Any, y: Any, sample_weight: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if not hasattr(leaf, "shape"):
            raise TypeError(
                f"`x`, `y` and `sample_weight` must hold arrays. Received: {leaf!r}."
            )
        is_float = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
        return ops.convert_to_tensor(leaf, keras.config.floatx() if is_float else None)

    data = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
    batch = optree.tree_map(convert, data)
    sizes = {leaf.shape[0] for leaf in optree.tree_leaves(batch) if len(leaf.shape)}
    if len(sizes) != 1 or not min(sizes):
        raise ValueError(
            "`x`, `y` and `sample_weight` must hold the same number of samples, and "
            f"at least one. Received: {sorted(sizes)}."
        )
    return batch


def _window(meter: _Meter, strategy: _Strategy, batches: list[Any]) -> _Measurement:
    if strategy.reduction is None:
        return meter.measure(batches, strategy.size)
    total = sum(meter.measure([batch]).gradient for batch in batches)
    return _Measurement(total if strategy.reduction == "sum" else total / len(batches))


def _tolerance(model: keras.Model, rounding: float) -> float:
    dtypes = {layer.compute_dtype for layer in graph.all_layers(model)}
    halves = [limit for dtype, limit in _HALF_PRECISION.items() if dtype in dtypes]
    # Measured rounding is one draw, so it gets a margin. The cap keeps a model whose
    # result depends on the order of its samples from passing that off as rounding.
    return max(_EXACT, min(4 * rounding, 1e-3), *halves)


def _weighting_causes(
    objective: Objective, reduction: str, parts: list[Any], is_summed: list[bool]
) -> list[str]:
    found = []
    for term in objective.calls.terms:
        if term.is_sum != (reduction == "sum"):
            found.append(causes.other_reduction(term.loss, term.is_sum))
        elif term.is_weighted and not term.is_sum:
            found.append(causes.own_counts(term.loss))
    if reduction == "mean" and len(set(map(size_of, parts))) > 1:
        found.append(causes.unequal_sizes())
    for layer, sums in zip(objective.calls.add_loss_layers, is_summed, strict=True):
        if sums != (reduction == "sum"):
            how = f"the `add_loss` of {layer.name!r} needs another"
            found.append(causes.unequal_micro_batches(how))
    return found


def _gradients(gradients: Grads, loss: Tensor, samples: Tensor) -> Grads:
    return gradients


def _flat(values: Sequence[Tensor]) -> Array:
    return np.concatenate([[], *(array.ravel() for array in arrays(values))])
