"""The chunked head on a small Qwen with its real vocabulary, beside the built-in."""

from collections.abc import Callable
from statistics import NormalDist
from typing import Any
from unittest import mock

import keras
import numpy as np

import gradient_accumulator as ga
from benchmarks import common
from benchmarks.jobs import HEAD_CASES
from gradient_accumulator._engine.deferred import head

STEPS, WORDS = 4, 151_936


def qwen(has_lora: bool) -> keras.Model:
    import keras_hub

    backbone = keras_hub.models.QwenBackbone(WORDS, 2, 4, 2, 128, 512)
    if has_lora:
        backbone.enable_lora(8)
    return keras_hub.models.QwenCausalLM(backbone, preprocessor=None)


def without_hub() -> keras.Model:
    kinds = {"token_ids": "int32", "padding_mask": "bool"}
    inputs = {name: keras.Input((None,), dtype=x) for name, x in kinds.items()}
    embedding = keras.layers.ReversibleEmbedding(WORDS, 8)
    hidden = embedding(inputs["token_ids"])
    hidden *= keras.ops.cast(inputs["padding_mask"], "float32")[..., None]
    return keras.Model(inputs, embedding(hidden, reverse=True))


def texts(length: int, prompt: float, is_padded: bool) -> tuple[Any, ...]:
    """Padded ones have log-normal lengths, whose median is a quarter of `length`."""
    spread = [NormalDist(0, 0.8).inv_cdf((i + 0.5) / STEPS) for i in range(STEPS)]
    lengths = np.exp(spread)[:, None] * length // 4 if is_padded else length
    ids = np.random.default_rng(0).integers(1, WORDS, (STEPS, length + 1), "int32")
    places = np.broadcast_to(np.arange(length), (STEPS, length))
    is_real = places < lengths
    x = {"token_ids": ids[:, :-1] * is_real, "padding_mask": is_real}
    counts = is_real & (places >= prompt * lengths)
    return x, ids[:, 1:] * is_real, counts.astype("float32")


def prepared(case: str, run: str, quick: bool) -> tuple[Any, Callable[[], float]]:
    """The model, and a function that times its training on one window."""
    prompt, is_padded, has_lora = HEAD_CASES[case]
    keras.utils.set_random_seed(0)
    model = without_hub() if quick else qwen(has_lora)
    if run != "built-in":
        model = ga.get_accumulator("model", model, steps=STEPS, trim_padding=is_padded)
    steps = STEPS if run == "built-in" else None
    model.compile(
        keras.optimizers.SGD(1.0, gradient_accumulation_steps=steps),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=[keras.metrics.SparseCategoricalAccuracy()],
    )
    x, y, weight = texts(32 if quick else 512, prompt, is_padded)

    def train() -> float:
        with mock.patch.object(head, "LARGE", 2**60 if run == "whole" else head.LARGE):
            return common.timed_fit(model, x, y, sample_weight=weight, batch_size=1)

    return model, train


def trained(model: keras.Model) -> Any:
    return np.concatenate([v.numpy().ravel() for v in model.trainable_weights])


def time(case: str, quick: bool) -> dict[str, Any]:
    """The built-in is exact here, as every micro-batch has the same denominator."""
    names = ["model", "built-in"] + ["whole"] * (not HEAD_CASES[case][2])
    models, runs = zip(*(prepared(case, run, quick) for run in names), strict=True)
    start, first = trained(models[0]), [train() for train in runs]
    return {
        "distance": common.error(trained(models[0]), trained(models[1]), start),
        "first": first[:2],
        "seconds": common.interleaved(
            dict(zip(names, runs, strict=True)), 1 if quick else 3
        ),
    }


def peak(case: str, run: str, quick: bool) -> dict[str, Any]:
    common.start_framework()
    return {"peak": common.first_peak(prepared(case, run, quick)[1])}


def measure(case: str, what: str, quick: bool) -> list[dict[str, Any]]:
    return [time(case, quick) if what == "time" else peak(case, what, quick)]
