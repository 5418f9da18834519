"""Code that the user has compiled, and state that Keras doesn't know of."""

import contextlib
import gc

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._keras import call_with, random
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    assert_exact,
    compare,
    fit,
    flat,
    fresh,
    large,
    mlp,
    normal,
    only_on,
    regression,
    tagger,
    tokens,
)
from tests.shared.own_losses import Net, told

TENSORFLOW = only_on("tensorflow", because="it needs `tf.function`")
COMPILES = only_on("tensorflow", "jax", because="torch keeps no trace")
DATA = regression(24)
BOTH_MODES = pytest.mark.parametrize("run_eagerly", [False, True])


def compiled(function, **options):
    if BACKEND == "jax":
        import jax

        return jax.jit(function, **options)
    import tensorflow as tf

    return tf.function(function, **options)


def with_compiled_call(dropout=0.0):
    class Compiled(keras.Model):
        def __init__(self):
            super().__init__()
            norm = layers.BatchNormalization(momentum=0.8)
            self.net = mlp(norm, layers.Dropout(dropout, seed=1))
            self(normal(2, 5))

        @compiled
        def call(self, x, training=False):
            return self.net(x, training=training)

    return Compiled()


@TENSORFLOW
@BOTH_MODES
def test_dropout_and_statistics_move_in_a_compiled_call(run_eagerly):
    options = {"steps": 1, "compiling": {"run_eagerly": run_eagerly}}
    compare(build=lambda: with_compiled_call(0.5), data=regression(8), **options)


@TENSORFLOW
def test_a_trace_from_before_is_not_used_and_none_is_left():
    goal = large(with_compiled_call)
    options = {"steps": 3, "normalization": "exact_batch"}
    model = accumulating("model", with_compiled_call, **options)
    for one, size in ((goal, 12), (model, 4)):
        one(DATA[0][:4], training=True)
        fit(one, DATA, size)
        one(DATA[0][:4], training=True)
        one(DATA[0][:12], training=True)
    assert_exact(model, goal, 0)


@COMPILES
@BOTH_MODES
@pytest.mark.parametrize("coupled_loss", ["auto", False])
@pytest.mark.slow
def test_a_keras_loss_in_a_compiled_function(run_eagerly, coupled_loss):
    inner = keras.losses.SparseCategoricalCrossentropy(ignore_class=0)

    def loss(y, p):
        return inner(y, p)

    # On jax nothing can be weighted inside, so it counts as any loss of the user's.
    # It is no mean over samples, so to vouch for it there gives other weights.
    is_wrong = BACKEND == "jax" and coupled_loss is False
    with pytest.raises(AssertionError) if is_wrong else contextlib.nullcontext():
        compare(
            build=lambda: tagger(mask_zero=False),
            data=tokens(),
            loss=compiled(loss),
            compiling={"run_eagerly": run_eagerly},
            coupled_loss=coupled_loss,
            route="cache" if BACKEND == "jax" and coupled_loss else "sum",
        )


@only_on("jax", because="only there is a compiled function given its seed")
def test_no_check_leaves_a_jit_without_its_noise():
    noise = compiled(lambda x, key: keras.random.normal(x.shape, seed=key))
    key, x = keras.random.SeedGenerator(1).next(), normal(3, 4)
    hooks = random.no_randomness()
    assert not flat([call_with(hooks, keras.random.normal, x.shape)]).std()
    assert (
        flat([call_with(hooks, noise, x, key)]).std() == flat([noise(x, key)]).std() > 0
    )


@COMPILES
def test_a_keras_loss_in_a_compiled_part_of_compute_loss():
    inner = keras.losses.Huber(reduction="sum")
    part = compiled(lambda y, p: inner(y, p) / 20)

    class Summing(Net):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return part(y, y_pred)

    compare(build=Summing, loss=None, route="cache" if BACKEND == "jax" else "sum")


@TENSORFLOW
def test_a_signature_still_converts_arguments():
    import tensorflow as tf

    signature = [tf.TensorSpec(None), tf.TensorSpec(())]
    scale = compiled(lambda x, k: x * tf.sqrt(k), input_signature=signature)
    compare(build=lambda: mlp(layers.Lambda(lambda x: scale(x, 2), (4,))))


class Counts(layers.Layer):
    """Counts its samples in a variable of the framework's own."""

    def build(self, shape):
        if BACKEND == "torch":
            self.register_buffer("seen", ops.zeros(()))
        else:
            import tensorflow as tf

            self.seen = tf.Variable(0.0, trainable=False)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        if training:
            add = self.seen.add_ if BACKEND == "torch" else self.seen.assign_add
            add(ops.cast(ops.shape(x)[0], "float32"))
        return x


@pytest.mark.wide
@only_on("tensorflow", "torch", because="jax has no variables of its own")
@BOTH_MODES
@pytest.mark.parametrize(
    "options",
    [{}, {"loss": lambda y, p: ops.mean(ops.square(y - p))}],
    ids=["stock", "own loss"],
)
def test_no_check_leaves_a_mark_on_the_frameworks_variables(run_eagerly, options):
    compiling = {"run_eagerly": run_eagerly}
    model = accumulating(
        "model", lambda: mlp(Counts()), compiling=compiling, steps=3, **options
    )
    told(lambda: fit(model, DATA, 4))
    assert flat([model.layers[1].seen]) == 24


@only_on("torch", because="it needs torch's modules")
def test_no_check_moves_torchs_statistics_or_its_generator():
    import torch

    def build():
        modules = torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.5)
        return mlp(*map(layers.TorchModuleWrapper, modules))

    goal, model = large(build), accumulating("model", build)
    for one in (goal, model):
        fresh(lambda one=one: fit(one, DATA, 4))
    assert_exact(model, goal, 0)
    found, expected = (flat(one.layers[1].module.buffers()) for one in (model, goal))
    np.testing.assert_allclose(found, expected, 1e-5)


@TENSORFLOW
def test_a_trace_of_a_sliced_layer_keeps_its_gradient():
    import tensorflow as tf

    plain, x = mlp(), tf.constant(DATA[0])
    sliced = ga.get_accumulator("layer", plain, micro_batch_size=5)
    inner = compiled(lambda x: sliced(x))
    # The inner trace is made for a function that is then dropped.
    compiled(lambda x: inner(x))(x)
    gc.collect()
    found = []
    for network in (plain, inner):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(network(x) ** 2)
        found.append(flat(tape.gradient(loss, plain.trainable_variables)))
    np.testing.assert_allclose(*found, 1e-4, 1e-5)
