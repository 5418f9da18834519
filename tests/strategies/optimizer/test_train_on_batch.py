"""`train_on_batch` under the optimizer strategy: a sum is added, and all else held."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

from tests.shared import own_losses
from tests.shared.models import SPARSE, OwnStep, Penalty, labelled, segmenter, two_heads
from tests.shared.oracle import (
    EXACT,
    accumulating,
    assert_exact,
    batches,
    distance,
    fit,
    flat,
    large,
    mlp,
    normal,
    normed,
    regression,
    tagger,
    tokens,
)

pytestmark = pytest.mark.eager


def per_sample(y, y_pred):
    return ops.mean(ops.abs(y - y_pred), -1)


def centred(y, y_pred):
    return per_sample(y, y_pred - ops.mean(y_pred, 0))


def forked():
    inputs = keras.Input((5,))
    return keras.Model(inputs, [layers.Dense(2)(inputs) for _ in range(2)])


def decayed():
    return mlp(kernel_regularizer="l2")


X, Y = regression(10)
BY_WEIGHT = keras.losses.Huber(1.0, "mean_with_sample_weight")
ADDED = {
    "a mean": (decayed, "mse", (X, Y)),
    "masks": (tagger, SPARSE, tokens(10)),
    "sample weights": (mlp, BY_WEIGHT, (X, Y, X[:, 0] ** 2)),
    "two means": (forked, ["mse", "mae"], (X, (Y, -Y))),
    "an own loss": (mlp, per_sample, (X, Y)),
}
HEADS = tokens(10)[0], {"tags": tokens(10)[1], "score": normal(10, 2)}
HELD = {
    "dice": (segmenter, "dice", labelled(10)),
    "batch norm": (normed, "mse", (X, Y)),
    "two counts": (two_heads, {"tags": SPARSE, "score": "mse"}, HEADS),
    "a summed add_loss": (lambda: mlp(Penalty(ops.sum)), "mse", (X, Y)),
    "a summed loss": (decayed, keras.losses.Huber(0.1, "sum"), (X, Y)),
    "a reduced loss": (mlp, own_losses.rmse, (X, Y)),
    "a loss that mixes": (mlp, centred, (X, Y)),
    "an own step": (OwnStep, "mse", (X, Y)),
}


def pair(build, loss, data):
    """The large batch after two updates, and a model with its first two batches."""
    goal, model = (
        large(build, loss=loss),
        accumulating("optimizer", build, loss=loss, steps=3),
    )
    for batch in batches(data, 4)[:2]:
        model.train_on_batch(*batch)
    start = flat(model.weights)
    for _ in range(2):
        goal.train_on_batch(*data)
    assert int(model.optimizer.pending_steps) == 2
    return goal, model, start


def finish(model, data):
    for batch in [batches(data, 4)[2], *batches(data, 4)]:
        model.train_on_batch(*batch)
    return model


@pytest.mark.parametrize("kind", ADDED)
def test_a_sum_is_exact_across_a_file(kind, tmp_path):
    goal, model, start = pair(*ADDED[kind])
    model.save_weights(path := tmp_path / "a.weights.h5")
    build, loss, data = ADDED[kind]
    loaded = accumulating("optimizer", build, loss=loss, steps=3)
    loaded.optimizer.build(loaded.trainable_variables)
    loaded.load_weights(path)
    assert_exact(finish(loaded, data), goal, start)


@pytest.mark.wide
@pytest.mark.parametrize("kind", HELD)
def test_any_other_step_is_exact_and_its_data_is_not_saved(kind, tmp_path):
    goal, model, start = pair(*HELD[kind])
    model.optimizer.build(model.trainable_variables)
    with pytest.warns(match="2 batches haven't.*`flush"):
        model.save_weights(tmp_path / "a.weights.h5")
    assert_exact(finish(model, HELD[kind][2]), goal, start)


@settings(max_examples=8)
@given(sizes=st.lists(st.integers(1, 4), min_size=1, max_size=3), is_held=st.booleans())
def test_flush_gives_any_batches_their_true_weights(sizes, is_held):
    build, loss, data = HELD["dice"] if is_held else ADDED["masks"]
    data = tuple(np.concatenate([x, x])[: sum(sizes)] for x in data)
    compiling = {"run_eagerly": True}
    goal = large(build, loss=loss, **compiling)
    model = accumulating("optimizer", build, loss=loss, compiling=compiling, steps=4)
    start = flat(goal)
    for end, size in zip(np.cumsum(sizes), sizes, strict=True):
        model.train_on_batch(*(x[end - size : end] for x in data))
    model.optimizer.flush()
    goal.train_on_batch(*data)
    assert_exact(model, goal, start)


def test_a_batch_whose_weights_would_not_add_up_is_refused():
    goal = large(forked, loss=[BY_WEIGHT] * 2)
    model = accumulating("optimizer", forked, loss=[BY_WEIGHT] * 2, steps=2)
    start, weights = flat(goal), X[:5, 0] ** 2
    first, second = batches((X, (Y, -Y)), 5)
    model.train_on_batch(*first)
    with pytest.raises(ValueError, match="same structure"):
        model.train_on_batch(*second, (weights, 1 / weights))
    model.train_on_batch(*second)
    goal.train_on_batch(X, (Y, -Y))
    assert_exact(model, goal, start)


def test_fit_goes_on_with_a_window_that_was_added():
    build, loss, data = ADDED["masks"]
    goal, model, start = pair(build, loss, data)
    fit(model, (x for x in [batches(data, 4)[2], *batches(data, 4)]))
    assert_exact(model, goal, start)


def test_held_batches_outlast_a_compile_and_reset_drops_them():
    goal, model, start = pair(*HELD["dice"])
    model.compile(model.optimizer, "dice")
    assert_exact(finish(model, labelled(10)), goal, start)
    model.train_on_batch(*labelled(4))
    with pytest.raises(ValueError, match=r"is holding. Call `flush\(\)`"):
        model.optimizer.apply([ops.ones(v.shape) for v in model.trainable_variables])
    model.optimizer.reset()
    model.optimizer.flush()
    assert_exact(model, goal, start)


def test_its_result_has_no_log_of_the_monitor():
    model = accumulating("optimizer", steps=2, monitor="gradient_norm")
    assert all(np.ndim(model.train_on_batch(X, Y)) == 0 for _ in range(2))
    assert float(model.optimizer.monitor.result()["gradient_norm"]) > 0


def test_float16_drops_no_update_that_the_large_batch_makes(policy):
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1))

    x, y = normal(16, 5) / 10, np.zeros((16, 2), "float32")
    y[0] = 4
    policy("mixed_float16")
    goal, model = (
        large(optimizer=optimizer),
        accumulating("optimizer", optimizer=optimizer, steps=16),
    )
    start = flat(goal)
    goal.train_on_batch(x, y)
    for batch in batches((x, y), 1):
        model.train_on_batch(*batch)
    assert distance(model, goal, start) <= 1e-2


@pytest.mark.slow
def test_on_two_devices(two_devices):
    data, goal = tokens(12), large(tagger, loss=SPARSE)
    start = flat(goal)
    goal.train_on_batch(*data)
    with two_devices():
        model = accumulating("optimizer", tagger, loss=SPARSE, steps=3)
    for batch in batches(data, 4):
        model.train_on_batch(*batch)
    assert distance(model, goal, start) <= EXACT
