"""Exact batch norm, level by level, in a sliced step and in a sliced layer."""

import contextlib
import gc
import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._keras import Sandbox
from tests.shared.levels import HOST_ONLY, Counted, Twice, dense, filling, open_files
from tests.shared.norms import EXACT_BATCH, gently, norm, stored
from tests.shared.oracle import (
    BACKEND,
    compare,
    distance,
    fit,
    flat,
    fresh,
    mlp,
    regression,
)
from tests.shared.slices import X, assert_same, run, sliced
from tests.shared.trainers import (
    DATA,
    Narrow,
    Trainer,
    compare_steps,
    contrast,
    framework,
    net,
    slope,
    spread,
    wrapped,
)

pytestmark = pytest.mark.eager


def deep(*more, inputs=5, outputs=2):
    middle = norm(), Narrow(4, "tanh"), *more, norm(), Narrow(4, "tanh"), norm()
    return net(inputs, outputs, *middle)


def encoder(*more):
    return Trainer(contrast, optimizer=gently, net=deep(*more))


def in_training(network, x):
    return spread(network(x, training=True))


@pytest.mark.slow
def test_an_own_step(tmp_path, capsys):
    model = compare_steps(encoder, **stored(tmp_path))
    assert capsys.readouterr().out.count("level by level, for a depth of 3 ") == 1
    assert not open_files(tmp_path)
    assert ga.verify(model, *DATA, batch_size=4).exact


def gan():
    def step(self, data):
        real, noise = data[0]

        def score(x):
            return ops.mean(ops.softplus(self.critic(x, training=True)))

        def fake():
            return self.maker(noise, training=True)

        self.descend("critic", lambda: score(-real) + score(ops.stop_gradient(fake())))
        return self.descend("maker", lambda: -score(fake()))

    parts = {"maker": deep(inputs=3, outputs=5), "critic": deep(outputs=1)}
    return Trainer(step, tuple(parts), gently, **parts)


@pytest.mark.slow
def test_networks_that_feed_each_other_and_take_turns(tmp_path):
    compare_steps(gan, **stored(tmp_path))
    assert not open_files(tmp_path)


class Centred(layers.Layer):
    def call(self, x):
        return x - 0.5 * ops.mean(x, 0)


@pytest.mark.slow
@HOST_ONLY
def test_the_stretch_before_a_layer_that_mixes_samples(capsys):
    def build():
        return mlp(norm(), Twice(), dense(), norm(), dense(), Centred(), norm())

    compare("model", build, regression(20), gently, route="slice", **EXACT_BATCH)
    assert "level by level, for a depth of 4 " in capsys.readouterr().out


class Wrapper(keras.Model):
    def __init__(self):
        super().__init__()
        self.backbone, self.norm, self.head = deep(outputs=4), norm(), Narrow(2)
        self(X[:1])

    def call(self, x, training=None):
        return self.head(self.norm(ops.tanh(self.backbone(2 * x))))


@pytest.mark.slow
def test_a_subclass_around_a_backbone(capsys):
    assert_same(Wrapper, in_training, **EXACT_BATCH)
    assert "level by level, for a depth of 4 " in capsys.readouterr().out


@HOST_ONLY
def test_a_layer_runs_twice_on_each_slice(sizes):
    network = sliced(fresh(lambda: deep(Counted())), **EXACT_BATCH)
    run(network, in_training, X, "eager")
    sizes.clear()
    run(network, in_training, X, "eager")
    assert sizes == [4, 4, 3] * 2


@pytest.mark.parametrize("build", [deep, Wrapper])
@pytest.mark.slow
def test_a_gradient_penalty(build):
    def loss_of(network, x):
        def call(x):
            # On jax, the statistics must not move inside the inner gradient.
            with Sandbox():
                return ops.tanh(network(x, training=True))

        return ops.mean(ops.square(slope(call, x))) + in_training(network, x)

    assert_same(build, loss_of, **stored("memory"))


@pytest.mark.slow
def test_a_second_derivative_sees_the_dropout_of_the_first_pass():
    def build():
        shared = layers.Dropout(0.3, seed=1)
        return deep(layers.Dropout(0.5), Twice(shared, norm(), shared))

    def first_order(nested):
        keras.utils.set_random_seed(0)
        network, found = sliced(build(), **EXACT_BATCH), []

        def call(x):
            return ops.tanh(network(x, training=True))

        def loss_of(network, x):
            found.append(slope(call, x))
            return ops.sum(ops.square(found[0]))

        if nested:
            return run(network, loss_of, X, "eager")[0]
        if BACKEND != "torch":
            with keras.StatelessScope():
                return loss_of(network, ops.array(X))
        x = ops.array(X).requires_grad_()
        call(x).sum().backward()
        return ops.sum(ops.square(x.grad))

    np.testing.assert_allclose(*(flat([first_order(x)]) for x in (0, 1)), 1e-4)


@pytest.mark.skipif(BACKEND == "jax", reason="jax keeps no graph between gradients")
def test_two_gradients_of_one_call():
    def both(network):
        weights = [v.value for v in network.trainable_variables]
        if BACKEND == "torch":
            z = network(X, training=True)
            losses = spread(z), z.square().sum()
            grad = framework.autograd.grad
            return [g for x in losses for g in grad(x, weights, retain_graph=True)]
        with framework.GradientTape(persistent=True) as tape:
            z = network(X, training=True)
            losses = spread(z), ops.sum(ops.square(z))
        return [g for x in losses for g in tape.gradient(x, weights)]

    assert (
        distance(both(sliced(fresh(deep), **EXACT_BATCH)), both(fresh(deep)), 0) < 1e-5
    )


@pytest.mark.skipif(BACKEND == "torch", reason="torch traces nothing")
@pytest.mark.slow
def test_in_the_users_compiled_code_it_is_swept_and_told(capsys):
    assert_same(deep, in_training, mode="graph", **EXACT_BATCH)
    told = capsys.readouterr().out
    assert "8 sweeps for each call" in told
    assert "called in compiled code" in told


@pytest.mark.skipif(BACKEND == "jax", reason="jax records nothing outside `grad`")
def test_a_call_whose_gradient_is_never_taken_frees_its_store_at_once(
    tmp_path, request
):
    network = sliced(deep(), **stored(tmp_path))
    gc.disable()
    request.addfinalizer(gc.enable)
    is_taped = BACKEND == "tensorflow"
    with framework.GradientTape() if is_taped else contextlib.nullcontext():
        outputs = network(X, training=True)
        assert open_files(tmp_path)
    del outputs
    assert not open_files(tmp_path)


class Ticking(layers.Layer):
    def build(self, shape):
        self.ticks = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.ticks.assign_add(1)
        return x * 1


def with_a_constant_output():
    network = deep()
    constant = layers.Lambda(lambda x: ops.ones(()), ())(network.inputs[0])
    return keras.Model(network.inputs[0], [network.outputs[0], constant])


def with_one_generator():
    # It draws, but changes next to nothing, so the large batch can be compared.
    noise = layers.GaussianNoise(1e-9, seed=0)
    inputs = keras.Input((5,))
    deeper = noise(norm()(dense()(norm()(dense()(inputs)))))
    # Keras makes this call last, but its level comes first.
    joined = layers.Add()([dense()(dense()(deeper)), noise(dense()(inputs))])
    return keras.Model(inputs, layers.Dense(2)(norm()(joined)))


OBSTACLES = {
    "moves some state": lambda: deep(Ticking()),
    "has no row for each sample": with_a_constant_output,
    "share one seed generator": with_one_generator,
    "no room to store": deep,
}


@HOST_ONLY
@pytest.mark.parametrize("reason", OBSTACLES)
@pytest.mark.slow
def test_what_cannot_go_level_by_level_is_swept_and_told(reason, disk, capsys):
    def loss_of(network, x):
        return spread(keras.tree.flatten(network(x, training=True))[0])

    with filling(after_files=0 if "room" in reason else 9):
        assert_same(OBSTACLES[reason], loss_of, **EXACT_BATCH)
    assert reason in capsys.readouterr().out


def test_an_input_that_all_slices_share_gets_its_gradient():
    def build():
        x, table = keras.Input((5,)), keras.Input((5,))
        mixed = layers.Lambda(lambda xs: xs[0] * ops.sum(xs[1], 0), (5,))([x, table])
        return keras.Model([x, table], deep()(mixed))

    def found(network):
        def call(table):
            with Sandbox():
                return ops.tanh(network([ops.array(X), table], training=True))

        return slope(call, ops.array(X[:2]))

    goal = found(fresh(build))
    assert distance([found(sliced(fresh(build), **EXACT_BATCH))], [goal], 0) < 1e-4


@HOST_ONLY
def test_a_sliced_layer_keeps_its_store(tmp_path, capsys):
    network = sliced(mlp(norm(), norm(), norm()), **stored(tmp_path))
    network.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    for copy in (loaded, pickle.loads(pickle.dumps(network))):
        copy(X, training=True)
        assert f"a file in {str(tmp_path)!r}" in capsys.readouterr().out


@pytest.mark.slow
@HOST_ONLY
def test_a_disk_that_fills_after_a_steps_first_update_changes_nothing(tmp_path):
    model = wrapped(gan, **stored(tmp_path))
    fit(model, DATA, 4)
    before = flat(model)
    with filling(after_files=3), pytest.raises(OSError, match="No space left"):
        fit(model, DATA, 4)
    np.testing.assert_array_equal(flat(model), before)
