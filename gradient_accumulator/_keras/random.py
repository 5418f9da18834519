"""Finds the state behind Keras's random numbers, and switches them off."""

from typing import Any

import keras
from keras import ops

from gradient_accumulator._keras.graph import all_layers
from gradient_accumulator._keras.guards import imported, private
from gradient_accumulator._keras.patching import Hook
from gradient_accumulator._keras.variables import get_global
from gradient_accumulator._kernel import Tensor, Variable


def seed_states(model: keras.Model) -> list[Variable]:
    """The variables behind the model's random numbers, and Keras's global one."""
    generators = [g for x in all_layers(model) for g in private(x, "_seed_generators")]
    generators.append(get_global("global_seed_generator"))
    return [generator.state for generator in generators if generator is not None]


def no_randomness() -> list[Hook]:
    """Replaces the draws of `keras.random` by constants, whatever the batch."""
    module = imported("backend:random")
    return [
        Hook(module, "dropout", lambda _, inputs, *args, **kwargs: inputs),
        Hook(module, "normal", _normal),
        Hook(module, "truncated_normal", _normal),
        Hook(module, "uniform", _uniform),
        Hook(module, "randint", _integers),
    ]


def _filled(shape: Any, value: Tensor, dtype: Any) -> Tensor:
    dtype = dtype or keras.config.floatx()
    return ops.zeros(shape, dtype) + ops.cast(value, dtype)


def _normal(_: Any, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, **rest: Any) -> Any:
    # The mean itself would hide whatever the noise is multiplied by.
    return _filled(shape, mean + stddev / 2, rest.get("dtype"))


def _uniform(
    _: Any, shape: Any, minval: Any = 0.0, maxval: Any = 1.0, **rest: Any
) -> Tensor:
    return _filled(shape, (minval + maxval) / 2, rest.get("dtype"))


def _integers(_: Any, shape: Any, minval: Any, maxval: Any, **rest: Any) -> Tensor:
    return _filled(shape, minval, rest.get("dtype", "int32"))
