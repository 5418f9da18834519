import random

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from tests.oracle import (
    STRATEGIES,
    accumulating,
    adam,
    batches,
    distance,
    fit,
    flat,
    large,
    mlp,
    normal,
    normed,
    regression,
    sgd,
    tagger,
    tokens,
)
from tests.test_coupled import contrastive, labelled, segmenter, towers
from tests.test_losses import Drifting, Penalty
from tests.test_model import OwnStep, Subclassed

pytestmark = pytest.mark.eager
SPARSE = "sparse_categorical_crossentropy"
PAIRS = regression(12), np.zeros(12, "float32")


def noisy():
    return normed(layers.Dropout(0.5), layers.GaussianNoise(1.0))


def centring():
    return mlp(layers.Lambda(lambda x: x - ops.mean(x, 0), name="centring"))


@pytest.mark.parametrize(
    ("strategy", "build", "loss", "data", "options"),
    [
        ("model", noisy, "mse", regression(14), {"normalization": "exact_batch"}),
        ("model", Subclassed, "mse", regression(14), {"micro_batch_size": 3}),
        ("model", OwnStep, "mse", regression(14), {}),
        ("model", towers, contrastive, PAIRS, {"coupled_loss": True}),
        ("optimizer", lambda: mlp(layers.Dropout(0.5)), "mse", regression(12), {}),
        (
            "optimizer",
            mlp,
            keras.losses.Huber(reduction="sum"),
            regression(14),
            {"reduction": "sum"},
        ),
    ],
)
def test_exact_runs(strategy, build, loss, data, options):
    model = accumulating(strategy, build, loss=loss, steps=3, **options)
    report = ga.verify(model, *data, batch_size=4)
    assert (report.exact, report.causes, bool(report)) == (True, [], True)
    assert report.error < 1e-5
    assert str(report).startswith("Exact")
    assert not model.optimizer.built


@pytest.mark.parametrize(
    ("strategy", "build", "loss", "data", "words"),
    [
        ("model", noisy, "mse", regression(12), ["'norm'", "exact_batch"]),
        ("model", towers, contrastive, PAIRS, ["'contrastive'", "coupled_loss=True"]),
        ("model", centring, "mse", regression(12), ["'centring'", "exact_batch"]),
        (
            "model",
            lambda: mlp(Drifting()),
            "mse",
            regression(12),
            ["level", "callback"],
        ),
        ("optimizer", segmenter, "dice", labelled(12), ["'dice'", "coupled_loss=True"]),
        ("optimizer", mlp, "mse", regression(14), ["sizes differ", "model strategy"]),
        ("optimizer", tagger, SPARSE, tokens(12), [SPARSE, "model strategy"]),
        (
            "optimizer",
            mlp,
            keras.losses.Huber(reduction="sum"),
            regression(12),
            ['reduction="sum"'],
        ),
        (
            "optimizer",
            lambda: mlp(Penalty(ops.sum)),
            "mse",
            regression(12),
            ["add_loss"],
        ),
        (
            "model",
            mlp,
            "mse",
            (normal(12, 5) * np.nan, normal(12, 2)),
            ["isn't finite"],
        ),
    ],
)
def test_the_cause_and_its_remedy_are_named(strategy, build, loss, data, words):
    report = ga.verify(
        accumulating(strategy, build, loss=loss, steps=3), *data, batch_size=4
    )
    assert not report.exact
    assert not report.error <= 1e-4
    (cause,) = report.causes
    assert all(word in cause for word in words)
    assert cause in str(report)


def test_the_error_is_that_of_an_sgd_update():
    def descent():
        return keras.optimizers.SGD(1.0)

    goal = large(segmenter, descent, "dice")
    model = accumulating(
        "model", segmenter, descent, "dice", steps=3, coupled_loss=False
    )
    start, report = flat(goal), ga.verify(model, *labelled(12))
    fit(goal, labelled(12), 12)
    with pytest.warns(ga.InexactWarning):
        fit(model, labelled(12), 4)
    assert report.error == pytest.approx(distance(model, goal, start), rel=1e-3)


@pytest.mark.filterwarnings("ignore::gradient_accumulator.InexactWarning")
@STRATEGIES
def test_it_leaves_a_run_undisturbed_even_inside_a_window(strategy):
    def build():
        return ga.get_accumulator("layer", noisy(), steps=3)

    states = []
    for verifies in (True, False):
        model = accumulating(strategy, build, adam, steps=3, clipper="auto")
        for index, batch in enumerate(batches(regression(24), 4)):
            model.train_on_batch(*batch)
            if verifies and index == 3:
                before = flat(model.metrics_variables), random.getstate()
                ga.verify(model, *regression(12))
                assert np.array_equal(flat(model.metrics_variables), before[0])
                assert random.getstate() == before[1]
        states.append(flat([*model.variables, *model.optimizer.variables]))
    assert np.array_equal(*states)


def test_the_layer_strategy_keras_accumulation_and_half_precision(policy):
    converted = ga.get_accumulator("layer", large(normed), steps=3)
    assert "'norm'" in ga.verify(converted, *regression(12)).causes[0]
    built_in = large(optimizer=lambda: sgd(gradient_accumulation_steps=3))
    assert ga.verify(built_in, *regression(12), sample_weight=np.arange(12.0)).exact
    policy("mixed_float16")
    assert ga.verify(accumulating("model", steps=3), *regression(14)).exact


def test_bad_arguments():
    model, (x, y) = accumulating("model", steps=2), regression(8)
    for arguments, options, message in [
        ((sgd(), x, y), {}, "`model` must be a Keras model"),
        ((ga.get_accumulator("model", mlp()), x, y), {}, "`model` must be compiled"),
        ((large(), x, y), {}, "doesn't accumulate"),
        ((model, x, y[:5]), {}, r"same number.*\[5, 8\]"),
        ((model, iter([x]), y), {}, "must hold arrays"),
        ((model, x, y), {"batch_size": 0}, "batch_size=0"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ga.verify(*arguments, **options)


def test_a_step_that_builds_its_optimizer_leaves_it_unbuilt():
    class Building(OwnStep):
        def train_step(self, *arguments):
            self.optimizer.build(self.trainable_variables)
            return super().train_step(*arguments)

    model = accumulating("model", Building, steps=3)
    assert ga.verify(model, *regression(12)).exact
    assert not model.optimizer.built
