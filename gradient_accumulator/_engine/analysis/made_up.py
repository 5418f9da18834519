"""Shapes for made-up samples, which need far less memory than the real ones."""

import math
from collections.abc import Sequence

from gradient_accumulator._backends.traces import Spec

_SHORT = 4


def shortened(specs: Sequence[Spec]) -> list[Spec]:
    """The specs with short sequences, images and volumes, which code may not take.

    The first axis stays, and so does the last of floats, which holds the features.
    Sizes that were equal stay so, and a pyramid keeps its ratios.
    """

    def middle(spec: Spec) -> tuple[int | None, ...]:
        return spec.shape[1 : -1 if spec.is_float else None]

    long = sorted({x for spec in specs for x in middle(spec) if x and x > 2 * _SHORT})
    common = math.gcd(*long)
    if long and long[-1] <= 8 * common and common > _SHORT:
        short = {size: _SHORT * size // common for size in long}
    else:
        short = {size: _SHORT + rank for rank, size in enumerate(long)}

    def cut(spec: Spec) -> Spec:
        # A matrix of floats may be a weight for each position, and then is cut too.
        end = len(spec.shape) - (spec.is_float and len(spec.shape) > 2)
        sizes = enumerate(spec.shape)
        shape = (short.get(x or 0, x) if 0 < i < end else x for i, x in sizes)
        return Spec(tuple(shape), spec.dtype)

    return list(map(cut, specs))


def resized(spec: Spec, samples: int, wanted: int) -> Spec:
    """The spec for another size of batch. An array may have several rows a sample."""
    if not spec.shape:
        return spec
    rows = spec.shape[0] or 0
    each = rows if not samples or rows % samples else rows // samples
    return Spec((max(each, 1) * wanted, *spec.shape[1:]), spec.dtype)
