"""Adds logs to a running `fit` whose step knows nothing of them."""

from collections.abc import Callable, Iterable
from typing import Any

import keras

from gradient_accumulator._keras import frames
from gradient_accumulator._keras.guards import private
from gradient_accumulator._keras.variables import stored
from gradient_accumulator._kernel import Logs, Tensor, Variable

# Takes the logs so far, and returns them with more.
Source = Callable[[Logs], Logs]


class _Reporter(keras.callbacks.Callback):
    def __init__(self, source: Source, after_epoch: Callable[[], None]) -> None:
        super().__init__()
        self._source, self._after_epoch = source, after_epoch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        extra_logs = self._source(logs).items()
        logs.update({name: float(x) for name, x in extra_logs if name not in logs})
        self._after_epoch()


def add_logs(
    model: keras.Model, source: Source, after_epoch: Callable[[], None]
) -> bool:
    """Returns whether this thread runs a `fit` of the model, which now has the logs."""
    fits = (call for call in frames.running("fit") if call.is_keras)
    if (fit := next((x for x in fits if x.get("self") is model), None)) is None:
        return False
    callbacks = fit.get("callbacks")
    if any(isinstance(callback, _Reporter) for callback in callbacks.callbacks):
        return True
    reporter = _Reporter(source, after_epoch)
    reporter.set_model(model)
    callbacks.callbacks = [reporter, *callbacks.callbacks]
    on_batch_end = callbacks.on_train_batch_end

    # A callback's own batch methods may run in another thread, during the next step.
    def with_logs(batch: int, logs: Any = None) -> None:
        on_batch_end(batch, source(dict(logs or {})))

    callbacks.on_train_batch_end = with_logs
    return True


def optimizer_values(model: keras.Model, variables: Iterable[Variable]) -> list[Tensor]:
    """What these hold between two steps of `fit`. The next step may overwrite it."""
    variables = list(variables)
    held = stored(variables)
    if all(value is not None for value in held):
        return held
    # On jax, `fit` has taken the values out, and putting them all back would be slow.
    values = private(model, "_jax_state")["optimizer_variables"]
    by_id = dict(zip(map(id, model.optimizer.variables), values, strict=True))
    return [by_id[id(variable)] for variable in variables]


def put_values_back(model: keras.Model) -> None:
    """On jax, has the variables hold their values, and `fit` read them again."""
    callback = keras.callbacks.Callback()
    callback.set_model(model)
    callback.model  # noqa: B018
