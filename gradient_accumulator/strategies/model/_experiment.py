"""Finds out by trying whether the user's own code adds up over micro-batches.

A few samples go through the model together, and then in parts, with randomness
off and batch norm frozen. Whatever comes out differently mixes the samples.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.internals import graph, losses
from gradient_accumulator._backends.internals.state import (
    Sandbox,
    seed_states,
    without_randomness,
)
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator.strategies import _causes
from gradient_accumulator.strategies.model import _own_step
from gradient_accumulator.strategies.model._network import Network, is_float
from gradient_accumulator.strategies.model._passes import Pass, Totals
from gradient_accumulator.strategies.model._window import emptied, join, size_of


class _Measures(NamedTuple):
    denominators: list[Any]
    terms: list[Any]
    additions: list[Any]
    total: Any
    state_changes: list[Any]
    layer_outputs: list[Any]


class Findings(NamedTuple):
    # For each `add_loss`, whether it sums over the samples.
    summing: list[bool]
    causes: list[str]


def layer_state(network: Network) -> list[Variable]:
    """What a forward pass writes, other than seeds, metrics and batch norm."""
    model, survey = network.model, network.survey
    norms = [v for layer in survey.norm_layers for v in layer.variables]
    known = set(map(id, [*seed_states(model), *model.metrics_variables, *norms]))
    return [variable for variable in survey.written if id(variable) not in known]


def is_needed(network: Network) -> bool:
    """Whether the step holds anything that the survey can't vouch for."""
    has_own_loss = not network.is_coupled and losses.overrides(
        network.model, "compute_loss"
    )
    return bool(
        has_own_loss
        or network.has_own_step
        or network.survey.adding_layers
        or any(term.is_opaque for term in network.survey.terms)
        or layer_state(network)
    )


class Experiment:
    """Compares a batch with its parts; with `by_layer`, each layer's outputs too."""

    def __init__(
        self, network: Network, tolerance: float, by_layer: bool = False
    ) -> None:
        self._network = network
        self._tolerance = tolerance
        self._by_layer = by_layer
        self._state = layer_state(network)
        self._layers: list[keras.Layer] = []
        self._compiled = network.compile(self._measure, pure=True)

    def run(self, parts: Sequence[Any]) -> Findings:
        survey, dtype = self._network.survey, self._network.dtype
        whole, sizes = join(parts), [size_of(part) for part in parts]
        self._shares = np.array(sizes) / sum(sizes)
        totals = Totals(
            np.array(sum(sizes), dtype),
            np.ones(len(survey.terms), dtype),
            np.zeros(len(survey.adding_layers), dtype),
        )
        counted = self._on(whole, totals).denominators
        totals = totals._replace(denominators=np.array(counted, dtype))
        large = self._on(whole, totals)
        small = [self._on(part, totals) for part in parts]
        each = zip(large.additions, *(m.additions for m in small), strict=True)
        summing = [
            bool(abs(sum(values) - value) < abs(self._mean(values) - value))
            for value, *values in each
        ]
        if any(summing):
            totals = totals._replace(summing=np.array(summing, dtype))
            small = [self._on(part, totals) for part in parts]
        return Findings(summing, self._causes(large, small))

    def _on(self, batch: Any, totals: Totals) -> _Measures:
        idle = [emptied(batch)] * (self._network.replicas.local - 1)
        with backend.without_tf32():
            measures = self._compiled.map([batch, *idle], totals)[0]
        found: Any = optree.tree_map(
            lambda x: np.asarray(ops.convert_to_numpy(x), "float64"), measures
        )
        return _Measures(*found)

    def _measure(self, batch: Any, totals: Totals) -> _Measures:
        network = self._network
        seen = Pass(network.samples(batch), totals, "frozen")
        outputs: list[tuple[keras.Layer, Tensor]] = []
        with contextlib.ExitStack() as stack:
            sandbox = stack.enter_context(Sandbox())
            for context in (
                without_randomness(),
                losses.as_on_one_device(),
                seen.watching(),
            ):
                stack.enter_context(context)
            if self._by_layer and not network.has_own_step:
                stack.enter_context(graph.watching_layers(_summarizing_into(outputs)))
            total = self._total(batch, seen)
        written = {id(variable): value for variable, value in sandbox.writes}
        changes = [
            ops.cast(written.get(id(v), v), "float32") - ops.cast(v, "float32")
            for v in self._state
        ]
        self._layers = [layer for layer, _ in outputs]
        return _Measures(
            seen.denominators(),
            [backend.detached(value) for value in seen.values],
            [ops.sum(backend.detached(value)) for _, value in seen.additions],
            total,
            changes,
            [summary for _, summary in outputs],
        )

    def _total(self, batch: Any, seen: Pass) -> Tensor:
        network = self._network
        if network.has_own_step:
            # One number for each variable stands in for its gradient.
            _, gradients, variables = _own_step.run(network.model, batch)
            pairs = zip(gradients, variables, strict=True)
            return ops.stack([_projection(g, v) for g, v in pairs if g is not None])
        y_pred = network.predict(batch)
        if network.is_coupled:
            return ops.zeros(())
        loss = network.loss(batch, y_pred)
        if len(loss.shape):
            return ops.cast(ops.sum(loss), network.dtype) * seen.inverse_share()
        return loss

    def _mean(self, values: Sequence[Any]) -> Any:
        return np.tensordot(self._shares, np.array(values), 1)

    def _differs(self, value: Any, other: Any) -> bool:
        if value.shape != np.shape(other):
            return False
        size = max(np.linalg.norm(value), np.linalg.norm(other))
        return bool(np.linalg.norm(value - other) > self._tolerance * size + 1e-7)

    def _causes(self, large: _Measures, small: list[_Measures]) -> list[str]:
        survey, model = self._network.survey, self._network.model

        def faulty(field: str, owners: Sequence[Any], combine: Any) -> list[Any]:
            rows = zip(
                owners, *(getattr(m, field) for m in (large, *small)), strict=False
            )
            return [
                x for x, value, *rest in rows if self._differs(value, combine(rest))
            ]

        causes = [
            _causes.mixing_layer(x)
            for x in faulty("layer_outputs", self._layers, np.concatenate)[:1]
        ]
        if not causes:
            causes += [
                _causes.coupled_loss(term.loss)
                for term in faulty("terms", survey.terms, self._mean)
            ]
            added = faulty("additions", survey.adding_layers, self._mean)
            causes += [_causes.coupled_addition(layer) for layer in added]
        if not causes and self._differs(
            large.total, self._mean([m.total for m in small])
        ):
            causes.append(_causes.coupled_method(model, self._network.has_own_step))
        if changing := faulty("state_changes", self._state, sum):
            causes.append(_causes.changing_state(changing))
        return causes


def _summarizing_into(outputs: list[tuple[keras.Layer, Tensor]]) -> Any:
    """Keeps two numbers for each sample of each output, in place of the output."""

    def summarize(layer: keras.Layer, result: Any) -> None:
        for leaf in keras.tree.flatten(result):
            is_dense = ops.is_tensor(leaf) and not hasattr(leaf, "dense_shape")
            if is_dense and len(leaf.shape) and is_float(leaf):
                values = ops.expand_dims(ops.cast(leaf, "float32"), -1)
                pair = ops.concatenate([values, ops.abs(values)], -1)
                axes = list(range(1, len(leaf.shape)))
                outputs.append((layer, ops.mean(pair, axes) if axes else pair))

    return summarize


def _projection(gradient: Tensor, variable: Variable) -> Tensor:
    dense = ops.cast(backend.dense(gradient), "float32")
    return ops.sum(dense * ops.cos(ops.cast(variable, "float32") * 7 + 1))
