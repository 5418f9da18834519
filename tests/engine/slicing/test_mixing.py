"""Layers that mix samples run on the whole window, and the rest in slices."""

import types

import keras
import numpy as np
import pytest
from keras import layers, ops

from tests.shared.models import (
    MIXING,
    Gated,
    Penalty,
    applying,
    around,
    sparse_on_average,
)
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    compare,
    fit,
    normal,
    only_on,
    regression,
)
from tests.shared.trainers import Narrow, framework, net

pytestmark = pytest.mark.eager


def check(build, most=4, data=None, **options):
    def counting():
        model = build()
        model(data[0])
        Narrow.most = 0
        return model

    data = data or regression(19)
    model = compare(build=counting, data=data, route="slice", **options)
    assert Narrow.most <= most
    return model


@pytest.mark.parametrize("kind", MIXING)
@pytest.mark.slow
def test_they_are_found_and_exact(kind):
    data = regression(19)
    check(MIXING[kind], fitting=lambda: {"validation_data": data})


@pytest.mark.slow
def test_spectral_normalization_moves_once():
    check(around(lambda: layers.SpectralNormalization(Narrow(4))))


@pytest.mark.slow
def test_mix_up():
    def build():
        inputs = keras.Input((5, 1, 1))
        mixed = layers.MixUp(alpha=2.0, seed=1)(inputs)
        return keras.Model(inputs, net(5, 2)(layers.Flatten()(mixed)))

    check(build, data=(normal(19, 5, 1, 1), normal(19, 2)))


class Clip(keras.Model):
    def __init__(self):
        super().__init__()
        self.images, self.texts = net(5, 3), net(2, 3)
        self.scale = self.add_weight((), "ones")

    def call(self, x):
        return self.scale * self.images(x[0]) @ ops.transpose(self.texts(x[1]))


@pytest.mark.slow
def test_a_model_that_outputs_its_similarity_matrix(capsys):
    def loss(_, scores):
        return -ops.diagonal(ops.log_softmax(scores))

    check(Clip, data=(regression(19), np.zeros(19)), loss=loss)
    assert "Slicing: 'clip" in capsys.readouterr().out


def test_a_stretch_of_a_graph_keeps_only_its_ends(capsys):
    def build():
        wide = [layers.Dense(2**14, "tanh"), layers.Dense(4)]
        return net(5, 2, *wide, Penalty(ops.max))

    fit(accumulating("model", build, steps=3), regression(24), 8)
    assert "keeps 0.0 MB" in capsys.readouterr().out


@pytest.mark.slow
def test_mixing_that_starts_from_token_ids():
    def build():
        table = layers.Embedding(7, 4)
        inputs = keras.Input((3,), dtype="int32")
        return keras.Sequential([inputs, table, Gated(), layers.Flatten(), Narrow(2)])

    ids = np.random.default_rng(0).integers(0, 7, (19, 3)).astype("int32")
    check(build, data=(ids, normal(19, 2)))


class Keeping(keras.Model):
    """Its loss reads a tensor that a layer has kept."""

    class Keeper(layers.Layer):
        notes = None

        def call(self, x):
            (self.notes or self).kept = x
            return x

    def __init__(self, in_an_object):
        super().__init__()
        self.keeper = self.Keeper()
        if in_an_object:
            self.keeper.notes = types.SimpleNamespace()
        self.net = net(5, 2, self.keeper)

    def call(self, x):
        return self.net(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        kept = sparse_on_average((self.keeper.notes or self.keeper).kept)
        return ops.mean(ops.square(y - y_pred)) + kept


@pytest.mark.parametrize("in_an_object", [False, True])
@pytest.mark.slow
def test_a_layer_that_keeps_a_tensor(in_an_object):
    check(lambda: Keeping(in_an_object), loss=None)


@only_on("tensorflow", because="Keras vectorizes text inside a model only there")
@pytest.mark.slow
def test_text_that_is_padded_to_the_longest_of_its_batch():
    def build():
        words = layers.TextVectorization(vocabulary=["a", "b"])
        rest = [layers.Embedding(4, 4), layers.GlobalAveragePooling1D(), Narrow(2)]
        return keras.Sequential([keras.Input((), dtype="string"), words, *rest])

    texts = framework.constant(["a b"] * 7 + ["b b a a"] + ["b"] * 11)
    check(build, data=(texts, normal(19, 2)))


@only_on("tensorflow", because="the others make sparse batches dense, or join them")
@pytest.mark.slow
def test_sparse_batches_are_joined():
    def build():
        inputs = keras.Input((5,), sparse=True)
        return keras.Sequential([inputs, layers.Dense(2), Penalty(ops.max)])

    x, y = regression(19)
    # A layer that takes a sparse tensor runs on the whole window.
    compare(
        build=build, data=(framework.sparse.from_dense(x), y), route="slice", rows=12
    )


@only_on("torch", because="elsewhere, Keras can't train this in a compiled step")
def test_layers_that_keras_rematerializes():
    def build(mode):
        with keras.RematScope(mode):
            return net(5, 2, layers.BatchNormalization(), Penalty(ops.max))

    builds = {"build": lambda: build("full"), "reference": lambda: build(None)}
    compare(route="slice", **builds, data=regression(19), normalization="exact_batch")


@only_on("tensorflow", "torch", because="jax has no hidden random state")
@pytest.mark.slow
def test_randomness_from_the_framework_runs_once_on_the_window():
    draw = framework.random.uniform if BACKEND == "tensorflow" else framework.rand
    # The two draws cancel only if the gradient is taken with the same noise.
    check(
        applying(lambda x: (lambda r: x * r / r)(1 + ops.array(draw(ops.shape(x))))),
        loss="dice",
    )


@only_on("torch", because="it is about torch's own classes")
def test_a_wrapped_torch_batch_norm():
    norms = []

    def make():
        norms.append(framework.nn.BatchNorm1d(4))
        return layers.TorchModuleWrapper(norms[-1], output_shape=(None, 4))

    check(around(make))
    for norm in norms[1:]:
        np.testing.assert_allclose(
            norm.running_var.cpu(), norms[0].running_var.cpu(), 1e-5
        )


@only_on("tensorflow", "torch", because="Keras doesn't train these on jax")
def test_a_stateful_rnn_that_is_built_for_the_window():
    def build():
        recurrent = layers.SimpleRNN(4, stateful=True)
        return keras.Sequential([keras.Input((3, 2), 12), recurrent, layers.Dense(2)])

    data = normal(24, 3, 2), normal(24, 2)
    compare(build=build, data=data, batch_size=12, micro_batch_size=4, route="slice")
