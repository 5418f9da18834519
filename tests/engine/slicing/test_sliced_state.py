"""A slice runs twice, so all that a layer reads or leaves must be the same twice."""

import random
import types

import keras
import numpy as np
import pytest
from keras import layers, ops

from tests.shared.models import Penalty
from tests.shared.oracle import BACKEND, compare, flat, fresh, only_on
from tests.shared.slices import (
    MODES,
    X,
    assert_same,
    sliced,
    with_features,
    with_saliency,
)
from tests.shared.trainers import Narrow, framework, gradients, net, spread

pytestmark = pytest.mark.slow

TAPED = only_on("tensorflow", "torch", because="jax has no such hidden state")


class Doubling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.factor, self.calls = 2.0, 0

    def call(self, x):
        self.calls += 1
        return x * self.factor


def test_the_backward_pass_sees_the_attributes_that_the_call_saw():
    def loss_of(network, x):
        first = network(x)
        network.layers[1].factor = 3.0
        return spread(first * network(x))

    assert_same(lambda: net(5, 2, Doubling()), loss_of)


@pytest.mark.parametrize("mode", MODES.get(BACKEND, ["eager"])[:2])
@pytest.mark.parametrize("where", ["attribute", "dict", "list", "object"])
@pytest.mark.parametrize("first", [None, np.full(4, 2.0, "float32")])
def test_the_backward_pass_sees_the_settings_that_the_call_saw(first, where, mode):
    key = 0 if where == "list" else "scale"

    class Scaled(layers.Layer):
        def __init__(self):
            super().__init__()
            self.scale, self.table, self.row = None, {"scale": None}, [None]
            self.settings = types.SimpleNamespace(scale=None)

        def holder(self):
            options = {
                "dict": self.table,
                "list": self.row,
                "object": vars(self.settings),
            }
            return options.get(where, vars(self))

        def call(self, x):
            scale = self.holder()[key]
            return x if scale is None else ops.multiply(x, scale)

    def loss_of(network, x):
        network.layers[1].holder()[key] = first
        outputs = network(x)
        network.layers[1].holder()[key] = 3.0
        return spread(outputs * network(x))

    assert_same(lambda: net(5, 2, Scaled()), loss_of, mode=mode)


def test_a_counter_advances_once():
    layer = sliced(net(5, 2, Doubling()))
    before = layer.layers[1].calls
    gradients(lambda: spread(layer(X)), layer.trainable_variables, layer)
    assert layer.layers[1].calls == before + 1


def test_a_network_that_is_frozen_for_one_call():
    found = []
    for wrap in (lambda x: x, sliced):
        first = fresh(lambda: net(5, 5))
        second = wrap(fresh(lambda: net(5, 2, layers.BatchNormalization())))

        def loss(first=first, second=second):
            second.trainable = False
            outputs = second(first(X), training=True)
            second.trainable = True
            return spread(outputs)

        found.append(flat(gradients(loss, first.trainable_variables, first)[1]))
    np.testing.assert_allclose(*found, 1e-4, 1e-6)


class Noise(layers.Layer):
    """As in StyleGAN, its noise has a weight that starts at zero."""

    def __init__(self, rate):
        super().__init__()
        self.rate, self.weight = rate, self.add_weight((), "zeros")

    def call(self, x):
        if not self.rate:
            return x + self.weight
        draw = framework.random.uniform if BACKEND == "tensorflow" else framework.rand
        return x + self.weight * draw(ops.shape(x))


@TAPED
@pytest.mark.parametrize("rate", [1.0, 0.0], ids=["at once", "later"])
def test_the_frameworks_noise_is_found_before_it_shows(rate):
    noise = Noise(rate)
    layer = sliced(keras.Sequential([keras.Input((5,)), noise]))
    layer(X)
    noise.rate = 1.0
    noise.weight.assign(1.0)
    value, grads = gradients(lambda: ops.sum(layer(X * 0)), [noise.weight], layer)
    np.testing.assert_allclose(flat(grads), flat([value]), 1e-5)


@pytest.mark.parametrize("module", [random, np.random])
def test_a_layer_that_python_drops_is_dropped_for_the_whole_batch(module):
    def sometimes(x):
        return x * (0 if module.random() < 0.3 else 1)

    def loss_of(network, x):
        module.seed(1)
        return spread(sum(network(x) ** 2 for _ in range(4)))

    assert_same(lambda: net(5, 2, layers.Lambda(sometimes, (4,))), loss_of)


@TAPED
def test_a_tensor_that_is_set_as_an_attribute_gets_its_gradient():
    def loss_of(network, x):
        network.layers[1].factor = 2.0
        network(x)
        network.layers[1].factor = ops.sum(network.layers[0].kernel)
        return spread(network(x))

    assert_same(lambda: net(5, 2, Doubling()), loss_of)


@only_on("torch", because="it is about torch's hooks")
def test_a_forward_hook_sees_the_whole_batch():
    def loss_of(network, x):
        seen = []
        network.layers[1].register_forward_hook(lambda *given: seen.append(given[2]))
        return spread(network(x)) + spread(seen[-1])

    assert_same(lambda: net(5, 2, layers.Dense(4)), loss_of)


@pytest.mark.parametrize("mode", MODES.get(BACKEND, ["eager"])[:2])
def test_a_tensor_that_all_slices_get_twice(mode):
    class Lookup(layers.Layer):
        def __init__(self):
            super().__init__()
            self.table, self.built = self.add_weight((3, 5)), True

        def call(self, x, keys, values):
            return ops.softmax(x @ ops.transpose(keys)) @ values

    def loss_of(network, x):
        table = ops.tanh(10 * network.trainable_variables[0])
        return spread(network(x, table, table))

    assert_same(Lookup, loss_of, mode=mode)


@only_on("torch", because="it is about torch's hooks")
def test_a_hook_on_a_weight_gets_its_whole_gradient_once():
    def build():
        network = net(5, 2)
        network.weights[0].value.register_hook(lambda g: g / g.norm() + g)
        return network

    assert_same(build, lambda f, x: spread(f(x)))


@TAPED
@pytest.mark.parametrize("mode", MODES.get(BACKEND, ["eager"])[:2])
def test_the_gradient_at_an_output_that_the_graph_also_uses(mode):
    assert_same(with_features, with_saliency, mode=mode)


@only_on("tensorflow", because="it is about TensorFlow's vectorized gradients")
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_loss_on_a_jacobian(mode):
    def loss_of(network, x):
        with framework.GradientTape() as tape:
            tape.watch(x)
            outputs = network(x)
        return spread(outputs) + ops.sum(ops.square(tape.batch_jacobian(outputs, x)))

    assert_same(lambda: net(5, 2), loss_of, mode=mode)


@only_on("torch", because="it is about torch's `autocast`")
def test_both_passes_run_under_autocast():
    dtypes = set()
    layer = sliced(net(5, 2, layers.Lambda(lambda x: dtypes.add((x @ x.T).dtype) or x)))
    layer(X)
    dtypes.clear()
    with framework.autocast(ops.zeros(()).device.type, framework.bfloat16):
        loss = spread(layer(X).float())
    loss.backward()
    assert dtypes == {framework.bfloat16}
    assert all(v.value.grad is not None for v in layer.trainable_variables)


@only_on("tensorflow", "torch", because="on jax, this needs no care")
def test_weights_that_are_read_under_rematerialization():
    def build():
        with keras.RematScope("full"):
            return net(5, 2)

    assert_same(build, lambda f, x: spread(f(x)))


@only_on("torch", because="a tape of TensorFlow's records wherever it is opened")
def test_a_layer_that_trains_through_its_own_derivative():
    class Force(layers.Layer):
        def __init__(self):
            super().__init__()
            self.energy = net(4, 1)

        def call(self, x):
            x = x if x.requires_grad else x.clone().requires_grad_()
            energy = self.energy(x).sum()
            return framework.autograd.grad(energy, x, create_graph=True)[0]

        def compute_output_shape(self, shape):
            return shape

    assert_same(lambda: net(5, 2, Force()), lambda f, x: spread(f(x)))


@only_on("torch", because="a tape of TensorFlow's records wherever it is opened")
def test_a_layer_that_steps_along_a_derivative_is_sliced():
    class Ascent(layers.Layer):
        def call(self, x):
            start = x.detach().requires_grad_()
            (slope,) = framework.autograd.grad(start.sin().sum(), start)
            Narrow.most = max(Narrow.most, len(x))
            return x + slope

        def compute_output_shape(self, shape):
            return shape

    assert_same(lambda: net(5, 2, Ascent()), lambda f, x: spread(f(x)))


@only_on("jax", "torch", because="Keras can't train float8 eagerly on TensorFlow")
def test_float8_scales_follow_the_whole_window():
    def build():
        model = net(5, 2, layers.Dense(4), Penalty(ops.max))
        model.layers[1].quantize("float8")
        return model

    compare(build=build, route="slice")
