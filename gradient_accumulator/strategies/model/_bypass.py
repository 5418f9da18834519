"""Tells when a wrapped model is trained in a way that passes by its accumulation."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import Warner
from gradient_accumulator._keras import call_with, compiled, frames, graph, loop
from gradient_accumulator.strategies import _views
from gradient_accumulator.strategies.model._settings import Settings

_WAYS_TO_TRAIN = ("fit", "train_on_batch")


class Bypass:
    """Watches the calls of one wrapped model that its own windows don't make."""

    def __init__(self, model: keras.Model, settings: Settings, warn: Warner) -> None:
        self._model, self._settings, self._warn = model, settings, warn
        self._is_watching = True
        # Whether the method in `watch_method` has accumulated, or been warned of.
        self._is_accounted_for = False

    def watch(self, outputs: Any, training: Any) -> None:
        """Warns if the caller trains the model through these outputs."""
        # A gradient is taken for other reasons too, such as a saliency map.
        if self._is_watching and (training is True or frames.running_step()):
            for output in keras.tree.flatten(outputs):
                backend.gradients.on_gradient(output, self.warn_of_outside_training)

    @backend.compiling.verbatim
    def warn_of_outside_training(self) -> None:
        if self._is_watching and self._model.trainable_variables:
            self._warn(
                f"{self._model.name!r} accumulates only in its own `fit` and "
                "`train_on_batch`, and here another model or a loop trains it. Pass "
                'the outer model to `get_accumulator("model", ...)`; in a loop, use '
                'the "layer" strategy with `micro_batch_size`. If it needs no '
                "accumulation here, call `unwrap(model)`."
            )
            self._is_watching = False

    def warn_of_own_maker(self, maker: str, step: str) -> None:
        """Warns if the model overrides `maker`, which the strategy never calls."""
        if compiled.overrides(self._model, maker):
            self._warn(
                f"`{type(self._model).__name__}.{maker}` is not called, as the model "
                f"strategy makes that function itself. Move your code to `{step}`."
            )

    def on_accumulating(self) -> None:
        """Learns that the model is about to train in its own windows."""
        self._is_accounted_for = True

    def watch_method(self, name: str, train: Callable[[], Any]) -> Any:
        """Runs a method that trains. A subclass's may fit a part, or be a loop."""
        model = self._model
        if not compiled.overrides(model, name):
            return train()
        owner = f"`{type(model).__name__}.{name}`"

        def on_other_model(other: keras.Model) -> None:
            own = set(map(id, model.trainable_variables))
            if not own.isdisjoint(map(id, other.trainable_variables)):
                self._warn(
                    f"{owner} trains {other.name!r}, which doesn't accumulate. Wrap "
                    "that model in place of the outer one."
                )
                self._is_accounted_for = True

        self._is_accounted_for = False
        result = call_with([loop.on_plain_training(on_other_model)], train)
        if self._is_watching and not self._is_accounted_for:
            self._warn(
                f"{owner} never called `super().{name}`, and didn't accumulate. Wrap "
                'the model that it trains; for a loop, use the "layer" strategy with '
                "`micro_batch_size`."
            )
        return result

    @contextlib.contextmanager
    def ignored(self) -> Iterator[None]:
        """For the model's own windows, in which a loss may call the wrapped model."""
        before, self._is_watching = self._is_watching, False
        try:
            yield
        finally:
            self._is_watching = before

    def cover_inner_models(self) -> None:
        """This model's windows serve the wrapped ones inside it, with its options."""
        own = self._settings.training_options()
        for layer in graph.all_layers(self._model):
            state: Any = _views.own(layer).state if _views.is_view(layer) else None
            if (inner := getattr(state, "bypass", self)) is self:
                continue
            inner._is_watching = False  # noqa: SLF001
            lost = [f"`{x}`" for x in state.settings.training_options() if x not in own]
            if lost and layer.trainable_variables:
                self._warn(
                    f"{layer.name!r} is trained as a part of {self._model.name!r}, so "
                    f"its {' and '.join(lost)} can have no effect. Give such options "
                    "to the outer model."
                )


def warn_of_stored_methods(model: keras.Model) -> None:
    """A method that is stored in an attribute stays bound to the plain model."""
    for name, value in vars(model).items():
        method = value.func if isinstance(value, functools.partial) else value
        is_bound = inspect.ismethod(method) and method.__self__ is model
        if name in _WAYS_TO_TRAIN or (is_bound and method.__name__ in _WAYS_TO_TRAIN):
            Warner()(
                f"The attribute `{name}` of {model.name!r} was set before wrapping, so "
                "calling it trains the plain model. Set it on the wrapped model, or "
                "define it as a method of the class."
            )


def warn_of_clone(model: keras.Model) -> None:
    """Warns if `clone_model` is compiling a plain copy of the model."""
    # It copies a subclassed model by serializing it, which keeps the settings.
    if (
        next(frames.callers("clone_model", "serialize_keras_object"), "")
        != "clone_model"
    ):
        return
    cause = f"`clone_model` gives a copy of {model.name!r} that doesn't accumulate"
    owners = (fit.get("self") for fit in frames.running("fit") if fit.is_keras)
    if estimator := next((x for x in owners if not isinstance(x, keras.Model)), None):
        Warner()(
            f"{cause}, and `{type(estimator).__name__}` trains that. As its `model`, "
            "pass a function `(X, y)` that returns the wrapped model, compiled."
        )
    else:
        warnings.warn(
            f"{cause}. To train it, wrap it again. If a plain copy is what you need, "
            "clone `unwrap(model)`.",
            stacklevel=2,
        )
