"""Compiles stateful code, and lets it reuse the buffers that it replaces."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np

from gradient_accumulator._backends import protocols
from gradient_accumulator._backends.jax.executables import shared_jit
from gradient_accumulator._backends.jax.heap import trimmed_after_compiling
from gradient_accumulator._backends.jax.per_device import (
    PerDevice,
    check_places_nothing,
)
from gradient_accumulator._backends.jax.replicas import DeviceReplicas
from gradient_accumulator._backends.jax.signals import holding_signals
from gradient_accumulator._backends.protocols import Body, Branch, Function, T
from gradient_accumulator._keras.variables import (
    Sandbox,
    assign,
    current,
    store,
    stored,
)
from gradient_accumulator._kernel import Tensor, Variable


def _jitted(function: Function) -> protocols.Compiled:
    donated = {id(variable): variable for variable in function.donated}
    others = {id(v): v for v in function.state if id(v) not in donated}
    variables = [*donated.values(), *others.values()]
    positions = {id(variable): index for index, variable in enumerate(variables)}
    donates_weights = any(variable.trainable for variable in function.donated)
    replicas = function.replicas
    is_per_device = isinstance(replicas, DeviceReplicas)
    is_sharded = keras.distribution.distribution() is not None and not is_per_device

    def stateless(
        donated_values: list[Tensor], lent: list[Tensor], *arguments: Any
    ) -> Any:
        with Sandbox(zip(variables, [*donated_values, *lent], strict=True)) as sandbox:
            result = function.call(*arguments)
        # A donated buffer is gone after the call, so even an unwritten one comes back.
        new = dict(enumerate(donated_values))
        for variable, value in sandbox.writes:
            if id(variable) not in positions:
                raise ValueError(
                    f"The step writes to {variable.path!r}, which is no part of "
                    "the model. On jax, make its layer an attribute of the model."
                )
            sharding = stored([variable])[0].sharding if is_sharded else None
            if isinstance(sharding, jax.sharding.NamedSharding):
                value = jax.lax.with_sharding_constraint(value, sharding)
            new[positions[id(variable)]] = value
        return result, new

    if isinstance(replicas, DeviceReplicas):
        jitted: Any = PerDevice(stateless, replicas)
    elif function.executables is None or is_sharded:
        jitted = jax.jit(stateless, donate_argnums=0)
    else:
        jitted = shared_jit(stateless, function.executables)

    def run(*arguments: Any) -> Any:
        donated_values = stored(donated.values())

        def call() -> Any:
            with trimmed_after_compiling():
                lent = stored(others.values())
                result, new = jitted(donated_values, lent, *arguments)
            store([variables[position] for position in new], new.values())
            return result

        # Sums can be made again. Until the buffers are taken, as while compiling, an
        # interrupt does no harm either.
        if not donates_weights:
            return call()
        return holding_signals(
            lambda: any(x.is_deleted() for x in donated_values), call
        )

    def in_rounds(items: Sequence[Any], /, *shared: Any) -> list[Any]:
        size = replicas.local
        rounds = (items[start : start + size] for start in range(0, len(items), size))
        return [result for each in rounds for result in run(each, *shared)]

    if is_per_device:
        return in_rounds
    return lambda items, /, *shared: [run(x, *shared) for x in items]


class JaxCompiling(protocols.Compiling):
    fails_late = True

    def compile(self, function: Function) -> protocols.Compiled:
        if self.is_traced(function.mode):
            return _jitted(function)
        return lambda items, /, *shared: [function.call(x, *shared) for x in items]

    def is_traced(self, mode: protocols.Mode) -> bool:
        return mode == "XLA"

    def trace(self, function: Function, arguments: Sequence[Any]) -> None:
        if not self.is_traced(function.mode):
            super().trace(function, arguments)
            return
        for argument in arguments:
            # A variable that it wrote for real would be left holding a tracer.
            with Sandbox():
                # jax would reuse the trace of a function that it has seen.
                traced = jax.make_jaxpr(functools.partial(function.call))(argument)
            if isinstance(function.replicas, DeviceReplicas):
                check_places_nothing(traced.jaxpr)

    def concrete(self, value: Tensor) -> np.ndarray[Any, Any] | None:
        value = value.value if isinstance(value, keras.Variable) else value
        return None if isinstance(value, jax.core.Tracer) else np.asarray(value)

    def _traced_repeat(self, count: Tensor, size: Any, body: Body[T], carried: T) -> T:
        written: list[Variable] = []

        def run(start: Tensor, carried: T, values: list[Tensor]) -> Any:
            with Sandbox(zip(written, values, strict=True)) as sandbox:
                carried = body(start, size, carried)
            written[:] = (variable for variable, _ in sandbox.writes)
            return carried, [value for _, value in sandbox.writes]

        # The loop must carry the variables, so first see which the body writes.
        jax.eval_shape(lambda: run(count, carried, []))
        carried, values = jax.lax.fori_loop(
            0,
            (count + size - 1) // size,
            lambda number, both: run(number * size, *both),
            (carried, list(map(current, written))),
        )
        assign(written, values)
        return carried

    def _traced_cond(self, holds: Tensor, then: Branch, otherwise: Branch) -> None:
        written: dict[int, Variable] = {}

        def run(branch: Branch) -> list[Tensor]:
            with Sandbox() as sandbox:
                branch()
                written.update((id(v), v) for v, _ in sandbox.writes)
                return [variable.value for variable in written.values()]

        # Both branches must return the same variables, so first see which they write.
        branches = [functools.partial(run, branch) for branch in (then, otherwise)]
        for branch in branches:
            jax.eval_shape(lambda branch=branch: branch())
        assign(list(written.values()), jax.lax.cond(holds, *branches))
