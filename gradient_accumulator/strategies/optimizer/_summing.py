"""Sums the gradients that an optimizer is given, and updates when a window ends."""

from collections.abc import Iterable
from typing import Any

from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._engine.update import gradient_sum
from gradient_accumulator._keras import graph, optimizers
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator.normalization import AccumulatingBatchNormalization, _layers
from gradient_accumulator.strategies.optimizer import _fit
from gradient_accumulator.strategies.optimizer._link import (
    Accumulator,
    Batch,
    link_of,
    running_batch,
)
from gradient_accumulator.strategies.optimizer._peers import Peers


class Summing:
    """For a loop of the user's, and for the batches that a model adds one by one."""

    def __init__(self, optimizer: Accumulator, replicas: Replicas) -> None:
        self._optimizer, self._link = optimizer, link_of(optimizer)
        self._replicas, self._peers = replicas, Peers(replicas)
        self.is_in_users_function = False

    def add(self, grads: list[Tensor], variables: list[Variable], weight: Any) -> None:
        positions = backend.gradients.positions(self._optimizer, variables)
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
        if (known := running_batch.get()) is None:
            _fit.refuse_plain_training()
        # In a loop of the user's, the weight must stand for the samples too.
        batch = known or Batch(samples=weight)
        weight = batch.weight() if batch.weight else weight
        if self._replicas.are_independent:
            self._peers.note(grads, weight)
        window, pairs = self._link.window, list(zip(positions, grads, strict=True))
        # If Keras divides each replica's loss by their number, together they count 1.
        replicas, factor = self._replicas.loss_divisor, weight * batch.divisor
        present = window.add(pairs, factor, 1 / (replicas * batch.divisor))
        if spread := window.sums.spread:
            square = window.sums.square(pairs, factor) * replicas**2
            spread.add(square, weight, batch.samples)
        if known is None:
            self._link.unit = None
            self.is_in_users_function |= window.is_traced
        self._count(present, positions)

    def flush(self) -> None:
        pending, everything = self._optimizer.pending_steps, self._link.window.positions
        for layer in self._layers():
            layer.flush()

        def close() -> None:
            is_open = ops.greater(pending, 0)
            backend.compiling.cond(is_open, lambda: self._close([], everything))

        if self._replicas.are_independent:
            # A process that has run out of data takes part in the others' updates.
            while not self._close_with_peers(everything, is_flushing=True):
                pass
        elif backend.compiling.concrete(pending) != 0:
            self._replicas.run(close)

    def clear(self) -> None:
        self._link.window.clear()
        for layer in self._layers():
            layer.reset()

    def _count(self, present: list[int], passed: Iterable[int]) -> None:
        """Counts a micro-batch, and closes the window if that fills it."""
        pending = backend.buffers.count_up(self._optimizer.pending_steps)
        is_full = self._link.length.is_reached(pending, self._optimizer.iterations)
        if not self._replicas.are_independent:
            backend.compiling.cond(is_full, lambda: self._close(present, passed))
        elif is_full:
            self._close_with_peers(passed, is_flushing=False)

    def _close_with_peers(self, passed: Iterable[int], is_flushing: bool) -> bool:
        """Returns whether all of the processes are flushing."""
        flags = self._link.window.has_gradient
        anywhere, are_done = self._peers.meet(self._optimizer, flags, is_flushing)
        if anywhere.any():
            backend.buffers.assign_control(flags, anywhere)
            self._close([], passed)
        return are_done

    def _close(self, present: list[int], passed: Iterable[int]) -> None:
        """Updates the variables that have had a gradient, such as those `present`.

        Any of those `passed` that have had none get Keras's warning.
        """
        optimizer, window = self._optimizer, self._link.window
        variables = optimizers.built_variables(optimizer)

        def update(gradients: dict[int, Tensor]) -> None:
            positions = sorted({*gradients, *passed})
            self._link.updater.apply(
                optimizer.inner_optimizer,
                [gradients.get(position) for position in positions],
                [variables[position] for position in positions],
                on_skip=self._undo_layers,
                spread=window.sums.spread,
            )

        as_mean = optimizer.reduction == "mean"
        try:
            window.hand_over(update, optimizer.inner_optimizer, present, as_mean)
            window.clear()
        except BaseException:
            # The update has used up the sums, so its window is dropped. Unlike
            # `finally`, this also completes a clearing that was interrupted.
            optimizer.reset()
            raise
        self._link.tell_listeners()

    def _layers(self) -> list[AccumulatingBatchNormalization]:
        """The accumulating layers whose windows follow the optimizer's."""
        if (model := self._link.model()) is None:
            return _layers.layers_holding(optimizers.built_variables(self._optimizer))
        kind = AccumulatingBatchNormalization
        return [
            x for x in graph.all_layers(model) if isinstance(x, kind) and x.trainable
        ]

    def _undo_layers(self) -> None:
        for layer in self._layers():
            layer._undo()  # noqa: SLF001
