"""Reads a step's totals, and confirms the reading by numbers."""

import functools
from typing import Any

import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends.traces import Spec, Untraceable
from gradient_accumulator._engine import messages, out_of_memory
from gradient_accumulator._engine.analysis import harness, traced
from gradient_accumulator._engine.analysis.facts import Facts, Totals
from gradient_accumulator._engine.analysis.made_up import (
    of_other_length,
    resized,
    shortened,
)
from gradient_accumulator._engine.analysis.queries import reads_length
from gradient_accumulator._engine.analysis.reading import NETWORK, Reading
from gradient_accumulator._engine.analysis.sketch import on_host
from gradient_accumulator._engine.batch import join, numbers_in, size_of
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.summing.cache import CacheObjective
from gradient_accumulator._engine.totals.objective import predicted
from gradient_accumulator._engine.totals.program import Program
from gradient_accumulator._engine.totals.rewiring import Rewired, bounds
from gradient_accumulator._keras import Sandbox, call_with, losses
from gradient_accumulator._kernel import Tensor

# Made-up samples of up to this many numbers cost no memory to speak of.
_FEW = 2**22


def with_totals(facts: Facts, step: Step, batches: list[Any], most: int) -> Facts:
    """Takes a micro-batch for each local replica, and the samples in the window."""
    totals, why = None, None
    try:
        with step.replicas.scope():
            totals = _find(facts, step, batches, most)
    except Exception as error:
        if harness.is_final(error):
            raise
        why = messages.why_untraceable(error)
    why = next(filter(None, step.replicas.exchange("the totals", why)), None)
    if why and step.head:
        return facts._replace(totals=None, why_no_head=why)
    return facts._replace(totals=None if why else totals, why_no_totals=why)


def with_length(facts: Facts, step: Step) -> Facts:
    """Finds out whether more padding would change the loss, by its shape alone."""
    assert facts.dry_run is not None
    assert facts.totals is not None
    program = Program(CacheObjective(step, facts.dry_run), facts.totals.has_network)
    leaves, structure = optree.tree_flatten(facts.totals.specs)
    specs = map(structure.unflatten, (leaves, of_other_length(leaves)))
    try:
        with step.replicas.scope():
            first, second = map(program.trace, specs)
        is_read = reads_length(first.trace, second.trace, first.results.scalar)
    except Exception as error:
        if harness.is_fatal(error):
            raise
        # Some of its sizes are fixed. The totals of the data may still show a count.
        is_read = False
    return facts._replace(reads_length=step.replicas.anywhere(is_read))


def _find(facts: Facts, step: Step, batches: list[Any], most: int) -> Totals:
    assert facts.dry_run is not None
    objective, batch = CacheObjective(step, facts.dry_run), batches[0]
    program = Program(objective, facts.has_totals_in_network)

    def outline() -> Any:
        return harness.trace(
            step, lambda batch, _: traced.specs_of(predicted(objective, batch)), batches
        )

    specs, samples = traced.specs_of(program.inputs(batch, outline)), size_of(batch)
    totals = program.read(specs, samples, most)
    with out_of_memory.explaining(out_of_memory.confirming_totals()):
        _confirm(program, totals.reading, specs, samples)
    return totals


def _confirm(program: Program, reading: Reading, specs: Any, samples: int) -> None:
    """Tries short samples, and real sizes only if the reading leaves a doubt."""
    leaves, structure = optree.tree_flatten(specs)
    # For a single sample, a framework may take other operations.
    short, rows = shortened(leaves), max(2, reading.unit)
    elements = sum(numbers_in(resized(x, samples, 2 * rows).shape) for x in short)
    is_cheap = elements <= max(_FEW, sum(numbers_in(x.shape) for x in leaves))
    tries = [(short, rows)] * is_cheap + [(leaves, reading.unit)] * reading.moves_rows
    for number, (shapes, size) in enumerate(tries, 1):
        try:
            is_same = _adds_up(program, structure.unflatten(shapes), samples, size)
        except Exception as error:
            # Only short samples may be refused for what they are.
            is_last = reading.moves_rows and number == len(tries)
            if is_last or shapes == leaves or harness.is_fatal(error):
                raise
            continue
        if not is_same:
            raise Untraceable("depends on where a sample stands in its batch")
        return


def _adds_up(program: Program, specs: Any, samples: int, size: int) -> bool:
    """Whether two parts of this `size` give what they do as one batch."""
    reading = call_with(harness.comparable(), program.read, specs, samples, 0).reading
    compare = functools.partial(_both_ways, program, reading)
    run = harness.compiled(program.step, compare, is_compared=True)
    tolerance = 5e-2 if program.objective.is_narrow else 1e-4
    generator = np.random.default_rng(0)

    def agree(low: float, high: float) -> bool:
        made = functools.partial(_made_up, generator, low, high, samples, size)
        parts = [optree.tree_map(made, specs) for _ in range(2)]
        # What has no rows is the same for all samples.
        parts[1] = optree.tree_map(lambda a, b: b if len(b.shape) else a, *parts)
        by_total, by_result = optree.tree_map(on_host, run(parts))
        if not all(np.isfinite(plain).all() for _, plain, _ in by_total):
            raise Untraceable("gives NaN for made-up samples")
        with np.errstate(invalid="ignore"):
            return all(
                np.all(abs(ours - plain) <= tolerance * scale, where=np.isfinite(plain))
                for ours, plain, scale in by_total + by_result
            )

    if not agree(0.1, 0.9):
        return False
    try:
        # Large values of either sign reach the other side of a margin, or of a clip.
        return agree(-30, 30)
    except Exception as error:
        if harness.is_fatal(error):
            raise
        # A loss of probabilities needn't take them.
        return True


def _made_up(
    generator: Any, low: float, high: float, samples: int, size: int, spec: Spec
) -> Tensor:
    """Zeros and ones suit labels and masks, of which each sample has its own share."""
    shape = resized(spec, samples, size).shape
    values = generator.random(shape, "float32")
    if spec.is_float:
        return ops.cast(np.asarray(low + (high - low) * values), spec.dtype)
    shares = generator.uniform(0.3, 0.9, [*shape[:1], *[1] * len(shape[1:])])
    is_set = np.array(values < shares)
    is_set.flat[0] = True
    return ops.cast(is_set, spec.dtype)


def _both_ways(program: Program, reading: Reading, parts: list[Any]) -> list[Any]:
    """Each total and result from the parts and from the whole, with its magnitude."""
    dtype, whole = program.objective.dtype, join(parts)
    batches, starts = [*parts, whole], bounds(reading)
    rewired = [
        Rewired(program.trace(traced.specs_of(x)), reading, dtype) for x in batches
    ]
    totals = expected = magnitudes = ops.zeros((starts[-1],), dtype)
    for level in (*reading.data_levels, NETWORK):
        pairs = zip(rewired, batches, strict=True)
        added: list[Any]
        *added, at_once = (x.run((), batch, totals, [level])[1] for x, batch in pairs)
        if at_once is not None:
            totals, expected = totals + sum(added), expected + at_once
            magnitudes += sum(map(ops.abs, added))
    spans = map(slice, starts, starts[1:])
    by_total = [(totals[x], expected[x], ops.max(magnitudes[x])) for x in spans]
    first = rewired[0].traced
    wanted = first.results.loss, first.results.logs, [key for _, key in first.state]
    ours = optree.tree_leaves(rewired[0].run(wanted, (), totals)[0])
    with Sandbox() as sandbox:
        results = program(whole)
        state = [sandbox.get_current_value(variable) for variable, _ in first.state]
    by_result = []
    for pair in zip(
        ours, optree.tree_leaves((results.loss, results.logs, state)), strict=True
    ):
        value, plain = (ops.cast(x, dtype) for x in pair)
        # A difference of totals may be near zero, and still round as they do.
        by_result.append((value, plain, ops.max(ops.abs(plain)) + 1))
    return [by_total, by_result]


def with_summed_add_losses(facts: Facts, step: Step, batch: Any) -> Facts:
    """Finds the calls of `add_loss` that take a plain sum. The others count as means.

    This is for a step whose user vouches that it is one or the other.
    """
    assert facts.dry_run is not None
    objective = CacheObjective(step, facts.dry_run)

    def added(batch: Any) -> list[Tensor]:
        values: list[Tensor] = []

        def note(_: Any, value: Tensor) -> Tensor:
            values.append(ops.sum(value) if len(value.shape) else value)
            return value

        # A Keras loss is weighted where it is reduced, which leaves a mean.
        as_mean = losses.on_term(lambda _, value: value / size_of(batch))
        hooks = [losses.on_add_loss(note), as_mean, *harness.comparable()]
        call_with(hooks, step.predict, batch)
        return values

    def is_sum(key: int) -> bool:
        try:
            reading = twins.read(key)
        except Untraceable:
            return False
        parts = {(total.part, total.level) for total in reading.totals}
        return reading.is_linear and parts == {("sum", NETWORK)}

    try:
        make = functools.partial(traced.trace, added, variables=objective.state)
        with step.replicas.scope():
            twins = traced.Twins.of(make, traced.specs_of(batch), size_of(batch))
    except Exception as error:
        if harness.is_fatal(error):
            raise
        return facts._replace(summed_add_losses=())
    are_sums = tuple(map(is_sum, twins.first.results))
    return facts._replace(summed_add_losses=are_sums)
