"""Fused in-place adds, for which the host never waits for the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import optree
import torch
from keras import ops
from torch.utils.weak import WeakTensorKeyDictionary

from gradient_accumulator._backends.protocols import Addends, Buffers, Bytes
from gradient_accumulator._keras.variables import raw_values
from gradient_accumulator._kernel import Tensor, Variable


class _Reading(NamedTuple):
    """A tensor in NumPy, which holds for as long as `_stamp` gives the same."""

    stamp: int
    value: Any


_readings = WeakTensorKeyDictionary()


class TorchBuffers(Buffers):
    def to_tensors(self, batch: Any) -> Any:
        def convert(leaf: Any) -> Any:
            return ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf

        return optree.tree_map(convert, batch)

    def add_weighted(self, addends: Addends, weight: Tensor, may_be_zero: bool) -> None:
        # A weight that is on the device stays there, as reading it would make the host
        # wait. Only one that may be zero is read, since its values must be left out.
        is_known = may_be_zero or not torch.is_tensor(weight)
        if not addends or (is_known and not (weight := float(weight))):
            return
        totals, values = zip(*addends, strict=True)
        dense = []
        with torch.no_grad():
            for target, value in zip(raw_values(totals), values, strict=True):
                addend = _tensor(value, target.device)
                # One sparse addend would take the whole list off the fused path.
                if addend.is_sparse:
                    target.add_(_scaled_rows(addend, weight, target.dtype))
                else:
                    dense.append((target, addend))
            if dense and is_known:
                torch._foreach_add_(*zip(*dense, strict=True), alpha=weight)
            elif dense:
                weights = [weight] * len(dense)
                torch._foreach_addcmul_(*zip(*dense, strict=True), weights)

    def take(self, variable: Variable) -> Tensor:
        (tensor,) = raw_values([variable])
        total = tensor.detach()
        tensor.set_()
        return total

    def clear(self, variables: Sequence[Variable]) -> None:
        if not variables:
            return
        tensors = raw_values(variables)
        with torch.no_grad():
            for tensor, variable in zip(tensors, variables, strict=True):
                if not tensor.numel():  # `take` has left it without memory.
                    tensor.set_(tensor.new_empty(variable.shape))
            torch._foreach_zero_(tensors)

    def add_up(self, values: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(values)).sum(0)

    def to_host(self, values: Sequence[Any]) -> list[Any]:
        tensors = {i: x.detach() for i, x in enumerate(values) if torch.is_tensor(x)}
        arrays = list(values)
        # The tensors of each kind are joined, so that one copy brings them all.
        for kind in dict.fromkeys((x.device, x.dtype) for x in tensors.values()):
            group = {i: x for i, x in tensors.items() if (x.device, x.dtype) == kind}
            flat = [x.reshape(-1) for x in group.values()]
            ends = np.cumsum(list(map(len, flat)))
            parts = np.split(ops.convert_to_numpy(torch.cat(flat)), ends[:-1])
            for (position, tensor), part in zip(group.items(), parts, strict=True):
                arrays[position] = part.reshape(tensor.shape)
        return super().to_host(arrays)

    def control_variable(self, shape: Any, dtype: str, name: str) -> Variable:
        # Python decides here, so this stays on the host, as `torch.optim`'s counts do.
        with keras.device("cpu"):
            return super().control_variable(shape, dtype, name)

    def control_value(self, variable: Variable) -> Tensor:
        tensor = variable.value
        # Only the variable's own tensor is followed. A stateless scope gives another,
        # a meta tensor has no data, and one from inference mode has no count of writes.
        is_own = isinstance(tensor, torch.nn.Parameter) and not tensor.is_meta
        if not is_own or tensor.is_inference():
            return tensor
        if tensor not in _readings or _readings[tensor].stamp != _stamp(tensor):
            _readings[tensor] = _Reading(_stamp(tensor), tensor.numpy(force=True))
        return _readings[tensor].value.copy()

    def assign_control(self, variable: Variable, value: Tensor) -> None:
        with keras.device(str(variable.value.device)):
            variable.assign(value)

    def is_on_host(self, value: Tensor) -> bool:
        return bool(value.is_cpu)

    def to_bytes(self, value: Tensor) -> tuple[Bytes, Callable[[Bytes], Tensor]]:
        dtype, shape, device = value.dtype, value.shape, value.device

        def rebuild(data: Bytes) -> Tensor:
            return torch.from_numpy(data).view(dtype).reshape(shape).to(device)

        flat = value.detach().cpu().contiguous().reshape(-1)
        return flat.view(torch.uint8).numpy(), rebuild


def _stamp(tensor: Tensor) -> int:
    # On the host, NumPy shares the tensor's memory and so sees every write. One on a
    # device, such as Keras's count of updates, is read again once it has been written.
    return int(tensor.data_ptr() if tensor.is_cpu else tensor._version)


def _scaled_rows(gradient: Tensor, weight: Tensor, dtype: Any) -> Tensor:
    """A sparse gradient times a weight. torch's own product would sort its rows."""
    values = gradient._values().to(dtype) * weight
    return torch.sparse_coo_tensor(
        gradient._indices(), values, gradient.shape, check_invariants=False
    )


def _tensor(value: Any, device: Any) -> Tensor:
    """`ops.convert_to_tensor`, at a fraction of its cost."""
    if isinstance(value, keras.Variable):
        return value.value
    if torch.is_tensor(value):
        return value
    on_host = torch.as_tensor(value, device="cpu")
    if on_host.ndim:
        return on_host.to(device)
    # A copy to the device waits for all that is queued there, and a fill doesn't.
    return torch.full((), np.asarray(value).item(), dtype=on_host.dtype, device=device)
