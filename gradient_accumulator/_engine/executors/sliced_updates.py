"""Steps in on the updates that a sliced step makes itself.

Each one's gradients are combined over the replicas, measured, checked and clipped, as
`Updater.apply` does on the other routes.
"""

import warnings
from typing import Any

from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._backends.slices import each, placed, present
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._engine.update.overflow import as_in_float16
from gradient_accumulator._keras import graph, optimizers
from gradient_accumulator._keras.variables import Sandbox, state_variable
from gradient_accumulator._kernel import Tensor, Variable


class SlicedUpdates:
    """For one step. `start` and `end` enclose each run of its code.

    Attributes:
        may_skip: Whether a window that isn't finite is to be skipped.
        is_finite: If so, a variable that gradients which aren't finite set to False.
    """

    def __init__(self, step: Step) -> None:
        self._step, self._model, self._updater = step, step.model, step.updater
        self.may_skip = step.needs_gradients and self._updater.skip_nonfinite
        self._optimizers: dict[int, Any] = {}
        # What the clipper and the monitor have written in this run, on jax.
        self._written: dict[int, tuple[Variable, Tensor]] = {}
        self._has_run = False
        with backend.compiling.outside_trace(), step.replicas.scope():
            self.is_finite = state_variable((), "bool", "is_finite")
        self.build()

    @property
    def is_outdated(self) -> bool:
        """Whether the clipper has been replaced since `build`."""
        return self._version != self._updater.version

    def build(self) -> None:
        self._version = self._updater.version
        with backend.compiling.outside_trace(), self._step.replicas.scope():
            self._updater.monitor.build()
            if graph.is_built(self._model):
                self._updater.build(self._model.trainable_variables)

    def build_for(self, optimizer: Any, variables: list[Variable]) -> None:
        """Builds what an optimizer's first update needs."""
        if id(optimizer) not in self._optimizers:
            with backend.compiling.outside_trace():
                if not optimizer.built:
                    optimizer.build(variables)
                if not (self._optimizers or self._updater.saved):
                    self._updater.build(self._model.trainable_variables)
            self._optimizers[id(optimizer)] = optimizer

    def start(self) -> None:
        if self._step.needs_gradients:
            self._updater.start_window()
        self._written = {}

    def end(self) -> None:
        while self._written:
            variable, value = self._written.popitem()[1]
            variable.assign(value)

    def gradients_for(
        self, optimizer: Any, gradients: Grads, variables: list[Variable]
    ) -> Grads:
        """What one of Keras's optimizers is to apply, in place of these."""
        # As everywhere in this library, a sparse gradient's repeated rows are summed.
        gradients = [g if g is None else backend.gradients.dense(g) for g in gradients]
        # The updater needs the sum over TensorFlow's replicas, which Keras takes later.
        replicas = self._step.replicas
        summands = replicas.loss_divisor if self._updater.reads_gradients else 1
        if replicas.are_independent or summands > 1:
            gradients = self._over_replicas(gradients)
        if summands == 1:
            return self._clipped(optimizer, gradients, variables)
        gradients = each(lambda g: g * summands, gradients)
        return each(
            lambda g: g / summands, self._clipped(optimizer, gradients, variables)
        )

    def average_in_place(self, optimizer: Any) -> None:
        """Gives a framework's own optimizer the mean of the processes' gradients."""
        if self._step.replicas.are_independent:
            gradients = backend.trainer.gradients_in(optimizer)
            for own, mean in zip(
                gradients, self._over_replicas(gradients), strict=True
            ):
                if own is not None:
                    backend.slices.put_back(own, mean)

    def _over_replicas(self, gradients: Grads) -> Grads:
        """The mean of the replicas' gradients."""
        replicas, own = self._step.replicas, present(gradients)
        sums = replicas.all_sum([gradient for _, gradient in own])
        means = [total / replicas.total for total in sums]
        return placed(means, [i for i, _ in own], len(gradients))

    def _clipped(self, optimizer: Any, gradients: Grads, variables: Any) -> Grads:
        gradients = as_in_float16(self._model, optimizer, gradients, variables)
        if self.may_skip and (own := [g for _, g in present(gradients)]):
            is_finite = _kernel.all_finite(own)
            self.is_finite.assign(ops.logical_and(self.is_finite, is_finite))
        if not backend.trainer.is_stateless:
            return self._updater.clipped(optimizer, gradients, variables)
        # The step may be in a scope of its own, which would drop these writes.
        with Sandbox(self._written.values()) as sandbox:
            clipped = self._updater.clipped(optimizer, gradients, variables)
        self._written |= {id(pair[0]): pair for pair in sandbox.writes}
        return clipped

    def kept_by_skip(self) -> list[Variable]:
        """The variables that aren't put back when a window is skipped."""
        # A loss scaler must remember that it overflowed.
        scalers = filter(None, map(optimizers.loss_scaler, self._optimizers.values()))
        kept = [v for x in scalers for v in (x.dynamic_scale, x.step_counter)]
        # The norm of the skipped window is what shows why it was skipped.
        return [*kept, self._updater.monitor.logs().get("gradient_norm")]

    def warn_if_none(self) -> None:
        """Warns of idle options, if the first run has used no optimizer of Keras's."""
        model, updater = self._model, self._updater
        is_first, self._has_run = not self._has_run, True
        if is_first and self._step.needs_gradients and not self._optimizers:
            updater.build(model.trainable_variables)
            unused = {
                "`clipper` had nothing to clip": updater.clipper,
                "`monitor` had nothing to log": updater.monitor.names,
            }
            for what in filter(unused.get, unused):
                warnings.warn(
                    f"{what}, as `{type(model).__name__}.train_step` used none of "
                    "Keras's optimizers.",
                    stacklevel=2,
                )
