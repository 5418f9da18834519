"""Calls a piece of the model, eagerly or in a trace, and notes all that it does."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.slices import Unsliceable, refuse_draw
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.analysis.pieces import Piece, Template
from gradient_accumulator._engine.analysis.verdicts import (
    Obstacle,
    Traits,
    Verdict,
)
from gradient_accumulator._keras import (
    attributes,
    batch_norm,
    call_with,
    losses,
    random,
)
from gradient_accumulator._kernel import Tensor, Variable


class PieceFailed(Exception):
    """The piece has raised an error. Any other error in a probe is the probe's own."""


@contextlib.contextmanager
def running_piece() -> Iterator[None]:
    """Turns the block's errors into `PieceFailed`, if they tell of the piece."""
    try:
        yield
    except Exception as error:
        if harness.is_fatal(error):
            raise
        raise PieceFailed(messages.summary(error)) from error


class Observation(NamedTuple):
    """What one call gave. Variables are keyed by their ids."""

    outputs: Template
    values: list[Any]
    # The piece's own, and any others that it has used.
    variables: dict[int, Variable]
    writes: dict[int, Any]
    # The shapes that each generator drew. The framework's dropout has the key 0.
    draws: dict[int, list[tuple[int, ...]]]
    norms: list[keras.Layer]
    adds_loss: bool
    # The tensors that the layers held afterwards, as attributes or in closures.
    kept: list[Tensor]
    counters: attributes.Counters

    def keeps_same(self, other: "Observation") -> bool:
        return [*map(id, self.kept)] == [*map(id, other.kept)]


def observe(
    piece: Piece,
    run: Callable[[dict[int, Variable]], Any],
    weights: Iterable[tuple[Variable, Tensor]],
    slope: int = 0,
) -> Observation:
    """`run` calls the piece for its outputs, and gets the variables read so far.

    `slope` is as in `random.predictable`.
    """
    draws: dict[int, list[tuple[int, ...]]] = {}
    norms: list[keras.Layer] = []
    added: list[Tensor] = []
    moved: set[int] = set()

    def on_norm(layer: keras.Layer, inputs: Tensor, mask: Any) -> Tensor:
        norms.append(layer)
        for variable in batch_norm.moving_statistics(layer):
            # Only the reads after the layer's first call in training are to count.
            if id(variable) not in moved:
                moved.add(id(variable))
                sandbox.reads.pop(id(variable), None)
        return _by_own_size(inputs)

    def on_draw(seed: Variable, shape: tuple[int, ...]) -> None:
        draws.setdefault(id(seed), []).append(shape)

    hooks = [
        *random.predictable(on_draw, slope),
        *backend.slices.no_dropout(lambda: draws.update({0: []})),
        *backend.slices.inlining(),
        *random.on_python_draw(refuse_draw),
        batch_norm.on_training_call(on_norm),
        losses.instead_of_add_loss(lambda _, loss: added.append(loss)),
    ]
    before = attributes.integers(piece.inside())
    # `harness.restoring` has set the RNG state aside, for all runs together.
    with harness.sandboxed(weights, keeps_rng_state=False) as sandbox, running_piece():
        outputs = call_with(hooks, functools.partial(run, sandbox.reads))
    if not moved.isdisjoint(sandbox.reads):
        raise Unsliceable("reads statistics that its batch norm has just moved")
    own = [v for layer in (*piece.layers, *norms) for v in layer.variables]
    variables = {id(v): v for v in own} | sandbox.reads
    variables |= {id(variable): variable for variable, _ in sandbox.writes}
    writes = {id(variable): value for variable, value in sandbox.writes}
    held = (x for layer in piece.inside() for x in attributes.held(layer))
    kept = list(filter(attributes.is_tensor, held))
    kept += attributes.tensors_around(piece.inside())
    template, values = Template.of(outputs)
    if not all(map(backend.slices.is_dense, values)):
        raise Unsliceable("gives a sparse or ragged tensor")
    after = attributes.integers(piece.inside())
    counters = {key for key, old in before.items() if after.get(key, old) > old}
    return Observation(
        template, values, variables, writes, draws, norms, bool(added), kept, counters
    )


def verdict_of(
    whole: Observation, part: Observation, draws_elsewhere: bool, has_inner_result: bool
) -> Verdict:
    """For a piece that keeps its samples apart, from calls on more and on fewer."""
    if whole.adds_loss:
        return Obstacle("calls `add_loss`", may_be_totals=True)
    # A generator whose draws ignore the batch's size draws once for all samples.
    seeds = [key for key, x in whole.draws.items() if x != part.draws.get(key)]
    return Traits(
        [x.shape != y.shape for x, y in zip(whole.values, part.values, strict=True)],
        [len(x.shape) for x in whole.values],
        list((part.variables | whole.variables).values()),
        [whole.variables[key] for key in whole.writes],
        [whole.variables[key] for key in seeds if key in whole.writes],
        whole.norms,
        bool(whole.draws),
        bool(whole.writes.keys() - whole.draws.keys()),
        draws_elsewhere,
        has_inner_result,
        bool(whole.counters & part.counters),
    )


def _by_own_size(inputs: Tensor) -> Tensor:
    """Stands in for batch norm, whose fresh statistics would let values overflow."""
    wide = ops.cast(inputs, "float32")
    axes = list(range(1, len(inputs.shape)))
    size = ops.mean(ops.square(wide), axes, keepdims=True)
    return ops.cast(wide * ops.rsqrt(size + 1e-3), inputs.dtype)
