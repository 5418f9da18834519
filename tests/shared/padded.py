"""Padded sequences and models for them, which the tests of trimming share."""

import keras
import numpy as np
from keras import layers, ops

from tests.shared.oracle import compare, only_on

LENGTH, WORDS = 16, 7
PER_TOKEN = "mean_with_sample_weight"
NOT_ON_JAX = only_on(
    "tensorflow", "torch", because="the host decides this, and jax compiles for long"
)


def lengths(samples=24, seed=0, most=LENGTH):
    """Mostly short, with one of each 12 at full length."""
    found = np.random.default_rng(seed).integers(0, most // 2, samples).clip(1)
    found[5::12] = most
    return found


def texts(sizes=None, length=LENGTH, left=False, pad=0, seed=0):
    """The tokens and their mask."""
    sizes = lengths(seed=seed, most=length) if sizes is None else np.asarray(sizes)
    mask = (np.arange(length) < sizes[:, None])[:, :: -1 if left else 1]
    words = np.random.default_rng(seed).integers(2, WORDS, mask.shape)
    return np.where(mask, words, pad).astype("int32"), mask.copy()


def named(sizes=None, name="padding_mask", **options):
    """Inputs as keras-hub makes them, with labels and weights for each position."""
    ids, mask = texts(sizes, **{"pad": 1, **options})
    labels = np.where(mask, (ids + 1) % WORDS, 1).astype("int32")
    return {"ids": ids, name: mask}, labels, mask.astype("float32")


def classes(samples=24):
    return (np.arange(samples) % 3).astype("int32")


def cross_entropy(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def token_losses(y, logits):
    return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)


class Attention(layers.Layer):
    """It has a position embedding, and reads its length as a number."""

    def __init__(self):
        super().__init__()
        self.positions, self.keys = layers.Embedding(64, 4), layers.Dense(4)

    def compute_output_shape(self, x_shape):
        return x_shape

    def call(self, x, mask):
        x = x + self.positions(ops.arange(x.shape[1]))
        scores = x @ ops.swapaxes(self.keys(x), 1, 2)
        hidden = -1e9 * (1 - ops.cast(mask, x.dtype))
        return x + ops.softmax(scores + hidden[:, None]) @ x


class Tagger(keras.Model):
    def __init__(self, *after, name="padding_mask", activation=None):
        super().__init__()
        self.key, self.after = name, list(after)
        self.words, self.attention = layers.Embedding(WORDS, 4), Attention()
        self.head = layers.Dense(WORDS, activation)
        self(named([1, 2], name)[0])

    def hidden(self, x):
        hidden = self.attention(self.words(x["ids"]), x[self.key])
        for layer in self.after:
            hidden = layer(hidden)
        return hidden

    def call(self, x):
        return self.head(self.hidden(x))


class Pooled(Tagger):
    def call(self, x):
        mask = ops.cast(x[self.key], "float32")[..., None]
        return self.head(ops.sum(self.hidden(x) * mask, 1) / ops.sum(mask, 1))


def masked(*middle, mask_zero=True):
    """A stock model under Keras's own mask."""
    words = layers.Embedding(WORDS, 4, mask_zero=mask_zero)
    head = layers.Dense(WORDS)
    return keras.Sequential([keras.Input((None,), dtype="int32"), words, *middle, head])


def nonzero(batch):
    return (batch[0] != 0).sum(1)


def trimmed(build=Tagger, data=None, loss=None, **options):
    """Holds a run with the option against the large batch, which has all padding."""
    data, loss = named() if data is None else data, loss or cross_entropy()
    options = {"trim_padding": True, **options}
    return compare(build=build, data=data, loss=loss, **options)
