"""Shapes for made-up samples, which need far less memory than the real ones."""

import math
from collections.abc import Sequence

from gradient_accumulator._backends.traces import Spec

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
        end = len(spec.shape) - (spec.is_float and len(spec.shape) > 2)
        sizes = enumerate(spec.shape)
        shape = (new.get(x or 0, x) if 0 < i < end else x for i, x in sizes)
        return Spec(tuple(shape), spec.dtype)

    return list(map(changed, specs))


def resized(spec: Spec, samples: int, wanted: int) -> Spec:
    """The spec for another size of batch. An array may have several rows a sample."""
    if not spec.shape:
        return spec
    rows = spec.shape[0] or 0
    each = rows if not samples or rows % samples else rows // samples
    return Spec((max(each, 1) * wanted, *spec.shape[1:]), spec.dtype)
