"""The chunked head beside the other options, and where it stands back."""

import contextlib
import functools
import sys
import types

import keras
import numpy as np
import pytest
from keras import layers, metrics, ops

import gradient_accumulator as ga
from tests.shared import heads, oracle
from tests.shared.heads import (
    DEPTH,
    WORDS,
    by_einsum,
    compare,
    model_with,
    texts,
    tied,
    xent,
)
from tests.shared.models import Greedy
from tests.shared.oracle import BACKEND, accumulating, fit, flat, large, only_on
from tests.shared.sharding import assert_sums_are_cut_as

pytestmark = pytest.mark.slow

MASKED = functools.partial(model_with, mask_zero=True)
OWN_LOSSES = pytest.mark.parametrize("is_own", [False, True])


def accuracy():
    return {"weighted_metrics": [metrics.SparseCategoricalAccuracy()]}


def by_loss(is_own, **options):
    if is_own:
        data = heads.labelled(**options)
        return {"loss": heads.hand_masked, "data": data, "route": "totals"}
    return {"data": texts(**options), "compiling": accuracy}


@OWN_LOSSES
def test_trimming(chunks, cuts, is_own):
    options = by_loss(is_own, length=40) | {"rows": 40, "batch_size": 2}
    compare(chunks, MASKED, trim_padding=True, **options)
    assert min(map(min, cuts)) < 40


def test_trimming_refuses_a_metric_that_reads_the_padding(chunks):
    compiling = {"metrics": [metrics.SparseCategoricalAccuracy()]}
    options = {"steps": 2, "trim_padding": lambda batch: ops.sum(ops.sign(batch[0]), 1)}
    model = accumulating(
        "model", loss=xent(), build=tied, compiling=compiling, **options
    )
    with pytest.raises(ValueError, match="sparse_categorical_accuracy"):
        fit(model, texts(length=40), 2)


@OWN_LOSSES
def test_two_devices(chunks, two_devices, is_own):
    """The last batch leaves a device without samples."""
    compare(
        chunks,
        tied,
        scope=two_devices,
        **by_loss(is_own, samples=25 + (BACKEND == "jax")),
    )


@only_on("jax", because="only jax shards a weight")
@pytest.mark.jax
def test_a_sharded_vocabulary(chunks, on_cpu, request):
    def sharded():
        devices = keras.distribution.list_devices()
        mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], devices)
        layouts = keras.distribution.LayoutMap(mesh)
        layouts[".*embeddings"] = ("model", None)
        parallel = keras.distribution.ModelParallel(
            layout_map=layouts, batch_dim_name="batch"
        )
        keras.distribution.set_distribution(parallel)
        return contextlib.nullcontext()

    request.addfinalizer(lambda: keras.distribution.set_distribution(None))
    model = compare(chunks, tied, scope=sharded, compiling=accuracy)
    assert_sums_are_cut_as(model)


@OWN_LOSSES
@pytest.mark.parametrize("name", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(chunks, policy, name, is_own):
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(oracle.sgd(), initial_scale=256.0)

    policy(name)
    options = by_loss(is_own) | {"limit": 0.05, "logs": False}
    compare(chunks, tied, optimizer=optimizer, **options)


@pytest.mark.parametrize("make", [model_with, tied, by_einsum])
def test_int8(chunks, make):
    def build():
        model = make()
        head = model.layers[1 if make is tied else -1]
        head.quantize("int8")
        if make is not tied:
            head.enable_lora(2)
        return model

    compare(chunks, build, limit=1e-3, logs=False)


@pytest.mark.parametrize("mode", ["run_eagerly", "jit_compile"])
@only_on("tensorflow", "jax", because="torch has one mode")
def test_modes(chunks, mode):
    compare(chunks, tied, texts(12), compiling=lambda: accuracy() | {mode: True})


@only_on("tensorflow", because="only it swaps the factors")
def test_a_tied_head_with_many_features(on_cpu, chunks, monkeypatch):
    threshold = "gradient_accumulator._backends.tensorflow.gradients._DEEP"
    monkeypatch.setattr(threshold, DEPTH)
    compare(chunks, tied)


@OWN_LOSSES
def test_batches_of_different_lengths(chunks, is_own):
    data = by_loss(is_own)["data"]
    loss = heads.hand_masked if is_own else xent(reduction="mean_with_sample_weight")
    cut = [
        tuple(x[:, : np.count_nonzero(batch[0], 1).max()] for x in batch)
        for batch in oracle.batches(data, 2)
    ]
    goal, model = (
        large(tied, loss=loss),
        accumulating("model", tied, loss=loss, steps=3),
    )
    start = flat(goal)
    logs = fit(model, (x for x in cut), steps_per_epoch=len(cut))
    oracle.assert_same_logs(logs, fit(goal, data, 6))
    oracle.assert_exact(model, goal, start)
    assert all(route.chunks_head for route in chunks.routes)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "optimizer"},
        {"coupled_loss": False},
        {"steps": 1},
        {"micro_batch_size": 3, "batch_size": 8},
        {"clipper": "auto", "clip": oracle.auto_clip},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(chunks, options):
    options = {k: x() if k == "clip" else x for k, x in options.items()}
    compare(chunks, tied, **options)


def test_an_automatic_size(chunks):
    def build(room):
        return model_with(Greedy(room), layers.Dense(WORDS))

    options = {"micro_batch_size": "auto", "batch_size": 8, "rows": 8}
    reference = functools.partial(build, 99)
    model = compare(chunks, lambda: build(3), reference=reference, **options)
    assert model.micro_batch_size == 2


def test_the_noise_scale_is_that_of_whole_logits(chunks, monkeypatch):
    def measured():
        model = accumulating("model", tied, loss=xent(), steps=3, monitor="noise_scale")
        return fit(model, texts(), 4)["noise_scale"]

    chunked = measured()
    assert chunks.routes[-1].chunks_head
    monkeypatch.setattr("gradient_accumulator._engine.deferred.head.LARGE", 2**30)
    assert chunked == pytest.approx(measured(), 1e-4)
    assert not chunks.routes[-1].chunks_head


def test_a_window_in_which_nothing_counts_still_decays_the_head(chunks):
    x, y, weight = texts()
    weight[:12] = 0
    decaying = functools.partial(oracle.sgd, weight_decay=0.1)
    compare(chunks, data=(x, y, weight), optimizer=decaying)


def test_another_output_beside_the_logits(chunks):
    def build():
        tokens = keras.Input((None,), dtype="int32")
        hidden = layers.Embedding(WORDS, DEPTH, "he_normal")(tokens)
        outputs = layers.Dense(WORDS, name="words"), layers.Dense(1, name="value")
        return keras.Model(tokens, [layer(hidden) for layer in outputs])

    x, y, weight = texts()
    compare(chunks, build, (x, [y, weight[..., None]]), [xent(ignore_class=0), "mse"])


def test_verify(chunks):
    model = accumulating("model", tied, loss=xent(), steps=2, compiling=accuracy())
    x, y, weight = texts(8)
    report = ga.verify(model, x, y, sample_weight=weight, batch_size=4)
    assert report
    assert "the head is chunked" in str(report)


def test_it_says_so_once_and_leaves_the_model_as_it_was(chunks, capsys):
    model = accumulating("model", tied, loss=xent(), steps=2)
    config, x = model.get_config(), texts()[0]
    fit(model, texts(), 4, epochs=2)
    assert capsys.readouterr().out.count("Chunked head") == 1
    assert model.get_config() == config
    assert model.predict(x, verbose=0).shape == (*x.shape, WORDS)


def over_time(y, logits):
    return heads.hand_masked(y, ops.cumsum(logits, 1))


def put_back(y, logits):
    return heads.hand_masked(y, logits * ops.sigmoid(ops.max(logits, -1))[..., None])


class Hiding(keras.Model):
    """Its loss reads logits that it has put aside."""

    def __init__(self):
        super().__init__()
        self.network, self.built = model_with(), True
        self.aside = types.SimpleNamespace()

    def call(self, x):
        self.aside.logits = self.network(x)
        return 2 * self.aside.logits

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return heads.hand_masked(y, self.aside.logits)


class OwnReference(keras.Model):
    """Its teacher is its own network, with other weights or with no gradient."""

    def __init__(self, by_weights):
        super().__init__()
        self.network, self.by_weights, self.built = model_with(), by_weights, True

    def call(self, x):
        return self.network(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        if self.by_weights:
            halves = [ops.stop_gradient(v / 2) for v in self.network.weights]
            teacher, _ = self.network.stateless_call(halves, [], x)
        else:
            with sys.modules["torch"].no_grad():
                teacher = self.network(ops.flip(x, 1))
        return heads.distillation(y, y_pred, teacher)


@pytest.mark.parametrize("by_weights", [True, False])
def test_a_head_that_runs_in_other_circumstances(chunks, no_budget, by_weights):
    if not by_weights and BACKEND != "torch":
        pytest.skip("only torch switches gradients off")
    build = functools.partial(OwnReference, by_weights)
    oracle.compare(
        build=build, data=heads.labelled(), loss=None, route="totals", rows=28
    )
    assert not any(route.chunks_head for route in chunks.routes)


@only_on("tensorflow", "torch", because="jax has no shapes that depend on values")
def test_a_mean_over_the_positions_that_their_losses_pick(chunks, no_budget):
    def hard_tokens(y, logits):
        losses = heads.token_losses(y, logits, True)
        return ops.mean(losses[losses > 3])

    options = {"data": texts()[:2], "route": "totals", "rows": 28}
    oracle.compare(build=model_with, loss=hard_tokens, **options)


UNREADABLE = {
    "logits put aside": {"build": Hiding, "loss": None, "route": "totals"},
    "along the sequence": {"loss": over_time, "route": "totals"},
    "a read put back": {"loss": put_back, "route": "totals"},
    "a layer after it": {
        "build": lambda: model_with(
            layers.Dense(WORDS), layers.GRU(WORDS, return_sequences=True)
        ),
        "loss": xent(),
    },
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_what_it_cannot_read_runs_as_before(chunks, no_budget, capsys, kind):
    options = {"build": model_with, "data": heads.labelled(), **UNREADABLE[kind]}
    oracle.compare(**options, rows=4 * heads.LENGTH)
    assert not any(route.chunks_head for route in chunks.routes)
    assert "Chunked head" not in capsys.readouterr().out
