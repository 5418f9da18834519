"""An optimizer that applies one update per window of gradients."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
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
from gradient_accumulator._keras import graph, optimizers
from gradient_accumulator._keras.saving import Arrays, export, restore
from gradient_accumulator._kernel import Tensor, Variable, sum_dtype
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator._schedule import Schedule, StepsLike
from gradient_accumulator.clippers import Clipper, ClipperLike, get_clipper
from gradient_accumulator.clippers._contract import serves_others
from gradient_accumulator.normalization import AccumulatingBatchNormalization, _layers
from gradient_accumulator.optimizers import OptimizerWrapper, get_optimizer
from gradient_accumulator.optimizers._wrapper import ASSIGNABLE
from gradient_accumulator.strategies._assignments import Assignments
from gradient_accumulator.strategies._contract import refuse_accumulating
from gradient_accumulator.strategies.optimizer import _fit
from gradient_accumulator.strategies.optimizer._length import WindowLength
from gradient_accumulator.strategies.optimizer._link import Batch, Link, running_batch
from gradient_accumulator.strategies.optimizer._open_window import OpenWindow
from gradient_accumulator.strategies.optimizer._peers import Peers, without_window


@keras.saving.register_keras_serializable(PACKAGE)
class AccumulatingOptimizer(OptimizerWrapper):
    """Runs an optimizer once per window, on the mean of the window's gradients.

    A model that is compiled with it trains :doc:`as the large batch would
    </exactness>`, in ``fit`` and in ``train_on_batch``. In a loop of your own, each
    window does what one call of the inner optimizer would do, given the mean of the
    window's gradients:

    >>> x = keras.Variable(0.0)
    >>> optimizer = ga.AccumulatingOptimizer(keras.optimizers.SGD(1.0), steps=2)
    >>> for gradient in (1.0, 3.0):
    ...     optimizer.apply([keras.ops.array(gradient)], [x])
    ...     print(x.numpy())
    0.0
    -2.0

    Args:
        optimizer: The inner optimizer, or its name or config.
        steps: Batches, or calls of ``apply``, per update, from 1 to ``2**20``; or a
            schedule, ``{update: steps}``.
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
        self._peers = Peers(self._replicas)
        self._is_in_users_function = False
        self._assignments = Assignments(self._assignable)
        # Keras's `__setattr__` would track the variable and wrap the containers.
        self.__dict__.update(
            pending_steps=backend.buffers.control_variable((), "int", "pending_steps"),
            _listeners=[],
            _link=Link(updater, self._length),
        )
        _fit.install()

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
        return self._length.at(self.iterations)

    @steps.setter
    def steps(self, steps: StepsLike) -> None:
        schedule, length = Schedule(steps), self._length
        if schedule.pairs == length.schedule.pairs:
            self._assignments.note("steps")
            return
        is_read = not backend.trainer.is_stateless and length.has_room_for(schedule)
        if not is_read:
            self._outdate_traces("steps", steps)
        self._assignments.note("steps")
        is_open = self.pending_steps.numpy()
        with self._replicas.scope():
            length.change(schedule, int(self.iterations.numpy()) if is_open else None)

    @property
    def clipper(self) -> Clipper | None:
        """The clipper, if any. It can be assigned."""
        return self._updater.clipper

    @clipper.setter
    def clipper(self, value: ClipperLike | None) -> None:
        clipper = None if value is None else get_clipper(value)
        variables = optimizers.built_variables(self) if self.built else None
        if clipper and variables:
            _check_is_free(clipper, variables)
        self._outdate_traces("clipper", value)
        self._assignments.note("clipper")
        self._updater.set_clipper(clipper)
        if variables:
            with self._replicas.scope():
                self._build_update(variables)

    def _outdate_traces(self, name: str, value: Any) -> None:
        """A model's step can be compiled again. A function of the user's cannot."""
        if self._is_in_users_function:
            raise ValueError(
                f"`{name}` can't be assigned, as a compiled function of yours has the "
                f"old value built in. Received: {name}={value!r}. Call `flush()`, wrap "
                "`unwrap(optimizer)` anew with that value, and compile your step again."
            )
        self._link.version += 1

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
        if self._link.gets_windows:
            backend.gradients.apply(self.inner_optimizer, grads, variables)
            self._tell_listeners()
            return
        positions = backend.gradients.positions(self, variables)
        if all(gradient is None for gradient in grads):
            raise ValueError("No gradients provided for any variable.")
        if self._link.holder:
            raise ValueError(
                "`apply` can't add to a window whose batches `fit` or `train_on_batch` "
                "is holding. Call `flush()` first."
            )
        # Keras's optimizers broadcast a scalar.
        shaped = [g if getattr(g, "shape", None) else None for g in grads]
        gradient_sum.check_shapes("grads", shaped, variables)
        weight, known = rest["weight"], running_batch.get()
        if known is None:
            _fit.refuse_plain_training()
        # In a loop of the user's, the weight must stand for the samples too.
        batch = known or Batch(samples=weight)
        weight = batch.weight() if batch.weight else weight
        if self._replicas.are_independent:
            self._peers.note(grads, weight)
        window, pairs = self._window, list(zip(positions, grads, strict=True))
        # If Keras divides each replica's loss by their number, together they count 1.
        replicas, factor = self._replicas.loss_divisor, weight * batch.divisor
        present = window.add(pairs, factor, 1 / (replicas * batch.divisor))
        if spread := window.sums.spread:
            square = window.sums.square(pairs, factor) * replicas**2
            spread.add(square, weight, batch.samples)
        if known is None:
            self._link.unit = None
            self._is_in_users_function |= window.is_traced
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
        self._tell_listeners()

    def _tell_listeners(self) -> None:
        for listener in self._listeners:
            listener()

    def _pending_gradients(self) -> list[Tensor]:
        return self._window.sums.local(self._window.positions)

    def _layers(self) -> list[AccumulatingBatchNormalization]:
        """The accumulating layers whose windows follow the optimizer's."""
        if (model := self._link.model()) is None:
            return _layers.layers_holding(optimizers.built_variables(self))
        kind = AccumulatingBatchNormalization
        return [
            x for x in graph.all_layers(model) if isinstance(x, kind) and x.trainable
        ]

    def _undo_layers(self) -> None:
        for layer in self._layers():
            layer._undo()  # noqa: SLF001

    @backend.compiling.verbatim
    def flush(self) -> None:
        """Closes a partial window: updates with what is pending, if anything is."""
        if self._link.holder:
            self._link.holder.close()
            return
        if not self.built:
            return
        everything = self._window.positions
        for layer in self._layers():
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

    def reset(self) -> None:
        """Drops a partial window, without an update."""
        self._link.forget_window()
        self._length.forget_open_window()
        if self.built:
            self._window.clear()
            for layer in self._layers():
                layer.reset()

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        # A failing `fit` may call this too, and its own error must get through.
        if backend.trainer.is_lost(self.pending_steps):
            return
        # `fit` has ended its last window by now, unless it is failing.
        if not (self._link.holder and self._link.holder.is_fitting):
            self.flush()
        super().finalize_variable_values(var_list)

    def on_update(self, listener: Callable[[], None]) -> bool:
        self._listeners.append(listener)
        return True

    def without_accumulation(self) -> keras.Optimizer:
        return self.inner_optimizer

    def _inner_variables(self, variables: list[Variable]) -> list[Variable]:
        if self.clipper and not self.built:
            _check_is_free(self.clipper, variables)
        return variables

    def _build(self, variables: list[Variable]) -> None:
        spread, dtype = None, sum_dtype(*(variable.dtype for variable in variables))
        if self._updater.monitor.measures_noise:
            spread = noise.Spread(dtype, is_summed=self.reduction == "sum")
        self._window = OpenWindow(variables, self.pending_steps, spread)
        self._link.window = self._window
        self._build_update(variables)
        self._length.build()

    def _build_update(self, variables: list[Variable]) -> None:
        if self.clipper and (model := self._model()) is not None:
            self.clipper.set_model(model)
        self._updater.build(variables)

    def _model(self) -> keras.Model | None:
        model = self._link.model()
        return optimizers.model_building(self) if model is None else model

    def _state(self) -> list[Variable]:
        return [*self._window.variables, *self._updater.variables]

    def _export(self) -> Arrays:
        # A `tf.train.Checkpoint` gives no earlier sign that it is being written.
        if self._link.holder:
            self._link.holder.add_held(with_norms=False)
        arrays = self._updater.export() | self._assignments.export()
        pending = int(self.pending_steps.numpy())
        if self._link.holder:
            warnings.warn(
                f"{pending} batches haven't yet made an update, and are not saved, as "
                "this step needs all of a window's data. Call `flush()` first, or save "
                "between windows.",
                stacklevel=2,
            )
        elif pending and self._replicas.workers > 1:
            # Reading the sums needs every worker, and only one may be saving.
            warnings.warn(
                f"The {pending} pending micro-batches are spread over the workers, and "
                "are not saved. Call `flush()` first, or save between windows.",
                stacklevel=2,
            )
        elif pending:
            arrays |= export("window", self._window.saved) | self._length.export()
            if self._link.unit is not None:
                (arrays["unit"],) = backend.buffers.to_host([self._link.unit])
        return arrays

    def _restore(self, arrays: Arrays) -> None:
        self._link.forget_window()
        self._link.unit = np.array(arrays["unit"]) if "unit" in arrays else None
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
        self._link.forget_window()
        if self.built and not self._window.has_gradient.numpy().any():
            # The window was held as batches, so there is only its count.
            self._window.clear()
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
