"""The normalizations `batch`, `exact_batch`, `frozen` and `group`."""

from typing import Any

import keras
from keras.layers import BatchNormalization as BatchNorm

from gradient_accumulator._checks import check_integer
from gradient_accumulator._keras import graph
from gradient_accumulator._keras.saving import config_of
from gradient_accumulator.normalization import _layers
from gradient_accumulator.normalization._contract import (
    IN_ENGINE,
    register_normalization,
)

_GROUP_ARGUMENTS = (
    *("name", "dtype", "trainable", "axis", "epsilon", "center", "scale"),
    *("beta_initializer", "beta_regularizer", "beta_constraint"),
    *("gamma_initializer", "gamma_regularizer", "gamma_constraint"),
    "activity_regularizer",
)


def recast(layer: BatchNorm, cls: type, **changes: Any) -> keras.Layer:
    """A batch norm of another class, with the same settings and variables."""
    config = config_of(layer, BatchNorm)
    return share_weights(cls.from_config({**config, **changes}), layer)  # type: ignore[attr-defined]


def share_weights(layer: keras.Layer, source: BatchNorm) -> keras.Layer:
    """Builds a layer like a batch norm, and gives it that one's trained variables.

    Each variable of ``layer`` becomes the source's of the same name and shape:
    ``gamma``, ``beta``, ``moving_mean`` or ``moving_variance``. They are shared and not
    copied, so an optimizer keeps its state. Mixed precision doesn't cast them, so a
    layer of your own must cast them to its inputs' dtype.

    Args:
        layer: The new layer. It comes back, as it is if the source isn't built yet.
        source: The batch norm layer that it replaces.
    """
    if not (isinstance(layer, keras.Layer) and isinstance(source, BatchNorm)):
        raise TypeError(
            "`layer` must be a Keras layer, and `source` a batch norm layer. "
            f"Received: layer={layer!r}, source={source!r}."
        )
    if not source.built:
        return layer
    if not layer.built:
        layer.build(source.get_build_config()["input_shape"])
    for part in graph.all_layers(layer):
        graph.share_variables(part, source)
    is_trained = source.gamma is not None or source.beta is not None
    if is_trained and {*map(id, layer.weights)}.isdisjoint(map(id, source.weights)):
        shapes, wanted = ({v.name: v.shape for v in x.weights} for x in (layer, source))
        raise ValueError(
            f"`layer` must have a weight with the name and shape of one of {wanted}. "
            f"Received: a layer with {shapes}."
        )
    return layer


@register_normalization("batch")
def batch(layer: BatchNorm, steps: int) -> keras.Layer:
    return recast(layer, _layers.AccumulatingBatchNormalization, steps=steps)


@register_normalization("exact_batch")
def exact_batch(layer: BatchNorm, steps: int, *, store: Any = "auto") -> keras.Layer:
    return recast(layer, _layers.ExactBatchNormalization, steps=steps, store=store)


@register_normalization("frozen")
def frozen(layer: BatchNorm, steps: int) -> keras.Layer:
    return recast(layer, _layers.FrozenBatchNormalization)


@register_normalization("group")
def group(layer: BatchNorm, steps: int, *, groups: int | None = None) -> keras.Layer:
    if groups is not None:
        groups = check_integer("groups", groups)
    elif layer.built:
        # A group of one or two values would normalize the signal away.
        channels = layer.moving_mean.shape[0]
        fitting = (n for n in range(min(32, channels // 4), 0, -1) if not channels % n)
        groups = next(fitting, 1)
    config = {k: v for k, v in config_of(layer).items() if k in _GROUP_ARGUMENTS}
    config["groups"] = groups or 1
    return share_weights(keras.layers.GroupNormalization.from_config(config), layer)


IN_ENGINE.update({batch: "batch", exact_batch: "exact_batch", frozen: "frozen"})
