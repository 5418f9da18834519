"""The update uses the sums' own memory, which must not show in any result."""

import gc
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._engine.update.sums import Sums
from gradient_accumulator.testing._clauses import in_mode
from tests.shared.oracle import (
    EXACT,
    STRATEGIES,
    accumulating,
    distance,
    fit,
    flat,
    large,
    mlp,
    only_on,
    regression,
)

GRAPHS = only_on("tensorflow", because="only its graphs write to variables as they run")
# No other tensor in these tests has as many elements as this kernel.
KERNEL = (37, 41)


def descending(**options):
    """A variable, and an optimizer that subtracts the mean of two gradients."""
    variable, inner = keras.Variable(np.zeros(3, "float32")), keras.optimizers.SGD(1.0)
    optimizer = ga.get_accumulator("optimizer", inner, steps=2, **options)
    optimizer.build([variable])
    return variable, optimizer


def give(optimizer, *values):
    for value in values:
        optimizer.apply([ops.full((3,), value, "float32")])


@only_on("torch", because="only its tensors can all be counted")
@STRATEGIES
@pytest.mark.parametrize(
    ("options", "copies"),
    [({}, 1), ({"skip_nonfinite": True}, 1), ({"clipper": "global_norm"}, 2)],
)
def test_half_precision_weights_cost_one_copy_in_float32(strategy, options, copies):
    """A clipper makes a second copy, which shrinks as its gradients are narrowed."""
    torch, counts = sys.modules["torch"], []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.to and result.shape == KERNEL:
                kinds = torch.Tensor, torch.nn.Parameter
                alive = (x for x in gc.get_objects() if type(x) in kinds)
                wide = [x for x in alive if x.dtype == torch.float32]
                counts.append(len({x.data_ptr() for x in wide if x.shape == KERNEL}))
            return result

    def build():
        sizes = [*KERNEL, *KERNEL, 2]
        dense = [layers.Dense(size, dtype="bfloat16") for size in sizes]
        return keras.Sequential([keras.Input((5,)), *dense])

    model = accumulating(strategy, build, steps=2, **options)
    gc.collect()
    with Counting():
        fit(model, regression(4), 2)
    assert max(counts) == 2 * copies
    assert counts[-1] <= 2 + (copies - 1)


@only_on("tensorflow", "torch", because="on jax, XLA reuses the donated sums")
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_a_sum_that_is_taken_holds_no_memory_until_it_is_cleared(mode, shape):
    sums = Sums([keras.Variable(np.zeros(shape, "float32"))])
    take = in_mode(mode, lambda _: sums.take([0])[0], sums.variables)
    clear = in_mode(mode, lambda _: sums.clear(), sums.variables)
    for value in (2.0, 5.0):
        sums.add([(0, ops.full(shape, value, "float32"))], 3.0, may_be_zero=False)
        mean = take(None)
        assert not flat(sums.local([0])).size
        clear(None)
        np.testing.assert_allclose(mean, np.full(shape, value), 1e-6)


def test_gradients_that_the_update_keeps_are_safe_from_later_windows():
    kept = []

    def keeping(gradients, variables):
        kept.extend(gradients)
        return gradients

    give(descending(clipper=keeping)[1], 1, 3, 5, 7, 9)
    np.testing.assert_array_equal(flat(kept), [2, 2, 2, 6, 6, 6])


def test_reading_a_mean_changes_nothing():
    sums = ga.GradientSum([keras.Variable(np.zeros(1, "float32"))])
    sums.add([ops.array([2.0])], 2)
    means = sums.mean() + sums.mean()
    sums.add([ops.array([8.0])], 2)
    np.testing.assert_array_equal(flat(means + sums.mean()), [2, 2, 5])


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failed_update_drops_the_optimizers_window(error):
    errors = [error]

    def failing(gradients, variables):
        if errors:
            raise errors.pop()
        return gradients

    variable, optimizer = descending(clipper=failing)
    with pytest.raises(error):
        give(optimizer, 100, 200)
    give(optimizer, 1, 3)
    np.testing.assert_array_equal(variable.numpy(), [-2, -2, -2])


@GRAPHS
def test_a_users_graph_keeps_the_sums_whole_if_its_update_fails():
    tf, limit = sys.modules["tensorflow"], keras.Variable(0.0)

    def checking(gradients, variables):
        with tf.control_dependencies([tf.assert_less(gradients[0], limit.value)]):
            return [tf.identity(gradients[0])]

    variable, optimizer = descending(clipper=checking)
    step = tf.function(lambda value: give(optimizer, value))
    step(tf.constant(1.0))
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(tf.constant(3.0))
    limit.assign(10.0)
    optimizer.flush()
    np.testing.assert_array_equal(variable.numpy(), [-2, -2, -2])


@pytest.mark.parametrize("is_eager", [True, pytest.param(False, marks=GRAPHS)])
def test_a_failed_update_leaves_the_model_no_stale_sum(is_eager):
    errors = []

    def check(gradient):
        if errors:
            raise errors.pop()
        return gradient

    def failing(gradients, variables):
        if is_eager:
            return list(map(check, gradients))
        tf = sys.modules["tensorflow"]
        checked = tf.numpy_function(check, gradients[:1], "float32")
        with tf.control_dependencies([checked]):
            return list(map(tf.identity, gradients))

    # In a graph, a momentum would decay without waiting for the check.
    def plain():
        return keras.optimizers.SGD(0.2)

    mode = {"run_eagerly": is_eager, "jit_compile": False}
    model = accumulating("model", mlp, plain, compiling=mode, steps=3, clipper=failing)
    goal = large(optimizer=plain)
    start = flat(goal)
    fit(goal, regression(12), 12, epochs=2)
    fit(model, regression(12), 4)
    errors.append(RuntimeError("on purpose"))
    with pytest.raises(Exception, match="on purpose"):
        fit(model, regression(12), 4)
    fit(model, regression(12), 4)
    assert distance(model, goal, start) <= EXACT
