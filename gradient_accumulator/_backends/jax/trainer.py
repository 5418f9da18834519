"""How Keras trains on jax: with a stateless step, on one device or a mesh."""

from typing import Any

import keras

from gradient_accumulator._backends.protocols import Collect, Trainer
from gradient_accumulator._keras import call_with, loop, optimizers
from gradient_accumulator._keras.variables import stored
from gradient_accumulator._kernel import Variable


class JaxTrainer(Trainer):
    loop = loop.JaxLoop
    is_stateless = True
    reader = "get_jax_iterator"

    def run_step(self, model: keras.Model, training: bool, batch: Any) -> Any:
        groups = loop.jax_state(model, with_optimizer=training)
        state = tuple([variable.value for variable in group] for group in groups)
        step = model.train_step if training else model.test_step
        logs, after = step((*map(list, state),), batch)
        for group in zip(groups, state, after, strict=True):
            for variable, old, new in zip(*group, strict=True):
                if new is not old:
                    variable.assign(new)
        return logs

    def own_step(self, model: keras.Model, batch: Any, collect: Collect) -> Any:
        def apply(
            optimizer_variables: Any, grads: Any, trainable_variables: Any
        ) -> Any:
            collect(list(grads), model.trainable_variables)
            return trainable_variables, optimizer_variables

        hook = optimizers.instead_of(model.optimizer, "stateless_apply", apply)
        return call_with([hook], self.run_step, model, True, batch)

    def is_lost(self, variable: Variable) -> bool:
        (value,) = stored([variable])
        return value is None or bool(value.is_deleted())
