"""Reads and writes variables, and runs code without keeping what it writes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import keras
from keras import ops

from gradient_accumulator._keras.guards import changed, imported, private
from gradient_accumulator._keras.patching import Hook, before_method
from gradient_accumulator._kernel import Tensor, Variable

get_global = imported("backend.common.global_state:get_global_attribute")
set_global = imported("backend.common.global_state:set_global_attribute")
_Variable = imported("backend.common.variables:Variable")
_current_scope = imported("backend.common.stateless_scope:get_stateless_scope")


class Sandbox(keras.StatelessScope):
    """A scope that reads variables as they stand, and holds back every write.

    Args:
        values: Variables, each with a value to read in place of its own.
    """

    def __init__(self, values: Iterable[tuple[Variable, Tensor]] = ()) -> None:
        super().__init__(collect_losses=True)
        private(super(), "get_current_value")
        self._outer = _current_scope()
        self._values = {id(variable): value for variable, value in values}
        self._written: dict[int, Variable] = {}

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if private(self, "state_mapping"):
            raise changed("a variable was written without `add_update`")

    def add_update(self, update: tuple[Variable, Tensor]) -> None:
        variable, self._values[id(variable)] = update
        self._written[id(variable)] = variable

    def get_current_value(self, variable: Variable) -> Tensor:
        value = self._values.get(id(variable))
        return _value_in(self._outer, variable) if value is None else value

    @property
    def writes(self) -> list[tuple[Variable, Tensor]]:
        return [(v, self._values[key]) for key, v in self._written.items()]


class WatchedSandbox(Sandbox):
    """Also notes which variables are read.

    Args:
        values: As for `Sandbox`.
        on_write: Takes a variable's old and new value, and returns the one to keep.
    """

    def __init__(
        self,
        values: Iterable[tuple[Variable, Tensor]],
        on_write: Callable[[Tensor, Tensor], Tensor] = lambda old, new: new,
    ) -> None:
        super().__init__(values)
        self.reads: dict[int, Variable] = {}
        self._on_write = on_write

    def add_update(self, update: tuple[Variable, Tensor]) -> None:
        variable, value = update
        old = self.get_current_value(variable)
        super().add_update((variable, self._on_write(old, value)))

    def get_current_value(self, variable: Variable) -> Tensor:
        self.reads[id(variable)] = variable
        return super().get_current_value(variable)


def current(variable: Variable) -> Tensor:
    """A variable's value in the open scope, and in its own dtype."""
    return _value_in(_current_scope(), variable)


def scope() -> Any:
    """The open scope, which may give the variables other values."""
    return _current_scope()


def on_assign(handler: Callable[[Variable], None]) -> Hook:
    """Calls `handler(variable)` before each of Keras's ways to assign to it."""
    return before_method(_Variable, "assign", handler)


def _value_in(scope: Any, variable: Variable) -> Tensor:
    value = private(scope, "get_current_value")(variable) if scope else None
    return private(variable, "_value") if value is None else value


@contextlib.contextmanager
def only_if(condition: Tensor, among: Sequence[Any] | None = None) -> Iterator[None]:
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
    return ops.stop_gradient(ops.copy(current(variable)))


def raw_values(variables: Iterable[Variable]) -> list[Tensor]:
    """Each variable's `value`, at a fraction of that property's cost."""
    if _current_scope():
        return [variable.value for variable in variables]
    return stored(variables)


def stored(variables: Iterable[Variable]) -> list[Tensor]:
    """The tensors that the variables hold, whatever scope is open."""
    try:
        return [variable._value for variable in variables]
    except AttributeError as error:
        raise changed("`_value` is gone") from error


def store(variables: Sequence[Variable], values: Iterable[Tensor]) -> None:
    """Undoes `stored`, without the checks and conversions of `assign`."""
    stored(variables[:1])
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


def assign(variables: Iterable[Variable], values: Iterable[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def state_variable(shape: Any, dtype: str, name: str, **options: Any) -> Variable:
    """A variable that is never trained, nor cast under mixed precision."""
    # TensorFlow keeps an int32 variable on the host, where XLA on a GPU can't reach it.
    # Keras's dtype "int" is int64 on TensorFlow, and int32 on the other backends.
    if keras.backend.standardize_dtype(dtype) == "int32":
        dtype = "int"
    options = {"initializer": "zeros", "autocast": False, "trainable": False, **options}
    return keras.Variable(shape=tuple(shape), dtype=dtype, name=name, **options)


def is_autocast(variable: Variable) -> bool:
    """Whether a layer reads it in the dtype in which that computes."""
    return bool(private(variable, "_autocast"))


def layout_of(variable: Any) -> Any:
    """On jax, how a variable is cut over the devices. Anything else has no layout."""
    return private(variable, "_layout") if isinstance(variable, _Variable) else None


def local_variable(shape: Any, dtype: str, name: str, layout: Any = None) -> Variable:
    """One that each replica adds to on its own, and whose sum the host reads."""
    options = {"synchronization": "on_read", "aggregation": "sum", "layout": layout}
    return state_variable(shape, dtype, name, **options)


def sparse_lookups(functional: Any, tables: Iterable[Tensor]) -> Hook:
    """Has `torch.nn.functional` give these embedding tables sparse gradients.

    A lookup that this misses is slower, but still right.
    """
    known = set(map(id, tables))

    def lookup(embedding: Any, *args: Any, **options: Any) -> Tensor:
        # This is the form in which `keras.ops.take` calls it.
        if len(args) == 2 and not options and id(args[1]) in known:
            return embedding(*args, sparse=True)
        return embedding(*args, **options)

    return Hook(functional, "embedding", lookup)
