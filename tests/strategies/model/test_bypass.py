"""A wrapped model that would train without its accumulation refuses, and is freed."""

import functools
import gc
import warnings
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._backends import backend
from gradient_accumulator.strategies.model._wrapped import accumulation_of
from tests.shared.models import Penalty, functional
from tests.shared.oracle import (
    accumulating,
    assert_exact,
    compare,
    distance,
    fit,
    flat,
    fresh,
    large,
    mlp,
    only_on,
    regression,
    sgd,
)
from tests.shared.own_losses import told
from tests.shared.trainers import Trainer, plain

pytestmark = pytest.mark.eager
DATA = X, Y = regression(24)


def in_sequence(inner):
    return keras.Sequential([keras.Input((5,)), inner, layers.Dense(2)])


def in_graph(inner):
    """As in fine-tuning, which keeps the inner model in inference mode."""
    inputs = keras.Input((5,))
    return keras.Model(inputs, layers.Dense(2)(inner(inputs, training=False)))


class InSubclass(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)


def wrapped(**options):
    return ga.get_accumulator("model", mlp(), steps=3, **options)


@pytest.mark.parametrize("nest", [in_sequence, in_graph, InSubclass])
def test_a_nested_model_refuses_only_training(nest):
    outer = large(lambda: nest(wrapped()))
    outer.evaluate(*DATA, verbose=0)
    outer.predict(X, verbose=0)
    start = flat(outer)
    for _ in range(2):
        with pytest.raises(ValueError, match="accumulates only in its own `fit`"):
            fit(outer, DATA, 4)
    np.testing.assert_array_equal(flat(outer), start)


def test_a_wrapped_teacher_that_is_never_updated_is_not_refused():
    def build(wrap):
        def step(self, data):
            x = data[0]
            return self.descend("net", lambda: ops.mean(self.net(x) * self.teacher(x)))

        return Trainer(step, net=mlp(), teacher=wrap(mlp()))

    model = plain(lambda: build(lambda x: ga.get_accumulator("model", x, steps=3)))
    goal = plain(lambda: build(lambda x: x))
    start = flat(goal)
    for one in (model, goal):
        fit(one, DATA, 4)
    assert distance(model, goal, start) < 1e-5


def test_wrapping_the_outer_model_is_the_remedy():
    compare(build=lambda: in_graph(wrapped()), reference=lambda: in_graph(mlp()))


def test_options_that_the_outer_model_lacks_are_named():
    def build():
        return in_graph(wrapped(clipper="value", skip_nonfinite=True))

    outer = accumulating("model", build, steps=3, skip_nonfinite=True)
    (message,) = told(lambda: fit(outer, DATA, 4))
    assert "its `clipper` can have no effect" in message


@pytest.mark.parametrize("remedy", ["frozen", "unwrapped"])
def test_a_nested_model_that_needs_no_accumulation_is_quiet(remedy):
    inner = wrapped()
    inner.trainable = remedy != "frozen"
    outer = large(lambda: in_graph(inner if remedy == "frozen" else ga.unwrap(inner)))
    assert not told(lambda: fit(outer, DATA, 4))


def differentiate(model, call):
    variables = model.trainable_variables
    backend.gradients.compute(lambda _: (ops.sum(call()), None), variables, [])


def stateless(model):
    values = [variable.value for variable in model.trainable_variables]
    return model.stateless_call(values, [], ops.array(X), training=True)[0]


@pytest.mark.parametrize("call", [lambda model: model(X, training=True), stateless])
def test_a_loop_of_the_users_is_refused_and_other_calls_are_not(call):
    model = wrapped()
    # These are Monte Carlo dropout, and a saliency map.
    assert not told(lambda: call(model))
    assert not told(lambda: differentiate(model, lambda: model(X)))
    with pytest.raises(ValueError, match='"layer" strategy with `micro_batch_size`'):
        differentiate(model, lambda: call(model))


@only_on("tensorflow", because="AutoGraph is TensorFlow's.")
def test_a_loop_over_train_step_is_refused_in_a_graph_too():
    import tensorflow as tf

    with pytest.raises(ValueError, match="accumulates only in its own `fit`"):
        tf.function(accumulating("model", steps=3).train_step)(DATA)


class Delegating(InSubclass):
    def fit(self, *args, **kwargs):
        self.inner.compile(sgd(), "mse")
        return self.inner.fit(*args, **kwargs)

    def train_on_batch(self, *args):
        return self.inner.train_on_batch(*args)


def test_a_fit_that_fits_an_inner_model_is_refused_before_it_trains():
    model = ga.get_accumulator("model", Delegating(mlp()), steps=3)
    with pytest.raises(ValueError, match=r"`Delegating\.fit` trains"):
        fit(model, DATA, 4)
    assert int(model.inner.optimizer.iterations.numpy()) == 0


def test_a_train_on_batch_that_trains_an_inner_model_is_refused():
    model = ga.get_accumulator("model", Delegating(large()), steps=3)
    with pytest.raises(ValueError, match=r"`Delegating\.train_on_batch` trains"):
        model.train_on_batch(*DATA)
    assert int(model.inner.optimizer.iterations.numpy()) == 0


@pytest.mark.parametrize(("kind", "method"), [("train", "fit"), ("test", "evaluate")])
def test_a_maker_of_step_functions_that_is_not_called_is_named(kind, method):
    maker = f"make_{kind}_function"
    own = type("Own", (InSubclass,), {maker: lambda self: pytest.fail("It ran.")})
    model = accumulating("model", lambda: own(mlp()), steps=3)
    with pytest.raises(ValueError, match=f"{maker}` would not be .*`{kind}_step`"):
        getattr(model, method)(*DATA, verbose=0)


def test_wrapping_the_inner_model_is_the_remedy():
    goal, model = Delegating(fresh(mlp)), Delegating(fresh(wrapped))
    fit(goal, DATA, 12)
    assert not told(lambda: fit(model, DATA, 4))
    assert_exact(model.inner, goal.inner, 0)


def test_a_fit_that_is_a_loop_raises():
    class Looping(InSubclass):
        def fit(self, x):
            differentiate(self, lambda: self.inner(x, training=True))

    model = ga.get_accumulator("model", Looping(mlp()), steps=3)
    with pytest.raises(ValueError, match=r"`Looping\.fit` never called"):
        model.fit(X)


def test_a_fit_may_compile_the_model_and_fit_an_unrelated_one():
    class Compiling(InSubclass):
        def fit(self, *args, **kwargs):
            fit(large(), DATA, 12)
            self.compile(sgd(), "mse")
            return super().fit(*args, **kwargs)

    goal = Compiling(fresh(mlp))
    model = ga.get_accumulator("model", Compiling(fresh(mlp)), steps=3)
    fit(goal, DATA, 12)
    assert not told(lambda: fit(model, DATA, 4))
    assert_exact(model, goal, 0)


@pytest.mark.parametrize("method", ["fit", "evaluate", "train_on_batch"])
def test_a_model_that_is_not_compiled_gets_the_error_of_keras(method):
    with pytest.raises(ValueError, match="You must call `compile"):
        getattr(wrapped(), method)(*DATA)


@pytest.mark.parametrize("name", ["fit", "learn"])
def test_a_stored_fit_is_refused_unless_it_is_stored_after_wrapping(name):
    early, late, goal = large(), accumulating("model", steps=3), large()
    for model in (early, late):
        setattr(model, name, functools.partial(model.fit, shuffle=False, verbose=0))
    with pytest.raises(ValueError, match=f"The attribute `{name}`"):
        ga.get_accumulator("model", early, steps=3)
    getattr(late, name)(*DATA, batch_size=4)
    goal.fit(*DATA, batch_size=12, shuffle=False, verbose=0)
    assert_exact(late, goal, 0)


def test_its_own_loss_may_call_the_wrapped_model():
    goal, model = fresh(mlp), fresh(wrapped)
    for one, size in ((goal, 12), (model, 4)):

        def loss(y, p, one=one):
            return ops.square(one(ops.tile(y, (1, 3))[:, :5], training=True) - p)

        one.compile(sgd(), loss)
        fit(one, DATA, size)
    assert_exact(model, goal, 0)


@pytest.mark.parametrize("build", [mlp, functional])
def test_a_compiled_clone_says_that_it_is_plain(build):
    model = accumulating("model", build, steps=3)
    with pytest.warns(UserWarning, match="copy of .* that doesn't accumulate"):
        assert not hasattr(keras.models.clone_model(model), "steps")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*accumulate")
        keras.models.clone_model(ga.unwrap(model))
        keras.saving.serialize_keras_object(model)


def test_scikit_learn_is_refused_its_clone_and_takes_a_function():
    pytest.importorskip("sklearn")
    estimator = keras.wrappers.SKLearnRegressor
    options = {"shuffle": False, "verbose": 0}
    given = estimator(accumulating("model", steps=3))
    with pytest.raises(ValueError, match="`SKLearnRegressor` would train that"):
        given.fit(X, Y[:, 0], batch_size=4, **options)
    made = estimator(lambda X, y: accumulating("model", steps=3))
    goal = large()
    fit(goal, (X, Y[:, :1]), 12)
    assert_exact(made.fit(X, Y[:, 0], batch_size=4, **options).model_, goal, 0)


@pytest.mark.parametrize("strategy", ["model", "layer"])
def test_a_wrapper_that_is_dropped_is_freed_with_its_sums(strategy):
    base = large(run_eagerly=False)
    model = ga.get_accumulator(strategy, base, micro_batch_size=4)
    fit(model, DATA, 12, validation_data=DATA)
    expected = model.predict(X, verbose=0)
    parts = [model, *([accumulation_of(model)] if strategy == "model" else [])]
    references = list(map(weakref.ref, parts))
    del model, parts
    gc.collect()
    assert not any(reference() is not None for reference in references)
    assert base.history.model is base
    np.testing.assert_allclose(base.predict(X, verbose=0), expected, 1e-6, 1e-6)


@pytest.mark.parametrize("options", [{}, {"coupled_loss": True}])
def test_a_dropped_model_is_freed_after_it_was_sliced(options):
    def build():
        return mlp(Penalty(lambda x: ops.square(ops.mean(x))))

    compiling = {"run_eagerly": False}
    model = accumulating("model", build, compiling=compiling, steps=3, **options)
    fit(model, DATA, 4)
    references = list(map(weakref.ref, [accumulation_of(model), model.weights[0]]))
    del model
    gc.collect()
    assert not any(reference() is not None for reference in references)
