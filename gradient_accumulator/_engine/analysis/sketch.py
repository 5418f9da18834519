"""Compares two gradients of a loss for the outputs, without keeping either.

A sketch has one number for each sample: the sum of its gradient's elements, each times
a fixed factor. Gradients that differ anywhere have different sketches, unless the
differences happen to cancel for every sample at once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._kernel import Tensor, sum_dtype

# The factors repeat after a prime number of them, so that no shape lines them up.
_COUNT = 1021
# Any number will do that is no power of two, which would round nothing differently.
_OTHER_SCALE = 1.37


def sketch(gradient: Tensor, rank: int = 1) -> Tensor:
    """Sums over all axes after the first `rank`. A scalar is its own sketch.

    A factor depends only on the position, so zeros at an axis's end change nothing.
    """
    dtype = sum_dtype(gradient.dtype)
    values = ops.cast(gradient, dtype)
    for axis in range(len(gradient.shape) - 1, rank - 1, -1):
        size = ops.shape(values)[axis]
        if isinstance(size, int):
            factors = _factors(axis, size)
        else:
            factors = ops.take(_factors(axis, _COUNT), ops.arange(size) % _COUNT)
        values = backend.gradients.project(values, ops.cast(factors, dtype))
    return values


@functools.lru_cache(16)
def _factors(axis: int, size: int) -> Any:
    drawn = np.random.default_rng(axis).uniform(-1, 1, _COUNT)
    # None is near zero, where it would hide an element. No two are alike, as a
    # softmax's gradients would then cancel.
    return np.resize((drawn + np.sign(drawn) / 2).astype("float32"), size)


def fingerprint(gradient: Tensor) -> Tensor:
    """One number that is linear in a dense gradient."""
    return ops.cast(sketch(ops.reshape(gradient, [1, -1]))[0], "float32")


def sketches(gradients: Grads) -> Grads:
    return [g if g is None else sketch(g) for g in gradients]


class Goal(NamedTuple):
    """The sketch of one output's gradient on joined parts, and the gradient's norm."""

    sketch: Tensor
    norm: Tensor


def goals(gradients: Grads) -> list[Goal | None]:
    # A sum for each position has about the same norm, and spares a pass over them all.
    sums = [g if g is None else sketch(g, max(2, len(g.shape) - 1)) for g in gradients]
    return [x if x is None else Goal(sketch(x), _norm(x)) for x in sums]


def rounding(gradients: Callable[[float], Grads]) -> Grads:
    """How far rounding moves each gradient. The argument multiplies the loss."""

    def distance(one: Tensor, other: Tensor) -> Tensor:
        dtype = sum_dtype(one.dtype)
        gap = ops.cast(one, dtype) - ops.cast(other, dtype) / _OTHER_SCALE
        return _norm(gap) + _norm(sketch(one) - sketch(other) / _OTHER_SCALE)

    pairs = zip(gradients(1.0), gradients(_OTHER_SCALE), strict=True)
    return [one if one is None else distance(one, other) for one, other in pairs]


def _norm(values: Tensor) -> Tensor:
    flat = ops.reshape(ops.cast(values, sum_dtype(values.dtype)), [-1])
    return ops.sqrt(backend.gradients.project(flat, flat))


def on_host(values: Any) -> Any:
    return np.array(ops.convert_to_numpy(values), "float64")


class Gap(NamedTuple):
    """How far the parts' sketch of one output's gradient is from the goal."""

    distance: float
    # The size against which that counts, which is NaN if the goal isn't finite.
    size: float

    @classmethod
    def of(cls, sketched: Any, goal: Any, norm: float) -> "Gap":
        with np.errstate(invalid="ignore"):
            distance = float(np.linalg.norm(sketched - goal))
        size = float(np.maximum(norm, np.linalg.norm(goal)))
        return cls(distance, size if np.isfinite(size) else np.nan)

    def shows_nothing(self, may_overflow: bool) -> bool:
        """In half precision, a part's larger gradients may be alone to overflow."""
        return np.isnan(self.size) or (may_overflow and not np.isfinite(self.distance))


def least_rounding(dtypes: Sequence[Any]) -> float:
    """The share of a gradient that may be rounding, whatever the loss."""
    names = set(map(keras.backend.standardize_dtype, dtypes))
    # These are twice the gap between numbers near 1 in half precision, else 64 times.
    shares = {"bfloat16": 2.0**-6, "float16": 2.0**-9, "float32": 2.0**-17}
    return max((shares.get(name, 2.0**-46) for name in names), default=0.0)


def are_rounding(
    gaps: Sequence[Gap], least: float, most: float, measure: Callable[[], Grads]
) -> bool:
    """Whether each gap is within `least` of its size, or is explained by `measure()`.

    A confident model's gradient is a small difference of large numbers, and rounds far
    more than they do. Beyond `most` of its size, a gap is never put down to that.
    """
    if all(gap.distance <= least * gap.size for gap in gaps):
        return True
    if not all(gap.distance <= most * gap.size for gap in gaps):
        return False
    # Measured rounding is one draw, so it gets a margin.
    margins = [0.0 if x is None else 8 * float(on_host(x)) for x in measure()]
    pairs = zip(gaps, margins, strict=True)
    return all(gap.distance <= least * gap.size + margin for gap, margin in pairs)
