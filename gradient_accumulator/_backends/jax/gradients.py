"""Gradients of stateful code, from `jax.grad`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from gradient_accumulator._backends.protocols import Add, Gradients, Grads, Scalar
from gradient_accumulator._keras.optimizers import built_variables, loss_scaler
from gradient_accumulator._keras.variables import Sandbox, assign, current
from gradient_accumulator._kernel import Tensor, Variable


class JaxGradients(Gradients):
    def compute(
        self, function: Scalar, variables: Sequence[Variable], inputs: list[Tensor]
    ) -> tuple[Any, Grads, Grads]:
        if not variables and not inputs:
            return function(inputs)[1], [], []
        written: list[Variable] = []

        def stateless(values: list[Tensor], inputs: list[Tensor]) -> Any:
            with Sandbox(zip(variables, values, strict=True)) as sandbox:
                value, extra = function(inputs)
            written.extend(variable for variable, _ in sandbox.writes)
            return value, (extra, [value for _, value in sandbox.writes])

        differentiate = jax.grad(stateless, argnums=(0, 1), has_aux=True)
        gradients, (extra, new) = differentiate([v.value for v in variables], inputs)
        assign(written, new)
        return extra, *gradients

    def add_weighted(
        self, function: Scalar, variables: Sequence[Variable], add: Add, is_narrow: bool
    ) -> Any:
        if is_narrow:  # A large weight on the loss would overflow in the backward pass.
            return super().add_weighted(function, variables, add, is_narrow)

        # Weighting the loss leaves no product between a gradient and its sum. XLA can
        # then scatter an embedding's rows straight into the sum.
        def weighted(inputs: list[Tensor]) -> tuple[Tensor, Any]:
            value, extra = function(inputs)
            return value * jax.lax.stop_gradient(extra[0]), extra

        extra, gradients, _ = self.compute(weighted, variables, [])
        add(enumerate(gradients), 1.0)
        return extra

    @contextlib.contextmanager
    def apart(self, variables: Sequence[Variable]) -> Iterator[None]:
        with Sandbox((v, self.detached(current(v))) for v in variables) as sandbox:
            yield
        for variable, value in sandbox.writes:
            variable.assign(value)

    def depends(
        self, function: Callable[[list[Tensor]], Tensor], inputs: list[Tensor]
    ) -> bool:
        is_traced = []

        # jax gives zeros for no gradient, but only traces values that have one.
        def noting(inputs: list[Tensor]) -> tuple[Tensor, None]:
            is_traced.append(hasattr(function(inputs), "primal"))
            return jax.numpy.zeros(()), None

        self.compute(noting, [], inputs)
        return is_traced[0]

    def on_gradient(self, value: Tensor, notify: Callable[[], None]) -> None:
        def rule(values: Any, tangents: Any) -> Any:
            notify()
            return values[0], tangents[0]

        if isinstance(value, jax.core.Tracer):
            identity = jax.custom_jvp(lambda x: x)
            identity.defjvp(rule)
            identity(value)

    def apply(self, optimizer: Any, grads: Grads, variables: list[Variable]) -> None:
        if loss_scaler(optimizer) is not optimizer:
            super().apply(optimizer, grads, variables)
            return
        # A loss scaler's `apply` writes inside a `cond`, which jax can't trace.
        known = built_variables(optimizer)
        by_position = dict(
            zip(self.positions(optimizer, variables), grads, strict=True)
        )
        weights, state = optimizer.stateless_apply(
            [variable.value for variable in optimizer.variables],
            [by_position.get(position) for position in range(len(known))],
            [variable.value for variable in known],
        )
        assign([*known, *optimizer.variables], [*weights, *state])

    def project(self, values: Tensor, factors: Tensor) -> Tensor:
        return jax.numpy.matmul(values, factors, precision="highest")

    def detached(self, value: Tensor) -> Tensor:
        # The tracer died with its `grad`, but the value that it wrapped lives on.
        while isinstance(value, jax.core.Tracer) and hasattr(value, "primal"):
            value = value.primal
        return super().detached(value)
