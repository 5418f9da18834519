"""Networks for `remat`, and a view of what is recomputed."""

import collections
import contextlib

import keras
import pytest
from keras import layers, ops

from gradient_accumulator._engine.segments.checkpoint import Checkpoint
from gradient_accumulator._engine.slicing.sliced_call import SlicedCall
from tests.shared.oracle import compare

WIDTH = 4


class Block(layers.Layer):
    """A residual block, whose inside is much wider than what passes it."""

    def __init__(self, middle=None, **options):
        super().__init__(**options)
        self.up, self.down = layers.Dense(8 * WIDTH, "tanh"), layers.Dense(WIDTH)
        self.middle = middle or layers.Identity()

    def build(self, shape):
        inner = (*shape[:-1], 8 * WIDTH)
        self.up.build(shape), self.middle.build(inner), self.down.build(inner)

    def call(self, h):
        return h + 0.3 * self.down(self.middle(self.up(h)))

    def compute_output_shape(self, shape):
        return shape


def blocks(middle=lambda: None, count=3):
    return [Block(middle()) for _ in range(count)]


def tower(middle=lambda: None, count=3):
    stack = [layers.Dense(WIDTH), *blocks(middle, count), layers.Dense(2)]
    return keras.Sequential([keras.Input((5,)), *stack])


class Subclassed(keras.Model):
    """Its own code joins its layers, with a skip over all of them."""

    def __init__(self, middle=lambda: None):
        super().__init__()
        self.first, self.last = layers.Dense(WIDTH), layers.Dense(2)
        self.blocks = blocks(middle)
        self(ops.zeros((1, 5)))

    def call(self, x):
        h = skip = self.first(x)
        for block in self.blocks:
            h = self.between(block(h))
        return self.last(h + skip)

    def between(self, h):
        return ops.tanh(h)


def u_net(norm=layers.Identity):
    def convolve(x, filters):
        for _ in range(2):
            x = ops.tanh(norm()(layers.Conv1D(filters, 3, padding="same")(x)))
        return x

    top = convolve(inputs := keras.Input((8, 1)), 4)
    bottom = convolve(layers.AveragePooling1D(2)(top), 6)
    joined = layers.Concatenate()([layers.UpSampling1D()(bottom), top])
    return keras.Model(inputs, layers.Dense(2, "softmax")(convolve(joined, 4)))


@contextlib.contextmanager
def recomputing():
    """Yields how often each layer is recomputed, by its name, and each slice's rows."""
    counts, rows = collections.Counter(), []
    function, run = vars(Checkpoint)["_function"], SlicedCall.run

    def counting(checkpoint, inputs, is_first=False):
        calls = () if is_first else vars(checkpoint)["_segment"].calls
        counts.update(call.operation.name for call in calls if call.variables)
        return function(checkpoint, inputs, is_first)

    def noting(call):
        rows.append(vars(call)["_size"])
        return run(call)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "_function", counting)
        patch.setattr(SlicedCall, "run", noting)
        yield counts, rows


def compare_remat(**options):
    """As `compare`. It fails unless something is recomputed, and returns what."""
    with recomputing() as (counts, _):
        compare(remat=True, **options)
    assert counts, "Nothing was recomputed."
    return counts
