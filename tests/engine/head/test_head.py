"""The chunked head gives the large batch's weights and logs, and holds no logits."""

import functools

import keras
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers, metrics, ops

from tests.shared import heads, oracle
from tests.shared.heads import DEPTH, WORDS, compare, model_with, texts, tied, xent

pytestmark = pytest.mark.wide


def with_lora(model):
    model.layers[-1].enable_lora(2)
    return model


def frozen_head():
    return model_with(layers.Dense(WORDS, trainable=False))


class Subclassed(keras.Model):
    """It ties its head by hand, and has a bias and a temperature of its own."""

    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(WORDS, DEPTH, "he_normal")
        self.embedding.build()
        self.bias = self.add_weight((WORDS,), "normal")
        self.warmth = self.add_weight((), "zeros")
        self.built = True

    def call(self, x):
        table = ops.transpose(self.embedding.embeddings)
        logits = ops.matmul(ops.tanh(self.embedding(x)), table)
        return ops.exp(self.warmth) * logits + self.bias


MODELS = {
    "dense": model_with,
    "tied": tied,
    "untied": functools.partial(tied, tie_weights=False),
    "soft cap": functools.partial(tied, logit_soft_cap=2.0),
    "operations": functools.partial(tied, lambda x: 3 * ops.tanh(x / 3)),
    "einsum": heads.by_einsum,
    "frozen": frozen_head,
    "lora": lambda: with_lora(model_with()),
    "activation": lambda: model_with(layers.Dense(WORDS, lambda x: 2 * ops.tanh(x))),
    "rescaling": lambda: model_with(layers.Dense(WORDS), layers.Rescaling(0.5)),
    "time distributed": lambda: model_with(layers.TimeDistributed(layers.Dense(WORDS))),
    "regularized": lambda: model_with(
        layers.ActivityRegularization(l2=0.01),
        layers.Dense(WORDS, kernel_regularizer="l2"),
    ),
    "subclassed": Subclassed,
}


@pytest.mark.parametrize("kind", MODELS)
def test_heads(chunks, kind):
    def compiling():
        return {"weighted_metrics": [metrics.SparseCategoricalAccuracy()]}

    compare(chunks, MODELS[kind], compiling=compiling)


def test_a_model_that_its_first_window_builds(chunks):
    def build():
        embedding = layers.Embedding(WORDS, DEPTH, "he_normal")
        return keras.Sequential([embedding, layers.Dense(WORDS)])

    compare(chunks, build)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["activation", "layer"])
def test_softmax_after_the_head(chunks, head):
    def build():
        if head == "layer":
            return model_with(layers.Dense(WORDS), layers.Softmax())
        return model_with(layers.Dense(WORDS, "softmax"))

    compare(chunks, build, loss="sparse_categorical_crossentropy")


@pytest.mark.parametrize("mask_zero", [True, False])
@pytest.mark.parametrize("ignore_class", [0, None])
@pytest.mark.parametrize("reduction", ["mean", "mean_with_sample_weight", "sum", None])
def test_reductions(chunks, reduction, ignore_class, mask_zero):
    if reduction is None and oracle.BACKEND != "tensorflow":
        pytest.skip("only TensorFlow trains on an unreduced loss")
    build = functools.partial(model_with, mask_zero=mask_zero)
    loss = xent(reduction=reduction, ignore_class=ignore_class)
    slow = functools.partial(keras.optimizers.SGD, 0.01)
    compare(chunks, build, loss=loss, optimizer=slow)


@pytest.mark.slow
def test_label_smoothing(chunks):
    x, y, weight = texts()
    loss = keras.losses.CategoricalCrossentropy(True, label_smoothing=0.1)
    compare(chunks, data=(x, np.eye(WORDS, dtype="f")[y], weight), loss=loss)


def test_metrics_with_and_without_weights(chunks):
    def compiling():
        def some():
            return [
                metrics.SparseCategoricalAccuracy(),
                metrics.SparseTopKCategoricalAccuracy(3),
                metrics.SparseCategoricalCrossentropy(from_logits=True),
            ]

        return {"metrics": some(), "weighted_metrics": some()}

    validating = functools.partial(dict, validation_data=texts(10))
    compare(chunks, compiling=compiling, fitting=validating)


def shifted(y, logits):
    return heads.hand_masked(y[:, 1:], logits[:, :-1])


def flattened(y, logits):
    return heads.hand_masked(ops.reshape(y, (-1,)), ops.reshape(logits, (-1, WORDS)))


def with_z_loss(y, logits):
    z = ops.logsumexp(logits, -1)
    return heads.per_valid_token(heads.token_losses(y, logits, True) + 0.1 * z**2, y)


def by_one_hot(y, logits):
    shifted = logits - ops.max(logits, -1, keepdims=True)
    logs = shifted - ops.log(ops.sum(ops.exp(shifted), -1, keepdims=True))
    losses = -ops.sum(ops.one_hot(ops.cast(y, "int32"), WORDS) * logs, -1)
    return heads.per_valid_token(losses, y)


def of_probability(y, logits):
    """A placeholder of 1 would make this NaN where the weight is zero."""
    return heads.per_valid_token(
        ops.log(1 - ops.exp(heads.log_likelihoods(y, logits))), y
    )


def of_the_top(y, logits):
    """It takes the best guesses, a few fixed words, and a cost for each word."""
    best = ops.sum(ops.top_k(logits, 3)[0], -1)
    fixed = ops.mean(ops.take(logits, [1, 5], axis=-1), -1)
    cost = ops.matmul(ops.softmax(logits), np.linspace(0, 1, WORDS, dtype="f"))
    return heads.per_valid_token(0.1 * best + fixed**2 + cost, y)


LOSSES = {
    "hand-masked": heads.hand_masked,
    "by position": heads.Focal(),
    "shifted": shifted,
    "flattened": flattened,
    "z-loss": with_z_loss,
    "one-hot": by_one_hot,
    "top": of_the_top,
    "log of one minus": of_probability,
    "mean of all": lambda y, logits: ops.mean(ops.square(logits - 1)),
    "root of a total": lambda y, logits: ops.sqrt(heads.hand_masked(y, logits)),
    "root of each sample": lambda y, logits: ops.sqrt(
        1 + ops.sum(heads.token_losses(y, logits, True) * ops.sign(y), 1)
    ),
    "per batch size": lambda y, logits: heads.hand_masked(y, logits / ops.shape(y)[0]),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_own_losses(chunks, kind):
    def compiling():
        return {"metrics": [metrics.SparseCategoricalAccuracy()]}

    options = {"loss": LOSSES[kind], "compiling": compiling, "route": "totals"}
    compare(chunks, data=heads.labelled(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("objective", [heads.distillation, heads.preference])
def test_with_a_second_model(chunks, objective):
    build = functools.partial(heads.WithReference, objective)
    compare(chunks, build, heads.labelled(), loss=False, route="totals")


def rows_through_head(monkeypatch, loss, data, **compiling):
    """In the second epoch, when all checks are done."""
    model = oracle.accumulating(
        "model", model_with, loss=loss, steps=3, compiling=compiling
    )
    oracle.fit(model, data, 4)
    rows, call = [], layers.Dense.call

    def counting(layer, inputs, **options):
        rows.append(len(inputs) * (layer.units == WORDS))
        return call(layer, inputs, **options)

    monkeypatch.setattr(layers.Dense, "call", counting)
    oracle.fit(model, data, 4)
    return sum(rows)


@pytest.mark.parametrize("kind", ["weights", "ignore_class", "by hand", "unweighted"])
def test_only_positions_that_count_go_through_the_head(chunks, monkeypatch, kind):
    (x, y, weight), accuracy = texts(), ["sparse_categorical_accuracy"]
    labelled = heads.labelled()
    loss, data, compiling = {
        "weights": (xent(), (x, y, weight), {"weighted_metrics": accuracy}),
        "ignore_class": (xent(ignore_class=0), labelled, {}),
        "by hand": (with_z_loss, labelled, {}),
        "unweighted": (xent(), (x, y, weight), {"metrics": accuracy}),
    }[kind]
    rows = rows_through_head(monkeypatch, loss, data, run_eagerly=True, **compiling)
    # The micro-batch in which nothing counts takes one position.
    assert rows == (y.size if kind == "unweighted" else np.count_nonzero(weight) + 1)


@pytest.mark.slow
@settings(max_examples=8, phases=[Phase.generate])
@given(
    size=st.integers(1, 30),
    length=st.integers(2, 9),
    share=st.floats(0, 1),
    batch_size=st.integers(1, 5),
    is_own=st.booleans(),
)
def test_any_chunks_and_weights(chunks, size, length, share, batch_size, is_own):
    chunks.SIZE = size
    x, y, _ = texts(14, length)
    counts = np.random.default_rng(size).random(y.shape) < share
    counts[0, 0] = True
    options = {"loss": with_z_loss, "route": "totals"} if is_own else {}
    data = (x, y * counts) if is_own else (x, y, counts.astype("float32"))
    compare(chunks, tied, data, batch_size=batch_size, rows=45, **options)


def test_a_dense_layer_with_its_own_build_trains_as_ever():
    class Scaled(layers.Dense):
        def build(self, shape):
            self.scale = self.add_weight((), "ones")

        def call(self, x):
            return self.scale * x

        def compute_output_shape(self, shape):
            return shape

    oracle.compare(build=lambda: oracle.mlp(Scaled(4)))


@pytest.mark.parametrize("is_flattened", [False, True])
def test_a_confident_model_rounds_as_the_large_batch_does(chunks, is_flattened):
    """The order of adding decides whether the small probabilities are lost."""

    def build():
        bias = keras.initializers.Constant(17 * np.eye(1, 20_000)[0])
        return model_with(layers.Dense(20_000, bias_initializer=bias))

    def by_rows(y, logits):
        y, logits = ops.reshape(y, (-1,)), ops.reshape(logits, (-1, 20_000))
        return ops.mean(ops.sparse_categorical_crossentropy(y, logits, True))

    options = {"loss": by_rows, "route": "totals"} if is_flattened else {}
    compare(chunks, build, texts(8)[:2], rows=4 * heads.LENGTH, **options)
