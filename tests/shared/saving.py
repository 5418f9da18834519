"""Models with every kind of state, and the ways to save and compare them."""

import keras
import numpy as np

import gradient_accumulator as ga
from tests.shared.oracle import (
    accumulating,
    adam,
    batches,
    flat,
    normed,
    only_on,
    regression,
)

WINDOWS = batches(regression(48), 4)


CHECKPOINT = only_on("tensorflow", because="tf.train.Checkpoint is TensorFlow's")


def stateful(strategy):
    """Everything that has state: a clipper, an average, batch norm and a skip count."""
    build = normed
    options = {"steps": 3, "clipper": "auto", "skip_nonfinite": strategy == "model"}
    if strategy == "model":
        options["normalization"] = "exact_batch"
    else:

        def build():
            return ga.get_accumulator("layer", normed(), steps=3)

    return accumulating(
        strategy, build, lambda: ga.MovingAverage(adam(), 0.5), **options
    )


def train(model, first, last):
    for batch in WINDOWS[first:last]:
        model.train_on_batch(*batch)
    return model


def everything(model):
    clipper = getattr(model, "clipper", None)
    return flat(
        [
            *model.weights,
            *model.optimizer.variables,
            *(clipper.variables if clipper else ()),
        ]
    )


def through_keras(model, new, folder):
    model.save(folder / "a.keras")
    return keras.saving.load_model(folder / "a.keras")


def through_checkpoint(model, new, folder, build=True):
    import tensorflow as tf

    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(
        folder / "a"
    )
    if build:
        new.optimizer.build(new.trainable_variables)
    tf.train.Checkpoint(model=new, optimizer=new.optimizer).restore(
        path
    ).expect_partial()
    return new


def assert_alike(found, expected):
    keras.tree.assert_same_paths(found, expected)
    for mine, theirs in zip(*map(keras.tree.flatten, (found, expected)), strict=True):
        if isinstance(theirs, str | bool | None):
            assert mine == theirs
        else:
            np.testing.assert_allclose(flat([mine]), flat([theirs]), 2e-5, 2e-6)
