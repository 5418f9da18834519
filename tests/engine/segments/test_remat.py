import functools
import random

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._engine.segments.passes import Passes
from tests.shared import oracle
from tests.shared.oracle import (
    accumulating,
    assert_exact,
    compare,
    fit,
    flat,
    normal,
    only_on,
    regression,
    tokens,
)
from tests.shared.remat import (
    WIDTH,
    Block,
    Subclassed,
    blocks,
    compare_remat,
    recomputing,
    tower,
    u_net,
)
from tests.shared.trainers import framework

pytestmark = [pytest.mark.eager, pytest.mark.wide]
DATA = regression(24)
VOLUMES = normal(24, 8, 1), np.eye(2, dtype="f")[(normal(24, 8, seed=1) > 0) * 1]


def norm():
    return layers.BatchNormalization(momentum=0.8)


def gently():
    return keras.optimizers.SGD(0.05, momentum=0.9)


def regularized():
    wide = [layers.Dense(n, "tanh", activity_regularizer="l2") for n in (32, 4) * 3]
    return keras.Sequential([keras.Input((5,)), *wide, layers.Dense(2)])


def masked():
    embedding = layers.Embedding(7, WIDTH, mask_zero=True)
    recurrent = [layers.GRU(WIDTH, return_sequences=True) for _ in range(2)]
    wide = [layers.Dense(n, "tanh") for n in (32, WIDTH, 32, WIDTH)]
    inputs, end = keras.Input((None,), dtype="int32"), layers.Dense(3, "softmax")
    return keras.Sequential([inputs, embedding, *recurrent, *wide, end])


def two_outputs():
    h = layers.Dense(WIDTH)(inputs := keras.Input((5,)))
    early = layers.Dense(2, "softmax", name="early")(h)
    for block in [shared := Block(), Block(), shared]:
        h = block(h)
    return keras.Model(inputs, [early, layers.Dense(2, name="late")(h)])


NETWORKS = {
    "blocks": {"build": tower},
    "subclassed": {"build": Subclassed},
    "u-net": {"build": u_net, "data": VOLUMES, "loss": "categorical_crossentropy"},
    "add_loss": {"build": regularized},
    "masks": {
        "build": masked,
        "data": tokens(),
        "loss": "sparse_categorical_crossentropy",
    },
    "one batch": {"build": tower, "steps": 1},
    "a shared block and an early output": {
        "build": two_outputs,
        "data": (DATA[0], (np.abs(DATA[1]), DATA[1])),
        "loss": ["categorical_crossentropy", "mse"],
    },
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_network_gets_the_large_batchs_weights(kind):
    compare_remat(**{"data": DATA, "optimizer": gently, **NETWORKS[kind]})


def dice(y, p):
    return 1 - ops.mean(2 * ops.sum(y * p, (0, 1)) / ops.sum(y + p, (0, 1)))


def in_batch(y, p):
    return ops.mean(ops.logsumexp(y @ ops.transpose(p), -1))


@pytest.mark.slow
def test_totals_are_recomputed_too(no_budget):
    compare_remat(build=u_net, data=VOLUMES, loss=dice, route="totals")


class Balanced(Block):
    """Its loss is a function of a mean over the batch, as that of experts is."""

    def call(self, h):
        self.add_loss(ops.sum(ops.square(ops.mean(ops.softmax(h), 0))))
        return super().call(h)


@pytest.mark.parametrize("middle", [layers.Identity, lambda: layers.Dropout(1e-9)])
@pytest.mark.slow
def test_and_so_is_a_network_with_totals_inside(middle, no_budget):
    def build():
        stack = [layers.Dense(WIDTH), *(Balanced(middle()) for _ in range(3))]
        return keras.Sequential([keras.Input((5,)), *stack, layers.Dense(2)])

    compare_remat(build=build, data=DATA, optimizer=gently, route="totals")


@pytest.mark.parametrize(
    ("loss", "route"),
    [(in_batch, "cache"), (lambda y, p: ops.mean(ops.abs(y - p), -1), "sum")],
    ids=["cache", "checked"],
)
@pytest.mark.slow
def test_a_loss_of_the_users_takes_its_usual_route(loss, route):
    compare_remat(build=tower, data=DATA, optimizer=gently, loss=loss, route=route)


@pytest.mark.parametrize("loss", ["mse", in_batch], ids=["sum", "cache"])
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.slow
def test_dropout_draws_what_it_does_without_remat(loss, seed):
    def build():
        return tower(lambda: layers.Dropout(0.4, seed=seed))

    def trained(remat):
        still = functools.partial(keras.optimizers.SGD, 0.05)
        model = accumulating("model", build, still, loss, steps=3, remat=remat)
        weights = model.get_weights()
        with recomputing() as (counts, _):
            # The first window's checks draw from torch's generator too.
            fit(model, regression(12), 4)
            model.set_weights(weights)
            oracle.seed(1)
            fit(model, DATA, 4)
        assert bool(counts) == remat
        return model

    assert_exact(trained(True), trained(False), flat(oracle.fresh(build)))


@pytest.mark.parametrize(
    "options",
    [{"steps": 1}, {"normalization": "frozen"}, {"normalization": "batch"}],
    ids=["one batch", "frozen", "batch"],
)
@pytest.mark.slow
def test_batch_norm_outside_a_window_does_what_it_does_without_remat(options):
    def trained(remat):
        settings = {"steps": 3, "remat": remat, **options}
        model = accumulating("model", lambda: tower(norm), gently, **settings)
        with recomputing() as (counts, _):
            fit(model, DATA, 4)
        assert bool(counts) == remat
        return model

    start = flat(oracle.fresh(lambda: tower(norm)))
    assert_exact(trained(True), trained(False), start)


@pytest.fixture
def passes(monkeypatch):
    """The names of the layers in each segment that goes forward, and backward."""
    seen = {"forward": [], "backward": []}
    for name, into in seen.items():
        method = getattr(Passes, name)

        def noting(self, segment, *rest, method=method, into=into):
            into.append([x.operation.name for x in segment.calls if x.variables])
            return method(self, segment, *rest)

        monkeypatch.setattr(Passes, name, noting)
    return seen


def stem_and_blocks(is_frozen=False):
    first = layers.Dense(WIDTH, "tanh", name="first", trainable=not is_frozen)
    stack = [first, layers.Dense(WIDTH), norm(), *blocks(count=4), layers.Dense(2)]
    return keras.Sequential([keras.Input((5,)), *stack])


@pytest.mark.slow
def test_exact_batch_norm_gets_more_cuts_and_no_further_pass(passes):
    with recomputing() as (counts, _):
        compare(
            build=stem_and_blocks, data=regression(12), optimizer=gently, remat=True
        )
    assert not counts
    for segments in passes.values():
        names = [name for segment in segments for name in segment]
        assert {names.count(name) for name in names} == {2}, "Once in each epoch."
        assert len(segments) >= 2 * 4, "A segment for each block but the last."


@pytest.mark.slow
def test_a_u_net_with_batch_norm_is_exact():
    build, loss = lambda: u_net(norm), "categorical_crossentropy"
    compare(build=build, data=VOLUMES, optimizer=gently, loss=loss, remat=True)


@pytest.mark.slow
def test_batch_norm_by_sweeps_is_exact():
    normalization = ga.get_normalization("exact_batch", store=None)
    compare_remat(
        build=lambda: tower(norm, 2),
        data=DATA,
        optimizer=gently,
        normalization=normalization,
    )


@pytest.mark.slow
def test_a_frozen_beginning_is_not_recomputed():
    def build():
        frozen = [
            layers.Dense(n, "tanh", trainable=False, name=f"frozen_{i}")
            for i, n in enumerate((32, WIDTH) * 3)
        ]
        stack = [*frozen, *blocks(), layers.Dense(2)]
        return keras.Sequential([keras.Input((5,)), *stack])

    counts = compare_remat(build=build, data=DATA, optimizer=gently)
    assert not [name for name in counts if "frozen" in name]


@pytest.mark.slow
def test_nor_is_one_before_exact_batch_norm(passes):
    build = functools.partial(stem_and_blocks, is_frozen=True)
    compare(build=build, data=regression(12), optimizer=gently, remat=True)
    assert ["first"] in passes["forward"]
    assert not any("first" in segment for segment in passes["backward"])


class Counter(layers.Layer):
    """Its result depends on how often it has been called."""

    def build(self, shape):
        self.calls = self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.calls.assign(self.calls + 1)
        return x * (1 + 0.1 * self.calls)


def spectral():
    return layers.SpectralNormalization(layers.Dense(8 * WIDTH))


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("middle", [Counter, spectral])
@pytest.mark.slow
def test_state_moves_once(middle, steps):
    compare_remat(
        build=lambda: tower(middle),
        data=DATA,
        optimizer=gently,
        steps=steps,
        route="slice",
    )


class Collecting(Block):
    def __init__(self, kept):
        super().__init__()
        self.keep = lambda h: kept.__setitem__(0, h)

    def call(self, h):
        self.keep(h := super().call(h))
        return h


class DeeplySupervised(keras.Model):
    """A block hands a result to the model by another way than its call."""

    def __init__(self):
        super().__init__()
        kept, self.last = [None], layers.Dense(2)
        inner = [layers.Dense(WIDTH), Block(), Collecting(kept), *blocks()]
        self.body = keras.Sequential([keras.Input((5,)), *inner])
        self.kept = lambda: kept[0]
        self(ops.zeros((1, 5)))

    def call(self, x):
        return self.last(self.body(x) + self.kept())


class Branching(Subclassed):
    """It keeps a tensor, so its own code can't be taken apart."""

    def between(self, h):
        self.latest = ops.tanh(h)
        return self.latest


class WithLoss(layers.Layer):
    def call(self, x):
        self.add_loss(keras.losses.MeanSquaredError()(0 * x, x))
        return x


def with_loss():
    stack = [layers.Dense(WIDTH), *blocks(), Block(WithLoss()), *blocks(count=2)]
    return keras.Sequential([keras.Input((5,)), *stack, layers.Dense(2)])


@pytest.mark.parametrize("build", [Branching, DeeplySupervised, with_loss])
@pytest.mark.slow
def test_code_that_cannot_run_again_runs_once(build):
    options = {"steps": 1, "coupled_loss": False}
    compare_remat(build=build, data=DATA, optimizer=gently, **options)


class PythonsNoise(layers.Layer):
    """A gradient with another draw than the result's would be plainly wrong."""

    def call(self, x):
        return x * random.choice([-1.0, 1.0]) * random.uniform(1, 2)


class TensorFlowsNoise(layers.Layer):
    def call(self, x):
        return x * framework.random.normal(())


@pytest.mark.parametrize(
    "noise",
    [
        PythonsNoise,
        pytest.param(TensorFlowsNoise, marks=only_on("tensorflow", because="draws")),
    ],
)
@pytest.mark.slow
def test_a_draw_that_cannot_be_repeated_is_made_once(noise):
    def build():
        linear = [layers.Dense(n, use_bias=False) for n in (32, 4, 32, 4, 32, 4, 1)]
        return keras.Sequential([keras.Input((5,)), *linear[:1], noise(), *linear[1:]])

    def mean(_, p):
        return ops.mean(p)

    options = {"remat": True, "coupled_loss": False}
    model = accumulating(
        "model", build, lambda: keras.optimizers.SGD(1.0), mean, **options
    )
    before = model.get_weights()
    with recomputing() as (counts, _):
        (loss,) = fit(model, regression(4), 4)["loss"]
    assert counts
    # The loss is linear in each kernel, so that times its gradient is the loss.
    for old, new in zip(before, model.get_weights(), strict=True):
        assert np.sum(old * (old - new)) == pytest.approx(loss, 1e-2)


@pytest.mark.parametrize("name", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.slow
def test_mixed_precision_gives_what_it_does_without_remat(name, policy):
    policy(name)
    goal, model = (
        accumulating("model", tower, gently, steps=3, remat=x) for x in (False, True)
    )
    start = flat(goal)
    with recomputing() as (counts, _):
        fit(goal, DATA, 4), fit(model, DATA, 4)
    assert counts
    assert_exact(model, goal, start, 2e-2)


@only_on("tensorflow", "jax", because="torch has no replicas in one process")
@pytest.mark.parametrize("build", [tower, stem_and_blocks])
@pytest.mark.slow
def test_two_devices_get_the_large_batchs_weights(build, two_devices):
    compare(build=build, data=DATA, optimizer=gently, scope=two_devices, remat=True)


@only_on("tensorflow", because="jax always compiles with XLA")
@pytest.mark.slow
def test_xla_gets_the_large_batchs_weights():
    compiling = {"jit_compile": True}
    compare_remat(build=Subclassed, data=DATA, optimizer=gently, compiling=compiling)


@pytest.mark.slow
def test_a_model_from_a_remat_scope_is_recomputed_in_segments():
    def build():
        with keras.RematScope():
            return tower()

    with recomputing() as (counts, _):
        compare(build=build, reference=tower, data=DATA, optimizer=gently)
    assert counts
