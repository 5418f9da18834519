"""Gives a plugin that returns a built-in's layers all that the built-in gets."""

import keras
from keras.layers import BatchNormalization as BatchNorm

from gradient_accumulator._keras import graph
from gradient_accumulator._keras.saving import config_of
from gradient_accumulator.normalization import _built_in, _layers
from gradient_accumulator.normalization._contract import Normalization
from gradient_accumulator.normalization._convert import convert, hidden


def install(
    target: keras.Layer, normalization: Normalization, steps: int
) -> tuple[keras.Layer, Normalization]:
    """`target`, converted unless the engine can do without; and what it then has."""
    if normalization.mode:
        return target, normalization
    if hidden(target):
        norms = [x for x in graph.all_layers(target) if isinstance(x, BatchNorm)]
        first, *rest = (_delegate(normalization(x, steps), x) for x in norms)
        if first is not None and all(other == first for other in rest):
            return target, first
    return convert(target, normalization, steps), normalization


def run_in_place(
    target: keras.Layer, normalization: Normalization | None
) -> Normalization | None:
    """The built-in that the engine must run on `target`, after `install`."""
    if normalization and normalization.mode:
        return normalization
    kind = _layers.ExactBatchNormalization
    exact = (x for x in graph.all_layers(target) if isinstance(x, kind))
    return next(map(_exact_batch, exact), None)


def _exact_batch(layer: _layers.ExactBatchNormalization) -> Normalization:
    return Normalization("exact_batch", _built_in.exact_batch, {"store": layer.store})


def _delegate(layer: keras.Layer, source: BatchNorm) -> Normalization | None:
    """The built-in that makes just this layer of `source`, if there is one."""
    if not isinstance(layer, BatchNorm):
        return None
    is_same = config_of(layer, BatchNorm) == config_of(source, BatchNorm)
    if not is_same or [*map(id, layer.weights)] != [*map(id, source.weights)]:
        return None
    if type(layer) is _layers.ExactBatchNormalization:
        return _exact_batch(layer)
    if type(layer) is _layers.AccumulatingBatchNormalization:
        return Normalization("batch", _built_in.batch, {})
    is_frozen = type(layer) is _layers.FrozenBatchNormalization
    return Normalization("frozen", _built_in.frozen, {}) if is_frozen else None
