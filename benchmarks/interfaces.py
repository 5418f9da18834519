"""The other ways to train, test and check a model, each beside plain Keras."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

import gradient_accumulator as ga
from benchmarks import common, peers
from benchmarks.common import BACKEND, normal

STEPS = 8
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class Network(NamedTuple):
    build: Callable[[], keras.Model]
    micro_batch: int
    # For each timing, so that a small network's isn't lost in the clock's noise.
    windows: int

    def data(self, model: keras.Model) -> tuple[Any, Any]:
        samples = self.windows * STEPS * self.micro_batch
        return normal(samples, *model.input_shape[1:]), np.arange(samples) % 10


def tabular() -> keras.Model:
    hidden = [layers.Dense(64, "relu") for _ in range(3)]
    return keras.Sequential([keras.Input((20,)), *hidden, layers.Dense(10)])


def mixer() -> keras.Model:
    """An MLP-Mixer of six blocks, on the 64 patches of an image."""
    x = layers.Dense(256)(inputs := keras.Input((64, 192)))
    for _ in range(6):
        across = layers.Permute((2, 1))(layers.LayerNormalization()(x))
        x += layers.Permute((2, 1))(layers.Dense(64)(layers.Dense(128, "gelu")(across)))
        x += layers.Dense(256)(
            layers.Dense(768, "gelu")(layers.LayerNormalization()(x))
        )
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


NETWORKS = {"Small": Network(tabular, 16, 8), "Large": Network(mixer, 4, 1)}


def optimizer_for(run: str) -> keras.Optimizer:
    steps = STEPS if run == "built-in" else None
    plain = keras.optimizers.Adam(gradient_accumulation_steps=steps)
    if run == "optimizer":
        return ga.get_accumulator("optimizer", plain, steps=STEPS)
    return plain


def compiled(network: Network, run: str) -> keras.Model:
    model = common.fresh(network.build)
    if run == "model":
        model = ga.get_accumulator("model", model, steps=STEPS)
    model.compile(optimizer_for(run), LOSS, metrics=["accuracy"])
    return model


def evaluating(network: Network, run: str) -> Callable[[], Any]:
    model = compiled(network, run)
    data, size = network.data(model), network.micro_batch
    return functools.partial(model.evaluate, *data, batch_size=size, verbose=0)


def on_batches(network: Network, run: str) -> Callable[[], Any]:
    model = compiled(network, run)
    (batches,) = peers.windows_of(network.data(model), network.micro_batch, 2**20)
    return lambda: [model.train_on_batch(*batch) for batch in batches]


def own_step(model: keras.Model, optimizer: keras.Optimizer) -> Callable[..., Any]:
    """A step in the framework's own style. It returns something of its update."""
    weights = model.trainable_variables
    optimizer.build(weights)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        def on_tensorflow(x: Any, y: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = LOSS(y, model(x, training=True))
            optimizer.apply(tape.gradient(loss, weights), weights)
            return loss

        return tf.function(on_tensorflow, autograph=False)
    if BACKEND == "torch":
        import torch

        def on_torch(x: Any, y: Any) -> Any:
            loss = LOSS(y, model(x, training=True))
            gradients = torch.autograd.grad(loss, [v.value for v in weights])
            with torch.no_grad():
                optimizer.apply(gradients, weights)
            return loss

        return on_torch
    import jax

    def loss_of(values: Any, x: Any, y: Any) -> Any:
        return LOSS(y, model.stateless_call(values, [], x, training=True)[0])

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(values: Any, slots: Any, *batch: Any) -> Any:
        gradients = jax.grad(loss_of)(values, *batch)
        return optimizer.stateless_apply(slots, gradients, values)

    state = [[ops.copy(v.value) for v in x] for x in (weights, optimizer.variables)]

    def on_jax(x: Any, y: Any) -> Any:
        state[:] = update(*state, x, y)
        return state[0][0]

    return on_jax


def own_loop(network: Network, run: str) -> Callable[[], Any]:
    model, size = common.fresh(network.build), network.micro_batch
    if run == "sliced":
        model = ga.get_accumulator("layer", model, micro_batch_size=size)
    size *= STEPS if run in ("sliced", "large batch") else 1
    (batches,) = peers.windows_of(network.data(model), size, 2**20)
    batches = keras.tree.map_structure(ops.convert_to_tensor, batches)
    step = own_step(model, optimizer_for(run))

    def loop() -> Any:
        for batch in batches:
            result = step(*batch)
        # This waits for an asynchronous backend.
        return ops.convert_to_numpy(result)

    return loop


def checking(network: Network, run: str) -> Callable[[], Any]:
    """Nobody checks a model twice, so each run has a new one, and compiles it."""

    def check() -> None:
        model, size = compiled(network, "model"), network.micro_batch
        x, y = (array[: STEPS * size] for array in network.data(model))
        if run == "model":
            ga.verify(model, x, y, batch_size=size)
        else:
            for plain, rows in (("built-in", size), ("large batch", STEPS * size)):
                compiled(network, plain).fit(x, y, batch_size=rows, verbose=0)

    return check


# For each interface: how a run is made, ours, and the one of plain Keras.
INTERFACES = {
    "`evaluate`": (evaluating, "model", "plain"),
    "`train_on_batch`, model strategy": (on_batches, "model", "built-in"),
    "`train_on_batch`, optimizer strategy": (on_batches, "optimizer", "built-in"),
    "Own loop, optimizer strategy": (own_loop, "optimizer", "built-in"),
    "Own loop, sliced layer": (own_loop, "sliced", "built-in"),
    "The same, beside the large batch": (own_loop, "sliced", "large batch"),
    "`verify`": (checking, "model", "by hand"),
}


def timed(interface: str, network: Network, quick: bool) -> dict[str, Any]:
    make, *names = INTERFACES[interface]
    runs = {
        label: functools.partial(common.seconds_of, make(network, name))
        for label, name in zip(("ours", "plain"), names, strict=True)
    }
    if make is checking:
        return {"interface": interface, "seconds": common.interleaved(runs, 1)}
    common.interleaved(runs, 1)
    rounds = (1, 0) if quick else (5, 3)
    return {"interface": interface, "seconds": common.interleaved(runs, *rounds)}


def measure(network: str, quick: bool) -> list[dict[str, Any]]:
    common.start_framework()
    return [timed(name, NETWORKS[network], quick) for name in INTERFACES]
