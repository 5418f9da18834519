"""Loops of the user's own around a sliced layer."""

import keras
import numpy as np
from keras import ops

import gradient_accumulator as ga
from tests.shared.oracle import (
    BACKEND,
    distance,
    flat,
    fresh,
    normal,
)
from tests.shared.trainers import Narrow, framework, gradients, spread

X = normal(11, 5)


MODES = {"tensorflow": ["graph", "eager", "XLA", "any size"], "jax": ["XLA", "eager"]}


def sliced(network, size=4, **options):
    return ga.get_accumulator("layer", network, micro_batch_size=size, **options)


def run(network, loss_of, x, mode):
    """The loss and the gradients, from a step that is compiled in this way."""
    variables, x = network.trainable_variables, ops.array(x)

    def step(x):
        return gradients(lambda: loss_of(network, x), variables, network)

    def stateless(values, x):
        with keras.StatelessScope(list(zip(network.variables, values, strict=True))):
            return step(x)

    if mode == "eager":
        return step(x)
    if BACKEND == "jax":
        return framework.jit(stateless)([v.value for v in network.variables], x)
    spec = framework.TensorSpec([None, *x.shape[1:]], x.dtype)
    signature = [spec] if mode == "any size" else None
    return framework.function(step, signature, jit_compile=mode == "XLA")(x)


def assert_same(build, loss_of, x=X, mode="eager", size=4, **options):
    goal, network = fresh(build), fresh(build)
    expected = run(goal, loss_of, x, "eager")
    Narrow.most = 0
    found = run(sliced(network, size, **options), loss_of, x, mode)
    assert Narrow.most <= max(size, 2)
    assert [g is None for g in found[1]] == [g is None for g in expected[1]]
    found, expected = (
        [ops.convert_to_tensor(g) for g in (loss, *grads) if g is not None]
        for loss, grads in (found, expected)
    )
    assert distance(found, expected, 0) < 1e-5
    if mode == "eager" or BACKEND != "jax":
        np.testing.assert_allclose(flat(network), flat(goal), 1e-5, 1e-6)


def with_features():
    inputs = keras.Input((5,))
    features = Narrow(3, "tanh")(Narrow(4, "tanh")(inputs))
    return keras.Model(inputs, [features, Narrow(2)(Narrow(4, "tanh")(features))])


def with_saliency(network, x):
    """Trains on the gradient at one output, from which the other is made."""
    if BACKEND == "torch":
        features, scores = network(x)
        total = spread(scores) + spread(features)
        (saliency,) = framework.autograd.grad(total, features, create_graph=True)
    else:
        with framework.GradientTape() as tape:
            features, scores = network(x)
            total = spread(scores) + spread(features)
        saliency = tape.gradient(total, features)
    return total + 10 * ops.sum(ops.square(saliency))
