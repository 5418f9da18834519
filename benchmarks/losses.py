"""What a loss of the user's costs: a mean, and one that must be cached."""

import functools
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import gradient_accumulator as ga
from benchmarks import common
from benchmarks.workloads import WORKLOADS, Workload

STEPS = 16


def per_token(y: Any, logits: Any) -> Any:
    return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)


def per_valid_token(y: Any, logits: Any) -> Any:
    mask = ops.cast(y > 0, "float32")
    return ops.sum(per_token(y, logits) * mask) / ops.sum(mask)


def squared_error(y: Any, y_pred: Any) -> Any:
    return ops.mean(ops.square(y - y_pred))


def with_spread(mean: Any) -> Any:
    """A variance over the batch centres the outputs, so it has to be cached."""

    def loss(y: Any, y_pred: Any) -> Any:
        firsts = ops.reshape(y_pred, (ops.shape(y_pred)[0], -1))[:, :1]
        return ops.mean(mean(y, y_pred)) + ops.var(firsts)

    return loss


# Each mean computes what its workload's stock loss does.
LOSSES = {
    "convolution": {"mean": squared_error, "cached": with_spread(squared_error)},
    "transformer": {"mean": per_token, "cached": with_spread(per_token)},
}


def data(workload: Workload, windows: int) -> tuple[Any, Any]:
    x, y = workload.data(windows * STEPS * workload.micro_batch)
    return x, y * (x > 0) if y.shape == x.shape else y


def time(name: str, quick: bool) -> dict[str, Any]:
    workload, runs = WORKLOADS[name], {}
    given = data(workload, 1 if quick else workload.windows)
    for kind, loss in {"stock": workload.loss, **LOSSES[name]}.items():
        model = ga.get_accumulator("model", common.fresh(workload.build), steps=STEPS)
        model.compile("adam", loss)
        if not (quick or (report := ga.verify(model, *data(workload, 1)))):
            raise AssertionError(f"Not timed. {report}")
        size = workload.micro_batch
        runs[kind] = functools.partial(common.timed_fit, model, *given, batch_size=size)
    common.interleaved(runs, rounds=0 if quick else 2)
    times = common.interleaved(runs, 1 if quick else 5, 0 if quick else 10)
    return {"seconds": times}


def memory(kind: str, quick: bool) -> dict[str, Any]:
    """The outputs dwarf all else here, and the loss itself makes no copy of them."""
    samples, width = 256, 16 if quick else 2**16

    def loss(y: Any, y_pred: Any) -> Any:
        squares = ops.square(ops.mean(y_pred, -1) - y)
        return ops.mean(squares) if kind == "mean" else ops.var(squares)

    common.start_framework()
    network = keras.Sequential([keras.Input((2,)), layers.Dense(width)])
    model = ga.get_accumulator("model", network, steps=samples // 4)
    model.compile("sgd", loss)
    x, y = common.normal(samples, 2), np.arange(samples, dtype="float32") / samples
    run = functools.partial(common.timed_fit, model, x, y, batch_size=4)
    peak = common.first_peak(run)
    return {"copies": peak / (samples * width * 4 / 2**20)}


def measure(what: str, quick: bool) -> list[dict[str, Any]]:
    return [time(what, quick) if what in LOSSES else memory(what, quick)]
