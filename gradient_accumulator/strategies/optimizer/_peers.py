"""What an accumulating optimizer settles with those of the other processes."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._checks import Warner, check_alike
from gradient_accumulator._keras import optimizers
from gradient_accumulator._kernel import Tensor, Variable

_AVERAGED = (
    "The processes pass different weights with the same gradient, which "
    "`DistributedDataParallel` seems to have averaged already, all counting equally. "
    "Run every step under its `no_sync()`: the optimizer sums over the processes."
)


class Peers:
    """For processes that each add up gradients of their own."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas, self._warn = replicas, Warner()
        self._has_met = False
        # The weight of the window's last gradient, and the squared norm of its last
        # tensor. That norm is the same on all processes if they have averaged it.
        self._last: tuple[float, Tensor] | None = None

    def note(self, gradients: Sequence[Tensor | None], weight: float) -> None:
        last = next(x for x in reversed(gradients) if x is not None)
        self._last = weight, backend.gradients.squared_norm([last])

    def meet(
        self, optimizer: keras.Optimizer, has_gradient: Variable, is_flushing: bool
    ) -> tuple[Any, bool]:
        """Which variables have had a gradient anywhere, and whether all flush."""
        variables = [] if self._has_met else optimizers.built_variables(optimizer)
        square = float(backend.gradients.squared_norm([v.value for v in variables]))
        settings = {"learning_rate": optimizers.learning_rates(optimizer)}
        last = self._last and (self._last[0], float(self._last[1]))
        flags = np.packbits(ops.convert_to_numpy(has_gradient) > 0).tobytes()
        own = flags, is_flushing, square, last, settings
        by_worker = self._replicas.exchange("an update", own)
        all_flags, are_flushing, squares, lasts, everyones = zip(
            *by_worker, strict=True
        )
        check_alike(everyones)
        if not np.allclose(squares, square, 1e-6, 0, equal_nan=True):
            raise ValueError(
                "The processes hold different weights, so their gradients can't be "
                "summed. Call `keras.utils.set_random_seed` with the same seed on each "
                "before you build the model, and load any checkpoint on each."
            )
        self._has_met, self._last = True, None
        if all(lasts) and _seem_averaged(*zip(*lasts, strict=True)):
            self._warn(_AVERAGED)
        rows = [np.unpackbits(np.frombuffer(x, "uint8")) for x in all_flags]
        anywhere = np.max(rows, 0)[: has_gradient.shape[0]].astype(has_gradient.dtype)
        return anywhere, all(are_flushing)


def _seem_averaged(weights: Sequence[float], marks: Sequence[float]) -> bool:
    return len(set(weights)) > 1 and len(set(marks)) == 1 and 0 < marks[0] < np.inf
