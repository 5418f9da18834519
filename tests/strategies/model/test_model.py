"""What the model strategy returns is still the user's model."""

import keras
import numpy as np
import pytest
from keras import layers

import gradient_accumulator as ga
from tests.shared.models import (
    Extending,
    OwnStep,
    Subclassed,
    functional,
)
from tests.shared.oracle import (
    STRATEGIES,
    accumulating,
    adam,
    assert_exact,
    compare,
    fit,
    flat,
    fresh,
    large,
    mlp,
    normal,
    regression,
    sgd,
    tagger,
    tokens,
)


class Preprocessing(Subclassed):
    def fit(self, x, y, *args, **kwargs):
        return super().fit(2 * x, y, *args, **kwargs)


def unbuilt():
    return keras.Sequential(Subclassed().layers)


@pytest.mark.wide
@pytest.mark.parametrize("build", [functional, unbuilt, Subclassed, Preprocessing])
@pytest.mark.parametrize("mode", [{}, {"run_eagerly": True}])
def test_every_kind_of_model_built_or_not(build, mode):
    compare(build=build, data=regression(22), compiling=mode)


def test_it_has_the_originals_variables_methods_and_compile():
    original, goal = fresh(Subclassed), large(Subclassed)
    optimizer = sgd()
    original.compile(optimizer, "mse")
    model = ga.get_accumulator("model", original, steps=3)
    fit(model, regression(), 4)
    fit(goal, regression(), 12)
    assert_exact(model, goal, 0)
    assert isinstance(model, Subclassed)
    assert model.optimizer is optimizer
    assert ga.unwrap(model) is original is ga.unwrap(original)
    assert list(map(id, model.variables)) == list(map(id, original.variables))
    assert model.count_params() == original.count_params()
    assert np.array_equal(model.generate(normal(3, 5)), goal.generate(normal(3, 5)))
    fit(original, regression(), 4)
    assert int(optimizer.iterations) == 4 + 12


def test_wrapping_again_replaces_the_settings():
    model = ga.get_accumulator(
        "model", accumulating("model", steps=2, clipper="value"), steps=4
    )
    goal = large()
    start = flat(goal)
    fit(model, regression(), 4)
    fit(goal, regression(), 16)
    assert_exact(model, goal, start)
    assert (model.steps, model.clipper) == (4, None)


def test_a_clone_is_a_plain_model():
    model = ga.get_accumulator("model", functional(), steps=2)
    assert type(keras.models.clone_model(model)) is type(functional())


@STRATEGIES
def test_recompiling_after_unfreezing(strategy):
    def build():
        return mlp(trainable=False)

    goal, model = large(build), accumulating(strategy, build, steps=3)
    start = flat(goal)
    for one, size in ((goal, 12), (model, 4)):
        fit(one, regression(), size)
        one.layers[0].trainable = True
        wraps = one is model and strategy == "optimizer"
        one.compile(
            ga.get_accumulator("optimizer", sgd(), steps=3) if wraps else sgd(), "mse"
        )
        fit(one, regression(), size)
    assert_exact(model, goal, start)


def test_a_model_with_nothing_to_train_warns():
    model = accumulating(
        "model", lambda: keras.Sequential([layers.Rescaling(2.0)]), steps=2
    )
    with pytest.warns(UserWarning, match="any trainable weights"):
        assert fit(model, (normal(8, 2), normal(8, 2)), 2)["loss"][0] > 0


@pytest.mark.parametrize("mode", [{}, {"run_eagerly": True}])
def test_an_own_train_step_is_run_and_weighted(mode):
    options = {"compiling": mode, "coupled_loss": False}
    compare(build=OwnStep, data=regression(46), optimizer=adam, **options)


@pytest.mark.eager
@pytest.mark.parametrize("coupled_loss", ["auto", False])
@pytest.mark.slow
def test_a_train_step_that_extends_keras_is_exact_under_masks(coupled_loss):
    data = tokens(22)
    compare(
        build=lambda: Extending([keras.Input((6,), dtype="int32"), *tagger().layers]),
        data=data,
        loss="sparse_categorical_crossentropy",
        compiling={"metrics": ["accuracy"]},
        fitting=lambda: {"validation_data": data, "validation_batch_size": 8},
        coupled_loss=coupled_loss,
        route="slice" if coupled_loss else "sum",
    )


def test_an_own_train_step_gets_pooled_moving_statistics():
    def build():
        return Extending([keras.Input((5,)), layers.BatchNormalization()])

    goal = large(build)
    model = accumulating(
        "model", build, steps=3, normalization="batch", coupled_loss=False
    )
    data = normal(22, 5), normal(22, 5, seed=1)
    fit(goal, data, 12)
    fit(model, data, 4)
    found, expected = (flat(one.non_trainable_weights) for one in (model, goal))
    np.testing.assert_allclose(found, expected, 1e-5)
