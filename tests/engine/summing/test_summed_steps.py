"""Where slicing can't be used, a step is refused, unless its user vouches for a sum."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from tests.shared.models import (
    MIXING,
    AlsoByHand,
    ByHand,
    OtherOptimizer,
    OwnStep,
    Penalty,
    Tested,
)
from tests.shared.oracle import (
    accumulating,
    assert_exact,
    batches,
    compare,
    fit,
    flat,
    large,
    mlp,
    normal,
    only_on,
    regression,
)
from tests.shared.own_losses import mean_square
from tests.shared.trainers import (
    DATA,
    Trainer,
    averaged,
    compare_steps,
    contrast,
    encoder,
    gan,
    net,
    plain,
    wrapped,
)

pytestmark = [pytest.mark.eager, pytest.mark.slow]


class Summing(OwnStep):
    reduce = staticmethod(ops.sum)


class Averaging(OwnStep):
    def build(self, shape):
        self.average = self.add_weight((2,), "zeros", trainable=False)

    def update(self, gradients):
        super().update(gradients)
        self.average.assign(ops.stop_gradient(self.average + self.head.bias) / 2)


@pytest.mark.usefixtures("no_budget")
class TestBeyondTheBudget:
    @pytest.mark.parametrize(
        "build", [OwnStep, Summing, MIXING["zero gate"], MIXING["maximum"]]
    )
    def test_a_step_is_sliced_at_any_size(self, build):
        compare(build=build, data=regression(22), route="slice")

    def test_the_error_for_too_little_memory_names_the_remedies(self):
        def step(self, data):
            if data[0][0].shape[0] > 4:
                raise MemoryError
            return contrast(self, data)

        model = wrapped(lambda: Trainer(step, net=net(5, 2)), {"run_eagerly": True})
        with pytest.raises(MemoryError, match=r"`compute_loss`.*`coupled_loss=False`"):
            fit(model, DATA, 4)

    @pytest.mark.parametrize("build", [gan, averaged])
    def test_so_is_one_with_several_updates(self, build):
        compare_steps(build, batches(DATA, 12)[0], most=8)

    @only_on("tensorflow", "torch", because="the step is written for these")
    def test_so_is_a_hand_written_average(self):
        compare(build=Averaging, data=regression(22), route="slice")

    def test_an_own_test_step_gets_the_large_batches(self):
        def build():
            return Tested(contrast, net=net(5, 2))

        options = {"verbose": 0, "return_dict": True}
        found = wrapped(build, micro_batch_size=4).evaluate(*DATA, 12, **options)
        assert found == pytest.approx(plain(build).evaluate(*DATA, 12, **options), 1e-5)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (OtherOptimizer, "'other'"),
        (ByHand, "0 times"),
        (AlsoByHand, "writes to"),
    ],
)
def test_what_cannot_be_summed_is_refused_and_exact_without_the_option(build, cause):
    model = accumulating("model", build, steps=3, coupled_loss=False)
    before = flat(model)
    with pytest.raises(ValueError, match=f"{cause}.*Leave out `coupled_loss=False`"):
        fit(model, regression(), 4)
    assert np.array_equal(flat(model), before)
    compare(["model"], build, regression(12), route="slice")


@only_on("tensorflow", "torch", because="the step is written for these")
def test_a_summed_average_is_told_and_verify_sees_it():
    model = accumulating("model", Averaging, steps=3, coupled_loss=False)
    assert "changes" in ga.verify(model, *regression(12)).causes[0]
    with pytest.warns(ga.InexactWarning, match=r"changes.*variable"):
        fit(model, regression(12), 4)


def test_batches_of_different_shapes():
    def data():
        return ((normal(4, length, 5), normal(4, length, 2)) for length in (3, 5, 3))

    def build():
        critic = keras.Sequential([keras.Input((None, 5)), layers.Dense(1)])
        return Trainer(
            lambda self, x: self.descend("net", lambda: ops.mean(self.net(x[0]))),
            net=critic,
        )

    with pytest.raises(ValueError, match=r"differ in shape.*Pad them"):
        fit(wrapped(build), data(), steps_per_epoch=3)

    class Extending(keras.Sequential):
        def train_step(self, *arguments):
            return super().train_step(*arguments)

    def extending(**options):
        parts = keras.Input((None, 5)), layers.Dense(2)
        return accumulating("model", lambda: Extending(list(parts)), steps=3, **options)

    with pytest.raises(ValueError, match=r"Pad them.*`coupled_loss=False`"):
        fit(extending(), data(), steps_per_epoch=3)
    model = extending(coupled_loss=False)
    fit(model, data(), steps_per_epoch=3)
    assert model.optimizer.iterations.numpy() == 1


class Pairs(keras.Model):
    def __init__(self):
        super().__init__()
        self.net = net(5, 2)

    def call(self, x):
        nodes = self.net(x[0])
        return (nodes * ops.take(nodes, x[1], 0))[::2]


class PairsWithStep(Pairs):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


def merged(size):
    """Each graph is a pair of nodes, which are numbered within their batch."""
    for nodes, y in batches((normal(6, 2, 5), normal(6, 2, seed=1)), size):
        yield (nodes.reshape(-1, 5), np.arange(2 * size, dtype="int32") ^ 1), y


@pytest.mark.parametrize("build", [PairsWithStep, Pairs])
def test_merged_graphs_are_never_joined(build):
    goal = large(build)
    start = flat(goal)
    fit(goal, merged(6), steps_per_epoch=1)
    with pytest.raises(ValueError, match=r"micro_batch_size.*coupled_loss=False"):
        fit(accumulating("model", build, steps=3), merged(2), steps_per_epoch=3)
    model = accumulating("model", build, steps=3, coupled_loss=False)
    fit(model, merged(2), steps_per_epoch=3)
    assert_exact(model, goal, start)
    model = accumulating("model", build, micro_batch_size=2)
    fit(model, merged(6), steps_per_epoch=1)
    assert_exact(model, goal, start)


def test_a_user_who_vouches_for_a_sum_has_nothing_tried(monkeypatch):
    for name in (
        "analysis.probes.probe",
        "analysis.analyzer.probe",
        "analysis.analyzer.by_blocks",
        "totals.finding.with_totals",
        "summing.loss_check.LossCheck.__call__",
    ):
        monkeypatch.setattr(f"gradient_accumulator._engine.{name}", None)
    layer = functools.partial(layers.Lambda, ops.sin, (4,))
    compare(
        build=lambda: mlp(layer(), Penalty(ops.sum)),
        loss=mean_square,
        coupled_loss=False,
    )


def test_noise_for_the_size_of_a_batch_and_not_of_the_window():
    def build():
        def step(self, data):
            return contrast(self, [[data[0][0] + ops.array(normal(4, 5))]])

        return Trainer(step, net=net(5, 2))

    model = wrapped(build)
    before = flat(model)
    with pytest.raises(ValueError, match=r"for 12 samples.*`micro_batch_size`"):
        fit(model, DATA, 4)
    assert np.array_equal(flat(model), before)


@only_on("tensorflow", "torch", because="Keras doesn't train these on jax")
def test_a_stateful_rnn_that_is_built_for_the_batch_trains_and_is_told(capsys):
    def build():
        return keras.Sequential(
            [keras.Input((3, 2), 4), layers.SimpleRNN(2, stateful=True)]
        )

    model = accumulating("model", build, steps=3)
    fit(model, (normal(24, 3, 2), normal(24, 2)), 4)
    assert "stateful RNN" in capsys.readouterr().out
    assert model.optimizer.iterations.numpy() == 2


def test_an_error_of_the_users_own_comes_through():
    with pytest.raises(KeyError, match="lost"):
        fit(wrapped(lambda: Trainer(lambda *_: {}["lost"], net=net(5, 2))), DATA, 4)


@only_on("jax", because="only its devices share one program")
@pytest.mark.usefixtures("two_devices")
def test_on_a_mesh(request):
    goal = plain(encoder)
    data = batches(DATA, 16)[0]
    fit(goal, data, 16)
    request.getfixturevalue("two_devices")()
    model = wrapped(encoder, steps=2, micro_batch_size=2)
    fit(model, data, 8)
    np.testing.assert_allclose(flat(model), flat(goal), 1e-4, 1e-6)
