"""`remat=True` on samples that are too large, beside Keras's built-in accumulation."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import gradient_accumulator as ga
from benchmarks import common
from benchmarks.jobs import REMAT_CAP

STEPS = 2
# A model, the arguments of `compile`, and those of `fit` for one window.
Case = tuple[keras.Model, dict[str, Any], dict[str, Any]]


def texts(length: int, words: int) -> dict[str, Any]:
    """The first half of each is a prompt."""
    ids = np.random.default_rng(0).integers(1, words, (STEPS, length + 1), "int32")
    counts = np.tile(np.arange(length) >= length // 2, (STEPS, 1)).astype("float32")
    return {"x": ids[:, :-1], "y": ids[:, 1:], "sample_weight": counts}


def of_logits() -> dict[str, Any]:
    return {"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}


def distilgpt2(length: int) -> Case:
    import keras_hub

    backbone = keras_hub.models.GPT2Backbone.from_preset(
        "hf://distilbert/distilgpt2", dropout=0.0
    )
    backbone.enable_lora(8)
    data = texts(length, backbone.vocabulary_size)
    data["x"] = {"token_ids": data["x"], "padding_mask": data["x"] > 0}
    return keras_hub.models.GPT2CausalLM(backbone, preprocessor=None), of_logits(), data


def transformer(length: int) -> Case:
    h = layers.Embedding(256, 64)(ids := keras.Input((length,), dtype="int32"))
    for _ in range(12):
        normed = layers.LayerNormalization()(h)
        h += layers.MultiHeadAttention(1, 16)(normed, normed, use_causal_mask=True)
        h += layers.Dense(64)(
            layers.Dense(4096, "gelu")(layers.LayerNormalization()(h))
        )
    return keras.Model(ids, layers.Dense(256)(h)), of_logits(), texts(length, 256)


def u_net(side: int) -> Case:
    def convolve(x: Any, filters: int) -> Any:
        for _ in range(2):
            x = layers.Conv3D(filters, 3, padding="same")(x)
            x = layers.LeakyReLU()(layers.GroupNormalization(4)(x))
        return x

    x = inputs = keras.Input((side, side, side, 1))
    skips = []
    for filters in (16, 32, 64):
        skips.append(convolve(x, filters))
        x = layers.MaxPooling3D()(skips[-1])
    x = convolve(x, 128)
    for filters in (64, 32, 16):
        larger = layers.Conv3DTranspose(filters, 2, 2)(x)
        x = convolve(layers.Concatenate()([larger, skips.pop()]), filters)
    volumes = common.normal(STEPS, side, side, side, 1)
    data = {"x": volumes, "y": (volumes[..., 0] > 0).astype("int32")}
    return keras.Model(inputs, layers.Conv3D(2, 1)(x)), of_logits(), data


def bag(tiles: int) -> Case:
    convolutions = (
        layers.Conv2D(16, 3, 1, "same", activation="relu") for _ in range(6)
    )
    encoder = keras.Sequential([*convolutions, layers.GlobalAveragePooling2D()])
    bags = keras.Input((tiles, 32, 32, 3))
    rows = ops.reshape(encoder(ops.reshape(bags, (-1, 32, 32, 3))), (-1, tiles, 16))
    attention = layers.Softmax(axis=1)(layers.Dense(1, use_bias=False)(rows))
    model = keras.Model(bags, layers.Dense(1)(ops.sum(attention * rows, 1)))
    data = {"x": common.normal(STEPS, tiles, 32, 32, 3), "y": np.ones((STEPS, 1))}
    return model, {"loss": "mse"}, data


def chain(depth: int) -> Case:
    """What passes each block is as large as what is inside it, the hardest case."""
    blocks = (layers.Dense(64, "tanh") for _ in range(depth))
    end = layers.GlobalAveragePooling1D(), layers.Dense(1)
    model = keras.Sequential([keras.Input((32768, 64)), *blocks, *end])
    data = {"x": common.normal(STEPS, 32768, 64), "y": np.ones((STEPS, 1))}
    return model, {"loss": "mse"}, data


# Each with its size.
CASES: dict[str, tuple[Callable[[int], Case], int]] = {
    "DistilGPT-2": (distilgpt2, 1024),
    "3D U-Net": (u_net, 64),
    "Bag": (bag, 128),
    "8 blocks": (chain, 8),
    "80 blocks": (chain, 80),
    "Context": (transformer, 256),
}


def prepared(case: Case, run: str) -> tuple[Any, Callable[[], float]]:
    """The model, and a function that times its training on one window."""
    model, compiling, data = case
    if run != "built-in":
        model = ga.get_accumulator("model", model, steps=STEPS, remat=run == "remat")
    steps = STEPS if run == "built-in" else None
    optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=steps)
    model.compile(optimizer, **compiling)
    return model, lambda: common.timed_fit(model, **data, batch_size=1)


def made(name: str, quick: bool, factor: float = 1) -> Case:
    keras.utils.set_random_seed(0)
    make, size = CASES[name]
    return make(8 if quick else round(size * factor))


def trained(model: keras.Model) -> Any:
    return np.concatenate([v.numpy().ravel() for v in model.trainable_weights])


def time(case: str, quick: bool) -> dict[str, Any]:
    """The built-in is exact here, as every micro-batch has the same denominator."""
    names = ["remat", "built-in", "without"]
    # A 3D convolution takes very long on a CPU, so the volumes are smaller here.
    factor = 3 / 4 if case == "3D U-Net" else 1
    models, runs = zip(
        *(prepared(made(case, quick, factor), x) for x in names), strict=True
    )
    start, first = trained(models[0]), [train() for train in runs]
    return {
        "distance": common.error(trained(models[0]), trained(models[1]), start),
        "first": first[:2],
        "seconds": common.interleaved(dict(zip(names, runs, strict=True)), 2),
    }


def peak(case: str, run: str, quick: bool, factor: int = 1) -> float:
    return common.first_peak(prepared(made(case, quick, factor), run)[1])


def largest(case: str, run: str, quick: bool) -> dict[str, Any]:
    """The last size under the cap, among sizes that double."""
    factors = (2**power for power in range(1 if quick else 20))
    fitting = 0
    for factor in factors:
        if peak(case, run, quick, factor) > REMAT_CAP:
            break
        fitting = round(CASES[case][1] * factor)
    return {"largest": fitting}


def measure(
    case: str, what: str, run: str, setup: str, quick: bool
) -> list[dict[str, Any]]:
    if what == "time":
        return [time(case, quick)]
    common.start_framework()
    if what == "largest":
        return [largest(case, run, quick)]
    return [{"peak": peak(case, run, quick)}]
