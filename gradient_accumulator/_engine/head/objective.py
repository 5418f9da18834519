"""The route sum, with a chunked head."""

import functools
from typing import Any, NamedTuple, final

import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis import traced
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.analysis.traced import Traced
from gradient_accumulator._engine.deferred.tensor import Read, Unchunkable, reading_by
from gradient_accumulator._engine.head import chunks, tracing
from gradient_accumulator._engine.head.flow import Flow
from gradient_accumulator._engine.step.forward_pass import ForwardPass, WindowContext
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.step.trimmed import for_loss_alone, share_of
from gradient_accumulator._engine.summing.objectives import Objective, Outcome
from gradient_accumulator._engine.summing.plan import MicroBatch
from gradient_accumulator._keras import call_with
from gradient_accumulator._keras.variables import assign
from gradient_accumulator._kernel import Logs, Tensor


class _Results(NamedTuple):
    scalar: Tensor
    weight: Tensor
    loss: Tensor
    logs: Logs


@final
class HeadObjective(Objective):
    """The micro-batch's own loss, as in `LossObjective`, from a trace of that."""

    def __init__(self, step: Step, dry_run: DryRun) -> None:
        super().__init__(step, dry_run)
        # A compiled function has its own trace, and the user's code may keep state.
        is_opaque = dry_run.has_opaque_loss or step.has_opaque_metrics()
        self._keeps_traces = not (is_opaque or backend.compiling.is_traced(step.mode))
        self._traces: dict[Any, Traced] = {}

    def start_window(self) -> None:
        """A callback may change a loss's settings, so a trace lasts for one window."""
        self._traces.clear()

    def forward(self, batch: Any) -> Any:
        with reading_by(Read.placeholder):
            return self.step.loss(batch, self.predict(batch))

    def scalar(
        self, batch: MicroBatch, context: WindowContext
    ) -> tuple[Tensor, Outcome]:
        step, data = self.step, batch.data
        rescaling = None if self.weighs_by_denominator else context
        y_pred, seen = self.watch(self.predict, data, rescaling)
        needs_x = step.has_own_loss or step.has_own_metrics
        inputs = for_loss_alone(data, needs_x), self.prediction(y_pred, seen), context
        made = self._trace(traced.specs_of(inputs))
        weight, _ = chunks.evaluate(made, made.results.weight, inputs)
        learning = chunks.Learning.of(self, batch, context, made.results.scalar, weight)
        written = [*made.seeds, *made.state]
        (results, values), pushed = chunks.evaluate(
            made, (made.results, [key for _, key in written]), inputs, learning=learning
        )
        assign([variable for variable, _ in written], values)
        value = self.scaled(results.scalar) + pushed / self.share(data, context)
        return value, Outcome(weight, seen.moments, results.loss, logs=results.logs)

    def _trace(self, specs: Any) -> Traced:
        leaves, structure = optree.tree_flatten(specs)
        if (made := self._traces.get(key := (*leaves, structure))) is None:
            run = functools.partial(tracing.trace, self._run, specs, self.state)
            made = traced.holding_nothing(self.step.opaque_metrics(), run)
            if Flow(made.trace, made.trace.nodes, [made.results.weight]).nodes:
                raise Unchunkable("masks its loss by what it has read from the logits")
        if self._keeps_traces:
            self._traces[key] = made
        return made

    def _run(self, inputs: tuple[Any, Prediction, WindowContext]) -> _Results:
        (data, prediction, context), mode = inputs, self.step.batch_norm_mode
        rescaling = None if self.weighs_by_denominator else context
        seen = ForwardPass(self.samples(inputs), mode, rescaling, share=share_of(data))

        def run() -> _Results:
            hooks = seen.hooks(add_loss=False, norms=mode == "frozen")
            loss = call_with(hooks, self.loss, data, prediction)
            mean = ops.mean(loss) if len(loss.shape) else loss
            logs = self.update_metrics(data, prediction.y_pred(), mean)
            return _Results(self.weighted(loss, seen), self.weight(seen), mean, logs)

        return call_with(self.weighting(seen.samples, data, context), run)
