"""AutoClip (Seetharaman et al. 2020)."""

import math
from collections.abc import Sequence

from keras import ops

from gradient_accumulator._checks import check_integer, check_number
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator.clippers._contract import Clipper, register_clipper
from gradient_accumulator.clippers._norms import global_norm, limited


@register_clipper("auto")
class AutoClip(Clipper):
    """Clips the global norm to a percentile of its own recent history."""

    def __init__(self, percentile: float = 10.0, history_size: int = 10_000) -> None:
        self.percentile = check_number("percentile", percentile, most=100)
        self.history_size = check_integer("history_size", history_size)

    def build(self, variables: Sequence[Variable]) -> None:
        self.history = self.add_variable([self.history_size], name="history")
        self.recorded = self.add_variable(dtype="int", name="recorded")

    def clip(self, gradients: list[Tensor], variables: list[Variable]) -> list[Tensor]:
        size = global_norm(gradients)
        self._record(ops.cast(size, "float32"))
        limit = ops.cast(self._limit(), size.dtype)
        return [limited(gradient, size, limit) for gradient in gradients]

    def _record(self, size: Tensor) -> None:
        is_finite = ops.isfinite(size)
        is_next = ops.equal(
            self._slots(), ops.mod(self.recorded.value, self.history_size)
        )
        self.history.assign(ops.where(is_next & is_finite, size, self.history.value))
        self.recorded.assign_add(ops.cast(is_finite, self.recorded.dtype))

    def _limit(self) -> Tensor:
        filled = ops.minimum(self.recorded, self.history_size)
        history = ops.where(self._slots() < filled, self.history.value, math.inf)
        ordered = ops.sort(history)
        last = ops.cast(ops.maximum(filled - 1, 0), "float32")
        rank = last * (self.percentile / 100)
        below, above = (
            ops.take(ordered, ops.cast(index, "int32"))
            for index in (ops.floor(rank), ops.ceil(rank))
        )
        return below + (above - below) * (rank - ops.floor(rank))

    def _slots(self) -> Tensor:
        return ops.arange(self.history_size, dtype=self.recorded.dtype)
