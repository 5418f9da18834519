"""Finds out from two traces whether code meets other samples only in sums.

The second trace is for a multiple of the first one's samples. A tensor whose shape
differs between them has *rows*: some for each sample, along one axis. A *total* is an
operation that takes rows and gives none, by a sum or a mean. A number worked out from
the batch's size, as in `x.shape[0]`, is a total too, if it has grown alike.

The code is a function of totals if those are the only way from the rows to its results,
and no operation on rows works along their axis. A total of the data alone, such as a
count of tokens, may go back into the rows, as it is known before the network runs. Any
other must not: its gradient would reach the other samples a second time.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from keras import ops

from gradient_accumulator._backends.traces import (
    Node,
    Spec,
    Trace,
    Untraceable,
    needed_for,
)
from gradient_accumulator._engine.analysis.queries import (
    Family,
    by_family,
    is_linear_in,
    size_source,
    value_of,
)
from gradient_accumulator._engine.batch import numbers_in

# The level of a total that needs the network. A total of the data has a level from 1
# on, and needs only those of lower levels.
NETWORK = 0


class Total(NamedTuple):
    """Its place holds in a trace for any batch, as it counts only within a family."""

    family: Family
    number: int
    # A "mean" stands for the sum that it divides, and "size" for what it divides by.
    # A "count" is a number from the batch's shape that the operation gets.
    part: Literal["sum", "mean", "size", "count"]
    shape: tuple[int, ...]
    level: int
    # For a count, its position among the operands.
    operand: int = 0


class Reading(NamedTuple):
    totals: tuple[Total, ...]
    # How many operations there are in each family that has a total.
    families: tuple[tuple[Family, int], ...]
    # Whether the loss is linear in the network's totals, beside a constant. Each
    # micro-batch's gradient is then known without them.
    is_linear: bool
    # A micro-batch must have a multiple of this many samples, as for pairs of rows.
    unit: int
    # Whether rows are picked or rearranged, which only numbers can show to be right.
    moves_rows: bool
    # The positions of the totals of the data that the loss depends on.
    in_loss: tuple[int, ...]

    @property
    def data_levels(self) -> range:
        return range(1, 1 + max((total.level for total in self.totals), default=0))


class _Origin(NamedTuple):
    """What a tensor depends on."""

    # The highest level among the totals of the data.
    level: int = 0
    is_live: bool = False
    has_live_total: bool = False
    # Whether it depends on anything but constants, and on the batch but for its totals.
    is_variable: bool = False
    is_per_batch: bool = False
    # For a constant, whether it may differ between the two traces.
    is_sized: bool = False


def read(
    traces: Sequence[Trace],
    loss: int,
    others: Collection[int],
    batch: Collection[int],
    live: Collection[int],
    samples: tuple[int, int],
) -> Reading:
    """Raises `Untraceable` unless the keys `loss` and `others` are functions of totals.

    `batch` has the inputs that are no variables, and `live` those that come from the
    network or are trained. `samples` has those of each trace.
    """
    first, second = traces
    if not first.runs_as(second):
        raise Untraceable("does other things for another size of batch")
    return _Reader(first, second, set(batch), {*live, *first.live}, samples).read(
        loss, others
    )


def keeps_rows_apart(
    traces: Sequence[Trace], results: int, samples: tuple[int, int]
) -> bool:
    """Whether the traces alone show that no sample meets another, even in a total.

    The first so many outputs are `results`, each of which may have a row for each
    sample. The others must be the same for any batch.
    """
    first, second = traces
    try:
        reader = _Reader(first, second, set(), set(), samples)
        return first.runs_as(second) and reader.keeps_rows_apart(results)
    except Untraceable:
        return False


class _Reader:
    def __init__(
        self,
        first: Trace,
        second: Trace,
        batch: set[int],
        live: set[int],
        samples: tuple[int, int],
    ) -> None:
        self._trace, self._second, self._batch, self._live = first, second, batch, live
        self._families = by_family(first)
        self._places = {
            node.results: (family, number)
            for family, nodes in self._families.items()
            for number, node in enumerate(nodes)
        }
        self._origins: dict[int, _Origin] = {}
        # Each total, with the first result of its operation.
        self._totals: list[tuple[Total, int]] = []
        self._samples, self._factor = samples[0], samples[1] // samples[0]
        self._unit, self._moves_rows = 1, False

    def read(self, loss: int, others: Collection[int]) -> Reading:
        wanted = [loss, *others]
        nodes = self._visit_all(wanted)
        for origin in map(self._origin, wanted):
            if origin.is_per_batch or origin.is_sized:
                raise Untraceable("has a result that is no total of the samples")
        in_loss = needed_for([loss], nodes)
        is_linear = all(map(self._is_linear, in_loss))
        if not is_linear and any(node.kind == "random" for node in nodes):
            raise Untraceable("draws numbers that a second pass can't repeat")
        totals, keys = [x for x, _ in self._totals], {x.results[0] for x in in_loss}
        families = dict.fromkeys(total.family for total in totals)
        return Reading(
            tuple(totals),
            tuple((family, len(self._families[family])) for family in families),
            is_linear,
            self._unit,
            self._moves_rows,
            tuple(
                position
                for position, (total, key) in enumerate(self._totals)
                if key in keys and total.level == 1
            ),
        )

    def keeps_rows_apart(self, results: int) -> bool:
        outputs = self._trace.outputs
        for node in self._visit_all(outputs):
            takes_rows = any(self._axis(x) is not None for x in node.operands)
            if takes_rows and (node.is_guess or self._takes_nan(node)):
                return False
        for position, key in enumerate(outputs):
            is_row = position < results and self._axis(key) == 0
            is_row = is_row and self._trace.specs[key].shape[0] == self._samples
            if self._origin(key).is_sized or not (is_row or self._axis(key) is None):
                return False
        return not (self._totals or self._moves_rows) and self._unit == 1

    def _takes_nan(self, node: Node) -> bool:
        """A number worked out from the batch's size may be NaN in both traces."""
        trace = self._trace
        numbers = (x for x in node.operands if x in trace.constants)
        floats = (
            x for x in numbers if trace.specs[x].is_float and not trace.specs[x].shape
        )
        # With a third operand, a condition chooses where the NaN goes.
        return len(node.operands) == 2 and any(
            np.isnan(value_of(trace, x)) for x in floats
        )

    def _visit_all(self, wanted: Sequence[int]) -> list[Node]:
        nodes = needed_for(wanted, self._trace.nodes)
        used = {*wanted, *(key for node in nodes for key in node.operands)}
        for node in nodes:
            self._visit(node, [key for key in node.results if key in used])
        return nodes

    def _origin(self, key: int) -> _Origin:
        if key not in self._origins:
            is_live, has_rows = key in self._live, self._axis(key) is not None
            if key in self._trace.constants and not is_live:
                # Code has made these rows by itself, and they may differ by position.
                self._moves_rows |= has_rows
                values = (x.constants[key] for x in (self._trace, self._second))
                is_sized = not (has_rows or _are_equal(*values))
                origin = _Origin(0, False, False, has_rows, has_rows, is_sized)
            else:
                origin = _Origin(0, is_live, False, True, key in self._batch)
            self._origins[key] = origin
        return self._origins[key]

    def _axis(self, key: int) -> int | None:
        """The axis of a tensor's rows, or one whose size depends on the data."""
        shapes = (trace.specs[key].shape for trace in (self._trace, self._second))
        sizes = list(zip(*shapes, strict=True))
        axes = [i for i, (a, b) in enumerate(sizes) if a != b or a is None]
        if not axes:
            return None
        size, grown = sizes[axes[0]]
        if len(axes) > 1 or (size and grown == self._factor**2 * size):
            raise Untraceable("pairs each sample with the others")
        if size is not None:
            if grown != self._factor * size:
                raise Untraceable("treats some positions in the batch differently")
            self._note_size(size)
        return axes[0]

    def _note_size(self, size: int) -> None:
        """Half as many rows as samples need an even number of those."""
        self._unit = math.lcm(
            self._unit, self._samples // math.gcd(self._samples, size)
        )

    def _visit(self, node: Node, results: list[int]) -> None:
        origins = list(map(self._origin, node.operands))
        takes_rows = any(self._axis(key) is not None for key in node.operands)
        gives_rows = [self._axis(key) is not None for key in results]
        if node.kind == "shape":
            origins = [_Origin(is_sized=takes_rows and not any(gives_rows))]
            takes_rows = False
        is_drawn = node.kind == "random" or not self._live.isdisjoint(results)
        origins.append(_Origin(is_live=is_drawn, is_variable=is_drawn))
        origin = _Origin(*map(max, zip(*origins, strict=True)))
        if origin.is_variable or any(gives_rows):
            counts = list(self._counts(node))
            self._totals += [(count, node.results[0]) for count in counts]
            level = max(origin.level, bool(counts))
            origin = origin._replace(level=level, is_variable=True, is_sized=False)
        if any(gives_rows):
            if origin.has_live_total:
                raise Untraceable("puts a total of the outputs back into each sample")
            self._check_rows(node, results)
            origin = origin._replace(is_per_batch=True)
        # Batch norm gives the batch's mean too, though nothing may use that.
        statistics = (x for x in node.results if _is_float_array(self._trace.specs[x]))
        is_reduced = not all(gives_rows) or any(
            self._axis(x) is None for x in statistics
        )
        if takes_rows and is_reduced:
            origin = self._total(node, origin)
        self._origins.update(dict.fromkeys(node.results, origin))

    def _counts(self, node: Node) -> Iterator[Total]:
        for position, key in enumerate(node.operands):
            spec = self._trace.specs[key]
            is_index = (
                node.kind in ("move", "scatter", "reshape", "shape")
                and not spec.is_float
            )
            if is_index or node.kind == "range" or position in node.sizes:
                continue
            if not self._origin(key).is_sized:
                continue
            value, other = (value_of(x, key) for x in (self._trace, self._second))
            if np.array_equal(value, other):
                continue
            if not np.allclose(self._factor * value, other, 1e-6, 0):
                raise Untraceable("uses the batch's size other than as a count")
            # It may have been rounded, as by `//`.
            for size in value[value == value.round()]:
                self._note_size(int(size))
            # Beside rows of integers, a count may well be an offset into the batch.
            self._moves_rows |= not self._trace.specs[node.results[0]].is_float
            yield Total(*self._places[node.results], "count", value.shape, 1, position)

    def _check_rows(self, node: Node, results: list[int]) -> None:
        specs = self._trace.specs
        worked = results if node.kind == "range" else node.operands
        for key, axes in zip(worked, node.axes, strict=False):
            rank = len(specs[key].shape)
            if rank and self._axis(key) in {axis % rank for axis in axes}:
                if node.kind == "other":
                    raise Untraceable(f"runs `{node.name}` along the batch")
                self._moves_rows = True
        pairs = ((specs[x].shape, self._axis(x)) for x in (*node.operands, *results))
        rows = [(shape, axis) for shape, axis in pairs if axis is not None]
        if node.kind == "reshape":
            # Samples stay in one piece if the axes ahead of theirs keep their size.
            layouts = {numbers_in(shape[:axis]) for shape, axis in rows}
        else:
            layouts = {shape[axis] or 0 for shape, axis in rows}
        is_picked = any(shape[axis] is None for shape, axis in rows)
        self._moves_rows |= len(layouts) > 1 or is_picked

    def _total(self, node: Node, origin: _Origin) -> _Origin:
        if node.kind not in ("sum", "mean") and not self._scatters_into_zeros(node):
            raise Untraceable(f"takes `{node.name}` over the batch")
        part: Any = "mean" if node.kind == "mean" else "sum"
        (key,), place = node.results, self._places[node.results]
        shape: Any = self._trace.specs[key].shape
        level = NETWORK if origin.is_live else origin.level + 1
        self._totals.append((Total(*place, part, shape, level), key))
        levels = [origin.level, level]
        if node.kind == "mean":
            source = size_source(self._trace, node.operands[0])
            of_size = _Origin() if source is None else self._origin(source[0])
            levels.append(NETWORK if of_size.is_live else of_size.level + 1)
            self._totals.append((Total(*place, "size", (), levels[-1]), key))
        return _Origin(max(levels), origin.is_live, origin.is_live, True)

    def _scatters_into_zeros(self, node: Node) -> bool:
        """That is how a confusion matrix is summed."""
        if node.kind != "scatter" or self._origin(node.operands[0]).is_variable:
            return False
        return not value_of(self._trace, node.operands[0]).any()

    def _is_linear(self, node: Node) -> bool:
        key = node.results[0]
        if not self._origin(key).has_live_total:
            return True
        own = (total for total, result in self._totals if result == key)
        if any(total.part == "size" and total.level == NETWORK for total in own):
            return False
        taken = [self._origin(x).has_live_total for x in node.operands]
        return is_linear_in(self._trace, node, taken)


def _is_float_array(spec: Spec) -> bool:
    return spec.is_float and bool(spec.shape) and 0 not in spec.shape


def _are_equal(one: Any, other: Any) -> bool:
    to_numpy = ops.convert_to_numpy
    return one is other or np.array_equal(to_numpy(one), to_numpy(other), True)
