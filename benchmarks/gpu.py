"""Each feature's time and peak memory on a GPU, on jax or torch, and its exactness."""

import functools
import gc
import importlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import gradient_accumulator as ga
from benchmarks import common, exactness, gan, losses, padding

framework = importlib.import_module(common.BACKEND)
STEPS, MICRO_BATCH = 8, 16
WINDOW = STEPS * MICRO_BATCH
OPTIONS: dict[str, dict[str, Any]] = {
    "summing": {},
    "trim_padding": {"trim_padding": True},
    "a coupled loss": {"coupled_loss": True},
    "an own step": {},
    "exact_batch": {"normalization": "exact_batch"},
}


def workload(feature: str) -> tuple[keras.Model, Any, dict[str, Any]]:
    """A model, its loss, and one window as the arguments of `fit`."""
    if feature == "an own step":
        images = np.tanh(common.normal(WINDOW, 128, 128, 1))
        data = {"x": images, "y": common.normal(WINDOW, gan.NOISE)}
        return gan.Gan(128, False, keras.optimizers.SGD), None, data
    if feature == "exact_batch":
        model = keras.applications.ResNet50(weights=None, classes=10)
        data = {"x": common.normal(WINDOW, 224, 224, 3), "y": np.arange(WINDOW) % 10}
        return model, "sparse_categorical_crossentropy", data
    model = padding.transformer(768, 6)
    data = padding.texts(padding.lengths(2)[:WINDOW])
    if feature == "a coupled loss":
        return model, losses.per_valid_token, {"x": data["x"], "y": data["y"]}
    return model, keras.losses.SparseCategoricalCrossentropy(True), data


def megabytes() -> tuple[float, float]:
    """What the allocator has in use now, and the most that it has had."""
    if common.BACKEND == "torch":
        found = framework.cuda.memory_allocated(), framework.cuda.max_memory_allocated()
    else:
        stats = framework.devices()[0].memory_stats()
        found = stats["bytes_in_use"], stats["peak_bytes_in_use"]
    return found[0] / 2**20, found[1] / 2**20


def prepared(feature: str, run: str) -> Callable[[], float]:
    model, loss, data = common.fresh(lambda: workload(feature))
    if run == "ours":
        model = ga.get_accumulator("model", model, steps=STEPS, **OPTIONS[feature])
    steps = STEPS if run == "built-in" else None
    model.compile(keras.optimizers.SGD(1e-3, gradient_accumulation_steps=steps), loss)
    size = WINDOW if run == "large batch" else MICRO_BATCH
    return functools.partial(common.timed_fit, model, **data, batch_size=size)


def costs(feature: str) -> dict[str, Any]:
    runs, peaks = {}, {}
    # jax can't reset its peak, so the run that needs the most comes after ours.
    for run in ["ours", "large batch"] + ["built-in"] * (feature != "an own step"):
        gc.collect()
        before = megabytes()[0]
        runs[run] = prepared(feature, run)
        runs[run](), runs[run]()
        if run != "built-in":
            peaks[run] = megabytes()[1] - before
    return {"peak_mb": peaks, "seconds": common.interleaved(runs, 5)}


def out_of_memory() -> dict[str, Any]:
    """The allocator is held to a twentieth of the GPU, which the batch doesn't fit."""
    if common.BACKEND == "torch":
        framework.cuda.set_per_process_memory_fraction(0.05)
    found = {}
    for size in ("auto", 4):
        model = common.fresh(lambda: padding.transformer(256, 2))
        model = ga.get_accumulator("model", model, micro_batch_size=size)
        loss = keras.losses.SparseCategoricalCrossentropy(True)
        model.compile(keras.optimizers.SGD(1.0, momentum=0.9), loss)
        start, data = common.flat(model), padding.texts(padding.lengths(16))
        common.timed_fit(model, **data, batch_size=512)
        found[size] = common.flat(model), model.micro_batch_size
    (weights, size), (goal, _) = found.values()
    return {"size": size, "error": common.error(weights, goal, start)}


def measure(what: str, quick: bool) -> list[dict[str, Any]]:
    if what in OPTIONS:
        return [costs(what)]
    if what == "out of memory":
        return [out_of_memory()]
    return [{"errors": [row["ours"] for row in exactness.measure(quick)]}]
