"""Runs a summed window level by level, where its network and the space allow that.

All segments but the last go forward before the window's last sweep, and backward after
it. That sweep starts each micro-batch at the last segment, and is otherwise as usual.
So the loss is weighted, checked or coupled just as it is without batch norm.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.analysis.facts import Replan
from gradient_accumulator._engine.segments.cost import NormCost
from gradient_accumulator._engine.segments.network import Network
from gradient_accumulator._engine.segments.passes import Target
from gradient_accumulator._engine.segments.program import (
    Program,
    Unreadable,
    read_program,
)
from gradient_accumulator._engine.segments.space import Layout
from gradient_accumulator._engine.segments.traversal import Traversal
from gradient_accumulator._engine.segments.values import OTHER, Boundary, restored
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.plan import EarlierLevels, Plan
from gradient_accumulator._engine.summing.sweeper import Sweeper
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import Sandbox, losses
from gradient_accumulator._keras.variables import assign
from gradient_accumulator._kernel import Tensor


class LevelByLevel:
    """Two stages. All the routes of one step share them, and their compiled code."""

    def __init__(self, objective: Objective, cost: NormCost) -> None:
        self._objective, self._step, self._cost = objective, objective.step, cost
        self._network: Network | None = None
        self._layout: Layout | None = None

    def prepare(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        """A stage that comes first, so that no other has run if it must replan."""
        if window.is_divided:
            self._network = self._network or self._read(sweeper, window)
            self._layout = self._network.layout(window.micro_batches)
            # The workers must all run the window in the same way.
            if self._step.replicas.most(self._layout is None):
                raise Replan(has_room_for_levels=False)
        return plan

    def forward(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        if not window.is_divided:
            return plan
        network, layout = self._network, self._layout
        assert network is not None
        assert layout is not None
        network.tell_once(layout, self._cost)
        draws = backend.slices.replayable()
        traversal = Traversal(
            network,
            layout,
            [[{OTHER: batch}] for batch in window.micro_batches],
            [np.array(size, self._objective.dtype) for size in window.sizes],
            lambda _, index: draws([index]),
        )
        plan.resources.enter_context(contextlib.closing(traversal))
        traversal.forward(network.segments[:-1])
        return plan._replace(earlier=_Earlier(network, traversal, self._objective))

    def can_do_with_less(self) -> bool:
        """Whether a window whose store has failed is worth another try."""
        is_alone = self._step.replicas.workers == 1
        return is_alone and bool(self._network and self._network.space.shrink())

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

    def _read(self, sweeper: Sweeper, window: Window) -> Network:
        step = self._step

        def predict(inputs: list[Any]) -> Any:
            return step.predict(*inputs)

        def read(batch: Any, _: Sandbox) -> Program | Unreadable:
            # A replica's thread would not hand on a `BaseException`.
            try:
                return read_program(step.model, predict, [{OTHER: batch}])
            except Unreadable as reason:
                return reason

        batches = window.micro_batches[: step.replicas.local]
        positions = {id(v): i for i, v in enumerate(self._objective.variables)}
        target, like = Target(sweeper.sums, positions), step.function(None)
        network, why = None, None
        try:
            if isinstance(program := harness.trace(step, read, batches), Unreadable):
                raise program
            network = Network(program, batches[0], step.store, like, target)
        except Unreadable as reason:
            why = str(reason)
        why = next(filter(None, step.replicas.exchange("the levels", why)), None)
        if why or network is None:
            raise Replan(why_unreadable=why)
        return network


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
