"""The training of a model whose optimizers accumulate: where each batch goes.

A batch is *held* until its window is full, and the engine then runs that window as
under the model strategy. Or it is *added*: the step runs on it at once, and its
gradients go into the optimizers' sums. That is for the following.

- `train_on_batch`, where adding is exact, so that a file can keep the open window.
- A window of `fit` inside which a callback saves one, for the same reason.
- The rest of a window whose sums exist already, as in such a file.
- A step whose windows the engine can't run: see `has_windows`.
"""

import functools
import weakref
from typing import Any

import keras
import numpy as np
from optree import tree_structure

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import Refusal
from gradient_accumulator._engine.update.monitor import Monitor
from gradient_accumulator._keras import compiled
from gradient_accumulator._keras.iterators import Batches
from gradient_accumulator._keras.step_optimizers import accumulators
from gradient_accumulator._kernel import Logs, Tensor
from gradient_accumulator.normalization import _windowed as windowed
from gradient_accumulator.strategies.model._bypass import Bypass
from gradient_accumulator.strategies.model._planners import (
    Planners,
    check_joins,
    unlike_batches,
)
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._step import any_replicas_of
from gradient_accumulator.strategies.optimizer._batch_step import BatchStep
from gradient_accumulator.strategies.optimizer._link import Accumulator, link_of
from gradient_accumulator.strategies.optimizer._updaters import OptimizersUpdater

_NOISE = (
    '`monitor` holds "noise_scale", which needs a gradient for each batch. So the step '
    "runs on each batch, and that is exact only for one update from a mean over equal "
    'batches. Leave out "noise_scale".'
)
_SHARDED = (
    "On several processes, `ModelParallel` can't run a window as one batch, and this "
    "step isn't known to be a plain mean over samples, so its batches can't be added "
    "up. Train in one process, or use `DataParallel`."
)


class Training:
    """Lasts until the model is compiled again.

    `used` has the accumulating optimizers of its step, and None for any other.
    """

    def __init__(self, model: keras.Model, used: list[Accumulator | None]) -> None:
        self.model, self.used = model, used
        self.optimizers = [x for x in used if x is not None]
        self._links = list(map(link_of, self.optimizers))
        settings = Settings()
        settings.updater = OptimizersUpdater(self.optimizers)
        settings.check_optimizer = self._check_optimizer
        replicas = any_replicas_of(model)
        self._is_sharded = replicas.spans_processes
        self.planners = Planners(model, settings, replicas)
        self._batch_step = BatchStep(model, settings, self.optimizers)
        own = compiled.overrides(model, "train_step") or len(used) > 1
        self._measures_noise_by_batch = own and any(
            x.monitor.measures_noise for x in self.optimizers
        )
        is_sum = any(x.reduction == "sum" for x in self.optimizers)
        self._is_plain_sum = is_sum and not _has_summed_loss(model)
        self.held = Batches()
        # Those of the latest batch or window that has run, if any has.
        self.logs: Logs | None = None
        self.is_fitting = False
        # Whether the optimizers have sums. None says that they must be asked.
        self._has_sums: bool | None = None
        # That of the batch whose step was found to add up.
        self._structure: Any = None

    @property
    def has_windows(self) -> bool:
        """Whether the engine can run them."""
        is_barred = (
            self._is_plain_sum or self._measures_noise_by_batch or self._is_sharded
        )
        return self.ends_with_epochs and not is_barred

    @property
    def ends_with_epochs(self) -> bool:
        """Whether all of the step's optimizers update after the same batches."""
        pairs = [link.length.schedule.pairs for link in self._links]
        is_alike = bool(pairs) and pairs.count(pairs[0]) == len(pairs)
        return is_alike and len(pairs) == len(self.used)

    @property
    def steps(self) -> int:
        """The length of the open window, or else of the next."""
        if len(self.optimizers) == 1 or self._links[0].length.is_constant:
            return int(self.optimizers[0].steps)
        # A critic may make several updates in each window.
        return int(min(self.optimizers, key=lambda x: int(x.iterations.numpy())).steps)

    @functools.cached_property
    def monitors(self) -> dict[str, Monitor]:
        """Each by the prefix of its logs, which is empty unless there are several."""
        if len(self.optimizers) == 1:
            return {"": self.optimizers[0].monitor}
        # The `name` of each is the same, unless the user has given one.
        keys = {id(x): key for key, x in _named_parts(self.model)}
        return {
            keys.get(id(x), f"optimizer_{i}") + "_": x.monitor
            for i, x in enumerate(self.optimizers)
        }

    def start(self, is_fit: bool) -> None:
        """To be called ahead of each `fit` and `train_on_batch`."""
        for link in self._links:
            if link.holder not in (None, self):
                self._take_over(link.holder)
            link.model = weakref.ref(self.model)
        self.forget_count()
        if is_fit and self.held:
            self.refresh(force=False)
            self.close()
        # Where each process has data of its own, only the engine can add that up.
        replicas = self.planners.replicas
        is_apart = self.has_windows and replicas.are_independent
        if is_apart and replicas.anywhere(self._is_open()):
            for optimizer in self.optimizers:
                optimizer.flush()
            self.forget_count()

    def _take_over(self, other: Any) -> None:
        if other.model is not self.model:
            raise ValueError(
                f"The optimizer is inside a window of the model {other.model.name!r}. "
                "Call its `flush()` first, or give each model an optimizer of its own."
            )
        self.held[:] = other.release()
        self._show_held()

    def refresh(self, force: bool) -> None:
        self.planners.refresh(force, for_training=True)
        with self.planners.replicas.scope():
            for optimizer in self.optimizers:
                optimizer.monitor.build()
        if force:
            settings = self.planners.settings
            self._batch_step = BatchStep(self.model, settings, self.optimizers)

    def train(self, batches: list[Any], is_fit: bool) -> Logs:
        """Takes the next batches of a `fit`, or the one of a `train_on_batch`."""
        batches = batches if isinstance(batches, Batches) else Batches(batches)
        while batches:
            batch = batches.pop(0)
            if self.held or not self._try_to_add(batch, is_fit):
                self._hold(batch, batches.are_stacked, is_fit)
        if batches.are_last and self.ends_with_epochs:
            self.flush()
        if self.held:
            if not batches.are_safe:
                # The loader may write to this one next. The others are kept already.
                self.held[-1] = backend.buffers.keep(self.held[-1])
            self._show_held()
            if is_fit and self.logs is None:
                self._preview_unseen()
        return self.logs or {}

    def _try_to_add(self, batch: Any, is_fit: bool) -> bool:
        if self._measures_noise_by_batch:
            self.planners.warn(_NOISE)
        if not (self.has_windows or (self._is_sharded and self.ends_with_epochs)):
            self._add(batch, None)
            return True
        if self._is_open():
            self._check_adds_up(batch)
            self._add(batch, self._links[0].unit)
            return True
        is_for_engine = is_fit or self.planners.replicas.workers > 1
        if is_for_engine and not self._is_sharded:
            return False
        with self.planners.with_facts(batch) as facts:
            is_exact = self._batch_step.is_exact(facts, batch)
            self._structure = tree_structure(batch) if is_exact else None
            if self._is_sharded and not (is_exact or self._is_plain_sum):
                raise Refusal(_SHARDED)
            if is_exact or self._is_sharded:
                self._add(batch, self._first_unit() if is_exact else None)
        return is_exact or self._is_sharded

    def _check_adds_up(self, batch: Any) -> None:
        """A batch with more in it, such as sample weights, may change the counts."""
        if self._structure in (None, structure := tree_structure(batch)):
            return
        with self.planners.with_facts(batch) as facts:
            if not self._batch_step.is_exact(facts, batch):
                raise unlike_batches(structure, self._structure)

    def forget_count(self) -> None:
        self._has_sums = None

    def _is_open(self) -> bool:
        """Reading the count waits for the device, so it is done only after a change."""
        if self._has_sums is None:
            counts = (
                backend.buffers.control_value(x.pending_steps) for x in self.optimizers
            )
            self._has_sums = not self.held and any(map(int, counts))
        return self._has_sums

    def _add(self, batch: Any, unit: Tensor | None) -> None:
        self._has_sums = None
        with self.planners.bypass.ignored(self._inner_bypasses):
            self.logs, unit = self._batch_step.run(batch, unit)
        for link in self._links:
            link.unit = unit
        if self._listeners and not self._is_open():
            self._end_window()

    def _hold(self, batch: Any, are_stacked: bool, is_fit: bool) -> None:
        is_last = len(self.held) + 1 >= self.steps
        if not is_fit:
            batch = backend.buffers.to_tensors(batch)
            check_joins(batch, self.held)
            if not is_last:
                self.logs = self.planners.preview(batch, self.steps)
        self.held.are_stacked = are_stacked
        self.held.append(batch)
        if is_last:
            self.close()

    def add_held(self, with_norms: bool) -> None:
        """`with_norms` says that batch norm's own window is yet to be saved."""
        if not self.held or self.planners.replicas.workers > 1:
            return
        with self.planners.with_facts(self.held[0]) as facts:
            has_norms = facts.dry_run and facts.dry_run.calls.pooled_layers
            if has_norms and not with_norms:
                return
            if self._batch_step.is_exact(facts, self.held[0]):
                unit, self._structure = self._first_unit(), tree_structure(self.held[0])
                for batch in self.release():
                    self._add(batch, unit)
                    unit = self._links[0].unit

    def _first_unit(self) -> Tensor | None:
        """The `unit` with which `BatchStep.run` opens a window. A sum needs none."""
        is_mean = self.optimizers[0].reduction == "mean"
        return np.zeros((), self._batch_step.dtype) if is_mean else None

    def _preview_unseen(self) -> None:
        """Gives the first batches of a `fit` logs, and leaves no trace in training."""
        with backend.slices.aside():
            logs = self.planners.preview(self.held[-1], self.steps)
        # A result may share its memory with the metric.
        arrays = keras.tree.map_structure(keras.ops.convert_to_numpy, logs)
        self.logs = keras.tree.map_structure(np.copy, arrays)
        self.model.reset_metrics()

    def _show_held(self) -> None:
        """Has the optimizers count the held batches, and know who has them."""
        for optimizer, link in zip(self.optimizers, self._links, strict=True):
            if self.held or link.holder is self:
                count = np.array(len(self.held), optimizer.pending_steps.dtype)
                backend.buffers.assign_control(optimizer.pending_steps, count)
                link.holder = self if self.held else None

    def release(self) -> list[Any]:
        batches, self.held = self.held, Batches()
        self._show_held()
        return batches

    def close(self) -> None:
        if not (batches := self.release()):
            return
        try:
            for link in self._links:
                link.gets_windows = True
            self.logs, _ = self.planners.update(batches)
        except BaseException:
            # The engine may have left a part of the window in the optimizers' sums.
            self.drop()
            raise
        finally:
            for link in self._links:
                link.gets_windows = False

    def flush(self) -> None:
        """Ends the open window, whether that is held or added."""
        self.close()
        self.forget_count()
        was_open = self._is_open()
        # Where batches are only added, another process may have sums for this one.
        if was_open or not self.has_windows:
            for optimizer in self.optimizers:
                optimizer.flush()
            self._has_sums = False
            if was_open:
                self._end_window()

    def drop(self) -> None:
        self.release()
        for optimizer in self.optimizers:
            optimizer.reset()
        self._has_sums = None

    @functools.cached_property
    def _listeners(self) -> list[keras.Layer]:
        return windowed.listeners(self.model)

    @functools.cached_property
    def _inner_bypasses(self) -> list[Bypass]:
        return self.planners.bypass.inner_ones()

    def _end_window(self) -> None:
        for layer in self._listeners:
            layer.on_window_end()

    def _check_optimizer(self, outer: Any) -> None:
        own = set(map(id, self.optimizers))
        if not own.issuperset(map(id, accumulators(outer))):
            raise Refusal(
                f"`{type(self.model).__name__}.train_step` runs once for each window, "
                f"as its optimizers accumulate, but it also uses {outer.name!r}. Keep "
                "that optimizer in an attribute of the model, other than `optimizer`."
            )


def _has_summed_loss(model: keras.Model) -> bool:
    """Whether the sum of the batches' gradients is meant to be the large batch's."""
    if any(compiled.overrides(model, x) for x in ("train_step", "compute_loss")):
        return False
    reductions = (
        getattr(x, "reduction", "mean") for x in keras.tree.flatten(model.loss)
    )
    return all(x in ("sum", "none", None) for x in reductions)


def _named_parts(model: keras.Model) -> list[tuple[str, Any]]:
    """The model's public attributes, and the entries of those that are dicts."""
    public = ((name, x) for name, x in vars(model).items() if not name.startswith("_"))
    return [
        pair
        for name, value in public
        for pair in (value.items() if isinstance(value, dict) else [(name, value)])
    ]
