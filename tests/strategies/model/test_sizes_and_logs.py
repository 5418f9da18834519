"""Code that needs a batch's size, and logs that depend on the whole window."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from tests.backends.jobs import Batches
from tests.shared.models import OwnStep
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    assert_exact,
    assert_same_logs,
    batches,
    compare,
    fit,
    flat,
    large,
    mlp,
    normal,
    only_on,
    regression,
)
from tests.shared.own_losses import rmse

pytestmark = pytest.mark.jax


def in_groups(x):
    groups = ops.reshape(x, (-1, 6, x.shape[-1]))
    return ops.reshape(groups - ops.mean(groups, 1, keepdims=True), (-1, x.shape[-1]))


def by_groups(y, y_pred):
    return ops.mean(in_groups(y) * y_pred)


@pytest.mark.parametrize(("loss", "metric"), [(by_groups, "mae"), ("mse", by_groups)])
def test_groups_that_are_larger_than_a_micro_batch(loss, metric):
    compiling = {"metrics": [metric]}
    compare(data=regression(24), loss=loss, compiling=compiling, route="slice")


def test_such_groups_in_train_on_batch():
    goal = large(loss=by_groups)
    model = accumulating("model", loss=by_groups, steps=3, coupled_loss=True)
    data, start = regression(24), flat(goal)
    expected = [goal.train_on_batch(*batch) for batch in batches(data, 12)]
    losses = [model.train_on_batch(*batch) for batch in batches(data, 4)]
    assert_exact(model, goal, start)
    assert np.isfinite(losses).all()
    np.testing.assert_allclose(losses[2::3], expected, 1e-4)


@pytest.mark.slow
@only_on("tensorflow", because="jax's devices are one replica")
def test_such_groups_on_replicas_fail_with_a_remedy(two_devices):
    with two_devices():
        model = accumulating("model", loss=by_groups, steps=3)
    with pytest.raises(Exception, match="Train on one device"):
        fit(model, regression(24), 4)


def test_a_layer_over_such_groups_in_a_model_that_is_yet_to_be_built():
    class Grouping(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.last = layers.Dense(4, "tanh"), layers.Dense(2)

        def call(self, x):
            return self.last(in_groups(self.first(x)))

    # TensorFlow builds it in a trace of the window's shape, which computes nothing.
    rows = 12 if BACKEND == "tensorflow" else None
    compare(build=Grouping, data=regression(24), route="slice", rows=rows)


def test_a_layer_that_reads_the_size_of_uneven_micro_batches():
    class Heads(layers.Layer):
        def call(self, x):
            heads = ops.softmax(ops.reshape(x, (x.shape[0], 2, 2)))
            return ops.reshape(heads, (x.shape[0], 4))

        def compute_output_shape(self, shape):
            return shape

    compare(build=lambda: mlp(Heads()), batch_size=12, micro_batch_size=5)


class WithPerplexity(keras.Sequential):
    def compute_metrics(self, *arguments, **options):
        logs = super().compute_metrics(*arguments, **options)
        return logs | {"perplexity": ops.exp(logs["loss"]), "twice": 2 * logs["mae"]}


def with_perplexity():
    return WithPerplexity([keras.Input((5,)), layers.Dense(2)])


@pytest.mark.parametrize("route", ["sum", "cache", "totals"])
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_log_that_is_derived_from_others(route, devices, request):
    options = {"scope": request.getfixturevalue("two_devices")} if devices > 1 else {}
    if route == "totals":
        request.getfixturevalue("no_budget")
    options |= {"coupled_loss": True} if route == "cache" else {}
    compiling = {"metrics": ["mae"]}
    compare(build=with_perplexity, compiling=compiling, route=route, **options)


def test_arrays_beside_a_loader_are_validated_in_kerass_batches():
    data, held_out = regression(24), regression(100)
    goal, model = large(loss=rmse), accumulating("model", loss=rmse, steps=3)
    expected = fit(goal, Batches(batches(data, 12)), validation_data=held_out)
    history = fit(model, Batches(batches(data, 4)), validation_data=held_out)
    assert_same_logs(history, expected)


def test_wrapping_again_keeps_the_place_in_a_schedule():
    model = accumulating("model", OwnStep, steps={0: 1, 4: 3})
    fit(model, regression(16), 4)
    assert ga.get_accumulator("model", model, steps={0: 1, 4: 3}).steps == 3


def test_images_of_different_sizes_are_not_warned_of():
    """Each pixel counts once, which takes no padding."""

    def build():
        return keras.Sequential([keras.Input((None, None, 1)), layers.Dense(1)])

    images = [(normal(1, n, n, 1), normal(1, n, n, 1, seed=n)) for n in (2, 3, 5)]
    pixels = [
        np.concatenate([x.reshape(1, -1, 1, 1) for x in xs], 1)
        for xs in zip(*images, strict=True)
    ]
    goal, model = large(build), accumulating("model", build, steps=3)
    fit(goal, tuple(pixels), 1)
    fit(model, (x for x in images))
    np.testing.assert_allclose(flat(model), flat(goal), 1e-5, 1e-6)
