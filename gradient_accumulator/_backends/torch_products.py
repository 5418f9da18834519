"""torch: one product for a large kernel's gradient over several micro-batches.

The gradient of `x @ kernel` is `x.T @ cotangent`. When `x` has few rows, those two
factors are far smaller than their product, and writing it is what takes the time.
So the factors are held back, and multiplied once there are enough rows.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from gradient_accumulator._backends.base import Sink
from gradient_accumulator._kernel import Tensor

# Below this many elements, a gradient costs less than looking after it.
LARGE = 2**18
# The most that the held factors may take, as a share of their kernel's size.
_ROOM = 0.25


class Products:
    """The factors that one sweep holds back, by their variable's position."""

    def __init__(self, is_worthwhile: bool) -> None:
        self._held: dict[int, tuple[Sink, list[tuple[Tensor, Tensor]]]] = {}
        self._is_worthwhile = is_worthwhile
        self._own_pass: int | None = None

    def divert(
        self, loss: Tensor, parameters: dict[int, Tensor], sink: Sink, weight: float
    ) -> tuple[set[int], list[Any]]:
        """Takes over the gradients that it can from `loss`'s backward pass.

        Returns their positions, and the graph edges that the pass must reach.
        """
        if not (self._is_worthwhile and weight):
            return set(), []
        kernels = {
            id(x): position
            for position, x in parameters.items()
            if x.ndim == 2 and x.numel() >= LARGE
        }
        taken, edges = set(), []
        for key, uses in _uses(loss, set(kernels)).items():
            position = kernels[key]
            if not _can_wait(parameters[position], uses):
                continue
            taken.add(position)
            for node, _ in uses:
                # A copy, as a view would keep all of its base alive.
                x = node._saved_self.detach().clone()
                hold = functools.partial(self._hold, position, sink, x, weight)
                node.register_prehook(hold)
                edges.append(torch.autograd.graph.GradientEdge(node, 0))
        if taken:
            self._own_pass = None
            loss.grad_fn.register_prehook(self._note_pass)
        # The next micro-batches will be much the same, so spare them the search.
        self._is_worthwhile = bool(taken)
        return taken, edges

    def _note_pass(self, _: Any) -> None:
        if self._own_pass is None:
            self._own_pass = torch._C._current_graph_task_id()

    def _hold(
        self, position: int, sink: Sink, x: Tensor, weight: float, cotangents: Any
    ) -> None:
        # A hook may run passes of its own through this node, as implicit layers do.
        if cotangents[0] is None or torch._C._current_graph_task_id() != self._own_pass:
            return
        held = self._held.get(position, (sink, []))[1]
        rows = len(x) + sum(len(earlier) for earlier, _ in held)
        if not _fits(rows, x.shape[1], cotangents[0].shape[1]):
            self._multiply(position)
        _, held = self._held.setdefault(position, (sink, []))
        held.append((x, cotangents[0] * weight))

    def _multiply(self, position: int) -> None:
        sink, held = self._held.pop(position)
        x, cotangent = map(torch.cat, zip(*held, strict=True))
        sink([(position, x.T @ cotangent)], 1.0)

    def flush(self) -> None:
        for position in list(self._held):
            self._multiply(position)


current: ContextVar[Products] = ContextVar("products")


@contextlib.contextmanager
def holding(is_worthwhile: bool) -> Iterator[None]:
    """Lets `current` hold factors until the block ends. An error drops them."""
    token = current.set(Products(is_worthwhile))
    try:
        yield
        current.get().flush()
    finally:
        current.reset(token)


def _uses(loss: Tensor, leaves: set[int]) -> dict[int, list[tuple[Any, int]]]:
    """For each leaf's id, the graph's nodes that take it, and as which operand."""
    uses = collections.defaultdict(list)
    todo = [loss.grad_fn] if loss.grad_fn and leaves else []
    seen = set(todo)
    while todo:
        node = todo.pop()
        for operand, (source, _) in enumerate(node.next_functions):
            if (key := id(getattr(source, "variable", None))) in leaves:
                uses[key].append((node, operand))
            elif source is not None and source not in seen:
                seen.add(source)
                todo.append(source)
    return uses


def _can_wait(kernel: Tensor, uses: list[tuple[Any, int]]) -> bool:
    """Whether the gradient is nothing but thin products, and nobody watches it."""
    if kernel.dtype not in (torch.float32, torch.float64):
        return False
    if not all(_is_plain_product(*use) for use in uses):
        return False
    rows = sum(len(node._saved_self) for node, _ in uses)
    return _fits(2 * rows, *kernel.shape) and not _is_watched(kernel, uses)


def _is_plain_product(node: Any, operand: int) -> bool:
    return bool(
        (node.name(), operand) == ("MmBackward0", 1)
        # Under rematerialization, reading the saved input would compute it again.
        and not getattr(node._raw_saved_self, "unpack_hook", True)
        and node._saved_self.layout == torch.strided
    )


def _is_watched(kernel: Tensor, uses: list[tuple[Any, int]]) -> bool:
    """Whether a hook stands anywhere between the products and the kernel's `grad`."""
    if kernel._backward_hooks or kernel._post_accumulate_grad_hooks:
        return True
    leaf = uses[0][0].next_functions[1][0]
    after_products = (node.register_hook for node, _ in uses)
    for register in (*after_products, leaf.register_prehook, leaf.register_hook):
        # A node shows its hooks only to the handle of a new one.
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def _fits(rows: int, height: int, width: int) -> bool:
    return rows * (height + width) <= _ROOM * height * width
