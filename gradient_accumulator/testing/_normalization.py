"""The normalization contract, one function per clause."""

import warnings
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from gradient_accumulator._backends.protocols import Mode
from gradient_accumulator._checks import InexactWarning
from gradient_accumulator._kernel import Array
from gradient_accumulator.normalization import (
    Normalization,
    NormalizationLike,
    get_normalization,
)
from gradient_accumulator.normalization import _windowed as windowed
from gradient_accumulator.strategies import get_accumulator
from gradient_accumulator.testing._clauses import (
    MODES,
    agree,
    arrays,
    draw,
    enforce,
    in_mode,
    reloaded,
    require,
)
from gradient_accumulator.testing._verify import verify

_IMAGES = (4, 3, 3, 8)


def check_normalization(normalization: NormalizationLike, /, **options: Any) -> None:
    """Checks a normalization against :doc:`its contract </contracts/normalization>`.

    Args:
        normalization: Anything that ``get_normalization`` takes.
        **options: The normalization's options.

    Raises:
        AssertionError: Listing every clause that is broken.
    """
    chosen = get_normalization(normalization, **options)
    enforce(f"The normalization {chosen.name or chosen.function!r}", CLAUSES, chosen)


def _source(shape: tuple[int, ...] = _IMAGES, **options: Any) -> keras.Layer:
    layer = keras.layers.BatchNormalization(name="source", momentum=0.5, **options)
    layer.build((None, *shape[1:]))
    for seed, weight in enumerate(layer.weights):
        weight.assign(0.5 + np.abs(draw(weight.shape, seed)))
    return layer


def _converted(normalization: Normalization, **options: Any) -> keras.Layer:
    layer = normalization(_source(**options), steps=2)
    layer(keras.Input(options.get("shape", _IMAGES)[1:]))
    return layer


def keeps_name_and_flag(normalization: Normalization) -> None:
    for trainable in (True, False):
        layer = normalization(_source(trainable=trainable), steps=2)
        require(layer.name == "source", f"the name 'source' became {layer.name!r}")
        require(layer.trainable == trainable, f"trainable={trainable} was not kept")


def keeps_shape_and_dtype(normalization: Normalization) -> None:
    cases = [((4, 8), -1, "float32"), ((4, 8, 3, 3), 1, "float32")]
    for shape, axis, dtype in [*cases, ((2, 2, 3, 3, 8), -1, "mixed_float16")]:
        layer = _converted(normalization, shape=shape, axis=axis, dtype=dtype)
        outputs = layer(draw(shape, 0), training=True)
        actual = tuple(outputs.shape), keras.backend.standardize_dtype(outputs.dtype)
        expected = shape, dtype.removeprefix("mixed_")
        require(
            actual == expected, f"it gave {actual}, where batch norm gives {expected}"
        )


def leaves_source_alone(normalization: Normalization) -> None:
    source = _source()
    config, weights = source.get_config(), arrays(source.weights)
    normalization(source, steps=2)
    require(source.get_config() == config, "it changed the layer's settings")
    require(agree(arrays(source.weights), weights), "it changed the layer's weights")


def finite_on_one_sample(normalization: Normalization) -> None:
    layer = _converted(normalization)
    for _ in range(2):
        outputs = layer(np.zeros((1, *_IMAGES[1:]), "float32"), training=True)
        is_finite = all(np.isfinite(x).all() for x in arrays([outputs, *layer.weights]))
        require(is_finite, "a single sample of zeros gave NaN or infinity")


def independent_at_inference(normalization: Normalization) -> None:
    layer, x = _converted(normalization), draw(_IMAGES, 0)
    together, alone = arrays([layer(x, training=False), layer(x[:1], training=False)])
    require(agree([together[:1]], [alone]), "a prediction depends on the other samples")


def _history(normalization: Normalization, mode: Mode) -> list[Array]:
    layer = _converted(normalization)
    call = in_mode(mode, lambda x: layer(x, training=True), layer.variables)
    outputs = [call(ops.convert_to_tensor(draw(_IMAGES, seed))) for seed in range(3)]
    return arrays([*outputs, *layer.weights])


def same_when_compiled(normalization: Normalization) -> None:
    eager, *others = MODES
    expected = _history(normalization, eager)
    for mode in others:
        history = _history(normalization, mode)
        require(agree(history, expected), f"{mode} differs from eager")


def _in_a_model(normalization: Normalization) -> keras.Model:
    """A graph that knows neither its number of samples nor their length."""
    inputs = keras.Input((None, 2))
    x = layers.BatchNormalization()(layers.Dense(8)(inputs))
    x = layers.BatchNormalization()(layers.GlobalAveragePooling1D()(x), training=True)
    plain = keras.Model(inputs, layers.Dense(1)(x))
    for seed, weight in enumerate(plain.weights):
        weight.assign(0.5 + np.abs(draw(weight.shape, seed)))
    model = get_accumulator("model", plain, steps=2, normalization=normalization)
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    return model


def trains_in_a_model(normalization: Normalization) -> None:
    model, x, y = _in_a_model(normalization), draw((7, 3, 2), 0), draw((7, 1), 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InexactWarning)
        # The short last batch has TensorFlow trace for a size that it doesn't know.
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    results = arrays([model.predict(x, batch_size=4, verbose=0), *model.weights])
    require(all(np.isfinite(x).all() for x in results), "training gave NaN or infinity")


def exact_if_it_says_so(normalization: Normalization) -> None:
    model = _in_a_model(normalization)
    if windowed.declared(model, as_exact=True):
        report = verify(model, draw((7, 3, 2), 0), draw((7, 1), 1))
        require(report, f"it is {report.error:.1e} from the large batch")


def survives_saving(normalization: Normalization) -> None:
    model = keras.Sequential([keras.Input(_IMAGES[1:]), _converted(normalization)])
    model(draw(_IMAGES, 0), training=True)
    x = draw(_IMAGES, 1)
    results = (
        arrays([one(x, training=True), one(x, training=False)])
        for one in (reloaded(model), model)
    )
    require(agree(*results), "the loaded layer behaves differently")


CLAUSES = [
    keeps_name_and_flag,
    keeps_shape_and_dtype,
    leaves_source_alone,
    finite_on_one_sample,
    independent_at_inference,
    same_when_compiled,
    trains_in_a_model,
    exact_if_it_says_so,
    survives_saving,
]
