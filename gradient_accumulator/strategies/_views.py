"""A second object over a layer's attributes, of a subclass of the layer's class.

It has the same variables, methods and files, whatever the layer is, and differs only in
what a mixin overrides.
"""

from typing import Any

import keras


def view_class(mixin: type, base: type, members: dict[str, Any]) -> type:
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        # `clone_model` calls the class of the model that it copies.
        return base(*args, **kwargs)

    # Weight files name a nested model by its class, so the name must not change.
    cls = type(base.__name__, (mixin, base), {"__new__": new, **members})
    save_as(cls, mixin)
    return cls


def save_as(cls: type, loader: type) -> None:
    """Saves instances of `cls`, which is made at run time, under `loader`'s name."""
    package, _, name = keras.saving.get_registered_name(loader).rpartition(">")
    if package:
        for registered in (cls, loader):
            keras.saving.register_keras_serializable(package, name)(registered)


def over_same_state(cls: type, layer: keras.Layer) -> Any:
    """An instance of `cls` that shares every attribute with `layer`."""
    other: Any = object.__new__(cls)
    object.__setattr__(other, "__dict__", vars(layer))
    return other
