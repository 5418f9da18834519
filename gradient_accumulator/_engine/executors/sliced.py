"""Runs the route slice: the whole step once on a window, with its networks sliced."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Compiled, Grads
from gradient_accumulator._checks import Refusal
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.analysis.facts import Replan
from gradient_accumulator._engine.analysis.probes import Probes
from gradient_accumulator._engine.batch import size_of
from gradient_accumulator._engine.executors.sliced_updates import SlicedUpdates
from gradient_accumulator._engine.route import Route
from gradient_accumulator._engine.segments.cost import NormCost
from gradient_accumulator._engine.slicing.leveled_call import Levels
from gradient_accumulator._engine.slicing.slicer import Slicer
from gradient_accumulator._engine.state import Rollback
from gradient_accumulator._engine.step.forward_pass import StopPass
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._keras import call_with, graph
from gradient_accumulator._keras.variables import Sandbox, on_assign
from gradient_accumulator._kernel import Logs, Variable
from gradient_accumulator.normalization._layers import runs_exactly, trained_norms


class SliceExecutor:
    """Compiles and runs the step, and undoes a run that fails or is skipped.

    The step makes its own updates, whose gradients go through `SlicedUpdates`.

    A step in training mode that needs no gradients is a preview, as in `SumExecutor`.
    """

    def __init__(
        self,
        step: Step,
        probes: Probes,
        cost: NormCost,
    ) -> None:
        self._step, self._model, self._updater = step, step.model, step.updater
        self._probes, self._cost = probes, cost
        self._is_preview = step.training and not step.needs_gradients
        self._updates = SlicedUpdates(step)
        self._may_skip = self._updates.may_skip
        # Whether a step that has made updates may have to be undone. That takes a copy
        # of the weights and the optimizers' state, so it is done only where needed.
        self._must_guard = self._is_preview or self._may_skip or step.finds_size
        self._is_guarded = self._must_guard
        is_traced = backend.compiling.is_traced(step.mode)
        self._can_uncompile = is_traced
        self._levels = [
            Levels(
                step.store, cost, step.mode, can_uncompile=is_traced, remat=step.remat
            )
            for _ in range(step.replicas.local)
        ]
        self._shows_inner_results = False
        self._bag_norms: Mapping[keras.Layer, int | None] = {}
        norms = trained_norms(self._model)
        self._has_norms = runs_exactly(step.batch_norm_mode, self._model, norms)
        # How many updates the last run has made.
        self._update_count = 0
        self._rollback = Rollback()
        self._compiled: dict[Any, Compiled] = {}
        # Whether the last run failed after it had changed something for good.
        self.has_changed = False
        self._slicer: Slicer | None = None
        self._hooks = []
        if step.replicas.are_independent:
            self._hooks = backend.trainer.on_replicas(self._model, step.training)

    def run(self, route: Route, shares: list[Any], size: int | None) -> Logs:
        """Takes one batch for each local replica. A `size` of None slices nothing."""
        if self._step.needs_gradients and self._updates.is_outdated:
            self._updates.build()
            self._compiled.clear()
        if self._can_uncompile and not route.is_compiled:
            self._can_uncompile = False
            for levels in self._levels:
                levels.can_uncompile = False
            self._compiled.clear()
        if route.shows_inner_results != self._shows_inner_results:
            self._shows_inner_results = route.shows_inner_results
            self._compiled.clear()
        self._bag_norms = route.bag_norms
        if route.bag_norms:
            size = size or size_of(shares[0])
        if self._step.replicas.are_independent and not size_of(shares[0]):
            return {}
        return self._run(shares, size)

    def describe(
        self, route: Route, is_for_layers: bool, samples: int, size: int
    ) -> str:
        """The line about the last run. `is_for_layers` says that they are the cause."""
        assert self._slicer is not None
        whole = self._slicer.whole
        reasons = [f"{layer!r} {why.reason}" for layer, why in whole.items()]
        if not (is_for_layers and reasons):
            reasons.insert(0, route.reason)
        return messages.slicing(reasons, samples, size, self._slicer.kept)

    def error_for(self, batch: Any, size: int | None) -> str | None:
        """What the step raises for this batch before its first update, if anything.

        It changes nothing, and needs no more memory than `run` would.
        """
        step, model = self._step, self._model
        # Exact batch norm would raise nothing more, and would have to sweep here.
        mode = "frozen" if step.batch_norm_mode == "frozen" else "batch"

        def attempt(batch: Any, _: Sandbox) -> None:
            self.rehearse(batch, size, mode, _stop)

        put_back = backend.trainer.set_gradients_aside(model)
        try:
            with harness.restoring(graph.all_layers(model)):
                harness.trace(step, attempt, [batch])
        except Exception as error:
            if harness.is_final(error):
                raise
            return messages.summary(error)
        finally:
            put_back()
        return None

    def rehearse(
        self, batch: Any, size: int | None, mode: str, collect: Callable[[Grads], None]
    ) -> None:
        """Runs the step with that mode of batch norm, and makes none of its updates.

        `collect` gets the gradients of each. It may end the run with `StopPass`.
        """

        def on_other(optimizer: Any, _: Any) -> None:
            collect(backend.trainer.gradients_in(optimizer))
            # The update of a framework's own optimizer can't be skipped.
            raise StopPass

        step = self._step
        slicer = self._new_slicer(batch, size, mode, None, lambda _: None)
        hooks = step.on_update(lambda _, gradients, __: collect(gradients))
        with (
            contextlib.suppress(StopPass),
            backend.trainer.on_other_optimizer(on_other),
        ):
            call_with(hooks, slicer.run, step.run, batch)

    def _new_slicer(
        self,
        batch: Any,
        size: int | None,
        mode: str | None,
        levels: Levels | None,
        on_inner_gradient: Callable[[str], None],
    ) -> Slicer:
        handler = None if self._shows_inner_results else on_inner_gradient
        return Slicer(
            size,
            mode,
            self._probes,
            self._cost,
            size_of(batch),
            levels,
            handler,
            self._bag_norms,
        )

    def _on_inner_gradient(self, name: str) -> None:
        if backend.compiling.may_reorder(self._step.mode):
            raise Refusal(messages.inner_gradient_in_graph(name))
        if self.has_changed and not (self._can_uncompile or self._is_guarded):
            raise Refusal(messages.late_inner_gradient(name))
        raise Replan(has_inner_gradient=True)

    def _run(self, shares: list[Any], size: int | None) -> Logs:
        # A disk or a device may fill up between one of a step's updates and the next.
        levels, replicas = self._levels[0], self._step.replicas
        may_fail = levels.store not in (None, "memory") and not levels.can_uncompile
        may_fail &= size is not None and (self._has_norms or bool(levels.known))
        self._is_guarded = self._must_guard or (may_fail and self._update_count != 1)
        self._update_count = 0
        key = tuple(map(size_of, shares)), size
        is_new = key not in self._compiled
        if is_new:
            self._compiled[key] = self._compile(size)
        self.has_changed = False
        if self._is_guarded:
            self._rollback.start()
            self._rollback.note(*self._model.trainable_variables)
        if self._is_guarded or is_new or may_fail:
            self._rollback.note_layers(graph.all_layers(self._model))
        if replicas.local > 1 and (
            self._is_guarded or not self._can_uncompile or is_new
        ):
            # Read from inside a replica, a metric would show only that one's part.
            model = self._model
            self._rollback.note(
                *model.non_trainable_variables, *model.metrics_variables
            )
        if self._may_skip:
            self._updates.is_finite.assign(True)
        try:
            # A replica's number is the key of a dict, which gets into a trace as it is.
            by_replica = self._compiled[key]([{i: x} for i, x in enumerate(shares)])
            # Keras would drop an error that shows only when the logs are read.
            if self._is_guarded or is_new:
                for variable in self._model.trainable_variables[:1]:
                    backend.buffers.wait(variable)
        except BaseException as error:
            # A trace that is given up has made none of its updates.
            self.has_changed &= not isinstance(error, Replan)
            if self._is_guarded or not self.has_changed:
                self._rollback.restore()
            self.has_changed &= not self._is_guarded
            if is_new:
                del self._compiled[key]
            if self._step.training:
                replicas.fail_alone(error)
            raise
        return self._finish(mean_logs(by_replica))

    def _compile(self, size: int | None) -> Compiled:
        call = functools.partial(self._call, size)
        function = self._step.function(call)
        state = [*function.state, *self._updater.variables, self._updates.is_finite]
        # Like Keras, this lets the step reuse the buffers that it replaces.
        donated = () if self._is_guarded else state
        mode = function.mode if self._can_uncompile else "eager"
        return backend.compiling.compile(
            function._replace(mode=mode, state=state, donated=donated)
        )

    def _call(self, size: int | None, share: dict[int, Any]) -> Logs:
        step, ((index, batch),) = self._step, share.items()
        mode, levels = step.batch_norm_mode, self._levels[index]
        slicer = self._new_slicer(batch, size, mode, levels, self._on_inner_gradient)
        self._slicer = self._slicer if index else slicer
        self._updates.start()
        hooks = [*step.on_update(self._on_update), on_assign(self._on_assign)]
        hooks += self._hooks
        other = backend.trainer.on_other_optimizer(self._on_other_update)
        with other, contextlib.closing(slicer):
            logs: Logs = call_with(hooks, slicer.run, step.run, batch)
        self._updates.end()
        return logs

    def _on_assign(self, variable: Variable) -> None:
        # Until its first update, any run may find that it must run in another way.
        if self._is_guarded or not self.has_changed:
            self._rollback.note(variable)

    def _before_update(self) -> None:
        # From here on, it is too late to run the window in another way.
        self.has_changed = True
        self._update_count += 1

    def _on_other_update(self, optimizer: Any, save: Any) -> None:
        self._before_update()
        if self._is_guarded:
            self._rollback.note_other(optimizer, save)
        self._updates.average_in_place(optimizer)

    def _on_update(
        self, optimizer: Any, gradients: Grads, variables: list[Variable]
    ) -> Grads | None:
        if self._is_preview:
            return None
        self._updates.build_for(optimizer, variables)
        self._before_update()
        if self._is_guarded:
            self._rollback.note(*variables, *optimizer.variables)
        return self._updates.gradients_for(optimizer, gradients, variables)

    def _finish(self, logs: Logs) -> Logs:
        model = self._model
        self._updates.warn_if_none()
        if self._is_preview:
            self._rollback.restore(but=model.metrics_variables)
        elif self._may_skip and self._step.replicas.most(not self._went_well(logs)):
            self._rollback.restore(but=self._updates.kept_by_skip())
            self._updater.count_skipped()
            results = model.get_metrics_result()
            logs |= {key: results[key] for key in logs.keys() & results.keys()}
        self._rollback.drop()
        return logs

    def _went_well(self, logs: Logs) -> bool:
        """Whether the gradients and losses were finite, and all state has stayed so."""
        losses = [ops.convert_to_tensor(x) for key, x in logs.items() if "loss" in key]
        changes = [
            ops.logical_or(ops.isfinite(v), ops.logical_not(ops.isfinite(old)))
            for v, old in self._rollback.before(self._model.weights)
            if _kernel.is_float(v)
        ]
        checks = [self._updates.is_finite.value, *map(ops.isfinite, losses), *changes]
        return bool(ops.all(ops.stack(list(map(ops.all, checks)))))


def _stop(_: Grads) -> None:
    raise StopPass


def mean_logs(by_replica: list[Logs]) -> Logs:
    """As Keras reduces them."""
    first, *others = by_replica
    if not others:
        return dict(first)
    return dict(
        keras.tree.map_structure(lambda *xs: ops.mean(ops.stack(xs), 0), *by_replica)
    )
