"""The layer strategy with `micro_batch_size`, in loops of the user's own."""

import pickle

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import gradient_accumulator as ga
from tests.shared.models import SPARSE, Penalty
from tests.shared.oracle import (
    BACKEND,
    compare,
    distance,
    fit,
    flat,
    fresh,
    large,
    mlp,
    normal,
    normed,
    only_on,
    regression,
    sgd,
    tagger,
    tokens,
)
from tests.shared.slices import MODES, X, assert_same, run, sliced
from tests.shared.trainers import Narrow, framework, gradients, net, slope, spread

TAPED = only_on("tensorflow", "torch", because="jax has no gradient of None")


def penalized(network, x):
    """Calls the network three times, and takes a second derivative."""
    outputs = network(x) * network(ops.flip(x, 0))
    return spread(outputs) + ops.sum(ops.square(slope(network, x)))


@pytest.mark.parametrize("mode", MODES.get(BACKEND, ["eager"]))
@pytest.mark.slow
def test_several_calls_and_second_derivatives(mode):
    assert_same(lambda: net(5, 2), penalized, mode=mode)


@settings(max_examples=8)
@given(st.integers(2, 9), st.integers(1, 10))
@pytest.mark.slow
def test_any_batch_in_any_slices(count, size):
    assert_same(lambda: net(5, 2), lambda f, x: spread(f(x)), X[:count], size=size)


class Nested(layers.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = Narrow(2), Narrow(2)

    def build(self, _):
        self.first.build((None, 5))
        self.second.build((None, 5))

    def call(self, inputs, factor=1.0, training=False):
        one = self.first(inputs["x"] * inputs["shared"]) * factor * (1 + training)
        constants = ops.sum(self.first.kernel), ops.array(True), None, "word"
        return {
            "one": [one, ops.argmax(one, 1)],
            "two": self.second(inputs["x"]),
        }, constants


def nested():
    layer = Nested()
    layer.build(None)
    return layer


@pytest.mark.parametrize("mode", MODES.get(BACKEND, ["eager"])[:2])
def test_nested_arguments_and_results_and_an_unused_one(mode):
    def loss_of(network, x):
        shared = ops.sum(network.second.bias) + ops.ones((1, 5))
        inputs = {"x": x, "shared": shared}
        outputs, (total, flag, *rest) = network(inputs, factor=0.5, training=True)
        assert rest == [None, "word"]
        one, index = outputs["one"]
        factor = ops.cast(ops.sum(index), "float32") * ops.cast(flag, "float32")
        return spread(one) * factor + ops.square(total)

    assert_same(nested, loss_of, mode=mode)


@pytest.mark.slow
def test_masks_go_in_and_come_out():
    def build():
        return keras.Sequential(
            [keras.Input((None, 4)), layers.GRU(3, return_sequences=True)]
        )

    def model(wrap):
        return lambda: tagger(wrap(build()))

    compare(
        build=model(sliced), reference=model(lambda x: x), data=tokens(), loss=SPARSE
    )
    ids = tokens()[0]
    loss = keras.losses.SparseCategoricalCrossentropy()
    assert_same(tagger, lambda f, x: loss(tokens()[1], f(x)), ids)


def test_added_losses_and_regularizers():
    def build():
        return net(5, 2, Penalty(ops.max), Narrow(3, activity_regularizer="l2"))

    assert_same(build, lambda f, x: spread(f(x)) + sum(f.losses))


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("mode", MODES.get(BACKEND, ["eager"])[:2])
def test_both_passes_see_the_same_dropout_and_each_slice_its_own(mode, seed):
    ones = layers.Dense(40, use_bias=False, kernel_initializer="ones")
    network = keras.Sequential(
        [keras.Input((12,)), ones, layers.Dropout(0.5, seed=seed)]
    )
    weights = ops.array(normal(12, 40))
    x, layer = np.eye(12, dtype="float32"), sliced(network)
    value, (gradient,) = run(layer, lambda f, x: f(x, training=True) * weights, x, mode)
    np.testing.assert_allclose(flat([gradient]), flat([value]), 1e-6)
    masks = flat([value]).reshape(12, 40) != 0
    assert 0.4 < masks.mean() < 0.6
    assert len(np.unique(masks, axis=0)) == 12
    first, second = (flat([layer(x, training=True)]) for _ in range(2))
    assert not np.array_equal(first, second)
    assert np.array_equal(flat([layer(x)]), np.ones(480))


def test_noise_that_the_batch_shares_stays_shared():
    def build():
        return net(5, 2, layers.Dropout(0.5, noise_shape=(1, 4), seed=3))

    assert_same(build, lambda f, x: spread(f(x, training=True) + f(x, training=True)))


@only_on("tensorflow", "torch", because="jax has no global generator under `jit`")
def test_unseeded_noise_is_replayed():
    keras.utils.set_random_seed(0)
    noise = layers.Lambda(lambda x: x * keras.random.normal(ops.shape(x)), (6,))
    ones = layers.Dense(6, use_bias=False, kernel_initializer="ones")
    layer = sliced(keras.Sequential([keras.Input((8,)), ones, noise]))
    value, (gradient,) = run(
        layer, lambda f, x: f(x), np.eye(8, dtype="float32"), "eager"
    )
    np.testing.assert_allclose(flat([gradient]), flat([value]), 1e-6)
    assert len(set(flat([value]))) == 48


@pytest.mark.parametrize("mode", MODES.get(BACKEND, ["eager"])[1::-1])
@pytest.mark.slow
def test_exact_batch_with_a_second_derivative(mode):
    def loss_of(network, x):
        if BACKEND == "jax":  # A nested `grad` may not write the moving statistics.
            return spread(network(x, training=True))
        return ops.sum(ops.square(slope(lambda x: network(x, training=True) ** 3, x)))

    def build():
        return net(5, 2, layers.BatchNormalization(momentum=0.5))

    assert_same(build, loss_of, mode=mode, normalization="exact_batch")


def test_batch_sees_each_slice_with_no_warning_and_group_norm_is_exact():
    layer = sliced(normed(), normalization="batch")
    first = X[: layer.micro_batch_size]
    ours, wanted = layer(X, training=True), ga.unwrap(layer)(first, training=True)
    np.testing.assert_allclose(flat([ours[: len(first)]]), flat([wanted]), 1e-5, 1e-6)
    layer = sliced(normed(), normalization="group")
    assert isinstance(layer.layers[1], layers.GroupNormalization)
    np.testing.assert_allclose(
        flat([layer(X)]), flat([ga.unwrap(layer)(X)]), 1e-5, 1e-6
    )


@only_on("tensorflow", because="only its tapes allow this")
def test_a_gradient_is_that_of_the_weights_that_the_call_saw():
    found = []
    for network in (fresh(mlp), sliced(fresh(mlp))):
        with framework.GradientTape() as tape:
            loss = spread(network(X))
        for variable in network.trainable_variables:
            variable.assign(variable * 2)
        found.append(flat(tape.gradient(loss, network.trainable_variables)))
    np.testing.assert_allclose(*found, 1e-4, 1e-6)


def test_a_weight_that_is_no_part_of_the_layer_gets_its_gradient():
    def build():
        outsider = fresh(lambda: net(4, 4))
        network = net(5, 2, layers.Lambda(lambda x: outsider(x), (4,)))
        return network, outsider.trainable_variables

    found = []
    for wrap in (lambda x: x, sliced):
        network, variables = build()
        _, grads = gradients(lambda f=network: spread(wrap(f)(X)), variables)  # noqa: B023
        found.append(flat(grads))
    np.testing.assert_allclose(*found, 1e-4, 1e-6)


@TAPED
def test_a_variable_of_the_frameworks_own_gets_its_gradient():
    is_torch = BACKEND == "torch"
    own = (
        framework.ones((), requires_grad=True) if is_torch else framework.Variable(1.0)
    )
    variable = type("Own", (), {"value": own})() if is_torch else own
    network = net(5, 2, layers.Lambda(lambda x: x * own, (4,)))
    found = [
        flat(gradients(lambda f=f: spread(f(X)), [variable])[1])
        for f in (network, sliced(network))
    ]
    np.testing.assert_allclose(*found, 1e-4)


def test_a_layer_that_starts_to_mix_is_noticed():
    class Late(layers.Layer):
        is_on = False

        def call(self, x):
            if self.is_on:
                self.add_loss(ops.max(x))
            return x

    network = net(5, 2, Late())
    layer = sliced(network)
    layer(X)
    network.layers[1].is_on = True
    found = [(f(X), flat(f.losses))[1] for f in (layer, network)]
    assert found[0] == pytest.approx(found[1])


@pytest.mark.slow
def test_in_a_plain_model_with_fit_and_verify():
    def build(wrap):
        return lambda: keras.Sequential([keras.Input((5,)), wrap(net(5, 2))])

    goal, model = large(build(lambda x: x), loss="dice"), fresh(build(sliced))
    model.compile(sgd(), "dice")
    start, data = flat(goal), regression(19)
    assert ga.verify(model, *data).exact
    fit(goal, data, 12)
    fit(model, data, 12)
    assert distance(model, goal, start) < 1e-5
    assert type(ga.unwrap(model).layers[0]) is keras.Sequential
    inexact = sliced(normed(), normalization="batch")
    inexact.compile(sgd(), "mse")
    assert "'norm'" in ga.verify(inexact, *data).causes[0]


def test_a_sliced_model_and_the_plain_one_each_have_their_own_step():
    network = net(5, 2)
    network.compile(sgd(), "mse")
    layer, data = sliced(network), regression(12)
    network.train_on_batch(*data)
    Narrow.most = 0
    layer.train_on_batch(*data)
    assert Narrow.most == 4


def test_a_sliced_model_trains_with_an_accumulating_optimizer():
    goal, model, data = large(), sliced(fresh(mlp)), regression(24)
    model.compile(ga.get_accumulator("optimizer", sgd(), steps=2), "mse")
    start = flat(goal)
    expected = fit(goal, data, 12, validation_data=data)
    logs = fit(model, data, 6, validation_data=data)
    assert distance(model, goal, start) < 1e-5
    np.testing.assert_allclose(logs["val_loss"], expected["val_loss"], 1e-5)


@pytest.mark.parametrize("kind", ["graph", "layer", "whole"])
def test_it_saves_loads_and_unwraps(kind, tmp_path):
    def build(wrap):
        if kind == "whole":
            return wrap(normed())
        inputs = keras.Input((5,))
        inner = normed() if kind == "graph" else layers.Dense(2)
        return keras.Model(inputs, wrap(inner)(inputs))

    model = build(lambda x: sliced(x, 3, normalization="frozen"))
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    other = build(lambda x: x)
    other.load_weights(tmp_path / "model.weights.h5")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for copy in (loaded, pickle.loads(pickle.dumps(model)), other, ga.unwrap(loaded)):
        np.testing.assert_allclose(flat([copy(X)]), flat([model(X)]), 1e-5, 1e-6)
    layer = loaded if kind == "whole" else loaded.layers[1]
    assert layer.micro_batch_size == 3
    assert layer.get_config()["normalization"] == "frozen"
    assert not hasattr(ga.unwrap(layer), "micro_batch_size")
    assert ga.unwrap(layer).weights[0] is layer.weights[0]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (mlp, {"micro_batch_size": 0}, "micro_batch_size=0"),
        (mlp, {"micro_batch_size": "auto"}, "Only the model strategy"),
        (mlp, {"micro_batch_size": 2, "steps": 2}, "steps=2"),
        (sgd, {"micro_batch_size": 2}, "must be a Keras layer"),
        (
            lambda: ga.get_accumulator("model", mlp()),
            {"micro_batch_size": 2},
            "already",
        ),
    ],
)
def test_bad_arguments(target, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ga.get_accumulator("layer", target(), **options)


def test_slicing_again_replaces_the_size_and_the_model_strategy_refuses_it():
    layer = sliced(sliced(mlp()), 2)
    assert type(layer.without_accumulation()) is keras.Sequential
    assert layer.micro_batch_size == 2
    with pytest.raises(ValueError, match="sliced already"):
        ga.get_accumulator("model", layer)
