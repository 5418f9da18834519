"""Milliseconds per window of 16 with Adam, for this library and its peers."""

import contextlib
import functools
import time
import warnings
from typing import Any

import keras

import gradient_accumulator as ga
from benchmarks import common, peers
from benchmarks.report import is_exact
from benchmarks.workloads import WORKLOADS, Workload

STEPS = 16


def compiled(name: str, workload: Workload, make: Any, **options: Any) -> keras.Model:
    model = common.fresh(workload.build)
    optimizer = make(gradient_accumulation_steps=STEPS if name == "built-in" else None)
    if name == "model":
        model = ga.get_accumulator("model", model, steps=STEPS)
    elif name == "optimizer":
        optimizer = ga.get_accumulator("optimizer", optimizer, steps=STEPS)
    model.compile(optimizer, workload.loss, **options)
    return model


def check_exact(workload: Workload, scope: Any, options: dict[str, Any]) -> float:
    # With SGD, as Adam would blow up the rounding in gradients that should be zero.
    descent = functools.partial(keras.optimizers.SGD, workload.rate, momentum=0.9)
    goal = compiled("plain", workload, descent)
    with scope():
        model = compiled("model", workload, descent, **options)
    model.set_weights(goal.get_weights())
    start, size = common.flat(goal), workload.micro_batch
    data = workload.data(2 * STEPS * size)
    common.timed_fit(goal, *data, batch_size=STEPS * size)
    common.timed_fit(model, *data, batch_size=size)
    error = common.error(common.flat(model), common.flat(goal), start)
    if not is_exact(error):
        raise AssertionError(f"Not timed: {error:.1e} from the large batch's weights.")
    return error


def measure(workload: str, setup: str, quick: bool) -> list[dict[str, Any]]:
    # Under masks the optimizer strategy is as inexact as the built-in, and says so.
    warnings.simplefilter("ignore", ga.InexactWarning)
    chosen, is_mirrored = WORKLOADS[workload], setup == "two replicas"
    scope = common.two_replicas().scope if is_mirrored else contextlib.nullcontext
    options = {"jit_compile": True} if setup == "xla" else {}
    error = check_exact(chosen, scope, options)
    size, count = chosen.micro_batch, 1 if quick else chosen.windows
    x, y = chosen.data(count * STEPS * size)
    runs, first = {}, {}
    # Keras's own accumulation crashes on two replicas.
    for name in ["built-in"] * (not is_mirrored) + ["model", "optimizer"]:
        with scope():
            model = compiled(name, chosen, keras.optimizers.Adam, **options)
        start = time.perf_counter()
        common.timed_fit(model, x[: STEPS * size], y[: STEPS * size], batch_size=size)
        first[name] = time.perf_counter() - start
        runs[name] = functools.partial(common.timed_fit, model, x, y, batch_size=size)
    batches = [(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)]
    windows = [batches[i : i + STEPS] for i in range(0, len(batches), STEPS)]
    loops = {"floor": peers.floor, "optax": peers.multi_steps}
    for name in ["floor"] + ["optax"] * (common.BACKEND == "jax"):
        plain = compiled("plain", chosen, keras.optimizers.Adam, **options)
        runs[name] = loops[name](plain, windows)
    common.interleaved(runs, rounds=1)
    # Ratios near 1 need more rounds than nine to stand out from the noise.
    seconds = 45 if setup == "default" and not quick else 0
    times = common.interleaved(runs, 1 if quick else 9, seconds)
    milliseconds = {
        k: [round(1000 * t / count, 2) for t in v] for k, v in times.items()
    }
    return [{"error": error, "first_update": first, "milliseconds": milliseconds}]
