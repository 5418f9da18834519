"""How to compute a wide tensor, such as the logits, for any few of its positions.

A *position* is an index into all axes but the last: a token of a sample, or a voxel. A
formula is a tree of functions. Each takes and gives matrices with one row for each
position, and computes every row from the same row of its arguments alone.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras import ops

from gradient_accumulator._kernel import Tensor, Variable


@dataclasses.dataclass(frozen=True)
class Function:
    """Those with equal keys give the same, so a loss and a metric share their work."""

    key: Any
    run: Callable[..., Tensor] = dataclasses.field(compare=False)
    # Those that it reads.
    variables: Sequence[Variable] = dataclasses.field(default=(), compare=False)
    # If it makes narrow rows wide, as a head does, the width of its result.
    width: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """A tensor with the positions' axes and one more, or what all positions share."""

    value: Any
    has_rows: bool
    # An operand that was made later has a higher one.
    number: int = dataclasses.field(default_factory=itertools.count().__next__)


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for an operand, in a formula that outlives the pass that has made it."""

    index: int
    has_rows: bool


@dataclasses.dataclass(frozen=True)
class Formula:
    function: Function
    arguments: tuple["Formula | Operand | Slot", ...] = ()

    @classmethod
    def of_number(cls, number: float) -> "Formula":
        return cls(Function(repr(number), lambda: number))

    def with_leaves(self, replace: Callable[[Any], Any]) -> "Formula":
        """The same functions, on `replace(leaf)` for each operand or slot."""
        arguments = (
            x.with_leaves(replace) if isinstance(x, Formula) else replace(x)
            for x in self.arguments
        )
        return Formula(self.function, tuple(arguments))


def parts_of(formulas: Sequence[Any]) -> list[Any]:
    """All the formulas and leaves inside, each once and ahead of those that use it."""

    def visit(part: Any) -> Iterator[Any]:
        if part not in seen:
            seen.add(part)
            for argument in getattr(part, "arguments", ()):
                yield from visit(argument)
            yield part

    seen: set[Any] = set()
    return [part for formula in formulas for part in visit(formula)]


def leaves_of(*formulas: Formula) -> list[Any]:
    return [x for x in parts_of(formulas) if not isinstance(x, Formula)]


def formulas_in(*formulas: Formula) -> list[Formula]:
    return [x for x in parts_of(formulas) if isinstance(x, Formula)]


def compute(
    formulas: Sequence[Formula], value_of: Callable[[Any], Any], places: Tensor = None
) -> list[Tensor]:
    """Their rows at the `places` among the flattened positions, or at all of them."""
    parts, values = parts_of(formulas), dict[Any, Tensor]()
    last_use = {x: part for part in parts for x in getattr(part, "arguments", ())}
    for part in parts:
        if isinstance(part, Formula):
            values[part] = part.function.run(*map(values.get, part.arguments))
            # Eager code frees a tensor once its name is gone, and so must this.
            for argument in set(part.arguments).difference(formulas):
                if last_use[argument] is part:
                    del values[argument]
        elif part.has_rows:
            rows = ops.reshape(tensor := value_of(part), (-1, tensor.shape[-1]))
            values[part] = rows if places is None else ops.take(rows, places, 0)
        else:
            values[part] = value_of(part)
    return list(map(values.get, formulas))
