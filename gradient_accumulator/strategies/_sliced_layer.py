"""The layer that the layer strategy returns, given `micro_batch_size`."""

import functools
from typing import Any, NamedTuple

import keras

from gradient_accumulator._checks import Warner
from gradient_accumulator._engine.slicing.slicer import Findings, Slicer, switched_off
from gradient_accumulator._keras import batch_norm, calls, compiled, graph
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator.strategies._views import over_same_state, view_class

_STEP_FUNCTIONS = ("train_function", "test_function", "predict_function")


class _Slicing(NamedTuple):
    network: keras.Layer
    size: int
    batch_norm_mode: str
    findings: Findings
    warn: Warner
    # For each of Keras's step functions, the `compile` that it is from, and itself.
    functions: dict[str, tuple[Any, Any]]


class _OwnFunction:
    """A step function of a sliced model, which the plain model must not share."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        origin, function = slicing_of(model).functions.get(self._name, (None, None))
        return function if origin is _last_compile(model) else None

    def __set__(self, model: Any, function: Any) -> None:
        slicing_of(model).functions[self._name] = _last_compile(model), function
        if function is None:
            vars(model)[self._name] = None


def _last_compile(model: keras.Model) -> Any:
    return compiled.loss_tracker(model) if model.compiled else None


def slicing_of(layer: Any) -> _Slicing:
    found: _Slicing = object.__getattribute__(layer, "_slicing")
    return found


@keras.saving.register_keras_serializable(PACKAGE)
class SlicedLayer:
    _slicing: _Slicing

    @property
    def micro_batch_size(self) -> int:
        return self._slicing.size

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        network, size, mode, findings, warn, _ = self._slicing
        call = super().call  # type: ignore[misc]
        if calls.infers_shapes(args, kwargs) or self._is_watched():
            return call(*args, **kwargs)
        slicer = Slicer(None if switched_off.get() else size, mode, findings, warn)
        return slicer.run(slicer.call, network, call, (args, kwargs))

    def _is_watched(self) -> bool:
        """Whether the model strategy is seeing to this network's batch norm itself."""
        inside = graph.all_layers(self) if batch_norm.is_hooked() else ()
        return any(isinstance(x, keras.layers.BatchNormalization) for x in inside)

    def without_accumulation(self) -> keras.Layer:
        return self._slicing.network

    def get_config(self) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self._slicing.network)
        # Keras saves that beside this config, where `compile=False` can leave it out.
        network.pop("compile_config", None)
        return {
            "network": network,
            "micro_batch_size": self._slicing.size,
            "normalization": self._slicing.batch_norm_mode,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        network = keras.saving.deserialize_keras_object(
            config["network"], custom_objects
        )
        return sliced(network, config["micro_batch_size"], config["normalization"])

    def __reduce__(self) -> Any:
        # The class is made at run time, so a pickle can't name it.
        return sliced, self._slicing[:3]


@functools.cache
def _sliced_class(base: type) -> type:
    # A slot is the one place for an attribute that the network doesn't share.
    members: dict[str, Any] = {"__slots__": ("_slicing",)}
    # Keras reads from the signature of `call` whether to pass `training` and masks.
    members["call"] = functools.wraps(base.call)(  # type: ignore[attr-defined]
        lambda self, /, *args, **kwargs: SlicedLayer.call(self, *args, **kwargs)
    )
    if issubclass(base, keras.Model):
        members |= {name: _OwnFunction(name) for name in _STEP_FUNCTIONS}
    return view_class(SlicedLayer, base, members)


def sliced(network: keras.Layer, size: int, batch_norm_mode: str) -> keras.Layer:
    base: type = type(network)
    layer = over_same_state(_sliced_class(base), network)
    slicing = _Slicing(network, size, batch_norm_mode, {}, Warner(), {})
    object.__setattr__(layer, "_slicing", slicing)
    return layer
