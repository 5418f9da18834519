"""torch: eager, with fused in-place adds."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import optree
import torch
from keras import ops

from gradient_accumulator._backends import base, torch_products
from gradient_accumulator._backends.internals.loop import Logs, WindowedLoop
from gradient_accumulator._backends.internals.patching import intercepted
from gradient_accumulator._backends.internals.state import raw_values
from gradient_accumulator._kernel import Tensor, Variable


class _Compiled(base.Compiled):
    def map(self, arguments: Sequence[Any], *shared: Any) -> list[Any]:
        # Only `gradients` and `own_step` record a graph, and it ends with them.
        with torch.no_grad(), torch_products.holding(len(arguments) > 1):
            return super().map(arguments, *_tensors(shared))


class _Loop(WindowedLoop):
    @staticmethod
    def _prepare(batch: Any) -> Any:
        return _tensors(batch)

    def _step_function(self, step: Callable[[Any], Logs]) -> Callable[..., Any]:
        if self.jit_compile:
            warnings.warn(
                "On torch, the model strategy doesn't support `jit_compile=True`. "
                "It goes on without `torch.compile`, to the same weights.",
                stacklevel=2,
            )
        return super()._step_function(step)


class _Torch(base.Backend):
    compiled = _Compiled
    loop = _Loop

    def gradients(
        self,
        objective: base.Objective,
        variables: Sequence[Variable],
        inputs: list[Tensor],
    ) -> tuple[Any, base.Gradients, base.Gradients]:
        if not variables and not inputs:
            return objective(inputs)[1], [], []
        inputs = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            value, extra = objective(inputs)
        sources = [*(variable.value for variable in variables), *inputs]
        live = [source for source in sources if source.requires_grad]
        found: Any = [None] * len(live)
        if value.requires_grad:
            found = torch.autograd.grad(value, live, allow_unused=True)
        found = iter(found)
        gradients = [next(found) if x.requires_grad else None for x in sources]
        count = len(variables)
        return _detached(extra), gradients[:count], gradients[count:]

    def pour_gradients(
        self,
        objective: base.Objective,
        variables: Sequence[Variable],
        sink: base.Sink,
        is_full_precision: bool,
    ) -> Any:
        live = {i: x for i, x in enumerate(raw_values(variables)) if x.requires_grad}
        if not live:
            return objective([])[1]
        with torch.enable_grad(), _sparse_lookups(live.values()):
            value, pair = objective([])
        weight = float(pair[0])

        def pour(positions: Iterable[int], *_: Tensor) -> None:
            sink([(position, live[position].grad) for position in positions], weight)
            for position in positions:
                live[position].grad = None

        products = torch_products.current.get()
        diverted, edges = products.divert(value, live, sink, weight)
        with contextlib.ExitStack() as hooks:
            for position, parameter in live.items():
                parameter.grad = None
                # Added and freed at once, so that the large ones never exist together.
                if parameter.numel() >= torch_products.LARGE:
                    hook = functools.partial(pour, [position])
                    handle = parameter.register_post_accumulate_grad_hook(hook)
                    hooks.enter_context(handle)
            if value.requires_grad:
                rest = [x for position, x in live.items() if position not in diverted]
                value.backward(inputs=[*rest, *edges])
        pour(live)
        return _detached(pair)

    def is_out_of_memory(self, error: BaseException) -> bool:
        # The CPU allocator has no exception class of its own.
        is_cpu = isinstance(error, RuntimeError) and "allocate memory" in str(error)
        return is_cpu or isinstance(error, torch.OutOfMemoryError)

    def replicas(self, owner: Any) -> base.Replicas:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise ValueError(
                "`torch.distributed` is not supported. Train on one device, or on "
                "several with the TensorFlow or jax backend."
            )
        return base.Replicas()

    def add_weighted(
        self,
        totals: Sequence[Variable],
        values: Sequence[Tensor],
        weight: Tensor,
        may_be_zero: bool,
    ) -> None:
        if not totals or not (weight := float(weight)):
            return
        targets, addends = [], []
        with torch.no_grad():
            for target, value in zip(raw_values(totals), values, strict=True):
                addend = _tensor(value, target.device)
                # One sparse addend would take the whole list off the fused path.
                if addend.is_sparse:
                    target.add_(addend, alpha=weight)
                else:
                    targets.append(target)
                    addends.append(addend)
            if targets:
                torch._foreach_add_(targets, addends, alpha=weight)

    def clear(self, variables: Sequence[Variable]) -> None:
        if variables:
            with torch.no_grad():
                torch._foreach_zero_(raw_values(variables))

    def dense(self, gradient: Tensor) -> Tensor:
        return ops.convert_to_tensor(gradient).to_dense()

    def concrete(self, value: Tensor) -> np.ndarray[Any, Any] | None:
        value = value.value if isinstance(value, keras.Variable) else value
        if not torch.is_tensor(value) or value.dtype == torch.bfloat16:
            return super().concrete(value)
        return np.asarray(value.numpy(force=True))

    def apply(
        self, optimizer: Any, gradients: base.Gradients, variables: Sequence[Variable]
    ) -> None:
        with torch.no_grad():
            super().apply(optimizer, gradients, variables)

    @contextlib.contextmanager
    def without_tf32(self) -> Iterator[None]:
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        # Older versions have no settings by operation.
        kinds = (cuda.matmul, cudnn.conv, cudnn.rnn) if hasattr(cudnn, "conv") else ()
        with contextlib.ExitStack() as stack:
            for op in kinds:
                stack.callback(setattr, op, "fp32_precision", op.fp32_precision)
                op.fp32_precision = "ieee"
            yield

    def own_step(self, model: keras.Model, batch: Any, collect: base.Collector) -> Any:
        with torch.enable_grad():
            logs = super().own_step(model, batch, collect)
        # The collected gradients live on; the next step must not add to them.
        model.zero_grad()
        return logs


def _sparse_lookups(tables: Iterable[Tensor]) -> Any:
    """A context in which looking rows up in these tables gives a sparse gradient."""
    known = {id(x) for x in tables if x.dtype == torch.float32 and not x.is_mps}

    def lookup(embedding: Any, *args: Any, **options: Any) -> Tensor:
        # Only in the form that `keras.ops.take` uses.
        if len(args) == 2 and not options and id(args[1]) in known:
            return embedding(*args, sparse=True)
        return embedding(*args, **options)

    return intercepted(torch.nn.functional, "embedding", lookup)


def _detached(structure: Any) -> Any:
    return optree.tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, structure)


def _tensor(value: Any, device: Any) -> Tensor:
    """`ops.convert_to_tensor`, at a fraction of its cost."""
    if isinstance(value, keras.Variable):
        return value.value
    return value if torch.is_tensor(value) else torch.as_tensor(value, device=device)


def _tensors(structure: Any) -> Any:
    def convert(leaf: Any) -> Any:
        return ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf

    return optree.tree_map(convert, structure)


BACKEND = _Torch()
