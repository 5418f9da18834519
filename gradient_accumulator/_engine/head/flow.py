"""Follows the reads of a head through a trace: which positions count, and how."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from keras import ops

from gradient_accumulator._backends.traces import Node, Trace, names_in, needed_for
from gradient_accumulator._engine.analysis.queries import is_linear_in
from gradient_accumulator._engine.deferred.formula import Formula, Slot, leaves_of
from gradient_accumulator._engine.deferred.tensor import Unchunkable
from gradient_accumulator._engine.head.tracing import formula_of, is_read
from gradient_accumulator._kernel import Tensor

_TRANSPOSES = names_in("Transpose transpose permute t")
# One of these that keeps all entries, as `x[..., 0]` may, also keeps their order.
_SLICES = names_in("StridedSlice select slice")


class Group(NamedTuple):
    """Reads that have the same positions, and so are computed together."""

    # By each one's key, its formula, whose slots hold keys too.
    formulas: dict[int, Formula]

    @property
    def slots(self) -> list[Slot]:
        return leaves_of(*self.formulas.values())


class Flow:
    """For those of the `nodes` that lead to the `wanted` keys.

    A tensor is *local* to a group if it has one entry for each of the group's
    positions, in their order, and each entry depends on no other position's reads.

    Attributes:
        groups: All the reads.
        nodes: Those that depend on the value of a read.
        reached: The keys of the reads, and of those nodes' results.
    """

    def __init__(self, trace: Trace, nodes: Sequence[Node], wanted: list[int]) -> None:
        self._trace, needed = trace, needed_for(wanted, nodes)
        self.groups = _groups(filter(is_read, needed))
        self.nodes: list[Node] = []
        self._local = {
            key: number for number, x in enumerate(self.groups) for key in x.formulas
        }
        self.reached = set(self._local)
        # The keys whose very shape may depend on a read, as if that were a mask.
        picked: set[int] = set()
        for node in needed:
            is_picked = not picked.isdisjoint(node.operands)
            is_shape = node.kind == "shape" and not is_picked
            if is_shape or self.reached.isdisjoint(node.operands):
                continue
            if is_read(node):
                raise Unchunkable(
                    "puts what it has read from the logits back into them"
                )
            if not trace.live.isdisjoint(node.results):
                raise Unchunkable("draws numbers for what it has read from the logits")
            taken = self.reached.intersection(node.operands)
            home, *others = {self._local.get(key) for key in taken}
            if home is not None and not others and self._is_by_entry(node):
                self._local[node.results[0]] = home
            elif is_picked or self._may_pick(node):
                picked.update(node.results)
            self.nodes.append(node)
            self.reached.update(node.results)

    def _may_pick(self, node: Node) -> bool:
        specs = self._trace.specs
        is_open = any(None in specs[x].shape for x in node.results if x < len(specs))
        return is_open and node.kind in ("move", "scatter", "range", "other")

    def _is_by_entry(self, node: Node) -> bool:
        specs = self._trace.specs
        # The route totals adds nodes of its own, whose results have no spec.
        if len(node.results) > 1 or node.results[0] >= len(specs) or not node.name:
            return False
        if node.kind == "reshape":
            return True
        taken = (x for x in node.operands if x in self.reached)
        shapes = (specs[x].shape for x in (*taken, *node.results))
        first, *rest = (tuple(n for n in shape if n != 1) for shape in shapes)
        if node.is_guess or any(sizes != first for sizes in rest):
            return False
        if node.kind == "move":
            return node.name in _SLICES and None not in first
        is_known = node.kind in ("linear", "product", "quotient", "other")
        return is_known and not (node.name in _TRANSPOSES or any(map(len, node.axes)))

    def is_separable(self, scalar: int) -> bool:
        """Whether its gradient at a position depends on that position's reads alone."""

        def is_linear(node: Node) -> bool:
            taken = [key in self.reached for key in node.operands]
            if not is_linear_in(self._trace, node, taken):
                return False
            # An index or a condition is no float, and may be local all the same.
            specs = (self._trace.specs[x] for x in node.operands if x in self.reached)
            may_select = node.kind in ("linear", "reshape", "move")
            return not may_select or all(spec.is_float for spec in specs)

        nodes = needed_for([scalar], self.nodes)
        return all(is_linear(x) for x in nodes if x.results[0] not in self._local)

    def _is_gate(self, node: Node) -> bool:
        """Whether the data may shut a position out here, by a factor or a condition."""
        others = [x for x in node.operands if x not in self.reached]
        if node.results[0] not in self._local or not others:
            return False
        if node.kind != "linear" or len(node.operands) != 3:
            return node.kind == "product"
        conditions = list(filter(self._is_bool, node.operands))
        return len(conditions) == 1 and conditions[0] in others

    def _is_bool(self, key: int) -> bool:
        return key < len(self._trace.specs) and self._trace.specs[key].dtype == "bool"

    def exits(self, wanted: list[int]) -> set[int]:
        """The last local tensors on the way to these keys, where `counted` starts."""
        nodes = needed_for(wanted, self.nodes)
        mixed = (x for x in nodes if x.results[0] not in self._local)
        return self._local.keys() & {*wanted, *(k for x in mixed for k in x.operands)}

    def needed(self) -> set[int]:
        """The keys that the other methods need, with a placeholder for each read."""
        gates = (x for node in self.nodes if self._is_gate(node) for x in node.operands)
        others = {x for node in self.nodes for x in node.operands} - self.reached
        slots = (slot.index for group in self.groups for slot in group.slots)
        reads = (key for group in self.groups for key in group.formulas)
        return {*gates, *others, *slots, *reads}

    def counted(self, wanted: list[int], known: Mapping[int, Any]) -> list[Tensor]:
        """For each group, which of its positions can have any effect on these keys."""
        counts: dict[int, Any] = dict.fromkeys(wanted, True)
        for node in reversed(needed_for(wanted, self.nodes)):
            count = counts[node.results[0]] if node.results[0] in self._local else True
            if self._is_gate(node):
                count = ops.logical_and(count, self._lets_through(node, known))
            for key in self.reached.intersection(node.operands):
                counts[key] = _either([count, counts.get(key, False)])
        return [
            ops.logical_or(
                ops.zeros((size_of(known[next(iter(group.formulas))]),), "bool"),
                _either([counts.get(key, False) for key in group.formulas]),
            )
            for group in self.groups
        ]

    def _lets_through(self, node: Node, known: Mapping[int, Any]) -> Tensor:
        def stand_in(key: int) -> Any:
            value = known[key]
            if key in self.reached:
                return ops.ones_like(value)
            if node.kind == "product" or self._is_bool(key):
                return value
            return ops.zeros_like(value) if ops.is_tensor(value) else value * 0

        (result,) = node.run(*map(stand_in, node.operands))
        return ops.reshape(ops.not_equal(result, 0), (-1,))


def size_of(tensor: Tensor) -> Any:
    """A number, unless only a run of the graph can tell."""
    return math.prod(ops.shape(tensor))


def _either(flags: list[Any]) -> Any:
    """Each is a tensor of booleans, or one boolean for all positions."""
    if any(x is True for x in flags):
        return True
    first, *rest = [x for x in flags if x is not False] or [False]
    return ops.logical_or(first, _either(rest)) if rest else first


def _groups(reads: Iterable[Node]) -> list[Group]:
    groups: list[Group] = []
    for node in reads:
        formula = formula_of(node)
        rows = {slot for slot in leaves_of(formula) if slot.has_rows}
        joined = [x for x in groups if not rows.isdisjoint(x.slots)]
        formulas = {key: x for group in joined for key, x in group.formulas.items()}
        groups = [x for x in groups if x not in joined]
        groups.append(Group(formulas | {node.results[0]: formula}))
    return groups
