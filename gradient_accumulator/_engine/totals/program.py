"""The part of a step whose totals are read: the loss, and the metrics of the user's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import optree
from keras import ops

from gradient_accumulator._backends.traces import Untraceable
from gradient_accumulator._engine.analysis import traced
from gradient_accumulator._engine.analysis.facts import Totals
from gradient_accumulator._engine.analysis.traced import Traced
from gradient_accumulator._engine.batch import size_of
from gradient_accumulator._engine.head import tracing
from gradient_accumulator._engine.slicing.slicer import whole_batch_norm
from gradient_accumulator._engine.step.packing import pack_all
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.step.trimmed import for_loss
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.totals.branches import Branches
from gradient_accumulator._keras import Hook, call_with, calls, losses
from gradient_accumulator._kernel import Logs, Tensor, Variable
from gradient_accumulator.normalization import _windowed as windowed


class Inputs(NamedTuple):
    data: Any
    # As `Objective.kept_positions` gives it.
    kept: Tensor
    # None where the program runs the network itself.
    prediction: Prediction | None = None


class Results(NamedTuple):
    # Keras differentiates the sum of an unreduced loss, and logs its mean.
    scalar: Tensor
    loss: Tensor
    logs: Logs
    # Where the program runs the network, its packed outputs, for Keras's own metrics.
    outputs: Any = None
    # As in `Branches`.
    conditions: Any = ()
    either: Any = ()


class Program:
    """With `has_network` it starts from the batch, and else from the prediction.

    Keras's own metrics add up over micro-batches as they are, so they are left out.
    With a chunked head they stay in, to share the loss's pass through that.
    """

    def __init__(self, objective: Objective, has_network: bool) -> None:
        self.objective, self.has_network = objective, has_network
        self.step = step = objective.step
        self._own_metrics = step.metrics() if step.head else step.opaque_metrics()
        own = set(map(id, self._own_metrics))
        others = [metric for metric in step.metrics() if id(metric) not in own]
        self.stock_metrics = [] if step.has_own_metrics else others

    def inputs(
        self, batch: Any, predict: Callable[[], Any], kept: Tensor | None = None
    ) -> Inputs:
        kept = ops.ones((), self.objective.dtype) if kept is None else kept
        if self.has_network:
            return Inputs(batch, kept)
        x, y, weight = for_loss(batch)
        needs_x = self.step.has_own_loss or self.step.has_own_metrics
        return Inputs((x if needs_x else None, y, weight), kept, predict())

    def __call__(self, inputs: Inputs, outcomes: Sequence[bool] = ()) -> Results:
        """Runs it as the large batch does. `outcomes` are as for `Branches`."""
        branches, trackers = Branches(outcomes), self.step.output_loss_trackers
        samples = ops.cast(size_of(inputs), self.objective.dtype)
        hooks = [
            calls.instead_of_cond(branches),
            *losses.as_on_one_device(),
            *whole_batch_norm(self.step.batch_norm_mode),
            losses.plain_reductions(),
            # Unlike in `as_part`, a mean counts what it gets as the whole batch's.
            losses.weighting_means(trackers, samples, None, inputs.kept),
            *map(losses.no_update, self.stock_metrics),
        ]
        results: Results = call_with(hooks, self._run, inputs)
        return results._replace(conditions=branches.conditions, either=branches.either)

    def without_own_metrics(self) -> list[Hook]:
        return list(map(losses.no_update, self._own_metrics))

    def _run(self, inputs: Inputs) -> Results:
        step, (data, _, prediction) = self.step, inputs
        if prediction is None:
            y_pred = step.predict(data)
            loss = step.loss(data, y_pred)
        else:
            prediction = _with_means(prediction, size_of(inputs))
            y_pred, loss = prediction.y_pred(), self.objective.loss(data, prediction)
        logs, mean = {}, ops.mean(loss) if len(loss.shape) else loss
        if step.has_own_metrics or self._own_metrics:
            logs = step.update_metrics(data, y_pred, mean)
        # A metric's result is read once, when the window ends.
        known = self.objective.dry_run.metric_logs
        logs = {key: value for key, value in logs.items() if key not in known}
        outputs = pack_all(y_pred) if self.has_network and self.stock_metrics else None
        return Results(ops.sum(loss) if len(loss.shape) else loss, mean, logs, outputs)

    def trace(self, specs: Any, outcomes: Sequence[bool] = ()) -> Traced:
        function = functools.partial(self, outcomes=outcomes)
        make = functools.partial(tracing.trace, function, specs, self.objective.state)
        return traced.holding_nothing(self._own_metrics, make)

    def _check_state(self, written: list[Variable]) -> None:
        """Every replica writes these variables once, when the window ends."""
        step = self.step
        if self.has_network and windowed.declared(step.model):
            raise Untraceable("has a layer that gathers its own state over a window")
        metrics = set(map(id, step.model.metrics_variables))
        summed = (v for v in written if v.aggregation == "sum" and id(v) not in metrics)
        if step.replicas.total > 1 and (variable := next(summed, None)) is not None:
            raise Untraceable(f"adds to {variable.path!r} on each replica")

    def read(self, specs: Any, samples: int, most: int) -> Totals:
        """Takes the specs of the inputs for a batch of `samples`, which may be none.

        The reading holds for windows of up to `most` samples.
        """
        twins = traced.Twins.of(self.trace, specs, samples, most)
        first = twins.first
        self._check_state([variable for variable, _ in first.state])
        results = first.results
        state = [key for _, key in first.state]
        others = results.loss, results.logs, results.conditions, state
        # A mask comes from the data, though the network hands it on.
        outputs = optree.tree_map_with_accessor(
            lambda path, key: None if getattr(path[-1], "field", "") == "mask" else key,
            first.inputs.prediction,
        )
        example = optree.tree_map(first.trace.specs.__getitem__, first.inputs)
        reading = twins.read(results.scalar, others, outputs)
        return Totals(
            reading, self.has_network, example, bool(results.conditions), most
        )


def _with_means(prediction: Prediction, samples: Any) -> Prediction:
    """Writes each `add_loss` as the mean over samples that Keras's own layers make."""
    spread = functools.partial(ops.broadcast_to, shape=(samples,))
    added = keras.tree.map_structure(
        lambda x: ops.mean(spread(x)), prediction.added_losses
    )
    return prediction._replace(added_losses=added)
