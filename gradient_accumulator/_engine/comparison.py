"""Finds out by trying whether the user's own code adds up over micro-batches.

A few samples go through the model together, and then in parts, with randomness
off and batch norm frozen. Whatever comes out differently mixes the samples.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine import causes
from gradient_accumulator._engine.forward_pass import ForwardPass
from gradient_accumulator._engine.objectives import Objective
from gradient_accumulator._engine.plan import Totals
from gradient_accumulator._engine.window import emptied, join, size_of
from gradient_accumulator._keras import graph, losses, random
from gradient_accumulator._keras.patching import call_with
from gradient_accumulator._keras.variables import Sandbox
from gradient_accumulator._kernel import Tensor, is_float


class _Measures(NamedTuple):
    """What one batch gives."""

    denominators: list[Any]
    terms: list[Any]
    added_losses: list[Any]
    total: Any
    state_changes: list[Any]
    layer_outputs: list[Any]


class Findings(NamedTuple):
    # For each `add_loss`, whether it sums over the samples.
    is_summed: list[bool]
    causes: list[str]


def compare_parts(
    objective: Objective, parts: Sequence[Any], tolerance: float, by_layer: bool = False
) -> Findings:
    """Compares a batch with its parts; with `by_layer`, each layer's outputs too."""
    step, calls, dtype = objective.step, objective.calls, objective.dtype
    # Each pass lists here the layer behind each of its `layer_outputs`.
    layers: list[keras.Layer] = []
    call = functools.partial(_measure, objective, layers if by_layer else None)
    compiled = backend.compiling.compile(step.function(call, is_pure=True))

    def measure(batch: Any, totals: Totals) -> _Measures:
        idle = [emptied(batch)] * (step.replicas.local - 1)
        with backend.compiling.without_tf32():
            found = compiled([batch, *idle], totals)[0]
        return _Measures(*optree.tree_map(_to_float64, found))

    whole, sizes = join(parts), [size_of(part) for part in parts]
    mean = functools.partial(np.average, axis=0, weights=sizes)
    # The ones and zeros stand in for what is not known yet, so one trace serves all.
    totals = Totals(
        np.array(sum(sizes), dtype),
        np.ones(len(calls.terms), dtype),
        np.zeros(len(calls.add_loss_layers), dtype),
    )
    counted = measure(whole, totals).denominators
    totals = totals._replace(denominators=np.array(counted, dtype))
    large, small = measure(whole, totals), [measure(part, totals) for part in parts]
    added = zip(large.added_losses, *(x.added_losses for x in small), strict=True)
    is_summed = [bool(abs(sum(xs) - x) < abs(mean(xs) - x)) for x, *xs in added]
    if any(is_summed):
        totals = totals._replace(is_summed=np.array(is_summed, dtype))
        small = [measure(part, totals) for part in parts]

    def faulty(field: str, owners: Sequence[Any], combine: Any) -> list[Any]:
        rows = zip(owners, *(getattr(x, field) for x in (large, *small)), strict=False)
        return [owner for owner, x, *xs in rows if _differ(x, combine(xs), tolerance)]

    # A fault also shows in all that comes after it, so only the earliest is named.
    mixing = faulty("layer_outputs", layers, np.concatenate)
    found = [causes.mixing_layer(layer) for layer in mixing[:1]] or [
        *(causes.coupled_loss(t.loss) for t in faulty("terms", calls.terms, mean)),
        *map(
            causes.coupled_add_loss, faulty("added_losses", calls.add_loss_layers, mean)
        ),
    ]
    if not found and _differ(large.total, mean([x.total for x in small]), tolerance):
        found.append(causes.coupled_method(step.model, step.has_own_step))
    if changing := faulty("state_changes", objective.layer_state(), sum):
        found.append(causes.changing_state(changing))
    return Findings(is_summed, found)


def _to_float64(tensor: Tensor) -> Any:
    return np.asarray(ops.convert_to_numpy(tensor), "float64")


def _differ(value: Any, other: Any, tolerance: float) -> bool:
    if value.shape != np.shape(other):
        return False
    size = max(np.linalg.norm(value), np.linalg.norm(other))
    # The constant is the rounding of float32 near 1, for values that should be zero.
    return bool(np.linalg.norm(value - other) > tolerance * size + 1e-7)


def _measure(
    objective: Objective, layers: list[keras.Layer] | None, batch: Any, totals: Totals
) -> _Measures:
    seen = ForwardPass(objective.samples(batch), "frozen", totals)
    hooks = [*seen.hooks(), *random.no_randomness(), *losses.as_on_one_device()]
    outputs: list[tuple[keras.Layer, Tensor]] = []
    if layers is not None and not objective.step.has_own_step:
        hooks.append(graph.on_output(functools.partial(_summarize, outputs)))
    with Sandbox() as sandbox:
        total = call_with(hooks, _total, objective, batch, seen)
    if layers is not None:
        layers[:] = [layer for layer, _ in outputs]
    written = {id(variable): value for variable, value in sandbox.writes}
    return _Measures(
        seen.denominators(),
        [backend.gradients.detached(value) for value in seen.term_values],
        [ops.sum(backend.gradients.detached(x)) for _, x in seen.added_losses],
        total,
        [
            ops.cast(written.get(id(v), v), "float32") - ops.cast(v, "float32")
            for v in objective.layer_state()
        ],
        [summary for _, summary in outputs],
    )


def _total(objective: Objective, batch: Any, seen: ForwardPass) -> Tensor:
    """The loss. A step of the user's hides it, so there the gradients stand in."""
    result = objective.forward(batch)
    if objective.step.has_own_step:
        return ops.stack([_fingerprint(g) for g in result[1] if g is not None])
    if objective.is_coupled:
        return ops.zeros(())
    _, loss = result
    if len(loss.shape):
        return ops.cast(ops.sum(loss), objective.dtype) * seen.inverse_share()
    return loss


def _fingerprint(gradient: Tensor) -> Tensor:
    """One number that is linear in a gradient, and spares keeping all of it.

    A plain sum would be zero under a softmax, so each element has its own factor.
    """
    values = ops.reshape(backend.gradients.dense(gradient), [-1])
    factors = ops.cos(ops.cast(ops.arange(ops.size(values)), "float32"))
    return ops.sum(ops.cast(values, "float32") * factors)


def _summarize(outputs: list[Any], layer: keras.Layer, result: Any) -> None:
    """Notes each sample's mean and mean magnitude, in place of the whole output."""
    for leaf in keras.tree.flatten(result):
        is_dense = ops.is_tensor(leaf) and not hasattr(leaf, "dense_shape")
        if is_dense and len(leaf.shape) and is_float(leaf):
            values = ops.expand_dims(ops.cast(leaf, "float32"), -1)
            pair = ops.concatenate([values, ops.abs(values)], -1)
            axes = list(range(1, len(leaf.shape)))
            outputs.append((layer, ops.mean(pair, axes) if axes else pair))
