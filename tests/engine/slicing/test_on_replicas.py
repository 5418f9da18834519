"""Each of TensorFlow's replicas runs the step on its share, as in plain Keras there."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from tests.backends.jobs import Batches
from tests.shared.oracle import (
    EXACT,
    accumulating,
    assert_same_logs,
    batches,
    distance,
    fit,
    flat,
    fresh,
    normal,
    only_on,
    regression,
    sgd,
)
from tests.shared.trainers import (
    Narrow,
    Trainer,
    assert_same_state,
    encoder,
    framework,
    gan,
    net,
    wrapped,
)

pytestmark = only_on("tensorflow", because="tf.distribute is TensorFlow's")
DATA = (normal(31, 5), normal(31, 3, seed=1)), np.zeros(31, "float32")


def centring():
    return net(5, 2, layers.Lambda(lambda x: x - ops.mean(x, 0)))


def normed(count):
    return lambda: encoder(*(layers.BatchNormalization() for _ in range(count)))


def with_pairs_across_replicas():
    def step(self, data):
        def loss():
            own = self.net(data[0][0])
            (total,) = framework.distribute.get_replica_context().all_reduce(
                "SUM", [own[:1]]
            )
            return ops.mean(ops.square(own - total))

        return self.descend("net", loss)

    return Trainer(step, net=net(5, 2))


def compare_on(strategy, build, data=DATA, mode=None, size=4, **options):
    options = options or {"steps": 3}
    with strategy.scope():
        goal = fresh(build)
        model = ga.get_accumulator("model", fresh(build), **options)
        # Under a strategy, plain Keras would build a model that has no `call`.
        goal.built, loss = True, None if isinstance(goal, Trainer) else "mse"
        goal.compile(sgd(), loss)
        # Keras 3.15 runs its step in a branch, where no variable can be made.
        for name, optimizer in getattr(goal, "by_part", {}).items():
            optimizer.build(getattr(goal, name).trainable_variables)
        model.compile(sgd(), loss, **mode or {})
    start, expected = flat(goal), fit(goal, data, 12, epochs=2)
    Narrow.most = 0
    history = fit(model, data, size, epochs=2)
    # A GAN joins two rows for each sample of a window too short to be sliced.
    assert Narrow.most <= (4 if build is gan else 2)
    assert distance(model, goal, start) <= EXACT
    assert_same_logs({key: history[key] for key in expected}, expected)
    return model, goal


@pytest.mark.wide
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_contrastive_step(run_eagerly, mirrored, capsys):
    compare_on(mirrored, encoder, mode={"run_eagerly": run_eagerly})
    assert capsys.readouterr().out.count("a bare mean counts 2 times") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [gan, normed(1), normed(3), with_pairs_across_replicas]
)
def test_other_steps(build, mirrored):
    compare_on(mirrored, build, keras.tree.map_structure(lambda x: x[:28], DATA))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"steps": 3}, {"micro_batch_size": 2}])
def test_a_layer_that_mixes_samples(options, mirrored):
    size = 4 if "steps" in options else 12
    compare_on(mirrored, centring, regression(31), size=size, **options)


def averaging():
    def step(self, data):
        def loss():
            each = keras.losses.mean_squared_error(data[1], self.net(data[0]))
            return framework.nn.compute_average_loss(each)

        return self.descend("net", loss)

    return Trainer(step, net=net(5, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"clipper": "auto", "monitor": "gradient_norm", "skip_nonfinite": True}],
)
def test_an_average_over_all_replicas_is_that_of_one_device(options, mirrored):
    x, y = regression(36)
    if options:
        x[22] = np.nan
    goal = wrapped(averaging, **options)
    with mirrored.scope():
        model = wrapped(averaging, **options)
    start = flat(goal)
    expected, history = (fit(one, (x, y), 4, epochs=2) for one in (goal, model))
    assert_same_state(model, goal, start)
    for name in {"gradient_norm", "skipped_windows"} & expected.keys():
        np.testing.assert_allclose(history[name], expected[name], 1e-5)


@pytest.mark.slow
def test_a_loaders_batches_are_checked_for_a_layout(mirrored):
    def halves():
        return net(5, 2, layers.Lambda(lambda x: ops.cumsum(x, 0)))

    with mirrored.scope():
        model = accumulating("model", halves, steps=3)
        other = accumulating("model", centring, steps=3)
    data = Batches(batches(regression(24), 4))
    with pytest.raises(ValueError, match="depends on their order"):
        fit(model, data)
    fit(other, data)
    assert int(other.optimizer.iterations.numpy()) == 2
