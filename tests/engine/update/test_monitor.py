"""The logs of `monitor`, against NumPy and against a problem whose answer is known."""

import csv
import math

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops

import gradient_accumulator as ga
from tests.shared import trainers
from tests.shared.models import OwnStep
from tests.shared.oracle import (
    STRATEGIES,
    accumulating,
    assert_exact,
    batches,
    distance,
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
from tests.shared.updates import scaled

pytestmark = pytest.mark.eager
ALL = ["gradient_norm", "clipped", "noise_scale"]
SPARSE = "sparse_categorical_crossentropy"


class Recorder(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.logs = []

    def on_train_batch_end(self, batch, logs):
        self.logs.append(logs)

    def of(self, name):
        return [logs[name] for logs in self.logs]


def noting(norms, clipper=None):
    """For the reference: notes the norm of each update's gradient, and then clips."""

    def clip(gradients, variables):
        norms.append(np.linalg.norm(flat(gradients)))
        return clipper(gradients, variables) if clipper else gradients

    return clip


def still():
    return keras.optimizers.SGD(0.0)


def gradient_of(build, loss, batch):
    found = []
    model = large(build, still, loss, lambda g, _: found.append(flat(g)) or g)
    model.train_on_batch(*batch)
    return found[0]


def by_the_formula(windows):
    """Each window holds each micro-batch's gradient, weight and number of samples."""
    noises, signals = [], []
    for window in windows:
        gradients, weights, samples = map(np.array, zip(*window, strict=True))
        total, mean = weights.sum(), np.average(gradients, 0, weights)
        squares = weights @ (gradients**2).sum(1)
        noise = (squares - total * mean @ mean) / (np.count_nonzero(weights) - 1)
        noises.append(noise * samples.sum() / total)
        signals.append(mean @ mean - noise / total)
    return np.mean(noises) / np.mean(signals)


@pytest.mark.wide
@STRATEGIES
@pytest.mark.parametrize("optimizer", [sgd, scaled])
def test_the_logs_are_the_large_batchs_and_reach_every_callback(
    strategy, optimizer, tmp_path, capsys
):
    norms, limit, recorder = [], 0.8, Recorder()
    goal = large(clip=noting(norms, ga.get_clipper("global_norm", limit=limit)))
    start, data = flat(goal), regression()
    fit(goal, data, 12, epochs=3)
    clipper = ga.get_clipper("global_norm", limit=limit)
    options = {"steps": 3, "clipper": clipper, "monitor": ALL}
    model = accumulating(strategy, optimizer=optimizer, **options)
    files = [callbacks.CSVLogger(tmp_path / "log.csv"), callbacks.TensorBoard(tmp_path)]
    given = {"callbacks": [recorder, *files], "validation_data": data, "verbose": 1}
    first = fit(model, data, 4, epochs=2, **given)
    second = fit(model, data, 4, callbacks=[recorder])

    at_updates = recorder.of("gradient_norm")[2::3] if strategy == "optimizer" else None
    np.testing.assert_allclose(at_updates or recorder.of("gradient_norm"), norms, 1e-4)
    shares = (np.reshape(norms, (3, 4)) > limit).mean(1)
    assert len(set(shares)) > 1
    np.testing.assert_allclose(first["clipped"] + second["clipped"], shares)
    np.testing.assert_allclose(first["gradient_norm"], norms[3:8:4], 1e-4)
    assert set(first) == {"loss", "val_loss", *ALL}
    assert distance(model, goal, start) < 1e-5
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [float(row["clipped"]) for row in rows] == first["clipped"]
    events = b"".join(x.read_bytes() for x in (tmp_path / "train").glob("events.*"))
    shown = capsys.readouterr().out
    assert all(f"epoch_{x}".encode() in events and f" {x}: " in shown for x in ALL)


def linear():
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return keras.Sequential([keras.Input((8,)), dense])


@STRATEGIES
def test_the_noise_scale_of_linear_regression(strategy):
    """For normal inputs in d dimensions, it is d + 1 + d * noise ** 2 / error ** 2."""
    x = normal(3200, 8)
    y = x[:, :1] + normal(3200, 1, seed=1)
    model = accumulating(strategy, linear, still, steps=4, monitor="noise_scale")
    assert fit(model, (x, y), 16)["noise_scale"] == [pytest.approx(17, rel=0.15)]


def penalized():
    return mlp(kernel_regularizer=keras.regularizers.L2(0.3))


def squared_error(y, y_pred):
    return ops.mean(ops.square(y - y_pred))


def shifted(samples):
    x, y = regression(samples)
    return x, y + 2


def one_label():
    x, y = tokens(22)
    return x, y // 2


def unmasked():
    return tagger(mask_zero=False)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("strategy", "build", "loss", "data", "options"),
    [
        ("model", tagger, SPARSE, one_label(), {}),
        ("optimizer", unmasked, SPARSE, (one_label()[0][:12], one_label()[1][:12]), {}),
        ("model", penalized, squared_error, shifted(11), {}),
        ("model", penalized, "mse", shifted(11), {"skip_nonfinite": True}),
        ("model", OwnStep, "mse", shifted(11), {"coupled_loss": False}),
    ],
    ids=["masks", "repeated rows", "checked loss", "stock loss", "summed step"],
)
def test_the_noise_scale_follows_its_formula(strategy, build, loss, data, options):
    def described(batch):
        count = np.count_nonzero(batch[0]) if build is tagger else len(batch[0])
        return gradient_of(build, loss, batch), count, len(batch[0])

    parts = list(map(described, batches(data, 2)))
    expected = by_the_formula(parts[i : i + 6] for i in range(0, len(parts), 6))
    assert 0 < expected < math.inf
    model = accumulating(strategy, build, still, loss, steps=6, monitor=ALL, **options)
    found = fit(model, data, 2)
    assert found["noise_scale"] == [pytest.approx(expected, rel=1e-3)]
    assert found["clipped"] == [0]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loop_reads_the_logs_and_an_overflow_leaves_the_averages(reduction):
    clipper = ga.get_clipper("value", limit=5)
    options = {"reduction": reduction, "clipper": clipper, "skip_nonfinite": True}
    optimizer = ga.get_accumulator("optimizer", "sgd", steps=2, monitor=ALL, **options)
    x, factor = keras.Variable([0.0]), 4 if reduction == "sum" else 1

    def window(*gradients):
        for gradient, weight in zip(gradients, (3, 1), strict=True):
            optimizer.apply([ops.array([gradient])], [x], weight=weight)
        return {key: float(value) for key, value in optimizer.monitor.result().items()}

    # The mean is 3, so S = 3 * 4 + 36 - 4 * 9 = 12, and G ** 2 = 9 - 12 / 4 = 6.
    first = {"gradient_norm": 3 * factor, "clipped": factor // 4, "noise_scale": 2}
    assert window(2.0, 6.0) == pytest.approx(first)
    assert window(2.0, math.inf) == pytest.approx(first | {"gradient_norm": math.inf})
    second = window(8.0, 8.0)
    assert second["noise_scale"] == pytest.approx(12 / (6 + 64))
    assert second["clipped"] == (1 if factor > 1 else 0.5)
    optimizer.monitor.reset_state()
    assert window(0.25, -0.75) == {
        "gradient_norm": 0,
        "clipped": 0,
        "noise_scale": math.inf,
    }


def test_train_on_batch_always_gives_the_same_names():
    model = accumulating("model", steps=2, monitor=ALL)
    logs = [model.train_on_batch(*b, return_dict=True) for b in batches(shifted(8), 4)]
    assert logs[0].keys() == logs[1].keys() == {"loss", *ALL}
    assert (logs[0]["gradient_norm"], math.isnan(logs[0]["noise_scale"])) == (0, True)
    assert (
        logs[1]["gradient_norm"] == float(model.monitor.result()["gradient_norm"]) > 0
    )


@STRATEGIES
@pytest.mark.slow
def test_train_on_batch_averages_over_its_windows_as_fit_does(strategy):
    data = shifted(36)
    looped, fitted = (accumulating(strategy, steps=3, monitor=ALL) for _ in range(2))
    for batch in batches(data, 4):
        looped.train_on_batch(*batch)
    found = (looped if strategy == "model" else looped.optimizer).monitor.result()
    expected = fit(fitted, data, 4)["noise_scale"]
    assert [float(found["noise_scale"])] == pytest.approx(expected, rel=1e-3)


@STRATEGIES
def test_an_epoch_with_no_estimate_does_not_repeat_the_last(strategy):
    model = accumulating(strategy, steps={0: 3, 1: 1}, monitor="noise_scale")
    found = fit(model, shifted(12), 4, epochs=2)["noise_scale"]
    assert list(map(math.isnan, found)) == [False, True]


def test_a_callback_can_read_and_reset_an_optimizers_monitor():
    model = accumulating("optimizer", steps=1, monitor=ALL[:2])
    monitor, found = model.optimizer.monitor, []

    def read(batch, logs):
        found.append((float(monitor.result()["gradient_norm"]), logs["gradient_norm"]))
        monitor.reset_state()

    reader = callbacks.LambdaCallback(on_train_batch_end=read)
    fit(model, regression(12), 4, callbacks=[reader])
    assert len(set(found)) == 3
    assert all(ours == logged for ours, logged in found)


@STRATEGIES
def test_a_metric_keeps_its_name(strategy):
    def clipped(y, y_pred):
        return 7 + 0 * y

    compiling, recorder = {"metrics": [clipped]}, Recorder()
    model = accumulating(strategy, compiling=compiling, steps=2, monitor="clipped")
    with pytest.warns(UserWarning, match="logs 'clipped' itself"):
        assert fit(model, regression(8), 4, callbacks=[recorder])["clipped"] == [7]
    assert set(recorder.of("clipped")) == {7}


@STRATEGIES
@pytest.mark.slow
def test_it_changes_no_weight_and_no_file_but_is_saved_as_a_setting(strategy, tmp_path):
    goal, data = large(), regression(24)
    start, parts = flat(goal), batches(data, 4)
    fit(goal, data, 12)
    model = accumulating(strategy, steps=3, monitor=ALL)
    for batch in parts[: 3 if strategy == "model" else 4]:
        model.train_on_batch(*batch)
    model.save(tmp_path / "a.keras")
    model.save_weights(tmp_path / "a.weights.h5")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    unwatched = accumulating(strategy, steps=3)
    unwatched.optimizer.build(unwatched.trainable_variables)
    unwatched.load_weights(tmp_path / "a.weights.h5")
    for one in (loaded, unwatched):
        for batch in parts[3 if strategy == "model" else 4 :]:
            one.train_on_batch(*batch)
        assert_exact(one, goal, start)
    logs = (loaded if strategy == "model" else loaded.optimizer).monitor.result()
    assert float(logs["gradient_norm"]) > 0
    # The optimizer saw only a part of that window's micro-batches.
    assert math.isnan(float(logs["noise_scale"])) == (strategy == "optimizer")
    assert not (
        unwatched if strategy == "model" else unwatched.optimizer
    ).monitor.variables


def test_the_epochs_log_includes_the_window_that_is_flushed():
    norms = []
    fit(large(clip=noting(norms)), regression(16), 12)
    model = accumulating("optimizer", steps=3, monitor="gradient_norm")
    found = fit(model, regression(16), 4, callbacks=[ga.FlushWindow()])
    assert found["gradient_norm"] == [pytest.approx(norms[1], rel=1e-4)]


@pytest.mark.slow
def test_a_step_with_two_updates_logs_them_together():
    norms, goal = [], fresh(trainers.gan)
    for optimizer in goal.by_part.values():
        vars(optimizer)["apply"] = lambda g, v=None, apply=optimizer.apply: apply(
            noting(norms)(g, v), v
        )
    goal.compile(sgd(), run_eagerly=True)
    data = keras.tree.map_structure(lambda x: x[:12], trainers.DATA)
    fit(goal, data, 12)
    clipper = ga.get_clipper("global_norm", limit=(norms[0] + 1e-3) * 1.01)
    model = trainers.wrapped(trainers.gan, monitor=ALL[:2], clipper=clipper)
    found = fit(model, data, 4)
    assert found["gradient_norm"] == [pytest.approx(math.hypot(*norms), rel=1e-4)]
    assert found["clipped"] == [0.5 * (norms[1] > clipper.limit)]


@only_on("jax", because="only there does a step open a scope of its own")
def test_a_clipper_keeps_its_state_through_a_steps_own_scope():
    model = trainers.wrapped(trainers.gan, clipper="auto")
    fit(model, trainers.DATA, 4)
    assert model.clipper.recorded.numpy() == 4


@only_on("tensorflow", "torch", because="on jax, `fit` carries one optimizer's state")
@pytest.mark.filterwarnings("ignore::gradient_accumulator.InexactWarning")
@pytest.mark.slow
def test_several_optimizers_have_their_logs_told_apart():
    def watched():
        return ga.get_accumulator("optimizer", sgd(), steps=2, monitor="gradient_norm")

    model = trainers.gan(optimizer=watched)
    model.compile(sgd())
    found = fit(model, trainers.DATA, 4)
    assert found["critic_gradient_norm"] != found["maker_gradient_norm"] != [0]


@STRATEGIES
def test_a_clipper_learns_its_model_and_adds_a_log(strategy, tmp_path):
    run_page("contracts/clipper.md")
    largest, data = [], (regression(24)[0], 9 * regression(24)[1])

    def clip(gradients, variables):
        largest.append(abs(flat(gradients[2:])).max())
        return [*gradients[:2], *(ops.clip(g, -1, 1) for g in gradients[2:])]

    goal, model = large(clip=clip), accumulating(strategy, steps=3, clipper="head_only")
    start = flat(goal)
    for _ in range(2):
        fit(goal, data, 12)
        found = fit(model, data, 4)["largest_in_head"]
        assert found == [pytest.approx(largest[-1], rel=1e-4)]
        model.save(tmp_path / "a.keras")
        model = keras.saving.load_model(tmp_path / "a.keras")
    assert max(largest) > 1
    assert_exact(model, goal, start)


def test_a_log_cannot_take_a_name_that_is_in_use():
    with pytest.raises(ValueError, match="name='loss'"):
        ga.get_clipper("value").add_log("loss")


@STRATEGIES
@pytest.mark.parametrize("monitor", ["gradient_nrom", ["clipped", 3], True, {"a": 1}])
def test_bad_names(strategy, monitor):
    with pytest.raises(ValueError, match=r"Unknown `monitor`.*'gradient_norm'"):
        accumulating(strategy, steps=2, monitor=monitor)


def root_of_squared_error(y, y_pred):
    return ops.sqrt(squared_error(y, y_pred))


@pytest.mark.parametrize(
    ("strategy", "options", "why"),
    [
        ("model", {"trim_padding": True}, "sorts the samples"),
        ("optimizer", {"loss": keras.losses.Dice()}, "'dice' couples"),
        ("optimizer", {"steps": 1}, "only one"),
        ("model", {"steps": 1}, "only one"),
        ("model", {"coupled_loss": True}, "no mean of the samples' own"),
        ("model", {"loss": keras.losses.Dice()}, "'dice' couples"),
        ("model", {"loss": root_of_squared_error}, "'root_of_squared_error' couples"),
        ("model", {"build": normed}, 'batch norm couples.*"frozen"'),
        ("model", {"build": OwnStep}, "own `train_step`.*coupled_loss=False"),
    ],
)
def test_the_noise_scale_is_refused_where_it_means_nothing(strategy, options, why):
    plain = fresh(options.get("build", mlp))
    before, options = flat(plain), {"steps": 3, **options, "build": lambda: plain}
    with pytest.raises(ValueError, match=f"means nothing here.*{why}"):
        fit(accumulating(strategy, monitor="noise_scale", **options), regression(), 4)
    np.testing.assert_array_equal(flat(plain), before)


def test_a_loss_that_couples_only_later_ends_the_noise_scale_and_not_the_training():
    def weighted(y, y_pred):
        weights = y[:, :1]
        return ops.sum(weights * ops.square(y - y_pred)) / ops.sum(weights)

    x, y = regression(24)
    y[:, 0] = np.where(np.arange(24) < 12, 1, 1 + abs(y[:, 0]))
    goal, recorder = large(loss=weighted), Recorder()
    model = accumulating("model", loss=weighted, steps=3, monitor="noise_scale")
    start = flat(goal)
    fit(goal, (x, y), 12)
    with pytest.warns(UserWarning, match="means nothing here"):
        fit(model, (x, y), 4, callbacks=[recorder])
    assert list(map(math.isnan, recorder.of("noise_scale"))) == [False, True]
    assert_exact(model, goal, start)


def test_clipped_warns_that_it_misses_the_optimizers_own_clipping():
    model = accumulating("model", optimizer=lambda: sgd(clipnorm=1), monitor="clipped")
    with pytest.warns(UserWarning, match=r'`clipnorm`.*get_clipper\("norm"'):
        fit(model, regression(4), 4)


@STRATEGIES
@pytest.mark.slow
@only_on("tensorflow", because="the other backends have neither mode")
def test_sparse_gradients_under_xla_and_on_two_replicas(strategy, mirrored):
    data = keras.tree.map_structure(lambda x: x[:16], one_label())
    given = unmasked, sgd, SPARSE

    def logs(size, steps, **compiling):
        options = {"steps": steps, "monitor": ALL, "clipper": "value"}
        return fit(accumulating(strategy, *given, compiling, **options), data, size)

    expected, under_xla = logs(2, 4, run_eagerly=True), logs(2, 4, jit_compile=True)
    with mirrored.scope():
        replicated = logs(4, 2, jit_compile=False)
    for name in ALL:
        assert under_xla[name] == pytest.approx(expected[name], rel=1e-3)
        assert replicated[name] == pytest.approx(expected[name], rel=1e-3)
