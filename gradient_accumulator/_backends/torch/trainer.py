"""How Keras trains on torch, less `torch.compile` and `torch.distributed`."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import torch

from gradient_accumulator._backends.protocols import Collect, Replicas, Trainer
from gradient_accumulator._keras.loop import Run, WindowedLoop


class _Loop(WindowedLoop):
    def _step_function(self, run: Run) -> Callable[..., Any]:
        if self.jit_compile:
            warnings.warn(
                "On torch, the model strategy doesn't support `jit_compile=True`. "
                "It goes on without `torch.compile`, to the same weights.",
                stacklevel=2,
            )
        return super()._step_function(run)


class TorchTrainer(Trainer):
    loop = _Loop

    def own_step(self, model: keras.Model, batch: Any, collect: Collect) -> Any:
        with torch.enable_grad():
            logs = super().own_step(model, batch, collect)
        # The collected gradients live on; the next step must not add to them.
        model.zero_grad()
        return logs


class TorchReplicas(Replicas):
    def __init__(self, model: keras.Model | None = None) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise ValueError(
                "`torch.distributed` is not supported. Train on one device, or on "
                "several with the TensorFlow or jax backend."
            )
