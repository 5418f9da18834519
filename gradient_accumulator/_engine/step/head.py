"""Finds the projections that may be a head, and runs code with their results deferred.

A *head* is the last wide layer of a network, such as the one that gives a language
model's logits.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import keras
from keras import layers, ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.batch import largest_size
from gradient_accumulator._engine.step.by_position import by_position, formula_of
from gradient_accumulator._engine.step.deferred import (
    Deferred,
    positions_in,
)
from gradient_accumulator._engine.step.formula import Formula, Function, Operand
from gradient_accumulator._keras import Hook, call_with, graph, symbolic
from gradient_accumulator._keras.calls import (
    Surroundings,
    infers_shapes,
    is_inside_layer,
)
from gradient_accumulator._kernel import Tensor, Variable, is_float

T = TypeVar("T")

# From this many numbers on, a micro-batch's logits cost more than chunking them does.
LARGE = 2**22
# A projection is wide if it gives this many times as many numbers as it takes.
_WIDENING = 2
# The equations that multiply the last axis by a matrix, and by its transpose.
_BY_MATRIX = re.compile(r"([\w.]+)(\w),\2(\w)->\1\3")
_BY_TRANSPOSE = re.compile(r"([\w.]+)(\w),(\w)\2->\1\3")


class Head(NamedTuple):
    """Which projections to defer."""

    # The layers whose calls are, with the width of each.
    widths: dict[keras.Layer, int]
    # A product with a matrix, in the user's own code, is if it has this many columns.
    least_width: int
    # A call whose result has fewer numbers runs as it is.
    least_size: int = 0

    @classmethod
    def of(cls, model: keras.Model, width: int) -> "Head | None":
        """For an output of this width. Returns None if no projection can give that."""
        widths = {x: n for x, n in _projections(model).items() if n >= width > 1}
        return cls(widths, width) if widths or width in _vocabularies(model) else None

    @classmethod
    def guess(cls, model: keras.Model, batches: list[Any]) -> "Head | None":
        """For these micro-batches, while their outputs aren't known."""
        widths = _projections(model).values() or _vocabularies(model)
        width = max(widths, default=0)
        may_be_large = width and largest_size(batches) * width >= LARGE
        head = cls.of(model, width) if may_be_large else None
        return head and head._replace(least_size=LARGE)


def _vocabularies(model: keras.Model) -> list[int]:
    every = graph.all_layers(model)
    return [x.input_dim for x in every if isinstance(x, layers.Embedding)]


def _projections(model: keras.Model) -> dict[keras.Layer, int]:
    """The layers that may be a head, with the width of each."""
    every = graph.all_layers(model)
    dense = (x for x in every if isinstance(x, layers.Dense) and x.built)
    depths = {layer: layer.input_spec.axes[-1] for layer in dense}
    # What a dense layer takes as its input is no head's output.
    return {
        layer: width
        for layer in every
        if (width := _width_of(layer))
        and width >= _WIDENING * depths.get(layer, 0)
        and width not in depths.values()
    }


def _width_of(layer: keras.Layer) -> int | None:
    """How many numbers it makes of each position, if Keras's own code projects them."""
    call = type(layer).call
    if layer.quantization_mode == "float8" or backend.slices.is_tapped(layer):
        return None
    if call is layers.TimeDistributed.call:
        is_dense = isinstance(layer.layer, layers.Dense)
        return _width_of(layer.layer) if is_dense else None
    if call is layers.Dense.call:
        return int(layer.units)
    if call is layers.ReversibleEmbedding.call:
        return int(layer.input_dim)
    if call is layers.EinsumDense.call and (
        parts := _BY_MATRIX.fullmatch(layer.equation)
    ):
        return (
            layer.partial_output_shape[-1]
            if layer.bias_axes in (None, parts[3])
            else None
        )
    return None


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
    return call_with(hooks, function, *args)


def _is_deferred(head: Head, inputs: Any, width: int) -> bool:
    """Whether a projection of these inputs to this width is wide and large."""
    is_real = ops.is_tensor(inputs) and not infers_shapes([inputs], {})
    if not (is_real and backend.slices.is_dense(inputs)):
        return False
    *positions, depth = inputs.shape
    if not (positions and depth and is_float(inputs)):
        return False
    is_wide = width >= max(head.least_width, _WIDENING * depth)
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
    function = _projection(layer)
    # A call on no positions shows the dtype, which depends on more than the policy.
    # Only a quantizer needs one, to take its maximum.
    rows = int(bool(layer.quantization_mode)), inputs.shape[-1]
    dtype = ops.dtype(function.run(ops.zeros(rows, ops.dtype(inputs))))
    formula = Formula(function, (Operand(inputs, has_rows=True),))
    logits = Deferred(formula, positions_in(inputs), width, dtype)
    # An activation of the user's must show that it treats each position alone.
    return logits if is_embedding or not layer.activation else layer.activation(logits)


def _projection(layer: keras.Layer) -> Function:
    """The layer's own code for a matrix of positions, up to its activation."""
    call, now = getattr(type(layer), symbolic.entry_of(layer)), Surroundings.now()
    variables, hooks = layer.weights, list[Hook]()
    if isinstance(layer, layers.ReversibleEmbedding):
        call = functools.partial(call, reverse=True)
        variables = [v for v in variables if layer.tie_weights or "reverse" in v.name]
    elif layer.activation:
        hooks.append(symbolic.no_activation(layer))
    # An equation takes inputs of one rank only.
    is_einsum = isinstance(layer, layers.EinsumDense)
    axes = tuple(range(layer.input_spec.ndim - 2)) if is_einsum else ()

    def run(rows: Tensor) -> Tensor:
        rows = rows[(None,) * len(axes)] if axes else rows
        result, _ = now.run(lambda: call_with(hooks, call, layer, rows))
        return ops.squeeze(result, axes) if axes else result

    return Function(layer, run, variables)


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
        if (is_transposed or _BY_MATRIX.fullmatch(equation)) and not k:
            logits = self._deferred(*operands, is_transposed=is_transposed)
        return einsum(equation, *operands, **k) if logits is None else logits

    def _deferred(
        self, inputs: Any, matrix: Any, *, is_transposed: bool
    ) -> Deferred | None:
        # A variable is read chunk by chunk, so its gradient goes straight to its sum.
        if id(matrix) in self._transposes:
            matrix, is_transposed = self._transposes[id(matrix)][1], not is_transposed
        is_variable = isinstance(matrix, keras.Variable)
        if not (is_variable or ops.is_tensor(matrix)) or len(matrix.shape) != 2:
            return None
        width = matrix.shape[0 if is_transposed else 1]
        if not (width and _is_deferred(self._head, inputs, width)):
            return None

        def run(rows: Tensor, matrix: Tensor) -> Tensor:
            return matmul(rows, transpose(matrix) if is_transposed else matrix)

        matmul, transpose = map(symbolic.op_named, ("matmul", "transpose"))
        weights = formula_of(matrix) if is_variable else Operand(matrix, has_rows=False)
        function = Function(("matmul", is_transposed), run)
        formula = Formula(function, (Operand(inputs, has_rows=True), weights))
        dtype = keras.backend.result_type(ops.dtype(inputs), ops.dtype(matrix))
        return Deferred(formula, positions_in(inputs), width, dtype)


def _on_one_hot(
    head: Head, one_hot: Any, /, x: Any, num_classes: Any, *args: Any, **options: Any
) -> Any:
    """Labels that the user's loss spreads over the classes are as large as logits."""
    is_plain = not args and options.keys() <= {"dtype"} and ops.is_tensor(x)
    is_wide = isinstance(num_classes, int) and num_classes >= head.least_width
    is_large = is_plain and is_wide and _is_large(head, x.shape, num_classes)
    if not (is_large and len(x.shape)) or is_inside_layer():
        return one_hot(x, num_classes, *args, **options)
    dtype = keras.backend.standardize_dtype(options.get("dtype"))
    function = Function(
        ("one_hot", num_classes, dtype),
        lambda labels: one_hot(labels[:, 0], num_classes, dtype=dtype),
    )
    labels = Operand(ops.expand_dims(x, -1), has_rows=True)
    formula = Formula(function, (labels,))
    return Deferred(formula, positions_in(labels.value), num_classes, dtype)
