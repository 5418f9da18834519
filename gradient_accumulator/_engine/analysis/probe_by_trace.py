"""Reads from two traces whether a piece of the model treats each sample alone.

That computes nothing, so it needs no memory and has nothing compiled.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.traces import Spec, Trace
from gradient_accumulator._engine.analysis import harness, queries, reading, veto
from gradient_accumulator._engine.analysis.made_up import with_rows
from gradient_accumulator._engine.analysis.observation import (
    Observation,
    observe,
    running_piece,
    verdict_of,
)
from gradient_accumulator._engine.analysis.pieces import Piece
from gradient_accumulator._engine.analysis.verdicts import MIXES, Verdict
from gradient_accumulator._keras import call_with, calls, random
from gradient_accumulator._keras.variables import stored
from gradient_accumulator._kernel import Tensor

_Traced = tuple[Trace, Observation]


class Unsettled(NamedTuple):
    """Only numbers can tell."""

    # Whether the veto could not have seen a limit on the samples.
    may_hide_limit: bool = True
    # Whether one result may be made from another, which numbers can't rule out.
    may_have_inner_result: bool = True


def judge_by_trace(
    piece: Piece, specs: Sequence[Spec], count: int
) -> Verdict | Unsettled:
    """Raises `PieceFailed` if the piece has no trace.

    It traces no more than `count` samples, if those are enough.
    """

    @functools.cache
    def trace(samples: int) -> _Traced:
        return _trace(piece, with_rows(specs, piece.is_row, samples))

    with harness.restoring(piece.inside()):
        verdict = _read(trace(1), trace(2), (1, 2)) if count < 4 else None
        # For a single sample, a framework may take other operations or other axes, as
        # torch's `einsum` does. That would look like mixing.
        if verdict in (None, MIXES):
            verdict = _read(trace(2), trace(4), (2, 4))
        if verdict:
            return verdict
        (first, part), (second, _) = trace(2), trace(4)
    is_inner = queries.has_inner_result(first, len(part.values))
    return Unsettled(not veto.sees_all(first, second), is_inner)


def _read(fewer: _Traced, more: _Traced, samples: tuple[int, int]) -> Verdict | None:
    (first, part), (second, whole) = fewer, more
    if veto.shows_mixing(first, second, len(part.values)):
        return MIXES
    is_alike = (
        part.outputs.key() == whole.outputs.key()
        and part.writes.keys() == whole.writes.keys()
        and part.keeps_same(whole)
    )
    # A wrapped torch module reads its weights by itself, but they are Keras's too.
    weights = set(map(id, stored(whole.variables.values())))
    has_other_state = any(
        (key in first.live or first.specs[key].dtype == "resource")
        and id(value) not in weights
        for key, value in first.constants.items()
    )
    if has_other_state or not is_alike:
        return None
    if not reading.keeps_rows_apart([first, second], len(part.values), samples):
        return None
    is_inner = queries.has_inner_result(first, len(part.values))
    return verdict_of(whole, part, queries.draws(first), is_inner)


def _trace(piece: Piece, specs: Sequence[Spec]) -> _Traced:
    variables = [v for layer in piece.layers for v in layer.variables]
    observations: list[Observation] = []

    def flat(tensors: list[Tensor]) -> list[Tensor]:
        inputs, values = tensors[: len(specs)], tensors[len(specs) :]
        weights = list(zip(variables, values, strict=True))
        backend.slices.stand_for(weights)
        seen = observe(piece, lambda _: piece.run(inputs)[0], weights)
        observations.append(seen._replace(values=list(map(Spec.of, seen.values))))
        state = (x for key, x in seen.writes.items() if key not in seen.draws)
        return [*seen.values, *state]

    hooks = [calls.no_remat(), *random.without_generators()]
    all_specs = [*specs, *(Spec.of(v) for v in variables)]
    with running_piece():
        return call_with(hooks, backend.trace, flat, all_specs), observations[-1]
