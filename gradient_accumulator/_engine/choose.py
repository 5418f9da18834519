"""The one table that says how a window runs, and why.

There are four routes.

- **sum** runs the whole step on each micro-batch, and adds up the weighted gradients.
  It costs nothing extra, and is right only if the step is a sum over samples.
- **totals** does the same, with the window's sums in the place of the micro-batch's.
  It is right for any function of those, and takes at most one more forward pass.
- **cache** keeps the window's outputs, and takes the loss on all of them at once. That
  is gradient caching. It is right for any loss, and takes one more forward pass.
- **slice** runs the step once on the window, and only its networks in micro-batches.
  It is right for any step, and takes one more forward pass too.

Nothing here runs a model or has any state. The manual's page of routes has the table in
words.
"""

import contextlib

from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.facts import Facts
from gradient_accumulator._engine.analysis.verdicts import DRAWS
from gradient_accumulator._engine.details import with_details
from gradient_accumulator._engine.route import Options, Route
from gradient_accumulator._engine.update import noise
from gradient_accumulator.normalization._layers import runs_exactly

# Up to this many bytes, a window's outputs are small. A check of the loss on all of
# them takes about eight times as much, which is what compiling leaves behind.
BUDGET = 4 * 2**20

_VOUCHED = "`coupled_loss=False` has it summed"


def choose(facts: Facts, options: Options) -> Route:
    """Returns the window's route, or raises a `ValueError` that names a remedy."""
    if facts.has_processes and facts.is_stateless and not facts.is_traced:
        raise ValueError(messages.uncompiled_on_processes())
    if not facts.draws_elsewhere:
        return _by_table(facts, options)
    # Such draws are right in micro-batches, as long as no pass has to be repeated.
    with contextlib.suppress(ValueError):
        route = _by_table(facts, options)
        has_two_passes = route.name == "totals" and not facts.has_linear_totals
        if not (facts.needs_gradients and (route.repeats_passes or has_two_passes)):
            return route
    obstacle = facts.obstacle or DRAWS._replace(may_be_totals=False)
    return _by_table(facts._replace(obstacle=obstacle), options)


def _by_table(facts: Facts, options: Options) -> Route:
    why_slice = _why_slice(facts, options)
    if why_slice and facts.why_no_totals:
        why_slice += f", and the step {facts.why_no_totals}"
    if route := _by_totals(facts, options, why_slice):
        return with_details(route, facts, options)
    why_bags = _why_slice_bags(facts, options)
    if (why_slice or why_bags) and not _why_unsliceable(facts):
        why_slice = why_slice or str(why_bags)
        # TensorFlow's replicas sum their gradients, and torch's take the mean.
        is_summed = (
            facts.has_own_step and facts.replicas > 1 and not facts.has_processes
        )
        line = messages.own_step_on_replicas(facts.model, facts.replicas)
        if options.measures_noise:
            raise ValueError(noise.refusal_of_slicing(why_slice))
        return Route(
            "slice",
            why_slice,
            why_no_trimming=why_slice,
            is_compiled=not facts.needs_host,
            shows_inner_results=facts.has_inner_gradient,
            bag_norms=facts.bag_norms if why_bags else {},
            announcement=line if is_summed and facts.needs_gradients else None,
        )
    if why_slice:
        route = _instead_of_slicing(facts, options, why_slice)
    elif options.coupled_loss is False:
        route = _vouched_for(facts)
    else:
        route = _by_loss(facts, options)
    return with_details(route, facts, options)


def _why_slice(facts: Facts, options: Options) -> str | None:
    """What needs the whole window, and more of it than the outputs."""
    if options.coupled_loss is False and not facts.has_own_test:
        return None
    if facts.has_own_step or facts.has_own_test:
        return messages.own_step(facts.model, facts.has_own_step)
    if facts.obstacle:
        return f"a layer {facts.obstacle.reason}"
    dry_run = facts.dry_run
    if facts.has_opaque_loss and not (dry_run and dry_run.has_hidden_output):
        if facts.fails_dry_run:
            # It may be written for the large batch, as with `ops.eye(BATCH_SIZE)`.
            return f"{facts.loss} fails on a micro-batch"
        if facts.has_shared_output:
            return "an output has no row for each sample"
        if dry_run and dry_run.calls_network:
            return f"{facts.loss} calls a layer"
    if facts.fails_dry_run and facts.has_opaque_metrics:
        return "a metric fails on a micro-batch"
    return None


def _why_slice_bags(facts: Facts, options: Options) -> str | None:
    """Exact batch norm can cut a bag only if it has the window's bags all at once."""
    is_exact = runs_exactly(options.batch_norm_mode, facts.model, list(facts.bag_norms))
    may_slice = options.coupled_loss is not False and facts.needs_gradients
    return "batch norm gets the rows of bags" if is_exact and may_slice else None


def _why_unsliceable(facts: Facts) -> str | None:
    """What stands in the way of slicing, with its remedy."""
    # On replicas, a loss is that of one device, which only a layer or a step is not.
    is_by_share = facts.has_own_step or facts.has_own_test or facts.obstacle
    if facts.replicas > 1 and (facts.is_stateless or not is_by_share):
        return messages.on_several_devices(facts.is_stateless)
    if facts.size_error:
        return messages.only_one_size(facts.refused_samples, facts.size_error)
    return messages.unjoinable() if facts.can_join is False else None


def _by_totals(facts: Facts, options: Options, why_slice: str | None) -> Route | None:
    """Takes the code for a function of totals until its reading says otherwise."""
    is_ruled_out = (
        options.coupled_loss is False
        or facts.has_own_step
        or facts.has_own_test
        or facts.fails_dry_run
        or facts.why_no_totals
        or (facts.obstacle and not facts.obstacle.may_be_totals)
    )
    is_for_network = bool(facts.obstacle or not facts.is_loss_separable)
    is_for_network &= bool(why_slice)
    if is_ruled_out or not (is_for_network or facts.may_couple):
        return None
    # Joined outputs are padded as the large batch is, and show whether that is read.
    is_ambiguous = facts.counts_padding or (facts.reads_length and not why_slice)
    may_join = False
    if is_for_network and _why_unsliceable(facts):
        why = "the step can't be sliced"
    elif is_for_network and facts.replicas > 1:
        why = "slices would see only one replica's share"
    elif facts.is_divided is None and is_for_network:
        # The sizes decide, and the planner finds those for any route but slice.
        why = "the window's size is yet to be found"
    elif facts.may_chunk_head:
        why = "a micro-batch's outputs are large"
    elif not facts.is_divided:
        return None
    elif (facts.layer_bytes if is_for_network else facts.output_bytes) > BUDGET:
        why = "a window's outputs are large"
    elif not (why_slice or facts.is_loss_separable):
        why = f"{facts.loss} reads a tensor that the model doesn't return"
    elif facts.join_failure:
        why = "the window's outputs can't be joined"
    elif facts.is_uneven and options.may_sum and not is_ambiguous:
        why, may_join = "the window's batches differ in shape", not why_slice
    else:
        return None
    is_free = facts.has_linear_totals or not facts.needs_gradients
    notes = () if is_free else (messages.two_passes(facts.loss),)
    return Route("totals", why, falls_back=True, may_join=may_join, notes=notes)


def _instead_of_slicing(facts: Facts, options: Options, why_slice: str) -> Route:
    why_not = str(_why_unsliceable(facts))
    if facts.has_own_test:
        if options.coupled_loss is not False:
            raise ValueError(messages.unsliceable_test(why_not))
        return Route("sum", _VOUCHED)
    if facts.size_error and facts.has_stateful_rnn and not facts.has_own_step:
        # Its batches follow on from one another, and so have no large batch.
        route = _by_loss(facts._replace(size_error=None), options)
        return route._replace(notes=(*route.notes, messages.stateful_rnn()))
    is_for_loss = not (facts.has_own_step or facts.obstacle or facts.has_shared_output)
    if is_for_loss and facts.dry_run and not facts.size_error:
        return _cached(facts, why_slice)
    raise ValueError(messages.unsliceable(why_slice, why_not))


def _vouched_for(facts: Facts) -> Route:
    if facts.why_not_summable:
        raise ValueError(messages.not_summable(facts.model, facts.why_not_summable))
    return Route("sum", _VOUCHED)


def _by_loss(facts: Facts, options: Options) -> Route:
    """Chooses between sum and cache, for a step whose networks run in micro-batches."""
    dry_run, loss = facts.dry_run, facts.loss
    if dry_run is None:
        return Route("sum", "nothing is known against it")
    if options.coupled_loss is True:
        return _cached(facts, "`coupled_loss=True` asks")
    if facts.is_known_to_couple:
        return _cached(facts, f"{loss} couples the samples")
    if not facts.may_couple:
        return Route("sum", "nothing in the step is known to couple the samples")
    if facts.is_divided is False:
        return Route("sum", "the window is a single micro-batch")
    if facts.is_divided is None:
        return Route("sum", "the window's size is yet to be found")
    own_code = loss if facts.has_opaque_loss else "a metric"
    if facts.output_bytes > BUDGET or facts.join_failure or not facts.is_loss_separable:
        return _cached(facts, f"{own_code} is your own code")

    # A loss or a metric of the user's is taken for a sum until a check says otherwise.
    if facts.loss_differs:
        return Route("cache", f"{loss} is no sum over samples", falls_back=True)
    if facts.check == "differs":
        why = f"{loss} is no sum over samples"
        note = messages.caching(why, facts.output_bytes)
        return Route("cache", why, falls_back=True, notes=(note,))
    if facts.check == "inconclusive":
        why = f"the check of {loss} has shown nothing"
    elif not (facts.needs_gradients and dry_run.trainable):
        # Without gradients, the cache's one sweep is all that there is to do.
        why = f"{own_code} is your own code, and no gradient is needed"
    else:
        why = f"{own_code} is your own code"
        return Route("sum", why, is_checked=True, falls_back=True)
    return Route("cache", why, falls_back=True)


def _cached(facts: Facts, why: str) -> Route:
    """The last route that could be right, so that its errors are the user's."""
    assert facts.dry_run is not None
    if facts.dry_run.has_hidden_output and facts.is_divided:
        raise ValueError(messages.hidden_output(facts.model, facts.why_no_totals))
    if facts.dry_run.has_hidden_output:
        return Route("sum", "the window is a single micro-batch")
    if facts.size_error:
        why = messages.only_one_size(facts.refused_samples, facts.size_error)
        raise ValueError(messages.loss_for_one_size(facts.loss, why))
    if facts.why_no_totals:
        code = f"{facts.loss} or a metric" if facts.has_opaque_metrics else facts.loss
        why = f"{code} {facts.why_no_totals}"
    is_large = facts.output_bytes > BUDGET
    line = messages.caching(why, facts.output_bytes) if is_large else None
    # Where joining fails, the totals of a small window are still to be tried.
    may_total = facts.may_couple and not (facts.why_no_totals or facts.join_failure)
    return Route("cache", why, falls_back=may_total, announcement=line)
