"""Gradients from a tape."""

import contextlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record

from gradient_accumulator._backends.protocols import Gradients, Grads, Scalar
from gradient_accumulator._backends.tensorflow.devices import TfDevices
from gradient_accumulator._keras import Hook, optimizers
from gradient_accumulator._kernel import Tensor, Variable, sum_dtype

# That of the `compute` which is running.
_tape: ContextVar[Any] = ContextVar("tape")
# From this many columns on, Eigen's product on a CPU is up to four times as fast with
# the taller matrix on the left. oneDNN's takes the same time either way.
_DEEP = 128


class TfGradients(Gradients):
    rows_for_a_matrix = 2

    def compute(
        self, function: Scalar, variables: Sequence[Variable], inputs: list[Tensor]
    ) -> tuple[Any, Grads, Grads]:
        if not variables and not inputs:
            return function(inputs)[1], [], []
        with tf.GradientTape(watch_accessed_variables=bool(variables)) as tape:
            tape.watch(inputs)
            token = _tape.set(tape)
            try:
                value, extra = function(inputs)
            finally:
                _tape.reset(token)
        by_variable, by_input = tape.gradient(value, (list(variables), inputs))
        return extra, by_variable, [g if g is None else self.dense(g) for g in by_input]

    def apart(self, variables: Sequence[Variable]) -> Any:
        tape = _tape.get(None)
        return contextlib.nullcontext() if tape is None else tape.stop_recording()

    def on_gradient(self, value: Tensor, notify: Callable[[], None]) -> None:
        if isinstance(value, tf.Tensor) and record.should_record_backprop([value]):
            notify()

    def already_summed(self, optimizer: Any) -> list[Hook]:
        return optimizers.no_all_reduce(optimizer)

    def identity(self, variable: Variable) -> int:
        # Optimizers also take the `tf.Variable` inside, or one replica's copy of it.
        inner = variable.value if isinstance(variable, keras.Variable) else variable
        return id(tf.distribute.get_strategy().extended.value_container(inner))

    def project(self, values: Tensor, factors: Tensor) -> Tensor:
        if tf.config.list_logical_devices("GPU"):
            return super().project(values, factors)
        # This needs no array of all the products, and a CPU rounds it no further.
        return tf.tensordot(values, factors, [[-1], [0]])

    def times_transpose(self, left: Tensor, right: Tensor) -> Tensor:
        dtype = keras.backend.result_type(left.dtype, right.dtype)
        left, right = tf.cast(left, dtype), tf.cast(right, dtype)
        if (right.shape[-1] or 0) < _DEEP or TfDevices().has_own_memory():
            return tf.matmul(left, right, transpose_b=True)
        return tf.transpose(tf.matmul(right, left, transpose_b=True))

    def dense(self, gradient: Tensor) -> Tensor:
        return tf.convert_to_tensor(gradient)

    def squared_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        dtype = sum_dtype(*(gradient.dtype for gradient in gradients))
        # This gives half of the squared norm, with no array of all the squares.
        halves = [tf.nn.l2_loss(_distinct_rows(x, dtype)) for x in gradients]
        return 2 * tf.add_n([tf.zeros((), dtype), *halves])


def _distinct_rows(gradient: Tensor, dtype: str) -> Tensor:
    """The values of a gradient, with the repeated rows of a sparse one summed."""
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.cast(gradient, dtype)
    # Unlike `tf.unique`, sorting gives shapes that XLA can know in advance.
    ordered = tf.sort(gradient.indices)
    places = tf.searchsorted(ordered, gradient.indices)
    values = tf.cast(gradient.values, dtype)
    return tf.math.unsorted_segment_sum(values, places, tf.size(places))
