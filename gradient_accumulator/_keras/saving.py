"""Saves state that isn't part of a model's weights."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from gradient_accumulator._keras import frames
from gradient_accumulator._keras.guards import changed, imported, private
from gradient_accumulator._keras.patching import Hook, call_with
from gradient_accumulator._keras.variables import get_global, set_global
from gradient_accumulator._kernel import Variable

Arrays = dict[str, np.ndarray[Any, Any]]
_snake_case = imported("utils.naming:to_snake_case")
_Saveable = imported("saving.keras_saveable:KerasSaveable")
_attributes_to_skip = imported("saving.saving_lib:get_attr_skipset")
_LazyModule = imported("utils.module_utils:LazyModule")


def config_of(value: Any, cls: Any = None) -> dict[str, Any]:
    """The config that `cls`, or else the value's own class, gives for it.

    On any backend, Keras would import TensorFlow to ask of each function or object in
    a config whether it is one of TensorFlow's types. That takes seconds and hundreds of
    megabytes, and no object can be of a module that hasn't been imported.
    """

    def look_up(original: Any, module: Any, name: str) -> Any:
        if name == "available" and original(module, "name") not in sys.modules:
            return False
        return original(module, name)

    hook = Hook(_LazyModule, "__getattribute__", look_up)
    return dict(call_with([hook], (cls or type(value)).get_config, value))


def prepare_to_save_alone() -> None:
    """Keeps a save from making a variable, which takes all of jax's processes.

    Keras makes an optimizer to list its attributes. It means to do so once, but looks
    for the list under another name than it has stored it.
    """
    set_global("saving_attr_skiplist_Optimizer", _attributes_to_skip("Optimizer"))


def is_saving_h5() -> bool:
    """Whether a whole model is being written in the legacy `.h5` format."""
    with imported("legacy.saving.saving_options:keras_option_scope")(True):
        if not get_global("use_legacy_config"):
            raise changed("`use_legacy_config` is gone")
    return bool(get_global("use_legacy_config"))


def filed_as(stock: type, layer: Any) -> type:
    """For a layer's `__class__` property: `stock` while a weight file lists the layer.

    Keras lists a model's layers under the names of their classes, and has no hook for
    that. A file of version 1.0.0 has the layer's own class there.
    """
    reader = frames.caller(2)
    if reader.is_keras and reader.name == "_save_container_state":
        return stock
    if reader.is_keras and reader.name == "_load_container_state":
        file, folder = reader.get("weights_store"), reader.get("inner_path")
        own = f"{folder}/{_snake_case(type(layer).__name__)}"
        return type(layer) if file and private(file, "has_path")(own) else stock
    return type(layer)


def name_torch_optimizers() -> None:
    """Has Keras save its optimizers on torch under the names that all backends know.

    It would name subclasses of its own, which load on any backend and then fail.
    """
    names = imported("api_export:REGISTERED_OBJS_TO_NAMES")
    for cls, name in list(names.items()):
        if name.startswith("keras.optimizers.") and hasattr(cls, "update_step"):
            # Keras picks the subclass as it makes an object.
            names.setdefault(type(cls.__new__(cls)), name)


class SavedState(_Saveable):  # type: ignore[misc, valid-type]
    """Named arrays that go into the file of whichever object holds this.

    Keras gives them a group of their own, which an object without them ignores.
    `restore` gets an empty mapping from a file that lacks the group.
    """

    # On TensorFlow, this is the same state for a `tf.train.Checkpoint`.
    trackable: Any = None

    def __init__(
        self, export: Callable[[], Arrays], restore: Callable[[Arrays], None]
    ) -> None:
        self._export = export
        self._restore = restore

    def _obj_type(self) -> str:
        # Keras saves only objects of the kinds that it knows. This one has no extras.
        return "Operation"

    def save_own_variables(self, store: Any) -> None:
        for name, value in self._export().items():
            store[name] = value

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        names = store.keys()
        self._restore({name: np.asarray(store[name]) for name in names})


def export(prefix: str, variables: Sequence[Variable]) -> Arrays:
    """The variables' values, named by position."""
    values = [np.asarray(variable.numpy()) for variable in variables]
    # NumPy's own files have no bfloat16, whose kind of dtype is "V".
    values = [x.astype("float32") if x.dtype.kind == "V" else x for x in values]
    return {f"{prefix}_{index}": value for index, value in enumerate(values)}


def restore(prefix: str, variables: Sequence[Variable], arrays: Arrays) -> bool:
    """Undoes `export`. Returns False, and does nothing, if none were saved."""
    count = sum(name.rpartition("_")[0] == prefix for name in arrays)
    values = [arrays[f"{prefix}_{index}"] for index in range(count)]
    saved, held = ([tuple(x.shape) for x in xs] for xs in (values, variables))
    if values and saved != held:
        raise ValueError(
            f"The saved {prefix} state has the shapes {saved}, where {held} are needed."
        )
    for variable, value in zip(variables, values, strict=False):
        variable.assign(value.astype(variable.dtype))
    return bool(values)


def save_as(cls: type, loader: type) -> None:
    """Saves instances of `cls`, which is made at run time, under `loader`'s name."""
    package, _, name = keras.saving.get_registered_name(loader).rpartition(">")
    if package:
        for registered in (cls, loader):
            keras.saving.register_keras_serializable(package, name)(registered)
