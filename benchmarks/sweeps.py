"""What the extra sweeps cost: each normalization, and a coupled loss."""

import functools
from typing import Any

import keras
from keras.layers import BatchNormalization, Conv2D, ReLU

import gradient_accumulator as ga
from benchmarks import common

STEPS, MICRO_BATCH = 8, 2


def network(depth: int) -> keras.Model:
    model = keras.Sequential([keras.Input((32, 32, 1))])
    for _ in range(depth):
        for layer in (Conv2D(16, 3, padding="same"), BatchNormalization(), ReLU()):
            model.add(layer)
    model.add(Conv2D(1, 1, activation="sigmoid"))
    return model


def measure(layers: int, quick: bool) -> list[dict[str, Any]]:
    x = common.normal(STEPS * MICRO_BATCH, 32, 32, 1)
    options: dict[str, Any] = {
        "plain": {"normalization": "batch"},
        "frozen": {"normalization": "frozen"},
        "group": {"normalization": "group"},
        "exact_batch": {
            "normalization": ga.get_normalization("exact_batch", store=None)
        },
        "coupled": {"normalization": "batch", "coupled_loss": True},
    }
    runs = {}
    for name, chosen in options.items():
        chosen = {"steps": STEPS, "coupled_loss": False, **chosen}
        model = ga.get_accumulator("model", network(layers), **chosen)
        model.compile("adam", "dice")
        runs[name] = functools.partial(
            common.timed_fit,
            model,
            x,
            (x > 0).astype("float32"),
            batch_size=MICRO_BATCH,
        )
    first = {name: times[0] for name, times in common.interleaved(runs, 1).items()}
    seconds = common.interleaved(runs, rounds=1 if quick else 5)
    return [{"first_update": first, "seconds": seconds}]
