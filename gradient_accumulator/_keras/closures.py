"""Finds the Python state that a layer's code can reach outside the layer itself.

That is in its closures, in the globals that it names, and in its class.
"""

import argparse
import collections
import functools
import inspect
import itertools
import sys
import threading
import types
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import keras

_FRAMEWORKS = {"keras", "tensorflow", "jax", "torch", "numpy", "gradient_accumulator"}
_FUNCTIONS = (
    *(types.FunctionType, types.MethodType),
    *(types.BuiltinMethodType, functools.partial),
)
# A larger container holds data, and would take too long to go through at each step.
_MOST_ENTRIES = 1024


class _Names(MutableMapping[str, Any]):
    """Those attributes of a module, a class or a cell that some code names."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner, self._names = owner, names
        self._is_dict = isinstance(owner, dict)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._owner[name] if self._is_dict else getattr(self._owner, name)
        except (AttributeError, ValueError):  # An empty cell raises the second.
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if self._is_dict:
            self._owner[name] = value
        else:
            setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        if self._is_dict:
            del self._owner[name]
        else:
            delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def holders(layers: Iterable[keras.Layer]) -> list[Any]:
    """Lists and mappings, whose entries are that state."""
    search = _Search()
    for layer in layers:
        search.visit(type(layer), frozenset(("call", "__call__", "quantized_call")))
        for value in list(vars(layer).values()):
            if isinstance(value, _FUNCTIONS):
                search.visit(value, frozenset())
    return search.holders


class _Search:
    def __init__(self) -> None:
        self.holders: list[Any] = []
        self._seen: dict[int, Any] = {}

    def visit(self, value: Any, names: frozenset[str]) -> None:
        """`names` are those in the code that has led to the value."""
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, dict | list):
            self._container(value, names)
        elif isinstance(value, tuple | set | collections.deque):
            self._container(list(itertools.islice(value, _MOST_ENTRIES + 1)), names)
        elif isinstance(value, keras.Layer):
            self.holders.append(_Names(vars(value), names))
        elif isinstance(value, functools.partial):
            self.visit((value.func, value.args, value.keywords), names)
        elif isinstance(value, types.MethodType):
            self.visit((value.__func__, value.__self__), _names_in(value.__func__))
        elif isinstance(value, types.BuiltinMethodType):
            self.visit(value.__self__, names)
        elif not _is_own(value):
            return
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value, names)
        elif isinstance(value, types.ModuleType):
            self._hold(_Names(vars(value), names), names)
        elif hasattr(value, "__dict__") and not hasattr(type(value), "shape"):
            self._container(vars(value), names)

    def _container(self, container: Any, names: frozenset[str]) -> None:
        if len(container) <= _MOST_ENTRIES:
            self._hold(container, names)

    def _hold(self, holder: Any, names: frozenset[str]) -> None:
        self.holders.append(holder)
        for entry in list(holder if isinstance(holder, list) else holder.values()):
            self.visit(entry, names)

    def _function(self, function: types.FunctionType) -> None:
        names = _names_in(function)
        self._hold(_Names(function.__globals__, names), names)
        for cell in function.__closure__ or ():
            self._hold(_Names(cell, ("cell_contents",)), names)
        self.visit((function.__defaults__, function.__kwdefaults__), names)

    def _class(self, cls: type, names: frozenset[str]) -> None:
        """Follows the methods that these names lead to, and those that they call."""
        bases, before = list(filter(_is_own, cls.__mro__)), frozenset[str]()
        while before != names:
            members = [vars(x)[name] for x in bases for name in names & vars(x).keys()]
            functions = [_function_of(member) for member in members]
            before, names = names, names.union(*map(_names_in, functions))
        self.visit(tuple(functions if names else ()), names)
        for base in bases:
            plain = [x for x in names & vars(base).keys() if _is_data(vars(base)[x])]
            self._hold(_Names(base, plain), names)


def _function_of(member: Any) -> Any:
    """That of a method or a property, under any decorators."""
    function: Any = member.fget if isinstance(member, property) else member
    return inspect.unwrap(function) if hasattr(function, "__wrapped__") else function


def _is_data(member: Any) -> bool:
    return not (callable(member) or hasattr(type(member), "__get__"))


def _is_own(value: Any) -> bool:
    """Whether it is a plain namespace, or from neither Python nor a framework."""
    if isinstance(value, types.SimpleNamespace | argparse.Namespace | threading.local):
        return True
    if isinstance(value, types.ModuleType):
        module = value.__name__
    elif isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__", "")
    else:
        module = str((value if isinstance(value, type) else type(value)).__module__)
    package = module.partition(".")[0]
    return package not in _FRAMEWORKS and package not in sys.stdlib_module_names


def _names_in(function: Any) -> frozenset[str]:
    is_function = isinstance(function, types.FunctionType)
    return _names_of_code(function.__code__) if is_function else frozenset()


@functools.lru_cache(4096)
def _names_of_code(code: types.CodeType) -> frozenset[str]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return frozenset(code.co_names).union(*map(_names_of_code, inner))
