"""Has a window's gradient overflow float16 where the large batch's would.

A layer that computes in float16 gives its weights' gradients in that dtype. The sums
here are wider, so a loss scaler would otherwise keep a scale that the large batch
lowers, and make an update that it skips.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._keras import graph
from gradient_accumulator._keras.optimizers import loss_scaler
from gradient_accumulator._keras.variables import is_autocast
from gradient_accumulator._kernel import Variable

# From here on, a number rounds to infinity in float16.
_TOO_LARGE = 65520.0


def as_in_float16(
    model: keras.Model, optimizer: Any, gradients: Grads, variables: Sequence[Variable]
) -> Grads:
    """The gradients, of which one is infinite if any is too large for its layer."""
    if not loss_scaler(optimizer):
        return gradients
    identity = backend.gradients.identity
    layers = (x for x in graph.all_layers(model) if x.compute_dtype == "float16")
    cast = {
        identity(v) for x in layers for v in graph.own_variables(x) if is_autocast(v)
    }
    pairs = enumerate(zip(gradients, variables, strict=True))
    chosen = {i: g for i, (g, v) in pairs if g is not None and identity(v) in cast}
    if not chosen:
        return gradients
    peaks = [ops.maximum(ops.max(g), -ops.min(g)) for g in chosen.values()]
    peak = ops.max(ops.stack([ops.cast(x, "float32") for x in peaks]))
    smallest = min(chosen, key=lambda i: math.prod(variables[i].shape))
    excess = ops.where(peak < _TOO_LARGE, 0.0, float("inf"))
    changed = chosen[smallest] + ops.cast(excess, chosen[smallest].dtype)
    return [changed if i == smallest else g for i, g in enumerate(gradients)]
