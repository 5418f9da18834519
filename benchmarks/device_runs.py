"""The measurements of `benchmarks.device`."""

import functools
import itertools
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import gradient_accumulator as ga
from benchmarks import common, device_memory, speed
from benchmarks.workloads import WORKLOADS
from gradient_accumulator._backends import backend

# One of the exactness table's cases for each way to run a window.
CASES = (
    "AdamW with weight decay",
    "Two outputs, a mask, regularizers",
    "One micro-batch overflows under loss scaling",
    "Dice",
    "Batch norm: weights",
    "A loss that divides by its own mask",
    "A layer that matches all pairs",
    "`train_step`: a GAN with a gradient penalty",
)
# The window whose memory is measured.
SAMPLES, MICRO_BATCH, POSITIONS = 64, 4, 256


class Noise(keras.Layer):
    """Draws from Keras's global generator, where `Dropout` on torch uses torch's."""

    def call(self, x: Any, training: bool = False) -> Any:
        return x * keras.random.normal(ops.shape(x)) if training else x


def second_pass_error(noisy: keras.Layer, is_sliced: bool) -> float:
    """How far the gradient is from that of the logged loss, with the same draws.

    The outputs are a weight of 1 times noise, and the loss is their mean square. So the
    gradient is twice the loss, if both passes have drawn the same.
    """
    scale = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), scale, noisy])
    if is_sliced:
        inner = ga.get_accumulator("layer", model, micro_batch_size=8)
        model = keras.Sequential([keras.Input((1,)), inner])
    else:
        model = ga.get_accumulator(
            "model", model, micro_batch_size=8, coupled_loss=True
        )
    model.compile(keras.optimizers.SGD(1.0), "mse")
    x = np.ones((64, 1), "float32")
    (loss,) = model.fit(x, 0 * x, batch_size=64, verbose=0).history["loss"]
    return abs((1 - scale.kernel.numpy().item()) / (2 * loss) - 1)


def exactness() -> list[dict[str, Any]]:
    # Importing this fixes TensorFlow's devices, which the other runs must not do.
    from benchmarks import exactness as table

    def error(case: Any, way: str = "ours") -> float:
        start, goal = table.train(case, "large")
        return common.error(table.train(case, way)[1], goal, start)

    known = {case.name: case for case in (*table.CASES, *table.PROGRAMS)}
    # At its highest percentile, AutoClip keeps all of its state and clips nothing.
    options = {
        "clipper": ga.get_clipper("auto", percentile=100),
        "skip_nonfinite": True,
    }
    with_state = table.Case("The optimizer strategy, with AutoClip", options=options)
    runs = {name: functools.partial(error, known[name]) for name in CASES} | {
        with_state.name: lambda: error(with_state, "optimizer"),
        "Dropout, cached": lambda: second_pass_error(layers.Dropout(0.5), False),
        "Dropout, sliced": lambda: second_pass_error(layers.Dropout(0.5), True),
    }
    if common.BACKEND == "torch":
        # The other backends compile a step, which can't draw from a global generator.
        runs["Noise, sliced"] = lambda: second_pass_error(Noise(), True)
    rows, device = [], device_memory.device().name()
    for name, run in runs.items():
        try:
            figure: Any = run()
        except Exception as failure:
            figure = f"raises {failure!r}"
        rows.append({"device": device, "case": name, "error": figure})
    return rows


def wide_network() -> keras.Model:
    """It has large activations, and takes little time to compute them."""
    blocks = ([layers.Dense(2048, "tanh"), layers.Dense(8)] for _ in range(8))
    return keras.Sequential([keras.Input((POSITIONS, 8)), *itertools.chain(*blocks)])


def peak(way: str, cap: Any = None) -> list[dict[str, Any]]:
    """One window in a new process, so that every probe and first trace counts."""
    kind, *limits = cap or [device_memory.kind()]
    device = device_memory.device(kind)
    if limits:
        device.cap(*limits)
    model = common.fresh(wide_network)
    start, size = common.flat(model), MICRO_BATCH
    steps = SAMPLES // size
    if way == "model":
        model = ga.get_accumulator("model", model, steps=steps)
    elif way == "auto":
        model = ga.get_accumulator("model", model, micro_batch_size="auto")
    built_in = steps if way == "built-in" else None
    model.compile(
        keras.optimizers.SGD(1.0, gradient_accumulation_steps=built_in), "mse"
    )
    # The samples differ in scale, so that each has a gradient of its own.
    scales = np.linspace(0.1, 2, SAMPLES, dtype="float32")
    x = common.normal(SAMPLES, POSITIONS, 8) * scales[:, None, None]
    y, size = np.tanh(x), size if way in ("model", "built-in") else SAMPLES
    grown = device.peak(lambda: common.timed_fit(model, x, y, batch_size=size))
    row = {"peak_mb": grown, "kind": kind, "total_mb": device.total()}
    row["size"] = model.micro_batch_size if way == "auto" else size
    return [row | {"update": (common.flat(model) - start).tolist()}]


def times() -> list[dict[str, Any]]:
    rows = []
    for name in ("dense", "transformer"):
        workload = WORKLOADS[name]
        runs = speed.fits(workload, workload.windows)
        common.interleaved(runs, rounds=1)
        seconds = common.interleaved(runs, rounds=5, seconds=5)
        rows.append({"workload": name, "seconds": seconds})
    return rows


def measure(what: str, quick: bool, **arguments: Any) -> list[dict[str, Any]]:
    if what == "time":
        return times()
    # TensorFloat-32 would round the large batch itself beyond the limit for exact.
    with backend.devices.full_precision():
        return {"exactness": exactness, "peak": peak}[what](**arguments)
