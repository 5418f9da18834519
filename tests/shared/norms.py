"""Networks with batch norm, and the options that make it exact."""

import keras
from keras import layers

import gradient_accumulator as ga
from tests.shared.oracle import (
    flat,
)

EXACT_BATCH = {"normalization": "exact_batch"}


def stored(store):
    return {"normalization": ga.get_normalization("exact_batch", store=store)}


def norm(**options):
    return layers.BatchNormalization(momentum=0.8, **options)


def gently():
    return keras.optimizers.SGD(0.05, momentum=0.5)


Accumulating, Stock = ga.AccumulatingBatchNormalization, layers.BatchNormalization


def statistics(layer):
    return flat(layer.non_trainable_weights)


def shared_on_inputs(calls=2):
    """Batch norm sees only the data, so its statistics don't depend on training."""
    inputs, norm = keras.Input((5,)), Stock(momentum=0.5, name="norm")
    return keras.Model(
        inputs, layers.Dense(2)(sum(norm(inputs * (i + 1) + i) for i in range(calls)))
    )


class Block(layers.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.norm = Stock(name="hidden", momentum=0.8)

    def call(self, x):
        return x + self.norm(x)


@keras.saving.register_keras_serializable("tests")
class Encoder(keras.Model):
    """A subclass that builds a graph, with layers and tensors among its attributes."""

    def __init__(self, units=4, **options):
        inputs, norm = keras.Input((5,)), Stock(name="norm")
        features = norm(layers.Dense(units, "tanh")(inputs))
        super().__init__(inputs, layers.Dense(2)(features), **options)
        self.units, self.norms, self.stages = units, [norm], {"first": features}

    def get_config(self):
        return {"units": self.units}
