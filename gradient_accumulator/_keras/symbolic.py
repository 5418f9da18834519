"""Lets a kind of `KerasTensor` go through a real call, in the place of a tensor."""

import copy
from collections.abc import Callable
from typing import Any

import keras

from gradient_accumulator._keras.guards import imported, private
from gradient_accumulator._keras.patching import Hook

_layers = imported("layers.layer")
_ops = imported("ops")


def on_stand_in(
    kind: type, handler: Callable[[keras.Operation, Any, Any], Any]
) -> list[Hook]:
    """Has `handler(operation, args, kwargs)` make each call that gets one of a `kind`.

    Keras would only work out the result's shape, and add the call to a layer's graph.
    """

    def has_one(*arguments: Any) -> bool:
        return any(isinstance(x, kind) for x in keras.tree.flatten(arguments))

    def call(original: Any, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        if has_one(args, kwargs):
            return handler(operation, args, kwargs)
        return original(operation, *args, **kwargs)

    def node(original: Any, **fields: Any) -> Any:
        return None if has_one(fields) else original(**fields)

    calls = (Hook(x, "symbolic_call", call) for x in (keras.Operation, keras.Layer))
    return [*calls, Hook(_layers, "Node", node)]


def instead_of_shape(kind: type, handler: Callable[[Any], Any]) -> list[Hook]:
    """Has `ops.shape` ask the handler, which may know sizes that only a run has."""

    def shape(original: Any, x: Any) -> Any:
        return handler(x) if isinstance(x, kind) else original(x)

    return [Hook(module, "shape", shape) for module in (keras.ops, _ops)]


def on_users_op(name: str, handler: Callable[..., Any]) -> Hook:
    """Sends `keras.ops.<name>` to `handler(original, ...)`, unless Keras calls it."""
    return Hook(keras.ops, name, handler)


def op_named(name: str) -> Any:
    """`keras.ops.<name>`, as Keras calls it."""
    return private(_ops, name)


def instead_of_transposing(product: Callable[[Any, Any], Any]) -> list[Hook]:
    """Has `product(x, y)` stand in for Keras's own `matmul(x, transpose(y))`."""
    sources: list[Any] = [None, None]

    def transpose(original: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(x, *args, **kwargs)
        if len(x.shape) == 2 and not (args or kwargs):
            sources[:] = result, x
        return result

    def matmul(original: Any, x1: Any, x2: Any) -> Any:
        is_transposed = x2 is sources[0]
        return (
            product(x1, _ops.convert_to_tensor(sources[1]))
            if is_transposed
            else original(x1, x2)
        )

    return [Hook(_ops, "transpose", transpose), Hook(_ops, "matmul", matmul)]


def entry_of(layer: keras.Layer) -> str:
    """The name of the method that computes the layer's outputs."""
    return "quantized_call" if layer.quantization_mode else "call"


def instead_of_call(layer: keras.Layer, handler: Callable[..., Any]) -> Hook:
    """Sends that method's calls to `handler(original, ...)`."""
    return Hook(layer, entry_of(layer), handler)


def no_activation(layer: keras.Layer) -> Hook:
    return Hook(layer, "activation", lambda _, x: x)


def settings_of(operation: keras.Operation) -> dict[str, Any]:
    """The arguments that a bare operation was made with."""
    pairs = vars(operation).items()
    return {key: x for key, x in pairs if not key.startswith("_") and key != "name"}


def with_settings(operation: keras.Operation, **settings: Any) -> keras.Operation:
    other = copy.copy(operation)
    vars(other).update(settings)
    return other
