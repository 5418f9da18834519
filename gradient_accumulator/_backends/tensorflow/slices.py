"""Slices under a tape: in a Python loop when eager, and in a graph loop when traced."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import custom_gradient, gradients_util
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from gradient_accumulator._backends import loops, slices
from gradient_accumulator._backends.slices import Backward, Body, Tensors, each, present
from gradient_accumulator._backends.tensorflow import convolution
from gradient_accumulator._backends.tensorflow.custom_gradients import (
    with_custom_gradient,
)
from gradient_accumulator._backends.tensorflow.inlining import inlining
from gradient_accumulator._keras import Hook, attributes, call_with, calls, random
from gradient_accumulator._keras.patching import arguments_of
from gradient_accumulator._keras.variables import stored
from gradient_accumulator._kernel import Tensor, Variable, is_float


class TfSlices(loops.TapedSlices):
    loop_cost = 4

    def starts_at_end(self) -> bool:
        return not tf.executing_eagerly()

    def first_reads(self) -> list[Hook]:
        if tf.executing_eagerly():
            # Eager operations pass by this hook, so `SecondPassCheck` finds a change.
            return []
        first_reads: dict[int, tuple[Any, Tensor]] = {}
        graph = tf.compat.v1.get_default_graph()

        def read(_: str, original: Any, variable: Any, *args: Any, **kw: Any) -> Tensor:
            if tf.executing_eagerly():
                return original(variable, *args, **kw)
            if id(variable) not in first_reads:
                # A tensor from inside the loop couldn't be used in the gradient's.
                with graph.as_default():
                    value = original(variable, *args, **kw)
                first_reads[id(variable)] = variable, value
            return first_reads[id(variable)][1]

        return [calls.on_function(BaseResourceVariable, "_read_variable_op", read)]

    def _loop(
        self, body: Body, rows: Tensors, shared: Tensors, size: int
    ) -> tuple[Tensors, Tensors]:
        if not tf.executing_eagerly():
            # To record a graph keeps no tensor. And `tape.jacobian` drops a custom
            # gradient as it vectorizes, so the loop's own must be there to take over.
            return _graph_loop(body, rows, shared, size)
        rows, shared = (each(tf.stop_gradient, xs) for xs in (rows, shared))
        return loops.host_loop(body, rows, shared, size, _add)

    def with_gradient(
        self, results: Tensors, inputs: Tensors, backward: Backward
    ) -> Tensors:
        sources, targets = _floats(inputs), _floats(results)
        if not sources or not targets:
            return results
        # TensorFlow hands a custom gradient zeros for a result that nothing used. Its
        # layers must get None, or they would decay, so each result reports its use.
        used: set[int] = set()

        def reporting(position: int, result: Tensor) -> Tensor:
            def report(gradient: Tensor) -> Tensor:
                used.add(position)
                return gradient

            return with_custom_gradient(lambda x: (tf.identity(x), report), result)

        def pull(*gradients: Tensor) -> Tensors:
            by_target = dict(zip(targets, gradients, strict=True))
            dense = [
                _like(result, by_target[i]) if i in used else None
                for i, result in enumerate(results)
            ]
            used.clear()
            input_gradients = backward(
                dense, [i in sources for i in range(len(inputs))], inputs
            )
            return [*(input_gradients[i] for i in sources), *(None for _ in targets)]

        def joined(*tensors: Tensor) -> Any:
            return [tf.identity(x) for x in tensors[len(sources) :]], pull

        made = with_custom_gradient(joined, *sources.values(), *targets.values())
        new = {i: reporting(i, x) for i, x in zip(targets, made, strict=True)}
        return [new.get(i, result) for i, result in enumerate(results)]

    def is_symbolic(self, tensor: Tensor) -> bool:
        return bool(tf.is_symbolic_tensor(tensor))

    def is_recorded(self, tensor: Tensor) -> bool:
        is_plain = isinstance(tensor, tf.Tensor) and is_float(tensor)
        return is_plain and bool(record.should_record_backprop([tensor]))

    def transformations(self, tensors: Sequence[Tensor]) -> Any:
        graph = tf.compat.v1.get_default_graph()
        # `vectorized_map` makes no graph of its own, and shows only by this name.
        maps = graph.get_name_scope().count("loop_body")
        return graph, maps, any(map(self.is_recorded, tensors))

    def can_host_drive(self, tensors: Sequence[Tensor]) -> bool:
        return bool(tf.executing_eagerly())

    def vjp(
        self,
        function: Callable[[Tensors], Tensors],
        inputs: Tensors,
        wanted: list[bool],
        gradients: Tensors,
    ) -> Tensors:
        positions = [i for i, is_wanted in enumerate(wanted) if is_wanted]
        # A tensor that comes twice would get its whole gradient in both places.
        inputs = [
            tf.identity(x) if wanted[i] and any(x is y for y in inputs[:i]) else x
            for i, x in enumerate(inputs)
        ]
        sources = [inputs[i] for i in positions]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            results = function(inputs)
            pairs = [
                (tf.convert_to_tensor(result), tf.cast(gradient, result.dtype))
                for result, gradient in zip(results, gradients, strict=True)
                if result is not None and gradient is not None
            ]
        if not pairs:
            return [None] * len(inputs)
        targets, upstream = map(list, zip(*pairs, strict=True))
        source_gradients = tape.gradient(targets, sources, upstream)
        return slices.placed(source_gradients, positions, len(inputs))

    def require(self, holds: Tensor, message: str) -> None:
        if tf.executing_eagerly():
            super().require(holds, message)
        else:
            tf.raw_ops.Assert(condition=holds, data=[tf.constant(message)])

    def on_sources(self, handler: Callable[[list[Any]], None]) -> list[Hook]:
        def note(_: str, original: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = arguments_of(original, args, kwargs)
            handler(tf.nest.flatten(arguments.get("sources", arguments.get("xs"))))
            return original(*args, **kwargs)

        return [
            calls.on_function(tf.GradientTape, "gradient", note),
            calls.on_function(gradients_util, "_GradientsHelper", note),
        ]

    def snapshot(self, value: Tensor, may_change: bool) -> Tensor:
        # A variable that is written later gets a new buffer, so this copies nothing.
        return tf.convert_to_tensor(value)

    def saved(self, variable: Variable, may_change: bool = True) -> Tensor | None:
        is_keras = isinstance(variable, keras.Variable)
        (inner,) = stored([variable]) if is_keras else (variable,)
        with tf.init_scope():
            # A variable that is made during a trace gets its value when that ends.
            is_ready = inner is not None and inner.is_initialized()
            return tf.stop_gradient(tf.convert_to_tensor(inner)) if is_ready else None

    def is_dense(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, tf.SparseTensor | tf.RaggedTensor)

    def inlining(self) -> list[Hook]:
        return inlining()

    def for_remat(self) -> list[Hook]:
        return convolution.hooks()

    def no_draws(
        self, notify: Callable[[], None] = lambda: None, slope: int = 0
    ) -> list[Hook]:
        def replace(name: str, draw: Any, *args: Any, **kwargs: Any) -> Tensor:
            notify()
            arguments = arguments_of(draw, args, kwargs)
            if arguments.get("maxval") is None:
                arguments["maxval"] = 1
            return random.stand_in(
                name, arguments | {"inputs": arguments.get("x")}, slope
            )

        names = ("normal", "truncated_normal", "uniform")
        hooks = [calls.on_function(tf.random, name, replace) for name in names]
        return [*hooks, calls.on_function(tf.nn, "dropout", replace)]

    def may_trace(self, tensors: Sequence[Tensor]) -> bool:
        return any(map(tf.is_symbolic_tensor, tensors))

    def on_custom_gradient(self, notify: Callable[[], None]) -> list[Hook]:
        # Besides a custom gradient, only a variable's read is recorded from Python.
        def note(_: str, original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            if name != "ReadVariableOp":
                notify()
            return original(name, *args, **kwargs)

        return [calls.on_function(record, "record_operation", note)]

    def refusing_hidden(self, run: Callable[[], Any], reads: dict[int, Any]) -> Any:
        def with_own_gradient(_: str, original: Any, *args: Any) -> Any:
            outside = dict(reads)
            reads.clear()
            result = original(*args)
            # In a slice they are tensors, of which such a gradient knows nothing.
            if any(variable.trainable for variable in reads.values()):
                raise slices.Unsliceable("reads weights inside a custom gradient")
            reads.update(outside)
            return result

        hooks = [
            # Each of TensorFlow's stateful random operations begins with this.
            calls.on_function(random_seed, "get_seed", slices.refuse_draw),
            calls.on_function(
                custom_gradient, "_eager_mode_decorator", with_own_gradient
            ),
        ]
        return call_with(hooks, run)

    def on_lasting_draw(self, notify: Callable[[], None]) -> list[Hook]:
        def note(_: str, get_seed: Any, *args: Any, **kwargs: Any) -> Any:
            notify()
            return get_seed(*args, **kwargs)

        return [calls.on_function(random_seed, "get_seed", note)]

    def is_tapped(self, layer: keras.Layer) -> bool:
        held = (x for x in attributes.tensors(layer) if isinstance(x, tf.Tensor))
        return any(record.should_record_backprop([x]) for x in held)

    def same_draws(self, run: Callable[[], Any]) -> Any:
        # `set_seed` can't be undone, so each draw is made by its stateless twin.
        numbers = itertools.count()

        def twin(name: str, draw: Any, *args: Any, **kwargs: Any) -> Tensor:
            arguments = inspect.signature(draw).bind(*args, **kwargs).arguments
            stateless = getattr(tf.random, f"stateless_{name}")
            return stateless(**{**arguments, "seed": [next(numbers), 0]})

        names = ("normal", "truncated_normal", "uniform", "categorical")
        return call_with([calls.on_function(tf.random, x, twin) for x in names], run)

    def own_variables(self, layer: keras.Layer) -> list[Any]:
        return [x for x in attributes.held(layer) if isinstance(x, tf.Variable)]

    def has_other_sources(self, run: Callable[[], Tensors], known: Tensors) -> bool:
        # Keras's variables have been replaced by tensors, which the tape won't list.
        with tf.GradientTape() as tape:
            run()
        return bool(tape.watched_variables())


def _floats(tensors: Tensors) -> dict[int, Tensor]:
    return {i: x for i, x in present(tensors) if is_float(x)}


def _like(result: Tensor, gradient: Tensor) -> Tensor:
    """A dense gradient, which has as much of a static shape as its result."""
    return tf.ensure_shape(tf.convert_to_tensor(gradient), result.shape)


def _add(total: Tensor | None, value: Tensor) -> Tensor:
    if total is None:
        return slices.widened(tf.convert_to_tensor(value))
    if isinstance(value, tf.IndexedSlices):
        rows = tf.cast(value.values, total.dtype)
        return tf.tensor_scatter_nd_add(total, value.indices[:, None], rows)
    return tf.raw_ops.AddV2(x=total, y=tf.cast(value, total.dtype))


def _graph_loop(
    body: Body, rows: Tensors, shared: Tensors, size: int
) -> tuple[Tensors, Tensors]:
    """The last slice, which may be short, runs first and shows what the loop carries.

    All the others have one static size, as XLA demands.
    """
    count = slices.count_of(rows)
    rows = each(lambda x: _with_rows(x, count), rows)
    known = tf.get_static_value(count)
    rest = (tf.maximum(count - 1, 0) if known is None else known - 1) // size * size
    last, totals = body(each(lambda x: x[rest:], rows), shared)

    def with_room(part: Tensor) -> Tensor:
        part = tf.convert_to_tensor(part)
        shape = tf.concat([[rest], tf.shape(part)[1:]], 0)
        whole = tf.concat([tf.zeros(shape, part.dtype), part], 0)
        return tf.ensure_shape(whole, [known, *part.shape[1:]])

    first = each(with_room, last), each(lambda x: _add(None, x), totals)

    def step(start: Tensor, *carried: Tensor) -> list[Tensor]:
        joined, summed = _refilled(first, carried)
        indices = tf.ensure_shape(start + tf.range(size), [size])
        part, values = body(each(lambda x: tf.gather(x, indices), rows), shared)

        def write(whole: Tensor, new: Tensor) -> Tensor:
            new = tf.convert_to_tensor(new)
            return tf.tensor_scatter_nd_update(whole, indices[:, None], new)

        after = present([*each(write, joined, part), *each(_add, summed, values)])
        pairs = zip(after, carried, strict=True)
        return [start + size, *(tf.ensure_shape(x, old.shape) for (_, x), old in pairs)]

    carried = [x for _, x in present([*first[0], *first[1]])]
    if not carried:
        return first
    # By default, TensorFlow would run ten slices at once.
    _, *carried = tf.while_loop(
        lambda start, *_: start < tf.cast(rest, "int32"),
        step,
        [0, *carried],
        parallel_iterations=1,
        # XLA needs this bound wherever a tape has recorded the loop.
        maximum_iterations=tf.cast(rest // size, "int32"),
    )
    return _refilled(first, carried)


def _with_rows(tensor: Tensor, count: Any) -> Tensor:
    """The tensor, once its first axis is known to be the batch's."""
    if tensor.shape[0] is not None and isinstance(count, int):
        return tensor
    message = (
        "A sliced layer got tensors whose first axes differ in size, and the trace "
        "can't know that. Give the one that isn't the batch a fixed size."
    )
    check = tf.debugging.assert_equal(tf.shape(tensor)[0], count, message)
    with tf.control_dependencies([check]):
        # XLA drops assertions, but refuses to compile a reshape that doesn't fit.
        shape = tf.concat([[count], tf.shape(tensor)[1:]], 0)
        whole = tf.reshape(tensor, shape, "first_axes_of_a_sliced_layer_must_agree")
    return tf.ensure_shape(whole, tensor.shape)


def _refilled(like: tuple[Tensors, Tensors], values: Any) -> tuple[Tensors, Tensors]:
    remaining = iter(values)
    return each(lambda _: next(remaining), like[0]), each(
        lambda _: next(remaining), like[1]
    )
