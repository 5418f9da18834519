"""On jax's devices in one process, what crosses them and what each one holds."""

import contextlib

import keras
import pytest
from keras import layers, ops

from benchmarks.collectives import count_collectives
from tests.shared.models import SPARSE, OwnStep
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    adam,
    compare,
    fit,
    large,
    latest_route,
    mlp,
    normal,
    normed,
    only_on,
    regression,
    sgd,
    tokens,
)
from tests.shared.padded import masked, texts
from tests.shared.sharding import assert_sums_are_cut_as

if BACKEND == "jax":
    import jax

pytestmark = [only_on("jax", because="only jax shards in one process"), pytest.mark.jax]


@pytest.fixture(autouse=True)
def _no_distribution_afterwards(on_cpu):
    yield
    keras.distribution.set_distribution(None)


def data_parallel():
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    return contextlib.nullcontext()


def model_parallel():
    devices = keras.distribution.list_devices()
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], devices)
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*kernel"] = (None, "model")
    keras.distribution.set_distribution(
        keras.distribution.ModelParallel(layout_map=layouts)
    )
    return contextlib.nullcontext()


def sums_in_three_windows(model):
    fit(model, regression(96), 4)
    return count_collectives(lambda: fit(model, regression(96), 4)).sums


def test_gradients_cross_the_devices_once_a_window():
    data_parallel()
    built_in = large(optimizer=lambda: sgd(gradient_accumulation_steps=8))
    assert sums_in_three_windows(built_in) == 24
    assert sums_in_three_windows(accumulating("model", steps=8)) == 3


def test_batch_norm_that_spans_the_devices_is_told_and_its_remedy_works(capsys):
    data_parallel()
    spanning = accumulating("model", normed, steps=8, normalization="batch")
    assert sums_in_three_windows(spanning) >= 24
    assert "after each micro-batch, as batch norm spans" in capsys.readouterr().out
    frozen = accumulating("model", normed, steps=8, normalization="frozen")
    assert sums_in_three_windows(frozen) == 3


def test_several_terms_are_counted_on_each_device():
    def build():
        inputs = keras.Input((6,), dtype="int32")
        hidden = keras.layers.Embedding(7, 4, mask_zero=True)(inputs)
        score = keras.layers.Dense(2)(keras.layers.Flatten()(hidden))
        tags = keras.layers.Dense(3, "softmax")(hidden)
        return keras.Model(inputs, {"tags": tags, "score": score})

    x, y = tokens(24)
    data = x, {"tags": y, "score": normal(24, 2)}
    loss = {"tags": SPARSE, "score": "mse"}
    model = compare("model", build, data, sgd, loss, scope=data_parallel)
    assert latest_route(model).per_device


@pytest.mark.slow
def test_trimmed_shares_of_different_lengths(cuts):
    ids = texts([2, 3, 9, 2, 16, 1, 4, 3])[0]

    def build():
        return masked(layers.GlobalAveragePooling1D())

    data = ids, normal(8, *build().output_shape[1:])
    options = {"micro_batch_size": 2, "trim_padding": True, "scope": data_parallel}
    compare(build=build, data=data, batch_size=8, **options)
    assert len(set(cuts[-1])) > 1


class Constrained(layers.Layer):
    """Names the mesh's axis, which one device alone doesn't have."""

    def call(self, x):
        if (distribution := keras.distribution.distribution()) is None:
            return x
        layout = distribution.get_data_layout(x.shape)
        return jax.lax.with_sharding_constraint(x, layout.backend_layout)

    def compute_output_shape(self, shape):
        return shape


def test_a_layer_that_places_its_own_tensors(capsys):
    compare(build=lambda: mlp(Constrained()), scope=data_parallel)
    assert "fails on one device's share" in capsys.readouterr().out


@pytest.mark.parametrize("strategy", ["model", "optimizer"])
def test_each_sum_is_cut_as_its_variable(strategy):
    model = compare(strategy, optimizer=adam, scope=model_parallel)
    assert_sums_are_cut_as(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        {"build": normed, "normalization": "exact_batch"},
        {"build": OwnStep, "loss": None, "route": "slice"},
        {"loss": lambda y, y_pred: ops.std(y - y_pred), "route": "cache"},
    ],
    ids=["exact_batch", "own step", "coupled loss"],
)
def test_a_sharded_model_on_the_other_routes(case):
    model = compare(scope=model_parallel, **case)
    assert not model.trainable_variables[0].value.is_fully_replicated
