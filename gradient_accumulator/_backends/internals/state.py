"""Running Keras code without keeping its effects on variables."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
from keras import ops
from keras.src import backend as keras_backend
from keras.src.backend.common import global_state, stateless_scope

from gradient_accumulator._backends.internals.patching import intercepted
from gradient_accumulator._kernel import Tensor, Variable


class Sandbox(keras.StatelessScope):
    """A scope that reads variables as they stand, and holds back every write."""

    def __init__(self, values: Iterable[tuple[Variable, Tensor]] = ()) -> None:
        super().__init__(collect_losses=True)
        self._outer = stateless_scope.get_stateless_scope()
        self.state_mapping = {id(variable): value for variable, value in values}
        self._written: dict[int, Variable] = {}

    def __enter__(self) -> "Sandbox":
        super().__enter__()
        return self

    def add_update(self, update: tuple[Variable, Tensor]) -> None:
        super().add_update(update)
        self._written[id(update[0])] = update[0]

    def get_current_value(self, variable: Variable) -> Tensor:
        value = self.state_mapping.get(id(variable))
        if value is None and self._outer is not None:
            value = self._outer.get_current_value(variable)
        return variable._value if value is None else value

    @property
    def writes(self) -> list[tuple[Variable, Tensor]]:
        return [(v, self.state_mapping[key]) for key, v in self._written.items()]


@contextlib.contextmanager
def only_if(
    condition: Tensor, among: Iterable[Variable] | None = None
) -> Iterator[None]:
    """Keeps the block's writes, or those `among` these, only if `condition` holds."""
    with Sandbox() as sandbox:
        yield
    chosen = None if among is None else set(map(id, among))
    for variable, value in sandbox.writes:
        if chosen is None or id(variable) in chosen:
            value = ops.where(condition, value, read(variable))
        variable.assign(value)


def read(variable: Variable) -> Tensor:
    """A variable's value in its own dtype, safe from later writes."""
    if not isinstance(variable, keras.Variable):
        return ops.copy(variable)
    scope = stateless_scope.get_stateless_scope()
    value = scope.get_current_value(variable) if scope else None
    value = variable._value if value is None else value
    return ops.stop_gradient(ops.copy(value))


def raw_values(variables: Iterable[Variable]) -> list[Tensor]:
    """The variables' own tensors, at a fraction of the cost of `value`."""
    if stateless_scope.in_stateless_scope():
        return [variable.value for variable in variables]
    return [variable._value for variable in variables]


def local_variable(shape: Iterable[int], dtype: str, name: str) -> Variable:
    """Zeros that each replica adds to on its own; the host reads their sum."""
    return state_variable(
        shape, dtype, name, synchronization="on_read", aggregation="sum"
    )


def state_variable(
    shape: Iterable[int], dtype: str, name: str, **options: Any
) -> Variable:
    """A variable that is never trained, nor cast under mixed precision."""
    options = {"initializer": "zeros", "autocast": False, **options}
    return keras.Variable(
        shape=tuple(shape), dtype=dtype, name=name, trainable=False, **options
    )


def seed_states(model: keras.Model) -> list[Variable]:
    """The variables behind the model's random numbers, and Keras's global one."""
    generators = [g for x in model._flatten_layers() for g in x._seed_generators]
    generators.append(global_state.get_global_attribute("global_seed_generator"))
    return [generator.state for generator in generators if generator is not None]


@contextlib.contextmanager
def without_randomness() -> Iterator[None]:
    """Replaces the draws of `keras.random` by constants, whatever the batch."""

    def filled(shape: Any, value: Tensor, dtype: Any) -> Tensor:
        dtype = dtype or keras.config.floatx()
        return ops.zeros(shape, dtype) + ops.cast(value, dtype)

    def normal(
        _: Any, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, **rest: Any
    ) -> Tensor:
        return filled(shape, mean + stddev / 2, rest.get("dtype"))

    def uniform(
        _: Any, shape: Any, minval: Any = 0.0, maxval: Any = 1.0, **rest: Any
    ) -> Tensor:
        return filled(shape, (minval + maxval) / 2, rest.get("dtype"))

    def integers(_: Any, shape: Any, minval: Any, maxval: Any, **rest: Any) -> Tensor:
        return filled(shape, minval, rest.get("dtype", "int32"))

    stand_ins: dict[str, Any] = {
        "dropout": lambda _, inputs, *args, **kwargs: inputs,
        "normal": normal,
        "truncated_normal": normal,
        "uniform": uniform,
        "randint": integers,
    }
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(intercepted(keras_backend.random, name, stand_in))
        yield
