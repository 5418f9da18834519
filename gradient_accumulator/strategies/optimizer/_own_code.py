"""Finds what the user's own loss or step keeps the optimizer strategy from promising.

An optimizer sees only gradients, so it can compare nothing. But it can tell whether
Keras reduces a value for each sample, and then the mean of the gradients is right.
"""

from typing import Any

import keras
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness, stock
from gradient_accumulator._engine.analysis.dry_run import DryRun, trace_step
from gradient_accumulator._engine.analysis.pieces import Piece
from gradient_accumulator._engine.analysis.probes import Probes
from gradient_accumulator._engine.analysis.verdicts import Traits, for_summing
from gradient_accumulator._engine.step.protocol import NotSummable
from gradient_accumulator._keras import call_with, compiled, frames, losses
from gradient_accumulator._keras.guards import KerasChanged
from gradient_accumulator._kernel import Tensor
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._step import ModelStep


def cause_in_own_code(model: keras.Model, running: frames.Caller) -> str | None:
    """The cause to warn of, if any. `running` is the model's `train_step`."""
    name = type(model).__name__
    if compiled.overrides(model, "train_step"):
        return _cause_in_step(model, running.last_argument())
    if compiled.overrides(model, "compute_loss"):
        return messages.unchecked_by_optimizer(f"the loss in `{name}.compute_loss`")
    own = [x for x in compiled.losses(model) if not stock.is_stock(x)]
    if any(map(stock.is_known_to_couple, compiled.losses(model))) or not own:
        return None
    is_reduced = any(type(x).__call__ is not keras.Loss.__call__ for x in own)
    if is_reduced or _mixes(model, running.get("y"), running.get("y_pred")):
        return messages.unchecked_by_optimizer(f"the loss {messages.names(own)}")
    return None


def _mixes(model: keras.Model, y: Any, y_pred: Any) -> bool:
    """Whether the losses give anything but a value for each sample, from that alone."""

    def values(pair: Any) -> list[Tensor]:
        term_values: list[Tensor] = []

        def note(term: losses.Term, value: Tensor) -> Tensor:
            term_values.append(term.values)
            return value

        hooks = [losses.on_term(note), losses.instead_of_mean(lambda *_: None)]
        call_with(hooks + harness.comparable(), compiled.loss(model), *pair)
        return term_values

    nothing = keras.layers.Identity(name="losses")
    piece = Piece.of(None, nothing, [nothing], values, (y, y_pred))
    verdict = piece and for_summing(Probes().of_piece(piece, 4))
    return not (isinstance(verdict, Traits) and all(verdict.is_row))


def _cause_in_step(model: keras.Model, batch: Any) -> str | None:
    try:
        dry_run = _dry_run(model, batch)
    except KerasChanged:
        raise
    except NotSummable:
        return messages.own_step_on_batches(model)
    except Exception:
        dry_run = None
    if dry_run and dry_run.layer_state:
        return messages.own_step_on_batches(model)
    terms = dry_run.calls.terms if dry_run else []
    if terms and not any(term.is_reduced for term in terms):
        return None
    what = f"the loss in `{type(model).__name__}.train_step`"
    return messages.unchecked_by_optimizer(what)


def _dry_run(model: keras.Model, batch: Any) -> DryRun:
    """Runs the step's code once more, from inside itself, and leaves no trace."""
    step = ModelStep(model, Settings(), True, True)
    # The caller is one replica already, and can't deal out work to the others.
    step.replicas = Replicas()
    # Keras's `fit` on jax has taken the values out of the variables.
    variables = step.function(None).state
    lost = [v for v in variables if backend.trainer.is_lost(v)]
    zeros = [ops.zeros(v.shape, v.dtype) for v in lost]
    restore = backend.trainer.set_gradients_aside(model)
    try:
        with harness.sandboxed(zip(lost, zeros, strict=True)):
            return trace_step(step, [batch])
    finally:
        restore()
