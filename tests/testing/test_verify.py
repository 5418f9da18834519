import random

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator import _kernel
from tests.shared.models import (
    Drifting,
    OwnStep,
    Penalty,
    Subclassed,
    contrastive,
    labelled,
    segmenter,
    towers,
)
from tests.shared.oracle import (
    BACKEND,
    STRATEGIES,
    accumulating,
    adam,
    batches,
    distance,
    fit,
    flat,
    large,
    mlp,
    normal,
    normed,
    only_on,
    regression,
    sgd,
    tagger,
    tokens,
)
from tests.shared.trainers import (
    DATA,
    Trainer,
    averaged,
    contrast,
    framework,
    gan,
    net,
    plain,
    slots,
    spread,
    wrapped,
)

pytestmark = pytest.mark.eager
SPARSE = "sparse_categorical_crossentropy"
PAIRS = regression(12), np.zeros(12, "float32")


def noisy():
    return normed(layers.Dropout(0.5), layers.GaussianNoise(1.0))


def centring():
    return mlp(layers.Lambda(lambda x: x - ops.mean(x, 0), name="centring"))


@pytest.mark.parametrize(
    ("strategy", "build", "loss", "data", "options"),
    [
        ("model", noisy, "mse", regression(14), {}),
        ("model", Subclassed, "mse", regression(14), {"micro_batch_size": 3}),
        ("model", OwnStep, "mse", regression(14), {}),
        ("model", towers, contrastive, PAIRS, {"coupled_loss": True}),
        ("optimizer", lambda: mlp(layers.Dropout(0.5)), "mse", regression(12), {}),
        (
            "optimizer",
            mlp,
            keras.losses.Huber(reduction="sum"),
            regression(14),
            {"reduction": "sum"},
        ),
    ],
)
def test_exact_runs(strategy, build, loss, data, options):
    model = accumulating(strategy, build, loss=loss, steps=3, **options)
    report = ga.verify(model, *data, batch_size=4)
    assert (report.exact, report.causes, bool(report)) == (True, [], True)
    assert report.error < 1e-5
    assert str(report).startswith("Exact")
    assert not model.optimizer.built


@pytest.mark.parametrize(
    ("strategy", "build", "loss", "data", "words"),
    [
        ("model", noisy, "mse", regression(12), ["'norm'", "exact_batch"]),
        ("model", towers, contrastive, PAIRS, ["'contrastive'", "coupled_loss"]),
        ("model", centring, "mse", regression(12), ["'centring'", "coupled_loss"]),
        (
            "model",
            lambda: mlp(Drifting()),
            "mse",
            regression(12),
            ["level", "coupled_loss"],
        ),
        ("built-in", segmenter, "dice", labelled(12), ["'dice'", "model strategy"]),
        ("built-in", mlp, "mse", regression(14), ["sizes differ", "model strategy"]),
        ("built-in", tagger, SPARSE, tokens(12), [SPARSE, "model strategy"]),
        (
            "built-in",
            mlp,
            keras.losses.Huber(reduction="sum"),
            regression(12),
            ['reduction="sum"'],
        ),
        (
            "built-in",
            lambda: mlp(Penalty(ops.sum)),
            "mse",
            regression(12),
            ["add_loss"],
        ),
        (
            "model",
            mlp,
            "mse",
            (normal(12, 5) * np.nan, normal(12, 2)),
            ["isn't finite"],
        ),
    ],
)
def test_the_cause_and_its_remedy_are_named(strategy, build, loss, data, words):
    options = {"coupled_loss": False} if "coupled_loss" in words else {}
    options |= {"normalization": "batch"} if "exact_batch" in words else {}
    model = accumulating(strategy, build, loss=loss, steps=3, **options)
    report = ga.verify(model, *data, batch_size=4)
    assert not report.exact
    assert not report.error <= 1e-4
    (cause,) = report.causes
    assert all(word in cause for word in words)
    assert cause in str(report)


def test_the_error_is_that_of_an_sgd_update():
    def descent():
        return keras.optimizers.SGD(1.0)

    goal = large(segmenter, descent, "dice")
    model = accumulating(
        "model", segmenter, descent, "dice", steps=3, coupled_loss=False
    )
    start, report = flat(goal), ga.verify(model, *labelled(12))
    fit(goal, labelled(12), 12)
    with pytest.warns(ga.InexactWarning):
        fit(model, labelled(12), 4)
    assert report.error == pytest.approx(distance(model, goal, start), rel=1e-3)


@STRATEGIES
@pytest.mark.slow
def test_it_leaves_a_run_undisturbed_even_inside_a_window(strategy):
    def build():
        return ga.get_accumulator("layer", noisy(), steps=3)

    states = []
    for verifies in (True, False):
        model = accumulating(strategy, build, adam, steps=3, clipper="auto")
        for index, batch in enumerate(batches(regression(24), 4)):
            model.train_on_batch(*batch)
            if verifies and index == 3:
                before = flat(model.metrics_variables), random.getstate()
                ga.verify(model, *regression(12))
                assert np.array_equal(flat(model.metrics_variables), before[0])
                assert random.getstate() == before[1]
        states.append(flat([*model.variables, *model.optimizer.variables]))
    assert np.array_equal(*states)


def test_the_layer_strategy_keras_accumulation_and_half_precision(policy):
    converted = ga.get_accumulator("layer", normed(), steps=3)
    converted.compile(sgd(), "mse")
    assert "'norm'" in ga.verify(converted, *regression(12)).causes[0]
    built_in = mlp()
    built_in.compile(sgd(gradient_accumulation_steps=3), "mse")
    assert ga.verify(built_in, *regression(12), sample_weight=np.arange(12.0)).exact
    policy("mixed_float16")
    assert ga.verify(accumulating("model", steps=3), *regression(14)).exact


def test_bad_arguments():
    model, (x, y) = accumulating("model", steps=2), regression(8)
    for arguments, options, message in [
        ((sgd(), x, y), {}, "`model` must be a Keras model"),
        ((ga.get_accumulator("model", mlp()), x, y), {}, "`model` must be compiled"),
        ((large(), x, y), {}, "doesn't accumulate"),
        ((model, x, y[:5]), {}, r"same number.*\[5, 8\]"),
        ((model, (a for a in [(x, y)])), {"batch_size": 2}, "only for arrays"),
        ((model, (a for a in [(x, y), (x, y[:5])])), {}, "a row for each sample"),
        ((model, x, y), {"batch_size": 0}, "batch_size=0"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ga.verify(*arguments, **options)


def test_a_step_that_builds_its_optimizer_leaves_it_unbuilt():
    class Building(OwnStep):
        def train_step(self, *arguments):
            self.optimizer.build(self.trainable_variables)
            return super().train_step(*arguments)

    model = accumulating("model", Building, steps=3)
    assert ga.verify(model, *regression(12)).exact
    assert not model.optimizer.built


@STRATEGIES
@pytest.mark.parametrize("has_own_step", [False, True])
def test_a_model_that_it_builds_gets_the_weights_of_its_seed(strategy, has_own_step):
    class Lazy(keras.Model):
        def build(self, _):
            self.net = keras.Sequential([layers.Dense(3, "tanh"), layers.Dense(2)])

        def call(self, x):
            return self.net(x)

    class Stepping(Lazy):
        def train_step(self, *arguments):
            return super().train_step(*arguments)

    weights = []
    for verifies in (True, False):
        model = accumulating(strategy, Stepping if has_own_step else Lazy, steps=2)
        assert not verifies or ga.verify(model, *regression(8)).exact
        fit(model, regression(8), 4)
        weights.append(flat(model))
    np.testing.assert_allclose(*weights, 1e-6)


@only_on("tensorflow", because="elsewhere, Keras builds a model before its first step")
def test_a_network_that_only_the_step_builds_gets_random_weights():
    def build():
        return Trainer(contrast, net=keras.Sequential([layers.Dense(2)]))

    def contrast(self, data):
        self.net(data[0][0])
        return self.descend("net", lambda: ops.mean(ops.square(self.net(data[0][0]))))

    model = wrapped(build)
    ga.verify(model, *batches(DATA, 12)[0])
    assert flat(model.net.weights[:1]).all()


def noisy_gan():
    """The generator's batch norm shows only if its samples get different noise."""
    model = gan(layers.BatchNormalization(name="norm"))
    model.seed, step = keras.random.SeedGenerator(1), model.step

    def with_noise(self, data):
        noise = keras.random.normal(ops.shape(data[0][1]), seed=self.seed)
        return step(self, [(data[0][0], noise)])

    model.step = with_noise
    return model


@pytest.mark.parametrize(
    ("build", "options"),
    [(averaged, {}), (noisy_gan, {}), (gan, {})],
)
def test_a_whole_step_is_exact_and_left_as_it_was(build, options):
    model = wrapped(build, **options)
    before = flat(model.variables), slots(model)
    assert ga.verify(model, *DATA).exact
    assert np.array_equal(flat(model.variables), before[0])
    assert np.array_equal(slots(model), before[1])


@pytest.mark.slow
def test_batch_norm_in_a_generator_is_found():
    (cause,) = ga.verify(wrapped(noisy_gan, normalization="batch"), *DATA).causes
    assert "'norm'" in cause


def test_a_layer_that_mixes_is_exact_within_the_budget():
    assert ga.verify(accumulating("model", centring, steps=3), *regression(12)).exact


@only_on("tensorflow", "torch", because="jax has no hidden random state")
def test_noise_from_the_framework_in_a_step():
    def step(self, data):
        draw = framework.random.normal if BACKEND == "tensorflow" else framework.randn
        return contrast(self, [[data[0][0] + ops.array(draw(ops.shape(data[0][0])))]])

    assert ga.verify(wrapped(lambda: Trainer(step, net=net(5, 2))), *DATA).exact


@pytest.mark.parametrize("is_built_in", [False, True])
def test_an_average_of_the_weights_that_moves_for_each_batch(is_built_in):
    def step(self, data):
        loss = self.descend("net", lambda: ops.mean(ops.square(self.net(data[0][0]))))
        for slow, fast in zip(self.average.weights, self.net.weights, strict=True):
            slow.assign(ops.stop_gradient(slow + 0.001 * (fast - slow)))
        return loss

    def build():
        def optimizer():
            if is_built_in:
                return sgd(gradient_accumulation_steps=3)
            return ga.get_accumulator("optimizer", sgd(), steps=3)

        parts = {"net": net(5, 2), "average": net(5, 2)}
        parts["average"].set_weights(parts["net"].get_weights())
        return Trainer(step, optimizer=optimizer, **parts)

    report = ga.verify(plain(build), *batches(DATA, 12)[0])
    assert report.exact != is_built_in
    assert all('get_accumulator("model"' in cause for cause in report.causes)


def test_a_gan_of_which_only_one_optimizer_accumulates():
    optimizers = [sgd(), ga.get_accumulator("optimizer", sgd(), steps=3)]
    report = ga.verify(plain(lambda: gan(optimizer=optimizers.pop)), *DATA)
    assert (report.exact, report.error) == (False, 1.0)
    assert 'get_accumulator("model"' in report.causes[0]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return batches(regression(20), 4)[index]


@pytest.mark.parametrize("kind", ["PyDataset", "generator", "tf.data"])
@pytest.mark.slow
def test_it_takes_the_first_window_of_what_fit_takes(kind):
    model = accumulating("model", normed, steps=3)
    x, y = regression(20)
    if kind == "tf.data":
        data = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((x, y))
        data = data.batch(4)
    else:
        data = Batches() if kind == "PyDataset" else (b for b in batches((x, y), 4))
    expected = ga.verify(model, x[:12], y[:12]).error
    assert ga.verify(model, data).error == pytest.approx(expected, 1e-4)


@only_on("torch", because="only there does a weight hold its gradient")
def test_gradients_that_the_weights_hold_are_left_alone():
    class NeverClears(keras.Sequential):
        def train_step(self, data):
            spread(self(data[0])).backward()
            self.optimizer.apply([v.value.grad for v in self.weights], self.weights)
            return {}

    plain = NeverClears([keras.Input((5,)), keras.layers.Dense(2)])
    model = ga.get_accumulator("model", plain, steps=2)
    model.compile(sgd())
    assert ga.verify(model, *regression(8)).exact
    assert all(v.value.grad is None for v in model.weights)


def test_the_route_is_printed():
    def report(strategy="model", build=mlp, loss="mse"):
        return ga.verify(
            accumulating(strategy, build, loss=loss, steps=3), *labelled(12)
        )

    assert report(build=segmenter).route.startswith("sum, as nothing in the step")
    cached = report(build=segmenter, loss="dice")
    assert "\nRoute: cache, as the loss 'dice' couples the samples." in str(cached)
    assert report("optimizer", segmenter, "dice").route == cached.route
    assert report("built-in", segmenter).route.startswith("sum of each batch's")


def test_a_fault_of_the_engine_does_not_cancel_out(monkeypatch):
    means = _kernel.means
    monkeypatch.setattr(_kernel, "means", lambda x, n, *rest: means(x, 2 * n, *rest))
    report = ga.verify(accumulating("model", steps=3), *regression(12))
    assert (report.exact, report.error) == (False, pytest.approx(0.5, 1e-4))


class BatchRoot(keras.metrics.Mean):
    """The mean over batches of a root, which depends on how they are cut."""

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(ops.sqrt(ops.mean(ops.square(y_true - y_pred))))


@pytest.mark.parametrize("coupled_loss", [False, True])
def test_a_wrong_log_is_found_and_its_remedy_works(coupled_loss):
    compiling = {"metrics": ["mae", BatchRoot(name="root")]}
    model = accumulating(
        "model", compiling=compiling, steps=3, coupled_loss=coupled_loss
    )
    report = ga.verify(model, *regression(12))
    assert report.exact == coupled_loss
    if not coupled_loss:
        (cause,) = report.causes
        assert "The log 'root'" in cause
        assert "coupled_loss=True" in cause
    assert not flat(model.metrics_variables).any()


def test_the_logs_of_a_masked_model_are_those_with_the_mask():
    compiling = {"weighted_metrics": ["accuracy"]}
    model = accumulating("model", tagger, sgd, SPARSE, compiling, steps=3)
    assert ga.verify(model, *tokens(12)).exact


@STRATEGIES
def test_it_agrees_with_fit_that_float16_drops_no_update(strategy, policy):
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(sgd(), initial_scale=2.0**15)

    # One sample's gradient overflows at this scale, and the mean of 16 doesn't.
    x, y = normal(16, 5) / 10, np.zeros((16, 2), "float32")
    y[0] = 4
    policy("mixed_float16")
    goal = large(optimizer=optimizer)
    model = accumulating(strategy, optimizer=optimizer, steps=16)
    start, report = flat(goal), ga.verify(model, x, y)
    fit(goal, (x, y), 16)
    fit(model, (x, y), 1)
    assert (flat(goal) != start).any()
    assert (flat(model) != start).any()
    assert report.exact


def test_the_loss_scale_comes_down_until_the_large_batch_bears_it(policy):
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(sgd(), initial_scale=2.0**20)

    policy("mixed_float16")
    # A window of one micro-batch overflows just where the large batch does.
    assert ga.verify(accumulating("model", optimizer=optimizer), *regression(8)).exact


@only_on("jax", "torch", because="TensorFlow's own reader refuses these first")
@pytest.mark.parametrize(
    "other", [lambda x, y: (x, y, y[:, 0]), lambda x, y: (x, y[:, 0])]
)
def test_batches_that_padding_cannot_make_alike_are_refused(other):
    pair = regression(4)
    with pytest.raises(ValueError, match="can be padded and joined"):
        ga.verify(accumulating("model", steps=2), (x for x in [pair, other(*pair)]))


def unequal_texts():
    x, y = tokens(12)
    sizes = [6, 3, 4]
    return [
        (a[:, :n], b[:, :n])
        for (a, b), n in zip(batches((x, y), 4), sizes, strict=True)
    ]


@pytest.mark.parametrize("is_masked", [True, False])
def test_texts_of_unequal_lengths_are_held_against_the_padded_batch(is_masked):
    def build():
        return tagger(mask_zero=is_masked)

    model = accumulating("model", build, loss=SPARSE, steps=3)
    report = ga.verify(model, (batch for batch in unequal_texts()))
    assert report.exact == is_masked
    assert "padded to its longest" in str(report)
    assert all("Pad them alike" in cause for cause in report.causes)


def on_unequal_images(strategy="model", middle=layers.Identity, metrics=(), **options):
    def build():
        convolution = layers.Conv2D(2, 3, padding="same")
        return keras.Sequential([keras.Input((None, None, 1)), convolution, middle()])

    sizes, compiling = [(3, 5), (6, 4), (2, 2)], {"metrics": list(metrics)}
    images = [(normal(1, *size, 1), normal(1, *size, 2, seed=1)) for size in sizes]
    model = accumulating(strategy, build, compiling=compiling, steps=3, **options)
    return ga.verify(model, (pair for pair in images))


def test_images_of_unequal_sizes_count_each_pixel_once():
    report = on_unequal_images(metrics=["mae", "root_mean_squared_error"])
    assert report.exact
    assert "each element" in report.reference
    assert on_unequal_images("optimizer").exact
    # Keras's own accumulation gives the smallest image as much weight as the largest.
    (cause,) = on_unequal_images("built-in").causes
    assert "their shapes differ" in cause


def test_logs_and_state_are_compared_on_unequal_images_too():
    report = on_unequal_images(metrics=[BatchRoot(name="root")], coupled_loss=False)
    assert "The log 'root'" in report.causes[0]
    assert not on_unequal_images(middle=Drifting, coupled_loss=False).exact


def test_a_coupled_loss_on_unequal_images_has_no_such_excuse():
    def build():
        convolution = layers.Conv2D(1, 1, activation="sigmoid")
        return keras.Sequential([keras.Input((None, None, 1)), convolution])

    images = [(normal(1, n, n, 1), normal(1, n, n, 1, seed=n) > 0) for n in (3, 5, 4)]
    images = [(x, y.astype("float32")) for x, y in images]
    model = accumulating("model", build, loss="dice", steps=3, coupled_loss=False)
    report = ga.verify(model, (pair for pair in images))
    assert not report.exact
    assert "'dice'" in report.causes[0]


@pytest.mark.filterwarnings("ignore:The model does not have any trainable")
def test_a_frozen_model():
    model = accumulating("model", steps=3)
    model.trainable = False
    assert ga.verify(model, *regression(12)).exact


@only_on("torch", because="only eager code can keep a metric's values in Python")
def test_a_metric_that_keeps_a_list_has_it_afterwards():
    class Median(keras.Metric):
        def __init__(self):
            super().__init__(name="median")
            self.errors = []

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.errors += flat([y_true - y_pred]).tolist()

        def reset_state(self):
            self.errors.clear()

        def result(self):
            return np.median(self.errors or [0.0])

    metric = Median()
    model = accumulating("model", compiling={"metrics": [metric]}, steps=3)
    fit(model, regression(24), 4)
    before = list(metric.errors)
    ga.verify(model, *regression(12))
    assert list(metric.errors) == before != []
