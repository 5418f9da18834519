"""Finds out by trying whether code that must be summed adds up over micro-batches.

This is for what no check of the outputs can cover: a step of the user's, `add_loss`,
layer state, and a loss that calls a network. A few samples go through the model
together, and then in parts, with randomness off and batch norm frozen. Whatever comes
out differently mixes the samples.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.analysis.sketch import fingerprint, on_host
from gradient_accumulator._engine.step.forward_pass import ForwardPass, Totals
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.plan import Plan
from gradient_accumulator._engine.summing.sweeper import Sweeper
from gradient_accumulator._engine.window import Window, join, size_of
from gradient_accumulator._keras import Sandbox, call_with, graph
from gradient_accumulator._kernel import Tensor, is_float
from gradient_accumulator.normalization import _windowed as windowed


class Trial:
    """The stage that warns of a difference, at the divided windows 1, 2, 4, 8...

    Zeros and NaNs show nothing, so after those it looks again at the next window. It
    also learns which calls of `add_loss` are sums.
    """

    def __init__(self, objective: Objective, warn: Callable[[str], None]) -> None:
        self._objective, self._warn = objective, warn
        step, dry_run = objective.step, objective.dry_run
        has_claim = bool(windowed.declared(step.model, as_exact=True))
        has_own_code = (
            step.has_own_step
            or (dry_run.has_opaque_loss and not objective.is_cached)
            or any(term.is_opaque for term in objective.calls.terms)
            or dry_run.layer_state
            or has_claim
        )
        self._adds_losses = bool(objective.calls.add_loss_layers)
        self._warns = step.needs_gradients and bool(has_own_code or self._adds_losses)
        # These are loose, so that rounding never warns. `verify` looks closer.
        self._tolerance = 5e-2 if objective.has_half_precision else 1e-3
        self._comparison = Comparison(objective, by_layer=has_claim)
        self._is_summed: list[bool] = []
        self._windows, self._is_blank = 0, self._warns or self._adds_losses

    def __call__(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        if window.is_divided and (self._warns or self._is_blank):
            count = self._windows + 1
            is_due = (self._warns or count == 1) and count.bit_count() == 1
            if is_due or self._is_blank:
                self._run(window.plain, is_due)
            self._windows = count
        is_summed, replicas = self._is_summed, self._objective.step.replicas
        if self._adds_losses:
            # A worker with few samples may not have found out.
            by_worker = replicas.exchange("kinds of `add_loss`", is_summed)
            is_summed = list(map(any, itertools.zip_longest(*by_worker)))
        if not any(is_summed):
            return plan
        return plan.with_totals(is_summed=np.array(is_summed, self._objective.dtype))

    def _run(self, window: Window, is_due: bool) -> None:
        step = self._objective.step
        if not window.can_be_cut():
            why = messages.unjoinable if step.has_own_step else messages.uncuttable
            self._end([why(step.model)])
            return
        if (parts := window.two_small_parts()) is None:
            self._is_blank = True
            return
        try:
            if not is_due and self._comparison.is_blank(parts):
                return
            findings = self._comparison.run(parts, self._tolerance, self._is_summed)
        except Exception as error:
            if not is_about_shapes(error):
                raise
            self._end([messages.fixed_batch_size(step.model, str(error))])
            return
        self._is_summed = findings.is_summed
        self._is_blank &= findings.is_blank
        if findings.causes:
            is_told = self._objective.dry_run.is_told
            is_told |= bool(windowed.declared(step.model, as_exact=False))
            self._end([] if is_told else findings.causes)

    def _end(self, causes: list[str]) -> None:
        for cause in causes:
            self._warn(cause)
        self._warns = self._is_blank = False


class _Measures(NamedTuple):
    """What one batch gives."""

    denominators: list[Any]
    terms: list[Any]
    added_losses: list[Any]
    # A fingerprint of each variable's gradient.
    gradients: Any
    state_changes: list[Any]
    layer_outputs: list[Any]

    def is_blank(self) -> bool:
        values = [*self.added_losses, *([self.gradients] * bool(self.gradients.size))]
        return not all(np.isfinite(x).all() and x.any() for x in values)


class Findings(NamedTuple):
    # Which calls of `add_loss` are sums.
    is_summed: list[bool]
    causes: list[str]
    # Whether something that was compared was zero or NaN for the whole batch.
    is_blank: bool


class Comparison:
    """Compares a batch with its parts; with `by_layer`, each layer's outputs too."""

    def __init__(self, objective: Objective, by_layer: bool = False) -> None:
        self._objective = objective
        # Each pass lists here the layer behind each of its `layer_outputs`.
        self._layers: list[keras.Layer] = []
        call = functools.partial(
            _measure, objective, self._layers if by_layer else None
        )
        self._compiled = harness.compiled(objective.step, call, is_compared=True)

    def _measure(self, batch: Any, totals: Totals) -> _Measures:
        measures = self._compiled(batch, totals)
        return _Measures(*optree.tree_map(on_host, measures))

    def _first_totals(self, parts: Sequence[Any]) -> Totals:
        """The ones and zeros stand in for the unknown, so that one trace serves all."""
        calls, dtype = self._objective.calls, self._objective.dtype
        return Totals(
            np.array(sum(map(size_of, parts)), dtype),
            np.ones(len(calls.terms), dtype),
            np.zeros(len(calls.add_loss_layers), dtype),
        )

    def is_blank(self, parts: Sequence[Any]) -> bool:
        """Whether `run` would show nothing, at a third of its cost."""
        return self._measure(join(parts), self._first_totals(parts)).is_blank()

    def run(
        self, parts: Sequence[Any], tolerance: float, was_summed: Sequence[bool] = ()
    ) -> Findings:
        objective = self._objective
        step, calls, dtype = objective.step, objective.calls, objective.dtype
        whole, totals = join(parts), self._first_totals(parts)
        mean = functools.partial(np.average, axis=0, weights=list(map(size_of, parts)))
        large = self._measure(whole, totals)
        if calls.terms:
            totals = totals._replace(denominators=np.array(large.denominators, dtype))
            large = self._measure(whole, totals)
        small = [self._measure(part, totals) for part in parts]
        added = zip(large.added_losses, *(x.added_losses for x in small), strict=True)
        # A tie, as between zeros, leaves standing what an earlier window has shown.
        is_summed = [
            bool(abs(sum(xs) - x) < abs(mean(xs) - x))
            or (any(was_summed[i : i + 1]) and not abs(sum(xs) - x) > abs(mean(xs) - x))
            for i, (x, *xs) in enumerate(added)
        ]
        if any(is_summed):
            totals = totals._replace(is_summed=np.array(is_summed, dtype))
            small = [self._measure(part, totals) for part in parts]
        # Draws that can't be switched off move any value, by about this much.
        again = self._measure(whole, totals)

        def differs(pick: Callable[[_Measures], Any], combine: Any) -> bool:
            value, other = pick(large), combine([pick(x) for x in small])
            return _differ(value, other, tolerance) and not _differ(
                value, pick(again), tolerance / 10
            )

        def faulty(field: str, owners: Sequence[Any], combine: Any) -> list[Any]:
            count = min(len(getattr(x, field)) for x in (large, *small))
            return [
                owner
                for i, owner in enumerate(owners[:count])
                if differs(lambda x, i=i: getattr(x, field)[i], combine)  # type: ignore[misc]
            ]

        # A fault also shows in all that comes after it, so only the earliest is named.
        mixing = faulty("layer_outputs", self._layers, np.concatenate)
        causes = [messages.mixing_layer(layer) for layer in mixing[:1]]
        if not causes:
            terms = faulty("terms", calls.terms, mean)
            causes += [messages.coupled_loss(term.loss) for term in terms]
            adding = faulty("added_losses", calls.add_loss_layers, mean)
            causes += map(messages.coupled_add_loss, adding)
        if not causes and differs(lambda x: x.gradients, mean):
            causes.append(_unplaced(objective))
        if causes and objective.dry_run.has_hidden_output:
            causes = [messages.hidden_output(step.model)]
        changing = faulty("state_changes", objective.dry_run.layer_state, sum)
        # What such a layer gathers counts only once it has ended the window.
        gathered = {id(v) for x in windowed.listeners(step.model) for v in x.variables}
        changing = [variable for variable in changing if id(variable) not in gathered]
        if changing and not step.has_own_step:
            causes.append(messages.changing_state(changing))
        return Findings(is_summed, causes, large.is_blank())


def _unplaced(objective: Objective) -> str:
    """The cause of a gradient that differs, where no single value does."""
    step = objective.step
    if step.has_own_step:
        return messages.coupled_step(step.model)
    if objective.dry_run.has_opaque_loss and not objective.is_cached:
        return messages.no_mean(step.opaque_loss_name())
    return messages.other_gradient(step.model)


def _differ(value: Any, other: Any, tolerance: float) -> bool:
    """Parts that give NaN differ from a whole that doesn't."""
    if value.shape != np.shape(other) or not np.isfinite(value).all():
        return False
    if not np.isfinite(other).all():
        return True
    size = max(np.linalg.norm(value), np.linalg.norm(other))
    # The constant is the rounding of float32 near 1, for values that should be zero.
    return bool(np.linalg.norm(value - other) > tolerance * size + 1e-7)


def _measure(
    objective: Objective, layers: list[keras.Layer] | None, batch: Any, totals: Totals
) -> _Measures:
    seen = ForwardPass(objective.samples(batch), "frozen", totals)
    hooks = seen.hooks()
    outputs: list[tuple[keras.Layer, Tensor]] = []
    if layers is not None and not objective.step.has_own_step:
        hooks.append(graph.on_output(functools.partial(_summarize, outputs)))
    with Sandbox() as sandbox:
        gradients = call_with(hooks, _gradients, objective, batch, seen)
    if layers is not None:
        layers[:] = [layer for layer, _ in outputs]
    written = {id(variable): value for variable, value in sandbox.writes}
    state = [(written.get(id(v), v), v) for v in objective.dry_run.layer_state]
    dense, detached = backend.gradients.dense, backend.gradients.detached
    prints = [0.0 if g is None else fingerprint(dense(g)) for g in gradients]
    return _Measures(
        seen.denominators(),
        [detached(value) for value in seen.term_values],
        [ops.sum(detached(x)) for _, x in seen.added_losses],
        ops.stack(list(map(detached, prints))) if prints else ops.zeros((0,)),
        [ops.cast(new, "float32") - ops.cast(old, "float32") for new, old in state],
        [detached(summary) for _, summary in outputs],
    )


def _gradients(objective: Objective, batch: Any, seen: ForwardPass) -> list[Any]:
    """A fresh model's loss is much the same for any sample, but its gradient isn't."""
    if objective.step.has_own_step:
        return list(objective.forward(batch)[1])
    # Without the loss, only `add_loss` has a gradient to compare.
    has_scalar = not objective.is_cached or objective.calls.add_loss_layers

    def scalar(_: Any) -> tuple[Tensor, None]:
        result = objective.forward(batch)
        if objective.is_cached:
            values = [ops.sum(value) for _, value in seen.added_losses]
        else:
            # Keras differentiates the sum of an unreduced loss.
            factor = seen.inverse_share() if len(result[1].shape) else 1
            values = [ops.cast(ops.sum(result[1]), objective.dtype) * factor]
        total = sum((ops.cast(x, objective.dtype) for x in values), 0.0)
        return total, None

    variables = objective.variables if has_scalar else []
    return backend.gradients.compute(scalar, variables, [])[1]


def _summarize(outputs: list[Any], layer: keras.Layer, _: Any, result: Any) -> None:
    """Notes each sample's mean and mean magnitude, in place of the whole output."""
    for leaf in keras.tree.flatten(result):
        is_dense = ops.is_tensor(leaf) and not hasattr(leaf, "dense_shape")
        if is_dense and len(leaf.shape) and is_float(leaf):
            values = ops.expand_dims(ops.cast(leaf, "float32"), -1)
            pair = ops.concatenate([values, ops.abs(values)], -1)
            axes = list(range(1, len(leaf.shape)))
            outputs.append((layer, ops.mean(pair, axes) if axes else pair))


def is_about_shapes(error: BaseException) -> bool:
    """Whether code may have failed for the size of its batch. No class tells that."""
    if backend.devices.is_out_of_memory(error) or isinstance(error, Warning):
        return False
    # Keras adds the shapes of a layer's arguments to any error from inside it.
    message = str(error).partition("Arguments received by")[0]
    return bool(re.search("shape|size|dimension|broadcast", message, re.IGNORECASE))
