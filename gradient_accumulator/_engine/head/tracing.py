"""Traces a loss on deferred logits. Each read of the head is one node of the trace."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from gradient_accumulator._backends.traces import Node, Spec, Trace
from gradient_accumulator._engine.analysis import traced
from gradient_accumulator._engine.analysis.traced import Traced
from gradient_accumulator._engine.deferred.formula import (
    Formula,
    Operand,
    Slot,
    compute,
    leaves_of,
)
from gradient_accumulator._engine.deferred.tensor import Read, reading_by
from gradient_accumulator._kernel import Tensor, Variable


@dataclasses.dataclass(frozen=True)
class ReadNode:
    """The `run` of a read. Its slots count the node's operands.

    The first of those is a placeholder, which has the shape of the result.
    """

    formula: Formula

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        (rows,) = compute([self.formula], lambda slot: operands[slot.index])
        return [ops.reshape(rows, ops.shape(operands[0]))]


def is_read(node: Node) -> bool:
    return isinstance(node.run, ReadNode)


def formula_of(node: Node) -> Formula:
    """That of a read, with keys in its slots."""
    assert isinstance(node.run, ReadNode)
    keys = node.operands
    return node.run.formula.with_leaves(lambda x: Slot(keys[x.index], x.has_rows))


def trace(
    function: Callable[[Any], Any], specs: Any, variables: Sequence[Variable]
) -> Traced:
    """As `traced.trace`, for a function that may read a deferred tensor."""
    formulas: list[Formula] = []

    def noting(inputs: Any) -> Any:
        placeholders = []

        def note(read: Read) -> Tensor:
            formulas.append(read.formula)
            placeholders.append(read.placeholder())
            # The code may write into what it gets, which must not be the placeholder.
            return ops.copy(placeholders[-1])

        formulas.clear()
        with reading_by(note):
            results = function(inputs)
        return results, placeholders, [x.value for x in _tensors_in(formulas)]

    made = traced.trace(noting, specs, variables)
    results, placeholders, tensors = made.results
    keys = dict(zip(_tensors_in(formulas), tensors, strict=True))
    for number in (x for x in leaves_of(*formulas) if x not in keys):
        # As a constant of the trace, a number that follows the batch's size is noticed.
        spec = Spec((), "int" if isinstance(number.value, int) else "float")
        keys[number] = made.trace.new_constant(number.value, spec)
    for formula, key in zip(formulas, placeholders, strict=True):
        _insert(made.trace, formula, key, keys)
    return made._replace(results=results)


def _tensors_in(formulas: list[Formula]) -> list[Operand]:
    return [x for x in leaves_of(*formulas) if ops.is_tensor(x.value)]


def _insert(trace: Trace, formula: Formula, key: int, keys: dict[Operand, int]) -> None:
    """Has the read give the placeholder's key, right after the node that did."""
    index = next(i for i, node in enumerate(trace.nodes) if node.results == (key,))
    operands = [trace.new_key(trace.specs[key])]

    @functools.cache
    def slot_for(operand: Operand) -> Slot:
        operands.append(keys[operand])
        return Slot(len(operands) - 1, operand.has_rows)

    run = ReadNode(formula.with_leaves(slot_for))
    trace.nodes[index : index + 1] = [
        trace.nodes[index]._replace(results=(operands[0],)),
        Node("read of the head", "other", tuple(operands), (key,), run),
    ]
    # The head's weights may be trained, though they are none of the node's operands.
    trace.live.add(key)
