"""Steps and models that fail, update nothing, or are built in an unusual way."""

import threading

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._engine.batch import are_streams, can_join
from tests.shared.oracle import BACKEND, batches, fit, flat, fresh, normal, only_on
from tests.shared.slices import X, with_features, with_saliency
from tests.shared.trainers import (
    DATA,
    Trainer,
    compare_steps,
    contrast,
    framework,
    net,
    plain,
    spread,
    wrapped,
)

pytestmark = pytest.mark.slow
EAGER = {"run_eagerly": True}


def test_a_clipper_with_no_update_to_clip_is_told():
    def build():
        return Trainer(lambda self, data: spread(self.net(data[0][0])), net=net(5, 2))

    with pytest.warns(UserWarning, match="nothing to clip"):
        fit(wrapped(build, EAGER, clipper="global_norm"), DATA, 4)


@pytest.mark.parametrize(
    ("second", "expected"),
    [((X, X, 1), True), ((X, X), False), ((X, X[:1], 1), False), ((X, X, 2), False)],
)
def test_which_batches_are_parts_of_one(second, expected):
    batches = [tuple(map(ops.array, batch)) for batch in ((X, X, 1), second)]
    assert can_join(batches) == expected


def graphs(edges, seed):
    return normal(4, 5, seed=seed), normal(edges, 2, seed=seed)


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ([graphs(6, 0), graphs(6, 1), graphs(2, 2)], True),
        ([(*graphs(6, seed), 1.0) for seed in (0, 1)], True),
        ([graphs(6, 0), graphs(5, 1)], False),
        ([graphs(6, 0), graphs(6, 1), graphs(7, 2), graphs(6, 3)], False),
        ([(graphs(6, seed), X) for seed in (0, 1)], False),
        ([(graphs(6, seed)[0], X) for seed in (0, 1)], False),
        (
            [((nodes, np.arange(4)), y) for nodes, y in (graphs(2, 0), graphs(2, 1))],
            False,
        ),
    ],
    ids=[
        "short last",
        "scalar",
        "two sizes",
        "varying",
        "mixed entry",
        "table",
        "indices",
    ],
)
def test_which_entries_have_batch_sizes_of_their_own(window, expected):
    assert are_streams(keras.tree.map_structure(ops.array, window)) == expected


@only_on("tensorflow", "torch", because="jax has no state outside Keras's")
@pytest.mark.parametrize("way", ["skipped", "held"])
def test_the_frameworks_own_state_is_undone_with_the_step(way):
    def step(self, data):
        loss = contrast(self, data)
        if BACKEND == "tensorflow":
            self.total.assign_add(loss)
        else:
            self.total.add_(loss)
            self.count += 1
        return loss

    def build():
        own = framework.Variable if BACKEND == "tensorflow" else ops.array
        model = Trainer(step, net=net(5, 2), total=own(0.0), count=0)
        if BACKEND == "torch":
            model.constants = framework.ones(1).expand(3), framework.eye(2).to_sparse()
        return model

    window = batches(DATA, 12)[0]
    goal, model = plain(build), wrapped(build, skip_nonfinite=True)
    fit(goal, window, 12)
    if way == "held":
        for batch in batches(window, 4):
            model.train_on_batch(*batch)
    else:
        fit(model, ((window[0][0] * np.nan, window[0][1]), window[1]), 4)
        fit(model, window, 4)
    assert float(model.total) == pytest.approx(float(goal.total), 1e-5)
    assert model.count == goal.count


@only_on("tensorflow", because="elsewhere, Keras builds a model before its first step")
def test_what_a_layer_notes_as_a_step_builds_it_is_not_undone():
    class Scaled(layers.Layer):
        def build(self, shape):
            self.width = shape[-1]

        def call(self, x):
            return x / self.width

    def step(self, data):
        return contrast(self, [[self.scaled(data[0][0])]])

    model = wrapped(lambda: Trainer(step, net=net(5, 2), scaled=Scaled()))
    assert ga.verify(model, *DATA).exact
    assert model.scaled.width == 5


@only_on("tensorflow", "torch", because="jax traces each call only once")
@pytest.mark.parametrize("kind", ["a closure", "an inner result"])
def test_what_slices_could_miss_is_exact_or_refused(kind):
    factors = []

    class Hiding(layers.Layer):
        def __init__(self):
            super().__init__()
            self.net = with_features()

        def call(self, x):
            return self.net(x * factors[-1])

    def loss(network, x):
        factors.append(1.0)
        if kind == "an inner result":
            return with_saliency(network, x)
        _, scores = network(x)
        factors.append(2.0)
        return spread(scores)

    def step(self, data):
        return self.descend("net", lambda: loss(self.net, data[0][0]))

    model = wrapped(lambda: Trainer(step, net=Hiding()), mode={"run_eagerly": True})
    if kind == "an inner result":
        assert ga.verify(model, *DATA).exact
        return
    with pytest.raises(ValueError, match="other results the second time"):
        ga.verify(model, *DATA)


def test_an_update_of_no_weights_is_no_update():
    def step(self, data):
        self.by_part["net"].apply([], [])
        return contrast(self, data)

    compare_steps(lambda: Trainer(step, net=net(5, 2)), mode=EAGER)


def test_an_error_after_an_update_leaves_that_update_as_keras_would():
    def step(self, data):
        loss = contrast(self, data)
        if self.by_part["net"].iterations.numpy() == 2:
            raise KeyError("lost")
        return loss

    def build():
        return Trainer(step, net=net(5, 2))

    data = (normal(24, 5), normal(24, 3)), np.arange(24, dtype="int32") % 3
    goal, model = fresh(build), wrapped(build, EAGER)
    goal.compile("sgd", **EAGER)
    for each, size in ((goal, 12), (model, 4)):
        with pytest.raises(KeyError, match="lost"):
            fit(each, data, size)
    np.testing.assert_allclose(flat(model), flat(goal), 1e-4, 1e-6)


def test_running_out_of_memory_while_a_size_is_tried_is_not_hidden():
    def step(self, data):
        raise MemoryError if data[0][0].shape[0] <= 4 else ValueError("wrong shape")

    with pytest.raises(MemoryError):
        fit(wrapped(lambda: Trainer(step, net=net(5, 2)), EAGER), DATA, 4)


def test_a_stateless_call_on_a_keras_that_gives_it_no_context(monkeypatch):
    def bare(self, trainable, frozen, x, **options):
        variables = [*self.trainable_variables, *self.non_trainable_variables]
        with keras.StatelessScope(
            list(zip(variables, [*trainable, *frozen], strict=True))
        ):
            return self.call(x)

    monkeypatch.setattr(keras.Layer, "stateless_call", bare)

    def step(self, data):
        weights = self.net.trainable_variables
        self.net.stateless_call([v.value for v in weights], [], data[0][0])
        return contrast(self, data)

    compare_steps(lambda: Trainer(step, net=net(5, 2)), mode=EAGER)


@only_on("torch", because="only there is a model built from a micro-batch")
def test_a_model_that_keras_cannot_build_gets_keras_own_error():
    class NoCall(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

    model = ga.get_accumulator("model", NoCall(), micro_batch_size=2)
    model.compile("sgd", "mse")
    with pytest.raises(RuntimeError, match="Unable to automatically build"):
        fit(model, (X, X), 4)


@only_on("torch", because="only there is a model built from a micro-batch")
def test_a_model_for_one_batch_size_is_evaluated_with_no_optimizer():
    def build():
        recurrent = layers.SimpleRNN(2, stateful=True)
        return keras.Sequential([keras.Input((3, 2), 12), recurrent])

    models = fresh(build), ga.get_accumulator("model", fresh(build), micro_batch_size=4)
    found = []
    for model in models:
        model.compile(None, "mse")
        found.append(model.evaluate(normal(24, 3, 2), normal(24, 2), 12, verbose=0))
    assert found[1] == pytest.approx(found[0], 1e-5)


@only_on("torch", because="it is about torch's own optimizers")
def test_an_update_in_another_thread_is_not_undone_with_the_step():
    weight = framework.zeros(1, requires_grad=True)
    weight.grad = framework.ones(1)
    other = framework.optim.SGD([weight], 1.0)

    def step(self, data):
        thread = threading.Thread(target=other.step)
        thread.start()
        thread.join()
        return contrast(self, data) * np.nan

    model = wrapped(lambda: Trainer(step, net=net(5, 2)), skip_nonfinite=True)
    assert fit(model, DATA, 4)["skipped_windows"] == [2]
    assert weight.item() == -2
