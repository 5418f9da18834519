"""Batch norm with the large batch's gradients and moving statistics."""

import contextlib

import keras
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from tests.shared.models import Penalty
from tests.shared.norms import EXACT_BATCH, Block, gently, norm, stored
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    compare,
    distance,
    fit,
    flat,
    large,
    mlp,
    normal,
    normed,
    only_on,
    regression,
    tagger,
    tokens,
)

pytestmark = pytest.mark.eager


def residual():
    """Seven calls in training mode, four of them on the longest path."""
    inputs, shared = keras.Input((4, 4, 2)), norm()
    x = norm()(layers.Conv2D(3, 2, activation="tanh")(inputs))
    inner = keras.Sequential(
        [layers.Conv2D(3, 1, activation="tanh"), norm(), norm(trainable=False)]
    )
    x = shared(inner(x)) + norm(axis=1)(x) + shared(ops.tanh(x)) + norm()(x)
    x = norm(scale=False)(ops.tanh(x))
    return keras.Model(inputs, layers.Dense(2)(layers.Flatten()(x)))


@pytest.mark.parametrize(
    ("batch_size", "store", "told"),
    [(1, "auto", "level by level, for a depth of 4 "), (3, None, "9 sweeps")],
)
@pytest.mark.slow
def test_residual_nested_and_shared_layers(batch_size, store, told, capsys):
    data = normal(11, 4, 4, 2), normal(11, 2, seed=1)
    options = {"steps": 6 // batch_size, **stored(store)}
    compare(
        build=residual, data=data, optimizer=gently, batch_size=batch_size, **options
    )
    assert capsys.readouterr().out.count(told) == 1


@pytest.mark.parametrize(
    "mode", [{"run_eagerly": True}, {"jit_compile": BACKEND != "torch"}]
)
@pytest.mark.slow
def test_layers_inside_custom_layers(mode):
    def build():
        return mlp(Block(), layers.Dense(4, "tanh"), norm())

    compare(
        build=build,
        data=regression(22),
        optimizer=gently,
        compiling=mode,
        **EXACT_BATCH,
    )


@pytest.mark.parametrize("store", ["auto", None])
@pytest.mark.slow
def test_masks_and_renormalization(store):
    def build():
        return tagger(norm(), layers.Dense(4, "tanh"), norm(renorm=True))

    loss = "sparse_categorical_crossentropy"
    compare(
        build=build,
        data=tokens(18),
        optimizer=gently,
        loss=loss,
        batch_size=2,
        **stored(store),
    )


@pytest.mark.parametrize("loss", ["mse", "dice"])
@pytest.mark.slow
def test_validation_where_the_model_always_asks_for_training(loss):
    def build():
        inputs = keras.Input((5,))
        x = norm()(layers.Dense(4, "tanh")(inputs), training=True)
        return keras.Model(inputs, layers.Dense(2, "sigmoid")(x))

    x, y = regression(12)
    data = x, (y > 0).astype("float32")
    options = {"fitting": lambda: {"validation_data": data}, **EXACT_BATCH}
    options["route"] = "cache" if loss == "dice" else "sum"
    compare("model", build, data, gently, loss, **options)


def test_values_far_from_zero_do_not_cancel():
    x, y = regression(24)

    def build():
        return keras.Sequential([keras.Input((5,)), norm(), layers.Dense(2)])

    goal, model = (
        large(build, gently),
        accumulating("model", build, gently, steps=6, **EXACT_BATCH),
    )
    start = flat(goal.trainable_weights)
    fit(goal, (x, y), 12)
    fit(model, (x + 1000, y), 2)
    assert distance(model.trainable_weights, goal.trainable_weights, start) < 1e-3


@pytest.mark.slow
def test_sweeps_stop_at_the_layer_that_they_settle_whatever_the_steps():
    calls = []

    class Last(layers.Layer):
        def call(self, x):
            calls.append(1)
            return x

    counts = []
    for steps in (2, 6):
        model = accumulating(
            "model", lambda: normed(norm(), Last()), steps=steps, **stored(None)
        )
        fit(model, regression(24), 4)
        counts.append(len(calls))
        calls.clear()
    # In a graph the count is of traces; torch makes three passes of five to the end.
    fit(model, regression(24), 4)
    assert len(calls) == (3 * 6 if BACKEND == "torch" else 0)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("store", ["auto", None])
@pytest.mark.parametrize("loss", ["mse", "dice"])
@pytest.mark.slow
def test_seeds_advance_once_for_each_micro_batch(loss, store):
    def build():
        return mlp(norm(), layers.Dropout(0.5, seed=1), norm(), activation="sigmoid")

    swept = accumulating("model", build, loss=loss, steps=3, **stored(store))
    plain = accumulating("model", build, steps=3, normalization="frozen")
    for model in (swept, plain):
        fit(model, regression(24), 4)
    seeds = [flat(model.layers[2].variables).tolist() for model in (swept, plain)]
    assert seeds[0] == seeds[1] == [1, 6]


def test_the_cost_is_logged_where_keras_logs(caplog, capsys):
    keras.config.disable_interactive_logging()
    try:
        with caplog.at_level("INFO", "absl"):
            fit(accumulating("model", normed, steps=2, **EXACT_BATCH), regression(8), 4)
    finally:
        keras.config.enable_interactive_logging()
    assert "level by level" in caplog.text
    assert not capsys.readouterr().out


@only_on("torch", because="elsewhere, Keras can't rematerialize batch norm")
@pytest.mark.parametrize(
    "options",
    [
        {"normalization": "exact_batch"},
        {"normalization": "exact_batch", "coupled_loss": True, "route": "cache"},
        {"normalization": "batch", "steps": 1, "batch_size": 12},
    ],
)
@pytest.mark.parametrize("inside", ["layers", "model"])
def test_rematerialized_batch_norm(inside, options):
    compare(build=lambda: rematerialized(inside, 1 + (inside == "layers")), **options)


def rematerialized(inside, depth):
    with keras.RematScope():
        kinds = (lambda: layers.Dense(3, "tanh"), layers.BatchNormalization)
        middle = [make() for make in kinds * depth]
        if inside == "model":
            return mlp(*middle)
    return mlp(*middle)


@only_on("torch", because="elsewhere, Keras can't rematerialize batch norm")
def test_a_rematerialized_deep_model_is_exact_unless_keras_loses_training():
    is_lost = not keras.__version__.startswith("3.15.")
    told = pytest.raises(ga.InexactWarning, match="and the model outside it")
    with told if is_lost else contextlib.nullcontext():
        compare(build=lambda: rematerialized("model", 2), **EXACT_BATCH)
    refused = pytest.raises(ValueError, match="and the model outside it")
    with refused if is_lost else contextlib.nullcontext():
        compare(build=lambda: rematerialized("model", 2))


@pytest.mark.parametrize("normalization", ["frozen", "group"])
def test_other_normalizations_under_rematerialization(normalization):
    def build(mode="list_of_layers"):
        with keras.RematScope(mode, layer_names=["norm"]):
            return normed()

    def reference():
        return ga.get_accumulator("layer", build(None), normalization=normalization)

    # In TensorFlow's graphs, Keras can't rematerialize a layer that takes `training`.
    options = {"compiling": {"run_eagerly": BACKEND == "tensorflow"}}
    compare(build=build, reference=reference, normalization=normalization, **options)


@only_on("torch", because="elsewhere, Keras can't rematerialize `add_loss`")
def test_a_rematerialized_layer_that_adds_a_sum():
    def build():
        with keras.RematScope():
            return mlp(Penalty(keras.ops.sum))

    compare(build=build, coupled_loss=False)
