"""Refuses any way to train a wrapped model that passes by its accumulation."""

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._checks import Warner
from gradient_accumulator._keras import (
    call_with,
    compiled,
    frames,
    graph,
    loop,
    optimizers,
)
from gradient_accumulator._kernel import Variable
from gradient_accumulator.strategies import _views
from gradient_accumulator.strategies.model._settings import Settings

_WAYS_TO_TRAIN = ("fit", "train_on_batch")


class Bypass:
    """Watches the calls of one wrapped model that its own windows don't make."""

    def __init__(self, model: keras.Model, settings: Settings, warn: Warner) -> None:
        self._model, self._settings, self._warn = model, settings, warn
        self._is_watching = True
        # Whether the method in `watch_method` has accumulated.
        self._has_accumulated = False
        self._guarded: weakref.WeakSet[Any] = weakref.WeakSet()

    def watch(self, outputs: Any, training: Any) -> None:
        """Raises, now or before an update, if the caller trains through the outputs."""
        if not self._is_watching:
            return
        step = frames.running_step()
        held = optimizers.held_by(step[0]) if step else []
        # A gradient is taken for other reasons too, such as a saliency map.
        if not (held or training is True):
            return
        if any(getattr(optimizer, "accumulates", False) for optimizer in held):
            return
        # In inference mode, the model may be a teacher that the step never updates.
        guard = functools.partial(self._guard, held)
        for output in keras.tree.flatten(outputs):
            notify = self.refuse_outside_training if training is True else guard
            backend.gradients.on_gradient(output, notify)

    def _guard(self, held: list[Any]) -> None:
        for optimizer in held:
            if optimizer not in self._guarded:
                self._guarded.add(optimizer)
                check = functools.partial(self._check_update, optimizer)
                optimizers.check_each_update(optimizer, check)

    @backend.compiling.verbatim
    def _check_update(
        self, optimizer: Any, gradients: Grads, variables: list[Variable]
    ) -> None:
        identity = backend.gradients.identity
        own = set(map(identity, self._model.trainable_variables))
        pairs = zip(gradients, variables, strict=False)
        is_trained = any(g is not None and identity(v) in own for g, v in pairs)
        if is_trained and self._is_watching:
            self._guarded.discard(optimizer)
            self.refuse_outside_training()

    @backend.compiling.verbatim
    def refuse_outside_training(self) -> None:
        if self._is_watching and self._model.trainable_variables:
            loop.put_state_back()
            # AutoGraph would give a subclass of this error another class.
            raise ValueError(
                f"{self._model.name!r} accumulates only in its own `fit` and "
                "`train_on_batch`, and here another model or a loop trains it. Pass "
                'the outer model to `get_accumulator("model", ...)`; in a loop, use '
                'the "layer" strategy with `micro_batch_size`. If it needs no '
                "accumulation here, call `unwrap(model)`."
            )

    def refuse_own_maker(self, maker: str, step: str) -> None:
        """Raises if the model overrides `maker`, which the strategy never calls."""
        if compiled.overrides(self._model, maker):
            raise ValueError(
                f"`{type(self._model).__name__}.{maker}` would not be called, as "
                f"accumulation makes that function itself. Move your code to `{step}`."
            )

    def on_accumulating(self) -> None:
        """Learns that the model is about to train in its own windows."""
        self._has_accumulated = True

    def watch_method(self, name: str, train: Callable[[], Any]) -> Any:
        """Runs a method that trains. A subclass's may fit a part, or be a loop."""
        model = self._model
        if not compiled.overrides(model, name):
            return train()
        owner = f"`{type(model).__name__}.{name}`"

        def on_other_model(other: keras.Model) -> None:
            own = set(map(id, model.trainable_variables))
            if not own.isdisjoint(map(id, other.trainable_variables)):
                raise ValueError(
                    f"{owner} trains {other.name!r}, which doesn't accumulate. Pass "
                    "that model to `get_accumulator`, in place of the outer one."
                )

        self._has_accumulated = False
        result = call_with([loop.on_plain_training(on_other_model)], train)
        if self._is_watching and not self._has_accumulated:
            raise ValueError(
                f"{owner} never called `super().{name}`, and didn't accumulate. Pass "
                "the model that it trains to `get_accumulator`, in place of the outer "
                'one; for a loop, use the "layer" strategy with `micro_batch_size`.'
            )
        return result

    @contextlib.contextmanager
    def ignored(self, inner_ones: Sequence["Bypass"] = ()) -> Iterator[None]:
        """For the model's own windows, in which a loss may call the wrapped model."""
        before, self._is_watching = self._is_watching, False
        try:
            with contextlib.ExitStack() as stack:
                for inner in inner_ones:
                    stack.enter_context(inner.ignored())
                yield
        finally:
            self._is_watching = before

    def inner_ones(self) -> list["Bypass"]:
        """Those of the wrapped models inside, which this one's windows serve."""
        own, inner_ones = self._settings.training_options(), []
        for layer in graph.all_layers(self._model):
            state: Any = _views.own(layer).state if _views.is_view(layer) else None
            if (inner := getattr(state, "bypass", self)) is self:
                continue
            inner_ones.append(inner)
            lost = [f"`{x}`" for x in state.settings.training_options() if x not in own]
            if lost and layer.trainable_variables:
                self._warn(
                    f"{layer.name!r} is trained as a part of {self._model.name!r}, so "
                    f"its {' and '.join(lost)} can have no effect. Give such options "
                    "to the outer model."
                )
        return inner_ones


def refuse_stored_methods(model: keras.Model) -> None:
    """A method that is stored in an attribute stays bound to the plain model."""
    for name, value in vars(model).items():
        method = value.func if isinstance(value, functools.partial) else value
        is_bound = inspect.ismethod(method) and method.__self__ is model
        if name in _WAYS_TO_TRAIN or (is_bound and method.__name__ in _WAYS_TO_TRAIN):
            raise ValueError(
                f"The attribute `{name}` of `target` would go on training the plain "
                f"model. Received: target={model!r}. Set it on the model that "
                "`get_accumulator` returns, or define it as a method of the class."
            )


def check_clone(model: keras.Model) -> None:
    """Steps in if `clone_model` is compiling a plain copy of the model."""
    # It copies a subclassed model by serializing it, which keeps the settings.
    if (
        next(frames.callers("clone_model", "serialize_keras_object"), "")
        != "clone_model"
    ):
        return
    cause = f"`clone_model` gives a copy of {model.name!r} that doesn't accumulate"
    owners = (fit.get("self") for fit in frames.running("fit") if fit.is_keras)
    if estimator := next((x for x in owners if not isinstance(x, keras.Model)), None):
        raise ValueError(
            f"{cause}, and `{type(estimator).__name__}` would train that. As its "
            "`model`, pass a function `(X, y)` that returns the result of "
            "`get_accumulator`, compiled."
        )
    warnings.warn(
        f"{cause}. To train it, wrap it again. If a plain copy is what you need, "
        "clone `unwrap(model)`.",
        stacklevel=2,
    )
