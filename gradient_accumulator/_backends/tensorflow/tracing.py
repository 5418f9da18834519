"""Lists a function's operations, from its graph."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import array_ops, custom_gradient

from gradient_accumulator._backends.tensorflow.inlining import inlining
from gradient_accumulator._backends.traces import (
    Node,
    Spec,
    Trace,
    Untraceable,
    inner_axes,
    kinds_by_name,
    names_in,
)
from gradient_accumulator._keras import call_with, calls
from gradient_accumulator._kernel import Tensor

_KINDS = kinds_by_name(
    sum="Sum MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum L2Loss Bincount "
    "DenseBincount UnsortedSegmentSum ScatterNd",
    mean="Mean",
    linear="Add AddV2 AddN Sub Neg Cast Identity StopGradient Select SelectV2 BiasAdd "
    "BroadcastTo Fill ExpandDims Squeeze Transpose Pack EnsureShape",
    product="Mul MulNoNan",
    quotient="RealDiv DivNoNan Div Xdivy",
    reshape="Reshape",
    move="ConcatV2 Split SplitV Unpack Slice StridedSlice Tile Pad PadV2 GatherV2 "
    "GatherNd TensorScatterUpdate Where",
    scatter="TensorScatterAdd",
    range="Range",
    shape="Shape Size Rank ZerosLike OnesLike",
)
# These treat each element alone, or have a result with more axes.
_BY_ELEMENT = names_in(
    "Abs Acos Acosh Asin Asinh Atan Atan2 Atanh Ceil CheckNumerics ClipByValue Cos "
    "Cosh Digamma Elu Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater "
    "GreaterEqual IsFinite IsInf IsNan LeakyRelu Less LessEqual Lgamma Log Log1p "
    "LogicalAnd LogicalNot LogicalOr Maximum Minimum NotEqual OneHot Pow Reciprocal "
    "Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt "
    "Square SquaredDifference Tan Tanh Xlog1py Xlogy"
)
# These work along the last axis of their first operand, and leave the others alone.
_BY_LAST_AXIS = names_in(
    "Softmax LogSoftmax TopKV2 InTopKV2 SoftmaxCrossEntropyWithLogits "
    "SparseSoftmaxCrossEntropyWithLogits"
)
# Those whose names start like this leave the first axis alone.
_BY_SAMPLE = (
    *("Conv", "DepthwiseConv", "MaxPool", "AvgPool", "Resize", "FusedBatchNorm"),
    *("DepthToSpace", "SpaceToDepth", "Extract", "RandomUniform"),
    *("RandomStandardNormal", "TruncatedNormal"),
)
# The names of the operands that only give the result's shape.
_SIZES = ("shape", "dims", "input_sizes")
# The names of the operands and attributes that hold the axes along which one works.
_AXES = ("axis", "reduction_indices", "dimension", "split_dim")


def trace(
    function: Callable[[list[Tensor]], list[Tensor]], specs: Sequence[Spec]
) -> Trace:
    # Small tensors of ones would be constants, so the graph would change with the size.
    hooks = [
        *inlining(),
        calls.on_function(custom_gradient, "_graph_mode_decorator", _without_own_rule),
        calls.on_function(array_ops, "_constant_if_small", lambda *_, **__: None),
    ]
    compiled = tf.function(
        lambda *x: call_with(hooks, function, list(x)), autograph=False
    )
    signature = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
    try:
        graph = compiled.get_concrete_function(*signature).graph
    except tf.errors.OperatorNotAllowedInGraphError as error:
        raise Untraceable("reads a tensor's value in Python") from error
    result = Trace()
    result.inputs = list(map(result.new_key, specs))
    keys = {x.name: key for x, key in zip(graph.inputs, result.inputs, strict=False)}
    for outer, inner in graph.captures:
        keys[inner.name] = result.new_constant(outer, _spec(inner))
    operations = graph.get_operations()
    if any(op.type.startswith(("Assign", "ResourceScatter")) for op in operations):
        raise Untraceable("writes to a variable that is none of Keras's")
    for op in _needed(graph.outputs, operations):
        if op.type == "Const":
            (made,) = op.outputs
            keys[made.name] = result.new_constant(
                tf.get_static_value(made), _spec(made)
            )
        elif op.type != "Placeholder":
            operands = tuple(keys[x.name] for x in op.inputs)
            keys |= {x.name: result.new_key(_spec(x)) for x in op.outputs}
            results = tuple(keys[x.name] for x in op.outputs)
            sizes = [i for name, i in _places(op).items() if name in _SIZES]
            axes = _axes(op)
            is_guess = axes is None and not op.type.startswith(_BY_SAMPLE)
            if axes is None:
                axes = [inner_axes(result.specs[x]) for x in operands]
            how = _runner(op), axes, sizes, None, is_guess
            result.nodes.append(Node(op.type, _kind(op), operands, results, *how))
    # The graph hands each result out through an identity of its own.
    result.outputs = [keys[x.op.inputs[0].name] for x in graph.outputs]
    return result


def _without_own_rule(
    _: str, decorate: Any, function: Any, args: Any, kwargs: Any
) -> Any:
    """`tf.nn.silu` has a custom gradient only to save memory, so it can do without."""
    if getattr(function, "__module__", "") == "tensorflow.python.ops.nn_impl":
        return function(*args, **kwargs)[0]
    return decorate(function, args, kwargs)


def _needed(outputs: Sequence[Tensor], operations: Sequence[Any]) -> list[Any]:
    """This leaves out the assertions, which hang on no tensor."""
    names, needed = {x.op.name for x in outputs}, []
    for op in reversed(operations):
        if op.name in names:
            needed.append(op)
            names.update(x.op.name for x in op.inputs)
    return needed[::-1]


def _spec(tensor: Tensor) -> Spec:
    if tensor.shape.rank is None:
        raise Untraceable(f"gets a tensor of unknown rank from `{tensor.op.type}`")
    return Spec(tuple(tensor.shape), tensor.dtype.name)


def _kind(op: Any) -> Any:
    if op.op_def.is_stateful and ("Random" in op.type or op.type == "TruncatedNormal"):
        return "random"
    return "other" if _may_reverse(op) else _KINDS.get(op.type, "other")


def _may_reverse(op: Any) -> bool:
    if op.type != "StridedSlice":
        return False
    strides = tf.get_static_value(op.inputs[3])
    return strides is None or bool(np.any(strides < 0))


def _cuts_unknown_rows(op: Any) -> bool:
    """The lowest bit of each mask stands for the first entry of the index."""
    begin, end, ellipsis, new_axis = (
        op.get_attr(f"{name}_mask") & 1
        for name in ("begin", "end", "ellipsis", "new_axis")
    )
    is_whole = (begin and end) or ellipsis or new_axis
    return not is_whole and _spec(op.inputs[0]).shape[:1] == (None,)


def _runner(op: Any) -> Callable[..., Sequence[Tensor]]:
    """The public function of an operation works in any graph, and under any tape."""
    definition, attributes = op.op_def, op.node_def.attr
    if "_gradient_op_type" in attributes:
        raise Untraceable("has a custom gradient")
    if any("func" in attribute.type for attribute in definition.attr):
        raise Untraceable(f"has control flow of TensorFlow's (`{op.type}`)")
    # TensorFlow works these out from the operands.
    implied = {
        name
        for x in definition.input_arg
        for name in (x.type_attr, x.number_attr, x.type_list_attr)
    }
    settings = [x for x in definition.attr if x.name not in implied]
    settings.sort(key=lambda x: x.HasField("default_value"))
    values = [op.get_attr(x.name) for x in settings]
    dtypes, shapes = [x.dtype for x in op.inputs], [x.shape for x in op.outputs]
    function, places = getattr(tf.raw_ops, op.type), _places(op).values()
    # Some arguments have another name in Python, but the order is always this one.
    names = inspect.signature(function).parameters

    def run(*operands: Tensor) -> Sequence[Tensor]:
        tensors = list(map(tf.convert_to_tensor, operands, dtypes))
        arguments = zip(names, [*(tensors[x] for x in places), *values], strict=False)
        results: list[Tensor] = tf.nest.flatten(function(**dict(arguments)))
        for tensor, shape in zip(results, shapes, strict=True):
            tensor.set_shape(shape)
        return results

    return run


def _places(op: Any) -> dict[str, Any]:
    """Where each named argument stands among the operands. A list has a slice."""
    places: dict[str, Any] = {}
    start = 0
    for argument in op.op_def.input_arg:
        count = None
        if argument.number_attr:
            count = op.get_attr(argument.number_attr)
        elif argument.type_list_attr:
            count = len(op.get_attr(argument.type_list_attr))
        places[argument.name] = start if count is None else slice(start, start + count)
        start += 1 if count is None else count
    return places


def _axes(op: Any) -> list[Collection[int]] | None:
    """Returns None if neither the operation nor its arguments name them."""
    specs, kind = list(map(_spec, op.inputs)), _KINDS.get(op.type)
    if op.type in ("UnsortedSegmentSum", "ScatterNd", "TensorScatterAdd"):
        return [[0]] * len(specs)
    if op.type in _BY_ELEMENT or kind not in (None, "move", "range"):
        return []
    if op.type in _BY_LAST_AXIS:
        return [[-1]]
    if op.type in ("Range", "Where"):
        return [range(len(specs[0].shape) or 1)]
    if op.type == "GatherNd":
        return [range(specs[1].shape[-1] or 0)]
    if op.type == "StridedSlice" and _cuts_unknown_rows(op):
        return [[0]]
    if op.type in ("Slice", "StridedSlice", "Tile", "Pad", "PadV2"):
        # Unless it reverses an axis, its result's shape shows what it has done.
        return [range(len(specs[0].shape))] if _may_reverse(op) else []
    places = _places(op)
    for name in _AXES:
        if name in places:
            axes = tf.get_static_value(op.inputs[places[name]])
        elif name in op.node_def.attr:
            axes = op.get_attr(name)
        else:
            continue
        # The indices of a gather only say what to pick, so none of their axes is used.
        used = specs[:1] if op.type == "GatherV2" else specs
        return [range(len(x.shape)) if axes is None else np.ravel(axes) for x in used]
    return None
