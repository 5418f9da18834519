"""The exactness table's cases with code of the user's: losses, layers and steps."""

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from benchmarks import gan
from benchmarks.cases import IDS, TAGS, Case, X, Y, mlp, tagger
from benchmarks.common import normal
from benchmarks.own_step import OwnStep


def masked_mean(y: Any, y_pred: Any) -> Any:
    is_real = ops.cast(y > 0, "float32")
    each = keras.losses.sparse_categorical_crossentropy(y, y_pred)
    return ops.sum(each * is_real) / ops.sum(is_real)


def root_mean_square(y: Any, y_pred: Any) -> Any:
    return ops.sqrt(ops.mean(ops.square(y - y_pred)))


class Decorrelating(keras.Sequential):
    """Penalizes the covariance of its two outputs over the batch."""

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *_: Any, **__: Any) -> Any:
        centred = y_pred - ops.mean(y_pred, 0)
        covariance = ops.mean(centred[:, 0] * centred[:, 1])
        return ops.mean(ops.square(y - y_pred)) + 5 * ops.square(covariance)


class Matching(keras.Layer):
    """As in CLIP: how well each image picks its own caption from the batch."""

    def call(self, images: Any, captions: Any) -> Any:
        return -ops.diagonal(ops.log_softmax(images @ ops.transpose(captions)))[:, None]


def dual_encoder() -> keras.Model:
    inputs = [keras.Input((5,)), keras.Input((2,))]
    return keras.Model(inputs, Matching()(*(layers.Dense(4)(x) for x in inputs)))


class Balancing(keras.Layer):
    """As in a mixture of experts: the batch should use all routes alike."""

    def call(self, x: Any) -> Any:
        self.add_loss(8 * ops.sum(ops.square(ops.mean(ops.softmax(x), 0))))
        return x


class Student(OwnStep):
    """Learns the targets and a frozen teacher's outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.student, self.teacher = mlp(), mlp()
        self.teacher.trainable, self.built = False, True

    def distance(self, x: Any, y: Any) -> Any:
        outputs = self.student(x)
        return ops.mean(ops.square(outputs - y) + ops.square(outputs - self.teacher(x)))

    def learn(self, x: Any, y: Any) -> None:
        self.descend(self.optimizer, self.student, lambda: self.distance(x, y))


class Clipping(Student):
    def learn(self, x: Any, y: Any) -> None:
        clip = partial(ops.clip, x_min=-0.2, x_max=0.2)
        self.descend(self.optimizer, self.student, lambda: self.distance(x, y), clip)


class MeanTeacher(Student):
    def learn(self, x: Any, y: Any) -> None:
        super().learn(x, y)
        for slow, fast in zip(self.teacher.weights, self.student.weights, strict=True):
            slow.assign(0.9 * slow + 0.1 * ops.stop_gradient(fast.value))


def adversarial(name: str, has_penalty: bool) -> Case:
    return Case(
        name,
        partial(gan.Gan, 4, has_penalty),
        partial(keras.optimizers.SGD, 0.1),
        None,
        (np.tanh(normal(128, 4, 4, 1)), normal(128, gan.NOISE, seed=1)),
        takes_optimizer=True,
    )


PROGRAMS = [
    Case(
        "A loss that divides by its own mask",
        partial(tagger, masked=False),
        loss=masked_mean,
        data=(IDS, TAGS),
    ),
    Case("Root mean square as the loss", loss=root_mean_square),
    Case(
        "`compute_loss` with a covariance",
        lambda: Decorrelating([keras.Input((5,)), layers.Dense(2)]),
        loss=None,
    ),
    Case(
        "A layer that matches all pairs",
        dual_encoder,
        loss="mae",
        data=((X, Y), np.zeros((len(X), 1), "float32")),
    ),
    Case("A layer with a balancing `add_loss`", lambda: mlp(Balancing())),
    Case("`train_step`: distillation", Student, loss=None),
    Case("`train_step`: its own clipping", Clipping, loss=None),
    Case("`train_step`: a teacher that is an average", MeanTeacher, loss=None),
    adversarial("`train_step`: a GAN", has_penalty=False),
    adversarial("`train_step`: a GAN with a gradient penalty", has_penalty=True),
]
