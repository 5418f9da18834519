"""Runs a summed window level by level, where its network and the space allow that.

All segments but the last go forward before the window's last sweep, and backward after
it. That sweep starts each micro-batch at the last segment, and is otherwise as usual.
So the loss is weighted, checked or coupled just as it is without batch norm.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.segments.network import Network
from gradient_accumulator._engine.segments.passes import Target
from gradient_accumulator._engine.segments.program import (
    Program,
    Unreadable,
    read_program,
)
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
    """The stage. All the routes of one step share it, and so its compiled functions."""

    def __init__(self, objective: Objective, tell: Callable[[str], None]) -> None:
        self._objective, self._step, self._tell = objective, objective.step, tell
        self._network: Network | None = None
        # Why the last window was left to the sweeps, if not by the user's choice.
        self.obstacle = _obstacle(objective.dry_run) if self._step.store else None
        self._is_readable = bool(self._step.store) and not self.obstacle

    def __call__(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        if window.is_divided and self._is_readable and self._network is None:
            try:
                self._network = self._read(sweeper, window)
            except Unreadable as reason:
                self.obstacle, self._is_readable = str(reason), False
        if (network := self._network) is None or not window.is_divided:
            return plan
        layout = network.layout(window.micro_batches)
        # The workers must all run the window in the same way.
        if self._step.replicas.most(layout is None) or layout is None:
            self.obstacle = "there is no room to store a level"
            return plan
        network.tell_once(layout, self._tell)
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
        found: list[Program | Unreadable] = []

        def predict(inputs: list[Any]) -> Any:
            return step.predict(*inputs)

        def read(batch: Any) -> None:
            # A replica's thread would not hand on a `BaseException`.
            try:
                with Sandbox():
                    found.append(read_program(step.model, predict, [{OTHER: batch}]))
            except Unreadable as reason:
                found.append(reason)

        batches = window.micro_batches[: step.replicas.local]
        with step.replicas.scope():
            backend.compiling.trace(step.function(read), batches)
        if isinstance(found[0], Unreadable):
            raise found[0]
        positions = {id(v): i for i, v in enumerate(self._objective.variables)}
        target = Target(sweeper.sums, positions)
        return Network(found[0], batches[0], step.store, step.function(None), target)


def _obstacle(found: DryRun) -> str | None:
    calls, before_loss = found.calls, found.calls_before_loss
    if len(calls.pooled_layers) > len(before_loss.pooled_layers):
        return "the loss calls batch norm"
    if found.has_hidden_output:
        return "the loss reads a tensor that the model doesn't return"
    return "a layer calls a loss of Keras's" if before_loss.terms else None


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
        given, _ = self._traversal.backward(self._segments)
        return {
            i for i, variable in enumerate(self._variables) if id(variable) in given
        }

    def moments(self) -> list[Tensor]:
        return self._traversal.moments.all()
