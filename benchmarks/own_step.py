"""A model with its own `train_step`, written once for all three backends."""

import importlib
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from benchmarks.common import BACKEND

framework = importlib.import_module(BACKEND)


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


class OwnStep(keras.Model):
    def learn(self, x: Any, y: Any) -> None:
        """The step itself, which may assign variables on any backend."""
        raise NotImplementedError

    def descend(
        self,
        optimizer: keras.Optimizer,
        network: keras.Layer,
        loss: Callable[[], Any],
        change: Callable[[Any], Any] = lambda gradient: gradient,
    ) -> None:
        variables = network.trainable_variables
        if BACKEND == "torch":
            gradients = framework.autograd.grad(loss(), [v.value for v in variables])
            with framework.no_grad():
                optimizer.apply([*map(change, gradients)], variables)
            return
        if BACKEND == "tensorflow":
            with framework.GradientTape() as tape:
                value = loss()
            gradients = tape.gradient(value, variables)
        else:
            now = [(v, v.value) for v in self.variables]

            def stateless(values: list[Any]) -> Any:
                with keras.StatelessScope([*now, *zip(variables, values, strict=True)]):
                    return loss()

            gradients = framework.grad(stateless)([v.value for v in variables])
        optimizer.apply([*map(change, gradients)], variables)

    def train_step(self, *arguments: Any) -> Any:
        # On TensorFlow, Keras 3.15 can't run a step that logs nothing.
        logs = {"loss": ops.zeros(())}
        if BACKEND != "jax":
            self.learn(*arguments[0][:2])
            return logs
        (*state, metrics), data = arguments
        own = self.trainable_variables, self.non_trainable_variables
        groups = [*own, self.optimizer.variables]
        values = zip(*map(keras.tree.flatten, (groups, state)), strict=True)
        with keras.StatelessScope(list(values)) as scope:
            self.learn(*data[:2])
        return logs, (*([*map(scope.get_current_value, x)] for x in groups), metrics)
