"""The peak memory of a new process's first windows, on real models."""

import warnings
from typing import Any

import gradient_accumulator as ga
from benchmarks import common, models
from benchmarks.architectures import ARCHITECTURES, TINY
from benchmarks.tasks import TASKS


def measure(model: str, run: str, quick: bool) -> list[dict[str, Any]]:
    warnings.simplefilter("ignore", ga.InexactWarning)
    chosen = TINY if quick else (ARCHITECTURES | TASKS)[model]
    common.start_framework()
    train = models.trainer(models.compiled(chosen, run), chosen, run)
    return [{"peak_mb": common.first_peak(train)}]
