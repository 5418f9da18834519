"""The accumulating optimizer, in loops of the user's own, and `FlushWindow`."""

import gc
import weakref

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import gradient_accumulator as ga
from tests.shared.oracle import (
    accumulating,
    adam,
    assert_exact,
    assert_same_logs,
    batches,
    compare,
    fit,
    flat,
    fresh,
    large,
    mlp,
    normal,
    only_on,
    regression,
    sgd,
    tagger,
    tokens,
)
from tests.shared.updates import OwnEvaluate, descent

TAPE = only_on("tensorflow", because="GradientTape and tf.function are TensorFlow's")


def tensor(values):
    return ops.convert_to_tensor(np.asarray(values, "float32"))


def test_the_default_inner_optimizer_is_compiles():
    model = fresh(mlp)
    model.compile(ga.get_accumulator("optimizer", steps=4), "mse")
    goal = large(optimizer=keras.optimizers.RMSprop)
    start = flat(goal)
    fit(model, regression(), 4)
    fit(goal, regression(), 16)
    assert_exact(model, goal, start, limit=1e-4)
    assert type(ga.unwrap(model.optimizer)).__name__ == "RMSprop"


@given(
    weights=st.lists(st.integers(0, 50), min_size=1, max_size=7),
    steps=st.integers(1, 4),
    reduction=st.sampled_from(["mean", "sum"]),
)
def test_each_window_applies_its_weighted_gradient(weights, steps, reduction):
    optimizer, variable = descent(steps, reduction=reduction)
    gradients = normal(len(weights), 2)
    for index, (gradient, weight) in enumerate(zip(gradients, weights, strict=True)):
        optimizer.apply([tensor(gradient)], [variable], weight=weight)
        assert divmod(index + 1, steps) == (
            int(optimizer.iterations),
            int(optimizer.pending_steps),
        )
    optimizer.flush()
    optimizer.flush()
    expected = 0
    for values, counts in batches((gradients, np.array(weights)), steps):
        divisor = 1 if reduction == "sum" else max(counts.sum(), 1)
        expected -= counts @ values / divisor
    np.testing.assert_allclose(flat([variable]), expected, 1e-5, 1e-5)
    assert int(optimizer.iterations) == -(-len(weights) // steps)


def test_nothing_moves_between_updates():
    inner = keras.optimizers.AdamW(0.1, weight_decay=0.5, use_ema=True)
    optimizer, variable = (
        ga.get_accumulator("optimizer", inner, steps=3),
        keras.Variable([1.0]),
    )
    optimizer.build([variable])
    for index in range(6):
        before = flat([variable, *inner.variables])
        optimizer.apply([tensor([1.0])])
        assert np.array_equal(flat([variable, *inner.variables]), before) == (
            index % 3 < 2
        )


def test_reset_drops_the_window():
    optimizer, variable = descent(2)
    optimizer.flush()
    optimizer.reset()
    optimizer.apply([tensor([100, 100])], [variable])
    optimizer.reset()
    for _ in range(2):
        optimizer.apply_gradients([(tensor([1, 2]), variable)], weight=tensor(3))
    assert flat([variable]).tolist() == [-1, -2]


def test_a_variable_with_a_gradient_in_only_some_micro_batches():
    optimizer, first = descent(2)
    second = keras.Variable(np.zeros(2, "float32"))
    optimizer.apply([tensor([2, 2]), tensor([4, 4])], [first, second])
    optimizer.apply([tensor([2, 2])], [first])
    assert flat([first, second]).tolist() == [-2, -2, -2, -2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": -1}, "`weight`.*weight=-1"),
        ({"weight": float("nan")}, "`weight`.*weight=nan"),
        ({"weight": "2"}, "`weight`.*weight='2'"),
        ({"weight": np.ones(2)}, r"`weight`.*shape \(2,\)"),
        ({"grads": [None]}, "No gradients"),
        ({"grads": [np.ones(3, "float32")]}, r"`grads`.*\(3,\)"),
        ({"grads": [None, None]}, "`grads`.*2 gradients and 1 variables"),
        ({"variables": "other"}, "Unknown variable"),
    ],
)
def test_a_bad_call_changes_nothing(arguments, message):
    optimizer, variable = descent(2)
    with pytest.raises(ValueError, match="build"):
        optimizer.apply([tensor([1, 1])])
    optimizer.apply([tensor([1, 1])], [variable])
    optimizer.apply([], [])
    before = flat(optimizer.variables)
    arguments = {"grads": [tensor([1, 1])], "variables": [variable], **arguments}
    if arguments["variables"] == "other":
        arguments["variables"] = [keras.Variable([0.0, 0.0])]
    with pytest.raises(ValueError, match=message):
        optimizer.apply(**arguments)
    assert np.array_equal(flat(optimizer.variables), before)


def test_settings_and_state_are_the_inner_optimizers():
    optimizer, variable = descent(2)
    optimizer.learning_rate, optimizer.clipvalue = 0.5, 1.0
    optimizer.apply([tensor([4, 1])], [variable])
    state = [v.numpy() for v in optimizer.variables]
    optimizer.reset()
    optimizer.set_weights(state)
    optimizer.flush()
    assert flat([variable]).tolist() == [-0.5, -0.5]
    assert (optimizer.clipvalue, optimizer.momentum) == (1.0, 0.0)
    assert not hasattr(optimizer, "optimizers")
    with pytest.raises(ValueError, match="`weights`"):
        optimizer.set_weights(state[1:])


@pytest.mark.parametrize("position", [0, 2])
def test_flush_window_comes_before_validation_and_every_callback(position):
    optimizer, data = lambda: sgd(use_ema=True, ema_momentum=0.5), regression(20)
    goal, model = (
        large(optimizer=optimizer),
        accumulating("optimizer", optimizer=optimizer, steps=3),
    )
    start, histories = flat(goal), []
    for one, size in ((goal, 12), (model, 4)):
        seen = []
        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_, one=one, seen=seen: seen.append(
                int(one.optimizer.iterations)
            )
        )
        callbacks = [keras.callbacks.SwapEMAWeights(), note]
        callbacks.insert(position, ga.FlushWindow())
        histories.append(
            fit(one, data, size, epochs=2, validation_data=data, callbacks=callbacks)
        )
        assert seen == [2, 4]
    assert_exact(model, goal, start)
    assert_same_logs(histories[1], histories[0])


def test_flush_window_inside_another_callback_and_outside_fit():
    data, flush = regression(20), ga.FlushWindow()

    class Forwarding(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            flush.set_model(self.model)
            flush.on_epoch_begin(epoch)

    def fitting():
        return {"validation_data": data, "callbacks": [Forwarding()]}

    model = compare("optimizer", data=data, fitting=fitting)
    model.train_on_batch(*regression(4))
    model.evaluate(*data, verbose=0, callbacks=[flush])
    assert int(model.optimizer.pending_steps) == 1


def test_flush_window_comes_before_a_models_own_evaluate():
    data = regression(20)

    def fitting():
        return {"validation_data": data, "callbacks": [ga.FlushWindow()]}

    compare("optimizer", OwnEvaluate, data, fitting=fitting)


def masked_loss(model, x, y):
    return keras.losses.SparseCategoricalCrossentropy()(y, model(x, training=True))


@TAPE
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_a_tape_loop_weighted_by_tokens(mode):
    import tensorflow as tf

    goal, model = large(tagger, adam, "sparse_categorical_crossentropy"), fresh(tagger)
    model.optimizer = optimizer = ga.get_accumulator("optimizer", adam(), steps=4)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = masked_loss(model, x, y)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply(gradients, model.trainable_variables, tf.math.count_nonzero(x))

    flush = optimizer.flush
    if mode != "eager":
        step, flush = (tf.function(f, jit_compile=mode == "xla") for f in (step, flush))
    start = flat(goal)
    for batch in batches(tokens(21), 2):
        step(*batch)
    flush()
    fit(goal, tokens(21), 8)
    assert_exact(model, goal, start)


@TAPE
def test_sparse_gradients_are_never_made_dense_between_updates():
    import tensorflow as tf

    table = tf.Variable(tf.zeros((1000, 4)))
    optimizer = ga.get_accumulator("optimizer", "sgd", steps=2)
    gradient = tf.IndexedSlices(tf.ones((3, 4)), tf.constant([1, 1, 5]), table.shape)
    graph = (
        tf.function(lambda: optimizer.apply([gradient], [table]))
        .get_concrete_function()
        .graph
    )
    # The update is inside a conditional, so these are the operations of every step.
    operations = graph.get_operations()
    assert "ResourceScatterAdd" in {op.type for op in operations}
    assert not [x for op in operations for x in op.outputs if x.shape == table.shape]


@only_on("jax", because="only jax has a stateless optimizer step")
def test_a_stateless_loop_takes_weights_and_runs_the_update_once_per_window():
    import jax

    updates = []

    class Noting(keras.optimizers.SGD):
        def update_step(self, *arguments):
            jax.debug.callback(lambda: updates.append(1))
            super().update_step(*arguments)

    optimizer = ga.get_accumulator("optimizer", Noting(1.0), steps=2)
    optimizer.build([keras.Variable([0.0])])
    step = jax.jit(lambda s, g, v, w: optimizer.stateless_apply(s, g, v, weight=w))
    values, state = [tensor([0])], [v.value for v in optimizer.variables]
    for gradient, weight in [(1, 3), (5, 1), (7, 1)]:
        values, state = step(state, [tensor([gradient])], values, weight)
    jax.effects_barrier()
    assert (flat(values).tolist(), len(updates)) == ([-2], 1)


def test_flush_window_in_a_loop_that_drives_callbacks_itself():
    goal, model, flush = large(), accumulating("optimizer", steps=3), ga.FlushWindow()
    start = flat(goal)
    flush.set_model(model)
    flush.on_epoch_begin(0)
    for batch in batches(regression(8), 4):
        model.train_on_batch(*batch)
    flush.on_epoch_end(0)
    goal.train_on_batch(*regression(8))
    assert_exact(model, goal, start)


@TAPE
def test_a_keras_variable_and_the_tensorflow_one_inside_are_the_same():
    optimizer, variable = descent(2)
    optimizer.apply([tensor([1, 1])], [variable])
    optimizer.apply([tensor([3, 3])], [variable.value])
    assert flat([variable]).tolist() == [-2, -2]


def test_a_gradient_is_freed_as_soon_as_it_is_added():
    variable, optimizer = keras.Variable([0.0, 0.0]), ga.AccumulatingOptimizer(steps=4)
    optimizer.apply([keras.ops.ones(2)], [variable])
    gradient = keras.ops.ones(2)
    reference = weakref.ref(gradient)
    gc.disable()
    try:
        optimizer.apply([gradient], [variable])
        del gradient
        assert reference() is None
    finally:
        gc.enable()
