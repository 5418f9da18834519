"""Schedules and assignments, against large batches of the same sizes."""

import contextlib
import json
import warnings

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import callbacks, layers, ops

import gradient_accumulator as ga
from tests.shared import trainers
from tests.shared.oracle import (
    BACKEND,
    STRATEGIES,
    accumulating,
    adam,
    assert_exact,
    auto_clip,
    batches,
    fit,
    flat,
    large,
    mlp,
    only_on,
    regression,
    sgd,
)
from tests.shared.updates import scaled

DATA, RAMP = regression(), {0: 1, 2: 3, 3: 2, 5: 4}
TRACES = only_on("tensorflow", "jax", because="torch traces nothing")
TENSORFLOW = only_on("tensorflow", because="the format is TensorFlow's")


def train(model, sizes, data=DATA):
    """One update for each size, going round and round the data."""
    start = 0
    for size in sizes:
        rows = np.arange(start, start := start + size) % len(data[1])
        model.train_on_batch(*keras.tree.map_structure(lambda x, r=rows: x[r], data))


def reference(sizes, **options):
    goal = large(**options)
    start = flat(goal)
    train(goal, sizes)
    return goal, start


def holder(model):
    return model if hasattr(model, "without_accumulation") else model.optimizer


class Assigns(callbacks.Callback):
    """Takes, for the number of a batch, what to assign after it."""

    def __init__(self, changes):
        super().__init__()
        self.changes = changes

    def on_train_batch_end(self, batch, logs=None):
        for name, value in self.changes.pop(batch, {}).items():
            setattr(holder(self.model), name, value)


@STRATEGIES
@pytest.mark.parametrize("executions", [1, 3])
def test_a_schedule_gives_the_large_batches_and_resumes(strategy, executions, tmp_path):
    # The ramp uses 9 of an epoch's 12 batches, and then a window is cut short.
    goal, start = reference([4, 4, 12, 8, 8, 12, 16, 16, 16], optimizer=adam)
    compiling = {"steps_per_execution": executions}
    model = accumulating(strategy, optimizer=adam, compiling=compiling, steps=RAMP)
    assert holder(model).steps == 1
    fit(model, DATA, 4)
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert holder(loaded).steps == 4
    fit(loaded, DATA, 4)
    assert_exact(loaded, goal, start)


@STRATEGIES
@pytest.mark.slow
def test_a_schedule_resumes_from_a_backup(strategy, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    goal, start = reference([8] * 6 + [8, 8, 16, 16])
    for more in ([callbacks.LambdaCallback(on_epoch_begin=interrupt)], []):
        model = accumulating(strategy, steps={0: 2, 8: 4})
        used = [callbacks.BackupAndRestore(tmp_path / "backup"), *more]
        with pytest.raises(KeyboardInterrupt) if more else contextlib.nullcontext():
            fit(model, DATA, 4, epochs=2, callbacks=used)
    assert_exact(model, goal, start)


@STRATEGIES
@pytest.mark.slow
def test_a_backup_keeps_what_a_callback_has_assigned(strategy, tmp_path):
    def steer(epoch, logs):
        if epoch == 0:
            holder(model).steps, holder(model).clipper = 4, "auto"

    def interrupt(epoch, logs):
        if epoch == stop:
            raise KeyboardInterrupt

    rules = iter([lambda gradients, _: gradients] * 6 + [auto_clip()] * 9)
    goal, start = reference([8] * 6 + [16] * 9, clip=lambda *x: next(rules)(*x))
    # The second run assigns nothing itself, and must pass the settings on.
    for stop in (2, 3, None):
        model = accumulating(strategy, steps=2)
        used = [callbacks.LambdaCallback(interrupt, steer)]
        used.append(callbacks.BackupAndRestore(tmp_path / "backup"))
        with pytest.raises(KeyboardInterrupt) if stop else contextlib.nullcontext():
            fit(model, DATA, 4, epochs=4, callbacks=used)
    assert_exact(model, goal, start)


def through_weights(model, other, folder):
    other.optimizer.build(other.trainable_variables)
    model.save_weights(folder / "a.weights.h5")
    other.load_weights(folder / "a.weights.h5")
    return holder(other)


def through_checkpoint(model, other, folder):
    checkpoint = trainers.framework.train.Checkpoint
    other.optimizer.build(other.trainable_variables)
    checkpoint(other).restore(checkpoint(model).save(folder / "a")).assert_consumed()
    return holder(other)


@STRATEGIES
@pytest.mark.parametrize(
    "through",
    [through_weights, pytest.param(through_checkpoint, marks=TENSORFLOW)],
)
def test_the_program_has_the_last_word_over_a_files_settings(
    strategy, through, tmp_path
):
    model = accumulating(strategy, steps=1)
    holder(model).steps = 2
    changes = {1: {"steps": {0: 3, 9: 4}, "clipper": lambda gradients, _: gradients}}
    fit(model, regression(8), 4, callbacks=[Assigns(changes)])
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert through(model, model, tmp_path).steps == 3
    with pytest.warns(UserWarning, match="has no name to be loaded by"):
        assert through(model, accumulating(strategy, steps=2), tmp_path).steps == 3
    holder(model).clipper = None
    assert through(model, accumulating(strategy, steps=1), tmp_path).steps == 1
    holder(model).steps = 5
    assert through(model, accumulating(strategy, steps=2), tmp_path).steps == 2


def test_a_wrapper_passes_an_assignment_on_to_the_accumulator():
    inner = ga.get_accumulator("optimizer", sgd(), steps=2)
    outer = ga.MovingAverage(inner)
    outer.steps, outer.clipper = 3, "value"
    assert (inner.steps, outer.steps) == (3, 3)
    assert inner.get_config()["clipper"]["name"] == "value"


@pytest.mark.parametrize(
    ("strategy", "name"), [("model", "monitor"), ("optimizer", "micro_batch_size")]
)
def test_an_assignment_that_does_nothing_is_warned_of(strategy, name):
    with pytest.warns(UserWarning, match=f"changes nothing.*{name}=4.*`steps`"):
        setattr(holder(accumulating(strategy, steps=2)), name, 4)


@STRATEGIES
def test_a_skipped_window_does_not_advance_the_schedule(strategy):
    x, y = (np.concatenate([a[:8] * np.inf, a[:20]]) for a in DATA)
    goal, start = reference([8, 12])
    model = accumulating(strategy, optimizer=scaled, steps={0: 2, 1: 3})
    fit(model, (x, y), 4)
    assert_exact(model, goal, start)


@pytest.mark.slow
def test_a_step_with_its_own_optimizers_counts_its_windows(tmp_path):
    goal, data = trainers.plain(trainers.gan), trainers.DATA
    data = keras.tree.map_structure(lambda x: x[:16], data)
    start = flat(goal)
    train(goal, [4, 4, 8, 8, 8], data)
    model = trainers.wrapped(trainers.gan, steps={0: 1, 2: 2})
    fit(model, data, 4)
    model.built = True
    model.save_weights(tmp_path / "a.weights.h5")
    again = ga.get_accumulator("model", model, steps={0: 1, 2: 2})
    assert again.steps == 2
    new = trainers.wrapped(trainers.gan, steps={0: 1, 2: 2})
    new.built = True
    assert new.steps == 1
    for one in (new, again):
        one.load_weights(tmp_path / "a.weights.h5")
    assert new.steps == 2
    fit(again, data, 4)
    trainers.assert_same_state(again, goal, start)


class Counted(layers.Dense):
    calls = 0

    def call(self, x):
        Counted.calls += 1
        return super().call(x)


def counted():
    return keras.Sequential([keras.Input((5,)), Counted(4, "tanh"), layers.Dense(2)])


@STRATEGIES
def test_assigned_steps_hold_from_the_next_window_with_no_new_trace(strategy):
    goal, start = reference([8, 8, 12, 4, 16, 16, 16, 16])
    model = accumulating(strategy, counted, steps=2)
    # The optimizer hears of its first change in the middle of a window.
    first, traced = 3 if strategy == "model" else 2, []
    changes = Assigns({first: {"steps": 3}, 6: {"steps": {0: 1, 4: 4}}})
    note = callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: traced.append(Counted.calls)
    )
    fit(model, DATA, 4, epochs=2, callbacks=[changes, note])
    assert_exact(model, goal, start)
    assert holder(model).steps == 4
    # The optimizer's first event comes ahead of its first window.
    assert BACKEND != "tensorflow" or len(set(traced[1:])) == 1


@STRATEGIES
def test_an_open_window_keeps_its_length(strategy):
    goal, start = reference([12, 4, 8])
    model = accumulating(strategy, steps=3)
    for index, batch in enumerate(batches(regression(), 4)[:6]):
        model.train_on_batch(*batch)
        if index in (1, 3):
            holder(model).steps = 1 if index == 1 else 2
    assert_exact(model, goal, start)


def test_an_open_windows_length_is_saved_and_dropped_with_it(tmp_path):
    model, parts = accumulating("optimizer", steps=4), batches(DATA, 4)
    goal, start = reference([16, 8])
    for batch in parts[:3]:
        model.train_on_batch(*batch)
    model.optimizer.steps = 2
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    for batch in parts[3:6]:
        loaded.train_on_batch(*batch)
    assert_exact(loaded, goal, start)
    assert model.optimizer.steps == 4
    model.optimizer.reset()
    assert model.optimizer.steps == 2


@STRATEGIES
def test_an_assigned_clipper_acts_from_the_next_update_and_is_saved(strategy, tmp_path):
    halve = ga.get_clipper("value", limit=0.05)
    rules = iter([None, halve, None, *[auto_clip()] * 5])

    def clip(gradients, variables):
        return rule(gradients, variables) if (rule := next(rules)) else gradients

    goal, start = reference([12] * 8, clip=clip)
    model = accumulating(strategy, counted if strategy == "model" else mlp, steps=3)
    changes = {2: {"clipper": halve}, 5: {"clipper": None}, 8: {"clipper": "auto"}}
    traced = []
    note = callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: traced.append(Counted.calls)
    )
    fit(model, DATA, 4, callbacks=[Assigns(changes), note])
    assert BACKEND == "torch" or len(set(traced)) == 1
    model.save(tmp_path / "a.keras")
    with keras.saving.custom_object_scope({"Counted": Counted}):
        loaded = keras.saving.load_model(tmp_path / "a.keras")
    fit(loaded, DATA, 4)
    assert_exact(loaded, goal, start)


@pytest.mark.slow
def test_a_clipper_can_be_assigned_to_a_sliced_step():
    def halving(gradients, variables):
        return [gradient / 2 for gradient in gradients]

    data = keras.tree.map_structure(lambda x: x[:12], trainers.DATA)
    goal, model = trainers.plain(trainers.encoder), trainers.wrapped(trainers.encoder)
    start = flat(goal)
    fit(goal, data, 12)
    fit(model, data, 4)
    model.clipper = halving
    fit(model, data, 4)
    own = goal.by_part["net"]
    vars(own)["apply"] = lambda g, v=None, apply=own.apply: apply(halving(g, v), v)
    goal.compile(sgd(), run_eagerly=True)
    fit(goal, data, 12)
    trainers.assert_same_state(model, goal, start)


def test_an_assigned_micro_batch_size_cuts_the_next_window(monkeypatch):
    from gradient_accumulator._engine.summing.sweeper import Sweeper

    sizes, accumulate = [], Sweeper.accumulate

    def noting(sweeper, objective, window, plan):
        sizes.append(max(window.sizes))
        return accumulate(sweeper, objective, window, plan)

    monkeypatch.setattr(Sweeper, "accumulate", noting)
    goal, start = reference([12] * 4)
    model = accumulating("model", micro_batch_size=6)
    changes = {i: {"micro_batch_size": x} for i, x in enumerate([5, None, "auto"])}
    fit(model, DATA, 12, callbacks=[Assigns(changes)])
    assert sizes == [6, 5, 12, 12]
    assert model.get_config()["settings"]["micro_batch_size"] == "auto"
    assert_exact(model, goal, start)


@only_on("tensorflow", because="jax compiles for each shape")
def test_one_more_trace_serves_every_micro_batch_size():
    model, traced = accumulating("model", counted, micro_batch_size=6), []
    for size in (6, 4, 3, 12, 5):
        model.micro_batch_size = size
        fit(model, regression(12), 12)
        traced.append(Counted.calls)
    assert len(set(traced[1:])) == 1


@STRATEGIES
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("steps", 0, "steps=0"),
        ("steps", [2, 4], "A schedule is a dict"),
        ("steps", {}, "must start at update 0"),
        ("steps", {1: 2}, "must start at update 0"),
        ("steps", {0: 2, "0": 3}, "each update once"),
        ("steps", {0: 2, -1: 3}, "update=-1.*schedule steps="),
        ("steps", {0: 2, 1.5: 3}, "update=1.5"),
        ("steps", {0: 2, 5: True}, "steps=True.*schedule steps="),
        ("clipper", "atuo", "Did you mean 'auto'"),
    ],
)
def test_a_bad_value_is_refused_and_changes_nothing(strategy, name, value, message):
    with pytest.raises(ValueError, match=message):
        accumulating(strategy, **{"steps": 2, name: value})
    owner = holder(accumulating(strategy, steps=2, clipper="value"))
    before = owner.get_config()
    with pytest.raises(ValueError, match=message):
        setattr(owner, name, value)
    assert owner.get_config() == before


def test_a_models_own_attributes_stay_its_own():
    class Diffusion(keras.Sequential):
        def prepare(self):
            self.clipper = "mine"

    plain = Diffusion(mlp().layers)
    plain.steps = 1000
    model = ga.get_accumulator("model", plain, steps=2)
    model.steps = 50
    model.prepare()
    assert (plain.steps, plain.clipper) == (50, "mine")
    settings = model.get_config()["settings"]
    assert (settings["steps"], settings["clipper"]) == (2, None)


def test_the_old_name_steers_too():
    model = ga.GradientAccumulateModel(
        2, inputs=(x := keras.Input((5,))), outputs=x * 2
    )
    optimizer = ga.GradientAccumulateOptimizer(accum_steps=2)
    model.accum_steps = optimizer.accum_steps = 3
    assert (model.steps, optimizer.steps) == (3, 3)
    optimizer.steps, optimizer.clipper = {0: 5, 1: 6}, "auto"
    config = json.loads(json.dumps(optimizer.get_config()))
    assert type(optimizer).from_config(config).get_config() == optimizer.get_config()


def test_a_window_that_outgrows_steps_per_epoch_is_warned_of():
    model = accumulating("model", steps={0: 2, 1: 4})
    with pytest.warns(ga.InexactWarning, match="steps_per_epoch=2.*steps=4"):
        fit(model, DATA, 4, epochs=2, steps_per_epoch=2)


SCHEDULES = st.dictionaries(st.integers(1, 5), st.integers(1, 3), max_size=3).flatmap(
    lambda later: st.integers(1, 3).map(lambda first: {0: first, **later})
)


@given(st.lists(st.tuples(SCHEDULES, st.integers(0, 5)), min_size=1, max_size=3))
@pytest.mark.slow
@only_on("tensorflow", because="it checks the table that a graph reads")
def test_a_compiled_loop_follows_any_series_of_schedules(series):
    import tensorflow as tf

    optimizer = ga.get_accumulator("optimizer", keras.optimizers.SGD(1.0), steps=1)
    x = keras.Variable(0.0)
    optimizer.build([x])
    step = tf.function(lambda: optimizer.apply([ops.ones(())], [x]))
    updates = left = 0
    for schedule, calls in series:
        optimizer.steps = schedule
        for _ in range(calls):
            left = (left or schedule[max(k for k in schedule if k <= updates)]) - 1
            updates += not left
            step()
            assert -x.numpy() == pytest.approx(updates)
    assert step.experimental_get_tracing_count() <= 1


@TRACES
def test_what_a_users_compiled_function_has_built_in_is_refused_with_a_remedy():
    x = keras.Variable(0.0)

    def compiled(optimizer):
        optimizer.build([x])
        if BACKEND == "tensorflow":
            step = trainers.framework.function(
                lambda: optimizer.apply([ops.ones(())], [x])
            )
            return step()
        state = [v.value for v in optimizer.variables]
        run = trainers.framework.jit(optimizer.stateless_apply)
        return x.assign(run(state, [ops.ones(())], [x.value])[0][0])

    optimizer = ga.get_accumulator("optimizer", keras.optimizers.SGD(1.0), steps=1)
    compiled(optimizer)
    clipper = ga.get_clipper("value", limit=0.25)
    too_long = {update: 1 + update % 2 for update in range(40)}
    for name, value in (("clipper", clipper), ("steps", too_long)):
        with pytest.raises(ValueError, match=f"`{name}` can't be assigned"):
            setattr(optimizer, name, value)
    assert optimizer.clipper is None
    plain = ga.unwrap(optimizer)
    compiled(ga.get_accumulator("optimizer", plain, steps=1, clipper=clipper))
    assert x.numpy() == -1.25


@TRACES
def test_a_long_schedule_can_be_assigned_during_fit():
    goal, start = reference([8, 4, 8, 4, 8, 4, 8, 4])
    model = accumulating("optimizer", steps=2)
    long = {update: 2 - update % 2 for update in range(40)}
    fit(model, DATA, 4, callbacks=[Assigns({0: {"steps": long}})])
    assert_exact(model, goal, start)
