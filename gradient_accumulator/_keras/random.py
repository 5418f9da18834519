"""Finds the state behind Keras's random numbers, and switches them off."""

import functools
import inspect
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
    names = ("dropout", "normal", "truncated_normal", "uniform", "randint")
    return [Hook(module, name, functools.partial(_constant, name)) for name in names]


def _constant(name: str, draw: Any, *args: Any, **kwargs: Any) -> Tensor:
    call = inspect.signature(draw).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if name == "dropout":
        return given["inputs"]
    if name in ("uniform", "randint"):
        low, high = given["minval"], given["maxval"]
        value = low if name == "randint" else (low + high) / 2
    else:
        # The mean itself would hide whatever the noise is multiplied by.
        value = given["mean"] + given["stddev"] / 2
    dtype = given["dtype"] or keras.config.floatx()
    return ops.zeros(given["shape"], dtype) + ops.cast(value, dtype)
