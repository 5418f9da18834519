"""A graph is probed block by block, by a trace where that is enough."""

import functools

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._engine.analysis import blocks, probe, probe_runs
from gradient_accumulator._engine.analysis.observation import PieceFailed
from gradient_accumulator._engine.analysis.pieces import Piece
from gradient_accumulator._engine.analysis.probe_by_trace import judge_by_trace
from gradient_accumulator._engine.analysis.verdicts import Traits
from gradient_accumulator._keras.likeness import likeness
from tests.shared.oracle import (
    BACKEND,
    compare,
    fit,
    flat,
    fresh,
    normal,
    only_on,
)
from tests.shared.trainers import framework

DATA = normal(24, 12, 3), normal(24, 2, seed=1)
OWN_DRAWS = only_on("tensorflow", "torch", because="jax has no generator of its own")


class Block(keras.Layer):
    def __init__(self, axis=-1, function=ops.tanh):
        super().__init__()
        self._axis, self.function, self.dense = axis, function, layers.Dense(3)

    def build(self, shape):
        self.dense.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return x + self.function(self.dense(x)) * ops.softmax(x, self._axis)


def graph_of(*makers):
    def build():
        x = inputs = keras.Input((12, 3))
        for make in makers:
            x = make()(x)
        return keras.Model(inputs, layers.Dense(2)(layers.Flatten()(x)))

    return build


@pytest.fixture
def probed(monkeypatch):
    """The classes of the blocks that are probed."""
    kinds = []

    def noting(piece, size):
        kinds.append(type(piece.network))
        return probe.probe(piece, size)

    monkeypatch.setattr(blocks, "probe", noting)
    return kinds


def test_blocks_that_are_alike_need_one_probe_and_no_numbers(probed, monkeypatch):
    monkeypatch.setattr(probe, "judge_by_numbers", None)
    compare(build=graph_of(*[Block] * 4), data=DATA)
    assert probed.count(Block) == 1


def test_a_block_that_differs_only_in_a_private_setting_has_its_own_probe():
    compare(build=graph_of(Block, Block, lambda: Block(0)), data=DATA, route="slice")


def test_what_makes_layers_alike():
    def built(*arguments, **attributes):
        block = Block(*arguments)
        block.build((None, 3))
        vars(block.dense).update(attributes)
        return block

    others = [built(1), built(-1, ops.relu), built(activation=ops.tanh)]
    others += [built(table={"mode": mode}) for mode in ("own", "batch")]
    others += [built(settings=object()), built(settings=object())]
    assert likeness(built()) == likeness(built())
    assert len(set(map(likeness, [built(), *others]))) == 1 + len(others)


def test_a_layer_that_refers_to_its_parent_has_a_likeness():
    def family():
        block = Block()
        vars(block.dense)["parent"] = block
        return block

    assert likeness(family()) == likeness(family())


def folded(x):
    rows = layers.Dense(3)(ops.reshape(x, (-1, 3)))
    return ops.reshape(rows, (-1, 12, 3))


def by_time(x):
    return ops.transpose(ops.cumsum(ops.transpose(x, (1, 0, 2)), 0), (1, 0, 2))


class Table(keras.Layer):
    def build(self, shape):
        self.table = self.add_weight((1, *shape[1:]))

    def call(self, _):
        return ops.tanh(self.table)


def by_longest(x):
    lengths = ops.count_nonzero(x > 0, (1, 2))
    return x / ops.cast(ops.max(lengths) + 1, "float32")


def by_signs(x):
    return x * ops.mean(ops.cast(x > -50, "float32"))


GRAPHS = {
    "a fold of the batch": (folded, "sum"),
    "time as the first axis": (by_time, "sum"),
    "a table that all samples share": (lambda x: x + 2 * Table()(x), "sum"),
    "a bare mean over positions": (lambda x: x - ops.mean(x, 1, True), "sum"),
    "a bare maximum over samples": (lambda x: x - ops.max(x, 0), "slice"),
    "a maximum of integers": (by_longest, "slice"),
    "a share of signs": (lambda x: Block(function=by_signs)(x), "slice"),
    "a stock layer along the batch": (
        lambda x: layers.Softmax(-3)(Block()(x)),
        "slice",
    ),
}


@pytest.mark.wide
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("name", GRAPHS)
def test_graphs(name, batch_size):
    function, route = GRAPHS[name]
    build = graph_of(lambda: layers.Dense(3), lambda: function)
    data = tuple(x[: 3 * batch_size] for x in DATA)
    rows = 12 * max(2, batch_size) if function is folded else None
    compare(build=build, data=data, batch_size=batch_size, route=route, rows=rows)


@pytest.mark.parametrize("where", ["inputs", "outputs"])
def test_a_graph_that_mixes_around_its_call(where):
    class Centring(keras.Model):
        def __call__(self, x, **options):
            if where == "inputs":
                return super().__call__(x - ops.max(x, 0), **options)
            outputs = super().__call__(x, **options)
            return outputs - ops.max(outputs, 0)

    def build():
        inner = graph_of(Block)()
        return Centring(inner.input, inner.output)

    compare(build=build, data=DATA, route="slice")


@only_on("tensorflow", because="only its graphs lose track of a size")
@pytest.mark.parametrize("mixes", [False, True])
def test_a_batch_whose_size_a_layer_hides(mixes):
    def unknown(x):
        is_kept = ops.isfinite(ops.nan_to_num(x[:, 0, 0]))
        return framework.boolean_mask(x, is_kept)

    hidden = functools.partial(layers.Lambda, unknown, lambda shape: shape)
    build = graph_of(hidden, lambda: Block(0 if mixes else -1))
    compare(build=build, data=DATA, route="slice" if mixes else "sum")


@only_on("tensorflow", because="only it has ragged tensors")
@pytest.mark.filterwarnings("error:.*probe failed")
def test_a_ragged_tensor_between_two_blocks():
    ragged = functools.partial(
        layers.Lambda, framework.RaggedTensor.from_tensor, lambda shape: shape
    )

    def dense(x):
        return ops.reshape(x.to_tensor(), (-1, 12, 3))

    build = graph_of(ragged, lambda: layers.Lambda(dense, lambda shape: shape))
    compare(build=build, data=DATA)


@pytest.mark.parametrize("switch", ["a weight", "the name"])
def test_blocks_that_differ_only_in_a_switch(switch):
    class ByWeight(Block):
        def __init__(self, is_on):
            super().__init__()
            start = keras.initializers.Constant(is_on)
            self.is_on = self.add_weight((), start, trainable=False)

        def call(self, x):
            return ops.where(self.is_on > 0, x - ops.max(x, 0), x)

    class ByName(Block):
        def __init__(self, is_on):
            super().__init__()
            self.name = "on" if is_on else "off"

        def call(self, x):
            return x - ops.max(x, 0) if self.name == "on" else x

    kind = ByWeight if switch == "a weight" else ByName
    compare(build=graph_of(lambda: kind(0), lambda: kind(1)), data=DATA, route="slice")


ALONG = {
    "cumsum": ops.cumsum,
    "flip": ops.flip,
    "sort": ops.sort,
    "softmax": ops.softmax,
    "roll": lambda x, axis: ops.roll(x, 1, axis),
    "mean": lambda x, axis: x - ops.mean(x, axis, True),
    "count": lambda x, axis: x / x.shape[axis],
    "first": lambda x, axis: x + ops.take(x, np.array([0]), axis),
    "swap": lambda x, axis: ops.swapaxes(x, axis, -1),
    "lower": lambda x, axis: ops.moveaxis(
        ops.tril(ops.moveaxis(x, axis, -1)), -1, axis
    ),
    "refold": lambda x, axis: ops.reshape(ops.swapaxes(x, axis, 1), x.shape),
}


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from([*ALONG]), st.integers(0, 2)), max_size=3),
    st.sampled_from([2, 4]),
)
def test_a_trace_clears_only_code_that_treats_each_sample_alone(steps, count):
    def function(x):
        for name, axis in steps:
            x = ALONG[name](x, axis)
        return x

    x = ops.convert_to_tensor(normal(6, 5, 7))
    try:
        verdict = judge_by_trace(
            Piece.of(None, None, [], function, x), [Spec.of(x)], count
        )
    except PieceFailed:
        verdict = None
    if isinstance(verdict, Traits):
        parts = [function(x[:1]), function(x[1:])]
        np.testing.assert_allclose(flat(parts), flat([function(x)]), 1e-5, 1e-6)
    if all(axis and name != "lower" for name, axis in steps):
        assert isinstance(verdict, Traits)


def test_wide_results_come_to_the_host_as_sketches():
    values = normal(2, 5, 2**15)
    values[0, 0, 0], values[1, 3, 7] = -np.inf, np.nan
    summary = probe_runs.summary_of(ops.convert_to_tensor(values))
    assert summary.shape == (2, 5)
    assert np.argwhere(np.isnan(summary)).tolist() == [[1, 3]]


@only_on("torch", because="only there is eager code traced")
@pytest.mark.filterwarnings("error:.*probe failed")
@pytest.mark.parametrize("where", ["a closure", "an attribute"])
def test_a_cache_of_masks_outlasts_a_trace(where):
    class Masking(Block):
        def call(self, x):
            masks = (
                in_closure.setdefault(id(self), {})
                if where == "a closure"
                else self.masks
            )
            if x.device not in masks:
                masks[x.device] = ops.tril(ops.ones((12, 12))) * self.scale
            return masks[x.device] @ x

    def make():
        layer = Masking()
        layer.masks, layer.scale = {}, layer.add_weight((), "ones", trainable=False)
        return layer

    in_closure = {}
    compare(build=graph_of(make), data=DATA)


def uniform(shape):
    if BACKEND == "torch":
        return framework.rand(shape, device=ops.zeros(()).device)
    return framework.random.uniform(shape)


def drop_path(x):
    """It keeps every sample, so that the run can be compared with the large batch."""
    return x * ops.floor(1 + uniform((ops.shape(x)[0], 1, 1)) / 2)


def shuffled(x):
    return ops.take(x, ops.argsort(uniform((ops.shape(x)[0],))), 0)


def picked(x):
    return drop_path(ops.take(x, ops.arange(ops.shape(x)[0]), 0))


@OWN_DRAWS
@pytest.mark.parametrize("function", [drop_path, picked])
@pytest.mark.parametrize("eagerly", [False, True])
def test_a_layer_that_draws_from_the_framework_is_summed(function, eagerly):
    build = graph_of(lambda: Block(function=function))
    compare(build=build, data=DATA, compiling={"run_eagerly": eagerly})


@pytest.mark.wide
@OWN_DRAWS
@pytest.mark.parametrize("cause", ["cache", "checked", "totals", "batch norm"])
def test_it_is_sliced_where_a_pass_would_be_repeated(cause, request):
    def rooted(y, y_pred):
        return ops.sqrt(ops.mean(ops.square(y - y_pred)))

    if cause == "totals":
        request.getfixturevalue("no_budget")
    options = {
        "cache": {"coupled_loss": True},
        "batch norm": {"normalization": "exact_batch"},
    }.get(cause, {"loss": rooted})
    norm = [layers.BatchNormalization] * (cause == "batch norm")
    build = graph_of(lambda: Block(function=drop_path), *norm)
    compare(build=build, data=DATA, route="slice", **options)


@OWN_DRAWS
@pytest.mark.parametrize("eagerly", [False, True])
def test_a_layer_that_pairs_samples_by_such_draws_is_not_summed(eagerly, capsys):
    network = fresh(graph_of(lambda: Block(function=shuffled)))
    model = ga.get_accumulator("model", network, steps=3)
    model.compile("sgd", "mse", run_eagerly=eagerly)
    fit(model, DATA, 4)
    assert "mixes samples" in capsys.readouterr().out


def test_an_einsum_in_a_layer_is_summed_one_sample_at_a_time():
    """torch puts an axis of size 1 elsewhere than a longer one."""

    class Query(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dense = layers.EinsumDense("btd,dhu->bthu", (None, 2, 3))

        def build(self, shape):
            self.dense.build(shape)

        def call(self, x):
            return self.dense(x)

    def build():
        return keras.Sequential([keras.Input((4, 5)), Query()])

    compare(build=build, data=(normal(6, 4, 5), normal(6, 4, 2, 3)), batch_size=1)
