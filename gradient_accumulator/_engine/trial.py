"""Finds out by trying whether the user's own code adds up over micro-batches.

A few samples go through the model together, and then in parts, with randomness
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
from gradient_accumulator._engine import causes
from gradient_accumulator._engine.forward_pass import ForwardPass
from gradient_accumulator._engine.objectives import Objective
from gradient_accumulator._engine.plan import Plan, Totals
from gradient_accumulator._engine.sweeper import Sweeper
from gradient_accumulator._engine.window import Window, emptied, join, size_of
from gradient_accumulator._keras import Sandbox, call_with, graph, losses, random
from gradient_accumulator._kernel import Tensor, is_float


class Trial:
    """The stage that warns of what won't be exact, when a window is first divided.

    It also learns which calls of `add_loss` are sums, for that window and the rest.
    """

    def __init__(self, objective: Objective, warn: Callable[[str], None]) -> None:
        self._objective = objective
        self._warn = warn
        self._is_summed: list[bool] | None = None

    def __call__(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        if self._is_summed is None and window.is_divided:
            self._is_summed = self._run(window)
        if not any(self._is_summed or ()):
            return plan
        dtype = self._objective.dtype
        return plan.with_totals(is_summed=np.array(self._is_summed, dtype))

    def _run(self, window: Window) -> list[bool] | None:
        """Returns None if this window has nothing to try."""
        objective, step = self._objective, self._objective.step
        for cause in known_causes(objective):
            self._warn(cause)
        replays = objective.is_exact_batch or objective.is_coupled
        if replays and step.needs_gradients and not _repeats(objective, window):
            self._warn(causes.unreplayable())
        has_own_code = (
            step.has_own_step
            or (step.has_own_loss and not objective.is_coupled)
            or objective.calls.add_loss_layers
            or any(term.is_opaque for term in objective.calls.terms)
            or objective.layer_state()
        )
        if not has_own_code:
            return []
        if not window.can_be_cut():
            why = causes.unjoinable if step.has_own_step else causes.uncuttable
            self._warn(why(step.model))
            return []
        if (parts := window.two_small_parts()) is None:
            return None
        # These are loose, so that rounding never warns. `verify` looks closer.
        tolerance = 5e-2 if objective.has_half_precision else 1e-3
        try:
            is_summed, found = compare_parts(objective, parts, tolerance)
        except Exception as error:
            if not causes.is_about_shapes(error):
                raise
            is_summed, found = [], [causes.fixed_batch_size(step.model, error)]
        for cause in found:
            self._warn(cause)
        return is_summed


def known_causes(objective: Objective) -> list[str]:
    """What the dry run alone shows."""
    calls = objective.calls
    found = [causes.coupled_loss(t.loss) for t in calls.terms if t.is_known_to_couple]
    if calls.norm_layers and objective.step.batch_norm_mode != "exact_batch":
        found.append(causes.batch_norm(calls.norm_layers))
    # A hand-written average starts out equal to its model, so a trial sees no change.
    if objective.step.has_own_step and objective.layer_state():
        found.append(causes.changing_state(objective.layer_state()))
    return found


def _repeats(objective: Objective, window: Window) -> bool:
    """Whether two passes from the same seeds give the same outputs."""

    def outputs(batch: Any) -> list[Tensor]:
        with Sandbox():
            y_pred, _ = objective.watch(objective.step.predict, batch)
        return [ops.cast(x, "float32") for x in objective.prediction(y_pred).floats()]

    run = backend.compiling.compile(objective.step.function(outputs, is_pure=True))
    batches = window.micro_batches[: objective.step.replicas.local]
    # A GPU may round two runs differently, so a ten-thousandth apart is the same.
    return not any(
        ops.sum(ops.square(first - second)) > 1e-4**2 * ops.sum(ops.square(first))
        for first, second in zip(run(batches)[0], run(batches)[0], strict=True)
    )


class _Measures(NamedTuple):
    """What one batch gives."""

    denominators: list[Any]
    terms: list[Any]
    added_losses: list[Any]
    total: Any
    state_changes: list[Any]
    layer_outputs: list[Any]


def compare_parts(
    objective: Objective, parts: Sequence[Any], tolerance: float, by_layer: bool = False
) -> tuple[list[bool], list[str]]:
    """Compares a batch with its parts; with `by_layer`, each layer's outputs too.

    Returns which calls of `add_loss` are sums, and the causes of any difference.
    """
    step, calls, dtype = objective.step, objective.calls, objective.dtype
    # Each pass lists here the layer behind each of its `layer_outputs`.
    layers: list[keras.Layer] = []
    call = functools.partial(_measure, objective, layers if by_layer else None)
    compiled = backend.compiling.compile(step.function(call, is_pure=True))

    def measure(batch: Any, totals: Totals) -> _Measures:
        idle = [emptied(batch)] * (step.replicas.local - 1)
        with backend.compiling.without_tf32():
            found = compiled([batch, *idle], totals)[0]
        found = optree.tree_map(ops.convert_to_numpy, found)
        return _Measures(*optree.tree_map(lambda x: np.array(x, "float64"), found))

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
    found = [causes.mixing_layer(layer) for layer in mixing[:1]]
    if not found:
        terms = faulty("terms", calls.terms, mean)
        found += [causes.coupled_loss(term.loss) for term in terms]
        adding = faulty("added_losses", calls.add_loss_layers, mean)
        found += map(causes.coupled_add_loss, adding)
    if not found and _differ(large.total, mean([x.total for x in small]), tolerance):
        found.append(causes.coupled_method(step.model, step.has_own_step))
    changing = faulty("state_changes", objective.layer_state(), sum)
    if changing and not step.has_own_step:
        found.append(causes.changing_state(changing))
    return is_summed, found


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
    state = [(written.get(id(v), v), v) for v in objective.layer_state()]
    return _Measures(
        seen.denominators(),
        [backend.gradients.detached(value) for value in seen.term_values],
        [ops.sum(backend.gradients.detached(x)) for _, x in seen.added_losses],
        total,
        [ops.cast(new, "float32") - ops.cast(old, "float32") for new, old in state],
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
