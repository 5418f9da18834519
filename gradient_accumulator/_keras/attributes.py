"""The state that a layer's own code keeps in Python attributes, outside variables."""

import inspect
from collections.abc import Callable, Iterable, Iterator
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


def switches(layer: keras.Layer) -> tuple[str, ...]:
    """Which of the layer's public flags and rates are on, and so what it may do."""
    return tuple(
        name
        for name, value in vars(layer).items()
        if isinstance(value, int | float) and value and not name.startswith("_")
    )


class SavedAttributes:
    """The flags, counters and tensors that some layers have now."""

    def __init__(self, layers: Iterable[keras.Layer]) -> None:
        self._saved = [(layer, _plain(layer)) for layer in layers]
        self._by_id = {id(layer): saved for layer, saved in self._saved}
        self._all = [dict(vars(layer)) for layer, _ in self._saved]

    def restore(self) -> None:
        """Also removes those that have been set since, except by building a layer."""
        for (layer, saved), before in zip(self._saved, self._all, strict=True):
            if layer.built and not before["built"]:
                continue
            for name in _plain(layer).keys() - saved.keys():
                del vars(layer)[name]
                vars(layer).update({name: before[name]} if name in before else {})
            vars(layer).update(saved)

    def have_changed(self, layers: Iterable[keras.Layer] | None = None) -> bool:
        """Whether any differs now, in these of the layers or else in all."""

        def is_same(new: Any, old: Any) -> bool:
            return new is old or (isinstance(new, _SIMPLE) and repr(new) == repr(old))

        chosen = (layer for layer, _ in self._saved) if layers is None else layers
        return not all(
            is_same(value, self._by_id[id(layer)].get(name))
            for layer in chosen
            if id(layer) in self._by_id
            for name, value in _plain(layer).items()
        )

    def reset(self) -> None:
        for layer, saved in self._saved:
            vars(layer).update(saved)


class SavedContainers:
    """The entries of some layers' dicts, lists and settings objects."""

    def __init__(self, layers: Iterable[keras.Layer]) -> None:
        holders = (x for layer in layers for x in list(_holders(layer))[1:])
        self._saved = [(holder, _copy(holder)) for holder in holders]

    def restore(self) -> None:
        """Undoes any change that has put a tensor there, as into a cache of masks."""
        for holder, saved in self._saved:
            if _tensor_ids(holder) <= _tensor_ids(saved):
                continue
            if not isinstance(holder, list):
                for name in holder.keys() - saved.keys():
                    del holder[name]
            _put_back([(holder, saved)])


def _tensor_ids(holder: Any) -> set[int]:
    entries = holder if isinstance(holder, list) else holder.values()
    parts = (x if isinstance(x, list | tuple) else [x] for x in entries)
    return {id(x) for part in parts for x in part if is_tensor(x)}


class Replay:
    """Calls a function with some layers' attributes as they are now, at a later time.

    That includes the entries of the dicts, lists and settings objects among them.
    """

    def __init__(self, layers: Iterable[keras.Layer]) -> None:
        holders = (x for layer in layers for x in _holders(layer))
        self._saved = [(holder, _copy(holder)) for holder in holders]

    def __call__(self, function: Callable[[], T]) -> T:
        now = [(holder, _copy(holder)) for holder, _ in self._saved]
        try:
            _put_back(self._saved)
            return function()
        finally:
            _put_back(now)


def _holders(layer: keras.Layer) -> Iterator[Any]:
    yield vars(layer)
    for name, value in vars(layer).items():
        if name.startswith("_") or callable(value) or inspect.ismodule(value):
            continue
        if isinstance(value, dict | list):
            yield value
        elif not hasattr(type(value), "shape") and hasattr(value, "__dict__"):
            yield vars(value)


def _copy(holder: Any) -> Any:
    return list(holder) if isinstance(holder, list) else dict(holder)


def _put_back(saved: list[tuple[Any, Any]]) -> None:
    """Writes only what differs, as Keras and TensorFlow track writes to containers."""
    for holder, values in saved:
        if isinstance(holder, list):
            if [*map(id, holder)] != [*map(id, values)]:
                holder[:] = values
            continue
        for name, value in values.items():
            # An entry that has gone since may have been one of this library's hooks.
            if holder.get(name, value) is not value:
                holder[name] = value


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
