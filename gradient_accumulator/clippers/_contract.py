"""What a clipper is, and how one is named, found and saved."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import keras
import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import MONITORED, check_options
from gradient_accumulator._keras import state_variable
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator._registry import P, Registry


class Clipper:
    """A callable ``(gradients, variables) -> gradients`` that can be saved.

    A clipper without state can be a plain function. For one with state, subclass
    this: take options in ``__init__``, create state in :meth:`build`, and do the
    work in :meth:`clip`. The state is saved with the model.
    """

    _name: str | None
    _options: dict[str, Any]
    # Each variable, with its initializer.
    _state: list[tuple[Variable, Any]]
    _logs: dict[str, Variable]
    _built_for: list[Variable] | None

    def __new__(cls, *args: Any, **options: Any) -> Self:
        # Setting up here spares a subclass from calling `super().__init__()`.
        self = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        self._name = registry.name_of(cls)
        self._options = {**dict(zip(names, args, strict=False)), **options}
        self._state, self._logs = [], {}
        self._built_for = None
        return self

    def __init__(self) -> None:
        pass

    def set_model(self, model: keras.Model) -> None:
        """Learns which model is trained, ahead of :meth:`build`.

        In a loop of your own there is none to be found, so call this yourself.
        """

    def build(self, variables: Sequence[Variable]) -> None:
        """Creates state, with :meth:`add_variable`, before the first call."""

    def clip(self, gradients: list[Tensor], variables: list[Variable]) -> list[Tensor]:
        """Returns the clipped gradients. They arrive dense, and none is ``None``."""
        raise NotImplementedError(f"`{type(self).__name__}` must define `clip`.")

    def add_variable(
        self,
        shape: Sequence[int] = (),
        initializer: Any = "zeros",
        dtype: str = "float32",
        name: str = "state",
    ) -> Variable:
        """Creates a ``keras.Variable`` that is saved and restored.

        On TensorFlow, ``"int32"`` gives an int64 variable, as XLA on a GPU can't read
        one of int32.
        """
        variable = state_variable(shape, dtype, name, initializer=initializer)
        self._state.append((variable, initializer))
        return variable

    def add_log(self, name: str) -> Variable:
        """Like :meth:`add_variable`, for a float32 scalar that is also logged."""
        taken = {"loss", "skipped_windows", *MONITORED, *self._logs}
        if not isinstance(name, str) or not name or name in taken:
            raise ValueError(
                f"A log's `name` must be a string other than {sorted(taken)}. "
                f"Received: name={name!r}."
            )
        # Keras allows no slash in a variable's name, where TensorBoard groups by it.
        self._logs[name] = self.add_variable(name=name.replace("/", "_"))
        return self._logs[name]

    @property
    def variables(self) -> list[Variable]:
        """The state."""
        return [variable for variable, _ in self._state]

    def __call__(
        self, gradients: Sequence[Tensor | None], variables: Sequence[Variable]
    ) -> list[Tensor | None]:
        """Clips the gradients. A ``None`` stays ``None``."""
        if len(gradients) != len(variables):
            raise ValueError(
                "`gradients` and `variables` must match one to one. Received: "
                f"{len(gradients)} gradients and {len(variables)} variables."
            )
        if self._built_for is None:
            prepare(self, variables)
        present = [i for i, gradient in enumerate(gradients) if gradient is not None]
        dense = [backend.gradients.dense(gradients[i]) for i in present]
        clipped = (
            self.clip(list(dense), [variables[i] for i in present]) if dense else []
        )
        self._check_result(dense, clipped)
        by_position = dict(zip(present, clipped, strict=True))
        return [by_position.get(i) for i in range(len(gradients))]

    def _check_result(self, gradients: list[Tensor], clipped: Any) -> None:
        expected = [tuple(gradient.shape) for gradient in gradients]
        if isinstance(clipped, list | tuple):
            clipped = [tuple(g.shape) if hasattr(g, "shape") else g for g in clipped]
        is_right = isinstance(clipped, list) and len(clipped) == len(expected)
        if not is_right or not all(map(_fits, clipped, expected)):
            raise ValueError(
                f"The clipper {self!r} must return one gradient for each that it is "
                f"given, with the shapes {expected}. It returned: {clipped!r}."
            )

    def get_config(self) -> dict[str, Any]:
        """The name and options, which :func:`get_clipper` takes back."""
        if self._name is None:
            raise ValueError(
                f"The clipper {self!r} cannot be saved, as it has no name. Decorate "
                'it with `@register_clipper("my_name")`.'
            )
        options = keras.saving.serialize_keras_object(self._options)
        return {"name": self._name, "options": options}

    def __repr__(self) -> str:
        options = ", ".join(f"{key}={value!r}" for key, value in self._options.items())
        return f"{self._name or type(self).__name__}({options})"


class _FunctionClipper(Clipper):
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function = function
        self._name = registry.name_of(function)
        self._options = options

    def clip(self, gradients: list[Tensor], variables: list[Variable]) -> list[Tensor]:
        clipped: list[Tensor] = self._function(gradients, variables, **self._options)
        return clipped

    def __repr__(self) -> str:
        return super().__repr__() if self._name else repr(self._function)


def _fits(shape: Any, expected: tuple[int | None, ...]) -> bool:
    if not isinstance(shape, tuple) or len(shape) != len(expected):
        return False
    return all(
        None in pair or pair[0] == pair[1] for pair in zip(shape, expected, strict=True)
    )


ClipperLike: TypeAlias = str | Mapping[str, Any] | Callable[..., Any]
registry = Registry("clipper", "clippers", ("gradients", "variables"), Clipper)


def register_clipper(name: str, *, overwrite: bool = False) -> Callable[[P], P]:
    """A decorator that names a clipper function, or a subclass of :class:`Clipper`.

    Args:
        name: What users pass as ``clipper=``, and what saved files hold.
        overwrite: Whether to replace another clipper of that name.
    """
    return registry.register(name, overwrite)


def list_clippers() -> list[str]:
    """The names of the registered and the installed clippers."""
    return registry.names()


def get_clipper(clipper: ClipperLike, /, **options: Any) -> Clipper:
    """Returns a callable ``(gradients, variables) -> gradients``.

    Args:
        clipper: A name, a config (``{"name": ..., "options": {...}}``), a function
            or a :class:`Clipper`, which comes back as it is.
        **options: The clipper's own options.
    """
    if isinstance(clipper, Clipper):
        check_options("a clipper that is already made", lambda: None, options, skip=0)
        return clipper
    if isinstance(clipper, Mapping):
        clipper, saved = registry.parse(clipper)
        options = {**keras.saving.deserialize_keras_object(saved), **options}
    plugin = clipper if callable(clipper) else registry.get(clipper)
    name = clipper if isinstance(clipper, str) else registry.name_of(plugin)
    registry.validate(name or "given", plugin)
    is_class = inspect.isclass(plugin)
    check_options(
        f"the clipper {name or plugin!r}", plugin, options, 0 if is_class else 2
    )
    made: Clipper = plugin(**options) if is_class else _FunctionClipper(plugin, options)
    made._name = name
    return made


def prepare(clipper: Clipper, variables: Sequence[Variable]) -> None:
    """Builds the clipper for these variables, unless it already is."""
    if clipper._built_for is None or serves_others(clipper, variables):
        clipper._state, clipper._logs = [], {}
        with backend.compiling.outside_trace():
            clipper.build(list(variables))
        clipper._built_for = list(variables)


def restart(clipper: Clipper) -> bool:
    """Gives the state its initial values. Returns whether that changed any."""
    has_changed = False
    for variable, initializer in clipper._state:
        shape, dtype = variable.shape, variable.dtype
        initial = state_variable(shape, dtype, "initial", initializer=initializer)
        has_changed |= not np.array_equal(variable.numpy(), initial.numpy())
        variable.assign(initial.value)
    return has_changed


def serves_others(clipper: Clipper, variables: Sequence[Variable]) -> bool:
    """Whether the clipper was built for other variables than these."""
    known = clipper._built_for
    return known is not None and list(map(id, known)) != list(map(id, variables))


def logs_of(clipper: Clipper) -> dict[str, Variable]:
    return clipper._logs
