"""What a probe may find out about a piece of the model."""

from typing import NamedTuple

import keras

from gradient_accumulator._backends.slices import DRAWS_ELSEWHERE
from gradient_accumulator._kernel import Variable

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
    # Whether it draws numbers that a second pass can't draw again.
    draws_elsewhere: bool
    # Whether it may make one of its results from another.
    has_inner_result: bool
    # Whether each call raises an integer among its layers' attributes.
    has_counters: bool


class Obstacle(NamedTuple):
    """Why a piece must see the whole window. The reason completes "it ..."."""

    reason: str
    # Whether the probe came to no answer, so that the piece may well be sliceable.
    is_unproven: bool = False
    # Whether a trace shows all that it does, so that it may be a function of totals.
    may_be_totals: bool = False


Verdict = Traits | Obstacle

MIXES = Obstacle("mixes samples")
DRAWS = Obstacle(DRAWS_ELSEWHERE, may_be_totals=True)
INNER_RESULT = Obstacle("makes one of its results from another", is_unproven=True)
SEVERAL_ROWS = Obstacle("gives several rows for each sample", may_be_totals=True)


def for_slicing(verdict: Verdict) -> Verdict:
    """Each slice runs a second time, for its gradient."""
    return DRAWS if isinstance(verdict, Traits) and verdict.draws_elsewhere else verdict


def for_summing(verdict: Verdict) -> Verdict:
    """Slices can share one write of some state, but a sum would make one for each."""
    if isinstance(verdict, Obstacle) or not verdict.has_state:
        return verdict
    # A write to a weight, as in spectral norm, comes before its gradient.
    is_plain = not any(variable.trainable for variable in verdict.written)
    return Obstacle("moves its state at each call", may_be_totals=is_plain)
