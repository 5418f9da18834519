"""The one table that says how a window runs, and why.

There are three routes.

- **sum** runs the whole step on each micro-batch, and adds up the weighted gradients.
  It costs nothing extra, and is right only if the step is a sum over samples.
- **cache** keeps the window's outputs, and takes the loss on all of them at once. That
  is gradient caching. It is right for any loss, and takes one more forward pass.
- **slice** runs the step once on the window, and only its networks in micro-batches.
  It is right for any step, and takes one more forward pass too.

Nothing here runs a model or has any state. No other part of the engine reads the option
`coupled_loss`. The manual's page of routes has the table in words.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.analysis.facts import Facts
from gradient_accumulator._engine.update import noise

# Where a sum is possible, no route keeps more than this many bytes of outputs.
BUDGET = 128 * 2**20


class Options(NamedTuple):
    """Those of the user's options that bear on the route."""

    coupled_loss: bool | Literal["auto"] = "auto"
    # Whether "exact_batch" applies to this step, and may store tensors between levels.
    exact_batch: bool = False
    has_store: bool = False
    measures_noise: bool = False

    @property
    def may_sum(self) -> bool:
        return self.coupled_loss is not True


class Route(NamedTuple):
    """How one window runs. Each reason completes a sentence after "as"."""

    name: Literal["sum", "cache", "slice"]
    reason: str
    # How a summed loss is checked: on all of the window's outputs, or on a few rows.
    check: Literal["loss", "spot"] | None = None
    # The most bytes of outputs that a slice or a spot check may keep.
    budget: float = math.inf
    # Which errors are taken to say that the route is wrong, and aren't raised.
    falls_back: Literal["never", "on padding", "on any error"] = "never"
    # How exact batch norm runs in a sum or a cache.
    batch_norm: Literal["levels", "sweeps"] | None = None
    why_sweeps: str | None = None
    why_no_trimming: str | None = None
    why_no_noise_scale: str | None = None
    # Whether each of jax's devices keeps a sum of its own until the window ends.
    per_device: bool = False
    is_compiled: bool = True
    # Whether batches of different lengths would make the loss inexact.
    counts_padding: bool = False
    # Whether a warning covers all that a trial could find.
    hushes_trial: bool = False
    # The causes of an inexact result, and a line about each choice that has a cost.
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def repeats_passes(self) -> bool:
        """Whether a micro-batch's forward pass runs more than once."""
        return self.name == "cache" or self.batch_norm is not None

    def __str__(self) -> str:
        checks = {"loss": ", checked on every window", "spot": ", spot-checked"}
        by_norm = {"levels": "level by level", "sweeps": "by sweeps"}
        line = f"{self.name}{checks.get(self.check or '', '')}, as {self.reason}"
        if self.batch_norm:
            line += f"; exact batch norm goes {by_norm[self.batch_norm]}"
        return line


def choose(facts: Facts, options: Options) -> Route:
    """Returns the window's route, or raises a `ValueError` that names a remedy."""
    _check_devices(facts, options)
    why_slice = _why_slice(facts, options)
    if why_slice and options.measures_noise:
        raise ValueError(noise.refusal_of_slicing(why_slice))
    why_sum = _why_sum_anyway(facts, options, why_slice)
    if why_slice and not why_sum:
        has_limit = options.may_sum and not facts.slices_keep_too_much
        return Route(
            "slice",
            why_slice,
            budget=BUDGET if has_limit else math.inf,
            why_no_trimming=why_slice,
            is_compiled=not facts.needs_host,
        )
    if facts.why_not_summable:
        raise ValueError(_refusal_to_sum(facts))
    route = _by_loss(facts, options, why_sum)
    return _with_details(_with_warnings(route, facts, options), facts, options)


def _check_devices(facts: Facts, options: Options) -> None:
    if facts.has_own_step and facts.replicas > 1 and options.coupled_loss is True:
        raise ValueError(messages.own_step_on_replicas(facts.model))
    if facts.has_own_step and facts.has_processes and options.coupled_loss is not False:
        raise ValueError(messages.own_step_on_processes(facts.model))
    if facts.has_processes and facts.is_stateless and not facts.is_traced:
        raise ValueError(messages.uncompiled_on_processes())


def _why_slice(facts: Facts, options: Options) -> str | None:
    """What needs the whole window, and more of it than the outputs."""
    is_vouched_for = options.coupled_loss is False and not facts.has_own_test
    if is_vouched_for or facts.replicas > 1:
        return None
    if facts.has_own_step or facts.has_own_test:
        return _own_step(facts)
    if facts.obstacle:
        return f"a layer {facts.obstacle.reason}"
    dry_run = facts.dry_run
    if facts.has_opaque_loss and not (dry_run and dry_run.has_hidden_output):
        if facts.fails_dry_run:
            # It may be written for the large batch, as with `ops.eye(BATCH_SIZE)`.
            return f"{facts.loss} fails on a micro-batch"
        if dry_run and dry_run.calls_network:
            return f"{facts.loss} calls a layer"
        if facts.has_shared_output:
            return "an output has no row for each sample"
    if facts.has_backbone and dry_run and options.may_sum and options.has_store:
        return f"`{type(facts.model).__name__}` holds a graph with batch norm"
    return None


def _own_step(facts: Facts) -> str:
    method = "train_step" if facts.has_own_step else "test_step"
    return f"`{type(facts.model).__name__}` has its own `{method}`"


def _why_sum_anyway(
    facts: Facts, options: Options, why_slice: str | None
) -> str | None:
    """What stands in the way of slicing a step that would need it."""
    if not why_slice:
        if not (facts.has_own_step or facts.obstacle or not facts.is_loss_separable):
            return None
        if facts.replicas > 1:
            return "a step can't be sliced on several devices"
        return _VOUCHED if options.coupled_loss is False else None
    if facts.size_error:
        return "the code takes only one size of batch"
    if facts.can_join is False:
        return "the window's batches can't be joined"
    if facts.slices_keep_too_much and _can_sum(facts):
        return f"slicing would keep over {BUDGET // 2**20} MB of outputs"
    return None


_VOUCHED = "`coupled_loss=False` has it summed"


def _can_sum(facts: Facts) -> bool:
    # Summing would move a hand-written average or queue at each micro-batch.
    moves_state = facts.has_own_step and facts.dry_run and facts.dry_run.layer_state
    return not (facts.fails_dry_run or moves_state)


def _refusal_to_sum(facts: Facts) -> str:
    if facts.size_error:
        advice = messages.one_batch(facts.model, facts.refused_samples)
        return f"{advice} The error was: {facts.size_error}"
    if facts.can_join is False:
        remedy = messages.unjoinable(facts.model)
    elif facts.replicas > 1:
        remedy = "On several devices, a step is summed. Train on one device."
    else:
        remedy = "With `coupled_loss=False`, a step is summed. Leave that option out."
    return messages.not_summable(facts.model, str(facts.why_not_summable), remedy)


def _by_loss(facts: Facts, options: Options, why_sum: str | None) -> Route:
    """Chooses between sum and cache, for a step whose networks run in micro-batches."""
    dry_run, loss = facts.dry_run, facts.loss
    if dry_run is None or facts.has_own_step:
        return Route("sum", why_sum or "nothing is known against it")

    is_auto = options.coupled_loss == "auto"
    couples = any(term.is_known_to_couple for term in dry_run.terms_in_loss)
    if options.coupled_loss is True or (is_auto and couples):
        if dry_run.has_hidden_output:
            raise ValueError(messages.hidden_output(facts.model))
        why = f"{loss} couples the samples" if is_auto else "`coupled_loss=True` asks"
        return Route("cache", why)

    if not facts.is_checkable:
        why = "nothing in the step is known to couple the samples"
        return Route("sum", why_sum or (why if is_auto else _VOUCHED))
    if facts.is_divided is False:
        return Route("sum", "the window is a single micro-batch")
    if facts.join_failure in ("padding", "error"):
        return Route("sum", f"{loss} can't be taken on a window's joined outputs")
    if not is_auto or facts.join_failure or facts.output_bytes > BUDGET:
        return _spot_checked(facts, dry_run, is_auto)

    # A loss or a metric of the user's is taken for a sum until a check says otherwise.
    own_code = loss if facts.has_opaque_loss else "a metric"
    if facts.loss_differs:
        return Route("cache", f"{loss} is no sum over samples", falls_back="on padding")
    if facts.check == "differs":
        why = f"{loss} is no sum over samples"
        note = messages.caching(why, facts.output_bytes)
        return Route("cache", why, falls_back="on any error", notes=(note,))
    if facts.check == "inconclusive":
        why = f"the check of {loss} has shown nothing"
    elif not (facts.needs_gradients and dry_run.trainable):
        # Without gradients, the cache's one sweep is all that there is to do.
        why = f"{own_code} is your own code, and no gradient is needed"
    else:
        why = f"{own_code} is your own code"
        return Route("sum", why, check="loss", falls_back="on any error")
    return Route("cache", why, falls_back="on any error")


def _spot_checked(facts: Facts, dry_run: DryRun, is_auto: bool) -> Route:
    """For a loss or metric of the user's, whose outputs aren't all kept."""
    why = "a window's outputs are too many to keep" if is_auto else _VOUCHED
    route = Route("sum", why)
    if facts.loss_differs:
        route = route._replace(warnings=(messages.summed_loss(facts.loss, why),))
    elif is_auto and facts.has_opaque_loss and not facts.join_failure:
        route = route._replace(notes=(messages.spot_checking(facts.loss, BUDGET),))
    # Only training has anyone to warn. A loss that moves some state can't be run again
    # on what was kept, as that state has moved on by then.
    if not facts.needs_gradients or dry_run.loss_has_state:
        return route
    budget = facts.unjoinable_bytes // 2 if facts.join_failure else BUDGET
    return route._replace(check="spot", budget=budget)


def _with_warnings(route: Route, facts: Facts, options: Options) -> Route:
    """Adds what is known to make a sum or a cache inexact."""
    warnings = (*_instead_of_slicing(facts), *route.warnings)
    notes = route.notes
    if facts.slices_keep_too_much and _can_sum(facts):
        notes = (messages.summing_beyond_budget(BUDGET), *notes)
    dry_run, counts_padding = facts.dry_run, False
    # A window that isn't divided is exact in any case.
    if dry_run and facts.needs_gradients and facts.is_divided:
        is_cached = route.name == "cache"
        warnings += tuple(known_causes(facts, options, is_cached))
        # A joined loss finds out by its gradient whether it reads the padding. A step
        # that would be sliced has been told that its batches can't be joined.
        is_joined = is_cached or route.check == "loss"
        is_told = facts.has_own_step and _why_slice(facts, options)
        if not (is_joined or is_told):
            counts_padding = any(term.counts_padding for term in dry_run.calls.terms)
    return route._replace(
        warnings=warnings,
        notes=notes,
        counts_padding=counts_padding,
        hushes_trial=facts.join_failure == "padding",
    )


def _instead_of_slicing(facts: Facts) -> Iterator[str]:
    """The causes that summing brings, where slicing would have been exact."""
    model, obstacle = facts.model, facts.obstacle
    if facts.size_error:
        yield messages.fixed_batch_size(model, facts.size_error)
    elif facts.can_join is False and (facts.has_own_step or facts.has_own_test):
        yield messages.unjoinable(model)
    if obstacle and obstacle.mixes:
        yield messages.mixing_layer(model)
    elif obstacle and obstacle.is_inexact:
        yield messages.summed_obstacle(model, obstacle.reason)
    if facts.join_failure == "padding":
        yield messages.reads_padding()


def known_causes(facts: Facts, options: Options, is_cached: bool) -> Iterator[str]:
    """What the dry run shows to be inexact in a divided window."""
    assert facts.dry_run is not None
    calls = facts.dry_run.micro_batch_calls(is_cached)
    for term in calls.terms:
        if term.is_known_to_couple:
            yield messages.coupled_loss(term.loss)
    if calls.norm_layers and not options.exact_batch:
        yield messages.batch_norm(calls.norm_layers)
    if facts.inexact_layers:
        yield messages.declared_inexact(facts.inexact_layers)
    if facts.replicas > 1 and facts.unpooled_layers:
        yield messages.unpooled_state(facts.unpooled_layers)
    # A hand-written average starts out equal to its model, so a trial sees no change.
    if facts.has_own_step and facts.dry_run.layer_state:
        yield messages.changing_state(facts.dry_run.layer_state)


def _with_details(route: Route, facts: Facts, options: Options) -> Route:
    """Adds how batch norm, trimming, the noise scale and jax's devices fare."""
    if (dry_run := facts.dry_run) is None:
        why = _own_step(facts) if facts.has_own_test else None
        return route._replace(why_no_trimming=why)
    batch_norm: Literal["levels", "sweeps"] | None = None
    why_sweeps, warnings, notes = None, route.warnings, route.notes
    calls = dry_run.micro_batch_calls(route.name == "cache")
    if options.exact_batch and calls.pooled_layers:
        why_sweeps = _why_sweeps(facts, dry_run) if options.has_store else None
        batch_norm = "levels" if options.has_store and not why_sweeps else "sweeps"
    if facts.is_replayable is False and (batch_norm or route.name == "cache"):
        warnings += (messages.unreplayable(),)
    # The devices part at the first window that is divided, and then stay apart.
    may_part = facts.is_divided or facts.runs_per_device is not None
    per_device = bool(facts.spans_devices and facts.needs_gradients and may_part)
    if per_device and (why := _why_devices_together(facts, options, dry_run)):
        per_device, notes = False, (*notes, messages.crossing_devices(why))
    return route._replace(
        batch_norm=batch_norm,
        why_sweeps=why_sweeps,
        why_no_trimming=_why_no_trimming(facts, dry_run),
        why_no_noise_scale=_why_no_noise_scale(route, facts, dry_run, bool(batch_norm)),
        per_device=per_device,
        warnings=warnings,
        notes=notes,
    )


def _why_sweeps(facts: Facts, dry_run: DryRun) -> str | None:
    """Why exact batch norm can't go level by level."""
    before_loss = dry_run.calls_before_loss
    if len(dry_run.calls.pooled_layers) > len(before_loss.pooled_layers):
        return "the loss calls batch norm"
    if dry_run.has_hidden_output:
        return "the loss reads a tensor that the model doesn't return"
    if before_loss.terms:
        return "a layer calls a loss of Keras's"
    if not facts.has_room_for_levels:
        return "there is no room to store a level"
    return facts.why_unreadable


def _why_no_trimming(facts: Facts, dry_run: DryRun) -> str | None:
    if facts.has_own_step:
        return _own_step(facts)
    if facts.obstacle:
        return f"a layer {facts.obstacle.reason}"
    if dry_run.calls.norm_layers:
        return f"batch norm ({messages.names(dry_run.calls.norm_layers)}) is training"
    if dry_run.layer_state:
        return f"the step changes {dry_run.layer_state[0].path!r}"
    if not facts.is_loss_separable or dry_run.calls_before_loss.terms:
        return "the loss can't run apart from the network"
    return facts.why_untrimmable


def _why_no_noise_scale(
    route: Route, facts: Facts, dry_run: DryRun, is_exact_batch: bool
) -> str | None:
    if is_exact_batch:
        return f'"exact_batch" couples the samples, so {noise.COUPLED}'
    is_known = any(term.is_known_to_couple for term in dry_run.calls.terms)
    is_shown = facts.loss_differs or (route.name, facts.check) == ("cache", "differs")
    if is_known or is_shown:
        return f"{facts.loss} couples the samples, so {noise.COUPLED}"
    return None


def _why_devices_together(
    facts: Facts, options: Options, dry_run: DryRun
) -> str | None:
    """What would come out differently if each device saw only its own samples."""
    if not facts.is_traced:
        return "the step isn't compiled"
    if facts.has_own_step:
        return "the model has its own `train_step`"
    if facts.obstacle:
        return f"a layer {facts.obstacle.reason}"
    if dry_run.layer_state:
        return "a layer has state"
    if dry_run.calls.norm_layers and not options.exact_batch:
        return 'batch norm spans them, which "exact_batch" or "frozen" would not'
    is_known = any(term.is_known_to_couple for term in dry_run.calls.terms)
    is_unchecked = options.coupled_loss is False or not facts.is_loss_separable
    if (facts.has_opaque_loss or is_known) and is_unchecked:
        return "the loss may compare their samples"
    if facts.is_sharded:
        return "a weight is sharded"
    if facts.runs_per_device is False:
        return "the step fails on one device's share"
    return None
