"""Steps in on attention, where Keras leaves it to its backend."""

import functools
from collections.abc import Callable
from typing import Any

from gradient_accumulator._keras.guards import imported
from gradient_accumulator._keras.patching import Hook, arguments_of
from gradient_accumulator._kernel import Tensor

Arguments = dict[str, Any]
# Takes `function` and `arguments`, and stands in for `function(arguments)`.
Handler = Callable[[Callable[[Arguments], Tensor], Arguments], Tensor]

_backend = imported("backend")
# Keras 3.16 has moved this module one level down.
_nn = getattr(_backend, "ops", _backend).nn


def instead_of_attention(handler: Handler) -> Hook:
    """For `ops.dot_product_attention`, which `MultiHeadAttention` calls too."""
    return Hook(_nn, "dot_product_attention", functools.partial(_call, handler))


def attend(arguments: Arguments) -> Tensor:
    """Makes that call, under whichever hook is in place."""
    return _nn.dot_product_attention(**arguments)


def _call(handler: Handler, original: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    return handler(lambda x: original(**x), dict(arguments_of(original, args, kwargs)))
