"""Runs compiled functions over a window's micro-batches, and owns the sums.

A sweep is one run through all the micro-batches. The last one, `accumulate`, adds up
the gradients and advances seeds and layer state. A stage that needs the network's
values uses `replay`, which gives the same seeds and state, and advances nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Compiled
from gradient_accumulator._engine.objectives import Objective
from gradient_accumulator._engine.plan import Contribution, MicroBatch, Plan, Totals
from gradient_accumulator._engine.step import Step
from gradient_accumulator._engine.sums import Pairs, PooledMoments, Sums
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import batch_norm, losses
from gradient_accumulator._keras.variables import Sandbox, assign, read
from gradient_accumulator._kernel import Logs, Tensor, Variable


class WindowResult(NamedTuple):
    """A window that has run. `Sweeper.finish` turns it into gradients."""

    # The weighted gradients and then the loss, in place on each replica.
    sums: Sums
    samples: Tensor
    # The positions of the variables that got no gradient.
    missing: set[int]
    # The means over the window of the user's own logs.
    logs: Logs


class Sweeper:
    """Holds one window at a time, from `start` to `finish`."""

    def __init__(self, objective: Objective) -> None:
        self._step = objective.step
        self._dtype = objective.dtype
        # The loss has the last sum, so this is also its position.
        self._count = len(objective.variables)
        self._norm_layers = objective.calls.pooled_layers
        self.sums = Sums([*objective.variables, keras.KerasTensor((), self._dtype)])
        self.moments = PooledMoments(self._norm_layers)
        self._own = [*self.sums.variables, *self.moments.variables]
        self._state = Snapshot(self._step, objective.dry_run.written)
        self._compiled: dict[Any, Compiled] = {}
        self._is_clear = True

    def start(self, window: Window) -> Plan:
        """The plan before any stage. Drops what an unfinished window has left."""
        if not self._is_clear:
            self.moments.clear()
            self.sums.clear()
        self._is_clear = False
        # The first replay notes each micro-batch's state, unless there is none.
        state: Any = None if self._state.variables else []
        batches = [MicroBatch(data, state) for data in window.micro_batches]
        return Plan(Totals(np.array(window.samples, self._dtype)), batches)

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

    def replay(
        self,
        function: Callable[[MicroBatch, Totals], Any],
        plan: Plan,
        add: Callable[[Any], Any] = lambda result: result,
        writes: Sequence[Variable] = (),
    ) -> tuple[list[Any], Plan]:
        """Maps `add(function(...))`. Only what `add` writes, to `writes`, is kept."""
        if plan.micro_batches[0].state is not None:
            repeat = self.compiled(self._repeat, function, add, writes=writes)
            return repeat(plan.micro_batches, plan.totals), plan
        # A window's first replay runs for real, to learn the state from which each
        # micro-batch starts. The state is then put back.
        record = self.compiled(self._record, function, add, writes=writes)
        pairs = record(plan.micro_batches, plan.totals)
        states, results = map(list, zip(*pairs, strict=True))
        self._state.restore(states[: self._step.replicas.local])
        return results, plan.with_each("state", states)

    def _record(self, function: Any, add: Any, *arguments: Any) -> Any:
        return self._state.values(), add(function(*arguments))

    def _repeat(self, function: Any, add: Any, batch: Any, totals: Totals) -> Any:
        with Sandbox(zip(self._state.variables, batch.state, strict=True)):
            result = function(batch, totals)
        return add(result)

    def accumulate(
        self, objective: Objective, window: Window, plan: Plan
    ) -> WindowResult:
        """Adds each micro-batch's weighted gradients, loss and moments to the sums."""
        sweep = self.compiled(self._accumulate, objective, writes=self._own)
        found = sweep(plan.micro_batches, plan.totals)
        backend.buffers.wait(self.sums.variables[-1])
        parts = list(zip(found, window.sizes, strict=True))
        if plan.contribution is not None:
            parts.append((plan.contribution, window.samples))
        missing = set.intersection(*(set(part.missing) for part, _ in parts))
        logs = _mean_logs([(part.logs, n) for part, n in parts if part.logs and n])
        return WindowResult(self.sums, plan.totals.samples, missing, logs)

    def _accumulate(
        self, objective: Objective, batch: MicroBatch, totals: Totals
    ) -> Contribution:
        given: set[int] = set()
        # Only with several replicas can a micro-batch have no samples, and weight zero.
        may_be_zero = self._step.replicas.total > 1

        def add(gradients: Pairs, weight: Tensor) -> None:
            given.update(self.sums.add(gradients, weight, may_be_zero, counts=0))

        outcome, logs = objective.as_part(
            batch.data, totals, lambda: objective.add_gradients(batch, totals, add)
        )
        if objective.calls.add_loss_layers:
            losses.clear_added_losses(self._step.model)
        self.sums.add([(self._count, outcome.loss)], outcome.weight, may_be_zero)
        self.moments.add(enumerate(outcome.moments))
        # A metric's result is read once, when the window ends.
        own = {k: x for k, x in logs.items() if k not in objective.dry_run.metric_logs}
        return Contribution.of(own, given, self._count)

    def finish(
        self, result: WindowResult, use: Callable[..., Any], writes: Any = ()
    ) -> Any:
        """Returns `use(gradients, loss, samples)`, given the window's means.

        One compiled function sums over the replicas, moves batch norm's statistics,
        calls `use`, which may replace the variables in `writes`, and clears the sums.
        """
        fixed = result.sums, use, frozenset(result.missing)
        writes = [*self._own, *writes]
        returned = self.once(self._finish, result.samples, fixed=fixed, writes=writes)
        self._is_clear = True
        return returned

    def _finish(self, sums: Sums, use: Any, missing: Any, samples: Tensor) -> Any:
        means = sums.read([i for i in range(self._count + 1) if i not in missing])
        *gradients, loss = map(means.get, range(self._count + 1))
        for layer, moments in zip(self._norm_layers, self.moments.take(), strict=True):
            batch_norm.advance(layer, moments.mean, moments.variance)
        returned = use(gradients, loss, samples)
        sums.clear()
        return returned


def _without_batch(call: Any, fixed: Any, _: None, *shared: Any) -> Any:
    return call(*fixed, *shared)


def _mean_logs(parts: list[tuple[Logs, int]]) -> Logs:
    sizes = [size for _, size in parts]
    return {
        key: np.average([ops.convert_to_numpy(x[key]) for x, _ in parts], 0, sizes)
        for key in (parts[0][0] if parts else ())
    }


# The values of the variables, for each local replica.
Saved = list[list[Tensor]]


class Snapshot:
    def __init__(self, step: Step, variables: Sequence[Variable]) -> None:
        self.variables = list({id(v): v for v in variables}.values())
        self._replicas = [None] * step.replicas.local
        self._read = backend.compiling.compile(step.function(lambda _: self.values()))
        write = functools.partial(assign, self.variables)
        self._write = backend.compiling.compile(step.function(write))

    def values(self) -> list[Tensor]:
        """The values on the replica that calls this."""
        return [read(variable) for variable in self.variables]

    def save(self) -> Saved:
        return self._read(self._replicas) if self.variables else []

    def restore(self, saved: Saved) -> None:
        self._write(saved)
