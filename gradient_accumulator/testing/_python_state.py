"""Finds the state that code keeps where a compiled step would freeze it."""

import collections
import dis
import inspect
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._registry import PACKAGE

_PLAIN = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    np.generic,
    itertools.count,
    type(None),
)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
# What these hold is Keras's to keep, or belongs to the whole process.
_OPAQUE = (keras.Layer, keras.Optimizer)
_DEPTH = 5
_LOADS = ("LOAD_DEREF", "LOAD_GLOBAL")


def python_state(owner: Any, kept: Sequence[keras.Variable]) -> dict[str, Any]:
    """The values that `owner` and its code can reach, each under a readable path.

    The variables that are `kept` are left out.
    """
    known = set(map(id, kept))

    def values(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
        is_opaque = isinstance(value, _OPAQUE) or inspect.ismodule(value)
        if is_opaque or id(value) in known or not depth:
            return
        if isinstance(value, _PLAIN):
            yield path, repr(value)
        elif isinstance(value, np.ndarray | keras.Variable) or ops.is_tensor(value):
            yield path, ops.convert_to_numpy(value).tobytes()
        elif isinstance(value, _CONTAINERS):
            yield path, [[x for _, x in values(y, path, depth - 1)] for y in value]
        else:
            prefix = "" if inspect.isfunction(value) else f"{path}."
            for name, part in _parts(value).items():
                yield from values(part, f"{prefix}{name}", depth - 1)

    return dict(values(owner, "self", _DEPTH))


def _parts(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if inspect.isfunction(value) and not _is_library(value):
        closure = inspect.getclosurevars(value)
        outer = {**closure.globals, **closure.nonlocals}
        read = {k: outer[k] for k in _names_read(value.__code__) if k in outer}
        defaults = {"a default": [value.__defaults__, value.__kwdefaults__]}
        return {**read, **vars(value), **defaults}
    if inspect.isroutine(value):
        return {}
    kinds = (value if inspect.isclass(value) else type(value)).__mro__
    owners = [*(kind for kind in kinds[::-1] if not _is_library(kind)), value]
    members = (getattr(owner, "__dict__", {}).items() for owner in owners)
    return {k: x for each in members for k, x in each if not k.startswith("__")}


def _names_read(code: CodeType) -> Iterator[str]:
    """A list that is only appended to is a record, on which no result depends."""
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        if isinstance(this.argval, CodeType):
            yield from _names_read(this.argval)
        elif this.opname in _LOADS and following.argval != "append":
            yield this.argval


def _is_library(value: Any) -> bool:
    module = getattr(value, "__module__", None) or ""
    return module.partition(".")[0] in (PACKAGE, "keras", "builtins", "logging")
