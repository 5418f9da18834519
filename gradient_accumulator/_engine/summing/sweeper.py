"""Runs compiled functions over a window's micro-batches, and owns the sums.

A sweep is one run through all the micro-batches. The last one, `accumulate`, adds up
the gradients and advances seeds and layer state. A stage that needs the network's
values uses `replay`, which gives the same seeds and state, and advances nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Compiled
from gradient_accumulator._engine.batch import size_of
from gradient_accumulator._engine.state import ReplicaState, ReplicaValues
from gradient_accumulator._engine.step.forward_pass import WindowContext
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.plan import Contribution, MicroBatch, Plan
from gradient_accumulator._engine.update.noise import Spread
from gradient_accumulator._engine.update.sums import Pairs, PooledMoments, Sums
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import batch_norm, call_with, losses
from gradient_accumulator._keras.variables import Sandbox
from gradient_accumulator._kernel import Logs, Tensor, Variable


class WindowResult(NamedTuple):
    """A window that has run. `Sweeper.finish` turns it into gradients."""

    context: WindowContext
    # The positions of the variables that got no gradient.
    missing: set[int]
    # The means over the window of the user's own logs.
    logs: Logs
    # What each micro-batch has kept, for the loss check or for the totals.
    kept: list[Any]
    # Those of batch norm, as `EarlierLevels` gives them, unless the sweeper has them.
    moments: list[Tensor] | None = None

    def with_whole(self, whole: Contribution) -> "WindowResult":
        """The result, given what a loss on the whole window has added to the sums."""
        missing = self.missing & whole.missing.keys()
        # A tensor is left on its device, so that the host needn't wait for it.
        others = {key: x for key, x in whole.logs.items() if not ops.is_tensor(x)}
        logs = whole.logs | _mean_logs([(others, 1)])
        return self._replace(missing=missing, logs=logs)


class Sweeper:
    """Holds one window at a time, from `start` to `finish`."""

    def __init__(self, objective: Objective) -> None:
        self._step = objective.step
        self._dtype = objective.dtype
        # The loss has the last sum, so this is also its position.
        self._count = len(objective.variables)
        self._norm_layers = objective.calls.pooled_layers
        self._repeats: list[int] = []
        templates = [*objective.variables, keras.KerasTensor((), self._dtype)]
        spread = Spread(self._dtype) if self._step.measures_noise else None
        spare = self._step.updater.spare_sums(objective.variables)
        # The weighted gradients and then the loss, in place on each replica.
        self.sums = Sums(templates, spread, spare)
        self.moments = PooledMoments(self._norm_layers)
        self._own = [*self.sums.variables, *self.moments.variables]
        self._state = ReplicaState(self._step, objective.dry_run.written)
        self._loss_state = ReplicaState(self._step, objective.dry_run.written_by_loss)
        # The state after the window's first replay, after a loss that followed it, and
        # after a last micro-batch that has gone ahead of the others.
        self._after_replay: ReplicaValues = []
        self._after_loss: ReplicaValues = []
        self._after_last: ReplicaValues = []
        self._draws: Callable[[Any], Any] | None = None
        self._compiled: dict[Any, Compiled] = {}
        self._is_clear = True

    def start(
        self, window: Window, resources: contextlib.ExitStack, goes_on: bool = False
    ) -> Plan:
        """The plan before any stage. Drops any sums, unless it `goes_on` from those."""
        if not (self._is_clear or goes_on):
            self.moments.clear()
            self.sums.clear()
        self._is_clear, self._draws = False, None
        self._after_replay, self._after_loss, self._after_last = [], [], []
        # The first replay notes each micro-batch's state, unless there is none.
        state: Any = None if self._state.variables else []
        batches = [MicroBatch(data, state) for data in window.micro_batches]
        context = WindowContext(np.array(window.samples, self._dtype))
        has_metrics = self._step.has_own_metrics or bool(self._step.metrics())
        if has_metrics and (positions := window.padded_positions(self._step.replicas)):
            context = context._replace(positions=np.array(positions, self._dtype))
        return Plan(context, batches, resources)

    def compiled(
        self,
        function: Callable[..., Any],
        *fixed: Any,
        writes: Sequence[Variable] = (),
        is_pure: bool = False,
    ) -> Compiled:
        """Compiles `function(*fixed, argument, *shared)`, the first time it is asked.

        Python objects go in `fixed`; an `argument` is one micro-batch's tensors, and
        `shared` those of all. It may replace `writes`, and update the model's state.
        """
        if (function, fixed) not in self._compiled:
            call = functools.partial(function, *fixed)
            described = self._step.function(call, writes, is_pure)
            self._compiled[function, fixed] = backend.compiling.compile(described)
        return self._compiled[function, fixed]

    def once(self, call: Any, *shared: Any, fixed: Any = (), writes: Any = ()) -> Any:
        """Runs `call(*fixed, *shared)` on each replica, for the first one's result."""
        compiled = self.compiled(_without_batch, call, fixed, writes=writes)
        return compiled([None] * self._step.replicas.local, *shared)[0]

    def each(self, function: Any, arguments: list[Any], context: WindowContext) -> None:
        """Runs `function(argument, context)` for each, on its micro-batch's replica."""
        compiled, local = self.compiled(function), self._step.replicas.local
        context = backend.buffers.to_tensors(context)
        for start in range(0, len(arguments), local):
            compiled(arguments[start : start + local], context)

    def replay(
        self,
        function: Callable[[MicroBatch, WindowContext], Any],
        plan: Plan,
        add: Callable[[Any], Any] = lambda result: result,
        writes: Sequence[Variable] = (),
    ) -> tuple[list[Any], Plan]:
        """Maps `add(function(...))`. Only what `add` writes, to `writes`, is kept."""
        self._draws = self._draws or backend.slices.replayable()
        if plan.micro_batches[0].state is not None:
            repeat = self.compiled(self._repeat, function, add, writes=writes)
            return list(self._sweep(repeat, plan)), plan
        # A window's first replay runs for real, to learn the state from which each
        # micro-batch starts. The state is then put back.
        record = self.compiled(self._record, function, add, writes=writes)
        states, results = map(list, zip(*self._sweep(record, plan), strict=True))
        self._after_replay = self._state.read()
        self._state.write(states[: self._step.replicas.local])
        return results, plan.with_each("state", states)

    def after_replay(self, plan: Plan, *arguments: Any, **options: Any) -> Any:
        """Runs `once` in the state that the networks leave, as a loss would find it.

        A loss may draw from the same seeds as the networks. The last sweep must still
        draw what the replay did, so it starts from the earlier state.
        """
        self._state.write(self._after_replay)
        result = self.once(*arguments, **options)
        if self._step.needs_gradients and self._state.variables:
            self._after_loss = self._loss_state.read()
            first = plan.micro_batches[: self._step.replicas.local]
            self._state.write([batch.state or [] for batch in first])
        return result

    def accumulate_last(
        self, objective: Objective, others: Plan, last: MicroBatch
    ) -> Contribution:
        """Runs the last micro-batch for real, when only the `others` were replayed.

        It draws and writes as if in its turn. `accumulate` is then given the others.
        """
        self._state.write([last.state] if last.state else self._after_replay)
        sweep = self.compiled(self._accumulate, objective, writes=self._own)
        alone, count = others._replace(micro_batches=[last]), len(others.micro_batches)
        (part,) = self._sweep(sweep, alone, count)
        self._after_last = self._state.read()
        self._state.write([x.state for x in others.micro_batches[:1] if x.state])
        return cast(Contribution, part)

    def _sweep(self, function: Compiled, plan: Plan, offset: int = 0) -> Iterator[Any]:
        """Gives each micro-batch the framework's draws that it had in any replay."""
        batches, local = plan.micro_batches, self._step.replicas.local
        context = backend.buffers.to_tensors(plan.context)
        boundaries = plan.earlier.boundaries() if plan.earlier else None
        for start in range(0, len(batches), local):
            this_round = batches[start : start + local]
            if boundaries:
                this_round = [
                    batch._replace(boundary=next(boundaries)) for batch in this_round
                ]
            draws = self._draws([offset + start]) if self._draws else None
            with draws or contextlib.nullcontext():
                results = function(this_round, context)
            while results:
                yield results.pop(0)

    def _record(self, function: Any, add: Any, *arguments: Any) -> Any:
        return self._state.values(), add(function(*arguments))

    def _repeat(
        self, function: Any, add: Any, batch: Any, context: WindowContext
    ) -> Any:
        with Sandbox(zip(self._state.variables, batch.state, strict=True)):
            result = function(batch, context)
        return add(result)

    def accumulate(
        self, objective: Objective, window: Window, plan: Plan
    ) -> WindowResult:
        """Adds each micro-batch's weighted gradients, loss and moments to the sums."""
        contributions: list[Contribution] = []
        # Without gradients, a loss on the whole window has left nothing to do.
        if plan.contribution is None or self._step.needs_gradients:
            sweep = self.compiled(self._accumulate, objective, writes=self._own)
            for part in self._sweep(sweep, plan):
                if plan.earlier:
                    plan.earlier.take(len(contributions), part.pulled)
                contributions.append(part._replace(pulled=None))
                del part
        self._loss_state.write(self._after_loss)
        self._state.write(self._after_last)
        missing = set(range(self._count)).intersection(
            *(x.missing for x in contributions)
        )
        waited, moments = self.sums.variables[-1:], None
        if plan.earlier:
            missing -= plan.earlier.backward()
            waited, moments = self.sums.variables, plan.earlier.moments()
        elif plan.context.moments and not contributions:
            moments = list(map(ops.stack, plan.context.moments))
        for variable in waited:
            backend.buffers.wait(variable)
        parts = zip(contributions, window.sizes, strict=False)
        own_logs = [(part.logs, n) for part, n in parts if part.logs and n]
        missing, logs = self._over_workers(missing, own_logs)
        kept = [part.kept for part in contributions]
        result = WindowResult(plan.context, missing, logs, kept, moments)
        return result.with_whole(plan.contribution) if plan.contribution else result

    def _over_workers(
        self, missing: set[int], parts: list[tuple[Logs, int]]
    ) -> tuple[set[int], Logs]:
        """A variable may get a gradient on one worker only, and must move on all."""
        own = missing, _mean_logs(parts), sum(size for _, size in parts)
        by_worker = self._step.replicas.exchange("a sweep's end", own)
        logs = _mean_logs([(logs, size) for _, logs, size in by_worker if size])
        return missing.intersection(*(x for x, _, _ in by_worker)), logs

    def _accumulate(
        self, objective: Objective, batch: MicroBatch, context: WindowContext
    ) -> Contribution:
        added: set[int] = set()
        # Only with several replicas can a micro-batch have no samples, and weight zero.
        # Those in lockstep share one trace, and any other knows its batch's size.
        replicas = self._step.replicas
        may_be_zero = replicas.total > 1 and replicas.in_lockstep
        is_empty = not (replicas.in_lockstep or size_of(batch.data))
        spread, squares = None if objective.is_cached else self.sums.spread, []

        def add(gradients: Pairs, weight: Tensor) -> None:
            if is_empty:
                return
            if spread:
                gradients = list(gradients)
                squares.append(self.sums.square(gradients, weight))
            added.update(self.sums.add(gradients, weight, may_be_zero, counts=0))

        # The loop over a bag's slices is differentiated after the forward pass's hooks.
        hooks = backend.slices.for_loops() if self._step.remat else []
        run = functools.partial(objective.add_gradients, batch, context, add)
        outcome, logs = objective.as_part(
            batch.data, context, lambda: call_with(hooks, run)
        )
        if objective.calls.add_loss_layers:
            losses.clear_added_losses(self._step.model)
        if not is_empty:
            self.sums.add([(self._count, outcome.loss)], outcome.weight, may_be_zero)
        if spread:
            spread.add(sum(squares), outcome.weight, objective.samples(batch.data))
        self.moments.add(enumerate(outcome.moments))
        self._repeats = objective.repeats
        # A metric's result is read once, when the window ends.
        own = {k: x for k, x in logs.items() if k not in objective.dry_run.metric_logs}
        part = Contribution.of(own, added, self._count)
        return part._replace(kept=outcome.kept, pulled=outcome.pulled)

    def finish(
        self, result: WindowResult, use: Callable[..., Any], writes: Any = ()
    ) -> Any:
        """Returns `use(gradients, loss, samples)`, given the window's means.

        One compiled function sums over the replicas, moves batch norm's statistics,
        calls `use`, which may replace the variables in `writes`, and clears the sums.
        """
        fixed = use, frozenset(result.missing)
        writes = [*self._own, *writes]
        shared = result.context.samples, result.moments
        returned = self.once(self._finish, *shared, fixed=fixed, writes=writes)
        self._is_clear = True
        return returned

    def forget_finish(self) -> None:
        """Has `finish` compiled anew, as what its `use` does has changed."""
        for key in [x for x in self._compiled if x[1][:1] == (self._finish,)]:
            del self._compiled[key]

    def _finish(self, use: Any, missing: Any, samples: Tensor, moments: Any) -> Any:
        means = self.sums.take([i for i in range(self._count + 1) if i not in missing])
        *gradients, loss = map(means.get, range(self._count + 1))
        pooled = list(map(ops.unstack, moments)) if moments else self.moments.take()
        # Keras moves the statistics again whenever it rematerializes the layer.
        for call in (*range(len(pooled)), *self._repeats):
            _, mean, variance = pooled[call]
            batch_norm.advance(self._norm_layers[call], mean, variance)
        returned = use(gradients, loss, samples)
        # The gradients have the sums' memory, which is freed before new zeros are made.
        del means, gradients
        self.sums.clear()
        return returned


def _without_batch(call: Any, fixed: Any, _: None, *shared: Any) -> Any:
    return call(*fixed, *shared)


def _mean_logs(parts: list[tuple[Logs, int]]) -> Logs:
    keys, sizes = list(parts[0][0] if parts else ()), [size for _, size in parts]
    values = backend.buffers.to_host([logs[key] for key in keys for logs, _ in parts])
    starts = range(0, len(values), len(parts) or 1)
    means = (np.average(values[i : i + len(parts)], 0, sizes) for i in starts)
    return dict(zip(keys, means, strict=True))
