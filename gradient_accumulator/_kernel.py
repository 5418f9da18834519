"""The accumulation arithmetic, as pure functions on `keras.ops`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

Tensor: TypeAlias = Any
Array = np.ndarray[Any, Any]
Variable: TypeAlias = Any
Logs: TypeAlias = dict[str, Any]


def sum_dtype(*dtypes: Any) -> str:
    """The dtype in which values of these dtypes are summed: float32 or wider."""
    names = {keras.backend.standardize_dtype(dtype) for dtype in dtypes}
    return "float64" if "float64" in names else "float32"


def is_float(tensor: Tensor) -> bool:
    return bool(keras.backend.is_float_dtype(tensor.dtype))


def add_weighted(total: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    """`total + weight * value`, in the dtype of `total`."""
    return total + weighted(value, weight, total.dtype)


def weighted(value: Tensor, weight: Tensor, dtype: Any) -> Tensor:
    """`weight * value`, and zero at weight zero, where a mean of nothing is NaN."""
    weight = ops.cast(weight, dtype)
    return ops.where(ops.equal(weight, 0), weight, weight * ops.cast(value, dtype))


def ratio(part: Tensor, whole: Tensor) -> Tensor:
    """`part / whole`, and zero when the whole is zero, as in Keras's losses."""
    return ops.divide_no_nan(part, whole)


def means(
    totals: Sequence[Tensor], weight: Tensor, in_place: bool = False
) -> list[Tensor]:
    """Weighted sums divided by their total weight. `in_place` may write over them."""
    inverse = ratio(ops.ones_like(weight), weight)
    multiply: Callable[..., Tensor] = operator.imul if in_place else operator.mul
    return [multiply(total, ops.cast(inverse, total.dtype)) for total in totals]


def dot(left: Sequence[Tensor | None], right: Sequence[Tensor], dtype: str) -> Tensor:
    """The sum of all elementwise products. Its gradient for `right` is `left`."""
    products = (
        ops.sum(ops.cast(a, dtype) * ops.cast(b, dtype))
        for a, b in zip(left, right, strict=True)
        if a is not None
    )
    return sum(products, ops.zeros((), dtype))


def all_finite(values: Sequence[Tensor]) -> Tensor:
    return ops.all(ops.stack([ops.all(ops.isfinite(value)) for value in values]))


class Moments(NamedTuple):
    """How many values each channel holds, with their mean and variance."""

    size: Tensor
    mean: Tensor
    variance: Tensor


def moments(values: Tensor, axis: int, mask: Tensor | None = None) -> Moments:
    """The moments of each channel along `axis`, over the unmasked values."""
    values = ops.cast(values, sum_dtype(values.dtype))
    rank = len(values.shape)
    axes = [other for other in range(rank) if other != axis % rank]

    def total(addends: Tensor) -> Tensor:
        if mask is not None:
            kept = ops.expand_dims(ops.cast(mask, "bool"), -1)
            addends = ops.where(kept, addends, ops.zeros_like(addends))
        return ops.sum(addends, axes, keepdims=True)

    if mask is None:
        shape = ops.shape(values)
        size = math.prod(ops.cast(shape[other], values.dtype) for other in axes)
    else:
        size = total(ops.ones_like(values))
    mean = ratio(total(values), size)
    # The mean square less the squared mean would cancel in float32, so centre first.
    variance = ratio(total(ops.square(values - ops.stop_gradient(mean))), size)
    sizes = size + ops.zeros_like(mean)
    return Moments(*(ops.reshape(row, [-1]) for row in (sizes, mean, variance)))


def spread_about(part: Moments, centre: Tensor) -> Tensor:
    """The mean squared distance of a part's values from `centre`."""
    return part.variance + ops.square(part.mean - centre)


def merge(first: Moments, second: Moments) -> Moments:
    """The moments of two sets of values taken together."""
    size = first.size + second.size
    share = ratio(second.size, size)
    mean = first.mean + share * (second.mean - first.mean)
    variance = (1 - share) * spread_about(first, mean)
    return Moments(size, mean, variance + share * spread_about(second, mean))


def pool(local: Moments, all_sum: Callable[[list[Tensor]], list[Tensor]]) -> Moments:
    """The moments of every replica's values, given a sum over replicas."""
    size, total = all_sum([local.size, local.size * local.mean])
    mean = ratio(total, size)
    (spread,) = all_sum([local.size * spread_about(local, mean)])
    return Moments(size, mean, ratio(spread, size))
