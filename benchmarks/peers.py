"""Loops outside `fit`: the floor on each backend, and `optax.MultiSteps`.

The floor computes each micro-batch's gradients and throws them away, then makes
one update per window from a dense gradient that it has ready.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from benchmarks.common import BACKEND

Loop = Callable[[], float]
Window = list[tuple[Any, ...]]


class Descent(NamedTuple):
    """What a step differentiates, and what it updates."""

    loss: Callable[..., Any]
    variables: list[keras.Variable]
    optimizer: keras.Optimizer


def windows_of(data: tuple[Any, ...], size: int, steps: int) -> list[Window]:
    """Cuts the arrays into windows of `steps` batches of `size` samples."""
    batches = [
        keras.tree.map_structure(lambda x, i=i: x[i : i + size], data)
        for i in range(0, len(keras.tree.flatten(data)[0]), size)
    ]
    return [batches[i : i + steps] for i in range(0, len(batches), steps)]


def stock_descent(model: keras.Model) -> Descent:
    def loss(x: Any, y: Any, weight: Any = None) -> Any:
        return model.compute_loss(x, y, model(x, training=True), weight)

    model.optimizer.build(model.trainable_variables)
    return Descent(loss, model.trainable_variables, model.optimizer)


def floor(model: keras.Model, windows: list[Window]) -> Loop:
    descent = stock_descent(model)
    gradients, update = globals()[f"_{BACKEND}"](model, descent)
    ready = [ops.full(v.shape, 1e-3, v.dtype) for v in descent.variables]
    windows = keras.tree.map_structure(ops.convert_to_tensor, windows)

    def loop() -> float:
        start = time.perf_counter()
        for window in windows:
            for batch in window:
                gradients(*batch)
            update(ready)
        return time.perf_counter() - start

    return loop


def _tensorflow(model: keras.Model, descent: Descent) -> Any:
    import tensorflow as tf

    def gradients(*batch: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = descent.loss(*batch)
        return tape.gradient(loss, descent.variables)

    compiled = tf.function(autograph=False, jit_compile=model.jit_compile)
    return compiled(gradients), compiled(descent.optimizer.apply)


def _torch(model: keras.Model, descent: Descent) -> Any:
    import torch

    weights = [variable.value for variable in descent.variables]
    return (
        lambda *batch: torch.autograd.grad(descent.loss(*batch), weights),
        torch.no_grad()(descent.optimizer.apply),
    )


def _jax_gradients(model: keras.Model, descent: Descent) -> tuple[Any, list[Any]]:
    """A function of the weights, the other variables' values and a batch; and those."""
    import jax

    trained = set(map(id, descent.variables))
    others = [variable for variable in model.variables if id(variable) not in trained]

    def loss(weights: Any, rest: Any, *batch: Any) -> Any:
        values = zip([*descent.variables, *others], [*weights, *rest], strict=True)
        with keras.StatelessScope(values):
            return descent.loss(*batch)

    return jax.grad(loss), [variable.value for variable in others]


def _jax(model: keras.Model, descent: Descent) -> Any:
    import jax

    function, rest = _jax_gradients(model, descent)
    compiled = jax.jit(function)
    apply = jax.jit(descent.optimizer.stateless_apply, donate_argnums=(0, 2))
    groups = descent.variables, descent.optimizer.variables
    state = [[ops.copy(variable.value) for variable in group] for group in groups]

    def update(ready: Any) -> None:
        state[:] = jax.block_until_ready(apply(state[1], ready, state[0]))

    return lambda *x: jax.block_until_ready(compiled(state[0], rest, *x)), update


def multi_steps(model: keras.Model, windows: list[Window]) -> Loop:
    import jax
    import optax

    optimizer = optax.MultiSteps(optax.adam(1e-3), len(windows[0]))
    gradients, rest = _jax_gradients(model, stock_descent(model))

    def step(weights: Any, slots: Any, *batch: Any) -> Any:
        found = gradients(weights, rest, *batch)
        updates, slots = optimizer.update(found, slots, weights)
        return optax.apply_updates(weights, updates), slots

    compiled = jax.jit(step, donate_argnums=(0, 1))
    weights = [ops.copy(variable.value) for variable in model.trainable_variables]
    state = [weights, optimizer.init(weights)]

    def loop() -> float:
        start = time.perf_counter()
        for batch in (batch for window in windows for batch in window):
            state[:] = compiled(*state, *batch)
        jax.block_until_ready(state)
        return time.perf_counter() - start

    return loop
