"""TensorFlow's device scopes, which belong to a thread, and TensorFloat-32."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.eager import context

from gradient_accumulator._backends.devices import Context, Devices


class TfDevices(Devices):
    memory_errors = (tf.errors.ResourceExhaustedError,)
    general_errors = (tf.errors.InternalError, tf.errors.UnknownError)

    # No public call gives a GPU's size, so `free_memory` stays unknown.

    def has_own_memory(self) -> bool:
        # A Mac's GPU shares the host's memory.
        if sys.platform == "darwin":
            return False
        # This leaves any trace, but stays in its device scope.
        with tf.init_scope():
            return "CPU:" not in tf.identity(0.0).backing_device

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        # The same switch stops a TPU's bfloat16 passes.
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)

    def _framework_scopes(self) -> list[Callable[[], Context]]:
        names = [context.context().device_name]
        if not tf.executing_eagerly():
            # A scope that was opened inside the trace is known only to the graph.
            names.append(tf.no_op().device)
        return [functools.partial(tf.device, name) for name in names if name]
