"""Finds the part of a summed step that doesn't add up, for `verify` to name.

The window goes through the model as one batch, and then in its parts, with randomness
off and batch norm frozen. Whatever comes out differently mixes the samples.
"""

import functools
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
from gradient_accumulator._engine.batch import join, size_of
from gradient_accumulator._engine.step.forward_pass import ForwardPass, WindowContext
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._keras import Sandbox, call_with, graph
from gradient_accumulator._kernel import Tensor, is_float
from gradient_accumulator.normalization import _windowed as windowed


class _Measures(NamedTuple):
    """What one batch gives."""

    denominators: list[Any]
    terms: list[Any]
    added_losses: list[Any]
    # A fingerprint of each variable's gradient.
    gradients: Any
    state_changes: list[Any]
    layer_outputs: list[Any]


class Findings(NamedTuple):
    # Which calls of `add_loss` are sums.
    is_summed: list[bool]
    causes: list[str]


class Comparison:
    """Compares a batch with its parts, down to each layer's outputs."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        # Each pass lists here the layer behind each of its `layer_outputs`.
        self._layers: list[keras.Layer] = []
        call = functools.partial(_measure, objective, self._layers)
        self._compiled = harness.compiled(objective.step, call, is_compared=True)

    def _measure(self, batch: Any, context: WindowContext) -> _Measures:
        measures = self._compiled(batch, context)
        return _Measures(*optree.tree_map(on_host, measures))

    def _first_context(self, parts: Sequence[Any]) -> WindowContext:
        """Has stand-ins for the denominators, and for which added losses are sums.

        They have the shapes of the real ones, so that one trace serves all passes.
        """
        calls, dtype = self._objective.calls, self._objective.dtype
        return WindowContext(
            np.array(sum(map(size_of, parts)), dtype),
            np.ones(len(calls.terms), dtype),
            np.zeros(len(calls.add_loss_layers), dtype),
        )

    def run(self, parts: Sequence[Any], tolerance: float) -> Findings:
        objective = self._objective
        step, calls, dtype = objective.step, objective.calls, objective.dtype
        whole, context = join(parts), self._first_context(parts)
        mean = functools.partial(np.average, axis=0, weights=list(map(size_of, parts)))
        large = self._measure(whole, context)
        if calls.terms:
            context = context._replace(denominators=np.array(large.denominators, dtype))
            large = self._measure(whole, context)
        small = [self._measure(part, context) for part in parts]
        added = zip(large.added_losses, *(x.added_losses for x in small), strict=True)
        is_summed = [bool(abs(sum(xs) - x) < abs(mean(xs) - x)) for x, *xs in added]
        if any(is_summed):
            context = context._replace(is_summed=np.array(is_summed, dtype))
            small = [self._measure(part, context) for part in parts]
        # Draws that can't be switched off move any value, by about this much.
        again = self._measure(whole, context)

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
        return Findings(is_summed, causes)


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
    objective: Objective, layers: list[keras.Layer], batch: Any, context: WindowContext
) -> _Measures:
    seen = ForwardPass(objective.samples(batch), "frozen", context)
    hooks = seen.hooks()
    outputs: list[tuple[keras.Layer, Tensor]] = []
    if not objective.step.has_own_step:
        hooks.append(graph.on_output(functools.partial(_summarize, outputs)))
    with Sandbox() as sandbox:
        gradients = call_with(hooks, _gradients, objective, batch, seen)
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
