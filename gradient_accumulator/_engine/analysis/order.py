"""Finds out whether a window's gradient depends on the order of its batches.

A loader may stack two halves in each batch, or add indices of the batch's own rows.
Joining such batches gives no large batch of that loader's. What can be joined is a set
of samples, whose order doesn't matter. So the check joins the batches in two orders.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.replicas import Replicas, WorkerFailed, WorkerLost
from gradient_accumulator._checks import Refusal
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._keras import Hook, Sandbox, call_with, random
from gradient_accumulator._keras.variables import current
from gradient_accumulator._kernel import Array, Tensor, Variable

T = TypeVar("T")
# Takes the positions of the batches to join, and a shift for all seeds. It returns
# numbers that stand for the gradient, whatever the order is.
Measure = Callable[[Sequence[int], int], Array]


class OrderCheck:
    """`tolerance` is the share of a gradient that may be rounding."""

    def __init__(self, replicas: Replicas, tolerance: float) -> None:
        self._replicas, self._tolerance = replicas, tolerance
        self._draws_integers = False

    def __call__(self, measure: Measure, count: int) -> None:
        """Raises if the order of `count` batches matters. It changes no state."""
        # Two halves that swap places may give the same again, so this takes three.
        few = [0, 1, 2 % count]
        with random.python_state_kept():
            # The code may be written for the window's size, and fail on any other.
            for order in (few, list(range(count)))[: 1 + (count != len(few))]:
                if (first := self._measured(measure, order)) is not None:
                    if self._depends_on_order(measure, order, first):
                        raise Refusal(messages.own_layout())
                    return

    def _depends_on_order(self, measure: Measure, order: list[int], first: Any) -> bool:
        def differs(other: list[int], shift: int = 0) -> bool:
            second = self._measured(measure, other, shift)
            gap = 0 if second is None else np.linalg.norm(first - second)
            return bool(
                self._replicas.most(gap > self._tolerance * np.linalg.norm(first))
            )

        a, b, *rest = order
        if not differs([b, a, *rest]):
            return False
        # Each drawn integer is zero here, which may be an index of the first sample.
        if self._draws_integers and not differs([a, *rest, b]):
            return False
        # Any numbers that are still drawn go to other samples in another order.
        return not differs(order, shift=1)

    def _measured(self, measure: Measure, order: list[int], shift: int = 0) -> Any:
        """Returns None if the code fails on any worker, which shows nothing."""
        result = None
        try:
            with backend.slices.aside(), backend.devices.full_precision():
                result = measure(order, shift)
        except Exception as error:
            is_ours = harness.is_final(error) and not backend.devices.is_out_of_memory(
                error
            )
            if is_ours or isinstance(error, WorkerFailed | WorkerLost):
                raise
        has_failed = result is None or not np.isfinite(result).all()
        return None if self._replicas.most(has_failed) else result

    def without_draws(
        self, seeds: list[Variable], shift: Tensor, function: Callable[[], T]
    ) -> T:
        """Runs `function` so that the usual draws are the same for every sample."""
        hooks: list[Hook] = [
            *random.alike_for_all(lambda: setattr(self, "_draws_integers", True)),
            *backend.slices.no_draws(),
            *backend.slices.no_dropout(lambda: None),
        ]
        shifted = [(v, random.shifted(current(v), shift)) for v in seeds]
        with Sandbox(shifted), backend.slices.replayable()([shift]):
            return call_with(hooks, function)
