"""All that the engine knows of the model that it runs."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import keras

from gradient_accumulator._backends.protocols import Function, Grads
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._keras import Sandbox
from gradient_accumulator._kernel import Logs, Tensor, Variable


class Step(Protocol):
    """What is computed for one batch. A strategy provides it."""

    model: keras.Model
    replicas: Replicas
    # Whether the layers run in training mode, and whether gradients are wanted.
    training: bool
    needs_gradients: bool
    # How batch norm runs: "batch", "exact_batch", "frozen", or None for as it is.
    batch_norm_mode: str | None
    # Where "exact_batch" keeps tensors between levels, as its option of that name says.
    store: str | None
    coupled_loss: bool | Literal["auto"]
    trim_padding: bool | Callable[[Any], Any]
    # Whether the norm of each micro-batch's gradient is wanted, for the noise scale.
    measures_noise: bool
    # Which parts are the user's code, so that nothing about them can be assumed.
    has_own_step: bool
    has_own_loss: bool
    has_own_metrics: bool
    # Whether `model.losses` is fixed before `loss` runs, as Keras does on jax.
    freezes_losses: bool

    def function(self, call: Any, donated: Any = (), is_pure: bool = False) -> Function:
        """`call`, with the state that it may use and the way to compile it."""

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

    def metric_functions(self) -> list[keras.Metric]:
        """The metrics that average what a function of the user's gives."""

    def scale_loss(self, loss: Tensor) -> Tensor: ...

    def update_metrics(self, batch: Any, y_pred: Any) -> Logs:
        """Returns the logs, if they are the user's own."""

    def output_loss_trackers(self) -> list[keras.Metric]:
        """The metrics that log each output's loss, weighted by the samples."""

    def run_own_step(
        self, batch: Any, sandbox: Sandbox | None = None
    ) -> tuple[Logs, Grads, list[Variable]]:
        """Returns the step's logs, and the gradients that it would have applied.

        Given the `sandbox` that it runs in, it also refuses writes to the weights.
        """
