"""The layer strategy."""

from typing import Any

import keras
from keras.layers import BatchNormalization as BatchNorm

from gradient_accumulator._checks import check_steps
from gradient_accumulator._keras.graph import all_layers
from gradient_accumulator.normalization import (
    NormalizationLike,
    convert,
    get_normalization,
)
from gradient_accumulator.strategies._contract import register_strategy


@register_strategy("layer")
def layer_strategy(
    target: Any = None, *, steps: int = 1, normalization: NormalizationLike = "batch"
) -> keras.Layer:
    steps = check_steps(steps)
    chosen = get_normalization(normalization)
    if chosen.mode == "exact_batch":
        raise ValueError(
            "The normalization 'exact_batch' sweeps a window many times, so it needs "
            'the model strategy: `get_accumulator("model", model, steps=..., '
            'normalization="exact_batch")`.'
        )
    if target is None:
        return chosen(BatchNorm(), steps)
    is_layer = isinstance(target, keras.Layer)
    has_norm = is_layer and any(isinstance(x, BatchNorm) for x in all_layers(target))
    if not has_norm and not isinstance(target, keras.Model):
        raise TypeError(
            "`target` must be a batch norm layer or a model, for the 'layer' strategy. "
            f"Received: target={target!r}."
        )
    if hasattr(type(target), "without_accumulation"):
        raise ValueError(
            f"`target` already accumulates. Received: target={target!r}. Pass "
            "`normalization` to the model strategy instead."
        )
    return convert(target, chosen, steps)
