"""What several benchmarks share."""

import ctypes
import gc
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

BACKEND = keras.backend.backend()


def normal(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def fresh(build: Callable[[], keras.Model]) -> keras.Model:
    keras.utils.set_random_seed(0)
    return build()


def flat(model: keras.Model) -> Any:
    return np.concatenate([w.astype("float64").ravel() for w in model.get_weights()])


def error(found: Any, goal: Any, start: Any) -> float:
    return float(np.linalg.norm(found - goal) / np.linalg.norm(goal - start))


def densified(optimizer: keras.Optimizer) -> keras.Optimizer:
    """For the reference: on TensorFlow, Keras treats repeated sparse rows apart."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        apply = optimizer.apply
        vars(optimizer)["apply"] = lambda grads, *args, **kwargs: apply(
            [g if g is None else tf.convert_to_tensor(g) for g in grads],
            *args,
            **kwargs,
        )
    return optimizer


def two_replicas() -> Any:
    import tensorflow as tf

    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, halves)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def timed_fit(model: keras.Model, *data: Any, **options: Any) -> float:
    """The seconds that one epoch of `fit` takes, without its set-up."""
    marks = []

    def mark(*_: Any) -> None:
        # Waits for an asynchronous backend.
        keras.ops.convert_to_numpy(model.optimizer.iterations)
        marks.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
    model.fit(*data, shuffle=False, verbose=0, callbacks=[clock], **options)
    return marks[1] - marks[0]


def interleaved(
    runs: dict[str, Callable[[], float]], rounds: int, seconds: float = 0
) -> dict[str, list[float]]:
    """Times each run in turn, in rotating order, so that all meet the same noise.

    It makes at least `rounds` rounds, and goes on for at least `seconds`.
    """
    names = list(runs)
    times: dict[str, list[float]] = {name: [] for name in names}
    end = time.perf_counter() + seconds
    for index in itertools.count():
        if index >= rounds and time.perf_counter() >= end:
            break
        for name in names[index % len(names) :] + names[: index % len(names)]:
            times[name].append(runs[name]())
    return times


def megabytes(field: str) -> float:
    """`VmRSS`, this process's memory now, or `VmHWM`, its peak. Needs Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(x.split()[1]) for x in lines if x.startswith(field)) / 1024


def resident() -> float:
    """This process's memory in MB, once it has returned all that it can."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return megabytes("VmRSS")


def peak_growth(run: Callable[[], float]) -> tuple[float, float]:
    """By how many MB `run()` raises this process's memory, and what it returns."""
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    result = run()
    return megabytes("VmHWM") - before, result


def start_framework() -> None:
    """Another model's `fit` has the framework import and start what any would need."""
    other = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    other.compile("sgd", keras.losses.MeanSquaredError())
    other.fit(np.ones((2, 2)), np.ones(2), verbose=0)


def first_peak(train: Callable[[], float]) -> float:
    """That of a new model's first two windows, with every check and all compiling."""
    return peak_growth(lambda: train() + train())[0]


def seconds_of(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
