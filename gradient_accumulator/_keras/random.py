"""Finds the state behind Keras's random numbers, and switches them off."""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._keras import frames
from gradient_accumulator._keras.graph import all_layers
from gradient_accumulator._keras.guards import imported, private
from gradient_accumulator._keras.patching import Hook, arguments_of
from gradient_accumulator._keras.variables import get_global, set_global
from gradient_accumulator._kernel import Array, Tensor, Variable

_module = imported("backend:random")
_make_global = imported("random.seed_generator:global_seed_generator")
_draw_seed = imported("random.seed_generator:draw_seed")
_BETWEEN_REPLICAS = 1_640_531_527
# A prime. Seeds that are this far apart never meet by counting up their draws.
_SEED_STRIDE = 15_485_863
_SIMPLE = ("dropout", "normal", "truncated_normal", "uniform", "randint")
_ALL = (*_SIMPLE, "shuffle", "categorical", "beta", "gamma", "binomial")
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
        # A layer that is built meanwhile keeps its weights, which must be random.
        callers = (call.get("self") for call in frames.running("__call__"))
        if not applies() or isinstance(next(callers, None), keras.Initializer):
            return original(*args, **kwargs)
        return stand_in(name, arguments_of(original, args, kwargs))

    return _on_draws(draw, _SIMPLE)


def predictable(
    on_draw: Callable[[Variable, tuple[int, ...]], None], slope: int
) -> list[Hook]:
    """Replaces draws by constants, or by values that rise or fall along the batch.

    Seeds advance as usual, and `on_draw` gets each one's state and its draw's shape.
    A draw from a fixed seed is no random number, and is left as it is.
    """

    def draw(name: str, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        drawn, arguments = (
            original(*args, **kwargs),
            arguments_of(original, args, kwargs),
        )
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
        if name not in _SIMPLE:
            return _likely(name, arguments, drawn)
        return stand_in(name, arguments, slope)

    return _on_draws(draw, _ALL)


def alike_for_all(on_integers: Callable[[], None]) -> list[Hook]:
    """Replaces draws by constants, shuffles nothing, and tells of drawn integers."""

    def draw(name: str, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        if name == "randint":
            on_integers()
        arguments = arguments_of(original, args, kwargs)
        if name in _SIMPLE:
            return stand_in(name, arguments)
        if name == "shuffle":
            return arguments["x"]
        return _likely(name, arguments, original(*args, **kwargs))

    return _on_draws(draw, _ALL)


def _likely(name: str, arguments: dict[str, Any], drawn: Tensor) -> Tensor:
    if name == "categorical":
        likeliest = ops.argmax(arguments["logits"], -1, True)
        return ops.broadcast_to(ops.cast(likeliest, drawn.dtype), drawn.shape)
    return ops.full(drawn.shape, 0.5 if name == "beta" else 1, drawn.dtype)


@contextlib.contextmanager
def python_state_kept() -> Iterator[None]:
    """A block that leaves the global generators of Python and NumPy as they were."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def shifted(state: Tensor, count: Tensor) -> Tensor:
    """The state of a seed generator, for numbers that no other `count` draws."""
    stride = ops.convert_to_tensor([_SEED_STRIDE, 0])
    return state + ops.cast(count * stride, state.dtype)


def instead_of_draws(handler: Callable[[Callable[[Any], Any], Any], Any]) -> list[Hook]:
    """Has `handler(draw, arguments)` stand in for `draw(arguments)`."""

    def draw(_: str, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        return handler(lambda x: original(*x[0], **x[1]), (args, kwargs))

    return _on_draws(draw, _ALL)


def _on_draws(draw: Callable[..., Tensor], names: tuple[str, ...]) -> list[Hook]:
    return [Hook(_module, x, functools.partial(draw, x)).outside_jit() for x in names]


def without_generators() -> list[Hook]:
    """On torch, has a draw advance its seed without reading it, as a trace can't."""

    def advance(_: Any, seed: Any) -> None:
        _draw_seed(seed)

    name = "torch_seed_generator"
    return [Hook(_module, name, advance)] if hasattr(_module, name) else []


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


def ramp(shape: Sequence[int], slope: int) -> Array:
    """Numbers between 0 and 1 that rise along the batch, fall, or are all a half."""
    steps = np.linspace(-0.49, 0.49, math.prod(shape), dtype="float32")
    return np.reshape(0.5 + slope * steps, shape)


def stand_in(name: str, arguments: dict[str, Any], slope: int = 0) -> Tensor:
    """Values that the draw could have had: all the same, or else rising or falling."""
    if name == "dropout":
        return arguments["inputs"]
    at = ramp([int(size) for size in arguments["shape"]], slope) if slope else None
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
