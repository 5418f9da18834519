"""Completes a route that runs in micro-batches: its warnings, and its other fields."""

from collections.abc import Iterator
from typing import Literal

from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.analysis.facts import Facts
from gradient_accumulator._engine.route import Options, Route
from gradient_accumulator._engine.update import noise
from gradient_accumulator.normalization._layers import runs_exactly


def with_details(route: Route, facts: Facts, options: Options) -> Route:
    if facts.replicas > 1 and facts.needs_gradients and facts.unpooled_layers:
        raise ValueError(messages.unpooled_state(facts.unpooled_layers))
    return _with_fields(_with_warnings(route, facts), facts, options)


def _with_warnings(route: Route, facts: Facts) -> Route:
    """Adds what is known to make the route inexact."""
    dry_run = facts.dry_run
    # A window that isn't divided is exact in any case.
    if not (dry_run and facts.needs_gradients and facts.is_divided):
        return route
    has_window_loss = route.name != "sum"
    # Any other route finds out by itself whether the loss reads the padding.
    is_plain = not (has_window_loss or route.is_checked)
    return route._replace(
        warnings=tuple(known_causes(facts, has_window_loss)),
        counts_padding=is_plain and any(x.counts_padding for x in dry_run.calls.terms),
    )


def known_causes(facts: Facts, has_window_loss: bool) -> Iterator[str]:
    """What the dry run shows to be inexact in a divided window."""
    assert facts.dry_run is not None
    calls = facts.dry_run.micro_batch_calls(has_window_loss)
    for term in calls.terms:
        if term.is_known_to_couple and not (has_window_loss and facts.totals):
            yield messages.coupled_loss(term.loss)
    if facts.inexact_layers:
        yield messages.declared_inexact(facts.inexact_layers)
    if facts.has_own_step and facts.dry_run.layer_state:
        yield messages.changing_state(facts.dry_run.layer_state)


def _with_fields(route: Route, facts: Facts, options: Options) -> Route:
    """Adds how batch norm, the head, trimming, noise and jax's devices fare."""
    if (dry_run := facts.dry_run) is None:
        why = messages.own_step(facts.model, False) if facts.has_own_test else None
        return route._replace(why_no_trimming=why)
    batch_norm: Literal["levels", "sweeps"] | None = None
    why_sweeps, notes = None, route.notes
    calls = dry_run.micro_batch_calls(route.name != "sum")
    if runs_exactly(options.batch_norm_mode, facts.model, calls.pooled_layers):
        if facts.has_own_step and facts.is_divided:
            norms = calls.pooled_layers
            raise ValueError(messages.batch_norm_in_vouched_step(facts.model, norms))
        why_sweeps = _why_sweeps(facts, dry_run) if options.has_store else None
        batch_norm = "levels" if options.has_store and not why_sweeps else "sweeps"
    if facts.is_replayable is False and (batch_norm or route.name == "cache"):
        others = f" {messages.CHEAPER_NORMS}" if batch_norm else ""
        raise ValueError(messages.unreplayable() + others)
    # The devices part at the first window that is divided, and then stay apart.
    may_part = facts.is_divided or facts.runs_per_device is not None
    per_device = bool(facts.spans_devices and facts.needs_gradients and may_part)
    if per_device and (why := _why_devices_together(facts, options, dry_run)):
        per_device, notes = False, (*notes, messages.crossing_devices(why))
    chunks_head = (
        facts.may_chunk_head and not batch_norm and _takes_head(route, facts, options)
    )
    if chunks_head:
        notes = (*notes, messages.chunking(dry_run.width))
    elif facts.why_no_head:
        notes = (*notes, messages.whole_logits(facts.why_no_head))
    return route._replace(
        chunks_head=chunks_head,
        batch_norm=batch_norm,
        why_sweeps=why_sweeps,
        why_no_trimming=_why_no_trimming(facts, dry_run),
        why_no_noise_scale=_why_no_noise_scale(route, facts, dry_run, bool(batch_norm)),
        per_device=per_device,
        notes=notes,
    )


def _takes_head(route: Route, facts: Facts, options: Options) -> bool:
    """A step that some windows would cache has no chunked head for any."""
    if route.name != "sum":
        return route.name == "totals"
    is_sum = options.coupled_loss is False or not facts.may_couple
    return is_sum and not facts.has_totals_in_network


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
        return messages.own_step(facts.model, True)
    if facts.obstacle:
        return f"a layer {facts.obstacle.reason}"
    if dry_run.calls.pooled_layers:
        return f"batch norm ({messages.names(dry_run.calls.pooled_layers)}) is training"
    if dry_run.layer_state:
        return f"the step changes {dry_run.layer_state[0].path!r}"
    if not facts.is_loss_separable or dry_run.calls_before_loss.terms:
        return "the loss can't run apart from the network"
    return facts.why_untrimmable


def _why_no_noise_scale(
    route: Route, facts: Facts, dry_run: DryRun, is_exact_batch: bool
) -> str | None:
    if is_exact_batch:
        return (
            'batch norm couples the samples under "exact_batch", the default, as it '
            f'does not under "frozen", "group" or "batch". So {noise.COUPLED}'
        )
    is_known = any(term.is_known_to_couple for term in dry_run.calls.terms)
    is_shown = facts.loss_differs or (route.name, facts.check) == ("cache", "differs")
    if route.name == "totals":
        is_shown = not facts.has_linear_totals
    elif route.name == "cache" and facts.why_no_totals:
        is_shown = True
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
    norms = dry_run.calls.pooled_layers
    if norms and not runs_exactly(options.batch_norm_mode, facts.model, norms):
        return 'batch norm spans them, which "exact_batch" or "frozen" would not'
    is_known = any(term.is_known_to_couple for term in dry_run.calls.terms)
    if (facts.has_opaque_loss or is_known) and options.coupled_loss is False:
        return "the loss may compare their samples"
    if not facts.is_loss_separable:
        return "the loss can't run apart from the network"
    if facts.is_sharded:
        return "a weight is sharded"
    if facts.runs_per_device is False:
        return "the step fails on one device's share"
    return None
