"""Compares one window with the large batch, on the user's own model and data."""

import functools
import itertools
import math
import warnings
from typing import Any, NamedTuple

import keras
import optree

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import InexactWarning, check_integer, refuse_keras_2
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.dry_run import DryRun, dry_run
from gradient_accumulator._engine.window import are_streams, can_join, cut, join
from gradient_accumulator._keras import call_with, compiled, graph, optimizers, random
from gradient_accumulator.normalization import AccumulatingBatchNormalization, _layers
from gradient_accumulator.strategies._sliced_layer import SlicedLayer, slicing_of
from gradient_accumulator.strategies.model import _wrapped
from gradient_accumulator.strategies.model._choice import Choice
from gradient_accumulator.strategies.model._devices import first_round
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._step import ModelStep, replicas_of
from gradient_accumulator.testing import _verify_plugins as plugins
from gradient_accumulator.testing._report import Report, loss_scale
from gradient_accumulator.testing._verify_steps import StepMeter, window_of
from gradient_accumulator.testing._verify_sums import SumMeter


class _Strategy(NamedTuple):
    """How the model's strategy trains a window."""

    model: keras.Model
    steps: int
    settings: Settings
    size: int | None = None
    # How an optimizer that sees only gradients combines them.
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

    It compares the gradient of every update that the step makes, through any optimizer,
    and all other state that the step changes. Random layers, and a GPU's
    TensorFloat-32, are switched off for both runs. The model, its optimizers and the
    random state are left as they were.

    Args:
        model: A compiled model, under any strategy.
        x: Whatever ``fit`` takes. Arrays make one window; of a dataset, a loader or a
            generator, the first ``steps`` batches do. That must fit in memory as one
            batch.
        y: Targets.
        batch_size: For arrays, the size of the batches that make the window. By default
            the data is divided into ``steps`` batches.
        sample_weight: As for ``fit``.
        class_weight: As for ``fit``.

    Returns:
        A report. ``exact`` says whether the two agree to within rounding, ``error``
        is their relative distance, and ``causes`` lists what is at fault, each
        with its remedy.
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
        return _Comparison(strategy, batches).run()


class _Comparison:
    """Runs the window in the way that training would choose."""

    def __init__(self, strategy: _Strategy, batches: list[Any]) -> None:
        self._strategy, self._batches, self._whole = strategy, batches, join(batches)
        model = strategy.model
        if backend.trainer.builds_ahead and compiled.overrides(model, "call"):
            compiled.build_for(model, self._whole)
        self._step = ModelStep(model, strategy.settings, True, True, loss_scale(model))
        self._told: list[str] = []
        self._choice = Choice(self._step, self._told.append, lambda message: None)
        self._steps = StepMeter(self._step, self._choice.findings)
        self._found: DryRun | None = None

    def run(self) -> Report:
        strategy, step = self._strategy, self._step
        if strategy.sliced:
            inexact = [
                x for x in strategy.sliced if slicing_of(x).batch_norm_mode == "batch"
            ]
            self._blame_batch_norm(inexact)
            return self._steps.compare(self._whole, [self._whole], None)
        if strategy.reduction is None:
            size = strategy.size and strategy.size * step.replicas.width
            return self._choice.run(self, self._batches, size)
        if strategy.plugin is strategy.model:
            self._blame_batch_norm([strategy.model])
            self._steps.causes.append(plugins.fault_or_limit(strategy.model))
            return self._steps.compare(self._whole, self._batches, None)
        if step.has_own_step and step.replicas.total == 1:
            self._blame_batch_norm([strategy.model])
            self._steps.causes.append(messages.own_step_on_batches(strategy.model))
            return self._steps.compare(self._whole, self._batches, None)
        return self.summed(self.dry_run(), 0)

    def _blame_batch_norm(self, layers: list[keras.Layer]) -> None:
        if norms := [norm for layer in layers for norm in _layers.trained_norms(layer)]:
            self._steps.causes.append(messages.batch_norm(norms))

    def sliced(self, batch: Any, size: int | None, budget: float) -> Report:
        return self._steps.compare(batch, [batch], size, budget)

    def has_changed(self) -> bool:
        return False

    def dry_run(self) -> DryRun:
        step = self._step
        if self._found is None:
            first = first_round(step, self._batches, self._strategy.size)
            self._found = call_with(random.no_randomness(), dry_run, step, first)
        return self._found

    def summed(self, found: DryRun | None, budget: float) -> Report:
        assert found is not None
        meter = SumMeter(self._step, found, budget, self._told)
        how = self._strategy.size, self._strategy.reduction, self._strategy.plugin
        given = self._whole, self._batches, *how
        return call_with(random.no_randomness(), meter.compare, *given)


def _strategy_of(model: Any) -> _Strategy:
    refuse_keras_2("model", model)
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}.")
    if not model.compiled or model.optimizer is None:
        raise ValueError(f"`model` must be compiled. Received: model={model!r}.")
    if isinstance(model, _wrapped.AccumulatingModel):
        known = _wrapped.accumulation_of(model)
        steps, size = known.steering.steps, known.settings.size
        return _Strategy(known.model, steps, known.settings, size)
    plain = functools.partial(_Strategy, model, settings=Settings(coupled_loss=False))
    if plugins.is_plugin(model):
        return plain(plugins.steps_of(model), reduction="mean", plugin=model)
    for optimizer in optimizers.held_by(model):
        if window := window_of(optimizer):
            return plain(window.steps, reduction=window.reduction, plugin=window.plugin)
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
    has_own_step = compiled.overrides(strategy.model, "train_step")
    if not compiled.holds_arrays(*data):
        if batch_size is not None:
            raise ValueError(
                "`batch_size` is only for arrays, as `x` makes its own batches. "
                f"Received: batch_size={batch_size!r}."
            )
        batches = _first(compiled.data_adapter(*data, class_weight=class_weight), steps)
        if not batches or not can_join(batches, has_own_step and are_streams(batches)):
            shapes = [[tuple(a.shape) for a in optree.tree_leaves(x)] for x in batches]
            raise ValueError(
                "`x` must give batches that can be joined to one large batch. "
                f"Received: batches with the shapes {shapes}. Pad them to one shape, "
                "with a row for each sample in every array."
            )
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
