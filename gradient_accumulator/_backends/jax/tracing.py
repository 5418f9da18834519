"""Lists a function's operations, from its jaxpr."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from gradient_accumulator._backends.traces import (
    Node,
    Spec,
    Trace,
    Untraceable,
    inner_axes,
    kinds_by_name,
    names_in,
)
from gradient_accumulator._kernel import Tensor

_KINDS = kinds_by_name(
    sum="reduce_sum dot_general",
    linear="add add_any sub neg convert_element_type copy select_n stop_gradient "
    "broadcast_in_dim squeeze transpose",
    product="mul",
    quotient="div",
    reshape="reshape",
    move="concatenate split slice dynamic_slice dynamic_update_slice pad gather tile "
    "stack unstack scatter",
    scatter="scatter-add scatter_add",
    range="iota",
)
_BY_ELEMENT = names_in(
    "abs and atan2 ceil clamp cos eq erf erf_inv erfc exp exp2 expm1 floor ge gt "
    "integer_pow is_finite le log log1p logistic lt max min ne not or pow rem round "
    "rsqrt sign sin sqrt square tan tanh xor"
)
# The parameters that name the axes along which a primitive works.
_AXES = ("axis", "axes", "dimension", "dimensions")
# These hold a jaxpr that is simply called. Any other keeps it, for its own gradient.
_CALLS = ("jit", "pjit", "closed_call", "core_call")
_LOOPS = ("scan", "while")
_SPATIAL = ("conv_general_dilated", "reduce_window", "fft", "qr", "svd", "cholesky")


def trace(
    function: Callable[[list[Tensor]], list[Tensor]], specs: Sequence[Spec]
) -> Trace:
    shapes = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs]
    try:
        closed = jax.make_jaxpr(lambda inputs: function(inputs))(shapes)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise Untraceable("reads a tensor's value in Python") from error
    result = Trace()
    result.inputs = list(map(result.new_key, specs))
    result.outputs = _add(result, closed, result.inputs)
    return result


def _spec(variable: Any) -> Spec:
    return Spec(tuple(variable.aval.shape), str(variable.aval.dtype))


def _add(trace: Trace, closed: Any, inputs: Sequence[int]) -> list[int]:
    """Adds a jaxpr's equations, given its inputs' keys. Returns its outputs' keys."""
    jaxpr = closed.jaxpr
    keys = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
        keys[variable] = trace.new_constant(value, _spec(variable))

    def key_of(atom: Any) -> int:
        if isinstance(atom, core.Literal):
            return trace.new_constant(
                np.asarray(atom.val, atom.aval.dtype), _spec(atom)
            )
        return keys[atom]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, tuple(map(key_of, equation.invars))
        # It may clip, and a micro-batch's gradient is larger than the large batch's.
        if "custom_vjp" in name:
            raise Untraceable("has a custom gradient")
        if name in _CALLS:
            (inner,) = (x for x in equation.params.values() if hasattr(x, "jaxpr"))
            results = _add(trace, inner, operands)
        else:
            results = [trace.new_key(_spec(x)) for x in equation.outvars]
            kind, run = _KINDS.get(name, "other"), _runner(equation, jaxpr)
            node = Node(name, kind, operands, tuple(results), run, _axes(equation))
            trace.nodes.append(node._replace(is_guess=not _is_known(equation)))
        keys.update(zip(equation.outvars, results, strict=True))
    return list(map(key_of, jaxpr.outvars))


def _runner(equation: Any, jaxpr: Any) -> Callable[..., Sequence[Tensor]]:
    """A jaxpr of the one equation has jax bind it, with any rule for its gradient."""

    def run(*operands: Tensor) -> Sequence[Tensor]:
        inputs = [core.Var(atom.aval) for atom in equation.invars]
        alone = jaxpr.replace(
            constvars=[],
            invars=inputs,
            outvars=equation.outvars,
            eqns=[equation.replace(invars=inputs)],
        )
        return list(jax.core.eval_jaxpr(alone, [], *operands))

    return run


def _axes(equation: Any) -> list[Collection[int]]:
    name, params = equation.primitive.name, equation.params
    specs = list(map(_spec, equation.invars))
    if name == "iota":
        return [[params["dimension"]]]
    if name == "gather" or name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        along = getattr(numbers, "start_index_map", None)
        return [numbers.scatter_dims_to_operand_dims if along is None else along]
    if name in ("slice", "dynamic_slice", "dynamic_update_slice", "pad"):
        other = (
            equation.invars[1] if name.endswith("update_slice") else equation.outvars[0]
        )
        sizes = zip(specs[0].shape, other.aval.shape, strict=True)
        return [[axis for axis, (a, b) in enumerate(sizes) if a != b]] * len(specs)
    if name in _LOOPS or name.startswith(_SPATIAL):
        # A scan runs along the first axis of what it is given to go through.
        fixed = params.get("num_consts", len(specs)) + params.get("num_carry", 0)
        return [inner_axes(x) if i < fixed else [0] for i, x in enumerate(specs)]
    if _KINDS.get(name) in ("linear", "reshape", "sum") or name == "stack":
        return []
    named = [params[key] for key in _AXES if params.get(key) is not None]
    axes = {int(axis) for each in named for axis in np.ravel(each)}
    # What has its own gradient works along all the axes that its inside does.
    for inner in core.jaxprs_in_params(params):
        axes.update(a for x in inner.eqns for each in _all_axes(x) for a in each)
    return [axes] * len(specs)


def _all_axes(equation: Any) -> list[Collection[int]]:
    """Nothing inside an operation can be a total, so a sum's axes count there too."""
    is_sum = equation.primitive.name == "reduce_sum"
    return [equation.params["axes"]] if is_sum else _axes(equation)


def _is_known(equation: Any, is_inside: bool = False) -> bool:
    """Whether `_axes` is sure. Inside a function, the axes must not have moved."""
    name, params = equation.primitive.name, equation.params
    if inners := list(core.jaxprs_in_params(params)):
        inside = (x for inner in inners for x in inner.eqns)
        return name not in _LOOPS and all(_is_known(x, True) for x in inside)
    if is_inside and name in ("transpose", "reshape", "squeeze", "dot_general"):
        return False
    if name.startswith("reduce_window"):
        return bool(params["window_dimensions"][0] == 1)
    is_listed = name in _KINDS or name in _BY_ELEMENT or name == "conv_general_dilated"
    return is_listed or any(params.get(key) is not None for key in _AXES)
