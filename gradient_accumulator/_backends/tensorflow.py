"""TensorFlow: tapes, in-place adds and conditional updates."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import keras
import numpy as np
import optree
import tensorflow as tf

from gradient_accumulator import _kernel
from gradient_accumulator._backends import base
from gradient_accumulator._backends.internals.loop import WindowedLoop
from gradient_accumulator._backends.internals.patching import replaced
from gradient_accumulator._backends.tensorflow_graphs import CompiledGraph, as_tensor
from gradient_accumulator._backends.tensorflow_products import kernels_on_the_left
from gradient_accumulator._backends.tensorflow_replicas import (
    in_replica,
    replicas_of,
)
from gradient_accumulator._kernel import Tensor, Variable

_STATE = "accumulation_state"
_SCATTERED = "_was_scattered_into"


class _Loop(WindowedLoop):
    def _maybe_symbolic_build(
        self, iterator: Any = None, data_batch: Any = None
    ) -> None:
        # Keras averages the replicas' shares to get a batch, which fails when they
        # are uneven. The engine builds from the first micro-batch instead.
        if iterator is not None and not self._regroup(iterator):
            super()._maybe_symbolic_build(iterator, data_batch)

    @staticmethod
    def _prepare(batch: Any) -> Any:
        def leaf(value: Any) -> Any:
            if isinstance(value, tf.experimental.Optional):
                return None
            is_ready = isinstance(value, tf.distribute.DistributedValues)
            return value if is_ready else as_tensor(value)

        return optree.tree_map(leaf, batch)

    # A tracked attribute would land in the `__dict__` that the original shares.
    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> Any:
        children = super()._trackable_children(save_type, **kwargs)
        own = self._lookup_dependency(_STATE) if save_type == "checkpoint" else None
        return {**children, _STATE: own} if own else children

    def _lookup_dependency(self, name: str, *args: Any) -> Any:
        if name != _STATE:
            return super()._lookup_dependency(name, *args)
        state = self.accumulation_state
        # TensorFlow asks more than once, and expects the same object.
        return state and state.__dict__.setdefault("trackable", _Checkpointed(state))


class _Checkpointed(tf.__internal__.tracking.Trackable):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self._state = state

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        with tf.init_scope():
            return {"state": tf.constant(self._state.to_bytes())}

    def _restore_from_tensors(self, tensors: dict[str, Tensor]) -> None:
        self._state.from_bytes(tensors["state"].numpy())


class _TensorFlow(base.Backend):
    compiled = CompiledGraph
    loop = _Loop

    def gradients(
        self,
        objective: base.Objective,
        variables: Sequence[Variable],
        inputs: list[Tensor],
    ) -> tuple[Any, base.Gradients, base.Gradients]:
        if not variables and not inputs:
            return objective(inputs)[1], [], []
        with tf.GradientTape(watch_accessed_variables=bool(variables)) as tape:
            tape.watch(inputs)
            value, extra = objective(inputs)
        with kernels_on_the_left():
            by_variable, by_input = tape.gradient(value, (list(variables), inputs))
        dense = [None if g is None else tf.convert_to_tensor(g) for g in by_input]
        return extra, by_variable, dense

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)

    def replicas(self, owner: Any) -> base.Replicas:
        return replicas_of(owner)

    def build(self, model: keras.Model, batch: Any) -> None:
        """Nothing: on TensorFlow, the first trace builds."""

    def all_sum(self, values: list[Tensor]) -> list[Tensor]:
        if not in_replica():
            return values
        # A variable's read names no device, which a worker with one replica needs.
        placed = [tf.identity(value) for value in values]
        return list(tf.distribute.get_replica_context().all_reduce("SUM", placed))

    def replica_index(self) -> Tensor:
        return tf.distribute.get_replica_context().replica_id_in_sync_group

    def add_weighted(
        self,
        totals: Sequence[Variable],
        values: Sequence[Tensor],
        weight: Tensor,
        may_be_zero: bool,
    ) -> None:
        for total, value in zip(totals, values, strict=True):
            # Through the handle, as a replica-local variable refuses to scatter.
            handle, dtype = total.value.handle, total.value.dtype
            if isinstance(value, tf.IndexedSlices):
                if not tf.distribute.has_strategy():
                    vars(total)[_SCATTERED] = True
                tf.raw_ops.ResourceScatterAdd(
                    resource=handle,
                    indices=value.indices,
                    updates=_kernel.weighted(value.values, weight, dtype),
                )
            elif may_be_zero:
                addend = _kernel.weighted(value, weight, dtype)
                tf.raw_ops.AssignAddVariableOp(resource=handle, value=addend)
            else:
                # Multiplies and adds in one pass, with no temporary.
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=handle,
                    alpha=-keras.ops.cast(weight, dtype),
                    delta=tf.cast(value, dtype),
                )

    def clear(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            if _SCATTERED not in vars(variable):
                super().clear([variable])
            else:
                # After a scatter, TensorFlow copies whatever a variable is assigned.
                tf.raw_ops.ResourceScatterUpdate(
                    resource=variable.value.handle,
                    indices=tf.range(variable.shape[0]),
                    updates=tf.zeros((), variable.dtype),
                )

    def dense(self, gradient: Tensor) -> Tensor:
        return tf.convert_to_tensor(gradient)

    def concrete(self, value: Tensor) -> np.ndarray[Any, Any] | None:
        return super().concrete(value) if tf.executing_eagerly() else None

    def traced_cond(
        self, holds: Tensor, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        def branch(call: Callable[..., Any], *arguments: Any) -> Callable[[], None]:
            def run() -> None:
                call(*arguments)

            return run

        if not in_replica():
            tf.cond(holds, branch(then), branch(otherwise))
            return

        # An update leaves the replica context, which it can't do from a branch.
        def merged(strategy: Any, holds: Any, *branches: Any) -> None:
            on_each = strategy.extended.call_for_each_replica
            tf.cond(
                strategy.experimental_local_results(holds)[0],
                *(branch(on_each, lambda run: run(), (one,)) for one in branches),
            )

        context = tf.distribute.get_replica_context()
        context.merge_call(self.verbatim(merged), (holds, then, otherwise))

    def require(self, holds: Tensor, message: str) -> None:
        tf.debugging.Assert(holds, [message])

    @contextlib.contextmanager
    def already_summed(self, optimizers: Iterable[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in optimizers:
                name = "_all_reduce_sum_gradients"
                stack.enter_context(replaced(optimizer, name, lambda _: list))
            yield

    def keep(self, value: Tensor) -> Tensor:
        return tf.nest.map_structure(
            lambda part: tf.raw_ops.DeepCopy(x=part), value, expand_composites=True
        )

    def split(self, value: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        if isinstance(value, tf.RaggedTensor):
            return super().split(value, sizes)
        if not isinstance(value, tf.SparseTensor):
            return list(tf.split(value, list(sizes)))
        rest = list(value.shape[1:])
        return [
            tf.sparse.slice(value, [end - size] + [0] * len(rest), [size, *rest])
            for size, end in zip(sizes, np.cumsum(sizes), strict=True)
        ]

    @contextlib.contextmanager
    def without_tf32(self) -> Iterator[None]:
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)

    def outside_trace(self) -> Any:
        return tf.init_scope()

    def verbatim(self, function: base.F) -> base.F:
        return cast(base.F, tf.autograph.experimental.do_not_convert(function))

    def checkpoint(self, owner: Any, name: str, state: Any) -> None:
        owner._track_trackable(_Checkpointed(state), name, overwrite=True)


BACKEND = _TensorFlow()
