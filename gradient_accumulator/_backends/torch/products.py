"""Records convolutions and matrix products for their gradients, and skips the work.

Autograd has noted an operation and its inputs by the time that a dispatch mode sees it.
torch's selective checkpointing leaves out operations in the same way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from gradient_accumulator._backends.torch.symbols import abstract, argument_names

aten = torch.ops.aten
# The gradient of each of these reads only its inputs. The sum is that with a bias.
_SKIPPED = {
    *(aten.convolution.default, aten.mm.default, aten.bmm.default),
    *(aten.addmm.default, aten.add.Tensor),
}


class WithoutProducts(TorchDispatchMode):
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op not in _SKIPPED or not args[0].is_floating_point():
            return op(*args, **kwargs or {})
        arguments = dict(zip(argument_names(op), args, strict=False)) | (kwargs or {})
        like = abstract(op, arguments, list(filter(torch.is_tensor, args)))
        zero = torch.zeros((), dtype=like.dtype, device=like.device)
        return zero.expand(like.shape)


def as_now(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, set to skip its products at any time if it would skip them now."""
    if not isinstance(_get_current_dispatch_mode(), WithoutProducts):
        return function

    def skipping(*args: Any, **kwargs: Any) -> Any:
        with WithoutProducts():
            return function(*args, **kwargs)

    return skipping
