"""`remat` on a sliced layer, in a step of the user's, and beside other options."""

import functools
import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._backends import backend
from gradient_accumulator._engine.summing.objectives import LossObjective
from tests.shared import heads
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    assert_exact,
    compare,
    fit,
    flat,
    large,
    only_on,
    regression,
    tokens,
)
from tests.shared.remat import (
    WIDTH,
    Subclassed,
    blocks,
    compare_remat,
    recomputing,
    tower,
)
from tests.shared.slices import MODES, assert_same, sliced, with_saliency
from tests.shared.trainers import compare_steps, encoder, framework, gan, slope

pytestmark = [pytest.mark.eager, pytest.mark.wide]


def squares(network, x):
    return ops.sum(ops.square(network(x, training=True)))


def penalty(network, x):
    return ops.sum(ops.square(slope(lambda x: ops.sum(network(x) ** 2), x)))


def normed(count=3):
    return tower(layers.BatchNormalization, count)


@pytest.mark.parametrize("size", [4, 16])
@pytest.mark.parametrize("mode", MODES.get(BACKEND, ["eager"]))
@pytest.mark.parametrize("build", [tower, Subclassed])
def test_a_sliced_layer_has_the_plain_gradient(build, mode, size):
    with recomputing() as (counts, _):
        assert_same(build, squares, mode=mode, size=size, remat=True)
    assert counts


def gated():
    """Each segment takes a tensor, and a skip and weights that this was made from."""
    h = gate = layers.Dense(4)(inputs := keras.Input((5,)))
    for block in blocks() * 2:
        h = block(h) * ops.tanh(gate)
    return keras.Model(inputs, layers.Dense(2)(h))


@only_on("torch", because="its autograd would go on past a segment's inputs")
def test_a_penalty_on_the_gradient_of_shared_weights():
    def loss(network, x):
        weights = [variable.value for variable in network.trainable_variables]
        slopes = framework.autograd.grad(
            squares(network, x), weights, create_graph=True
        )
        return sum(ops.sum(ops.square(x)) for x in slopes)

    assert_same(gated, loss, remat=True)


@pytest.mark.parametrize(("build", "size"), [(gated, 4), (tower, 16)])
@pytest.mark.slow
def test_and_the_plain_second_derivative(build, size):
    with recomputing() as (counts, _):
        assert_same(build, penalty, size=size, remat=True)
    assert counts


@pytest.mark.parametrize(("count", "size"), [(3, 4), (2, 4), (3, 16)])
@pytest.mark.slow
def test_its_batch_norm_stays_exact(count, size):
    assert_same(lambda: normed(count), squares, size=size, remat=True)


@only_on("tensorflow", "torch", because="jax has no gradient at a result")
@pytest.mark.parametrize("is_hidden", [False, True])
@pytest.mark.slow
def test_a_gradient_at_an_inner_result_reaches_the_later_one(is_hidden):
    class Both(layers.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = layers.Dense(3, "tanh"), layers.Dense(3, "tanh")

        def call(self, x):
            return (features := self.first(x)), self.second(features)

    def build():
        both, inputs = Both(), keras.Input((5,))
        features, h = both(inputs) if is_hidden else both.call(inputs)
        return keras.Model(inputs, [features, keras.Sequential(wide())(h)])

    with recomputing() as (counts, _):
        assert_same(build, with_saliency, size=16, remat=True)
    assert counts


@pytest.mark.slow
def test_a_layer_that_is_never_called_is_no_obstacle():
    class Spare(Subclassed):
        def build(self, shape):
            self.spare = layers.Dense(3)

    with recomputing() as (counts, _):
        assert_same(Spare, squares, size=16, remat=True)
    assert counts


@only_on("torch", because="only torch has hooks on layers")
@pytest.mark.slow
def test_a_hook_on_a_nested_model_sees_its_call():
    inner, seen = plain_tower(), []
    inner.register_forward_hook(lambda *call: seen.append(call[-1].shape))
    sliced(keras.Sequential([keras.Input((5,)), inner]), remat=True)(regression(3)[0])
    assert seen[-1] == (3, 2)


def wide():
    return [layers.Dense(n, "tanh") for n in (32, 4) * 3]


@pytest.mark.parametrize("size", [4, 12])
@pytest.mark.parametrize(
    "build",
    [lambda: encoder(*wide()), lambda: gan(*wide(), penalty=1.0)],
    ids=["contrastive", "gradient penalty"],
)
@pytest.mark.slow
def test_an_own_step_gets_the_large_batchs_weights(build, size):
    with recomputing() as (counts, _):
        compare_steps(build, most=2 * size, micro_batch_size=size, remat=True)
    assert counts


@pytest.mark.parametrize("steps", [3, 1])
@pytest.mark.parametrize("middle", [layers.Identity, layers.BatchNormalization])
@pytest.mark.slow
def test_a_sliced_layer_keeps_its_remat_in_a_model_that_accumulates(middle, steps):
    def build(wrap=lambda x: sliced(x, remat=True)):
        return keras.Sequential([keras.Input((5,)), wrap(tower(middle))])

    def descent():
        return keras.optimizers.SGD(0.05)

    reference = functools.partial(build, lambda x: x)
    with recomputing() as (counts, _):
        compare(build=build, reference=reference, optimizer=descent, steps=steps)
    assert counts or (middle, steps) == (layers.BatchNormalization, 3)


def language_model():
    embedding = layers.Embedding(heads.WORDS, WIDTH)
    inputs = keras.Input((None,), dtype="int32")
    return keras.Sequential([inputs, embedding, *blocks(), layers.Dense(heads.WORDS)])


def over_time():
    ends = (layers.Dense(n) for n in (WIDTH, heads.WORDS))
    *body, _ = language_model().layers
    inputs = keras.Input((heads.LENGTH,), dtype="int32")
    return keras.Sequential([inputs, *body, *map(layers.TimeDistributed, ends)])


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = layers.Embedding(heads.WORDS, WIDTH), blocks()
        self(np.zeros((1, 2), "int32"))

    def call(self, x):
        h = self.embedding(x)
        for block in self.blocks:
            h = block(h)
        return ops.matmul(h, ops.transpose(self.embedding.embeddings))


@pytest.mark.parametrize(
    "options",
    [
        {"build": language_model},
        {"build": Tied},
        {"build": over_time},
        {"build": language_model, "loss": heads.hand_masked, "route": "totals"},
    ],
    ids=["graph", "tied by hand", "over time", "totals"],
)
@pytest.mark.slow
def test_the_head_is_still_chunked(options, chunks):
    with recomputing() as (counts, _):
        heads.compare(chunks, remat=True, **options)
    assert counts


@pytest.mark.slow
def test_padding_is_still_trimmed(cuts):
    def build():
        embedding = layers.Embedding(7, WIDTH, mask_zero=True)
        inputs, end = keras.Input((None,), dtype="int32"), layers.Dense(3, "softmax")
        return keras.Sequential([inputs, embedding, *wide(), end])

    loss = "sparse_categorical_crossentropy"
    compare_remat(build=build, data=tokens(length=40), loss=loss, trim_padding=True)
    assert min(map(min, cuts)) < 40


@pytest.mark.slow
def test_auto_turns_to_it_when_one_sample_runs_out_of_memory(monkeypatch, capsys):
    class Full(Exception):
        pass

    def unless_recomputed(objective, *arguments):
        if not objective.step.remat:
            raise Full
        return scalar(objective, *arguments)

    scalar, data = LossObjective.scalar, regression(8)
    monkeypatch.setattr(LossObjective, "scalar", unless_recomputed)
    monkeypatch.setattr(backend.devices, "is_out_of_memory", lambda x: type(x) is Full)
    goal, model = large(tower), accumulating("model", tower, micro_batch_size="auto")
    start = flat(goal)
    with recomputing() as (counts, _):
        fit(goal, data, 4), fit(model, data, 4)
    assert counts
    assert_exact(model, goal, start)
    assert capsys.readouterr().out.count("going on with remat=True") == 1
    assert "remat" not in model.get_config()["settings"]


def plain_tower():
    return keras.Sequential([keras.Input((5,)), *wide(), layers.Dense(2)])


@pytest.mark.parametrize("strategy", ["model", "layer"])
@pytest.mark.slow
def test_the_setting_is_saved(strategy, tmp_path):
    model = ga.get_accumulator(strategy, plain_tower(), micro_batch_size=2, remat=True)
    model.save(tmp_path / "model.keras")
    copies = keras.models.load_model(tmp_path / "model.keras"), pickle.dumps(model)
    for loaded in (copies[0], pickle.loads(copies[1])):
        loaded.compile("sgd", "mse")
        with recomputing() as (counts, _):
            fit(loaded, regression(4), 4)
        assert counts


@pytest.mark.parametrize("strategy", ["model", "layer"])
@pytest.mark.slow
def test_verify_runs_it_and_would_find_a_fault(strategy, monkeypatch):
    model = ga.get_accumulator(strategy, plain_tower(), micro_batch_size=2, remat=True)
    model.compile("sgd", "mse")
    assert ga.verify(model, *regression(4), batch_size=4)
    place = "gradient_accumulator._engine.segments.checkpoint.placed"
    monkeypatch.setattr(place, lambda g, *_: [x if x is None else 2 * x for x in g])
    assert not ga.verify(model, *regression(4), batch_size=4)


@pytest.mark.parametrize(
    ("strategy", "options", "words"),
    [
        ("model", {"remat": "yes"}, "remat='yes'"),
        ("layer", {"remat": 1, "micro_batch_size": 2}, "remat=1"),
        ("layer", {"remat": True}, "needs `micro_batch_size`"),
    ],
)
def test_a_bad_value_is_refused(strategy, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ga.get_accumulator(strategy, plain_tower(), **options)


def test_it_says_what_it_does_once(capsys):
    model = sliced(plain_tower(), remat=True)
    model(regression(8)[0]), model(regression(3)[0])
    assert capsys.readouterr().out.count("remat: ") == 1
