"""Milliseconds per window of 16 with Adam, for this library and its peers."""

import functools
from typing import Any

import keras

import gradient_accumulator as ga
from benchmarks import common, peers
from benchmarks.figures import is_exact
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


def check_exact(workload: Workload, options: dict[str, Any]) -> float:
    # With SGD, as Adam would blow up the rounding in gradients that should be zero.
    descent = functools.partial(keras.optimizers.SGD, workload.rate, momentum=0.9)
    goal = compiled("plain", workload, descent)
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


def fits(workload: Workload, windows: int, **options: Any) -> dict[str, peers.Loop]:
    """For the built-in and each strategy, a function that times one `fit`."""
    size, runs = workload.micro_batch, dict[str, peers.Loop]()
    x, y = workload.data(windows * STEPS * size)
    for name in ("built-in", "model", "optimizer"):
        model = compiled(name, workload, keras.optimizers.Adam, **options)
        runs[name] = functools.partial(common.timed_fit, model, x, y, batch_size=size)
    return runs


def measure(workload: str, setup: str, quick: bool) -> list[dict[str, Any]]:
    chosen = WORKLOADS[workload]
    options = {"jit_compile": True} if setup == "xla" else {}
    error = check_exact(chosen, options)
    size, count = chosen.micro_batch, 1 if quick else chosen.windows
    runs = fits(chosen, count, **options)
    windows = peers.windows_of(chosen.data(count * STEPS * size), size, STEPS)
    loops = {"floor": peers.floor, "optax": peers.multi_steps}
    for name in ["floor"] + ["optax"] * (common.BACKEND == "jax"):
        plain = compiled("plain", chosen, keras.optimizers.Adam, **options)
        runs[name] = loops[name](plain, windows)
    common.interleaved(runs, rounds=1)
    # Ratios near 1 need more rounds than nine to stand out from the noise.
    times = common.interleaved(runs, *((1, 0) if quick else (9, 25)))
    milliseconds = {
        k: [round(1000 * t / count, 2) for t in v] for k, v in times.items()
    }
    return [{"error": error, "milliseconds": milliseconds}]
