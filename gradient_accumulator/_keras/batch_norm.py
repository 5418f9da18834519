"""Takes Keras's batch norm apart: normalizing, and moving the statistics."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops
from keras.layers import BatchNormalization as BatchNorm

from gradient_accumulator._keras import frames, patching
from gradient_accumulator._keras.guards import changed, imported, private, set_private
from gradient_accumulator._keras.patching import Hook
from gradient_accumulator._keras.variables import Sandbox, get_global
from gradient_accumulator._kernel import Tensor, Variable

NormHandler = Callable[[BatchNorm, Tensor, Any], Tensor]
# Whether Keras is only inferring shapes.
is_symbolic = imported("backend.common.symbolic_scope:in_symbolic_scope")
is_hooked = functools.partial(patching.is_hooked, BatchNorm, "call")


def on_training_call(
    handler: NormHandler,
    ignores_moments: bool = False,
    otherwise: NormHandler | None = None,
) -> Hook:
    """Has `handler(layer, inputs, mask)` stand in for each call in training mode.

    A subclass with moments of its own is left alone, unless the handler ignores them.
    It then counts as any other layer that mixes samples. `otherwise` gets the calls
    that aren't in training mode.
    """
    stock = private(BatchNorm, "_moments")

    def call(
        original: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None
    ) -> Tensor:
        is_known = ignores_moments or private(type(layer), "_moments") is stock
        if training and layer.trainable and is_known and not is_symbolic():
            return handler(layer, inputs, mask)
        if otherwise and not training:
            return otherwise(layer, inputs, mask)
        return original(layer, inputs, training, mask)

    return Hook(BatchNorm, "call", call)


def as_stock(cls: type) -> Hook:
    """Has a subclass of batch norm run Keras's own `call`."""
    return Hook(cls, "call", lambda _, *args, **kwargs: BatchNorm.call(*args, **kwargs))


def stock_call(layer: BatchNorm, inputs: Tensor, mask: Any, training: bool) -> Tensor:
    return patching.original(BatchNorm, "call")(layer, inputs, training, mask)


def normalize(
    layer: BatchNorm, inputs: Tensor, mask: Any, mean: Tensor, variance: Tensor
) -> Tensor:
    """The layer's output in training, had the batch these moments. Moves nothing."""
    with Sandbox():
        return _train(layer, inputs, mask, mean, variance)


def normalize_as_in_inference(
    layer: BatchNorm, inputs: Tensor, mask: Any, mean: Tensor, variance: Tensor
) -> Tensor:
    """Gives what `normalize` does, without working out new statistics to drop."""
    if layer.renorm:
        return normalize(layer, inputs, mask, mean, variance)
    with Sandbox([(layer.moving_mean, mean), (layer.moving_variance, variance)]):
        return stock_call(layer, inputs, mask, training=False)


def advance(layer: BatchNorm, mean: Tensor, variance: Tensor) -> None:
    """Moves the statistics as one batch with these moments would."""
    shape = [1] * (layer.input_spec.ndim or layer.input_spec.min_ndim)
    shape[layer.axis] = mean.shape[0]
    _train(layer, ops.zeros(shape, mean.dtype), None, mean, variance)


def _train(layer: BatchNorm, inputs: Tensor, mask: Any, *moments: Tensor) -> Tensor:
    with_moments = Hook(layer, "_moments", lambda *_, **__: moments, must_run=True)
    return patching.call_with([with_moments], stock_call, layer, inputs, mask, True)


def reduce_for(layer: BatchNorm, rank: int) -> None:
    """Readies a built layer for inputs of this rank."""
    axes = tuple(axis for axis in range(rank) if axis != layer.axis % rank)
    set_private(layer, "_reduction_axes", axes)


def count_call(layer: keras.Layer) -> int:
    """Counts a call, and returns how many came before it in this forward pass."""
    # Keras makes one such object for each outermost call of a layer.
    context = get_global("current_call_ctx")
    if context is None:
        if any(call.get("self") is layer for call in frames.running("__call__")):
            raise changed("`current_call_ctx` is gone")
        return 0
    calls = vars(context).setdefault("calls_by_layer", {})
    calls[id(layer)] = calls.get(id(layer), -1) + 1
    return int(calls[id(layer)])


def moving_statistics(layer: BatchNorm) -> list[Variable]:
    """The moving mean and variance, and those of batch renormalization."""
    return list(private(layer, "_non_trainable_variables"))
