"""Gradients from autograd, each added and freed as soon as it is ready."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import optree
import torch
from keras import ops

from gradient_accumulator._backends.protocols import Add, Gradients, Grads, Scalar
from gradient_accumulator._backends.torch.products import WithoutProducts
from gradient_accumulator._keras import call_with
from gradient_accumulator._keras.variables import raw_values, sparse_lookups
from gradient_accumulator._kernel import Tensor, Variable, sum_dtype

# Below this many elements, a gradient costs less than a hook to free it would.
_LARGE = 2**18


class TorchGradients(Gradients):
    rows_for_a_matrix = 0.5
    rounds_by_rank = True

    def compute(
        self, function: Scalar, variables: Sequence[Variable], inputs: list[Tensor]
    ) -> tuple[Any, Grads, Grads]:
        if not variables and not inputs:
            return function(inputs)[1], [], []
        inputs = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            value, extra = function(inputs)
        sources = [*(variable.value for variable in variables), *inputs]
        live = [source for source in sources if source.requires_grad]
        live_gradients: Any = [None] * len(live)
        if value.requires_grad:
            live_gradients = torch.autograd.grad(value, live, allow_unused=True)
        live_gradients = iter(live_gradients)
        gradients = [next(live_gradients) if x.requires_grad else None for x in sources]
        count = len(variables)
        return _detached(extra), gradients[:count], gradients[count:]

    def add_weighted(
        self, function: Scalar, variables: Sequence[Variable], add: Add, is_narrow: bool
    ) -> Any:
        live = {i: x for i, x in enumerate(raw_values(variables)) if x.requires_grad}
        if not live:
            return function([])[1]
        # Other devices lack some of the operations on sparse tensors.
        tables = (x for x in live.values() if x.is_cpu or x.is_cuda)
        tables = (x for x in tables if x.dtype == torch.float32)
        with torch.enable_grad():
            hook = sparse_lookups(torch.nn.functional, tables)
            value, extra = call_with([hook], function, [])
        weight = extra[0].detach()

        def add_and_free(positions: Iterable[int], *_: Tensor) -> None:
            add([(position, live[position].grad) for position in positions], weight)
            for position in positions:
                live[position].grad = None

        with contextlib.ExitStack() as stack:
            for position, parameter in live.items():
                parameter.grad = None
                # This way, the large gradients never all exist together.
                if parameter.numel() >= _LARGE:
                    ready = functools.partial(add_and_free, [position])
                    handle = parameter.register_post_accumulate_grad_hook(ready)
                    stack.enter_context(handle)
            if value.requires_grad:
                value.backward(inputs=list(live.values()))
        add_and_free(live)
        return _detached(extra)

    def apart(self, variables: Sequence[Variable]) -> Any:
        return torch.no_grad()

    def is_recording(self) -> bool:
        return bool(torch.is_grad_enabled())

    def on_gradient(self, value: Tensor, notify: Callable[[], None]) -> None:
        # By default torch records everything, so only the backward pass tells.
        if getattr(value, "grad_fn", None):
            value.register_hook(lambda _: notify())

    def apply(self, optimizer: Any, grads: Grads, variables: list[Variable]) -> None:
        with torch.no_grad():
            super().apply(optimizer, grads, variables)

    def project(self, values: Tensor, factors: Tensor) -> Tensor:
        # By default, torch multiplies with all digits on any device.
        return values @ factors

    def times_transpose(self, left: Tensor, right: Tensor) -> Tensor:
        dtype = keras.backend.result_type(left.dtype, right.dtype)
        return ops.cast(left, dtype) @ ops.cast(right, dtype).T

    def push_back(self, gradients: Grads, outputs: list[Tensor], dtype: str) -> Tensor:
        # Eager code computes even a value of no use, so this takes the cheapest way.
        products = (
            torch.dot(ops.cast(g, dtype).flatten(), ops.cast(x, dtype).flatten())
            for g, x in zip(gradients, outputs, strict=True)
            if g is not None
        )
        return sum(products, ops.zeros((), dtype))

    def without_products(self) -> Any:
        return WithoutProducts()

    def dense(self, gradient: Tensor) -> Tensor:
        return ops.convert_to_tensor(gradient).to_dense()

    def squared_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        tensors = [x if torch.is_tensor(x) else self.dense(x) for x in gradients]
        if not tensors:
            return super().squared_norm([])
        dtype = getattr(torch, sum_dtype(*{x.dtype for x in tensors}))
        with torch.no_grad():
            rows = (x.coalesce().values() if x.is_sparse else x for x in tensors)
            # On a CPU, `torch.norm` loses four digits on a large tensor, and this none.
            flat = (x.to(dtype).reshape(-1) for x in rows)
            return torch.stack([torch.dot(x, x) for x in flat]).sum()


def _detached(structure: Any) -> Any:
    return optree.tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, structure)
