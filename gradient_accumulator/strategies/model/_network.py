"""The model as the sweeps see it: an objective for each micro-batch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import optree
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import Compiled, backend
from gradient_accumulator._backends.internals import graph, losses
from gradient_accumulator._backends.internals.losses import Output
from gradient_accumulator._backends.internals.state import only_if
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator.strategies.model._passes import Pass, Statistics, Totals, dot
from gradient_accumulator.strategies.model._survey import Survey, state_of
from gradient_accumulator.strategies.model._window import size_of


class Prediction(NamedTuple):
    """What a forward pass hands to the loss."""

    outputs: Any
    additions: list[Tensor]

    def y_pred(self) -> Any:
        return optree.tree_map(
            Output.restored, self.outputs, is_leaf=lambda x: isinstance(x, Output)
        )

    def floats(self) -> list[Tensor]:
        """The tensors that a gradient can flow back into."""
        return [leaf for leaf in optree.tree_leaves(self) if is_float(leaf)]


class Item(NamedTuple):
    """A micro-batch, and a coupled loss's gradient for its prediction."""

    batch: Any
    cotangents: list[Tensor | None] | None = None


class Network:
    """A model, and what is known of its step.

    Args:
        model: The plain model.
        survey: Of the whole step; of the forward pass alone, if `is_coupled`.
        training: Whether the layers run in training mode.
        mode: How to run batch norm; see `Settings.statistics`.
        is_coupled: Whether the loss is taken over the whole window at once.
        optimizer: Whose loss scale applies, if any.
    """

    def __init__(
        self,
        model: keras.Model,
        survey: Survey,
        training: bool,
        mode: str | None,
        is_coupled: bool,
        optimizer: keras.Optimizer | None,
    ) -> None:
        self.model = model
        self.survey = survey
        self.training = training
        self.mode = mode
        self.is_coupled = is_coupled
        self.optimizer = optimizer
        self.has_own_step = training and losses.overrides(model, "train_step")
        self.replicas = backend.replicas(model)
        self.dtype = _kernel.sum_dtype(*(v.dtype for v in model.trainable_variables))
        layers = graph.all_layers(model)
        self.has_half_precision = any("16" in x.compute_dtype for x in layers)
        is_quantized = any(layer.quantization_mode for layer in layers)
        self.is_full_precision = not (self.has_half_precision or is_quantized)
        self._has_trackers = len(model.metrics) > 1 or self.has_own_step
        self._watches_norms = bool(survey.pooled_layers) or mode == "frozen"

    def compile(
        self,
        function: Callable[..., Any],
        own: Sequence[Variable] = (),
        pure: bool = False,
    ) -> Compiled:
        """Compiles a function that may read the model's state, and replace `own`."""
        return backend.compiled(
            function,
            self.model,
            lambda: [*state_of(self.model), *own],
            lambda: own,
            pure,
        )

    def samples(self, batch: Any) -> Tensor:
        return ops.cast(size_of(batch), self.dtype)

    def watch(self, batch: Any, totals: Totals | None, **options: Any) -> Any:
        """A context that yields the `Pass` of a micro-batch."""
        seen = Pass(self.samples(batch), totals, self.mode, **options)
        return seen.watching(bool(self.survey.adding_layers), self._watches_norms)

    @contextlib.contextmanager
    def as_part(self, batch: Any, totals: Totals) -> Iterator[None]:
        """Has Keras count the micro-batch as a part of one batch on one device."""
        with contextlib.ExitStack() as stack:
            if self._has_trackers:
                samples = self.samples(batch)
                share = samples / totals.samples
                stack.enter_context(
                    losses.weighting_trackers(self.model, samples, share)
                )
            if self.replicas.total > 1:
                stack.enter_context(losses.as_on_one_device())
                # A replica that got no samples must leave no trace.
                stack.enter_context(only_if(self.samples(batch) > 0))
            yield

    def predict(self, batch: Any) -> Any:
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        return losses.predict(self.model, x, self.training)

    def prediction(self, y_pred: Any, seen: Pass | None = None) -> Prediction:
        additions = [ops.sum(value) for _, value in seen.additions] if seen else []
        return Prediction(optree.tree_map(Output.of, y_pred), additions)

    def loss(self, batch: Any, y_pred: Any) -> Tensor:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        data = x, y, y_pred, sample_weight
        return losses.compute_loss(self.model, *data, training=self.training)

    def update_metrics(self, batch: Any, prediction: Prediction) -> dict[str, Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        return losses.update_metrics(
            self.model, x, y, prediction.y_pred(), sample_weight
        )

    def scaled(self, loss: Tensor) -> Tensor:
        loss = loss if self.optimizer is None else self.optimizer.scale_loss(loss)
        return ops.cast(loss, self.dtype)

    def objective(
        self, item: Item, totals: Totals | None, statistics: Statistics | None
    ) -> tuple[Tensor, Pass, Tensor | None, Prediction | None]:
        """What to differentiate; then the pass, and the loss and prediction to log."""
        with self.watch(item.batch, totals, statistics=statistics) as seen:
            y_pred = self.predict(item.batch)
            if item.cotangents is not None:
                floats = self.prediction(y_pred, seen).floats()
                return (
                    self._pushed_back(item.cotangents, floats, seen),
                    seen,
                    None,
                    None,
                )
            loss = self.loss(item.batch, y_pred)
        # Keras differentiates the sum of a loss that isn't reduced, and logs its mean.
        total = loss
        if len(loss.shape):
            total = ops.cast(ops.sum(loss), self.dtype)
            total, loss = (
                total * seen.inverse_share() if totals else total,
                ops.mean(loss),
            )
        return self.scaled(total), seen, loss, self.prediction(y_pred)

    def _pushed_back(
        self, cotangents: list[Tensor | None], floats: list[Tensor], seen: Pass
    ) -> Tensor:
        # A scalar was averaged over the window, which the weighting does already.
        factor = seen.inverse_share()
        weighted = [
            c if c is None or not len(c.shape) else ops.cast(c, self.dtype) * factor
            for c in cotangents
        ]
        return dot(weighted, floats, self.dtype)


def is_float(tensor: Tensor) -> bool:
    return bool(keras.backend.is_float_dtype(tensor.dtype))
