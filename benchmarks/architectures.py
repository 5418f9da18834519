"""Models that people accumulate gradients for, at sizes for two cores."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops, optimizers

from benchmarks import gan, head, norm_networks
from benchmarks.common import normal

TABLES = [1_000_000, 500_000, 250_000, 100_000, 10_000, 1_000]
WORDS = 30_000
SIDE, ORGANS = 48, 13


class Architecture(NamedTuple):
    # Takes a function that makes an optimizer, which only a GAN has a use for.
    build: Callable[[Any], keras.Model]
    # The arguments of `fit`, for so many samples.
    data: Callable[[int], dict[str, Any]]
    loss: Any
    optimizer: Callable[..., keras.Optimizer]
    micro_batch: int
    steps: int
    has_batch_norm: bool = False
    # For each timing. A fast model needs several, or the start of an epoch would count.
    windows: int = 1


def integers(limit: int, *shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).integers(1, limit, shape, "int32")


def padding_mask(samples: int, length: int, seed: int = 0) -> Any:
    lengths = length // 2 + integers(length // 2 + 1, samples, 1, seed=seed)
    return np.arange(length) < lengths


def images(samples: int) -> dict[str, Any]:
    return {"x": normal(samples, 64, 64, 3), "y": np.arange(samples) % 10}


def volumes(samples: int) -> dict[str, Any]:
    x = normal(samples, SIDE, SIDE, SIDE, 1)
    # As in real scans, the share of foreground differs widely between volumes.
    labels = (6 * (x - 0.5 - normal(samples, 1, 1, 1, 1))).clip(0, ORGANS).astype(int)
    return {"x": x, "y": (labels == np.arange(1 + ORGANS)).astype("float32")}


def distilgpt2() -> keras.Model:
    import keras_hub

    preset = "hf://distilbert/distilgpt2"
    backbone = keras_hub.models.GPT2Backbone.from_preset(preset, dropout=0.0)
    backbone.enable_lora(8)
    return keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)


def texts(samples: int, length: int = 64, words: int = 50_000) -> dict[str, Any]:
    mask = padding_mask(samples, length + 1)
    ids = integers(words, samples, length + 1) * mask
    x = {"token_ids": ids[:, :-1], "padding_mask": mask[:, :-1]}
    return {"x": x, "y": ids[:, 1:], "sample_weight": mask[:, 1:].astype("float32")}


def tower(length: int) -> keras.Model:
    ids = keras.Input((length,), dtype="int32")
    x = layers.Embedding(WORDS, 128, mask_zero=True)(ids)
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, 32)(x, x)
        x = layers.LayerNormalization()(layers.Add()([x, attended]))
        widened = layers.Dense(128)(layers.Dense(512, "gelu")(x))
        x = layers.LayerNormalization()(layers.Add()([x, widened]))
    pooled = layers.Dense(128)(layers.GlobalAveragePooling1D()(x))
    return keras.Model(ids, layers.UnitNormalization()(pooled))


def two_towers() -> keras.Model:
    inputs = [keras.Input((length,), dtype="int32") for length in (16, 64)]
    return keras.Model(inputs, ops.stack([tower(x.shape[1])(x) for x in inputs], 1))


def info_nce(_: Any, pairs: Any) -> Any:
    """Each query's own passage against all the other passages of the batch."""
    scores = 20 * pairs[:, 0] @ ops.transpose(pairs[:, 1])
    return -ops.diagonal(ops.log_softmax(scores))


def queries_and_passages(samples: int) -> dict[str, Any]:
    x = tuple(
        integers(WORDS, samples, n, seed=n) * padding_mask(samples, n, seed=n)
        for n in (16, 64)
    )
    return {"x": x, "y": np.zeros(samples, "float32")}


def recommender() -> keras.Model:
    """In the shape of DLRM: the products of all pairs of features feed a dense net."""
    numbers, ids = keras.Input((13,)), keras.Input((len(TABLES),), dtype="int32")
    bottom = layers.Dense(16, "relu")(layers.Dense(256, "relu")(numbers))
    rows = [layers.Embedding(size, 16)(ids[:, i]) for i, size in enumerate(TABLES)]
    features = ops.stack([bottom, *rows], 1)
    products = layers.Flatten()(layers.Dot(2)([features, features]))
    x = layers.Concatenate()([bottom, products])
    for units in (512, 256):
        x = layers.Dense(units, "relu")(x)
    return keras.Model([numbers, ids], layers.Dense(1, "sigmoid")(x))


def clicks(samples: int) -> dict[str, Any]:
    # A few ids are very common, so a batch has many repeats.
    ids = np.random.default_rng(0).zipf(1.1, (samples, len(TABLES))) % TABLES
    numbers = normal(samples, 13)
    y = numbers[:, :1] + normal(samples, 1, seed=1) > 1
    return {"x": (numbers, ids.astype("int32")), "y": y.astype("float32")}


def pictures_and_noise(samples: int) -> dict[str, Any]:
    return {"x": np.tanh(normal(samples, 32, 32, 1)), "y": normal(samples, gan.NOISE)}


# A large epsilon keeps Adam from amplifying the rounding of a near-zero gradient.
adam = functools.partial(optimizers.Adam, 0.02, epsilon=1e-3)
LOGITS = keras.losses.SparseCategoricalCrossentropy(
    from_logits=True, reduction="mean_with_sample_weight"
)

ARCHITECTURES = {
    "ResNet-50": Architecture(
        lambda _: norm_networks.WORKLOADS["ResNet-50"].build(),
        images,
        "sparse_categorical_crossentropy",
        functools.partial(optimizers.SGD, 0.01, momentum=0.9),
        micro_batch=8,
        steps=8,
        has_batch_norm=True,
    ),
    "3D U-Net": Architecture(
        lambda _: norm_networks.unet(SIDE, 1 + ORGANS),
        volumes,
        "dice",
        adam,
        1,
        6,
        True,
    ),
    "DistilGPT-2": Architecture(lambda _: distilgpt2(), texts, LOGITS, adam, 2, 8),
    "Qwen": Architecture(
        lambda _: head.qwen(has_lora=True),
        functools.partial(texts, length=512, words=head.WORDS),
        LOGITS,
        adam,
        micro_batch=1,
        steps=4,
    ),
    "Two towers": Architecture(
        lambda _: two_towers(), queries_and_passages, info_nce, adam, 16, 16
    ),
    "Recommender": Architecture(
        lambda _: recommender(),
        clicks,
        "binary_crossentropy",
        adam,
        2048,
        16,
        windows=3,
    ),
    "GAN": Architecture(
        lambda make: gan.Gan(32, False, make), pictures_and_noise, None, adam, 8, 16
    ),
}
# This one only shows that the suite runs.
TINY = Architecture(
    lambda make: gan.Gan(32, False, make), pictures_and_noise, None, adam, 1, 2
)
