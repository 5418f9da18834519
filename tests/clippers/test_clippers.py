import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import gradient_accumulator as ga
from tests.shared.oracle import (
    STRATEGIES,
    assert_exact,
    auto_clip,
    compare,
    fit,
    flat,
    fresh,
    large,
    normal,
    sgd,
    tagger,
    tokens,
)
from tests.shared.updates import adaptive


def clip(clipper, gradients, variables=None):
    variables = variables or [
        keras.Variable(np.ones_like(g, "float32")) for g in gradients
    ]
    tensors = [ops.convert_to_tensor(np.asarray(g, "float32")) for g in gradients]
    return [ops.convert_to_numpy(g) for g in clipper(tensors, variables)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("value", [2, -2, 2, 1]),
        ("norm", [1.2, -1.6, 2, 1]),
        ("global_norm", np.array([3, -4, 12, 1]) * 2 / 170**0.5),
    ],
)
def test_fixed_limits(name, expected):
    found = clip(ga.get_clipper(name, limit=2), [[3, -4], [12], [1]])
    np.testing.assert_allclose(flat(found), expected, 1e-6)


def test_adaptive_reference_value():
    clipper = ga.get_clipper("adaptive", clip_factor=0.5)
    weights = keras.Variable([[3.0, 0.0, 30.0], [4.0, 0.0, 40.0]])
    (found,) = clip(clipper, [[[7, 3, 1], [24, 4, 2]]], [weights])
    np.testing.assert_allclose(found, [[0.7, 3e-4, 1], [2.4, 4e-4, 2]], 1e-6)


@pytest.mark.parametrize(
    ("make", "shape", "axes"),
    [
        (lambda: layers.Dense(3), (4,), [(0,), (0,)]),
        (lambda: layers.Conv1D(3, 2), (4, 4), [(0, 1), (0,)]),
        (lambda: layers.Conv3D(3, 2), (4, 4, 4, 4), [(0, 1, 2, 3), (0,)]),
        (lambda: layers.Conv2DTranspose(3, 2), (4, 4, 4), [(0, 1, 3), (0,)]),
        (
            lambda: layers.DepthwiseConv2D(2, depth_multiplier=3),
            (4, 4, 4),
            [(0, 1), (0,)],
        ),
        (
            lambda: layers.SeparableConv1D(3, 2, depth_multiplier=2),
            (4, 4),
            [(0,), (0, 1), (0,)],
        ),
        (
            lambda: layers.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de"),
            (4, 4),
            [(0,), (0, 1)],
        ),
        (lambda: layers.EinsumDense("abcd,cde->abe", (None, 3)), (4, 2, 4), [(0, 1)]),
        (lambda: layers.EinsumDense("ab,bc->abc", (4, 3)), (4,), [()]),
        (lambda: layers.Embedding(5, 3), (4,), [(1,)]),
    ],
)
def test_adaptive_units_follow_the_layer(make, shape, axes):
    model = keras.Sequential([keras.Input(shape), keras.Sequential([make()])])
    for seed, weight in enumerate(model.weights):
        weight.assign(normal(*weight.shape, seed=seed))
    gradients = [normal(*weight.shape, seed=9) for weight in model.weights]
    found = clip(
        ga.get_clipper("adaptive", clip_factor=0.5, model=model),
        gradients,
        model.weights,
    )
    each = zip(gradients, model.get_weights(), axes, strict=True)
    expected = [adaptive(*one, 0.5) for one in each]
    np.testing.assert_allclose(flat(found), flat(expected), 1e-5)


@STRATEGIES
@pytest.mark.parametrize("by", ["layer", "path"])
@pytest.mark.slow
def test_adaptive_with_exclusions_trains_and_reloads_as_the_large_batch(
    strategy, by, tmp_path
):
    def reference(gradients, variables):
        table = adaptive(
            flat(gradients[:1]).reshape(7, 4), variables[0].numpy(), 1, 0.01
        )
        return [ops.convert_to_tensor(table, "float32"), *gradients[1:]]

    build, loss = lambda: tagger(mask_zero=False), "sparse_categorical_crossentropy"
    goal, model = large(build, loss=loss, clip=reference), fresh(build)
    head = model.layers[-1]
    options = {"exclude": [head] if by == "layer" else f"{head.name}/"}
    if strategy == "model":
        model = ga.get_accumulator(
            "model", model, steps=3, clipper=ga.get_clipper("adaptive", **options)
        )
        model.compile(sgd(), loss)
    else:
        clipper = ga.get_clipper("adaptive", **options)
        model.compile(
            ga.get_accumulator("optimizer", sgd(), steps=3, clipper=clipper), loss
        )
    start = flat(goal)
    for _ in range(2):
        fit(goal, tokens(), 12)
        fit(model, tokens(), 4)
        model.save(tmp_path / "a.keras")
        model = keras.saving.load_model(tmp_path / "a.keras")
    assert_exact(model, goal, start)


def test_adaptive_exclusions_that_cannot_work():
    with pytest.warns(UserWarning, match="'typo'.*matches no variable"):
        clip(ga.get_clipper("adaptive", exclude=["typo"]), [[1.0]])
    with pytest.raises(ValueError, match="pass it as `model`"):
        ga.get_clipper("adaptive", exclude=layers.Dense(1)).get_config()
    with pytest.raises(ValueError, match="saved for 2 variables"):
        clip(ga.get_clipper("adaptive", units=[[0], [0]]), [[1.0]])
    assert ga.get_clipper("adaptive", exclude="a").get_config()["options"][
        "exclude"
    ] == ["a"]


@given(
    norms=st.lists(
        st.floats(0.125, 100, width=32) | st.sampled_from([np.inf, np.nan]), max_size=8
    ),
    percentile=st.sampled_from([0, 10, 62.5, 100]),
    history_size=st.sampled_from([1, 3, 10]),
)
def test_auto_clips_to_a_percentile_of_its_bounded_history(
    norms, percentile, history_size
):
    clipper = ga.get_clipper("auto", percentile=percentile, history_size=history_size)
    history = []
    for norm in norms:
        found = np.linalg.norm(flat(clip(clipper, [[0.6 * norm], [0.8 * norm]])))
        if np.isfinite(norm):
            history = [*history, norm][-history_size:]
            assert found == pytest.approx(
                min(norm, np.percentile(history, percentile)), 1e-4
            )


def test_zclip_gives_the_values_worked_by_hand():
    clipper = ga.get_clipper("zclip", alpha=0.5, z_threshold=2, warmup_steps=2)
    variables = [keras.Variable(0.0), keras.Variable(0.0)]
    # Each row has a norm, what it is clipped to, and the mean and variance after it.
    for norm, limit, mean, variance in [
        (1, 1, 1, 0),
        (3, 3, 2, 1),
        # The score is 8, so the limit is 2 + 1 * 2**2 / 8.
        (10, 2.5, 2.25, 0.5 + 0.5 * 0.25**2),
        (3, 3, 2.625, 0.3359375),
        (np.inf, None, 2.625, 0.3359375),
        (0.125, 0.125, 1.375, 0.94921875),
    ]:
        found = flat(clip(clipper, [0.6 * norm, -0.8 * norm], variables))
        if limit:
            np.testing.assert_allclose(found, [0.6 * limit, -0.8 * limit], 1e-5)
        np.testing.assert_allclose(flat(clipper.variables[:2]), [mean, variance], 1e-5)


@given(st.lists(st.floats(0.125, 100), min_size=2, max_size=5))
def test_zclip_warms_up_to_the_plain_mean_and_variance_and_clips_nothing(norms):
    clipper = ga.get_clipper("zclip", warmup_steps=len(norms))
    variables = [keras.Variable(0.0)]
    found = [clip(clipper, [norm], variables)[0] for norm in norms]
    np.testing.assert_array_equal(found, np.float32(norms))
    expected = np.mean(norms), np.var(norms)
    np.testing.assert_allclose(flat(clipper.variables[:2]), expected, 1e-4, 1e-3)


@STRATEGIES
def test_a_clipper_runs_once_per_update_on_the_windows_gradient(strategy):
    compare(
        strategy,
        clip=auto_clip(),
        clipper={"name": "auto", "options": {"history_size": 20}},
    )


def test_a_missing_gradient_stays_missing():
    variables = [keras.Variable([1.0])] * 2
    clipper = ga.get_clipper("value")
    assert clipper([None, None], variables) == [None, None]
    missing, clipped = clipper([None, ops.convert_to_tensor([3.0])], variables)
    assert (missing, flat([clipped]).tolist()) == (None, [1])
    with pytest.raises(ValueError, match="1 gradients and 2 variables"):
        clipper([None], variables)


@pytest.mark.parametrize(
    ("clipper", "options", "message"),
    [
        ("norm", {"limit": 0}, "`limit`.*limit=0"),
        ("norm", {"limt": 1}, "limt=1.*mean 'limit'"),
        ("auto", {"percentile": 101}, "`percentile`.*percentile=101"),
        ("auto", {"history_size": 0}, "history_size=0"),
        ("adaptive", {"eps": -1}, "eps=-1"),
        ("adaptive", {"exclude": [3]}, "`exclude`.*3"),
        ("adaptive", {"exclude": "("}, "`exclude`"),
        ("adaptive", {"model": "net"}, "model='net'"),
        (ga.get_clipper("norm"), {"limit": 2}, "already made.*limit=2"),
        (dict, {}, "subclass of `Clipper`"),
        (3, {}, "clipper=3"),
    ],
)
def test_bad_clippers(clipper, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ga.get_clipper(clipper, **options)


def test_two_optimizers_cannot_share_a_clippers_state():
    clipper = ga.get_clipper("auto")
    first, second = (
        ga.get_accumulator("optimizer", steps=2, clipper=clipper) for _ in "ab"
    )
    first.build([keras.Variable([1.0])])
    with pytest.raises(ValueError, match="its own"):
        second.build([keras.Variable([1.0])])


def test_a_clipper_that_returns_nothing_is_named():
    def forgetful(gradients, variables):
        pass

    with pytest.raises(ValueError, match=r"forgetful.*It returned: None"):
        ga.get_clipper(forgetful)([ops.ones(2)], [keras.Variable([1.0, 2.0])])


def test_adaptive_also_clips_variables_that_it_was_not_built_for():
    clipper = ga.get_clipper("adaptive", clip_factor=0.5)
    clipper([ops.ones(3)], [keras.Variable([1.0, 2.0, 3.0])])
    found = clipper([ops.array([7.0, 24.0])], [keras.Variable([3.0, 4.0])])
    np.testing.assert_allclose(flat(found), [0.7, 2.4], 1e-6)
