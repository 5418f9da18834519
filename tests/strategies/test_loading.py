"""Files that are loaded into a model of other settings than the one that saved them."""

import keras
import numpy as np
import pytest
from keras import layers

import gradient_accumulator as ga
from tests.shared.oracle import (
    STRATEGIES,
    accumulating,
    adam,
    assert_exact,
    flat,
    mlp,
    normal,
    normed,
    run_python,
    sgd,
)
from tests.shared.saving import everything, train

pytestmark = [
    pytest.mark.eager,
    pytest.mark.filterwarnings("ignore::gradient_accumulator.InexactWarning"),
]


def load(model, source, folder):
    source.save_weights(folder / "a.weights.h5")
    model.load_weights(folder / "a.weights.h5")


def built(*arguments, **options):
    model = accumulating(*arguments, **options)
    model.optimizer.build(model.trainable_variables)
    return model


@STRATEGIES
@pytest.mark.slow
def test_state_that_the_file_lacks_starts_anew(strategy, tmp_path, recwarn):
    source = train(accumulating(strategy, steps=3), 0, 3)
    options = {"steps": 3, "clipper": "auto", "skip_nonfinite": True}
    new, used = (built(strategy, **options) for _ in range(2))
    load(new, source, tmp_path)
    assert not [w for w in recwarn if "clipper" in str(w.message)]
    for _ in range(3):
        used.train_on_batch(np.full((4, 5), np.nan, "float32"), normal(4, 2))
    train(used, 6, 12)
    with pytest.warns(UserWarning, match="no state for the clipper auto"):
        load(used, source, tmp_path)
    assert (used if strategy == "model" else used.optimizer).skipped_windows == 0
    assert np.array_equal(*(everything(train(x, 3, 9)) for x in (used, new)))


def test_averages_that_the_file_lacks_start_at_its_weights(tmp_path):
    source = train(accumulating("optimizer", steps=3), 0, 3)
    used = accumulating("model", optimizer=lambda: ga.MovingAverage(sgd(), 0.5))
    with pytest.warns(UserWarning, match="no moving averages"):
        load(train(used, 6, 12), source, tmp_path)
    expected = (flat(source) + flat(train(used, 0, 1))) / 2
    used.optimizer.swap_weights()
    np.testing.assert_allclose(flat(used), expected, 1e-6, 1e-7)


def in_windows(steps):
    def build():
        return ga.get_accumulator("layer", normed(), steps=steps)

    return built("optimizer", build, steps=steps)


def test_more_pending_batches_than_a_window_holds_are_dropped(tmp_path):
    source, model, goal = train(in_windows(8), 0, 6), in_windows(2), in_windows(2)
    with pytest.warns(UserWarning, match="6 pending .* steps=2") as caught:
        load(model, source, tmp_path)
    assert sum("pending" in str(w.message) for w in caught) == 2
    assert_exact(train(model, 0, 4), train(goal, 0, 4), 0)
    with pytest.warns(UserWarning, match="6 pending .* steps=2"):
        model.optimizer.set_weights([v.numpy() for v in source.optimizer.variables])
    assert model.optimizer.pending_steps.numpy() == 0


def test_pending_batches_that_fit_another_window_stay(tmp_path):
    model = in_windows(4)
    load(model, train(in_windows(8), 0, 3), tmp_path)
    assert_exact(train(model, 3, 4), train(in_windows(4), 0, 4), 0)


def nested(norm=layers.BatchNormalization):
    inner = keras.Sequential([layers.Dense(4), norm()])
    return mlp(norm(), layers.BatchNormalization(), inner, norm())


def shaken(model, seed):
    model.set_weights(
        [normal(*w.shape, seed=seed + i) for i, w in enumerate(model.weights)]
    )
    return model


@pytest.mark.parametrize(
    "convert",
    [
        lambda: ga.get_accumulator("layer", nested(), steps=2),
        lambda: ga.get_accumulator("layer", nested(), normalization="frozen"),
        lambda: ga.get_accumulator("layer", nested(), micro_batch_size=2),
        lambda: nested(ga.AccumBatchNormalization),
        lambda: nested(
            lambda: ga.get_accumulator(
                "layer", layers.BatchNormalization(), micro_batch_size=2
            )
        ),
    ],
    ids=["batch", "frozen", "sliced", "0.5.2", "sliced layers"],
)
def test_weights_pass_between_a_plain_and_a_converted_model(convert, tmp_path):
    plain, converted = nested(), convert()
    for seed, (source, model) in enumerate([(plain, converted), (converted, plain)]):
        load(model, shaken(source, 100 * seed), tmp_path)
        assert np.array_equal(flat(model), flat(source))
    converted.save_weights(tmp_path / "b.weights.json", max_shard_size=2e-6)
    shaken(converted, 200).load_weights(tmp_path / "b.weights.json")
    assert np.array_equal(flat(converted), flat(plain))


def test_a_converted_layer_is_otherwise_of_its_own_class():
    layer = ga.get_accumulator("layer", steps=2)
    assert layer.__class__ is ga.AccumulatingBatchNormalization
    assert layer.name.startswith("batch_normalization")
    config = keras.layers.serialize(layer)
    assert config["class_name"] == "AccumulatingBatchNormalization"


@pytest.mark.parametrize("optimizer", [adam, keras.optimizers.AdamW, sgd])
def test_a_file_names_an_optimizer_as_all_backends_know_it(optimizer):
    model = ga.get_accumulator("layer", normed(), steps=2)
    model.compile(optimizer(), "mse")
    assert model.get_compile_config()["optimizer"]["module"] == "keras.optimizers"


@pytest.mark.slow
def test_a_converted_models_weights_open_without_the_library(tmp_path):
    model = shaken(ga.get_accumulator("layer", normed(), steps=2), 0)
    model.save_weights(tmp_path / "a.weights.h5")
    code = (
        "import sys; sys.modules['gradient_accumulator'] = None; import keras;"
        "model = keras.models.model_from_json(sys.argv[1]);"
        "model.load_weights(sys.argv[2]); print(model.get_weights()[4].sum())"
    )
    found = run_python(code, normed().to_json(), tmp_path / "a.weights.h5")
    assert float(found) == pytest.approx(model.get_weights()[4].sum())
