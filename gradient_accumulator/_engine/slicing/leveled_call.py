"""Runs one piece with exact batch norm level by level, as one differentiable call.

The host drives that, so the code around the call must run uncompiled; each level can
still be compiled. Its gradient can't be differentiated again. A gradient penalty, which
does that, gets the gradient of the same piece run by sweeps, with the same draws.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.loops import joined_rows
from gradient_accumulator._backends.protocols import Function, Mode
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._backends.slices import (
    Tensors,
    count_of,
    each,
    present,
    widened,
)
from gradient_accumulator._engine.analysis.facts import Replan
from gradient_accumulator._engine.analysis.pieces import Piece, Template, select
from gradient_accumulator._engine.analysis.verdicts import Traits
from gradient_accumulator._engine.batch import cut, size_of
from gradient_accumulator._engine.segments.cost import NormCost
from gradient_accumulator._engine.segments.cutting import Segment, run_calls
from gradient_accumulator._engine.segments.network import Network, StaleReading
from gradient_accumulator._engine.segments.program import Call, Program, Unreadable
from gradient_accumulator._engine.segments.reader import read_program
from gradient_accumulator._engine.segments.shapes import Read
from gradient_accumulator._engine.segments.store_file import StoreError
from gradient_accumulator._engine.segments.traversal import Traversal
from gradient_accumulator._engine.segments.values import Boundary, Value, value_of
from gradient_accumulator._engine.slicing.sliced_call import SlicedCall
from gradient_accumulator._engine.step.protocol import Recomputing
from gradient_accumulator._keras import attributes, batch_norm, call_with, calls, graph
from gradient_accumulator._keras.random import shifted
from gradient_accumulator._keras.variables import Sandbox, assign
from gradient_accumulator._kernel import Tensor, Variable


class _Known(NamedTuple):
    network: Network
    read: Read
    # The piece's arguments that aren't tensors, which its compiled levels have fixed.
    constants: list[Any]
    surroundings: calls.Surroundings


@dataclasses.dataclass
class Levels:
    """What the calls of a step or of a sliced layer share, from window to window."""

    store: str | None
    cost: NormCost
    # How to compile each level.
    mode: Mode = "eager"
    # Whether the step is being traced, and could run uncompiled instead.
    can_uncompile: bool = False
    remat: Recomputing | None = None
    known: dict[Hashable, _Known | str] = dataclasses.field(default_factory=dict)


class LeveledCall(SlicedCall):
    """`key` is the same for calls that may share their compiled levels."""

    def __init__(
        self,
        levels: Levels,
        key: Hashable,
        piece: Piece,
        traits: Traits,
        size: int,
        keep: Callable[[int], None],
    ) -> None:
        super().__init__(piece, traits, size, "exact_batch", keep, remat=levels.remat)
        self._shared, self._key = levels, key
        self._inputs = [
            *self._piece.tensors,
            *(self._values[id(v)] for v in self._trained),
        ]
        self._traversal: Traversal | None = None
        # The rows of each part of the traversal.
        self._sizes: list[int] = []

    def run(self) -> Any:
        try:
            self._check()
            hooks = [*calls.on_no_call(), *backend.slices.inlining()]
            known, joined = call_with(hooks, self._forward)
        except Unreadable as reason:
            self.report_sweeps(self._shared.cost, str(reason))
            return super().run()
        assert self._traversal is not None
        network, traversal = known.network, self._traversal
        seeds = [v for segment in network.segments for v in segment.seeds]
        assign(seeds, (traversal.seeds_after[id(v)] for v in seeds))
        moments = traversal.moments.all()
        for layer, rows in zip(network.program.norms, moments, strict=True):
            batch_norm.advance(layer, rows[1], rows[2])
        known.surroundings.pass_on()
        recorded = list(map(backend.slices.is_recorded, self._inputs))
        floats = joined.floats()
        if any(recorded):
            # The gradient mustn't hold on to the results, which will hold on to it.
            like = optree.tree_map(lambda x: ops.zeros((), x.dtype), joined)
            ranks = [len(x.shape) for x in floats]
            backward = functools.partial(self._backward, network, like, ranks, recorded)
            floats = backend.slices.with_gradient(floats, self._inputs, backward)
        else:
            self.close()
        return network.program.result(joined.with_floats(floats).values)

    def close(self) -> None:
        if self._traversal:
            self._traversal.close()

    def _check(self) -> None:
        traits = self._traits
        if traits.has_state:
            raise Unreadable("a layer moves some state at each call")
        if not all(traits.is_row):
            raise Unreadable("an output has no row for each sample")
        if not backend.slices.can_host_drive([*self._inputs, *self._values.values()]):
            if self._shared.can_uncompile:
                raise Replan(needs_host=True)
            raise Unreadable("it is called in compiled code, or under `torch.autocast`")

    def _cut(self, count: int) -> list[int]:
        """The rows of each call, if that takes `count` slices."""
        total = count_of(select(self._piece.tensors, self._piece.is_row, True))
        size = count * self._size
        return [min(size, total - start) for start in range(0, total, size)]

    def _slices(self, count: int) -> list[list[Value]]:
        sizes, tensors = self._cut(count), self._piece.tensors
        columns = [
            backend.buffers.split(x, sizes) if is_row else [x] * len(sizes)
            for x, is_row in zip(
                map(backend.slices.constant, tensors), self._piece.is_row, strict=True
            )
        ]
        return [[{"value": x} for x in part] for part in zip(*columns, strict=True)]

    def _forward(self) -> tuple[_Known, Boundary]:
        """Returns the piece's outputs on the whole window, and changes no variable."""
        slices = functools.cache(self._slices)
        rows = [select(part, self._piece.is_row, True) for part in slices(1)]
        values = {key: backend.slices.constant(x) for key, x in self._values.items()}
        with Sandbox((v, values[id(v)]) for v in self._traits.variables):
            try:
                known, count = self._prepared(slices, rows)
            finally:
                self._counters.reset()
        inputs, self._sizes = slices(count), self._cut(count)
        network, ones = known.network, [np.ones((), "float32")] * len(inputs)
        keys = network.program.outputs
        size = sum(network.program.sizes[key] or 0 for key in keys)
        self._keep(int(size * sum(map(network.scale, rows))))
        while layout := network.layout(rows):
            network.tell_once(layout, self._shared.cost)
            around = _Repeater(self._draws, self._size)
            seeds = functools.partial(_spread, self._traits.seeds, self._sizes)
            traversal = Traversal(network, layout, inputs, ones, around, values, seeds)
            try:
                traversal.forward(network.segments)
                parts = list(traversal.stored(keys))
            except BaseException as error:
                traversal.close()
                self._counters.reset()
                if not (isinstance(error, StoreError) and network.space.shrink()):
                    raise
            else:
                self._traversal = traversal
                joined: Any = optree.tree_map(lambda *xs: ops.concatenate(xs), *parts)
                return known, Boundary(joined, {})
        raise Unreadable("there is no room to store a level")

    def _prepared(self, slices: Any, rows: list[Any]) -> tuple[_Known, int]:
        """The network, and how many slices it is ready to take at a time."""
        piece, known = self._piece._replace(tensors=[]), self._shared.known
        constants, entry = piece.constants(), known.get(self._key)
        if isinstance(entry, str):
            raise Unreadable(entry)
        try:
            if entry is None or entry.constants != constants:
                entry = _read(piece, slices(1)[0], rows[0], constants, self._shared)
            known[self._key], network, count = entry, entry.network, 1
            # A second derivative runs slice by slice, and must draw the same numbers.
            if not any(segment.is_random for segment in network.segments):
                count = network.merging.count(len(rows), network.scale(rows[0]))
            return entry, network.prepare(slices, count, entry.read)
        except Unreadable as reason:
            known[self._key] = str(reason)
            raise
        except StaleReading:
            del known[self._key]
        return self._prepared(slices, rows)

    def _backward(
        self,
        network: Network,
        like: Boundary,
        ranks: list[int],
        recorded: list[bool],
        gradients: Tensors,
        wanted: list[bool],
        inputs: Tensors,
    ) -> Tensors:
        wanted = list(map(all, zip(wanted, recorded, strict=True)))
        tensors = (x for _, x in present([*gradients, *inputs]))
        run = functools.partial(self._pull_back, network, like, gradients, wanted)
        if any(map(backend.slices.is_recorded, tensors)):
            self.report_sweeps(self._shared.cost, "its gradient is differentiated too")
            function = functools.partial(self._by_sweeps, network, like, ranks)
            run = functools.partial(
                backend.slices.vjp, function, inputs, wanted, gradients
            )
        hooks = [*calls.on_no_call(), *backend.slices.inlining()]
        try:
            return self._replay(lambda: self._context.copy().run(call_with, hooks, run))
        finally:
            self.close()

    def _pull_back(
        self, network: Network, like: Boundary, gradients: Tensors, wanted: list[bool]
    ) -> Tensors:
        traversal, piece = self._traversal, self._piece
        assert traversal is not None
        # A caller may ask for several gradients, and the first has used up the store.
        if traversal.is_closed:
            traversal.reopen()
            traversal.forward(network.segments)
        for index, part in enumerate(cut(like.only(gradients), self._sizes)):
            traversal.give(None, index, part)
        keys = [key for key in range(len(piece.tensors)) if wanted[key]]
        by_variable, by_slice = traversal.backward(network.segments, keys)
        input_gradients: Tensors = []
        for key, is_row in enumerate(piece.is_row):
            parts = [x[key]["value"] if key in x else None for x in by_slice]
            input_gradients.append(
                joined_rows(parts, self._sizes) if is_row else _total(parts)
            )
        input_gradients += [by_variable.get(id(v)) for v in self._trained]
        return each(lambda g, x: ops.cast(g, x.dtype), input_gradients, self._inputs)

    def _by_sweeps(
        self, network: Network, like: Boundary, ranks: list[int], inputs: Tensors
    ) -> Tensors:
        """The results' floats again, in a way that has derivatives of any order."""

        def function(arguments: Any) -> Tensors:
            if any(segment.is_random for segment in network.segments):
                # Only the program's own calls draw the numbers of the first pass.
                inputs = [{"value": x} for x in Template.of(arguments)[1]]
                values = dict(enumerate(network.shapes.tagged(inputs)))
                values = run_calls(network.program.calls, values, Call.__call__)
            else:
                leaves = map(
                    value_of, keras.tree.flatten(self._piece.function(arguments))
                )
                values = dict(zip(network.program.outputs, leaves, strict=True))
            floats = Boundary({key: values[key] for key in like.values}, {}).floats()
            # New tensors have no masks on them.
            return [x * 1 for x in floats]

        count = len(self._piece.tensors)
        piece = self._piece._replace(function=function, tensors=inputs[:count])
        traits = self._traits._replace(is_row=[True] * len(ranks), ranks=ranks)
        values = self._values | dict(
            zip(map(id, self._trained), inputs[count:], strict=True)
        )
        with Sandbox((v, values[id(v)]) for v in traits.variables):
            call = SlicedCall(
                piece, traits, self._size, self._mode, lambda size: None, self._draws
            )
            return list(call.run())


class _Repeater:
    """Gives each slice the same draws and counters whenever a segment runs on it.

    As a method of the call, this would close a cycle of references. The store of a call
    whose gradient is never taken would then wait for the garbage collector.
    """

    def __init__(self, draws: Any, size: int) -> None:
        self._draws, self._size = draws, size
        self._starts: dict[Segment, attributes.SavedAttributes] = {}

    def __call__(self, segment: Segment, index: int) -> Any:
        if segment not in self._starts:
            custom = (call.operation for call in segment.calls if call.is_custom)
            layers = (x for layer in custom for x in graph.all_layers(layer))
            self._starts[segment] = attributes.SavedAttributes(layers)
        self._starts[segment].reset()
        if not self._draws:
            return contextlib.nullcontext()
        return self._draws([index * self._size])


def _spread(
    by_sample: list[Variable], sizes: list[int], segment: Segment, first: list[Tensor]
) -> list[list[Tensor]]:
    """The same seeds for each slice as `SlicedCall` gives it."""
    ids, pairs = set(map(id, by_sample)), list(zip(segment.seeds, first, strict=True))
    return [
        [shifted(value, start) if id(v) in ids else value for v, value in pairs]
        for start in itertools.accumulate(sizes[:-1], initial=0)
    ]


def _read(
    piece: Piece, inputs: list[Value], rows: Any, constants: list[Any], levels: Levels
) -> _Known:
    after: list[calls.Surroundings] = []

    def run(tensors: list[Tensor]) -> Any:
        outputs, surroundings = piece.run(tensors)
        after[:] = [surroundings]
        return outputs

    def read(inputs: list[Value]) -> Program:
        if levels.remat is None:
            return read_program(piece.network, run, inputs)
        samples = size_of(select(inputs, piece.is_row, True))
        return cast(Program, levels.remat.read(piece.network, run, inputs, samples))

    like = Function(run, levels.mode, Replicas(), [])
    network = Network(
        read, inputs, rows, levels.store, like, is_lean=bool(levels.remat)
    )
    # A second derivative makes the calls in their own order, and must draw the same.
    by_level = [call for segment in network.segments for call in segment.calls]
    if _draws(by_level) != _draws(network.program.calls):
        raise Unreadable("branches of different depths share one seed generator")
    return _Known(network, read, constants, *after)


def _draws(chosen: list[Call]) -> dict[int, list[int]]:
    """For the id of each seed, the ids of the calls that advance it, in order."""
    by_seed: dict[int, list[int]] = {}
    for call in chosen:
        for seed in call.seeds:
            by_seed.setdefault(id(seed), []).append(id(call))
    return by_seed


def _total(parts: Tensors) -> Tensor | None:
    terms = [widened(part) for _, part in present(parts)]
    return sum(terms[1:], terms[0]) if terms else None
