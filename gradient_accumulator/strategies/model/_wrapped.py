"""The model that the model strategy returns.

It is a second object over the original's `__dict__`, of a subclass of the
original's class. So it has the same variables, methods and files, whatever the
model is, and differs only in how it steps through data.
"""

import functools
import warnings
import weakref
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._keras.compiled import overrides
from gradient_accumulator._keras.saving import SavedState, is_saving_h5, portable
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator.normalization import convert
from gradient_accumulator.strategies._contract import refuse_accumulating
from gradient_accumulator.strategies._views import over_same_state, view_class
from gradient_accumulator.strategies.model._accumulation import Accumulation
from gradient_accumulator.strategies.model._settings import Settings


def accumulation_of(wrapped: Any) -> Accumulation:
    found: Accumulation = vars(wrapped)["_accumulations"][wrapped]
    return found


class _OwnFunction:
    """A step function that the wrapped model doesn't share with the original."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapped: Any, owner: type | None = None) -> Any:
        return wrapped and accumulation_of(wrapped).functions.get(self._name)

    def __set__(self, wrapped: Any, function: Any) -> None:
        accumulation_of(wrapped).functions[self._name] = function


class _Reported:
    """An attribute of the accumulation, unless the model has one of that name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, wrapped: Any, owner: type | None = None) -> Any:
        return wrapped and getattr(accumulation_of(wrapped), self._name)


@keras.saving.register_keras_serializable(PACKAGE)
class AccumulatingModel(backend.trainer.loop):  # type: ignore[name-defined]
    train_function = _OwnFunction()
    test_function = _OwnFunction()

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, keras.Optimizer):
                refuse_accumulating("optimizer", argument)
        return self.without_accumulation().compile(*args, **kwargs)

    def get_compile_config(self) -> Any:
        return portable(super().get_compile_config())

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.without_accumulation().compile_from_config(config)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        accumulation_of(self).before_fit()
        return super().fit(*args, **kwargs)

    def _steps_per_update(self) -> int:
        return accumulation_of(self).steps

    def _micro_batch_size(self) -> int | None:
        return accumulation_of(self).micro_batch_size

    def _runs_tests(self) -> bool:
        # Keras runs a step of the user's on each replica, which is what that expects.
        return backend.replicas(self).total == 1 or not overrides(self, "test_step")

    def make_train_function(self, force: bool = False) -> Any:
        accumulation = accumulation_of(self)
        accumulation.refresh(force, for_training=True)
        if self.train_function is None:
            self.train_function = self._step_function(accumulation.train)
        return self.train_function

    def make_test_function(self, force: bool = False) -> Any:
        accumulation = accumulation_of(self)
        accumulation.refresh(force, for_training=False)
        if not self._runs_tests():
            return super().make_test_function(force)
        if self.test_function is None:
            self.test_function = self._step_function(accumulation.test)
        return self.test_function

    def without_accumulation(self) -> keras.Model:
        return accumulation_of(self).model

    @property
    def accumulation_state(self) -> SavedState | None:
        """Saved beside the weights, if there is anything to save."""
        accumulation = accumulation_of(self)
        return accumulation.saved if accumulation.has_state else None

    # Keras calls these two before it reads `accumulation_state`, which must then exist.
    def save_own_variables(self, store: Any) -> None:
        accumulation_of(self).build_state()
        super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        accumulation_of(self).build_state()
        super().load_own_variables(store)

    def _checkpointed(self) -> Any:
        """Builds the state, and returns it for TensorFlow to save or restore."""
        accumulation_of(self).build_state()
        return self.accumulation_state and self.accumulation_state.trackable

    def get_config(self) -> dict[str, Any]:
        if not is_saving_h5():
            return self._config_with_settings()
        # That format names only the class, so it will load as the plain model.
        warnings.warn(
            "An `.h5` file doesn't keep the accumulation settings. Save as `.keras`, "
            "or wrap the loaded model again.",
            stacklevel=2,
        )
        return dict(self.without_accumulation().get_config())

    def _config_with_settings(self) -> dict[str, Any]:
        accumulation = accumulation_of(self)
        model = keras.saving.serialize_keras_object(accumulation.model)
        # Keras saves that beside this config, where `compile=False` can leave it out.
        model.pop("compile_config", None)
        return {"model": model, "settings": accumulation.settings.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        # The settings come first, so that plugins can register their layers.
        settings = Settings(**config["settings"])
        model = keras.saving.deserialize_keras_object(config["model"], custom_objects)
        return wrap(plain(model), settings)


@functools.cache
def wrapped_class(base: type) -> type:
    reported = ("steps", "micro_batch_size", "skipped_windows", "clipper")
    members = {name: _Reported(name) for name in reported if not hasattr(base, name)}
    return view_class(AccumulatingModel, base, members)


def bind(wrapped: Any, model: keras.Model, settings: Settings) -> None:
    """Makes `wrapped`, which shares the `__dict__` of `model`, accumulate."""
    accumulation = Accumulation(model, settings)
    # Several wrapped models may share one `__dict__`, and each has its own entry.
    entries = vars(model).setdefault("_accumulations", weakref.WeakKeyDictionary())
    entries[wrapped] = accumulation


def plain(model: keras.Model) -> keras.Model:
    is_wrapped = isinstance(model, AccumulatingModel)
    return model.without_accumulation() if is_wrapped else model


def wrap(model: keras.Model, settings: Settings) -> Any:
    base: type = type(model)
    wrapped = over_same_state(wrapped_class(base), model)
    bind(wrapped, model, settings)
    return wrapped


def accumulate(model: keras.Model, settings: Settings) -> keras.Model:
    model = plain(model)
    if hasattr(type(model), "without_accumulation"):
        raise ValueError(
            f"`target` is sliced already. Received: target={model!r}. Pass the plain "
            "model, with `micro_batch_size`; `unwrap` gives it."
        )
    if model.compiled and model.optimizer is not None:
        refuse_accumulating("target", model.optimizer)
    if settings.normalization and not settings.batch_norm_mode:
        model = convert(model, settings.normalization, settings.steps)
    return wrap(model, settings)
