"""Made-up shapes, which need little memory, and weights, which hide no path."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._keras.variables import current
from gradient_accumulator._kernel import Tensor, Variable

_SHORT = 4


def shortened(specs: Sequence[Spec]) -> list[Spec]:
    """The specs with short sequences, images and volumes, which code may not take.

    Sizes that were equal stay so, and a pyramid keeps its ratios.
    """
    long = [size for size in _lengths(specs) if size > 2 * _SHORT]
    common = math.gcd(*long)
    if long and long[-1] <= 8 * common and common > _SHORT:
        return _with_lengths(specs, {size: _SHORT * size // common for size in long})
    return _with_lengths(specs, {size: _SHORT + i for i, size in enumerate(long)})


def short_batch(batch: Any) -> Any:
    """The start of each sequence. An integer may be a position, so it is clipped."""
    leaves, structure = optree.tree_flatten(batch)
    specs = shortened(list(map(Spec.of, leaves)))
    cut = (
        x[tuple(map(slice, spec.shape))] for x, spec in zip(leaves, specs, strict=True)
    )
    return structure.unflatten(
        ops.minimum(x, _SHORT - 1) if "int" in ops.dtype(x) else x for x in cut
    )


def of_other_length(specs: Sequence[Spec]) -> list[Spec]:
    """Shorter, as a model may have a limit; but never so short as to be broadcast."""
    return _with_lengths(
        specs, {x: x - 1 if x > 2 else 3 for x in _lengths(specs) if x > 1}
    )


def _lengths(specs: Sequence[Spec]) -> list[int]:
    """The sizes but the first, and but the last of floats, which holds the features."""
    middles = (spec.shape[1 : -1 if spec.is_float else None] for spec in specs)
    return sorted({size for shape in middles for size in shape if size})


def _with_lengths(specs: Sequence[Spec], new: dict[int, int]) -> list[Spec]:
    def changed(spec: Spec) -> Spec:
        # A matrix of floats may be a weight for each position, and then follows too.
        # So does a bias for each head and each pair of positions.
        is_bias = (
            len(spec.shape) == 4 and spec.shape[1] != spec.shape[2] == spec.shape[3]
        )
        end = len(spec.shape) - (spec.is_float and len(spec.shape) > 2 and not is_bias)
        sizes = enumerate(spec.shape)
        shape = (new.get(x or 0, x) if 0 < i < end else x for i, x in sizes)
        return Spec(tuple(shape), spec.dtype)

    return list(map(changed, specs))


def with_length(specs: Sequence[Spec], length: int) -> list[Spec]:
    """The specs with this length for each size that isn't known."""
    return [
        Spec(tuple(length if x is None else x for x in spec.shape), spec.dtype)
        for spec in specs
    ]


def with_rows(specs: Sequence[Spec], is_row: Sequence[bool], count: int) -> list[Spec]:
    """The specs for `count` samples. One that has no rows is shared by all."""
    pairs = zip(specs, is_row, strict=True)
    return [Spec((count, *x.shape[1:]), x.dtype) if rows else x for x, rows in pairs]


def resized(spec: Spec, samples: int, wanted: int) -> Spec:
    """The spec for another size of batch. An array may have several rows a sample."""
    if not spec.shape:
        return spec
    rows = spec.shape[0] or 0
    each = rows if not samples or rows % samples else rows // samples
    return Spec((max(each, 1) * wanted, *spec.shape[1:]), spec.dtype)


def _signs(size: int) -> Any:
    return np.random.default_rng(size).choice(np.array([-1, 1], "float32"), size)


def opened(variable: Variable) -> Tensor:
    """Its value, with no zero that could hide a path until training opens it."""
    value, shape = ops.convert_to_tensor(current(variable)), variable.shape
    small = ops.cast(0.03, variable.dtype)
    if len(shape) > 1:
        rows, columns = (ops.cast(_signs(n), variable.dtype) for n in shape[-2:])
        small = (small * rows)[:, None] * columns
    # TensorFlow may open all weights at once, so `abs` would be a second copy of them.
    return ops.where(ops.logical_and(value > -1e-3, value < 1e-3), small, value)
