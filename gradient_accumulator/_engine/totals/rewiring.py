"""Runs a micro-batch's trace with the window's totals in the place of its own.

The totals travel as one vector, each flattened, in the order of the reading.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple

from keras import ops

from gradient_accumulator._backends.traces import Node, Spec, Untraceable
from gradient_accumulator._engine.analysis.queries import by_family, size_source
from gradient_accumulator._engine.analysis.reading import (
    NETWORK,
    Reading,
    Total,
)
from gradient_accumulator._engine.analysis.traced import Traced
from gradient_accumulator._engine.head import chunks
from gradient_accumulator._engine.segments import of_trace
from gradient_accumulator._kernel import Tensor

# What stands in for a total of the network's: the window's value; that value with the
# gradient of the micro-batch's part; or that part, scaled up to the window.
Use = Literal["value", "gradient", "estimate"]

# The keys of the vector, and of the factor that undoes the micro-batch's weight.
_TOTALS, _INVERSE_SHARE = -1, -2


def bounds(reading: Reading) -> list[int]:
    """Where each total starts in the vector, and where the last one ends."""
    return [0, *itertools.accumulate(math.prod(x.shape) for x in reading.totals)]


class Evaluated(NamedTuple):
    values: Any
    # What the micro-batch adds to the totals, as a vector.
    parts: Tensor | None
    # As `chunks.evaluate` gives it.
    pushed: Tensor


class Rewired:
    """Raises `Untraceable` if the trace doesn't have the totals that were read."""

    def __init__(self, traced: Traced, reading: Reading, dtype: str) -> None:
        self.traced, self._reading, self._dtype = traced, reading, dtype
        self._specs, self._bounds = traced.trace.specs, bounds(reading)
        families = by_family(traced.trace)
        if any(len(families[family]) != count for family, count in reading.families):
            raise Untraceable("does other things for another shape of batch")
        self._positions: dict[tuple[int, ...], list[int]] = {}
        for position, total in enumerate(reading.totals):
            node = families[total.family][total.number]
            self._positions.setdefault(node.results, []).append(position)
        distinct = traced.trace.without_repeats
        self._nodes = functools.cache(lambda use: list(distinct(self._rewired(use))))

    def run(
        self,
        wanted: Any,
        inputs: Any,
        totals: Tensor,
        levels: Collection[int] = (),
        use: Use = "value",
        inverse_share: Tensor = 1.0,
        learning: chunks.Learning | None = None,
        is_recomputed: bool = False,
    ) -> Evaluated:
        """The parts have zeros for the totals that aren't of these `levels`."""
        listed = enumerate(self._reading.totals)
        keys = {i: self._part(i) for i, total in listed if total.level in levels}
        others = {_TOTALS: totals, _INVERSE_SHARE: inverse_share}
        (values, parts), pushed = chunks.evaluate(
            self.traced,
            (wanted, keys),
            inputs,
            self._nodes(use),
            others,
            learning,
            of_trace.evaluate if is_recomputed else None,
        )
        if not parts:
            return Evaluated(values, None, pushed)
        sizes = enumerate(b - a for a, b in itertools.pairwise(self._bounds))
        pieces = [
            ops.reshape(parts[i], (size,))
            if i in parts
            else ops.zeros((size,), self._dtype)
            for i, size in sizes
        ]
        return Evaluated(values, ops.stop_gradient(ops.concatenate(pieces)), pushed)

    # Each total has three keys of its own, beyond those of the trace.

    def _own(self, position: int) -> int:
        """What the micro-batch's operation gives."""
        return len(self._specs) + 3 * position

    def _part(self, position: int) -> int:
        """What the micro-batch adds to the total."""
        return self._own(position) + 1

    def _whole(self, position: int) -> int:
        """What stands in for the total."""
        return self._own(position) + 2

    def _rewired(self, use: Use) -> Iterator[Node]:
        totals = self._reading.totals
        for node in self.traced.trace.nodes:
            positions = self._positions.get(node.results, ())
            by_part = {totals[i].part: i for i in positions}
            for position in positions:
                if totals[position].part == "count":
                    *before, node = self._with_count(node, position)
                    yield from before
            if "sum" in by_part:
                yield from self._sum(node, by_part["sum"], use)
            elif "mean" in by_part:
                yield from self._mean(node, by_part["mean"], by_part["size"], use)
            else:
                yield node

    def _with_count(self, node: Node, position: int) -> Iterator[Node]:
        operands, place = list(node.operands), self._reading.totals[position].operand
        key, operands[place] = operands[place], self._own(position)
        spec = self._specs[key]
        if spec.dtype in ("int", "float"):
            # A number of Python's has all its digits, whatever the tensor beside it.
            is_float = spec.is_float or self._specs[node.results[0]].is_float
            spec = Spec((), self._dtype if is_float else "int32")
        yield _node(self._widened, [key], self._part(position))
        yield self._stand_in(position, "value")
        yield _node(
            functools.partial(_as, spec), [self._whole(position)], operands[place]
        )
        yield node._replace(operands=tuple(operands))

    def _sum(self, node: Node, position: int, use: Use) -> Iterator[Node]:
        (key,), own = node.results, self._own(position)
        self._check_shape(key, self._reading.totals[position])
        yield node._replace(results=(own,))
        yield _node(self._widened, [own], self._part(position))
        yield self._stand_in(position, use)
        yield _node(
            functools.partial(_as, self._specs[key]), [self._whole(position)], key
        )

    def _mean(
        self, node: Node, position: int, of_size: int, use: Use
    ) -> Iterator[Node]:
        (key,), own, size = node.results, self._own(position), self._part(of_size)
        total = self._reading.totals[position]
        self._check_shape(key, total)

        def added(mean: Tensor, size: Tensor) -> Tensor:
            # The mean of no entries is NaN.
            return ops.where(size > 0, self._widened(mean), 0) * size

        def divided(total: Tensor, size: Tensor) -> Tensor:
            return _as(self._specs[key], total / size)

        yield node._replace(results=(own,))
        yield self._size(node.operands[0], math.prod(total.shape), size)._replace(
            kind="shape"
        )
        yield _node(added, [own, size], self._part(position))
        yield self._stand_in(position, use)
        yield self._stand_in(of_size, use)
        yield _node(divided, [self._whole(position), self._whole(of_size)], key)

    def _size(self, key: int, means: int, result: int) -> Node:
        """How many entries of a tensor go into each of its means."""
        shape, source = self._specs[key].shape, size_source(self.traced.trace, key)
        known = math.prod(size for size in shape if size is not None) / means
        if source is None:
            return _node(lambda: self._widened(known), [], result)
        if shape.count(None) > 1:
            return _node(lambda x: self._widened(ops.size(x)) / means, [key], result)
        earliest, axis = source
        return _node(
            lambda x: self._widened(ops.shape(x)[axis]) * known, [earliest], result
        )

    def _check_shape(self, key: int, total: Total) -> None:
        shape = self._specs[key].shape
        sizes = zip(shape, total.shape, strict=False)
        if len(shape) != len(total.shape) or any(a not in (b, None) for a, b in sizes):
            raise Untraceable("has a total whose shape follows the batch's length")

    def _stand_in(self, position: int, use: Use) -> Node:
        total, part = self._reading.totals[position], self._part(position)
        start, end = self._bounds[position : position + 2]

        def value(totals: Tensor) -> Tensor:
            return ops.reshape(ops.convert_to_tensor(totals)[start:end], total.shape)

        def with_gradient(totals: Tensor, part: Tensor, factor: Tensor) -> Tensor:
            return value(totals) + (part - ops.stop_gradient(part)) * factor

        result = self._whole(position)
        if use == "value" or total.level != NETWORK:
            return _node(value, [_TOTALS], result)
        if use == "gradient":
            return _node(with_gradient, [_TOTALS, part, _INVERSE_SHARE], result)
        return _node(ops.multiply, [part, _INVERSE_SHARE], result)

    def _widened(self, value: Any) -> Tensor:
        if ops.is_tensor(value):
            return ops.cast(value, self._dtype)
        return ops.convert_to_tensor(value * 1.0, self._dtype)


def _node(function: Callable[..., Tensor], operands: list[int], result: int) -> Node:
    return Node("", "other", tuple(operands), (result,), lambda *x: [function(*x)])


def _as(spec: Spec, value: Tensor) -> Tensor:
    return ops.cast(value if spec.is_float else ops.round(value), spec.dtype)
