"""What a normalization is, and how one is named, found and saved."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import keras

from gradient_accumulator._checks import check_options, check_steps
from gradient_accumulator._registry import P, Registry

registry = Registry("normalization", "normalizations", ("layer", "steps"))

# The built-in functions whose effect the model strategy gets without converting.
IN_ENGINE: dict[Callable[..., Any], str] = {}


@dataclasses.dataclass(frozen=True)
class Normalization:
    """A normalization function, bound to its options."""

    name: str | None
    function: Callable[..., Any]
    options: dict[str, Any]

    @property
    def mode(self) -> str | None:
        """How the model strategy treats batch norm in place; None if it converts."""
        return IN_ENGINE.get(self.function)

    def __call__(self, layer: keras.Layer, steps: int = 1) -> keras.Layer:
        result = self.function(layer, check_steps(steps), **self.options)
        if not isinstance(result, keras.Layer):
            raise TypeError(
                f"The normalization {self.name or self.function!r} must return a "
                f"Keras layer. It returned: {result!r}."
            )
        return result

    def get_config(self) -> dict[str, Any]:
        options = keras.saving.serialize_keras_object(self.options)
        return {"name": self.name, "options": options}


NormalizationLike: TypeAlias = str | Mapping[str, Any] | Callable[..., Any]


def register_normalization(name: str, *, overwrite: bool = False) -> Callable[[P], P]:
    """A decorator that names a function ``(layer, steps, **options) -> layer``.

    The function gets a batch norm layer, and returns the layer to take its place.

    Args:
        name: What users pass as ``normalization=``.
        overwrite: Whether to replace another normalization of that name.
    """
    return registry.register(name, overwrite)


def list_normalizations() -> list[str]:
    """The names of the registered and the installed normalizations."""
    return registry.names()


def get_normalization(
    normalization: NormalizationLike, /, **options: Any
) -> Normalization:
    """Returns a callable ``(layer, steps=1) -> layer``, to pass as ``normalization=``.

    Args:
        normalization: A name, a config (``{"name": ..., "options": {...}}``), a
            function, or an earlier result of this function.
        **options: The normalization's own options.
    """
    if isinstance(normalization, Normalization):
        name, function = normalization.name, normalization.function
        options = {**normalization.options, **options}
    elif callable(normalization):
        name, function = registry.name_of(normalization), normalization
        registry.validate(name or "given", function)
    else:
        if isinstance(normalization, Mapping):
            normalization, saved = registry.parse(normalization)
            options = {**keras.saving.deserialize_keras_object(saved), **options}
        name, function = normalization, registry.get(normalization)
    check_options(f"the normalization {name or function!r}", function, options, skip=2)
    return Normalization(name, function, options)
