"""What makes a level cheap: several micro-batches at once, and no product twice."""

import keras
import pytest
from keras import layers, ops

from gradient_accumulator._backends import backend
from tests.shared.levels import EAGER, HOST_ONLY, Counted, chain, dense
from tests.shared.norms import gently, norm
from tests.shared.oracle import (
    accumulating,
    compare,
    distance,
    fit,
    flat,
    fresh,
    mlp,
    normal,
    only_on,
    regression,
    watching,
)
from tests.shared.slices import X, assert_same, run, sliced
from tests.shared.trainers import spread

pytestmark = pytest.mark.eager

DEEP = 14


def damped(depth=DEEP):
    """So many levels would amplify any rounding, but for a large epsilon."""
    return mlp(*(x for _ in range(depth) for x in (norm(epsilon=0.5), dense())))


def rows_at_once(build, steps=4, loss="mse", **options):
    options = {"steps": steps, **options}
    model = accumulating("model", build, gently, loss, EAGER, **options)
    fit(model, regression(2 * steps), 2)
    with watching() as (_, seen):
        fit(model, regression(2 * steps), 2)
    return set(seen)


@HOST_ONLY
@pytest.mark.slow
def test_a_deep_network_takes_several_micro_batches_as_one():
    assert rows_at_once(lambda: chain(DEEP)) == {4}


def own_mean(y, y_pred):
    return ops.mean(ops.square(y - y_pred), -1)


@HOST_ONLY
@pytest.mark.parametrize("case", ["shallow", "wide", "own layer", "vouched loss"])
@pytest.mark.slow
def test_a_level_that_may_need_much_memory_takes_one(case):
    def build():
        more = {"wide": lambda: [layers.Dense(400)], "own layer": lambda: [Counted()]}
        deep = chain(2 if case == "shallow" else DEEP).layers[1:-1]
        return mlp(*deep, *more.get(case, list)())

    vouched = {"loss": own_mean, "coupled_loss": False}
    assert rows_at_once(build, **vouched if case == "vouched loss" else {}) == {2}


@pytest.mark.parametrize("loss", ["mse", own_mean])
@pytest.mark.slow
def test_merged_and_short_windows_are_exact(loss):
    x, y = regression(19)
    data = x, y, abs(y[:, 0])
    options = {"steps": 4, "rows": 8}
    compare("model", damped, data, gently, loss, 2, **options)


@HOST_ONLY
@pytest.mark.slow
def test_a_model_for_one_size_of_batch_is_not_merged():
    class Fixed(layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = norm()

        def build(self, shape):
            self.norm.build(shape)

        def call(self, x):
            return ops.reshape(self.norm(x), (2, 4))

        def compute_output_shape(self, shape):
            return shape

    def build():
        return mlp(Fixed(), *chain(DEEP).layers[1:-1])

    assert rows_at_once(build, coupled_loss=False) == {2}


@HOST_ONLY
@pytest.mark.slow
def test_a_sliced_layer_is_merged_too(monkeypatch):
    def loss_of(network, x):
        return spread(network(x, training=True))

    network = sliced(fresh(lambda: chain(2 * DEEP)))
    run(network, loss_of, X, "eager")
    rows = set()

    def noted(call, dense, x):
        rows.add(x.shape[0])
        return call(dense, x)

    with monkeypatch.context() as patch:
        call = layers.Dense.call
        patch.setattr(layers.Dense, "call", lambda self, x, **_: noted(call, self, x))
        run(network, loss_of, X, "eager")
    assert rows == {len(X)}
    assert_same(lambda: damped(2 * DEEP), loss_of)


@HOST_ONLY
@pytest.mark.slow
def test_a_merged_window_that_runs_out_of_memory_is_run_unmerged(monkeypatch):
    call = layers.Dense.call

    def limited(self, x, **_):
        if x.shape[0] > 2:
            raise MemoryError
        return call(self, x)

    options = {"steps": 4, "compiling": EAGER}
    model, goal = (accumulating("model", damped, gently, **options) for _ in range(2))
    start = flat(model)
    fit(goal, regression(16), 2)
    fit(model, tuple(x[:8] for x in regression(16)), 2)
    monkeypatch.setattr(layers.Dense, "call", limited)
    fit(model, tuple(x[8:] for x in regression(16)), 2)
    assert distance(model, goal, start) < 1e-5


def products():
    """Each kind of product before a batch norm, and some whose values are needed."""
    x = inputs = keras.Input((4, 4, 2))
    for layer in (
        layers.Conv2D(2, 3, padding="same"),
        layers.Conv2D(2, 1),
        layers.DepthwiseConv2D(3, padding="same"),
        layers.Conv2DTranspose(2, 3, padding="same"),
        layers.Dense(2),
    ):
        x = ops.tanh(norm()(layer(x)))
    summed = layers.Add()([x, layers.Conv2D(2, 1)(x)])
    read = layers.Conv2D(2, 1)(ops.tanh(norm()(summed)))
    x = norm()(layers.Add()([read, ops.tanh(read)]))
    x = norm()(layers.SeparableConv2D(2, 3)(ops.tanh(x)))
    x = norm()(layers.Dense(2, lora_rank=1)(layers.Flatten()(dense()(x))))
    return keras.Model(inputs, layers.Dense(2)(x))


@only_on("torch", because="a compiler drops them by itself")
def test_a_product_before_a_batch_norm_runs_forward_once():
    import torch

    data = normal(12, 4, 4, 2), normal(12, 2, seed=1)
    model = compare("model", products, data, gently, rows=12)

    def convolutions(run):
        with torch.profiler.profile() as profile:
            run()
        return sum(x.name == "aten::_convolution" for x in profile.events())

    once = convolutions(lambda: model(data[0]))
    # Only those of the separable layer, of which one may be a product, run twice.
    assert 3 * once < convolutions(lambda: fit(model, data, 4)) <= 3 * (once + 2)


@HOST_ONLY
def test_the_host_waits_for_no_level(monkeypatch):
    def waits(depth):
        options = {"compiling": EAGER, "steps": 3}
        model = accumulating("model", lambda: chain(depth), **options)
        fit(model, regression(12), 4)
        kind, reads = type(ops.zeros(())), []
        with monkeypatch.context() as patch:
            for owner, name in [(kind, "numpy"), (kind, "__array__")]:
                patch.setattr(owner, name, noting(getattr(owner, name), reads))
            to_host = noting(backend.buffers.to_host, reads)
            patch.setattr(backend.buffers, "to_host", to_host)
            fit(model, regression(12), 4)
        return sum(shape == (3, 4) or shape == (4,) for shape in reads)

    assert waits(3) == 0


def noting(function, shapes):
    def read(value, *args, **kwargs):
        shapes.extend(tuple(x.shape) for x in keras.tree.flatten(value))
        return function(value, *args, **kwargs)

    return read
