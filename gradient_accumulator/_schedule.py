"""How many batches make each update."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from gradient_accumulator._checks import check_integer, check_steps

StepsLike: TypeAlias = int | Mapping[int, int]
# Keras counts updates in 32 bits on jax and torch.
LAST_UPDATE = 2**31 - 1


class Schedule:
    """`steps`, checked: a number, or `{update: steps}` from each such update on.

    Attributes:
        pairs: Each first update with its steps, in order.
        most: The largest number of steps.
    """

    def __init__(self, steps: Any, hint: str = "") -> None:
        if isinstance(steps, Mapping):
            self.pairs = _checked_pairs(steps)
        else:
            if callable(steps) or isinstance(steps, list | tuple):
                hint = "A schedule is a dict, such as `{0: 2, 1000: 8}`."
            self.pairs = [(0, check_steps(steps, hint=hint))]
        self.most = max(steps for _, steps in self.pairs)

    @property
    def is_constant(self) -> bool:
        return len(self.pairs) == 1

    def at(self, update: int) -> int:
        """The steps of the window that follows this many updates."""
        return next(steps for first, steps in self.pairs[::-1] if first <= update)

    def lasts(self, update: int) -> float:
        """For how many updates, this one included, `at` stays the same."""
        later = (first for first, _ in self.pairs if first > update)
        return next(later, math.inf) - update

    def get_config(self) -> int | dict[str, int]:
        if self.is_constant:
            return self.most
        return {str(first): steps for first, steps in self.pairs}


def _checked_pairs(schedule: Mapping[Any, Any]) -> list[tuple[int, int]]:
    hint = f"It is in the schedule steps={dict(schedule)!r}."
    pairs = {}
    for key, steps in schedule.items():
        # JSON turns the keys into strings, in a saved model as in a user's settings.
        first = int(key) if isinstance(key, str) and key.isdecimal() else key
        first = check_integer("update", first, 0, LAST_UPDATE, hint)
        pairs[first] = check_steps(steps, hint=hint)
    if 0 not in pairs or len(pairs) < len(schedule):
        raise ValueError(
            "A schedule for `steps` must start at update 0 and name each update once, "
            f"as `{{0: 2, 1000: 8}}` does. Received: steps={dict(schedule)!r}."
        )
    return sorted(pairs.items())
