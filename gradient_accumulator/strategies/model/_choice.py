"""Chooses between summing and slicing, and says so when that costs something.

Summing runs the whole step on each micro-batch. It costs nothing extra, but is right
only for a weighted sum over samples. Slicing runs the step once on the window. It is
right for any step, but takes one more forward pass, and keeps the networks' outputs.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import keras
from keras import layers

from gradient_accumulator._engine import causes
from gradient_accumulator._engine.objectives import Objective
from gradient_accumulator._engine.slicing.probe import Obstacle
from gradient_accumulator._engine.slicing.slicer import Findings, OverBudget, Slicer
from gradient_accumulator._engine.window import are_streams, can_join, join, size_of
from gradient_accumulator._keras import graph
from gradient_accumulator.strategies.model._step import ModelStep, NotSummable

T = TypeVar("T", covariant=True)

# Where summing is possible, slicing may keep this many bytes of the networks' outputs.
BUDGET = 128 * 2**20
# Those of Keras's layers that may look beyond their own sample.
_MAY_MIX = (
    *(layers.MixUp, layers.CutMix, layers.Lambda, layers.SpectralNormalization),
    *(layers.TorchModuleWrapper, layers.JaxLayer, layers.TFSMLayer),
    # By default, it pads each text to the longest of its batch.
    layers.TextVectorization,
)


class Ways(Protocol[T]):
    """The two ways to run one window."""

    def sliced(self, batch: Any, size: int | None, budget: float) -> T:
        """Runs it as one batch."""

    def has_changed(self) -> bool:
        """Whether `sliced` got too far, before it failed, to begin again."""

    def prepare_sum(self) -> Objective | None:
        """Raises if the step can't be summed, and changes nothing."""

    def summed(self) -> T: ...


class Choice:
    """For one step and kind of batch."""

    def __init__(
        self, step: ModelStep, warn: Callable[[str], None], tell: Callable[[str], None]
    ) -> None:
        self._step, self._warn, self._tell = step, warn, tell
        self.findings: Findings = {}
        self._has_own_step = step.has_own_step or step.has_own_test
        self._budget = math.inf if step.coupled_loss is True else BUDGET
        self._slices: bool | None = None
        self._obstacle: Obstacle | None = None
        self._has_sliced = False
        # A short last window can't show this, so it is remembered.
        self._are_streams = False

    def run(self, ways: Ways[T], batches: list[Any], size: int | None) -> T:
        """`size` is the most samples that may go through a network at once."""
        if self._slices is None:
            self._slices = self._prefers_slicing(batches[0], size)
        if not self._slices:
            return self._sum(ways, self._why_not_slice())
        if self._has_own_step and not self._are_streams:
            self._are_streams = are_streams(batches)
        if not can_join(batches, self._are_streams):
            cause = causes.unjoinable(self._step.model)
            return self._sum(ways, cause, warns=self._has_own_step)
        sizes = list(map(size_of, batches))
        size = min(size or math.inf, max(sizes))  # type: ignore[assignment]
        size = size if size is not None and size < sum(sizes) else None
        try:
            result = ways.sliced(join(batches), size, self._budget)
        except OverBudget:
            pass
        except Exception as error:
            may_be_its_size = not self._has_sliced and causes.is_about_shapes(error)
            if not (may_be_its_size and size) or ways.has_changed():
                raise
            return self._sum_fixed_size(ways, error, sum(sizes))
        else:
            self._has_sliced |= size is not None
            return result
        return self._beyond_budget(ways, batches, size)

    def _prefers_slicing(self, batch: Any, size: int | None) -> bool:
        step, model = self._step, self._step.model
        if step.coupled_loss is False and not step.has_own_test:
            return False
        if not self._has_own_step and not all(map(_is_stock, graph.operations(model))):
            batch = step.replicas.shares(batch)[0]
            most = min(size or size_of(batch), size_of(batch))
            slicer = Slicer(most, None, self.findings, self._warn)
            x = keras.utils.unpack_x_y_sample_weight(batch)[0]
            with step.replicas.scope():
                self._obstacle = slicer.obstacle(model, lambda x: step.predict((x,)), x)
        if step.has_own_step and step.coupled_loss is True and step.replicas.total > 1:
            raise ValueError(
                f"`coupled_loss=True` runs `{type(model).__name__}.train_step` once on "
                "the whole window, which can't be done on several replicas. Train on "
                "one device, or move the loss to `compute_loss` and drop `train_step`."
            )
        is_needed = self._has_own_step or self._obstacle is not None
        return is_needed and step.replicas.total == 1

    def _why_not_slice(self) -> str:
        if self._step.replicas.total > 1:
            return "On several devices, a step is summed. Train on one device."
        return "With `coupled_loss=False`, a step is summed. Leave that option out."

    def _sum(self, ways: Ways[T], why: str, warns: bool = False) -> T:
        """`why` says what stands in the way of slicing, and the remedy."""
        model = self._step.model
        try:
            ways.prepare_sum()
        except NotSummable as error:
            raise ValueError(
                f"The model strategy can't sum `{type(model).__name__}.train_step` "
                f"over micro-batches, as {error}. {why}"
            ) from None
        if warns:
            self._warn(why)
        if self._obstacle and self._obstacle.mixes:
            self._warn(causes.mixing_layer(model))
        return ways.summed()

    def _sum_fixed_size(self, ways: Ways[T], error: Exception, samples: int) -> T:
        """The code may have been written for the size of the user's own batches."""
        try:
            ways.prepare_sum()
        except Exception as other:
            if causes.is_out_of_memory(other):
                raise
            raise ValueError(
                f"The model strategy runs `{type(self._step.model).__name__}` on each "
                f"window as one batch of {samples} samples, which failed. If it is "
                "written for a fixed batch size, make that the window's: pass batches "
                f"of that size, and `micro_batch_size`. The error was: {error}"
            ) from error
        self._slices = False
        self._warn(causes.fixed_batch_size(self._step.model, error))
        return ways.summed()

    def _beyond_budget(self, ways: Ways[T], batches: list[Any], size: int | None) -> T:
        try:
            objective = ways.prepare_sum()
            # Summing would move a hand-written average or queue at each micro-batch.
            can_sum = not (
                self._step.has_own_step and objective and objective.layer_state()
            )
        except Exception as error:
            if causes.is_out_of_memory(error):
                raise
            can_sum = False
        if can_sum:
            self._slices = False
            self._tell(
                f"Summing: slicing would keep over {BUDGET // 2**20} MB of outputs, so "
                "the step runs on each micro-batch. That is exact only for a mean or a "
                "sum over samples. To slice all the same, pass `coupled_loss=True`."
            )
        else:
            self._budget = math.inf
        return self.run(ways, batches, size)


def _is_stock(operation: Any) -> bool:
    """Whether Keras's own code is known to treat each sample alone here."""
    if not isinstance(operation, keras.Layer) or isinstance(operation, _MAY_MIX):
        return False
    regularizer = operation.activity_regularizer
    axes = keras.tree.flatten([getattr(operation, x, None) for x in ("axis", "axes")])
    return (
        causes.is_from_keras(operation)
        and (regularizer is None or causes.is_from_keras(regularizer))
        and not any(axis == 0 for axis in axes)
        and not getattr(operation, "stateful", False)
        and getattr(operation, "batch_shape", [None])[0] is None
    )
