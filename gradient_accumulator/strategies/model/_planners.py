"""Runs a compiled model's windows on the engine, for either strategy."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import keras
from optree import tree_structure

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._checks import Warner
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.analysis.facts import Facts
from gradient_accumulator._engine.analysis.harness import is_final
from gradient_accumulator._engine.run import Planner
from gradient_accumulator._engine.window import UncutWindow
from gradient_accumulator._keras import attributes, compiled, graph, loop, random
from gradient_accumulator._keras.iterators import Batches
from gradient_accumulator._kernel import Logs
from gradient_accumulator.normalization import _windowed as windowed
from gradient_accumulator.normalization import run_in_place
from gradient_accumulator.strategies.model._bypass import Bypass
from gradient_accumulator.strategies.model._settings import Settings
from gradient_accumulator.strategies.model._step import ModelStep

# `SumExecutor` explains the preview.
Kind = Literal["train", "test", "preview"]


class _Made(NamedTuple):
    """A planner, and what it was made for."""

    planner: Planner
    # The structure of its batches, and whether `micro_batch_size` is "auto".
    key: Any
    # What `_setup_of` gave after its first window; until then, empty.
    setup: list[Any]
    is_traced: bool
    # The layers that are told of each window's end.
    listeners: list[keras.Layer]
    inner_ones: list[Bypass]


class Planners:
    """Keeps a planner for each kind of step, for as long as that fits the model."""

    def __init__(
        self, model: keras.Model, settings: Settings, replicas: Replicas
    ) -> None:
        self.model, self.settings, self.replicas = model, settings, replicas
        settings.in_place = run_in_place(model, settings.normalization)
        self.warn = Warner()
        self.bypass = Bypass(model, settings, self.warn)
        self._planners: dict[Kind, _Made] = {}
        self._previews_copies = False

    def refresh(self, force: bool, for_training: bool) -> None:
        """Forgets what was compiled, if forced or if the model has changed since."""
        model, optimizer = self.model, self.model.optimizer
        # A callback might otherwise build it first, outside the replicas' scope.
        is_due = for_training and self.replicas.total > 1 and model.built
        if is_due and optimizer is not None and not optimizer.built:
            with self.replicas.scope():
                optimizer.build(model.trainable_variables)
        for kind, made in list(self._planners.items()):
            if (kind != "test") == for_training and (force or self._is_outdated(made)):
                del self._planners[kind]

    def _is_outdated(self, made: _Made) -> bool:
        setup = _setup_of(self.model, made.is_traced)
        return [*map(id, made.setup)] != [*map(id, setup)]

    def clear(self) -> None:
        self._previews_copies = False
        self._planners.clear()

    def update(self, batches: list[Any]) -> tuple[Logs, bool]:
        """Trains on a window. Also returns whether that wasn't skipped."""
        updater = self.settings.updater
        skipped = updater.skipped_windows
        logs = self._run("train", batches)
        if has_updated := updater.skipped_windows == skipped:
            for layer in self._planners["train"].listeners:
                layer.on_window_end()
        return logs, has_updated

    def test(self, batches: list[Any], is_window: bool) -> Logs:
        return self._run("test", batches)

    def run_early(self, batch: Any, index: int) -> Logs | None:
        """The logs of a held batch, if it can run for real ahead of its window."""
        if "train" not in self._planners or self.replicas.total > 1:
            return None
        with self._planning("train", [batch]) as (planner, window):
            return planner.run_early(window, index)

    def preview(self, batch: Any, steps: int) -> Logs:
        """The logs of a held batch. Code that needs a whole window gets copies."""
        copies = [batch] * steps
        if self._previews_copies:
            return self._run("preview", copies)
        try:
            return self._run("preview", [batch])
        except Exception as error:
            # A worker among others can't start anew alone.
            if is_final(error) or self.replicas.workers > 1:
                raise
            try:
                logs = self._run("preview", copies)
            except Exception:
                raise error from None
        self._previews_copies = True
        return logs

    @contextlib.contextmanager
    def with_facts(self, batch: Any) -> Iterator[Facts]:
        """For a block that trains on the batch without the engine."""
        planning = self._planning("train", [batch])
        with planning as (planner, window), planner.with_facts(window) as facts:
            yield facts

    def _run(self, kind: Kind, batches: list[Any]) -> Logs:
        def run() -> Logs:
            with self._planning(kind, batches) as (planner, window):
                return planner.run(window)

        return self.replicas.together(run)

    @contextlib.contextmanager
    def _planning(
        self, kind: Kind, batches: list[Any]
    ) -> Iterator[tuple[Planner, UncutWindow]]:
        are_stacked = isinstance(batches, Batches) and batches.are_stacked
        batches = backend.buffers.to_tensors(list(batches))
        structure = tree_structure(self.replicas.shares(batches[0])[0])
        key = structure, self.settings.finds_size
        made = self._planners.get(kind)
        # Where Keras traces nothing, it too follows a layer that a callback freezes.
        if made and not made.is_traced and self._is_outdated(made):
            made = None
        if made is None or made.key != key:
            made = self._planners[kind] = self._make(kind, key)
        with self.bypass.ignored(made.inner_ones):
            yield made.planner, UncutWindow(batches, not are_stacked)
        # The first window may build the model.
        if not made.setup:
            made.setup[:] = _setup_of(self.model, made.is_traced)
            made.listeners[:] = windowed.listeners(self.model)

    def _make(self, kind: Kind, key: Any) -> _Made:
        flags = kind != "test", kind == "train"
        step = ModelStep(self.model, self.settings, *flags, self.replicas)
        inner_ones = self.bypass.inner_ones() if step.training else []
        is_traced = backend.compiling.is_traced(step.mode)
        # Whatever a stock test step has to say, training has said already.
        is_heard = step.needs_gradients or step.has_own_test
        warn, tell = (self.warn, loop.tell) if is_heard else (_ignore, _ignore)
        planner = Planner(step, step.options, warn, tell)
        return _Made(planner, key, [], is_traced, [], inner_ones)


def check_joins(batch: Any, held: list[Any]) -> None:
    """Raises unless the batch can be in one window with those that are held."""
    if held and tree_structure(batch) != tree_structure(held[0]):
        raise unlike_batches(tree_structure(batch), tree_structure(held[0]))


def unlike_batches(structure: Any, earlier: Any) -> ValueError:
    return ValueError(
        "The batches of one window must have the same structure. Received: "
        f"{structure} after {earlier}."
    )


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
