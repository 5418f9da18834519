"""What Keras's loop needs from the engine to take windows, under either strategy."""

from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.deferred.head import Head
from gradient_accumulator._engine.window import filled_up
from gradient_accumulator._keras.compiled import overrides
from gradient_accumulator._keras.optimizers import learning_rates
from gradient_accumulator.strategies.model._planners import Planners


class EngineLoop(backend.trainer.loop):  # type: ignore[name-defined]
    def _engine_planners(self) -> Planners:
        raise NotImplementedError

    def _engine_replicas(self) -> Replicas:
        return self._engine_planners().replicas

    def _micro_batch_size(self) -> int | None:
        return self._engine_planners().settings.size

    def _keep(self, batch: Any) -> Any:
        return backend.buffers.keep(batch)

    def _may_chunk_head(self, batch: Any) -> bool:
        model = self._engine_planners().model
        return not overrides(model, "train_step") and bool(Head.guess(model, [batch]))

    def _has_own_data(self) -> bool:
        return self._engine_replicas().are_independent

    def _first_of_any(self, batch: Any) -> Any:
        return self._engine_replicas().first(batch)

    def _filled_up(self, batches: list[Any], steps: int) -> list[Any]:
        batches = backend.buffers.to_tensors(batches)
        rates = learning_rates(getattr(self, "optimizer", None))
        return filled_up(
            batches, self._engine_replicas(), steps=steps, learning_rate=rates
        )

    def _check_equal_batches(self, batch: Any) -> None:
        shapes = tuple(getattr(x, "shape", None) for x in keras.tree.flatten(batch))
        if len(set(self._engine_replicas().exchange("a batch to test", shapes))) > 1:
            raise ValueError(
                "On jax, Keras runs a model's own `test_step` on all processes' "
                "batches together, but they differ in number or in size. Batch with "
                "`drop_remainder=True`, or move the step's work to `compute_loss` and "
                "`compute_metrics`."
            )

    def _on_limited_epochs(self, batches: int) -> None:
        if batches < (steps := self._next_windows()[0]):
            self._engine_planners().warn(messages.short_epochs(batches, steps))

    def _runs_tests(self) -> bool:
        # On several processes of jax, only Keras can run a step of the user's.
        is_apart = backend.trainer.is_stateless and self._engine_replicas().total > 1
        return not (is_apart and overrides(self._looping_model(), "test_step"))
