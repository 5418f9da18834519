"""Makes Keras's own `fit` and `evaluate` take whole windows, and end on one."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import keras

from gradient_accumulator._keras import frames
from gradient_accumulator._keras.compiled import overrides
from gradient_accumulator._keras.guards import (
    KerasChanged,
    changed,
    private,
    set_private,
)
from gradient_accumulator._keras.iterators import (
    Batches,
    FirstBatch,
    InStep,
    InWindows,
    Lengths,
    cuts_arrays,
    limit_of,
    only_stacks,
)
from gradient_accumulator._keras.patching import Hook, before_method
from gradient_accumulator._keras.variables import store, stored
from gradient_accumulator._kernel import Logs, Variable

AFTER_BATCHES = "_get_metrics_result_or_logs"
_Model = keras.Model if TYPE_CHECKING else object
# Takes batches, and whether they are a whole window or one batch from outside a loop.
RunBatches = Callable[[list[Any], bool], Logs]


class WindowedLoop(_Model):  # type: ignore[misc, valid-type]
    """A mixin for a model whose train and test functions take `Batches`."""

    def _looping_model(self) -> keras.Model:
        """The model whose `fit` or `evaluate` is running."""
        return self

    def _next_windows(self) -> tuple[int, float]:
        """How many batches make the next window, and how many windows are that long."""
        raise NotImplementedError

    def _next_batches(self) -> tuple[int, float]:
        """The same for the batches that the train function is given at once."""
        return self._next_windows()

    def _has_all_test_events(self) -> bool:
        """Whether callbacks hear of each batch in a window of validation."""
        return False

    def _micro_batch_size(self) -> int | None:
        raise NotImplementedError

    def _keep(self, batch: Any) -> Any:
        """The batch, safe from what its source does next."""
        raise NotImplementedError

    def _may_chunk_head(self, batch: Any) -> bool:
        """Whether the logits of this micro-batch may never have to exist whole."""
        raise NotImplementedError

    def _has_own_data(self) -> bool:
        """Whether other processes train too, each with an iterator of its own."""
        raise NotImplementedError

    def _first_of_any(self, batch: Any) -> Any:
        """The batch of the first of those processes that doesn't pass None."""
        raise NotImplementedError

    def _filled_up(self, batches: list[Any], steps: int) -> list[Any]:
        """The batches, with empty ones for those that only another process has."""
        raise NotImplementedError

    def _check_equal_batches(self, batch: Any) -> None:
        """Raises unless those processes all pass batches of one shape, or None."""
        raise NotImplementedError

    def _on_limited_epochs(self, batches: int) -> None:
        """Learns that `steps_per_epoch` ends each epoch after so many batches."""
        raise NotImplementedError

    def _runs_tests(self) -> bool:
        """Whether the test function takes `Batches` too, and isn't Keras's own."""
        raise NotImplementedError

    # Before it starts, a loop passes its iterator to this method or to the next.
    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        if not isinstance(iterator, InWindows):
            build = private(super(), "_symbolic_build")
            self._build_ahead(build, self._to_build_from(iterator), data_batch)
            self._regroup(iterator)

    def _to_build_from(self, iterator: Any) -> Any:
        if iterator is None or not self._has_own_data():
            return iterator
        return FirstBatch(private(iterator, "data_adapter"), self._first_of_any)

    def _build_ahead(self, build: Any, iterator: Any, batch: Any) -> None:
        def noted() -> Iterator[Any]:
            nonlocal batch
            for first, last, source in iterator:
                batch = next(iter(source))
                yield first, last, [batch]

        try:
            build(None if iterator is None else noted(), batch)
        except KerasChanged:
            raise
        except Exception:
            # The code may take only the large batch, as in groups of eight samples.
            if batch is None or not self._builds_from_window(build, batch):
                raise

    def _builds_from_window(self, build: Any, batch: Any) -> bool:
        """Tries to build from the shapes that a window of such batches has."""
        steps = self._next_windows()[0]

        def joined(x: Any) -> Any:
            if not len(getattr(x, "shape", ())):
                return x
            shape = steps * x.shape[0], *x.shape[1:]
            return keras.KerasTensor(shape, keras.backend.standardize_dtype(x.dtype))

        with contextlib.suppress(Exception):
            build(None, keras.tree.map_structure(joined, batch))
            return True
        return False

    def _maybe_symbolic_build(self, iterator: Any = None, **batch: Any) -> None:
        # On TensorFlow, Keras builds from the mean of the replicas' shares, which
        # fails when they are uneven. The engine builds from a micro-batch instead.
        self._regroup(iterator)

    def _regroup(self, iterator: Any) -> bool:
        """Has the iterator yield `Batches`, unless the loop is left to Keras."""
        if isinstance(iterator, InWindows):
            return True
        lengths = None if iterator is None else self._window_lengths(iterator)
        if lengths is not None:
            set_private(iterator, "steps_per_execution", 1)
            iterator.__class__ = type("Windows", (InWindows, type(iterator)), {})
            iterator.lengths, iterator.most = lengths, self.steps_per_execution
            iterator.are_stacked = only_stacks(iterator)
            # Keras never writes to the arrays that it cuts into batches itself.
            iterator.are_safe, iterator.keep = cuts_arrays(iterator), self._keep
            iterator.fill = self._filled_up if self._has_own_data() else None
            is_validating = lengths == self._next_windows
            iterator.has_all_events = is_validating and self._has_all_test_events()
        return lengths is not None

    def _window_lengths(self, iterator: Any) -> Lengths | None:
        model = self._looping_model()
        calls = [c for c in frames.running("fit", "evaluate") if c.get("self") is model]
        if not calls:
            raise changed("a loop started outside `fit` and `evaluate`")
        if calls[0].name == "fit":
            return functools.partial(self._training_windows, limit_of(iterator))
        if not self._runs_tests():
            return None
        fit = next((c for c in calls if c.name == "fit" and c.is_keras), None)
        if fit is None or iterator is not private(self, "_eval_epoch_iterator"):
            return _one_batch_each
        # By default, the large-batch run would validate in large batches too.
        has_own_size = fit.get("validation_batch_size")
        # Beside a loader, arrays get Keras's default size, however large its batches.
        is_beside_loader = not cuts_arrays(fit.get("epoch_iterator"))
        if is_beside_loader and cuts_arrays(iterator) and not fit.get("batch_size"):
            has_own_size = True
        return _one_batch_each if has_own_size else self._next_windows

    def _training_windows(self, batches_per_epoch: float) -> tuple[int, float]:
        if batches_per_epoch < math.inf:
            self._on_limited_epochs(int(batches_per_epoch))
        return self._next_batches()

    def _step_function(self, run: RunBatches) -> Callable[..., Any]:
        """A train or test function, in the form that Keras calls."""
        logs: Logs = {}

        def function(data: Iterable[Any]) -> Logs:
            nonlocal logs
            batches = next(iter(data))
            if not isinstance(batches, Batches):
                _check_outside_loop()
                return run([batches], False)
            while batches:
                # Keras holds on to `data` while it reads the next batches, so each
                # window is taken out of it.
                window = Batches(batches[: batches.steps])
                window.are_stacked = batches.are_stacked
                window.are_safe = batches.are_safe
                del batches[: batches.steps]
                window.are_last = batches.are_last and not batches
                logs = run(window, True)
            return logs

        return function

    def __reduce__(self) -> Any:
        # The model's class is made at run time, so a pickle can't name it.
        return private(keras.Model, "_unpickle_model"), super().__reduce__()[1]


class JaxLoop(WindowedLoop):
    """On jax, Keras takes the values out of the variables and passes them along."""

    def _maybe_symbolic_build(self, iterator: Any = None, **batch: Any) -> None:
        if not isinstance(iterator, InWindows):
            build = private(super(WindowedLoop, self), "_maybe_symbolic_build")
            build(self._to_build_from(iterator), **batch)
            self._regroup(iterator)

    def _regroup(self, iterator: Any) -> bool:
        is_regrouped = super()._regroup(iterator)
        if is_regrouped and iterator.fill:
            # Keras would join the processes' batches, which must then be equally large.
            adapter = private(iterator, "data_adapter")
            set_private(iterator, "_get_iterator", adapter.get_jax_iterator)
        is_plain = iterator is not None and not isinstance(iterator, InWindows | InStep)
        if is_plain and self._has_own_data():
            iterator.__class__ = type("Steps", (InStep, type(iterator)), {})
            iterator.check = self._check_equal_batches
        return is_regrouped

    def _purge_model_variables(self, *groups: bool, **named: bool) -> None:
        # The variables keep their values, so an interrupt has nothing to put back.
        vars(self._looping_model())["_jax_state"] = None

    def _step_function(self, run: RunBatches) -> Callable[..., Any]:
        stateful = super()._step_function(run)

        # The step runs on the variables, so that those hold live buffers whatever goes
        # wrong in it.
        def function(state: Any, data: Any) -> Any:
            # Only in training does the state have a fourth group, the optimizer's.
            model = self._looping_model()
            variables = jax_state(model, with_optimizer=len(state) == 4)
            for group, values in zip(variables, state, strict=True):
                store(group, values)
            set_private(model, "_jax_state_synced", True)
            logs = stateful(data)
            return logs, tuple(map(stored, variables))

        return function


def jax_state(model: keras.Model, with_optimizer: bool) -> list[list[Variable]]:
    """The variables behind the state that Keras passes to a step on jax."""
    optimizer = [model.optimizer.variables] if with_optimizer else []
    layers = [model.trainable_variables, model.non_trainable_variables]
    return [*layers, *optimizer, model.metrics_variables]


def put_state_back() -> None:
    """To be called ahead of an error in the first step of Keras's own `fit` on jax.

    That has taken the values out of the variables, and would lose them.
    """
    fit = frames.running_fit()
    if fit and (state := fit.frame.f_locals.get("state")):
        groups = jax_state(fit.get("self"), with_optimizer=True)
        for variables, values in zip(groups, state, strict=True):
            if any(value is None for value in stored(variables)):
                store(variables, values)


def _one_batch_each() -> tuple[int, float]:
    return 1, math.inf


def _check_outside_loop() -> None:
    callers = frames.running("fit", "evaluate", "train_on_batch", "test_on_batch")
    caller = next(callers, None)
    if caller and caller.is_keras and caller.name in ("fit", "evaluate"):
        raise changed(f"its `{caller.name}` could not be made to pass whole windows")


def tell(message: str) -> None:
    """Prints beside Keras's progress bar, or logs where Keras does instead."""
    if keras.config.is_interactive_logging_enabled():
        print(message, flush=True)
    else:
        logging.getLogger("absl").info(message)


def on_plain_training(notify: Callable[[keras.Model], None]) -> Hook:
    """Tells of each model that is about to train with Keras's own step function."""
    return before_method(keras.Model, "make_train_function", notify)


def after_last_batch(model: keras.Model, action: Callable[[], None]) -> None:
    """Has the running `fit` call `action` when this epoch's batches end."""
    fit = frames.running_fit()
    if fit is None:
        return
    # The list of callbacks goes with the `fit`, so an interrupt leaves nothing behind.
    owner, names = fit.get("callbacks"), ["on_test_begin", "on_epoch_end"]
    # An `evaluate` of the user's may use the weights before any callback runs.
    if overrides(model, "evaluate"):
        owner, names = model, [AFTER_BATCHES]
    history = getattr(model, "history", None)

    def hook(original: Any, *args: Any, **kwargs: Any) -> Any:
        callers = [call.name for call in frames.running("fit", "evaluate")]
        if "fit" in (callers[:1] if owner is model else callers):
            for name in names:
                vars(owner).pop(name, None)
            # One that an interrupted `fit` left has another history, and does nothing.
            if getattr(model, "history", None) is history:
                action()
        return original(*args, **kwargs)

    for name in names:
        vars(owner)[name] = functools.partial(hook, private(owner, name))


def check_last_batch_was_seen(model: keras.Model) -> None:
    if vars(model).pop(AFTER_BATCHES, None) and any(frames.running("fit")):
        raise changed(f"its `fit` no longer calls `{AFTER_BATCHES}`")
