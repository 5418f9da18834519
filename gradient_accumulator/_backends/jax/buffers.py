"""Arrays that are computed in the background, and may be sharded."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from gradient_accumulator._backends.protocols import Buffers, Bytes
from gradient_accumulator._keras.variables import current
from gradient_accumulator._kernel import Tensor, Variable


class JaxBuffers(Buffers):
    def nans(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        if (distribution := keras.distribution.distribution()) is None:
            return super().nans(shape, dtype)
        # jax spreads a value only if it is equal on all processes, which NaN never is.
        nans = np.full(shape, np.nan, dtype)
        mesh = distribution.device_mesh.backend_mesh
        everywhere = jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
        return jax.make_array_from_callback(shape, everywhere, lambda _: nans)

    def clear(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            zeros = jax.numpy.zeros(variable.shape, variable.dtype)
            old = current(variable)
            # On a GPU, XLA gives equal outputs one buffer, even where each is to reuse
            # that of a donated input. Sums of one shape are then all read from the same
            # place (https://github.com/jax-ml/jax/issues/39625). Zeros that seem to
            # depend on the old value can't be taken for each other.
            if isinstance(old, jax.core.Tracer) and jax.default_backend() != "cpu":
                never = jax.lax.optimization_barrier(jax.numpy.array(False))
                zeros = jax.numpy.where(never, old, zeros)
            variable.assign(zeros)

    def copy(self, value: Tensor) -> Tensor:
        if not isinstance(value, jax.Array):
            return jax.numpy.array(value)
        # jax copies in the background, and so perhaps too late. On an accelerator, it
        # is enough to wait for the transfer. On a CPU, an array shares NumPy's memory.
        if all(device.platform != "cpu" for device in value.devices()):
            return value.block_until_ready()
        if not value.is_fully_addressable:
            own = [self.copy(shard.data) for shard in value.addressable_shards]
            join = jax.make_array_from_single_device_arrays
            return join(value.shape, value.sharding, own)
        sharding = value.sharding if value.committed else None
        return jax.device_put(np.array(value), sharding)

    def split(self, value: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        if not isinstance(value, jax.Array):
            return super().split(value, sizes)
        return [_spread(part, value) for part in _split(value, tuple(sizes))]

    def from_array(self, array: np.ndarray[Any, Any], like: Tensor) -> Tensor:
        return _spread(jax.device_put(array), like)

    def is_on_host(self, value: Tensor) -> bool:
        return all(device.platform == "cpu" for device in value.devices())

    def to_bytes(self, value: Tensor) -> tuple[Bytes, Callable[[Bytes], Tensor]]:
        dtype, shape = value.dtype, value.shape
        sharding = value.sharding if value.committed else None

        def rebuild(data: Bytes) -> Tensor:
            return jax.device_put(data.view(dtype).reshape(shape), sharding)

        return np.asarray(value).reshape(-1).view("uint8"), rebuild

    def wait(self, variable: Variable) -> None:
        variable.value.block_until_ready()


def _spread(part: Tensor, like: Tensor) -> Tensor:
    """Spreads a part over the devices as its batch is, if it divides evenly."""
    if not isinstance(like, jax.Array) or like.sharding.is_fully_replicated:
        return part
    parts = len(like) // like.sharding.shard_shape(like.shape)[0]
    is_even = not len(part) % parts
    return jax.device_put(part, like.sharding) if is_even else part


@functools.partial(jax.jit, static_argnums=1)
def _split(value: Tensor, sizes: tuple[int, ...]) -> Any:
    return jax.numpy.split(value, np.cumsum(sizes[:-1]).tolist())
