"""Runs a summed window level by level, where its network and the space allow that.

All segments but the last go forward before the window's last sweep, and backward after
it. That sweep starts each micro-batch at the last segment, and is otherwise as usual.
So the loss is weighted, checked or coupled just as it is without batch norm.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, cast

import keras
import numpy as np
import optree

from gradient_accumulator._backends import backend
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.analysis.facts import Replan
from gradient_accumulator._engine.batch import bytes_of, size_of
from gradient_accumulator._engine.segments.cost import NormCost
from gradient_accumulator._engine.segments.network import Network, StaleReading
from gradient_accumulator._engine.segments.passes import Target
from gradient_accumulator._engine.segments.program import Program, Unreadable
from gradient_accumulator._engine.segments.reader import read_program
from gradient_accumulator._engine.segments.space import Layout
from gradient_accumulator._engine.segments.store_file import StoreError
from gradient_accumulator._engine.segments.traversal import Traversal
from gradient_accumulator._engine.segments.values import (
    OTHER,
    Boundary,
    Value,
    restored,
)
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.plan import EarlierLevels, Plan
from gradient_accumulator._engine.summing.sweeper import Sweeper
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import Sandbox, losses
from gradient_accumulator._keras.variables import assign
from gradient_accumulator._kernel import Tensor

_ELSEWHERE = "another worker can't read the network"


class LevelByLevel:
    """All the routes of one step share this, and its compiled code."""

    def __init__(self, objective: Objective, cost: NormCost) -> None:
        self._objective, self._step, self._cost = objective, objective.step, cost
        self._network: Network | None = None
        self._layout: Layout | None = None
        self._is_merged = False

    def prepare(self, may_merge: bool, sweeper: Sweeper, window: Window) -> Window:
        """Returns the window as it is to run. No stage has run yet, if it must replan.

        `may_merge` says whether the loss can take several micro-batches as one.
        """
        if not window.is_divided:
            return window
        replicas, why = self._step.replicas, None
        try:
            merged = self._merged(may_merge and replicas.total == 1, sweeper, window)
        except Unreadable as reason:
            why = str(reason)
        else:
            assert self._network is not None
            self._layout = self._network.layout(window.micro_batches)
        # The workers must all run the window in the same way.
        if trouble := replicas.most(2 if why else self._layout is None):
            if trouble == 1:
                raise Replan(has_room_for_levels=False)
            why = next(filter(None, replicas.exchange("the levels", why)), _ELSEWHERE)
            raise Replan(why_unreadable=why)
        return merged

    def _merged(self, may_merge: bool, sweeper: Sweeper, window: Window) -> Window:
        step, batches = self._step, window.micro_batches
        if self._network is None:
            positions = {id(v): i for i, v in enumerate(self._objective.variables)}
            target, like = Target(sweeper.sums, positions), step.function(None)
            first = [{OTHER: batches[0]}]
            self._network = Network(
                self._read,
                first,
                batches[0],
                step.store,
                like,
                target,
                bool(step.remat),
            )
        network, count = self._network, 1
        if may_merge and network.merging.is_on and window.can_be_merged():
            copied = sum(map(bytes_of, optree.tree_leaves(batches)))
            scale = max(map(network.scale, batches))
            count = network.merging.count(len(batches), scale, copied)
        merged = functools.cache(window.merged)
        try:
            count = network.prepare(lambda n: _inputs(merged(n)), count, self._read)
        except StaleReading:
            self._network = None
            return self._merged(may_merge, sweeper, window)
        self._is_merged = count > 1
        return merged(count)

    def forward(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        if not window.is_divided:
            return plan
        network, layout = self._network, self._layout
        assert network is not None
        assert layout is not None
        network.tell_once(layout, self._cost)
        draws = backend.slices.replayable()
        weights = window.sizes
        if self._objective.takes_share:
            weights = [size and window.samples for size in weights]
        traversal = Traversal(
            network,
            layout,
            _inputs(window),
            [np.array(weight, self._objective.dtype) for weight in weights],
            lambda _, index: draws([index]),
        )
        plan.resources.enter_context(contextlib.closing(traversal))
        traversal.forward(network.segments[:-1])
        return plan._replace(earlier=_Earlier(network, traversal, self._objective))

    def can_do_with_less(self, error: BaseException) -> bool:
        """Whether a window that has failed is worth a try with less disk or memory."""
        if self._network is None or self._step.replicas.workers > 1:
            return False
        if isinstance(error, StoreError):
            return self._network.space.shrink()
        was_merged, self._is_merged = self._is_merged, False
        if was_merged and backend.devices.is_out_of_memory(error):
            self._network.merging.is_on = False
            return True
        return False

    def resume(self, boundary: Boundary) -> Any:
        """The model's prediction, from what the earlier segments have stored."""
        assert self._network is not None
        program, last = self._network.program, self._network.segments[-1]
        with Sandbox() as sandbox:
            values, _ = last.run(boundary)
        assign([v for v, _ in sandbox.writes], [value for _, value in sandbox.writes])
        losses.clear_added_losses(self._step.model)
        for key, layer in program.adders.items():
            keras.Layer.add_loss(layer, restored(values[key]))
        return program.result(values)

    def _read(self, inputs: list[Value]) -> Program:
        step = self._step

        def predict(inputs: list[Any]) -> Any:
            return step.predict(*inputs)

        def read(batch: Any, _: Sandbox) -> Program:
            arguments = step.model, predict, [{OTHER: batch}]
            if step.remat is None:
                return read_program(*arguments)
            return cast(Program, step.remat.read(*arguments, size_of(batch)))

        program = harness.trace(step, read, [inputs[0][OTHER]] * step.replicas.local)
        layers = self._objective.calls.pooled_layers
        if [*map(id, program.norms)] != [*map(id, layers)]:
            raise ValueError(messages.irregular_calls(step.model))
        return program


def _inputs(window: Window) -> list[list[Value]]:
    return [[{OTHER: batch}] for batch in window.micro_batches]


class _Earlier(EarlierLevels):
    def __init__(
        self, network: Network, traversal: Traversal, objective: Objective
    ) -> None:
        *self._segments, self._last = network.segments
        self._traversal, self._variables = traversal, objective.variables

    def boundaries(self) -> Iterator[Boundary]:
        moments = self._traversal.moments.tensors(self._last.norms)
        stored = self._traversal.stored(self._last.takes)
        return map(functools.partial(Boundary, moments=moments), stored)

    def take(self, index: int, gradient: Boundary) -> None:
        self._traversal.give(self._last, index, gradient)

    def backward(self) -> set[int]:
        by_variable, _ = self._traversal.backward(self._segments)
        return {
            i
            for i, variable in enumerate(self._variables)
            if id(variable) in by_variable
        }

    def moments(self) -> list[Tensor]:
        return self._traversal.moments.all()
