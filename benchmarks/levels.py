"""What exact batch norm costs and how exact it is, beside the two ways without it."""

import contextlib
import functools
import io
import re
from collections.abc import Callable
from typing import Any

import keras

import gradient_accumulator as ga
from benchmarks import common, peers
from benchmarks.norm_networks import WORKLOADS, Workload


def trainer(workload: Workload, run: str) -> tuple[keras.Model, Callable[[], float]]:
    """A model, and a function that trains it on one window and returns the seconds."""
    model, size = common.fresh(workload.build), workload.micro_batch
    data = workload.data(model)
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
    if run == "floor":
        model.compile(optimizer, workload.loss)
        return model, peers.floor(model, peers.windows_of(data, size, workload.steps))
    if run in ("large batch", "reversed"):
        size *= workload.steps
        data = tuple(x[::-1] for x in data) if run == "reversed" else data
    else:
        options: dict[str, Any] = {}
        if run == "plain":
            options = {"coupled_loss": False, "normalization": "batch"}
        elif run != "auto":
            options["normalization"] = ga.get_normalization("exact_batch", store=run)
        model = ga.get_accumulator("model", model, steps=workload.steps, **options)
    model.compile(optimizer, workload.loss)
    return model, functools.partial(common.timed_fit, model, *data, batch_size=size)


def _time(workload: Workload, runs: list[str], quick: bool) -> dict[str, Any]:
    # The framework's own start would otherwise count against the first run.
    trainer(WORKLOADS["tiny"], "plain")[1]()
    windows = {run: trainer(workload, run)[1] for run in runs}
    first = {run: window() for run, window in windows.items()}
    seconds = common.interleaved(windows, *((1, 0) if quick else (3, 20)))
    return {"first_update": first, "seconds": seconds}


def _peak(workload: Workload, run: str) -> dict[str, Any]:
    common.start_framework()
    _, window = trainer(workload, run)
    with contextlib.redirect_stdout(io.StringIO()) as told:
        peak = common.first_peak(window)
    stored = re.search(r"stores ([\d.]+) MB", told.getvalue())
    return {"peak_mb": peak, "stored_mb": stored and float(stored[1])}


def _distances(workload: Workload, runs: list[str]) -> dict[str, Any]:
    weights = {}
    for run in ("large batch", *runs):
        model, window = trainer(workload, run)
        start = common.flat(model)
        window()
        weights[run] = common.flat(model)
    goal = weights.pop("large batch")
    return {"distances": {k: common.error(x, goal, start) for k, x in weights.items()}}


def measure(
    what: str, network: str, runs: list[str], quick: bool, times: int = 1
) -> list[dict[str, Any]]:
    """`what` is "time", "peak" or a dtype. `times` multiplies the window."""
    workload = WORKLOADS["tiny" if quick else network]
    workload = workload._replace(steps=workload.steps * times)
    window = {"window": workload.steps * workload.micro_batch}
    if what == "time":
        return [window | _time(workload, runs, quick)]
    if what == "peak":
        return [window | _peak(workload, *runs)]
    keras.config.set_floatx(what)
    keras.config.set_dtype_policy(what)
    return [window | _distances(workload, runs)]
