"""A wide tensor that is not computed, and what becomes of one when it is reduced.

It is a `KerasTensor`, so that `keras.ops` and Keras's layers take it. What they do to
it goes into its formula, until an operation takes the last axis away,
as a cross-entropy does. That narrow result is a *read* of the head, and a real tensor.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras
from keras import ops

from gradient_accumulator._backends.traces import Untraceable
from gradient_accumulator._engine.deferred.formula import (
    Formula,
    Operand,
    Slot,
    compute,
    leaves_of,
)
from gradient_accumulator._kernel import Tensor


class Unchunkable(Untraceable):
    """Says why the logits must exist whole. It completes "the step ..."."""


# Is called for each tensor that is deferred or read, and raises if that would be wrong.
guard: ContextVar[Callable[[], None]] = ContextVar("guard", default=lambda: None)


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """A block for a run whose deferred tensors are never computed."""
    token = guard.set(lambda: None)
    try:
        yield
    finally:
        guard.reset(token)


class Deferred(keras.KerasTensor):
    """`positions` has the sizes of all axes but the last. A graph's may be tensors."""

    def __init__(
        self, formula: Formula, positions: tuple[Any, ...], width: int, dtype: str
    ) -> None:
        known = (size if isinstance(size, int) else None for size in positions)
        super().__init__((*known, width), dtype, name="deferred")
        self.formula, self.positions, self.width = formula, positions, width
        guard.get()()

    @property
    def __jax_array__(self) -> Any:
        """Without this method, jax leaves `array * deferred` to the right operand."""
        raise AttributeError("__jax_array__")

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Deferred":
        """For a function that picks or rearranges positions, and keeps the last axis.

        Each position is computed alone, so it is enough to move the operands.
        """

        @functools.cache
        def replace(operand: Operand) -> Operand:
            if not operand.has_rows:
                return operand
            return Operand(move(self._unflattened(operand.value)), has_rows=True)

        formula = self.formula.with_leaves(replace)
        rows = next(x.value for x in leaves_of(formula) if x.has_rows)
        return Deferred(formula, positions_in(rows), self.width, self.dtype)

    def _unflattened(self, rows: Tensor) -> Tensor:
        """A reshape of the positions leaves the operands as they are."""
        if tuple(rows.shape[:-1]) == self.shape[:-1]:
            return rows
        return ops.reshape(rows, (*self.positions, rows.shape[-1]))

    def packed(self) -> dict["Recipe", list[Tensor]]:
        """Its tensors, under a key that gets into and out of a trace as it is."""
        tensors: list[Tensor] = []

        @functools.cache
        def replace(operand: Operand) -> Formula | Slot:
            value = operand.value
            if not ops.is_tensor(value):
                return Formula.of_number(value)
            tensors.append(self._unflattened(value) if operand.has_rows else value)
            return Slot(len(tensors) - 1, operand.has_rows)

        formula = self.formula.with_leaves(replace)
        return {Recipe(formula, self.width, self.dtype): tensors}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A deferred tensor without its operands."""

    formula: Formula
    width: int
    dtype: str

    def rows_among(self, tensors: list[Tensor]) -> Tensor:
        return tensors[next(x.index for x in leaves_of(self.formula) if x.has_rows)]

    def unpacked(self, tensors: list[Tensor]) -> Deferred:
        operand_at = functools.cache(lambda x: Operand(tensors[x.index], x.has_rows))
        formula, rows = self.formula.with_leaves(operand_at), self.rows_among(tensors)
        return Deferred(formula, positions_in(rows), self.width, self.dtype)


def tensors_in(nested: Any) -> list[Any]:
    """Real ones and deferred ones."""
    leaves = keras.tree.flatten(nested)
    return [x for x in leaves if isinstance(x, Deferred) or ops.is_tensor(x)]


def positions_in(rows: Tensor) -> tuple[Any, ...]:
    return tuple(ops.shape(rows))[:-1]


class Read(NamedTuple):
    """A result with one number for each position."""

    formula: Formula
    shape: tuple[Any, ...]
    dtype: str

    def whole(self) -> Tensor:
        """Its value, for which the wide tensors are computed at all positions."""
        (rows,) = compute([self.formula], lambda operand: operand.value)
        return ops.reshape(rows, self.shape)

    def placeholder(self) -> Tensor:
        return ops.ones(self.shape, self.dtype)


# What gives a read its tensor.
reader: ContextVar[Callable[[Read], Tensor]] = ContextVar("reader", default=Read.whole)


@contextlib.contextmanager
def reading_by(function: Callable[[Read], Tensor]) -> Iterator[None]:
    """Deferred tensors must be made inside the block, or come into it packed."""
    first = Operand(None, has_rows=False).number

    def checked(read: Read) -> Tensor:
        if any(operand.number < first for operand in leaves_of(read.formula)):
            raise Unchunkable("reads logits that the model doesn't return")
        return function(read)

    token = reader.set(checked)
    try:
        yield
    finally:
        reader.reset(token)
