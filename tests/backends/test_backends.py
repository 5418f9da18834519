"""What differs between the frameworks, and what each refuses."""

import re
import weakref

import keras
import numpy as np
import pytest

import gradient_accumulator as ga
from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Function
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._keras.variables import raw_values
from tests.shared.models import SPARSE
from tests.shared.oracle import (
    BACKEND,
    ROOT,
    STRATEGIES,
    accumulating,
    assert_exact,
    compare,
    fit,
    flat,
    large,
    mlp,
    only_on,
    regression,
    run_python,
    tokens,
)
from tests.shared.updates import descent

TORCH = only_on("torch", because="it tests what only torch has")
JAX = only_on("jax", because="it tests what only jax has")


@pytest.mark.slow
def test_importing_loads_no_framework_beyond_those_that_keras_does():
    code = (
        "import sys, keras; before = set(sys.modules); import gradient_accumulator;"
        "print(*(set(sys.modules) - before))"
    )
    new = run_python(code).split()
    assert f"gradient_accumulator._backends.{BACKEND}" in new
    others = {"tensorflow", "jax", "torch"} - {BACKEND}
    assert not [name for name in new if others & set(name.split("."))]


TRAINING = """
import sys

import keras
import numpy as np
from keras import layers, ops

import gradient_accumulator as ga


def root(y, y_pred):
    return ops.sqrt(ops.mean(ops.square(y - y_pred)))


def network():
    middle = layers.BatchNormalization(gamma_regularizer="l2")
    return keras.Sequential([keras.Input((4,)), middle, layers.Dense(4, "sigmoid")])


def train(what, model, optimizer="sgd", loss="mse"):
    x = np.random.default_rng(0).random((4, 4), "float32")
    model.compile(optimizer, loss, metrics=["mae", root], run_eagerly=True)
    model.fit(x, x, batch_size=2, verbose=0)
    model.evaluate(x, x, verbose=0)
    model.train_on_batch(x, x)
    assert "tensorflow" not in sys.modules, what


def accumulating(strategy, target, **options):
    return ga.get_accumulator(strategy, target, steps=2, **options)


@ga.register_normalization("delegating")
def delegating(layer, steps):
    return ga.get_normalization("frozen")(layer, steps)


train("plain Keras", network())
losses = "mse", keras.losses.BinaryCrossentropy(), keras.losses.Dice(), root
for loss, clipper in zip(losses, ("global_norm", "adaptive", "auto", "zclip")):
    train(loss, accumulating("model", network(), clipper=clipper), loss=loss)
    train(loss, network(), accumulating("optimizer", "sgd", clipper=clipper), loss)
for name in ga.list_normalizations():
    train(name, accumulating("model", network(), normalization=name))
converted = accumulating("layer", network())
train("the layer strategy", converted, accumulating("optimizer", "sgd"))
"""


@pytest.mark.slow
@only_on("jax", "torch", because="on TensorFlow, Keras has loaded it already")
def test_training_does_not_load_tensorflow():
    """Keras imports it to serialize any object, which takes hundreds of megabytes."""
    run_python(TRAINING)


def test_only_the_backends_ask_which_backend_is_active():
    sources = (ROOT / "gradient_accumulator").rglob("*.py")
    asking = [p for p in sources if re.search(r"\.backend\(\)", p.read_text())]
    assert asking
    assert all("_backends" in path.parts for path in asking)


@TORCH
def test_torch_compile_is_declined_and_the_weights_are_the_same():
    with pytest.warns(UserWarning, match="jit_compile=True"):
        compare(compiling={"jit_compile": True})


@TORCH
@STRATEGIES
def test_no_autograd_graph_outlives_its_micro_batch(strategy):
    import torch

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    class Probe(keras.Layer):
        def call(self, x):
            counts.append(len(alive))
            return x

    alive, counts = weakref.WeakSet(), []
    model = accumulating(strategy, lambda: mlp(Probe()), steps=6)
    fit(model, regression(), 4)
    counts.clear()
    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        fit(model, regression(), 4)
    assert len(counts) == 12
    assert min(counts) == max(counts) > 0


@TORCH
def test_a_large_lookup_stays_sparse_and_large_gradients_are_freed_at_once():
    def build():
        wide = [keras.layers.Embedding(512, 512), keras.layers.Dense(512, "tanh")]
        inputs = keras.Input((None,), dtype="int32")
        return keras.Sequential([inputs, *wide, keras.layers.Dense(3, "softmax")])

    model, seen = compare(build=build, data=tokens(), loss=SPARSE), []
    table, kernel = (variable.value for variable in model.weights[:2])
    table.register_hook(lambda gradient: seen.append((gradient.is_sparse, kernel.grad)))
    fit(model, tokens(), 4)
    assert seen == [(True, None)] * 6


@JAX
def test_the_update_reuses_the_weights_buffers():
    model = accumulating("model", steps=2)
    x, y = regression(4)
    model.train_on_batch(x, y)
    before = model.weights[0].value
    model.train_on_batch(x, y)
    assert before.is_deleted()
    assert not model.weights[0].value.is_deleted()


def test_train_on_batch_cuts_the_arrays_that_it_is_given():
    goal, model = large(), accumulating("model", micro_batch_size=3)
    start = flat(goal)
    for one in (goal, model):
        one.train_on_batch(*regression(8))
    assert_exact(model, goal, start)
    parts = backend.buffers.split(backend.buffers.to_tensors(np.arange(3.0)), [1, 2])
    assert [flat([part]).tolist() for part in parts] == [[0], [1, 2]]


@JAX
def test_a_write_to_a_variable_outside_the_model_is_dropped_as_in_keras():
    outside = keras.Variable(0.0, name="outside", trainable=False)

    def count(x):
        outside.assign(outside + 1)
        return x

    def build():
        return mlp(keras.layers.Lambda(count, (4,)))

    compare(build=build, steps=1, coupled_loss=False)
    compare(build=build, route="slice")
    assert outside.numpy() == 0
    unlisted = Function(count, "XLA", Replicas(), state=[])
    with pytest.raises(ValueError, match="'outside', which is no part of the model"):
        backend.compiling.compile(unlisted)([0.0])


def test_a_gradient_may_be_a_variable_and_a_weight_an_array():
    optimizer, variable = descent(2)
    for value, weight in [(1.0, 3.0), (5.0, 1.0)]:
        gradient = keras.Variable([value, value])
        optimizer.apply([gradient], [variable], weight=np.array(weight))
    assert flat([variable]).tolist() == [-2, -2]


@TORCH
@pytest.mark.parametrize("coupled_loss", [False, True])
def test_a_loss_without_a_gradient_gets_the_error_that_keras_gives(coupled_loss):
    def constant(y, y_pred):
        return keras.ops.stop_gradient(keras.losses.huber(y, y_pred))

    model = accumulating("model", loss=constant, steps=2, coupled_loss=coupled_loss)
    with pytest.raises(ValueError, match="No gradients provided"):
        fit(model, regression(8), 4)


@pytest.mark.slow
def test_comparisons_switch_tf32_off_and_training_does_not(allows_tf32):
    class Penalty(keras.layers.Layer):
        def call(self, x):
            seen.append(allows_tf32())
            self.add_loss(keras.ops.mean(x * x))
            return x

    def clipper(gradients, variables):
        seen.append(allows_tf32())
        return gradients

    seen = []
    model = accumulating("model", lambda: mlp(Penalty()), steps=3)
    fit(model, regression(12), 4)
    # The probe, and then the training.
    assert False in seen
    assert seen[-1]
    seen.clear()
    assert ga.verify(model, *regression()).exact
    ga.register_clipper("watching")(clipper)
    ga.testing.check_clipper("watching")
    assert set(seen) == {False}
    assert allows_tf32()


def test_an_error_in_the_first_update_is_the_one_that_the_user_sees():
    def broken(gradients, variables):
        raise ZeroDivisionError("in the clipper")

    model = mlp()
    model.compile(ga.get_accumulator("optimizer", steps=2, clipper=broken), "mse")
    with pytest.raises(ZeroDivisionError, match="in the clipper"):
        fit(model, regression(), 4)


def test_raw_values_follow_a_stateless_scope():
    variable = keras.Variable(1.0)
    with keras.StatelessScope([(variable, 2.0)]):
        inside = raw_values([variable])
    assert flat([*inside, *raw_values([variable])]).tolist() == [2, 1]
