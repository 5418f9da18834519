"""Mixing that a few samples don't show is found all the same."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._engine.analysis.veto import shows_mixing
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    assert_exact,
    compare,
    fit,
    flat,
    large,
    mlp,
    only_on,
    regression,
    watching,
)
from tests.shared.trainers import framework

MODES = pytest.mark.parametrize("run_eagerly", [False, True])
DATA = regression(24)


def is_vetoed(function, shape):
    def trace(samples):
        spec = Spec((samples, *shape), "float32")
        return backend.trace(lambda inputs: [function(*inputs)], [spec])

    return shows_mixing(trace(2), trace(4), 1)


ALONG = {
    "scan": lambda x, axis: ops.cumsum(x, axis),
    "sort": lambda x, axis: ops.sort(x, axis),
    "mean": lambda x, axis: x - ops.mean(x, axis, keepdims=True),
    "max": lambda x, axis: x / ops.max(x, axis, keepdims=True),
    "softmax": lambda x, axis: ops.softmax(x, axis),
}


@given(
    st.sampled_from(sorted(ALONG)),
    st.lists(st.integers(2, 5), min_size=1, max_size=3),
    st.data(),
)
def test_an_operation_is_vetoed_just_if_it_goes_along_the_batch(name, shape, data):
    """The batch may be at any axis, and the result may be switched off."""
    rank = len(shape) + 1
    order = data.draw(st.permutations(range(rank)))
    axis = data.draw(st.integers(-rank, rank - 1))

    def function(x):
        worked = ALONG[name](ops.transpose(x, order), axis)
        return ops.where(x > 1e9, ops.transpose(worked, np.argsort(order).tolist()), x)

    assert is_vetoed(function, shape) == (order[axis] == 0)


def test_a_product_of_the_batch_with_itself_is_vetoed():
    assert is_vetoed(lambda x: x + 0 * (x @ ops.transpose(x)) @ x, [3])
    assert not is_vetoed(lambda x: x @ ops.transpose(x, (0, 2, 1)) @ x, [3, 2])


def first_by_count(chosen):
    return ops.cast(ops.cumsum(chosen, 0) <= 5, "float32") * chosen


def first_by_index(chosen):
    (rows,) = ops.nonzero(chosen)
    ones = ops.ones_like(rows[:5], "float32")
    return ops.scatter_update(ops.zeros_like(chosen), rows[:5][:, None], ones)


def best_by_rank(chosen):
    return ops.cast(ops.argsort(ops.argsort(-chosen, 0), 0) < 5, "float32")


def first_by_triangle(chosen):
    earlier = ops.tril(ops.ones((ops.shape(chosen)[0],) * 2))
    return ops.cast(earlier @ chosen[:, None] <= 5, "float32")[:, 0] * chosen


def first_by_scan(chosen):
    _, counts = ops.scan(lambda count, x: (count + x,) * 2, ops.zeros(()), chosen)
    return ops.cast(counts <= 5, "float32") * chosen


def first_by_position(chosen):
    return ops.cast(ops.arange(ops.shape(chosen)[0]) < 5, "float32") * chosen


def first_in_numpy(chosen):
    chosen = ops.convert_to_numpy(chosen)
    return ops.convert_to_tensor((chosen.cumsum() <= 5) * chosen)


def first_if_too_many(chosen):
    return first_by_count(chosen) if ops.sum(chosen) > 5 else chosen


class Expert(layers.Layer):
    """It takes no more than five of a batch's samples."""

    def __init__(self, keep):
        super().__init__()
        self.keep, self.dense = keep, layers.Dense(4)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        scores = (
            x[:, 0] if self.keep is best_by_rank else ops.cast(x[:, 0] > -1, "float32")
        )
        return x + self.keep(scores)[:, None] * self.dense(x)

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.wide
@MODES
@pytest.mark.parametrize("keep", [first_by_count, first_by_index, best_by_rank])
def test_a_limit_on_an_experts_samples(keep, run_eagerly):
    if keep is first_by_index and BACKEND == "jax":
        pytest.skip("jax traces no shape that depends on the data")
    mode = {"run_eagerly": run_eagerly}
    compare(build=lambda: mlp(Expert(keep)), data=DATA, route="slice", compiling=mode)


@pytest.mark.wide
@pytest.mark.parametrize("keep", [first_by_triangle, first_by_scan, first_by_position])
def test_a_limit_that_is_counted_in_another_way(keep):
    compare(build=lambda: mlp(Expert(keep)), data=DATA, route="slice")


def compare_eagerly(build, **options):
    """The reference is eager too, as these layers read their tensors in Python."""
    eager = {"run_eagerly": True}
    goal, model = (
        large(build, **eager),
        accumulating("model", build, compiling=eager, steps=3),
    )
    start = flat(goal)
    fit(goal, DATA, 12, epochs=2, **{k: v() for k, v in options.items()})
    with watching() as (routes, rows):
        fit(model, DATA, 4, epochs=2, **{k: v() for k, v in options.items()})
    assert_exact(model, goal, start)
    assert max(rows) <= 4
    return list(dict.fromkeys(routes))


READS_VALUES = only_on("torch", "tensorflow", because="jax traces for a gradient")


@READS_VALUES
@pytest.mark.parametrize("keep", [first_in_numpy, first_if_too_many])
def test_a_limit_that_python_counts(keep):
    assert compare_eagerly(lambda: mlp(Expert(keep))) == ["slice"]


@READS_VALUES
def test_reading_values_is_no_mixing():
    def keep(chosen):
        return chosen if ops.any(chosen > 0) else ops.zeros_like(chosen)

    assert compare_eagerly(lambda: mlp(Expert(keep))) == ["sum"]


@READS_VALUES
def test_a_threshold_on_the_batchs_largest_value():
    def halved(_, x):
        return x / 2 if ops.max(x) > 0.999 else x

    assert compare_eagerly(lambda: mlp(Late(halved))) == ["slice"]


def centred(x):
    return x - ops.mean(x, 0)


BRANCHES = {
    "where": lambda on, x: ops.where(on > 0, centred(x), x),
    "cond": lambda on, x: ops.cond(
        on > 0, lambda: x @ (ops.transpose(x) @ x), lambda: x
    ),
    "count": lambda on, x: ops.cond(on > 100, lambda: centred(x), lambda: x),
}


class Late(layers.Layer):
    def __init__(self, branch):
        super().__init__()
        self.branch, self.epoch = branch, 1

    def build(self, _):
        self.on = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        return self.branch(self, x)

    def compute_output_shape(self, shape):
        return shape


def switching(switch):
    class Switch(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            switch(self.model.layers[1])

    return lambda: {"callbacks": [Switch()]}


@pytest.mark.wide
@MODES
@pytest.mark.parametrize("kind", BRANCHES)
def test_a_branch_that_a_variable_turns_on(kind, run_eagerly):
    compare(
        build=lambda: mlp(Late(lambda self, x: BRANCHES[kind](self.on, x))),
        data=DATA,
        route="slice",
        compiling={"run_eagerly": run_eagerly},
        fitting=switching(lambda layer: layer.on.assign(200.0)),
    )


@only_on("torch", because="it reads a tensor in Python")
def test_a_branch_that_a_buffer_turns_on():
    def build():
        layer = Late(lambda self, x: centred(x) if self.flag else x)
        layer.register_buffer("flag", framework.tensor(False))
        return mlp(layer)

    fitting = switching(lambda layer: layer.flag.fill_(True))
    compare(build=build, data=DATA, route="slice", fitting=fitting)


def in_attribute():
    layer = Late(lambda self, x: centred(x) if self.epoch > 1 else x)
    return layer, lambda: setattr(layer, "epoch", 2)


def in_dict():
    layer = Late(lambda self, x: centred(x) if self.options["on"] else x)
    layer.options = {"on": False}
    return layer, lambda: layer.options.update({"on": True})


def in_function():
    layer = Late(lambda _, x: x)
    return layer, lambda: setattr(layer, "branch", lambda _, x: centred(x))


def in_closure():
    share = np.zeros(1)
    return Late(lambda _, x: centred(x) if share[0] else x), lambda: share.fill(0.5)


@READS_VALUES
@pytest.mark.parametrize("make", [in_attribute, in_dict, in_function, in_closure])
def test_a_branch_that_a_callback_turns_on_in_eager_code(make):
    switches = {}

    def build():
        layer, switch = make()
        switches[id(layer)] = switch
        return mlp(layer)

    def callbacks():
        return switching(lambda layer: switches[id(layer)]())()["callbacks"]

    assert compare_eagerly(build, callbacks=callbacks) == ["sum", "slice"]


@READS_VALUES
@pytest.mark.parametrize(("is_read", "route"), [(True, "slice"), (False, "sum")])
def test_a_layer_that_counts_its_calls(is_read, route):
    def counting(self, x):
        self.epoch += 1
        return 2 * x if is_read and self.epoch > 6 else x

    def callbacks():
        class Restart(keras.callbacks.Callback):
            def on_train_begin(self, logs=None):
                self.model.layers[1].epoch = 4

        return [Restart()]

    assert compare_eagerly(lambda: mlp(Late(counting)), callbacks=callbacks) == [route]
