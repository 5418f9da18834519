"""Adds up the batches that `train_on_batch` holds, each as it comes.

A held batch needs logs at once, and a preview for those costs a forward pass. Where the
window is a plain sum, the batch can run for real instead. Its weight may depend on the
batches still to come, so the window is taken to be like the one before. If it turns out
otherwise, or the weights change meanwhile, the work is dropped and all of it runs anew.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis import sketch, stock
from gradient_accumulator._engine.batch import sample_shapes
from gradient_accumulator._engine.route import Route
from gradient_accumulator._engine.state import ReplicaState, ReplicaValues
from gradient_accumulator._engine.step.forward_pass import WindowContext
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.sweeper import Sweeper
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras.variables import local_variable, read
from gradient_accumulator._kernel import Logs, Tensor, Variable


class _Form(NamedTuple):
    """All that a plain sum's weights depend on."""

    objective: Objective
    batch_sizes: list[int]
    shapes: Any

    @classmethod
    def of(cls, objective: Objective, window: Window) -> "_Form":
        shapes = sample_shapes(window.micro_batches[0])
        return cls(objective, window.batch_sizes, shapes)


class Done(NamedTuple):
    """The part of a window that is in the sums."""

    batches: list[Any]
    micro_batches: int
    # As in `WindowResult`.
    missing: set[int]
    # The seeds and a sketch of the weights, from before the first batch.
    seeds: ReplicaValues
    weights: Any


class EarlyBatches:
    def __init__(self, objective: Objective, sweeper: Sweeper) -> None:
        self._objective, self._step, self._sweeper = objective, objective.step, sweeper
        self._seeds = ReplicaState(self._step, objective.dry_run.written)
        self._expected: tuple[_Form, WindowContext] | None = None
        self._done: Done | None = None
        self._have_weights_moved = False

    @functools.cached_property
    def _is_possible(self) -> bool:
        """Whether a batch changes only sums, and its loss is the one it has alone."""
        step, dry_run = self._step, self._objective.dry_run
        has_more = (
            step.has_own_step
            or step.has_opaque_metrics()
            or step.trim_padding
            or step.finds_size
            or step.updater.skip_nonfinite
            or step.replicas.total > 1
            or dry_run.layer_state
            or any(term.is_sum for term in dry_run.calls.terms)
        )
        is_stock = all(stock.is_from_keras(type(x)) for x in step.model.metrics)
        return step.needs_gradients and is_stock and not has_more

    def expect(
        self, route: Route, objective: Objective, window: Window, context: WindowContext
    ) -> None:
        """Takes the next window to be like this one."""
        is_plain = _only_sums(route) and all(x is None for x in context[1:])
        is_open = is_plain and not self._have_weights_moved
        self._expected = (_Form.of(objective, window), context) if is_open else None

    def add(self, part: Window, index: int) -> Logs | None:
        """Runs the window's batch at this index, if it can, and returns its logs."""
        done = self._done if index else None
        is_next = index == (len(done.batches) if done else 0)
        if not (self._expected and is_next and self._is_possible):
            return None
        (objective, sizes, shapes), context = self._expected
        if _Form.of(objective, part)[1:] != (sizes[index : index + 1], shapes):
            return None
        # Until the batch has gone through, the sums are of no use.
        self._done, sweeper = None, self._sweeper
        plan = sweeper.start(part, contextlib.ExitStack(), goes_on=bool(done))
        if done is None:
            everything = set(range(len(objective.variables)))
            seeds, weights = self._seeds.read(), self._once(self._open)
            done = Done([], 0, everything, seeds, sketch.on_host(weights))
        result = sweeper.accumulate(objective, part, plan._replace(context=context))
        logs = self._once(self._set_aside)
        self._done = done._replace(
            batches=done.batches + list(part.batches),
            micro_batches=done.micro_batches + len(part.sizes),
            missing=done.missing & result.missing,
        )
        return dict(logs)

    def take(self, route: Route, objective: Objective, window: Window) -> Done | None:
        """What is done of this window, which then counts in the sums and metrics."""
        done, self._done = self._done, None
        if not (done and self._expected and _starts_with(window, done.batches)):
            return None
        is_expected = self._expected[0] == _Form.of(objective, window)
        if is_expected and _only_sums(route) and window.has_one_shape():
            weights = sketch.on_host(self._once(self._sketch))
            if np.array_equal(weights, done.weights, equal_nan=True):
                self._once(self._put_back)
                return done
            # Another model trains some of them, as in a GAN, and will do so again.
            self._have_weights_moved = True
        self._seeds.write(done.seeds)
        return None

    def _once(self, function: Any) -> Any:
        writes = [*self._sweeper.sums.of_loss, *(kept for _, kept in self._aside)]
        return self._sweeper.once(function, writes=writes)

    @functools.cached_property
    def _aside(self) -> list[tuple[Variable, Variable]]:
        """Each variable that a batch's logs read, and what earlier batches added."""
        model = self._step.model
        tracked = set(map(id, self._step.loss_tracker.variables))
        metrics = [v for v in model.metrics_variables if id(v) not in tracked]
        each = [*self._sweeper.sums.of_loss, *metrics]
        with self._step.replicas.scope():
            return [(v, local_variable(v.shape, v.dtype, "aside")) for v in each]

    def _sketch(self) -> Tensor:
        values = (backend.gradients.detached(read(v)) for v in self._step.model.weights)
        rows = (sketch.sketch(ops.cast(x, self._objective.dtype)) for x in values)
        return ops.concatenate([ops.reshape(x, [-1]) for x in rows])

    def _open(self) -> Tensor:
        backend.buffers.clear([kept for _, kept in self._aside])
        return self._sketch()

    def _set_aside(self) -> Logs:
        of_loss = self._sweeper.sums.of_loss
        total, weight = map(backend.buffers.total, of_loss)
        self._step.track_loss(ops.divide_no_nan(total, weight), 1.0)
        # The next call of `train_on_batch` resets the metrics.
        for variable, kept in self._aside:
            kept.assign_add(variable)
        backend.buffers.clear(of_loss)
        return dict(self._step.model.get_metrics_result())

    def _put_back(self) -> None:
        for variable, kept in self._aside:
            variable.assign_add(kept)


def _only_sums(route: Route) -> bool:
    has_more = route.is_checked or route.batch_norm or route.chunks_head
    return route.name == "sum" and not (has_more or route.falls_back)


def _starts_with(window: Window, batches: list[Any]) -> bool:
    both = window.batches[: len(batches)], batches
    ours, theirs = ([*map(id, optree.tree_leaves(x))] for x in both)
    return ours == theirs
