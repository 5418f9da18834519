"""A second object over a layer's attributes, of a subclass of the layer's class.

It has the same variables, methods and files, whatever the layer is, and differs only in
what a mixin overrides. The plain layer never refers to a view, so one that is replaced
is freed.
"""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import keras

from gradient_accumulator._keras import compiled, frames
from gradient_accumulator._keras.saving import save_as

# A slot is the one place for an attribute that the plain layer doesn't share.
SLOTS = ("_own",)
# These write files for other programs, which must not need this library.
_EXPORTS = ("export", "save_to_preset")


@dataclasses.dataclass
class Own:
    """What a view doesn't share."""

    plain: keras.Layer
    # Whatever the mixin needs.
    state: Any
    attributes: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)


def own(view: Any) -> Own:
    slot: Own = object.__getattribute__(view, *SLOTS)
    return slot


def is_view(layer: keras.Layer) -> bool:
    return hasattr(layer, *SLOTS)


def bind(view: Any, plain: keras.Layer, state: Any) -> None:
    """Completes a view that shares the `__dict__` of `plain`."""
    object.__setattr__(view, *SLOTS, Own(plain, state))


class OwnFunction:
    """A step function of the view alone. Like Keras's, it lasts until a `compile`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        origin, function = own(model).attributes.get(self._name, (None, None))
        return function if origin is compiled.loss_tracker(model) else None

    def __set__(self, model: Any, function: Any) -> None:
        own(model).attributes[self._name] = compiled.loss_tracker(model), function
        # Whatever has outdated this trace has outdated the plain model's too.
        if function is None:
            vars(model)[self._name] = None


class OwnHistory:
    """A `History` refers to its model, so the plain model gets a twin of it."""

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        if "history" not in vars(model):
            raise AttributeError("history")
        shared = vars(model)["history"]
        twin, history = own(model).attributes.get("history", (None, None))
        return history if shared is twin else shared

    def __set__(self, model: Any, history: Any) -> None:
        twin = history
        if isinstance(history, keras.callbacks.History):
            twin = copy.copy(history)
            twin.set_model(own(model).plain)
        own(model).attributes["history"] = twin, history
        vars(model)["history"] = twin


class _OfPlain:
    """A method that runs on the plain layer, or on its class."""

    def __init__(self, base: type, name: str) -> None:
        self._base, self._name = base, name

    def __get__(self, view: Any, owner: type | None = None) -> Any:
        return getattr(self._base if view is None else own(view).plain, self._name)


def view_class(
    mixin: type, base: type, members: dict[str, Any], of_plain: Iterable[str] = ()
) -> type:
    """The class of `base`'s views. The methods `of_plain` run on the plain layer."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        # `clone_model` calls the class of the model that it copies.
        return base(*args, **kwargs)

    members = {"__new__": new, **members}
    if not hasattr(base, *SLOTS):
        members["__slots__"] = SLOTS
    for name in dir(base):
        # A class method, such as `from_preset`, makes objects of the class it is given.
        is_maker = isinstance(inspect.getattr_static(base, name), classmethod)
        is_maker &= not name.startswith("_") and name not in vars(mixin)
        is_chosen = is_maker or name.startswith(_EXPORTS) or name in of_plain
        if is_chosen and inspect.isroutine(getattr(base, name)):
            members[name] = _OfPlain(base, name)
    # Weight files name a nested model by its class, so the name must not change.
    cls = type(base.__name__, (mixin, base), members)
    save_as(cls, mixin)
    return cls


def plain_config(view: Any) -> dict[str, Any]:
    """The plain layer, serialized to go inside the view's config."""
    if any(frames.running("save_to_preset")):
        warnings.warn(
            f"This preset will need gradient_accumulator to load, as its part "
            f"{view.name!r} accumulates. Make the task from the plain part, and pass "
            'the whole task to `get_accumulator("model", ...)`.',
            stacklevel=2,
        )
    config: dict[str, Any] = keras.saving.serialize_keras_object(own(view).plain)
    # Keras saves that beside the view's config, where `compile=False` can leave it out.
    config.pop("compile_config", None)
    return config
