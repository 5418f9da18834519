"""What `trim_padding` gains on texts of mixed lengths, and costs on full ones."""

import functools
import time
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import gradient_accumulator as ga
from benchmarks import common
from benchmarks.figures import is_exact
from gradient_accumulator._engine.padding.trimmer import bucket

STEPS, MICRO_BATCH, MEDIAN, LENGTH, WORDS = 8, 8, 48, 256, 2000
WINDOW = STEPS * MICRO_BATCH


class Positions(layers.Layer):
    def build(self, shape: Any) -> None:
        self.table = self.add_weight((LENGTH, shape[-1]), "uniform")

    def compute_output_shape(self, shape: Any) -> Any:
        return shape

    def call(self, x: Any) -> Any:
        return x + self.table[: ops.shape(x)[1]]


def transformer(width: int, blocks: int) -> keras.Model:
    ids = keras.Input((None,), dtype="int32", name="token_ids")
    mask = keras.Input((None,), dtype="bool", name="padding_mask")
    x, keys = Positions()(layers.Embedding(WORDS, width)(ids)), mask[:, None]
    for _ in range(blocks):
        normed = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(4, width // 4)
        x += attention(normed, normed, attention_mask=keys, use_causal_mask=True)
        widened = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x += layers.Dense(width)(widened)
    logits = layers.Dense(WORDS)(layers.LayerNormalization()(x))
    return keras.Model({"token_ids": ids, "padding_mask": mask}, logits)


def lengths(windows: int) -> Any:
    drawn = np.random.default_rng(0).lognormal(np.log(MEDIAN), 0.7, windows * WINDOW)
    return drawn.round().clip(2, LENGTH).astype(int)


def texts(sizes: Any) -> dict[str, Any]:
    """The arguments of `fit`, in the form that keras-hub's preprocessors give."""
    mask = np.arange(LENGTH + 1) < sizes[:, None]
    ids = np.random.default_rng(1).integers(1, WORDS, mask.shape, "int32") * mask
    x = {"token_ids": ids[:, :-1], "padding_mask": mask[:, :-1]}
    return {"x": x, "y": ids[:, 1:], "sample_weight": mask[:, 1:].astype("float32")}


def compiled(name: str, shape: tuple[int, int], make: Any) -> keras.Model:
    model = common.fresh(lambda: transformer(*shape))
    if name in ("untrimmed", "trimmed"):
        options = {"steps": STEPS, "trim_padding": name == "trimmed"}
        model = ga.get_accumulator("model", model, **options)
    optimizer = make(gradient_accumulation_steps=STEPS if name == "built-in" else None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss)
    return model


def check_exact(shape: tuple[int, int]) -> float:
    # With SGD, as Adam would blow up the rounding in gradients that should be zero.
    descent = functools.partial(keras.optimizers.SGD, 1.0, momentum=0.9)
    goal, model = (compiled(name, shape, descent) for name in ("plain", "trimmed"))
    start, data = common.flat(goal), texts(lengths(2))
    common.timed_fit(goal, **data, batch_size=WINDOW)
    common.timed_fit(model, **data, batch_size=MICRO_BATCH)
    error = common.error(common.flat(model), common.flat(goal), start)
    if not is_exact(error):
        raise AssertionError(f"Not timed: {error:.1e} from the large batch's weights.")
    return error


def evaluating(model: keras.Model, data: dict[str, Any]) -> float:
    start = time.perf_counter()
    model.evaluate(**data, batch_size=MICRO_BATCH, verbose=0)
    return time.perf_counter() - start


def measure(quick: bool) -> list[dict[str, Any]]:
    shape, windows = ((8, 0), 1) if quick else ((128, 2), 2)
    error, sizes = check_exact(shape), lengths(windows)
    names = "built-in", "untrimmed", "trimmed"
    models = {name: compiled(name, shape, keras.optimizers.Adam) for name in names}

    def runs(data: dict[str, Any], chosen: Any) -> dict[str, Any]:
        fit = functools.partial(common.timed_fit, **data, batch_size=MICRO_BATCH)
        return {name: functools.partial(fit, models[name]) for name in chosen}

    mixed, full = (
        runs(texts(sizes), names),
        runs(texts(sizes[:WINDOW] + 999), names[1:]),
    )
    tests = {
        x: functools.partial(evaluating, models[x], texts(sizes)) for x in names[::2]
    }
    first = common.interleaved(mixed, rounds=1)
    common.interleaved(tests, rounds=not quick)
    longest = np.sort(sizes.reshape(windows, -1))[:, MICRO_BATCH - 1 :: MICRO_BATCH]
    computed = [
        bucket(x + 1, LENGTH, common.BACKEND != "torch") for x in longest.ravel()
    ]
    return [
        {
            "error": error,
            "real": sizes.mean() / LENGTH,
            "computed": np.mean(computed) / LENGTH,
            "first_epoch": {name: times[0] for name, times in first.items()},
            "seconds": common.interleaved(mixed, 1 if quick else 5),
            "evaluating": common.interleaved(tests, 1 if quick else 3),
            "no_padding": common.interleaved(full, 1 if quick else 12),
        }
    ]
