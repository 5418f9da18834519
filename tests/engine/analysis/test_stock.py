"""What is taken on trust of Keras's own parts holds for each, at each rank and axis."""

import contextlib
import inspect
import itertools
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._keras import call_with, graph
from tests.shared.oracle import (
    accumulating,
    compare,
    fit,
    flat,
    mlp,
    normal,
    regression,
    watching,
)

pytestmark = pytest.mark.eager
# Every axis is as long as the batch, so that no wrong one fails by its size alone.
SIZE = 4
RANKS = range(1, 6)
REQUIRED = {
    **dict.fromkeys(("units", "filters", "num_heads", "key_dim", "head_dim", "n"), 2),
    **dict.fromkeys(("num_query_heads", "num_key_value_heads", "output_dim"), 2),
    **dict.fromkeys(("kernel_size", "pool_size", "output_size", "groups"), 2),
    **dict.fromkeys(("rate", "stddev", "factor", "scale", "precision", "recall"), 0.5),
    **dict.fromkeys(("specificity", "sensitivity"), 0.5),
    **dict.fromkeys(("input_dim", "num_classes", "height", "width"), SIZE),
    "activation": "softmax",
    "target_shape": (-1,),
    "target_class_ids": [0],
    "dims": (2, 1),
}
NESTED = {"layer": lambda: layers.GRU(2), "cell": lambda: layers.GRUCell(2)}


def classes(module, base):
    members = {x for _, x in inspect.getmembers(module, inspect.isclass)}
    return sorted((x for x in members if issubclass(x, base)), key=lambda x: x.__name__)


def instances(cls, rank):
    """One for its defaults, and one for each axis that an argument can name."""
    parameters = inspect.signature(cls.__init__).parameters
    names = [x for x in parameters if x.endswith(("axis", "axes"))]
    choices = itertools.product(names, [*range(-rank, rank), None])
    for option in [{}, *({name: axis} for name, axis in choices)]:
        needed = [x for x, p in parameters.items() if p.default is p.empty]
        arguments = {x: REQUIRED[x] for x in [*needed, "groups"] if x in REQUIRED}
        arguments = {x: value for x, value in arguments.items() if x in parameters}
        arguments |= {x: NESTED[x]() for x in needed if x in NESTED}
        with contextlib.suppress(Exception):
            made = cls(**arguments | option)
            yield made


def samples(rank, seed=0):
    return np.abs(normal(*[SIZE] * rank, seed=seed)) / 4 + 0.1


def with_others_changed(x):
    return np.concatenate([x[:1], x[:0:-1] ** 2 + 0.3])


def calls_of(layer):
    yield lambda x: layer(x, training=False)
    yield lambda x: layer([x, x * x], training=False)
    yield lambda x: layer(x, x * x, training=False)


def is_trusted(layer, run):
    """As the engine decides it, from the ranks that a call shows."""
    verdicts = []
    noting = graph.on_output(
        lambda x, a, _: verdicts.append(stock.has_kept_apart(x, a))
    )
    result = call_with([noting], run)
    return all(verdicts), result


def first_rows(outputs, case):
    leaves = keras.tree.flatten(outputs)
    assert all(x.shape[0] == SIZE for x in leaves), case
    return flat([x[0] for x in leaves])


def judged_layers(cls):
    """Checks each setting that is trusted, and returns how many there were."""
    count = 0
    for rank in RANKS:
        x = samples(rank)
        for layer in filter(stock.treats_samples_alone, instances(cls, rank)):
            for call in calls_of(layer):
                try:
                    trusted, outputs = is_trusted(layer, lambda c=call, x=x: c(x))
                except Exception:
                    continue
                if trusted:
                    count += 1
                    case = f"{layer.get_config()} at rank {rank}"
                    both = outputs, call(with_others_changed(x))
                    rows = (first_rows(each, case) for each in both)
                    assert np.allclose(*rows, 1e-4, 1e-6), case
                break
    return count


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings(action="ignore"):
        yield


@pytest.mark.slow
def test_every_layer_that_is_trusted_treats_each_sample_alone():
    counts = {x.__name__: judged_layers(x) for x in classes(layers, keras.Layer)}
    assert sum(map(bool, counts.values())) > 70
    assert all(counts[x] for x in ("Softmax", "Attention", "LSTM", "Concatenate"))


@pytest.mark.parametrize("cls", [layers.Softmax, layers.Attention, layers.Dot])
def test_some_layers_with_axes(cls):
    assert judged_layers(cls)


def test_the_sweep_finds_a_layer_that_is_wrongly_trusted(monkeypatch):
    monkeypatch.setattr(stock, "_may_span", lambda _: False)
    with pytest.raises(AssertionError, match="'axis': -2"):
        judged_layers(layers.Softmax)


def pairs_at(rank):
    """Targets of the outputs' rank, with one axis less, and with a last axis of 1."""
    outputs, targets = samples(rank), samples(rank, 1)
    yield targets, outputs
    if rank > 1:
        labels = np.argmax(targets, -1).astype("float32")
        yield from [(labels, outputs), (targets[..., 0], outputs[..., :1])]


def parts_of(*arrays):
    return [[x[rows] for x in arrays] for rows in (slice(1), slice(1, None))]


def test_every_loss_that_is_trusted_is_a_mean_over_samples():
    trusted = set()
    for cls, rank in itertools.product(classes(keras.losses, keras.Loss), range(1, 5)):
        for loss, (y, p) in itertools.product(instances(cls, rank), pairs_at(rank)):
            if stock.is_known_to_couple(loss, rank) or stock.spans_batch(loss, y, p):
                continue
            try:
                values = loss.call(*map(ops.array, (y, p)))
                first, rest = (float(loss(*part)) for part in parts_of(y, p))
            except Exception:
                continue
            # One that reduces the batch by itself is checked as the user's are.
            if len(values.shape):
                trusted.add(cls)
                case = f"{loss.get_config()} for {y.shape} and {p.shape}"
                assert np.isclose((first + 3 * rest) / 4, loss(y, p), 1e-4, 1e-6), case
    assert len(trusted) > 15


def result_of(metric, batches):
    metric.reset_state()
    for batch in batches:
        metric.update_state(*map(ops.array, batch))
    return flat([metric.result()])


@pytest.mark.slow
def test_every_metric_that_is_trusted_adds_up_over_batches():
    trusted = set()
    kinds = classes(keras.metrics, keras.Metric)
    for cls, rank in itertools.product(kinds, range(1, 4)):
        for y, p in pairs_at(rank):
            for metric in instances(cls, rank):
                if not stock.is_stock_metric(metric, rank, y.ndim):
                    continue
                try:
                    whole = result_of(metric, [(y, p)])
                    in_parts = result_of(metric, parts_of(y, p))
                except Exception:
                    continue
                trusted.add(cls)
                case = f"{metric.get_config()} for {y.shape} and {p.shape}"
                assert np.allclose(in_parts, whole, 1e-4, 1e-6, equal_nan=True), case
    assert len(trusted) > 30


def attending():
    inputs = keras.Input((5,))
    hidden = layers.Dense(4)(inputs)
    return keras.Model(inputs, layers.Dense(2)(layers.Attention()([hidden, hidden])))


ORTHOGONAL = keras.regularizers.OrthogonalRegularizer(0.5)
ACROSS = {
    "attention": attending,
    "softmax": lambda: mlp(layers.Softmax(axis=-2)),
    "unit norm": lambda: mlp(layers.UnitNormalization(axis=0)),
    "regularizer": lambda: mlp(activity_regularizer=ORTHOGONAL),
}


@pytest.mark.parametrize("kind", ACROSS)
def test_a_layer_across_the_batch_is_exact(kind):
    rows = 12 if kind == "regularizer" else None
    compare(build=ACROSS[kind], data=regression(24), route="slice", rows=rows)


def test_a_loss_and_a_metric_across_the_batch_are_exact():
    def compiling():
        return {"metrics": [keras.metrics.PearsonCorrelation(axis=0)]}

    loss = keras.losses.CosineSimilarity(axis=0)
    compare(data=regression(24), loss=loss, route="cache")
    compare(data=regression(24), compiling=compiling)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.Rescaling(2.0),
        lambda: layers.Normalization(mean=1.0, variance=2.0),
        layers.RandomFlip,
        lambda: layers.RandomRotation(0.1),
        lambda: layers.RandomContrast(0.1),
        lambda: layers.Resizing(4, 4),
    ],
)
def test_layers_that_prepare_data_are_probed_and_summed(layer):
    def build():
        parts = [layer(), layers.Flatten(), layers.Dense(2)]
        return keras.Sequential([keras.Input((6, 6, 3)), *parts])

    model = accumulating("model", build, steps=3)
    with watching() as (routes, _):
        fit(model, (normal(12, 6, 6, 3), normal(12, 2)), 4)
    assert routes == ["sum"]
