"""Runs code in which the head, and one-hot labels, give deferred tensors."""

import functools
import itertools
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import keras
from keras import layers, ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.deferred.formula import Formula, Function, Operand
from gradient_accumulator._engine.deferred.head import BY_MATRIX, WIDENING, Head
from gradient_accumulator._engine.deferred.operations import by_position, formula_of
from gradient_accumulator._engine.deferred.tensor import (
    Deferred,
    Unchunkable,
    guard,
    positions_in,
)
from gradient_accumulator._keras import Hook, call_with, symbolic
from gradient_accumulator._keras.calls import (
    Surroundings,
    infers_shapes,
    is_inside_layer,
)
from gradient_accumulator._keras.variables import current, scope
from gradient_accumulator._kernel import Tensor, Variable, is_float

T = TypeVar("T")

# As `BY_MATRIX`, for the matrix's transpose.
_BY_TRANSPOSE = re.compile(r"([\w.]+)(\w),(\w)\2->\1\3")


def deferring(head: Head | None, function: Callable[..., T], *args: Any) -> T:
    """Returns `function(*args)`, in which the head gives deferred tensors."""
    if head is None:
        return function(*args)
    hooks = [
        *by_position(),
        *_Products(head).hooks(),
        symbolic.on_users_op("one_hot", functools.partial(_on_one_hot, head)),
    ]
    for layer in head.widths:
        on_call = functools.partial(_on_layer, head, layer)
        hooks.append(symbolic.instead_of_call(layer, on_call))
    at_first = _circumstances(head)

    def check() -> None:
        if _circumstances(head) != at_first:
            raise Unchunkable("makes logits with other weights, or without gradients")

    token = guard.set(check)
    try:
        return call_with(hooks, function, *args)
    finally:
        guard.reset(token)


def _circumstances(head: Head) -> list[Any]:
    """A formula runs later, when these will be as they were at first."""
    weights = (current(v) for layer in head.widths for v in layer.weights)
    return [
        backend.gradients.is_recording(),
        backend.devices.is_autocasting(),
        *map(id, (scope(), *weights)),
        *(getattr(layer, "lora_enabled", None) for layer in head.widths),
    ]


def _is_real(value: Any) -> bool:
    is_tensor = ops.is_tensor(value) and not infers_shapes([value], {})
    return is_tensor and backend.slices.is_dense(value)


def _is_deferred(head: Head, inputs: Any, width: int) -> bool:
    """Whether a projection of these inputs to this width is wide and large."""
    if not _is_real(inputs):
        return False
    *positions, depth = inputs.shape
    if not (positions and depth and is_float(inputs)):
        return False
    is_wide = width >= max(head.least_width, WIDENING * depth)
    return is_wide and _is_large(head, positions, width)


def _is_large(head: Head, positions: Any, width: int) -> bool:
    return math.prod(x or 1 for x in positions) * width >= head.least_size


def _on_layer(
    head: Head, layer: keras.Layer, original: Any, /, inputs: Any, *a: Any, **k: Any
) -> Any:
    is_embedding = isinstance(layer, layers.ReversibleEmbedding)
    is_lookup = is_embedding and not k.get("reverse", next(iter(a), False))
    if is_lookup or not _is_deferred(head, inputs, width := head.widths[layer]):
        return original(inputs, *a, **k)
    layer = layer.layer if isinstance(layer, layers.TimeDistributed) else layer
    function = _projection(layer, width)
    # A call on no positions shows the dtype, which depends on more than the policy.
    # Only a quantizer needs one, to take its maximum.
    rows = int(bool(layer.quantization_mode)), inputs.shape[-1]
    dtype = ops.dtype(function.run(ops.zeros(rows, ops.dtype(inputs))))
    formula = Formula(function, (Operand(inputs, has_rows=True),))
    logits = Deferred(formula, positions_in(inputs), width, dtype)
    # An activation of the user's must show that it treats each position alone.
    return logits if is_embedding or not layer.activation else layer.activation(logits)


def _projection(layer: keras.Layer, width: int) -> Function:
    """The layer's own code for a matrix of positions, up to its activation."""
    variables, now = layer.weights, Surroundings.now()
    if is_embedding := isinstance(layer, layers.ReversibleEmbedding):
        variables = [v for v in variables if layer.tie_weights or "reverse" in v.name]
    # An equation takes inputs of one rank only.
    is_einsum = isinstance(layer, layers.EinsumDense)
    axes = tuple(range(layer.input_spec.ndim - 2)) if is_einsum else ()

    def run(rows: Tensor) -> Tensor:
        call, hooks = getattr(type(layer), symbolic.entry_of(layer)), []
        call = functools.partial(call, reverse=True) if is_embedding else call
        if is_embedding and not layer.quantization_mode:
            hooks = symbolic.instead_of_transposing(backend.gradients.times_transpose)
        elif not is_embedding and layer.activation:
            hooks = [symbolic.no_activation(layer)]
        rows = rows[(None,) * len(axes)] if axes else rows
        result, _ = now.run(lambda: call_with(hooks, call, layer, rows))
        return ops.squeeze(result, axes) if axes else result

    return Function(layer, run, variables, width)


class _Products:
    """The products by which a model of the user's ties its head to its embedding."""

    def __init__(self, head: Head) -> None:
        self._head = head
        # By its id, each transpose of a variable, with that variable.
        self._transposes: dict[int, tuple[Tensor, Variable]] = {}

    def hooks(self) -> list[Hook]:
        handlers = {
            "transpose": self._on_transpose,
            "matmul": self._on_matmul,
            "einsum": self._on_einsum,
        }
        return list(itertools.starmap(symbolic.on_users_op, handlers.items()))

    def _on_transpose(self, transpose: Any, /, x: Any, axes: Any = None) -> Tensor:
        result = transpose(x, axes)
        if isinstance(x, keras.Variable) and tuple(axes or (1, 0)) == (1, 0):
            self._transposes[id(result)] = result, x
        return result

    def _on_matmul(self, matmul: Any, /, x1: Any, x2: Any) -> Any:
        logits = self._deferred(x1, x2, is_transposed=False)
        return matmul(x1, x2) if logits is None else logits

    def _on_einsum(
        self, einsum: Any, /, equation: str, *operands: Any, **k: Any
    ) -> Any:
        is_transposed, logits = bool(_BY_TRANSPOSE.fullmatch(equation)), None
        if (is_transposed or BY_MATRIX.fullmatch(equation)) and not k:
            logits = self._deferred(*operands, is_transposed=is_transposed)
        return einsum(equation, *operands, **k) if logits is None else logits

    def _deferred(
        self, inputs: Any, matrix: Any, *, is_transposed: bool
    ) -> Deferred | None:
        # A variable is read chunk by chunk, so its gradient goes straight to its sum.
        if id(matrix) in self._transposes:
            matrix, is_transposed = self._transposes[id(matrix)][1], not is_transposed
        is_variable = isinstance(matrix, keras.Variable)
        if not (is_variable or _is_real(matrix)) or len(matrix.shape) != 2:
            return None
        width = matrix.shape[0 if is_transposed else 1]
        if not (width and _is_deferred(self._head, inputs, width)):
            return None

        matmul = symbolic.op_named("matmul")
        run = backend.gradients.times_transpose if is_transposed else matmul
        weights = formula_of(matrix) if is_variable else Operand(matrix, has_rows=False)
        function = Function(("matmul", is_transposed), run, width=width)
        formula = Formula(function, (Operand(inputs, has_rows=True), weights))
        dtype = keras.backend.result_type(ops.dtype(inputs), ops.dtype(matrix))
        return Deferred(formula, positions_in(inputs), width, dtype)


def _on_one_hot(
    head: Head, one_hot: Any, /, x: Any, num_classes: Any, *args: Any, **options: Any
) -> Any:
    """Labels that the user's loss spreads over the classes are as large as logits."""
    is_last = not args and options.get("axis", -1) == -1
    is_plain = is_last and not options.get("sparse") and _is_real(x)
    is_wide = isinstance(num_classes, int) and num_classes >= head.least_width
    is_large = is_plain and is_wide and _is_large(head, x.shape, num_classes)
    if not (is_large and len(x.shape)) or is_inside_layer():
        return one_hot(x, num_classes, *args, **options)
    dtype = keras.backend.standardize_dtype(options.get("dtype"))
    function = Function(
        ("one_hot", num_classes, dtype),
        lambda labels: one_hot(labels[:, 0], num_classes, dtype=dtype),
        width=num_classes,
    )
    labels = Operand(ops.expand_dims(x, -1), has_rows=True)
    formula = Formula(function, (labels,))
    return Deferred(formula, positions_in(labels.value), num_classes, dtype)
