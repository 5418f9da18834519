"""Two replicas give the weights of one device."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers

import gradient_accumulator as ga
from tests.shared import own_losses
from tests.shared.models import (
    SPARSE,
    Greedy,
    OwnLoss,
    OwnStep,
    labelled,
    segmenter,
    two_heads,
)
from tests.shared.norms import shared_on_inputs, statistics
from tests.shared.oracle import (
    BACKEND,
    STRATEGIES,
    accumulating,
    adam,
    assert_exact,
    auto_clip,
    compare,
    distance,
    fit,
    flat,
    fresh,
    large,
    mlp,
    normal,
    normed,
    only_on,
    regression,
    sgd,
    tagger,
    tokens,
)
from tests.shared.updates import overflowing, scale_of, scaled, without_second_window

pytestmark = pytest.mark.jax
TF_DISTRIBUTE = only_on("tensorflow", because="tf.distribute is TensorFlow's")


@pytest.mark.parametrize("loss", [own_losses.per_token, own_losses.per_valid_token])
@pytest.mark.slow
def test_a_loss_of_the_users(loss, two_devices):
    data = own_losses.text(22)
    route = "sum" if loss is own_losses.per_token else "cache"
    compare(
        build=own_losses.unmasked, data=data, loss=loss, scope=two_devices, route=route
    )


def thorough():
    return adam(
        weight_decay=0.1, use_ema=True, ema_overwrite_frequency=2, global_clipnorm=0.2
    )


@STRATEGIES
@pytest.mark.slow
def test_adam_decay_ema_clipping_embeddings_and_masks(strategy, two_devices):
    compare(
        strategy,
        lambda: tagger(mask_zero=strategy == "model"),
        tokens(),
        thorough,
        SPARSE,
        scope=two_devices,
        clip=auto_clip(),
        clipper="auto",
    )


@pytest.mark.slow
def test_coupled_loss_exact_batch_and_slices_together(two_devices, tmp_path):
    def build():
        return segmenter(
            layers.BatchNormalization(),
            layers.Dense(3, "tanh"),
            layers.BatchNormalization(),
        )

    data, compiling = labelled(22), {"metrics": ["true_positives"]}
    compare(
        *("model", build, data, lambda: scaled(), "dice", 12, compiling),
        fitting=lambda: {"validation_data": data},
        scope=two_devices,
        reference=build,
        route="cache",
        micro_batch_size=2,
        normalization=ga.get_normalization("exact_batch", store=tmp_path),
    )


@pytest.mark.slow
@TF_DISTRIBUTE
@pytest.mark.parametrize("batch_size", [1, 3])
def test_uneven_and_empty_shares(batch_size, mirrored):
    x, y = tokens(10)
    data = x, {"tags": y, "score": normal(10, 2)}
    compare(
        *("model", two_heads, data, sgd, {"tags": SPARSE, "score": "mse"}, batch_size),
        fitting=lambda: {"validation_data": data},
        scope=mirrored.scope,
        route="totals",
    )


@TF_DISTRIBUTE
@pytest.mark.parametrize(
    ("build", "data"), [(OwnLoss, tokens(10)), (OwnStep, regression(10))]
)
@pytest.mark.slow
def test_a_models_own_loss_and_step(build, data, mirrored):
    options = {"coupled_loss": "auto" if build is OwnLoss else False}
    compare("model", build, data, sgd, None, 3, scope=mirrored.scope, **options)


class OwnTestStep(keras.Sequential):
    def test_step(self, data):
        x, y = data
        return self.compute_metrics(x, y, 2 * self(x))


def test_a_models_own_test_step_runs_as_on_the_plain_model(mirrored):
    def build():
        return OwnTestStep([keras.Input((5,)), *mlp().layers])

    compiling = {"metrics": ["mae"]}
    with mirrored.scope():
        model = accumulating("model", build, compiling=compiling, micro_batch_size=2)
    x, y = regression(24)
    found = model.evaluate(x, y, batch_size=8, verbose=0, return_dict=True)
    doubled = 2 * fresh(build).predict_on_batch(x)
    assert found["mae"] == pytest.approx(np.abs(doubled - y).mean(), 1e-5)


@pytest.mark.slow
def test_the_layer_strategy_pools_over_replicas(two_devices):
    goal = large(shared_on_inputs)
    fit(goal, regression(20), 12, epochs=2)
    with two_devices():
        model = accumulating(
            "optimizer",
            lambda: ga.get_accumulator("layer", shared_on_inputs(), steps=3),
            steps=3,
        )
    fit(model, regression(20), 4, epochs=2, callbacks=[ga.FlushWindow()])
    np.testing.assert_allclose(statistics(model), statistics(goal), 1e-5)


@TF_DISTRIBUTE
@pytest.mark.slow
@pytest.mark.parametrize("synchronized", [False, True])
def test_a_sliced_layers_batch_norm_is_kerass_on_the_same_replicas(
    mirrored, synchronized
):
    def build():
        norm = layers.BatchNormalization(momentum=0.8, synchronized=synchronized)
        return mlp(norm, layers.Dense(4, "tanh"))

    with mirrored.scope():
        goal = fresh(build)
        model = ga.get_accumulator("layer", fresh(build), micro_batch_size=2)
        for one in (goal, model):
            one.compile(sgd(), "mse")
    start = flat(goal)
    for one in (goal, model):
        fit(one, regression(24), 12)
    assert distance(model, goal, start) <= 1e-5


@STRATEGIES
@pytest.mark.parametrize("skip_nonfinite", [False, True])
@pytest.mark.slow
def test_an_overflow_on_the_second_replica_skips_everywhere(
    strategy, skip_nonfinite, two_devices
):
    data = overflowing()
    data[1][[17, 19]] = data[1][[19, 17]]
    goal = large()
    start = flat(goal)
    fit(goal, without_second_window(data), 12)
    with two_devices():
        model = accumulating(
            strategy, optimizer=scaled, steps=3, skip_nonfinite=skip_nonfinite
        )
    fit(model, data, 4)
    assert_exact(model, goal, start)
    assert scale_of(model) == 32
    for weight in model.weights if BACKEND == "tensorflow" else ():
        assert np.array_equal(*weight.value.values)


@STRATEGIES
def test_a_schedule_and_the_count_of_skipped_windows(strategy, two_devices):
    x, y = regression(24)
    y[:4] = np.nan
    goal = large()
    start = flat(goal)
    goal.train_on_batch(x[4:8], y[4:8])
    fit(goal, (x[8:], y[8:]), 8)
    with two_devices():
        model = accumulating(strategy, steps={0: 1, 1: 2}, skip_nonfinite=True)
    fit(model, (x, y), 4)
    assert_exact(model, goal, start)
    accumulator = model if strategy == "model" else model.optimizer
    assert (accumulator.steps, accumulator.skipped_windows) == (2, 1)


@STRATEGIES
def test_gradients_cross_replicas_once_per_window(strategy, mirrored, monkeypatch):
    import tensorflow as tf

    crossings = tf.Variable(0)
    all_reduce = tf.distribute.ReplicaContext.all_reduce

    def counted(context, operation, value, options=None):
        has_kernel = any(x.shape == (5, 4) for x in tf.nest.flatten(value))
        crossings.assign_add(int(has_kernel))
        return all_reduce(context, operation, value, options)

    monkeypatch.setattr(tf.distribute.ReplicaContext, "all_reduce", counted)
    with mirrored.scope():
        model = accumulating(strategy, steps=4)
    fit(model, regression(48), 4)
    assert int(crossings) == 3 * mirrored.num_replicas_in_sync


@pytest.mark.parametrize("replicas_first", [True, False])
@pytest.mark.slow
def test_a_file_saved_inside_a_window_resumes_on_other_replicas(
    replicas_first, mirrored, tmp_path
):
    scopes = [mirrored.scope, contextlib.nullcontext][:: 1 if replicas_first else -1]
    goal, (x, y), path = large(optimizer=adam), regression(24), tmp_path / "a.keras"
    start = flat(goal)
    with scopes[0]():
        model = accumulating("optimizer", optimizer=adam, steps=3)

    def save(batch, logs):
        return batch == 3 and model.save(path)

    fit(
        model,
        (x, y),
        4,
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=save)],
    )
    with scopes[1]():
        resumed = keras.saving.load_model(path)
    assert int(resumed.optimizer.pending_steps.numpy()) == 1
    fit(resumed, (x[16:], y[16:]), 4)
    fit(goal, (x, y), 12)
    assert_exact(resumed, goal, start)


@pytest.mark.slow
def test_automatic_size_verify_and_train_on_batch(mirrored):
    goal = large()
    with mirrored.scope():
        model = accumulating("model", lambda: mlp(Greedy(3)), micro_batch_size="auto")
        inexact = accumulating("model", normed, steps=2, normalization="batch")
    start = flat(goal)
    for one in (goal, model):
        fit(one, regression(24), 12)
        one.train_on_batch(*regression(12))
    assert_exact(model, goal, start)
    assert model.micro_batch_size == 3
    assert "'norm'" in ga.verify(inexact, *regression(8)).causes[0]


@pytest.mark.slow
def test_moving_average_and_groups_with_a_scheduler_and_batch_norm(two_devices):
    def train(accumulates):
        model = fresh(normed)
        pairs = [(keras.optimizers.RMSprop(0.02, epsilon=1e-3), model.layers[:2])]
        optimizer = ga.MovingAverage(ga.MultiOptimizer(pairs, default=sgd()), 0.5)
        if accumulates:
            model = ga.get_accumulator(
                "model", model, steps=3, normalization="exact_batch"
            )
        model.compile(optimizer, "mse")
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        fit(
            model, regression(24), 4 if accumulates else 12, epochs=2, callbacks=[halve]
        )
        optimizer.swap_weights()
        return model

    start, goal = flat(fresh(normed)), train(False)
    with two_devices():
        assert_exact(train(True), goal, start)


def test_the_case_that_broke_addons(mirrored):
    with mirrored.scope():
        model = fresh(normed)
        model.compile(ga.MovingAverage(keras.optimizers.RMSprop(0.01), 0.5), "mse")
    average = flat(model.trainable_weights)

    def follow(batch, logs):
        average[:] = (average + flat(model.trainable_weights)) / 2

    used = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        keras.callbacks.LambdaCallback(on_train_batch_end=follow),
    ]
    fit(model, regression(), 8, epochs=2, callbacks=used)
    model.optimizer.assign_average_vars(model.variables)
    np.testing.assert_allclose(flat(model.trainable_weights), average, 1e-5, 1e-7)


def test_what_is_not_supported_is_refused_by_name(mirrored):
    import tensorflow as tf

    with mirrored.scope():
        optimizer, variable = (
            ga.get_accumulator("optimizer", steps=2),
            keras.Variable([1.0]),
        )
    with pytest.raises(ValueError, match=r"inside `strategy.run`"):
        optimizer.apply([tf.ones(1)], [variable])
    with tf.distribute.experimental.CentralStorageStrategy(["CPU:0"]).scope():
        for strategy, target in (("model", keras.Sequential()), ("optimizer", None)):
            with pytest.raises(
                ValueError, match="`CentralStorageStrategy` is not supported"
            ):
                ga.get_accumulator(strategy, target, steps=2)
