import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers import LossScaleOptimizer

import gradient_accumulator as ga
from tests.shared.oracle import (
    EXACT,
    STRATEGIES,
    accumulating,
    assert_exact,
    compare,
    distance,
    fit,
    flat,
    large,
    mlp,
    only_on,
    regression,
    sgd,
    tagger,
    tokens,
)
from tests.shared.updates import (
    overflowing,
    scale_of,
    scaled,
    small_errors,
    without_second_window,
)


@STRATEGIES
@pytest.mark.parametrize(
    ("name", "optimizer", "scale", "limit"),
    [
        ("mixed_float16", sgd, 2**15, 0.01),
        ("mixed_float16", scaled, 256, 0.01),
        ("mixed_bfloat16", sgd, 1, 0.05),
        ("float32", lambda: sgd(loss_scale_factor=128.0), 128, EXACT),
    ],
    ids=["plain compile", "explicit scaler", "bfloat16", "static scale"],
)
@pytest.mark.slow
def test_with_adaptive_clipping_and_across_saving(
    strategy, name, optimizer, scale, limit, policy, tmp_path
):
    def clipper():
        return ga.get_clipper("adaptive", clip_factor=0.02, eps=0.5)

    goal = large(clip=clipper())
    policy(name)
    model, start = (
        accumulating(strategy, optimizer=optimizer, steps=3, clipper=clipper()),
        flat(goal),
    )
    for _ in range(2):
        fit(goal, small_errors(), 12)
        fit(model, small_errors(), 4)
        model.save(tmp_path / "a.keras")
        model = keras.saving.load_model(tmp_path / "a.keras")
    assert_exact(model, goal, start, limit)
    assert scale_of(model) == scale


@STRATEGIES
@pytest.mark.parametrize("clipper", [None, ga.get_clipper("value", limit=50)])
def test_an_overflow_skips_its_window_and_halves_the_scale_once(strategy, clipper):
    goal, model = (
        large(),
        accumulating(strategy, optimizer=scaled, steps=3, clipper=clipper),
    )
    start = flat(goal)
    fit(goal, without_second_window(overflowing()), 12)
    fit(model, overflowing(), 4)
    assert_exact(model, goal, start)
    assert scale_of(model) == 32


def test_scaling_around_an_accumulator_is_refused_and_can_be_turned_off(policy):
    policy("mixed_float16")
    optimizer = ga.get_accumulator("optimizer", sgd(), steps=2)
    for inner in (optimizer, ga.MovingAverage(optimizer), ga.MovingAverage(scaled())):
        with pytest.raises(ValueError, match="Put it inside"):
            LossScaleOptimizer(inner)
    model = mlp()
    model.compile(optimizer, "mse", auto_scale_loss=False)
    fit(model, small_errors(), 4)
    assert scale_of(model) == 1
    model.compile(optimizer, "mse")
    fit(model, small_errors(), 4)
    assert (scale_of(model), int(optimizer.iterations)) == (2**15, 12)


def weight_only(dtype):
    return keras.Sequential(
        [
            keras.Input((1,), dtype=dtype),
            layers.Dense(1, None, False, "zeros", dtype=dtype),
        ]
    )


@STRATEGIES
@pytest.mark.parametrize(
    ("dtype", "target"), [("bfloat16", 1.0), ("float16", 2.0**-20)]
)
@pytest.mark.slow
def test_half_precision_variables_are_summed_in_float32(strategy, dtype, target):
    """In bfloat16 a sum of ones stops at 256; in float16, 2**-19 / 1024 is zero."""
    model = accumulating(
        strategy,
        lambda: weight_only(dtype),
        lambda: keras.optimizers.SGD(0.5),
        steps=1024,
    )
    fit(
        model, (np.ones((1024, 1), "float32"), np.full((1024, 1), target, "float32")), 1
    )
    assert flat(model).tolist() == [target]


@STRATEGIES
@only_on("tensorflow", because="jax and torch compute in float64 only when set to")
def test_float64_variables_are_summed_in_float64(strategy, policy):
    policy("float64")
    keras.config.set_floatx("float64")
    try:
        data = tuple(
            a.astype("float64") / 3
            for a in regression(48 if strategy == "optimizer" else 47)
        )
        compare(strategy, data=data, limit=1e-13)
    finally:
        keras.config.set_floatx("float32")


def test_token_counts_beyond_float16s_range(policy):
    x, y = tokens(8, length=40_000)
    build, loss = lambda: tagger(), "sparse_categorical_crossentropy"
    goal = large(build, loss=loss)
    policy("mixed_float16")
    model = accumulating("model", build, lambda: scaled(2.0**14), loss, steps=2)
    start = flat(goal)
    assert np.count_nonzero(x) > 65504
    assert fit(model, (x, y), 4)["loss"] == pytest.approx(
        fit(goal, (x, y), 8)["loss"], 1e-2
    )
    assert int(model.optimizer.iterations) == 1
    assert distance(model.weights[1:], goal.weights[1:], start[28:]) < 0.2
