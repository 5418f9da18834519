"""Traces `keras.ops.cond`, whose condition may be known only from the totals.

Both branches run, so that the totals of each are found. A gradient must not go through
the one that isn't taken, which may well divide by zero. So once the totals are known,
the last sweep is traced with each condition's outcome.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from gradient_accumulator._backends.traces import Untraceable
from gradient_accumulator._keras import call_with
from gradient_accumulator._keras.variables import on_assign
from gradient_accumulator._kernel import Tensor


class Branches:
    """Stands in for each `cond` of one run, with these `outcomes` if there are any.

    Attributes:
        conditions: That of each call so far.
        either: Their results by `where`, so that all traces have the same operations.
    """

    def __init__(self, outcomes: Sequence[bool] = ()) -> None:
        self._outcomes = outcomes
        self.conditions: list[Tensor] = []
        self.either: list[Any] = []

    def __call__(self, condition: Any, *branches: Callable[[], Any]) -> Any:
        if not ops.is_tensor(condition):
            return branches[0 if condition else 1]()
        results = [call_with([on_assign(_refuse_write)], branch) for branch in branches]
        index, condition = len(self.conditions), ops.cast(condition, "bool")
        self.conditions.append(condition)

        def pick(one: Any, other: Any) -> Any:
            if one is None:
                return None
            self.either.append(either := ops.where(condition, one, other))
            if not self._outcomes:
                return either
            return ops.cast(one if self._outcomes[index] else other, either.dtype)

        return keras.tree.map_structure(pick, *results)


def _refuse_write(variable: Any) -> None:
    raise Untraceable(f"writes to {variable.path!r} in a branch")
