"""Raises on the host for arguments that a kernel would assert against.

A failed assertion on a GPU is no error that can be caught: every later call in the
process fails too. A run that tries code on made-up samples, on NaN or on a part of its
batch may well give an operation an index or a probability that is out of range.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# These take a tensor, one of its axes, and the indices along that.
_ALONG_AN_AXIS = {
    *("gather", "index_select", "index_add", "index_copy", "index_reduce"),
    *("scatter", "scatter_add", "scatter_reduce"),
}
# These check the values that they are given.
_CHECKING_VALUES = {
    *("bernoulli", "multinomial", "poisson", "binary_cross_entropy"),
    *("nll_loss_forward", "nll_loss2d_forward"),
}


class RaisingOnHost(TorchDispatchMode):
    # Otherwise torch would refuse such operators as its flexible attention.
    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A name such as "scatter_.value" has the overload, and a mark for in place.
        name = operation.__name__.partition(".")[0].strip("_")
        if args and torch.is_tensor(args[0]) and not args[0].is_meta:
            _check(name, operation, args)
        return operation(*args, **kwargs or {})


def _check(name: str, operation: Any, args: Any) -> None:
    source = args[0]
    if name in ("embedding", "embedding_bag"):
        _check_indices(name, args[1], len(source))
    elif name in _ALONG_AN_AXIS and source.ndim:
        _check_indices(name, args[2], source.shape[args[1]])
    elif name in ("index", "index_put"):
        # Only the shape matters, so a large source needn't be copied.
        stand_in = torch.zeros((), dtype=torch.bool, device="cpu").expand(source.shape)
        torch.ops.aten.index(stand_in, list(map(_on_host, args[1])))
    elif name in _CHECKING_VALUES:
        with torch.random.fork_rng(devices=[]):
            operation(*map(_on_host, args))


def _check_indices(name: str, indices: Any, size: int) -> None:
    if ((indices < 0) | (indices >= size)).any():
        raise IndexError(f"An index of `{name}` is out of range for the size {size}.")


def _on_host(value: Any) -> Any:
    return value.to("cpu", copy=True) if torch.is_tensor(value) else value
