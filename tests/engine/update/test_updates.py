"""The optimizer sees ordinary updates, under both strategies."""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import gradient_accumulator as ga
from tests.shared.oracle import (
    BACKEND,
    BOTH,
    STRATEGIES,
    accumulating,
    adam,
    assert_exact,
    compare,
    fit,
    flat,
    large,
    mlp,
    normed,
    only_on,
    regression,
    sgd,
    tagger,
    tokens,
)

STOCK = [
    cls
    for name, cls in sorted(vars(optimizers).items())
    if isinstance(cls, type) and issubclass(cls, optimizers.Optimizer)
    if not name.endswith("Optimizer")
]


@pytest.mark.parametrize("cls", STOCK)
@pytest.mark.slow
def test_every_stock_optimizer_with_weight_decay(cls):
    rate = {"Adadelta": 20.0, "Adafactor": 0.1}.get(cls.__name__, 0.05)
    compare(BOTH, data=regression(24), optimizer=lambda: cls(rate, weight_decay=0.01))


@STRATEGIES
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.3, 8)),
        lambda: sgd(use_ema=True, ema_momentum=0.7),
        lambda: sgd(use_ema=True, ema_momentum=0.7, ema_overwrite_frequency=3),
        lambda: sgd(global_clipnorm=0.1),
    ],
    ids=["schedule", "ema", "ema overwrite", "clipping"],
)
def test_per_update_features(strategy, optimizer):
    assert int(compare(strategy, optimizer=optimizer).optimizer.iterations) == 8


def test_constraints_apply_once_per_update():
    compare(
        BOTH,
        lambda: mlp(kernel_constraint=keras.constraints.MinMaxNorm(0, 0.5, 0.3)),
    )


@STRATEGIES
@pytest.mark.parametrize(
    "mode", [{"run_eagerly": True}, {"jit_compile": False}, {"jit_compile": True}]
)
def test_eager_graph_and_xla(strategy, mode):
    if BACKEND == "torch" and mode.get("jit_compile"):
        pytest.skip("on torch, jit_compile is torch.compile, which takes minutes")
    loss = "sparse_categorical_crossentropy"

    def build():
        return tagger(mask_zero=strategy == "model")

    compare(strategy, build, tokens(), adam, loss, compiling=mode)


@STRATEGIES
def test_less_data_than_a_window_makes_one_update(strategy):
    model = accumulating(strategy, steps=4)
    goal = large()
    start = flat(goal)
    fit(model, regression(8), 4)
    fit(goal, regression(8), 16)
    assert_exact(model, goal, start)


@pytest.mark.slow
def test_one_step_is_the_unwrapped_run():
    def dropout():
        return normed(layers.Dropout(0.3, seed=1))

    compare(BOTH, dropout, regression(22), batch_size=8, steps=1)


@STRATEGIES
def test_opposite_micro_gradients_are_not_clipped(strategy):
    x, y = np.ones((2, 1), "float32"), np.array([[100.0], [-100.1]], "float32")

    def build():
        return keras.Sequential(
            [keras.Input((1,)), layers.Dense(1, None, False, "zeros")]
        )

    for options in (
        {"clipper": "global_norm"},
        {"optimizer": lambda: sgd(clipnorm=1.0)},
    ):
        model = accumulating(strategy, build, steps=2, **options)
        fit(model, (x, y), 1)
        np.testing.assert_allclose(flat(model), [-0.02], rtol=1e-3)


class WithSpare(keras.Model):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.spare = self.add_weight((2,), "ones", name="spare")
        self.build(None)

    def call(self, x):
        return self.net(x)


@STRATEGIES
@only_on("tensorflow", "torch", because="jax gives zeros, never a missing gradient")
def test_variable_without_gradient_is_named_and_not_decayed(strategy):
    model = accumulating(strategy, WithSpare, lambda: sgd(weight_decay=0.5), steps=3)
    with pytest.warns(UserWarning, match="Gradients do not exist.*spare"):
        fit(model, regression(), 4)
    assert flat([model.spare]).tolist() == [1, 1]
    compare(strategy, WithSpare, optimizer=lambda: sgd(weight_decay=0.5))


@STRATEGIES
def test_excluding_from_weight_decay(strategy):
    goal = large(optimizer=lambda: sgd(weight_decay=0.5))
    model = accumulating(strategy, optimizer=lambda: sgd(weight_decay=0.5), steps=3)
    start = flat(goal)
    for one, size in ((goal, 12), (model, 4)):
        one.optimizer.exclude_from_weight_decay(var_names=["kernel"])
        fit(one, regression(), size)
    assert_exact(model, goal, start)


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(7, 4)
        self.recurrent = layers.GRU(4, return_sequences=True)
        self(tokens()[0])

    def call(self, x):
        hidden = self.recurrent(self.embedding(x))
        return keras.ops.softmax(
            hidden @ keras.ops.transpose(self.embedding.embeddings)
        )


@pytest.mark.slow
def test_repeated_ids_an_rnn_and_tied_weights():
    compare(BOTH, Tied, tokens(), adam, "sparse_categorical_crossentropy")


class Peak(layers.Layer):
    """Like a float8 scale: its gradient is its next value."""

    def build(self, shape):
        self.peak = self.add_weight((), "zeros", overwrite_with_gradient=True)

    def call(self, x):
        @keras.ops.custom_gradient
        def record(x, peak):
            def gradient(*args, upstream=None):
                return args[0] if upstream is None else upstream, keras.ops.max(x)

            return x * 1, gradient

        return record(x, keras.ops.convert_to_tensor(self.peak))


@pytest.mark.slow
def test_overwritten_variables_are_not_averaged():
    compare(
        BOTH,
        lambda: mlp(Peak()),
        clipper=ga.get_clipper("norm", limit=1e6),
        route="slice",
    )
