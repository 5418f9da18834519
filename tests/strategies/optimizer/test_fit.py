"""`fit` under the optimizer strategy: the engine's weights, and Keras's events."""

import gc
import math
import weakref

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from keras.callbacks import LambdaCallback

import gradient_accumulator as ga
from gradient_accumulator._engine.update.sums import Sums
from tests.shared import own_losses
from tests.shared.models import SPARSE, OwnStep, Penalty, labelled, segmenter
from tests.shared.oracle import (
    BOTH,
    EXACT,
    accumulating,
    assert_exact,
    assert_same_logs,
    batches,
    compare,
    distance,
    fit,
    flat,
    fresh,
    large,
    mlp,
    normed,
    regression,
    run_python,
    sgd,
    tagger,
    tokens,
)

pytestmark = pytest.mark.eager


def spectral():
    return mlp(layers.SpectralNormalization(layers.Dense(3)))


# Each ends its epochs on a short window with a short batch. With `--both-strategies`,
# every other case of the model strategy runs under both too.
CASES = {
    "a mean": {"data": regression(18)},
    "masks": {"build": tagger, "data": tokens(18), "loss": SPARSE},
    "a sum": {"data": regression(18), "loss": keras.losses.Huber(0.1, "sum")},
    "dice": {
        "build": segmenter,
        "data": labelled(18),
        "loss": "dice",
        "route": "cache",
    },
    "batch norm": {"build": normed, "data": regression(18)},
    "a summed add_loss": {
        "build": lambda: mlp(Penalty(ops.sum)),
        "data": regression(18),
        "route": "slice",
    },
    "spectral norm": {"build": spectral, "data": regression(18), "route": "slice"},
    "an own step": {"build": OwnStep, "data": regression(18), "route": "slice"},
}


@pytest.mark.wide
@pytest.mark.parametrize("kind", CASES)
def test_both_strategies_take_one_route_to_the_large_batch(kind):
    case = CASES[kind]
    compare(BOTH, **case, fitting=lambda: {"validation_data": case["data"]})


@pytest.mark.usefixtures("no_budget")
def test_totals():
    compare("optimizer", segmenter, labelled(), loss="dice", route="totals")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["a mean", "masks", "dice", "batch norm"])
def test_on_two_devices(kind, two_devices):
    compare("optimizer", **CASES[kind], scope=two_devices)


def test_a_converted_model_trains_as_under_the_model_strategy():
    def build():
        return ga.get_accumulator("layer", normed(), steps=2)

    goal, model = (accumulating(name, build, steps=3) for name in BOTH)
    start = flat(goal)
    assert_same_logs(*(fit(x, regression(18), 4, epochs=2) for x in (model, goal)))
    assert_exact(model, goal, start)


def test_the_old_name_and_a_moving_average_around_it():
    goal, model = fresh(mlp), fresh(mlp)
    goal.compile(ga.MovingAverage(sgd(), 0.5), "mse")
    model.compile(
        ga.MovingAverage(ga.GradientAccumulateOptimizer(sgd(), 3), 0.5), "mse"
    )
    start = flat(goal)
    for one, size in ((goal, 12), (model, 4)):
        fit(one, regression(18), size, epochs=2)
        one.optimizer.swap_weights()
    assert distance(model, goal, start) <= EXACT


def test_the_sum_reduction_of_a_summed_loss_is_the_large_batch():
    loss = keras.losses.Huber(0.1, "sum")
    compare("optimizer", normed, regression(18), loss=loss, reduction="sum")


def test_the_sum_reduction_of_a_mean_adds_the_batches_own_means():
    goal = large(loss=keras.losses.MeanSquaredError("sum"))
    model = accumulating("optimizer", steps=3, reduction="sum")
    start, data = flat(goal), regression(18)
    fit(model, data, 4, epochs=2)
    fit(goal, (*data, np.repeat([1 / 4, 1 / 2], [16, 2])), 12, epochs=2)
    assert_exact(model, goal, start)


class Events(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen, self.tests = [], []

    def on_train_batch_begin(self, batch, logs=None):
        self.first = batch

    def on_train_batch_end(self, batch, logs=None):
        own = self.model.optimizer
        assert math.isfinite(logs["loss"])
        self.seen.append(
            (self.first, batch, int(own.iterations), int(own.pending_steps))
        )

    def on_test_batch_end(self, batch, logs=None):
        assert math.isfinite(logs["loss"])
        self.tests.append(batch)


@settings(max_examples=6)
@given(count=st.integers(1, 7), steps=st.integers(1, 4), at_once=st.integers(1, 3))
def test_each_batch_has_its_events_and_no_callback_changes_the_weights(
    count, steps, at_once
):
    data, events = regression(2 * count), Events()
    compiling = {"steps_per_execution": at_once, "run_eagerly": True}
    goal, model = large(), accumulating("optimizer", compiling=compiling, steps=steps)
    start, optimizer = flat(goal), model.optimizer
    expected = fit(goal, data, 2 * steps, validation_data=data)
    assert_same_logs(
        fit(model, data, 2, validation_data=data, callbacks=[events]), expected
    )
    assert_exact(model, goal, start)
    assert (model.optimizer, events.model) == (optimizer, model)
    spans = [(i, min(i + at_once, count) - 1) for i in range(0, count, at_once)]
    counts = [divmod(last + 1, steps) for _, last in spans[:-1]]
    counts.append((math.ceil(count / steps), 0))
    assert events.seen == [(*a, *b) for a, b in zip(spans, counts, strict=True)]
    if at_once == 1:
        assert events.tests == list(range(count))


def test_a_callback_that_hears_of_batches_changes_no_draw():
    def build():
        return mlp(layers.Dropout(0.5))

    weights = []
    for callbacks in ([], [Events()]):
        model = accumulating("optimizer", build, steps=3)
        fit(model, regression(24), 4, callbacks=callbacks)
        weights.append(flat(model))
    np.testing.assert_array_equal(*weights)


@pytest.mark.parametrize("callbacks", [None, [Events()]])
def test_data_of_unknown_length(callbacks):
    goal, model = large(), accumulating("optimizer", steps=3)
    start = flat(goal)
    fit(goal, regression(20), 12)
    fit(model, (x for x in batches(regression(20), 4)), callbacks=callbacks)
    assert_exact(model, goal, start)


def test_a_held_batch_is_safe_from_a_loader_that_refills_its_buffer():
    goal = large(segmenter, loss="dice")
    model = accumulating("optimizer", segmenter, loss="dice", steps=3)
    start, buffers = flat(goal), [np.empty_like(x) for x in labelled(4)]
    goal.train_on_batch(*labelled(12))
    for batch in batches(labelled(12), 4):
        for buffer, values in zip(buffers, batch, strict=True):
            buffer[:] = values
        model.train_on_batch(*buffers)
    assert_exact(model, goal, start)


@pytest.mark.parametrize(
    ("action", "sizes"),
    [
        (lambda model: model.optimizer.flush(), [8, 12, 4]),
        (lambda model: setattr(model, "stop_training", True), [8]),
        (lambda model: setattr(model.optimizer, "steps", 1), [12, 4, 4, 4]),
    ],
    ids=["flush", "stop", "steps"],
)
def test_a_callback_acts_inside_a_window(action, sizes):
    goal, model, (x, y) = large(), accumulating("optimizer", steps=3), regression(24)
    start = flat(goal)
    act = LambdaCallback(on_train_batch_end=lambda i, logs: i == 1 and action(model))
    fit(model, (x, y), 4, callbacks=[act])
    for end, size in zip(np.cumsum(sizes), sizes, strict=True):
        goal.train_on_batch(x[end - size : end], y[end - size : end])
    assert_exact(model, goal, start)


def test_a_checkpoint_has_the_epochs_last_update(tmp_path):
    model, path = accumulating("optimizer", steps=3), tmp_path / "a.keras"
    fit(model, regression(20), 4, callbacks=[keras.callbacks.ModelCheckpoint(path)])
    np.testing.assert_array_equal(flat(keras.saving.load_model(path)), flat(model))


def converted():
    return ga.get_accumulator("layer", normed(), steps=3)


@pytest.mark.parametrize("build", [mlp, converted])
def test_a_checkpoint_inside_a_window_resumes(build, tmp_path):
    goal, model = (accumulating(name, build, steps=3) for name in BOTH)
    start, data, path = flat(goal), regression(22), tmp_path / "a.keras"
    fit(goal, data, 4)
    fit(model, data, 4, callbacks=[keras.callbacks.ModelCheckpoint(path, save_freq=5)])
    loaded = keras.saving.load_model(path)
    assert int(loaded.optimizer.pending_steps) == 2
    fit(loaded, tuple(x[20:] for x in data), 4)
    assert_exact(model, goal, start)
    assert_exact(loaded, goal, start)


def test_where_it_cannot_the_file_is_that_of_the_last_update(tmp_path):
    model, path = accumulating("optimizer", normed, steps=3), tmp_path / "a.keras"
    save = keras.callbacks.ModelCheckpoint(path, save_freq=4)
    with pytest.warns(match="1 batches haven't yet made an update"):
        fit(model, regression(24), 4, callbacks=[save])
    loaded = keras.saving.load_model(path)
    fit(loaded, tuple(x[12:] for x in regression(24)), 4)
    np.testing.assert_allclose(flat(loaded), flat(model), 1e-5, 1e-6)


def test_an_interrupt_drops_the_open_window_and_leaves_the_model_plain():
    def interrupt(batch, logs):
        if batch == 4:
            raise KeyboardInterrupt

    goal, model = large(), accumulating("optimizer", steps=3)
    start, names = flat(goal), set(vars(model))
    with pytest.raises(KeyboardInterrupt):
        fit(
            model,
            regression(),
            4,
            callbacks=[LambdaCallback(on_train_batch_end=interrupt)],
        )
    assert not [x for x in vars(model).keys() - names if callable(vars(model)[x])]
    assert model.test_function is None
    fit(model, regression(12), 4)
    fit(goal, regression(12), 12, epochs=2)
    assert_exact(model, goal, start)


def test_a_callback_compiles_again_with_either_kind_of_optimizer():
    def trained(size, second, third):
        def recompile(epoch, logs):
            if epoch:
                model.compile([second, third][epoch - 1], "mae", run_eagerly=True)
                model.optimizer.build(model.trainable_variables)
                model.make_train_function()

        model = large()
        model.compile(ga.get_accumulator("optimizer", sgd(), steps=8 // size), "mse")
        fit(model, regression(8), size, epochs=3, callbacks=[LambdaCallback(recompile)])
        return model

    slow = keras.optimizers.SGD(0.0)
    model = trained(4, ga.get_accumulator("optimizer", sgd(), steps=2), slow)
    assert int(slow.iterations) == 2
    goal = trained(8, sgd(), keras.optimizers.SGD(0.0))
    assert distance(model, goal, flat(large())) <= EXACT


def test_the_engine_adds_into_the_optimizers_own_sums(monkeypatch):
    made, create = [], vars(Sums)["_create"]
    monkeypatch.setattr(
        Sums, "_create", staticmethod(lambda x: made.append(x) or create(x))
    )
    model = accumulating("optimizer", steps=3)
    fit(model, regression(12), 4)
    assert len([x for x in made if len(x.shape)]) == len(model.trainable_variables)


def test_a_refusal_says_where_its_options_belong():
    def data():
        return ((np.ones((4, n, 5), "f"), np.ones((4, n, 2), "f")) for n in (3, 5))

    def build():
        centring = layers.Lambda(lambda x: x - ops.mean(x, 0))
        return keras.Sequential([keras.Input((None, 5)), layers.Dense(2), centring])

    with pytest.raises(ValueError, match="micro_batch_size") as caught:
        fit(accumulating("optimizer", build, steps=2), data())
    assert 'get_accumulator("model"' in caught.value.__notes__[-1]


def test_an_own_train_function_is_refused():
    class Own(own_losses.Net):
        def make_train_function(self, force=False):
            return super().make_train_function(force)

    with pytest.raises(ValueError, match="Move your code to `train_step`"):
        fit(accumulating("optimizer", Own, steps=2), regression(8), 4)


def test_a_fit_from_before_the_hook_is_refused_and_the_models_own_is_exact():
    goal, model = large(), accumulating("optimizer", steps=3)
    start, data = flat(goal), regression(18)
    with pytest.raises(ValueError, match=r"call `model.fit` itself"):
        keras.Model.fit.__wrapped__(model, *data, 4, verbose=0)
    fit(model, data, 4)
    fit(goal, data, 12)
    assert_exact(model, goal, start)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fit", "train_on_batch"])
def test_a_method_from_before_the_hook_is_refused_on_two_devices(name, two_devices):
    with two_devices():
        model = accumulating("optimizer", steps=3)
    with pytest.raises(ValueError, match=rf"call `model.{name}` itself"):
        getattr(keras.Model, name).__wrapped__(model, *regression(8))


def test_a_plain_optimizer_in_its_place_is_keras_again_and_frees_it():
    model = accumulating("optimizer", steps=3)
    fit(model, regression(12), 4)
    freed, model.optimizer = weakref.ref(model.train_function), sgd()
    fit(model, regression(12), 4)
    gc.collect()
    assert (int(model.optimizer.iterations), freed()) == (3, None)


HOOKED = """
import keras, numpy as np
fit = keras.Model.fit
import gradient_accumulator as ga

def trained():
    keras.utils.set_random_seed(0)
    parts = keras.layers.Dropout(0.5), keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input((2,)), *parts, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    x = np.random.rand(10, 2)
    model.fit(x, x[:, 0], 4, verbose=0)
    model.train_on_batch(x, x[:, 0])
    assert not hasattr(model.train_function, "loop")
    return model.get_weights()

before = trained()
assert keras.Model.fit is fit
for _ in range(2):
    ga.get_accumulator("optimizer", steps=2)
assert keras.Model.fit.__wrapped__ is fit
assert all(map(np.array_equal, before, trained()))
"""


@pytest.mark.slow
def test_the_hook_comes_with_the_first_optimizer_and_leaves_other_models_alone():
    run_python(HOOKED)
