import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import gradient_accumulator as ga
from tests.shared.oracle import (
    EXACT,
    assert_exact,
    assert_same_logs,
    distance,
    fit,
    flat,
    fresh,
    mlp,
    regression,
    sgd,
)
from tests.shared.updates import (
    overflowing,
    scaled,
    small_errors,
    without_second_window,
)


@given(
    decay=st.sampled_from([0.0, 0.3, 0.99]),
    num_updates=st.none() | st.integers(0, 20),
    start_step=st.integers(0, 3),
    dynamic=st.booleans(),
)
def test_the_rule(decay, num_updates, start_step, dynamic):
    optimizer = ga.MovingAverage(
        keras.optimizers.SGD(1.0), decay, num_updates, start_step, dynamic
    )
    variable = keras.Variable([0.0])
    optimizer.build([variable])
    variable.assign([5.0])
    average = 5.0
    for step in range(5):
        optimizer.apply([ops.ones((1,))], [variable])
        counts = [num_updates, step - start_step if dynamic else None]
        d = min([decay, *((1 + n) / (10 + n) for n in counts if n is not None)])
        d = 0 if step < start_step else d
        average = d * average + (1 - d) * (4 - step)
    optimizer.assign_average_vars([variable, keras.Variable([1.0], trainable=False)])
    assert flat([variable])[0] == pytest.approx(average, abs=1e-5)


def wrapped(order, inner=sgd):
    def average(optimizer):
        return ga.MovingAverage(optimizer, 0.6, dynamic_decay=True)

    def accumulate(optimizer):
        return ga.get_accumulator("optimizer", optimizer, steps=3)

    model = fresh(mlp)
    if order == "model":
        model = ga.get_accumulator("model", model, steps=3)
    optimizer = {
        "alone": lambda: average(inner()),
        "model": lambda: average(inner()),
        "inside": lambda: accumulate(average(inner())),
        "outside": lambda: average(accumulate(inner())),
    }[order]()
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("order", ["model", "inside", "outside"])
@pytest.mark.slow
def test_it_averages_once_per_update_in_any_order(order):
    goal, model, data = wrapped("alone"), wrapped(order), regression(20)
    start, histories = flat(goal), []
    for one, size in ((goal, 12), (model, 4)):
        used = [keras.callbacks.SwapEMAWeights(), ga.FlushWindow()]
        histories.append(
            fit(one, data, size, epochs=2, validation_data=data, callbacks=used)
        )
    assert_same_logs(*histories)
    assert_exact(model, goal, start)
    live = flat(model)
    assert model.evaluate(*data, verbose=0) != pytest.approx(
        histories[1]["val_loss"][-1], 1e-4
    )
    for one in (goal, model):
        one.optimizer.swap_weights()
    assert distance(model, goal, start) <= EXACT
    assert model.evaluate(*data, verbose=0) == pytest.approx(
        histories[1]["val_loss"][-1], 1e-5
    )
    model.optimizer.swap_weights()
    assert np.array_equal(flat(model), live)


@pytest.mark.parametrize("order", ["inside", "outside"])
@pytest.mark.slow
def test_an_overflow_leaves_the_average_alone(order):
    goal, model = wrapped("alone"), wrapped(order, scaled)
    start = flat(goal)
    fit(goal, without_second_window(overflowing()), 12)
    fit(model, overflowing(), 4)
    for one in (goal, model):
        one.optimizer.swap_weights()
    assert_exact(model, goal, start)


@pytest.mark.parametrize("order", ["model", "outside", "scaler outside"])
@pytest.mark.slow
def test_mixed_precision(order, policy):
    goal = wrapped("alone")
    policy("mixed_float16")
    model = wrapped("model" if order == "scaler outside" else order)
    average, start = model.optimizer, flat(goal)
    if order == "scaler outside":
        average = ga.MovingAverage(sgd(), 0.6, dynamic_decay=True)
        model.compile(keras.optimizers.LossScaleOptimizer(average), "mse")
    fit(goal, small_errors(), 12)
    fit(model, small_errors(), 4)
    goal.optimizer.swap_weights()
    average.swap_weights()
    assert_exact(model, goal, start, limit=0.01)


def test_bad_use():
    for call in (lambda o: o.swap_weights(), lambda o: o.assign_average_vars([])):
        with pytest.raises(ValueError, match="before it is built"):
            call(ga.MovingAverage("sgd"))
    for name, value in [
        ("average_decay", 1.5),
        ("num_updates", -1),
        ("start_step", 0.5),
        ("dynamic_decay", 1),
    ]:
        with pytest.raises(ValueError, match=f"{name}={value}"):
            ga.MovingAverage("sgd", **{name: value})
    with pytest.raises(ValueError, match="already averages"):
        ga.MovingAverage(sgd(use_ema=True))


def test_a_weight_reaches_the_accumulator_inside():
    inner = ga.get_accumulator("optimizer", keras.optimizers.SGD(1.0), steps=2)
    optimizer, variable = ga.MovingAverage(inner, 0.5), keras.Variable([0.0])
    for gradient, weight in ((1.0, 3), (5.0, 1)):
        optimizer.apply([ops.array([gradient])], [variable], weight=weight)
    assert flat([variable]).tolist() == [-2]
    optimizer.swap_weights()
    assert flat([variable]).tolist() == [-1]


@pytest.mark.parametrize(
    "order", ["average outside", "average inside", "scaled inside", "model"]
)
@pytest.mark.slow
def test_swap_ema_weights_finds_the_average_of_a_multi_optimizer(order):
    def run(inner, size, wrap=lambda model, make: (model, make())):
        model = fresh(mlp)
        model, optimizer = wrap(model, lambda: inner(model))
        model.compile(optimizer, "mse", run_eagerly=True)
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        options = {"epochs": 2, "validation_data": regression(12), "callbacks": [swap]}
        return model, fit(model, regression(24), size, **options)["val_loss"]

    def groups(model):
        multi = ga.MultiOptimizer([(sgd(), model.layers[0])], default=sgd())
        if order == "average outside":
            multi = ga.get_accumulator("optimizer", multi, steps=3)
        return ga.MovingAverage(multi, 0.5)

    def wrap(model, make):
        if order == "model":
            return ga.get_accumulator("model", model, steps=3), make()
        if order == "average inside":
            return model, ga.get_accumulator("optimizer", make(), steps=3)
        if order == "scaled inside":
            scaled = keras.optimizers.LossScaleOptimizer(make())
            return model, ga.get_accumulator("optimizer", scaled, steps=3)
        return model, make()

    goal, expected = run(lambda _: ga.MovingAverage(sgd(), 0.5), 12)
    model, found = run(groups, 4, wrap)
    np.testing.assert_allclose(found, expected, 1e-5)
    assert distance(model, goal, flat(fresh(mlp))) <= EXACT
    assert len(model.optimizer.optimizers) == 2
