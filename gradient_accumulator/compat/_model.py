"""The model wrapper of 0.5.2, which accumulates from its constructor on."""

import functools
import inspect
from typing import Any

import keras

from gradient_accumulator._checks import check_flag, check_steps
from gradient_accumulator._keras.copying import over_same_state
from gradient_accumulator._keras.graph import Functional, describes_graph
from gradient_accumulator._keras.saving import save_as
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator.clippers import get_clipper
from gradient_accumulator.strategies import _views
from gradient_accumulator.strategies.model import _wrapped
from gradient_accumulator.strategies.model._settings import Settings

_ARGUMENTS = ("accum_steps", "mixed_precision", "use_agc", "clip_factor", "eps")


@keras.saving.register_keras_serializable(PACKAGE)
class GradientAccumulateModel(keras.Model):
    """The model strategy as a class. Pass ``inputs`` and ``outputs``, or subclass it.

    Keras's batch norm is exact, as under that strategy's default ``normalization``.

    Args:
        accum_steps: Batches per update.
        mixed_precision: Has no effect, as loss scaling follows the optimizer.
        use_agc: Whether to use the ``adaptive`` clipper.
        clip_factor: That clipper's option.
        eps: That clipper's option.
        experimental_distributed_support: Has no effect, as distribution always works.
        *args: As for ``keras.Model``.
        **kwargs: As for ``keras.Model``.
    """

    # An object's class can change only to one that has the same slots.
    __slots__ = _views.SLOTS

    def __init__(
        self,
        accum_steps: int = 1,
        mixed_precision: bool = False,
        use_agc: bool = False,
        clip_factor: float = 0.01,
        eps: float = 1e-3,
        experimental_distributed_support: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        steps = check_steps(accum_steps, "accum_steps")
        check_flag("mixed_precision", mixed_precision)
        check_flag("experimental_distributed_support", experimental_distributed_support)
        clipper = get_clipper("adaptive", clip_factor=clip_factor, eps=eps)
        settings = Settings(
            steps, clipper=clipper if check_flag("use_agc", use_agc) else None
        )
        own_class: type = type(self)
        if describes_graph(args, kwargs):
            # Keras would make this class, and so every subclass, Functional for good.
            own_class = _as_graph(own_class)
            _become(self, own_class)
        super().__init__(*args, **kwargs)
        values = (steps, mixed_precision, use_agc, clip_factor, eps)
        self.__dict__.update(zip(_ARGUMENTS, values, strict=True))
        is_direct = own_class is _as_graph(GradientAccumulateModel)
        plain = over_same_state(Functional if is_direct else own_class, self)
        _wrapped.bind(self, plain, settings)
        _become(self, _Graph if is_direct else _wrapped.wrapped_class(own_class))

    @property
    def accum_steps(self) -> int:
        """Batches per update. A new value holds from the next window."""
        is_wrapped = isinstance(self, _wrapped.AccumulatingModel)
        return int(
            _wrapped.accumulation_of(self).steering.steps
            if is_wrapped
            else vars(self)["accum_steps"]
        )

    @accum_steps.setter
    def accum_steps(self, steps: int) -> None:
        _wrapped.accumulation_of(self).steering.steps = check_steps(
            steps, "accum_steps"
        )

    def reinit_grad_accum(self) -> None:
        """Drops the open window. No longer needed after freezing layers."""
        _wrapped.accumulation_of(self).reset("`reinit_grad_accum` was called")

    def get_config(self) -> dict[str, Any]:
        # A subclass may have fixed some of the arguments, and can't take those.
        taken = inspect.signature(type(self).__init__).parameters
        arguments = {name: getattr(self, name) for name in _ARGUMENTS if name in taken}
        return {**super().get_config(), **arguments}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        if "arguments" in config and "settings" in config:
            return _Graph.from_config(config, custom_objects)
        return super().from_config(config, custom_objects)


@keras.saving.register_keras_serializable(PACKAGE, "GradientAccumulateGraph")
class _Graph(_wrapped.AccumulatingModel, GradientAccumulateModel, Functional):
    """One made from `inputs` and `outputs`, which unwraps to a plain Keras model."""

    def get_config(self) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in _ARGUMENTS}
        return {**self._config_with_settings(), "arguments": arguments}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        loaded = _wrapped.accumulation_of(super().from_config(config, custom_objects))
        model = over_same_state(cls, loaded.model)
        _views.bind(model, loaded.model, loaded)
        vars(model).update(config["arguments"])
        return model


for _name in _wrapped.REPORTED:
    setattr(_Graph, _name, _wrapped.Reported(_name))
_Graph.__name__ = GradientAccumulateModel.__name__
# An `.h5` file names the class without its package.
keras.saving.get_custom_objects().setdefault(_Graph.__name__, GradientAccumulateModel)


@functools.cache
def _as_graph(cls: type) -> type:
    if issubclass(cls, Functional):
        return cls
    graph = type(cls.__name__, (cls, Functional), {"__module__": cls.__module__})
    save_as(graph, cls)
    return graph


def _become(model: keras.Model, cls: type) -> None:
    object.__setattr__(model, "__class__", cls)
