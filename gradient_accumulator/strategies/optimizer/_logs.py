"""Brings the logs of a model's accumulating optimizers into its `fit`."""

from collections.abc import Iterator
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.update import noise
from gradient_accumulator._engine.update.monitor import Monitor, joined
from gradient_accumulator._keras import compiled, fit_logs, loop, optimizers
from gradient_accumulator._kernel import Logs


class FitLogs:
    def __init__(self) -> None:
        # The history of the last `fit` that has the logs. Each `fit` makes a new one.
        self._joined: Any = None

    def join(self, model: keras.Model) -> None:
        """To be called from the model's step. It holds for every later `fit` too."""
        if model.train_function is not None:
            loop.before_each_step(model, self._join_fit)
            self._join_fit(model)

    def _join_fit(self, model: keras.Model) -> None:
        if (history := getattr(model, "history", None)) is self._joined:
            return
        monitors = _monitors(model)

        def logs(own: Logs) -> Logs:
            by_monitor = ((prefix, x.logs()) for prefix, x in monitors.items())
            named = {
                prefix + name: v for prefix, x in by_monitor for name, v in x.items()
            }
            values = fit_logs.optimizer_values(model, named.values())
            copies = backend.buffers.snapshot(values)
            return joined(own, dict(zip(named, copies, strict=True)))

        def after_epoch() -> None:
            for monitor in monitors.values():
                monitor.reset_state()

        if fit_logs.add_logs(model, logs, after_epoch):
            self._joined = history


def check_has_noise_scale(model: keras.Model | None) -> None:
    losses = [] if model is None else compiled.losses(model)
    for loss in filter(stock.is_known_to_couple, losses):
        why = f"the loss {loss.name!r} couples the samples, so {noise.COUPLED}"
        raise ValueError(noise.refusal(why))


def _monitors(model: keras.Model) -> dict[str, Monitor]:
    """Each by the prefix of its logs, which is empty unless there are several."""
    held = (x for x in optimizers.held_by(model) if getattr(x, "accumulates", False))
    distinct = list({id(x): x for x in held}.values())
    if len(distinct) == 1:
        return {"": distinct[0].monitor}
    # The `name` of each is the same, unless the user has given one.
    keys = {id(x): key for key, x in _named_parts(model)}
    names = [keys.get(id(x), f"optimizer_{i}") for i, x in enumerate(distinct)]
    return {f"{name}_": x.monitor for name, x in zip(names, distinct, strict=True)}


def _named_parts(model: keras.Model) -> Iterator[tuple[str, Any]]:
    """The model's public attributes, and the entries of those that are dicts."""
    for name, value in vars(model).items():
        if not name.startswith("_"):
            yield from value.items() if isinstance(value, dict) else [(name, value)]
