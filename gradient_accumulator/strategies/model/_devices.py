"""Decides how a step runs on several devices, or why it can't."""

import copy
from collections.abc import Callable
from typing import Any

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis.dry_run import DryRun, dry_run
from gradient_accumulator._engine.window import Window, example
from gradient_accumulator.strategies.model._step import ModelStep


def check_is_supported(step: ModelStep) -> None:
    replicas, name = step.replicas, type(step.model).__name__
    if step.has_own_step and step.coupled_loss is True and replicas.total > 1:
        raise ValueError(
            f"`coupled_loss=True` runs `{name}.train_step` once on the whole window, "
            "which can't be done on several replicas. Train on one device, or move the "
            "loss to `compute_loss` and drop `train_step`."
        )
    if not replicas.are_independent:
        return
    if step.has_own_step and step.coupled_loss is not False:
        raise ValueError(
            f"`{name}.train_step` must run once on the whole window to be exact, which "
            "can't be done on several processes. Move the loss to `compute_loss` and "
            "drop `train_step`. If the step makes one update from a mean over samples, "
            "you can pass `coupled_loss=False` instead."
        )
    if backend.trainer.is_stateless and not backend.compiling.is_traced(step.mode):
        raise ValueError(
            "On several processes of jax, the model strategy must compile the step. "
            "Pass `jit_compile=True` to `compile`, and leave out `run_eagerly`."
        )


def first_round(step: ModelStep, batches: list[Any], size: int | None) -> list[Any]:
    """A micro-batch for each local replica, for a dry run."""
    replicas = step.replicas
    if replicas.are_independent:
        return [example(batches, size, replicas)] * replicas.local
    return Window(batches, size, replicas).micro_batches[: replicas.local]


def on_each_device(
    step: ModelStep,
    found: DryRun,
    batches: list[Any],
    size: int | None,
    tell: Callable[[str], None],
) -> ModelStep | None:
    """The step with a replica on each device, if that is new and changes no result.

    One replica that spans jax's devices sums its gradient over them at once. Several
    replicas can each keep a sum until the window ends.
    """
    apart = copy.copy(step)
    apart.replicas = step.replicas.apart()
    if apart.replicas.total == step.replicas.total:
        return None
    if not (why := _obstacle(step, found)):
        try:
            dry_run(apart, first_round(apart, batches, size))
            return apart
        except Exception:
            # It has run on all devices together, so it needs their shape or their mesh.
            why = "the step fails on one device's share"
    tell(f"Gradients cross the devices after each micro-batch, as {why}.")
    return None


def _obstacle(step: ModelStep, found: DryRun) -> str | None:
    """What would come out differently if each device saw only its own samples."""
    terms = found.calls.terms
    is_doubtful = found.has_opaque_loss or any(x.is_known_to_couple for x in terms)
    is_unchecked = step.coupled_loss is False or not found.is_loss_apart
    is_spanned = found.calls.norm_layers and step.batch_norm_mode != "exact_batch"
    obstacles = {
        "the step isn't compiled": not backend.compiling.is_traced(step.mode),
        "the model has its own `train_step`": step.has_own_step,
        f"a layer {found.obstacle}": found.obstacle,
        "a layer has state": found.layer_state,
        'batch norm spans them, which "exact_batch" or "frozen" would not': is_spanned,
        "the loss may compare their samples": is_doubtful and is_unchecked,
        "a weight is sharded": step.replicas.is_any_cut(step.function(None).state),
    }
    return next(filter(obstacles.get, obstacles), None)
