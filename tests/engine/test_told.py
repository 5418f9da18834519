"""What can't be exact gets an error or one warning, whose remedy makes it exact."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import gradient_accumulator as ga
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
    tagger,
)
from tests.shared.own_losses import (
    CASES,
    Net,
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


@pytest.mark.parametrize("case", cases(only_on("torch", because="it is quickest")))
@pytest.mark.parametrize("coupled_loss", ["auto", True])
@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_beyond_the_budget_a_loss_that_is_no_sum(case, coupled_loss):
    is_cached = case.startswith(("pearson", "cox", "contrastive", "softmax"))
    route = "cache" if is_cached else "totals"
    compare(route=route, **CASES[case], coupled_loss=coupled_loss)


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


class Recalling(Net):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return mean_square(y, self(x))


class Dividing(Net):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return ops.sum(y * ops.square(self(x) - 1)) / ops.sum(y)


@pytest.mark.parametrize("build", [Distiller, Tracking, Dividing])
@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_beyond_the_budget_a_loss_with_networks_or_state(build):
    # The first micro-batch alone would give zero over zero.
    data = normal(12, 5), np.float32(np.arange(24).reshape(12, 2) >= 8)
    compare(build=build, data=data, loss=None, route="totals")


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
        return mean_square(y, y_pred) + ops.std(STASH["hidden"])


class Returning(Net):
    def call(self, x):
        return self.out(self.hidden(x)), self.hidden(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return mean_square(y, y_pred[0]) + ops.std(y_pred[1])


@pytest.mark.slow
def test_a_tensor_that_the_forward_pass_puts_aside():
    compare(build=Stashing, data=regression(22), loss=None, route="slice")
    compare(build=Returning, data=regression(22), loss=None, route="cache")


@pytest.mark.parametrize("budget", [choose.BUDGET, 0])
@pytest.mark.slow
def test_a_loss_that_takes_only_the_users_batch_size(budget, monkeypatch):
    def for_size(size):
        return lambda y, y_pred: mean_square(ops.eye(size), y_pred @ ops.transpose(y))

    monkeypatch.setattr(choose, "BUDGET", budget)
    with pytest.raises(ValueError, match=r"one size of batch.*`micro_batch_size`"):
        fit(accumulating("model", loss=for_size(4), steps=3), regression(24), 4)
    remedy = {"batch_size": 12, "micro_batch_size": 4, "coupled_loss": True}
    compare(data=regression(24), loss=for_size(12), route="slice", **remedy)


@pytest.mark.slow
def test_the_route_follows_each_windows_size(monkeypatch):
    # Ten samples have this many bytes of outputs.
    monkeypatch.setattr(choose, "BUDGET", 10 * 8)
    compare(data=regression(22), loss=rmse, route=["totals", "cache"])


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


def over_each_rows_positions(y, y_pred):
    return ops.mean(per_token(y, y_pred) * ops.cast(y > 0, "float32"), -1)


def over_the_length(y, y_pred):
    total = ops.sum(per_token(y, y_pred) * ops.cast(y > 0, "float32"))
    return 0.1 * total / ops.cast(ops.shape(y)[1], "float32")


OVER_POSITIONS = over_all_positions, over_each_rows_positions, over_the_length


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
        *((unmasked, text(), loss) for loss in OVER_POSITIONS),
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
@pytest.mark.parametrize("loss", OVER_POSITIONS)
def test_beyond_the_budget_a_mean_over_padded_positions(loss):
    _, (message,) = uneven(unmasked, text(), loss)
    assert "mean_with_sample_weight" in message


@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_beyond_the_budget_a_mean_under_keras_mask():
    gap, warned = uneven(tagger, text(), per_token)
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
    lambda: layers.Lambda(CLIPPING, output_shape=(4,)),
    lambda: layers.Dense(4, CLIPPING),
    lambda: layers.Lambda(with_gradient(lambda g: g - ops.mean(g, 0)), (4,)),
    Uncentred,
    pytest.param(
        torch_batch_norm, marks=only_on("torch", because="it wraps a torch module")
    ),
]


@pytest.mark.parametrize("layer", OBSTACLES)
@pytest.mark.slow
def test_a_layer_that_summing_gets_wrong(layer, monkeypatch):
    case = {"build": lambda: mlp(layer()), "normalization": "exact_batch"}
    # A layer that runs whole gets the window, and one of these is a `Dense`.
    exact = {
        "route": "slice",
        "rows": 12 if isinstance(layer(), layers.Dense) else None,
    }
    compare(**case, **exact, data=regression(24))
    model = accumulating("model", **case, steps=3, coupled_loss=False)
    assert not ga.verify(model, *regression(12)).exact
    monkeypatch.setattr("gradient_accumulator._engine.choose.BUDGET", 0)
    compare(**case, **exact, data=regression(24))


@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_a_gradient_reversal_is_linear():
    reverse = with_gradient(lambda g: -0.5 * g)
    compare(build=lambda: mlp(layers.Lambda(reverse, (4,))), data=regression(24))


@only_on("jax", "torch", because="Keras can't train float8 eagerly on TensorFlow")
@pytest.mark.slow
def test_float8_scales(no_budget):
    def build():
        model = mlp()
        model.quantize("float8")
        return model

    compare(build=build, data=regression(24), route="slice")


class Towers(Net):
    def call(self, x):
        return super().call(x) @ ops.transpose(super().call(x * x))


@pytest.mark.slow
@pytest.mark.usefixtures("no_budget")
def test_a_model_that_outputs_its_similarities_is_sliced_at_any_size():
    def loss(_, scores):
        return -ops.diagonal(ops.log_softmax(scores))

    compare(build=Towers, data=regression(24), loss=loss, route="slice")


@pytest.mark.usefixtures("no_budget")
def test_a_cache_that_runs_out_of_memory_names_the_remedies():
    def loss(y, y_pred):
        if y.shape[0] == 12:
            raise MemoryError
        return own_losses.pearson(y, y_pred)

    model = accumulating("model", loss=loss, compiling={"run_eagerly": True}, steps=3)
    with pytest.raises(MemoryError, match=r"route cache.*fewer `steps`.*only sums"):
        fit(model, regression(24), 4)


class PerToken(keras.Loss):
    def call(self, y, y_pred):
        return per_token(y, y_pred)


@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_a_loss_class_of_the_users_that_keras_reduces():
    loss = PerToken(reduction="mean_with_sample_weight")
    compare(build=unmasked, data=weighted_text(), loss=loss, route="totals")
    gap, warned = uneven(unmasked, weighted_text(), loss)
    assert not warned
    assert gap <= EXACT
