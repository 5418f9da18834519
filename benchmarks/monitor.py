"""What the logs of `monitor` cost."""

import functools
from typing import Any

import keras

import gradient_accumulator as ga
from benchmarks import common
from benchmarks.workloads import WORKLOADS

STEPS = 16
NAMES = ["gradient_norm", "clipped", "noise_scale"]
RUNS = {"none": [], "two": NAMES[:2], "three": NAMES}
WORKLOAD = WORKLOADS["transformer"]


def watched(names: list[str]) -> keras.Model:
    model, optimizer = common.fresh(WORKLOAD.build), keras.optimizers.Adam()
    options = {"steps": STEPS, "clipper": "global_norm", "monitor": names}
    model = ga.get_accumulator("model", model, **options)
    model.compile(optimizer, WORKLOAD.loss)
    return model


def measure(quick: bool) -> list[dict[str, Any]]:
    size = WORKLOAD.micro_batch
    data = WORKLOAD.data((1 if quick else WORKLOAD.windows) * STEPS * size)
    fit = functools.partial(common.timed_fit, batch_size=size)
    runs: dict[str, Any] = {
        kind: functools.partial(fit, watched(names), *data)
        for kind, names in RUNS.items()
    }
    common.interleaved(runs, rounds=0 if quick else 2)
    times = common.interleaved(runs, 1 if quick else 15, 0 if quick else 60)
    milliseconds = {kind: [round(1000 * x, 1) for x in times[kind]] for kind in times}
    return [{"milliseconds": milliseconds}]
