"""Slices as a scan over a rematerialized body, which jax differentiates by itself."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import keras
import numpy as np

from gradient_accumulator._backends import loops, slices
from gradient_accumulator._backends.jax.gradients import JaxGradients
from gradient_accumulator._backends.slices import Backward, Body, Tensors, each, present
from gradient_accumulator._keras import Hook, calls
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
        # An eager scan would compile anew at each call.
        if not _is_jitted():
            return loops.host_loop(once, rows, wide, size, _add)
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

    def with_gradient(
        self, results: Tensors, inputs: Tensors, backward: Backward
    ) -> Tensors:
        # jax may run these rules after the trace of a loop's body has ended. So they
        # get every tensor as an argument, and none from a closure.
        @jax.custom_vjp
        def call(results: Tensors, inputs: Tensors) -> Tensors:
            return results

        def push(results: Any, inputs: Any) -> Any:
            wanted = {i: None for i, x in present(inputs) if x.perturbed}
            results, inputs = (each(lambda x: x.value, xs) for xs in (results, inputs))
            return call(results, inputs), (inputs, wanted)

        def pull(saved: Any, gradients: Tensors) -> Any:
            (inputs, wanted), zero = saved, jax.custom_derivatives.SymbolicZero
            gradients = [None if isinstance(g, zero) else g for g in gradients]
            flags = [i in wanted for i in range(len(inputs))]
            return None, backward(gradients, flags, inputs)

        call.defvjp(push, pull, symbolic_zeros=True)
        return list(call(results, inputs))

    def is_symbolic(self, tensor: Tensor) -> bool:
        return self.is_recorded(self.constant(tensor))

    def is_recorded(self, tensor: Tensor) -> bool:
        return isinstance(tensor, jax.core.Tracer)

    def constant(self, tensor: Tensor) -> Tensor:
        return JaxGradients().detached(tensor)

    def transformations(self, tensors: Sequence[Tensor]) -> Any:
        return jax.extend.core.get_opaque_trace_state()

    def can_host_drive(self, tensors: Sequence[Tensor]) -> bool:
        return not (_is_jitted() or any(map(self.is_symbolic, tensors)))

    def vjp(
        self,
        function: Callable[[Tensors], Tensors],
        inputs: Tensors,
        wanted: list[bool],
        gradients: Tensors,
    ) -> Tensors:
        def chosen(sources: dict[int, Tensor]) -> dict[int, Tensor]:
            results = function([sources.get(i, x) for i, x in enumerate(inputs)])
            return {i: results[i] for i, _ in present(gradients)}

        results, pull = jax.vjp(chosen, {i: x for i, x in present(inputs) if wanted[i]})
        (by_input,) = pull(
            {i: g.astype(results[i].dtype) for i, g in present(gradients)}
        )
        return [by_input.get(i) for i in range(len(inputs))]

    def snapshot(self, value: Tensor, may_change: bool) -> Tensor:
        return value

    def saved(self, variable: Variable, may_change: bool = True) -> Tensor | None:
        # Keras's `fit` takes the values out of the variables.
        (value,) = stored([variable])
        is_gone = value is None or isinstance(value, jax.core.Tracer)
        return None if is_gone or value.is_deleted() else value

    def is_dense(self, tensor: Tensor) -> bool:
        return isinstance(tensor, jax.Array | np.ndarray)

    def may_trace(self, tensors: Sequence[Tensor]) -> bool:
        return any(map(self.is_recorded, tensors))

    def on_custom_gradient(self, notify: Callable[[], None]) -> list[Hook]:
        def note(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            notify()
            return original(*args, **kwargs)

        return [calls.on_callable(jax.custom_vjp, note)]

    def for_loops(self) -> list[Hook]:
        if jax.default_backend() != "cpu" or keras.distribution.distribution():
            return []
        # jax's rules for a convolution's gradients call it by its name in this module.
        module = inspect.getmodule(jax.lax.conv_general_dilated)
        return [calls.on_function(module, "conv_general_dilated", _channels_last)]


def _is_jitted() -> bool:
    # Only under `jit` is a new constant traced.
    return isinstance(jnp.zeros(()) + 0, jax.core.Tracer)


def _channels_last(
    _: str, convolve: Any, inputs: Tensor, kernel: Tensor, *args: Any, **options: Any
) -> Tensor:
    """XLA's fast CPU convolution needs this layout. Inside a loop, XLA won't add it."""
    layout = options.get("dimension_numbers")
    if not isinstance(layout, jax.lax.ConvDimensionNumbers):
        return convolve(inputs, kernel, *args, **options)
    # Each of these lists the axis of the batch or the filters, the channels, and space.
    (batch, channel, *space), (filters, depth, *window), (first, second, *rest) = layout
    last = inputs.ndim - 1
    image = (0, last, *range(1, last))
    usual = jax.lax.ConvDimensionNumbers(
        image, (last, last - 1, *range(last - 1)), image
    )
    outputs = convolve(
        inputs.transpose(batch, *space, channel),
        kernel.transpose(*window, depth, filters),
        *args,
        **{**options, "dimension_numbers": usual, "out_sharding": None},
    )
    return outputs.transpose(*np.argsort([first, *rest, second]))


def _add(total: Tensor | None, value: Tensor) -> Tensor:
    return slices.widened(value) + (0 if total is None else total)
