"""Has a compiler put some work after other work, by a dependence that changes no value.

Left to itself, a compiler merges a recomputation with the first run, or starts all of
them at once, and nothing is saved. XLA ignores control dependencies, and on a CPU it
drops its own barriers before it schedules. Only a flow of data holds everywhere.
"""

import math

from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.slices import Tensors, each, present
from gradient_accumulator._kernel import Tensor


def link(tensors: Tensors) -> Tensor | None:
    """A number that is known only once these are. Eager code needs none."""
    firsts = [
        ops.sum(
            ops.cast(ops.reshape(backend.gradients.detached(x), [-1])[:1], "float32")
        )
        for _, x in present(tensors)
        if _is_ordered(x)
    ]
    return ops.sum(ops.stack(firsts)) if firsts else None


def after(earlier: Tensors, tensors: Tensors) -> Tensors:
    """The same tensors, which can be used only once the `earlier` ones are known."""
    if not tensors or (number := link(earlier)) is None:
        return tensors
    # No number passes this test, not even NaN, but no compiler works that out.
    never = ops.greater(number, math.inf)
    return each(
        lambda x: ops.where(never, ops.zeros_like(x), x) if _is_ordered(x) else x,
        tensors,
    )


def _is_ordered(tensor: Tensor) -> bool:
    return backend.slices.is_symbolic(tensor) and ops.dtype(tensor) != "string"
