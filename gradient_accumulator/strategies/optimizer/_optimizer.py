"""An optimizer that applies one update per window of gradients."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import (
    check_choice,
    check_number,
    check_steps,
    warn_of_overfull,
)
from gradient_accumulator._engine.sums import Sums
from gradient_accumulator._engine.update import Updater
from gradient_accumulator._keras import optimizers, state_variable
from gradient_accumulator._keras.saving import Arrays, export, restore
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator.clippers import Clipper, ClipperLike
from gradient_accumulator.clippers._contract import serves_others
from gradient_accumulator.optimizers import OptimizerWrapper, get_optimizer
from gradient_accumulator.strategies._contract import refuse_accumulating
from gradient_accumulator.strategies.optimizer._fit_watch import FitWatch

_CHANGING_VARIABLES = (
    "A compiled step gave this optimizer no gradient for a variable that had one "
    "earlier in the window. Pass zeros for it, use one optimizer for each set of "
    "variables, or run eagerly."
)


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
        steps: Calls of ``apply`` per update, from 1 to ``2**20``.
        clipper: Clips the window's gradient; anything that ``get_clipper`` takes.
        reduction: ``"mean"``, or ``"sum"`` for a loss that sums over its samples.
        skip_nonfinite: Whether to drop a window whose gradient isn't finite.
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
        steps: int,
        clipper: ClipperLike | None = None,
        reduction: str = "mean",
        skip_nonfinite: bool = False,
        name: str | None = None,
    ) -> None:
        steps = check_steps(steps)
        check_choice("reduction", reduction, ("mean", "sum"))
        updater = Updater(clipper, skip_nonfinite)
        optimizer = get_optimizer("optimizer", optimizer)
        refuse_accumulating("optimizer", optimizer)
        super().__init__(optimizer, name)
        self.steps = steps
        self.reduction = reduction
        self._updater = updater
        self._watch = FitWatch(self)
        # Keras's `__setattr__` would track the variable and wrap the containers.
        self.__dict__.update(
            pending_steps=state_variable((), "int32", "pending_steps"),
            _listeners=[],
            _ever_given=set(),
        )

    @property
    def clipper(self) -> Clipper | None:
        """The clipper, if any."""
        return self._updater.clipper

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
        super().apply(grads, variables, weight=_checked(weight))

    def _apply(
        self, grads: list[Tensor], variables: list[Variable], **rest: Any
    ) -> None:
        positions = backend.gradients.positions(self, variables)
        if all(gradient is None for gradient in grads):
            raise ValueError("No gradients provided for any variable.")
        _check_shapes(grads, variables)
        self._watch.step()
        weight = rest["weight"]
        may_be_zero = not isinstance(weight, float) or not weight
        # Keras divides each replica's loss by their number, so together they count 1.
        pairs, counts = zip(positions, grads, strict=True), 1 / self._replicas.total
        present = sorted(self._sums.add(pairs, weight, may_be_zero, counts))
        self._ever_given.update(present)
        known = backend.compiling.concrete(self._given)
        if known is None or not known[present].all():
            self._given.assign(ops.maximum(self._given, self._flags(present)))
        pending = self.pending_steps.value + 1
        self.pending_steps.assign(pending)
        is_full = pending >= self.steps
        backend.compiling.cond(is_full, lambda: self._close(present, positions))

    def _flags(self, positions: Iterable[int]) -> Tensor:
        flags = np.zeros(self._given.shape, "float32")
        flags[list(positions)] = 1
        return flags

    def _close(self, present: list[int], passed: Iterable[int] = ()) -> None:
        """Updates the variables at `present`; those `passed` get Keras's warning."""
        known = backend.compiling.concrete(self._given)
        if known is not None:
            present = np.flatnonzero(known).tolist()
        elif len(present) < self._given.shape[0]:
            backend.compiling.require(
                ops.all(self._given <= self._flags(present)), _CHANGING_VARIABLES
            )
        gradients = self._sums.read(present, as_mean=self.reduction == "mean")
        variables = optimizers.built_variables(self)
        positions = sorted({*present, *passed})
        self._updater.apply(
            self.inner_optimizer,
            [gradients.get(position) for position in positions],
            [variables[position] for position in positions],
            on_skip=self._undo_layers,
        )
        self._clear()
        for listener in self._listeners:
            listener()

    def _pending_gradients(self) -> list[Tensor]:
        positions = range(self._given.shape[0])
        found = self._sums.read(positions, as_mean=False, is_local=True)
        return [found[position] for position in positions]

    def _undo_layers(self) -> None:
        for layer in self._watch.layers():
            layer._undo()  # noqa: SLF001

    def _clear(self) -> None:
        self._sums.clear()
        backend.buffers.clear([self._given, self.pending_steps])

    @backend.compiling.verbatim
    def flush(self) -> None:
        """Closes a partial window: updates with what is pending, if anything is."""
        if not self.built:
            return
        everything = range(self._given.shape[0])
        present = sorted(self._ever_given or everything)
        for layer in self._watch.layers():
            layer.flush()

        def close() -> None:
            is_open = ops.greater(self.pending_steps, 0)
            backend.compiling.cond(is_open, lambda: self._close(present, everything))

        if backend.compiling.concrete(self.pending_steps) != 0:
            self._replicas.run(close)
        self._watch.check_sizes()

    def reset(self) -> None:
        """Drops a partial window, without an update."""
        if self.built:
            self._clear()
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
        clipper = None if self.built else self.clipper
        if clipper and clipper.variables and serves_others(clipper, variables):
            raise ValueError(
                "`clipper` holds state for other variables. Received: "
                f"clipper={clipper!r}. Give each optimizer its own."
            )
        return variables

    def _build(self, variables: list[Variable]) -> None:
        self._sums = Sums(variables)
        self._updater.build(variables)
        self._watch.build()
        # This marks the variables that have had a gradient in this window.
        self.__dict__["_given"] = state_variable([len(variables)], "float32", "given")

    def _window(self) -> list[Variable]:
        return [self.pending_steps, self._given, *self._sums.variables]

    def _state(self) -> list[Variable]:
        return [*self._window(), *self._updater.variables]

    def _export(self) -> Arrays:
        arrays = self._updater.export()
        pending = int(self.pending_steps.numpy())
        if pending and self._replicas.workers > 1:
            # Reading the sums needs every worker, and only one may be saving.
            warnings.warn(
                f"The {pending} pending micro-batches are spread over the workers, and "
                "are not saved. Call `flush()` first, or save between windows.",
                stacklevel=2,
            )
        elif pending:
            arrays |= export("window", self._window())
        return arrays

    def _restore(self, arrays: Arrays) -> None:
        self._watch.keep_open_window()
        self._updater.restore(arrays)
        if not restore("window", self._window(), arrays):
            self._clear()
        self._drop_overfull()

    def set_weights(self, weights: Sequence[Any]) -> None:
        super().set_weights(weights)
        self._drop_overfull()

    def _drop_overfull(self) -> None:
        if (pending := int(self.pending_steps.numpy())) >= self.steps:
            self._clear()
            warn_of_overfull(self.name, pending, self.steps)

    def get_config(self) -> dict[str, Any]:
        own = {"steps": self.steps, "reduction": self.reduction}
        return {**super().get_config(), **own, **self._updater.get_config()}


def _checked(weight: Any) -> Any:
    is_array = isinstance(weight, np.ndarray | keras.Variable) or ops.is_tensor(weight)
    if not is_array:
        return check_number("weight", weight)
    if len(weight.shape):
        raise ValueError(
            f"`weight` must be a scalar. Received: a weight of shape "
            f"{tuple(weight.shape)}."
        )
    known = backend.compiling.concrete(weight)
    if known is None:
        return weight
    value = known.item()
    return check_number("weight", value if isinstance(value, numbers.Real) else weight)


def _check_shapes(grads: Sequence[Tensor], variables: Sequence[Variable]) -> None:
    for gradient, variable in zip(grads, variables, strict=True):
        shape = getattr(gradient, "shape", None)
        if not shape or None in tuple(shape) or tuple(shape) == tuple(variable.shape):
            continue
        raise ValueError(
            f"A gradient in `grads` must have its variable's shape, {variable.shape}. "
            f"Received: shape {tuple(shape)} for {variable.name!r}."
        )
