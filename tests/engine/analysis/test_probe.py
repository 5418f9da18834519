"""Odd layers: each is sliced or run whole, and is exact either way."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from tests.shared.oracle import BACKEND, compare, flat, fresh, only_on
from tests.shared.slices import X, assert_same, sliced
from tests.shared.trainers import (
    framework,
    net,
    spread,
)

pytestmark = pytest.mark.slow
TENSORFLOW = only_on("tensorflow", because="it is about TensorFlow's own classes")
EAGER = {"run_eagerly": True}


class Calling(layers.Layer):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def call(self, x):
        return self.function(self, x)


def calling(function, **parts):
    """A network that the sliced layer has to judge as a whole, and then in parts."""

    def build():
        inner = Calling(function, **{name: make() for name, make in parts.items()})
        outer = Calling(
            lambda self, x: self.inner(self.net(x)), net=net(5, 2), inner=inner
        )
        outer.built = inner.built = True
        return outer

    return build


def loss_of(network, x):
    return sum(spread(ops.cast(y, "float32")) for y in keras.tree.flatten(network(x)))


def own_gradient(_, x):
    @ops.custom_gradient
    def doubled(x):
        # Only torch passes the inputs first, and the gradient by name.
        return (
            x * 1,
            lambda given, upstream=None: 2 * (given if upstream is None else upstream),
        )

    return doubled(x)


ODD = {
    "several rows each": lambda _, x: ops.repeat(x, 2, 0),
    "a result for each sample": lambda _, x: [y[None] * x for y in ops.unstack(x)],
    "NaN on a few samples": lambda _, x: x * ops.sqrt(x.shape[0] - 5.0),
    "a fixed seed": lambda _, x: x * keras.random.normal((2,), seed=1),
    "a linear custom gradient": own_gradient,
    "indices too": lambda _, x: (x, ops.argmax(x, 1)[:, None]),
}


@pytest.mark.parametrize("kind", ODD)
def test_odd_layers(kind):
    assert_same(calling(ODD[kind]), loss_of)


@pytest.mark.parametrize("name", ["shuffle", "categorical"])
def test_draws_that_are_no_noise(name):
    def function(self, x):
        if name == "shuffle":
            return x * keras.random.shuffle(x, seed=self.seed)
        chosen = keras.random.categorical(x * 1e6, 1, seed=self.seed)
        return x * ops.cast(chosen + 1, "float32")

    goal, network = (
        fresh(calling(function, seed=lambda: keras.random.SeedGenerator(1)))
        for _ in range(2)
    )
    found = flat([sliced(network)(X)])
    np.testing.assert_allclose(found, flat([goal(X)]), 1e-5, 1e-6)


@pytest.mark.parametrize("change", ["adds a loss", "adds an axis"])
@pytest.mark.parametrize("since", ["the probe", "the first call"])
@only_on("tensorflow", "torch", because="jax can't branch on the data")
def test_a_layer_that_does_in_a_slice_what_the_probe_did_not_see(change, since):
    is_on = []

    def function(self, x):
        # The made-up samples are all positive.
        if not (ops.min(x) < 0 if since == "the probe" else is_on):
            return x
        if change == "adds an axis":
            return x[..., None]
        self.add_loss(ops.max(x))
        return x

    plain = Calling(function)
    layer = sliced(plain)
    layer(np.abs(X))
    is_on.append(True)
    found, expected = ((f(X), *f.losses) for f in (layer, plain))
    assert found[0].shape == expected[0].shape
    np.testing.assert_array_equal(flat(found), flat(expected))


def test_a_rate_among_the_arguments_that_turns_mixing_on():
    class Blend(layers.Layer):
        def call(self, x, rate):
            return x + rate * ops.mean(x, 0) if rate else x

    plain = Blend()
    layer = sliced(plain)
    for rate in (0.0, 0.5):
        found, expected = (flat([f(X, rate=rate)]) for f in (layer, plain))
        np.testing.assert_allclose(found, expected, 1e-6)


def test_labels_go_in_and_only_indices_come_out():
    labels = np.arange(11, dtype="int32") % 2
    plain = Calling(lambda _, x: ops.argmax(x[0], 1) + ops.cast(x[1], "int32"))
    found, expected = (f([X, labels]) for f in (sliced(plain), plain))
    np.testing.assert_array_equal(flat([found]), flat([expected]))


def test_a_result_that_no_gradient_reaches():
    def build():
        frozen = Calling(lambda self, x: ops.stop_gradient(self.net(x)), net=net(5, 2))
        frozen(X[:2])
        return frozen

    def with_kernel(network, x):
        return loss_of(network, x) * ops.sum(network.net.layers[0].kernel)

    assert_same(
        build, with_kernel, mode="graph" if BACKEND == "tensorflow" else "eager"
    )


def test_batch_norm_that_is_called_on_its_own_sees_the_window():
    def function(self, x):
        return self.norm(x - ops.max(x, 0), training=True)

    goal, network = (
        fresh(calling(function, norm=layers.BatchNormalization)) for _ in range(2)
    )
    np.testing.assert_allclose(flat([sliced(network)(X)]), flat([goal(X)]), 1e-4, 1e-6)
    np.testing.assert_allclose(flat(network), flat(goal), 1e-5, 1e-6)


def test_the_probe_leaves_no_attribute():
    seen = []

    def function(self, x):
        seen.append((hasattr(self, "calls"), self.first))
        self.calls, self.first = getattr(self, "calls", 0) + 1, 1
        return x - ops.mean(x, 0)

    plain = Calling(function, first=None)
    plain.built = True
    sliced(plain)(X)
    assert len(seen) > 1
    assert seen[-1] == (False, None)


@TENSORFLOW
def test_a_variable_of_tensorflows_own_moves_once():
    def function(self, x):
        self.count.assign_add(1)
        return x

    plain = Calling(function, count=framework.Variable(0, trainable=False))
    plain.built = True
    sliced(plain)(X)
    assert plain.count.numpy() == 1


@TENSORFLOW
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_compiled_functions_inside_a_layer(mode):
    own = framework.function(lambda x: x * x)
    theirs = framework.function(framework.nn.softplus)
    assert_same(calling(lambda _, x: own(x) + theirs(x)), loss_of, mode=mode)


@TENSORFLOW
def test_first_axes_that_a_trace_does_not_know_must_agree():
    plain = Calling(lambda _, x: x[0] * x[1])
    layer, spec = sliced(plain), framework.TensorSpec([None, 5])
    step = framework.function(lambda a, b: layer([a, b]), [spec, spec])
    np.testing.assert_allclose(step(X, X), X * X, 1e-6)
    with pytest.raises(framework.errors.InvalidArgumentError, match="axes differ"):
        step(X, X[:1])


def test_an_array_as_an_argument_of_a_layer_that_takes_any():
    plain = Calling(lambda _, x: x * 2)
    np.testing.assert_allclose(flat([sliced(plain).call(X)]), (X * 2).ravel())


def test_a_sliced_layer_with_batch_norm_under_the_model_strategy():
    def build(wrap):
        inner = wrap(net(5, 2, layers.BatchNormalization()))
        return keras.Sequential([keras.Input((5,)), inner])

    builds = {"build": lambda: build(sliced), "reference": lambda: build(lambda x: x)}
    compare(**builds, normalization="exact_batch", compiling=EAGER)


def test_a_rematerialized_layer_inside_a_slice():
    def build():
        with keras.RematScope("full"):
            activation = layers.Activation("tanh")
        return net(5, 2, activation)

    assert_same(build, loss_of)


def test_a_sliced_model_makes_its_function_again_when_asked():
    model = sliced(net(5, 2))
    model.predict(X, verbose=0)
    assert model.predict_function is not None
    model.predict_function = None
    assert model.predict_function is None
    assert hasattr(type(model), "predict_function")
    np.testing.assert_allclose(
        model.predict(X, verbose=0).ravel(), flat([model(X)]), 0, 1e-6
    )
