"""Saves and restores variables, each replica's own copy of them."""

import functools
from collections.abc import Sequence

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.step import Step
from gradient_accumulator._keras.variables import assign, read
from gradient_accumulator._kernel import Tensor, Variable

# The values of the variables, for each local replica.
Saved = list[list[Tensor]]


class Snapshot:
    def __init__(self, step: Step, variables: Sequence[Variable]) -> None:
        self.variables = list({id(v): v for v in variables}.values())
        self._replicas = [None] * step.replicas.local
        self._read = backend.compiling.compile(step.function(lambda _: self.values()))
        write = functools.partial(assign, self.variables)
        self._write = backend.compiling.compile(step.function(write))

    def values(self) -> list[Tensor]:
        """The values on the replica that calls this."""
        return [read(variable) for variable in self.variables]

    def save(self) -> Saved:
        return self._read(self._replicas) if self.variables else []

    def restore(self, saved: Saved) -> None:
        self._write(saved)
