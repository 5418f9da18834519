"""Batches with a layout of their own are refused, and each remedy is right."""

import random

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

from gradient_accumulator._engine.analysis.order import OrderCheck
from tests.backends.jobs import Batches
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    assert_exact,
    batches,
    fit,
    flat,
    large,
    mlp,
    normal,
    only_on,
    regression,
)
from tests.shared.own_losses import rmse
from tests.shared.trainers import (
    DATA,
    Narrow,
    Trainer,
    assert_same_state,
    encoder,
    framework,
    gan,
    net,
    plain,
    spread,
    wrapped,
)

pytestmark = pytest.mark.eager
REMEDIES = "`micro_batch_size`.*`coupled_loss=False`.*`coupled_loss=True`"


def in_halves(size, samples=24):
    pairs = zip(
        *(
            batches(x, size)
            for x in (
                regression(samples),
                (normal(samples, 5, seed=2), normal(samples, 2, seed=3)),
            )
        ),
        strict=True,
    )
    return Batches([tuple(map(np.concatenate, zip(*x, strict=True))) for x in pairs])


def with_prior(y, y_pred):
    subject, others = ops.split(ops.square(y - y_pred), 2)
    return ops.mean(subject) + 0.3 * ops.mean(others)


def two_views(_, z):
    one, other = ops.split(z, 2)
    return -ops.mean(ops.diagonal(ops.log_softmax(one @ ops.transpose(other))))


@settings(max_examples=4)
@given(st.sampled_from([with_prior, two_views]), st.integers(2, 4), st.integers(1, 3))
def test_two_halves_are_refused_before_anything_changes(loss, steps, size):
    model = accumulating("model", loss=loss, steps=steps)
    start = flat(model)
    with pytest.raises(ValueError, match=REMEDIES):
        fit(model, in_halves(size + (loss is two_views)))
    np.testing.assert_array_equal(flat(model), start)
    assert int(model.optimizer.iterations.numpy()) == 0


@pytest.mark.parametrize(
    ("loss", "size", "options"),
    [
        (with_prior, 2, {"steps": 3, "coupled_loss": False}),
        (two_views, 6, {"micro_batch_size": 4}),
    ],
)
def test_the_remedies_for_two_halves(loss, size, options):
    goal, model = large(loss=loss), accumulating("model", loss=loss, **options)
    start = flat(goal)
    fit(goal, in_halves(6))
    fit(model, in_halves(size))
    assert_exact(model, goal, start)


def test_joining_as_they_are_is_the_remedy_for_a_loss_by_position():
    data = regression(24)
    goal = large(loss=with_prior)
    start = flat(goal)
    fit(goal, data, 12)
    model = accumulating("model", loss=with_prior, steps=3, coupled_loss=True)
    fit(model, Batches(batches(data, 4)))
    assert_exact(model, goal, start)
    # Keras's own batches of arrays have no layout.
    model = accumulating("model", loss=with_prior, steps=3)
    fit(model, data, 4)
    assert_exact(model, goal, start)


def test_a_table_of_a_batchs_own_rows_is_refused():
    def build():
        nodes, neighbours = keras.Input((5,)), keras.Input((), dtype="int32")
        hidden = layers.Dense(4, "tanh")(nodes)
        hidden = layers.Dropout(0.3)(hidden + ops.take(hidden, neighbours, axis=0))
        return keras.Model([nodes, neighbours], layers.Dense(2)(hidden))

    table = np.array([1, 0, 3, 2], "int32")
    graphs = Batches([((x, table), y) for x, y in batches(regression(24), 4)])
    with pytest.raises(ValueError, match=REMEDIES):
        fit(accumulating("model", build, steps=3), graphs)


def drawing(draw, loss=spread):
    def build():
        def step(self, data):
            x = data[0][0] if isinstance(data[0], tuple) else data[0]
            return self.descend("net", lambda: loss(self.net(draw(x, self.seeds))))

        return Trainer(step, net=net(5, 2), seeds=keras.random.SeedGenerator(1))

    return build


def picking(x, seeds):
    return x + ops.take(x, keras.random.randint(x.shape[:1], 0, 4, seed=seeds), axis=0)


DRAWS = {
    "noise": lambda x, seeds: x + keras.random.normal(x.shape, seed=seeds),
    "a shuffle": lambda x, seeds: x + keras.random.shuffle(x, seed=seeds),
    "mixing shares": lambda x, seeds: (
        x * keras.random.beta(x.shape, 1.0, 1.0, seed=seeds)
    ),
    "picks": picking,
}


@pytest.mark.parametrize("kind", DRAWS)
def test_draws_are_no_layout_and_the_check_uses_up_none(kind):
    goal, model = plain(drawing(DRAWS[kind])), wrapped(drawing(DRAWS[kind]))
    data, start = regression(24), flat(goal)
    fit(goal, data, 12)
    fit(model, Batches(batches(data, 4)))
    assert_same_state(model, goal, start)


def test_two_halves_are_found_beside_draws():
    build = drawing(DRAWS["noise"], lambda z: with_prior(0.5, z))
    with pytest.raises(ValueError, match=REMEDIES):
        fit(wrapped(build), in_halves(2))


def late_halves(weight):
    """A step whose loss for two halves has the factor `weight(self)`."""

    def step(self, data):
        def loss():
            z = self.net(data[0])
            return ops.mean(ops.square(z)) + weight(self) * with_prior(0.5, z)

        return self.descend("net", loss)

    def build():
        ramp = keras.Variable(0.0, trainable=False)
        return Trainer(step, net=net(5, 2), ramp=ramp, share=0.0)

    return build


def in_second_update():
    def step(self, data):
        self.descend("net", lambda: spread(self.net(data[0])))
        return self.descend("other", lambda: with_prior(0.5, self.other(data[0])))

    return Trainer(step, ("net", "other"), net=net(5, 2), other=net(5, 2))


def behind_zeros():
    def step(self, data):
        return self.descend("net", lambda: two_views(None, self.net(data[0])))

    head = layers.Dense(2, kernel_initializer="zeros")
    return Trainer(step, net=keras.Sequential([keras.Input((5,)), head]))


def after_updates(self):
    return ops.cast(self.by_part["net"].iterations > 10, "float32")


@pytest.mark.parametrize(
    "build",
    [
        late_halves(lambda self: ops.minimum(self.ramp / 1000, 1)),
        late_halves(after_updates),
        in_second_update,
        behind_zeros,
    ],
)
def test_two_halves_that_the_first_gradient_does_not_show(build):
    model = wrapped(build)
    state = [*model.variables, model.by_part["net"].iterations]
    before = list(map(ops.convert_to_numpy, map(ops.copy, state)))
    with pytest.raises(ValueError, match=REMEDIES):
        fit(model, in_halves(2))
    for variable, value in zip(state, before, strict=True):
        np.testing.assert_array_equal(ops.convert_to_numpy(variable), value)


@only_on("torch", because="a compiled step keeps the attribute's first value")
def test_two_halves_that_a_callback_turns_on():
    model = wrapped(late_halves(lambda self: self.share))
    fit(model, in_halves(2))
    model.share = 0.5
    with pytest.raises(ValueError, match=REMEDIES):
        fit(model, in_halves(2))


@only_on("torch", because="the reference would keep its first draws elsewhere")
@pytest.mark.parametrize(
    "draw",
    [
        lambda x, _: x + x[framework.randperm(len(x))],
        lambda x, _: (
            x + ops.array(np.random.rand(*x.shape), "float32") * random.random()
        ),
    ],
)
def test_the_same_for_other_generators(draw):
    goal, model = plain(drawing(draw)), wrapped(drawing(draw))
    data, start = regression(24), flat(goal)
    for one, size in ((goal, 12), (model, 4)):
        keras.utils.set_random_seed(3)
        fit(one, (x for x in batches(data, size)))
    assert_same_state(model, goal, start)


@pytest.mark.wide
@pytest.mark.parametrize("build", [gan, lambda: encoder(layers.BatchNormalization())])
def test_plain_samples_from_a_loader_pass_in_a_micro_batchs_memory(build):
    goal, model = plain(build), wrapped(build)
    start = flat(goal)
    fit(goal, DATA, 12)
    Narrow.most = 0
    fit(model, Batches(batches(DATA, 4)))
    assert Narrow.most <= 4
    assert_same_state(model, goal, start)


def stacked(data):
    if BACKEND == "torch":
        tensors = map(framework.from_numpy, data)
        utilities = framework.utils.data
        return utilities.DataLoader(utilities.TensorDataset(*tensors), 4)
    return framework.data.Dataset.from_tensor_slices(data).batch(4).prefetch(1)


@only_on("tensorflow", "torch", because="jax has no loader of its own")
def test_it_is_checked_once_and_not_for_the_frameworks_own_stacking(monkeypatch):
    checks, check = [], OrderCheck.__call__
    monkeypatch.setattr(OrderCheck, "__call__", lambda *x: checks.append(check(*x)))
    data = regression(24)
    fit(accumulating("model", mlp, loss=rmse, steps=3), stacked(data), epochs=2)
    assert not checks
    fit(accumulating("model", loss=rmse, steps=3), Batches(batches(data, 4)), epochs=2)
    assert len(checks) == 1
