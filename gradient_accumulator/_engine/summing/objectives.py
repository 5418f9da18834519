"""What each micro-batch differentiates, on any route but slice.

This has the base class, and the two objectives that only run the step's own code.
Each of the others stands with its method: in `cache`, `loss_check`, `head` or `totals`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, final

import keras
import optree
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Add
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.batch import positions_of, size_of
from gradient_accumulator._engine.step.forward_pass import ForwardPass, WindowContext
from gradient_accumulator._engine.step.packing import pack_all
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.step.trimmed import share_of
from gradient_accumulator._engine.summing.plan import MicroBatch
from gradient_accumulator._keras import Hook, Sandbox, call_with, graph, losses, only_if
from gradient_accumulator._keras.optimizers import scales_loss
from gradient_accumulator._keras.variables import read
from gradient_accumulator._kernel import Logs, Moments, Tensor, Variable
from gradient_accumulator.normalization._layers import runs_exactly

T = TypeVar("T")


class Outcome(NamedTuple):
    """What a forward pass gives, besides the scalar. It stays in the compiled code."""

    weight: Tensor
    moments: list[Moments]
    loss: Tensor | None = None
    # What the metrics are to be updated with.
    prediction: Prediction | None = None
    # What the window's last stage wants back.
    kept: Any = None
    # The gradient for the micro-batch's boundary, if it has one.
    pulled: Any = None
    # The user's own, if the pass has updated the metrics itself.
    logs: Logs | None = None


def may_overflow(step: Step) -> bool:
    """Whether a micro-batch's loss must be scaled down to its share of the window.

    A mean over few samples has larger gradients, which a loss scale that suits the
    large batch may take beyond float16.
    """
    is_scaled = step.needs_gradients and scales_loss(step.model.optimizer)
    dtypes = (layer.compute_dtype for layer in graph.all_layers(step.model))
    return is_scaled and not step.has_own_step and "float16" in dtypes


class Objective(ABC):
    """A step, with what its dry run found. `calls` are those of one micro-batch."""

    # Whether the loss is the window's, however its samples are put into micro-batches.
    takes_window = False
    # Whether it takes neighbouring samples together, so that they must not be sorted.
    keeps_order = False
    # Whether no micro-batch has a loss of its own, as on the routes totals and cache.
    has_window_loss = False
    # Whether the loss is taken on the joined outputs alone, as on the route cache.
    is_cached = False

    def __init__(self, step: Step, dry_run: DryRun) -> None:
        calls = dry_run.micro_batch_calls(self.has_window_loss)
        self.step, self.dry_run, self.calls = step, dry_run, calls
        # Runs the network on a batch.
        self.predict: Callable[[Any], Any] = step.predict
        # Level by level, this runs its last segment from a micro-batch's boundary.
        self.resume: Any = None
        self.is_from_inputs = True
        self.variables = dry_run.trainable if step.needs_gradients else []
        dtypes = (variable.dtype for variable in step.model.trainable_variables)
        self.dtype = _kernel.sum_dtype(*dtypes)
        # The `repeats` of the last `ForwardPass`, which `Sweeper.finish` needs.
        self.repeats: list[int] = []
        self.layers = graph.all_layers(step.model)
        self._has_norms = bool(calls.pooled_layers) or any(
            isinstance(x, keras.layers.BatchNormalization) for x in self.layers
        )
        self.has_half_precision = any("16" in x.compute_dtype for x in self.layers)
        self.takes_share = may_overflow(step)
        is_quantized = any(layer.quantization_mode for layer in self.layers)
        self.is_narrow = self.has_half_precision or is_quantized
        has_metrics = len(step.model.metrics) > 1 or bool(dry_run.written_by_loss)
        self._has_trackers = step.has_own_step or has_metrics
        is_exact_batch = runs_exactly(
            step.batch_norm_mode, step.model, calls.pooled_layers
        )
        # With a single mean there is nothing to count ahead. Each micro-batch is
        # weighted by its own denominator, and the update divides by their sum.
        self.weighs_by_denominator = (
            [term.is_sum for term in calls.terms] == [False]
            and step.has_one_loss()
            and not self.takes_share
            and not (calls.add_loss_layers or is_exact_batch or self.has_window_loss)
        )

    @property
    def state(self) -> list[Variable]:
        """All the variables that the step may use."""
        listed = [*self.step.function(None).state, *self.dry_run.written]
        return list({id(variable): variable for variable in listed}.values())

    def start_window(self) -> None:
        """Forgets what was kept for the window before."""
        return

    @abstractmethod
    def forward(self, batch: Any) -> Any:
        """Runs the micro-batch's part of the step, only for what hooks see of it."""

    def scalar(
        self, batch: MicroBatch, context: WindowContext
    ) -> tuple[Tensor, Outcome]:
        """The scalar to differentiate, unless `add_gradients` does without one."""
        raise NotImplementedError

    def share(self, batch: Any, context: WindowContext) -> Tensor:
        """The scalar's factor, by which its gradients get the large batch's size.

        Their weight is divided by it. It is 1 unless the objective `takes_share`.
        """
        if not self.takes_share:
            return 1
        return ops.maximum(self.samples(batch), 1) / context.samples

    def shared_scalar(
        self, batch: MicroBatch, context: WindowContext
    ) -> tuple[Tensor, Outcome]:
        value, outcome = self.scalar(batch, context)
        if self.takes_share:
            value = value * self.share(batch.data, context)
        return value, outcome

    def add_gradients(
        self, batch: MicroBatch, context: WindowContext, add: Add
    ) -> tuple[Outcome, Logs]:
        """Adds the micro-batch's gradients, and updates the metrics."""
        share = self.share(batch.data, context)

        def add_whole(gradients: Any, weight: Tensor) -> None:
            add(gradients, weight / share if self.takes_share else weight)

        if batch.boundary is None:
            outcome = backend.gradients.add_weighted(
                lambda _: self.shared_scalar(batch._replace(add=add_whole), context),
                self.variables,
                add_whole,
                self.is_narrow,
            )
        else:
            outcome = self._add_from_boundary(batch, context, add_whole)
        if outcome.prediction is None:
            return outcome, outcome.logs or {}
        y_pred = outcome.prediction.y_pred()
        return outcome, self.update_metrics(batch.data, y_pred, outcome.loss)

    def update_metrics(self, batch: Any, y_pred: Any, loss: Tensor | None) -> Logs:
        return self.step.update_metrics(batch, y_pred, loss)

    def with_all_metrics(self, function: Callable[[], T]) -> T:
        """Has a log of the user's read the metrics of all replicas together."""
        step = self.step
        if step.replicas.total == 1 or not step.has_own_metrics:
            return function()
        variables = step.model.metrics_variables
        own = list(map(read, variables))
        totals = step.replicas.all_sum(own)
        with Sandbox(zip(variables, totals, strict=True)) as sandbox:
            result = function()
        pairs = zip(variables, totals, own, strict=True)
        elsewhere = {id(v): total - part for v, total, part in pairs}
        for variable, value in sandbox.writes:
            is_metric = id(variable) in elsewhere
            variable.assign(value - elsewhere[id(variable)] if is_metric else value)
        return result

    def _add_from_boundary(
        self, batch: MicroBatch, context: WindowContext, add: Add
    ) -> Outcome:
        def scalar(floats: list[Tensor]) -> tuple[Tensor, Outcome]:
            objective = self.starting_at(boundary.with_floats(floats))
            return objective.shared_scalar(batch, context)

        boundary, compute = batch.boundary, backend.gradients.compute
        extra, gradients, pulled = compute(scalar, self.variables, boundary.floats())
        outcome: Outcome = extra
        add(enumerate(gradients), outcome.weight)
        return outcome._replace(pulled=boundary.only(pulled))

    def starting_at(self, boundary: Any) -> "Objective":
        """This objective, but predicting from a micro-batch's boundary, if any."""
        if boundary is None:
            return self
        other = copy.copy(self)
        other.predict, other.is_from_inputs = lambda _: self.resume(boundary), False
        return other

    def samples(self, batch: Any) -> Tensor:
        return ops.cast(size_of(batch), self.dtype)

    def watch(
        self,
        function: Callable[[Any], T],
        batch: Any,
        context: WindowContext | None = None,
    ) -> tuple[T, ForwardPass]:
        """Runs `function(batch)` as a `ForwardPass`, with only the hooks it needs."""
        mode = self.step.batch_norm_mode
        seen = ForwardPass(self.samples(batch), mode, context, share=share_of(batch))
        norms = self._has_norms or mode == "frozen"
        hooks = seen.hooks(bool(self.calls.add_loss_layers), norms)
        if self.is_from_inputs:
            hooks += self.step.remat_hooks(batch, seen)
        self.repeats = seen.repeats
        result = call_with(hooks, function, batch)
        # Eager code may start to train a batch norm, which no stage has prepared for.
        if len(seen.pooled_layers) > len(self.dry_run.calls.pooled_layers):
            raise ValueError(messages.irregular_calls(self.step.model))
        return result, seen

    def kept_positions(self, batch: Any, context: WindowContext) -> Tensor | None:
        """The micro-batch's share of the positions in the large batch's targets."""
        if context.positions is None:
            return share_of(batch)
        return ops.cast(positions_of(batch), self.dtype) / context.positions

    def as_part(
        self, batch: Any, context: WindowContext, function: Callable[[], T]
    ) -> T:
        """Has Keras count a micro-batch as a part of one batch on one device.

        A `batch` of None stands for the whole window, which every replica computes.
        """
        step = self.step
        if step.replicas.total == 1 and not self._has_trackers:
            return function()
        samples = context.samples if batch is None else self.samples(batch)
        hooks = self.weighting(samples, batch, context)
        if step.replicas.total == 1:
            return call_with(hooks, function)
        # A replica that got no samples must leave no trace, and the metrics must count
        # the whole window only once.
        is_first, metrics = step.replicas.index() < 1, step.model.metrics_variables
        hooks += losses.as_on_one_device()
        if batch is not None and not step.replicas.in_lockstep and size_of(batch):
            return call_with(hooks, function)
        with only_if(is_first, metrics) if batch is None else only_if(samples > 0):
            return call_with(hooks, function)

    def weighting(
        self, samples: Tensor, batch: Any, context: WindowContext
    ) -> list[Hook]:
        """The hooks of `as_part` for the metrics."""
        if not self._has_trackers:
            return []
        kept = None if batch is None else self.kept_positions(batch, context)
        trackers, share = self.step.output_loss_trackers, samples / context.samples
        return [losses.weighting_means(trackers, samples, share, kept)]

    def prediction(self, y_pred: Any, seen: ForwardPass | None = None) -> Prediction:
        added: dict[int, list[Tensor]] = {}
        for layer, value in seen.added_losses if seen else ():
            if layer in self.layers:
                added.setdefault(self.layers.index(layer), []).append(ops.sum(value))
        return Prediction(pack_all(y_pred), added)

    def scaled(self, loss: Tensor) -> Tensor:
        return ops.cast(self.step.scale_loss(loss), self.dtype)

    def loss(self, data: Any, prediction: Prediction) -> Tensor:
        """The step's loss, as if the forward pass had just given this prediction."""
        step, added = self.step, prediction.added_losses.items()
        if not (added or self.dry_run.calls.add_loss_layers):
            return step.loss(data, prediction.y_pred())
        pairs = [(self.layers[i], values) for i, values in added]
        with losses.added_losses(step.model, pairs, step.freezes_losses):
            return step.loss(data, prediction.y_pred())

    def weighted(self, loss: Tensor, seen: ForwardPass) -> Tensor:
        """Once `scaled`, its gradient is to be added with the micro-batch's weight."""
        if len(loss.shape):
            # Keras differentiates the sum of an unreduced loss, and logs its mean.
            loss = ops.cast(ops.sum(loss), self.dtype)
            loss = loss if self.weighs_by_denominator else loss * seen.inverse_share()
        return loss

    def weight(self, seen: ForwardPass) -> Tensor:
        return seen.count() if self.weighs_by_denominator else seen.samples


@final
class LossObjective(Objective):
    """The micro-batch's own loss."""

    def forward(self, batch: Any) -> tuple[Any, Tensor]:
        y_pred = self.predict(batch)
        return y_pred, self.step.loss(batch, y_pred)

    def scalar(
        self, batch: MicroBatch, context: WindowContext
    ) -> tuple[Tensor, Outcome]:
        rescaling = None if self.weighs_by_denominator else context
        (y_pred, loss), seen = self.watch(self.forward, batch.data, rescaling)
        value = seen.through_moments(self.scaled(self.weighted(loss, seen)))
        loss = ops.mean(loss) if len(loss.shape) else loss
        prediction = self.prediction(y_pred)
        return value, Outcome(self.weight(seen), seen.moments, loss, prediction)


@final
class OwnStepObjective(Objective):
    """Whatever the user's step differentiates. It gives only the gradients."""

    def forward(self, batch: Any) -> Any:
        return self.step.run_own_step(batch)

    def add_gradients(
        self, batch: MicroBatch, context: WindowContext, add: Add
    ) -> tuple[Outcome, Logs]:
        (logs, gradients, _), seen = self.watch(self.forward, batch.data, context)
        add(enumerate(gradients if self.variables else []), seen.samples)
        moments = optree.tree_map(backend.gradients.detached, seen.moments)
        return Outcome(seen.samples, moments), logs
