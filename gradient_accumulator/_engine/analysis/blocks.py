"""Finds out whether a graph's forward pass can be summed, one block at a time.

A graph keeps its samples apart if each of its calls does. So only its unknown layers
and bare operations are probed, and of those that are alike only the first. That leaves
a doubt if, say, one call folds the batch and a later one unfolds it. The caller must
then probe the model as a whole.
"""

import contextlib
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import keras
from keras.utils import unpack_x_y_sample_weight

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._engine.analysis import harness, made_up, stock
from gradient_accumulator._engine.analysis.pieces import Piece, Template, select
from gradient_accumulator._engine.analysis.probe import probe
from gradient_accumulator._engine.analysis.verdicts import (
    SEVERAL_ROWS,
    Obstacle,
    Traits,
    Verdict,
    for_summing,
)
from gradient_accumulator._engine.batch import size_of
from gradient_accumulator._engine.deferred.head import Head
from gradient_accumulator._engine.step.forward_pass import StopPass
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._keras import call_with, calls, graph
from gradient_accumulator._keras.likeness import likeness
from gradient_accumulator._kernel import Tensor


class Network(NamedTuple):
    """What the probe adds to the `Facts`, under the names that it has there."""

    obstacle: Obstacle | None = None
    draws_elsewhere: bool = False
    has_shared_output: bool = False


def by_blocks(
    step: Step, batches: list[Any], trusted: Collection[int]
) -> Network | None:
    """Takes a micro-batch for each local replica, and the ids of layers to skip."""
    layers = graph.all_layers(step.model)
    # Code around Keras's own `__call__` would be in no block. keras-hub's models check
    # their inputs there, so for the model itself the walk sees what that has changed.
    calls_of = (type(layer).__call__ for layer in layers if layer is not step.model)
    if not graph.is_readable(step.model) or not all(map(stock.is_from_keras, calls_of)):
        return None
    verdicts: dict[Hashable, Verdict] = {}

    def walk(batch: Any, _: Any) -> Network | None:
        blocks = _Walk(size_of(batch), trusted, verdicts)
        with contextlib.suppress(StopPass):
            return blocks.result(
                batch, call_with(calls.on_operation(blocks.call), step.predict, batch)
            )
        return None

    def attempt(batches: list[Any]) -> Network | None:
        try:
            with harness.restoring(layers):
                return harness.trace(step, walk, batches)
        except Exception as error:
            if harness.is_final(error):
                raise
            return None

    # Eager code would compute the logits, which training is about to do without. With
    # `remat`, a sample is too large, and a trace would have each of a bag's steps.
    is_eager = not backend.compiling.is_traced(step.mode)
    if step.remat or (is_eager and Head.guess(step.model, batches)):
        short = list(map(made_up.short_batch, batches))
        if call_with([calls.of_any_length()], attempt, short) == Network():
            return Network()
        verdicts.clear()
    return attempt(batches)


class _Walk:
    """Judges each call of one forward pass."""

    def __init__(
        self, size: int, trusted: Collection[int], verdicts: dict[Hashable, Verdict]
    ) -> None:
        self._size, self._trusted, self._verdicts = size, trusted, verdicts
        self._met: list[Verdict] = []
        # The arguments and the results of the graph that has returned last.
        self._outermost: tuple[Any, Any] = (), ()
        # By their ids, the tensors that are the same for all samples.
        self._shared: dict[int, Tensor] = {}

    def result(self, batch: Any, outputs: Any) -> Network | None:
        """Returns None if other code has come between the batch and the graph."""
        (arguments, results), x = self._outermost, unpack_x_y_sample_weight(batch)[0]
        if not (_ids(x) <= _ids(arguments) and _ids(outputs) <= _ids(results)):
            return None
        obstacles = [x for x in self._met if isinstance(x, Obstacle)]
        return Network(
            next(iter(obstacles), None),
            any(isinstance(x, Traits) and x.draws_elsewhere for x in self._met),
            any(len(x.shape) and not self._has_rows(x) for x in _tensors(outputs)),
        )

    def _has_rows(self, tensor: Tensor) -> bool:
        # TensorFlow's graph may lose track of the size.
        is_sized = tuple(tensor.shape[:1]) in ((self._size,), (None,))
        return is_sized and id(tensor) not in self._shared

    def call(self, operation: Any, function: Any, arguments: Any) -> Any:
        if graph.is_readable(operation):
            self._outermost = arguments, function(arguments)
            return self._outermost[1]
        is_layer = isinstance(operation, keras.Layer)
        template, tensors = Template.of(arguments)
        if not all(map(backend.slices.is_dense, tensors)):
            raise StopPass
        is_row = list(map(self._has_rows, tensors))
        layers, now = [operation] * is_layer, calls.Surroundings.now()
        piece = Piece(None, layers, function, template, tensors, is_row, now, operation)
        verdict = None if self._may_be_known(piece) else self._judged(piece)
        doubts: list[keras.Layer] = []

        def note(layer: keras.Layer, inputs: Any, *_: Any) -> None:
            if not (id(layer) in self._trusted or stock.has_kept_apart(layer, inputs)):
                doubts.append(layer)

        hooks = [*calls.on_no_operation(), *[graph.on_output(note)] * (verdict is None)]
        outputs = call_with(hooks, function, arguments)
        if verdict is None:
            note(operation, next(iter([*arguments[0], *arguments[1].values()]), None))
        verdict = self._judged(piece) if doubts else verdict
        if not isinstance(verdict, Obstacle):
            results = _tensors(outputs)
            is_row = verdict.is_row if verdict else [True] * len(results)
            self._shared |= {id(x): x for x in select(results, is_row, False)}
            if not all(map(self._has_rows, select(results, is_row, True))):
                raise StopPass
        return outputs

    def _may_be_known(self, piece: Piece) -> bool:
        """Only its call shows the ranks that the layers inside it get."""
        if not (piece.layers and all(piece.is_row)):
            return False
        inside = (
            x for x in graph.operations(piece.network) if id(x) not in self._trusted
        )
        return all(map(stock.treats_samples_alone, inside))

    def _judged(self, piece: Piece) -> Verdict:
        key = (
            likeness(piece.network),
            piece.arguments.key(),
            tuple(map(Spec.of, piece.tensors)),
            tuple(piece.is_row),
            Template.of(piece.surroundings.settings)[0].key(),
        )
        if key not in self._verdicts:
            self._verdicts[key] = for_summing(probe(piece, self._size))
        self._met.append(verdict := self._verdicts[key])
        # Only what a block does beside its outputs is an obstacle in any graph.
        if isinstance(verdict, Obstacle) and (
            verdict == SEVERAL_ROWS or not verdict.may_be_totals
        ):
            raise StopPass
        return verdict


def _ids(nested: Any) -> set[int]:
    return set(map(id, keras.tree.flatten(nested)))


def _tensors(nested: Any) -> list[Tensor]:
    return Template.of(nested)[1]
