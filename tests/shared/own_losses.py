"""Losses as people write them, and data on which micro-batches don't add up to them."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import gradient_accumulator as ga
from tests.shared.oracle import mlp, normal, regression, tagger, tokens


def per_token(y, y_pred):
    return losses.sparse_categorical_crossentropy(ops.maximum(y, 0), y_pred)


def per_valid_token(y, y_pred):
    mask = ops.cast(y > 0, "float32")
    return ops.sum(per_token(y, y_pred) * mask) / ops.sum(mask)


def per_positive(y, y_pred):
    return ops.sum(y * ops.square(y_pred - 1)) / ops.maximum(ops.sum(y), 1.0)


def mean_square(y, y_pred):
    return ops.mean(ops.square(y - y_pred))


def rmse(y, y_pred):
    return ops.sqrt(mean_square(y, y_pred))


def pearson(y, y_pred):
    a, b = y - ops.mean(y, 0), y_pred - ops.mean(y_pred, 0)
    return 1 - ops.sum(a * b) / ops.sqrt(ops.sum(a * a) * ops.sum(b * b))


def cox(y, y_pred):
    time, event, risk = y[:, 0], ops.cast(y[:, 1] > 0, "float32"), y_pred[:, 0]
    at_risk = ops.cast(time[None] >= time[:, None], "float32")
    each = ops.log(ops.sum(at_risk * ops.exp(risk)[None], 1)) - risk
    return ops.sum(each * event) / ops.sum(event)


def dice(y, y_pred):
    y_pred = ops.sigmoid(y_pred)
    return 1 - 2 * ops.sum(y * y_pred) / (ops.sum(y) + ops.sum(y_pred))


def in_batch_negatives(y, y_pred):
    return -ops.diagonal(ops.log_softmax(y_pred @ ops.transpose(y)))


def without_missing(y, y_pred):
    is_known = ops.logical_not(ops.isnan(y))
    errors = ops.where(is_known, y_pred - ops.nan_to_num(y), 0.0)
    return ops.sum(ops.square(errors)) / ops.sum(ops.cast(is_known, "float32"))


def keras_loss_inside(y, y_pred):
    return losses.SparseCategoricalCrossentropy()(y, y_pred)


class Summing(keras.Loss):
    def __call__(self, y, y_pred, sample_weight=None):
        return 0.01 * ops.sum(ops.square(y - y_pred))


def unmasked():
    return tagger(mask_zero=False)


def text(samples=24, even=0):
    """Label 0 is padding. The first `even` samples have none, and 2 and 3 only that."""
    x, y = tokens(samples)
    x[:even] = np.maximum(x[:even], 1)
    return x, np.where(x > 0, np.maximum(y, 1), 0).astype("int32")


def boxes():
    """The first four samples are all background."""
    x, y = regression(24)
    return x, (y > 0.3) * (np.arange(24) >= 4)[:, None].astype("float32")


def missing():
    x, y = regression(24)
    return x, np.where((y > 0.8) | (np.arange(24) < 4)[:, None], np.nan, y)


# Each holds arguments of `compare`.
CASES = {
    "valid tokens": {"build": unmasked, "data": text(), "loss": per_valid_token},
    "even at first": {
        "build": unmasked,
        "data": text(even=12),
        "loss": per_valid_token,
    },
    "empty micro-batch": {
        "build": unmasked,
        "data": text(),
        "loss": per_valid_token,
        "batch_size": 2,
    },
    "background": {"data": boxes(), "loss": per_positive},
    "rmse": {"loss": rmse},
    "rmse of one sample": {"loss": rmse, "batch_size": 1, "steps": 12},
    "pearson of one sample": {"loss": pearson, "batch_size": 1, "steps": 12},
    "cox": {"loss": cox},
    "dice": {"data": boxes(), "loss": dice},
    "contrastive": {"loss": in_batch_negatives},
    "contrastive of one sample": {
        "loss": in_batch_negatives,
        "batch_size": 1,
        "steps": 12,
    },
    "missing labels": {"data": missing(), "loss": without_missing},
    "own __call__": {"loss": Summing()},
    "scalar under weights": {
        "data": (*regression(24), np.abs(normal(24, seed=2))),
        "loss": mean_square,
    },
    "keras loss inside": {"build": tagger, "data": tokens(), "loss": keras_loss_inside},
    "softmax over the batch": {
        "data": boxes(),
        "loss": losses.CosineSimilarity(axis=0),
    },
}
CASES = {
    name: {"build": mlp, "data": regression(24), "batch_size": 4, "steps": 3, **case}
    for name, case in CASES.items()
}


def cases(mark):
    """The cases' names. All but those of three kinds get the mark."""
    first = ("valid tokens", "pearson of one sample", "keras loss inside")
    return [pytest.param(name, marks=() if name in first else mark) for name in CASES]


class Net(keras.Model):
    """Subclasses give it a loss."""

    def __init__(self):
        super().__init__()
        self.hidden, self.out = layers.Dense(4, "tanh"), layers.Dense(2)
        self.prepare()
        self(normal(1, 5))

    def prepare(self):
        pass

    def call(self, x):
        return self.out(self.hidden(x))


def told(run):
    """The inexactness warnings of `run()`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ga.InexactWarning)
        run()
    return [str(w.message) for w in caught if w.category is ga.InexactWarning]
