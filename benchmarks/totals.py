"""Dice and a hand-masked loss on large outputs, beside Keras's own accumulation."""

import functools
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import gradient_accumulator as ga
from benchmarks import common
from benchmarks.losses import per_valid_token

STEPS = 8


def unet(side: int) -> tuple[keras.Model, Any, Any]:
    """Two resolutions and four classes. Each volume has its own share of each class."""

    def block(x: Any, filters: int) -> Any:
        for _ in range(2):
            x = layers.Conv3D(filters, 3, padding="same", activation="relu")(x)
        return x

    skip = block(inputs := keras.Input((side, side, side, 1)), 8)
    below = block(layers.Conv3D(16, 2, strides=2)(skip), 16)
    joined = layers.Concatenate()([layers.Conv3DTranspose(8, 2, 2)(below), skip])
    outputs = layers.Conv3D(4, 1, activation="softmax")(block(joined, 8))
    shifts = np.linspace(-2, 1, STEPS, dtype="float32").reshape(-1, 1, 1, 1, 1)
    x = common.normal(STEPS, side, side, side, 1) + shifts
    return keras.Model(inputs, outputs), x, np.clip(2 * x[..., 0], 0, 3).astype("int32")


def dice(y: Any, y_pred: Any) -> Any:
    """For each class, over the whole batch."""
    y, axes = ops.one_hot(ops.cast(y, "int32"), 4), (0, 1, 2, 3)
    overlap, sizes = ops.sum(y * y_pred, axes), ops.sum(y + y_pred, axes)
    return 1 - ops.mean((2 * overlap + 1) / (sizes + 1))


def language_model(length: int) -> tuple[keras.Model, Any, Any]:
    """One block of a transformer. Label 0 marks a prompt, which isn't learned."""
    x = layers.Embedding(256, 64)(inputs := keras.Input((length,), dtype="int32"))
    x = x + layers.MultiHeadAttention(2, 32)(x, x, use_causal_mask=True)
    outputs = layers.Dense(64 * length)(
        x + layers.Dense(64)(layers.Dense(256, "gelu")(x))
    )
    generator = np.random.default_rng(0)
    ids = generator.integers(1, 256, (STEPS, length), "int32")
    is_answer = np.arange(length) >= generator.integers(1, length, (STEPS, 1))
    return keras.Model(inputs, outputs), ids, ids * is_answer


CASES = {
    "Dice": (unet, 36, dice),
    "Hand-masked": (language_model, 512, per_valid_token),
}
RUNS = ["model", "built-in", "large batch"]


def prepared(case: str, run: str, quick: bool) -> tuple[keras.Model, Any]:
    """The model, and a function that times its training on one window."""
    build, size, loss = CASES[case]
    keras.utils.set_random_seed(0)
    model, x, y = build(8 if quick else size)
    if run == "model":
        model = ga.get_accumulator("model", model, steps=STEPS)
    steps = STEPS if run == "built-in" else None
    optimizer = keras.optimizers.SGD(1.0, gradient_accumulation_steps=steps)
    is_large = run == "large batch"
    model.compile(common.densified(optimizer) if is_large else optimizer, loss)
    batch_size = STEPS if is_large else 1
    return model, functools.partial(
        common.timed_fit, model, x, y, batch_size=batch_size
    )


def time(case: str, quick: bool) -> dict[str, Any]:
    models, runs = zip(*(prepared(case, run, quick) for run in RUNS), strict=True)
    start = common.flat(models[0])
    for train in runs:
        train()
    *ours, goal = map(common.flat, models)
    timed = dict(zip(RUNS[:2], runs, strict=False))
    return {
        "distances": [common.error(weights, goal, start) for weights in ours],
        "seconds": common.interleaved(timed, 1 if quick else 5, 0 if quick else 12),
    }


def peak(case: str, run: str, quick: bool) -> dict[str, Any]:
    common.start_framework()
    return {"peak": common.first_peak(prepared(case, run, quick)[1])}


def measure(case: str, what: str, quick: bool) -> list[dict[str, Any]]:
    return [time(case, quick) if what == "time" else peak(case, what, quick)]
