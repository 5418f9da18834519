"""The model that the model strategy returns.

It is a second object over the original's `__dict__`, of a subclass of the
original's class. So it has the same variables, methods and files, whatever the
model is, and differs only in how it steps through data.
"""

import functools
import warnings
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import warn_of_assigning
from gradient_accumulator._keras import frames
from gradient_accumulator._keras.compiled import overrides
from gradient_accumulator._keras.copying import over_same_state
from gradient_accumulator._keras.saving import SavedState, is_saving_h5
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator.normalization import install
from gradient_accumulator.strategies import _views
from gradient_accumulator.strategies._contract import is_wrapped, refuse_accumulating
from gradient_accumulator.strategies.model._accumulation import Accumulation
from gradient_accumulator.strategies.model._bypass import (
    check_clone,
    refuse_stored_methods,
)
from gradient_accumulator.strategies.model._loop import EngineLoop
from gradient_accumulator.strategies.model._planners import Planners
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._steering import ASSIGNABLE
from gradient_accumulator.strategies.model._step import replicas_of

# The plain model keeps what these make, which must not keep a wrapped one alive.
_INFERENCE = ("make_predict_function", "make_generate_function")
REPORTED = (*ASSIGNABLE, "skipped_windows", "monitor")


def accumulation_of(wrapped: Any) -> Accumulation:
    accumulation: Accumulation = _views.own(wrapped).state
    return accumulation


class Reported:
    """An attribute of `Steering`, unless the model has one of that name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, wrapped: Any, owner: type | None = None) -> Any:
        if wrapped is None:
            return self
        return getattr(accumulation_of(wrapped).steering, self._name)


@keras.saving.register_keras_serializable(PACKAGE)
class AccumulatingModel(EngineLoop):
    train_function = _views.OwnFunction()
    test_function = _views.OwnFunction()
    history = _views.OwnHistory()

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name in REPORTED and name not in vars(self)
        is_ours = is_ours and isinstance(getattr(type(self), name, None), Reported)
        # The model's own methods set attributes of its own, whatever their names.
        is_ours = is_ours and frames.caller(1).frame.f_locals.get("self") is not self
        if is_ours and name in ASSIGNABLE:
            setattr(accumulation_of(self).steering, name, value)
            return
        if is_ours:
            warn_of_assigning(name, value, ASSIGNABLE)
        super().__setattr__(name, value)

    def reset_metrics(self) -> None:
        super().reset_metrics()
        # `train_on_batch` calls this too, and one window is too few to average.
        if frames.caller(1).name == "fit":
            accumulation_of(self).steering.monitor.reset_state()

    # The accumulation runs the plain model, so these are called only from outside.
    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        accumulation_of(self).bypass.refuse_outside_training()
        return super().train_step(*args, **kwargs)

    @backend.compiling.verbatim
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(*args, **kwargs)
        accumulation_of(self).bypass.watch(outputs, kwargs.get("training"))
        return outputs

    @backend.compiling.verbatim
    def stateless_call(self, /, *args: Any, **kwargs: Any) -> Any:
        results = super().stateless_call(*args, **kwargs)
        accumulation_of(self).bypass.watch(results[0], kwargs.get("training"))
        return results

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, keras.Optimizer):
                refuse_accumulating("optimizer", argument)
        return self.without_accumulation().compile(*args, **kwargs)

    def get_compile_config(self) -> Any:
        check_clone(self)
        return super().get_compile_config()

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.without_accumulation().compile_from_config(config)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        accumulation_of(self).before_fit()
        fit = functools.partial(super().fit, *args, **kwargs)
        watch = accumulation_of(self).bypass.watch_method
        return replicas_of(self).together(lambda: watch("fit", fit))

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        train = functools.partial(super().train_on_batch, *args, **kwargs)
        return accumulation_of(self).bypass.watch_method("train_on_batch", train)

    def _next_windows(self) -> tuple[int, float]:
        return accumulation_of(self).steering.next_windows()

    def _engine_planners(self) -> Planners:
        return accumulation_of(self).planners

    def make_train_function(self, force: bool = False) -> Any:
        accumulation = accumulation_of(self)
        is_new = force or self.train_function is None
        accumulation.bypass.on_accumulating()
        accumulation.refresh(is_new, for_training=True)
        if is_new:
            accumulation.bypass.refuse_own_maker("make_train_function", "train_step")
            self.train_function = self._step_function(accumulation.train)
        return self.train_function

    def make_test_function(self, force: bool = False) -> Any:
        accumulation = accumulation_of(self)
        is_new = force or self.test_function is None
        accumulation.refresh(is_new, for_training=False)
        if self._runs_tests():
            accumulation.bypass.refuse_own_maker("make_test_function", "test_step")
            self.test_function = self._step_function(accumulation.planners.test)
        else:
            accumulation.model.make_test_function(force)
            self.test_function = accumulation.model.test_function
        return self.test_function

    def _runs_tests(self) -> bool:
        # Only the validation of a `fit` has windows. Keras is quicker on one batch.
        is_needed = frames.running_fit() or accumulation_of(self).divides_tests
        is_refused = overrides(self.without_accumulation(), "make_test_function")
        return bool(is_needed or is_refused) and super()._runs_tests()

    def without_accumulation(self) -> keras.Model:
        return accumulation_of(self).model

    @property
    def accumulation_state(self) -> SavedState | None:
        """Saved beside the weights, if there is anything to save."""
        accumulation = accumulation_of(self)
        is_needed = accumulation.is_loading or accumulation.has_state
        return accumulation.saved if is_needed else None

    # Keras calls these two before it reads `accumulation_state`, which must then exist.
    def save_own_variables(self, store: Any) -> None:
        self._saved_state(is_loading=False)
        super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        self._saved_state(is_loading=True)
        super().load_own_variables(store)

    def _saved_state(self, is_loading: bool) -> SavedState | None:
        """Builds the state ahead of saving or loading, and returns it."""
        accumulation = accumulation_of(self)
        accumulation.build_state()
        accumulation.is_loading = is_loading
        return self.accumulation_state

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
        settings = accumulation_of(self).settings.get_config()
        return {"model": _views.plain_config(self), "settings": settings}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        # The settings come first, so that plugins can register their layers.
        settings = Settings.from_config(config["settings"])
        model = keras.saving.deserialize_keras_object(config["model"], custom_objects)
        return wrap(plain(model), settings)


@functools.cache
def wrapped_class(base: type) -> type:
    members = {name: Reported(name) for name in REPORTED if not hasattr(base, name)}
    return _views.view_class(AccumulatingModel, base, members, _INFERENCE)


def bind(wrapped: Any, model: keras.Model, settings: Settings) -> None:
    """Makes `wrapped`, which shares the `__dict__` of `model`, accumulate."""
    _views.bind(wrapped, model, Accumulation(model, settings))


def plain(model: keras.Model) -> keras.Model:
    is_view = isinstance(model, AccumulatingModel)
    return model.without_accumulation() if is_view else model


def wrap(model: keras.Model, settings: Settings) -> Any:
    base: type = type(model)
    wrapped = over_same_state(wrapped_class(base), model)
    bind(wrapped, model, settings)
    return wrapped


def accumulate(model: keras.Model, settings: Settings) -> keras.Model:
    model = plain(model)
    if is_wrapped(model):
        raise ValueError(
            f"`target` is sliced already. Received: target={model!r}. Pass the plain "
            "model, with `micro_batch_size`; `unwrap` gives it."
        )
    if model.compiled and model.optimizer is not None:
        refuse_accumulating("target", model.optimizer)
    refuse_stored_methods(model)
    if settings.normalization:
        steps = settings.schedule.at(0)
        model, settings.normalization = install(model, settings.normalization, steps)
    return wrap(model, settings)
