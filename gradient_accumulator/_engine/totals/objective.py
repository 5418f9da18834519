"""A window's sweeps on the route totals."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.traces import Spec, Untraceable
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness, traced
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.analysis.facts import Totals
from gradient_accumulator._engine.analysis.reading import NETWORK
from gradient_accumulator._engine.batch import positions_of, shows_padding, size_of
from gradient_accumulator._engine.head.chunks import Learning
from gradient_accumulator._engine.step.forward_pass import ForwardPass, WindowContext
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.summing.objectives import Objective, Outcome
from gradient_accumulator._engine.summing.plan import Contribution, MicroBatch, Plan
from gradient_accumulator._engine.summing.sweeper import Sweeper, WindowResult
from gradient_accumulator._engine.totals.program import Program
from gradient_accumulator._engine.totals.rewiring import Rewired, Use, bounds
from gradient_accumulator._engine.update.sums import Sums
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import Sandbox, call_with
from gradient_accumulator._keras.variables import assign
from gradient_accumulator._kernel import Logs, Tensor


class CodeChanged(Untraceable):
    """Eager code no longer does what was read, as when a term is switched on."""


class CountsPadding(Exception):
    """The loss divides by positions, of which the large batch has more."""


@final
class TotalsObjective(Objective):
    """The user's own loss, with the window's totals in the place of its sums.

    Its methods `find_data`, `find_network` and `finish` are a window's stages.
    """

    takes_window = has_window_loss = True

    def __init__(
        self, step: Step, dry_run: DryRun, totals: Totals, warn: Callable[[str], None]
    ) -> None:
        super().__init__(step, dry_run)
        self._program, self._warn = Program(self, totals.has_network), warn
        self._reading, self._specs = totals.reading, totals.specs
        self._has_branches = totals.has_branches and step.needs_gradients
        self._most = totals.samples
        self.keeps_order = self._reading.unit > 1
        self._is_ahead = step.needs_gradients and not self._reading.is_linear
        # Otherwise the loss is known only from the totals, once the window has run.
        self._has_loss = step.needs_gradients or self._reading.is_linear
        # Eager code may change between windows, so its traces last for one. A compiled
        # function keeps its own, which may refer to tensors in it.
        self._is_eager = not backend.compiling.is_traced(step.mode)
        self._traces: dict[Any, Rewired] = {}
        self._forms: set[Any] = set()
        self._outlines = functools.lru_cache(256)(self._trace_network)

    def forward(self, batch: Any) -> Any:
        return self.predict(batch)

    def _rewired(self, inputs: Any, outcomes: Sequence[bool] = ()) -> Rewired:
        specs = traced.specs_of(inputs)
        key = _key(specs), outcomes
        if not (self._is_eager and key in self._traces):
            made = self._program.trace(specs, outcomes)
            if self._is_eager:
                self._check_unchanged(made, specs)
            self._traces[key] = Rewired(made, self._reading, self.dtype)
        if self._is_eager:
            self._specs = specs
            return self._traces[key]
        return self._traces.pop(key)

    def _check_unchanged(self, made: traced.Traced, specs: Any) -> None:
        """Reads the code again if its operations are new, or in a new order."""
        form = tuple((node.name, repr(node.axes)) for node in made.trace.nodes)
        if form not in self._forms:
            if (
                self._program.read(specs, size_of(specs), self._most).reading
                != self._reading
            ):
                raise CodeChanged("changes what it computes from batch to batch")
            self._forms.add(form)

    # The totals of the data.

    def find_data(
        self,
        may_join: bool,
        reads_length: bool,
        sweeper: Sweeper,
        window: Window,
        plan: Plan,
    ) -> Plan:
        """With `may_join`, a loss that counts padding can take another route."""
        self._traces.clear()
        unit, replicas = self._reading.unit, self.step.replicas
        if unit > 1 and replicas.most(any(size % unit for size in window.sizes)):
            raise Untraceable(f"takes its samples in groups of {unit}")
        totals = np.zeros(bounds(self._reading)[-1], self.dtype)
        first: list[Any] = []
        for level in self._reading.data_levels:
            find = sweeper.compiled(self._data_parts, level, is_pure=True)
            parts = find(window.micro_batches, plan.context._replace(totals=totals))
            totals = self._added(totals, parts)
            first = first or parts
        if self._counts_padding(window, first, reads_length):
            if may_join:
                raise CountsPadding
            if self.step.needs_gradients:
                self._warn(messages.reads_padding())
        return plan.with_context(totals=totals)

    def _data_parts(
        self, level: int, batch: Any, context: WindowContext
    ) -> Tensor | None:
        if _is_empty(batch):
            return None
        kept = self.kept_positions(batch, context)
        inputs = self._program.inputs(batch, lambda: self._outline(batch), kept)
        return self._rewired(inputs).run((), inputs, context.totals, [level])[1]

    def _outline(self, batch: Any) -> Prediction:
        """A prediction whose masks and shapes are right, with no pass if possible."""
        # A compiled function drops the network by itself, as nothing needs its values.
        made = self._outlines(*_key(traced.specs_of(batch))) if self._is_eager else None
        if made is None:
            return predicted(self, batch)
        specs = made.trace.specs
        keys = optree.tree_leaves(made.results)
        masks = made.evaluate({x: x for x in keys if specs[x].dtype == "bool"}, batch)
        prediction: Any = optree.tree_map(
            lambda x: masks.get(x, specs[x]), made.results
        )
        return Prediction(*prediction)

    def _trace_network(self, specs: Sequence[Spec], structure: Any) -> Any:
        def predict(batch: Any) -> Prediction:
            return call_with(harness.comparable(), predicted, self, batch)

        try:
            return traced.trace(predict, structure.unflatten(specs), self.state)
        except Exception as error:
            if harness.is_fatal(error):
                raise
            # The network may read a value in Python, and must then run for real.
            return None

    def _added(self, totals: Tensor, parts: Sequence[Tensor | None]) -> Tensor:
        present = [part for part in parts if part is not None]
        own = backend.buffers.add_up(present) if present else 0 * totals
        return ops.add(totals, self.step.replicas.over_workers(own))

    def _counts_padding(
        self, window: Window, parts: Sequence[Tensor | None], reads_length: bool
    ) -> bool:
        """Whether the data shows padding, and the loss counts all the positions.

        The large batch would have more of them, so what is meant is ambiguous.
        """
        batches, in_loss = window.filled(), self._reading.in_loss
        may_count = (in_loss or reads_length) and window.has_uneven_targets()
        if not (may_count and shows_padding(batches)):
            return False
        if reads_length:
            return True
        sizes, lengths = np.array([(size_of(x), positions_of(x)) for x in batches]).T
        starts = [bounds(self._reading)[position] for position in in_loss]
        present = backend.buffers.to_host([x for x in parts if x is not None])
        each = np.array(present)[:, starts] / (sizes * lengths)[:, None]
        is_count = np.isclose(each, each[0]).all(0) & (each[0] != 0)
        return bool(is_count.any() and len(set(lengths)) > 1)

    # The totals of the network.

    def find_network(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        if self._is_ahead:
            parts, plan = sweeper.replay(self._network_parts, plan)
            plan = plan.with_context(totals=self._added(plan.context.totals, parts))
        if self._has_branches:
            conditions = sweeper.once(self._conditions, plan.context.totals)
            outcomes = tuple(map(bool, backend.buffers.to_host(conditions)))
            plan = plan.with_context(outcomes={outcomes: None})
        return plan

    def _conditions(self, totals: Tensor) -> Any:
        rewired = self._rewired(self._specs)
        return rewired.run(rewired.traced.results.conditions, (), totals)[0]

    def _network_parts(self, batch: MicroBatch, context: WindowContext) -> Any:
        objective: Any = self.starting_at(batch.boundary)

        def run() -> Any:
            return objective.run(batch, context, False, "value")[1]

        return self.as_part(batch.data, context, run)

    def run(
        self, micro: MicroBatch, context: WindowContext, with_results: bool, use: Use
    ) -> tuple[Any, Tensor | None, Prediction | None, ForwardPass]:
        """One micro-batch's results, its parts of the totals, and its forward pass."""
        batch = micro.data
        seen, prediction = ForwardPass(self.samples(batch), None, context), None
        if not self._program.has_network:
            y_pred, seen = self.watch(self.predict, batch, context)
            prediction = self.prediction(y_pred, seen)
        if _is_empty(batch):
            return None, None, None, seen
        kept = self.kept_positions(batch, context)
        inputs = self._program.inputs(batch, lambda: prediction, kept)
        rewired = self._rewired(inputs, *context.outcomes or ())
        results, seeds = rewired.traced.results, rewired.traced.seeds
        if not self._has_loss:
            results = results._replace(scalar=None, loss=None)
        wanted = (
            results._replace(logs={}, conditions=(), either=())
            if with_results
            else None
        )
        learning = None
        if with_results and self._has_loss:
            learning = Learning.of(self, micro, context, results.scalar, seen.samples)
        (results, drawn), parts, pushed = rewired.run(
            (wanted, [key for _, key in seeds]),
            inputs,
            context.totals,
            [] if use == "gradient" else [NETWORK],
            use,
            seen.inverse_share(),
            learning,
            bool(self.step.remat and self._program.has_network),
        )
        assign([variable for variable, _ in seeds], drawn)
        if with_results and self._has_loss:
            scalar = self.scaled(results.scalar) + pushed / self.share(batch, context)
            results = results._replace(scalar=scalar)
        return results, parts, prediction, seen

    def scalar(
        self, batch: MicroBatch, context: WindowContext
    ) -> tuple[Tensor, Outcome]:
        use: Use = "gradient" if self._is_ahead else "estimate"
        results, parts, prediction, seen = self.run(batch, context, True, use)
        value, loss = ops.zeros((), self.dtype), None
        if results is not None:
            if self._has_loss:
                value, loss = results.scalar, results.loss
            prediction = Prediction(
                prediction.outputs if prediction else results.outputs, {}
            )
        prediction = prediction if self._program.stock_metrics else None
        outcome = Outcome(seen.samples, seen.moments, loss, prediction, parts)
        return seen.through_moments(value), outcome

    def update_metrics(self, batch: Any, y_pred: Any, loss: Tensor | None) -> Logs:
        hooks = self._program.without_own_metrics()
        return call_with(hooks, self.step.update_metrics, batch, y_pred, loss)

    # The window's end.

    def finish(
        self, sweeper: Sweeper, window: Window, result: WindowResult
    ) -> WindowResult:
        """Moves the metrics, and any state that the loss keeps, once for the window."""
        context = result.context
        if not self._is_ahead:
            context = context._replace(totals=self._added(context.totals, result.kept))
        sums = sweeper.sums
        whole = sweeper.once(
            self._finish, context, fixed=(sums,), writes=sums.variables
        )
        self._traces.clear()
        return result.with_whole(whole)

    def _finish(self, sums: Sums, context: WindowContext) -> Contribution:
        rewired, count = self._rewired(self._specs), len(self.variables)
        results, state = rewired.traced.results, rewired.traced.state
        loss = None if self._has_loss else results.loss
        wanted = loss, results.logs, [key for _, key in state]

        def run() -> tuple[Tensor | None, Logs]:
            loss, logs, values = rewired.run(wanted, (), context.totals).values
            assign([variable for variable, _ in state], values)
            return loss, logs

        loss, logs = self.as_part(None, context, lambda: self.with_all_metrics(run))
        share = context.samples / self.step.replicas.total
        sums.add([(count, loss)], share, may_be_zero=False, counts=0)
        return Contribution.of(logs, set(), count)


def predicted(objective: Objective, batch: Any) -> Prediction:
    """The network's prediction, from a pass that changes nothing."""
    with Sandbox():
        y_pred, seen = objective.watch(objective.step.predict, batch)
        return objective.prediction(y_pred, seen)


def _key(specs: Any) -> tuple[tuple[Spec, ...], Any]:
    leaves, structure = optree.tree_flatten(specs)
    return tuple(leaves), structure


def _is_empty(batch: Any) -> bool:
    """Keras takes other steps for a batch with no samples, which adds nothing."""
    size = size_of(batch)
    return isinstance(size, int) and not size
