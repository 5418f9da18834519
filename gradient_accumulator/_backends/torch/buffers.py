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


class _HostCopy(NamedTuple):
    # torch counts the writes to each tensor, so the copy holds while this count does.
    version: int
    value: Any


_copies = WeakTensorKeyDictionary()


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

    def clear(self, variables: Sequence[Variable]) -> None:
        if not variables:
            return
        tensors = raw_values(variables)
        with torch.no_grad():
            torch._foreach_zero_(tensors)
        for tensor in filter(_copies.__contains__, tensors):
            _keep_copy(tensor, np.zeros_like(_copies[tensor].value))

    def add_up(self, values: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(values)).sum(0)

    def to_host(self, values: Sequence[Any]) -> list[Any]:
        tensors = {i: x.detach() for i, x in enumerate(values) if torch.is_tensor(x)}
        arrays = list(values)
        # The tensors of each dtype are joined, so that one copy brings them all.
        for dtype in dict.fromkeys(x.dtype for x in tensors.values()):
            group = {i: x for i, x in tensors.items() if x.dtype == dtype}
            flat = [ops.convert_to_tensor(x, dtype).reshape(-1) for x in group.values()]
            ends = np.cumsum(list(map(len, flat)))
            parts = np.split(ops.convert_to_numpy(torch.cat(flat)), ends[:-1])
            for (position, tensor), part in zip(group.items(), parts, strict=True):
                arrays[position] = part.reshape(tensor.shape)
        return super().to_host(arrays)

    def remembered(self, variable: Variable) -> Tensor:
        tensor = variable.value
        if tensor.is_meta or not isinstance(tensor, torch.nn.Parameter):
            return tensor
        if tensor not in _copies or _copies[tensor].version != tensor._version:
            _keep_copy(tensor, tensor.numpy(force=True))
        return _copies[tensor].value

    def remember(self, variable: Variable, value: Tensor) -> None:
        if torch.is_tensor(value):
            variable.assign(value)
            return
        variable.assign(_tensor(value, variable.value.device))
        if isinstance(tensor := variable.value, torch.nn.Parameter):
            _keep_copy(tensor, value)

    def is_on_host(self, value: Tensor) -> bool:
        return bool(value.is_cpu)

    def to_bytes(self, value: Tensor) -> tuple[Bytes, Callable[[Bytes], Tensor]]:
        dtype, shape, device = value.dtype, value.shape, value.device

        def rebuild(data: Bytes) -> Tensor:
            return torch.from_numpy(data).view(dtype).reshape(shape).to(device)

        flat = value.detach().cpu().contiguous().reshape(-1)
        return flat.view(torch.uint8).numpy(), rebuild


def _keep_copy(tensor: Tensor, value: Any) -> None:
    _copies[tensor] = _HostCopy(tensor._version, np.array(value))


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
