"""Keras's loop and `train_step`, without `torch.compile`."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import torch

from gradient_accumulator._backends.protocols import Collect, Trainer
from gradient_accumulator._keras.loop import Run, WindowedLoop


class _Loop(WindowedLoop):
    def _step_function(self, run_window: Run, run_batch: Run) -> Callable[..., Any]:
        if self.jit_compile:
            warnings.warn(
                "On torch, the model strategy doesn't support `jit_compile=True`. "
                "It goes on without `torch.compile`, to the same weights.",
                stacklevel=2,
            )
        return super()._step_function(run_window, run_batch)


class TorchTrainer(Trainer):
    loop = _Loop

    def own_step(self, model: keras.Model, batch: Any, collect: Collect) -> Any:
        with torch.enable_grad():
            logs = super().own_step(model, batch, collect)
        # The collected gradients live on; the next step must not add to them.
        model.zero_grad()
        return logs
