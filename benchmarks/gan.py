"""A convolutional GAN with its own `train_step`, on any backend."""

import importlib
from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from benchmarks.common import BACKEND
from benchmarks.peers import Descent

framework = importlib.import_module(BACKEND)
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


def slope(function: Callable[[Any], Any], x: Any) -> Any:
    if BACKEND == "jax":
        return framework.grad(lambda x: function(x).sum())(x)
    if BACKEND == "torch":
        x = x.detach().requires_grad_()
        return framework.autograd.grad(function(x).sum(), x, create_graph=True)[0]
    with framework.GradientTape() as tape:
        tape.watch(x)
        score = function(x)
    return tape.gradient(score, x)


class Gan(keras.Model):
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

    def alternate(self, real: Any, noise: Any) -> None:
        fake = ops.stop_gradient(self.generator(noise))
        self.descend(self.pair[0], self.critic, lambda: self.critic_loss(real, fake))
        self.descend(
            self.pair[1], self.generator, lambda: self.generator_loss(real, noise)
        )

    def descents(self) -> list[Descent]:
        """The same two updates, for the floor."""

        def first(real: Any, noise: Any) -> Any:
            return self.critic_loss(real, ops.stop_gradient(self.generator(noise)))

        networks = self.critic, self.generator
        parts = zip((first, self.generator_loss), networks, self.pair, strict=True)
        return [Descent(loss, x.trainable_variables, own) for loss, x, own in parts]

    def descend(self, optimizer: Any, network: Any, loss: Callable[[], Any]) -> None:
        variables = network.trainable_variables
        if BACKEND == "tensorflow":
            with framework.GradientTape() as tape:
                value = loss()
            optimizer.apply(tape.gradient(value, variables), variables)
        elif BACKEND == "torch":
            gradients = framework.autograd.grad(loss(), [v.value for v in variables])
            with framework.no_grad():
                optimizer.apply(gradients, variables)
        else:
            now = [(v, v.value) for v in self.trainable_variables]

            def stateless(values: list[Any]) -> Any:
                with keras.StatelessScope([*now, *zip(variables, values, strict=True)]):
                    return loss()

            gradients = framework.grad(stateless)([v.value for v in variables])
            optimizer.apply(gradients, variables)

    def train_step(self, *arguments: Any) -> Any:
        # On TensorFlow, Keras 3.15 can't run a step that logs nothing.
        logs = {"loss": ops.zeros(())}
        if BACKEND != "jax":
            self.alternate(*arguments[0][:2])
            return logs
        state, data = arguments
        groups = self.trainable_variables, self.non_trainable_variables
        values = zip([*groups[0], *groups[1]], [*state[0], *state[1]], strict=True)
        with keras.StatelessScope(list(values)) as scope:
            self.alternate(*data[:2])
        return logs, (*([*map(scope.get_current_value, x)] for x in groups), *state[2:])
