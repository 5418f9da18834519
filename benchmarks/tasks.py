"""Small models of other libraries, with layers that this one knows nothing of."""

from typing import Any

import keras

from benchmarks.architectures import LOGITS, Architecture, adam, integers, padding_mask
from benchmarks.common import normal

WORDS, LENGTH, SIDE = 64_000, 256, 32


def llama() -> keras.Model:
    from keras_hub import models

    return models.LlamaCausalLM(models.LlamaBackbone(WORDS, 4, 4, 64, 128, 2))


def gemma() -> keras.Model:
    from keras_hub import models

    return models.GemmaCausalLM(models.GemmaBackbone(WORDS, 4, 4, 1, 64, 128, 16))


def t5() -> keras.Model:
    """keras-hub has no task for T5, so this adds the head."""
    from keras_hub import models

    backbone = models.T5Backbone(WORDS, 2, 4, 64, 128, dropout=0.0)
    states = backbone(backbone.input)["decoder_sequence_output"]
    return keras.Model(backbone.input, backbone.token_embedding(states, reverse=True))


def texts(samples: int, prefixes: tuple[str, ...] = ("",)) -> dict[str, Any]:
    mask, ids = padding_mask(samples, LENGTH), integers(WORDS, samples, LENGTH + 1)
    inputs = {"token_ids": ids[:, :-1], "padding_mask": mask.astype("int32")}
    x = {prefix + name: x for prefix in prefixes for name, x in inputs.items()}
    return {"x": x, "y": ids[:, 1:], "sample_weight": mask.astype("float32")}


def swin_unetr() -> keras.Model:
    from medicai.models import SwinUNETR

    shape = SIDE, SIDE, SIDE, 1
    return SwinUNETR(
        encoder_name="swin_tiny", input_shape=shape, num_classes=4, feature_size=12
    )


def volumes(samples: int) -> dict[str, Any]:
    x = normal(samples, SIDE, SIDE, SIDE, 1)
    return {"x": x, "y": (2 * x[..., 0]).clip(0, 3).astype("int32")}


def pairs(samples: int) -> dict[str, Any]:
    return texts(samples, ("encoder_", "decoder_"))


TASKS = {
    "Llama": Architecture(lambda _: llama(), texts, LOGITS, adam, 1, 4),
    "Gemma": Architecture(lambda _: gemma(), texts, LOGITS, adam, 1, 4),
    "T5": Architecture(lambda _: t5(), pairs, LOGITS, adam, 1, 4),
    "SwinUNETR": Architecture(lambda _: swin_unetr(), volumes, LOGITS, adam, 1, 2),
}
