"""Large variables, whose gradients torch frees early and the others add row by row."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from gradient_accumulator._engine.update.sums import Sums
from gradient_accumulator.testing._clauses import in_mode
from tests.shared.models import SPARSE
from tests.shared.oracle import (
    accumulating,
    compare,
    fit,
    normal,
    only_on,
    regression,
    tagger,
    tokens,
)

JAX = only_on("jax", because="only jax has this shortcut")
TENSORFLOW = only_on("tensorflow", because="only TensorFlow has this shortcut")
TORCH = only_on("torch", because="only torch has this shortcut")
SIDE = 512


def wide(middle=lambda dense, x: dense(x), **options):
    inputs = keras.Input((5,))
    dense = layers.Dense(SIDE, "tanh", **options)
    x = middle(dense, layers.Dense(SIDE, "tanh")(inputs))
    return keras.Model(inputs, layers.Dense(2)(x))


def gentle():
    return keras.optimizers.SGD(0.02, momentum=0.5)


def rematerialized():
    with keras.RematScope("full"):
        return wide()


def wide_tagger():
    return tagger(layers.Dense(SIDE, "tanh"), layers.Dense(SIDE, "tanh"))


@pytest.mark.parametrize(
    "build",
    [
        wide,
        lambda: wide(lambda dense, x: dense(dense(x))),
        lambda: wide(kernel_regularizer="l2"),
        lambda: wide(lambda dense, x: dense(ops.stop_gradient(x)) + x),
    ],
    ids=["plain", "shared", "regularized", "first"],
)
@pytest.mark.slow
def test_a_large_kernel_is_exact(build):
    compare(build=build, data=regression(44), optimizer=gentle)


@TORCH
@pytest.mark.parametrize(
    "case",
    [
        {"build": rematerialized},
        {"build": wide, "coupled_loss": True, "route": "cache"},
        {"build": wide, "data": regression(176), "steps": 40},
        {"build": wide_tagger, "data": tokens(), "loss": SPARSE, "batch_size": 2},
    ],
    ids=["rematerialized", "coupled", "many steps", "masked"],
)
def test_gradients_that_are_freed_early_are_exact(case):
    compare(optimizer=gentle, **case)


def halving(where):
    """A product whose kernel's gradient one of torch's hooks halves."""

    def halve(parameter):
        parameter.grad.mul_(0.5)

    def product(x, kernel):
        y = x @ kernel
        leaf = y.grad_fn.next_functions[1][0]
        if where == "product":
            y.grad_fn.register_hook(lambda g, _: (g[0], g[1] / 2))
        elif where == "leaf":
            leaf.register_prehook(lambda g: (g[0] / 2,))
        elif where == "tensor" and not vars(kernel).get("hook"):
            kernel.hook = kernel.register_hook(lambda g: g / 2)
        elif where == "grad" and not vars(kernel).get("hook"):
            kernel.hook = kernel.register_post_accumulate_grad_hook(halve)
        return y

    return product


def implicit(x, kernel):
    """Its hook goes back through the product again, as equilibrium layers do."""
    import torch

    def solve(gradient):
        hook.remove()
        return gradient + torch.autograd.grad(y, start, gradient, retain_graph=True)[0]

    start = x.detach().requires_grad_()
    y = torch.tanh(start @ kernel + x)
    hook = y.register_hook(solve)
    return y


def sparse(x, kernel):
    return x.detach().relu().to_sparse() @ kernel + x @ kernel


@TORCH
@pytest.mark.parametrize(
    "product", [*map(halving, ["product", "leaf", "tensor", "grad"]), implicit, sparse]
)
def test_hooks_and_sparse_inputs_act_as_in_the_large_batch(product):
    class Product(keras.Layer):
        def build(self, shape):
            self.kernel = self.add_weight((SIDE, SIDE))

        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return product(x, self.kernel.value) if x.requires_grad else x

    compare(
        build=lambda: wide(lambda _, x: Product()(x)), optimizer=gentle, route="sum"
    )


@TORCH
def test_gradients_from_a_failed_window_are_dropped():
    class Failing(keras.Layer):
        calls = 0

        def call(self, x):
            self.calls += x.requires_grad
            if self.calls == 3 and x.shape[0] == 4:
                raise MemoryError
            return x

    def build(layer=Failing):
        return wide(lambda dense, x: layer()(dense(x)))

    options = {"steps": 3, "micro_batch_size": "auto", "optimizer": gentle}
    model = compare(
        build=build, reference=lambda: build(layers.Identity), rows=4, **options
    )
    assert model.micro_batch_size == 2


@JAX
def test_a_lookup_adds_its_rows_without_a_table_of_zeros(monkeypatch):
    import jax

    jit, spare = jax.jit, []

    def spy(function, **options):
        def call(*args):
            compiled = jitted.lower(*args).compile()
            if "scatter" in compiled.as_text():
                spare.append(compiled.memory_analysis().temp_size_in_bytes)
            return jitted(*args)

        jitted = jit(function, **options)
        return call

    def build():
        inputs = keras.Input((6,), dtype="int32")
        return keras.Sequential([inputs, layers.Embedding(2**16, 4)])

    monkeypatch.setattr(jax, "jit", spy)
    fit(accumulating("model", build, steps=2), (tokens(8)[0], normal(8, 6, 4)), 4)
    assert spare
    assert np.max(spare) < 2**16


@TENSORFLOW
@pytest.mark.parametrize("mode", ["eager", "graph", "XLA", "graph in XLA", "own"])
def test_a_scattered_sum_that_was_read_is_safe_from_later_adds(mode):
    import tensorflow as tf

    sums = Sums([keras.Variable(np.zeros((3, 1), "float32"))])

    def run():
        found = []
        for row in range(3):
            sums.add([(0, tf.IndexedSlices([[1.0]], tf.constant([row])))], 1.0, False)
            found.append(sums.local([0])[0])
        sums.clear()
        return tf.concat(found, 1)

    graph, own = tf.function(run), in_mode("graph", lambda _: run(), [])
    call = {
        "eager": run,
        "graph": graph,
        "XLA": tf.function(run, jit_compile=True),
        "graph in XLA": tf.function(lambda: graph(), jit_compile=True),
        "own": lambda: own(None),
    }[mode]
    if mode == "graph in XLA":
        graph()  # TensorFlow then reuses this trace, which knew nothing of XLA.
    for result in [call(), call()]:
        np.testing.assert_array_equal(result, np.triu(np.ones((3, 3))))
