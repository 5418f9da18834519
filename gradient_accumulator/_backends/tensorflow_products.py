"""TensorFlow: a quicker way back through a large kernel, for a few rows on a CPU.

A gradient goes back as `cotangent @ kernel.T`. Without oneDNN, TensorFlow copies
its right operand before it multiplies, and is slow at that when it is transposed.
A large batch hides the cost; a micro-batch pays it every time.
"""

import contextlib
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_math_ops

from gradient_accumulator._backends.internals.patching import intercepted
from gradient_accumulator._kernel import Tensor

# Outside these bounds the exchange gains nothing, or loses.
_ROWS = range(2, 65)
_SHORTEST_SIDE = 512


def kernels_on_the_left() -> contextlib.AbstractContextManager[None]:
    """A context in which a thin `a @ b.T` is computed as `(b @ a.T).T`."""
    is_for_xla = tf.__internal__.get_enclosing_xla_context() is not None
    if is_for_xla or tf.config.get_visible_devices("GPU"):
        return contextlib.nullcontext()
    return intercepted(gen_math_ops, "mat_mul", _product)


def _product(original: Any, a: Tensor, b: Tensor, *args: Any, **options: Any) -> Tensor:
    is_backward = options.get("transpose_b") and not options.get("transpose_a")
    if is_backward and not args and _is_thin(a, b):
        return tf.transpose(original(b, a, **options))
    return original(a, b, *args, **options)


def _is_thin(a: Tensor, b: Tensor) -> bool:
    is_known = a.shape.is_fully_defined() and b.shape.is_fully_defined()
    return bool(is_known and a.shape[0] in _ROWS and min(b.shape) >= _SHORTEST_SIDE)
