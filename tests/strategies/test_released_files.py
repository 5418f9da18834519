"""Files saved by each release must load whole, and resume to the same weights.

Running this module writes the files of the current version.
"""

import json
import zipfile
from typing import Any, NamedTuple

import keras
import numpy as np
import pytest
from keras import layers
from packaging.version import Version

import gradient_accumulator as ga
from tests.shared.models import SPARSE
from tests.shared.norms import Encoder
from tests.shared.oracle import (
    BACKEND,
    ROOT,
    accumulating,
    adam,
    assert_exact,
    batches,
    fit,
    flat,
    fresh,
    large,
    mlp,
    normed,
    regression,
    sgd,
    tagger,
    tokens,
)
from tests.shared.saving import CHECKPOINT, everything, stateful

SAVED = ROOT / "tests" / "saved"
IN_MEMORY = ga.get_normalization("exact_batch", store="memory")


def grouped():
    model = ga.get_accumulator("layer", fresh(normed), normalization="frozen")
    optimizer = ga.MultiOptimizer([(sgd(), model.layers[0])], default=adam())
    clipper = ga.get_clipper("adaptive", model=model, exclude=[model.layers[-1]])
    options = {"steps": 3, "clipper": clipper}
    model.compile(ga.get_accumulator("optimizer", optimizer, **options), "mse")
    return model


def old_api(wrapper):
    model = fresh(normed)
    if wrapper == "model":
        graph = {"inputs": model.inputs[0], "outputs": model.outputs[0]}
        model, optimizer = ga.GradientAccumulateModel(3, use_agc=True, **graph), sgd()
    else:
        model = ga.replace_batchnorm_layers(model, 3)
        optimizer = ga.GradientAccumulateOptimizer(sgd(), 3)
    model.compile(optimizer, "mse")
    return model


def scaled():
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(sgd(), dynamic_growth_steps=3)

    return accumulating("optimizer", mlp, optimizer, steps=3, skip_nonfinite=True)


@keras.saving.register_keras_serializable("tests")
class OwnStep(keras.Sequential):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


def own_step():
    def build():
        return OwnStep([keras.Input((5,)), layers.Dense(4, "tanh"), layers.Dense(2)])

    return accumulating("model", build, steps={0: 1, 2: 2, 4: 3})


def steered():
    logs = ["gradient_norm", "noise_scale"]
    clipper = ga.get_clipper("zclip", warmup_steps=2, z_threshold=0.1)
    return accumulating("model", steps={0: 1, 2: 2}, clipper=clipper, monitor=logs)


def assign_in_fit(model):
    def assign(logs):
        model.steps, model.micro_batch_size = 3, 2

    callback = keras.callbacks.LambdaCallback(on_train_end=assign)
    fit(model, regression(8), 4, callbacks=[callback])


def sliced():
    options = {"micro_batch_size": 2, "normalization": IN_MEMORY}
    model = keras.Sequential([ga.get_accumulator("layer", fresh(normed), **options)])
    model.build((None, 5))
    model.compile(sgd(), "mse")
    return model


def delegated():
    """The layers of a built-in, in a subclass that builds a graph."""
    options = {"steps": 3, "normalization": lambda x, steps: IN_MEMORY(x, steps)}
    return accumulating("model", Encoder, **options)


def trimmed():
    return accumulating("model", tagger, loss=SPARSE, steps=3, trim_padding=True)


def sliced_by_choice():
    options = {"micro_batch_size": 2, "normalization": "batch", "remat": True}
    model = keras.Sequential([ga.get_accumulator("layer", fresh(normed), **options)])
    model.build((None, 5))
    model.compile(sgd(), "mse")
    return model


def adaptive():
    """The clipper learns of the embedding's units from the model that it trains."""
    return accumulating("optimizer", tagger, loss=SPARSE, steps=3, clipper="adaptive")


class Run(NamedTuple):
    make: Any
    # After how many of its 12 batches it is saved.
    cut: int
    since: str = "1.0.0"
    in_every_format: bool = False
    before_saving: Any = lambda model: None
    data: Any = regression(48)

    def train(self, model, part):
        for batch in batches(self.data, 4)[part]:
            model.train_on_batch(*batch)
        return model


RUNS = {
    "model": Run(lambda: stateful("model"), 6, in_every_format=True),
    "optimizer_and_layer": Run(lambda: stateful("optimizer"), 7, in_every_format=True),
    "groups": Run(grouped, 7),
    "loss_scaling": Run(scaled, 7),
    "old_model": Run(lambda: old_api("model"), 6),
    "old_optimizer": Run(lambda: old_api("optimizer"), 7),
    "own_step": Run(own_step, 6, "1.1.0", True),
    "steered": Run(steered, 6, "1.1.0", True, assign_in_fit),
    "open_window": Run(
        lambda: accumulating("optimizer", steps={0: 1, 3: 3}),
        7,
        "1.1.0",
        before_saving=lambda model: setattr(model.optimizer, "steps", 2),
    ),
    "sliced": Run(sliced, 6, "1.1.0"),
    "delegated": Run(delegated, 6, "1.1.0"),
    "trimmed": Run(trimmed, 6, "1.1.0", data=tokens(48)),
    "remat": Run(
        lambda: accumulating("model", normed, steps=3, remat=True), 6, "2.0.0", True
    ),
    "default_norm": Run(
        lambda: accumulating("optimizer", normed, steps=3), 6, "2.0.0", True
    ),
    "sliced_by_choice": Run(sliced_by_choice, 6, "2.0.0"),
    "adaptive": Run(adaptive, 7, "2.0.0", data=tokens(48)),
}


def files(in_every_format):
    cases = [
        pytest.param(folder, name, id=f"{folder.name}-{name}")
        for folder in sorted(SAVED.iterdir())
        for name, run in RUNS.items()
        if Version(folder.name) >= Version(run.since)
        and (run.in_every_format or not in_every_format)
    ]
    return pytest.mark.parametrize(("folder", "name"), cases)


def checkpoint(model):
    import tensorflow as tf

    return tf.train.Checkpoint(model=model, optimizer=model.optimizer)


def assert_trains_on_exactly(model, path):
    """The goal is the same file, with each window as one batch."""
    goal = keras.saving.load_model(path)
    goal.accum_steps, start = 1, flat(goal)
    fit(goal, regression(24), 12)
    fit(model, regression(24), 4)
    assert_exact(model, goal, start)


def assert_resumes(model, folder, name):
    expected, run = np.load(folder / f"{name}.npz"), RUNS[name]
    assert np.array_equal(everything(model), expected["saved"])
    if name == "old_model":
        # Its batch norm was inexact by default, so the old weights are no goal.
        assert_trains_on_exactly(model, folder / f"{name}.keras")
        return
    found = everything(run.train(model, slice(run.cut, None)))
    np.testing.assert_allclose(found, expected["resumed"], rtol=1e-4, atol=1e-5)


def built(name):
    model = RUNS[name].make()
    model.optimizer.build(model.trainable_variables)
    return model


@files(in_every_format=False)
def test_keras_files(folder, name):
    assert_resumes(keras.saving.load_model(folder / f"{name}.keras"), folder, name)


def test_settings_that_change_no_weight_are_loaded_too():
    def config(name):
        path = SAVED / RUNS[name].since / f"{name}.keras"
        return keras.saving.load_model(path).get_config()

    assert config("trimmed")["settings"]["trim_padding"] is True
    assert config("steered")["settings"]["monitor"] == ["gradient_norm", "noise_scale"]
    assert config("steered")["settings"]["micro_batch_size"] == 2
    assert config("sliced")["layers"][-1]["config"]["store"] == "memory"
    assert config("remat")["settings"]["remat"] is True
    assert config("sliced_by_choice")["layers"][-1]["config"]["remat"] is True


def test_a_sliced_layers_old_default_is_told_from_a_new_choice():
    path = SAVED / "1.1.0" / "sliced.keras"
    with zipfile.ZipFile(path) as archive:
        entry = json.loads(archive.read("config.json"))["config"]["layers"][-1]
    # This is what that release wrote, for no option and for "batch" alike.
    entry["config"] |= {"normalization": "batch", "store": None}
    model, goal = keras.saving.deserialize_keras_object(entry), large(normed)
    model.set_weights(goal.get_weights())
    model.compile(sgd(), "mse")
    start = flat(goal)
    for one in (model, goal):
        fit(one, regression(24), 12)
    assert_exact(model, goal, start)

    for choice in (None, "batch"):
        options = {"micro_batch_size": 2, "normalization": choice}
        layer = ga.get_accumulator("layer", normed(), **options)
        loaded = type(layer).from_config(layer.get_config())
        assert loaded.get_config()["normalization"] == choice


@files(in_every_format=True)
def test_weight_files(folder, name):
    model = built(name)
    model.load_weights(folder / f"{name}.weights.h5")
    assert_resumes(model, folder, name)


@CHECKPOINT
@files(in_every_format=True)
def test_checkpoints(folder, name):
    model = built(name)
    checkpoint(model).read(folder / name).expect_partial()
    assert_resumes(model, folder, name)


def write(folder):
    assert BACKEND == "tensorflow"
    folder.mkdir()  # Fails if it exists: a release's files never change.
    for name, run in RUNS.items():
        model = run.train(run.make(), slice(run.cut))
        run.before_saving(model)
        model.save(folder / f"{name}.keras")
        if run.in_every_format:
            model.save_weights(folder / f"{name}.weights.h5")
            checkpoint(model).write(folder / name)
        saved = everything(model)
        resumed = everything(run.train(model, slice(run.cut, None)))
        np.savez_compressed(folder / f"{name}.npz", saved=saved, resumed=resumed)


if __name__ == "__main__":
    write(SAVED / ga.__version__)
