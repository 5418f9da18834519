"""Reads from two traces whether code is sure to let one sample affect another.

A few samples don't show all mixing. A limit on an expert's tokens is never reached by
four, and a variable may switch a branch on only after some epochs. The operations are
there from the start, though, whatever their values are.
"""

from collections.abc import Callable

from gradient_accumulator._backends.traces import Node, Trace, inner_axes, needed_for
from gradient_accumulator._engine.analysis.queries import fed_keys


def shows_mixing(first: Trace, second: Trace, results: int) -> bool:
    """The traces are for two sizes of batch, and their first outputs are `results`."""
    if not first.runs_as(second):
        return False
    wanted, fed = first.outputs[:results], fed_keys(first)
    # The gradient of a sum takes only that sum's shape, and none of its values.
    nodes = needed_for(wanted, [x for x in first.nodes if x.kind != "shape"])
    used = {*wanted, *(key for node in nodes for key in node.operands)}

    def batch_axes(key: int) -> set[int]:
        """What a mask has picked lies along a first axis of unknown size."""
        shapes = first.specs[key].shape, second.specs[key].shape
        axes = {i for i, (a, b) in enumerate(zip(*shapes, strict=True)) if a != b}
        return axes or ({0} if shapes[0][:1] == (None,) else set())

    if not _from_positions(first, nodes, batch_axes).isdisjoint(wanted):
        return True
    for node in nodes:
        taken = [batch_axes(key) if key in fed else set() for key in node.operands]
        if not any(taken):
            continue
        # A product of the batch with itself has two such axes, and a sum drops one.
        # So has a constant such as a triangle of ones, which counts earlier samples.
        pairs = (len(batch_axes(key)) for key in node.operands)
        most = max(pairs) if node.kind in ("sum", "mean") else 1
        kept = (x for x in node.results if x in used and 0 not in first.specs[x].shape)
        if any(len(batch_axes(key)) < most for key in kept):
            return True
        if _works_along(first, node, taken):
            return True
    return False


def sees_all(first: Trace, second: Trace) -> bool:
    """Whether `shows_mixing` has known what each operation on the samples does."""
    pairs = zip(first.specs, second.specs, strict=False)
    rows = {key for key, (one, other) in enumerate(pairs) if one != other}
    guesses = (x for x in needed_for(first.outputs, first.nodes) if x.is_guess)
    return first.runs_as(second) and all(rows.isdisjoint(x.operands) for x in guesses)


def _from_positions(
    trace: Trace, nodes: list[Node], batch_axes: Callable[[int], set[int]]
) -> set[int]:
    """The keys that depend on a sample's position, other than by being picked by it."""
    keys: set[int] = set()
    for node in nodes:
        operands, result = node.operands, node.results[0]
        if node.kind in ("move", "scatter", "sum") and trace.specs[result].is_float:
            operands = tuple(x for x in operands if trace.specs[x].is_float)
        elif node.kind == "move" and node.axes:
            operands = operands[: len(node.axes)]
        is_range = node.kind == "range" and batch_axes(result) & set(node.axes[0])
        if is_range or not keys.isdisjoint(operands):
            keys.update(node.results)
    return keys


def _works_along(trace: Trace, node: Node, batch_axes: list[set[int]]) -> bool:
    """Whether it scans or sorts the samples, or keeps only some of those picked."""
    for key, axes, of_batch in zip(node.operands, node.axes, batch_axes, strict=False):
        spec = trace.specs[key]
        is_assumed = isinstance(axes, range) and axes == inner_axes(spec)
        if node.is_guess or is_assumed or not of_batch:
            continue
        along = of_batch & {axis % len(spec.shape) for axis in axes}
        is_picked = any(spec.shape[axis] is None for axis in along)
        if (along and node.kind == "other") or (is_picked and _is_slice(node)):
            return True
    return False


def _is_slice(node: Node) -> bool:
    return node.name.lower().endswith("slice")
