"""The layer strategy."""

from typing import Any

import keras
from keras.layers import BatchNormalization as BatchNorm

from gradient_accumulator._checks import Warner, check_flag, check_integer, check_steps
from gradient_accumulator._keras.graph import all_layers
from gradient_accumulator.normalization import (
    NormalizationLike,
    convert,
    get_normalization,
    install,
    run_in_place,
)
from gradient_accumulator.normalization._contract import Normalization
from gradient_accumulator.strategies._contract import is_wrapped, register_strategy
from gradient_accumulator.strategies._sliced_layer import SlicedLayer, sliced

_NEEDS_WINDOW = (
    "The normalization 'exact_batch' runs a window level by level, so it needs the "
    "large batch and `micro_batch_size`, or the model strategy: "
    '`get_accumulator("model", model, steps=...)`.'
)


@register_strategy("layer")
def layer_strategy(
    target: Any = None,
    *,
    steps: int = 1,
    micro_batch_size: int | None = None,
    normalization: NormalizationLike | None = None,
    remat: bool = False,
) -> keras.Layer:
    steps = check_steps(steps)
    chosen = None if normalization is None else get_normalization(normalization)
    if check_flag("remat", remat) and micro_batch_size is None:
        raise ValueError(
            "`remat` is for a sliced layer, so it needs `micro_batch_size` too. "
            "Received: remat=True, micro_batch_size=None."
        )
    if micro_batch_size is not None:
        return _slice(target, steps, micro_batch_size, chosen, remat)
    chosen = chosen or get_normalization("batch")
    if chosen.mode == "exact_batch":
        raise ValueError(_NEEDS_WINDOW)
    converted = _convert(target, steps, chosen)
    if run_in_place(converted, None):
        Warner()(_NEEDS_WINDOW)
    return converted


def _convert(target: Any, steps: int, chosen: Normalization) -> Any:
    if target is None:
        return chosen(BatchNorm(), steps)
    is_layer = isinstance(target, keras.Layer)
    has_norm = is_layer and any(isinstance(x, BatchNorm) for x in all_layers(target))
    if not has_norm and not isinstance(target, keras.Model):
        raise TypeError(
            "`target` must be a batch norm layer or a model, for the 'layer' strategy "
            f"without `micro_batch_size`. Received: target={target!r}."
        )
    if is_wrapped(target):
        raise ValueError(
            f"`target` already accumulates. Received: target={target!r}. Pass "
            "`normalization` along with its other options instead."
        )
    return convert(target, chosen, steps)


def _slice(
    target: Any, steps: int, size: Any, chosen: Normalization | None, remat: bool
) -> keras.Layer:
    hint = 'Only the model strategy takes "auto".' if isinstance(size, str) else ""
    size = check_integer("micro_batch_size", size, hint=hint)
    if steps != 1:
        raise ValueError(
            "A sliced layer takes the large batch, so `steps` must be left out when "
            f"`micro_batch_size` is given. Received: steps={steps}."
        )
    if isinstance(target, SlicedLayer):
        target = target.without_accumulation()
    if not isinstance(target, keras.Layer):
        raise TypeError(
            "`target` must be a Keras layer or model, for the 'layer' strategy. "
            f"Received: target={target!r}."
        )
    if is_wrapped(target):
        raise ValueError(
            f"`target` already accumulates. Received: target={target!r}. Pass "
            "`micro_batch_size` to the model strategy instead."
        )
    if chosen:
        target, chosen = install(target, chosen, steps)
    if in_place := run_in_place(target, chosen):
        return sliced(target, size, in_place.mode, in_place.store, remat)
    return sliced(target, size, None, remat=remat)
