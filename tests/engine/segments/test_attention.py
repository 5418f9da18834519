import keras
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._backends import backend
from gradient_accumulator._engine.segments import attention
from gradient_accumulator._keras import call_with
from tests.shared.oracle import (
    BACKEND,
    assert_exact,
    compare,
    distance,
    flat,
    fresh,
    normal,
    only_on,
)
from tests.shared.slices import MODES, assert_same, run
from tests.shared.trainers import spread

pytestmark = [
    pytest.mark.wide,
    only_on("tensorflow", "jax", because="torch's own kernel keeps no scores"),
]
LENGTH, HEADS = 7, 4
DATA = normal(12, LENGTH, 3), normal(12, LENGTH, 2, seed=1)


@pytest.fixture
def shapes(monkeypatch):
    """The queries and heads in each slice. Its `of(n)` has `n` scores count as many."""

    class Shapes(set):
        def of(self, scores):
            monkeypatch.setattr(attention, "_WHOLE", scores)
            self.clear()

    seen, along = Shapes(), vars(attention)["_along"]

    def noting(axes, size, attend, tensors):
        def one(arguments):
            seen.add(tuple(arguments["query"].shape[1:3]))
            return attend(arguments)

        return along(axes, size, one, tensors)

    monkeypatch.setattr(attention, "_along", noting)
    monkeypatch.setattr(attention, "_LEAST_QUERIES", 3)
    monkeypatch.setattr(attention, "_ON_DEVICE", 1)
    monkeypatch.setattr(backend.slices, "loop_cost", 1)
    return seen


class Attending(layers.Layer):
    """All that attention takes is a weight here, and so has a gradient to compare."""

    def __init__(self, queries, keys, groups, bias, mask, is_causal):
        super().__init__()
        sizes = {"query": (2, queries, HEADS, 2), "scale": (), "bias": bias}
        sizes |= dict.fromkeys(["key", "value"], (2, keys, groups, 2))
        self.parts = {
            name: self.add_weight(shape, keras.initializers.RandomNormal(0, 1, seed))
            for seed, (name, shape) in enumerate(sizes.items())
            if shape is not None
        }
        self.options = {"is_causal": is_causal, "mask": mask and normal(*mask) > -0.5}

    def call(self, x):
        parts = {name: ops.convert_to_tensor(v) for name, v in self.parts.items()}
        return ops.dot_product_attention(**parts, **self.options) * x


@st.composite
def attentions(draw):
    queries, keys = draw(st.integers(4, 8)), draw(st.integers(2, 8))
    axes = (st.sampled_from([n, 1]) for n in (2, HEADS, queries))
    shape = st.tuples(st.tuples(*axes, st.just(keys)), st.sampled_from([0, 2]))
    optional = shape.map(lambda x: x[0][x[1] :]) | st.none()
    # Keras on TensorFlow takes no single key for several heads.
    groups = draw(st.sampled_from([HEADS, 2, 1 + (BACKEND == "tensorflow")]))
    is_causal = draw(st.booleans())
    return queries, keys, groups, draw(optional), draw(optional), is_causal


@pytest.mark.parametrize("mode", ["eager", "XLA"])
@pytest.mark.parametrize("is_long", [True, False])
@settings(max_examples=8, phases=[Phase.generate])
@given(attentions())
def test_slices_give_attention_and_its_gradients(shapes, is_long, mode, case):
    layer = Attending(*case)
    shapes.of(1 if is_long else 2 * case[0] * case[1])

    def loss(hooks):
        return lambda network, x: call_with(hooks, lambda: ops.sum(network(x) ** 2))

    expected = run(layer, loss([]), 1.0, "eager")
    found = run(layer, loss(attention.hooks()), 1.0, mode)
    assert distance(keras.tree.flatten(found), keras.tree.flatten(expected), 0) < 1e-5
    assert shapes
    assert (case[0], HEADS) not in shapes


def in_a_graph(h):
    heads = ops.reshape(layers.Dense(HEADS * 2)(h), (-1, LENGTH, HEADS, 2))
    mixed = ops.dot_product_attention(heads, heads, heads, is_causal=True)
    return ops.reshape(mixed, (-1, LENGTH, HEADS * 2))


def by_a_layer(h):
    return layers.MultiHeadAttention(HEADS, 2)(h, h, use_causal_mask=True)


def with_norm(h):
    return layers.BatchNormalization()(by_a_layer(h))


def transformer(attend=by_a_layer, depth=1, length=LENGTH):
    h = layers.Dense(HEADS * 2)(inputs := keras.Input((length, 3)))
    for _ in range(depth):
        h += 0.2 * attend(h)
    return keras.Model(inputs, layers.Dense(2)(h))


@pytest.mark.parametrize(
    ("attend", "depth", "scores", "expected"),
    [
        (by_a_layer, 1, 1, {(3, HEADS), (1, HEADS)}),
        (by_a_layer, 6, 2 * LENGTH**2, {(LENGTH, 1)}),
        (in_a_graph, 2, 1, {(3, HEADS), (1, HEADS)}),
        (with_norm, 2, 1, {(3, HEADS), (1, HEADS)}),
    ],
)
def test_remat_slices_attention(shapes, attend, depth, scores, expected):
    shapes.of(scores)
    compare(
        build=lambda: transformer(attend, depth),
        data=DATA,
        optimizer=lambda: keras.optimizers.SGD(0.02),
        batch_size=2,
        remat=True,
    )
    assert shapes == expected


def test_attention_stays_whole_without_remat(shapes):
    shapes.of(1)
    compare(build=transformer, data=DATA, batch_size=2)
    assert not shapes


@pytest.mark.slow
def test_attention_is_sliced_on_two_devices(shapes, two_devices):
    shapes.of(1)
    compare(build=transformer, data=DATA, batch_size=2, remat=True, scope=two_devices)
    assert shapes


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES.get(BACKEND, []))
def test_a_sliced_layer_slices_attention(shapes, mode):
    shapes.of(1)
    assert_same(
        transformer, lambda f, x: spread(f(x)[:, -1]), DATA[0], mode, remat=True
    )
    assert shapes


@pytest.mark.slow
def test_lengths_may_vary(shapes):
    def batches(size):
        for length in (7, 2, 5, 1):
            x, y = (np.asarray(part[:4, :length]) for part in DATA)
            yield from ((x[i : i + size], y[i : i + size]) for i in range(0, 4, size))

    shapes.of(1)
    models = [fresh(lambda: transformer(length=None)) for _ in range(2)]
    start = flat(models[0])
    models[1] = ga.get_accumulator("model", models[1], steps=2, remat=True)
    for model, size in zip(models, (4, 2), strict=True):
        model.compile("sgd", "mse")
        for batch in batches(size):
            model.train_on_batch(*batch)
    assert_exact(models[1], models[0], start)
    assert shapes
