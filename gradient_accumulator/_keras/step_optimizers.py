"""Finds the optimizers that a model's `train_step` uses, before that step has run."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

import keras

from gradient_accumulator._keras import attributes, compiled, graph
from gradient_accumulator._keras.optimizers import stack

# The attributes by which a step reaches the optimizer that a model was compiled with.
_TO_COMPILED = ("optimizer", "train_step")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_NO_STEP = ("__init__", "compile", "fit", "train_on_batch", "get_config")
# The attributes that lead from `self` to one of those. None if they start elsewhere.
_Path = tuple[str, ...] | None


def used_by(model: keras.Model) -> list[keras.Optimizer]:
    """The outermost optimizers, each once.

    `compile` leaves an optimizer on any model, wanted or not, and so does an earlier
    training on a teacher. So a plain one of those counts only if the code names it.
    """
    own = getattr(model, "optimizer", None)
    if not compiled.overrides(model, "train_step"):
        return [] if own is None else [own]
    held = [x for x in attributes.held(model) if isinstance(x, keras.Optimizer)]
    inner = {id(x) for outer in held for x in stack(outer) if x is not outer}
    used = [x for x in held if id(x) not in inner and (x is not own or _accumulates(x))]
    kind: type = type(model)
    paths = _paths_in(kind)
    for path in (x for x in paths if x is not None):
        owner = functools.reduce(lambda x, name: getattr(x, name, None), path, model)
        used.append(getattr(owner, "optimizer", None))
    if None in paths and not any(x is not None for x in used):
        inside = (x for x in graph.all_layers(model) if isinstance(x, keras.Model))
        used = [getattr(x, "optimizer", None) for x in inside if x is not model]
    return list({id(x): x for x in used if isinstance(x, keras.Optimizer)}.values())


def accumulators(optimizer: Any) -> Iterator[Any]:
    """For each branch of the stack, its accumulating optimizer, or else None."""
    if getattr(type(optimizer), "accumulates", False):
        yield optimizer
    elif "inner_optimizer" in vars(optimizer):
        yield from accumulators(vars(optimizer)["inner_optimizer"])
    elif groups := getattr(optimizer, "optimizers", ()):
        for group in groups:
            yield from accumulators(group)
    else:
        yield None


def _accumulates(optimizer: Any) -> bool:
    return any(x is not None for x in accumulators(optimizer))


@functools.lru_cache(maxsize=256)
def _paths_in(cls: type) -> frozenset[_Path]:
    own = (x for x in cls.__mro__ if x not in keras.Model.__mro__)
    methods = (x for base in own for x in vars(base).items() if x[0] not in _NO_STEP)
    functions = (getattr(x, "python_function", x) for _, x in methods)
    codes = [inspect.unwrap(x).__code__ for x in functions if inspect.isfunction(x)]
    return frozenset(x for code in codes for x in _paths(code, *code.co_varnames[:1]))


def _paths(code: CodeType, self_name: str = "self") -> Iterator[_Path]:
    path: _Path = None
    for step, after in itertools.pairwise(dis.get_instructions(code)):
        if isinstance(step.argval, CodeType):
            yield from _paths(step.argval, self_name)
        is_attribute = step.opname in _LOADS
        # To read its `iterations` or its `variables` makes no update.
        is_read = after.opname in _LOADS and "apply" not in after.argval
        if is_attribute and step.argval in _TO_COMPILED and not is_read:
            is_super = step.argval == "train_step" and "super" in code.co_names
            yield () if is_super and path is None else path
        if is_attribute:
            path = None if path is None else (*path, step.argval)
        elif step.opname != "EXTENDED_ARG":
            # From Python 3.13, one instruction may load two variables.
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            is_variable = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
            path = () if is_variable and names[-1] == self_name else None
