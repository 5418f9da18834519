"""Finds out by trying whether a piece of the model treats each sample alone.

A few made-up samples go through it together and then in two parts, which must give
the same. Then all samples but one are made NaN, which must not change that one. A NaN
gets through a gate that is still zero and through a signal too weak to measure, so the
answer holds for the weights that training will bring, too.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.analysis.observation import (
    Observation,
    PieceFailed,
    verdict_of,
)
from gradient_accumulator._engine.analysis.pieces import Piece
from gradient_accumulator._engine.analysis.probe_runs import (
    Poison,
    ProbeRuns,
)
from gradient_accumulator._engine.analysis.verdicts import (
    DRAWS,
    MIXES,
    SEVERAL_ROWS,
    Obstacle,
    Traits,
    Verdict,
)
from gradient_accumulator._keras import attributes
from gradient_accumulator._keras.attributes import Counters


def judge_by_numbers(
    piece: Piece, specs: Sequence[Spec], count: int, may_hide_gradient: bool
) -> Verdict:
    """Takes a gradient only if a custom one is seen, or `may_hide_gradient`."""
    with harness.restoring(piece.inside()) as changed:
        runs = ProbeRuns(piece, count, specs, records=may_hide_gradient)
        verdict = _compare(runs, may_hide_gradient)
    if changed and (isinstance(verdict, Traits) or verdict.may_be_totals):
        return Obstacle("keeps state outside Keras's variables")
    return verdict


def _compare(runs: ProbeRuns, may_hide_gradient: bool) -> Verdict:
    first, second = slice(runs.count // 2), slice(runs.count // 2, None)
    whole, parts = runs.run(), [runs.run(first), runs.run(second)]
    if any(map(_has_nan, whole.values)):
        return Obstacle("gives NaN for made-up samples", is_unproven=True)
    pairs = zip(whole.values, parts[0].values, strict=False)
    # Such rows may be stacked in any way, so they can't be compared with the parts'.
    if any(_has_several_rows(x, part, runs.count) for x, part in pairs):
        return SEVERAL_ROWS
    tolerance = runs.tolerance
    if _reads_counters(runs, whole, whole.counters & parts[0].counters):
        return Obstacle("counts its calls in an attribute")
    if not agree(whole, parts, tolerance):
        repeats = agree(whole, [runs.run()], tolerance)
        return MIXES if repeats else DRAWS
    pairs = zip(whole.values, parts[0].values, strict=True)
    is_row = [x.shape != part.shape for x, part in pairs]
    poisoned = dict(_poisoned(runs))
    for row, run in poisoned.items():
        spared = (x[row] if r else x for x, r in zip(run.values, is_row, strict=False))
        if any(map(_has_nan, spared)):
            return MIXES
    # A NaN passes no threshold, such as one on the batch's largest value.
    poisons = Poison(0), Poison(runs.count - 1), Poison(0, factor=2.0**10)
    if not all(_is_unmoved(runs, whole, poison, is_row) for poison in poisons):
        return MIXES
    # Rounding tips kinks such as ReLU's, which moves a deep network's gradient by some
    # percent. So where no custom gradient was seen, only a gross difference counts.
    limit = tolerance if runs.has_custom_gradient else 0.1
    may_be_custom = runs.has_custom_gradient or may_hide_gradient
    if may_be_custom and not _has_linear_gradient(runs, (first, second), limit):
        return Obstacle("has a custom gradient that isn't linear")
    whole = whole._replace(adds_loss=runs.adds_loss)
    floats = sum(x.dtype.kind == "f" for x in whole.values)
    verdict = verdict_of(whole, parts[0], runs.draws_elsewhere, floats > 1)
    if isinstance(verdict, Obstacle):
        return verdict
    if not all(_same_writes(whole, run) for run in (*parts, *poisoned.values())):
        return Obstacle("moves its state by its samples", may_be_totals=True)
    if not parts[0].keeps_same(parts[1]):
        return Obstacle("keeps a tensor for later", may_be_totals=True)
    if runs.has_other_sources(first):
        return Obstacle("trains something other than Keras's variables")
    return MIXES if _mixes_once_switched(runs, (first, second)) else verdict


def _reads_counters(runs: ProbeRuns, whole: Observation, counters: Counters) -> bool:
    """Micro-batches would advance a count of steps several times for each update."""
    for value in (0, 2**14) if counters else ():
        with contextlib.suppress(PieceFailed), attributes.set_to(value, counters):
            if not agree(whole, [runs.run()], runs.tolerance):
                return True
    return False


def _mixes_once_switched(runs: ProbeRuns, parts: tuple[slice, slice]) -> bool:
    """A flag or a count of steps may choose a branch that is not yet taken."""
    for value in (0, 1, 2**14) if runs.switches else ():
        # The code may refuse such a value, which it then never gets in training.
        with contextlib.suppress(PieceFailed), runs.switched(value):
            whole, in_parts = runs.run(), list(map(runs.run, parts))
            is_finite = not any(map(_has_nan, whole.values))
            if is_finite and not agree(whole, in_parts, runs.tolerance):
                return True
    return False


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


def agree(whole: Observation, parts: list[Observation], tolerance: float) -> bool:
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


def _poisoned(runs: ProbeRuns) -> Iterator[tuple[int, Observation]]:
    """Spares the first sample and then the last. Any random index points elsewhere."""
    for row, slope in ((0, -1), (runs.count - 1, 1)):
        # Code that refuses a NaN has still passed the comparison.
        with contextlib.suppress(PieceFailed):
            yield row, runs.run(poison=Poison(row, slope))


def _is_unmoved(
    runs: ProbeRuns, whole: Observation, poison: Poison, is_row: list[bool]
) -> bool:
    """Whether one sample's results stay as they were when the others are poisoned.

    No NaN gets through a comparison or an integer, but it changes what those give.
    """
    row = poison.spared
    # Code may refuse the other integers, as an embedding with few rows does.
    for changes_integers in (True, False):
        with contextlib.suppress(PieceFailed):
            run = runs.run(poison=poison._replace(changes_integers=changes_integers))
            return all(
                _is_close(*((x[row], y[row]) if r else (x, y)), runs.tolerance)
                for x, y, r in zip(whole.values, run.values, is_row, strict=False)
            )
    return True


def _same_writes(one: Observation, other: Observation) -> bool:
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
