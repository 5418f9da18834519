"""What `verify` returns, and how near counts as exact."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator._engine import messages
from gradient_accumulator._keras import graph
from gradient_accumulator._kernel import Tensor
from gradient_accumulator.testing._clauses import Array, arrays

_EXACT = 1e-5
# In half precision, the limit is eight times the gap between numbers near 1.
_HALF_PRECISION = {"float16": 2.0**-7, "bfloat16": 2.0**-4}
# In float16, this is large enough to keep small gradients, yet doesn't overflow.
_LOSS_SCALE = 256.0
_NOT_FINITE = "The gradient isn't finite, so nothing can be compared. Check the data."
_NOTHING_FOUND = (
    'No layer or loss was found at fault. If the step is sliced, see "What slicing can '
    'miss" in the manual; if the model is badly conditioned, try it in float64.'
)


@dataclasses.dataclass(frozen=True)
class Report:
    """What :func:`verify` found. It is true if exact, and prints readably."""

    exact: bool
    error: float
    causes: list[str]

    def __bool__(self) -> bool:
        return self.exact

    def __str__(self) -> str:
        verdict = "Exact" if self.exact else "Not exact"
        lines = [f"{verdict}: the window is {self.error:.1e} from the large batch."]
        return "\n".join(lines + [f"- {cause}" for cause in self.causes])


class Measurement(NamedTuple):
    """The gradients of a run's updates, and groups of state before and after it."""

    gradients: list[Array]
    before: Sequence[Array] = ()
    after: Sequence[Array] = ()

    def distance(self, goal: "Measurement") -> float:
        """The largest relative error: of a gradient, or of a group's change."""
        if [x.shape for x in self.gradients] != [x.shape for x in goal.gradients]:
            return 1.0
        gradients = zip(self.gradients, goal.gradients, strict=True)
        pairs = [(np.linalg.norm(found - size), size) for found, size in gradients]
        for found, before, after in zip(
            self.after, goal.before, goal.after, strict=False
        ):
            # Storing a large value rounds a small change to it, by a few last digits.
            lost = 4 * np.finfo("float32").eps * np.linalg.norm(after)
            gap = np.maximum(0, np.linalg.norm(found - after) - lost)
            pairs.append((gap, after - before))
        # The tiny addend keeps a goal of zero from dividing by zero.
        errors = [gap / (np.linalg.norm(size) + 1e-30) for gap, size in pairs]
        return float(np.max(errors, initial=0))


def report(
    model: keras.Model,
    whole: Any,
    large: Callable[[Any], Measurement],
    window: Callable[[], Measurement],
    blame: Callable[[float], list[str]],
) -> Report:
    """Compares `window()` with `large(whole)`. `blame(tolerance)` finds the causes."""
    goal = large(whole)
    error = window().distance(goal)
    if error <= _EXACT:
        return Report(True, error, [])
    if large(whole).distance(goal) > _tolerance(model, 0):
        return Report(False, error, [messages.unreplayable()])
    # The same batch in reverse shows how much of the distance is only rounding.
    backward = optree.tree_map(lambda a: ops.flip(a, 0) if len(a.shape) else a, whole)
    tolerance = _tolerance(model, large(backward).distance(goal))
    if error <= tolerance:
        return Report(True, error, [])
    if not math.isfinite(error):
        return Report(False, error, [_NOT_FINITE])
    return Report(
        False, error, list(dict.fromkeys(blame(tolerance))) or [_NOTHING_FOUND]
    )


def _tolerance(model: keras.Model, rounding: float) -> float:
    dtypes = {layer.compute_dtype for layer in graph.all_layers(model)}
    halves = [limit for dtype, limit in _HALF_PRECISION.items() if dtype in dtypes]
    # Measured rounding is one draw, so it gets a margin. The cap keeps a model whose
    # result depends on the order of its samples from passing that off as rounding.
    return max(_EXACT, min(4 * rounding, 1e-3), *halves)


def loss_scale(model: keras.Model) -> float:
    is_float16 = any(x.compute_dtype == "float16" for x in graph.all_layers(model))
    return _LOSS_SCALE if is_float16 else 1.0


def flat(values: Sequence[Tensor]) -> Array:
    return np.concatenate([[], *(array.ravel() for array in arrays(values))])
