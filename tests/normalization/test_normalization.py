import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import gradient_accumulator as ga
from tests.shared.norms import (
    Accumulating,
    Block,
    Encoder,
    Stock,
    shared_on_inputs,
    statistics,
)
from tests.shared.oracle import (
    accumulating,
    compare,
    fit,
    flat,
    large,
    mlp,
    normal,
    normed,
    regression,
)

pytestmark = pytest.mark.eager


@given(
    sizes=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    shape=st.sampled_from([(3,), (2, 3), (2, 2, 2, 3)]),
    kind=st.sampled_from(["last", "first", "masked", "renorm", "mixed"]),
    steps=st.integers(1, 3),
)
def test_moving_statistics_are_the_large_batchs(sizes, shape, kind, steps):
    options = {
        "momentum": 0.5,
        "axis": 1 if kind == "first" else -1,
        "renorm": kind == "renorm",
        "dtype": "mixed_float16" if kind == "mixed" else "float32",
    }
    ours, stock = Accumulating(steps=steps, **options), Stock(**options)
    parts = [normal(size, *shape, seed=i) + i for i, size in enumerate(sizes)]

    def train(layer, x):
        mask = ops.convert_to_tensor(x[..., 0] > -0.5) if kind == "masked" else None
        return layer(x, training=True, mask=mask)

    for start in range(0, len(parts), steps):
        window = parts[start : start + steps]
        outputs = [train(ours, part) for part in window]
        ours.flush()
        if kind != "renorm":
            alone = [train(Stock(**options), part) for part in window]
            np.testing.assert_allclose(
                flat(outputs), flat(alone), atol=5e-3 if kind == "mixed" else 1e-4
            )
        train(stock, np.concatenate(window))
        np.testing.assert_allclose(statistics(ours), statistics(stock), 1e-5, 1e-5)
    assert ours.count_params() == stock.count_params()


def test_nothing_moves_inside_a_window_or_when_frozen_or_reset():
    layer = ga.get_accumulator("layer", steps=2)
    layer.flush()
    layer.reset()
    layer(normal(4, 3))
    before = statistics(layer)
    layer(normal(4, 3), training=True)
    layer.reset()
    layer(normal(4, 3), training=True)
    layer.trainable = False
    outputs = layer(normal(4, 3), training=True)
    expected = layer(normal(4, 3))
    layer.trainable = True
    assert np.array_equal(statistics(layer), before)
    np.testing.assert_allclose(flat([outputs]), flat([expected]))


@pytest.mark.filterwarnings("ignore:.*their sizes differ")
@pytest.mark.parametrize("way", ["layer", "layer and flush", "model", "layer in model"])
@pytest.mark.slow
def test_a_shared_layer_stays_in_step_with_short_windows(way):
    goal, data = large(shared_on_inputs), regression(22)
    epochs = 1 if way == "layer" else 2

    def converted():
        return ga.get_accumulator("layer", shared_on_inputs(), steps=4)

    if way == "model":
        model = accumulating("model", shared_on_inputs, steps=4, normalization="batch")
    else:
        model = accumulating(
            "model" if "model" in way else "optimizer", converted, steps=4
        )
    fit(goal, data, 16, epochs=epochs)
    fit(model, data, 4, epochs=epochs, callbacks=[ga.FlushWindow()] * ("flush" in way))
    np.testing.assert_allclose(statistics(model), statistics(goal), 1e-5)


def test_an_optimizers_flush_reaches_the_layers_in_any_loop():
    layer, optimizer = (
        Accumulating(steps=3, momentum=0.0),
        ga.get_accumulator("optimizer", steps=3),
    )
    for value, close in ((9, optimizer.reset), (2, optimizer.flush)):
        layer(np.full((2, 1), value, "float32"), training=True)
        optimizer.apply([ops.ones((1,))] * 2, layer.trainable_weights)
        close()
    assert statistics(layer).tolist() == [2, 0]


def test_too_many_calls():
    crowded = ga.get_accumulator("layer", shared_on_inputs(17), steps=2)
    with pytest.raises(ValueError, match="more than 16 times"):
        crowded(normal(2, 5), training=True)


def nested():
    inputs, shared = keras.Input((4, 4, 8)), Stock(name="shared", epsilon=0.1)
    inner = keras.Sequential(
        [layers.Conv2D(8, 1), Stock(name="fixed", trainable=False)], name="inner"
    )
    hidden = shared(inner(shared(inputs)))
    model = keras.Model(
        inputs, {"a": hidden, "b": Stock(name="bare", scale=False)(hidden)}
    )
    for seed, weight in enumerate(model.weights):
        weight.assign(0.5 + np.abs(normal(*weight.shape, seed=seed)))
    return model


def described(model):
    found = [(x.name, x.trainable) for x in model.layers]
    return found + [
        pair for x in model.layers if hasattr(x, "layers") for pair in described(x)
    ]


@pytest.mark.parametrize("normalization", ["batch", "frozen", "group"])
def test_conversion_keeps_names_values_flags_and_the_source(normalization, tmp_path):
    source, x = nested(), normal(3, 4, 4, 8)
    model = ga.get_accumulator("layer", source, steps=2, normalization=normalization)
    assert described(model) == described(source)
    assert np.array_equal(flat(model.trainable_weights), flat(source.trainable_weights))
    converted = [model.get_layer("shared"), model.get_layer("inner").get_layer("fixed")]
    assert not any(type(layer) is Stock for layer in converted)
    assert type(source.get_layer("shared")) is Stock
    model.save(tmp_path / "a.keras")
    predictions = [
        keras.tree.flatten(m(x))
        for m in (model, keras.saving.load_model(tmp_path / "a.keras"), source)
    ]
    assert np.array_equal(flat(predictions[0]), flat(predictions[1]))
    assert np.allclose(flat(predictions[0]), flat(predictions[2])) == (
        normalization != "group"
    )
    plain = ga.unwrap(model)
    assert type(plain.get_layer("shared")) is (
        layers.GroupNormalization if normalization == "group" else Stock
    )
    assert np.array_equal(flat(keras.tree.flatten(plain(x))), flat(predictions[0]))


@pytest.mark.slow
def test_a_keras_application_keeps_its_predictions():
    source = keras.applications.MobileNet(
        (32, 32, 3), 0.25, weights=None, include_top=False
    )
    for seed, weight in enumerate(source.non_trainable_weights):
        weight.assign(0.01 + 0.1 * np.abs(normal(*weight.shape, seed=seed)))
    source.trainable = False
    source.layers[-2].trainable = True
    model = ga.get_accumulator("layer", source, steps=4)
    assert sum(isinstance(layer, Accumulating) for layer in model.layers) == 27
    assert described(model) == described(source)
    assert not model.trainable
    x = normal(1, 32, 32, 3)
    np.testing.assert_allclose(flat([model(x)]), flat([source(x)]))


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (8, 2), (60, 15), (256, 32)])
def test_the_default_groups_hold_four_channels_or_more(channels, groups):
    source = Stock()
    source.build((None, channels))
    assert ga.get_accumulator("layer", source, normalization="group").groups == groups
    assert ga.get_normalization("group", groups=1)(source).groups == 1


def test_a_normalization_takes_further_options_and_keeps_its_own():
    def scaled(layer, steps, *, first=1.0, second=1.0):
        return layers.Rescaling(first, second)

    earlier = ga.get_normalization(scaled, first=2.0)
    later = ga.get_normalization(earlier, second=3.0)
    made = [normalization(Stock()) for normalization in (earlier, later)]
    assert [(layer.scale, layer.offset) for layer in made] == [(2, 1), (2, 3)]


def test_an_unbuilt_batch_norm_becomes_one_group():
    layer = ga.get_normalization("group")(Stock())
    assert (layer.groups, layer.built) == (1, False)


@pytest.mark.parametrize("strategy", ["layer", "model"])
def test_a_batch_norm_that_cannot_be_replaced_is_named(strategy):
    with pytest.raises(ValueError, match=r"'hidden' \(in the `Block` 'block'\)"):
        ga.get_accumulator(strategy, mlp(Block()), steps=2, normalization="group")


def test_a_subclass_that_builds_a_graph_is_converted_and_saved(tmp_path):
    def reference():
        source = Encoder()
        graph = keras.Model(source.input, source.output)
        return ga.get_accumulator("layer", graph, normalization="group")

    model = compare(build=Encoder, reference=reference, normalization="group")
    x, _ = regression(4)
    model.layers[1].trainable = False
    model.compile("sgd", "mse")
    for index, saved in enumerate((model, ga.unwrap(model))):
        saved.save(tmp_path / f"{index}.keras")
        loaded = keras.saving.load_model(tmp_path / f"{index}.keras", compile=False)
        assert isinstance(loaded, Encoder)
        assert [x.trainable for x in loaded.layers[1:]] == [False, True, True]
        assert type(loaded.norms[0]) is layers.GroupNormalization
        assert keras.Model(loaded.input, loaded.stages).layers[-1] is loaded.norms[0]
        np.testing.assert_array_equal(flat([loaded(x)]), flat([model(x)]))


def test_converting_a_subclass_leaves_it_as_it_was_and_can_be_undone():
    source = Encoder()
    before = source.predict(regression(4)[0], verbose=0)
    converted = ga.get_accumulator("layer", source, steps=2)
    assert isinstance(converted.norms[0], ga.AccumulatingBatchNormalization)
    assert type(source.norms[0]) is Stock
    assert [*map(id, converted.weights)] == [*map(id, source.weights)]
    assert type(ga.unwrap(converted)) is Encoder
    grouped = ga.get_accumulator("layer", source, normalization="group")
    assert not np.allclose(grouped.predict(regression(4)[0], verbose=0), before)


def test_a_layer_that_is_applied_to_each_time_step_is_converted(tmp_path):
    def build(norm=Stock):
        each = keras.Sequential([layers.Dense(4, "tanh"), norm()])
        middle = layers.TimeDistributed(each), layers.Flatten(), layers.Dense(2)
        return keras.Sequential([keras.Input((3, 5)), *middle])

    def reference():
        return build(lambda: layers.GroupNormalization(1))

    data = normal(12, 3, 5), normal(12, 2, seed=1)
    model = compare("model", build, data, reference=reference, normalization="group")
    ga.unwrap(model).save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    np.testing.assert_array_equal(flat(loaded), flat(model))


def test_exact_batch_needs_the_model_strategy():
    with pytest.raises(ValueError, match="`micro_batch_size`, or the model strategy"):
        ga.get_accumulator("layer", normed(), steps=2, normalization="exact_batch")


@pytest.mark.parametrize("normalization", ["frozen", "group"])
def test_training_without_batch_statistics_is_exact(normalization):
    def reference():
        return ga.get_accumulator("layer", normed(), normalization=normalization)

    model = compare(build=normed, reference=reference, normalization=normalization)
    assert flat(model.get_layer("norm").trainable_weights[:1]).std() > 0


def test_conversion_keeps_a_compile_and_refreshes_a_stale_optimizer():
    source = large(normed)
    fit(source, regression(), 12)
    assert (
        ga.get_accumulator("model", source, normalization="group").optimizer
        is source.optimizer
    )

    def other(layer, steps):
        return layers.LayerNormalization(name=layer.name)

    model = ga.get_accumulator("model", source, steps=2, normalization=other)
    fit(model, regression(), 12)
    assert (int(source.optimizer.iterations), int(model.optimizer.iterations)) == (4, 2)
    with pytest.raises(TypeError, match="must return a Keras layer"):
        ga.get_accumulator("layer", source, normalization=lambda layer, steps: None)


def test_a_direct_call_counts_as_a_forward_pass():
    ours = ga.AccumulatingBatchNormalization(steps=2)
    goal, x = layers.BatchNormalization(), ops.convert_to_tensor(normal(8, 3))
    goal(x, training=True)
    ours.build(x.shape)
    for part in (x[:3], x[3:]):
        ours.call(part, training=True)
    np.testing.assert_allclose(flat(ours), flat(goal), 1e-5)


@pytest.mark.parametrize("masks", [False, True])
def test_a_layer_that_takes_no_mask_may_replace_batch_norm_in_a_graph(masks):
    class Halves(layers.Layer):
        def call(self, x):
            return x / 2

    inputs = keras.Input((3,), dtype="int32")
    embedded = layers.Embedding(4, 8, mask_zero=masks)(inputs)
    model, x = keras.Model(inputs, Stock()(embedded)), np.array([[1, 2, 0]])
    halved = ga.get_accumulator("layer", model, normalization=lambda x, steps: Halves())
    assert np.array_equal(flat([halved(x)]), flat([model.layers[1](x)]) / 2)
    assert ga.get_accumulator("layer", model, normalization="group")(x).shape[-1] == 8
