"""Finds the projections that may be a head.

A *head* is the last wide layer of a network, such as the one that gives a language
model's logits.
"""

import re
from typing import Any, NamedTuple

import keras
from keras import layers

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.batch import largest_size
from gradient_accumulator._keras import graph

# From this many numbers on, a micro-batch's logits cost more than chunking them does.
LARGE = 2**22
# A projection is wide if it gives this many times as many numbers as it takes.
WIDENING = 2
# The equations that multiply the last axis by a matrix.
BY_MATRIX = re.compile(r"([\w.]+)(\w),\2(\w)->\1\3")


class Head(NamedTuple):
    """Which projections to defer."""

    # The layers whose calls are deferred, with the width of each.
    widths: dict[keras.Layer, int]
    # A product with a matrix in the user's own code is deferred from this width on.
    least_width: int
    # A call whose result has fewer numbers runs as it is.
    least_size: int = 0

    @classmethod
    def of(cls, model: keras.Model, width: int) -> "Head | None":
        """For an output of this width. Returns None if no projection can give that."""
        widths = {x: n for x, n in _projections(model).items() if n >= width > 1}
        return cls(widths, width) if widths or width in _vocabularies(model) else None

    @classmethod
    def guess(cls, model: keras.Model, batches: list[Any]) -> "Head | None":
        """For these micro-batches, while their outputs aren't known."""
        width = widest(model)
        may_be_large = width and largest_size(batches) * width >= LARGE
        head = cls.of(model, width) if may_be_large else None
        return head and head._replace(least_size=LARGE)


def widest(model: keras.Model) -> int:
    """The width of the widest layer that may be a head, or 0 if none may."""
    return max(_projections(model).values() or _vocabularies(model), default=0)


def _vocabularies(model: keras.Model) -> list[int]:
    every = graph.all_layers(model)
    return [x.input_dim for x in every if isinstance(x, layers.Embedding)]


def _projections(model: keras.Model) -> dict[keras.Layer, int]:
    """The layers that may be a head, with the width of each."""
    every = graph.all_layers(model)
    dense = (x for x in every if isinstance(x, layers.Dense) and x.built)
    # A subclass with its own `build` may not say how many numbers it takes.
    depths = {x: getattr(x.input_spec, "axes", {}).get(-1, 0) for x in dense}
    # What a dense layer takes as its input is no head's output.
    return {
        layer: width
        for layer in every
        if (width := _width_of(layer))
        and width >= WIDENING * depths.get(layer, 0)
        and width not in depths.values()
    }


def _width_of(layer: keras.Layer) -> int | None:
    """How many numbers it makes of each position, if Keras's own code projects them."""
    call = type(layer).call
    if layer.quantization_mode == "float8" or backend.slices.is_tapped(layer):
        return None
    if call is layers.TimeDistributed.call:
        is_dense = isinstance(layer.layer, layers.Dense)
        return _width_of(layer.layer) if is_dense else None
    if call is layers.Dense.call:
        return int(layer.units)
    if call is layers.ReversibleEmbedding.call:
        return int(layer.input_dim)
    if call is layers.EinsumDense.call and (
        parts := BY_MATRIX.fullmatch(layer.equation)
    ):
        return (
            layer.partial_output_shape[-1]
            if layer.bias_axes in (None, parts[3])
            else None
        )
    return None
