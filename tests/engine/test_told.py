"""What can't be exact gets one warning, and its remedy makes the run exact."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

from gradient_accumulator._engine import choose
from tests.shared import own_losses
from tests.shared.models import Distiller, Tracking
from tests.shared.oracle import (
    BACKEND,
    EXACT,
    accumulating,
    batches,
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
from tests.shared.own_losses import (
    CASES,
    Net,
    boxes,
    cases,
    mean_square,
    per_token,
    per_valid_token,
    rmse,
    text,
    told,
    unmasked,
)

pytestmark = pytest.mark.eager
framework = pytest.importorskip(BACKEND)
SPARSE = losses.SparseCategoricalCrossentropy


def warning(build=mlp, data=None, loss="mse", batch_size=4, compiling=None, **options):
    """The only warning of two epochs."""
    options = {"steps": 3, **options}
    model = accumulating("model", build, sgd, loss, compiling, **options)
    data = regression(24) if data is None else data
    (message,) = told(lambda: fit(model, data, batch_size, epochs=2))
    return message


@pytest.mark.parametrize("case", cases(pytest.mark.slow))
@pytest.mark.usefixtures("no_budget")
def test_beyond_the_budget_a_loss_that_is_no_sum(case):
    assert "coupled_loss=True" in warning(**CASES[case])


@pytest.mark.parametrize("case", cases(only_on("torch", because="it is quickest")))
@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_a_coupled_loss_has_no_budget(case):
    compare(route="cache", **CASES[case], coupled_loss=True)


@pytest.mark.parametrize("rewrite", ["ignore_class", "mean_with_sample_weight"])
@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_the_cheap_rewrites_of_a_masked_loss(rewrite, capsys):
    x, y = text()
    assert rewrite in warning(unmasked, (x, y), per_valid_token)
    assert "Summing: a window's outputs take over" in capsys.readouterr().out
    loss, data = SPARSE(ignore_class=0), (x, y)
    if rewrite != "ignore_class":
        loss, data = SPARSE(reduction=rewrite), (x, y, (y > 0).astype("float32"))
    goal = large(unmasked, loss=per_valid_token)
    model = accumulating("model", unmasked, loss=loss, steps=3)
    start = flat(goal)
    fit(goal, (x, y), 12), fit(model, data, 4)
    assert distance(model, goal, start) <= EXACT


@pytest.mark.usefixtures("no_budget")
def test_a_lone_empty_micro_batch_among_many_is_seen():
    x, y = text(16, even=16)
    y[9] = 0
    model = accumulating("model", unmasked, loss=per_valid_token, steps=16)
    assert len(told(lambda: fit(model, (x, y), 1))) == 1


def noisy(y, y_pred):
    noise = keras.random.normal(ops.shape(y), seed=1)
    if BACKEND == "tensorflow":
        noise += framework.random.normal(ops.shape(y))
    elif BACKEND == "torch":
        noise += framework.randn_like(y)
    return mean_square(y + noise, y_pred)


class Noisy(Net):
    def prepare(self):
        self.dropout = layers.Dropout(0.5)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return noisy(y, self.out(self.dropout(self.hidden(x), training=True)))


@pytest.mark.parametrize("coupled_loss", ["auto", False])
@pytest.mark.parametrize(
    ("build", "loss"), [(lambda: mlp(layers.Dropout(0.5)), noisy), (Noisy, None)]
)
@pytest.mark.slow
def test_a_plain_mean_with_noise_and_dropout_is_not_told(build, loss, coupled_loss):
    model = accumulating("model", build, loss=loss, steps=3, coupled_loss=coupled_loss)
    assert not told(lambda: fit(model, regression(24), 4))


@pytest.mark.parametrize(
    ("build", "cause"), [(Distiller, "Distiller.compute_loss"), (Tracking, "centre")]
)
@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_beyond_the_budget_a_loss_with_networks_or_state(build, cause):
    message = warning(build, loss=None)
    assert cause in message
    assert "coupled_loss=True" in message
    route = "slice" if build is Distiller else "cache"
    compare(build=build, data=regression(24), loss=None, coupled_loss=True, route=route)


class Counting(Net):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return own_losses.per_positive(y, self(x))


class Recalling(Net):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return mean_square(y, self(x))


class Dividing(Net):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return ops.sum(y * ops.square(self(x) - 1)) / ops.sum(y)


@pytest.mark.usefixtures("no_budget")
def test_a_trial_that_saw_only_zeros_is_made_again():
    # Only the sixth window has positives, and no trial is due there or at the fifth.
    data = normal(72, 5), np.float32(np.arange(144).reshape(72, 2) >= 128)
    model = accumulating("model", Counting, loss=None, steps=3)
    assert len(told(lambda: fit(model, data, 4))) == 1


@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_a_trial_tells_of_a_part_that_gives_zero_over_zero():
    data = normal(12, 5), np.float32(np.arange(24).reshape(12, 2) >= 8)
    assert "Dividing.compute_loss" in warning(Dividing, data, loss=None)
    compare(build=Dividing, data=data, loss=None, coupled_loss=True, route="slice")


class WarmedUp(layers.Layer):
    def build(self, shape):
        self.beta = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.add_loss(self.beta * ops.sum(ops.square(x)))
        return x


@pytest.mark.parametrize("coupled_loss", ["auto", False])
@pytest.mark.slow
def test_a_summed_add_loss_whose_weight_starts_at_zero(coupled_loss):
    class WarmUp(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.layers[1].beta.assign(0.01 * epoch)

    compare(
        build=lambda: mlp(WarmedUp()),
        data=regression(24),
        fitting=lambda: {"callbacks": [WarmUp()]},
        coupled_loss=coupled_loss,
        route="slice" if coupled_loss else "sum",
    )


STASH = {}


class Stashing(Net):
    def call(self, x):
        STASH["hidden"] = self.hidden(x)
        return self.out(STASH["hidden"])

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return mean_square(y, y_pred) + self.penalty(0.0, STASH["hidden"])

    penalty = staticmethod(rmse)


class StashingMean(Stashing):
    penalty = staticmethod(mean_square)


class Returning(Net):
    def call(self, x):
        return self.out(self.hidden(x)), self.hidden(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return mean_square(y, y_pred[0]) + rmse(0.0, y_pred[1])


@pytest.mark.slow
def test_a_tensor_that_the_forward_pass_puts_aside():
    compare(build=StashingMean, data=regression(22), loss=None)
    assert "Return that tensor" in warning(Stashing, loss=None)
    model = accumulating("model", Stashing, loss=None, steps=3, coupled_loss=True)
    with pytest.raises(ValueError, match="Return that tensor"):
        fit(model, regression(12), 4)
    compare(
        build=Returning,
        data=regression(22),
        loss=None,
        coupled_loss=True,
        route="cache",
    )


@pytest.mark.parametrize("budget", [choose.BUDGET, 0])
@pytest.mark.slow
def test_a_loss_that_takes_only_the_users_batch_size(budget, monkeypatch):
    def for_size(size):
        return lambda y, y_pred: mean_square(ops.eye(size), y_pred @ ops.transpose(y))

    monkeypatch.setattr(choose, "BUDGET", budget)
    assert "micro_batch_size" in warning(loss=for_size(4))
    remedy = {"batch_size": 12, "micro_batch_size": 4, "coupled_loss": True}
    compare(data=regression(24), loss=for_size(12), route="slice", **remedy)


@pytest.mark.slow
def test_a_sliced_loss_whose_later_windows_outgrow_the_budget(monkeypatch):
    # Twelve samples have this many bytes of outputs.
    monkeypatch.setattr(choose, "BUDGET", 12 * 8)
    model = accumulating("model", loss=rmse, steps=3)
    assert not told(lambda: fit(model, regression(12), 4))
    (message,) = told(lambda: fit(model, regression(48), 8))
    assert "coupled_loss=True" in message
    compare(
        data=regression(48), loss=rmse, batch_size=8, coupled_loss=True, route="cache"
    )


@pytest.mark.parametrize("build", [mlp, Recalling])
@pytest.mark.usefixtures("no_budget")
def test_beyond_the_budget_bad_data_is_not_blamed_on_a_plain_mean(build):
    x, y = regression(24)
    y[:12] = np.nan
    case = {"build": build, "loss": mean_square if build is mlp else None}
    goal = large(**case)
    model = accumulating("model", **case, steps=3, skip_nonfinite=True)
    start = flat(goal)
    fit(goal, (x[12:], y[12:]), 12)
    assert fit(model, (x, y), 4)["skipped_windows"] == [1]
    assert distance(model, goal, start) <= EXACT


@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_beyond_the_budget_a_metric_with_one_number_for_each_batch():
    compiling = {"metrics": [own_losses.dice]}
    assert "'dice'" in warning(data=boxes(), compiling=compiling)
    compare(data=boxes(), compiling=compiling, coupled_loss=True, route="cache")
    compare(data=boxes(), compiling={"metrics": [mean_square]})


def trimmed(data, size):
    """Each batch is padded only to its own longest sample."""
    for batch in batches(data, size):
        length = max(1, (batch[0] > 0).sum(1).max())
        yield tuple(array[:, :length] for array in batch)


def uneven(build, data, loss, **options):
    """The distance from the large batch, and the warnings."""
    order = np.argsort((data[0] > 0).sum(1), kind="stable")[2:]
    data = tuple(array[order] for array in data)
    goal = large(build, loss=loss)
    model = accumulating("model", build, loss=loss, steps=3, **options)
    start = flat(goal)
    fit(goal, trimmed(data, 12), steps_per_epoch=2)
    warned = told(lambda: fit(model, trimmed(data, 4), steps_per_epoch=6))
    return distance(model, goal, start), warned


def over_all_positions(y, y_pred):
    return ops.mean(per_token(y, y_pred) * ops.cast(y > 0, "float32"))


def weighted_text():
    x, y = text()
    return x, y, (y > 0).astype("float32")


def marked_text():
    x, y = text()
    return x, np.where(y > 0, y, -100).astype("int32")


def not_marked(y, y_pred):
    mask = ops.cast(y != -100, "float32")
    return ops.sum(per_token(y, y_pred) * mask) / ops.sum(mask)


@pytest.mark.parametrize(
    ("build", "data", "loss"),
    [
        (unmasked, text(), over_all_positions),
        (unmasked, text(), per_valid_token),
        (unmasked, weighted_text(), per_token),
        (unmasked, weighted_text(), SPARSE(reduction="mean_with_sample_weight")),
        (tagger, text(), per_token),
        (tagger, text(), SPARSE()),
    ],
)
@pytest.mark.slow
def test_batches_of_different_lengths_under_a_loss_that_ignores_padding(
    build, data, loss
):
    gap, warned = uneven(build, data, loss)
    assert not warned
    assert gap <= EXACT


@pytest.mark.slow
def test_labels_are_padded_with_their_own_marker():
    x, y = marked_text()
    # Some label of each window must show the marker.
    x, y = (
        np.pad(x, [(0, 0), (0, 1)]),
        np.pad(y, [(0, 0), (0, 1)], constant_values=-100),
    )
    y[::3, 0] = -100
    gap, warned = uneven(unmasked, (x, y), not_marked)
    assert not warned
    assert gap <= EXACT


@pytest.mark.parametrize(
    ("data", "loss"),
    [
        (weighted_text(), SPARSE()),
        (text(), SPARSE()),
        (text(), per_token),
        (text(), not_marked),
    ],
)
def test_batches_of_different_lengths_under_a_loss_that_counts_padding(data, loss):
    gap, (message,) = uneven(unmasked, data, loss)
    assert gap > 1e-2
    assert "mean_with_sample_weight" in message


@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_beyond_the_budget_a_mean_over_padded_positions():
    _, (message,) = uneven(unmasked, text(), over_all_positions)
    assert "coupled_loss=True" in message
    gap, warned = uneven(unmasked, text(), over_all_positions, coupled_loss=True)
    assert not warned
    assert gap <= EXACT


def test_a_coupled_loss_that_reads_padding_is_refused():
    with pytest.raises(ValueError, match="Pad them alike"):
        uneven(unmasked, text(), SPARSE(), coupled_loss=True)


def with_gradient(change):
    @ops.custom_gradient
    def function(x):
        def backward(*args, upstream=None):
            return change(args[0] if upstream is None else upstream)

        return 1.0 * x, backward

    return function


CLIPPING = with_gradient(lambda g: ops.clip(g, -0.02, 0.02))


class Uncentred(layers.BatchNormalization):
    def _moments(self, x, mask):
        mean, variance = super()._moments(x, mask)
        return 0 * mean, variance + mean * mean


def torch_batch_norm():
    module = framework.nn.BatchNorm1d(4)
    return layers.TorchModuleWrapper(module, output_shape=(None, 4))


OBSTACLES = [
    (lambda: layers.Lambda(CLIPPING, output_shape=(4,)), "custom gradient"),
    (lambda: layers.Dense(4, CLIPPING), "custom gradient"),
    (
        lambda: layers.Lambda(with_gradient(lambda g: g - ops.mean(g, 0)), (4,)),
        "custom gradient",
    ),
    (Uncentred, "rest of its batch"),
    pytest.param(
        torch_batch_norm,
        "rest of its batch",
        marks=only_on("torch", because="it wraps a torch module"),
    ),
]


@pytest.mark.parametrize(("layer", "cause"), OBSTACLES)
@pytest.mark.slow
def test_a_layer_that_summing_gets_wrong(layer, cause, monkeypatch):
    case = {"build": lambda: mlp(layer()), "normalization": "exact_batch"}
    # A layer that runs whole gets the window, and one of these is a `Dense`.
    exact = {
        "route": "slice",
        "rows": 12 if isinstance(layer(), layers.Dense) else None,
    }
    compare(**case, **exact, data=regression(24))
    assert cause in warning(**case, coupled_loss=False)
    monkeypatch.setattr("gradient_accumulator._engine.choose.BUDGET", 0)
    message = warning(**case)
    assert cause in message
    assert "coupled_loss=True" in message
    compare(**case, **exact, data=regression(24), coupled_loss=True)


@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_a_gradient_reversal_is_linear():
    reverse = with_gradient(lambda g: -0.5 * g)
    compare(build=lambda: mlp(layers.Lambda(reverse, (4,))), data=regression(24))


@only_on("jax", "torch", because="Keras can't train float8 eagerly on TensorFlow")
@pytest.mark.slow
def test_float8_scales(monkeypatch):
    def build():
        model = mlp()
        model.quantize("float8")
        return model

    compare(build=build, data=regression(24), route="slice")
    monkeypatch.setattr("gradient_accumulator._engine.choose.BUDGET", 0)
    assert "float8" in warning(build)
    compare(build=build, data=regression(24), coupled_loss=True, route="slice")


class Towers(Net):
    def call(self, x):
        return super().call(x) @ ops.transpose(super().call(x * x))


@pytest.mark.slow
def test_a_model_that_outputs_its_similarities_stays_told_until_it_is_exact(
    monkeypatch,
):
    def loss(_, scores):
        return -ops.diagonal(ops.log_softmax(scores))

    monkeypatch.setattr("gradient_accumulator._engine.choose.BUDGET", 0)
    model = accumulating("model", Towers, loss=loss, steps=3)
    (message,) = told(lambda: fit(model, regression(24), 4))
    assert "coupled_loss=True" in message
    compare(
        build=Towers, data=regression(24), loss=loss, coupled_loss=True, route="slice"
    )


@only_on("tensorflow", because="it raises TensorFlow's own error")
def test_a_whole_window_that_runs_out_of_memory_is_summed_and_still_checked():
    def limited(loss):
        def function(y, y_pred):
            if y.shape[0] > 8:
                raise framework.errors.ResourceExhaustedError(None, None, "")
            return loss(y, y_pred)

        return function

    eager = {"run_eagerly": True}
    goal = large(loss=mean_square)
    model = accumulating("model", mlp, sgd, limited(mean_square), eager, steps=3)
    start = flat(goal)
    fit(goal, regression(24), 12), fit(model, regression(24), 4)
    assert distance(model, goal, start) <= EXACT
    assert "'function'" in warning(loss=limited(rmse), compiling=eager)


@pytest.mark.usefixtures("no_budget")
def test_a_trial_is_made_at_windows_1_2_4():
    even = np.ones((12, 2), "float32")
    uneven = even * (np.arange(12) >= 4)[:, None]
    model = accumulating("model", Counting, loss=None, steps=3)
    counts = [
        len(told(lambda y=y: fit(model, (normal(12, 5), y), 4)))
        for y in (even, even, uneven, uneven)
    ]
    assert counts == [0, 0, 0, 1]


@pytest.mark.usefixtures("no_budget")
def test_micro_batches_take_turns_in_a_spot_check():
    y = np.ones((4, 2), "float32")
    y[2, 0] = 0
    model = accumulating("model", loss=own_losses.per_positive, steps=4)
    assert len(told(lambda: fit(model, (normal(4, 5), y), 1, epochs=4))) == 1


class PerToken(keras.Loss):
    def call(self, y, y_pred):
        return per_token(y, y_pred)


@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_the_cheap_rewrite_with_a_loss_class_of_the_users():
    loss = PerToken(reduction="mean_with_sample_weight")
    compare(build=unmasked, data=weighted_text(), loss=loss)
    gap, warned = uneven(unmasked, weighted_text(), loss)
    assert not warned
    assert gap <= EXACT
