"""Questions that a trace answers with no regard to where its samples are."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from keras import ops

from gradient_accumulator._backends.traces import Node, Trace, Untraceable, needed_for
from gradient_accumulator._engine.batch import numbers_in

# An operation's name, its result's dtype, and whether any input's value reaches it.
# What a trace does with shapes alone differs with how many of them it knows.
Family = tuple[str, str, bool]


def by_family(trace: Trace) -> dict[Family, list[Node]]:
    families, fed = collections.defaultdict(list), fed_keys(trace)
    for node in needed_for(trace.outputs, trace.nodes):
        key = node.results[0]
        families[node.name, trace.specs[key].dtype, key in fed].append(node)
    return families


def fed_keys(trace: Trace) -> set[int]:
    """The keys that the value of some input reaches."""
    return reached_from(trace.inputs, trace.nodes)


def reached_from(keys: Iterable[int], nodes: Iterable[Node]) -> set[int]:
    """These keys, and all that depend on their values and not just on their shapes."""
    reached = set(keys)
    for node in nodes:
        if node.kind != "shape" and not reached.isdisjoint(node.operands):
            reached.update(node.results)
    return reached


def is_linear_in(trace: Trace, node: Node, taken: Sequence[bool]) -> bool:
    """Whether the node is linear in the operands that are `taken`, all together."""
    if not trace.specs[node.results[0]].is_float:
        return False
    if node.kind == "quotient":
        return not any(taken[1:])
    if node.kind in ("product", "sum", "mean"):
        return sum(taken) <= 1
    return node.kind in ("linear", "reshape", "move")


def has_inner_result(trace: Trace, results: int) -> bool:
    """Whether one of the first so many outputs is made from another of them."""
    keys = [key for key in trace.outputs[:results] if trace.specs[key].is_float]
    operands = {key for x in needed_for(keys, trace.nodes) for key in x.operands}
    return len(set(keys)) < len(keys) or not operands.isdisjoint(keys)


def draws(trace: Trace) -> bool:
    """Whether an output depends on numbers that a second pass can't draw again."""
    nodes = needed_for(trace.outputs, trace.nodes)
    return any(
        x.kind == "random" or not trace.live.isdisjoint(x.results) for x in nodes
    )


def reads_length(first: Trace, second: Trace, loss: int) -> bool:
    """Whether the loss scales anything by a length in which these two traces differ."""
    nodes, others = (needed_for([loss], x.nodes) for x in (first, second))
    if [x.operands for x in nodes] != [x.operands for x in others]:
        return False

    def divisor(trace: Trace, node: Node) -> float:
        shapes = (trace.specs[x].shape for x in (node.operands[0], node.results[0]))
        taken, left = map(numbers_in, shapes)
        return taken / left

    fed = fed_keys(first)
    for node in nodes:
        if node.kind == "mean" and divisor(first, node) != divisor(second, node):
            return True
        if (
            node.kind in ("product", "quotient")
            and first.specs[node.results[0]].is_float
        ):
            numbers = (
                x for x in node.operands if not (x in fed or first.specs[x].shape)
            )
            if any(value_of(first, x) != value_of(second, x) for x in numbers):
                return True
    return False


def size_source(trace: Trace, key: int) -> tuple[int, int] | None:
    """The earliest tensor that has the one unknown size of this one, and its axis.

    The size of what a mask has picked is known from the mask, with no network.
    """
    makers = {result: node for node in trace.nodes for result in node.results}

    def is_open(key: int) -> bool:
        return trace.specs[key].shape.count(None) == 1

    def keeps_size(node: Node, position: int) -> bool:
        shape = trace.specs[node.operands[position]].shape
        axes = node.axes[position] if position < len(node.axes) else ()
        return shape.index(None) not in {axis % len(shape) for axis in axes}

    if None not in trace.specs[key].shape:
        return None
    while is_open(key) and (node := makers.get(key)) and node.kind != "reshape":
        earlier = [i for i, x in enumerate(node.operands) if is_open(x)]
        # A slice or a tile may change a size, and says so only by its result's shape.
        may_resize = node.kind == "move" and not node.axes
        if may_resize or not earlier or not all(keeps_size(node, i) for i in earlier):
            break
        key = node.operands[earlier[0]]
    return key, trace.specs[key].shape.index(None)


def value_of(trace: Trace, key: int) -> np.ndarray[Any, Any]:
    try:
        (value,) = trace.evaluate([key], {})
    except KeyError:
        raise Untraceable("counts by a shape that depends on the data") from None
    return np.asarray(ops.convert_to_numpy(value), "float64")
