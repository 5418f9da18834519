"""Runs a function slice by slice, and again slice by slice for its gradient.

The forward loop keeps only the function's results. The backward loop is the same kind
of loop, over a function that recomputes a slice and pushes its gradient back. So it
can be differentiated in turn, which a gradient penalty needs.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence

from keras import ops

from gradient_accumulator._backends.slices import (
    Body,
    Slices,
    Tensors,
    count_of,
    each,
    present,
)
from gradient_accumulator._kernel import Tensor


class TapedSlices(Slices):
    """For a framework that records operations, and takes a custom gradient."""

    def map(
        self, body: Body, rows: Tensors, shared: Tensors, size: int
    ) -> tuple[Tensors, Tensors]:
        # An argument may be a variable, and only its value can be a gradient's source.
        read = functools.partial(self.snapshot, may_change=False)
        rows, shared = each(read, rows), each(read, shared)
        return self._map(self._as_called(body), rows, shared, size)

    def _as_called(self, body: Body) -> Body:
        """The body, set to run in each loop as it would here and now."""
        return body

    def _map(
        self, body: Body, rows: Tensors, shared: Tensors, size: int
    ) -> tuple[Tensors, Tensors]:
        inputs = [*rows, *shared]
        joined, summed = self._loop(body, rows, shared, size)

        def backward(gradients: Tensors, wanted: list[bool], _: Tensors) -> Tensors:
            counts = len(rows), len(shared)
            pull = functools.partial(self._pull_back, body, counts, wanted)
            by_row, by_sum = gradients[: len(joined)], gradients[len(joined) :]
            pulled = self._map(pull, [*rows, *by_row], [*shared, *by_sum], size)
            return each(
                lambda g, x: ops.cast(g, x.dtype), [*pulled[0], *pulled[1]], inputs
            )

        results = self.with_gradient([*joined, *summed], inputs, backward)
        return results[: len(joined)], results[len(joined) :]

    def _pull_back(
        self,
        body: Body,
        counts: tuple[int, int],
        wanted: list[bool],
        rows: Tensors,
        shared: Tensors,
    ) -> tuple[Tensors, Tensors]:
        """The backward loop's body. Each list holds inputs, and then gradients."""
        row_count, shared_count = counts

        def flat(inputs: Tensors) -> Tensors:
            joined, summed = body(inputs[:row_count], inputs[row_count:])
            return [*joined, *summed]

        inputs = [*rows[:row_count], *shared[:shared_count]]
        gradients = [*rows[row_count:], *shared[shared_count:]]
        input_gradients = self.vjp(flat, inputs, wanted, gradients)
        return input_gradients[:row_count], input_gradients[row_count:]

    @abstractmethod
    def _loop(
        self, body: Body, rows: Tensors, shared: Tensors, size: int
    ) -> tuple[Tensors, Tensors]:
        """Does the work of `map`, and keeps nothing for a gradient."""


def host_loop(
    body: Body,
    rows: Tensors,
    shared: Tensors,
    size: int,
    add: Callable[[Tensor | None, Tensor], Tensor],
) -> tuple[Tensors, Tensors]:
    """A loop in Python. `add(total, value)` gets None for a total not yet begun."""
    parts: list[Tensors] = []
    totals: dict[int, Tensor] = {}
    starts = range(0, count_of(rows), size)
    lengths = [min(size, starts.stop - start) for start in starts]
    for start in starts:
        part, values = body(each(lambda x, i=start: x[i : i + size], rows), shared)
        parts.append(part)
        totals |= {i: add(totals.get(i), x) for i, x in present(values)}
        count = len(values)
        del values
    joined = [joined_rows(column, lengths) for column in zip(*parts, strict=True)]
    return joined, [totals.get(i) for i in range(count)]


def joined_rows(parts: Sequence[Tensor | None], lengths: list[int]) -> Tensor | None:
    """Eager code may branch on the data, so only some slices may have a gradient."""
    like = next((part for part in parts if part is not None), None)
    if like is None:
        return None
    return ops.concatenate(
        [
            ops.zeros((length, *like.shape[1:]), like.dtype) if part is None else part
            for part, length in zip(parts, lengths, strict=True)
        ]
    )
