"""Lets a callback act before anything else sees the end of an epoch."""

from collections.abc import Callable
from typing import Any

import keras

from gradient_accumulator._keras import frames
from gradient_accumulator._keras.guards import changed, private
from gradient_accumulator._kernel import Logs

_AFTER_BATCHES = "_get_metrics_result_or_logs"


def move_to_front(callback: Any) -> None:
    """From `on_epoch_begin`, makes `callback` the first of those that run with it."""
    for call in frames.running("on_epoch_begin"):
        holder = call.get("self")
        if isinstance(holder, keras.callbacks.CallbackList):
            # A new list leaves the loop over the old one undisturbed.
            members = private(holder, "callbacks")
            holder.callbacks = sorted(members, key=lambda x: x is not callback)
        callback = holder


def after_last_batch(model: keras.Model, action: Callable[[], None]) -> None:
    """Calls `action` once this epoch's batches end, before `fit` calls `evaluate`.

    No callback learns of an interrupt, so after one this hook stays on the model.
    It then does nothing, and the next `fit` removes it.
    """
    original = private(type(model), _AFTER_BATCHES)
    history = getattr(model, "history", None)

    def hook(logs: Logs) -> Any:
        caller = next(frames.running("fit", "evaluate"), None)
        if caller and caller.name == "fit":
            del vars(model)[_AFTER_BATCHES]
            # Each `fit` has its own history, so this tells whose hook this is.
            if model.history is history:
                action()
        return original(model, logs)

    if any(call.is_keras for call in frames.running("fit")):
        vars(model)[_AFTER_BATCHES] = hook


def check_last_batch_was_seen(model: keras.Model) -> None:
    if vars(model).pop(_AFTER_BATCHES, None) and any(frames.running("fit")):
        raise changed(f"its `fit` no longer calls `{_AFTER_BATCHES}`")
