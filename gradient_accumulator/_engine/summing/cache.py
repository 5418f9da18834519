"""A loss over the whole window's outputs: gradient caching (Gao et al. 2021).

A forward sweep keeps the outputs. The loss and its gradient are taken on all of
them at once. The last sweep then pushes each slice of that gradient back.

The last micro-batch needn't run twice: the loss can be taken between its forward pass
and its backward pass. That takes a framework in which Python drives both. A compiled
step would need a third copy of the network's graph.
"""

import functools
from collections.abc import Callable
from typing import Any, final

from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.analysis.recordable import recorder_for
from gradient_accumulator._engine.step.forward_pass import WindowContext
from gradient_accumulator._engine.step.packing import pack_all, unpack_all
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.summing import joining
from gradient_accumulator._engine.summing.joining import Shape
from gradient_accumulator._engine.summing.loss_order import check_order
from gradient_accumulator._engine.summing.objectives import Objective, Outcome
from gradient_accumulator._engine.summing.plan import Contribution, MicroBatch, Plan
from gradient_accumulator._engine.summing.sweeper import Sweeper
from gradient_accumulator._engine.summing.window_loss import WindowLoss
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import attributes
from gradient_accumulator._keras.variables import stored
from gradient_accumulator._kernel import Tensor

# A loss is taken to hold this many copies of the outputs, and of a number for each pair
# of samples. It may run beside a micro-batch's activations if it adds no more than this
# share to them, or than these few bytes.
_LOSS_COPIES, _SPARE_SHARE, _SPARE_BYTES = 4, 0.2, 2**20


@final
class CacheObjective(Objective):
    """The outputs times their gradients, which `OutputGradients` has found."""

    takes_window = has_window_loss = is_cached = True

    def start_window(self) -> None:
        """Lets the backend record the network anew, for both of the window's passes."""
        step, variables = self.step, self.step.model.variables
        self.predict = step.predict
        written = set(map(id, self.dry_run.written))
        # A recording would hide writes and calls of batch norm from the sweeper.
        has_writes = not written.isdisjoint(map(id, variables))
        if self.calls.pooled_layers or has_writes or step.remat:
            return
        if recorder := recorder_for([step.model], stored(variables)):

            def packed(batch: Any) -> Any:
                return pack_all(step.predict(batch))

            self.predict = lambda batch: unpack_all(recorder(packed, batch))

    def forward(self, batch: Any) -> Any:
        return self.predict(batch)

    def scalar(
        self, batch: MicroBatch, context: WindowContext
    ) -> tuple[Tensor, Outcome]:
        y_pred, seen = self.watch(self.forward, batch.data, context)
        prediction, by_output = self.prediction(y_pred, seen), batch.output_gradients
        outputs = prediction.floats()
        if batch.find_gradients:
            cut = prediction.with_floats(list(map(backend.gradients.detached, outputs)))
            by_output = batch.find_gradients(cut)
        # The micro-batch is about to be weighted by its share of the samples. That is
        # right for a scalar output, of which the loss got the weighted mean. Any other
        # output's rows must count in full, so their gradient undoes the weight.
        factor = seen.inverse_share()
        gradients = [
            g if g is None or not len(g.shape) else ops.cast(g, self.dtype) * factor
            for g in by_output or ()
        ]
        value = backend.gradients.push_back(gradients, outputs, self.dtype)
        return seen.through_moments(value), Outcome(seen.samples, seen.moments)


class OutputGradients:
    """The stage that takes the loss and metrics, and the gradient for each output."""

    def __init__(self, objective: CacheObjective) -> None:
        self._objective = objective
        self._loss = WindowLoss(objective)
        self._own_layers = [x for x in objective.layers if not stock.runs_only_keras(x)]

    def __call__(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        if self._can_run_last_once(window, plan):
            return self._with_last_once(sweeper, window, plan)
        parts, plan = sweeper.replay(self._predict, plan)
        run = functools.partial(sweeper.after_replay, plan)
        by_batch, whole = self._take_loss(run, sweeper, window, plan, parts)
        return plan.with_each("output_gradients", by_batch)._replace(contribution=whole)

    def _can_run_last_once(self, window: Window, plan: Plan) -> bool:
        objective = self._objective
        step, dry_run = objective.step, objective.dry_run
        # A framework that can compile has a tape or a tracer, which would take in the
        # loss even when eager.
        if backend.compiling.is_traced("XLA") or step.replicas.total > 1:
            return False
        # Exact batch norm still has stages to run before any backward pass.
        if plan.earlier or plan.context.moments or not objective.variables:
            return False
        # The other micro-batches' metrics would be weighted as a part of the last one.
        if self._loss.metrics_by_part(plan.context):
            return False
        outputs, layers = dry_run.bytes_for(window)
        needed = _LOSS_COPIES * (outputs + 4 * window.samples**2)
        spare = max(_SPARE_SHARE * layers / len(window.sizes), _SPARE_BYTES)
        return needed <= spare and not dry_run.calls_network

    def _with_last_once(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        """Returns a plan for the other micro-batches, as the last one is then done."""
        *others, last = plan.micro_batches
        plan = plan._replace(micro_batches=others)
        parts, plan = sweeper.replay(self._predict, plan) if others else ([], plan)
        taken = []

        def find_gradients(prediction: Prediction) -> Grads:
            parts.append(prediction)
            run = sweeper.once
            by_batch, whole = self._take_loss(run, sweeper, window, plan, parts)
            taken.append((by_batch[:-1], whole))
            return by_batch[-1]

        last = last._replace(find_gradients=find_gradients)
        part = sweeper.accumulate_last(self._objective, plan, last)
        ((by_batch, whole),) = taken
        missing = dict.fromkeys(whole.missing.keys() & part.missing.keys())
        plan = plan.with_each("output_gradients", by_batch)
        return plan._replace(contribution=whole._replace(missing=missing))

    def _take_loss(
        self,
        run: Callable[..., Any],
        sweeper: Sweeper,
        window: Window,
        plan: Plan,
        parts: list[Prediction],
    ) -> tuple[list[Grads], Contribution]:
        """Returns each micro-batch's output gradients. `run` is like `Sweeper.once`."""
        shapes = [[tuple(x.shape) for x in part.floats()] for part in parts]
        data, whole, is_padded = self._loss.join(sweeper, window, parts, plan.context)
        if plan.checks_order:
            check_order(self._objective, window, data, whole)
        for_outputs = bool(self._objective.variables) or is_padded
        before_loss = attributes.Replay(self._own_layers)
        gradients, contribution = run(
            self._loss.add,
            data,
            whole,
            plan.context,
            plan.context.samples,
            fixed=(sweeper.sums, for_outputs),
            writes=sweeper.sums.variables,
        )
        del data, whole
        # The network runs again, and must not yet see what the loss has set in Python.
        plan.resources.enter_context(before_loss.undone())
        by_output = zip(gradients, zip(*shapes, strict=True), strict=for_outputs)
        slices = [self._slices(*pair, window, is_padded) for pair in by_output]
        by_batch = [[parts[i] for parts in slices] for i in range(len(window.sizes))]
        return by_batch, contribution

    def _predict(self, batch: MicroBatch, context: WindowContext) -> Prediction:
        objective = self._objective.starting_at(batch.boundary)

        def predict() -> Prediction:
            y_pred, seen = objective.watch(objective.forward, batch.data, context)
            return objective.prediction(y_pred, seen)

        return objective.as_part(batch.data, context, predict)

    def _slices(
        self, gradient: Any, shapes: tuple[Shape, ...], window: Window, is_padded: bool
    ) -> Grads:
        """Each local micro-batch's part of an output's gradient, in its own shape."""
        if gradient is None or not len(gradient.shape):
            return [gradient] * len(window.sizes)
        parts = joining.rows(gradient, window)
        if not is_padded:
            return parts
        is_read = any(map(joining.reaches_padding, parts, shapes))
        if self._objective.step.replicas.most(is_read):
            raise ValueError(messages.reads_padding())
        return list(map(joining.cropped, parts, shapes))
