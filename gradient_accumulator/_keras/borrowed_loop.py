"""Runs Keras's `fit` in windows on a model whose class has no `WindowedLoop`.

The model keeps its class and its identity, which callbacks and files depend on. For the
length of one call, its methods that the loop overrides lead to an object beside it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from gradient_accumulator._keras import compiled, frames, patching
from gradient_accumulator._keras.guards import changed
from gradient_accumulator._keras.loop import AFTER_BATCHES
from gradient_accumulator._keras.optimizers import instead_of
from gradient_accumulator._keras.patching import Hook
from gradient_accumulator._kernel import Logs

# Each backend has only some of these.
_OVERRIDDEN = ("_symbolic_build", "_maybe_symbolic_build", "_purge_model_variables")
_MAKERS = ("make_train_function", "make_test_function")
_EVENTS = {
    "train": ("on_batch", "on_train_batch"),
    "test": ("on_test_batch",),
}


def on_training(handler: Callable[..., Any]) -> None:
    """From now on, sends `fit` and `train_on_batch` of all models to the handler.

    It gets the method's name, Keras's own method, the model and the other arguments.
    """
    for name in ("fit", "train_on_batch"):
        patching.keep(Hook(keras.Model, name, functools.partial(handler, name)))


def have_batch_methods(callbacks: Any, stage: str) -> bool:
    """Whether any of these has a method for the batches of "train" or of "test"."""
    names = [f"{x}_{when}" for x in _EVENTS[stage] for when in ("begin", "end")]
    return any(
        getattr(getattr(callback, name, None), "__func__", None)
        is not getattr(keras.callbacks.Callback, name)
        for callback in keras.tree.flatten(callbacks or [])
        for name in names
    )


class BorrowedLoop:
    """The last base of such an object, where `super()` finds the model's methods."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._has_ended_epoch = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def _symbolic_build(self, *args: Any, **kwargs: Any) -> None:
        patching.original(self.model, "_symbolic_build")(*args, **kwargs)

    def _maybe_symbolic_build(self, *args: Any, **kwargs: Any) -> None:
        patching.original(self.model, "_maybe_symbolic_build")(*args, **kwargs)

    def end_epoch(self, logs: Logs, final: Callable[[Logs], Logs]) -> Logs:
        """Comes ahead of validation. `final` turns a step's logs into the epoch's."""
        raise NotImplementedError

    def before_saving(self) -> None:
        """Comes ahead of all that Keras writes of the model's state."""
        raise NotImplementedError

    def _save(self, original: Any, store: Any) -> None:
        self.before_saving()
        original(store)

    def hooks(self) -> Iterator[Hook]:
        for name in (*_OVERRIDDEN, *_MAKERS):
            if hasattr(keras.Model, name):
                yield instead_of(self.model, name, getattr(self, name))
        yield Hook(self.model, AFTER_BATCHES, self._after_batches)
        yield Hook(self.model, "save_own_variables", self._save)

    def _after_batches(self, original: Any, logs: Logs) -> Logs:
        def final(logs: Logs) -> Logs:
            return compiled.results_of_all(lambda: original(logs))

        loop = next((x for x in frames.running("fit", "evaluate") if x.is_keras), None)
        if not (loop and loop.name == "fit"):
            return final(logs)
        self._has_ended_epoch = True
        return self.end_epoch(logs, final)

    def check_epochs_ended(self) -> None:
        """To be called after a `fit` that has trained."""
        if not self._has_ended_epoch:
            raise changed(f"its `fit` no longer calls `{AFTER_BATCHES}`")
