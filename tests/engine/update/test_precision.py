import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers import LossScaleOptimizer

import gradient_accumulator as ga
from gradient_accumulator._engine.summing.objectives import Objective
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
    normal,
    normed,
    only_on,
    regression,
    sgd,
    tagger,
    tokens,
)
from tests.shared.own_losses import mean_square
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


SWEEPS = ga.get_normalization("exact_batch", store=None)


def scaled_by(scale):
    return lambda: LossScaleOptimizer(sgd(), initial_scale=scale)


IN_FLOAT16 = {
    "sum": {},
    "checked": {"loss": mean_square},
    "cache": {"loss": mean_square, "coupled_loss": True},
    "totals": {"loss": mean_square},
    "levels": {"build": normed},
    "sweeps": {"build": normed, "normalization": SWEEPS},
}


@pytest.mark.wide
@pytest.mark.parametrize("name", IN_FLOAT16)
@pytest.mark.eager
def test_float16_drops_no_update_that_the_large_batch_makes(name, policy, request):
    """Alone, the first sample of each window has a gradient of over 65,504."""
    x, y = normal(32, 5) / 10, np.zeros((32, 2), "float32")
    y[::16] = 4
    if name == "totals":
        request.getfixturevalue("no_budget")
    options = {"build": mlp, "loss": "mse", **IN_FLOAT16[name]}
    build, loss = options.pop("build"), options.pop("loss")
    x = 10 * x if build is normed else x
    policy("mixed_float16")
    goal = large(build, scaled_by(2.0**14), loss)
    model = accumulating("model", build, scaled_by(2.0**14), loss, steps=16, **options)
    start = flat(goal)
    fit(goal, (x, 2 * y), 16)
    fit(model, (x, 2 * y), 1)
    assert scale_of(model) == scale_of(goal) == 2.0**14
    assert distance(model, goal, start) < 0.02


@pytest.mark.parametrize("name", IN_FLOAT16)
@pytest.mark.eager
@pytest.mark.slow
def test_the_shares_of_float16_change_no_gradient(name, monkeypatch, request):
    """In float32, where rounding hides nothing, and with a short micro-batch."""
    start = Objective.__init__

    def taking_shares(self, *arguments):
        start(self, *arguments)
        self.takes_share, self.weighs_by_denominator = True, False

    monkeypatch.setattr(Objective, "__init__", taking_shares)
    if name == "totals":
        request.getfixturevalue("no_budget")
    route = name if name in ("cache", "totals") else "sum"
    compare(data=regression(22), route=route, **IN_FLOAT16[name])


def centring():
    return mlp(layers.Lambda(lambda x: x - keras.ops.mean(x, 0)))


@pytest.mark.parametrize("build", [mlp, centring])
@pytest.mark.eager
def test_a_weights_gradient_overflows_where_the_large_batchs_does(build, policy):
    """No sample's part of the gradient is too large for float16, but their sum is."""
    data = np.zeros((16, 5), "float32"), np.full((16, 2), 4, "float32")
    policy("mixed_float16")
    goal = large(build, scaled_by(2.0**15))
    model = accumulating("model", build, scaled_by(2.0**15), steps=16)
    fit(goal, data, 16, epochs=4)
    fit(model, data, 1, epochs=4)
    assert scale_of(model) == scale_of(goal) < 2.0**15
