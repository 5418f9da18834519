"""Tells which layers are alike, as the repeated blocks of a transformer are."""

import functools
import inspect
import math
from typing import Any

import keras
import numpy as np

from gradient_accumulator._keras.graph import Functional
from gradient_accumulator._keras.guards import private

_PLAIN = (bool, int, float, str, bytes, np.number, type(None))
# Keras's own objects of these classes don't change which operations a call runs.
_IDLE = (
    *(keras.Initializer, keras.Regularizer, keras.constraints.Constraint),
    keras.random.SeedGenerator,
)


def likeness(value: Any, outer: tuple[int, ...] = ()) -> object:
    """Equal for layers or operations that differ only in names and in weights' values.

    An object that this knows nothing about is like no other. `outer` has the ids of the
    values that hold this one, which it may refer back to.
    """
    if isinstance(value, _PLAIN):
        return type(value), value
    if id(value) in outer:
        return outer.index(id(value))
    of = functools.partial(likeness, outer=(*outer, id(value)))
    if isinstance(value, keras.Variable):
        # A single number that isn't trained may be a switch.
        is_switch = not value.trainable and math.prod(value.shape) == 1
        return (
            id(value)
            if is_switch
            else (tuple(value.shape), value.dtype, value.trainable)
        )
    if isinstance(value, list | tuple):
        return tuple(map(of, value))
    if isinstance(value, dict):
        return tuple((name, of(entry)) for name, entry in value.items())
    if isinstance(value, _IDLE) and type(value).__module__.startswith("keras."):
        return type(value)
    is_opaque = isinstance(value, Functional | keras.layers.TorchModuleWrapper)
    if is_opaque or not isinstance(value, keras.Operation):
        return id(value)
    own = {name: x for name, x in vars(value).items() if not _is_kept_by_keras(name)}
    if not isinstance(value, keras.Layer):
        return type(value), of(own)
    settings = value.trainable, value.dtype_policy.name, value.activity_regularizer
    code = getattr(inspect.unwrap(type(value).call), "__code__", None)
    if code is None or "name" in code.co_names:
        own["name"] = value.name
    return type(value), of(own), of(settings), of(private(value, "_layers"))


def _is_kept_by_keras(name: str) -> bool:
    # TensorFlow tracks attributes in the first kind, and a Sequential model has made
    # the graph from its layers.
    return name.startswith("_self_") or name == "_functional" or name in _of_any_layer()


@functools.cache
def _of_any_layer() -> frozenset[str]:
    return frozenset(vars(keras.Layer(name="blank")))
