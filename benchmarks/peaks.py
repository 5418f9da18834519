"""The peak memory and the time of a new process's first windows, on real models."""

import warnings
from typing import Any

import gradient_accumulator as ga
from benchmarks import common, models
from benchmarks.architectures import ARCHITECTURES, TINY
from benchmarks.tasks import TASKS


def measure(model: str, what: str, run: str, quick: bool) -> list[dict[str, Any]]:
    """`what` is "peak", or "first" for the seconds that the first update takes."""
    warnings.simplefilter("ignore", ga.InexactWarning)
    chosen = TINY if quick else (ARCHITECTURES | TASKS)[model]
    common.start_framework()
    train = models.trainer(models.compiled(chosen, run), chosen, run)
    if what == "first":
        return [{"seconds": common.seconds_of(train)}]
    return [{"peak_mb": common.first_peak(train)}]
