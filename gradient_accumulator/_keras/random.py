"""Finds the state behind Keras's random numbers, and switches them off."""

import functools
import inspect
import math
import random
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._keras.graph import all_layers
from gradient_accumulator._keras.guards import imported, private
from gradient_accumulator._keras.patching import Hook
from gradient_accumulator._keras.variables import get_global, set_global
from gradient_accumulator._kernel import Tensor, Variable

_module = imported("backend:random")
_make_global = imported("random.seed_generator:global_seed_generator")
_BETWEEN_REPLICAS = 1_640_531_527
_SIMPLE = ("dropout", "normal", "truncated_normal", "uniform", "randint")
_PYTHON_DRAWS = (
    *("random", "uniform", "randint", "randrange", "choice", "choices", "sample"),
    *("shuffle", "permutation", "gauss", "normal", "rand", "randn", "beta", "binomial"),
)


def seed_states(model: keras.Model) -> list[Variable]:
    """The variables behind the model's random numbers, and Keras's global one."""
    generators = [g for x in all_layers(model) for g in private(x, "_seed_generators")]
    generators.append(global_generator())
    return [generator.state for generator in generators if generator is not None]


def is_seed(variable: Variable) -> bool:
    return bool(variable.name == "seed_generator_state")


def has_generator(layer: keras.Layer) -> bool:
    return bool(private(layer, "_seed_generators"))


def global_generator(create: bool = False) -> Any:
    """The generator of unseeded draws. Each thread has its own, made on first use."""
    return _make_global() if create else get_global("global_seed_generator")


def use_global_generator(generator: keras.random.SeedGenerator) -> None:
    set_global("global_seed_generator", generator)


def seeds_of_replica(index: Tensor, all_threads: bool = False) -> Hook:
    """Has a replica draw numbers of its own, from the state that all of them share."""

    def next_seed(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        seed = original(*args, **kwargs)
        # torch adds the two halves of a seed, so this must be far beyond any count.
        step = ops.convert_to_tensor([_BETWEEN_REPLICAS, 0], seed.dtype)
        return seed + step * ops.cast(index, seed.dtype)

    hook = Hook(keras.random.SeedGenerator, "next", next_seed, all_threads=all_threads)
    return hook.outside_jit()


def no_randomness(applies: Callable[[], bool] = lambda: True) -> list[Hook]:
    """Replaces the draws of `keras.random` by constants, whatever the batch."""

    def draw(name: str, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not applies():
            return original(*args, **kwargs)
        return _quantile(name, _arguments(original, args, kwargs), None)

    return _on_draws(draw, _SIMPLE)


def predictable(
    on_draw: Callable[[Variable, tuple[int, ...]], None], slope: int = 0
) -> list[Hook]:
    """Replaces draws by constants, or by values that rise or fall along the batch.

    Seeds advance as usual, and `on_draw` gets each one's state and its draw's shape.
    A draw from a fixed seed is no random number, and is left as it is.
    """

    def draw(name: str, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        drawn, arguments = original(*args, **kwargs), _arguments(original, args, kwargs)
        generator = arguments["seed"]
        if generator is None:
            generator = global_generator()
        if not isinstance(generator, keras.random.SeedGenerator):
            return drawn
        shape = tuple(drawn.shape)
        if noise := arguments.get("noise_shape"):
            pairs = zip(noise[::-1], shape[::-1], strict=False)
            shape = tuple(int(size if own is None else own) for own, size in pairs)
        on_draw(generator.state, shape)
        if name == "shuffle":
            return ops.roll(arguments["x"], 1, arguments["axis"])
        if name == "categorical":
            return drawn * 0 + ops.cast(
                ops.argmax(arguments["logits"], -1, True), drawn.dtype
            )
        if name not in _SIMPLE:
            return ops.ones_like(drawn) / 2 if name == "beta" else ops.ones_like(drawn)
        ramp = 0.5 + slope * np.linspace(-0.49, 0.49, math.prod(drawn.shape))
        return _quantile(name, arguments, ramp.reshape(drawn.shape) if slope else None)

    names = (*_SIMPLE, "shuffle", "categorical", "beta", "gamma", "binomial")
    return _on_draws(draw, names)


def _on_draws(draw: Callable[..., Tensor], names: tuple[str, ...]) -> list[Hook]:
    return [Hook(_module, x, functools.partial(draw, x)).outside_jit() for x in names]


def on_python_draw(handler: Callable[..., Any]) -> list[Hook]:
    """Has `handler` stand in for the draws of Python's and NumPy's own generators."""
    return [
        Hook(module, name, handler)
        for module in (random, np.random)
        for name in _PYTHON_DRAWS
        if hasattr(module, name)
    ]


def no_dropout(functional: Any, notify: Callable[[], None]) -> Hook:
    """Switches off the dropout of `torch.nn.functional`, and tells of each use."""

    def dropout(_: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        notify()
        return inputs

    return Hook(functional, "dropout", dropout)


def _arguments(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


def _quantile(name: str, arguments: dict[str, Any], at: Any) -> Tensor:
    """A value that the draw could have had; `at` runs from 0, the lowest, to 1."""
    if name == "dropout":
        return arguments["inputs"]
    if name in ("uniform", "randint"):
        start, span = arguments["minval"], arguments["maxval"] - arguments["minval"]
        usual = 0.0 if name == "randint" else 0.5
    else:
        # The mean itself would hide whatever the noise is multiplied by.
        start, span, usual = (
            arguments["mean"] - arguments["stddev"],
            2 * arguments["stddev"],
            0.75,
        )
    start, span, at = (
        ops.cast(x, "float32") for x in (start, span, usual if at is None else at)
    )
    dtype = arguments["dtype"] or keras.config.floatx()
    return ops.zeros(arguments["shape"], dtype) + ops.cast(start + at * span, dtype)
