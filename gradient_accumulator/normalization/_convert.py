"""Replaces the batch norm layers of a model."""

from collections.abc import Callable
from typing import Any

import keras
from keras.layers import BatchNormalization as BatchNorm

from gradient_accumulator._backends import backend
from gradient_accumulator._keras import compiled, graph
from gradient_accumulator.normalization import _layers
from gradient_accumulator.normalization._built_in import recast
from gradient_accumulator.normalization._contract import Normalization

_OURS = (_layers.AccumulatingBatchNormalization, _layers.FrozenBatchNormalization)


def convert(target: keras.Layer, normalization: Normalization, steps: int) -> Any:
    """A copy of `target` with each batch norm replaced; other layers are shared."""
    hidden = _hidden(target)
    if hidden:
        raise ValueError(
            f"Cannot convert {', '.join(hidden)}: only stock batch norm layers in "
            "plain Sequential and Functional models can be replaced. Write the new "
            'layer into that code, or use `get_accumulator("model", ...)` with the '
            'normalization "batch", "exact_batch" or "frozen", which reach any layer.'
        )
    return replace_layers(target, _is_stock_or_ours, lambda x: normalization(x, steps))


def to_stock(target: keras.Layer) -> Any:
    """`target`, with Keras's own batch norm wherever `convert` could have put ours."""
    return replace_layers(
        target, lambda x: isinstance(x, _OURS), lambda x: recast(x, BatchNorm)
    )


def _is_stock_or_ours(layer: Any) -> bool:
    return type(layer) is BatchNorm or isinstance(layer, _OURS)


def _hidden(layer: keras.Layer) -> list[str]:
    """Describes each batch norm that rebuilding the graph would not reach."""
    if _is_stock_or_ours(layer):
        return []
    inside = [x for x in graph.all_layers(layer) if isinstance(x, BatchNorm)]
    hidden = []
    if graph.is_plain_graph(layer):
        hidden = [name for child in layer.layers for name in _hidden(child)]
        reached = {id(x) for child in layer.layers for x in graph.all_layers(child)}
        inside = [x for x in inside if id(x) not in reached]
    owner = f"`{type(layer).__name__}` {layer.name!r}"
    return hidden + [f"{x.name!r} (in the {owner})" for x in inside]


def replace_layers(
    target: keras.Layer, wanted: Callable[[Any], bool], make: Callable[[Any], Any]
) -> Any:
    """`target`, with `make(layer)` for each `wanted` layer in its plain graphs."""
    made: dict[int, Any] = {}

    def reaches(layer: Any) -> bool:
        is_graph = graph.is_plain_graph(layer)
        return wanted(layer) or (is_graph and any(map(reaches, layer.layers)))

    def replace(layer: Any) -> Any:
        if not reaches(layer):
            return layer
        if id(layer) not in made:
            made[id(layer)] = (
                make(layer) if wanted(layer) else graph.rebuild(layer, replace)
            )
        return made[id(layer)]

    if not isinstance(target, keras.Model) or not reaches(target):
        return replace(target)
    with backend.replicas(target).scope():
        model = replace(target)
        model.dtype_policy = target.dtype_policy
        if target.compiled:
            _compile_like(model, target)
    return model


def _compile_like(model: keras.Model, source: keras.Model) -> None:
    optimizer = source.optimizer
    known = {id(variable) for variable in source.trainable_variables}
    has_new = any(id(variable) not in known for variable in model.trainable_variables)
    if optimizer is not None and optimizer.built and has_new:
        optimizer = type(optimizer).from_config(optimizer.get_config())
    arguments = {**compiled.arguments(source), "optimizer": optimizer}
    model.compile(**arguments, auto_scale_loss=False)
