"""A custom gradient that is freed with the graph that uses it."""

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops

from gradient_accumulator._kernel import Tensor


def with_custom_gradient(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Returns `tf.custom_gradient(function)(*tensors)`.

    In a graph, TensorFlow would register the gradient for the life of the process, and
    so keep the graph, the model and its optimizer.
    """
    outputs = tf.custom_gradient(function)(*tensors)
    if not tf.inside_function():
        return outputs
    name = tf.nest.flatten(outputs)[0].op.get_attr("_gradient_op_type").decode()
    entry = ops.gradient_registry._registry[name]
    graph = tf.compat.v1.get_default_graph()
    # Any of the graphs around this one may be the last to be differentiated.
    while graph.building_function:
        setattr(graph, f"_{name}", entry["type"])
        graph = graph.outer_graph
    gradient = weakref.ref(entry["type"])
    entry["type"] = lambda *args: gradient()(*args)  # type: ignore[misc]
    return outputs
