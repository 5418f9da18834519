"""A callback that ends each epoch on a whole update."""

from typing import Any

import keras

from gradient_accumulator._checks import Warner
from gradient_accumulator._engine import messages
from gradient_accumulator._keras import graph, iterators, loop, optimizers
from gradient_accumulator.normalization import AccumulatingBatchNormalization
from gradient_accumulator.strategies.optimizer._optimizer import AccumulatingOptimizer


class FlushWindow(keras.callbacks.Callback):
    """Closes a partial window at the end of each epoch, before validation.

    Without it, the optimizer strategy's windows run across epochs. It flushes
    every accumulating optimizer that the model holds, a GAN's two as well, and
    every accumulating layer. It acts first, wherever it stands among the callbacks.
    """

    def on_train_begin(self, logs: Any = None) -> None:
        steps = max((x.steps for x in self._optimizers()), default=1)
        if (batches := iterators.epoch_limit()) < steps:
            Warner()(messages.short_epochs(int(batches), steps))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        loop.after_last_batch(self.model, self._flush)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        loop.check_last_batch_was_seen(self.model)
        # After `fit`'s epoch nothing is left, but a loop of the user's may call this.
        self._flush()

    def _optimizers(self) -> list[AccumulatingOptimizer]:
        held = optimizers.held_by(self.model)
        return [x for x in held if isinstance(x, AccumulatingOptimizer)]

    def _flush(self) -> None:
        for optimizer in self._optimizers():
            optimizer.flush()
        for layer in graph.all_layers(self.model):
            if isinstance(layer, AccumulatingBatchNormalization):
                layer.flush()
