"""A compiled Keras model's train or test step, in the form that the engine runs."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras.utils import unpack_x_y_sample_weight

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Function, Grads, Mode
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.batch import size_of
from gradient_accumulator._engine.deferred.projections import deferring
from gradient_accumulator._engine.deferred.tensor import tensors_in
from gradient_accumulator._engine.route import Options
from gradient_accumulator._engine.segments.remat import Remat
from gradient_accumulator._engine.slicing.bags import BagSlicer
from gradient_accumulator._engine.step import trimmed
from gradient_accumulator._engine.step.packing import pack_all
from gradient_accumulator._engine.step.protocol import NotSummable, Step
from gradient_accumulator._keras import (
    Hook,
    Sandbox,
    call_with,
    compiled,
    graph,
    loop,
    optimizers,
    updates,
)
from gradient_accumulator._keras.patching import defining
from gradient_accumulator._keras.variables import assign, current
from gradient_accumulator._kernel import Logs, Tensor, Variable
from gradient_accumulator.normalization._layers import runs_exactly, trained_norms
from gradient_accumulator.strategies._sliced_layer import SlicedLayer, slicing_of
from gradient_accumulator.strategies.model._settings import Settings


def any_replicas_of(model: keras.Model) -> Replicas:
    """The replicas that share the model's windows, even if the engine can't use them.

    On several processes of jax, each device is a replica. In one process, its devices
    together are one, until a route asks for a sum on each (`Route.per_device`).
    """
    together = backend.replicas(model)
    per_device = together.per_device()
    return per_device if per_device.workers > 1 else together


def replicas_of(model: keras.Model) -> Replicas:
    """As `any_replicas_of`, but raises if the engine can't run on them."""
    if (replicas := any_replicas_of(model)).spans_processes:
        raise ValueError(
            "On several processes, the model strategy doesn't support "
            f"{keras.distribution.distribution()!r}. Use `DataParallel` with one axis "
            "over all the processes, or the optimizer strategy."
        )
    return replicas


class ModelStep(Step):
    """Calls the model as `fit` does."""

    def __init__(
        self,
        model: keras.Model,
        settings: Settings,
        training: bool,
        needs_gradients: bool,
        replicas: Replicas | None = None,
    ) -> None:
        self.model = model
        self.replicas = replicas or replicas_of(model)
        self.training = training
        self.needs_gradients = needs_gradients
        # A test step needs these too, as a model may call a layer with `training=True`.
        mode, chosen = settings.batch_norm_mode, settings.in_place
        # A preview changes no weight, so it has no need of exact batch norm.
        is_preview = training and not needs_gradients
        self.batch_norm_mode = "batch" if is_preview and mode != "frozen" else mode
        store = chosen.store if chosen else "auto"
        self.store = store if needs_gradients else None
        self.trim_padding = settings.trim_padding
        self._settings, self.updater = settings, settings.updater
        self.finds_size, self.head = settings.finds_size, None
        tell = loop.tell if needs_gradients else lambda line: None
        self._remat = Remat(BagSlicer(self.batch_norm_mode), tell)
        self._takes_over_remat = needs_gradients and _asks_for_remat(model)
        self.measures_noise = needs_gradients and self.updater.monitor.measures_noise
        self.options = Options(
            settings.coupled_loss,
            batch_norm_mode=self.batch_norm_mode,
            has_store=bool(self.store),
            measures_noise=self.measures_noise,
        )
        self.has_own_step = training and compiled.overrides(model, "train_step")
        self.has_own_test = not training and compiled.overrides(model, "test_step")
        self.has_own_loss = compiled.overrides(model, "compute_loss")
        self.has_own_metrics = compiled.overrides(model, "compute_metrics")
        self.freezes_losses = backend.trainer.is_stateless
        # With one axis, an output or a target has no other for a metric to work along.
        self._least_ranks = [2, 2]
        self._other_state: Sequence[Variable] = ()
        # Keras's stateless step keeps no write to these, such as a stateful RNN's.
        self._dropped: Sequence[Variable] = ()
        self._call_options = _training_argument(model.call, training)
        self._loss_options = _training_argument(model.compute_loss, training)

    @property
    def mode(self) -> Mode:
        in_graph: Mode = "XLA" if self.model.jit_compile else "graph"
        return "eager" if self.model.run_eagerly else in_graph

    @property
    def micro_batch_size(self) -> int | None:
        sizes = (self._settings.size, self._least_slice)
        return min(filter(None, sizes), default=None)

    @functools.cached_property
    def _least_slice(self) -> int | None:
        """A sliced layer leaves its batch norm to this step, and so its slices too."""
        sizes = self.sliced_norms()
        is_exact = runs_exactly(self.batch_norm_mode, self.model, list(sizes))
        is_vouched_step = self.has_own_step and self.options.coupled_loss is False
        may_cut = is_exact and self.needs_gradients and not is_vouched_step
        return min(sizes.values()) if may_cut else None

    def sliced_norms(self) -> dict[keras.Layer, int]:
        sliced = (x for x in graph.all_layers(self.model) if isinstance(x, SlicedLayer))
        own = (x for x in sliced if slicing_of(x).batch_norm_mode != "frozen")
        return {norm: x.micro_batch_size for x in own for norm in trained_norms(x)}

    @property
    def remat(self) -> Remat | None:
        is_wanted = self._settings.remat or self._settings.needs_remat
        return self._remat if is_wanted or self._takes_over_remat else None

    def start_recomputing(self) -> None:
        self._settings.needs_remat = True
        loop.tell("Out of memory for one sample; going on with remat=True.")

    def halve_micro_batches(self, size: int) -> None:
        self._settings.size = half = math.ceil(size / 2)
        loop.tell(f"Out of memory; going on with micro_batch_size={half}.")

    def note_state(
        self, written: Sequence[Variable], written_by_loss: Sequence[Variable]
    ) -> None:
        self._other_state = written_by_loss
        if backend.trainer.is_stateless:
            listed = set(map(id, self.function(None).state))
            self._dropped = [v for v in written if id(v) not in listed]

    def function(self, call: Any, donated: Any = (), is_pure: bool = False) -> Function:
        model = self.model
        optimizer = [] if model.optimizer is None else model.optimizer.variables
        # A model that lists its own metrics may leave out the one that Keras updates.
        tracker = compiled.loss_tracker(model)
        state = [*model.variables, *model.metrics_variables, *optimizer]
        state += tracker.variables if tracker else ()
        state += [*self._other_state, *self._dropped]
        return Function(call, self.mode, self.replicas, state, donated, is_pure)

    def run(self, batch: Any) -> Logs:
        return dict(backend.trainer.run_step(self.model, self.training, batch) or {})

    def predict(self, batch: Any) -> Any:
        before = list(map(current, self._dropped))
        network = functools.partial(self.model, **self._call_options)
        x = unpack_x_y_sample_weight(batch)[0]
        y_pred = deferring(self.head, trimmed.predict, network, x)
        assign(self._dropped, before)
        return y_pred

    def loss(self, batch: Any, y_pred: Any) -> Tensor:
        x, y, weight = trimmed.for_loss(batch)
        compute = functools.partial(self.model.compute_loss, **self._loss_options)
        return deferring(self.head, compute, x, y, y_pred, weight)

    def has_one_loss(self) -> bool:
        is_stock = not (self.has_own_step or self.has_own_loss)
        return is_stock and len(compiled.losses(self.model)) == 1

    def _opaque_losses(self) -> list[keras.Loss]:
        return [x for x in compiled.losses(self.model) if not stock.is_stock(x)]

    def has_opaque_loss(self) -> bool:
        return self.has_own_loss or bool(self._opaque_losses())

    def opaque_loss_name(self) -> str:
        if self.has_own_loss:
            return f"the loss in `{type(self.model).__name__}.compute_loss`"
        named = self._opaque_losses() or compiled.losses(self.model)
        return f"the loss {messages.names(named)}"

    def has_opaque_metrics(self) -> bool:
        return self.has_own_metrics or bool(self.opaque_metrics())

    def metrics(self) -> list[keras.Metric]:
        return compiled.flat_metrics(self.model)

    def opaque_metrics(self) -> list[keras.Metric]:
        ranks = self._least_ranks
        return [x for x in self.metrics() if not stock.is_stock_metric(x, *ranks)]

    def scale_loss(self, loss: Tensor) -> Tensor:
        optimizer = self.model.optimizer if self.needs_gradients else None
        return loss if optimizer is None else optimizer.scale_loss(loss)

    def build_update(self, trained: list[Variable]) -> list[Variable]:
        model = self.model
        with backend.compiling.outside_trace(), self.replicas.scope():
            if not model.optimizer.built:
                model.optimizer.build(trained)
            # This refuses an optimizer that was built for other variables.
            backend.gradients.positions(model.optimizer, trained)
            self.updater.build(model.trainable_variables)
        return [*trained, *model.optimizer.variables, *self.updater.variables]

    def on_update(self, handler: updates.UpdateHandler) -> list[Hook]:
        def checked(optimizer: Any, gradients: Grads, variables: Any) -> Grads | None:
            self._settings.check_optimizer(optimizer)
            return handler(optimizer, gradients, variables)

        return updates.on_update(checked, lambda: self.model.trainable_variables)

    @property
    def loss_tracker(self) -> keras.Metric:
        return compiled.loss_tracker(self.model)

    def track_loss(self, loss: Tensor, samples: Tensor) -> None:
        self.loss_tracker.update_state(loss, sample_weight=samples)

    def metric_results(self) -> Logs:
        return compiled.results_of_all(self.model.get_metrics_result)

    def update_metrics(self, batch: Any, y_pred: Any, loss: Tensor | None) -> Logs:
        return deferring(self.head, self._update_metrics, batch, y_pred, loss)

    def _update_metrics(self, batch: Any, y_pred: Any, loss: Tensor | None) -> Logs:
        x, y, weight = trimmed.for_loss(batch)
        self._least_ranks = [_least_rank(y_pred), _least_rank(y)]
        if self.has_own_metrics:
            # Keras tracks the loss first. Here that lasts only from the window's end.
            with Sandbox() as ahead:
                if loss is not None:
                    self.track_loss(loss, size_of((batch, pack_all(y_pred))))
            with Sandbox(ahead.writes) as sandbox:
                logs = self.model.compute_metrics(x, y, y_pred, sample_weight=weight)
            for variable, value in sandbox.writes:
                variable.assign(value)
            return dict(logs)
        # Keras's `compute_metrics` would also read every result, on each micro-batch.
        if (metrics := compiled.metrics(self.model)) is not None:
            metrics.update_state(y, y_pred, weight)
        return {}

    def output_loss_trackers(self) -> list[keras.Metric]:
        return compiled.output_loss_trackers(self.model)

    def run_own_step(
        self, batch: Any, sandbox: Sandbox | None = None
    ) -> tuple[Logs, Grads, list[Variable]]:
        applied: list[tuple[Grads, list[Variable]]] = []

        def other(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            name = getattr(optimizer, "name", type(optimizer).__name__)
            raise NotSummable(f"it uses another optimizer, {name!r}")

        # A subclass's own `apply` may write in place, which no sandbox holds back.
        kinds = defining(keras.Optimizer, "apply")
        hooks = [optimizers.instead_of(kind, "apply", other) for kind in kinds]
        run = backend.trainer.own_step
        with backend.trainer.on_other_optimizer(other):
            logs = call_with(
                hooks, run, self.model, batch, lambda *x: applied.append(x)
            )
        if len(applied) != 1:
            raise NotSummable(f"it calls `self.optimizer` {len(applied)} times")
        for variable, _ in sandbox.writes if sandbox else ():
            if variable.trainable:
                raise NotSummable(f"it writes to {variable.path!r} itself")
        return dict(logs or {}), *applied[0]


def _asks_for_remat(model: keras.Model) -> bool:
    """Whether the user has asked a part of the model to recompute, and the step must.

    A sliced layer leaves its batch norm to the step, and so its `remat` too. And
    segments need less memory than a `RematScope`. But Keras moves the statistics of
    batch norm again when it recomputes that, so such a scope is left to Keras.
    """
    every = graph.all_layers(model)
    sliced = (x for x in every if isinstance(x, SlicedLayer))
    if any(slicing_of(x).levels.remat and trained_norms(x) for x in sliced):
        return True
    chosen = list(filter(graph.is_rematerialized, every))
    return bool(chosen) and not any(map(trained_norms, chosen))


def _least_rank(nested: Any) -> int:
    return min((len(x.shape) for x in tensors_in(nested)), default=2)


def _training_argument(method: Callable[..., Any], training: bool) -> dict[str, bool]:
    takes_it = "training" in inspect.signature(method).parameters
    return {"training": training} if takes_it else {}
