"""Refuses `torch.distributed`."""

import keras
import torch

from gradient_accumulator._backends.protocols import ReplicaGroup, Replicas


class TorchReplicas(Replicas):
    def group(self, model: keras.Model | None = None) -> ReplicaGroup:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise ValueError(
                "`torch.distributed` is not supported. Train on one device, or on "
                "several with the TensorFlow or jax backend."
            )
        return ReplicaGroup()
