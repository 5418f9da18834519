"""A layer may get a weight as an argument, even one that it also reads by itself."""

import keras
import pytest
from keras import layers, ops

from tests.shared.oracle import BACKEND, compare, normal, only_on
from tests.shared.slices import MODES, assert_same
from tests.shared.trainers import framework

pytestmark = [pytest.mark.slow, pytest.mark.wide]
TABLE = (3, 5)
ARGUMENTS = {
    "Keras's variable": lambda table: (table, table),
    "the framework's": lambda table: (table.value, table.value),
    "and a tensor made of it": lambda table: (table.value, ops.tanh(table)),
}


class Lookup(layers.Layer):
    def call(self, x, keys, values):
        return x + ops.softmax(x @ ops.transpose(keys)) @ values


class Decoder(layers.Layer):
    def __init__(self, norms=0):
        super().__init__()
        self.table = self.add_weight(TABLE, keras.initializers.RandomNormal(0, 1, 1))
        self.stack = [layers.Dense(5, "tanh") for _ in range(4)]
        self.stack[1:1] = [layers.BatchNormalization() for _ in range(norms)]
        for layer in self.stack:
            layer.build((None, 5))
        self.lookup, self.built = Lookup(), True

    def call(self, x, keys, values, training=False):
        for layer in self.stack:
            x = self.lookup(layer(x), keys, values) * ops.tanh(self.table[0])
        return x


def table_of(network):
    return next(v for v in network.trainable_variables if tuple(v.shape) == TABLE)


def squares(network, x, arguments):
    tables = ARGUMENTS[arguments](table_of(network))
    return ops.sum(network(x, *tables, training=True) ** 2)


@pytest.mark.parametrize("mode", MODES.get(BACKEND, ["eager"])[:1])
@pytest.mark.parametrize(("norms", "remat"), [(0, False), (0, True), (1, False)])
@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_a_sliced_layer_gets_its_own_weight(arguments, norms, remat, mode):
    def loss_of(network, x):
        return squares(network, x, arguments)

    assert_same(lambda: Decoder(norms), loss_of, mode=mode, remat=remat)


@only_on("torch", because="a parameter has no copy there to tell its uses apart")
@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_and_has_the_plain_second_derivative(arguments, remat):
    def penalty(network, x):
        loss, table = squares(network, x, arguments), table_of(network).value
        return ops.sum(framework.autograd.grad(loss, table, create_graph=True)[0] ** 2)

    assert_same(Decoder, penalty, remat=remat)


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.built = Decoder(norms=1), Decoder(), True

    def call(self, x):
        table = self.first.table
        return self.second(self.first(x, table, table), table, table)


@pytest.mark.parametrize("remat", [False, True])
def test_so_does_a_layer_under_exact_batch_norm(remat):
    compare(
        build=Tied,
        data=(normal(12, 5), normal(12, 5, seed=1)),
        optimizer=lambda: keras.optimizers.SGD(0.02),
        batch_size=2,
        remat=remat,
    )
