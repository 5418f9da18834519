"""With no `normalization`, batch norm is exact, or training stops with the choices."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._engine.segments.cost import NormCost, Swept
from gradient_accumulator._engine.segments.space import Space
from gradient_accumulator._engine.state import Rollback
from tests.shared.levels import EAGER, HOST_ONLY, chain, dense
from tests.shared.norms import EXACT_BATCH, Accumulating, Stock, gently, norm
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    assert_exact,
    batches,
    compare,
    fit,
    flat,
    fresh,
    large,
    mlp,
    normed,
    only_on,
    regression,
    sgd,
)

pytestmark = pytest.mark.eager

CHOICES = r'normalization="frozen".*"group".*"batch"'
# The sweeps of this depth would take over five times as long as plain accumulation.
DEEP = 7


class OwnStep(keras.Sequential):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


def own_step(*parts):
    return OwnStep([keras.Input((5,)), *parts])


def lines(capsys):
    return [x for x in capsys.readouterr().out.splitlines() if "exact_batch" in x]


def the_one_line(capsys):
    (line,) = lines(capsys)
    assert all(f'"{name}"' in line for name in ("frozen", "group", "batch"))
    return line


def sliced(build, compiling=EAGER, **options):
    model = ga.get_accumulator("layer", fresh(build), micro_batch_size=4, **options)
    model.compile(gently(), "mse", **compiling)
    return model


def assert_trains_like(model, goal):
    start = flat(goal)
    for one in (model, goal):
        fit(one, regression(24), 12)
    assert_exact(model, goal, start)


@pytest.mark.parametrize("coupled_loss", ["auto", False])
def test_the_model_strategy(coupled_loss, capsys):
    model = compare(build=normed, coupled_loss=coupled_loss)
    assert "level by level" in the_one_line(capsys)
    assert model.get_config()["settings"]["normalization"] is None


@HOST_ONLY
def test_train_on_batch_in_the_old_model_class(capsys):
    plain, goal, data = fresh(normed), large(normed), regression(24)
    graph = {"inputs": plain.inputs[0], "outputs": plain.outputs[0]}
    model, start = ga.GradientAccumulateModel(3, **graph), flat(goal)
    model.compile(sgd(), "mse", **EAGER)
    fit(goal, data, 12)
    for batch in batches(data, 4):
        model.train_on_batch(*batch)
    assert_exact(model, goal, start)
    the_one_line(capsys)


def test_a_chosen_exact_batch_names_no_other_choice(capsys):
    fit(accumulating("model", normed, steps=2, **EXACT_BATCH), regression(8), 4)
    (line,) = lines(capsys)
    assert "frozen" not in line


@pytest.mark.parametrize(("depth", "told"), [(1, "4 sweeps"), (3, "level by level")])
def test_a_sliced_layer(depth, told, capsys):
    model = sliced(lambda: chain(depth))
    assert_trains_like(model, large(lambda: chain(depth), gently))
    assert told in the_one_line(capsys)
    assert model.get_config()["normalization"] is None


@HOST_ONLY
@pytest.mark.slow
def test_a_step_with_two_networks_gets_one_line(capsys):
    class Apart(layers.Layer):
        def call(self, x):
            return x - ops.mean(x, 0)

    def build():
        first, second = ([norm(), dense()] for _ in range(2))
        return own_step(*first, Apart(), dense(), norm(), *second, layers.Dense(2))

    compare(build=build, data=regression(24), optimizer=gently, route="slice")
    the_one_line(capsys)


@pytest.mark.parametrize("steps", [1, 3])
def test_nothing_is_told_where_nothing_is_paid(steps, capsys):
    build = normed if steps == 1 else lambda: mlp(norm(trainable=False))
    compare(build=build, data=regression(24), steps=steps, batch_size=12 // steps)
    assert not capsys.readouterr().out


@HOST_ONLY
def test_a_step_with_no_batch_norm_copies_no_weights(monkeypatch):
    monkeypatch.setattr(Rollback, "start", None)
    compare(build=lambda: own_step(dense(), dense(2)), compiling=EAGER, route="slice")


class Late(layers.Layer):
    """Makes its batch norm only when it is built."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def build(self, shape):
        self.norm = self.kind(momentum=0.8)

    def call(self, x):
        return self.norm(x)


def accumulating_norm():
    return Accumulating(momentum=0.8, steps=3)


@pytest.mark.wide
@HOST_ONLY
@pytest.mark.parametrize("kind", [keras.Sequential, OwnStep])
def test_accumulating_layers_go_on_as_batch(kind, capsys):
    def trained(make_norm, **options):
        def build():
            return kind([keras.Input((5,)), dense(), make_norm(), layers.Dense(2)])

        model = accumulating("model", build, steps=3, **options)
        fit(model, regression(24), 4)
        return model

    chosen, default = trained(norm, normalization="batch"), trained(accumulating_norm)
    np.testing.assert_array_equal(flat(default), flat(chosen))
    assert not lines(capsys)
    for model in (chosen, default):
        report = ga.verify(model, *regression(12))
        assert not report.exact
        assert "Batch normalization" in report.causes[0]


@HOST_ONLY
@pytest.mark.parametrize(
    ("kind", "route"), [(keras.Sequential, "sum"), (OwnStep, "slice")]
)
def test_beside_a_stock_layer_accumulating_ones_are_exact_too(kind, route):
    def build(make_norm=accumulating_norm):
        parts = [dense(), make_norm(), dense(), Late(Stock), layers.Dense(2)]
        return kind([keras.Input((5,)), *parts])

    options = {"data": regression(24), "optimizer": gently, "route": route}
    compare(build=build, reference=lambda: build(norm), **options)


@HOST_ONLY
def test_an_accumulating_layer_brings_no_warning_beside_the_optimizer():
    model = accumulating("optimizer", lambda: mlp(accumulating_norm()), steps=3)
    fit(model, regression(12), 4)
    assert "Batch normalization" in ga.verify(model, *regression(12)).causes[0]


@HOST_ONLY
def test_a_frozen_sliced_layer_stays_frozen_inside_the_model_strategy():
    def build(**options):
        inner = ga.get_accumulator("layer", normed(), normalization="frozen", **options)
        return keras.Sequential([keras.Input((5,)), inner, norm()])

    options = {"data": regression(24), "optimizer": gently}
    compare(build=lambda: build(micro_batch_size=2), reference=build, **options)


class OwnMoments(Stock):
    def _moments(self, inputs, mask):
        return ops.mean(inputs, 0), ops.mean(ops.abs(inputs), 0)


class OwnMaths(Stock):
    def call(self, x, training=None):
        mean, variance = ops.moments(x, [0])
        if training:
            self.moving_mean.assign(0.8 * self.moving_mean + 0.2 * mean)
        return (x - mean) * ops.rsqrt(variance + 1e-3) * self.gamma + self.beta


class Around(Stock):
    def call(self, x, training=None):
        return ops.tanh(super().call(x * x, training=training))


def of_torch():
    import torch

    return layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4), output_shape=(None, 4))


def of_jax():
    def call(params, state, inputs, training):
        mean = inputs.mean(0)
        return inputs - mean, {"mean": 0.8 * state["mean"] + 0.2 * mean}

    return layers.JaxLayer(call, params={}, state={"mean": np.zeros(4, "float32")})


@pytest.mark.parametrize(
    ("make", "route"),
    [
        (OwnMoments, "slice"),
        (OwnMaths, "slice"),
        (Around, "sum"),
        (lambda: norm(synchronized=BACKEND == "tensorflow"), "sum"),
        pytest.param(
            of_torch, "slice", marks=only_on("torch", because="it is torch's")
        ),
        pytest.param(of_jax, "slice", marks=only_on("jax", because="it is jax's")),
    ],
)
@pytest.mark.parametrize("strategy", ["model", "layer"])
@pytest.mark.slow
def test_other_kinds_of_batch_norm(make, route, strategy):
    def build():
        return mlp(make(), dense(), norm())

    if strategy == "layer":
        assert_trains_like(sliced(build), large(build, gently))
    else:
        compare(build=build, data=regression(24), optimizer=gently, route=route)


@only_on("torch", because="it is torch's")
def test_the_statistics_of_torchs_own_batch_norm_move_as_for_the_large_batch():
    def build():
        return mlp(of_torch())

    model, goal = accumulating("model", build, steps=3), large(build)
    fit(model, regression(24), 4)
    fit(goal, regression(24), 12)
    ours, wanted = (flat(x.layers[1].module.buffers()) for x in (model, goal))
    np.testing.assert_allclose(ours, wanted, 1e-5, 1e-7)


def test_a_vouched_step_is_refused_only_where_its_batch_norm_would_be_inexact():
    def build():
        return own_step(dense(), norm(), layers.Dense(2))

    model = accumulating("model", build, steps=3, coupled_loss=False)
    start = flat(model)
    with pytest.raises(ValueError, match=f"Leave out `coupled_loss=False`.*{CHOICES}"):
        fit(model, regression(12), 4)
    np.testing.assert_array_equal(flat(model), start)
    compare(build=build, data=regression(12), steps=1, coupled_loss=False)
    compare(build=build, data=regression(12), route="slice")


class Keeps(layers.Layer):
    def call(self, x):
        self.kept = x
        return x


def keeping(depth):
    return keras.Sequential([keras.Input((5,)), chain(depth), Keeps()])


def rematerialized(depth):
    with keras.RematScope():
        middle = [make() for make in (norm, dense) * depth]
    return mlp(*middle)


def assert_refused(model, cause, batch_size=4):
    start = flat(model.variables)
    wanted = f'(?s)as {cause}.* about 6 times .*normalization="exact_batch".*{CHOICES}'
    with pytest.raises(ValueError, match=wanted):
        fit(model, regression(12), batch_size)
    np.testing.assert_array_equal(flat(model.variables), start)
    assert flat([model.optimizer.iterations]) == 0


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (keeping, ".*keeps a tensor"),
        pytest.param(
            rematerialized,
            "Keras rematerializes",
            marks=only_on("torch", because="elsewhere, Keras can't do that"),
        ),
    ],
)
def test_deep_sweeps_are_refused(build, cause):
    options = {"steps": 3, "coupled_loss": False}
    assert_refused(accumulating("model", lambda: build(DEEP), **options), cause)


@HOST_ONLY
@pytest.mark.parametrize(
    ("depth", "options"),
    [(2, {}), pytest.param(DEEP, EXACT_BATCH, marks=pytest.mark.slow)],
)
def test_sweeps_run_if_they_are_few_or_asked_for(depth, options, capsys):
    options = {"data": regression(12), "coupled_loss": False, **options}
    compare(build=lambda: keeping(depth), optimizer=gently, **options)
    (line,) = lines(capsys)
    assert f"{2 * depth + 1} sweeps" in line


@HOST_ONLY
@pytest.mark.parametrize("normalization", ["frozen", "group", "batch"])
def test_each_cheaper_choice_trains_what_was_refused(normalization, capsys):
    options = {"steps": 3, "coupled_loss": False, "normalization": normalization}
    model = accumulating("model", lambda: keeping(DEEP), compiling=EAGER, **options)
    fit(model, regression(12), 4)
    assert flat([model.optimizer.iterations]) == 1
    assert not lines(capsys)


@HOST_ONLY
@pytest.mark.parametrize("strategy", ["model", "layer"])
def test_deep_sweeps_for_want_of_room_are_refused(strategy, monkeypatch):
    monkeypatch.setattr(Space, "layout", lambda *_, **__: None)
    if strategy == "layer":
        assert_refused(sliced(lambda: chain(DEEP)), "there is no room", 12)
    else:
        model = accumulating("model", lambda: chain(DEEP), steps=3)
        assert_refused(model, "there is no room")


@only_on("tensorflow", "jax", because="torch compiles nothing by default")
def test_a_deep_sliced_layer_is_refused_in_compiled_code():
    model = sliced(lambda: chain(DEEP), {"run_eagerly": False})
    start = flat(model)
    with pytest.raises(ValueError, match=f"(?s)in compiled code.*{CHOICES}"):
        model.train_on_batch(*regression(12))
    np.testing.assert_array_equal(flat(model), start)


@only_on("torch", because="one backend shows it")
def test_a_deep_gradient_penalty_is_refused():
    import torch

    network = ga.get_accumulator("layer", chain(DEEP), micro_batch_size=4)
    x = torch.tensor(regression(12)[0], requires_grad=True)
    value = network(x, training=True).square().sum()
    with pytest.raises(ValueError, match=f"differentiated too.*{CHOICES}"):
        torch.autograd.grad(value, x, create_graph=True)


def test_swept_parts_count_by_their_share_of_the_model_and_add_up():
    parts = [keras.Sequential([norm() for _ in range(10)]) for _ in range(2)]
    told = []
    cost = NormCost(keras.Sequential(parts), told.append, is_default=True)
    for _ in range(2):
        cost.report("A line.", [Swept(parts[:1], 10)], "it is hidden")
    assert len(told) == 1
    with pytest.raises(ValueError, match="about 8 times"):
        cost.report("A line.", [Swept(parts[1:], 10)], "it is hidden")
