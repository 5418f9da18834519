"""One program for inputs of any shape, though glue holds only for the shape traced.

The network is read again for each new shape. Each call then gets one more input, a tag
that says which reading to follow. The tag has no tensor in it, so a compiled function
takes it for a part of its arguments' structure, and is traced anew for each.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import optree

from gradient_accumulator._engine.segments.program import Program, Unreadable
from gradient_accumulator._engine.segments.values import OTHER, Value

Read = Callable[[list[Value]], Program]
# Eager code keeps this many readings beside those that a window needs.
_MOST_UNUSED = 8


class Shapes:
    """`first` was read on `inputs`.

    Attributes:
        program: It takes inputs that are `tagged`.
    """

    def __init__(self, first: Program, inputs: list[Value]) -> None:
        self._first, self._readings = first, {_tag(inputs): first}
        self.has_glue = bool(first.refreshes)
        calls = [
            call._replace(
                run=functools.partial(_run, self._readings, index),
                inputs=[*call.inputs, len(inputs)],
            )
            for index, call in enumerate(first.calls)
        ]
        self.program = first._replace(calls=calls) if self.has_glue else first

    def tagged(self, inputs: list[Value]) -> list[Value]:
        return [*inputs, {OTHER: {_tag(inputs): None}} if self.has_glue else {}]

    def learn(self, parts: Sequence[list[Value]], read: Read) -> None:
        """Reads the network for those of these inputs whose shapes are new."""
        for inputs in parts if self.has_glue else ():
            if (tag := _tag(inputs)) not in self._readings:
                program = read(inputs)
                if _outline(program) != _outline(self._first):
                    raise Unreadable("its calls depend on the shape of the batch")
                self._readings[tag] = program

    def refresh(self, parts: Sequence[list[Value]]) -> bool:
        """Has the readings for these inputs follow eager code, which may change.

        Returns False if it has changed so much that it must be read anew.
        """
        tags = set(map(_tag, parts)) if self.has_glue else set()
        for tag in [x for x in self._readings if x not in tags][:-_MOST_UNUSED]:
            del self._readings[tag]
        used = (x for tag, x in self._readings.items() if tag in tags)
        return all(refresh() for program in used for refresh in program.refreshes)


def _tag(inputs: list[Value]) -> str:
    leaves = optree.tree_leaves(inputs)
    return repr([(tuple(x.shape), str(x.dtype)) for x in leaves])


def _run(readings: dict[str, Program], index: int, values: list[Value]) -> list[Value]:
    (tag,) = values[-1][OTHER]
    return readings[tag].calls[index].run(values[:-1])


def _outline(program: Program) -> Any:
    calls = [
        (id(x.operation), x.inputs, x.outputs, x.norms, {*map(id, x.variables)})
        for x in program.calls
    ]
    return calls, program.outputs, [(x.is_random, x.is_sum) for x in program.calls]
