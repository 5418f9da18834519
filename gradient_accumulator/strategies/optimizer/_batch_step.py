"""Runs a model's step on one batch, whose gradients go into the optimizer's sums.

That holds no data, so a file can keep the open window. It is exact if the step is one
mean over samples or tokens, as each batch is then added with its own count.
"""

import functools
from typing import Any, NamedTuple

import keras
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Compiled
from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.analysis.dry_run import DryRun, build_model
from gradient_accumulator._engine.analysis.facts import Facts
from gradient_accumulator._engine.analysis.pieces import Piece
from gradient_accumulator._engine.analysis.probes import Probes
from gradient_accumulator._engine.analysis.verdicts import Traits, for_summing
from gradient_accumulator._engine.batch import size_of
from gradient_accumulator._engine.executors.sliced import mean_logs
from gradient_accumulator._engine.step.forward_pass import ForwardPass
from gradient_accumulator._engine.summing.objectives import may_overflow
from gradient_accumulator._keras import call_with, compiled, losses, optimizers
from gradient_accumulator._kernel import Logs, Tensor, sum_dtype
from gradient_accumulator.normalization import _layers
from gradient_accumulator.normalization import _windowed as windowed
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._step import ModelStep
from gradient_accumulator.strategies.optimizer._link import (
    Accumulator,
    Batch,
    link_of,
    running_batch,
)


class _TraceKey(NamedTuple):
    """What a compiled step has built into it."""

    is_weighed: bool
    divisor: int
    versions: tuple[int, ...]
    mode: str


class BatchStep:
    def __init__(
        self, model: keras.Model, settings: Settings, accumulators: list[Accumulator]
    ) -> None:
        self._step = ModelStep(model, settings, True, True, backend.replicas(model))
        self._accumulators = accumulators
        self._compiled: dict[_TraceKey, Compiled] = {}
        self._verdict: tuple[DryRun | None, bool] = None, False

    @functools.cached_property
    def dtype(self) -> str:
        return sum_dtype(*(v.dtype for v in self._step.model.trainable_variables))

    @functools.cached_property
    def _may_overflow(self) -> bool:
        return may_overflow(self._step)

    def run(self, batch: Any, unit: Tensor | None) -> tuple[Logs, Tensor | None]:
        """Runs the step, and returns its logs and the window's `Link.unit`.

        The batch weighs its count of samples or tokens, divided by `unit`. A `unit` of
        zero opens a window: the batch's own count takes its place. With None, the
        batch has the weight that the step passes to `apply`.
        """
        step, shares, is_weighed = self._step, self._shares(batch), unit is not None
        takes_share = is_weighed and self._may_overflow
        divisor = self._accumulators[0].steps if takes_share else 1
        versions = tuple(link_of(x).version for x in self._accumulators)
        key = _TraceKey(is_weighed, divisor, versions, step.mode)
        if key not in self._compiled:
            self._compiled[key] = self._compile(key, shares)
        (unit,) = backend.buffers.to_tensors([unit])
        logs, units = zip(*self._compiled[key](shares, unit), strict=True)
        return mean_logs(list(logs)), units[0]

    def _shares(self, batch: Any) -> list[Any]:
        """As in Keras, each replica takes all of a batch that wasn't dealt out."""
        replicas = self._step.replicas
        shares = replicas.shares(backend.buffers.to_tensors(batch))
        return shares * (replicas.local // len(shares))

    def _compile(self, key: _TraceKey, shares: list[Any]) -> Compiled:
        step, model = self._step, self._step.model
        if not step.has_own_step:
            build_model(step, shares, step.mode)
            step.build_update(model.trainable_variables)
        elif step.replicas.are_independent:
            backend.trainer.on_replicas(model, training=True)
        function = step.function(functools.partial(self._call, key))
        return backend.compiling.compile(function._replace(donated=function.state))

    def _call(
        self, key: _TraceKey, batch: Any, unit: Any
    ) -> tuple[Logs, Tensor | None]:
        step, optimizer, hooks = self._step, self._step.model.optimizer, []
        described = Batch(size_of(batch), divisor=key.divisor)

        def weight() -> Tensor:
            nonlocal unit
            count = seen.count() if len(seen.terms) == 1 else seen.samples
            own = ops.maximum(step.replicas.all_sum([count])[0], 1)
            unit = ops.where(unit > 0, ops.cast(unit, own.dtype), own)
            return count * step.replicas.total / unit

        if key.is_weighed:
            seen = ForwardPass(ops.cast(described.samples, self.dtype), None)
            hooks = seen.hooks(add_loss=False, norms=False)
            described = described._replace(weight=weight)
        if key.divisor > 1:

            def scale(loss: Tensor) -> Tensor:
                return type(optimizer).scale_loss(optimizer, loss) / key.divisor

            hooks.append(optimizers.instead_of(optimizer, "scale_loss", scale))
        token = running_batch.set(described)
        try:
            logs = call_with(hooks, step.run, batch)
        finally:
            running_batch.reset(token)
        return logs, unit

    def is_exact(self, facts: Facts, batch: Any) -> bool:
        """Whether a window of such batches adds up to the large batch."""
        if facts.obstacle or not (dry_run := facts.dry_run):
            return False
        if self._verdict[0] is not dry_run:
            self._verdict = dry_run, self._is_sum(facts, dry_run, batch)
        return self._verdict[1] and self._pools_norms(dry_run)

    def _is_sum(self, facts: Facts, dry_run: DryRun, batch: Any) -> bool:
        step, model, terms = self._step, self._step.model, dry_run.calls.terms
        has_more = (
            step.has_own_loss
            or facts.inexact_layers
            or facts.is_known_to_couple
            or dry_run.layer_state
            or dry_run.calls.add_loss_layers
            or dry_run.calls_before_loss.terms
            or windowed.listeners(model)
        )
        if has_more or not terms or len(terms) != len(compiled.losses(model)):
            return False
        if self._accumulators[0].reduction == "sum":
            # Each batch would count the regularizers again.
            adds_up = all(v.regularizer is None for v in model.trainable_variables)
        elif any(term.is_sum for term in terms):
            adds_up = False
        else:
            # Several means share one weight only if their counts keep in proportion.
            shapes = [x.shape[1:] for x in getattr(model, "inputs", None) or ()]
            is_fixed = bool(shapes) and all(None not in shape for shape in shapes)
            adds_up = len(terms) == 1 or all(
                term.is_regular and (is_fixed or not term.counts_padding)
                for term in terms
            )
        if not (adds_up and dry_run.has_opaque_loss):
            return adds_up
        if any(type(x.loss).__call__ is not keras.Loss.__call__ for x in terms):
            return False
        first = self._shares(batch)[:1] * step.replicas.local
        return harness.trace(step, self._has_own_rows, first)

    def _has_own_rows(self, batch: Any, _: Any) -> bool:
        """Whether the user's losses give each sample a value from that one alone."""

        def values(pair: Any) -> list[Tensor]:
            seen = ForwardPass(ops.ones(()), None)
            hooks = [*seen.hooks(), losses.instead_of_mean(lambda *_: None)]
            call_with(hooks + harness.comparable(), loss, *pair)
            return [term.values for term in seen.terms]

        loss, nothing = compiled.loss(self._step.model), keras.layers.Identity()
        y = keras.utils.unpack_x_y_sample_weight(batch)[1]
        y_pred = keras.tree.map_structure(ops.stop_gradient, self._step.predict(batch))
        piece = Piece.of(None, nothing, [nothing], values, (y, y_pred))
        verdict = piece and for_summing(Probes().of_piece(piece, 4))
        return isinstance(verdict, Traits) and all(verdict.is_row)

    def _pools_norms(self, dry_run: DryRun) -> bool:
        """Whether any batch norm keeps the optimizer's windows by itself."""
        step, norms = self._step, dry_run.calls.pooled_layers
        if _layers.runs_exactly(step.batch_norm_mode, step.model, norms):
            return False
        # On jax, an optimizer can't put a layer's statistics back.
        if norms and step.updater.skip_nonfinite and backend.trainer.is_stateless:
            return False
        pairs = link_of(self._accumulators[0]).length.schedule.pairs
        return all(pairs == [(0, layer.steps)] for layer in norms)
