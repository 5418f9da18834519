"""Finds out whether a piece of the model treats each sample alone.

The cheapest way that gives an answer is taken: a trace before numbers, and short
samples before those of the real size.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import TypeVar

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.slices import Unsliceable
from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._engine import messages, out_of_memory
from gradient_accumulator._engine.analysis import harness, made_up
from gradient_accumulator._engine.analysis.crowd import mixes_in_crowd
from gradient_accumulator._engine.analysis.observation import PieceFailed, running_piece
from gradient_accumulator._engine.analysis.pieces import Piece
from gradient_accumulator._engine.analysis.probe_by_numbers import judge_by_numbers
from gradient_accumulator._engine.analysis.probe_by_trace import (
    Unsettled,
    judge_by_trace,
)
from gradient_accumulator._engine.analysis.probe_runs import switches_outside_keras
from gradient_accumulator._engine.analysis.verdicts import (
    DRAWS,
    MIXES,
    SEVERAL_ROWS,
    Obstacle,
    Traits,
    Verdict,
)
from gradient_accumulator._keras import call_with, calls, random
from gradient_accumulator._kernel import Variable

T = TypeVar("T")

# The sizes to try, in turn, for an axis whose size a trace doesn't know.
_LENGTHS = (4, 32, 256)


def tapped(piece: Piece) -> Obstacle | None:
    """This can change from one call to the next, so it is asked each time."""
    if any(map(backend.slices.is_tapped, piece.inside())):
        return Obstacle("has a hook, or holds a tensor that has a gradient")
    return None


def prepare(piece: Piece) -> Obstacle | None:
    """Builds the piece's layers. Returns an obstacle that needs no probe, if any."""
    if not all(map(backend.slices.is_dense, piece.tensors)):
        return Obstacle("takes a sparse or ragged tensor")
    variables = (v for layer in piece.layers for v in layer.variables)
    if any(v.overwrite_with_gradient for v in variables):
        return Obstacle("sets its float8 scales by its samples")
    hooks = [*calls.on_no_call(), *backend.slices.inlining()]
    try:
        with running_piece():
            call_with(hooks, calls.build_inside, piece.layers, piece.run, piece.tensors)
    except PieceFailed as error:
        return _failed(error)
    return None


def probe(piece: Piece, size: int) -> Verdict:
    """Changes no state, and takes the memory of `size` samples at most, or of two."""
    try:
        generator = random.global_generator()
        verdict, used = _in_new_thread(piece, size, generator)
        is_drawn = isinstance(verdict, Traits) and any(
            v is used for v in verdict.written
        )
        if generator is not None or not is_drawn:
            return verdict
        # Making Keras's global generator takes a random number, so it waits for a need.
        with backend.compiling.outside_trace():
            generator = random.global_generator(create=True)
        return _in_new_thread(piece, size, generator)[0]
    except Unsliceable as reason:
        return DRAWS if str(reason) == DRAWS.reason else Obstacle(str(reason))
    except PieceFailed as error:
        return _failed(error)
    except Exception as error:
        if harness.is_fatal(error):
            out_of_memory.explain(
                error, out_of_memory.probing(piece.network.name, size)
            )
            raise
        warnings.warn(
            "gradient_accumulator's probe failed in its own code, which says nothing "
            "about your layers. Those that it couldn't try are not sliced, so they may "
            f"need the large batch's memory. The error was {messages.summary(error)}",
            stacklevel=2,
        )
        return Obstacle("couldn't be probed", is_unproven=True)


def _failed(error: PieceFailed) -> Obstacle:
    return Obstacle(f"fails on a few made-up samples ({error})", is_unproven=True)


def _in_new_thread(
    piece: Piece, size: int, generator: keras.random.SeedGenerator | None
) -> tuple[Verdict, Variable]:
    """Also returns the state of the global generator that the piece had."""

    def run() -> tuple[Verdict, Variable]:
        random.use_global_generator(generator or keras.random.SeedGenerator(0))
        # Rounding that depends on the number of rows would look like mixing.
        with backend.devices.full_precision():
            return _judge(piece, size), random.global_generator().state

    return backend.devices.in_new_thread(run)


def _judge(piece: Piece, size: int) -> Verdict:
    count = min(max(size, 2), 4)
    by_trace = functools.partial(judge_by_trace, count=count)
    may_trace = piece.is_compiled or backend.slices.may_trace(piece.tensors)
    traced: Verdict | Unsettled = Unsettled()
    has_trace = False
    if may_trace:
        with contextlib.suppress(PieceFailed):
            traced, has_trace = _at_any_length(piece, by_trace), True
    if isinstance(traced, Obstacle):
        return traced
    # Python may have read a counter or a switch, which leaves nothing in the trace.
    if isinstance(traced, Traits) and not (
        traced.has_counters or switches_outside_keras(piece)
    ):
        return traced
    # A trace would have shown any hook that changes a gradient.
    may_hide = backend.slices.hides_gradients and not has_trace
    judge = functools.partial(judge_by_numbers, count=count, may_hide_gradient=may_hide)
    verdict = _at_any_length(piece, judge)
    if isinstance(verdict, Obstacle) and not verdict.may_be_totals:
        return verdict
    # Eager code has filled its caches by now, so a trace leaves no symbol in them.
    if not may_trace:
        with contextlib.suppress(PieceFailed):
            traced = _at_any_length(piece, by_trace)
    if isinstance(verdict, Traits) and isinstance(traced, Unsettled):
        is_inner = verdict.has_inner_result and traced.may_have_inner_result
        verdict = verdict._replace(has_inner_result=is_inner)
    is_hidden = isinstance(traced, Unsettled) and traced.may_hide_limit
    if not is_hidden or verdict in (DRAWS, SEVERAL_ROWS):
        return MIXES if traced == MIXES else verdict
    in_crowd = functools.partial(mixes_in_crowd, count=count, size=size)
    return MIXES if _at_any_length(piece, in_crowd) else verdict


def _at_any_length(piece: Piece, judge: Callable[[Piece, list[Spec]], T]) -> T:
    """Tries short samples first, as they need the least memory."""
    specs = list(map(Spec.of, piece.tensors))
    is_open = any(None in spec.shape[1:] for spec in specs)
    lengths = _LENGTHS if is_open else _LENGTHS[:1]
    *earlier, last = (made_up.with_length(specs, length) for length in lengths)
    if (short := made_up.shortened(specs)) != specs and all(piece.is_row):
        with contextlib.suppress(PieceFailed):
            short = made_up.with_length(short, _LENGTHS[0])
            verdict = call_with([calls.of_any_length()], judge, piece, short)
            if not (isinstance(verdict, Obstacle) and verdict.is_unproven):
                return verdict
    for attempt in earlier:
        with contextlib.suppress(PieceFailed):
            return judge(piece, attempt)
    return judge(piece, last)
