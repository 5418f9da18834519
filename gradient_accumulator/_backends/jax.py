"""jax: turns stateful code into state in, state out, and compiles that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from gradient_accumulator._backends import base
from gradient_accumulator._backends.internals import optimizers
from gradient_accumulator._backends.internals.loop import Logs, WindowedLoop
from gradient_accumulator._backends.internals.losses import has_mask
from gradient_accumulator._backends.internals.patching import intercepted
from gradient_accumulator._backends.internals.state import Sandbox
from gradient_accumulator._kernel import Tensor, Variable


class _Compiled(base.Compiled):
    @property
    def is_eager(self) -> bool:
        return bool(self.model.run_eagerly or not self.model.jit_compile)

    @functools.cached_property
    def _variables(self) -> tuple[list[Variable], list[Variable]]:
        donated = {id(variable): variable for variable in self.donated()}
        kept = {id(v): v for v in self.state() if id(v) not in donated}
        return list(donated.values()), list(kept.values())

    @functools.cached_property
    def _jitted(self) -> Callable[..., Any]:
        donated, kept = self._variables
        variables = [*donated, *kept]
        places = {id(variable): index for index, variable in enumerate(variables)}
        is_sharded = keras.distribution.distribution() is not None

        def pure(given: list[Tensor], held: list[Tensor], *arguments: Any) -> Any:
            with Sandbox(zip(variables, [*given, *held], strict=True)) as sandbox:
                result = self.function(*arguments)
            new = dict(enumerate(given))
            for variable, value in sandbox.writes:
                if id(variable) not in places:
                    raise ValueError(
                        f"The step writes to {variable.path!r}, which is no part of "
                        "the model. On jax, make its layer an attribute of the model."
                    )
                if is_sharded:
                    value = _laid_out(value, variable._value.sharding)
                new[places[id(variable)]] = value
            return result, new

        jitted: Callable[..., Any] = jax.jit(pure, donate_argnums=0)
        return jitted

    def map(self, arguments: Sequence[Any], *shared: Any) -> list[Any]:
        if self.is_eager:
            return super().map(arguments, *shared)
        donated, kept = self._variables
        variables, results = [*donated, *kept], []
        for argument in arguments:
            values = [v._value for v in donated], [v._value for v in kept]
            result, new = self._jitted(*values, argument, *shared)
            for place, value in new.items():
                variables[place]._value = value
            results.append(result)
        return results

    def trace(self, arguments: Sequence[Any], *shared: Any) -> None:
        if self.is_eager:
            super().trace(arguments, *shared)
        else:
            jax.eval_shape(self.function, *arguments, *shared)


class _Loop(WindowedLoop):
    def _maybe_symbolic_build(
        self, iterator: Any = None, data_batch: Any = None
    ) -> None:
        if "_enumerate_iterator" not in vars(iterator):
            super()._maybe_symbolic_build(iterator, data_batch)
        self._regroup(iterator)

    def _step_function(self, step: Callable[[Any], Logs]) -> Callable[..., Any]:
        stateful = super()._step_function(step)

        @functools.cache
        def groups(count: int) -> list[list[Variable]]:
            return _state_groups(self, with_optimizer=count == 4)

        # Keras carries the state from step to step. The engine keeps it in the
        # variables instead, so that they hold live buffers whatever goes wrong.
        def function(state: Any, data: Any) -> Any:
            for variables, values in zip(groups(len(state)), state, strict=True):
                for variable, value in zip(variables, values, strict=True):
                    variable._value = value
            self._jax_state_synced = True
            logs = stateful(data)
            return logs, tuple([v._value for v in one] for one in groups(len(state)))

        return function


class _Jax(base.Backend):
    compiled = _Compiled
    loop = _Loop
    fails_late = True
    optimizer_reaches_layers = False

    def gradients(
        self,
        objective: base.Objective,
        variables: Sequence[Variable],
        inputs: list[Tensor],
    ) -> tuple[Any, base.Gradients, base.Gradients]:
        if not variables and not inputs:
            return objective(inputs)[1], [], []
        written: list[Variable] = []

        def pure(values: list[Tensor], inputs: list[Tensor]) -> Any:
            with Sandbox(zip(variables, values, strict=True)) as sandbox:
                value, extra = objective(inputs)
            written.extend(variable for variable, _ in sandbox.writes)
            return value, (extra, [value for _, value in sandbox.writes])

        differentiate = jax.grad(pure, argnums=(0, 1), has_aux=True)
        gradients, (extra, new) = differentiate([v.value for v in variables], inputs)
        _assign(written, new)
        return extra, *gradients

    def pour_gradients(
        self,
        objective: base.Objective,
        variables: Sequence[Variable],
        sink: base.Sink,
        is_full_precision: bool,
    ) -> Any:
        if not is_full_precision:  # A large weight would overflow on the way back.
            return super().pour_gradients(objective, variables, sink, False)

        # With no product in between, XLA scatters a lookup's rows into the sum.
        def weighted(inputs: list[Tensor]) -> tuple[Tensor, Any]:
            value, pair = objective(inputs)
            return value * jax.lax.stop_gradient(pair[0]), pair

        pair, gradients, _ = self.gradients(weighted, variables, [])
        sink(enumerate(gradients), 1.0)
        return pair

    def is_out_of_memory(self, error: BaseException) -> bool:
        signs = ("RESOURCE_EXHAUSTED", "Out of memory")
        is_runtime = isinstance(error, RuntimeError | ValueError)
        return is_runtime and any(sign in str(error) for sign in signs)

    def replicas(self, owner: Any) -> base.Replicas:
        # One program runs on all devices, and jax sums over them by itself.
        replicas, distribution = base.Replicas(), keras.distribution.distribution()
        if distribution is not None:
            is_known = isinstance(distribution, keras.distribution.DataParallel)
            if not is_known or jax.process_count() > 1:
                raise ValueError(
                    f"`{type(distribution).__name__}` on {jax.process_count()} "
                    "process(es) is not supported. Use `DataParallel` in one process."
                )
            replicas.width = int(np.prod(distribution.device_mesh.shape))
        return replicas

    def detached(self, value: Tensor) -> Tensor:
        # The tracer died with its `grad`, but the value that it wrapped lives on.
        while isinstance(value, jax.core.Tracer) and hasattr(value, "primal"):
            value = value.primal
        return super().detached(value)

    def concrete(self, value: Tensor) -> np.ndarray[Any, Any] | None:
        value = value.value if isinstance(value, keras.Variable) else value
        return None if isinstance(value, jax.core.Tracer) else np.asarray(value)

    def traced_cond(
        self, holds: Tensor, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        written: dict[int, Variable] = {}

        def run(branch: Callable[[], None]) -> list[Tensor]:
            with Sandbox() as sandbox:
                branch()
                written.update((id(v), v) for v, _ in sandbox.writes)
                return [variable.value for variable in written.values()]

        # Both branches must return the same variables, so first see which they write.
        branches = [functools.partial(run, branch) for branch in (then, otherwise)]
        for branch in branches:
            jax.eval_shape(lambda branch=branch: branch())
        _assign(list(written.values()), jax.lax.cond(holds, *branches))

    def apply(
        self, optimizer: Any, gradients: base.Gradients, variables: Sequence[Variable]
    ) -> None:
        if optimizers.loss_scaler(optimizer) is not optimizer:
            super().apply(optimizer, gradients, variables)
            return
        # Its `apply` writes inside a `cond`, which jax can't trace.
        known = optimizers.built_variables(optimizer)
        positions = optimizers.positions(optimizer, variables)
        given = dict(zip(positions, gradients, strict=True))
        weights, state = optimizer.stateless_apply(
            [variable.value for variable in optimizer.variables],
            [given.get(position) for position in range(len(known))],
            [variable.value for variable in known],
        )
        _assign([*known, *optimizer.variables], [*weights, *state])

    def own_step(self, model: keras.Model, batch: Any, collect: base.Collector) -> Any:
        def divert(
            _: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
        ) -> Any:
            collect(list(grads), model.trainable_variables)
            return trainable_variables, optimizer_variables

        groups = _state_groups(model, with_optimizer=True)
        state = tuple([variable.value for variable in group] for group in groups)
        with intercepted(model.optimizer, "stateless_apply", divert):
            logs, after = model.train_step(tuple(map(list, state)), batch)
        for group in zip(groups, state, after, strict=True):
            for variable, old, new in zip(*group, strict=True):
                if new is not old:
                    variable.assign(new)
        return logs

    def is_masked(self, step: dict[str, Any]) -> bool:
        # `grad` has dropped the mask from `y_pred`, so trace the model once more.
        names = ("trainable_variables", "non_trainable_variables", "x")
        found = []

        def trace(*arguments: Any) -> None:
            found.append(has_mask(step["self"].stateless_call(*arguments)[0]))

        if all(name in step for name in names):
            jax.eval_shape(trace, *(step[name] for name in names))
        return any(found)

    def split(self, value: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        if not isinstance(value, jax.Array):
            return super().split(value, sizes)
        parts = list(_split(value, tuple(sizes)))
        devices = len(value.sharding.device_set)
        if devices == 1 or value.sharding.is_fully_replicated:
            return parts
        return [
            part if len(part) % devices else jax.device_put(part, value.sharding)
            for part in parts
        ]

    def without_tf32(self) -> Any:
        return jax.default_matmul_precision("highest")

    def is_lost(self, variable: Variable) -> bool:
        return variable._value is None or bool(variable._value.is_deleted())

    def wait(self, variables: Sequence[Variable]) -> None:
        variables[-1].value.block_until_ready()


@functools.partial(jax.jit, static_argnums=1)
def _split(value: Tensor, sizes: tuple[int, ...]) -> Any:
    return jax.numpy.split(value, np.cumsum(sizes[:-1]).tolist())


def _laid_out(value: Tensor, sharding: Any) -> Tensor:
    if isinstance(sharding, jax.sharding.NamedSharding):
        return jax.lax.with_sharding_constraint(value, sharding)
    return value


def _state_groups(model: keras.Model, with_optimizer: bool) -> list[list[Variable]]:
    """The variables behind the state that Keras passes to a step."""
    optimizer = [model.optimizer.variables] if with_optimizer else []
    layers = [model.trainable_variables, model.non_trainable_variables]
    return [*layers, *optimizer, model.metrics_variables]


def _assign(variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


BACKEND = _Jax()
