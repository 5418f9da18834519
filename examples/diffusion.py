"""Trains a diffusion model with its own `train_step`, at batch 256 and at batch 16.

The step draws its own noise, weights each sample's loss against the rest of its batch,
and keeps an average of the weights. None of that is changed for accumulation.

The data is scikit-learn's bundled copy of the UCI optical digits, by E. Alpaydin
and C. Kaynak. The step is written for TensorFlow. Writes `diffusion.png`.
"""

import argparse
import itertools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import gradient_accumulator as ga

STEPS, MICRO_BATCH = 16, 16


def denoiser() -> keras.Model:
    """Guesses the clean image from a noisy one, the noise's angle and the digit."""
    image, angle, digit = keras.Input((64,)), keras.Input((1,)), keras.Input((10,))
    hidden = layers.concatenate([image, angle, digit])
    for _ in range(3):
        hidden = layers.Dense(128, "swish")(hidden)
    return keras.Model([image, angle, digit], layers.Dense(64, "tanh")(hidden))


class Diffusion(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.network, self.average = denoiser(), denoiser()
        self.average.set_weights(self.network.get_weights())
        self.seed = keras.random.SeedGenerator(0)
        self.tracker = keras.metrics.Mean(name="error")

    def train_step(self, data: Any) -> dict[str, Any]:
        images, digits = data
        noise = keras.random.normal(ops.shape(images), seed=self.seed)
        shape = ops.shape(images)[0], 1
        angles = keras.random.uniform(shape, 0, math.pi / 2, seed=self.seed)
        noisy = ops.cos(angles) * images + ops.sin(angles) * noise
        shares = ops.softmax(ops.cos(angles), axis=0)
        variables = self.network.trainable_variables
        with tf.GradientTape() as tape:
            errors = ops.square(self.network([noisy, angles, digits]) - images)
            loss = ops.sum(shares * ops.mean(errors, 1, keepdims=True))
        self.optimizer.apply(tape.gradient(loss, variables), variables)
        for slow, fast in zip(self.average.weights, variables, strict=True):
            slow.assign(0.95 * slow + 0.05 * fast)
        self.tracker.update_state(loss)
        return {"error": self.tracker.result()}

    def sample(self, digits: np.ndarray, stages: int = 20) -> np.ndarray:
        x = np.random.default_rng(0).normal(size=(len(digits), 64))
        angles = np.linspace(math.pi / 2, 0, stages + 1)
        for now, then in itertools.pairwise(angles):
            clean = np.array(self.average([x, np.full((len(x), 1), now), digits]))
            noise = (x - math.cos(now) * clean) / math.sin(now)
            x = math.cos(then) * clean + math.sin(then) * noise
        return x


def fresh() -> Diffusion:
    keras.utils.set_random_seed(0)
    return Diffusion()


def weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([array.ravel() for array in model.get_weights()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=150)
    epochs = parser.parse_args().epochs
    data = load_digits()
    x, y = (
        (data.data / 8 - 1).astype("float32"),
        np.eye(10, dtype="float32")[data.target],
    )
    large, start = fresh(), weights(fresh())
    small = ga.get_accumulator("model", fresh(), steps=STEPS)
    for model, size in ((large, STEPS * MICRO_BATCH), (small, MICRO_BATCH)):
        model.compile(keras.optimizers.Adam(2e-3))
        history = model.fit(x, y, size, epochs, shuffle=False, verbose=0).history
        print(f"At batch {size}, the error is {history['error'][-1]:.5f}.")
    goal = weights(large)
    distance = np.linalg.norm(weights(small) - goal) / np.linalg.norm(goal - start)
    print(f"The distance from the large batch is {distance:.1e}.")
    images = small.sample(np.tile(np.eye(10), (5, 1))).reshape(5, 10, 8, 8)
    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    axes.imshow(np.block([list(row) for row in images]), cmap="gray_r")
    axes.set_axis_off()
    figure.savefig("diffusion.png")
    print("Saved samples to diffusion.png")


if __name__ == "__main__":
    main()
