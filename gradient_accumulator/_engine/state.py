"""Undoes a step that has run for real, by noting each variable before it changes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._keras import attributes, graph
from gradient_accumulator._kernel import Tensor, Variable


class Rollback:
    """A compiled step tells of its variables only while it is traced.

    So this remembers them, and saves them all as each later run starts.
    """

    def __init__(self) -> None:
        self._variables: dict[int, Variable] = {}
        self._before: dict[int, Tensor] = {}
        self._undo: dict[int, Callable[[], None]] = {}

    def start(self) -> None:
        self.drop()
        self.note(*self._variables.values())

    def note(self, *variables: Variable) -> None:
        for variable in variables:
            self._variables[id(variable)] = variable
            if self._before.get(id(variable)) is None:
                self._before[id(variable)] = backend.slices.saved(variable)

    def note_other(self, owner: Any, save: Callable[[], Callable[[], None]]) -> None:
        """For state that is no variable. `save()` returns what will put it back."""
        if id(owner) not in self._undo:
            self._undo[id(owner)] = save()

    def note_layers(self, model: keras.Model) -> None:
        """Notes what a step may change in the model without Keras's `assign`."""
        layers = graph.all_layers(model)
        self.note_other(attributes, lambda: attributes.Snapshot(layers).restore)
        for own in (v for x in layers for v in backend.slices.own_variables(x)):
            if (value := backend.slices.saved(own)) is not None:
                undo = functools.partial(backend.slices.put_back, own, value)
                self._undo[id(own)] = undo

    def before(self, among: Iterable[Variable]) -> list[tuple[Variable, Tensor]]:
        """Those of the variables that may have changed, each with its old value."""
        pairs = ((v, self._before.get(id(v))) for v in among)
        return [(v, old) for v, old in pairs if old is not None]

    def restore(self, but: Iterable[Variable] = ()) -> None:
        kept = set(map(id, but))
        for undo in self._undo.values():
            undo()
        for variable, old in self.before(self._variables.values()):
            if id(variable) not in kept:
                backend.slices.put_back(variable, old)
        self.drop()

    def drop(self) -> None:
        self._before, self._undo = {}, {}
