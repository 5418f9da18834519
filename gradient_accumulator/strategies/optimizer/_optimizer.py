"""The accumulating optimizer as users and Keras see it: its settings and methods."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import check_choice, warn_of_assigning
from gradient_accumulator._engine.update import gradient_sum, noise
from gradient_accumulator._engine.update.monitor import Monitor, MonitorLike
from gradient_accumulator._engine.update.updater import Updater
from gradient_accumulator._keras import optimizers
from gradient_accumulator._keras.saving import Arrays
from gradient_accumulator._kernel import Tensor, Variable, sum_dtype
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator._schedule import Schedule, StepsLike
from gradient_accumulator.clippers import Clipper, ClipperLike, get_clipper
from gradient_accumulator.clippers._contract import serves_others
from gradient_accumulator.optimizers import OptimizerWrapper, get_optimizer
from gradient_accumulator.optimizers._wrapper import ASSIGNABLE
from gradient_accumulator.strategies._assignments import Assignments
from gradient_accumulator.strategies._contract import refuse_accumulating
from gradient_accumulator.strategies.optimizer import _fit, _saving
from gradient_accumulator.strategies.optimizer._length import WindowLength
from gradient_accumulator.strategies.optimizer._link import Link
from gradient_accumulator.strategies.optimizer._open_window import OpenWindow
from gradient_accumulator.strategies.optimizer._summing import Summing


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
            raise ValueError(noise.refusal_of_one_micro_batch("raise `steps`"))
        optimizer = get_optimizer("optimizer", optimizer)
        refuse_accumulating("optimizer", optimizer)
        super().__init__(optimizer, name)
        self._length = WindowLength(schedule)
        self.reduction = reduction
        self._updater = updater
        self._assignments = Assignments(self._assignable)
        # Keras's `__setattr__` would track the variable.
        pending = backend.buffers.control_variable((), "int", "pending_steps")
        self.__dict__.update(pending_steps=pending)
        self._link = Link(updater, self._length)
        self._summing = Summing(self, self._replicas)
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
        if self._summing.is_in_users_function:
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
            self._link.tell_listeners()
        else:
            self._summing.add(grads, variables, rest["weight"])

    def _pending_gradients(self) -> list[Tensor]:
        return self._link.window.sums.local(self._link.window.positions)

    @backend.compiling.verbatim
    def flush(self) -> None:
        """Closes a partial window: updates with what is pending, if anything is."""
        if self._link.holder:
            self._link.holder.close()
        elif self.built:
            self._summing.flush()

    def reset(self) -> None:
        """Drops a partial window, without an update."""
        self._link.forget_window()
        self._length.forget_open_window()
        if self.built:
            self._summing.clear()

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        # A failing `fit` may call this too, and its own error must get through.
        if backend.trainer.is_lost(self.pending_steps):
            return
        # `fit` has ended its last window by now, unless it is failing.
        if not (self._link.holder and self._link.holder.is_fitting):
            self.flush()
        super().finalize_variable_values(var_list)

    def on_update(self, listener: Callable[[], None]) -> bool:
        self._link.listeners.append(listener)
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
        self._link.window = OpenWindow(variables, self.pending_steps, spread)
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
        return [*self._link.window.variables, *self._updater.variables]

    def _export(self) -> Arrays:
        window = _saving.export_window(self, self._replicas)
        return self._updater.export() | self._assignments.export() | window

    def _restore(self, arrays: Arrays) -> None:
        self._link.forget_window()
        self._assignments.restore(arrays, self)
        self._updater.restore(arrays)
        _saving.restore_window(self, self._replicas, arrays)

    def set_weights(self, weights: Sequence[Any]) -> None:
        super().set_weights(weights)
        _saving.take_up_weights(self)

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
