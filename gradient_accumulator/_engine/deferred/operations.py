"""Turns a Keras operation on a deferred tensor into a formula, or refuses it."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.traces import Spec, names_in
from gradient_accumulator._engine.deferred.formula import Formula, Function, Operand
from gradient_accumulator._engine.deferred.tensor import (
    Deferred,
    Read,
    Unchunkable,
    guard,
    reader,
)
from gradient_accumulator._keras import Hook, symbolic
from gradient_accumulator._keras.calls import Surroundings
from gradient_accumulator._kernel import Tensor

_BY_ELEMENT = names_in(
    "Abs Absolute Add BinaryCrossentropy Cast Ceil Celu Clip ConvertToTensor Copy Cos "
    "Divide DivideNoNan Elu Equal Erf Exp Exp2 Expm1 Floor Gelu Greater GreaterEqual "
    "HardSigmoid HardSilu HardTanh Isfinite Isinf Isnan LeakyRelu Less LessEqual Log "
    "Log10 Log1p Log2 LogSigmoid Logaddexp LogicalAnd LogicalNot LogicalOr Maximum "
    "Minimum Mish Multiply NanToNum Negative NotEqual OnesLike Power ReLU Reciprocal "
    "Relu Relu6 Round Rsqrt Selu Sigmoid Sign Silu Sin Softplus Softsign Sqrt Square "
    "StopGradient Subtract Tanh TrueDivide Where ZerosLike"
)
_SPARSE = "SparseCategoricalCrossentropy"
# These take a position's label first, which has no axis for the classes.
_WITH_LABELS = names_in(f"{_SPARSE} InTopK")
# Each of these works along its `axis`, which must be the last.
_ALONG_AXIS = _WITH_LABELS | names_in(
    "All Amax Amin Any Argmax Argmin CategoricalCrossentropy Concatenate Cumsum "
    "LogSoftmax Logsumexp Max Mean Min Normalize Prod Softmax Sort Sparsemax Std Sum "
    "Squeeze TakeAlongAxis Var"
)
# Along any other axis, these only pick or rearrange positions.
_MOVES = names_in("ExpandDims Flip Repeat Roll Split Squeeze Take TakeAlongAxis")


def by_position() -> list[Hook]:
    """Lets Keras's operations and layers take deferred tensors, for one pass."""
    return [
        *symbolic.on_stand_in(Deferred, _operation),
        *symbolic.instead_of_shape(Deferred, lambda x: (*x.positions, x.width)),
        symbolic.on_users_op(
            "is_tensor", lambda ask, x: isinstance(x, Deferred) or ask(x)
        ),
    ]


def _operation(operation: Any, args: Any, kwargs: Any) -> Any:
    if type(operation) is keras.layers.Rescaling:
        return _applied(Function(operation, operation.call), args)
    if isinstance(operation, keras.Layer):
        return getattr(operation, symbolic.entry_of(operation))(*args, **kwargs)
    name, first = type(operation).__name__, args[0]
    if type(operation).__module__.startswith("keras."):
        settings = symbolic.settings_of(operation)
        if name == "GetItem":
            return _indexed(*args)
        if name == "Reshape" and tuple(settings["newshape"])[-1] == first.width:
            return _reshaped(first, tuple(settings["newshape"])[:-1])
        if name in ("ConvertToTensor", "Cast") and _keeps_dtype(settings, first):
            return first
        if name == "TopK":
            return tuple(_top(first, operation, i) for i in range(2))
        if name in ("Matmul", "Dot") and _takes_shared(args, 2):
            return _with_shared(operation, *args)
        # A tensor among the settings would be hidden from the formula.
        is_fixed = not any(map(ops.is_tensor, keras.tree.flatten(settings)))
        if name in _BY_ELEMENT and is_fixed:
            return _called(operation, args, kwargs)
        if name in _ALONG_AXIS | _MOVES and is_fixed:
            return _along_axis(operation, args, kwargs)
    raise _refusal(operation)


def _along_axis(operation: Any, args: Any, kwargs: Any) -> Any:
    name, axis = type(operation).__name__, getattr(operation, "axis", -1)
    wide = _first_deferred(args)
    rank = len(wide.shape) + (name == "ExpandDims")
    listed = range(rank) if axis is None else keras.tree.flatten(axis)
    others = sorted({x % rank for x in listed} - {rank - 1})
    if not others and name in _ALONG_AXIS:
        along = {"axis": -1} if hasattr(operation, "axis") else {}
        on_rows = symbolic.with_settings(operation, **along)
        result = _called(on_rows, args, kwargs)
        # A label's entry is a read. Any other column is about to be broadcast.
        is_picked = name == "TakeAlongAxis" and result.width == 1
        return ops.expand_dims(result[..., 0], -1) if is_picked else result
    if not others and name == "Take" and _takes_shared(args, 1):
        return _with_shared(symbolic.with_settings(operation, axis=-1), *args)
    if len(others) == len(listed) and name in _MOVES and wide is args[0]:
        return _moved(wide, lambda x: operation.call(x, *args[1:], **kwargs), name)
    if len(others) < len(listed) and name in ("Sum", "Mean", "Max", "Min"):
        # What is left of the reduction is narrow.
        on_rows = symbolic.with_settings(operation, axis=-1, keepdims=False)
        read = _called(on_rows, args, kwargs)
        return operation.call(ops.expand_dims(read, -1))
    raise _refusal(operation)


def _top(wide: Deferred, operation: Any, index: int) -> Any:
    """The largest entries for the index 0, and their places for 1."""
    key = type(operation), operation.k, operation.sorted, index
    return _applied(Function(key, lambda x: operation.call(x)[index]), [wide])


def _with_shared(operation: Any, wide: Deferred, other: Any) -> Any:
    """For a matrix or for indices, which all positions share as they are."""
    tensor = ops.convert_to_tensor(other)
    shared = Operand(tensor, has_rows=False), tensor
    function = Function(type(operation), operation.call)
    return _result(function, wide, [_argument(wide, wide), shared])


def _indexed(wide: Deferred, key: Any) -> Any:
    entries = list(key) if isinstance(key, tuple) else [key]
    is_basic = (isinstance(x, int | slice | None) or x is ... for x in entries)
    if not all(is_basic) or entries[-1:] == [None]:
        raise Unchunkable("indexes the logits by a tensor, or adds an axis to them")
    used = sum(x is not None and x is not ... for x in entries)
    at = entries.index(...) if ... in entries else len(entries)
    entries[at : at + 1] = [slice(None)] * (len(wide.shape) - used)
    *leading, last = entries
    if any(x != slice(None) for x in leading):
        wide = wide.moved(lambda rows: rows[tuple(leading)])
    if last == slice(None):
        return wide
    return _applied(Function(repr(last), lambda x: x[:, last]), [wide])


def _called(operation: Any, args: Any, kwargs: Any) -> Any:
    leaves, structure = optree.tree_flatten((args, kwargs))
    name, rank = type(operation).__name__, len(_first_deferred(leaves).shape)
    has_labels = name in _WITH_LABELS
    # With a real vocabulary, the other order would move a gradient's fourth digit. So
    # the rows go in as the positions of one sample, and round as the large batch's do.
    is_nested = name == _SPARSE and rank > 2 and backend.gradients.rounds_by_rank

    def run(*values: Any) -> Tensor:
        values = (values[0][:, 0], *values[1:]) if has_labels else values
        values = tuple(ops.expand_dims(x, 0) for x in values) if is_nested else values
        args, kwargs = structure.unflatten(values)
        result = operation.call(*args, **kwargs)
        return ops.squeeze(result, 0) if is_nested else result

    if has_labels and len(leaves[0].shape) < rank:
        leaves[0] = ops.expand_dims(leaves[0], -1)
    key = type(operation), repr(symbolic.settings_of(operation)), structure, is_nested
    return _applied(Function(key, run), leaves)


def _applied(function: Function, values: Sequence[Any]) -> Any:
    """The function's result: deferred if it keeps the last axis, and else a read."""
    wide = _first_deferred(values)
    return _result(function, wide, [_argument(x, wide) for x in values])


def _result(function: Function, wide: Deferred, pairs: list[Any]) -> Any:
    arguments, examples = zip(*pairs, strict=True)
    formula = Formula(function, arguments)
    # One made-up position shows the result's dtype and width.
    result = Spec.of(function.run(*examples))
    if result.shape[1:]:
        return Deferred(formula, wide.positions, result.shape[1] or 1, result.dtype)
    guard.get()()
    return reader.get()(Read(formula, wide.positions, result.dtype))


def _argument(value: Any, wide: Deferred) -> tuple[Any, Any]:
    """What goes into the formula, and an example of that for one position."""
    if isinstance(value, Deferred):
        if value.shape[:-1] != wide.shape[:-1]:
            raise Unchunkable("combines logits of different shapes")
        return value.formula, ops.zeros((1, value.width), value.dtype)
    if isinstance(value, numbers.Number):
        return Operand(value, has_rows=False), value
    if isinstance(value, keras.Variable) and len(value.shape) < 2:
        return formula_of(value), ops.convert_to_tensor(value)
    tensor = ops.convert_to_tensor(value)
    *leading, width = tuple(tensor.shape) or (1,)
    pairs = zip(leading[::-1], wide.shape[-2::-1], strict=False)
    is_larger = any(a not in (1, b, None) and b is not None for a, b in pairs)
    if is_larger or len(leading) >= len(wide.shape) or width is None:
        raise Unchunkable("broadcasts the logits to a larger shape")
    if not leading:
        return Operand(tensor, has_rows=False), tensor
    example = ops.zeros((1, width), ops.dtype(tensor))
    if all(size == 1 for size in leading) and width > 1:
        return Operand(ops.reshape(tensor, (width,)), has_rows=False), example
    # A size that a graph doesn't know may turn out to be 1.
    if tuple(leading) != wide.shape[:-1] or None in leading:
        tensor = ops.broadcast_to(tensor, (*wide.positions, width))
    return Operand(tensor, has_rows=True), example


def formula_of(variable: keras.Variable) -> Formula:
    """Reads it in the dtype that the layer which is running would get."""
    now = Surroundings.now()

    def run() -> Tensor:
        return now.run(lambda: ops.convert_to_tensor(variable))[0]

    return Formula(Function((id(variable), variable.dtype), run, [variable]))


def _first_deferred(nested: Any) -> Deferred:
    return next(x for x in optree.tree_leaves(nested) if isinstance(x, Deferred))


def _takes_shared(args: Any, most_axes: int) -> bool:
    """Whether a deferred tensor comes first, and a real one of few axes second."""
    first, second = (isinstance(x, Deferred) for x in args)
    return first and not second and len(np.shape(args[1])) <= most_axes


def _keeps_dtype(settings: dict[str, Any], wide: Deferred) -> bool:
    return settings["dtype"] in (None, wide.dtype)


def _reshaped(wide: Deferred, positions: tuple[Any, ...]) -> Deferred:
    """The positions keep their order, so the formula stays the same."""
    grid = ops.reshape(ops.zeros(wide.positions), positions)
    return Deferred(wide.formula, tuple(ops.shape(grid)), wide.width, wide.dtype)


def _moved(wide: Deferred, move: Callable[[Tensor], Any], name: str) -> Any:
    if name != "Split":
        return wide.moved(move)
    count = len(move(ops.zeros((*wide.positions, 1))))

    def part(index: int, rows: Tensor) -> Tensor:
        return move(rows)[index]

    return [wide.moved(functools.partial(part, i)) for i in range(count)]


def _refusal(operation: Any) -> Unchunkable:
    name = type(operation).__name__
    return Unchunkable(f"runs `{name}` on the logits, other than position by position")
