"""The devices of a `keras.distribution`, seen as one replica or as one replica each."""

import contextvars
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import keras
import numpy as np
import optree
from jax.experimental import multihost_utils

from gradient_accumulator._backends.processes import Processes
from gradient_accumulator._backends.protocols import Bytes
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._keras.saving import prepare_to_save_alone
from gradient_accumulator._keras.variables import layout_of, stored
from gradient_accumulator._kernel import Tensor, Variable


class Place(NamedTuple):
    """Where the code that is being traced will run."""

    index: Tensor
    # The mesh's axes, or None if it lacks some of the replicas.
    axes: tuple[str, ...] | None


place: contextvars.ContextVar[Place | None] = contextvars.ContextVar("place")


class NeedsAllReplicas(BaseException):
    """Ends a trace that is for too few devices. Keras would rewrap an `Exception`."""


class JaxReplicas(Replicas):
    """One program runs on all devices, and jax sums over them wherever it must."""

    def __init__(self, model: keras.Model | None = None) -> None:
        self._distribution = distribution = keras.distribution.distribution()
        if distribution is None:
            return
        known = keras.distribution.DataParallel, keras.distribution.ModelParallel
        if not isinstance(distribution, known):
            raise ValueError(
                f"`{type(distribution).__name__}` is not supported. Use `DataParallel` "
                "or `ModelParallel`."
            )
        if jax.process_count() > 1:
            prepare_to_save_alone()
        self._mesh = distribution.device_mesh.backend_mesh
        self.width = self._mesh.shape[distribution.batch_dim_name]
        self._processes = len({x.process_index for x in self._mesh.devices.flat})
        self.spans_processes = self._processes > 1

    def per_device(self) -> Replicas:
        if self._distribution is None:
            return self
        is_plain = isinstance(self._distribution, keras.distribution.DataParallel)
        is_whole = self._processes in (1, jax.process_count())
        if is_plain and is_whole and self._mesh.size == self.width > 1:
            return DeviceReplicas(self._mesh, self._processes)
        return self

    layout_of = staticmethod(layout_of)

    def is_any_cut(self, variables: Sequence[Variable]) -> bool:
        return not all(value.is_fully_replicated for value in stored(variables))

    @staticmethod
    def all_sum(values: list[Tensor]) -> list[Tensor]:
        if (here := place.get(None)) is None:
            return values
        if here.axes is None:
            raise NeedsAllReplicas
        return list(jax.lax.psum(values, here.axes))


class DeviceReplicas(Processes):
    """Each device runs micro-batches of its own, and has its own copy of all state."""

    sums_metrics = False

    def __init__(self, mesh: Any, workers: int) -> None:
        self.mesh, self.devices = mesh, list(mesh.local_mesh.devices.flat)
        self.total, self.local, self.workers = mesh.size, len(self.devices), workers

    def worker_index(self) -> int:
        return int(jax.process_index()) if self.workers > 1 else 0

    def index(self) -> Tensor:
        here = place.get(None)
        return 0 if here is None else here.index

    def _all_gather(self, data: Bytes) -> Bytes:
        return np.asarray(multihost_utils.process_allgather(data))

    def shares(self, batch: Any) -> list[Any]:
        leaves, structure = optree.tree_flatten(batch)
        if len({leaf.shape[0] for leaf in leaves if leaf.shape}) > 1:
            # Its arrays have no row for each sample, so it can't be cut.
            return [batch]
        parts = zip(*map(self._parts, leaves), strict=True)
        return list(map(structure.unflatten, parts))

    def _parts(self, leaf: Any) -> list[Any]:
        """They stay on the host, where any can be joined, until their turn comes."""
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return list(map(np.asarray, pieces(leaf, self.devices)))
        array = np.asarray(leaf)
        return np.array_split(array, self.local) if array.ndim else [array] * self.local


def pieces(value: Any, devices: list[Any]) -> list[Tensor]:
    """What each device holds of a value. One that holds nothing gets a copy."""
    held = {shard.device: shard for shard in _shards(value)}
    source = next(iter(held.values()), value)
    return [held[x] if x in held else jax.device_put(source, x) for x in devices]


def _shards(value: Any) -> list[Tensor]:
    if not isinstance(value, jax.Array):
        return []
    # jax can't list the shards of a new variable if the process has only one device.
    if len(value.sharding.addressable_devices) == 1:
        return [value.addressable_data(0)]
    return [shard.data for shard in value.addressable_shards]
