"""Runs the Python code of a `tf.function`, and neither uses nor leaves a trace."""

import types
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx

from gradient_accumulator._keras import Hook, calls

_CompiledFunction = type(tf.function(lambda: None))


def inlining() -> list[Hook]:
    return [calls.on_callable(_CompiledFunction, _inline)]


def _inline(compiled: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    _, python = tf.__internal__.decorator.unwrap(function.python_function)
    if str(getattr(python, "__module__", "")).startswith(("tensorflow.", "keras.")):
        return compiled(function, *args, **kwargs)
    # A compiled method is bound to a stand-in, which refers weakly to its object.
    owner: Any = getattr(python, "__self__", None)
    if hasattr(owner, "weakrefself_target__"):
        python = types.MethodType(python.__func__, owner.target)
    if signature := function.input_signature:
        args = (*map(_as_given, args, signature), *args[len(signature) :])
    if not tf.executing_eagerly():
        # As `tf.function` would, this turns Python's `if` and `for` into graph code.
        enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
        python = tf.__internal__.autograph.tf_convert(python, enabled)
    return python(*args, **kwargs)


def _as_given(argument: Any, spec: Any) -> Any:
    """An argument as the function would get it, given its `input_signature`."""
    is_raw = isinstance(spec, tf.TensorSpec) and not tf.is_tensor(argument)
    return tf.convert_to_tensor(argument, spec.dtype) if is_raw else argument
