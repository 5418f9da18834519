"""Turns a window's gradient into one update: measure, check, clip, apply."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._checks import check_flag
from gradient_accumulator._engine.update.monitor import Monitor, MonitorLike
from gradient_accumulator._engine.update.noise import Spread
from gradient_accumulator._engine.update.sums import is_overwritten
from gradient_accumulator._keras import call_with
from gradient_accumulator._keras.optimizers import (
    loss_scaler,
    report_overflow,
    scales_loss,
    stack,
)
from gradient_accumulator._keras.saving import Arrays, export, restore
from gradient_accumulator._keras.variables import on_assign
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator.clippers import Clipper, ClipperLike, get_clipper
from gradient_accumulator.clippers._contract import prepare, restart


class Updater:
    """The options and the state of the update, which both strategies share."""

    def __init__(
        self, clipper: ClipperLike | None, skip_nonfinite: bool, monitor: MonitorLike
    ) -> None:
        self.skip_nonfinite = check_flag("skip_nonfinite", skip_nonfinite)
        self.monitor = Monitor(monitor)
        self._skipped: list[Variable] = []
        # Counts the clippers. Compiled code is outdated once this has changed.
        self.version = 0
        self.set_clipper(None if clipper is None else get_clipper(clipper))

    def set_clipper(self, clipper: Clipper | None) -> None:
        self.clipper = self.monitor.clipper = clipper
        self.version += 1

    def build(self, variables: Sequence[Variable]) -> None:
        self.monitor.build()
        if self.skip_nonfinite and not self._skipped:
            self._skipped = [
                backend.buffers.control_variable((), "int", "skipped_windows")
            ]
        if self.clipper is not None:
            prepare(self.clipper, [v for v in variables if not is_overwritten(v)])

    @property
    def variables(self) -> list[Variable]:
        return [*self.saved, *self.monitor.variables]

    @property
    def saved(self) -> list[Variable]:
        """As for a metric, a file keeps nothing of the monitor."""
        return [*self._skipped, *(self.clipper.variables if self.clipper else ())]

    @property
    def skipped_windows(self) -> int:
        return sum(int(backend.buffers.control_value(x)) for x in self._skipped)

    def export(self) -> Arrays:
        clipper = self.clipper.variables if self.clipper else []
        return {**export("skipped", self._skipped), **export("clipper", clipper)}

    def restore(self, arrays: Arrays) -> None:
        """What a file lacks starts anew, as the old state is of other weights."""
        if self._skipped and not restore("skipped", self._skipped, arrays):
            backend.buffers.clear(self._skipped)
        clipper = self.clipper
        if not (clipper and clipper.variables):
            return
        if not restore("clipper", clipper.variables, arrays) and restart(clipper):
            warnings.warn(
                f"The loaded weights come with no state for the clipper {clipper!r}, "
                "so it starts anew.",
                stacklevel=2,
            )

    def get_config(self) -> dict[str, Any]:
        clipper = self.clipper and self.clipper.get_config()
        config = {"clipper": clipper, "skip_nonfinite": self.skip_nonfinite}
        return config | ({"monitor": self.monitor.names} if self.monitor.names else {})

    def apply(
        self,
        optimizer: keras.Optimizer,
        gradients: Grads,
        variables: list[Variable],
        also_finite: Sequence[Tensor] = (),
        on_skip: Callable[[], None] = lambda: None,
        spread: Spread | None = None,
    ) -> None:
        """Updates with loss-scaled gradients that are summed over the replicas.

        Under `skip_nonfinite`, the window is also skipped unless this replica's
        `also_finite` are.
        """
        scaler = loss_scaler(optimizer)
        self.start_window()
        self.measure(optimizer, gradients, variables, spread)

        def update() -> None:
            clipped = self.clip(optimizer, gradients, variables)
            hooks = backend.gradients.already_summed(optimizer)
            call_with(hooks, backend.gradients.apply, optimizer, clipped, variables)

        def skip() -> None:
            if scaler:
                report_overflow(scaler)
            if self.skip_nonfinite:
                self.count_skipped()
                on_skip()

        # A scaler checks for itself, but a clipper could hide an overflow from it.
        if not self.skip_nonfinite and not (scaler and self.clipper):
            update()
            return
        finite = _kernel.all_finite([g for g in gradients if g is not None])
        if self.skip_nonfinite and also_finite:
            faulty = 1 - ops.cast(_kernel.all_finite(also_finite), "float32")
            finite = ops.logical_and(finite, backend.replicas.all_sum([faulty])[0] < 1)
        backend.compiling.cond(finite, update, skip)

    def clipped(self, optimizer: Any, gradients: Grads, variables: Any) -> Grads:
        """The gradients for an update that the user's step makes itself."""
        self.measure(optimizer, gradients, variables)
        clipped = self.clip(optimizer, gradients, variables)
        if not (self.clipper and loss_scaler(optimizer)):
            return clipped
        # A scaler checks for itself, but a clipper could hide an overflow from it.
        finite = _kernel.all_finite([g for g in gradients if g is not None])
        pairs = zip(clipped, gradients, strict=True)
        return [g if g is None else ops.where(finite, new, g) for new, g in pairs]

    @property
    def reads_gradients(self) -> bool:
        return bool(self.skip_nonfinite or self.clipper or self.monitor.names)

    def spare_sums(self, variables: Sequence[Variable]) -> dict[int, Variable]:
        """Sums of zeros that a window may use, by these variables' positions."""
        return {}

    def start_window(self) -> None:
        self.monitor.start_window()

    def count_skipped(self) -> None:
        backend.buffers.count_up(self._skipped[0])

    def measure(
        self, optimizer: Any, gradients: Grads, variables: Any, spread: Any = None
    ) -> None:
        if not self.monitor.names:
            return
        if "clipped" in self.monitor.names and not self.clipper:
            _warn_of_own_clipping(optimizer)
        pairs = zip(gradients, variables, strict=True)
        present = [g for g, v in pairs if g is not None and not is_overwritten(v)]
        scale = _loss_scale(optimizer)
        self.monitor.see_gradients(
            present, ops.ones(()) if scale is None else scale, spread
        )

    def clip(
        self, optimizer: Any, gradients: Grads, variables: Sequence[Variable]
    ) -> Grads:
        scale = _loss_scale(optimizer)

        def scaled(gradient: Tensor, by: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
            if gradient is None or scale is None:
                return gradient
            return by(gradient, ops.cast(scale, gradient.dtype))

        # Each gradient is replaced in turn, so that the one before can be freed.
        gradients = list(gradients)
        if self.clipper is not None:
            chosen = [i for i, v in enumerate(variables) if not is_overwritten(v)]
            unscaled = [scaled(gradients[i], ops.divide) for i in chosen]
            hooks = [on_assign(self._check_is_listed)] * backend.trainer.is_stateless
            owners = [variables[i] for i in chosen]
            clipped = call_with(
                hooks, self.monitor.watch, self.clipper, unscaled, owners
            )
            del unscaled
            # The user's optimizer will unscale the gradients, so scale them again.
            for position in chosen:
                gradients[position] = scaled(clipped.pop(0), ops.multiply)
        if scale is None:
            for position, variable in enumerate(variables):
                gradient = gradients[position]
                if gradient is not None and gradient.dtype != variable.dtype:
                    gradients[position] = ops.cast(gradient, variable.dtype)
        return gradients

    def _check_is_listed(self, variable: Variable) -> None:
        if all(variable is not known for known in self.variables):
            raise ValueError(
                f"The clipper {self.clipper!r} writes to {variable.path!r}, which a "
                "step on jax doesn't keep. Make that variable with `add_variable`; for "
                "a `SeedGenerator`, its `state`."
            )


def _loss_scale(optimizer: Any) -> Tensor | None:
    return optimizer.scale_loss(ops.ones(())) if scales_loss(optimizer) else None


def _warn_of_own_clipping(optimizer: Any) -> None:
    kinds = {"clipvalue": "value", "clipnorm": "norm", "global_clipnorm": "global_norm"}
    for option, name in kinds.items():
        if any(getattr(inner, option, None) for inner in stack(optimizer)):
            warnings.warn(
                "The log `clipped` counts what `clipper` does, and not the optimizer's "
                f'`{option}`. Pass `clipper=get_clipper("{name}", limit=...)` instead.',
                stacklevel=2,
            )
