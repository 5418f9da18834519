"""Exact batch norm, level by level: which graphs it reads, and what it costs."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

from tests.shared.levels import EAGER, HOST_ONLY, Counted, Twice, chain, dense
from tests.shared.models import SPARSE
from tests.shared.norms import EXACT_BATCH, gently, norm, stored
from tests.shared.oracle import (
    BACKEND,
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
    tokens,
)

pytestmark = pytest.mark.eager


def unet():
    """A skip over three levels, and a second output that is ready at the first."""
    inputs = keras.Input((4, 4, 1))
    fine = ops.tanh(norm()(layers.Conv2D(2, 3, padding="same")(inputs)))
    coarse = layers.Conv2D(3, 2, strides=2, activation="tanh")(fine)
    coarse = norm()(layers.Conv2D(2, 1, activation="tanh")(norm()(coarse)))
    joined = layers.Concatenate()([fine, layers.UpSampling2D()(coarse)])
    heads = {"early": fine, "late": joined}
    outputs = {
        k: layers.Conv2D(1, 1, activation="sigmoid")(x) for k, x in heads.items()
    }
    return keras.Model(inputs, outputs)


def unet_data():
    y = (normal(11, 4, 4, 1, seed=1) > 0).astype("float32")
    return normal(11, 4, 4, 1), {"early": y, "late": y}


class Backbone(keras.Model):
    """A subclass that builds a graph, as those of keras-hub do."""

    def __init__(self, **options):
        inputs = keras.Input((4,))
        super().__init__(inputs, norm()(dense()(norm()(inputs))), **options)


def nested():
    """One graph is called twice, and another in inference mode."""
    inputs, shared = keras.Input((5,)), Backbone()
    first = shared(dense()(inputs))
    x = shared(ops.tanh(first)) + first
    x = dense()(Backbone()(x, training=False)) + norm(trainable=False)(first)
    return keras.Model(inputs, layers.Dense(2)(x))


def attention():
    """Attention takes the mask off its input, which a later level then uses."""
    inputs = keras.Input((6,), dtype="int32")
    x = norm()(layers.Embedding(7, 4, mask_zero=True)(inputs))
    attended = layers.MultiHeadAttention(1, 2)(dense()(norm()(x)), x)
    x = norm()(layers.Add()([x, attended]))
    return keras.Model(inputs, layers.Dense(3, "softmax")(x))


def regularized():
    options = {"activity_regularizer": "l2", "kernel_regularizer": "l1"}
    return mlp(norm(), dense(**options), norm(), dense(**options), **options)


def ignored_head():
    inputs = keras.Input((5,))
    x = norm()(dense()(inputs))
    unused = dense()(norm()(dense()(norm()(dense()(x)))))
    return keras.Model(inputs, {"used": layers.Dense(2)(x), "unused": unused})


def decaying():
    return keras.optimizers.SGD(0.05, momentum=0.5, weight_decay=0.5)


def own_mean(y, y_pred):
    return ops.mean(ops.square(y - y_pred))


def own_root(y, y_pred):
    return ops.sqrt(own_mean(y, y_pred))


X, Y = regression(11)
# Keras 3.15 gives each layer of a graph its own `training`, whatever the call said.
OVERRIDES_TRAINING = keras.__version__.startswith("3.15.")
GRAPHS = {
    "skips and heads": (unet, unet_data(), {"early": "bce", "late": "dice"}, 3),
    "nested": (nested, (X, Y), "mse", 6 if OVERRIDES_TRAINING else 4),
    "masks": (attention, tokens(11), SPARSE, 3),
    "regularizers": (regularized, (X, Y), "mse", 2),
    "ignored head": (ignored_head, (X, {"used": Y}), {"used": "mse"}, 3),
    "checked loss": (lambda: chain(2), (X, Y), own_mean, 2),
    "loss found to couple": (regularized, (X, Y), own_root, 2),
}


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.slow
def test_graphs(graph, tmp_path, capsys):
    build, data, loss, depth = GRAPHS[graph]
    route = "cache" if graph in ("skips and heads", "loss found to couple") else "sum"
    compare("model", build, data, decaying, loss, 2, route=route, **stored(tmp_path))
    told = capsys.readouterr().out
    assert told.count(f"level by level, for a depth of {depth} ") == 1
    assert f"a file in {str(tmp_path)!r}" in told
    assert "sweeps" not in told


@HOST_ONLY
@settings(max_examples=6)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), min_size=2, max_size=6)
)
@pytest.mark.slow
def test_any_graph(recipe):
    def build():
        inputs, shared = keras.Input((5,)), norm()
        made = [norm()(dense()(inputs))]
        for kind, source in recipe:
            makers = (norm, dense, lambda: shared, Twice, Backbone)
            x = makers[kind]()(ops.tanh(made[source % len(made)]))
            made.append(x + made[-1])
        return keras.Model(inputs, layers.Dense(2)(made[-1]))

    data = regression(12)
    compare("model", build, data, gently, compiling=EAGER, rows=12, **stored("memory"))


@HOST_ONLY
@pytest.mark.parametrize("depth", [2, 5])
def test_a_layer_runs_twice_on_each_micro_batch_at_any_depth(depth, sizes):
    options = {"compiling": EAGER, "steps": 3, **EXACT_BATCH}
    model = accumulating("model", lambda: chain(depth, Counted), **options)
    fit(model, regression(12), 4)
    sizes.clear()
    fit(model, regression(12), 4)
    # The last level runs only once.
    assert sizes == [4] * (2 * depth - 1) * 3


def dropped(place):
    def drop():
        # On torch, a layer without a seed draws from torch's own generator.
        return Noted(0.5, seed=None if BACKEND == "torch" else 1)

    return mlp(norm(), *([Twice(drop())] if place == "hidden" else [drop(), norm()]))


class Noted(layers.Dropout):
    """Notes each mask while `masks` is a list, or repeats those of `given`."""

    masks = given = None

    def call(self, x, training=False):
        if Noted.given is not None:
            return x * Noted.given
        mask = super().call(ops.ones_like(x), training)
        if Noted.masks is not None:
            Noted.masks.append(flat([mask]).reshape(x.shape))
        return x * mask


@pytest.mark.wide
@pytest.mark.parametrize("place", ["graph", "hidden"])
def test_every_pass_draws_the_same_dropout(place, monkeypatch):
    data, options = regression(12), {"compiling": EAGER, "steps": 3, **EXACT_BATCH}
    model = accumulating("model", lambda: dropped(place), gently, **options)
    goal = large(lambda: dropped(place), gently, run_eagerly=True)
    start = goal.get_weights()
    for each in (model, goal):
        each.compile(keras.optimizers.SGD(0.05), "mse", **EAGER)
    fit(model, data, 4)
    model.set_weights(start)
    monkeypatch.setattr(Noted, "masks", [])
    fit(model, data, 4)
    masks = np.concatenate(Noted.masks[-3:]).astype("float32")
    assert not np.array_equal(masks[:4], masks[4:8])
    monkeypatch.setattr(Noted, "given", ops.convert_to_tensor(masks))
    fit(goal, data, 12)
    assert distance(model, goal, flat(start)) < 1e-5


@HOST_ONLY
@pytest.mark.parametrize("options", [EXACT_BATCH, {"coupled_loss": True}])
def test_a_dropout_that_is_switched_on_later_draws_as_one_that_always_was(options):
    def build():
        norms = layers.BatchNormalization(), layers.BatchNormalization()
        return mlp(norms[0], layers.Dropout(0.5, seed=1, name="dropout"), norms[1])

    late, goal = (
        accumulating("model", build, gently, compiling=EAGER, steps=3, **options)
        for _ in range(2)
    )
    start, state = goal.get_weights(), late.optimizer
    late.get_layer("dropout").rate = 0.0
    fit(late, regression(12), 4)
    late.set_weights(start)
    for variable in (state.iterations, *state.variables[2:]):
        variable.assign(ops.zeros_like(variable))
    late.get_layer("dropout").rate = 0.5
    for model in (late, goal):
        fit(model, regression(24), 4)
    assert distance(late, goal, flat(start)) < 1e-5


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.twice, self.last = dense(), Twice(), layers.Dense(2)

    def call(self, x, training=None):
        self.latest = self.twice(self.first(x))
        return self.last(self.latest)


def subclassed():
    model = Subclassed()
    model(X[:1])
    return model


class Remasking(layers.Layer):
    def compute_mask(self, x, mask=None):
        return ops.greater(x[:, 0], -0.5)

    def call(self, x):
        return x


def remasked():
    inputs = keras.Input((5,))
    x = norm()(dense()(inputs))
    # A mask that is hung on the layer's input reaches the other user of that too.
    marked = layers.Lambda(ops.tanh)(layers.Lambda(ops.tanh)(Remasking()(x)))
    return keras.Model(inputs, layers.Dense(2)(layers.Lambda(sum)([marked, x])))


class Tracking(layers.Layer):
    def __init__(self):
        super().__init__(name="tracking")
        self.tracker = keras.metrics.Mean(name="size")

    def call(self, x):
        self.tracker.update_state(ops.mean(ops.abs(x), 1))
        return x


class Keeping(layers.Layer):
    def call(self, x):
        self.latest = x * 1
        return self.latest


def counting_rows():
    inputs = keras.Input((5,))
    x = dense()(inputs)
    width = Width()(x)
    return keras.Model(inputs, layers.Dense(2)(Scaled()(norm()(x), by=width)))


class Width(layers.Layer):
    def compute_output_spec(self, x):
        return keras.KerasTensor((), "int32")

    def call(self, x):
        return int(x.shape[1])


class Scaled(layers.Layer):
    def compute_output_spec(self, x, by):
        return keras.KerasTensor(x.shape)

    def call(self, x, by):
        return x / float(by)


OBSTACLES = {
    "'keeping' keeps a tensor": lambda: mlp(norm(), Keeping(name="keeping"), norm()),
    "other than a dense tensor passes": counting_rows,
    "`Subclassed` keeps a tensor": subclassed,
    "changes the mask of its own input": remasked,
    "'tracking' moves some state": lambda: mlp(norm(), Tracking(), norm()),
}


@HOST_ONLY
@pytest.mark.parametrize("reason", OBSTACLES)
@pytest.mark.filterwarnings("ignore:Layer .* mask")
@pytest.mark.slow
def test_what_cannot_be_read_is_swept_and_told(reason, capsys):
    options = {"coupled_loss": False, "compiling": EAGER, **EXACT_BATCH}
    compare("model", OBSTACLES[reason], regression(12), gently, **options)
    told = capsys.readouterr().out
    assert "sweeps over each window" in told
    assert reason in told


@HOST_ONLY
@pytest.mark.parametrize("calls", [1, 3])
def test_a_layer_that_changes_its_calls_of_batch_norm_is_refused(calls):
    class Fickle(layers.Layer):
        calls = 2

        def __init__(self):
            super().__init__()
            self.norm = norm()

        def call(self, x):
            for _ in range(Fickle.calls):
                x = self.norm(x)
            return x

    options = {"compiling": EAGER, "steps": 3, **EXACT_BATCH}
    model = accumulating("model", lambda: mlp(Fickle()), **options)
    fit(model, regression(12), 4)
    Fickle.calls, before = calls, flat(model)
    with pytest.raises(ValueError, match="changed from one micro-batch to the next"):
        fit(model, regression(12), 4)
    np.testing.assert_array_equal(flat(model), before)


@pytest.mark.parametrize("name", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.slow
def test_mixed_precision_is_as_near_as_the_large_batchs_own(name, policy, tmp_path):
    data = regression(24)
    goal = large(lambda: chain(3), gently)
    start = flat(goal)
    fit(goal, data, 12)
    policy(name)
    scaled = keras.optimizers.LossScaleOptimizer

    def optimizer():
        return scaled(gently(), 128.0) if name == "mixed_float16" else gently()

    rounded = large(lambda: chain(3), optimizer)
    model = accumulating(
        "model", lambda: chain(3), optimizer, steps=3, **stored(tmp_path)
    )
    fit(rounded, data, 12)
    fit(model, data, 4)
    assert distance(model, goal, start) < 3 * distance(rounded, goal, start) < 0.3


@only_on("tensorflow", because="the other backends need a setting or lose float64")
@pytest.mark.slow
def test_a_deep_network_in_float64(policy):
    policy("float64")
    data = tuple(x.astype("float64") for x in regression(12))
    # So deep a network takes two micro-batches as one.
    options = {"compiling": EAGER, "limit": 1e-9, "rows": 8, **EXACT_BATCH}
    loss = keras.losses.MeanSquaredError(dtype="float64")
    compare("model", lambda: chain(12), data, gently, loss, **options)


@only_on("tensorflow", because="only there does a cross-entropy look for the sigmoid")
@pytest.mark.slow
def test_an_early_output_keeps_its_logits():
    import tensorflow as tf

    def build():
        inputs = keras.Input((5,))
        early = layers.Lambda(lambda x: tf.sigmoid(30 * x))(layers.Dense(2)(inputs))
        return keras.Model(inputs, [early, layers.Dense(2)(norm()(dense()(inputs)))])

    def optimizer():
        return keras.optimizers.SGD(1e-3)

    data, losses = (X, ((Y > 0).astype("float32"), Y)), ["bce", "mse"]
    goal = large(build, optimizer, losses, run_eagerly=False)
    model = accumulating("model", build, optimizer, losses, steps=3, **EXACT_BATCH)
    start = flat(goal)
    fit(goal, data, 12)
    fit(model, data, 4)
    assert distance(model, goal, start) < 1e-5


@only_on("torch", because="elsewhere, a tensor can't be written to")
def test_a_layer_that_writes_to_its_input():
    class AddTo(layers.Layer):
        def call(self, inputs):
            skip, x = inputs
            skip += x
            return skip

    def build():
        inputs = keras.Input((5,))
        skip = layers.Dense(4)(inputs)
        x = norm()(dense()(norm()(dense()(inputs))))
        return keras.Model(inputs, layers.Dense(2)(norm()(AddTo()([skip, x]))))

    compare("model", build, regression(12), gently, **stored("memory"))
