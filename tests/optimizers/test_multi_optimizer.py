import keras
import pytest
from keras import layers

import gradient_accumulator as ga
from tests.shared.oracle import (
    EXACT,
    STRATEGIES,
    adam,
    assert_exact,
    batches,
    densified,
    distance,
    fit,
    flat,
    fresh,
    regression,
    sgd,
)
from tests.shared.saving import CHECKPOINT, through_checkpoint, through_keras
from tests.shared.updates import (
    overflowing,
    scale_of,
    small_errors,
    without_second_window,
)


def twins():
    """Two nested models whose layers, and so whose variables, have the same names."""
    first, second = (
        keras.Sequential([layers.Dense(n, "tanh", name="same")]) for n in (4, 2)
    )
    return keras.Sequential([keras.Input((5,)), first, second])


def by_hand():
    """The reference: Keras's own class, told apart by shape."""
    first, second = adam(), sgd()
    model = fresh(twins)
    model.compile(
        keras.optimizers.MultiOptimizer(
            lambda v: first if v.shape[-1] == 4 else second
        ),
        "mse",
    )
    return model


def grouped(strategy, around=lambda optimizer: optimizer, **options):
    model = fresh(twins)
    optimizer = around(
        ga.MultiOptimizer([(adam(), model.layers[0]), (sgd(), [model.layers[1]])])
    )
    if strategy == "model":
        model = ga.get_accumulator("model", model, steps=3, **options)
    elif strategy == "optimizer":
        optimizer = ga.get_accumulator("optimizer", optimizer, steps=3, **options)
    model.compile(optimizer, "mse")
    return model


def halving():
    return [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)]


@pytest.mark.parametrize("strategy", [None, "model", "optimizer"])
@pytest.mark.parametrize("scaling", ["none", "explicit", "mixed_float16"])
@pytest.mark.slow
def test_groups_by_layer_with_rate_callbacks(strategy, scaling, policy):
    goal = by_hand()
    goal.optimizer.build(goal.trainable_variables)
    policy(scaling if scaling == "mixed_float16" else "float32")
    model = grouped(
        strategy, *[keras.optimizers.LossScaleOptimizer] * (scaling == "explicit")
    )
    start = flat(goal)
    fit(goal, small_errors(), 12, epochs=2, callbacks=halving())
    fit(model, small_errors(), 4 if strategy else 12, epochs=2, callbacks=halving())
    assert_exact(model, goal, start, 0.01 if scaling == "mixed_float16" else EXACT)


def test_kerass_own_class_as_an_inner_optimizer():
    goal, model = by_hand(), by_hand()
    model.compile(ga.get_accumulator("optimizer", model.optimizer, steps=3), "mse")
    start = flat(goal)
    fit(goal, regression(), 12)
    fit(model, regression(), 4)
    assert_exact(model, goal, start)


@STRATEGIES
def test_clipping_and_overflow_act_on_all_groups_together(strategy):
    clipper = ga.get_clipper("global_norm", limit=0.1)
    goal = by_hand()
    goal.compile(densified(goal.optimizer, clipper), "mse", run_eagerly=True)

    def scaler(optimizer):
        return keras.optimizers.LossScaleOptimizer(optimizer, 64.0)

    model, start = grouped(strategy, scaler, clipper=clipper), flat(goal)
    fit(goal, without_second_window(overflowing()), 12)
    fit(model, overflowing(), 4)
    assert_exact(model, goal, start)
    assert scale_of(model) == 32


@pytest.mark.parametrize(
    "through", [through_keras, pytest.param(through_checkpoint, marks=CHECKPOINT)]
)
@pytest.mark.parametrize("cut", [0, 4])
@pytest.mark.slow
def test_resuming_inside_a_window_and_before_any(through, cut, tmp_path):
    model, parts = grouped("optimizer"), batches(regression(), 4)
    for batch in parts[:cut]:
        model.train_on_batch(*batch)
    resumed = through(model, grouped("optimizer"), tmp_path)
    for one in (model, resumed):
        for batch in parts[cut:]:
            one.train_on_batch(*batch)
    assert_exact(resumed, model, flat(fresh(twins)))


def test_a_config_can_be_copied_again_before_the_copy_is_built():
    goal, model = by_hand(), grouped(None)
    optimizer = model.optimizer
    optimizer.build(model.trainable_variables)
    for _ in range(2):
        optimizer = ga.MultiOptimizer.from_config(optimizer.get_config())
    model.compile(optimizer, "mse")
    start = flat(goal)
    for one in (goal, model):
        one.train_on_batch(*regression(12))
    assert distance(model, goal, start) <= EXACT


def test_unclaimed_variables_are_named_and_left_alone_unless_there_is_a_default():
    model = fresh(
        lambda: keras.Sequential(
            [layers.Dense(4, name="body"), layers.Dense(2, name="head")]
        )
    )
    optimizer = ga.MultiOptimizer([(sgd(weight_decay=0.1), model.layers[1])])
    model.compile(optimizer, "mse")
    with pytest.warns(UserWarning, match=r"body/kernel.*body/bias.*`default`"):
        fit(model, regression(), 12)
    assert not flat([model.layers[0].bias]).any()
    assert flat([model.layers[1].bias]).all()
    assert (
        repr(optimizer)
        == "MultiOptimizer([(SGD(learning_rate=0.2), ['head'])], default=None)"
    )
    shared = sgd()
    model.compile(ga.MultiOptimizer([(shared, model.layers[1])], default=shared), "mse")
    fit(model, regression(), 12)
    assert flat([model.layers[0].bias]).all()
    assert (
        len(ga.MultiOptimizer.from_config(model.optimizer.get_config()).optimizers) == 1
    )


def test_bad_use():
    model = twins()
    with pytest.raises(ValueError, match="kernel' is claimed twice"):
        ga.MultiOptimizer([("sgd", model), ("adam", model.layers[0])])
    for pairs in ([], "sgd", ["sgd"], [("sgd", "dense")]):
        with pytest.raises(TypeError, match="`optimizers_and_layers`"):
            ga.MultiOptimizer(pairs)
    with pytest.raises(ValueError, match="plain optimizer"):
        ga.MultiOptimizer([(ga.MovingAverage("sgd"), model)])
    stray = ga.MultiOptimizer([("sgd", layers.Dense(1, name="stray"))])
    with pytest.raises(ValueError, match="'stray' isn't built"):
        stray.build(model.weights)
    with pytest.raises(ValueError, match="no config before"):
        stray.get_config()
    with pytest.raises(ValueError, match="claims any"):
        ga.MultiOptimizer([("sgd", twins())]).build(model.weights)
    built = ga.MultiOptimizer([("sgd", model)])
    built.build(model.weights)
    with pytest.raises(ValueError, match="saved for 4 variables"):
        ga.MultiOptimizer.from_config(built.get_config()).build(model.weights[:2])
