"""The replicas of a `tf.distribute` strategy."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import optree
import tensorflow as tf

from gradient_accumulator._backends.protocols import ReplicaGroup, Replicas
from gradient_accumulator._keras import optimizers
from gradient_accumulator._keras.patching import Hook
from gradient_accumulator._kernel import Tensor

_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


class _StrategyGroup(ReplicaGroup):
    def __init__(self, strategy: Any) -> None:
        if not isinstance(strategy, _STRATEGIES):
            raise ValueError(
                f"`{type(strategy).__name__}` is not supported. Use one of: "
                f"{', '.join(known.__name__ for known in _STRATEGIES)}."
            )
        self.strategy = strategy
        self.total = strategy.num_replicas_in_sync
        self.local = len(strategy.extended.worker_devices)
        self.workers = self.total // self.local
        if self.workers > 1:
            ids = self._per_replica(lambda replica: replica)
            first = strategy.experimental_local_results(ids)[0]
            self.worker_index = int(first) // self.local

    def _per_replica(self, function: Callable[[int], Any]) -> Any:
        """A value for each local replica, from its number among all replicas."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: function(context.replica_id_in_sync_group)
        )

    def scope(self) -> Any:
        if tf.distribute.has_strategy():
            return contextlib.nullcontext()
        return self.strategy.scope()

    def run(self, function: Callable[[], None]) -> None:
        if in_replica():
            function()
        else:
            self.strategy.run(
                tf.autograph.experimental.do_not_convert(lambda: function())
            )

    def check_inside(self) -> None:
        if self.total > 1 and not in_replica():
            raise ValueError(
                f"This optimizer was made under a `{type(self.strategy).__name__}`, "
                "so call `apply` inside `strategy.run`."
            )

    def deal(self, function: Callable[[Any], Any], arguments: Sequence[Any]) -> Any:
        results = [None] * self.local
        # Each replica has a thread of its own, which must see the caller's hooks.
        context = contextvars.copy_context()

        # It takes an index, because `run` would rebuild a structure that it is given.
        def call(index: int) -> None:
            results[index] = context.copy().run(function, arguments[index])

        indices = self._per_replica(lambda replica: replica % self.local)
        self.strategy.run(
            tf.autograph.experimental.do_not_convert(call), args=(indices,)
        )
        return results

    def shares(self, batch: Any) -> list[Any]:
        def share(leaf: Any, index: int) -> Any:
            if isinstance(leaf, tf.distribute.DistributedValues):
                return self.strategy.experimental_local_results(leaf)[index]
            return leaf

        leaves = optree.tree_leaves(batch)
        if not any(isinstance(x, tf.distribute.DistributedValues) for x in leaves):
            return [batch]
        return [
            optree.tree_map(functools.partial(share, index=index), batch)
            for index in range(self.local)
        ]

    def gather(self, values: Tensor) -> Tensor:
        if self.workers == 1:
            return values
        values = tf.convert_to_tensor(values)
        if values.dtype == tf.bool:
            return tf.cast(self.gather(tf.cast(values, tf.int32)), tf.bool)
        # Of each worker's replicas, only the first contributes.
        parts = self._per_replica(lambda i: values[:0] if i % self.local else values)
        return self.strategy.gather(parts, axis=0)


class TfReplicas(Replicas):
    def group(self, model: keras.Model | None = None) -> ReplicaGroup:
        strategy = (
            tf.distribute.get_strategy() if model is None else model.distribute_strategy
        )
        is_default = type(strategy).__name__.startswith("_Default")
        return ReplicaGroup() if is_default else _StrategyGroup(strategy)

    def all_sum(self, values: list[Tensor]) -> list[Tensor]:
        if not in_replica():
            return values
        # A variable's read names no device, which a worker with one replica needs.
        placed = [tf.identity(value) for value in values]
        return list(tf.distribute.get_replica_context().all_reduce("SUM", placed))

    def index(self) -> Tensor:
        return tf.distribute.get_replica_context().replica_id_in_sync_group

    def already_summed(self, optimizer: Any) -> list[Hook]:
        return optimizers.no_all_reduce(optimizers.stack(optimizer))


def in_replica() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
