"""The API of GradientAccumulator 0.5.2."""

import importlib

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from tests.shared.oracle import (
    assert_exact,
    compare,
    fit,
    flat,
    fresh,
    large,
    mlp,
    normal,
    normed,
    regression,
    sgd,
)
from tests.shared.updates import adaptive


def direct(*arguments, **options):
    base = mlp()
    return ga.GradientAccumulateModel(
        *arguments, inputs=base.inputs[0], outputs=base.outputs[0], **options
    )


@keras.saving.register_keras_serializable("tests")
class Inherits(ga.GradientAccumulateModel):
    def __init__(self, accum_steps, **kwargs):
        super().__init__(accum_steps, **kwargs)
        self.net = mlp()

    def call(self, x):
        return self.net(x)


@keras.saving.register_keras_serializable("tests")
class InheritsAsGraph(ga.GradientAccumulateModel):
    def __init__(self, accum_steps, **kwargs):
        base = mlp()
        super().__init__(
            accum_steps, inputs=base.inputs[0], outputs=base.outputs[0], **kwargs
        )


@pytest.mark.parametrize("make", [direct, InheritsAsGraph, Inherits])
def test_the_model_is_exact_and_keeps_its_steps_on_reload(make, tmp_path):
    goal, model = large(), fresh(lambda: make(3))
    model.compile(sgd(), "mse")
    start, kind = flat(goal), type(model)
    for _ in range(2):
        fit(goal, regression(46), 12)
        fit(model, regression(46), 4)
        model.save(tmp_path / "a.keras")
        model = keras.saving.load_model(tmp_path / "a.keras")
    assert_exact(model, goal, start)
    assert (type(model), model.accum_steps) == (kind, 3)
    assert isinstance(model, ga.GradientAccumulateModel)
    assert model.count_params() == goal.count_params()


def test_use_agc_and_reinit():
    goal = large(clip=ga.get_clipper("adaptive", clip_factor=0.05, eps=0.1))
    model = fresh(lambda: direct(3, False, True, 0.05, 0.1, True))
    model.compile(sgd(), "mse")
    start = flat(goal)
    model.train_on_batch(*regression(4))
    with pytest.warns(UserWarning, match="dropped"):
        model.reinit_grad_accum()
    fit(goal, regression(), 12)
    fit(model, regression(), 4)
    assert_exact(model, goal, start)
    assert type(ga.unwrap(model)).__module__.startswith("keras.")


def test_h5_files(tmp_path):
    model, path = direct(3), str(tmp_path / "a.h5")
    model.compile("sgd", keras.losses.MeanSquaredError())
    fit(model, regression(), 4)
    model.save(path)
    loaded = keras.saving.load_model(path)
    assert np.array_equal(flat(loaded), flat(model))
    assert loaded.accum_steps == 3
    with pytest.warns(UserWarning, match="doesn't keep the accumulation settings"):
        ga.get_accumulator("model", model, steps=2).save(path)
    assert np.array_equal(
        flat(keras.saving.load_model(path, compile=False)), flat(model)
    )


def test_weights_move_between_mixed_precision_and_float32(policy):
    single = direct(2)
    policy("mixed_float16")
    mixed = direct(4, mixed_precision=True)
    mixed.compile(keras.optimizers.LossScaleOptimizer(sgd(), 8.0), "mse")
    fit(mixed, regression(), 4)
    single.set_weights(mixed.get_weights())
    assert np.array_equal(flat(single), flat(mixed))


@pytest.mark.parametrize(
    ("reduction", "pending", "update"), [("MEAN", 1, -3), ("SUM", 2, -6)]
)
def test_the_optimizer(reduction, pending, update):
    inner, variable = keras.optimizers.SGD(1.0), keras.Variable([0.0])
    optimizer = ga.GradientAccumulateOptimizer(inner, 2, reduction)
    with pytest.raises(ValueError, match="`gradients`"):
        optimizer.gradients  # noqa: B018
    for gradient in (9.0, None, 2.0, 4.0):
        if gradient is None:
            optimizer.reset()
            continue
        optimizer.apply_gradients([(ops.convert_to_tensor([gradient]), variable)])
        assert gradient != 2 or flat(optimizer.gradients).tolist() == [pending]
    assert (flat([variable]).tolist(), optimizer.optimizer) == ([update], inner)


def test_the_optimizer_and_the_layers_reload(tmp_path):
    model = ga.replace_batchnorm_layers(
        normed(ga.AccumBatchNormalization(2, 0.5, 0.1, False)), 4
    )
    model.compile(ga.GradientAccumulateOptimizer(accum_steps=4, reduction="SUM"), "mse")
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert (loaded.optimizer.accum_steps, loaded.optimizer.reduction) == (4, "sum")
    assert type(loaded.optimizer.optimizer).__name__ == "SGD"
    found = [
        (type(x), x.accum_steps, x.momentum, x.epsilon, x.trainable)
        for x in loaded.layers[1:3]
    ]
    kind = ga.AccumBatchNormalization
    assert found == [(kind, 4, 0.8, 1e-3, True), (kind, 4, 0.5, 0.1, False)]
    assert loaded.count_params() == normed(layers.BatchNormalization()).count_params()


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((), None),
        ((3,), None),
        ((2, 3), 0),
        ((2, 3, 4), 0),
        ((2, 2, 3, 4), (0, 1, 2)),
        ((2, 2, 2, 3, 4), (0, 1, 2, 3)),
    ],
)
def test_the_clipping_functions_keep_the_old_axes(shape, axes):
    weights, gradient = np.asarray(normal(*shape)), np.asarray(normal(*shape, seed=1))
    expected = np.sqrt(np.sum(weights**2, axes, keepdims=axes is not None))
    for found in (
        ga.unitwise_norm(weights),
        ga.compute_norm(weights, axes, axes is not None),
    ):
        assert tuple(found.shape) == expected.shape
        np.testing.assert_allclose(flat([found]), expected.ravel(), 1e-5)
    found = ga.adaptive_clip_grad([keras.Variable(weights)], [gradient], 0.5)
    np.testing.assert_allclose(
        flat(found), adaptive(gradient, weights, axes, 0.5).ravel(), 1e-5
    )


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("accumulators", ["GradientAccumulateModel", "GradientAccumulateOptimizer"]),
        ("layers", ["AccumBatchNormalization"]),
        ("utils", ["replace_batchnorm_layers"]),
        ("agc", ["adaptive_clip_grad", "compute_norm", "unitwise_norm"]),
    ],
)
def test_the_old_import_paths(module, names):
    imported = importlib.import_module(f"gradient_accumulator.{module}")
    assert all(getattr(imported, name) is getattr(ga, name) for name in names)


def test_errors_use_the_old_names():
    for make in (
        ga.GradientAccumulateModel,
        ga.GradientAccumulateOptimizer,
        ga.AccumBatchNormalization,
    ):
        with pytest.raises(ValueError, match="accum_steps=0"):
            make(accum_steps=0)
    with pytest.raises(ValueError, match="accum_steps=0"):
        direct(2).accum_steps = 0
    with pytest.raises(ValueError, match="position='after'"):
        ga.replace_batchnorm_layers(normed(), 2, "after")


@pytest.mark.parametrize("strategy", ["model", "optimizer"])
@pytest.mark.slow
def test_one_batch_norm_at_two_ranks(strategy):
    def build(norm, apply=lambda norm, x: norm(x)):
        inputs = keras.Input((5,))
        rows = layers.Reshape((2, 4))(layers.Dense(8)(inputs))
        hidden = layers.Dense(4)(layers.Flatten()(norm(rows)))
        return keras.Model(inputs, layers.Dense(2)(apply(norm, hidden)))

    def at_one_rank(norm, x):
        return norm(x[:, None])[:, 0]

    def ours():
        return build(ga.AccumBatchNormalization(1, momentum=0.5))

    def stock():
        return build(layers.BatchNormalization(momentum=0.5), at_one_rank)

    exact = {"normalization": "exact_batch"} if strategy == "model" else {"steps": 1}
    compare(strategy, ours, batch_size=12, reference=stock, **exact)
