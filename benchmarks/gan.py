"""A convolutional GAN with its own `train_step`, on any backend."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from benchmarks.common import BACKEND
from benchmarks.own_step import OwnStep, slope

NOISE = 64


def generator(side: int) -> keras.Model:
    start = side // 4
    return keras.Sequential(
        [
            keras.Input((NOISE,)),
            layers.Dense(start * start * 32, "leaky_relu"),
            layers.Reshape((start, start, 32)),
            layers.Conv2DTranspose(64, 4, 2, "same", activation="leaky_relu"),
            layers.Conv2DTranspose(64, 4, 2, "same", activation="leaky_relu"),
            layers.Conv2D(1, 3, padding="same", activation="tanh"),
        ]
    )


def critic(side: int) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((side, side, 1)),
            layers.Conv2D(32, 3, padding="same", activation="leaky_relu"),
            layers.Conv2D(64, 4, 2, "same", activation="leaky_relu"),
            layers.Conv2D(64, 4, 2, "same", activation="leaky_relu"),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )


class Gan(OwnStep):
    """The critic's loss compares each image with the batch's mean, so it is no sum."""

    def __init__(self, side: int, has_penalty: bool, optimizer: Callable[[], Any]):
        super().__init__()
        self.generator, self.critic = generator(side), critic(side)
        self.has_penalty, self.pair = has_penalty, [optimizer(), optimizer()]
        for own, network in zip(self.pair, (self.critic, self.generator), strict=True):
            own.build(network.trainable_variables)
        # jax carries only the model's variables through a step.
        self.slots = [v for own in self.pair for v in own.variables if BACKEND == "jax"]
        self.built = True

    def critic_loss(self, real: Any, fake: Any) -> Any:
        loss = ops.mean(ops.softplus(self.critic(fake) - ops.mean(self.critic(real))))
        if not self.has_penalty:
            return loss
        squares = ops.square(slope(self.critic, (real + fake) / 2))
        return loss + ops.mean(ops.square(ops.sqrt(ops.sum(squares, (1, 2, 3))) - 1))

    def generator_loss(self, _: Any, noise: Any) -> Any:
        return -ops.mean(self.critic(self.generator(noise)))

    def learn(self, real: Any, noise: Any) -> None:
        fake = ops.stop_gradient(self.generator(noise))
        self.descend(self.pair[0], self.critic, lambda: self.critic_loss(real, fake))
        self.descend(
            self.pair[1], self.generator, lambda: self.generator_loss(real, noise)
        )
