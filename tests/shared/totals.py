"""Losses that meet other samples only in sums, and some that merely look so."""

import contextvars
import sys

import keras
import numpy as np
from keras import layers, losses, ops

from tests.shared.oracle import BACKEND, mlp, normal, regression, tagger, tokens
from tests.shared.own_losses import (
    Net,
    Summing,
    boxes,
    cox,
    dice,
    in_batch_negatives,
    keras_loss_inside,
    mean_square,
    missing,
    pearson,
    per_positive,
    per_token,
    per_valid_token,
    rmse,
    text,
    unmasked,
    without_missing,
)


def sigmoids():
    return mlp(activation="sigmoid")


def with_z_loss(y, y_pred):
    valid = ops.cast(y > 0, "float32")
    z = ops.square(ops.logsumexp(y_pred, -1))
    return per_valid_token(y, y_pred) + 0.1 * ops.sum(z * valid) / ops.sum(
        valid * 2 + 1
    )


def per_box(y, y_pred):
    """As in RetinaNet, the count goes into each sample's weight."""
    weights = y / ops.maximum(ops.sum(y), 1.0)
    return ops.sum(weights * ops.square(y_pred - 1), -1)


def balanced(y, y_pred):
    """The weights come from one total of the data, and are then summed to another."""
    weights = y * (1 - ops.mean(y, 0)) + (1 - y) * ops.mean(y, 0)
    return ops.sum(weights * ops.square(y_pred - y)) / ops.sum(weights)


def by_python_count(y, y_pred):
    return ops.sqrt(
        ops.sum(ops.square(y - y_pred)) / ops.cast(ops.shape(y)[0], "float32")
    )


def dice_by_class(y, y_pred):
    overlap = ops.einsum("bc,bc->c", y, y_pred)
    scores = (2 * overlap + 1) / (ops.sum(y + y_pred, 0) + 1)
    return 1 - ops.mean(scores) + ops.mean(losses.binary_crossentropy(y, y_pred))


def per_confident_sample(y, y_pred):
    is_sure = ops.cast(y_pred[:, 0] > 0, "int32")
    errors = ops.square(y - y_pred)[:, 1] * ops.cast(is_sure, "float32")
    return ops.sum(errors) / ops.cast(1 + ops.sum(is_sure), "float32")


def neighbours(y, y_pred):
    """Each even row is preferred to the next."""
    return ops.mean(ops.softplus(y_pred[1::2, 0] - y_pred[::2, 0]))


def picked(y, y_pred):
    if BACKEND == "torch":
        functional = sys.modules["torch"].nn.functional
        first = functional.cross_entropy(
            y_pred.transpose(1, 2), y.long(), ignore_index=0
        )
        return first + y_pred[y > 1].square().mean()
    if BACKEND == "tensorflow":
        return ops.mean(
            sys.modules["tensorflow"].boolean_mask(per_token(y, y_pred), y > 0)
        )
    return per_token(y, y_pred).mean(where=y > 0)


def guarded(y, y_pred):
    """With `no_boxes`, one window takes each branch."""
    total, count = ops.sum(y * ops.square(y_pred - 1)), ops.sum(y)
    background = 0.1 * ops.mean(ops.square(y_pred))
    return background + ops.cond(count > 0, lambda: total / count, lambda: 0.0)


def no_boxes():
    x, y = boxes()
    return x, y * (np.arange(24) >= 12)[:, None].astype("float32")


class Distiller(Net):
    def prepare(self):
        self.teacher = layers.Dense(2, trainable=False)
        self.teacher.build((None, 5))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, **_):
        is_used = ops.cast(y[:, :1] > 0, "float32")
        errors = ops.square(self.teacher(x) - y_pred)
        return ops.sum(errors * is_used) / ops.maximum(ops.sum(is_used), 1)


class Uncertain(Net):
    """It weights its terms by a variable, and keeps a running mean of its outputs."""

    def prepare(self):
        self.scale = self.add_weight(shape=(), initializer="ones")
        self.centre = self.add_weight(shape=(2,), initializer="zeros", trainable=False)
        self.tracker = keras.metrics.Mean(name="root")

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, **_):
        error = mean_square(y + self.centre, y_pred)
        self.tracker.update_state(ops.sqrt(error))
        self.centre.assign(
            0.5 * self.centre + 0.5 * ops.stop_gradient(ops.mean(y_pred, 0))
        )
        return error * ops.exp(-self.scale) + self.scale


class Preferring(Net):
    """It stacks the chosen samples on the rejected ones, for one pass over both."""

    def call(self, x):
        return super().call(ops.concatenate([x, ops.flip(x, 1)]))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, **_):
        chosen, rejected = ops.split(y_pred[:, 0], 2)
        return ops.mean(ops.softplus((rejected - chosen) * y[:, 0]))


class Hiding(Net):
    def call(self, x):
        _ASIDE.set(hidden := self.hidden(x))
        return self.out(hidden)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, **_):
        return mean_square(y, y_pred) + rmse(0.5, _ASIDE.get())


# The probe would find a tensor in a dict, and have the step sliced.
_ASIDE = contextvars.ContextVar("aside")


class Experts(layers.Layer):
    """It adds the balancing loss of Switch Transformers, and a sum."""

    def build(self, shape):
        self.router = self.add_weight(shape=(shape[-1], 3))

    def call(self, x):
        gates = ops.softmax(ops.matmul(x, self.router))
        chosen = ops.one_hot(ops.argmax(gates, -1), 3)
        self.add_loss(3 * ops.sum(ops.mean(chosen, 0) * ops.mean(gates, 0)))
        self.add_loss(0.01 * ops.sum(ops.square(x)))
        return ops.silu(x) * ops.sum(gates * chosen, -1, keepdims=True)


def supervised_at_two_depths():
    inputs = keras.Input((5,))
    hidden = layers.Dense(4, "tanh", activity_regularizer="l2")(inputs)
    heads = [layers.Dense(2, "sigmoid", name=name)(hidden) for name in ("deep", "top")]
    return keras.Model(inputs, heads)


def two_targets():
    x, y = boxes()
    return x, [y, y[::-1].copy()]


class BatchDice(keras.Metric):
    """The mean over batches, of a score for each whole batch."""

    def __init__(self):
        super().__init__(name="batch_dice")
        self.total = self.add_variable((), "zeros")
        self.batches = self.add_variable((), "zeros")

    def update_state(self, y, y_pred, sample_weight=None):
        self.total.assign_add(1 - dice(y, y_pred))
        self.batches.assign_add(1)

    def result(self):
        return self.total / self.batches


class ArgmaxIoU(keras.metrics.MeanIoU):
    def __init__(self):
        super().__init__(2, name="iou")

    def update_state(self, y, y_pred, sample_weight=None):
        super().update_state(ops.argmax(y, -1), ops.argmax(y_pred, -1))


def _weighted(data):
    return *data, np.abs(normal(24, seed=2))


# Each holds arguments of `compare`. The first group needs no second forward pass.
LINEAR = {
    "valid tokens": {"build": unmasked, "data": text(), "loss": per_valid_token},
    "under a mask": {"build": tagger, "data": text(), "loss": per_valid_token},
    "nothing in a micro-batch": {
        "build": unmasked,
        "data": text(),
        "loss": per_valid_token,
        "batch_size": 2,
        "steps": 6,
    },
    "one sample": {
        "build": unmasked,
        "data": text(),
        "loss": with_z_loss,
        "batch_size": 1,
        "steps": 12,
    },
    "picked": {"build": unmasked, "data": text(even=24), "loss": picked},
    "keras loss inside": {"build": tagger, "data": tokens(), "loss": keras_loss_inside},
    "each token": {"build": tagger, "data": tokens(), "loss": per_token},
    "background": {"data": boxes(), "loss": per_positive},
    "per box": {"data": boxes(), "loss": per_box},
    "guarded": {"data": no_boxes(), "loss": guarded},
    "balanced": {"data": boxes(), "loss": balanced},
    "missing labels": {"data": missing(), "loss": without_missing},
    "own __call__": {"loss": Summing()},
    "scalar under weights": {"data": _weighted(regression(24)), "loss": mean_square},
    "neighbours": {"loss": neighbours},
    "teacher": {"build": Distiller, "loss": None},
    "state and a weight": {"build": Uncertain, "loss": None},
    "stacked pairs": {"build": Preferring, "loss": None},
    "metrics": {
        "data": boxes(),
        "compiling": lambda: {"metrics": [BatchDice(), ArgmaxIoU(), rmse, "mae"]},
    },
}
NONLINEAR = {
    "rmse": {"loss": rmse},
    "python count": {"loss": by_python_count, "batch_size": 1, "steps": 12},
    "keras dice": {"build": sigmoids, "data": boxes(), "loss": "dice"},
    "keras tversky": {"build": sigmoids, "data": boxes(), "loss": "tversky"},
    "dice by class": {"build": sigmoids, "data": boxes(), "loss": dice_by_class},
    "deep supervision": {
        "build": supervised_at_two_depths,
        "data": two_targets(),
        "loss": [dice_by_class, losses.Dice()],
    },
    "confident samples": {"loss": per_confident_sample},
    "experts": {"build": lambda: mlp(Experts())},
    "hidden output": {"build": Hiding, "loss": None},
}


def errors(y, y_pred):
    return ops.sum(ops.square(y - y_pred), -1)


def halves(y, y_pred):
    first, second = ops.split(errors(y, y_pred), 2)
    return ops.mean(first) + 0.3 * ops.mean(second)


def by_position(y, y_pred):
    return errors(y, y_pred) * ops.arange(ops.shape(y)[0], dtype="float32") / 10


def by_label(y, y_pred):
    return errors(y, ops.take(y_pred, ops.cast(y[:, 0] > 0, "int32"), 0))


# Each has a part of the reason why it is no function of totals.
COUPLED = {
    "centring": (pearson, "back into each sample"),
    "in-batch negatives": (in_batch_negatives, "pairs each sample"),
    "cox": (cox, "pairs each sample"),
    "hardest": (lambda *x: ops.mean(ops.top_k(errors(*x), 3)[0]), "the batch"),
    "worst": (lambda *x: ops.max(errors(*x)), "over the batch"),
    "sort": (lambda y, p: errors(ops.sort(y, 0), ops.sort(p, 0)), "the batch"),
    "scan": (lambda *x: ops.cumsum(errors(*x)) / 10, "along the batch"),
    "softmax": (lambda y, p: errors(y, ops.softmax(p, 0)), "batch|each sample"),
    "reversed": (lambda y, p: errors(y, p * ops.flip(p, 0)), "along the batch"),
    "differences": (lambda y, p: errors(y[1:], p[1:] - p[:-1]), "positions"),
    "halves": (halves, "where a sample stands"),
    "by position": (by_position, "where a sample stands"),
    "by label": (by_label, "where a sample stands|can't be traced"),
    "first ten": (
        lambda *x: ops.mean(errors(*x)[:10]),
        "positions|other things|batch's size",
    ),
    "at most ten": (
        lambda y, p: (
            ops.sum(errors(y, p))
            / ops.cast(ops.minimum(ops.shape(y)[0], 10), "float32")
        ),
        "batch's size",
    ),
    "one less": (
        lambda y, p: ops.sum(errors(y, p)) / ops.cast(ops.shape(y)[0] - 0.5, "float32"),
        "batch's size",
    ),
}


def case(name):
    return {"data": regression(24), "steps": 3, **(LINEAR | NONLINEAR)[name]}
