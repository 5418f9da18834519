"""Saves a model's state, and puts it back. `Rollback` is the one way to undo a run."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Save
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._keras import attributes
from gradient_accumulator._keras.variables import assign, read
from gradient_accumulator._kernel import Tensor, Variable

# The values of some variables, for each local replica.
ReplicaValues = list[list[Tensor]]


class ReplicaState:
    """Reads and writes each replica's copy of some variables, in one compiled call."""

    def __init__(self, step: Step, variables: Sequence[Variable]) -> None:
        self.variables = list({id(v): v for v in variables}.values())
        self._replicas = [None] * step.replicas.local
        self._read = backend.compiling.compile(step.function(lambda _: self.values()))
        write = functools.partial(assign, self.variables)
        self._write = backend.compiling.compile(step.function(write))

    def values(self) -> list[Tensor]:
        """The values on the replica that calls this."""
        return [read(variable) for variable in self.variables]

    def read(self) -> ReplicaValues:
        return self._read(self._replicas) if self.variables else []

    def write(self, values: ReplicaValues) -> None:
        if values:
            self._write(values)


class Rollback:
    """Is shown each piece of state before it changes, and can then put all of it back.

    A compiled step shows its variables only while it is traced. So this remembers them,
    and saves them all as each later run starts.
    """

    def __init__(self) -> None:
        self._variables: dict[int, Variable] = {}
        self.drop()

    def start(self) -> None:
        self.drop()
        self.note(*self._variables.values())

    def note(self, *variables: Variable) -> None:
        for variable in variables:
            self._variables[id(variable)] = variable
            if self._before.get(id(variable)) is None:
                self._before[id(variable)] = backend.slices.saved(variable)

    def note_replicas(self, state: ReplicaState) -> None:
        """For variables that each replica moves on its own."""
        self._replicas.append((state, state.read()))

    def note_other(self, owner: Any, save: Save) -> None:
        """For state that is no variable. `save()` returns what will put it back."""
        if id(owner) not in self._undo:
            self._undo[id(owner)] = save()

    def note_layers(self, layers: Sequence[keras.Layer]) -> None:
        """Notes what code may change in these layers without Keras's `assign`."""
        self.note_other(attributes, lambda: attributes.SavedAttributes(layers).restore)
        for variable in (v for x in layers for v in backend.slices.own_variables(x)):
            if (value := backend.slices.saved(variable)) is not None:
                self._outside_keras[id(variable)] = variable, value

    def changed_outside_keras(self) -> list[Any]:
        """The framework's own variables in the layers that have another value now."""
        to_numpy = keras.ops.convert_to_numpy
        pairs = self._outside_keras.values()
        return [v for v, old in pairs if not np.array_equal(to_numpy(v), to_numpy(old))]

    def before(self, among: Iterable[Variable]) -> list[tuple[Variable, Tensor]]:
        """Those of the variables that may have changed, each with its old value."""
        pairs = ((v, self._before.get(id(v))) for v in among)
        return [(v, old) for v, old in pairs if old is not None]

    def restore(self, but: Iterable[Variable] = ()) -> None:
        kept = set(map(id, but))
        for undo in self._undo.values():
            undo()
        for variable in self.changed_outside_keras():
            backend.slices.put_back(*self._outside_keras[id(variable)])
        for state, values in self._replicas:
            if not kept.issuperset(map(id, state.variables)):
                state.write(values)
        for variable, old in self.before(self._variables.values()):
            if id(variable) not in kept:
                backend.slices.put_back(variable, old)
        self.drop()

    def drop(self) -> None:
        """Frees the saved values."""
        self._before: dict[int, Tensor] = {}
        self._outside_keras: dict[int, tuple[Any, Tensor]] = {}
        self._replicas: list[tuple[ReplicaState, ReplicaValues]] = []
        self._undo: dict[int, Callable[[], None]] = {}
