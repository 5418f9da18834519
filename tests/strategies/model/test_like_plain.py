"""Each method of `keras.Model`, and argument of `fit`, acts as on a plain model."""

import copy
import inspect
import pickle
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops

import gradient_accumulator as ga
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    assert_exact,
    batches,
    fit,
    large,
    mlp,
    normal,
    only_on,
    regression,
    sgd,
)
from tests.shared.own_losses import Net
from tests.shared.saving import assert_alike

pytestmark = pytest.mark.eager
DATA = X, Y = regression(24)
WEIGHTS = normal(24, seed=2) ** 2
LABELS = np.arange(24) % 2
USES = []


def use(*marks):
    """Adds a `function(model, size, folder)`, where `size` is the batch size to use."""

    def add(function):
        USES.append(pytest.param(function, marks=marks, id=function.__name__))
        return function

    return add


def graph():
    inputs = keras.Input((5,), name="x")
    hidden = layers.Dense(4, "tanh", name="hidden")(inputs)
    return keras.Model(inputs, layers.Dense(2, name="out")(hidden), name="graph")


def train(model, size):
    return fit(model, DATA, size)


@use()
def describing(model, size, folder):
    lines, inputs = [], keras.KerasTensor((3, 5))
    model.summary(print_fn=lambda line, **_: lines.append(line))
    shapes = [
        model.compute_output_shape((3, 5)),
        model.compute_output_spec(inputs).shape,
        model.symbolic_call(inputs).shape,
        model(inputs).shape,
    ]
    found = model.get_layer("out").name, model.compute_mask(inputs, None)
    return lines, shapes, found, model.count_params(), repr(model), model.metrics_names


@use()
def calling(model, size, folder):
    train(model, size)
    state = [[v.value for v in model.trainable_variables], []]
    x = ops.convert_to_tensor(X)
    outputs = [model(X), model(X, training=True), model.call(x)]
    outputs += [model.stateless_call(*state, x)[0], model.predict_on_batch(X)]
    model.make_predict_function(force=True)
    return outputs, model.predict(X, batch_size=5, verbose=0)


@use()
def evaluating(model, size, folder):
    options = {"verbose": 0, "sample_weight": WEIGHTS}
    return [
        model.evaluate(X, Y, 5, **options),
        model.evaluate(X, Y, 5, steps=2, return_dict=True, **options),
        model.test_on_batch(X, Y, WEIGHTS),
        model.get_metrics_result(),
        model.reset_metrics(),
        model.compute_metrics(X, Y, model(X)),
        model.compute_loss(X, Y, model(X)),
    ]


@use()
def training_on_batches(model, size, folder):
    for x, y, weight in batches((X, Y, WEIGHTS), size):
        model.reset_metrics()
        logs = model.train_on_batch(x, y, weight, return_dict=True)
    return logs


@use()
def moving_weights_and_state(model, size, folder):
    train(model, size)
    weights, state = model.get_weights(), model.get_state_tree("numpy_array")
    state = copy.deepcopy(state)
    train(model, size)
    model.set_state_tree(state)
    train(model, size)
    model.set_weights([2 * weight for weight in weights])
    return train(model, size)


@use()
def saving_weights(model, size, folder):
    train(model, size)
    model.save_weights(folder / "a.weights.h5")
    model.save_weights(folder / "b.weights.json", max_shard_size=1e-7)
    for name in ("a.weights.h5", "b.weights.json"):
        train(model, size)
        model.load_weights(folder / name)
    return train(model, size)


@use(pytest.mark.slow)
def copying(model, size, folder):
    train(model, size)
    model.save(folder / "a.keras")
    copies = [keras.saving.load_model(folder / "a.keras"), copy.deepcopy(model)]
    copies.append(pickle.loads(pickle.dumps(model)))
    return [(train(one, size), one.get_weights()) for one in copies]


@use()
def rebuilding_from_configs(model, size, folder):
    made = [type(model).from_config(model.get_config())]
    made.append(keras.models.model_from_json(model.to_json()))
    for one in made:
        one.build_from_config(model.get_build_config())
        one.compile_from_config(model.get_compile_config())
        one.set_weights(model.get_weights())
    return [(train(one, size), one.get_weights()) for one in made]


@use()
def taking_a_part(model, size, folder):
    train(model, size)
    return keras.Model(model.input, model.get_layer("hidden").output)(X)


@use()
def freezing(model, size, folder):
    train(model, size)
    model.trainable = False
    count = len(model.trainable_weights)
    model.layers[-1].trainable = True
    model.compile(sgd(), "mse", run_eagerly=model.run_eagerly)
    return count, train(model, size)


@use()
def adding_lora(model, size, folder):
    train(model, size)
    model.get_layer("hidden").enable_lora(2, a_initializer="ones")
    model.compile(sgd(), "mse", run_eagerly=model.run_eagerly)
    return train(model, size)


@use()
def quantizing(model, size, folder):
    before = model.evaluate(*DATA, verbose=0), model.predict(X, verbose=0)
    model.quantize("int8")
    return before, model.evaluate(*DATA, verbose=0), model.predict(X, verbose=0)


@use()
def reading_the_history(model, size, folder):
    absent = hasattr(model, "history")
    history = model.fit(X, Y, size, epochs=2, verbose=0, shuffle=False)
    same = [history is model.history, history.model is model]
    return absent, same, history.epoch, ga.unwrap(model).history.history


@use(pytest.mark.slow, only_on("tensorflow", because="it serves a SavedModel"))
def exporting(model, size, folder):
    import tensorflow as tf

    train(model, size)
    model.export(folder / "a", verbose=False)
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", model.call, [keras.InputSpec("float32", (None, 5))])
    archive.write_out(str(folder / "b"), verbose=False)
    tf.saved_model.save(model, folder / "c")
    loaded = [tf.saved_model.load(folder / name) for name in "ab"]
    return [one.serve(X) for one in loaded], train(model, size)


@pytest.mark.wide
@pytest.mark.parametrize("program", USES)
def test_methods(program, tmp_path_factory):
    metrics = {"weighted_metrics": ["mae"]}
    goal = large(graph, **metrics)
    model = accumulating("model", graph, compiling=metrics, steps=3)
    expected = program(goal, 12, tmp_path_factory.mktemp("plain"))
    assert_alike(program(model, 4, tmp_path_factory.mktemp("wrapped")), expected)
    assert_alike(model.get_weights(), goal.get_weights())


def test_a_sequential_model_grows_and_shrinks():
    goal, model = large(), accumulating("model", steps=3)
    for one, size in ((goal, 12), (model, 4)):
        train(one, size)
        one.pop()
        one.add(layers.Dense(2, kernel_initializer="ones"))
        one.compile(sgd(), "mse")
        train(one, size)
    assert_exact(model, goal, 0)


# A subclass defines or calls these, and a program that uses the model doesn't.
FOR_SUBCLASSES = (
    r"add_.*|build|compiled_.*|quantiz(ed|ation)_.*|get_quantization_.*|.*_step|"
    r".*_own_variables|rematerialized_call|stateless_compute_loss|.*state_sync|loss|"
    r"compute_loss_and_updates|forward|named_parameters"
)


def test_every_public_method_is_used_here():
    classes = [x for x in keras.Sequential.__mro__ if x.__module__.startswith("keras.")]
    members = (item for cls in classes for item in vars(cls).items())
    names = {name for name, x in members if inspect.isroutine(x) and name[0] != "_"}
    used = set(re.findall(r"\.(\w+)\(", Path(__file__).read_text()))
    assert len(names) > 40
    assert not {x for x in names - used if not re.fullmatch(FOR_SUBCLASSES, x)}


def stop(model):
    return callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model, "stop_training", True)
    )


def listed(model, **options):
    return callbacks.CallbackList([], add_history=True, model=model, **options)


# Each takes the model, and how many of its batches make one large batch.
ARGUMENTS = {
    "epochs": lambda *_: {"epochs": 0, "callbacks": [callbacks.History()]},
    "initial_epoch": lambda *_: {"initial_epoch": 2, "epochs": 3},
    "verbose": lambda *_: {"verbose": 1, "validation_data": DATA},
    "callbacks": lambda model, _: {"callbacks": [stop(model)]},
    "callbacks as a list of Keras's": lambda model, _: {"callbacks": listed(model)},
    "validation_split": lambda *_: {"validation_split": 0.3},
    "validation_data": lambda *_: {"validation_data": (X, Y, WEIGHTS)},
    "validation_steps": lambda _, n: {"validation_data": DATA, "validation_steps": n},
    "validation_batch_size": lambda *_: {
        "validation_data": DATA,
        "validation_batch_size": 5,
        "validation_steps": 2,
    },
    "validation_freq": lambda *_: {"validation_data": DATA, "validation_freq": [2]},
    "shuffle": lambda *_: {"shuffle": True},
    "class_weight": lambda *_: {"class_weight": {0: 1.0, 1: 3.0}},
    "sample_weight": lambda *_: {"sample_weight": WEIGHTS},
    "steps_per_epoch": lambda _, n: {"steps_per_epoch": n},
}


@pytest.mark.wide
@pytest.mark.parametrize("argument", ARGUMENTS)
def test_arguments_of_fit(argument):
    goal, model = large(), accumulating("model", steps=3)
    histories = []
    for one, count in ((goal, 1), (model, 3)):
        options = {"epochs": 2, "shuffle": False, "verbose": 0}
        options |= ARGUMENTS[argument](one, count)
        if options["shuffle"]:
            keras.utils.set_random_seed(1)
        history = one.fit(x=X, y=np.eye(2)[LABELS], batch_size=12 // count, **options)
        histories.append((history.epoch, history.history))
    assert_alike(*histories)
    assert_alike(model.get_weights(), goal.get_weights())


def test_every_argument_of_fit_is_used_here():
    names = inspect.signature(keras.Model.fit).parameters.keys()
    assert names - ARGUMENTS.keys() == {"self", "x", "y", "batch_size"}


class Scaled(Net):
    factor = 1.0

    def call(self, x):
        return super().call(x) * self.factor


def drop(model):
    model.train_function = model.test_function = None


def force(model):
    model.make_train_function(force=True)
    model.make_test_function(force=True)


@pytest.mark.parametrize("renew", [drop, force])
def test_a_step_function_that_is_renewed_is_traced_again(renew):
    compiling, logs = {"run_eagerly": False}, []
    goal = large(Scaled, **compiling)
    model = accumulating("model", Scaled, compiling=compiling, steps=3)
    for one, size in ((goal, 12), (model, 4)):
        fit(one, DATA, size, validation_data=DATA)
        one.factor = 0.3
        renew(one)
        logs.append(fit(one, DATA, size, validation_data=DATA))
    assert_alike(*logs)
    assert_exact(model, goal, 0)


class Freezes(callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            self.model.layers[0].trainable = False


@only_on("tensorflow", "torch", because="Keras's own step fails on jax")
@pytest.mark.parametrize("run_eagerly", [True, False])
def test_a_callback_that_freezes_a_layer(run_eagerly):
    """Keras follows that unless it has a trace, and so must a wrapped model."""
    goal = large(run_eagerly=run_eagerly)
    model = accumulating("model", compiling={"run_eagerly": run_eagerly}, steps=3)
    for one, size in ((goal, 12), (model, 4)):
        fit(one, DATA, size, epochs=3, validation_data=DATA, callbacks=[Freezes()])
    assert_exact(model, goal, 0)


class Recompiles(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.compile(sgd(nesterov=True), "mae")
        self.model.optimizer.build(self.model.trainable_variables)
        if BACKEND == "jax":
            self.model.compute_loss(X, Y, self.model(X))
        self.model.make_train_function()


def test_a_callback_that_compiles_again():
    goal, model = large(), accumulating("model", steps=3)
    for one, size in ((goal, 12), (model, 4)):
        fit(one, DATA, size, epochs=2, callbacks=[Recompiles()])
    assert_exact(model, goal, 0)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_stateful_rnn(run_eagerly):
    """Keras carries its state from batch to batch, except on jax."""

    def build():
        recurrent = layers.SimpleRNN(2, stateful=True)
        return keras.Sequential([keras.Input((5, 1), batch_size=4), recurrent])

    goal = large(build, run_eagerly=run_eagerly)
    model = accumulating("model", build, compiling={"run_eagerly": run_eagerly})
    for one in (goal, model):
        fit(one, (X[..., None], Y), 4)
    assert_exact(model, goal, 0)
    assert_alike(*(list(one.layers[0].states) for one in (model, goal)))


def test_a_model_may_have_a_history_of_its_own():
    model = mlp()
    wrapped = ga.get_accumulator("model", model, steps=2)
    wrapped.history = "own"
    assert (model.history, wrapped.history) == ("own", "own")
    model.history = "changed"
    assert wrapped.history == "changed"
