"""Slices as a scan over a rematerialized body, which jax differentiates by itself."""

import jax
import jax.numpy as jnp

from gradient_accumulator._backends import slices
from gradient_accumulator._backends.slices import Body, Tensors, each
from gradient_accumulator._keras.variables import stored
from gradient_accumulator._kernel import Tensor, Variable


class JaxSlices(slices.Slices):
    assign_cuts_gradients = False

    def map(
        self, body: Body, rows: Tensors, shared: Tensors, size: int
    ) -> tuple[Tensors, Tensors]:
        # The slices' gradients are summed in the dtype of what they share.
        def narrowed(part: Tensors, wide: Tensors) -> tuple[Tensors, Tensors]:
            return body(part, each(lambda x, like: x.astype(like.dtype), wide, shared))

        once, wide = jax.checkpoint(narrowed), each(slices.widened, shared)
        # Only under `jit` is a new constant traced. An eager scan would compile anew.
        if not isinstance(jnp.zeros(()) + 0, jax.core.Tracer):
            return slices.host_loop(once, rows, wide, size, _add)
        count, rest = divmod(slices.count_of(rows), size)
        full = each(
            lambda x: x[: count * size].reshape(count, size, *x.shape[1:]), rows
        )

        def step(totals: Tensors, part: Tensors) -> tuple[Tensors, Tensors]:
            joined, summed = once(part, wide)
            return each(_add, totals, summed), joined

        _, like = jax.eval_shape(once, each(lambda x: x[0], full), wide)
        zeros = each(lambda x: slices.widened(jnp.zeros(x.shape, x.dtype)), like)
        totals, stacked = jax.lax.scan(step, zeros, full)
        joined = each(lambda x: x.reshape(count * size, *x.shape[2:]), stacked)
        if not rest:
            return joined, totals
        totals, last = step(totals, each(lambda x: x[-rest:], rows))
        return each(lambda *parts: jnp.concatenate(parts), joined, last), totals

    def snapshot(self, value: Tensor, may_change: bool) -> Tensor:
        return value

    def saved(self, variable: Variable, may_change: bool = True) -> Tensor | None:
        # Keras's `fit` takes the values out of the variables.
        (value,) = stored([variable])
        is_gone = value is None or isinstance(value, jax.core.Tracer)
        return None if is_gone or value.is_deleted() else value

    def is_dense(self, tensor: Tensor) -> bool:
        return isinstance(tensor, jax.Array)


def _add(total: Tensor | None, value: Tensor) -> Tensor:
    return slices.widened(value) + (0 if total is None else total)
