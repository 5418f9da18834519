"""Tensors that have a shape and no storage, and what operations make of them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import optree
import torch

from gradient_accumulator._backends.traces import Spec, Trace, Untraceable
from gradient_accumulator._kernel import Tensor

# A mask is taken to pick a multiple of this, so that each size which this divides is
# known to depend on the data.
_PICKED = 100_003


class Symbol(torch.Tensor):
    """It claims a real device, so that code does just what it would for real data."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    # Its trace sets these.
    trace: Trace
    key: int

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Code may have cached a symbol, such as a causal mask, for its next call."""
        args, kwargs = optree.tree_map(_value_of, (args, kwargs or {}))
        return op(*args, **kwargs)

    @property
    def requires_grad(self) -> bool:
        """Code that asks this before it sets a hook must come to do that."""
        return bool(self.dtype.is_floating_point)

    def register_hook(self, hook: Any) -> Any:
        raise Untraceable("has a custom gradient")

    @property
    def grad_fn(self) -> Any:
        raise Untraceable("reads the graph of torch's gradients")

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        raise Untraceable("replaces a tensor's data")

    def __repr__(self, **_: Any) -> str:
        return f"Symbol(shape={tuple(self.shape)}, dtype={self.dtype})"


def _value_of(leaf: Any) -> Any:
    if not isinstance(leaf, Symbol):
        return leaf
    try:
        return leaf.trace.evaluate([leaf.key], leaf.trace.readers)[0]
    except KeyError:
        raise RuntimeError(
            "This tensor is left from a trace of the step, and has no value. Return "
            "it from the model, or log it with a metric."
        ) from None


def _symbol(layout: Any, device: Any) -> Symbol:
    shape, strides, dtype = layout
    make: Any = torch.Tensor._make_wrapper_subclass
    symbol: Symbol = make(Symbol, shape, strides, dtype=dtype, device=device)
    return symbol


def _layout(tensor: Tensor) -> Any:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def spec_of(tensor: Tensor) -> Spec:
    shape = tuple(None if is_picked(size) else size for size in tensor.shape)
    return Spec(shape, str(tensor.dtype).removeprefix("torch."))


def is_in_custom_gradient() -> bool:
    """torch turns off forward-mode gradients inside an `autograd.Function`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_picked(number: Any) -> bool:
    return isinstance(number, int) and number != 0 and number % _PICKED == 0


def abstract(op: Any, arguments: dict[str, Any], tensors: list[Tensor]) -> Any:
    """What the operation would return, with a symbol for each tensor."""
    device = arguments.get("device") or next(
        (x.device for x in tensors if not x.is_cpu), "cpu"
    )
    if op is torch.ops.aten.nonzero.default:
        (mask,) = tensors
        # This is out of proportion to the batch, so it is never taken for a count.
        shape = (1 + math.isqrt(mask.numel())) * _PICKED, mask.dim()
        return _symbol((shape, (mask.dim(), 1), torch.int64), device)
    leaves, structure = optree.tree_flatten(arguments, none_is_leaf=True)
    # Python's 1, 1.0 and True are equal, but give results of different dtypes.
    described: Any = tuple(
        _layout(x) if torch.is_tensor(x) else (type(x), x) for x in leaves
    )
    layouts, result = _result_layouts(op, described, structure)
    return result.unflatten(_symbol(layout, device) for layout in layouts)


@functools.lru_cache(maxsize=2**14)
def _result_layouts(op: Any, described: Any, structure: Any) -> tuple[list[Any], Any]:
    """torch works out many shapes in Python, which is slow, so they are remembered."""
    arguments = structure.unflatten(
        x[1] if len(x) == 2 else torch.empty_strided(*x[:2], dtype=x[2], device="meta")
        for x in described
    )
    if "device" in argument_names(op):
        arguments["device"] = "meta"
    try:
        results, result = optree.tree_flatten(op(**arguments))
    except NotImplementedError as error:
        raise Untraceable(f"calls `{op}`, whose shapes depend on the data") from error
    if not all(map(torch.is_tensor, results)):
        raise Untraceable("reads a tensor's value in Python")
    return list(map(_layout, results)), result


@functools.cache
def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def symbols_for(specs: Sequence[Spec]) -> list[Tensor]:
    """They are on the device where Keras puts its tensors."""
    device = keras.ops.zeros(()).device

    def symbol_for(shape: Any, dtype: str) -> Tensor:
        like = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        return _symbol(_layout(like), device)

    return [symbol_for(spec.shape, spec.dtype) for spec in specs]
