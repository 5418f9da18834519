import os
import pickle

import h5py
import keras
import numpy as np
import pytest

import gradient_accumulator as ga
from tests.shared.models import Subclassed, functional
from tests.shared.oracle import (
    BACKEND,
    STRATEGIES,
    accumulating,
    adam,
    fit,
    flat,
    large,
    normal,
    normed,
    only_on,
    regression,
    run_python,
)
from tests.shared.saving import (
    CHECKPOINT,
    everything,
    stateful,
    through_checkpoint,
    through_keras,
    train,
)

pytestmark = pytest.mark.eager


def through_weights(model, new, folder):
    model.save_weights(folder / "a.weights.h5")
    new.optimizer.build(new.trainable_variables)
    new.load_weights(folder / "a.weights.h5")
    return new


FORMATS = [
    through_keras,
    through_weights,
    lambda model, *_: pickle.loads(pickle.dumps(model)),
    pytest.param(through_checkpoint, marks=CHECKPOINT),
]


@pytest.mark.parametrize(("strategy", "cut"), [("model", 6), ("optimizer", 7)])
@pytest.mark.parametrize("through", FORMATS)
@pytest.mark.slow
def test_resuming_equals_the_uninterrupted_run(strategy, cut, through, tmp_path):
    model = train(stateful(strategy), 0, cut)
    resumed = through(model, stateful(strategy), tmp_path)
    found, goal = (everything(train(one, cut, 12)) for one in (resumed, model))
    np.testing.assert_allclose(found, goal, rtol=1e-6, atol=1e-7)


RESUME = """
import sys, keras, numpy as np
import gradient_accumulator
from tests.shared.saving import everything, train
for path, cut in zip(sys.argv[1::2], sys.argv[2::2]):
    model = train(keras.saving.load_model(path), int(cut), 12)
    np.save(path + ".npy", everything(model))
"""


@pytest.mark.slow
def test_resuming_in_a_new_process_on_any_backend(tmp_path):
    """`OTHER_BACKEND` names the one to resume on; by default it is this one."""
    runs = {
        tmp_path / f"{s}.keras": (stateful(s), c)
        for s, c in [("model", 6), ("optimizer", 7)]
    }
    runs[tmp_path / "stock.keras"] = accumulating("model", optimizer=adam, steps=3), 6
    converted = large(lambda: ga.get_accumulator("layer", normed(), steps=3), adam)
    runs[tmp_path / "converted.keras"] = converted, 7
    for path, (model, cut) in runs.items():
        train(model, 0, cut).save(path)
    arguments = [item for path, (_, cut) in runs.items() for item in (path, cut)]
    run_python(
        RESUME, *arguments, KERAS_BACKEND=os.environ.get("OTHER_BACKEND", BACKEND)
    )
    for path, (model, cut) in runs.items():
        goal = everything(train(model, cut, 12))
        np.testing.assert_allclose(np.load(f"{path}.npy"), goal, rtol=1e-3, atol=1e-4)


def contents(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, x: found.update(
                {name: np.asarray(x).tolist() if hasattr(x, "shape") else None}
            )
        )
    return found


@pytest.mark.parametrize("build", [normed, functional, Subclassed])
def test_files_of_the_wrapped_and_the_plain_model(build, tmp_path):
    options = {
        "steps": 2,
        "micro_batch_size": 3,
        "normalization": "frozen",
        "coupled_loss": True,
    }
    model = accumulating("model", build, **options)
    fit(model, regression(16), 4)
    paths = [tmp_path / f"{name}.weights.h5" for name in "ab"]
    model.save_weights(paths[0])
    ga.unwrap(model).save_weights(paths[1])
    assert contents(paths[0]) == contents(paths[1])
    loaded = through_keras(model, None, tmp_path)
    assert isinstance(loaded, type(ga.unwrap(model)))
    assert loaded.get_config()["settings"] == model.get_config()["settings"]
    assert (loaded.steps, loaded.micro_batch_size) == (2, 3)
    assert not keras.saving.load_model(tmp_path / "a.keras", compile=False).compiled


@pytest.mark.slow
def test_the_unwrapped_file_opens_without_the_library(tmp_path):
    model = stateful("model")
    model.compile("sgd", "mse")
    converted = ga.get_accumulator("layer", normed(), steps=2)
    for name, one in (("a", train(model, 0, 3)), ("b", converted)):
        ga.unwrap(one).save(tmp_path / f"{name}.keras")
    code = (
        "import sys; sys.modules['gradient_accumulator'] = None; import keras;"
        "models = map(keras.saving.load_model, sys.argv[1:]);"
        "print(*(model.get_weights()[0].sum() for model in models))"
    )
    found = run_python(code, tmp_path / "a.keras", tmp_path / "b.keras").split()
    expected = [one.get_weights()[0].sum() for one in (model, converted)]
    assert list(map(float, found)) == pytest.approx(expected)


def test_weights_with_clipper_state_load_on_both_sides(tmp_path):
    model, plain = accumulating("model", steps=3, clipper="auto"), large()
    train(model, 0, 3).save_weights(tmp_path / "a.weights.h5")
    plain.optimizer.build(plain.trainable_variables)
    plain.load_weights(tmp_path / "a.weights.h5")
    assert np.array_equal(flat(plain), flat(model))
    train(plain, 0, 1).save_weights(tmp_path / "b.weights.h5")
    with pytest.warns(UserWarning, match="no state for the clipper"):
        model.load_weights(tmp_path / "b.weights.h5")
    assert np.array_equal(flat(plain), flat(model))


@CHECKPOINT
def test_a_checkpoint_restored_before_the_optimizer_is_built(tmp_path):
    def make():
        return accumulating(
            "optimizer", optimizer=lambda: keras.optimizers.SGD(0.1), steps=3
        )

    model = train(make(), 0, 4)
    resumed = through_checkpoint(model, make(), tmp_path, build=False)
    assert np.array_equal(*(everything(train(one, 4, 12)) for one in (resumed, model)))


@only_on("tensorflow", because="the test serves a SavedModel")
def test_export(tmp_path):
    import tensorflow as tf

    model = train(accumulating("model", steps=3), 0, 3)
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(
        served.serve(normal(2, 5)), model(normal(2, 5)), rtol=1e-6
    )


@STRATEGIES
@pytest.mark.slow
def test_state_saved_under_other_settings_is_refused(strategy, tmp_path):
    saved, other = (
        accumulating(strategy, steps=3, clipper=ga.get_clipper("auto", history_size=n))
        for n in (5, 6)
    )
    for model in (saved, other):
        train(model, 0, 3)
    saved.save_weights(tmp_path / "a.weights.h5")
    with pytest.raises(ValueError, match=r"(?s)clipper.*\(5,\)"):
        other.load_weights(tmp_path / "a.weights.h5")


def test_reading_the_saved_state_creates_none():
    model = accumulating("model", steps=3, clipper="auto", skip_nonfinite=True)
    assert model.accumulation_state is None
    assert not model.clipper.variables
