"""The state that a layer's own code keeps in Python attributes, outside variables."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import keras

from gradient_accumulator._kernel import Tensor

T = TypeVar("T")
_SIMPLE = (int, float, str)


def held(layer: keras.Layer) -> Iterator[Any]:
    """The layer's attributes, and what those hold that are containers or objects."""
    for value in list(vars(layer).values()):
        if isinstance(value, dict):
            yield from value.values()
        elif isinstance(value, list | tuple):
            yield from value
        elif is_tensor(value) or isinstance(value, keras.Layer | keras.Variable):
            yield value
        else:
            yield from [value, *getattr(value, "__dict__", {}).values()]


def tensors(layer: keras.Layer) -> list[Tensor]:
    """The tensors among the layer's own attributes."""
    return list(filter(is_tensor, _plain(layer).values()))


def switches(layer: keras.Layer) -> Hashable:
    """Which of the layer's public flags and rates are on, and so what it may do."""
    return tuple(
        name
        for name, value in vars(layer).items()
        if isinstance(value, int | float) and value and not name.startswith("_")
    )


class Snapshot:
    """The flags, counters and tensors that some layers have now."""

    def __init__(self, layers: Iterable[keras.Layer]) -> None:
        self._saved = [(layer, _plain(layer)) for layer in layers]
        self._unset = [
            [name for name, value in vars(layer).items() if value is None]
            for layer, _ in self._saved
        ]

    def restore(self) -> None:
        """Also removes those that have been set since."""
        for (layer, saved), unset in zip(self._saved, self._unset, strict=True):
            for name in _plain(layer).keys() - saved.keys():
                del vars(layer)[name]
                vars(layer).update({name: None} if name in unset else {})
        self.reset()

    def reset(self) -> None:
        for layer, saved in self._saved:
            vars(layer).update(saved)

    def during(self, function: Callable[[], T]) -> T:
        """Calls `function` with the layers as they were, and then undoes that."""
        now = [
            {name: vars(layer)[name] for name in saved if name in vars(layer)}
            for layer, saved in self._saved
        ]
        try:
            self.reset()
            return function()
        finally:
            for (layer, _), values in zip(self._saved, now, strict=True):
                vars(layer).update(values)


def _plain(layer: keras.Layer) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(layer).items()
        if name != "built" and (isinstance(value, _SIMPLE) or is_tensor(value))
    }


def is_tensor(value: Any) -> bool:
    # TensorFlow's own test is slow, and most attributes are no tensors.
    may_be = hasattr(type(value), "shape") and not isinstance(value, keras.Variable)
    return may_be and bool(keras.ops.is_tensor(value))
