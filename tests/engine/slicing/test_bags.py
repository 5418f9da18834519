import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

from tests.shared.oracle import (
    BACKEND,
    accumulating,
    assert_exact,
    compare,
    distance,
    fit,
    flat,
    fresh,
    large,
    normal,
)
from tests.shared.remat import recomputing
from tests.shared.slices import assert_same, sliced

pytestmark = [pytest.mark.eager, pytest.mark.wide]
TILES, TILE = 6, (3, 2)
DATA = normal(8, TILES, *TILE), normal(8, 2, seed=1)


def gently():
    return keras.optimizers.SGD(0.05, momentum=0.9)


def norm():
    return layers.BatchNormalization(momentum=0.8)


def stack(middle=layers.Identity, depth=2):
    pairs = [(layers.Dense(4, "tanh"), middle()) for _ in range(depth)]
    return [*keras.tree.flatten(pairs), layers.GlobalAveragePooling1D()]


def encoder(*options):
    return keras.Sequential([keras.Input(TILE), *stack(*options)])


def over_time(network, bags):
    return layers.TimeDistributed(network)(bags)


def each_over_time(network, bags):
    for layer in network.layers:
        bags = layers.TimeDistributed(layer)(bags)
    return bags


def by_reshape(network, bags):
    return ops.reshape(network(ops.reshape(bags, (-1, *TILE))), (-1, TILES, 4))


def each_by_reshape(network, bags):
    def run(rows):
        for layer in network.layers:
            rows = layer(rows)
        return rows

    return by_reshape(run, bags)


class Folding(layers.Layer):
    """It takes bags of any size."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def call(self, bags):
        rows = self.network(ops.reshape(bags, (-1, *TILE)))
        return ops.reshape(rows, (*ops.shape(bags)[:2], 4))

    def compute_output_shape(self, shape):
        return (*shape[:2], 4)


def in_own_code(network, bags):
    return Folding(network)(bags)


def classifier(fold, make=encoder, tiles=TILES):
    rows = fold(make(), bags := keras.Input((tiles, *TILE)))
    scores = layers.Dense(1, use_bias=False)(rows)
    pooled = ops.sum(layers.Softmax(axis=1)(scores) * rows, 1)
    return keras.Model(bags, layers.Dense(2)(pooled))


def compare_bags(build, **options):
    """Returns the rows in each slice."""
    options = {"optimizer": gently, "batch_size": 2, "steps": 2, **options}
    with recomputing() as (_, rows):
        compare(build=build, data=DATA, rows=4 * TILES, **options)
    return set(rows)


@pytest.mark.parametrize(
    "fold", [over_time, each_over_time, by_reshape, each_by_reshape, in_own_code]
)
def test_a_bags_rows_go_through_their_network_in_slices(fold):
    assert compare_bags(lambda: classifier(fold), remat=True) == {1}


@pytest.mark.slow
def test_a_loss_of_the_window_gets_the_same_slices_twice():
    def in_batch(y, p):
        return ops.mean(ops.logsumexp(y @ ops.transpose(p), -1))

    options = {"loss": in_batch, "route": "cache", "remat": True}
    assert compare_bags(lambda: classifier(over_time), **options) == {1}


@pytest.mark.parametrize(
    ("fold", "remat"), [(over_time, True), (over_time, False), (in_own_code, True)]
)
@pytest.mark.slow
def test_bags_may_differ_in_size(fold, remat):
    def build():
        return classifier(fold, tiles=None)

    sizes = 7, 12, 9, 2
    bags = [(normal(1, n, *TILE, seed=n), normal(1, 2, seed=n)) for n in sizes]
    goal = fresh(build)
    # Compiled for any length on TensorFlow, Keras's `TimeDistributed` is wrong.
    built_in = keras.optimizers.SGD(0.05, gradient_accumulation_steps=2)
    goal.compile(built_in, "mse", run_eagerly=True)
    descent, compiling = lambda: keras.optimizers.SGD(0.05), {"run_eagerly": False}
    model = accumulating(
        "model", build, descent, "mse", compiling, steps=2, remat=remat
    )
    start = flat(goal)
    with recomputing() as (_, rows):
        for bag in bags:
            goal.train_on_batch(*bag), model.train_on_batch(*bag)
    assert bool(rows) == remat
    assert distance(model, goal, start) < 1e-5


@pytest.mark.parametrize("steps", [2, 1])
@pytest.mark.parametrize("depth", [3, 1])
@pytest.mark.parametrize("fold", [by_reshape, in_own_code])
@pytest.mark.slow
def test_batch_norm_gets_the_statistics_of_all_the_windows_tiles(fold, depth, steps):
    def build():
        return classifier(fold, lambda: encoder(norm, depth))

    rows = compare_bags(build, remat=True, route="slice", steps=steps)
    assert rows <= {1, 2}


@pytest.mark.parametrize("steps", [2, 1])
@pytest.mark.slow
def test_under_time_distributed_each_step_has_statistics_of_its_own(steps):
    def build():
        return classifier(over_time, lambda: encoder(norm))

    assert not compare_bags(build, remat=True, steps=steps)


@pytest.mark.slow
def test_frozen_batch_norm_is_sliced_like_any_layer():
    def build():
        return classifier(over_time, lambda: encoder(norm))

    def trained(remat):
        model = accumulating(
            "model", build, gently, normalization="frozen", remat=remat
        )
        fit(model, DATA, 2)
        return model

    with recomputing() as (_, rows):
        assert_exact(trained(True), trained(False), flat(fresh(build)))
    assert rows


@pytest.mark.slow
def test_each_tile_has_its_own_dropout():
    def make():
        ones = layers.Dense(64, bias_initializer="ones", kernel_initializer="zeros")
        dropping = [ones, layers.Dropout(0.5, seed=1), layers.Flatten()]
        return keras.Sequential([keras.Input(TILE), *dropping])

    bags = keras.Input((TILES, *TILE))
    model = sliced(keras.Model(bags, over_time(make(), bags)), 8, remat=True)
    with recomputing() as (_, rows):
        outputs = ops.convert_to_numpy(model(DATA[0], training=True))
    assert rows
    assert len(np.unique(outputs.reshape(8 * TILES, -1), axis=0)) == 8 * TILES


@pytest.mark.parametrize(
    "mode", ["eager", "graph" if BACKEND == "tensorflow" else "XLA"]
)
@pytest.mark.slow
def test_a_sliced_layer_with_remat_slices_its_bags(mode):
    def loss(network, x):
        return ops.sum(ops.square(network(x)))

    mode = "eager" if BACKEND == "torch" else mode
    with recomputing() as (_, rows):
        assert_same(lambda: classifier(over_time), loss, DATA[0], mode, remat=True)
    assert set(rows) == {4, 2}


@pytest.mark.slow
def test_a_sliced_layer_under_time_distributed_takes_the_steps_in_slices():
    goal = large(lambda: classifier(over_time), gently)
    model = fresh(lambda: classifier(over_time, lambda: sliced(encoder(), 5)))
    model.compile(gently(), "mse")
    start = flat(goal)
    with recomputing() as (_, rows):
        fit(goal, DATA, 2), fit(model, DATA, 2)
    assert set(rows) == {5}
    assert_exact(model, goal, start)


@pytest.mark.slow
def test_a_sliced_layer_keeps_its_size_under_exact_batch_norm():
    def build(wrap=lambda x: sliced(x, 2)):
        return keras.Sequential(
            [keras.Input(TILE), wrap(encoder(norm)), layers.Dense(2)]
        )

    data = normal(24, *TILE), normal(24, 2, seed=1)
    reference = functools.partial(build, lambda x: x)
    options = {"optimizer": gently, "batch_size": 6, "steps": 2, "rows": 2}
    compare(build=build, reference=reference, data=data, **options)


@pytest.mark.slow
def test_and_so_it_does_for_the_rows_of_bags():
    def build(wrap=lambda x: sliced(x, 5)):
        return classifier(by_reshape, lambda: wrap(encoder(norm, 1)))

    reference = functools.partial(build, lambda x: x)
    assert 5 in compare_bags(build, reference=reference, route="slice")
