"""Bad input gets an error at the call, and changes nothing."""

import re

import keras
import numpy as np
import pytest
from keras import layers

import gradient_accumulator as ga
from tests.shared.oracle import fit, mlp, normed, regression, sgd

TARGETS = {"model": normed, "optimizer": sgd, "layer": normed}


def refused(strategy, target, message, error=ValueError, **options):
    before = dict(getattr(target, "__dict__", {}))
    with pytest.raises(error, match=message):
        ga.get_accumulator(strategy, target, **options)
    after = getattr(target, "__dict__", {})
    assert after.keys() == before.keys()
    assert all(after[name] is before[name] for name in before)


@pytest.mark.parametrize("strategy", TARGETS)
@pytest.mark.parametrize("steps", [0, -1, 2.5, True, "4", None, 2**20 + 1])
def test_bad_steps(strategy, steps):
    refused(
        strategy, TARGETS[strategy](), f"`steps`.*1048576.*steps={steps!r}", steps=steps
    )


@pytest.mark.parametrize("strategy", TARGETS)
def test_steps_may_be_a_numpy_integer_up_to_the_limit(strategy):
    target = None if strategy == "layer" else TARGETS[strategy]()
    assert ga.get_accumulator(strategy, target, steps=np.int64(2**20)).steps == 2**20


@pytest.mark.parametrize(
    ("strategy", "option", "value"),
    [
        *(
            ("model", "micro_batch_size", value)
            for value in (0, 1.5, True, "automatic")
        ),
        ("model", "coupled_loss", "yes"),
        ("model", "coupled_loss", 1),
        ("model", "normalization", "grup"),
        ("model", "skip_nonfinite", 1),
        ("optimizer", "skip_nonfinite", "no"),
        ("optimizer", "reduction", "average"),
        ("optimizer", "clipper", "adaptve"),
        ("optimizer", "clipper", {"limit": 1}),
        ("layer", "normalization", "none"),
    ],
)
def test_bad_options(strategy, option, value):
    message = re.escape(f"{option}={value!r}")
    refused(strategy, TARGETS[strategy](), message, steps=2, **{option: value})


def test_unknown_names_list_the_choices_and_the_closest():
    refused("modle", mlp(), "'modle'.*'layer', 'model', 'optimizer'.*mean 'model'")
    refused(
        "model", mlp(), "step=4.*'micro_batch_size'.*mean 'steps'", TypeError, step=4
    )
    refused("optimizer", sgd(), "pass `steps`", TypeError)
    refused(mlp(), None, "`strategy` must be a name", TypeError)


@pytest.mark.parametrize(
    ("strategy", "target"),
    [
        ("model", sgd),
        ("model", lambda: None),
        ("model", lambda: layers.Dense(1)),
        ("optimizer", mlp),
        ("optimizer", lambda: keras.optimizers.Adam),
        ("layer", sgd),
        ("layer", lambda: layers.Dense(1)),
    ],
)
def test_the_wrong_kind_of_target(strategy, target):
    refused(strategy, target(), "`target` must be.*target=", TypeError, steps=2)


def test_an_unknown_optimizer_name_and_a_bad_unwrap():
    refused("optimizer", "adan", "target='adan'", steps=2)
    with pytest.raises(TypeError, match="target=3"):
        ga.unwrap(3)


@pytest.mark.parametrize("strategy", TARGETS)
def test_keras_2_objects(strategy):
    # A user's own class, whose base comes from the Keras 2 package.
    base = type("Model", (), {"__module__": "tf_keras.src.engine.training"})
    refused(
        strategy, type("Mine", (base,), {})(), "Keras 2.*tf_keras", TypeError, steps=2
    )


def test_double_accumulation():
    built_in = sgd(gradient_accumulation_steps=2)
    ours = ga.get_accumulator("optimizer", sgd(), steps=2)
    scaled = keras.optimizers.LossScaleOptimizer(sgd(gradient_accumulation_steps=2))
    for optimizer, cause in [
        (built_in, "gradient_accumulation_steps=2"),
        (scaled, "gradient_accumulation_steps=2"),
        (ours, "optimizer strategy, with steps=2"),
        (ga.MovingAverage(ours), "optimizer strategy, with steps=2"),
    ]:
        refused("optimizer", optimizer, cause, steps=2)
        compiled = mlp()
        wrapped = ga.get_accumulator("model", compiled, steps=2)
        with pytest.raises(ValueError, match=cause):
            wrapped.compile(optimizer, "mse")
        assert not wrapped.compiled
        compiled.compile(optimizer, "mse")
        refused("model", compiled, cause, steps=2)
        with pytest.raises(ValueError, match=cause):
            fit(wrapped, regression(), 4)
    refused("layer", ga.get_accumulator("model", normed(), steps=2), "already", steps=2)


def test_an_unknown_argument_of_apply_and_an_unknown_optimizer_class():
    optimizer, variable = ga.get_accumulator("optimizer", steps=2), keras.Variable(1.0)
    with pytest.raises(TypeError, match="wieght"):
        optimizer.apply([variable.value], [variable], wieght=2)
    assert not optimizer.built
    # The error is Keras's own, whose type depends on the version.
    with pytest.raises((TypeError, ValueError), match="Adamm"):
        ga.get_accumulator("optimizer", {"class_name": "Adamm", "config": {}}, steps=2)
