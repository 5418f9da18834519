"""Losses over the whole window's outputs."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import gradient_accumulator as ga
from tests.shared.models import (
    Penalty,
    contrastive,
    labelled,
    segmenter,
    towers,
)
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    compare,
    fit,
    mlp,
    normal,
    only_on,
    regression,
    sgd,
    tagger,
    tokens,
)

pytestmark = pytest.mark.eager


@pytest.mark.parametrize(
    "loss", ["dice", losses.Tversky(0.3, 0.7), losses.Dice(axis=(-2,)), losses.dice]
)
def test_auto_covers_keras_losses_that_couple(loss):
    data = labelled()
    compiling = {"metrics": ["mae", losses.dice]}
    compare(
        build=segmenter,
        data=data,
        loss=loss,
        compiling=compiling,
        fitting=lambda: {"validation_data": data},
        route="cache",
    )


def test_circle():
    data = normal(24, 5), np.arange(24, dtype="int32") % 3

    def build():
        return keras.Sequential(
            [keras.Input((5,)), layers.Dense(4), layers.UnitNormalization()]
        )

    compare(build=build, data=data, loss=losses.Circle(gamma=2.0), route="cache")


@pytest.mark.parametrize("mode", [{}, {"run_eagerly": True}])
def test_a_contrastive_loss_on_two_towers(mode):
    data = regression(22), np.zeros(22, "float32")
    compare(
        build=towers,
        data=data,
        loss=contrastive,
        compiling=mode,
        batch_size=12,
        micro_batch_size=5,
        coupled_loss=True,
        route="cache",
    )


class LearntTemperature(keras.Model):
    def __init__(self):
        super().__init__()
        self.towers = towers()
        self.temperature = self.add_weight((), "ones", regularizer="l2")
        self.offset = self.add_weight((), "ones")
        self.build(None)

    def call(self, x):
        return {"pairs": self.towers(x), "scale": ops.exp(self.offset - 1)}

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        loss = contrastive(y, y_pred["pairs"] * y_pred["scale"], self.temperature)
        return loss * ops.mean(ops.abs(x[0])) + sum(self.losses)


def test_weights_in_the_loss_itself_and_scalar_outputs():
    compare(
        build=LearntTemperature,
        data=(regression(22),),
        loss=None,
        coupled_loss=True,
        route="cache",
    )


def mixed():
    inputs = keras.Input((6,), dtype="int32")
    hidden = layers.Embedding(7, 4, mask_zero=True, embeddings_regularizer="l2")(inputs)
    hidden = Penalty(ops.sum)(layers.Dense(4, activity_regularizer="l2")(hidden))
    # Saturated, where cross-entropy on probabilities would differ from that on logits.
    sure = layers.Dense(
        1, "sigmoid", bias_initializer=keras.initializers.Constant(18), name="sure"
    )
    return keras.Model(
        inputs,
        [sure(hidden), layers.Dense(6, "sigmoid", name="region")(ops.mean(hidden, 1))],
    )


@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_coupled_and_ordinary_outputs_with_masks_and_added_losses():
    x, y = tokens(22)
    data = x, [(y[..., None] > 1).astype("float32"), (y > 0).astype("float32")]
    compiling = {"loss_weights": [0.1, 1.0]}
    compare(
        build=mixed,
        data=data,
        loss=["binary_crossentropy", "dice"],
        compiling=compiling,
        route="totals",
    )


class Parts(layers.Layer):
    """Gives a large batch the masks that its micro-batches of 4 would draw in turn."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def compute_output_shape(self, shape):
        return shape

    def build(self, shape):
        self.layer.build(shape)

    def call(self, x, training=None):
        starts = range(0, x.shape[0], 4)
        return ops.concatenate(
            [self.layer(x[i : i + 4], training=training) for i in starts]
        )


@pytest.mark.parametrize("normalization", [None, "exact_batch"])
@pytest.mark.slow
def test_every_sweep_sees_the_same_dropout(normalization):
    def build(wrap=lambda layer: layer):
        norm = [layers.BatchNormalization()] if normalization else []
        dropouts = [wrap(layers.Dropout(0.4, seed=seed)) for seed in (1, 2)]
        return segmenter(dropouts[0], *norm, dropouts[1])

    compare(
        build=build,
        reference=lambda: build(Parts),
        data=labelled(24),
        loss="dice",
        normalization=normalization,
        route="cache",
    )


@only_on(
    "tensorflow", because="jax has no hidden random state, and torch's is replayed"
)
def test_randomness_that_cannot_be_replayed_is_sliced_or_refused():
    framework = pytest.importorskip(BACKEND)
    noise = framework.random.uniform

    def build():
        return segmenter(layers.Lambda(lambda x: x * ops.array(noise((4,))), (4,)))

    model = accumulating("model", build, loss="dice", steps=3)
    assert ga.verify(model, *labelled()).route.startswith("slice, as a layer draws")

    def with_norm():
        return segmenter(*build().layers[1:2], layers.BatchNormalization())

    options = {"normalization": "exact_batch", "coupled_loss": False}
    model = accumulating("model", with_norm, steps=3, **options)
    with pytest.raises(ValueError, match="SeedGenerator"):
        fit(model, labelled(), 4)
    model = accumulating("model", with_norm, steps=3, coupled_loss=False)
    with pytest.raises(ValueError, match=r"SeedGenerator.*frozen"):
        fit(model, labelled(), 4)


@pytest.mark.usefixtures("no_budget")
@pytest.mark.slow
def test_a_masked_keras_loss_inside_a_layer_beside_a_coupled_loss():
    class Reconstruction(layers.Layer):
        def __init__(self):
            super().__init__()
            self.supports_masking = True

        def call(self, x):
            self.add_loss(losses.MeanSquaredError()(ops.ones_like(x), x))
            return x

    class Unmask(layers.Layer):
        def call(self, x):
            return x

        def compute_mask(self, inputs, mask):
            return None

    x, y = tokens()
    data = x, keras.utils.to_categorical(y, 3).astype("float32")
    compare(
        build=lambda: tagger(Reconstruction(), Unmask()),
        data=data,
        loss="dice",
        route="totals",
    )


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    "options",
    [{"coupled_loss": True, "route": "cache"}, {"normalization": "exact_batch"}],
)
def test_a_head_that_the_loss_ignores_is_not_decayed(options):
    def head(x):
        for _ in range(2 * ("normalization" in options)):
            x = layers.BatchNormalization()(layers.Dense(3, "tanh")(x))
        return layers.Dense(2)(x)

    def build():
        inputs = keras.Input((5,))
        return keras.Model(inputs, [head(inputs), head(inputs)])

    x, y = regression(24)
    case = {"data": (x, (y, y)), "loss": ["mse", None], **options}
    compare(build=build, optimizer=lambda: sgd(weight_decay=0.5), **case)


class ReadsLosses(keras.Model):
    """On jax, Keras's `compute_loss` sees only the model's list, as it was."""

    def __init__(self):
        super().__init__()
        self.net, self.penalty = mlp(), Penalty(ops.sum)
        self(normal(1, 5))

    def call(self, x):
        return self.penalty(self.net(x))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        own = sum(self.penalty.losses)
        return ops.mean(ops.square(self.penalty(y_pred) - y)) + own + sum(self.losses)


def test_compute_loss_finds_added_losses_where_the_large_batch_does():
    compare(
        build=ReadsLosses,
        data=regression(22),
        loss=None,
        coupled_loss=True,
        route="slice",
    )


class WithExtras(keras.Model):
    """Also outputs an integer, and calls a layer that is no part of the model."""

    def __init__(self):
        super().__init__()
        self.net, outsider = segmenter(), Penalty(ops.sum)
        self.outside = lambda x: outsider(x)
        self(normal(1, 5))

    def call(self, x):
        return self.outside(self.net(x)), ops.convert_to_tensor(2)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        factor = ops.cast(y_pred[1], "float32")
        return factor * losses.dice(y, y_pred[0]) + sum(self.losses)


def test_an_integer_output_and_a_loss_that_the_model_does_not_hold():
    compare(
        build=WithExtras, data=labelled(), loss=None, coupled_loss=True, route="slice"
    )


class Noting(layers.Layer):
    """Hands its inputs to a function."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def call(self, x):
        self.note(x)
        return x


def spread(y, y_pred):
    return ops.mean(ops.square(y - y_pred[:, :2])) + ops.var(y_pred)


@only_on("torch", because="A compiled step would need a third copy of the network.")
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(
    ("steps", "width", "passes"), [(1, 2, 1), (4, 2, 7), (4, 2**15, 8)], ids=str
)
def test_the_last_micro_batch_runs_once_if_the_loss_is_small(
    steps, width, passes, seed
):
    runs = []

    def build():
        noting = Noting(lambda x: runs.append(keras.ops.convert_to_numpy(x)))
        return keras.Sequential(
            [mlp(layers.Dropout(0.5, seed=seed), noting), layers.Dense(width)]
        )

    model = accumulating("model", build, loss=spread, steps=steps, coupled_loss=True)
    data = regression(4 * steps)
    fit(model, data, 4)
    masks = []
    for _ in range(2):
        runs.clear()
        fit(model, data, 4)
        assert len(runs) == passes
        for first, second in zip(runs, runs[steps:], strict=False):
            np.testing.assert_array_equal(first, second)
        masks += [tuple((x == 0).flatten().tolist()) for x in runs[:steps]]
    assert len(set(masks)) == len(masks)
