"""Strategies and normalizations that are written on public names alone."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import gradient_accumulator as ga
from tests.shared import trainers
from tests.shared.oracle import (
    BOTH,
    STRATEGIES,
    accumulating,
    assert_exact,
    compare,
    fit,
    flat,
    fresh,
    large,
    mlp,
    normal,
    normed,
    only_on,
    regression,
    run_page,
    sgd,
    tagger,
    tokens,
)

pytestmark = pytest.mark.eager
SPARSE = "sparse_categorical_crossentropy"


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=4).filter(sum))
def test_a_gradient_sum_gives_the_weighted_mean(weights):
    variables = [keras.Variable(np.zeros(3), dtype="bfloat16"), keras.Variable(0.0)]
    sums, values = ga.GradientSum(variables), normal(len(weights), 3)
    sums.add([ops.ones(3), None])
    sums.clear()
    for value, weight in zip(values, weights, strict=True):
        sums.add([ops.array(value if weight else value * np.nan), None], weight)
    mean, missing = sums.mean()
    np.testing.assert_allclose(flat([mean]), np.average(values, 0, weights), 1e-5, 1e-6)
    assert (missing, int(sums.count.numpy())) == (None, len(weights))


def test_a_gradient_sum_refuses_bad_input_and_stays_as_it_was():
    sums = ga.GradientSum([keras.Variable([0.0, 0.0])])
    for call, message in [
        (lambda: ga.GradientSum([]), r"variables=\[\]"),
        (lambda: ga.GradientSum(3), "variables=3"),
        (lambda: sums.add([]), "0 gradients for 1 variables"),
        (lambda: sums.add([ops.ones(3)]), r"shape \(3,\)"),
        (lambda: sums.add([ops.ones(())]), r"shape \(\)"),
        (lambda: sums.add([ops.ones(2)], -1), "weight=-1"),
        (lambda: sums.every(0, print), "steps=0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not flat(sums.variables).any()


@pytest.fixture
def delayed():
    return run_page("contracts/strategy.md")["Delayed"]


def under(name, build=mlp, loss="mse", steps=3):
    model = fresh(build)
    model.compile(ga.get_accumulator(name, sgd(), steps=steps), loss)
    return model


@pytest.mark.slow
def test_the_manuals_strategy_keeps_the_contract(delayed):
    assert ga.testing.check_strategy("delayed") is None


def test_the_manuals_strategy_sums_sparse_gradients_and_is_verified(delayed):
    def build():
        return tagger(mask_zero=False)

    goal, model = large(build, loss=SPARSE), under("delayed", build, SPARSE)
    start, (x, y) = flat(goal), tokens()
    model.train_on_batch(x[:4], y[:4])
    assert ga.verify(model, x[:12], y[:12])
    fit(model, (x[4:], y[4:]), 4)
    fit(goal, (x, y), 12)
    assert_exact(model, goal, start)


@pytest.mark.slow
@only_on("tensorflow", "torch", because="on jax, it doesn't even train")
def test_an_optimizer_that_leaves_its_sums_out_of_files_is_caught(delayed):
    @keras.saving.register_keras_serializable("tests")
    class Forgetful(delayed):
        @property
        def variables(self):
            return self.inner_optimizer.variables if self.built else []

    ga.register_strategy("forgetful")(lambda target, *, steps: Forgetful(target, steps))
    with pytest.raises(AssertionError, match=r"1 of its.*\n- survives_saving"):
        ga.testing.check_strategy("forgetful")


@only_on("tensorflow", because="the format is TensorFlow's")
@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.slow
def test_a_checkpoint_holds_a_plugins_open_window(is_built, delayed, tmp_path):
    goal, (x, y) = large(), regression(12)
    start, model, again = flat(goal), under("delayed"), under("delayed")
    fit(goal, (x, y), 12)
    model.train_on_batch(x[:4], y[:4])
    path = trainers.framework.train.Checkpoint(model).save(tmp_path / "a")
    if is_built:
        again.optimizer.build(again.trainable_variables)
    trainers.framework.train.Checkpoint(again).restore(path)
    fit(again, (x[4:], y[4:]), 4)
    assert_exact(again, goal, start)


@pytest.mark.parametrize("steps", [0, 2.5, True, "4", None, [4], {0: 2, 5: 4}])
def test_steps_is_checked_for_a_plugin(steps, delayed):
    with pytest.raises(ValueError, match="Received: steps="):
        ga.get_accumulator("delayed", "sgd", steps=steps)


def test_a_plugin_may_have_a_default_of_its_own_and_pass_a_schedule_on():
    @ga.register_strategy("lenient")
    def lenient(target, *, steps="auto"):
        return ga.get_accumulator("optimizer", steps=5 if steps == "auto" else steps)

    given = [{}, {"steps": "".join("auto")}, {"steps": {0: 2, 9: 3}}]
    assert [ga.get_accumulator("lenient", **x).steps for x in given] == [5, 5, 2]


@pytest.mark.slow
def test_verify_runs_the_plugin_and_blames_what_is_at_fault(delayed):
    class ClipsEach(delayed):
        def apply(self, grads, trainable_variables=None):
            super().apply([ops.clip(g, -1, 1) for g in grads], trainable_variables)

    ga.register_strategy("clips")(lambda target, *, steps: ClipsEach(target, steps))
    (x, y), model = regression(12), under("clips")
    assert ga.verify(model, x / 10, y / 10)
    assert "`ClipsEach` doesn't make" in ga.verify(model, x, y * 10).causes[0]
    assert "Batch norm" in ga.verify(under("delayed", normed), x, y).causes[0]
    with pytest.raises(ValueError, match="whole window of 3 batches"):
        ga.verify(model, x, y, batch_size=6)
    del model.optimizer.steps
    with pytest.raises(ValueError, match="the attribute `steps`"):
        ga.verify(model, x, y)


@pytest.mark.slow
def test_verify_runs_the_plugin_inside_a_step_of_the_users(delayed):
    def step(self, data):
        return self.descend("net", lambda: ops.mean(self.net(data[0][0]) ** 2))

    class Doubles(delayed):
        def apply(self, grads, trainable_variables=None):
            super().apply([2 * g for g in grads], trainable_variables)

    data = keras.tree.map_structure(lambda x: x[:12], trainers.DATA)
    for kind in (delayed, Doubles):
        net = trainers.net(5, 2)
        model = trainers.Trainer(step, optimizer=lambda k=kind: k(sgd(), 3), net=net)
        model.compile(sgd())
        assert ga.verify(model, *data).exact == (kind is delayed)


class Summing(keras.Model):
    def __init__(self, plain, steps, factor=1):
        super().__init__()
        self.plain, self.steps, self.factor = plain, steps, factor
        self.sums = ga.GradientSum(plain.trainable_variables)

    def call(self, x):
        return self.plain(x)

    def train_step(self, data):
        variables = self.plain.trainable_variables
        loss, grads = trainers.gradients(
            lambda: self.compute_loss(*data[:2], self(data[0])), variables
        )
        self.sums.add([self.factor * g for g in grads], ops.shape(data[0])[0])
        self.sums.every(
            self.steps, lambda x: trainers.apply(self.optimizer, x, variables)
        )
        return {"loss": loss}

    def without_accumulation(self):
        return self.plain


@only_on("tensorflow", "torch", because="its step is written in the stateful form")
@pytest.mark.slow
def test_a_model_from_scratch_is_verified_and_left_as_it_was():
    (x, y), goal = regression(11), large()
    start, model = flat(goal), Summing(fresh(mlp), 3)
    model.compile(sgd(), "mse")
    model.train_on_batch(x[:4], y[:4])
    assert ga.verify(model, x, y)
    fit(model, (x[4:], y[4:]), 4)
    fit(goal, (x, y), 11)
    assert_exact(model, goal, start)
    model.factor = 2
    assert "`Summing` is at fault" in str(ga.verify(model, x, y))


def test_the_manuals_normalization_keeps_the_trained_scale_and_offset():
    run_page("contracts/normalization.md")
    plain = normed()
    source = plain.get_layer("norm")
    model = ga.get_accumulator("model", plain, steps=2, normalization="per_sample")
    new = model.get_layer("norm")
    assert type(new) is layers.LayerNormalization
    assert (new.gamma is source.gamma, new.beta is source.beta) == (True, True)
    with pytest.raises(ValueError, match=r"one of \{'gamma'.*'kernel'"):
        ga.share_weights(layers.Dense(3), source)
    with pytest.raises(TypeError, match="source=3"):
        ga.share_weights(new, 3)


def delegating(layer, steps):
    return ga.get_normalization("exact_batch", store="memory")(layer, steps)


class Hiding(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = mlp(), layers.BatchNormalization(momentum=0.5)
        self(normal(2, 5))

    def call(self, x, training=None):
        return self.norm(self.inner(x), training=training)


@pytest.mark.parametrize("build", [normed, Hiding])
def test_delegating_to_exact_batch_is_exact(build):
    compare(build=build, normalization=delegating)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch", "frozen"])
def test_delegating_to_another_built_in_reaches_a_subclass(name):
    def trained(normalization):
        model = accumulating("model", Hiding, steps=3, normalization=normalization)
        fit(model, regression(24), 4)
        return model

    def delegate(layer, steps):
        return ga.get_normalization(name)(layer, steps)

    assert_exact(trained(delegate), trained(name), 0)


def test_a_plugin_that_alters_the_layer_is_not_taken_for_the_built_in():
    def slower(layer, steps):
        made = delegating(layer, steps)
        made.momentum = 0.9
        return made

    with pytest.raises(ValueError, match="Cannot convert"):
        ga.get_accumulator("model", Hiding(), normalization=slower)


@pytest.mark.slow
def test_delegating_layer_by_layer_survives_saving(tmp_path):
    def build(is_frozen=False):
        stem = layers.BatchNormalization(name="stem", center=False, scale=False)
        stem.trainable = not is_frozen
        return normed(layers.Dense(3, "tanh"), stem)

    run_page("contracts/normalization.md")
    goal = large(lambda: build(is_frozen=True))
    start = flat(goal)
    model = accumulating("model", build, steps=3, normalization="exact_but_the_stem")
    for _ in range(2):
        fit(goal, regression(24), 12)
        fit(model, regression(24), 4)
        model.save(tmp_path / "a.keras")
        model = keras.saving.load_model(tmp_path / "a.keras")
    assert_exact(model, goal, start)
    assert type(ga.unwrap(model).get_layer("norm")) is layers.BatchNormalization
    with pytest.raises(ValueError, match="Cannot convert"):
        ga.get_accumulator("model", Hiding(), normalization="per_sample")


def test_the_layer_strategy_delegates_where_it_can_and_warns_where_it_cannot():
    plain, x = fresh(normed), normal(12, 5)
    expected = flat([plain(x, training=True)])
    options = {"normalization": delegating}
    sliced = ga.get_accumulator("layer", plain, micro_batch_size=4, **options)
    np.testing.assert_allclose(flat([sliced(x, training=True)]), expected, 1e-4, 1e-5)
    with pytest.warns(ga.InexactWarning, match="needs the large batch"):
        ga.get_accumulator("layer", plain, steps=3, **options)


@only_on("jax", because="the other backends keep every write")
def test_a_clipper_whose_seed_would_stand_still_is_told_how_to_keep_it():
    class Noisy(ga.Clipper):
        def __init__(self, keeps):
            self.keeps, self.seed = keeps, keras.random.SeedGenerator(0)

        def build(self, variables):
            self.drawn = self.add_log("drawn")
            if self.keeps:
                self.seed.state = self.add_variable((2,), dtype=self.seed.state.dtype)

        def clip(self, gradients, variables):
            self.drawn.assign(keras.random.normal((), seed=self.seed))
            return gradients

    def draws(keeps):
        model = accumulating("optimizer", steps=1, clipper=Noisy(keeps))
        return set(fit(model, regression(4), 4, epochs=3)["drawn"])

    with pytest.raises(ValueError, match=r"doesn't keep.*`add_variable`"):
        draws(keeps=False)
    assert len(draws(keeps=True)) == 3


def centred():
    return ga.get_accumulator("layer", normed(), normalization="centring")


@STRATEGIES
def test_a_layer_learns_of_each_windows_end(strategy):
    run_page("contracts/normalization.md")
    goal, data = large(centred), regression(28)
    start = flat(goal)
    for rows in (slice(8), slice(8, 24), slice(24, 28)):
        goal.train_on_batch(data[0][rows], data[1][rows])
        goal.get_layer("norm").on_window_end()
    model = accumulating(strategy, centred, steps={0: 2, 1: 4})
    fit(model, data, 4)
    assert_exact(model, goal, start)
    assert flat([model.get_layer("norm").mean]).any()


@STRATEGIES
@pytest.mark.slow
def test_on_two_replicas_a_layer_must_pool_its_state(strategy, mirrored):
    centring = run_page("contracts/normalization.md")["Centring"]

    class Apart(centring):
        def add_weight(self, *args, aggregation=None, **kwargs):
            return super().add_weight(*args, **kwargs)

    def trained(kind):
        with mirrored.scope():
            build, compiled = lambda: mlp(kind()), {"run_eagerly": False}
            model = accumulating(strategy, build, compiling=compiled, steps=2)
        fit(model, data, 4)
        return model

    goal, data = large(lambda: mlp(centring())), regression(16)
    start = flat(goal)
    for rows in (slice(8), slice(8, 16)):
        goal.train_on_batch(data[0][rows], data[1][rows])
        goal.layers[1].on_window_end()
    assert_exact(trained(centring), goal, start)
    with pytest.raises(ValueError, match=r'pool its.*aggregation="mean"'):
        trained(Apart)


class Ghost(layers.Layer):
    accumulates_exactly = False
    most = 0

    def call(self, x):
        if isinstance(x.shape[0], int):
            Ghost.most = max(Ghost.most, x.shape[0])
        return x - ops.mean(x, 0)


def haunted():
    return mlp(Ghost(name="ghost"))


@pytest.mark.parametrize("strategy", BOTH)
def test_a_layer_that_says_it_is_inexact_gets_micro_batches_and_one_warning(strategy):
    # A trace of Keras's own step may not know the size that the layer notes.
    eager = {"run_eagerly": True} if strategy == "optimizer" else None
    model, Ghost.most = accumulating(strategy, haunted, compiling=eager, steps=3), 0
    with pytest.warns(ga.InexactWarning, match="'ghost' says") as caught:
        fit(model, regression(), 4)
    assert [x.category for x in caught].count(ga.InexactWarning) == 1
    assert Ghost.most == 4


@pytest.mark.slow
def test_its_remedy_works_and_verify_names_it():
    compare(build=haunted, coupled_loss=True, route="slice")
    report = ga.verify(accumulating("model", haunted, steps=3), *regression(12))
    assert "'ghost' says" in report.causes[0]


def test_a_layer_that_wrongly_says_it_is_exact_is_found_out(monkeypatch):
    monkeypatch.setattr(Ghost, "accumulates_exactly", True)
    report = ga.verify(accumulating("model", haunted, steps=3), *regression(12))
    assert "'ghost', or an operation" in report.causes[0]
