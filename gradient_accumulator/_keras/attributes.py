"""The state that a layer's own code keeps in Python attributes, outside variables."""

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np

from gradient_accumulator._keras import closures
from gradient_accumulator._kernel import Tensor

T = TypeVar("T")
# Each is a layer, and the name of one of its attributes.
Counters = set[tuple[keras.Layer, str]]
_SIMPLE = (int, float, str)
# Keras's loops turn these flags on and off, which changes nothing in a step.
OF_THE_LOOP = {"training", "stop_training", "stop_evaluating", "stop_predicting"}
_SET_BY_KERAS = {*OF_THE_LOOP, "train_function", "test_function", "predict_function"}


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


def tensors_around(layers: Iterable[keras.Layer]) -> list[Tensor]:
    """The tensors that the layers' code can reach in closures and globals."""
    entries = (x for holder in closures.holders(layers) for x in _entries(holder))
    return list(filter(is_tensor, entries))


def integers(layers: Iterable[keras.Layer]) -> dict[tuple[keras.Layer, str], int]:
    return {
        (layer, name): value
        for layer in layers
        for name, value in vars(layer).items()
        if type(value) is int
    }


@contextlib.contextmanager
def set_to(value: int, counters: Counters) -> Iterator[None]:
    """A block that starts with this value in each of the attributes."""
    now = [(vars(layer), {name: vars(layer)[name]}) for layer, name in counters]
    try:
        _put_back([(holder, dict.fromkeys(entry, value)) for holder, entry in now])
        yield
    finally:
        _put_back(now)


class Choices:
    """The Python state by which a layer's code may choose a branch, as it is now.

    That is in its attributes and closures, and in the containers among those.
    """

    def __init__(self, layer: keras.Layer) -> None:
        self.layer = layer
        holders = [*_holders(layer), *closures.holders([layer])]
        self._saved = [(x, len(x), _choices_in(x)) for x in holders]

    def switched_on(self) -> tuple[bool, ...]:
        by_name = (x for holder, _, x in self._saved if not isinstance(holder, list))
        return tuple(bool(value) for saved in by_name for value in saved.values())

    def have_changed(self) -> bool:
        """A list whose length has changed is a log, and no choice."""
        return any(
            _choices_in(holder) != saved
            for holder, length, saved in self._saved
            if not isinstance(holder, list) or len(holder) == length
        )


def _choices_in(holder: Any) -> dict[Any, Any]:
    """A rate only counts as on or off, as it may change a little at every step."""
    choices: dict[Any, Any] = {}
    for key, value in enumerate(holder) if isinstance(holder, list) else holder.items():
        is_array = isinstance(value, np.ndarray | np.generic) or is_tensor(value)
        if isinstance(value, float) or (is_array and tuple(value.shape) in ((), (1,))):
            # A tensor that a trace has left behind has no value.
            with contextlib.suppress(Exception):
                choices[key] = bool(value)
        elif isinstance(value, (*_SIMPLE, enum.Enum)) or inspect.isroutine(value):
            choices[key] = value
    return {key: x for key, x in choices.items() if key not in _SET_BY_KERAS}


def switches(layer: keras.Layer) -> tuple[str, ...]:
    """Which of the layer's public flags and rates are on, and so what it may do."""
    return tuple(
        name
        for name, value in vars(layer).items()
        if isinstance(value, int | float) and value and not name.startswith("_")
    )


def axes_of(value: Any) -> list[int]:
    """The axes that the arguments of a layer, a loss or a metric of Keras's name.

    One that is None stands for all axes, and one that can't be found may be any. Both
    count as the first.
    """
    # One that wraps a function keeps that function's arguments in a dict.
    own = () if isinstance(value, keras.Layer) else vars(value).values()
    passed = {str(k): v for x in own if isinstance(x, dict) for k, v in x.items()}
    names = {*_arguments_of(value.__class__), *passed}
    settings, axes = vars(value) | passed, []
    for name in (x for x in names if x.endswith(("axis", "axes"))):
        axis = settings.get(name, settings.get(f"_{name}", 0))
        axes.append(0 if axis is None and name == "axis" else axis)
    # The axes of an `einsum` are letters, and its equation says where they are.
    return [int(x) for x in keras.tree.flatten(axes) if not isinstance(x, str | None)]


@functools.cache
def _arguments_of(cls: type) -> list[str]:
    return list(inspect.signature(cls.__init__).parameters)  # type: ignore[misc]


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
        """Gives them their old values, and leaves any that have been set since."""
        for layer, saved in self._saved:
            vars(layer).update(saved)


class SavedContainers:
    """The entries of some layers' dicts, lists, settings objects and closures."""

    def __init__(self, layers: Sequence[keras.Layer]) -> None:
        holders = [x for layer in layers for x in list(_holders(layer))[1:]]
        holders += closures.holders(layers)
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


def _entries(holder: Any) -> list[Any]:
    return list(holder if isinstance(holder, list) else holder.values())


def _tensor_ids(holder: Any) -> set[int]:
    parts = (x if isinstance(x, list | tuple) else [x] for x in _entries(holder))
    return {id(x) for part in parts for x in part if is_tensor(x)}


class Replay:
    """Calls a function with some layers' attributes as they are now, at a later time.

    That includes the entries of the dicts, lists and settings objects among them, and
    of their closures.
    """

    def __init__(self, layers: Sequence[keras.Layer]) -> None:
        self._own = [(x, _copy(x)) for layer in layers for x in _holders(layer)]
        self._around = [(x, _copy(x)) for x in closures.holders(layers)]

    def __call__(self, function: Callable[[], T]) -> T:
        """Also undoes what the function does to the layers' attributes."""
        now = [(holder, _copy(holder)) for holder, _ in self._own]
        try:
            with self.undone():
                return function()
        finally:
            _put_back(now)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """A block in which each entry that has changed since has its old value."""
        # Other code may be adding to a list in a closure, as to a log.
        around = [pair for pair in self._around if not _has_grown(*pair)]
        saved = [*self._own, *around]
        changed = [
            (x, new) for x, old in saved if (new := _changes(x, old)) is not None
        ]
        try:
            _put_back(saved)
            yield
        finally:
            _put_back(changed)


def _has_grown(holder: Any, saved: Any) -> bool:
    return isinstance(holder, list) and len(holder) > len(saved)


def _changes(holder: Any, saved: Any) -> Any:
    """What `_put_back` would replace, or None."""
    if isinstance(holder, list):
        return None if [*map(id, holder)] == [*map(id, saved)] else list(holder)
    return {x: holder[x] for x, old in saved.items() if holder.get(x, old) is not old}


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
