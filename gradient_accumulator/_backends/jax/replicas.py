"""One program runs on all devices, and jax sums over them by itself."""

import math

import jax
import keras

from gradient_accumulator._backends.protocols import ReplicaGroup, Replicas


class JaxReplicas(Replicas):
    def group(self, model: keras.Model | None = None) -> ReplicaGroup:
        group, distribution = ReplicaGroup(), keras.distribution.distribution()
        if distribution is not None:
            is_known = isinstance(distribution, keras.distribution.DataParallel)
            if not is_known or jax.process_count() > 1:
                raise ValueError(
                    f"`{type(distribution).__name__}` on {jax.process_count()} "
                    "process(es) is not supported. Use `DataParallel` in one process."
                )
            group.width = math.prod(distribution.device_mesh.shape)
        return group
