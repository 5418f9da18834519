"""What `verify` returns, and how near counts as exact."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np

from gradient_accumulator._keras import graph
from gradient_accumulator._kernel import Array, Tensor
from gradient_accumulator.testing._clauses import arrays

EXACT = 1e-5
# In half precision, the limit is eight times the gap between numbers near 1.
_HALF_PRECISION = {"float16": 2.0**-7, "bfloat16": 2.0**-4}


@dataclasses.dataclass(frozen=True)
class Report:
    """What :func:`verify` found. It is true if exact, and prints readably."""

    exact: bool
    error: float
    causes: list[str]
    route: str
    reference: str

    def __bool__(self) -> bool:
        return self.exact

    def __str__(self) -> str:
        verdict = "Exact" if self.exact else "Not exact"
        lines = [f"{verdict}: the window is {self.error:.1e} from {self.reference}."]
        lines.append(f"Route: {self.route}.")
        return "\n".join(lines + [f"- {cause}" for cause in self.causes])


class Measurement(NamedTuple):
    """The gradients of a run's updates, groups of state around it, and its logs."""

    gradients: list[Array]
    before: Sequence[Array] = ()
    after: Sequence[Array] = ()
    logs: Mapping[str, Array] | None = None

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(gradient).all() for gradient in self.gradients)

    def distance(self, goal: "Measurement") -> float:
        """The largest relative error: of a gradient, a group's change, or a log."""
        return float(np.max([self.weight_error(goal), *self.log_errors(goal).values()]))

    def log_errors(self, goal: "Measurement") -> dict[str, float]:
        """Each log's relative error, if both runs have logs that should agree."""
        if self.logs is None or goal.logs is None:
            return {}
        errors = dict.fromkeys(self.logs.keys() ^ goal.logs.keys(), 1.0)
        for name in self.logs.keys() & goal.logs.keys():
            errors[name] = _log_error(self.logs[name], goal.logs[name])
        return errors

    def weight_error(self, goal: "Measurement") -> float:
        if [x.shape for x in self.gradients] != [x.shape for x in goal.gradients]:
            return 1.0
        gradients = zip(self.gradients, goal.gradients, strict=True)
        pairs = [(np.linalg.norm(own - wanted), wanted) for own, wanted in gradients]
        for own, before, after in zip(
            self.after, goal.before, goal.after, strict=False
        ):
            # Storing a large value rounds a small change to it, by a few last digits.
            lost = 4 * np.finfo("float32").eps * np.linalg.norm(after)
            gap = np.maximum(0, np.linalg.norm(own - after) - lost)
            pairs.append((gap, after - before))
        # The tiny addend keeps a goal of zero from dividing by zero.
        errors = [gap / (np.linalg.norm(size) + 1e-30) for gap, size in pairs]
        return float(np.max(errors, initial=0))


def _log_error(own: Array, wanted: Array) -> float:
    if own.shape != wanted.shape or (np.isfinite(own) != np.isfinite(wanted)).any():
        return 1.0
    own, wanted = own[np.isfinite(own)], wanted[np.isfinite(wanted)]
    # A log near zero may be a difference of numbers near 1, and have their rounding.
    gap = max(0.0, float(np.linalg.norm(own - wanted)) - 1e-6)
    return gap and gap / float(max(np.linalg.norm(own), np.linalg.norm(wanted)))


def tolerance(model: keras.Model, rounding: float) -> float:
    """The largest error that counts as exact, given the `rounding` measured."""
    dtypes = {layer.compute_dtype for layer in graph.all_layers(model)}
    halves = [limit for dtype, limit in _HALF_PRECISION.items() if dtype in dtypes]
    # Measured rounding is one draw, so it gets a margin. The cap keeps a model whose
    # result depends on the order of its samples from passing that off as rounding.
    return max(EXACT, min(4 * rounding, 1e-3), *halves)


def flat(values: Sequence[Tensor]) -> Array:
    return np.concatenate([[], *(array.ravel() for array in arrays(values))])
