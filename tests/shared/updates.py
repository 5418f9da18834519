"""Optimizers, loss scalers and clippers, with data that tests them."""

import keras
import numpy as np
from keras import ops
from keras.optimizers import LossScaleOptimizer

import gradient_accumulator as ga
from tests.shared.oracle import (
    mlp,
    regression,
    sgd,
)


def scale_of(model):
    return float(model.optimizer.scale_loss(ops.ones(())))


def scaled(scale=64.0):
    return LossScaleOptimizer(sgd(), initial_scale=scale, dynamic_growth_steps=3)


def small_errors():
    """Small enough not to overflow at Keras's initial scale of 2**15."""
    x, y = regression()
    return x / 10, y / 10


def overflowing():
    x, y = regression(36)
    y[17] = 1e38
    return x, y


def without_second_window(data):
    return tuple(np.concatenate([a[:12], a[24:]]) for a in data)


def descent(steps, **options):
    """An optimizer whose update subtracts the window's gradient from a zero vector."""
    optimizer = ga.get_accumulator(
        "optimizer", keras.optimizers.SGD(1.0), steps=steps, **options
    )
    return optimizer, keras.Variable(np.zeros(2, "float32"))


class OwnEvaluate(keras.Sequential):
    """Validates with doubled weights, as one might with averaged ones."""

    def __init__(self):
        super().__init__([keras.Input((5,)), *mlp().layers])

    def evaluate(self, *args, **kwargs):
        weights = self.get_weights()
        self.set_weights([2 * w for w in weights])
        logs = super().evaluate(*args, **kwargs)
        self.set_weights(weights)
        return logs


def adaptive(gradient, weights, axes, factor):
    size = np.sqrt(np.sum(gradient**2, axes, keepdims=True))
    limit = factor * np.maximum(np.sqrt(np.sum(weights**2, axes, keepdims=True)), 1e-3)
    return np.where(size > limit, gradient * limit / np.maximum(size, 1e-6), gradient)
