"""A loss that meets other samples only in sums is exact, and keeps no outputs."""

import functools
import re

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, losses, ops

import gradient_accumulator as ga
from gradient_accumulator._engine.summing.joining import Joiner
from gradient_accumulator._engine.summing.sweeper import Sweeper
from tests.shared.models import Counter, labelled, segmenter
from tests.shared.oracle import (
    BACKEND,
    EXACT,
    accumulating,
    assert_same_logs,
    compare,
    distance,
    fit,
    flat,
    large,
    latest_route,
    mlp,
    normal,
    only_on,
    regression,
    tagger,
)
from tests.shared.own_losses import (
    boxes,
    mean_square,
    per_valid_token,
    rmse,
    text,
    unmasked,
)
from tests.shared.padded import Pooled, classes, named, trimmed
from tests.shared.totals import (
    COUPLED,
    LINEAR,
    NONLINEAR,
    BatchDice,
    Distiller,
    Experts,
    case,
    dice_by_class,
    neighbours,
    sigmoids,
    with_z_loss,
)
from tests.shared.updates import scaled

pytestmark = [pytest.mark.eager, pytest.mark.usefixtures("no_budget")]
framework = pytest.importorskip(BACKEND)
ON_TORCH = only_on("torch", because="it is quickest, and its code runs for every pass")


def first_and_slow(names):
    first, *rest = names
    return [first, *(pytest.param(name, marks=pytest.mark.slow) for name in rest)]


@pytest.fixture
def work(monkeypatch):
    """Lists each further forward sweep, and each time that outputs are joined."""
    done = []

    def noting(cls, name):
        original = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *x: (done.append(name), original(*x))[1])

    noting(Sweeper, "replay")
    noting(Joiner, "predictions")
    return done


@pytest.mark.parametrize("loss", first_and_slow([*LINEAR, *NONLINEAR]))
def test_a_function_of_totals(loss, work):
    arguments = case(loss)
    # This model doubles each sample.
    rows = 8 if loss == "stacked pairs" else None
    validation = {"validation_data": arguments["data"]}
    compare(**arguments, route="totals", rows=rows, fitting=lambda: validation)
    assert work == ([] if loss in LINEAR else ["replay"] * 4)


@pytest.mark.parametrize("loss", first_and_slow(COUPLED))
def test_what_is_no_function_of_totals_is_cached_after_a_line(loss, capsys):
    function, why = COUPLED[loss]
    model = compare(loss=function, data=regression(24), route="cache")
    assert re.search(why, latest_route(model).reason)
    (line,) = capsys.readouterr().out.splitlines()
    assert re.match(r"Caching: .* keeps 0.0 MB of outputs", line)


TERMS = {
    "square": lambda y, p: ops.square(y - p),
    "product": lambda y, p: ops.sigmoid(p) * ops.sigmoid(y),
    "data": lambda y, p: ops.abs(y),
}
COUPLINGS = {
    "centring": lambda x: ops.square(x - ops.mean(x, 0)),
    "scan": lambda x: ops.cumsum(x, 0) / 4,
    "sort": lambda x: ops.sort(x, 0),
    "negatives": lambda x: ops.sigmoid(x @ ops.transpose(x)) @ x / 4,
    "roll": lambda x: x * ops.roll(x, 1, 0),
}
REDUCTIONS = {
    "sum": lambda x, mask: ops.sum(x * mask) / 8,
    "mean": lambda x, mask: ops.mean(x * mask),
    "by class": lambda x, mask: ops.mean(ops.sum(x * mask, 0) / (1 + ops.sum(mask, 0))),
    "by row": lambda x, mask: ops.mean(ops.sum(x * mask, 1) / (1 + ops.sum(mask, 1))),
    "weights": lambda x, mask: ops.sum(x * (mask / (1 + ops.sum(mask)))),
    "count": lambda x, mask: ops.sum(x * mask) / ops.cast(ops.shape(x)[0], "float32"),
}
COMBINATIONS = {
    "add": lambda a, b: a + 0.5 * b,
    "ratio": lambda a, b: a / (1 + b),
    "root": lambda a, b: ops.sqrt(1 + a + b),
}
LOSSES = st.recursive(
    st.tuples(
        st.sampled_from(list(REDUCTIONS)),
        st.sampled_from(list(TERMS)),
        st.sampled_from([None] * 15 + list(COUPLINGS)),
    ),
    lambda part: st.tuples(st.sampled_from(list(COMBINATIONS)), part, part),
    max_leaves=3,
)


def drawn_loss(recipe, y, y_pred):
    name, first, second = recipe
    if name in COMBINATIONS:
        return COMBINATIONS[name](*(drawn_loss(x, y, y_pred) for x in (first, second)))
    values = TERMS[first](y[:, :2], y_pred)
    return REDUCTIONS[name](COUPLINGS[second](values) if second else values, y[:, 2:])


@pytest.mark.slow
@settings(max_examples=40 if BACKEND == "torch" else 8)
@given(LOSSES, st.sampled_from([1, 3, 4]), st.integers(0, 99))
def test_any_loss_of_sums_ratios_roots_and_couplings(work, recipe, batch_size, seed):
    def loss(y, y_pred):
        return drawn_loss(recipe, y, y_pred) + 0.1 * mean_square(y[:, :2], y_pred)

    x, y = regression(24)
    shares = np.random.default_rng(seed).random((24, 1)) ** 2
    mask = np.random.default_rng(seed + 1).random((24, 2)) < shares
    data = x, np.concatenate([y, mask], 1, dtype="float32")
    work.clear()
    model = accumulating("model", loss=loss, steps=12 // batch_size)
    goal = large(loss=loss)
    start = flat(goal)
    assert_same_logs(fit(model, data, batch_size), fit(goal, data, 12))
    assert distance(model, goal, start) <= EXACT
    couples = {*keras.tree.flatten(recipe)} & COUPLINGS.keys()
    # To centre the data alone is still a function of totals.
    if couples != {"centring"}:
        assert latest_route(model).name == ("cache" if couples else "totals")
        assert ("predictions" in work) == bool(couples)


@ON_TORCH
@pytest.mark.parametrize(
    ("build", "data", "loss", "passes"),
    [
        (unmasked, text(), with_z_loss, 3),
        (tagger, text(), per_valid_token, 3),
        (Distiller, regression(24), None, 3 * 3),
        (mlp, regression(24), rmse, 2 * 3 * 2),
    ],
)
def test_how_often_a_window_multiplies_by_the_weights(build, data, loss, passes):
    model = accumulating("model", build, loss=loss, steps=3)
    first = keras.tree.map_structure(lambda x: x[:12], data)
    fit(model, first, 4)
    with framework.profiler.profile() as profile:
        fit(model, first, 4)

    def is_in(event, name):
        return event and (name in event.name or is_in(event.cpu_parent, name))

    def is_real_and_forward(event):
        # A trace's operation calls a mode, which works on shapes alone.
        is_traced = any(is_in(x, "Mode") for x in (event, *event.cpu_children))
        return not (is_traced or is_in(event, "Backward"))

    products = [x for x in profile.events() if x.name == "aten::mm"]
    assert sum(map(is_real_and_forward, products)) == passes


def padded_to_longest(size, padding):
    x, y = text(even=0)
    order = np.argsort((x > 0).sum(1), kind="stable")[2:]
    x, y = (np.where(x > 0, array + 1, padding)[order] for array in (x, y % 2 + 1))
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        length = (y[rows] != padding).sum(1).max()
        yield x[rows, :length] % 7, np.minimum(y[rows, :length], 2)


@pytest.mark.parametrize("padding", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_batches_that_are_each_padded_to_their_longest(padding, monkeypatch):
    def loss(y, y_pred):
        valid = ops.cast(y != padding, "float32")
        return ops.sum(
            losses.sparse_categorical_crossentropy(y, y_pred) * valid
        ) / ops.sum(valid)

    monkeypatch.setattr("gradient_accumulator._engine.choose.BUDGET", 2**20)
    build = functools.partial(tagger, mask_zero=not padding)
    # Keras can't apply a mask to a metric with one number for each batch.
    metrics = [lambda *x: loss(*x) ** 2] if padding else ["accuracy"]
    goal = large(build, loss=loss, metrics=metrics)
    model = accumulating(
        "model", build, loss=loss, compiling={"metrics": metrics}, steps=3
    )
    start = flat(goal)

    def train(model, size):
        data, validation = (padded_to_longest(size, padding) for _ in range(2))
        steps = dict.fromkeys(("steps_per_epoch", "validation_steps"), 24 // size)
        logs = fit(model, data, validation_data=validation, **steps)
        # Keras's training step on jax gives its metrics no mask.
        return {k: x for k, x in logs.items() if (BACKEND, k) != ("jax", "accuracy")}

    assert_same_logs(train(model, 4), train(goal, 12))
    assert distance(model, goal, start) <= EXACT
    assert latest_route(model).name == "totals"


@pytest.mark.parametrize("store", ["auto", pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "loss", ["dice", pytest.param(mean_square, marks=pytest.mark.slow)]
)
def test_with_exact_batch_norm(loss, store):
    def build():
        norms = (layers.BatchNormalization() for _ in range(2))
        return segmenter(next(norms), layers.Dense(3, "tanh"), next(norms))

    compare(
        *("model", build, labelled(24)),
        loss=loss,
        compiling=lambda: {"metrics": [BatchDice()]},
        normalization=ga.get_normalization("exact_batch", store=store),
        route="totals",
    )


@pytest.mark.slow
@pytest.mark.parametrize("loss", [per_valid_token, with_z_loss])
def test_with_trimming(loss):
    def on_logits(y, logits):
        return loss(ops.where(y == 1, 0, y), ops.softmax(logits))

    trimmed(data=named()[:2], loss=on_logits, route="totals")


@pytest.mark.slow
def test_trimming_keeps_pairs_of_rows_together():
    trimmed(Pooled, (named()[0], classes()), neighbours, route="totals")


def per_pair(y, y_pred):
    return ops.sum(ops.square(y - y_pred)) / ops.cast(ops.shape(y)[0] // 2, "float32")


@pytest.mark.parametrize("loss", [neighbours, per_pair])
def test_a_micro_batch_that_would_part_a_pair_is_cached(loss):
    compare(loss=loss, data=regression(24), batch_size=3, steps=4, route="cache")


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_with_mixed_precision(policy):
    def build():
        hidden = layers.Dense(4, "tanh", dtype=policy)
        return keras.Sequential(
            [keras.Input((5,)), hidden, layers.Dense(2, "sigmoid", dtype=policy)]
        )

    def loss(y, y_pred):
        return dice_by_class(y, y_pred)

    options = {"route": "totals", "limit": 3e-2, "logs": False}
    compare("model", build, boxes(), scaled, loss, **options)


@pytest.mark.slow
@pytest.mark.jax
@pytest.mark.parametrize(
    "loss", ["under a mask", "deep supervision", "metrics", "experts"]
)
def test_on_two_devices(loss, two_devices):
    arguments = case(loss)
    data = keras.tree.map_structure(lambda x: x[:22], arguments["data"])
    compare(**arguments | {"data": data}, scope=two_devices, route="totals")


@pytest.mark.slow
@only_on("tensorflow", because="tf.distribute is TensorFlow's")
def test_a_replica_with_no_samples(mirrored):
    compare(
        *("model", sigmoids, boxes()),
        loss=dice_by_class,
        batch_size=1,
        steps=12,
        compiling=lambda: {"metrics": [BatchDice()]},
        scope=mirrored.scope,
        route="totals",
    )


@pytest.mark.slow
def test_both_passes_draw_the_same_dropout():
    def report(loss):
        model = accumulating(
            "model", lambda: mlp(layers.Dropout(0.5, seed=1)), loss=loss, steps=3
        )
        fit(model, regression(24), 4)
        return latest_route(model).name, flat(model)

    def centred_at_no_cost(y, y_pred):
        return rmse(y, y_pred + 0 * ops.mean(y_pred, 0))

    (name, weights), (other, wanted) = report(rmse), report(centred_at_no_cost)
    assert (name, other) == ("totals", "cache")
    np.testing.assert_allclose(weights, wanted, 1e-4, 1e-6)


@pytest.mark.slow
def test_a_layers_state_moves_once_by_its_totals():
    compare(build=lambda: mlp(Counter()), data=regression(24), route="totals")


@pytest.mark.slow
def test_experts_beside_batch_norm_are_sliced():
    def build():
        return mlp(layers.BatchNormalization(), Experts())

    options = {"normalization": "exact_batch", "route": "slice"}
    compare(build=build, data=regression(24), **options)


def with_own_gradient(y, y_pred):
    @ops.custom_gradient
    def clipped(x):
        def backward(*args, upstream=None):
            return ops.clip(args[0] if upstream is None else upstream, -0.02, 0.02)

        return 1.0 * x, backward

    return mean_square(y, clipped(y_pred))


def with_a_branch(y, y_pred):
    error = mean_square(y, y_pred)
    return ops.cond(y[0, 0] > 0, lambda: error, lambda: 2 * error)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [with_own_gradient, with_a_branch])
def test_code_that_a_trace_may_not_show_is_exact(loss):
    model = accumulating("model", loss=loss, steps=3)
    assert ga.verify(model, *regression(12)).exact


@ON_TORCH
@pytest.mark.parametrize(
    ("later", "term", "route"),
    [
        (-0.5, None, "totals"),
        (0.1, functools.partial(rmse, 0.0), "totals"),
        (0.1, ops.std, ["totals", "cache"]),
    ],
)
def test_eager_code_may_change_between_windows(later, term, route):
    setting = {}

    def loss(y, y_pred):
        mask = ops.cast(y > setting["least"], "float32")
        total = ops.sum(mask * ops.square(y - y_pred)) / ops.sum(mask)
        return total + setting["term"](y_pred) if setting["least"] > 0 else total

    def each_epoch():
        def change(epoch, logs):
            setting["least"] = [-1.0, later][epoch]

        return {"callbacks": [keras.callbacks.LambdaCallback(change)]}

    setting.update(least=-1.0, term=term)
    compare(loss=loss, data=regression(24), fitting=each_epoch, route=route)


@ON_TORCH
@pytest.mark.parametrize("how", ["len", "view", "hook", "norm", "no_grad", "in place"])
def test_torchs_own_idioms(how):
    def loss(y, y_pred):
        errors = (y - y_pred) ** 2
        if how == "len":
            picked = errors[y > 1.2]
            return picked.sum() / (len(picked) + 1e-8)
        if how == "view":
            errors = errors.clone()
            errors[:, 0].mul_(3)
        elif how == "hook":
            if errors.requires_grad:
                errors.register_hook(lambda gradient: gradient.clamp(max=0.02))
        elif how == "norm":
            functional = framework.nn.functional
            errors = errors * functional.batch_norm(y_pred, None, None, training=True)
        elif how == "no_grad":
            with framework.no_grad():
                weights = y_pred.abs()
            errors = errors * weights
        else:
            errors = errors.masked_fill(y < 0, 0)
            errors /= (y >= 0).sum()
        return errors.mean()

    route = "totals" if how in ("no_grad", "in place") else "cache"
    compare(loss=loss, data=regression(24), route=route)


@ON_TORCH
def test_a_metric_that_keeps_its_tensors_is_cached():
    class Keeping(keras.Metric):
        def __init__(self):
            super().__init__(name="kept")
            self.total = 0.0

        def update_state(self, y, y_pred, sample_weight=None):
            self.total = self.total + ops.stop_gradient(rmse(y, y_pred))

        def reset_state(self):
            self.total = 0.0

        def result(self):
            return self.total

    model = accumulating("model", compiling={"metrics": [Keeping()]}, steps=3)
    logs = fit(model, regression(24), 4, epochs=2)
    wanted = fit(large(metrics=[Keeping()]), regression(24), 12, epochs=2)
    assert logs["kept"][1] == pytest.approx(wanted["kept"][1])
    assert "keeps its tensors" in latest_route(model).reason


@ON_TORCH
def test_bad_data_raises_its_own_error_and_leaves_the_route():
    (x, y), model = (
        text(12),
        accumulating("model", unmasked, loss=per_valid_token, steps=3),
    )
    fit(model, (x, y), 4)
    before = flat(model)
    with pytest.raises(IndexError, match="out of bounds"):
        fit(model, (x, y + 5), 4)
    assert np.array_equal(flat(model), before)
    fit(model, (x, y), 4)
    assert latest_route(model).name == "totals"


@ON_TORCH
def test_the_checks_of_long_samples_are_short():
    sizes = []

    class Long(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = keras.Sequential([keras.Input((64, 3)), layers.Dense(3)])

        def call(self, x):
            sizes.extend(
                [x.numel()] if type(x) is framework.Tensor and not x.is_meta else []
            )
            return self.head(x)

    def loss(y, y_pred):
        sizes.extend(
            [y.numel()] if type(y) is framework.Tensor and not y.is_meta else []
        )
        return rmse(y, y_pred)

    model = accumulating("model", Long, loss=loss, steps=4)
    fit(model, (normal(4, 64, 3), normal(4, 64, 3)), 1)
    assert max(sizes) == 64 * 3
