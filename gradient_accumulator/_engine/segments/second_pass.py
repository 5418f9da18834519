"""Checks that a slice or a segment gives the same when it runs again for its gradient.

The layers' attributes and closures are put back for that run. This finds what can't
be: an array or a buffer that has been written in place since.
"""

import math

from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine import messages
from gradient_accumulator._kernel import Tensor, is_float

# About this many entries of each result are compared.
_ENTRIES = 1024


class SecondPassCheck:
    """Compares the first results of the forward pass and of the backward pass.

    For a sliced call that is enough, as both of its loops start with the same slice.
    """

    def __init__(self, name: str, is_narrow: bool) -> None:
        self._name, self._tolerance = name, 5e-2 if is_narrow else 1e-3
        self._first: list[Tensor] | None = None
        self._is_done = self._starts_at_end = False

    def see(self, results: list[Tensor], is_forward: bool) -> None:
        if is_forward and self._first is None:
            self._first = _fingerprint(results)
            self._starts_at_end = backend.slices.starts_at_end()
        elif self._first and not (is_forward or self._is_done):
            # A vectorized gradient of eager code is a graph's loop, in another order.
            if self._starts_at_end != backend.slices.starts_at_end():
                return
            self._is_done = True
            pairs = zip(self._first, _fingerprint(results), strict=True)
            shares = ops.stack([self._differing(*pair) for pair in pairs])
            # Rounding may tip a choice, such as a token's expert, for a few entries.
            message = messages.second_pass_differs(self._name)
            backend.slices.require(ops.max(shares) < 0.05, message)

    def _differing(self, first: Tensor, second: Tensor) -> Tensor:
        size = ops.mean(ops.abs(ops.nan_to_num(first, posinf=0, neginf=0)))
        differs = ops.abs(first - second) > self._tolerance * size
        return ops.mean(ops.cast(differs, "float32"))


def _fingerprint(results: list[Tensor]) -> list[Tensor]:
    def some_of(x: Tensor) -> Tensor:
        count = math.prod(size or 1 for size in x.shape)
        # An odd stride doesn't keep to one channel of a tensor with 2^n of them.
        picked = ops.reshape(backend.slices.constant(x), [-1])[:: count // _ENTRIES | 1]
        return ops.copy(ops.cast(picked, "float32"))

    return [some_of(x) for x in results if is_float(x) and 0 not in tuple(x.shape)]
