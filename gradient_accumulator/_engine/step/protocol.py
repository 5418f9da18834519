"""All that the engine knows of the model that it runs."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import keras

from gradient_accumulator._backends.protocols import Function, Grads, Mode
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._engine.batch import size_of
from gradient_accumulator._engine.deferred.head import Head
from gradient_accumulator._engine.update.updater import Updater
from gradient_accumulator._keras import Hook, Sandbox
from gradient_accumulator._keras.updates import UpdateHandler
from gradient_accumulator._kernel import Logs, Moments, Tensor, Variable


class NotSummable(ValueError):
    """Says why a step of the user's can't be run on each micro-batch."""


class Norms(Protocol):
    """Sees to the calls of batch norm in one pass, in parts that can run apart."""

    def known(self, count: int) -> dict[int, tuple[Tensor, Tensor]]:
        """The window's mean and variance, for any of the next calls that has them."""

    def normalize(
        self, layer: keras.Layer, inputs: Tensor, mask: Any, known: Any
    ) -> tuple[Tensor, Moments]:
        """A call's outputs, and the moments of its inputs. It changes nothing."""

    def note(self, layer: keras.Layer, own: Moments) -> None:
        """Learns of the next call, and those moments."""


class Recomputing(Protocol):
    """What `remat=True` adds to a step. `Remat` describes these methods."""

    def hooks(
        self, samples: Any, norms: Norms | None, variant: Any, inner: list[Hook]
    ) -> list[Hook]: ...

    def call(self, layer: Any, call: Any, arguments: Any, samples: Any) -> Any: ...

    def run(self, piece: Any, samples: Any, norms: Norms | None) -> Any: ...

    def read(self, network: Any, run: Any, inputs: Any, samples: Any) -> Any: ...


class Step(Protocol):
    """What is computed for one batch. A strategy provides it."""

    model: keras.Model
    replicas: Replicas
    # Whether the layers run in training mode, and whether gradients are wanted.
    training: bool
    needs_gradients: bool
    # How batch norm runs: "batch", "exact_batch", "frozen", or None for the default,
    # which `runs_exactly` settles.
    batch_norm_mode: str | None
    # Where "exact_batch" keeps tensors between levels, as its option of that name says.
    store: str | None
    trim_padding: bool | Callable[[Any], Any]
    # Whether the norm of each micro-batch's gradient is wanted, for the noise scale.
    measures_noise: bool
    # Which parts are the user's code, so that nothing about them can be assumed.
    has_own_step: bool
    has_own_test: bool
    has_own_loss: bool
    has_own_metrics: bool
    # Whether `model.losses` is fixed before `loss` runs, as Keras does on jax.
    freezes_losses: bool
    updater: Updater
    # Whether running out of memory is met with smaller micro-batches.
    finds_size: bool
    # The projections whose results `predict`, `loss` and `update_metrics` defer.
    head: Head | None

    @property
    def mode(self) -> Mode: ...

    @property
    def micro_batch_size(self) -> int | None:
        """The most samples for each device at once; None for whole batches."""

    @property
    def remat(self) -> Recomputing | None: ...

    def remat_hooks(
        self, batch: Any, norms: Norms | None = None, inner: Sequence[Hook] = ()
    ) -> list[Hook]:
        """Has the step's networks run in segments on this batch, if they are to."""
        if self.remat is None:
            return []
        norms = None if self.batch_norm_mode == "frozen" else norms
        return self.remat.hooks(
            size_of(batch), norms, self.head and self.head[1:], list(inner)
        )

    def with_head(self, head: Head | None) -> Self:
        other = copy.copy(self)
        other.head = head
        return other

    def halve_micro_batches(self, size: int) -> None:
        """Goes on with half of the `size` at which memory has run out."""

    def sliced_norms(self) -> dict[keras.Layer, int]:
        """The batch norm that trains inside sliced layers, with their slices' sizes."""

    def start_recomputing(self) -> None:
        """Goes on with `remat`, as memory has run out for a single sample."""

    def note_state(
        self, written: Sequence[Variable], written_by_loss: Sequence[Variable]
    ) -> None:
        """Learns what the step writes, as the model may not list all of that."""

    def function(self, call: Any, donated: Any = (), is_pure: bool = False) -> Function:
        """`call`, with the state that it may use and the way to compile it."""

    def run(self, batch: Any) -> Logs:
        """Runs all of the model's train or test step, with its updates."""

    def predict(self, batch: Any) -> Any: ...

    def loss(self, batch: Any, y_pred: Any) -> Tensor: ...

    def has_one_loss(self) -> bool:
        """Whether `loss` calls a single Keras loss, and only adds to its value."""

    def has_opaque_loss(self) -> bool:
        """Whether any code of the user's has a part in the loss, once that has run."""

    def opaque_loss_name(self) -> str:
        """What to call that code in a message."""

    def has_opaque_metrics(self) -> bool:
        """Whether any code of the user's has a part in the metrics."""

    def metrics(self) -> list[keras.Metric]:
        """Those that were compiled, once they have been updated."""

    def opaque_metrics(self) -> list[keras.Metric]:
        """Those among them that may not add up over micro-batches."""

    def scale_loss(self, loss: Tensor) -> Tensor: ...

    def build_update(self, trained: list[Variable]) -> list[Variable]:
        """Builds the optimizer and `updater`. Returns all that an update replaces."""

    def on_update(self, handler: UpdateHandler) -> list[Hook]:
        """Gives `handler` each update that `run` makes, through any optimizer."""

    @property
    def loss_tracker(self) -> keras.Metric:
        """The metric that logs the loss."""

    def track_loss(self, loss: Tensor, samples: Tensor) -> None:
        """Adds to that metric."""

    def metric_results(self) -> Logs:
        """Those of all replicas together."""

    def update_metrics(self, batch: Any, y_pred: Any, loss: Tensor | None) -> Logs:
        """Returns the logs, if they are the user's own. These may read the `loss`."""

    def output_loss_trackers(self) -> list[keras.Metric]:
        """The metrics that log each output's loss, weighted by the samples."""

    def run_own_step(
        self, batch: Any, sandbox: Sandbox | None = None
    ) -> tuple[Logs, Grads, list[Variable]]:
        """Returns the step's logs, and the gradients that it would have applied.

        Given the `sandbox` that it runs in, it also refuses writes to the weights.
        """
