"""One wrapped model's training: its held batches, its logs and its saved state."""

import warnings
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.deferred.head import widest
from gradient_accumulator._engine.update import noise
from gradient_accumulator._engine.update.monitor import joined
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import compiled
from gradient_accumulator._keras.saving import Arrays, SavedState
from gradient_accumulator._kernel import Logs
from gradient_accumulator.strategies._contract import refuse_accumulating
from gradient_accumulator.strategies.model._planners import Planners, check_joins
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._steering import Steering
from gradient_accumulator.strategies.model._step import replicas_of


class Accumulation:
    def __init__(self, model: keras.Model, settings: Settings) -> None:
        self._replicas = replicas_of(model)
        self.model = model
        self.settings = settings
        self.planners = Planners(model, settings, self._replicas)
        self.steering = Steering(model, settings, self._replicas)
        self._last_compile = compiled.loss_tracker(model)
        # The batches that `train_on_batch` has given towards the next window.
        self._held: list[Any] = []
        self._held_steps = 0
        self._has_updated = False
        self.bypass = self.planners.bypass
        # A file may hold state even where this has none, such as assigned settings.
        self.is_loading = False
        self.saved = SavedState(self._export, self._restore)
        backend.trainer.checkpoint(self.saved)

    @property
    def has_state(self) -> bool:
        """Whether there is anything to save, or to warn of when saving."""
        return bool(self.settings.updater.saved or self._held or self.steering.export())

    @property
    def divides_tests(self) -> bool:
        """Whether the engine would run a batch to test otherwise than Keras does."""
        own = self.settings
        cuts = own.size or own.finds_size or own.trim_padding or widest(self.model)
        has_bags = own.remat or own.needs_remat or own.batch_norm_mode
        return bool(cuts or has_bags) or self._replicas.total > 1

    def refresh(self, force: bool, for_training: bool) -> None:
        """Forgets what was compiled, if forced or if the model has changed since."""
        model = self.model
        if for_training and model.optimizer is not None:
            refuse_accumulating("optimizer", model.optimizer)
        if self._last_compile is not compiled.loss_tracker(model):
            self._last_compile = compiled.loss_tracker(model)
            self.reset("The model was compiled again")
        self.planners.refresh(force, for_training)

    def reset(self, event: str) -> None:
        self._drop_held(event)
        self.planners.clear()

    def before_fit(self) -> None:
        # This can't wait, as on jax and torch `fit` starts by building the optimizer.
        # There is no optimizer yet if the model's own `fit` is what compiles it.
        refuse_accumulating("optimizer", getattr(self.model, "optimizer", None))
        if self._held:
            self.refresh(force=False, for_training=True)
            self._flush_held()

    def train(self, batches: list[Any], is_window: bool) -> Logs:
        updater = self.settings.updater
        logs = self._update(batches) if is_window else self._hold(*batches)
        if is_window and updater.skip_nonfinite:
            logs["skipped_windows"] = updater.skipped_windows
        return joined(logs, updater.monitor.result())

    def _update(self, batches: list[Any]) -> Logs:
        updater = self.settings.updater
        if updater.monitor.measures_noise:
            self._check_divided(batches)
        logs, has_updated = self.planners.update(batches)
        if has_updated:
            self.steering.windows += 1
            self._has_updated = True
        return logs

    def _check_divided(self, batches: list[Any]) -> None:
        """Refuses a noise scale that, with these settings, no window will ever show."""
        if self._has_updated or self.settings.schedule.most > 1:
            return
        tensors = backend.buffers.to_tensors(list(batches))
        if not Window(
            tensors, self.steering.micro_batch_size, self._replicas
        ).is_divided:
            remedy = "raise `steps`, or lower `micro_batch_size`"
            raise ValueError(noise.refusal_of_one_micro_batch(remedy))

    def _hold(self, batch: Any) -> Logs:
        """Holds the batch back, unless it completes a window."""
        batch = backend.buffers.keep(backend.buffers.to_tensors(batch))
        check_joins(batch, self._held)
        if not self._held:
            self._held_steps = self.steering.steps
        is_last = len(self._held) + 1 >= self._held_steps
        logs = {} if is_last else self.planners.run_early(batch, len(self._held))
        if logs is None:
            logs = self.planners.preview(batch, self._held_steps)
        if not self._held:
            # The logs of a held batch must have the same names as an update's.
            self.build_state()
        self._held.append(batch)
        return self._flush_held() if is_last else logs

    def _flush_held(self) -> Logs:
        batches, self._held = self._held, []
        return self._update(batches) if batches else {}

    def _drop_held(self, event: str) -> None:
        if self._held:
            count, self._held = len(self._held), []
            warnings.warn(
                f"{event}, so {count} batches from `train_on_batch` that hadn't yet "
                "made an update are dropped.",
                stacklevel=2,
            )

    def build_state(self) -> None:
        """Creates the state that a model saves and loads even before it trains."""
        if self.model.built:
            with self._replicas.scope():
                self.settings.updater.build(self.model.trainable_variables)

    def _export(self) -> Arrays:
        if self._held:
            warnings.warn(
                f"{len(self._held)} batches from `train_on_batch` haven't yet made an "
                "update, and are not saved. Save after a multiple of "
                f"{self._held_steps} calls.",
                stacklevel=2,
            )
        return self.settings.updater.export() | self.steering.export()

    def _restore(self, arrays: Arrays) -> None:
        self._drop_held("Weights were loaded")
        self.steering.restore(arrays)
        self.build_state()
        self.settings.updater.restore(arrays)
