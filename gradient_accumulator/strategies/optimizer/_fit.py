"""Takes over `fit` and `train_on_batch` of a model whose optimizers accumulate."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import keras

from gradient_accumulator._engine.update.monitor import joined
from gradient_accumulator._keras import borrowed_loop, call_with, compiled, frames
from gradient_accumulator._keras.loop import WindowedLoop, put_state_back
from gradient_accumulator._keras.step_optimizers import accumulators, used_by
from gradient_accumulator._kernel import Logs
from gradient_accumulator.strategies.model._loop import EngineLoop
from gradient_accumulator.strategies.model._planners import Planners
from gradient_accumulator.strategies.optimizer._training import Training

_OPTIONS = re.compile(
    "`(coupled_loss|micro_batch_size|normalization|remat|trim_padding)"
)
_NO_SUCH_OPTION = (
    "The options named here are the model strategy's. To pass one, compile with a "
    'plain optimizer, and use `get_accumulator("model", model, steps=...)`.'
)


def install() -> None:
    borrowed_loop.on_training(_train)


def _train(
    name: str, original: Any, model: keras.Model, /, *args: Any, **kwargs: Any
) -> Any:
    # A wrapped model refuses an accumulating optimizer by itself.
    if isinstance(model, WindowedLoop) or not model.compiled:
        return original(model, *args, **kwargs)
    if all(x is None for x in optimizers_of(model)):
        if loop_of(model):
            model.train_function = None
        return original(model, *args, **kwargs)
    is_fit = name == "fit"
    callbacks = args[5] if is_fit and len(args) > 5 else kwargs.get("callbacks")
    train = functools.partial(original, model, *args, **kwargs)
    return FitLoop(model, is_fit, callbacks).run(train)


def refuse_plain_training() -> None:
    """Raises if Keras's own loop runs the caller's step, as the hook has missed it.

    Only the call stack can show that, and the step would be summed batch by batch.
    """
    if loop := frames.loop_of_running_step():
        put_state_back()
        raise ValueError(
            f"`{loop.name}` didn't find the accumulating optimizer that the step of "
            f"{loop.get('self').name!r} uses, so it can't be exact. Keep that "
            f"optimizer in an attribute of the model, and call `model.{loop.name}` "
            "itself, not a method that was stored before the optimizer was made."
        )


def optimizers_of(model: keras.Model) -> list[Any]:
    """The accumulating optimizers of its step, and a None if it has a plain one."""
    each = (x for outer in used_by(model) for x in accumulators(outer))
    return list({id(x): x for x in each}.values())


def loop_of(model: keras.Model) -> "FitLoop | None":
    """That of the model's running or latest training, if it had one."""
    return getattr(model.train_function, "loop", None)


def running_loop(model: keras.Model) -> "FitLoop | None":
    loop = loop_of(model)
    return loop if loop and loop.is_running else None


def training_of(model: keras.Model) -> Training:
    """The train function keeps it, so that `compile` drops it."""
    used, last = optimizers_of(model), loop_of(model)
    if last and [*map(id, last.training.used)] == [*map(id, used)]:
        return last.training
    return Training(model, used)


def _explain_options(error: BaseException) -> None:
    """The engine's remedies may name options that an optimizer doesn't take."""
    if _OPTIONS.search(" ".join([str(error), *getattr(error, "__notes__", ())])):
        error.add_note(_NO_SUCH_OPTION)


class FitLoop(EngineLoop, borrowed_loop.BorrowedLoop):
    """One call of `fit` or of `train_on_batch`."""

    def __init__(self, model: keras.Model, is_fit: bool, callbacks: Any) -> None:
        super().__init__(model)
        self.training, self._is_fit = training_of(model), is_fit
        self._compile = compiled.loss_tracker(model)
        self.is_running = False
        # What a `FlushWindow` among the callbacks does when an epoch's batches end.
        self.flushes: Callable[[], None] | None = None
        self._needs_train_events = borrowed_loop.have_batch_methods(callbacks, "train")
        self._needs_test_events = borrowed_loop.have_batch_methods(callbacks, "test")
        self._has_trained = False
        # What gave way to this loop's test function, and the `compile` it was made for.
        self._replaced: tuple[Any, Any] | None = None

    def run(self, train: Callable[[], Any]) -> Any:
        training, outer = self.training, running_loop(self.model)
        training.planners.bypass.refuse_own_maker("make_train_function", "train_step")
        was_fitting = training.is_fitting
        try:
            training.start(self._is_fit)
            if self._is_fit:
                training.is_fitting, training.logs = True, None
            self.is_running = True
            hooked = functools.partial(call_with, self.hooks(), train)
            is_joint = self._is_fit and training.has_windows
            result = (
                training.planners.replicas.together(hooked) if is_joint else hooked()
            )
            if self._is_fit and self._has_trained:
                self.check_epochs_ended()
            return result
        except BaseException as error:
            if self._is_fit and self._has_trained:
                self.training.drop()
            _explain_options(error)
            raise
        finally:
            self.is_running, self.training.is_fitting = False, was_fitting
            self._put_test_function_back()
            # A callback has made this call, and its own loop goes on.
            if outer:
                outer.make_train_function()

    def _looping_model(self) -> keras.Model:
        return self.model

    def _engine_planners(self) -> Planners:
        return self.training.planners

    def _next_windows(self) -> tuple[int, float]:
        return (self.training.steps if self.training.optimizers else 1), 1

    def _next_batches(self) -> tuple[int, float]:
        """Keras's loop takes a step for each batch only if a callback could tell."""
        training = self.training
        if self._needs_train_events or not training.has_windows:
            return 1, math.inf
        return max(1, training.steps - len(training.held)), 1

    def _has_all_test_events(self) -> bool:
        return self._needs_test_events

    def _has_own_data(self) -> bool:
        return self.training.has_windows and super()._has_own_data()

    def _on_limited_epochs(self, batches: int) -> None:
        if self.training.ends_with_epochs or self.flushes:
            super()._on_limited_epochs(batches)

    def _runs_tests(self) -> bool:
        is_stock = not compiled.overrides(self.model, "make_test_function")
        return self.training.has_windows and is_stock and super()._runs_tests()

    def make_train_function(self, force: bool = False) -> Any:
        # A callback may have compiled the model again.
        if self._compile is not compiled.loss_tracker(self.model):
            self._compile = compiled.loss_tracker(self.model)
            self.training = Training(self.model, optimizers_of(self.model))
            self.training.start(is_fit=False)
            self.training.is_fitting = self._is_fit
        self.training.refresh(force)
        function = self._step_function(self._train)
        function.loop = self
        self._install("train_function", function)
        return function

    def make_test_function(self, force: bool = False) -> Any:
        self._put_test_function_back()
        model, planners = self.model, self.training.planners
        if not self._runs_tests():
            return type(model).make_test_function(model, force)
        planners.refresh(force, for_training=False)
        self._replaced = model.test_function, compiled.loss_tracker(model)
        self._install("test_function", self._step_function(planners.test))
        return model.test_function

    def _put_test_function_back(self) -> None:
        """Outside `fit`, `evaluate` is Keras's own."""
        if self._replaced and self._replaced[1] is compiled.loss_tracker(self.model):
            self._install("test_function", self._replaced[0])
        self._replaced = None

    def _install(self, name: str, function: Any) -> None:
        # This skips Keras's tracking, but not a sliced layer's own step functions.
        object.__setattr__(self.model, name, function)

    def _train(self, batches: list[Any], is_in_fit: bool) -> Logs:
        # A callback may have loaded a file with an open window.
        if self._needs_train_events or not self._has_trained:
            self.training.forget_count()
        self._has_trained = True
        logs = self.training.train(batches, is_in_fit)
        return self._with_monitors(logs) if is_in_fit else dict(logs)

    def before_saving(self) -> None:
        self.training.add_held(with_norms=True)

    def end_epoch(self, logs: Logs, final: Callable[[Logs], Logs]) -> Logs:
        training = self.training
        if training.ends_with_epochs or self.flushes:
            training.flush()
        if self.flushes:
            self.flushes()
        logs = self._with_monitors(final(training.logs or logs))
        for monitor in training.monitors.values():
            monitor.reset_state()
        training.forget_count()
        return logs

    def _with_monitors(self, logs: Logs) -> Logs:
        monitors = self.training.monitors.items()
        added = {at + k: v for at, x in monitors for k, v in x.result().items()}
        return joined(dict(logs), added)
