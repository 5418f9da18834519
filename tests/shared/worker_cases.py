"""What two workers of TensorFlow train, and one device for comparison."""

from unittest import mock

import keras

import gradient_accumulator as ga
from gradient_accumulator._engine import choose
from tests.shared.oracle import fit, fresh, sgd
from tests.shared.padded import masked, texts


def train_with_sweeps(scope, steps):
    """Dice by totals, exact batch norm and slices, with a last batch of one sample."""
    from examples.multi_worker import dataset, network

    with scope():
        parts = [keras.Input((4,)), keras.layers.BatchNormalization(), network()]
        model = keras.Sequential([*parts, keras.layers.Activation("sigmoid")])
        if steps > 1:
            options = {"micro_batch_size": 2, "normalization": "exact_batch"}
            model = ga.get_accumulator("model", model, steps=steps, **options)
        model.compile(sgd(), "dice")
    with mock.patch.object(choose, "BUDGET", 0):
        fit(model, dataset(25, 18 // steps).map(lambda x, y: (x, y * y)))
    return model


def train_with_own_loss(scope, steps):
    """The first window passes the check, and the second fails it on one worker."""
    from examples.multi_worker import dataset, network

    def loss(y, y_pred):
        mask = keras.ops.cast(y < 100, "float32")
        return keras.ops.sum(mask * (y - y_pred) ** 2) / keras.ops.sum(mask)

    def mark(index, sample):
        return sample[0], sample[1] + 1000 * keras.ops.cast(index == 22, "float32")

    with scope():
        model = network()
        if steps > 1:
            model = ga.get_accumulator("model", model, steps=steps)
        model.compile(sgd(), loss)
    samples = dataset(43, 1).unbatch().enumerate().map(mark)
    fit(model, samples.batch(18 // steps))
    return model


def train_trimmed(scope, steps):
    """Each worker sorts its own samples, and the loss needs all in their order."""
    import tensorflow as tf

    with scope():
        model = fresh(lambda: masked(keras.layers.GlobalAveragePooling1D()))
        if steps > 1:
            options = {
                "micro_batch_size": 2,
                "trim_padding": True,
                "coupled_loss": True,
            }
            model = ga.get_accumulator("model", model, **options)
        model.compile(sgd(), lambda _, x: keras.ops.cumsum(x[:, 0]) ** 2)
    ids = texts([2, 3, 9, 2, 16, 1, 4, 3, 3, 2, 16, 2])[0]
    fit(model, tf.data.Dataset.from_tensor_slices((ids, ids[:, 0])).batch(12))
    return model
