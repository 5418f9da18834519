"""Makes the replicas' state alike again, where the framework doesn't keep it so.

Each replica moves its own copy of the seeds, the layer state and the metrics. These are
small, so the host pools them once a window, in float64.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.state import ReplicaState, ReplicaValues
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.update.sums import is_overwritten
from gradient_accumulator._kernel import Variable, is_float


class Drift:
    def __init__(
        self, step: Step, dry_run: DryRun, trained: Sequence[Variable]
    ) -> None:
        self._replicas = replicas = step.replicas
        metrics = step.model.metrics_variables
        moved = [*dry_run.written, *dry_run.written_by_loss, *metrics]
        moved += filter(is_overwritten, trained)
        summed = set(map(id, metrics if replicas.sums_metrics else ()))
        drifts = replicas.total > 1 and not replicas.in_lockstep
        self._state = ReplicaState(
            step, [v for v in moved if drifts and id(v) not in summed]
        )
        self._before: ReplicaValues = []

    def start(self) -> None:
        self._before = self._state.read()

    def end(self) -> None:
        if not (variables := self._state.variables):
            return
        (before,) = _rows(self._before[:1])
        after = self._replicas.gather(_rows(self._state.read()))
        ends = np.cumsum([math.prod(variable.shape) for variable in variables])[:-1]
        parts = zip(
            variables, np.split(before, ends), np.split(after, ends, 1), strict=True
        )
        values = [
            _pooled(v, *part).reshape(v.shape).astype(v.dtype) for v, *part in parts
        ]
        self._state.write([values] * self._replicas.local)
        self._before = []


def _rows(saved: ReplicaValues) -> Any:
    """For each replica, all of its values in one row."""
    rows = [[np.ravel(ops.convert_to_numpy(x)) for x in values] for values in saved]
    return np.stack([np.concatenate(row, dtype="float64") for row in rows])


def _pooled(variable: Variable, before: Any, after: Any) -> Any:
    """A replica that has left a value as it was, having had no samples, has no say."""
    has_moved = after != before
    count, total = has_moved.sum(0), after.sum(0, where=has_moved)
    with np.errstate(all="ignore"):
        if variable.aggregation == "sum":
            pooled = total - np.where(count > 1, (count - 1) * before, 0)
        elif is_float(variable) and not is_overwritten(variable):
            pooled = total / count
        else:
            # A seed that has gone furthest has no draw ahead that any replica has made.
            pooled = after.max(0, where=has_moved, initial=-np.inf)
    return np.where(count, pooled, before)
