"""The programs that `test_processes.py` runs on two processes, and plainly on one."""

from typing import NamedTuple
from unittest import mock

import keras
import numpy as np
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._engine import choose
from gradient_accumulator._engine.deferred import head
from tests.shared import own_losses
from tests.shared.heads import hand_masked, tied, xent
from tests.shared.heads import labelled as labelled_texts
from tests.shared.heads import texts as weighted_texts
from tests.shared.models import SPARSE, OwnLoss, Penalty, labelled, segmenter, two_heads
from tests.shared.oracle import (
    accumulating,
    adam,
    auto_clip,
    fit,
    flat,
    innermost,
    large,
    latest_route,
    mlp,
    normal,
    regression,
    sgd,
    tagger,
    tokens,
)
from tests.shared.padded import masked, texts
from tests.shared.updates import scaled

STEPS = 2
# The sizes of each process's batches. In the first window, the chief has only empty
# ones. In the last, its data has run out.
UNEVEN = [0, 0, 4, 2], [4, 2, 0, 4, 2]
EVEN = [4] * 5, [4] * 5


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def dealt(data, sizes):
    """Each process's batches, and the large batches that their windows make."""
    shares, windows, start = [[] for _ in sizes], [], 0

    def rows(first, last):
        return keras.tree.map_structure(lambda array: array[first:last], data)

    for step in range(0, max(map(len, sizes)), STEPS):
        first = start
        for share, own in zip(shares, sizes, strict=True):
            for size in own[step : step + STEPS]:
                share.append(rows(start, start + size))
                start += size
        windows.append(rows(first, start))
    return shares, windows


class Case(NamedTuple):
    build: object = mlp
    data: object = regression
    loss: object = "mse"
    optimizer: object = sgd
    options: tuple = ()
    strategy: str = "model"
    sizes: tuple = UNEVEN
    metrics: object = None
    # The window that the large batch must leave out.
    skips: int | None = None
    # The bytes up to which its outputs count as small.
    budget: int = choose.BUDGET
    callbacks: object = None
    chunks_head: bool = False

    def _fit(self, model, batches, validation):
        options = {"validation_data": Batches(validation), "callbacks": self.callbacks}
        return fit(model, Batches(batches), epochs=2, **options)

    def on_process(self, index):
        shares, _ = dealt(self.data(), self.sizes)
        given = self.build, self.optimizer, self.loss, {"metrics": self.metrics}
        model = accumulating(self.strategy, *given, steps=STEPS, **dict(self.options))
        # The chief has nothing at all to validate on.
        validation = shares[1][:STEPS] if index else []
        with (
            mock.patch.object(choose, "BUDGET", self.budget),
            mock.patch.object(head, "LARGE", 1 if self.chunks_head else head.LARGE),
        ):
            logs = self._fit(model, shares[index], validation)
        if self.chunks_head:
            assert latest_route(model).chunks_head
        return flat(model), flat(innermost(model.optimizer).variables), logs

    def reference(self):
        clip = auto_clip() if "clipper" in dict(self.options) else None
        return large(self.build, self.optimizer, self.loss, clip, metrics=self.metrics)

    def on_one(self, model):
        shares, windows = dealt(self.data(), self.sizes)
        validation = keras.tree.map_structure(
            lambda *parts: np.concatenate(parts), *shares[1][:STEPS]
        )
        kept = [x for i, x in enumerate(windows) if i != self.skips]
        return self._fit(model, kept, [validation])


def options(**given):
    return tuple(given.items())


def heads():
    x, y = tokens(40)
    return x, {"tags": y, "score": normal(40, 2)}


def with_overflow(sizes):
    """The last sample of the second window is on the second process."""

    def data():
        x, y = regression(40)
        y[sum(sum(own[: 2 * STEPS]) for own in sizes) - 1] = 1e38
        return x, y

    return data


def convolutional():
    return keras.Sequential(
        [
            keras.Input((5,)),
            layers.Reshape((5, 1)),
            layers.Conv1D(3, 2, activation="tanh"),
            layers.BatchNormalization(),
            layers.Flatten(),
            layers.Dense(3, "tanh"),
            layers.BatchNormalization(),
            layers.Dense(2, "sigmoid"),
        ]
    )


def late_marker():
    """The loss passes its check until the second window, and fails on one process."""
    x, y = regression(40)
    y[15, 0] = 1000
    return x, y


def over_unmarked(y, y_pred):
    mask = ops.cast(y < 100, "float32")
    return ops.sum(mask * ops.square(y - y_pred)) / ops.sum(mask)


def by_place(y, y_pred):
    return ops.cumsum(y_pred[:, 0]) ** 2 / 50


def padded_texts():
    ids = texts([2, 3, 9, 2, 16, 1, 4, 3, 3] * 2)[0]
    return ids, ids[:, 0]


CASES = {
    "masks": Case(
        tagger, tokens, SPARSE, adam, options(clipper="auto", micro_batch_size=2)
    ),
    "several_terms": Case(two_heads, heads, {"tags": SPARSE, "score": "mse"}),
    "summed_add_loss": Case(lambda: mlp(Penalty(ops.sum)), metrics=["mae"]),
    "overflow": Case(
        data=with_overflow(UNEVEN),
        optimizer=scaled,
        options=options(skip_nonfinite=True),
        skips=1,
    ),
    "checked_loss": Case(own_losses.unmasked, own_losses.text, own_losses.per_token),
    "failed_check": Case(data=late_marker, loss=over_unmarked),
    "own_compute_loss": Case(OwnLoss, tokens, None),
    "coupled_loss": Case(segmenter, labelled, "dice", metrics=["recall"]),
    "totals": Case(segmenter, labelled, "dice", metrics=[own_losses.rmse], budget=0),
    "totals_of_data": Case(
        tagger, own_losses.text, own_losses.per_valid_token, budget=0
    ),
    "head": Case(tied, weighted_texts, xent(), chunks_head=True),
    "head_with_totals": Case(tied, labelled_texts, hand_masked, chunks_head=True),
    "exact_batch": Case(
        convolutional, labelled, "dice", options=options(normalization="exact_batch")
    ),
    "exact_batch_in_sweeps": Case(
        convolutional,
        labelled,
        options=options(normalization=ga.get_normalization("exact_batch", store=None)),
    ),
    "trimmed": Case(
        lambda: masked(layers.GlobalAveragePooling1D()),
        padded_texts,
        by_place,
        options=options(trim_padding=True, coupled_loss=True, micro_batch_size=2),
    ),
    "optimizer": Case(
        optimizer=adam,
        options=options(clipper="auto"),
        strategy="optimizer",
    ),
    "optimizer_batch_by_batch": Case(
        convolutional,
        labelled,
        "dice",
        strategy="optimizer",
        callbacks=[keras.callbacks.TerminateOnNaN()],
    ),
    "optimizer_overflow": Case(
        data=with_overflow(UNEVEN),
        optimizer=scaled,
        options=options(skip_nonfinite=True),
        strategy="optimizer",
        skips=1,
    ),
}
