"""Compares one window with the large batch, on the user's own model and data."""

import functools
import itertools
import math
import warnings
from typing import Any, NamedTuple

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import InexactWarning, check_integer, refuse_keras_2
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.dry_run import build_model
from gradient_accumulator._engine.batch import (
    are_streams,
    can_join,
    cut,
    join,
    shows_padding,
)
from gradient_accumulator._engine.route import Route
from gradient_accumulator._keras import compiled, graph, optimizers
from gradient_accumulator.normalization import AccumulatingBatchNormalization, _layers
from gradient_accumulator.strategies._sliced_layer import SlicedLayer, slicing_of
from gradient_accumulator.strategies.model import _wrapped
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._step import replicas_of
from gradient_accumulator.strategies.optimizer._fit import training_of
from gradient_accumulator.testing import _verify_plugins as plugins
from gradient_accumulator.testing import _verify_shapes as shapes
from gradient_accumulator.testing._report import EXACT, Measurement, Report, tolerance
from gradient_accumulator.testing._verify_causes import summed_causes
from gradient_accumulator.testing._verify_runs import Meter, OptimizerWindow, window_of

_LARGE_BATCH = "the large batch"
_PADDED = "the large batch, padded to its longest"
_EACH_ELEMENT = "the mean in which each element of its batches counts once"
_NOT_FINITE = "The gradient isn't finite, so nothing can be compared. Check the data."
_NOTHING_FOUND = (
    "No layer or loss was found at fault. If the model is badly conditioned, try it in "
    "float64."
)


class _Strategy(NamedTuple):
    """How the model's strategy trains a window."""

    model: keras.Model
    steps: int
    settings: Settings
    # How the batches' gradients are combined, unless the engine runs the window.
    reduction: str | None = None
    # The layers that slice themselves, if nothing else accumulates.
    sliced: tuple[keras.Layer, ...] = ()
    # The model or optimizer of a strategy that was written from scratch.
    plugin: Any = None


def verify(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    batch_size: int | None = None,
    sample_weight: Any = None,
    class_weight: dict[int, float] | None = None,
) -> Report:
    """Runs the data as one window and as one large batch, and compares the two.

    The window takes the route that training would, and the large batch goes through
    Keras's own step. It compares the gradient of every update, through any optimizer,
    all other state that the step changes, and the logs. Random layers, and a GPU's
    TensorFloat-32, are switched off for both runs. The model, its optimizers and the
    random state are left as they were.

    Args:
        model: A compiled model, under any strategy.
        x: Whatever ``fit`` takes. Arrays make one window; of a dataset, a loader or a
            generator, the first ``steps`` batches do. That must fit in memory as one
            batch. Batches of different shapes are padded to the longest for that.
        y: Targets.
        batch_size: For arrays, the size of the batches that make the window. By default
            the data is divided into ``steps`` batches.
        sample_weight: As for ``fit``.
        class_weight: As for ``fit``.

    Returns:
        A report. ``exact`` says whether the two agree to within rounding, ``error``
        is their relative distance, and ``causes`` lists what is at fault, each
        with its remedy. ``route`` says :doc:`how the window ran </routes>`, and
        ``reference`` what it was compared with.
    """
    strategy = _strategy_of(model)
    if replicas_of(model).workers > 1:
        raise ValueError(
            "`verify` compares with a large batch on one device, and doesn't run on "
            "several processes. Call it in a run of one process."
        )
    # A loader of torch draws a seed as it starts.
    with backend.slices.aside():
        batches = _window((x, y, sample_weight), class_weight, batch_size, strategy)
    if strategy.plugin is not None and len(batches) != strategy.steps:
        raise ValueError(
            f"`x` must make one whole window of {strategy.steps} batches, to verify "
            f"`{type(strategy.plugin).__name__}`. Received: {len(batches)} batches."
        )
    with backend.devices.full_precision(), warnings.catch_warnings():
        # The report gives the causes instead.
        warnings.simplefilter("ignore", InexactWarning)
        verification = _Verification(strategy, batches)
        with backend.slices.aside():
            return verification.report()


class _Verification:
    def __init__(self, strategy: _Strategy, batches: list[Any]) -> None:
        self._strategy, self._batches, model = strategy, batches, strategy.model
        streams = compiled.overrides(model, "train_step") and are_streams(batches)
        self._has_one_shape = can_join(batches, streams)
        padded = batches if self._has_one_shape else shapes.padded_alike(batches)
        if not padded:
            sizes = [[tuple(a.shape) for a in optree.tree_leaves(x)] for x in batches]
            raise ValueError(
                "`x` must give batches that can be padded and joined to one large "
                f"batch. Received: batches with the shapes {sizes}. Give them one "
                "structure, with a row for each sample in every array."
            )
        self._padded, self._whole = padded, join(padded)
        # The plain step runs outside the replicas' scope, so it mustn't build anything.
        replicas, has_own_call = replicas_of(model), compiled.overrides(model, "call")
        if has_own_call and (backend.trainer.builds_ahead or replicas.total > 1):
            with replicas.scope():
                compiled.build_for(model, self._whole)
        self._meter = Meter(model, strategy.settings)
        if has_own_call and not backend.trainer.builds_ahead:
            # The runs put Python's generator back, from which new layers take seeds.
            build_model(self._meter.step, batches[:1] * replicas.local, "graph")
        # That of the engine, if the window has run on it.
        self._route: Route | None = None

    def report(self) -> Report:
        goal, window = self._measure_both()
        reference = _LARGE_BATCH if self._has_one_shape else _PADDED
        error, limit = window.distance(goal), EXACT
        if not error <= limit:
            limit = self._tolerance(goal)
        if not error <= limit and (mean := self._mean_of_elements(goal, limit)):
            goal, reference, error = mean, _EACH_ELEMENT, window.distance(mean)
        is_exact = error <= limit
        causes = [] if is_exact else self._causes(window, goal, limit)
        return Report(is_exact, error, causes, self._route_line(), reference)

    def _measure_both(self) -> tuple[Measurement, Measurement]:
        strategy, meter = self._strategy, self._meter
        meter.keeps_noise &= strategy.reduction is None
        goal = meter.plain(self._whole)
        # A loss scaler goes down until the large batch's gradient is finite.
        while meter.has_dynamic_scale and not goal.is_finite and meter.loss_scale > 1:
            meter.loss_scale /= 2
            goal = meter.plain(self._whole)
        if strategy.sliced:
            return goal, meter.each_batch([self._whole])
        if strategy.reduction is not None:
            # Without the engine, the logs are Keras's, which takes them batch by batch.
            window = meter.each_batch(self._batches, self._optimizer_window)
            return goal, window._replace(logs=None)
        window, self._route = meter.routed(self._batches)
        if meter.keeps_noise and self._route.name != "slice":
            meter.keeps_noise = False
            goal = meter.plain(self._whole)
        return goal, window

    def _optimizer_window(self, optimizer: Any) -> OptimizerWindow | None:
        strategy = self._strategy
        if self._meter.step.has_own_step:
            return window_of(optimizer)
        # All of the data is one window, however many batches it makes.
        return OptimizerWindow(math.inf, str(strategy.reduction), strategy.plugin)

    def _tolerance(self, goal: Measurement) -> float:
        """The same batch in reverse shows how much of a distance is only rounding."""
        backward = optree.tree_map(
            lambda x: ops.flip(x, 0) if len(x.shape) else x, self._whole
        )
        rounding = self._meter.plain(backward).weight_error(goal)
        return tolerance(self._strategy.model, rounding)

    def _mean_of_elements(self, goal: Measurement, limit: float) -> Measurement | None:
        """The reference for batches of different shapes that have no large batch.

        They have none if the user's data shows no padding, and the model reads ours.
        Each element then counts once, if the step is a mean over its targets' elements.
        """
        meter, batches, padded = self._meter, self._batches, self._padded
        has_state = not all(map(np.array_equal, goal.before, goal.after))
        if self._has_one_shape or meter.step.has_own_step or has_state:
            return None
        if shows_padding(batches):
            return None
        if shapes.mean_of(meter.plain, padded).weight_error(goal) > limit:
            return None
        mean = shapes.mean_of(meter.plain, batches)
        # A metric counts each element once by itself, if it adds up over batches. One
        # that doesn't is still held against the padded batch's.
        errors = meter.each_batch(padded).log_errors(goal)
        running, logs = meter.each_batch(batches).logs or {}, dict(mean.logs or {})
        for name in logs:
            if errors[name] > limit:
                logs[name] = (goal.logs or {})[name]
            elif name.rpartition("_")[2] != "loss":
                logs[name] = running[name]
        return goal._replace(gradients=mean.gradients, logs=logs)

    def _route_line(self) -> str:
        if self._route is not None:
            return str(self._route)
        if self._strategy.sliced:
            return f"slice, in the layer {messages.names(self._strategy.sliced)}"
        return "sum of each batch's gradient, with no check"

    def _causes(
        self, window: Measurement, goal: Measurement, limit: float
    ) -> list[str]:
        meter = self._meter
        if not goal.is_finite:
            return [_NOT_FINITE]
        if meter.loss_scale > 1 and not window.is_finite:
            return [messages.overflow(meter.loss_scale)]
        if window.weight_error(goal) <= limit:
            errors = window.log_errors(goal)
            wrong = sorted(name for name in errors if errors[name] > limit)
            own, wanted = window.logs or {}, goal.logs or {}
            return [messages.other_log(x, own.get(x), wanted.get(x)) for x in wrong]
        if self._has_one_shape and meter.plain(self._whole).weight_error(goal) > limit:
            return [messages.unreplayable()]
        causes = self._causes_in_model(limit) or meter.causes
        if not (causes or self._has_one_shape):
            causes = [messages.network_reads_padding()]
        return list(dict.fromkeys(causes)) or [_NOTHING_FOUND]

    def _causes_in_model(self, limit: float) -> list[str]:
        strategy, step, route = self._strategy, self._meter.step, self._route
        if route is not None:
            if route.name == "slice":
                return _batch_norm_in(strategy.model, step.batch_norm_mode)
            is_joined = route.name != "sum" or route.is_checked
            return summed_causes(step, self._batches, limit, is_joined)
        if strategy.sliced:
            modes = ((x, slicing_of(x).batch_norm_mode) for x in strategy.sliced)
            return [cause for pair in modes for cause in _batch_norm_in(*pair)]
        model, faults = strategy.model, self._meter.causes
        if strategy.plugin is model:
            return [*_batch_norm_in(model), plugins.fault_or_limit(model)]
        if step.has_own_step:
            on_batches = messages.own_step_on_batches(model)
            return [*faults, *_batch_norm_in(model), on_batches]
        return faults + summed_causes(
            step, self._batches, limit, reduction=strategy.reduction
        )


def _batch_norm_in(layer: keras.Layer, mode: str | None = "batch") -> list[str]:
    norms = [] if mode == "frozen" else _layers.trained_norms(layer)
    is_cause = norms and not _layers.runs_exactly(mode, layer, norms)
    return [messages.batch_norm(norms)] if is_cause else []


def _strategy_of(model: Any) -> _Strategy:
    refuse_keras_2("model", model)
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}.")
    if not model.compiled or model.optimizer is None:
        raise ValueError(f"`model` must be compiled. Received: model={model!r}.")
    if isinstance(model, _wrapped.AccumulatingModel):
        inner = _wrapped.accumulation_of(model)
        return _Strategy(inner.model, inner.steering.steps, inner.settings)
    plain = functools.partial(_Strategy, model, settings=Settings())
    if plugins.is_plugin(model):
        return plain(plugins.steps_of(model), reduction="mean", plugin=model)
    if (training := training_of(model)).has_windows:
        return _Strategy(model, training.steps, training.planners.settings)
    for optimizer in optimizers.held_by(model):
        if window := window_of(optimizer):
            return plain(
                int(window.steps), reduction=window.reduction, plugin=window.plugin
            )
    layers = graph.all_layers(model)
    if sliced := tuple(layer for layer in layers if isinstance(layer, SlicedLayer)):
        return plain(1, sliced=sliced)
    for layer in layers:
        if isinstance(layer, AccumulatingBatchNormalization) or plugins.is_plugin(
            layer
        ):
            return plain(plugins.steps_of(layer), reduction="mean")
    raise ValueError(
        f"`model` doesn't accumulate. Received: model={model!r}. Pass the result of "
        "`get_accumulator`, or a model that is compiled with it."
    )


def _window(
    data: Any, class_weight: Any, batch_size: Any, strategy: _Strategy
) -> list[Any]:
    """The batches of one window, as `fit` would hand them to its step."""
    steps = strategy.steps
    if not compiled.holds_arrays(*data):
        if batch_size is not None:
            raise ValueError(
                "`batch_size` is only for arrays, as `x` makes its own batches. "
                f"Received: batch_size={batch_size!r}."
            )
        if not (
            batches := _first(
                compiled.data_adapter(*data, class_weight=class_weight), steps
            )
        ):
            raise ValueError("`x` must give a batch. Received: no batches.")
        return batches
    sizes = {x.shape[0] for x in keras.tree.flatten(data) if getattr(x, "shape", None)}
    if len(sizes) != 1 or not (count := min(sizes)):
        raise ValueError(
            "`x`, `y` and `sample_weight` must hold the same number of samples, and "
            f"at least one. Received: {sorted(sizes)}."
        )
    if batch_size is None:
        batch_size = math.ceil(count / steps)
    size = check_integer("batch_size", batch_size)
    adapter = compiled.data_adapter(*data, class_weight=class_weight, batch_size=count)
    (whole,) = _first(adapter, 1)
    return cut(whole, [min(size, count - start) for start in range(0, count, size)])


def _first(adapter: Any, count: int) -> list[Any]:
    batches = itertools.islice(getattr(adapter, backend.trainer.reader)(), count)
    return list(map(backend.buffers.keep, batches))
