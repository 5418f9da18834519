"""The model strategy divides each loss term as the large batch does."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, losses, ops, regularizers

import gradient_accumulator as ga
from tests.shared.models import SPARSE, OwnLoss, Penalty, two_heads
from tests.shared.oracle import (
    accumulating,
    adam,
    assert_exact,
    compare,
    fit,
    flat,
    large,
    mlp,
    normal,
    only_on,
    regression,
    sgd,
    tagger,
    tokens,
)


def validated(data):
    return lambda: {"validation_data": data}


def test_short_batch_and_short_window_before_validation():
    data = regression(100)
    compiling = {"metrics": ["mae", "root_mean_squared_error"]}
    compare(
        data=data, batch_size=8, steps=4, compiling=compiling, fitting=validated(data)
    )


@pytest.mark.parametrize("options", [{"steps": 1}, {"steps": 2}])
def test_micro_batch_size_cuts_each_batch(options):
    data = regression(50)
    compare(
        data=data, batch_size=16, micro_batch_size=5, fitting=validated(data), **options
    )


UNREDUCED = pytest.param(
    None, marks=only_on("tensorflow", because="its `fit` refuses an unreduced loss")
)


@pytest.mark.parametrize(
    "reduction", ["sum", "mean", "mean_with_sample_weight", UNREDUCED]
)
def test_reductions_with_sample_weights(reduction):
    weights = np.abs(normal(46, seed=2))
    weights[:4] = 0
    loss = losses.MeanSquaredError(reduction)

    def optimizer():
        return keras.optimizers.SGD(0.02)

    compare(data=(*regression(46), weights), optimizer=optimizer, loss=loss)


def test_class_weights():
    data = normal(46, 5), (normal(46, seed=1) > 0).astype("int32")
    compare(
        build=lambda: mlp(activation="softmax"),
        data=data,
        loss=SPARSE,
        compiling={"weighted_metrics": ["accuracy"]},
        fitting=lambda: {"class_weight": {0: 0.2, 1: 3.0}},
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "mean_with_sample_weight"])
@pytest.mark.parametrize("source", ["prediction", "ignore_class", "both"])
@pytest.mark.slow
def test_masks_with_an_all_masked_micro_batch(source, reduction):
    x, y = tokens(22)
    ignored = None if source == "prediction" else -1
    y = y if ignored is None else np.where((x == 0) | (x == 3), -1, y)
    compare(
        build=lambda: tagger(mask_zero=source != "ignore_class"),
        data=(x, y, np.abs(normal(*y.shape))),
        optimizer=adam,
        loss=losses.SparseCategoricalCrossentropy(
            ignore_class=ignored, reduction=reduction
        ),
        batch_size=2,
        fitting=validated((x, y)),
    )


def test_an_all_masked_window_still_regularizes():
    def build():
        return tagger(layers.Dense(4, kernel_regularizer=regularizers.L2(0.1)))

    x, y = tokens(12)
    x[:6] = 0
    compare(build=build, data=(x, y), loss=SPARSE, batch_size=2)


@pytest.mark.parametrize("mode", [{}, {"run_eagerly": True}])
@pytest.mark.parametrize("coupled_loss", [False, "auto"])
@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_outputs_with_different_denominators_weights_and_regularizers(
    mode, coupled_loss
):
    x, y = tokens(22)
    data = x, {"tags": y, "score": normal(22, 2)}
    compare(
        build=two_heads,
        data=data,
        loss={"tags": SPARSE, "score": "mse"},
        compiling={"loss_weights": {"tags": 0.7, "score": 2.0}, **mode},
        fitting=validated(data),
        coupled_loss=coupled_loss,
        route="totals" if coupled_loss else "sum",
    )


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    "reduce",
    [ops.mean, ops.sum, lambda x: losses.MeanAbsoluteError("sum")(x * 0, x)],
    ids=["mean", "sum", "keras loss"],
)
@pytest.mark.parametrize("coupled_loss", [False, "auto"])
@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_add_loss_as_a_mean_or_a_sum(reduce, batch_size, coupled_loss):
    data = regression(18)
    compare(
        build=lambda: mlp(Penalty(reduce)),
        data=data,
        batch_size=batch_size,
        fitting=validated(data),
        coupled_loss=coupled_loss,
        route="totals" if coupled_loss else "sum",
    )


def test_a_models_own_compute_loss_and_compute_metrics():
    compare(build=OwnLoss, data=tokens(22), loss=None)


def test_a_loss_that_reduces_itself_and_a_metric_that_does():
    def mean_error(y, y_pred):
        return ops.mean(ops.abs(y - y_pred))

    compare(data=regression(46), loss=mean_error, compiling={"metrics": [mean_error]})


def test_nested_inputs_and_list_outputs():
    def build():
        a, b = keras.Input((5,), name="a"), keras.Input((2,), name="b")
        hidden = layers.Dense(4, "tanh")(layers.concatenate([a, b]))
        heads = [layers.Dense(2, name=name)(hidden) for name in "uv"]
        return keras.Model({"a": a, "b": b}, heads)

    x, y = regression(46)
    data = {"a": x, "b": y}, [y, -y]
    compare(
        build=build, data=data, loss=["mse", "mae"], batch_size=12, micro_batch_size=5
    )


@only_on("tensorflow", because="it counts the runs of a TensorFlow graph")
@pytest.mark.parametrize("terms", [1, 2])
def test_counting_costs_no_forward_pass(terms):
    import tensorflow as tf

    runs = []

    class Counted(layers.Layer):
        supports_masking = True

        def call(self, x):
            one = tf.numpy_function(
                lambda: runs.append(1) or np.float32(1), [], tf.float32
            )
            return x * tf.reshape(one, ())

    def build():
        inputs = keras.Input((None,), dtype="int32")
        hidden = Counted()(layers.Embedding(7, 4, mask_zero=True)(inputs))
        return keras.Model(
            inputs, [layers.Dense(3, "softmax")(hidden) for _ in range(terms)]
        )

    x, y = tokens(22)
    loss = [SPARSE] * terms if terms > 1 else SPARSE
    model = accumulating("model", build, loss=loss, steps=3)
    data = x, [y] * terms if terms > 1 else y
    fit(model, data, 4)  # Only the first window probes the layer.
    runs.clear()
    fit(model, data, 4)
    assert len(runs) == 6


@settings(max_examples=20)
@given(
    samples=st.integers(1, 24),
    batch_size=st.integers(1, 6),
    micro_batch_size=st.none() | st.integers(1, 4),
    steps=st.integers(1, 5),
    masked=st.booleans(),
    optimizer=st.sampled_from([sgd, adam, lambda: sgd(use_ema=True, ema_momentum=0.5)]),
)
@pytest.mark.slow
def test_any_division_of_a_window_is_exact(
    samples, batch_size, micro_batch_size, steps, masked, optimizer
):
    compare(
        build=lambda: tagger(mask_zero=masked),
        data=tokens(samples),
        optimizer=optimizer,
        loss=SPARSE,
        batch_size=batch_size,
        steps=steps,
        micro_batch_size=micro_batch_size,
    )


class SummingLoss(OwnLoss):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return ops.sum(ops.square(y_pred))


def spread(y, y_pred):
    return ops.mean(ops.square(ops.mean(y_pred - y, 0)))


def test_an_inexact_run_warns_once_with_cause_and_remedy():
    model = accumulating("model", loss="dice", steps=3, coupled_loss=False)
    data, cause = regression(22), "'dice'.*`coupled_loss` at its default"
    with pytest.warns(ga.InexactWarning, match=cause) as caught:
        fit(model, data, 4, epochs=2)
    assert sum(w.category is ga.InexactWarning for w in caught) == 1
    fit(model, data, 4)  # A second warning would be an error.


def test_a_frozen_batch_norm_and_a_per_sample_dice_are_exact():
    def build():
        return mlp(layers.BatchNormalization(trainable=False), activation="sigmoid")

    x, y = regression(22)
    compare(
        build=build,
        data=(x, (y > 0).astype("float32")),
        loss=losses.Dice(axis=1),
        coupled_loss=False,
    )


class Unreduced(OwnLoss):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return 0.1 * ops.mean(losses.sparse_categorical_crossentropy(y, y_pred), 1)


@only_on("tensorflow", because="its `fit` refuses an unreduced loss")
def test_a_models_own_loss_that_is_not_reduced():
    compare(build=Unreduced, data=tokens(22), loss=None)


class Growing(OwnLoss):
    is_grown = False

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        masked = losses.SparseCategoricalCrossentropy(ignore_class=0)
        return ops.mean(ops.square(y_pred)) + (self.is_grown and masked(y, y_pred))


@pytest.mark.parametrize("coupled_loss", ["auto", False])
def test_a_masked_term_that_appears_after_the_first_window(coupled_loss):
    eager = {"run_eagerly": True}
    goal = large(Growing, sgd, None, **eager)
    model = accumulating(
        "model", Growing, sgd, None, eager, steps=2, coupled_loss=coupled_loss
    )
    start = flat(goal)
    for each, size in ((goal, 8), (model, 4)):
        fit(each, tokens(8), size)
        each.is_grown = True
    fit(goal, tokens(8), 8)
    if coupled_loss:
        fit(model, tokens(8), 4)
        assert_exact(model, goal, start)
    else:
        with pytest.raises(ValueError, match="terms changed"):
            fit(model, tokens(8), 4)
