"""What slicing costs a GAN: time and compiling."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import gradient_accumulator as ga
from benchmarks import common, gan

WINDOW, MICRO_BATCH = 256, 4


def _run(kind: str, has_penalty: bool, side: int, window: int) -> tuple[Any, Any]:
    """A model, and the function that times one window of it."""
    steps = window // MICRO_BATCH

    def optimizer() -> keras.Optimizer:
        built_in = steps if kind == "inexact" else None
        return keras.optimizers.SGD(0.2, 0.5, gradient_accumulation_steps=built_in)

    model = common.fresh(lambda: gan.Gan(side, has_penalty, optimizer))
    if kind == "sliced":
        model = ga.get_accumulator("model", model, steps=steps)
    model.compile(keras.optimizers.SGD())
    data = (
        np.tanh(common.normal(window, side, side, 1)),
        common.normal(window, gan.NOISE),
    )
    size = window if kind == "large batch" else MICRO_BATCH
    return model, functools.partial(common.timed_fit, model, *data, batch_size=size)


def _distance(has_penalty: bool, side: int, window: int) -> float:
    (large, train), (sliced, same) = (
        _run(kind, has_penalty, side, window) for kind in ("large batch", "sliced")
    )

    def weights(model: Any) -> Any:
        return np.concatenate([common.flat(model.generator), common.flat(model.critic)])

    start = weights(large)
    train(), same()
    return common.error(weights(sliced), weights(large), start)


def measure(what: str, has_penalty: bool, quick: bool) -> list[dict[str, Any]]:
    side, window = (8, 8) if quick else (32, WINDOW)
    if what == "time":
        runs: dict[str, Callable[[], float]] = {
            kind: _run(kind, has_penalty, side, window)[1]
            for kind in ("sliced", "inexact")
        }
        common.interleaved(runs, 1)
        seconds = common.interleaved(runs, 1 if quick else 3)
        return [{"seconds": seconds, "distance": _distance(has_penalty, side, window)}]
    if common.BACKEND == "torch":
        return [{"compile_seconds": {}}]
    # The images are small here, so that the work doesn't drown the compiling.
    _run("sliced", has_penalty, 8, 2 * MICRO_BATCH)[1]()
    trains = {
        n: _run("sliced", has_penalty, 8, n * MICRO_BATCH)[1]
        for n in (4, 32, 320)[: 1 if quick else 3]
    }
    return [{"compile_seconds": {n: run() - run() for n, run in trains.items()}}]
