"""The moments that an accumulating layer gathers over a window."""

from typing import Any

import keras
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._checks import warn_of_overfull
from gradient_accumulator._keras import batch_norm, only_if, state_variable
from gradient_accumulator._keras.saving import Arrays, SavedState
from gradient_accumulator._kernel import Moments, Tensor

# A shared layer moves its statistics once for each of its calls, so each call pools
# on its own. The room is fixed because jax needs all state before the first pass.
MAX_CALLS = 16


class LayerWindow:
    """For each call of the layer: micro-batches seen, count, mean and variance."""

    def __init__(self, layer: keras.Layer) -> None:
        self._layer = layer
        channels = layer.moving_mean.shape[0]
        dtype = _kernel.sum_dtype(layer.variable_dtype, layer.compute_dtype)
        self._calls = state_variable((MAX_CALLS, 4, channels), dtype, "window")
        rows = len(batch_norm.moving_statistics(layer))
        self._start = state_variable((rows, channels), dtype, "window_start")
        self.variables = [self._calls, self._start]
        self.saved = SavedState(self._export, self._restore)

    def open(self, call: int) -> None:
        """Notes the moving statistics, if this call is the window's first."""
        if call == 0:
            now = ops.stack(
                [v.value for v in batch_norm.moving_statistics(self._layer)]
            )
            now = ops.cast(now, self._start.dtype)
            self._start.assign(ops.where(self._seen(0) > 0, self._start.value, now))

    def add(self, call: int, moments: Moments) -> None:
        if call >= MAX_CALLS:
            raise ValueError(
                f"The layer {self._layer.name!r} is called more than {MAX_CALLS} times "
                "in one forward pass. Use the model strategy, which has no such limit."
            )
        seen, *so_far = ops.unstack(self._calls[call])
        merged = _kernel.merge(Moments(*so_far), moments)
        is_full = seen[0] + 1 >= self._layer.steps
        self._advance(merged, is_full)
        row = ops.where(is_full, 0, ops.stack([seen + 1, *merged]))
        is_this_call = ops.reshape(ops.equal(ops.arange(MAX_CALLS), call), (-1, 1, 1))
        self._calls.assign(ops.where(is_this_call, row, self._calls.value))

    def flush(self) -> None:
        known = backend.compiling.concrete(self._calls[:, 0, 0])
        for call in range(MAX_CALLS):
            if known is None or known[call]:
                moments = Moments(*ops.unstack(self._calls[call])[1:])
                self._advance(moments, self._seen(call) > 0)
        self.clear()

    def clear(self) -> None:
        self._calls.assign(ops.zeros(self._calls.shape, self._calls.dtype))

    def undo(self) -> None:
        for row, variable in enumerate(batch_norm.moving_statistics(self._layer)):
            variable.assign(ops.cast(self._start[row], variable.dtype))

    def _seen(self, call: int) -> Tensor:
        return self._calls[call, 0, 0]

    def _advance(self, moments: Moments, is_due: Tensor) -> None:
        with only_if(ops.logical_and(is_due, _kernel.all_finite(moments))):
            batch_norm.advance(self._layer, moments.mean, moments.variance)

    def _export(self) -> Arrays:
        return {"calls": self._calls.numpy(), "start": self._start.numpy()}

    def _restore(self, arrays: dict[str, Any]) -> None:
        self.clear()
        if not arrays:
            return
        pending, layer = int(arrays["calls"][0, 0, 0]), self._layer
        if pending >= layer.steps:
            warn_of_overfull(layer.name, pending, layer.steps)
        else:
            self._calls.assign(arrays["calls"])
            self._start.assign(arrays["start"])
