"""One program for inputs of any shape, though glue holds only for the shape traced.

The network is read again for each new shape. Each call then gets one more input, a tag
that says which reading to follow. The tag has no tensor in it, so a compiled function
takes it for a part of its arguments' structure, and is traced anew for each.

TensorFlow can leave sizes unknown, and Keras does so once they vary. After a few
shapes, one such reading stands for all the others, if it makes the same calls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import optree

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Function, Mode
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.segments.program import Program, Unreadable
from gradient_accumulator._engine.segments.values import OTHER, Value

Read = Callable[[list[Value]], Program]
Specs = tuple[Spec, ...]
# A micro-batch, several of them merged, and a short one are what most training has.
_USUAL = 3
# Eager code keeps this many readings beside those that a window needs.
_MOST_UNUSED = 8


class Shapes:
    """`first` was read on `inputs`.

    Attributes:
        program: It takes inputs that are `tagged`.
    """

    def __init__(self, first: Program, inputs: list[Value], mode: Mode) -> None:
        self._outline, self._mode = _outline(first), mode
        self._readings = {_specs(inputs): first}
        self._has_glue = bool(first.refreshes)
        compiling = backend.compiling
        self._may_widen = compiling.has_unknown_sizes and compiling.is_traced(mode)
        calls = [
            call._replace(
                run=functools.partial(_run, self._readings, index),
                inputs=[*call.inputs, len(inputs)],
            )
            for index, call in enumerate(first.calls)
        ]
        self.program = first._replace(calls=calls) if self._has_glue else first

    def tagged(self, inputs: list[Value]) -> list[Value]:
        tag = {OTHER: {self._find(inputs): None}} if self._has_glue else {}
        return [*inputs, tag]

    def _find(self, inputs: list[Value]) -> Specs | None:
        """The first reading that holds for these inputs."""
        specs = _specs(inputs)
        if specs in self._readings:
            return specs
        return next((x for x in self._readings if _widened(x, specs) == x), None)

    def learn(self, parts: Sequence[list[Value]], read: Read) -> None:
        """Reads the network for those of these inputs whose shapes are new."""
        for inputs in parts if self._has_glue else ():
            is_usual = len(self._readings) < _USUAL
            if self._may_widen and not is_usual and self._find(inputs) is None:
                self._widen(inputs, read)
            if self._find(inputs) is None:
                self._add(_specs(inputs), read(inputs))

    def _add(self, specs: Specs, program: Program) -> None:
        if _outline(program) != self._outline:
            raise Unreadable("its calls depend on the shape of the batch")
        self._readings[specs] = program

    def _widen(self, inputs: list[Value], read: Read) -> None:
        specs = functools.reduce(_widened, self._readings, _specs(inputs))
        function = Function(
            lambda symbols: self._add(specs, read(symbols)), self._mode, Replicas(), []
        )
        try:
            symbols = optree.tree_structure(inputs).unflatten(specs)
            backend.compiling.trace(function, [symbols])
        except (Unreadable, Exception) as error:
            if isinstance(error, Exception) and harness.is_final(error):
                raise
            self._may_widen = False

    def refresh(self, parts: Sequence[list[Value]]) -> bool:
        """Has the readings for these inputs follow eager code, which may change.

        Returns False if it has changed so much that it must be read anew.
        """
        needed = set(map(_specs, parts)) if self._has_glue else set()
        for specs in [x for x in self._readings if x not in needed][:-_MOST_UNUSED]:
            del self._readings[specs]
        used = (x for specs, x in self._readings.items() if specs in needed)
        return all(refresh() for program in used for refresh in program.refreshes)


def _specs(inputs: list[Value]) -> Specs:
    return tuple(map(Spec.of, optree.tree_leaves(inputs)))


def _widened(first: Specs, second: Specs) -> Specs:
    """The first specs, with each size unknown in which the second differ."""

    def both(one: Spec, other: Spec) -> Spec:
        sizes = zip(one.shape, other.shape, strict=False)
        return Spec(tuple(a if a == b else None for a, b in sizes), other.dtype)

    return tuple(map(both, first, second))


def _run(readings: dict[Specs, Program], index: int, values: list[Value]) -> Any:
    (tag,) = values[-1][OTHER]
    return readings[tag].calls[index].run(values[:-1])


def _outline(program: Program) -> Any:
    calls = [
        (id(x.operation), x.inputs, x.outputs, x.norms, {*map(id, x.variables)})
        for x in program.calls
    ]
    return calls, program.outputs, [(x.is_random, x.is_sum) for x in program.calls]
