"""Finds out which positions of a batch's sequences are real, and which are padding."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import optree
from keras import ops
from keras.utils import unpack_x_y_sample_weight

from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.batch import size_of
from gradient_accumulator._engine.padding import refusals
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._keras import call_with, graph, losses
from gradient_accumulator._kernel import Array, Tensor

# Takes a batch, and gives a boolean array `(samples, positions)` for each sequence.
Masks = Callable[[Any], list[Array]]


def as_array(tensor: Tensor) -> Array:
    return np.asarray(ops.convert_to_numpy(tensor))


def inputs_of(batch: Any) -> list[Tensor]:
    """The arrays of `x`. They are also the first of the whole batch's."""
    return list(optree.tree_leaves(unpack_x_y_sample_weight(batch)[0]))


def input_names(model: keras.Model, batch: Any) -> list[str]:
    """A name for each of `inputs_of(batch)`: its key, or that of the model's input."""
    x = unpack_x_y_sample_weight(batch)[0]
    paths, declared = optree.tree_paths(x), getattr(model, "inputs", None) or ()
    has_keys = any(isinstance(key, str) for path in paths for key in path)
    if not has_keys and len(declared) == len(paths):
        return [tensor.name for tensor in declared]
    return ["/".join(map(str, path)) or "x" for path in paths]


def is_mask_name(name: str) -> bool:
    return name.endswith(("padding_mask", "attention_mask"))


def find_masks(step: Step, batch: Any) -> Masks:
    """How to get the masks of batches like this one."""
    if callable(step.trim_padding):
        return functools.partial(_from_function, step.trim_padding)
    if named := named_masks(step.model, batch):
        return named
    if not (makers := _mask_makers(step, batch)):
        raise ValueError(refusals.no_lengths(input_names(step.model, batch)))

    def masks(batch: Any) -> list[Array]:
        inputs = inputs_of(batch)
        return [_mask_by(layer, inputs[index]) for index, layer in makers.items()]

    return masks


def named_masks(model: keras.Model, batch: Any) -> Masks | None:
    pairs = enumerate(zip(input_names(model, batch), inputs_of(batch), strict=True))
    chosen = [i for i, (name, x) in pairs if is_mask_name(name) and len(x.shape) > 1]

    def masks(batch: Any) -> list[Array]:
        arrays = (as_array(inputs_of(batch)[index]) for index in chosen)
        # In a mask over pairs of positions, one is real if any other attends to it.
        return [(x != 0).any(tuple(range(1, x.ndim - 1))) for x in arrays]

    return masks if chosen else None


def _mask_by(layer: keras.Layer, inputs: Tensor) -> Array:
    mask = as_array(layer.compute_mask(inputs, None)) != 0
    return np.asarray(mask.any(tuple(range(2, mask.ndim))))


def _mask_makers(step: Step, batch: Any) -> dict[int, keras.Layer]:
    """For the position of each input that Keras masks, the layer that makes its mask.

    A graph converts its inputs before a layer gets them, so they are known by value.
    """
    layers: list[keras.Layer] = []

    def masked_inputs(batch: Any) -> list[Tensor]:
        copies, shapes = [], {tuple(x.shape) for x in inputs_of(batch)}
        layers.clear()

        def note(layer: keras.Layer, inputs: Any, outputs: Any) -> None:
            is_input = ops.is_tensor(inputs) and tuple(inputs.shape) in shapes
            if is_input and losses.has_mask(outputs) and not losses.has_mask(inputs):
                layers.append(layer)
                copies.append(ops.copy(inputs))

        call_with([graph.on_output(note)], step.predict, batch)
        return copies

    layer_inputs = list(map(as_array, harness.compiled(step, masked_inputs)(batch)))
    makers: dict[int, keras.Layer] = {}
    # An inner layer returns before the one around it, so it is the one that is kept.
    for layer, seen in zip(layers, layer_inputs, strict=True):
        for index, tensor in enumerate(inputs_of(batch)):
            if index in makers or tuple(tensor.shape) != seen.shape or seen.ndim < 2:
                continue
            is_same = np.array_equal(as_array(tensor).astype(seen.dtype), seen)
            if is_same and layer.compute_mask(tensor, None) is not None:
                makers[index] = layer
    declared = getattr(step.model, "inputs", None) or ()
    # Beside a text of any length, a few masked categories are no sequence.
    is_open = {i: x.shape[1:2] == (None,) for i, x in enumerate(declared)}
    return {i: layer for i, layer in makers.items() if is_open.get(i)} or makers


def _from_function(function: Callable[[Any], Any], batch: Any) -> list[Array]:
    """The function gives each sample's length, a mask, or several masks."""
    try:
        result = function(optree.tree_map(as_array, batch))
    except Exception as error:
        error.add_note(
            "`trim_padding` gets one argument: the whole batch, as `(x, y)`."
        )
        raise
    arrays = list(map(as_array, optree.tree_leaves(result)))
    if arrays and not any(x.ndim for x in arrays) and np.ndim(result):
        arrays = [np.array(arrays)]
    samples = size_of(batch)
    sizes = {x.shape[1] for x in inputs_of(batch) if len(x.shape) > 1}
    if len(arrays) == 1 and arrays[0].shape == (samples,):
        return [_from_lengths(arrays[0], batch)]
    if not arrays or not all(x.shape in {(samples, n) for n in sizes} for x in arrays):
        raise ValueError(refusals.bad_result(samples, [x.shape for x in arrays]))
    return [x != 0 for x in arrays]


def _from_lengths(lengths: Array, batch: Any) -> Array:
    arrays = [x for x in inputs_of(batch) if len(x.shape) > 1]
    # Beside tokens or vectors in a row, plain rows of floats are a sample's features.
    sequences = [x for x in arrays if len(x.shape) > 2 or "float" not in ops.dtype(x)]
    sizes = {x.shape[1] for x in sequences or arrays}
    if len(sizes) != 1:
        raise ValueError(refusals.several_lengths(sorted(sizes)))
    (size,) = sizes
    if lengths.dtype.kind not in "iuf" or not np.isin(lengths, range(size + 1)).all():
        raise ValueError(refusals.bad_lengths(size, lengths))
    return np.asarray(np.arange(size) < lengths[:, None])


def padding_share(model: keras.Model, batches: list[Any]) -> float:
    """An estimate that runs no layer, and knows only the commonest masks."""

    def nonzero_tokens(batch: Any) -> list[Array]:
        tokens = (x for x in inputs_of(batch) if len(x.shape) == 2)
        return [as_array(x) != 0 for x in tokens if "int" in ops.dtype(x)]

    masks = named_masks(model, batches[0])
    if not masks and any(getattr(x, "mask_zero", 0) for x in graph.all_layers(model)):
        masks = nonzero_tokens
    flat_masks = (
        [mask.ravel() for batch in batches for mask in masks(batch)] if masks else []
    )
    return float(1 - np.concatenate(flat_masks).mean()) if flat_masks else 0.0
