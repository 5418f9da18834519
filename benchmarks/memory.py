"""Peak memory on an activation-heavy network, for one run per process."""

from collections.abc import Iterator
from typing import Any

import keras
from keras import layers

import gradient_accumulator as ga
from benchmarks import common

MICRO_BATCH = 4


def network(side: int) -> keras.Model:
    hidden = [layers.Conv2D(32, 1, activation="tanh") for _ in range(10)]
    last = layers.Conv2D(1, 1, activation="sigmoid")
    return keras.Sequential([keras.Input((side, side, 1)), *hidden, last])


def stream(size: int, side: int) -> Iterator[tuple[Any, Any]]:
    """Makes each batch anew, so that whoever keeps batches pays for them."""
    while True:
        x = common.normal(size, side, side, 1)
        yield x, (x > 0).astype("float32")


def measure(run: str, steps: int, quick: bool) -> list[dict[str, Any]]:
    side = 8 if quick else 128
    common.start_framework()
    model = network(side)
    size, batches = MICRO_BATCH, steps
    if run == "large batch":
        size, batches = steps * MICRO_BATCH, 1
    elif run != "micro-batch":
        model = ga.get_accumulator("model", model, steps=steps)
    model.compile("adam", "mse")
    peak = common.first_peak(
        lambda: common.timed_fit(model, stream(size, side), steps_per_epoch=batches)
    )
    samples = steps * MICRO_BATCH
    return [
        {
            "peak_mb": peak,
            "inputs_mb": samples * side * side * 2 * 4 / 2**20,
            "gradients_mb": model.count_params() * 4 / 2**20,
        }
    ]
