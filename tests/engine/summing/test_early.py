"""Under the model strategy, a plain sum's held batches run once, as they come."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from gradient_accumulator.strategies.model._planners import Planners
from tests.shared.models import SPARSE
from tests.shared.oracle import (
    accumulating,
    assert_exact,
    assert_same_logs,
    batches,
    fit,
    flat,
    large,
    mlp,
    regression,
    tagger,
    tokens,
)

pytestmark = pytest.mark.eager
X, Y = regression(36)


def forked():
    inputs = keras.Input((5,))
    return keras.Model(inputs, [layers.Dense(2, name=x)(inputs) for x in "ab"])


CASES = {
    "a mean": (
        lambda: mlp(kernel_regularizer="l2"),
        "mse",
        (X, Y),
        ["mae", "r2_score"],
    ),
    "masks": (tagger, SPARSE, tokens(36), None),
    "two means": (forked, ["mse", "mae"], (X, (Y, -Y)), None),
}


@pytest.fixture
def previews(monkeypatch):
    seen, preview = [], Planners.preview
    monkeypatch.setattr(Planners, "preview", lambda *x: seen.append(1) or preview(*x))
    return seen


@pytest.mark.parametrize(
    ("case", "size"), [("a mean", None), ("masks", 3), ("two means", None)]
)
def test_only_the_first_window_needs_previews(case, size, previews):
    build, loss, data, metrics = CASES[case]
    goal = large(build, loss=loss, metrics=metrics)
    options = {"steps": 3, "micro_batch_size": size}
    model = accumulating(
        "model", build, loss=loss, compiling={"metrics": metrics}, **options
    )
    start = flat(goal)
    for window in batches(data, 12):
        *held, last = batches(window, 4)
        for batch in held:
            logs = model.train_on_batch(*batch, return_dict=True)
            assert_same_logs(logs, goal.test_on_batch(*batch, return_dict=True))
        logs = model.train_on_batch(*last, return_dict=True)
        assert_same_logs(logs, goal.train_on_batch(*window, return_dict=True))
    assert_exact(model, goal, start)
    assert len(previews) == 2


@settings(max_examples=8)
@given(
    sizes=st.lists(
        st.sampled_from([(2, 2, 2), (2, 2, 1), (2, 1, 2)]), min_size=3, max_size=4
    ),
    moves_at=st.none() | st.integers(1, 2),
)
def test_other_sizes_or_weights_make_it_start_anew(sizes, moves_at):
    compiling = {"run_eagerly": True, "metrics": [["mae"], []]}
    goal = large(forked, loss=["mse", "mae"], **compiling)
    model = accumulating(
        "model", forked, loss=["mse", "mae"], compiling=compiling, steps=3
    )
    start = flat(goal)
    for at, window in enumerate(sizes):
        for index, end in enumerate(np.cumsum(window)):
            rows = slice(end - window[index], end)
            if (at, index) == (moves_at, 2):
                for one in (goal, model):
                    one.weights[0].assign(one.weights[0] * 1.01)
            logs = model.train_on_batch(X[rows], (Y[rows], -Y[rows]), return_dict=True)
        whole = X[:end], (Y[:end], -Y[:end])
        assert_same_logs(logs, goal.train_on_batch(*whole, return_dict=True))
    assert_exact(model, goal, start)


def test_dropout_draws_what_it_does_in_fit_also_when_a_window_runs_anew():
    def build():
        return mlp(layers.Dropout(0.5, seed=1))

    goal, model = (accumulating("model", build, steps=3) for _ in range(2))
    start, data = flat(goal), batches(regression(34), 4)
    fit(goal, (batch for batch in data))
    for batch in data:
        model.train_on_batch(*batch)
    assert_exact(model, goal, start)


def test_batches_that_are_dropped_leave_nothing_in_the_sums(tmp_path):
    goal, model = large(), accumulating("model", steps=3)
    start, (first, second, third) = flat(goal), batches((X, Y), 12)
    for batch in batches(first, 4):
        model.train_on_batch(*batch)
    model.save_weights(path := tmp_path / "a.weights.h5")
    model.train_on_batch(*batches(third, 4)[0])
    with pytest.warns(match="dropped"):
        model.load_weights(path)
    fit(model, second, 4)
    for window in (first, second):
        goal.train_on_batch(*window)
    assert_exact(model, goal, start)
