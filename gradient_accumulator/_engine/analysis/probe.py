"""Finds out by trying whether a piece of the model treats each sample alone.

A few made-up samples go through it together and then in two parts, which must give
the same. Then all samples but one are made NaN, which must not reach that one. A NaN
gets through a gate that is still zero and through a signal too weak to measure, so the
answer holds for the weights that training will bring, too.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.slices import DRAWS_ELSEWHERE, Unsliceable
from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.analysis.made_up import shortened
from gradient_accumulator._engine.analysis.pieces import Piece
from gradient_accumulator._engine.analysis.probe_runs import (
    PieceFailed,
    ProbeResult,
    ProbeRuns,
    running_piece,
)
from gradient_accumulator._keras import call_with, calls, graph, random
from gradient_accumulator._kernel import Variable

# The sizes to try, in turn, for an axis whose size a trace doesn't know.
_LENGTHS = (4, 32, 256)
# With fewer calls of batch norm, the sweeps cost less than an uncompiled step would.
LEAST_NORMS = 3


class Traits(NamedTuple):
    """What slicing must know of a piece that treats each sample alone."""

    # Whether each result has a row for each sample. All slices agree on the others.
    is_row: list[bool]
    ranks: list[int]
    variables: list[Variable]
    # Those that it writes, and among them the seeds that draw for each sample.
    written: list[Variable]
    seeds: list[Variable]
    # The layer of each batch norm call in training mode.
    norms: list[keras.Layer]
    is_random: bool
    # Whether it writes anything but seeds.
    has_state: bool


class Obstacle(NamedTuple):
    """Why a piece must see the whole window. The reason completes "it ..."."""

    reason: str
    # Whether summing is known to be wrong for it.
    is_inexact: bool = False
    # Whether the probe came to no answer, so that the piece may well be sliceable.
    is_unproven: bool = False
    # Whether a trace shows all that it does, so that it may be a function of totals.
    may_be_totals: bool = False


_MIXES = Obstacle("mixes samples", is_inexact=True)


def holds_backbone(network: Any, traits: Traits) -> bool:
    """Whether its own code hides deep graphs that make most of its batch norm calls.

    That code had better run on the whole window, so that each is called alone.
    """
    if graph.is_readable(network) or len(traits.norms) < LEAST_NORMS:
        return False
    graphs = filter(graph.is_readable, graph.all_layers(network))
    insides = (set(map(id, graph.all_layers(inner))) for inner in graphs)
    norms = list(map(id, traits.norms))
    deep = [x for x in insides if sum(map(x.__contains__, norms)) >= LEAST_NORMS]
    return 2 * sum(map(set().union(*deep).__contains__, norms)) > len(norms)


def probe(piece: Piece, size: int) -> Traits | Obstacle:
    """Changes no state, and runs no more than `size` samples at once, or two."""
    if not all(map(backend.slices.is_dense, piece.tensors)):
        return Obstacle("takes a sparse or ragged tensor")
    variables = (v for layer in piece.layers for v in layer.variables)
    if any(v.overwrite_with_gradient for v in variables):
        return Obstacle("sets its float8 scales by its samples", is_inexact=True)
    try:
        hooks = [*calls.on_no_call(), *backend.slices.inlining()]
        with running_piece():
            call_with(hooks, calls.build_inside, piece.layers, piece.run, piece.tensors)
        count, generator = min(max(size, 2), 4), random.global_generator()
        verdict, used = _in_new_thread(piece, count, generator)
        is_drawn = isinstance(verdict, Traits) and any(
            v is used for v in verdict.written
        )
        if generator is not None or not is_drawn:
            return verdict
        # Making Keras's global generator takes a random number, so it waits for a need.
        with backend.compiling.outside_trace():
            generator = random.global_generator(create=True)
        return _in_new_thread(piece, count, generator)[0]
    except Unsliceable as reason:
        return Obstacle(str(reason), may_be_totals=str(reason) == DRAWS_ELSEWHERE)
    except PieceFailed as error:
        return Obstacle(f"fails on a few made-up samples ({error})", is_unproven=True)
    except Exception as error:
        if harness.is_fatal(error):
            raise
        warnings.warn(
            "gradient_accumulator's probe failed in its own code, which says nothing "
            "about your layers. Those that it couldn't try are not sliced, so they may "
            f"need the large batch's memory. The error was {messages.summary(error)}",
            stacklevel=2,
        )
        return Obstacle("couldn't be probed", is_unproven=True)


def _in_new_thread(
    piece: Piece, count: int, generator: Any
) -> tuple[Traits | Obstacle, Variable]:
    """Also returns the state of the global generator that the piece had."""

    def run() -> tuple[Traits | Obstacle, Variable]:
        random.use_global_generator(generator or keras.random.SeedGenerator(0))
        # Rounding that depends on the number of rows would look like mixing.
        with backend.devices.full_precision():
            return _at_any_length(piece, count), random.global_generator().state

    return backend.devices.in_new_thread(run)


def _at_any_length(piece: Piece, count: int) -> Traits | Obstacle:
    """Tries short samples first, as they need the least memory."""
    specs = list(map(Spec.of, piece.tensors))
    is_open = any(None in spec.shape[1:] for spec in specs)
    tries = [(specs, length) for length in (_LENGTHS if is_open else _LENGTHS[:1])]
    if (short := shortened(specs)) != specs and all(piece.is_row):
        with contextlib.suppress(PieceFailed):
            runs = ProbeRuns(piece, count, short, _LENGTHS[0])
            verdict = call_with([calls.of_any_length()], _judge, runs)
            if isinstance(verdict, Traits) or not verdict.is_unproven:
                return verdict
    for attempt in tries[:-1]:
        with contextlib.suppress(PieceFailed):
            return _judge(ProbeRuns(piece, count, *attempt))
    return _judge(ProbeRuns(piece, count, *tries[-1]))


def _judge(runs: ProbeRuns) -> Traits | Obstacle:
    with harness.restoring(runs.layers) as changed:
        verdict = _compare(runs)
    if changed and (isinstance(verdict, Traits) or verdict.may_be_totals):
        return Obstacle("keeps state outside Keras's variables")
    return verdict


def _compare(runs: ProbeRuns) -> Traits | Obstacle:
    first, second = slice(runs.count // 2), slice(runs.count // 2, None)
    whole, parts = runs.run(), [runs.run(first), runs.run(second)]
    if any(map(_has_nan, whole.values)):
        return Obstacle("gives NaN for made-up samples", is_unproven=True)
    pairs = zip(whole.values, parts[0].values, strict=False)
    # Such rows may be stacked in any way, so they can't be compared with the parts'.
    if any(_has_several_rows(x, part, runs.count) for x, part in pairs):
        return Obstacle("gives several rows for each sample", may_be_totals=True)
    tolerance = runs.tolerance
    if not _agree(whole, parts, tolerance):
        repeats = _agree(whole, [runs.run()], tolerance)
        return _MIXES if repeats else Obstacle(DRAWS_ELSEWHERE, may_be_totals=True)
    pairs = zip(whole.values, parts[0].values, strict=True)
    is_row = [x.shape != part.shape for x, part in pairs]
    poisoned = dict(_poisoned(runs))
    for row, run in poisoned.items():
        spared = (x[row] if r else x for x, r in zip(run.values, is_row, strict=False))
        if any(map(_has_nan, spared)):
            return _MIXES
    # Rounding tips kinks such as ReLU's, which moves a deep network's gradient by some
    # percent. So where no custom gradient was seen, only a gross difference counts.
    limit = tolerance if whole.has_custom_gradient else 0.1
    may_be_custom = whole.has_custom_gradient or backend.slices.hides_gradients
    if may_be_custom and not _has_linear_gradient(runs, (first, second), limit):
        return Obstacle("has a custom gradient that isn't linear", is_inexact=True)
    if whole.adds_loss:
        return Obstacle("calls `add_loss`", may_be_totals=True)
    if not all(_same_writes(whole, run) for run in (*parts, *poisoned.values())):
        return Obstacle("moves its state by its samples", may_be_totals=True)
    if [*map(id, parts[0].kept)] != [*map(id, parts[1].kept)]:
        return Obstacle("keeps a tensor as an attribute", may_be_totals=True)
    if runs.has_other_sources(first):
        return Obstacle("trains something other than Keras's variables")
    # A generator whose draws ignore the batch's size draws once for all samples.
    seeds = [key for key, x in whole.draws.items() if x != parts[0].draws.get(key)]
    return Traits(
        is_row,
        [x.ndim for x in whole.values],
        list(runs.variables.values()),
        [runs.variables[key] for key in whole.writes],
        [runs.variables[key] for key in seeds if key in whole.writes],
        whole.norms,
        bool(whole.draws),
        bool(whole.writes.keys() - whole.draws.keys()),
    )


def _has_several_rows(whole: Any, part: Any, count: int) -> bool:
    is_alike = whole.ndim == part.ndim > 0 and whole.shape[1:] == part.shape[1:]
    return is_alike and len(whole) not in (len(part), count)


def _has_linear_gradient(
    runs: ProbeRuns, parts: tuple[slice, slice], tolerance: float
) -> bool:
    """Whether the parts' gradients add up to the whole's, at another scale as well.

    A micro-batch's gradient is larger than its part in the large batch's, which matters
    to code that clips it. Powers of two round nothing differently.
    """
    high, low = (2.0**4, 2.0**-4) if runs.is_narrow else (2.0**12, 2.0**-20)
    # Code that prepares the data may refuse a gradient, and is given none in training.
    for with_inputs in (True, False):
        with contextlib.suppress(PieceFailed):
            whole = runs.gradients(slice(None), high, with_inputs) / high
            summed = sum(runs.gradients(rows, low, with_inputs) for rows in parts) / low
            gap = np.linalg.norm(whole - summed)
            return not gap > tolerance * np.linalg.norm(whole)
    return True


def _agree(whole: ProbeResult, parts: list[ProbeResult], tolerance: float) -> bool:
    """Whether each result is that of every part, or the parts' results joined."""
    if any(part.outputs.key() != whole.outputs.key() for part in parts):
        return False
    for value, *in_parts in zip(whole.values, *(x.values for x in parts), strict=True):
        if any(
            x.shape[1:] != value.shape[1:] or x.ndim != value.ndim for x in in_parts
        ):
            return False
        if in_parts[0].shape != value.shape:
            in_parts = [np.concatenate(in_parts)]
        if not all(_is_close(value, x, tolerance) for x in in_parts):
            return False
    return True


def _poisoned(runs: ProbeRuns) -> Iterator[tuple[int, ProbeResult]]:
    """Spares the first sample and then the last. Any random index points elsewhere."""
    for row, slope in ((0, -1), (runs.count - 1, 1)):
        # Code that refuses a NaN has still passed the comparison.
        with contextlib.suppress(PieceFailed):
            yield row, runs.run(spared=row, slope=slope)


def _same_writes(one: ProbeResult, other: ProbeResult) -> bool:
    return one.writes.keys() == other.writes.keys() and all(
        np.array_equal(value, other.writes[key]) for key, value in one.writes.items()
    )


def _is_close(value: Any, other: Any, tolerance: float) -> bool:
    if value.shape != other.shape or value.dtype.kind not in "fc":
        return bool(np.array_equal(value, other))
    size = np.abs(value[np.isfinite(value)]).max(initial=0)
    return bool(np.allclose(value, other, 0, tolerance * size))


def _has_nan(value: Any) -> bool:
    return bool(np.asarray(value).dtype.kind in "fc" and np.isnan(value).any())
