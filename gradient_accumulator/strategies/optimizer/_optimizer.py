"""An optimizer that applies one update per window of gradients."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import (
    check_choice,
    warn_of_assigning,
    warn_of_overfull,
)
from gradient_accumulator._engine.update import gradient_sum, noise
from gradient_accumulator._engine.update.monitor import Monitor, MonitorLike
from gradient_accumulator._engine.update.updater import Updater
from gradient_accumulator._keras import optimizers
from gradient_accumulator._keras.saving import Arrays, export, restore
from gradient_accumulator._kernel import Tensor, Variable, sum_dtype
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator._schedule import Schedule, StepsLike
from gradient_accumulator.clippers import Clipper, ClipperLike, get_clipper
from gradient_accumulator.clippers._contract import serves_others
from gradient_accumulator.optimizers import OptimizerWrapper, get_optimizer
from gradient_accumulator.optimizers._wrapper import ASSIGNABLE
from gradient_accumulator.strategies._assignments import Assignments
from gradient_accumulator.strategies._contract import refuse_accumulating
from gradient_accumulator.strategies.optimizer._fit_watch import FitWatch
from gradient_accumulator.strategies.optimizer._length import WindowLength
from gradient_accumulator.strategies.optimizer._logs import check_has_noise_scale
from gradient_accumulator.strategies.optimizer._open_window import OpenWindow
from gradient_accumulator.strategies.optimizer._peers import Peers, without_window
from gradient_accumulator.strategies.optimizer._traces import Traces, model_of
from gradient_accumulator.strategies.optimizer._warnings import Warnings


@keras.saving.register_keras_serializable(PACKAGE)
class AccumulatingOptimizer(OptimizerWrapper):
    """Runs an optimizer once per window, on the mean of the window's gradients.

    It works in any training loop. Each window does what one call of the inner
    optimizer would do, given the mean of the window's gradients:

    >>> x = keras.Variable(0.0)
    >>> optimizer = ga.AccumulatingOptimizer(keras.optimizers.SGD(1.0), steps=2)
    >>> for gradient in (1.0, 3.0):
    ...     optimizer.apply([keras.ops.array(gradient)], [x])
    ...     print(x.numpy())
    0.0
    -2.0

    Args:
        optimizer: The inner optimizer, or its name or config.
        steps: Calls of ``apply`` per update, from 1 to ``2**20``; or a schedule,
            ``{update: steps}``.
        clipper: Clips the window's gradient; anything that ``get_clipper`` takes.
        reduction: ``"mean"``, or ``"sum"`` for a loss that sums over its samples.
        skip_nonfinite: Whether to drop a window whose gradient isn't finite.
        monitor: The names of :doc:`logs </guides/monitoring>` to keep.
        name: The optimizer's name.

    Attributes:
        inner_optimizer: The optimizer that makes the updates.
        iterations: A variable that counts updates.
        pending_steps: A variable that counts the micro-batches in the open window.
    """

    accumulates = True

    def __init__(
        self,
        optimizer: Any = "rmsprop",
        *,
        steps: StepsLike,
        clipper: ClipperLike | None = None,
        reduction: str = "mean",
        skip_nonfinite: bool = False,
        monitor: MonitorLike = None,
        name: str | None = None,
    ) -> None:
        schedule = Schedule(steps)
        check_choice("reduction", reduction, ("mean", "sum"))
        updater = Updater(clipper, skip_nonfinite, monitor)
        if updater.monitor.measures_noise and schedule.most == 1:
            why = "it compares a window's micro-batches, and there is only one"
            raise ValueError(noise.refusal(why, "raise `steps`"))
        optimizer = get_optimizer("optimizer", optimizer)
        refuse_accumulating("optimizer", optimizer)
        super().__init__(optimizer, name)
        self._length = WindowLength(schedule)
        self.reduction = reduction
        self._updater = updater
        self._warnings = Warnings(self, self._length)
        self._watch = FitWatch(self, self._warnings)
        self._traces = Traces()
        self._peers = Peers(self._replicas)
        updater.monitor.put_values_back = self._traces.put_values_back
        self._assignments = Assignments(self._assignable)
        # Keras's `__setattr__` would track the variable and wrap the containers.
        self.__dict__.update(
            pending_steps=backend.buffers.control_variable((), "int", "pending_steps"),
            _listeners=[],
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ASSIGNABLE:
            # Keras would skip the setter for a value that is already there.
            object.__setattr__(self, name, value)
            return
        if name == "micro_batch_size":
            warn_of_assigning(name, value, self._assignable())
        super().__setattr__(name, value)

    def _assignable(self) -> dict[str, Any]:
        return {"steps": self._length.schedule, "clipper": self.clipper}

    @property
    def steps(self) -> int:
        """The length of the open window, or else of the next. It can be assigned."""
        if not self._length.is_constant:
            self._traces.put_values_back()
        return self._length.at(self.iterations)

    @steps.setter
    def steps(self, steps: StepsLike) -> None:
        schedule, length = Schedule(steps), self._length
        if schedule.pairs == length.schedule.pairs:
            self._assignments.note("steps")
            return
        is_read = not backend.trainer.is_stateless and length.has_room_for(schedule)
        with self._traces.changing("steps", steps, needs_trace=not is_read):
            self._assignments.note("steps")
            is_open = self.built and self.pending_steps.numpy()
            with self._replicas.scope():
                length.change(
                    schedule, int(self.iterations.numpy()) if is_open else None
                )
        self._warnings.on_new_steps(self._watch.layers() if self.built else [])

    @property
    def clipper(self) -> Clipper | None:
        """The clipper, if any. It can be assigned."""
        return self._updater.clipper

    @clipper.setter
    def clipper(self, value: ClipperLike | None) -> None:
        clipper = None if value is None else get_clipper(value)
        variables = optimizers.built_variables(self) if self.built else None
        with self._traces.changing("clipper", value, needs_trace=True):
            if clipper and variables:
                _check_is_free(clipper, variables)
            self._assignments.note("clipper")
            self._updater.set_clipper(clipper)
            if variables:
                with self._replicas.scope():
                    self._build_update(variables)

    @property
    def monitor(self) -> Monitor:
        """Has the logs, for a loop of your own."""
        return self._updater.monitor

    @property
    def skip_nonfinite(self) -> bool:
        return self._updater.skip_nonfinite

    @property
    def skipped_windows(self) -> int:
        """How many windows ``skip_nonfinite`` has dropped."""
        return self._updater.skipped_windows

    @backend.compiling.verbatim
    def apply(  # type: ignore[override]
        self,
        grads: Sequence[Tensor],
        variables: Sequence[Variable] | None = None,
        weight: Any = 1.0,
        **keras_names: Any,
    ) -> None:
        """Adds a micro-batch's gradients, and updates if that fills the window.

        Args:
            grads: One gradient, or ``None``, for each variable.
            variables: The variables; by default, those it was built with.
            weight: What the micro-batch's mean loss was divided by, such as its
                number of samples or of unmasked tokens.
        """
        variables = keras_names.pop("trainable_variables", variables)
        self._replicas.check_inside()
        if keras_names:
            raise TypeError(f"Unknown arguments for `apply`. Received: {keras_names}.")
        super().apply(grads, variables, weight=gradient_sum.checked_weight(weight))

    def _apply(
        self, grads: list[Tensor], variables: list[Variable], **rest: Any
    ) -> None:
        positions = backend.gradients.positions(self, variables)
        if all(gradient is None for gradient in grads):
            raise ValueError("No gradients provided for any variable.")
        # Keras's optimizers broadcast a scalar.
        shaped = [g if getattr(g, "shape", None) else None for g in grads]
        gradient_sum.check_shapes("grads", shaped, variables)
        self._watch.step()
        weight = rest["weight"]
        if self._replicas.are_independent:
            if stock := self._watch.stock_step():
                model, samples = stock
                self._peers.keep_pace(model, lambda: self._count([], ()))
                if not samples:
                    self._count([], positions)
                    return
                # A process's share of the batch counts by its samples.
                weight *= samples if self.reduction == "mean" else 1
            self._peers.note(grads, weight)
        window, pairs = self._window, list(zip(positions, grads, strict=True))
        # If Keras divides each replica's loss by their number, together they count 1.
        replicas = self._replicas.loss_divisor
        present = window.add(pairs, weight, 1 / replicas)
        if spread := window.sums.spread:
            square = window.sums.square(pairs, weight) * replicas**2
            spread.add(square, weight, self._watch.samples(weight))
        if window.is_traced:
            self._traces.note()
        self._count(present, positions)

    def _count(self, present: list[int], passed: Iterable[int]) -> None:
        """Counts a micro-batch, and closes the window if that fills it."""
        pending = backend.buffers.count_up(self.pending_steps)
        is_full = self._length.is_reached(pending, self.iterations)
        if not self._replicas.are_independent:
            backend.compiling.cond(is_full, lambda: self._close(present, passed))
        elif is_full:
            self._close_with_peers(passed, is_flushing=False)

    def _close_with_peers(self, passed: Iterable[int], is_flushing: bool) -> bool:
        """Returns whether all of the processes are flushing."""
        has_gradient, are_done = self._peers.meet(
            self, self._window.has_gradient, is_flushing
        )
        if has_gradient.any():
            backend.buffers.assign_control(self._window.has_gradient, has_gradient)
            self._close([], passed)
        return are_done

    def _close(self, present: list[int], passed: Iterable[int] = ()) -> None:
        """Updates the variables that have had a gradient, such as those `present`.

        Any of those `passed` that have had none get Keras's warning.
        """
        window, variables = self._window, optimizers.built_variables(self)

        def update(gradients: dict[int, Tensor]) -> None:
            positions = sorted({*gradients, *passed})
            self._updater.apply(
                self.inner_optimizer,
                [gradients.get(position) for position in positions],
                [variables[position] for position in positions],
                on_skip=self._undo_layers,
                spread=window.sums.spread,
            )

        as_mean = self.reduction == "mean"
        try:
            window.hand_over(update, self.inner_optimizer, present, as_mean)
            window.clear()
        except BaseException:
            # The update has used up the sums, so its window is dropped. Unlike
            # `finally`, this also completes a clearing that was interrupted.
            self.reset()
            raise
        self._watch.end_window()
        for listener in self._listeners:
            listener()

    def _pending_gradients(self) -> list[Tensor]:
        return self._window.sums.local(self._window.positions)

    def _undo_layers(self) -> None:
        for layer in self._watch.layers():
            layer._undo()  # noqa: SLF001

    @backend.compiling.verbatim
    def flush(self) -> None:
        """Closes a partial window: updates with what is pending, if anything is."""
        if not self.built:
            return
        everything = self._window.positions
        for layer in self._watch.layers():
            layer.flush()

        def close() -> None:
            is_open = ops.greater(self.pending_steps, 0)
            backend.compiling.cond(is_open, lambda: self._close([], everything))

        if self._replicas.are_independent:
            # A process that has run out of data takes part in the others' updates.
            while not self._close_with_peers(everything, is_flushing=True):
                pass
        elif backend.compiling.concrete(self.pending_steps) != 0:
            self._replicas.run(close)
        self._warnings.check_sizes()

    def reset(self) -> None:
        """Drops a partial window, without an update."""
        if self.built:
            self._window.clear()
            self._length.forget_open_window()
            for layer in self._watch.layers():
                layer.reset()

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        # A failing `fit` may call this too, and its own error must get through.
        if backend.trainer.is_lost(self.pending_steps):
            return
        self.flush()
        self._watch.keep_open_window()
        super().finalize_variable_values(var_list)

    def on_update(self, listener: Callable[[], None]) -> bool:
        self._listeners.append(listener)
        return True

    def without_accumulation(self) -> keras.Optimizer:
        return self.inner_optimizer

    def _inner_variables(self, variables: list[Variable]) -> list[Variable]:
        if self.clipper and not self.built:
            _check_is_free(self.clipper, variables)
        # This can't wait for the step: on jax, an error there loses the weights.
        if self.monitor.measures_noise and not self.built:
            check_has_noise_scale(model_of(self))
        return variables

    def _build(self, variables: list[Variable]) -> None:
        spread, dtype = None, sum_dtype(*(variable.dtype for variable in variables))
        if self._updater.monitor.measures_noise:
            spread = noise.Spread(dtype, is_summed=self.reduction == "sum")
        self._window = OpenWindow(variables, self.pending_steps, spread)
        self._build_update(variables)
        self._length.build()
        self._warnings.build()

    def _build_update(self, variables: list[Variable]) -> None:
        model = self._watch.model()
        model = model_of(self) if model is None else model
        if self.clipper and model is not None:
            self.clipper.set_model(model)
        self._updater.build(variables)

    def _state(self) -> list[Variable]:
        return [*self._window.variables, *self._updater.variables]

    def _export(self) -> Arrays:
        arrays = self._updater.export() | self._assignments.export()
        pending = int(self.pending_steps.numpy())
        if pending and self._replicas.workers > 1:
            # Reading the sums needs every worker, and only one may be saving.
            warnings.warn(
                f"The {pending} pending micro-batches are spread over the workers, and "
                "are not saved. Call `flush()` first, or save between windows.",
                stacklevel=2,
            )
        elif pending:
            arrays |= export("window", self._window.saved) | self._length.export()
        return arrays

    def _restore(self, arrays: Arrays) -> None:
        self._watch.keep_open_window()
        self._assignments.restore(arrays, self)
        self._updater.restore(arrays)
        self._length.restore(arrays)
        if self._replicas.are_independent:
            arrays = without_window(arrays)
        if not restore("window", self._window.saved, arrays):
            self._window.clear()
        elif spread := self._window.sums.spread:
            spread.spoil()
        self._drop_overfull()

    def set_weights(self, weights: Sequence[Any]) -> None:
        super().set_weights(weights)
        self._drop_overfull()

    def _drop_overfull(self) -> None:
        if (pending := int(self.pending_steps.numpy())) >= self._length.most:
            self._window.clear()
            warn_of_overfull(self.name, pending, self._length.most)

    def get_config(self) -> dict[str, Any]:
        steps = self._length.schedule.get_config()
        own = {"steps": steps, "reduction": self.reduction}
        return {**super().get_config(), **own, **self._updater.get_config()}


def _check_is_free(clipper: Clipper, variables: list[Variable]) -> None:
    if clipper.variables and serves_others(clipper, variables):
        raise ValueError(
            "`clipper` holds state for other variables. Received: "
            f"clipper={clipper!r}. Give each optimizer its own."
        )
