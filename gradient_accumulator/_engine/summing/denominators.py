"""The stage that counts what each loss term is divided by in the large batch."""

from typing import Any

from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.plan import Plan
from gradient_accumulator._engine.summing.sweeper import Sweeper
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import Sandbox
from gradient_accumulator._kernel import Tensor


class Denominators:
    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    def __call__(self, sweeper: Sweeper, window: Window, plan: Plan) -> Plan:
        if not self._must_count(window):
            return plan
        # Counts need only masks and shapes, so a compiled run drops the network.
        counts = sweeper.compiled(self._count, is_pure=True)(window.micro_batches)
        total = self._objective.step.replicas.over_workers(
            backend.buffers.add_up(counts)
        )
        return plan.with_context(denominators=total)

    def _must_count(self, window: Window) -> bool:
        objective = self._objective
        means = [term for term in objective.calls.terms if not term.is_sum]
        if objective.weighs_by_denominator or not means:
            return False
        is_even = all(term.is_regular for term in means) and window.has_one_shape()
        # Workers must all decide alike, but each sees only its own micro-batches.
        return bool(objective.step.replicas.most(not is_even))

    def _count(self, batch: Any) -> Tensor:
        with Sandbox():
            _, seen = self._objective.watch(self._objective.forward, batch)
        return ops.stack(seen.denominators())
