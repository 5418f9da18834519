"""The cases of the exactness table. Each changes one thing in a small run."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import callbacks, layers, losses, ops, optimizers

from benchmarks.common import normal

SPARSE = "sparse_categorical_crossentropy"
X, Y = normal(256, 5), normal(256, 2, seed=1)
LENGTHS = np.random.default_rng(0).integers(0, 9, (256, 1))
IDS = np.random.default_rng(1).integers(1, 7, (256, 8)) * (np.arange(8) < LENGTHS)
TAGS = np.random.default_rng(2).integers(0, 3, (256, 8))
sgd = partial(optimizers.SGD, 0.1, momentum=0.9)


def mlp(*middle: keras.Layer, last: Any = None, **first: Any) -> keras.Model:
    hidden = layers.Dense(8, "tanh", **first)
    return keras.Sequential([keras.Input((5,)), hidden, *middle, layers.Dense(2, last)])


def tagger(*middle: keras.Layer, masked: bool = True) -> keras.Model:
    first = [
        keras.Input((None,), dtype="int32"),
        layers.Embedding(7, 4, mask_zero=masked),
    ]
    return keras.Sequential([*first, *middle, layers.Dense(3, "softmax")])


def two_heads() -> keras.Model:
    inputs = keras.Input((8,), dtype="int32")
    x = layers.Embedding(7, 4, mask_zero=True, embeddings_regularizer="l2")(inputs)
    x = layers.Dense(4, activity_regularizer="l2")(x)
    return keras.Model(
        inputs, [layers.Dense(3, "softmax")(x), layers.Dense(2)(ops.mean(x, 1))]
    )


def with_spare() -> keras.Model:
    model = mlp()
    model.spare = keras.Variable([1.0, 2.0])
    return model


def contrastive(y: Any, y_pred: Any) -> Any:
    return -ops.diagonal(ops.log_softmax(y_pred @ ops.transpose(y)))


def overflowing() -> Any:
    y = Y.copy()
    y[40] = 1e38
    return y


@dataclasses.dataclass
class Case:
    name: str
    build: Callable[..., keras.Model] = mlp
    optimizer: Callable[..., keras.Optimizer] = sgd
    loss: Any = "mse"
    data: tuple[Any, ...] = (X, Y)
    steps: int = 4
    size: int = 8
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    callbacks: Callable[[], list[keras.callbacks.Callback]] = list
    # What is compared: "weights", "statistics" or "logs".
    compared: str = "weights"
    # How the accumulating run differs: "trimmed", "mirrored", "resumed" or "bfloat16".
    twist: str = ""
    # Whether `build` takes the function that makes an optimizer.
    takes_optimizer: bool = False


def normed() -> keras.Model:
    return mlp(layers.BatchNormalization())


def one_weight(dtype: str = "float32") -> keras.Model:
    return keras.Sequential(
        [keras.Input((1,)), layers.Dense(1, None, False, "zeros", dtype=dtype)]
    )


def scaled(**options: Any) -> keras.Optimizer:
    return optimizers.LossScaleOptimizer(sgd(**options))


def halving() -> list[callbacks.Callback]:
    return [
        callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
        callbacks.SwapEMAWeights(True),
    ]


WEIGHTS = np.abs(normal(256, seed=2))
ONES = np.ones((1024, 1), "float32")
OPPOSITE = ONES[:32], np.repeat(np.float32([[100], [-101], [100], [-101]]), 8, 0)
ema = partial(sgd, use_ema=True, ema_momentum=0.8)

CASES = [
    Case("AdamW with weight decay", optimizer=partial(optimizers.AdamW, 0.02, 0.1)),
    Case(
        "Learning-rate schedule",
        optimizer=partial(optimizers.SGD, optimizers.schedules.CosineDecay(0.2, 8)),
    ),
    Case("`use_ema`", optimizer=ema),
    Case(
        "`ema_overwrite_frequency`", optimizer=partial(ema, ema_overwrite_frequency=3)
    ),
    Case(
        "Weight constraint",
        partial(mlp, kernel_constraint=keras.constraints.MinMaxNorm(0, 0.5, 0.2)),
    ),
    Case("100 samples, micro-batch 8", data=(X[:100], Y[:100])),
    Case("Less data than one window", data=(X[:16], Y[:16])),
    Case("Padding mask", tagger, loss=SPARSE, data=(IDS, TAGS)),
    Case(
        "`ignore_class`",
        partial(tagger, masked=False),
        loss=losses.SparseCategoricalCrossentropy(ignore_class=0),
        data=(IDS, TAGS),
    ),
    Case(
        '`reduction="sum"`',
        optimizer=partial(optimizers.SGD, 0.01),
        loss=losses.Huber(reduction="sum"),
    ),
    Case(
        '`"mean_with_sample_weight"`',
        loss=losses.Huber(reduction="mean_with_sample_weight"),
        data=(X, Y, WEIGHTS),
    ),
    Case(
        "Two outputs, a mask, regularizers",
        two_heads,
        loss=[SPARSE, "mse"],
        data=(IDS, (TAGS, Y)),
    ),
    Case(
        "Batches of different lengths, from a generator",
        tagger,
        loss=SPARSE,
        data=(IDS, TAGS),
        twist="trimmed",
    ),
    Case(
        "Repeated ids and an RNN",
        lambda: tagger(layers.GRU(4, return_sequences=True), masked=False),
        partial(optimizers.Adam, 0.02),
        SPARSE,
        (IDS, TAGS),
    ),
    Case("A variable with no gradient", with_spare, partial(sgd, weight_decay=0.1)),
    Case(
        "Opposite micro-gradients, clipped",
        one_weight,
        partial(sgd, clipnorm=5.0),
        data=OPPOSITE,
    ),
    Case(
        "Dice",
        partial(mlp, last="sigmoid"),
        loss="dice",
        data=(X, (Y > 1).astype("float32")),
    ),
    Case("In-batch contrastive loss", loss=contrastive),
    Case("Batch norm: weights", normed),
    Case(
        "Batch norm: moving statistics",
        normed,
        compared="statistics",
    ),
    Case(
        "One micro-batch overflows under loss scaling",
        optimizer=scaled,
        data=(X, overflowing()),
    ),
    Case(
        "bfloat16 variable, 1,024 steps",
        one_weight,
        partial(optimizers.SGD, 0.5),
        data=(ONES, ONES),
        steps=1024,
        size=1,
        twist="bfloat16",
    ),
    Case("`MirroredStrategy`", twist="mirrored"),
    Case("Rate and EMA callbacks", optimizer=ema, callbacks=halving),
    Case(
        "Saved, loaded and resumed",
        optimizer=partial(optimizers.Adam, 0.02),
        twist="resumed",
    ),
    Case("Logged loss", tagger, loss=SPARSE, data=(IDS, TAGS), compared="logs"),
    Case("`steps=1`", steps=1, size=32),
]
