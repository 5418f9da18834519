"""What each micro-batch differentiates, in the three forms that a step can take."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, final

import optree
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Add
from gradient_accumulator._engine.dry_run import Calls, DryRun
from gradient_accumulator._engine.forward_pass import ForwardPass
from gradient_accumulator._engine.plan import MicroBatch, Totals
from gradient_accumulator._engine.step import Step
from gradient_accumulator._engine.window import size_of
from gradient_accumulator._keras import call_with, graph, losses, only_if, random
from gradient_accumulator._keras.losses import Output
from gradient_accumulator._kernel import Logs, Moments, Tensor, Variable

T = TypeVar("T")

# The weight of a micro-batch in which everything is masked. It is lost beside any
# real count, yet keeps the regularizers when the whole window is masked.
_ALMOST_NOTHING = 2.0**-60


class Prediction(NamedTuple):
    """What a forward pass hands to the loss, as plain tensors."""

    outputs: Any
    # The values of `add_loss`, by their layer's position in the model.
    added_losses: dict[int, list[Tensor]]

    def y_pred(self) -> Any:
        return optree.tree_map(
            Output.restored, self.outputs, is_leaf=lambda x: isinstance(x, Output)
        )

    def floats(self) -> list[Tensor]:
        """The tensors that a gradient can flow back into."""
        return [leaf for leaf in optree.tree_leaves(self) if _kernel.is_float(leaf)]


class Outcome(NamedTuple):
    """What a forward pass gives, besides the scalar. It stays in the compiled code."""

    weight: Tensor
    moments: list[Moments]
    loss: Tensor | None = None
    prediction: Prediction | None = None


class Objective(ABC):
    """A step, with what its dry run found. `calls` are those of one micro-batch."""

    # Whether the loss is taken on the whole window at once.
    is_coupled = False

    def __init__(self, step: Step, dry_run: DryRun, calls: Calls) -> None:
        self.step, self.dry_run, self.calls = step, dry_run, calls
        self.variables = dry_run.trainable if step.needs_gradients else []
        dtypes = (variable.dtype for variable in step.model.trainable_variables)
        self.dtype = _kernel.sum_dtype(*dtypes)
        self.layers = graph.all_layers(step.model)
        self.has_half_precision = any("16" in x.compute_dtype for x in self.layers)
        is_quantized = any(layer.quantization_mode for layer in self.layers)
        self._is_narrow = self.has_half_precision or is_quantized
        self._has_trackers = step.has_own_step or len(step.model.metrics) > 1
        is_exact = step.batch_norm_mode == "exact_batch" and step.needs_gradients
        self.is_exact_batch = is_exact and bool(calls.pooled_layers)
        # With a single mean there is nothing to count ahead. Each micro-batch is
        # weighted by its own denominator, and the update divides by their sum.
        self.weighs_by_denominator = (
            [term.is_sum for term in calls.terms] == [False]
            and step.has_one_loss()
            and not (calls.add_loss_layers or self.is_exact_batch or self.is_coupled)
        )

    @abstractmethod
    def forward(self, batch: Any) -> Any:
        """Runs the micro-batch's part of the step, only for what hooks see of it."""

    def scalar(self, batch: MicroBatch, totals: Totals) -> tuple[Tensor, Outcome]:
        """The scalar to differentiate, unless `add_gradients` does without one."""
        raise NotImplementedError

    def add_gradients(
        self, batch: MicroBatch, totals: Totals, add: Add
    ) -> tuple[Outcome, Logs]:
        """Gives `add` the micro-batch's gradients, and updates the metrics."""
        outcome = backend.gradients.add_weighted(
            lambda _: self.scalar(batch, totals), self.variables, add, self._is_narrow
        )
        if outcome.prediction is None:
            return outcome, {}
        y_pred = outcome.prediction.y_pred()
        return outcome, self.step.update_metrics(batch.data, y_pred)

    def samples(self, batch: Any) -> Tensor:
        return ops.cast(size_of(batch), self.dtype)

    def watch(
        self, function: Callable[[Any], T], batch: Any, totals: Totals | None = None
    ) -> tuple[T, ForwardPass]:
        """Runs `function(batch)` as a `ForwardPass`, with only the hooks it needs."""
        mode = self.step.batch_norm_mode
        seen = ForwardPass(self.samples(batch), mode, totals)
        norms = bool(self.calls.pooled_layers) or mode == "frozen"
        hooks = seen.hooks(bool(self.calls.add_loss_layers), norms)
        return call_with(hooks, function, batch), seen

    def as_part(self, batch: Any, totals: Totals, function: Callable[[], T]) -> T:
        """Has Keras count a micro-batch as a part of one batch on one device.

        A `batch` of None stands for the whole window, which every replica computes.
        """
        step, hooks = self.step, []
        if step.replicas.total == 1 and not self._has_trackers:
            return function()
        samples = totals.samples if batch is None else self.samples(batch)
        if self._has_trackers:
            share = samples / totals.samples
            hooks = [losses.weighting_means(step.output_loss_trackers, samples, share)]
        if step.replicas.total == 1:
            return call_with(hooks, function)
        # A replica that got no samples must leave no trace, and the metrics must count
        # the whole window only once.
        is_first, metrics = step.replicas.index() < 1, step.model.metrics_variables
        with only_if(is_first, metrics) if batch is None else only_if(samples > 0):
            return call_with([*hooks, *losses.as_on_one_device()], function)

    def prediction(self, y_pred: Any, seen: ForwardPass | None = None) -> Prediction:
        added: dict[int, list[Tensor]] = {}
        for layer, value in seen.added_losses if seen else ():
            if layer in self.layers:
                added.setdefault(self.layers.index(layer), []).append(ops.sum(value))
        logits = backend.buffers.carry_logits
        outputs = optree.tree_map(lambda x: Output.of(x, logits), y_pred)
        return Prediction(outputs, added)

    def scaled(self, loss: Tensor) -> Tensor:
        return ops.cast(self.step.scale_loss(loss), self.dtype)

    def layer_state(self) -> list[Variable]:
        """What a forward pass writes, other than seeds, metrics and batch norm."""
        model = self.step.model
        norms = [v for layer in self.calls.norm_layers for v in layer.variables]
        known = {*map(id, random.seed_states(model) + model.metrics_variables + norms)}
        return [v for v in self.dry_run.written if id(v) not in known]


@final
class LossObjective(Objective):
    """The micro-batch's own loss."""

    def forward(self, batch: Any) -> tuple[Any, Tensor]:
        y_pred = self.step.predict(batch)
        return y_pred, self.step.loss(batch, y_pred)

    def scalar(self, batch: MicroBatch, totals: Totals) -> tuple[Tensor, Outcome]:
        rescaling = None if self.weighs_by_denominator else totals
        (y_pred, loss), seen = self.watch(self.forward, batch.data, rescaling)
        value = loss
        if len(loss.shape):
            # Keras differentiates the sum of an unreduced loss, and logs its mean.
            value, loss = ops.cast(ops.sum(loss), self.dtype), ops.mean(loss)
            value = value * seen.inverse_share() if rescaling else value
        value = seen.through_moments(self.scaled(value))
        weight = self._weight(seen) if self.weighs_by_denominator else seen.samples
        return value, Outcome(weight, seen.moments, loss, self.prediction(y_pred))

    def _weight(self, seen: ForwardPass) -> Tensor:
        (count,) = seen.denominators()
        if not seen.terms[0].is_weighted:
            return count
        least = _ALMOST_NOTHING * ops.minimum(seen.samples, 1)
        return ops.where(ops.equal(count, 0), least, count)


@final
class CoupledObjective(Objective):
    """The outputs times their gradients, which `OutputGradients` has found."""

    is_coupled = True

    def forward(self, batch: Any) -> Any:
        return self.step.predict(batch)

    def scalar(self, batch: MicroBatch, totals: Totals) -> tuple[Tensor, Outcome]:
        y_pred, seen = self.watch(self.forward, batch.data, totals)
        # The micro-batch is about to be weighted by its share of the samples. That is
        # right for a scalar output, of which the loss got the weighted mean. Any other
        # output's rows must count in full, so their gradient undoes the weight.
        factor = seen.inverse_share()
        gradients = [
            g if g is None or not len(g.shape) else ops.cast(g, self.dtype) * factor
            for g in batch.output_gradients or ()
        ]
        outputs = self.prediction(y_pred, seen).floats()
        value = _kernel.dot(gradients, outputs, self.dtype)
        return seen.through_moments(value), Outcome(seen.samples, seen.moments)


@final
class OwnStepObjective(Objective):
    """Whatever the user's step differentiates. It gives only the gradients."""

    def forward(self, batch: Any) -> Any:
        return self.step.run_own_step(batch)

    def add_gradients(
        self, batch: MicroBatch, totals: Totals, add: Add
    ) -> tuple[Outcome, Logs]:
        (logs, gradients, _), seen = self.watch(self.forward, batch.data, totals)
        add(enumerate(gradients if self.variables else []), seen.samples)
        moments = optree.tree_map(backend.gradients.detached, seen.moments)
        return Outcome(seen.samples, moments), logs


def objective_of(step: Step, dry_run: DryRun) -> Objective:
    is_coupled, before_loss = step.coupled_loss is True, dry_run.calls_before_loss
    if before_loss is None:
        return OwnStepObjective(step, dry_run, dry_run.calls)
    in_loss = dry_run.calls.terms[len(before_loss.terms) :]
    is_known = any(term.is_known_to_couple for term in in_loss)
    if is_coupled or (step.coupled_loss == "auto" and is_known):
        return CoupledObjective(step, dry_run, before_loss)
    return LossObjective(step, dry_run, dry_run.calls)
