"""Within the budget, a loss or metric of the user's is exact with no option."""

import contextlib

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, losses, ops

import gradient_accumulator as ga
from gradient_accumulator._engine import choose
from tests.shared import own_losses
from tests.shared.models import Distiller, Rows, Tracking
from tests.shared.oracle import (
    BACKEND,
    EXACT,
    accumulating,
    compare,
    distance,
    fit,
    flat,
    large,
    mlp,
    normal,
    only_on,
    regression,
    sgd,
    tagger,
)
from tests.shared.own_losses import CASES, Net, boxes, cases, mean_square, rmse, told

pytestmark = pytest.mark.eager
EAGER = {"run_eagerly": True}


def route_of(loss):
    return "cache" if loss is rmse else "sum"


@pytest.mark.parametrize("case", cases(pytest.mark.slow))
def test_a_loss_that_is_no_sum(case):
    options = CASES[case]
    route = ["sum", "cache"] if case == "even at first" else "cache"
    compare(
        **options, route=route, fitting=lambda: {"validation_data": options["data"]}
    )


class Labelled(keras.metrics.Mean):
    """The largest label in each call, which no micro-batch can give."""

    def update_state(self, y, y_pred, sample_weight=None):
        super().update_state(ops.cast(ops.max(y), "float32"))


@pytest.mark.parametrize("options", [{}, {"coupled_loss": True}], ids=str)
def test_a_stock_metric_does_not_count_the_padding_of_joined_outputs(options):
    def loss(y, y_pred):
        each = losses.sparse_categorical_crossentropy(y, y_pred) * ops.cast(
            y > 0, "float32"
        )
        return ops.mean(ops.sort(ops.sum(each, 1))[2:])

    rng = np.random.default_rng(0)
    data = [
        (rng.integers(1, 7, (4, n)), rng.integers(1, most, (4, n)))
        for n, most in ((2, 2), (20, 3))
    ]
    compiling = {"metrics": ["sparse_categorical_accuracy", Labelled(name="most")]}
    model = accumulating(
        "model",
        lambda: tagger(mask_zero=False),
        sgd,
        loss,
        compiling,
        steps=2,
        **options,
    )
    # Keras's accuracy is a mean over each sample's positions, and then over samples.
    hits = [(np.argmax(model.predict_on_batch(x), -1) == y).mean() for x, y in data]
    logs = fit(model, (batch for batch in data))
    assert logs["sparse_categorical_accuracy"] == pytest.approx([np.mean(hits)])
    assert logs["most"] == [2]


@pytest.mark.parametrize(("bend", "route"), [(0.0, "sum"), (1e-4, "cache")])
def test_a_difference_of_a_ten_thousandth_is_found(bend, route, capsys):
    def loss(y, y_pred):
        return mean_square(y, y_pred) * (1 + bend * ops.max(ops.abs(y)))

    compare(data=regression(24), loss=loss, route=route)
    assert ("Caching" in capsys.readouterr().out) == (route == "cache")


def test_verify_agrees():
    model = accumulating("model", loss=rmse, steps=3)
    assert ga.verify(model, *regression(12)).exact


@pytest.mark.parametrize(
    ("loss", "passes", "sizes"),
    [
        ("mse", 1, []),
        (mean_square, 1, [4, 4, 4, 12]),
        (rmse, 2, [12]),
    ],
)
def test_only_a_loss_that_differs_costs_another_forward_pass(
    loss, passes, sizes, capsys
):
    def noting(y, y_pred):
        by_loss.append(y.shape[0])
        return loss(y, y_pred)

    seen, by_loss = [], []
    model = accumulating(
        "model", lambda: mlp(Rows(seen)), sgd, noting if sizes else loss, EAGER, steps=3
    )
    fit(model, regression(24), 4)
    assert capsys.readouterr().out.count("Caching: the loss 'noting'") == passes - 1
    seen.clear(), by_loss.clear()
    fit(model, regression(12), 4)
    # On torch, the last micro-batch of a cached window runs only once.
    runs = 3 + (passes - 1) * (2 if BACKEND == "torch" else 3)
    assert (seen, by_loss) == ([4] * runs, sizes)


def test_stock_losses_and_metrics_never_see_a_whole_window(monkeypatch):
    sizes, call = [], losses.Huber.call
    monkeypatch.setattr(
        losses.Huber, "call", lambda *a: sizes.append(a[1].shape[0]) or call(*a)
    )
    model = accumulating(
        "model", mlp, sgd, losses.Huber(), {**EAGER, "metrics": ["mae"]}, steps=3
    )
    fit(model, regression(12), 4)
    sizes.clear()
    fit(model, regression(12), 4)
    assert sizes == [4, 4, 4]


@pytest.mark.parametrize("budget", [choose.BUDGET, 0])
@pytest.mark.slow
def test_the_rounding_of_a_confident_model_is_no_difference(
    budget, monkeypatch, capsys
):
    monkeypatch.setattr(choose, "BUDGET", budget)

    def build():
        sure = keras.initializers.Identity(8.0)
        head = layers.Dense(3, kernel_initializer=sure)
        return keras.Sequential([keras.Input((3,)), head])

    def loss(y, logits):
        return -ops.mean(ops.sum(y * ops.log_softmax(logits), -1))

    y = np.eye(3, dtype="float32")[np.arange(84) % 3]
    model = accumulating("model", build, loss=loss, steps=7)
    fit(model, (y + 0.01 * normal(84, 3), y), 3)
    assert "Caching" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_compute_loss_that_calls_networks_keeps_to_micro_batches():
    compare(build=Distiller, data=regression(22), loss=None, route="slice")
    model = accumulating("model", Distiller, sgd, None, EAGER, steps=3)
    fit(model, regression(12), 4)
    seen = model.teacher.layers[1].note.__self__
    seen.clear()
    fit(model, regression(12), 4)
    assert set(seen) == {4}


def test_a_compute_loss_with_a_tracker_and_state_of_its_own():
    compare(build=Tracking, data=regression(22), loss=None)


class Weighing(Net):
    """Its gradient for the outputs adds up, but that for its own weight doesn't."""

    def prepare(self):
        self.level = self.add_weight((), "ones")

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return mean_square(y, y_pred) + ops.square(self.level - ops.max(y))


def test_a_weight_that_only_the_loss_reads():
    compare(build=Weighing, data=regression(22), loss=None)


class Prototypes(Net):
    """Its table has as many rows as a micro-batch."""

    def prepare(self):
        self.table = self.add_weight((4, 2), "glorot_uniform")

    def call(self, x):
        return super().call(x), 1.0 * self.table

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return rmse(0.0, ops.logsumexp(y_pred[0] @ ops.transpose(y_pred[1]), 1))


@pytest.mark.slow
def test_an_output_that_all_samples_share():
    compare(build=Prototypes, data=regression(24), loss=None, route="slice")


class Scaling(Net):
    """Beside its samples' outputs, it gives a learned scalar and an integer."""

    def prepare(self):
        self.scale = self.add_weight((), "ones")

    def call(self, x):
        return super().call(x), ops.exp(self.scale), ops.convert_to_tensor(2)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        outputs, scale, count = y_pred
        error = mean_square(y, ops.stop_gradient(scale) * outputs)
        return error / ops.cast(count, "float32") + self.penalty(y, scale)


@pytest.mark.parametrize("penalty", [lambda y, scale: 0.1 * scale, rmse])
def test_a_scalar_output_is_checked_too(penalty, capsys):
    build = type("Scaled", (Scaling,), {"penalty": staticmethod(penalty)})
    compare(build=build, data=regression(22), loss=None, route=route_of(penalty))
    assert ("Caching" in capsys.readouterr().out) == (penalty is rmse)


@pytest.mark.slow
def test_a_loss_that_is_written_for_the_large_batch():
    def loss(y, y_pred):
        return mean_square(ops.eye(12), y_pred @ ops.transpose(y))

    compare(
        data=regression(24), loss=loss, batch_size=12, micro_batch_size=4, route="slice"
    )


@only_on("tensorflow", "torch", because="on jax, no error depends on a value")
def test_a_loss_that_raises_for_an_empty_micro_batch():
    def loss(y, y_pred):
        if not ops.sum(y):
            raise ZeroDivisionError
        return own_losses.per_positive(y, y_pred)

    x, y = boxes()
    compare(
        data=(x[::-1].copy(), y[::-1].copy()), loss=loss, compiling=EAGER, route="slice"
    )


@pytest.mark.parametrize("sound", [mean_square, rmse])
def test_an_error_in_the_loss_reaches_the_user_and_changes_nothing(sound):
    def loss(y, y_pred):
        if broken:
            raise ZeroDivisionError("in the loss")
        return sound(y, y_pred)

    broken = False
    model = accumulating("model", mlp, sgd, loss, EAGER, steps=3)
    goal = large(loss=sound)
    start = flat(goal)
    fit(goal, regression(12), 12, epochs=2)
    fit(model, regression(12), 4)
    broken = True
    with pytest.raises(ZeroDivisionError, match="in the loss"):
        fit(model, regression(12), 4)
    broken = False
    fit(model, regression(12), 4)
    assert distance(model, goal, start) <= EXACT


class Overlap(keras.metrics.Metric):
    """Averages a number for each batch."""

    def __init__(self):
        super().__init__(name="overlap")
        self.mean = keras.metrics.Mean()

    def update_state(self, y, y_pred, sample_weight=None):
        self.mean.update_state(own_losses.dice(y, y_pred))

    def reset_state(self):
        self.mean.reset_state()

    def result(self):
        return self.mean.result()


@pytest.mark.parametrize("metric", [own_losses.dice, losses.dice, Overlap()])
def test_a_metric_with_one_number_for_each_batch(metric):
    def fitting():
        getattr(metric, "reset_state", dict)()
        return {"validation_data": boxes()}

    compare(
        build=lambda: mlp(activation="sigmoid"),
        data=boxes(),
        compiling={"metrics": [metric]},
        fitting=fitting,
    )


@pytest.mark.parametrize("loss", [mean_square, rmse])
@pytest.mark.slow
def test_with_exact_batch_norm(loss):
    def build():
        return mlp(layers.BatchNormalization())

    compare(
        build=build,
        data=regression(22),
        loss=loss,
        normalization="exact_batch",
        route=route_of(loss),
    )


@pytest.mark.parametrize("name", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("loss", [mean_square, rmse])
@pytest.mark.slow
def test_in_half_precision(name, loss, policy, capsys):
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(sgd(), initial_scale=64.0)

    policy(name)
    x, y = regression(36)
    data = x, y * (1 + np.arange(36, dtype="float32") // 4 % 3)[:, None]
    compare(
        data=data,
        loss=loss,
        optimizer=optimizer,
        limit=0.05,
        logs=False,
        route=route_of(loss),
    )
    assert ("Caching" in capsys.readouterr().out) == (loss is rmse)


def test_a_window_that_is_not_finite_is_skipped_and_proves_nothing(capsys):
    x, y = regression(24)
    y[5] = np.inf
    model = accumulating("model", loss=mean_square, steps=3, skip_nonfinite=True)
    goal = large(loss=mean_square)
    start = flat(goal)
    fit(goal, (x[12:], y[12:]), 12)
    assert fit(model, (x, y), 4)["skipped_windows"] == [1]
    assert distance(model, goal, start) <= EXACT
    assert "Caching" not in capsys.readouterr().out


class Probing(Net):
    """Each gradient for `zero` is the gap between two passes' dropout masks."""

    def prepare(self):
        self.zero = self.add_weight((), "zeros")
        self.seeds = keras.random.SeedGenerator(1)
        self.dropout = layers.Dropout(0.5)

    def call(self, x, training=False):
        mask = self.dropout(
            keras.random.normal(ops.shape(x), seed=self.seeds), training=training
        )
        return ops.stack([mask, mask * self.zero, self.zero + 0 * mask], -1)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        mask = ops.stop_gradient(y_pred[..., 0])
        # The loss draws from the network's generator, and is a sum, so it is sliced.
        noise = keras.random.uniform((), 1.0, 2.0, seed=self.seeds)
        return noise * ops.sum(mask * y_pred[..., 1] - mask * mask * y_pred[..., 2])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_both_passes_draw_alike_when_the_loss_draws_too(capsys):
    model = accumulating("model", Probing, loss=None, steps=3)
    fit(model, regression(36), 4)
    assert "Caching" in capsys.readouterr().out
    assert abs(flat([model.zero])) < 1e-4


@only_on("tensorflow", because="only its cross-entropy looks at the graph")
@pytest.mark.slow
def test_a_raw_softmax_still_gives_its_logits_to_a_cross_entropy():
    import tensorflow as tf

    class Saturated(Net):
        def call(self, x):
            return tf.nn.softmax(super().call(x) + tf.constant([30.0, 0.0]))

    graph = {"run_eagerly": False}
    data, loss = (normal(12, 5), np.ones(12, "int32")), own_losses.per_token
    goal = large(Saturated, sgd, loss, **graph)
    model = accumulating("model", Saturated, sgd, loss, graph, steps=3)
    start = flat(goal)
    fit(goal, data, 12), fit(model, data, 4)
    assert distance(model, goal, start) <= EXACT


# Each takes the per-sample terms `a` and `b`, and a mask `m`.
MEANS = {
    "mean": lambda a, b, m: ops.mean(a),
    "masked mean": lambda a, b, m: ops.mean(a * m + b),
    "per sample": lambda a, b, m: a * m + 0.5 * b,
}
OTHERS = {
    "sum": lambda a, b, m: 0.1 * ops.sum(a * m),
    "by count": lambda a, b, m: ops.sum(a * m) / ops.sum(m),
    "by guarded count": lambda a, b, m: ops.sum(a * m) / ops.maximum(ops.sum(m), 1.0),
    "each by count": lambda a, b, m: a * m / (ops.mean(m) + 0.01),
    "ratio": lambda a, b, m: ops.sum(a * m) / (ops.sum(b) + 1),
    "root": lambda a, b, m: ops.sqrt(ops.mean(a * m) + 0.01),
    "product": lambda a, b, m: ops.mean(a * m) * ops.mean(b),
}
FORMS = MEANS | OTHERS


# An example takes a tenth of a second on torch, and far longer on the others.
@settings(max_examples={"torch": 100, "tensorflow": 15, "jax": 6}[BACKEND])
@given(
    forms=st.lists(st.sampled_from(sorted(FORMS)), min_size=1, max_size=2),
    size=st.integers(1, 3),
    steps=st.integers(2, 4),
    uneven_from=st.integers(0, 4),
    empty=st.none() | st.integers(0, 3),
    seed=st.integers(0, 100),
    has_budget=st.booleans(),
)
@pytest.mark.slow
def test_any_loss_is_exact_or_told(
    forms, size, steps, uneven_from, empty, seed, has_budget
):
    # Beyond the budget, a row of each micro-batch must still fit.
    window, has_budget = size * steps, has_budget or size == 1
    x, y = regression(5 * window)
    mask = np.random.default_rng(seed).random((5, steps, size)) < 0.6
    if empty is not None:
        mask[:, empty % steps] = False
    # Something is left to count in each window.
    mask[:, ((empty or 0) + 1) % steps, 0] = mask[:uneven_from] = True
    data = x, np.concatenate([y, mask.reshape(-1, 1)], 1, dtype="float32")

    def loss(y, y_pred):
        a, b = ops.square(y_pred[:, 0] - y[:, 0]), ops.softplus(y_pred[:, 1] * y[:, 1])
        return sum(FORMS[form](a, b, y[:, 2]) for form in forms)

    def optimizer():
        return keras.optimizers.SGD(0.05, momentum=0.5)

    goal = large(mlp, optimizer, loss, **EAGER)
    model = accumulating("model", mlp, optimizer, loss, EAGER, steps=steps)
    start = flat(goal)
    fit(goal, data, window)
    with contextlib.ExitStack() as stack:
        if not has_budget:
            # This is one byte less than the window's outputs.
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(choose, "BUDGET", 8 * window - 1)
        warned = told(lambda: fit(model, data, size))
    if has_budget or MEANS.keys() >= set(forms):
        assert not warned
    assert len(warned) == 1 or distance(model, goal, start) <= EXACT
