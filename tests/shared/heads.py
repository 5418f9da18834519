"""Language models with a few dozen words, and losses for them."""

import keras
import numpy as np
from keras import layers, ops

from tests.shared import oracle

WORDS, DEPTH, LENGTH = 24, 4, 7
token_losses = keras.losses.sparse_categorical_crossentropy


def xent(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def texts(samples=24, length=LENGTH):
    """Padded with zeros. Prompts and padding weigh nothing, nor do samples 4 to 7."""
    rng, places = np.random.default_rng(0), np.arange(length)
    is_real = places < rng.integers(2, length + 1, (samples, 1))
    x, y = (rng.integers(1, WORDS, (samples, length), "int32") * is_real for _ in "xy")
    counts = is_real & (places >= rng.integers(0, 3, (samples, 1)))
    counts[4:8] = False
    return x, y, (counts * rng.uniform(0.5, 2, counts.shape)).astype("float32")


def labelled(**options):
    """With the label 0 where `texts` has no weight."""
    x, y, weight = texts(**options)
    return x, y * (weight > 0)


def model_with(*head, mask_zero=False):
    embedding = layers.Embedding(WORDS, DEPTH, "he_normal", mask_zero=mask_zero)
    body = [keras.Input((None,), dtype="int32"), embedding, layers.Dense(DEPTH, "tanh")]
    return keras.Sequential([*body, *(head or [layers.Dense(WORDS)])])


def by_einsum():
    return model_with(layers.EinsumDense("btd,dv->btv", (None, WORDS), bias_axes="v"))


def tied(after=lambda logits: logits, **options):
    embedding = layers.ReversibleEmbedding(
        WORDS, DEPTH, embeddings_initializer="he_normal", **options
    )
    tokens = keras.Input((None,), dtype="int32")
    hidden = layers.Dense(DEPTH, "tanh")(embedding(tokens))
    return keras.Model(tokens, after(embedding(hidden, reverse=True)))


def per_valid_token(losses, y):
    valid = ops.cast(y > 0, "float32")
    return ops.sum(losses * valid) / ops.maximum(ops.sum(valid), 1.0)


def hand_masked(y, logits):
    return per_valid_token(token_losses(y, logits, True), y)


def log_likelihoods(y, logits):
    labels = ops.cast(y, "int32")[..., None]
    return ops.take_along_axis(ops.log_softmax(logits), labels, -1)[..., 0]


class Focal(keras.Loss):
    def call(self, y, logits):
        losses = token_losses(y, logits, True)
        return (1 - ops.exp(-losses)) * losses


class WithReference(keras.Model):
    """Its loss is `objective(y, logits, the logits of a frozen model)`."""

    def __init__(self, objective):
        super().__init__()
        self.objective, self.student, self.teacher = objective, model_with(), tied()
        self.teacher.trainable, self.built = False, True

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return self.objective(y, y_pred, self.teacher(x))


def distillation(y, student, teacher):
    target = ops.log_softmax(teacher / 0.5)
    soft = ops.sum(ops.exp(target) * (target - ops.log_softmax(student / 0.5)), -1)
    return per_valid_token(soft + token_losses(y, student, True), y)


def preference(y, policy, reference):
    """DPO, where each chosen answer is followed by its rejected one."""
    gains = log_likelihoods(y, policy) - log_likelihoods(y, reference)
    pairs = ops.reshape(ops.sum(gains * ops.cast(y > 0, "float32"), 1), (-1, 2))
    return -ops.mean(ops.log_sigmoid(0.5 * (pairs[:, 0] - pairs[:, 1])))


def compare(chunks, build=model_with, data=None, loss=None, **options):
    loss = xent() if loss is None else loss or None
    # A reading of totals is confirmed on four whole samples, which are short.
    rows = 4 * LENGTH if options.get("route") == "totals" else chunks.SIZE
    options = {"rows": rows, **options}
    model = oracle.compare(build=build, data=data or texts(), loss=loss, **options)
    assert chunks.routes
    assert all(route.chunks_head for route in chunks.routes), chunks.routes[-1].notes
    return model
