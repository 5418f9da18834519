"""Runs the step's Python code once, to find what the step is made of."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine import causes
from gradient_accumulator._engine.forward_pass import ForwardPass
from gradient_accumulator._engine.step import Step
from gradient_accumulator._engine.window import size_of
from gradient_accumulator._keras import Sandbox, call_with, graph, losses
from gradient_accumulator._kernel import Logs, Variable


class TermKind(NamedTuple):
    """What is known of one call of a Keras loss."""

    loss: keras.Loss
    is_sum: bool
    is_weighted: bool
    # Whether its denominator is the samples times a number that their shape fixes.
    is_regular: bool
    is_known_to_couple: bool
    # Whether only a trial can tell that it adds up over micro-batches.
    is_opaque: bool


class Calls(NamedTuple):
    """The calls that a pass makes, in order. A layer is listed once for each."""

    terms: list[TermKind]
    add_loss_layers: list[keras.Layer]
    norm_layers: list[keras.Layer]
    pooled_layers: list[keras.Layer]


class DryRun(NamedTuple):
    calls: Calls
    # Those up to the prediction; None in a step of the user's, which hides that point.
    calls_before_loss: Calls | None
    written: list[Variable]
    trainable: list[Variable]
    # For each of the user's logs that is a metric's result, that result's name.
    metric_logs: dict[str, str]


def dry_run(step: Step, batches: Sequence[Any]) -> DryRun:
    """Takes a batch for each replica. Builds the model, and changes no variable."""
    found: list[DryRun] = []
    with step.replicas.scope():
        # A sandbox forbids some ways of creating a variable, so this comes first.
        build = step.function(step.predict)
        can_predict = type(step.model).call is not keras.Model.call
        is_traced = backend.compiling.is_traced(build.mode)
        if is_traced and can_predict and not graph.is_built(step.model):
            backend.compiling.trace(build, batches)
        watch = step.function(lambda batch: found.append(_watch(step, batch)))
        backend.compiling.trace(watch, batches)
    # TensorFlow traces twice if it creates variables. This is the last trace's first
    # replica, whose batch is never empty.
    return found[-len(batches)]


def _watch(step: Step, batch: Any) -> DryRun:
    size = size_of(batch)
    seen = ForwardPass(ops.cast(size, "float32"), step.batch_norm_mode)
    reducing: list[tuple[keras.Loss, int]] = []
    # The results are kept alive, so that no other object can take their ids.
    results: dict[int, tuple[str, Any]] = {}

    def on_loss(loss: keras.Loss, y_pred: Any) -> None:
        if loss.reduction not in (None, "none"):
            reducing.append((loss, len(keras.tree.flatten(y_pred)[0].shape)))

    def on_result(metric: keras.Metric, result: Any) -> None:
        named = result if isinstance(result, dict) else {metric.name: result}
        results.update({id(value): (name, value) for name, value in named.items()})

    def calls_so_far() -> Calls:
        pairs = zip(reducing, seen.terms, strict=True)
        return Calls(
            [_kind(*call, term, size) for call, term in pairs],
            [layer for layer, _ in seen.added_losses],
            list(seen.norm_layers),
            list(seen.pooled_layers),
        )

    def names_of(logs: Logs) -> dict[str, str]:
        return {key: results[id(x)][0] for key, x in logs.items() if id(x) in results}

    def run(sandbox: Sandbox) -> DryRun:
        if step.has_own_step:
            logs, _, trainable = step.run_own_step(batch, sandbox)
            written = [variable for variable, _ in sandbox.writes]
            return DryRun(calls_so_far(), None, written, trainable, names_of(logs))
        y_pred = step.predict(batch)
        before_loss = calls_so_far()
        step.loss(batch, y_pred)
        calls, written = calls_so_far(), [variable for variable, _ in sandbox.writes]
        names = names_of(step.update_metrics(batch, y_pred))
        trainable = step.model.trainable_variables
        return DryRun(calls, before_loss, written, trainable, names)

    hooks = [*seen.hooks(), losses.on_loss(on_loss), *losses.on_result(on_result)]
    with Sandbox() as sandbox:
        return call_with(hooks, run, sandbox)


def _kind(loss: keras.Loss, rank: int, term: losses.Term, size: Any) -> TermKind:
    shape = tuple(term.values.shape)
    is_stock = causes.is_stock(loss)
    # A custom loss may select samples by their values. A trace shows that by an
    # unknown shape, but an eager run may happen to select them all.
    is_sure = is_stock or backend.compiling.concrete(term.values) is None
    is_per_sample = bool(shape) and shape[0] == size and None not in shape and is_sure
    return TermKind(
        loss,
        is_sum=term.reduction == "sum",
        is_weighted=term.is_weighted,
        is_regular=not term.is_weighted and (is_per_sample or not shape),
        is_known_to_couple=causes.is_known_to_couple(loss, rank),
        is_opaque=not is_stock or not shape,
    )
