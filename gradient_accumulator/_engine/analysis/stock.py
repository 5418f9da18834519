"""What is known of Keras's own layers, losses and metrics, without running them."""

import functools
import re
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._keras import calls, graph
from gradient_accumulator._keras.attributes import axes_of
from gradient_accumulator._keras.losses import (
    function_of,
    function_of_metric,
    option_of,
)

# These layers are Keras's, but the code that they run is not.
_WRAPPERS = (
    *(keras.layers.Lambda, keras.layers.TorchModuleWrapper),
    *(keras.layers.JaxLayer, keras.layers.TFSMLayer),
)


# Keras's packages whose layers work inside a sample, unless an argument names the batch
# axis. Each has the rank from which on its own axes lie behind that one. A layer from
# any other package, such as one that prepares or augments data, is probed.
_LEAST_RANKS = {
    **dict.fromkeys(("activations", "convolutional", "core", "merging", "pooling"), 2),
    **dict.fromkeys(("normalization", "regularization", "reshaping", "rnn"), 2),
    "attention": 3,
}
# Keras divides these by the batch's size, which makes each a mean over samples.
_BY_ELEMENT = keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2


# These hold a value for each pair of positions, or several for each time step.
_HEAVY = (
    *(keras.layers.Attention, keras.layers.MultiHeadAttention),
    *(keras.layers.GroupQueryAttention, keras.layers.RNN, keras.layers.TimeDistributed),
)
_PRODUCTS = {
    getattr(keras.layers, name.format(rank)).call
    for name in ("Conv{}D", "Conv{}DTranspose", "DepthwiseConv2D", "Dense")
    for rank in (1, 2, 3)
}


def is_known_to_couple(loss: keras.Loss, rank: int) -> bool:
    """Whether this is one of Keras's losses, set to reduce over the batch axis."""
    function = function_of(loss)
    function = getattr(function, "func", function)
    if function in (keras.losses.dice, keras.losses.tversky):
        axis = option_of(loss, "axis")
        axes = keras.tree.flatten(axis)
        return axis is None or 0 in axes or -rank in axes
    return function is keras.losses.circle


def is_stock(loss: keras.Loss) -> bool:
    function = function_of(loss)
    return is_from_keras(loss) and (function is None or is_from_keras(function))


def is_stock_metric(metric: keras.Metric, rank: int, target_rank: int) -> bool:
    """Whether it is Keras's own, and has a value for each sample at these ranks."""
    function = function_of_metric(metric)
    coupling = keras.losses.dice, keras.losses.tversky, keras.losses.circle
    is_scalar = isinstance(function, keras.Loss) or function in coupling
    is_known = function is None or (is_from_keras(function) and not is_scalar)
    if not (is_from_keras(metric) and is_known and rank > 1) or _may_span(metric):
        return False
    if target_rank > 1:
        return True
    return not axes_of(metric) and (function is None or _pairs_rows(function))


@functools.cache
def _pairs_rows(function: Any) -> bool:
    """Whether it matches a vector of targets with a column of outputs, row by row.

    Others compare each with each, and so take the two in different lengths as well.
    """
    try:
        calls.output_spec(function, keras.KerasTensor((2,)), keras.KerasTensor((3, 1)))
    except Exception:
        return True
    return False


def spans_batch(loss: keras.Loss, y_true: Any, y_pred: Any) -> bool:
    """Whether a loss of Keras's gets the batch axis as its own, or broadcasts it."""
    target, output = (keras.tree.flatten(x)[0] for x in (y_true, y_pred))
    rank = len(output.shape)
    # Keras drops a last axis of size 1, if the targets have one axis less.
    is_squeezed = rank > 2 and output.shape[-1] == 1
    is_broadcast = abs(rank - len(getattr(target, "shape", output.shape))) > 1
    is_named = not {0, -rank, is_squeezed - rank}.isdisjoint(axes_of(loss))
    return rank < 2 or is_broadcast or is_named


def _may_span(value: Any) -> bool:
    """Whether an argument names the batch axis, for inputs of some rank above 1."""
    return any(axis == 0 or axis < -1 for axis in axes_of(value))


def is_from_keras(value: Any) -> bool:
    module = str(getattr(value, "__module__", ""))
    # A backend's objects wrap the user's code, as `ops.custom_gradient` does.
    return module.startswith("keras.") and not module.startswith("keras.src.backend.")


def runs_only_keras(layer: keras.Layer) -> bool:
    """Whether the layer's own `call` has no code of the user's in it."""
    functions = (layer.call, layer.activity_regularizer, *_activations(layer))
    is_stock = all(map(is_from_keras, filter(callable, functions)))
    return is_stock and not isinstance(layer, _WRAPPERS)


def has_own_code(model: keras.Model) -> bool:
    """Whether any code of the user's runs in the forward pass."""
    return not all(map(runs_only_keras, graph.all_layers(model)))


def _activations(layer: keras.Layer) -> list[Any]:
    names = "activation", "recurrent_activation"
    return list(filter(callable, (getattr(layer, name, None) for name in names)))


def is_light(layer: keras.Layer) -> bool:
    """Whether its own code needs about as much memory as its inputs and outputs."""
    return runs_only_keras(layer) and not isinstance(layer, _HEAVY)


def normalizes(operation: Any) -> bool:
    return _package_of(type(operation)) == "normalization"


def is_sum(layer: keras.Layer) -> bool:
    """Whether it only adds or joins tensors."""
    is_known = type(layer) in (keras.layers.Add, keras.layers.Concatenate)
    return is_known and not has_readers(layer)


def is_product(layer: keras.Layer) -> bool:
    """Whether it is one convolution or matrix product, with at most a bias after it."""
    return (
        type(layer).call in _PRODUCTS
        and is_from_keras(layer)
        and not (has_readers(layer) or layer.quantization_mode)
        and not getattr(layer, "lora_enabled", False)
    )


def has_readers(layer: keras.Layer) -> bool:
    """Whether an activation, a regularizer or a hook gets the layer's result."""
    linear = keras.activations.linear
    is_linear = getattr(layer, "activation", linear) is linear
    return (
        not is_linear
        or bool(layer.activity_regularizer)
        or backend.slices.is_tapped(layer)
    )


def is_stateful(layer: keras.Layer) -> bool:
    """Whether each of its batches continues the rows of the one before."""
    return bool(getattr(layer, "stateful", False))


def treats_samples_alone(operation: Any, rank: int | None = None) -> bool:
    """Whether Keras's own code is known to treat each sample alone here.

    That is sure only for a built layer, given the `rank` of its inputs. The layers
    inside it must each be asked too.
    """
    is_layer = isinstance(operation, keras.Layer)
    if not (is_layer and is_from_keras(operation) and runs_only_keras(operation)):
        return False
    regularizer = operation.activity_regularizer
    if regularizer is not None and type(regularizer) not in _BY_ELEMENT:
        return False
    if graph.is_plain_graph(operation):
        return True
    least = _LEAST_RANKS.get(_package_of(operation))
    # Indices need no axis but the batch's.
    least = 1 if isinstance(operation, keras.layers.Embedding) else least
    # These have so many axes of space or time, beside the batch and the channels.
    if least and (named := re.search(r"(\d)D", type(operation).__name__)):
        least = int(named[1]) + 2
    activations = (x for x in _activations(operation) if not isinstance(x, keras.Layer))
    return (
        least is not None
        and (rank is None or rank >= least)
        and not (_may_span(operation) or _moves_state(operation))
        and all(_package_of(function) == "activations" for function in activations)
        and _keeps_first_axis(getattr(operation, "equation", "a,b->a"), rank)
    )


def has_kept_apart(layer: keras.Layer, inputs: Any) -> bool:
    """`treats_samples_alone`, for a layer that has just been called on these inputs."""
    shapes = (x.shape for x in keras.tree.flatten(inputs) if hasattr(x, "shape"))
    return treats_samples_alone(layer, min(map(len, shapes), default=0))


def _package_of(value: Any) -> str:
    return str(value.__module__.rpartition(".")[0].rpartition(".")[2])


def _moves_state(layer: keras.Layer) -> bool:
    # A wrapper has weights of its own only to keep track of its layer's.
    is_tracking = isinstance(layer, keras.layers.Wrapper) and graph.own_variables(layer)
    return bool(
        is_tracking or is_stateful(layer) or layer.quantization_mode == "float8"
    )


def _keeps_first_axis(equation: str, rank: int | None) -> bool:
    """Whether an `einsum` of inputs and a kernel only passes the first axis on."""
    inputs, kernel, outputs = equation.replace("->", ",").split(",")
    if inputs.startswith("..."):
        has_room = rank is None or rank > len(inputs.removeprefix("..."))
        return has_room and outputs.startswith("...")
    return inputs[0] == outputs[0] and inputs[0] not in kernel
