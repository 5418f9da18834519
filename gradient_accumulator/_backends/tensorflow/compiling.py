"""Tracing a function into graphs, and calling those."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import keras
import numpy as np
import optree
import tensorflow as tf

from gradient_accumulator._backends import protocols
from gradient_accumulator._backends.protocols import Body, Branch, F, Function, T
from gradient_accumulator._backends.tensorflow.buffers import (
    NEVER_XLA,
    as_tensor,
    is_never_xla,
)
from gradient_accumulator._backends.tensorflow.inlining import inlining
from gradient_accumulator._backends.tensorflow.replicas import in_replica
from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._keras import call_with, calls, frames
from gradient_accumulator._kernel import Tensor


class _Graphs:
    """The traces of one function for one structure of arguments.

    The first has static shapes. Later ones forget the dimensions that were seen
    to vary, so their number is bounded by the arguments' ranks. Code that needs to know
    such a dimension, as by `x.shape[0]`, gets a trace for each shape instead.
    """

    def __init__(self, function: Function, structure: Any) -> None:
        self._function = function
        self._structure = structure
        self._traces: list[tuple[list[Any], Callable[[list[Tensor]], Any]]] = []
        self._last: tuple[Any, Any] = (None, None)
        self._needs_sizes = False

    def __call__(self, leaves: list[Any]) -> Any:
        leaves = [x if tf.is_tensor(x) else tf.constant(x) for x in leaves]
        try:
            key: Any = [(x._shape_tuple(), x._datatype_enum()) for x in leaves]
        except AttributeError:  # Sparse and ragged tensors have no such short cut.
            return self._find(leaves)(tf.nest.flatten(leaves, expand_composites=True))
        if key != self._last[0]:
            self._last = key, self._find(leaves)
        return self._last[1](leaves)

    def _find(self, leaves: list[Any]) -> Callable[[list[Tensor]], Any]:
        specs = [tf.type_spec_from_value(leaf) for leaf in leaves]
        for known, run in self._traces:
            if all(a.is_subtype_of(b) for a, b in zip(specs, known, strict=True)):
                return run
        if self._traces and not self._needs_sizes:
            pairs = zip(specs, self._traces[-1][0], strict=True)
            wider = [x.most_specific_common_supertype([old]) or x for x, old in pairs]
            try:
                hook = calls.on_function(tf, "vectorized_map", _unless_over_time)
                self._traces.append((wider, call_with([hook], self._trace, wider)))
                return self._traces[-1][1]
            except Exception:
                # An error that has another cause comes again below.
                self._needs_sizes = True
        self._traces.append((specs, self._trace(specs)))
        return self._traces[-1][1]

    def _trace(self, specs: list[Any]) -> Callable[[list[Tensor]], Any]:
        is_xla = self._function.mode == "XLA"

        def flat(*parts: Tensor) -> Any:
            setattr(tf.compat.v1.get_default_graph(), NEVER_XLA, not is_xla)
            leaves = tf.nest.pack_sequence_as(specs, parts, expand_composites=True)
            return _round(self._function, *self._structure.unflatten(leaves))

        signature = tf.nest.flatten(specs, expand_composites=True)
        if self._function.is_pure:
            # Pruning drops even the assertions that would keep the network alive.
            whole = tf.compat.v1.wrap_function(flat, signature)
            inputs = whole.graph.inputs[: len(signature)]
            traced = whole.prune(inputs, whole.graph.structured_outputs)
        else:
            function = tf.function(flat, autograph=False, jit_compile=is_xla)
            traced = function.get_concrete_function(*signature)
        captured = traced.captured_inputs
        # Calling `traced` itself would bind and check the arguments all over again.
        return lambda parts: traced._call_flat(parts, captured)


def _unless_over_time(_: str, vectorize: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Given an unknown number of steps, `TimeDistributed` runs the wrong number.

    It takes the batch's size for it, so each length needs a trace of its own.
    """
    callers = (call.get("self") for call in frames.running("call"))
    if isinstance(next(callers, None), keras.layers.TimeDistributed):
        raise ValueError("`TimeDistributed` must know its number of steps.")
    return vectorize(*args, **kwargs)


def _round(function: Function, arguments: Sequence[Any], shared: Any = ()) -> Any:
    """Runs one argument on each local replica."""

    def call(argument: Any) -> Any:
        # A trace of the user's would keep one run's hooks for ever, or miss them all.
        return call_with(inlining(), function.call, argument, *shared)

    return function.replicas.deal(call, arguments)


class TfCompiling(protocols.Compiling):
    has_unknown_sizes = True

    def compile(self, function: Function) -> protocols.Compiled:
        graphs: dict[Any, _Graphs] = {}

        def run_round(arguments: list[Any], shared: Any) -> Any:
            if function.mode == "eager":
                return _round(function, arguments, shared)
            leaves, structure = optree.tree_flatten((arguments, shared))
            if structure not in graphs:
                graphs[structure] = _Graphs(function, structure)
            return graphs[structure](leaves)

        def run(arguments: Sequence[Any], /, *shared: Any) -> list[Any]:
            size, tensors = function.replicas.local, optree.tree_map(as_tensor, shared)
            results = []
            for start in range(0, len(arguments), size):
                results += run_round(list(arguments[start : start + size]), tensors)
            return results

        return run

    def is_traced(self, mode: protocols.Mode) -> bool:
        return mode != "eager"

    def may_reorder(self, mode: protocols.Mode) -> bool:
        return mode == "graph"

    def trace(self, function: Function, arguments: Sequence[Any]) -> None:
        if function.mode == "eager":
            _round(function, arguments)
            return
        leaves, structure = optree.tree_flatten(list(arguments))

        def symbolic(*leaves: Tensor) -> None:
            _round(function, structure.unflatten(leaves))

        specs = [
            tf.TensorSpec(x.shape, x.dtype)
            if isinstance(x, Spec)
            else tf.type_spec_from_value(x)
            for x in leaves
        ]
        tf.function(symbolic, autograph=False).get_concrete_function(*specs)

    def concrete(self, value: Tensor) -> np.ndarray[Any, Any] | None:
        return super().concrete(value) if tf.executing_eagerly() else None

    def _traced_repeat(self, count: Tensor, size: Any, body: Body[T], carried: T) -> T:
        if is_never_xla():
            # Chunks of equal size take the same time, and leave nothing to fill up.
            size = -(-count // tf.maximum(-(-count // tf.maximum(size, 1)), 1))

        def run(start: Tensor, old: T) -> tuple[Tensor, T]:
            new = body(start, size, old)
            same = tf.nest.map_structure(
                lambda x, y: tf.ensure_shape(x, y.shape), new, old
            )
            return start + size, same

        # Rounds that ran side by side would each need their own memory.
        _, carried = tf.while_loop(
            lambda start, _: start < count, run, (0, carried), parallel_iterations=1
        )
        return carried

    def _traced_cond(self, holds: Tensor, then: Branch, otherwise: Branch) -> None:
        def branch(call: Callable[..., Any], *arguments: Any) -> Branch:
            def run() -> None:
                call(*arguments)

            return run

        if not in_replica():
            tf.cond(holds, branch(then), branch(otherwise))
            return

        # An update leaves the replica context, which it can't do from a branch. So
        # the condition goes outside, and each branch enters the replicas again.
        def merged(strategy: Any, holds: Any, *branches: Any) -> None:
            on_each = strategy.extended.call_for_each_replica
            tf.cond(
                strategy.experimental_local_results(holds)[0],
                *(branch(on_each, lambda run: run(), (one,)) for one in branches),
            )

        context = tf.distribute.get_replica_context()
        context.merge_call(self.verbatim(merged), (holds, then, otherwise))

    def outside_trace(self) -> Any:
        return tf.init_scope()

    def verbatim(self, function: F) -> F:
        return cast(F, tf.autograph.experimental.do_not_convert(function))
