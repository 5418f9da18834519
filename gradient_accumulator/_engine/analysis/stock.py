"""What is known of Keras's own layers, losses and metrics, without running them."""

from typing import Any

import keras

from gradient_accumulator._backends import backend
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


# Those of Keras's layers that may look beyond their own sample.
_MAY_MIX = (
    *(keras.layers.MixUp, keras.layers.CutMix, keras.layers.SpectralNormalization),
    # By default, it pads each text to the longest of its batch.
    keras.layers.TextVectorization,
)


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


def is_known_to_couple(loss: keras.Loss, rank: int | None = None) -> bool:
    """Whether this is one of Keras's losses, set to reduce over the batch axis."""
    function = function_of(loss)
    function = getattr(function, "func", function)
    if function in (keras.losses.dice, keras.losses.tversky):
        axis = option_of(loss, "axis")
        axes = keras.tree.flatten(axis)
        return axis is None or 0 in axes or (rank is not None and -rank in axes)
    return function is keras.losses.circle


def is_stock(loss: keras.Loss) -> bool:
    function = function_of(loss)
    return is_from_keras(loss) and (function is None or is_from_keras(function))


def is_stock_metric(metric: keras.Metric) -> bool:
    """Whether it is Keras's own, and is known to get a value for each sample."""
    function = function_of_metric(metric)
    coupling = keras.losses.dice, keras.losses.tversky, keras.losses.circle
    is_scalar = isinstance(function, keras.Loss) or function in coupling
    is_known = function is None or (is_from_keras(function) and not is_scalar)
    return is_from_keras(metric) and is_known


def is_from_keras(value: Any) -> bool:
    module = str(getattr(value, "__module__", ""))
    # A backend's objects wrap the user's code, as `ops.custom_gradient` does.
    return module.startswith("keras.") and not module.startswith("keras.src.backend.")


def runs_only_keras(layer: keras.Layer) -> bool:
    """Whether the layer's own `call` has no code of the user's in it."""
    names = ("activity_regularizer", "activation", "recurrent_activation")
    functions = filter(callable, (getattr(layer, name, None) for name in names))
    is_stock = all(map(is_from_keras, (layer.call, *functions)))
    return is_stock and not isinstance(layer, _WRAPPERS)


def is_light(layer: keras.Layer) -> bool:
    """Whether its own code needs about as much memory as its inputs and outputs."""
    return runs_only_keras(layer) and not isinstance(layer, _HEAVY)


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


def treats_samples_alone(operation: Any, rank: int | None = None) -> bool:
    """Whether Keras's own code is known to treat each sample alone here.

    Given the `rank` of its inputs, this is stricter. With only two axes, or with one
    counted from the last, a layer may work along the batch. So may a regularizer, or
    an equation.
    """
    if not isinstance(operation, keras.Layer) or isinstance(operation, _MAY_MIX):
        return False
    axes = keras.tree.flatten([getattr(operation, x, None) for x in ("axis", "axes")])
    if rank is not None and (
        rank < 3
        or -rank in axes
        or operation.activity_regularizer
        or isinstance(operation, keras.layers.EinsumDense)
    ):
        return False
    return (
        is_from_keras(operation)
        and runs_only_keras(operation)
        and operation.quantization_mode != "float8"
        and not any(axis == 0 for axis in axes)
        and not getattr(operation, "stateful", False)
        and getattr(operation, "batch_shape", [None])[0] is None
    )
