"""Exact batch norm goes level by level through a layer's own code."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

from tests.shared.levels import (
    EAGER,
    HOST_ONLY,
    Code,
    Counted,
    Twice,
    chain,
    decaying,
    dense,
    residual,
)
from tests.shared.models import SPARSE
from tests.shared.norms import EXACT_BATCH, gently, norm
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
from tests.shared.trainers import framework

pytestmark = [pytest.mark.eager, pytest.mark.filterwarnings("ignore:Layer .* mask")]

X, Y = regression(11)


class Subclassed(keras.Model):
    def __init__(self, code, x=X, **parts):
        super().__init__()
        self.code = code
        for attribute, part in parts.items():
            setattr(self, attribute, part)
        self(keras.tree.map_structure(lambda array: array[:2], x))

    def call(self, x, training=None):
        return self.code(self, x)


def nested():
    def code(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + 0.5 * block(x)
        return self.last(x)

    blocks = [residual(residual), residual(lambda: mlp_of(norm(), dense()))]
    return Subclassed(code, first=dense(), blocks=blocks, last=layers.Dense(2))


def mlp_of(*parts):
    return keras.Sequential([keras.Input((4,)), *parts])


def reshaping():
    """The batch's size is in the glue, and the last micro-batch is short."""

    def code(self, x):
        rows = ops.reshape(self.first(x), (ops.shape(x)[0] * 2, 2))
        return self.second(ops.reshape(ops.tanh(self.norm(rows)), (ops.shape(x)[0], 4)))

    return mlp(Code(code, first=dense(), norm=norm(), second=norm()))


class Gated(layers.Layer):
    """Its glue has weights, one of them unused, and it adds losses."""

    def __init__(self):
        super().__init__(activity_regularizer="l2")
        self.first, self.second = norm(), norm()
        self.gate, self.unused = (self.add_weight((4,), "ones") for _ in range(2))

    def call(self, x):
        x = ops.tanh(self.first(x) * ops.sigmoid(self.gate))
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return self.second(x * self.gate)


def several():
    """It takes a dict, and returns one. Its block returns a None too."""

    def block(self, pair):
        return self.norm(pair[0]) * pair[1], None, pair[0]

    def code(self, x):
        a, nothing, b = self.block([self.left(x["a"]), self.right(x["b"])])
        assert nothing is None
        return {"early": self.head(b), "late": self.head(self.norm(ops.tanh(a)))}

    parts = {"left": dense(), "right": dense(), "norm": norm(), "head": layers.Dense(2)}
    return Subclassed(code, {"a": X, "b": X}, block=Code(block, norm=norm()), **parts)


def masked():
    def code(self, x):
        x = self.norm(self.embedding(x))
        return self.head(self.block(self.recurrent(x)))

    return Subclassed(
        code,
        tokens(11)[0],
        embedding=layers.Embedding(7, 4, mask_zero=True),
        norm=norm(),
        recurrent=layers.GRU(4, return_sequences=True),
        block=Code(lambda self, x: ops.tanh(self.norm(x)), norm=norm()),
        head=layers.Dense(3, "softmax"),
    )


def frames():
    each = [layers.TimeDistributed(x) for x in (mlp_of(norm(), dense()), norm())]
    pooled = layers.GlobalAveragePooling1D()
    return keras.Sequential([keras.Input((3, 4)), *each, pooled, layers.Dense(2)])


class Activated(layers.BatchNormalization):
    def call(self, inputs, training=None):
        return ops.tanh(super().call(2 * inputs, training=training))


def native():
    """The framework's own operations, and a sum in place."""
    tanh = {"jax": "numpy", "tensorflow": "nn"}.get(BACKEND)
    tanh = (getattr(framework, tanh) if tanh else framework).tanh

    def code(self, x):
        hidden = self.first(x) * 1
        branch = self.second(self.inner(tanh(hidden)))
        branch += x
        return tanh(branch)

    return mlp(Code(code, first=norm(), inner=layers.Dense(4), second=norm()))


def partly_frozen():
    def code(self, x):
        x = self.base(x, training=False)
        return self.last(self.block(x, training=True))

    base = Code(lambda self, x: self.norm(self.dense(x)), norm=norm(), dense=dense())
    return Subclassed(code, base=base, block=Twice(), last=layers.Dense(2))


PAIRS = {"a": X, "b": normal(11, 5, seed=3)}, {"early": Y, "late": Y}
NETWORKS = {
    "nested": (nested, (X, Y), "mse", 7),
    "reshaping": (reshaping, (X, Y), "mse", 2),
    "weights and losses": (lambda: mlp(Gated()), (X, Y), "mse", 2),
    "structures": (several, PAIRS, {"early": "mse", "late": "mae"}, 2),
    "masks": (masked, tokens(11), SPARSE, 2),
    "frames": (frames, (normal(11, 3, 4), Y), "mse", 2),
    "subclass": (lambda: mlp(Activated(), dense(), Activated()), (X, Y), "mse", 2),
    "native": (native, (X, Y), "mse", 2),
    "partly frozen": (partly_frozen, (X, Y), "mse", 2),
}


@pytest.mark.parametrize(
    "name",
    [
        x if x == "reshaping" else pytest.param(x, marks=pytest.mark.slow)
        for x in sorted(NETWORKS, key="reshaping".__ne__)
    ],
)
def test_networks(name, capsys):
    build, data, loss, depth = NETWORKS[name]
    # A layer that adds a loss would otherwise have the step sliced.
    options = {"coupled_loss": False} if name == "weights and losses" else {}
    compare("model", build, data, decaying, loss, 2, rows=6, **options)
    told = capsys.readouterr().out
    assert told.count(f"level by level, for a depth of {depth} ") == 1
    assert "sweeps" not in told


@HOST_ONLY
@settings(max_examples=8)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), min_size=2, max_size=6)
)
@pytest.mark.slow
def test_any_code(recipe):
    def code(self, x):
        made = [self.first(self.stem(x))]
        for part, (_, source) in zip(self.parts, recipe, strict=True):
            made.append(part(ops.tanh(made[source % len(made)])) + made[-1])
        return self.last(made[-1])

    def build():
        shared = norm()
        makers = norm, lambda: layers.Dense(4), lambda: shared, residual, Activated
        parts = [makers[kind]() for kind, _ in recipe]
        ends = {"stem": dense(), "first": norm(), "last": layers.Dense(2)}
        return Subclassed(code, parts=parts, **ends)

    data = regression(12)
    compare("model", build, data, gently, compiling=EAGER, rows=12)


@HOST_ONLY
@pytest.mark.parametrize("depth", [1, 4])
def test_an_inner_layer_runs_twice_on_each_micro_batch_at_any_depth(depth, sizes):
    def code(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)

    def build():
        blocks = [residual(Counted) for _ in range(depth)]
        return Subclassed(code, first=dense(), blocks=blocks, last=layers.Dense(2))

    model = accumulating("model", build, compiling=EAGER, steps=3)
    fit(model, regression(12), 4)
    sizes.clear()
    fit(model, regression(12), 4)
    assert sizes == [4] * 2 * depth * 3


@pytest.mark.parametrize("source", ["keras", "torch"])
def test_glue_draws_once_for_all_its_uses_and_passes(source):
    """The two uses cancel if they agree, which leaves the weights of no noise."""
    if source == "torch" and BACKEND != "torch":
        pytest.skip("only torch's own draws can be repeated")

    def code(self, x):
        x = self.first(x)
        if not self.is_noisy:
            return self.second(self.same(x) * 2)
        if source == "torch":
            factor = 1 + framework.rand_like(x)
        else:
            factor = keras.random.uniform(ops.shape(x), 1, 2, seed=self.seeds)
        # The quotient is taken a level later, and going backward in another pass.
        return self.second(self.same(x * factor) / factor + x + 0 * self.third(x))

    def build(is_noisy=True):
        parts = {"first": norm(), "second": norm(), "same": layers.Identity()}
        parts |= {"seeds": keras.random.SeedGenerator(1), "is_noisy": True}
        block = Code(code, third=norm(center=False, scale=False), **parts)
        model = mlp(block)
        block.is_noisy = is_noisy
        return model

    model = accumulating("model", build, gently, steps=3)
    goal = large(lambda: build(False), gently)
    start = flat(goal.trainable_weights)
    fit(model, regression(24), 4)
    fit(goal, regression(24), 12)
    assert distance(model.trainable_weights, goal.trainable_weights, start) < 1e-5
    if source == "keras":
        assert flat([model.layers[1].seeds.state])[1] >= 6


@HOST_ONLY
@pytest.mark.parametrize("change", ["number", "wiring"])
@pytest.mark.slow
def test_eager_code_may_change_between_windows(change):
    knobs = {}

    def code(self, x):
        hidden = self.inner(self.first(x) * knobs["factor"])
        return self.second(hidden + x if knobs["skips"] else hidden)

    def build():
        knobs.update(factor=1.0, skips=False)
        return mlp(Code(code, first=norm(), inner=dense(), second=norm()))

    def turn(epoch, _):
        new = {"factor": 3.0} if change == "number" else {"skips": True}
        knobs.update({"factor": 1.0, "skips": False} | (new if epoch else {}))

    def fitting():
        return {"callbacks": [keras.callbacks.LambdaCallback(on_epoch_begin=turn)]}

    options = {"compiling": EAGER, "fitting": fitting}
    compare("model", build, regression(12), gently, **options)


@pytest.mark.parametrize("reads_length", [False, True])
@pytest.mark.slow
def test_windows_of_other_lengths(reads_length, capsys):
    runs = []

    def code(self, x):
        runs.append(x.shape[1])
        scaled = self.first(self.inner(x)) / (x.shape[1] if reads_length else 2)
        return self.last(ops.sum(self.second(ops.tanh(scaled) + 1), 1))

    def build():
        parts = {"first": norm(), "second": norm(), "last": layers.Dense(2)}
        return Subclassed(code, normal(2, 3, 5), inner=dense(), **parts)

    options = {"micro_batch_size": 2, "compiling": {"run_eagerly": False}}
    model = accumulating("model", build, gently, **options)
    goal = large(build, gently)
    start, lengths = flat(goal), (3, 5, 3, 2, 4, 6)
    for each in (goal, model):
        runs.clear()
        for length in lengths:
            each.train_on_batch(normal(6, length, 5), Y[:6])
    # On TensorFlow, one trace serves for all later lengths if the code allows that.
    assert (6 in runs) == (reads_length or BACKEND != "tensorflow")
    assert distance(model, goal, start) < 1e-5
    assert "sweeps" not in capsys.readouterr().out


class Branching(layers.Layer):
    """Its glue has a gradient of its own, which no trace keeps."""

    def __init__(self, name):
        super().__init__(name=name)
        self.first, self.second = norm(), norm()

    def call(self, x):
        @ops.custom_gradient
        def halved(x):
            def gradient(*args, upstream=None):
                return 0.5 * (args[0] if upstream is None else upstream)

            return x * 1, gradient

        return self.second(ops.tanh(halved(self.first(x))))


@pytest.mark.slow
def test_only_a_layer_that_cannot_be_traced_is_swept(capsys):
    def build():
        return mlp(residual(lambda: Branching("inner")), dense(), norm())

    options = {"coupled_loss": False}
    compare("model", build, (X, Y), gently, batch_size=2, **options)
    told = capsys.readouterr().out
    assert "level by level, for a depth of 5 " in told
    assert "hidden in 'inner', so that part alone takes up to 6 sweeps" in told
    assert "'inner' has a custom gradient" in told


@HOST_ONLY
@pytest.mark.slow
def test_a_deep_layer_that_cannot_be_traced_is_swept_only_if_asked():
    def code(self, x):
        self.calls += 1
        for part in self.parts:
            x = part(x)
        return x

    def build():
        parts = [norm(epsilon=0.5, center=False) for _ in range(12)]
        return mlp(Code(code, "counting", calls=0, parts=parts))

    options = {"compiling": EAGER, "coupled_loss": False}
    model = accumulating("model", build, steps=2, **options)
    before = flat(model)
    with pytest.raises(ValueError, match="'counting' changes one of its attributes"):
        fit(model, regression(8), 4)
    np.testing.assert_array_equal(flat(model), before)
    compare("model", build, regression(8), gently, steps=2, **options, **EXACT_BATCH)


@only_on("tensorflow", "jax", because="torch has replicas only in other processes")
@pytest.mark.slow
def test_replicas_with_shares_of_different_sizes(two_devices):
    compare(
        "model",
        reshaping,
        regression(18 if BACKEND == "jax" else 17),
        gently,
        scope=two_devices,
    )


@pytest.mark.slow
def test_mixed_precision_is_that_of_the_same_graph(policy):
    def code(self, x):
        for layer in self.parts:
            x = layer(x)
        return x

    policy("mixed_bfloat16")
    graph = accumulating("model", lambda: chain(2), gently, steps=3)
    build = lambda: Subclassed(code, parts=chain(2).layers)  # noqa: E731
    model = accumulating("model", build, gently, steps=3)
    start = flat(model)
    np.testing.assert_array_equal(start, flat(graph))
    for each in (model, graph):
        fit(each, regression(24), 4)
    assert distance(model, graph, start) < 1e-2
