"""One wrapped model's training: which batches make a window, and at what size."""

import warnings
from typing import Any, Literal, NamedTuple

import keras
from optree import tree_structure

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import Warner
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.analysis.harness import is_final
from gradient_accumulator._engine.route import Route
from gradient_accumulator._engine.run import Planner
from gradient_accumulator._engine.update import noise
from gradient_accumulator._engine.update.monitor import joined
from gradient_accumulator._engine.window import UncutWindow, Window
from gradient_accumulator._keras import attributes, compiled, graph, loop, random
from gradient_accumulator._keras.iterators import Batches
from gradient_accumulator._keras.saving import Arrays, SavedState
from gradient_accumulator._kernel import Logs
from gradient_accumulator.normalization import _windowed as windowed
from gradient_accumulator.normalization import run_in_place
from gradient_accumulator.strategies._contract import refuse_accumulating
from gradient_accumulator.strategies.model._bypass import Bypass
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._steering import Steering
from gradient_accumulator.strategies.model._step import ModelStep, replicas_of

# `SumExecutor` explains the preview.
Kind = Literal["train", "test", "preview"]


class _Made(NamedTuple):
    """A planner, and what it was made for."""

    planner: Planner
    # The structure of its batches, and whether it may have to run a window again.
    key: Any
    setup: list[Any]
    is_traced: bool
    # The layers that are told of each window's end.
    listeners: list[keras.Layer]
    inner_ones: list[Bypass]


class Accumulation:
    def __init__(self, model: keras.Model, settings: Settings) -> None:
        self._replicas = replicas_of(model)
        self.model = model
        self.settings = settings
        settings.in_place = run_in_place(model, settings.normalization)
        self.steering = Steering(model, settings, self._replicas)
        self._planners: dict[Kind, _Made] = {}
        self._last_compile = compiled.loss_tracker(model)
        # The batches that `train_on_batch` has given towards the next window.
        self._held: list[Any] = []
        self._held_steps = 0
        self._previews_copies = False
        self._has_updated = False
        self.warn = Warner()
        self.bypass = Bypass(model, settings, self.warn)
        # A file may hold state even where this has none, such as assigned settings.
        self.is_loading = False
        self.saved = SavedState(self._export, self._restore)
        backend.trainer.checkpoint(self.saved)

    @property
    def has_state(self) -> bool:
        """Whether there is anything to save, or to warn of when saving."""
        return bool(self.settings.updater.saved or self._held or self.steering.export())

    def refresh(self, force: bool, for_training: bool) -> None:
        """Forgets what was compiled, if forced or if the model has changed since."""
        model = self.model
        if for_training and model.optimizer is not None:
            refuse_accumulating("optimizer", model.optimizer)
            # A callback might otherwise build it first, outside the replicas' scope.
            if self._replicas.total > 1 and model.built and not model.optimizer.built:
                with self._replicas.scope():
                    model.optimizer.build(model.trainable_variables)
        if self._last_compile is not compiled.loss_tracker(model):
            self._last_compile = compiled.loss_tracker(model)
            self.reset("The model was compiled again")
        for kind, made in list(self._planners.items()):
            if (kind != "test") == for_training and (force or self._is_outdated(made)):
                del self._planners[kind]

    def _is_outdated(self, made: _Made) -> bool:
        setup = _setup_of(self.model, made.is_traced)
        return [*map(id, made.setup)] != [*map(id, setup)]

    def reset(self, event: str) -> None:
        self._drop_held(event)
        self._previews_copies = False
        self._planners.clear()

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
        skipped = updater.skipped_windows
        logs = self._run("train", batches)
        if updater.skipped_windows == skipped:
            self.steering.windows += 1
            self._has_updated = True
            for layer in self._planners["train"].listeners:
                layer.on_window_end()
        return logs

    def _check_divided(self, batches: list[Any]) -> None:
        """Refuses a noise scale that, with these settings, no window will ever show."""
        if self._has_updated or self.settings.schedule.most > 1:
            return
        tensors = backend.buffers.to_tensors(list(batches))
        if not Window(
            tensors, self.steering.micro_batch_size, self._replicas
        ).is_divided:
            why = "it compares a window's micro-batches, and there is only one"
            remedy = "raise `steps`, or lower `micro_batch_size`"
            raise ValueError(noise.refusal(why, remedy))

    def test(self, batches: list[Any], is_window: bool) -> Logs:
        return self._run("test", batches)

    def _hold(self, batch: Any) -> Logs:
        """Holds the batch back, unless it completes a window."""
        batch = backend.buffers.to_tensors(batch)
        if self._held and tree_structure(batch) != tree_structure(self._held[0]):
            raise ValueError(
                "The batches of one window must have the same structure. Received: "
                f"{tree_structure(batch)} after {tree_structure(self._held[0])}."
            )
        if not self._held:
            self._held_steps = self.steering.steps
        is_last = len(self._held) + 1 >= self._held_steps
        logs = {} if is_last else self._preview(batch)
        if not self._held:
            # The logs of a held batch must have the same names as an update's.
            self.build_state()
        self._held.append(backend.buffers.keep(batch))
        return self._flush_held() if is_last else logs

    def _preview(self, batch: Any) -> Logs:
        """If the code needs the large batch's size, it gets copies of the batch."""
        copies = [batch] * self._held_steps
        if self._previews_copies:
            return self._run("preview", copies)
        try:
            return self._run("preview", [batch])
        except Exception as error:
            # A worker among others can't start anew alone.
            if is_final(error) or self._replicas.workers > 1:
                raise
            try:
                logs = self._run("preview", copies)
            except Exception:
                raise error from None
        self._previews_copies = True
        return logs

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

    def _run(self, kind: Kind, batches: list[Any]) -> Logs:
        return self._replicas.together(lambda: self._run_here(kind, batches))

    def _run_here(self, kind: Kind, batches: list[Any]) -> Logs:
        are_stacked = isinstance(batches, Batches) and batches.are_stacked
        batches = backend.buffers.to_tensors(list(batches))
        structure = tree_structure(self._replicas.shares(batches[0])[0])
        key = structure, self.settings.finds_size
        made = self._planners.get(kind)
        # Where Keras traces nothing, it too follows a layer that a callback freezes.
        if made and not made.is_traced and self._is_outdated(made):
            made = None
        if made is None or made.key != key:
            made = self._planners[kind] = self._make(kind, key)
        with self.bypass.ignored(made.inner_ones):
            logs = made.planner.run(UncutWindow(batches, not are_stacked))
        # The first window may build the model.
        if not made.setup:
            made.setup[:] = _setup_of(self.model, made.is_traced)
            made.listeners[:] = windowed.listeners(self.model)
        return logs

    def route(self) -> Route | None:
        """That of the latest window of training."""
        made = self._planners.get("train")
        return made.planner.route if made else None

    def _make(self, kind: Kind, key: Any) -> _Made:
        step = ModelStep(self.model, self.settings, kind != "test", kind == "train")
        inner_ones = self.bypass.inner_ones() if step.training else []
        is_traced = backend.compiling.is_traced(step.mode)
        # Whatever a stock test step has to say, training has said already.
        is_heard = step.needs_gradients or step.has_own_test
        warn, tell = (self.warn, loop.tell) if is_heard else (_ignore, _ignore)
        planner = Planner(step, step.options, warn, tell)
        return _Made(planner, key, [], is_traced, [], inner_ones)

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


def _ignore(message: str) -> None:
    return


def _setup_of(model: keras.Model, is_traced: bool) -> list[Any]:
    """The objects that a planner is made for, besides those of `compile`."""
    modes = [model.run_eagerly, model.jit_compile]
    layers = () if is_traced else filter(_may_switch, graph.all_layers(model))
    switches = [x for layer in layers for x in (layer, *attributes.switches(layer))]
    of_loop = attributes.OF_THE_LOOP
    switches = [x for x in switches if not (isinstance(x, str) and x in of_loop)]
    return [model.optimizer, *modes, *model.trainable_variables, *switches]


def _may_switch(layer: keras.Layer) -> bool:
    """Whether one of its flags or rates may start or stop a draw or batch norm."""
    # A step of the user's may count with a flag, and its networks are probed apart.
    is_step = isinstance(layer, keras.Model) and compiled.overrides(layer, "train_step")
    if is_step or stock.is_from_keras(layer.call):
        return random.has_generator(layer)
    inside = graph.all_layers(layer)
    norm = keras.layers.BatchNormalization
    return any(isinstance(x, norm) or random.has_generator(x) for x in inside)
