"""A slice's second pass is as its first, and hides no tensor and no path."""

import collections
import functools
import sys
import types

import keras
import numpy as np
import pytest
from keras import layers, ops

from tests.shared.oracle import BACKEND, compare, fit, flat, only_on, regression
from tests.shared.own_losses import rmse
from tests.shared.slices import assert_same, with_saliency
from tests.shared.trainers import (
    DATA,
    Trainer,
    compare_steps,
    framework,
    net,
    spread,
    wrapped,
)

pytestmark = pytest.mark.eager
TAPED = only_on("tensorflow", "torch", because="jax runs no Python for a gradient")
SCALE = 1.0


def global_scale():
    return SCALE


class Settings:
    scale = 1.0


def in_a_cell():
    scale = 1.0

    def write(value):
        nonlocal scale
        scale = value

    return lambda: scale, write


def in_a_dict():
    box = {"options": {"scale": 1.0}}
    return lambda: box["options"]["scale"], lambda x: box["options"].update(scale=x)


def in_an_object():
    box = types.SimpleNamespace(scale=1.0)
    return lambda: box.scale, lambda x: setattr(box, "scale", x)


PLACES = {
    "a cell": in_a_cell,
    "a dict": in_a_dict,
    "an object": in_an_object,
    "a global": lambda: (
        global_scale,
        lambda x: setattr(sys.modules[__name__], "SCALE", x),
    ),
    "a class": lambda: (
        lambda: Settings.scale,
        lambda x: setattr(Settings, "scale", x),
    ),
}


def rescaling(read, write):
    class Scale(layers.Layer):
        def call(self, x):
            return x * read()

    def step(self, data):
        def loss():
            write(0.5)
            first = self.net(data[0][0])
            write(1.0)
            return spread(first) + spread(self.net(2 * data[0][0]))

        return self.descend("net", loss)

    return Trainer(step, net=net(5, 2, Scale()))


@pytest.mark.wide
@pytest.mark.parametrize("place", PLACES)
def test_a_value_that_changes_before_the_gradient(place):
    compare_steps(lambda: rescaling(*PLACES[place]()))


@only_on("tensorflow", because="it has variables of its own")
def test_a_variable_of_tensorflows_that_changes_before_the_gradient():
    def build():
        variable = framework.Variable(1.0, trainable=False)
        return rescaling(lambda: variable, variable.assign)

    compare_steps(build, mode={"jit_compile": True})
    with pytest.raises(ValueError, match="other results the second time"):
        compare_steps(build, mode={"run_eagerly": True})


@TAPED
def test_an_array_that_is_written_in_place_is_refused_and_a_weight_is_the_remedy():
    def in_an_array():
        array = np.ones(4, "float32")
        return lambda: ops.array(array.copy()), array.fill

    model = wrapped(lambda: rescaling(*in_an_array()))
    start = flat(model)
    errors = getattr(getattr(framework, "errors", None), "OpError", ValueError)
    with pytest.raises((ValueError, errors), match="other results the second time"):
        fit(model, DATA, 4)
    if BACKEND == "torch":
        np.testing.assert_array_equal(flat(model), start)

    def in_a_weight():
        weight = keras.Variable(1.0, trainable=False)
        return lambda: weight * 1.0, weight.assign

    compare_steps(lambda: rescaling(*in_a_weight()))


BOXES = {
    "a dict": (dict, lambda box, x: box.update(h=x), lambda box: box["h"]),
    "a tuple": (dict, lambda box, x: box.update(h=(x,)), lambda box: box["h"][0]),
    "a list": (list, list.append, list.pop),
    "a deque": (collections.deque, collections.deque.append, collections.deque.pop),
}


@pytest.mark.wide
@only_on("torch", "tensorflow", because="such a tensor is a leaked tracer on jax")
@pytest.mark.parametrize("kind", BOXES)
def test_a_tensor_that_a_layer_leaves_in_a_closure(kind):
    def build():
        make, put, take = BOXES[kind]
        box = make()

        class Tap(layers.Layer):
            def call(self, x):
                put(box, x)
                return x

        def step(self, data):
            return self.descend(
                "net", lambda: spread(self.net(data[0][0])) + spread(take(box))
            )

        return Trainer(step, net=net(5, 2, Tap()))

    compare_steps(build)


@TAPED
def test_a_tensor_with_a_gradient_that_a_layer_finds_in_a_closure():
    def build():
        box = {"style": 1.0}

        class Styled(layers.Layer):
            def call(self, x):
                return x * box["style"]

        def step(self, data):
            def loss():
                box["style"] = 1.0
                plain = self.net(data[0][0])
                box["style"] = ops.mean(plain)
                return spread(self.net(data[0][0]))

            return self.descend("net", loss)

        return Trainer(step, net=net(5, 2, Styled()))

    compare_steps(build)


@only_on("torch", because="only eager code sees such a change")
def test_a_cached_network_does_not_see_what_the_loss_has_set():
    class Cooling(keras.Sequential):
        heat = 1.0

        def call(self, x):
            return super().call(x) * self.heat

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, **_):
            self.heat = 1 + float(ops.mean(y)) if y.device.type != "meta" else 1.0
            return rmse(y, y_pred)

    def build():
        model = Cooling([keras.Input((5,)), layers.Dense(2)])
        model.heat = 1.0
        return model

    compare(
        build=build, data=regression(24), loss=None, route="cache", coupled_loss=True
    )


class Both(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.head = net(5, 3), net(3, 2)
        self.built = True

    def call(self, x):
        return (features := self.body(x)), self.head(features)


def guided(is_late=False, call=lambda both, x: both(x)):
    def step(self, data):
        x = data[0][0]
        if is_late:
            self.descend("net", lambda: spread(self.net(x)[1]))
        network = functools.partial(call, self.net)
        return self.descend("net", lambda: with_saliency(network, x) / 100)

    return Trainer(step, net=Both())


@pytest.mark.wide
@TAPED
@pytest.mark.parametrize("mode", ["run_eagerly", "jit_compile"])
def test_a_gradient_at_a_subclasss_inner_result(mode):
    if (mode, BACKEND) == ("jit_compile", "torch"):
        pytest.skip("torch compiles nothing")
    compare_steps(guided, mode={mode: True})


@only_on("tensorflow", because="it is for TensorFlow's graphs")
def test_it_is_refused_in_a_graph_without_xla():
    with pytest.raises(ValueError, match="`jit_compile=True` or `run_eagerly=True`"):
        fit(wrapped(guided, {"jit_compile": False}), DATA, 4)


@TAPED
def test_after_an_update_it_is_refused_and_calling_the_parts_is_the_remedy():
    def in_parts(both, x):
        return (features := both.body(x)), both.head(features)

    eager = {"run_eagerly": True}
    with pytest.raises(ValueError, match="Call the layers before and after"):
        fit(wrapped(lambda: guided(True), eager), DATA, 4)
    compare_steps(lambda: guided(True, in_parts), mode=eager)


@only_on("torch", because="it has `retain_grad`")
def test_a_gradient_that_is_retained_at_an_inner_result():
    def step(self, data):
        features, scores = self.net(data[0][0])
        features.retain_grad()
        spread(scores).backward()
        guide = features.grad
        return self.descend(
            "net", lambda: spread(100 * guide + self.net(data[0][0])[0])
        )

    compare_steps(lambda: Trainer(step, net=Both()))


@TAPED
def test_a_step_that_takes_no_such_gradient_keeps_only_the_results(capsys):
    def step(self, data):
        return self.descend("net", lambda: sum(map(spread, self.net(data[0][0]))))

    compare_steps(lambda: Trainer(step, net=Both()))
    assert "from another" not in capsys.readouterr().out


@TAPED
def test_a_sliced_layer_shows_the_path_between_its_results(capsys):
    assert_same(Both, with_saliency)
    assert "makes one of its results from another" in capsys.readouterr().out
