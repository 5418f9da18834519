"""A function's operations, in one form for all frameworks, and a way to run some.

A trace is made on shapes alone, so it computes nothing and needs no memory. Each tensor
in it has a number, its key.
"""

import dataclasses
import itertools
from collections.abc import (
    Callable,
    Collection,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, Literal, NamedTuple

import keras

from gradient_accumulator._kernel import Tensor

# What an operation does, as far as that bears on sums over samples.
Kind = Literal[
    # It adds up its operands along the axes that its result lacks. A product of
    # matrices and a sum by segments do that too.
    "sum",
    "mean",
    # These three treat each element alone. The first is linear in all its operands
    # together, the second in any one, and the third in its first.
    "linear",
    "product",
    "quotient",
    "reshape",
    # It picks, repeats or joins entries along its axes, and changes none.
    "move",
    # It adds entries to its first operand, each at a place that it is given.
    "scatter",
    # It numbers the entries along its axes.
    "range",
    # It reads only the shape of its operand.
    "shape",
    # It draws numbers that a second pass can't draw again.
    "random",
    # Each entry of its result may depend on all the entries along its axes.
    "other",
]


class Untraceable(ValueError):
    """Says why the code's operations can't be listed. It completes "the code ..."."""


@dataclasses.dataclass(frozen=True)
class Spec:
    """A tensor's shape and dtype. A size that depends on the data is None."""

    shape: tuple[int | None, ...]
    dtype: str

    @classmethod
    def of(cls, value: Any) -> "Spec":
        return cls(tuple(value.shape), keras.backend.standardize_dtype(value.dtype))

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


class Node(NamedTuple):
    """One operation."""

    name: str
    kind: Kind
    operands: tuple[int, ...]
    results: tuple[int, ...]
    # Takes the operands' values, and returns a list of the results.
    run: Callable[..., Sequence[Tensor]]
    # For each operand, the axes along which it works. A "range" has its result's.
    axes: Sequence[Collection[int]] = ()
    # The positions of the operands that only give the result's shape.
    sizes: Collection[int] = ()
    # Equal for nodes that give the same for the same operands. None is equal to none.
    signature: Hashable = None
    # Whether nothing is known of the operation, so that its axes are only the usual.
    is_guess: bool = False


@dataclasses.dataclass
class Trace:
    """The nodes are in the order in which they ran."""

    inputs: list[int] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: list[int] = dataclasses.field(default_factory=list)
    # That of each key, in turn.
    specs: list[Spec] = dataclasses.field(default_factory=list)
    # The numbers and tensors that the function has brought along.
    constants: dict[int, Any] = dataclasses.field(default_factory=dict)
    # Equal for constants that are known to be equal.
    signatures: dict[int, Hashable] = dataclasses.field(default_factory=dict)
    # The keys that only a real pass can give a value: a torch module's weights, which
    # want a gradient, and draws that the next pass must repeat.
    live: set[int] = dataclasses.field(default_factory=set)
    # For inputs that stand for variables, what gives their values once it has ended.
    readers: dict[int, Callable[[], Tensor]] = dataclasses.field(default_factory=dict)

    def new_key(self, spec: Spec) -> int:
        self.specs.append(spec)
        return len(self.specs) - 1

    def new_constant(self, value: Any, spec: Spec) -> int:
        self.constants[key := self.new_key(spec)] = value
        return key

    def runs_as(self, other: "Trace") -> bool:
        """Whether both have the same operations, whatever their sizes are."""
        steps = ([(x.name, x.operands) for x in each.nodes] for each in (self, other))
        ranks = ([len(x.shape) for x in each.specs] for each in (self, other))
        is_alike = next(steps) == next(steps) and next(ranks) == next(ranks)
        return is_alike and self.outputs == other.outputs

    def without_repeats(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """Has a node hand on an earlier one's results, if it would give the same.

        A loss and its metric often do the same work, which compilers see by themselves.
        """
        same = dict(self.signatures)
        earlier: dict[Hashable, tuple[int, ...]] = {}
        for node in nodes:
            work = node.signature, tuple(same.get(key, key) for key in node.operands)
            first = earlier.setdefault(work, node.results)
            if node.signature is None or first is node.results:
                yield node
            else:
                same.update(zip(node.results, first, strict=True))
                yield node._replace(operands=first, run=lambda *results: results)

    def evaluate(
        self,
        wanted: Sequence[int],
        inputs: Mapping[int, Callable[[], Tensor]],
        nodes: Sequence[Node] | None = None,
    ) -> list[Tensor]:
        """Runs only what `wanted` needs, of the trace's nodes or of others.

        `inputs` has a function for each key, so that an unused one is never read.
        """
        needed = needed_for(wanted, self.nodes if nodes is None else nodes)
        last_use = {key: i for i, node in enumerate(needed) for key in node.operands}
        last_use |= dict.fromkeys(wanted, len(needed))
        values = dict(self.constants)

        def value(key: int) -> Tensor:
            if key not in values:
                values[key] = inputs[key]()
            return values[key]

        for index, node in enumerate(needed):
            results = node.run(*map(value, node.operands))
            values.update(zip(node.results, results, strict=True))
            del results
            # Eager code frees a tensor once its name is gone, and so must this.
            for key in itertools.chain(node.operands, node.results):
                if last_use.get(key, index) == index:
                    values.pop(key, None)
        return list(map(value, wanted))


def needed_for(
    wanted: Iterable[int], nodes: Sequence[Node], known: Container[int] = ()
) -> list[Node]:
    """The nodes that these keys depend on, in their order, back to `known` keys."""
    keys, needed = {key for key in wanted if key not in known}, []
    for node in reversed(nodes):
        if not keys.isdisjoint(node.results):
            needed.append(node)
            keys.update(key for key in node.operands if key not in known)
    return needed[::-1]


def inner_axes(spec: Spec) -> range:
    """The axes that an operation is taken to work along, if nothing is known of it.

    Convolutions, poolings and their like all leave the first of several axes alone.
    """
    return range(len(spec.shape) > 1, len(spec.shape))


def names_in(line: str) -> frozenset[str]:
    return frozenset(line.split())


def kinds_by_name(**names: str) -> dict[str, Any]:
    """Turns each kind's names, given in one string, into each name's kind."""
    return {name: kind for kind, line in names.items() for name in line.split()}


# Takes a function of a list of tensors that returns another, and the inputs' specs.
Tracer = Callable[[Callable[[list[Tensor]], list[Tensor]], Sequence[Spec]], Trace]
