"""The replicas of a `tf.distribute` strategy."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import optree
import tensorflow as tf

from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._kernel import Tensor

_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)
_verbatim = tf.autograph.experimental.do_not_convert


class TfReplicas(Replicas):
    can_synchronize = True

    def __init__(self, model: keras.Model | None = None) -> None:
        current = tf.distribute.get_strategy()
        self.strategy = strategy = (
            current if model is None else model.distribute_strategy
        )
        self._is_default = type(strategy).__name__.startswith("_Default")
        if self._is_default:
            return
        if not isinstance(strategy, _STRATEGIES):
            raise ValueError(
                f"`{type(strategy).__name__}` is not supported. Use one of: "
                f"{', '.join(known.__name__ for known in _STRATEGIES)}."
            )
        self.total = self.loss_divisor = strategy.num_replicas_in_sync
        self.local = len(strategy.extended.worker_devices)
        self.workers = self.total // self.local

    @staticmethod
    def is_one_of_several() -> bool:
        return bool(tf.distribute.get_strategy().num_replicas_in_sync > 1)

    def _per_replica(self, function: Callable[[int], Any]) -> Any:
        """A value for each local replica, from its number among all replicas."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: function(context.replica_id_in_sync_group)
        )

    def worker_index(self) -> int:
        numbers = self.strategy.experimental_local_results(self._per_replica(int))
        return int(numbers[0]) // self.local

    def scope(self) -> Any:
        is_in_force = self._is_default or tf.distribute.has_strategy()
        return contextlib.nullcontext() if is_in_force else self.strategy.scope()

    def run(self, function: Callable[[], None]) -> None:
        if self._is_default or in_replica():
            function()
        else:
            self.strategy.run(_verbatim(lambda: function()))

    def check_inside(self) -> None:
        if self.total > 1 and not in_replica():
            raise ValueError(
                f"This optimizer was made under a `{type(self.strategy).__name__}`, "
                "so call `apply` inside `strategy.run`."
            )

    def deal(self, function: Callable[[Any], Any], arguments: Sequence[Any]) -> Any:
        if self._is_default:
            return super().deal(function, arguments)
        results, errors = [None] * self.local, list[BaseException]()
        # Each replica has a thread of its own, which must see the caller's hooks.
        context = contextvars.copy_context()

        # It takes an index, because `run` would rebuild a structure that it is given.
        def call(index: int) -> None:
            try:
                results[index] = context.copy().run(function, arguments[index])
            except BaseException as error:
                errors.append(error)
                # A replica's thread hands on only an `Exception`.
                raise RuntimeError("A replica has stopped.") from None

        indices = self._per_replica(lambda replica: replica % self.local)
        try:
            self.strategy.run(_verbatim(call), args=(indices,))
        except Exception:
            if not errors:
                raise
        if errors:
            raise errors[0]
        return results

    def shares(self, batch: Any) -> list[Any]:
        def share(index: int, leaf: Any) -> Any:
            parts = self.strategy.experimental_local_results
            return parts(leaf)[index] if is_distributed(leaf) else leaf

        if self._is_default or not any(map(is_distributed, optree.tree_leaves(batch))):
            return [batch]
        return [
            optree.tree_map(functools.partial(share, i), batch)
            for i in range(self.local)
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

    @staticmethod
    def all_sum(values: list[Tensor]) -> list[Tensor]:
        if not in_replica():
            return values
        # A variable's read names no device, which a worker with one replica needs.
        placed = [tf.identity(value) for value in values]
        return list(tf.distribute.get_replica_context().all_reduce("SUM", placed))

    def index(self) -> Tensor:
        return tf.distribute.get_replica_context().replica_id_in_sync_group


def is_distributed(value: Any) -> bool:
    return isinstance(value, tf.distribute.DistributedValues)


def in_replica() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
