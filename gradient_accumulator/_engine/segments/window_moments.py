"""The window's mean and variance for each batch norm call, and their gradients.

These are a few numbers for each channel, so the host pools them, in float64.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._engine.analysis.sketch import on_host
from gradient_accumulator._kernel import Moments, Tensor, sum_dtype


class WindowMoments:
    def __init__(self, layers: Sequence[keras.Layer], replicas: Replicas) -> None:
        self._layers, self._replicas = layers, replicas
        self._known: dict[int, Moments] = {}
        self._parts: dict[int, list[tuple[Tensor, Any]]] = {}
        self._gradients: dict[int, Any] = {}

    def are_known(self, calls: Iterable[int]) -> bool:
        return all(call in self._known for call in calls)

    def pool(self, parts: Sequence[dict[int, Moments]]) -> None:
        """Takes each local micro-batch's moments, by call."""
        for call in sorted(parts[0]):
            rows = [np.broadcast_arrays(*map(on_host, part[call])) for part in parts]
            by_worker = self._gathered(rows).swapaxes(0, 1)
            # A micro-batch with no samples has given NaN.
            sizes, means, variances = np.where(by_worker[0], by_worker, 0)
            # An overflow is for the loss scaler or `skip_nonfinite` to see to.
            with np.errstate(all="ignore"):
                shares = sizes / np.maximum(sizes.sum(0), 1)
                mean = (shares * means).sum(0)
                variance = (shares * (variances + (means - mean) ** 2)).sum(0)
            self._known[call] = Moments(sizes.sum(0), mean, variance)

    def tensors(self, calls: Iterable[int]) -> dict[int, Tensor]:
        """Each call's mean stacked on its variance, or 0 and 1 until it is known."""
        by_call = {}
        for call in calls:
            ones = np.ones(self._layers[call].moving_mean.shape)
            _, *rows = self._known.get(call, (ones, 0 * ones, ones))
            by_call[call] = self._tensor(call, rows)
        return by_call

    def all(self) -> list[Tensor]:
        """Every call's stacked size, mean and variance, in order."""
        return [self._tensor(call, rows) for call, rows in sorted(self._known.items())]

    def add_gradients(self, gradients: dict[int, Tensor], weight: Any) -> None:
        """Takes one micro-batch's gradients for `tensors`."""
        for call, gradient in gradients.items():
            self._parts.setdefault(call, []).append((gradient, weight))

    def settle_gradients(self) -> None:
        """Sums what has been added since the last time, in place of any earlier sum."""
        for call, parts in sorted(self._parts.items()):
            with np.errstate(all="ignore"):
                # A micro-batch with no samples may have given NaN.
                rows = [np.where(n, n * on_host(part), 0) for part, n in parts]
                self._gradients[call] = self._gathered(rows).sum(0)
        self._parts.clear()

    def forget_gradients(self) -> None:
        self._parts.clear()
        self._gradients.clear()

    def corrections(self, calls: Iterable[int]) -> dict[int, Tensor]:
        """As in `Shared`, for those of the calls that the loss depends on."""
        by_call = {}
        for call in filter(self._gradients.__contains__, calls):
            size, mean, _ = self._known[call]
            by_mean, by_variance = self._gradients[call] / np.maximum(size, 1)
            by_call[call] = self._tensor(call, [by_mean, 2 * by_variance, mean])
        return by_call

    def _gathered(self, rows: list[Any]) -> Any:
        return np.asarray(self._replicas.gather(np.stack(rows)))

    def _tensor(self, call: int, rows: Sequence[Any]) -> Tensor:
        dtype = sum_dtype(self._layers[call].compute_dtype)
        with np.errstate(all="ignore"):
            return ops.convert_to_tensor(np.array(rows, dtype), dtype)
