"""Peak memory and time on an activation-heavy network, for one run per process."""

from collections.abc import Iterator
from typing import Any

import keras
from keras import layers

import gradient_accumulator as ga
from benchmarks import common

MICRO_BATCH = 4


def network(side: int, has_norms: bool) -> keras.Model:
    model = keras.Sequential([keras.Input((side, side, 1))])
    for index in range(10):
        model.add(layers.Conv2D(32, 1, activation="tanh"))
        if has_norms and index in (0, 5):
            model.add(layers.BatchNormalization())
    model.add(layers.Conv2D(1, 1, activation="sigmoid"))
    return model


def stream(size: int, side: int) -> Iterator[tuple[Any, Any]]:
    """Makes each batch anew, so that whoever keeps batches pays for them."""
    while True:
        x = common.normal(size, side, side, 1)
        yield x, (x > 0).astype("float32")


def measure(run: str, steps: int, quick: bool) -> list[dict[str, Any]]:
    side = 8 if quick else 128
    common.start_framework()
    model = network(side, has_norms=run == "exact_batch")
    size, batches = MICRO_BATCH, steps
    if run == "large batch":
        size, batches = steps * MICRO_BATCH, 1
    elif run != "micro-batch":
        normalization = (
            ga.get_normalization(run, store=None) if run == "exact_batch" else None
        )
        model = ga.get_accumulator(
            "model", model, steps=steps, normalization=normalization
        )
    model.compile("adam", "mse")
    seconds: list[float] = []

    def train() -> float:
        # Two micro-batches have everything compiled, and then show the time without it.
        for count in (min(batches, 2), min(batches, 2), batches):
            data = stream(size, side)
            seconds.append(common.timed_fit(model, data, steps_per_epoch=count))
        return seconds[-1]

    peak, _ = common.peak_growth(train)
    first, second, whole = seconds
    samples = steps * MICRO_BATCH
    return [
        {
            "peak_mb": peak,
            "inputs_mb": samples * side * side * 2 * 4 / 2**20,
            "gradients_mb": model.count_params() * 4 / 2**20,
            "ms_per_sample": 1000 * whole / samples,
            "compile_seconds": first - second,
        }
    ]
