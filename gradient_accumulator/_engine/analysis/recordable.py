"""Decides whether a network's Python code must run for every micro-batch."""

import itertools
from collections.abc import Iterable
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Recorder
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._keras import attributes, graph
from gradient_accumulator._kernel import Tensor


def recorder_for(parts: Iterable[Any], values: Iterable[Tensor]) -> Recorder | None:
    """One for these layers, operations or stretches, whose variables have `values`.

    Code of the user's may count its calls or keep a tensor, so it gets none. And a
    layer's attributes may change, so a recorder must not outlive the window.
    """
    if backend.compiling.recorder is None:
        return None
    outer = (x.operations if isinstance(x, graph.Stretch) else [x] for x in parts)
    operations = [
        inner
        for x in itertools.chain.from_iterable(outer)
        for inner in (graph.operations(x) if isinstance(x, keras.Layer) else [x])
    ]
    layers = [x for x in operations if isinstance(x, keras.Layer)]
    if not all(map(_is_stock, operations)) or any(map(_does_more, layers)):
        return None
    held = (tensor for layer in layers for tensor in attributes.tensors(layer))
    return backend.compiling.recorder([*values, *held])


def _is_stock(operation: Any) -> bool:
    if not isinstance(operation, keras.Layer):
        return stock.is_from_keras(operation)
    # A subclass of a graph may have a loss of its own, which is no part of its call.
    is_graph = graph.is_readable(operation) and stock.is_from_keras(operation.__call__)
    is_known = is_graph or stock.is_from_keras(operation)
    return is_known and stock.runs_only_keras(operation)


def _does_more(layer: keras.Layer) -> bool:
    """Whether its call does something that its operations wouldn't."""
    return (
        not layer.built
        or layer.activity_regularizer is not None
        or graph.is_rematerialized(layer)
        or backend.slices.is_tapped(layer)
    )
