"""Runs a function on each device alone, so that nothing crosses until it asks.

Given a batch that is spread over the devices, jax sums a weight's gradient over them at
once. Under `shard_map` it doesn't. Each device there works on its own copy of a
replicated array, and with `check_vma=False` those copies may differ. That is how a sum
keeps its variable's shape, and yet belongs to one device. No such array is handed to
other code before a window's end has made the copies alike again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import subjaxprs
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradient_accumulator._backends.jax.replicas import (
    DeviceReplicas,
    NeedsAllReplicas,
    Place,
    pieces,
    place,
)
from gradient_accumulator._keras import call_with, random
from gradient_accumulator._kernel import Tensor

# The new values of variables, by their positions.
Written = dict[int, Tensor]


class PerDevice:
    """Compiles `stateless(donated, lent, argument, *shared)`."""

    def __init__(self, stateless: Callable[..., Any], replicas: DeviceReplicas) -> None:
        self._stateless, self._replicas = stateless, replicas
        self._mesh = replicas.mesh.local_mesh
        self._jitted = functools.cache(self._jit)
        first = replicas.worker_index() * replicas.local
        self._indices = [np.int32(first + i) for i in range(replicas.local)]

    def _jit(self, mesh: Mesh) -> Any:
        axes = mesh.axis_names if mesh.size == self._replicas.total else None
        stateless = self._stateless

        def on_device(donated: Any, lent: Any, own: Any, shared: Any) -> Any:
            index, argument = own
            # What has no micro-batch is the same work on all devices, draws included.
            hooks = [] if argument is None else [random.seeds_of_replica(index)]
            token = place.set(Place(index, axes))
            try:
                return call_with(hooks, stateless, donated, lent, argument, *shared)
            finally:
                place.reset(token)

        whole = PartitionSpec()
        options = {"in_specs": whole, "out_specs": whole, "check_vma": False}
        return jax.jit(jax.shard_map(on_device, mesh=mesh, **options), donate_argnums=0)

    def __call__(
        self,
        donated: list[Tensor],
        lent: list[Tensor],
        items: Sequence[Any],
        *shared: Any,
    ) -> tuple[list[Any], Written]:
        own = list(zip(self._indices, items, strict=True))
        if len(set(map(_signature, items))) > 1:
            return self._one_by_one(donated, lent, own, shared)
        try:
            result, written = self._jitted(self._mesh)(
                *_arguments(self._mesh, donated, lent, own, shared)
            )
        except NeedsAllReplicas:
            self._mesh = self._replicas.mesh
            return self(donated, lent, items, *shared)
        leaves, structure = jax.tree.flatten(result)
        devices, home = self._replicas.devices, self._replicas.mesh
        by_leaf = [pieces(leaf, devices) for leaf in leaves]
        results = [
            structure.unflatten([x[i] for x in by_leaf]) for i in range(len(own))
        ]
        return self._on_first(results), {k: _on(home, x) for k, x in written.items()}

    def _one_by_one(
        self, donated: list[Tensor], lent: list[Tensor], own: list[Any], shared: Any
    ) -> tuple[list[Any], Written]:
        """One program has one set of shapes, so micro-batches that differ run apart."""
        devices, home = self._replicas.devices, self._replicas.mesh
        meshes = [Mesh(np.array([device]), home.axis_names[:1]) for device in devices]
        # These are all made first, as an array is gone once a piece of it is donated.
        calls = [
            (mesh, _arguments(mesh, donated, lent, [pair], shared))
            for mesh, pair in zip(meshes, own, strict=True)
        ]
        by_device = [self._jitted(mesh)(*arguments) for mesh, arguments in calls]
        old = [*donated, *lent]

        def joined(key: int) -> Tensor:
            values = (written.get(key, old[key]) for _, written in by_device)
            return _from_each(home, *values)

        keys = {key for _, written in by_device for key in written}
        return self._on_first([x for x, _ in by_device]), {k: joined(k) for k in keys}

    def _on_first(self, results: list[Any]) -> Any:
        """The host can join arrays only if they are on one device."""
        return jax.device_put(results, self._replicas.devices[0])


def check_places_nothing(jaxpr: Any) -> None:
    """Raises if the code spreads a tensor over the mesh, which one device lacks."""
    for step in jaxpr.eqns:
        is_constraint = step.primitive.name == "sharding_constraint"
        if step.primitive.name == "shard_map" or (
            is_constraint and not step.params["sharding"].is_fully_replicated
        ):
            raise ValueError(
                f"The model calls jax's `{step.primitive.name}`, so it can't run on "
                "each process apart. Train in one process."
            )
    for inner in subjaxprs(jaxpr):
        check_places_nothing(inner)


def _signature(item: Any) -> Any:
    leaves, structure = jax.tree.flatten(item)
    return structure, tuple((np.shape(x), jax.numpy.result_type(x)) for x in leaves)


def _arguments(
    mesh: Mesh, donated: list[Tensor], lent: list[Tensor], own: list[Any], shared: Any
) -> Any:
    donated, lent, shared = jax.tree.map(
        lambda x: _on(mesh, x), (donated, lent, shared)
    )
    return donated, lent, jax.tree.map(lambda *xs: _from_each(mesh, *xs), *own), shared


def _on(mesh: Mesh, value: Any) -> Tensor:
    """The value as an array of this mesh. Each device keeps the copy that it has."""
    if getattr(getattr(value, "sharding", None), "mesh", None) is mesh:
        return value
    sharding, devices = _whole(mesh)
    return _assembled(sharding, pieces(value, devices))


def _from_each(mesh: Mesh, *values: Any) -> Tensor:
    """An array whose copy on each of the mesh's local devices is one of `values`."""
    sharding, devices = _whole(mesh)
    pairs = zip(values, devices, strict=True)
    return _assembled(sharding, [pieces(x, [device])[0] for x, device in pairs])


def _assembled(sharding: NamedSharding, arrays: list[Tensor]) -> Tensor:
    return jax.make_array_from_single_device_arrays(arrays[0].shape, sharding, arrays)


@functools.cache
def _whole(mesh: Mesh) -> tuple[NamedSharding, list[Any]]:
    return NamedSharding(mesh, PartitionSpec()), list(mesh.local_mesh.devices.flat)
