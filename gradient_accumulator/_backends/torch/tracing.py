"""Lists a function's operations, by running it on tensors that have no storage.

torch's own tracers take seconds and over 100 MB to start. This one is about as quick
as eager Keras, so a function can be traced again for each window.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import keras
import optree
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from gradient_accumulator._backends.torch.symbols import (
    Symbol,
    abstract,
    argument_names,
    is_in_custom_gradient,
    is_picked,
    spec_of,
    symbols_for,
)
from gradient_accumulator._backends.traces import (
    Node,
    Spec,
    Trace,
    Untraceable,
    inner_axes,
    kinds_by_name,
    names_in,
    needed_for,
)
from gradient_accumulator._kernel import Tensor

aten = torch.ops.aten

_KINDS = kinds_by_name(
    sum="sum nansum count_nonzero mm bmm mv dot",
    mean="mean",
    linear="add sub rsub neg _to_copy clone detach alias where expand permute t fill "
    "transpose squeeze unsqueeze stack masked_fill copy zero full zeros ones empty",
    product="mul",
    quotient="div",
    reshape="view _unsafe_view",
    move="cat split split_with_sizes unbind slice select repeat constant_pad_nd index "
    "index_select gather embedding nonzero index_put scatter",
    scatter="scatter_add index_add",
    range="arange eye linspace",
    shape="zeros_like ones_like empty_like full_like new_zeros new_ones new_empty "
    "new_full",
)
# These treat each element alone, but have no tag that says so.
_BY_ELEMENT = names_in(
    "floor_divide log_sigmoid_forward binary_cross_entropy huber_loss mse_loss "
    "binary_cross_entropy_with_logits smooth_l1_loss hardswish gelu softplus "
    "leaky_relu elu _prelu_kernel rand randn randint rand_like randn_like randperm "
    "normal uniform bernoulli exponential native_dropout"
)
# Those whose names start like this leave the first axis alone.
_BY_SAMPLE = (
    *("convolution", "max_pool", "avg_pool", "adaptive_", "upsample_", "im2col"),
    *("native_layer_norm", "native_group_norm", "fused_rms_norm", "scaled_dot_product"),
    *(
        "reflection_pad",
        "replication_pad",
        "grid_sampler",
        "pixel_",
        "addmm",
        "baddbmm",
    ),
)
_VIEWS = aten.view.default, aten._unsafe_view.default
# Up to this many elements, an operation on constants is done at once.
_SMALL = 16


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()
        # By its id, each tensor with its latest key. Holding it keeps its id unique.
        self._keys: dict[int, tuple[Tensor, int]] = {}
        # For each tensor, the ids of all that share its storage.
        self._sharing: dict[int, set[int]] = {}
        self._stale: set[int] = set()
        self._computed: set[int] = set()
        # The small constants that the function has made, and not brought along.
        # Each is held under its id, with the call that it came from if that says all.
        self._made: dict[int, tuple[Any, Hashable]] = {}

    def note(self, tensor: Tensor) -> int:
        self._keys[id(tensor)] = tensor, (key := self.trace.new_key(spec_of(tensor)))
        self._computed.add(id(tensor))
        if isinstance(tensor, Symbol):
            tensor.trace, tensor.key = self.trace, key
        return key

    def key_of(self, value: Any) -> int:
        trace = self.trace
        if not torch.is_tensor(value):
            key = trace.new_constant(value, Spec((), type(value).__name__))
            trace.signatures[key] = repr(value)
            return key
        if id(value) in self._stale:
            raise Untraceable("writes to a tensor through a view of it")
        if id(value) not in self._keys:
            if isinstance(value, Symbol):
                raise Untraceable("keeps a tensor from one batch for the next")
            key = trace.new_constant(value, spec_of(value))
            self._keys[id(value)] = value, key
            if id(value) in self._made:
                trace.signatures[key] = "made", self._made[id(value)][1]
            trace.live.update([key] if value.requires_grad else [])
        return self._keys[id(value)][1]

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        names = argument_names(op)
        arguments = dict(zip(names, args, strict=False)) | (kwargs or {})
        tensors = list(filter(torch.is_tensor, optree.tree_leaves(arguments)))
        is_computed = any(id(x) in self._computed or x.requires_grad for x in tensors)
        # Attention has this tag even where it drops nothing.
        may_draw = "dropout_p" not in names or bool(arguments.get("dropout_p"))
        is_random = may_draw and torch.Tag.nondeterministic_seeded in op.tags
        if op is aten.lift_fresh.default or (
            not (is_computed or is_random or op._schema.is_mutable)
            and _is_small(op, arguments, tensors)
        ):
            made = op(*args, **kwargs or {})
            self._made[id(made)] = made, id(made) if tensors else repr((op, arguments))
            return made
        if is_in_custom_gradient():
            raise Untraceable("has a custom gradient")
        if arguments.get("generator") is not None:
            raise Untraceable("draws from a generator of its own")
        if simpler := _simpler(op, arguments):
            with self:
                return simpler(*args, **kwargs or {})
        if torch.Tag.data_dependent_output in op.tags:
            return op(**optree.tree_map(self._constant, arguments))
        return self._record(op, arguments, tensors, is_random)

    def _constant(self, leaf: Any) -> Any:
        """Python may read a tensor that no input has a part in, such as a padding."""
        if not torch.is_tensor(leaf):
            return leaf
        trace, key = self.trace, self.key_of(leaf)
        nodes = needed_for([key], trace.nodes)
        used = {key, *(x for node in nodes for x in (*node.operands, *node.results))}
        if not used.isdisjoint([*trace.inputs, *trace.live]):
            raise Untraceable("reads a tensor's value in Python")
        return trace.evaluate([key], {})[0]

    def _record(
        self, op: Any, arguments: dict[str, Any], tensors: list[Tensor], is_random: bool
    ) -> Any:
        name = op.overloadpacket.__name__
        name = name.removesuffix("_") if op._schema.is_mutable else name
        # Tensors and the numbers of arithmetic are operands. Sizes and axes are not.
        numeric = _numeric(op, "Tensor") | _numeric(op, "number")
        chosen = {key: x for key, x in arguments.items() if key in numeric}
        leaves, structure = optree.tree_flatten(list(chosen.values()))
        operands = tuple(map(self.key_of, leaves))
        fixed = {key: x for key, x in arguments.items() if key not in numeric}
        results = abstract(op, arguments, tensors)
        made = list(filter(torch.is_tensor, optree.tree_leaves(results)))
        first = next(iter(arguments.values()), None)
        if "out" in arguments:
            raise Untraceable("writes a result to `out`")
        if op._schema.is_mutable:
            results = self._written(first, made)
            made = [results]
        elif op.is_view:
            shared = self._sharing.setdefault(id(first), {id(first)})
            shared.update(map(id, made))
            self._sharing.update(dict.fromkeys(map(id, made), shared))
        run = _runner(op, list(chosen), structure, _for_any_pick(fixed))
        kind: Any = (
            "other" if arguments.get("rounding_mode") else _KINDS.get(name, "other")
        )
        kind = "scatter" if arguments.get("accumulate") else kind
        specs = [self.trace.specs[x] for x in operands]
        axes = _axes(op, name, arguments, specs)
        is_guess = axes is None and not name.lstrip("_").startswith(_BY_SAMPLE)
        axes = list(map(inner_axes, specs)) if axes is None else axes
        keys = tuple(map(self.note, made))
        signature = (
            None if is_random else (op, structure, repr(fixed), torch.is_grad_enabled())
        )
        self.trace.nodes.append(
            Node(name, kind, operands, keys, run, axes, (), signature, is_guess)
        )
        self.trace.live.update(keys if is_random else ())
        return results

    def _written(self, target: Tensor, made: list[Tensor]) -> Tensor:
        """A write in place gives its tensor a new key, and outdates its views."""
        is_own = id(target) in self._computed or id(target) in self._made
        if len(made) != 1 or made[0].shape != target.shape or not is_own:
            raise Untraceable("changes its own state, or a tensor's shape, in place")
        self._stale |= self._sharing.get(id(target), set()) - {id(target)}
        return target


@functools.cache
def _numeric(op: Any, kind: str) -> frozenset[str]:
    return frozenset(x.name for x in op._schema.arguments if kind in str(x.type))


def _is_small(op: Any, arguments: dict[str, Any], tensors: list[Tensor]) -> bool:
    """What makes a tensor from sizes alone is small only if it has no axis at all."""
    if tensors:
        return all(x.numel() <= _SMALL for x in tensors) and not arguments.get("size")
    return op is aten.scalar_tensor.default or arguments.get("size") == []


def _simpler(op: Any, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    """A function that does the same, with its sums and picks as operations."""
    name, like = op.overloadpacket.__name__, arguments.get("self", ())
    if _KINDS.get(name) == "shape" and not any(map(is_picked, like.shape)):
        value = arguments.get("fill_value", int("ones" in name))
        options = {x: arguments.get(x) or getattr(like, x) for x in ("dtype", "device")}
        size = list(arguments.get("size", like.shape))
        return lambda *_, **__: torch.full(size, value, **options)
    if op is aten.masked_select.default:
        return lambda x, mask: x[mask.expand_as(x)]
    if op is aten.index.Tensor and any(map(_is_mask, arguments["indices"])):
        return lambda x, indices: aten.index(x, _as_positions(indices))
    # torch's losses take a mean by default, which is the reduction number 1.
    is_loss = "reduction" in argument_names(op) and arguments.get("reduction", 1) != 0
    is_loss |= op is aten.nll_loss_forward.default
    return decomposition_table.get(op) if is_loss else None


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype == torch.bool


def _as_positions(indices: Sequence[Any]) -> list[Any]:
    each = (x.nonzero().unbind(1) if _is_mask(x) else [x] for x in indices)
    return [positions for part in each for positions in part]


def _for_any_pick(fixed: dict[str, Any]) -> dict[str, Any]:
    """Has torch work out a size that depends on how much a mask has picked."""
    if not any(map(is_picked, optree.tree_leaves(fixed))):
        return fixed
    if fixed.keys() != {"size"} or sum(map(is_picked, fixed["size"])) != 1:
        raise Untraceable("counts in Python what a mask has picked")
    return {"size": [-1 if is_picked(size) else size for size in fixed["size"]]}


def _runner(
    op: Any, names: list[str], structure: Any, fixed: dict[str, Any]
) -> Callable[..., Sequence[Tensor]]:
    scope = contextlib.nullcontext if torch.is_grad_enabled() else torch.no_grad
    is_view, is_mutable = op in _VIEWS, op._schema.is_mutable
    if "compute_log_sumexp" in fixed:
        # Attention on a GPU needs this for its gradient, which no symbol has asked for.
        fixed = fixed | {"compute_log_sumexp": True}

    def run(*operands: Tensor) -> Sequence[Tensor]:
        arguments = dict(zip(names, structure.unflatten(operands), strict=True))
        for name in _numeric(op, "number") & arguments.keys():
            if torch.is_tensor(arguments[name]):
                arguments[name] = arguments[name].item()
        with scope():
            if is_view:
                # A real tensor may have other strides than its symbol had.
                return [operands[0].reshape(fixed["size"])]
            if is_mutable:
                arguments[names[0]] = arguments[names[0]].clone()
            return list(optree.tree_leaves(op(**arguments, **fixed)))

    return run


def _axes(
    op: Any, name: str, arguments: dict[str, Any], specs: list[Spec]
) -> list[Collection[int]] | None:
    """Returns None if neither the operation nor its arguments name them."""
    kind = _KINDS.get(name)
    is_by_element = torch.Tag.pointwise in op.tags or name in _BY_ELEMENT
    if is_by_element or kind not in (None, "move", "scatter", "range"):
        return []
    if kind == "range":
        return [(0, 1)]
    if name in ("index", "index_put"):
        indices = enumerate(arguments["indices"])
        return [[axis for axis, index in indices if index is not None]]
    if name in ("nonzero", "embedding"):
        return [range(len(specs[0].shape)) if name == "nonzero" else [0]]
    if name in ("repeat", "constant_pad_nd"):
        return []
    for argument in op._schema.arguments:
        if argument.name in ("dim", "dims"):
            axes = arguments.get(argument.name, argument.default_value)
            # Indices only say what to pick, so none of their axes is used.
            used = specs[:1] if name in ("gather", "index_select") else specs
            if axes is None or axes == []:
                return [range(len(spec.shape)) for spec in used]
            return [keras.tree.flatten(axes)] * len(used)
    return [(-2, -1)] if name in ("tril", "triu") else None


def trace(
    function: Callable[[list[Tensor]], list[Tensor]], specs: Sequence[Spec]
) -> Trace:
    recorder, inputs = _Recorder(), symbols_for(specs)
    result = recorder.trace
    result.inputs = list(map(recorder.note, inputs))
    # Recording stays on, so that a `no_grad` in the trace is the user's own.
    with torch.enable_grad(), recorder:
        outputs = function(inputs)
    result.outputs = list(map(recorder.key_of, outputs))
    return result
