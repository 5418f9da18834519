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

from gradient_accumulator._backends import backend
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.analysis.dry_run import DryRun
from gradient_accumulator._engine.analysis.probe import Obstacle, Traits
from gradient_accumulator._engine.slicing.leveled_call import holds_backbone
from gradient_accumulator._engine.slicing.slicer import Findings, OverBudget, Slicer
from gradient_accumulator._engine.summing.trial import is_about_shapes
from gradient_accumulator._engine.update import noise
from gradient_accumulator._engine.window import (
    are_streams,
    can_join,
    example,
    join,
    size_of,
)
from gradient_accumulator._keras import graph
from gradient_accumulator._keras.guards import KerasChanged
from gradient_accumulator.normalization import _windowed as windowed
from gradient_accumulator.strategies.model._devices import check_is_supported
from gradient_accumulator.strategies.model._step import ModelStep, NotSummable

T = TypeVar("T", covariant=True)

# Where summing is possible, slicing may keep this many bytes of the networks' outputs.
BUDGET = 128 * 2**20
# Those of Keras's layers that may look beyond their own sample.
_MAY_MIX = (
    *(layers.MixUp, layers.CutMix, layers.SpectralNormalization),
    # By default, it pads each text to the longest of its batch.
    layers.TextVectorization,
)


class Ways(Protocol[T]):
    """The two ways to run one window."""

    def sliced(self, batch: Any, size: int | None, budget: float) -> T:
        """Runs it as one batch."""

    def has_changed(self) -> bool:
        """Whether `sliced` got too far, before it failed, to begin again."""

    def dry_run(self) -> DryRun | None:
        """Raises if the step can't be summed, and changes nothing."""

    def summed(self, found: DryRun | None, budget: float) -> T: ...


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
        self._has_shared_output = False
        # What the step does that needs slicing, if that lies outside its layers.
        self.reason: str | None = None
        self._has_sliced = False
        # A short last window can't show this, so it is remembered.
        self._are_streams = False

    def run(self, ways: Ways[T], batches: list[Any], size: int | None) -> T:
        """`size` is the most samples that may go through a network at once."""
        if self._slices is None:
            self._slices = self._prefers_slicing(ways, batches[0], size)
        if self._slices and self._step.measures_noise:
            raise ValueError(self._why_no_noise_scale())
        if not self._slices:
            return self._sum(ways, self._why_not_slice())
        if self._has_own_step and not self._are_streams:
            self._are_streams = are_streams(batches)
        if not can_join(batches, self._are_streams):
            cause = messages.unjoinable(self._step.model)
            return self._sum(ways, cause, warns=self._has_own_step)
        sizes = list(map(size_of, batches))
        size = min(size or math.inf, max(sizes))  # type: ignore[assignment]
        size = size if size is not None and size < sum(sizes) else None
        try:
            result = ways.sliced(join(batches), size, self._budget)
        except OverBudget:
            pass
        except Exception as error:
            may_be_its_size = not self._has_sliced and is_about_shapes(error)
            if not (may_be_its_size and size) or ways.has_changed():
                raise
            return self._sum_fixed_size(ways, error, sum(sizes))
        else:
            self._has_sliced |= size is not None
            return result
        return self._beyond_budget(ways, batches, size)

    def _prefers_slicing(self, ways: Ways[T], batch: Any, size: int | None) -> bool:
        step, model = self._step, self._step.model
        check_is_supported(step)
        has_backbone = False
        if not self._has_own_step and self._has_unknown_layer():
            batch = example([batch], size, step.replicas)
            most = min(size or size_of(batch), size_of(batch))
            slicer = Slicer(most, None, self.findings, self._warn)
            x = keras.utils.unpack_x_y_sample_weight(batch)[0]
            with step.replicas.scope():
                found = slicer.judge(model, lambda x: step.predict((x,)), x)
            if isinstance(found, Traits):
                outputs = zip(found.is_row, found.ranks, strict=True)
                self._has_shared_output = any(n and not is_row for is_row, n in outputs)
                has_backbone = bool(step.store) and holds_backbone(model, found)
            else:
                self._obstacle = found
        must_sum = step.coupled_loss is False and not step.has_own_test
        if must_sum or step.replicas.total > 1:
            return False
        if step.has_own_step:
            self.reason = f"`{type(model).__name__}` has its own `train_step`"
        elif not (self._has_own_step or self._obstacle):
            self.reason = self._why_slice_for_loss(ways)
            if has_backbone and self._budget < math.inf and not self.reason:
                self.reason = f"`{type(model).__name__}` holds a graph with batch norm"
        return bool(self._has_own_step or self._obstacle or self.reason)

    def _has_unknown_layer(self) -> bool:
        """A layer that says how it fares in windows has asked for micro-batches."""
        model, may_sum = self._step.model, self._step.coupled_loss is not True
        known = {id(x) for x in windowed.declared(model) if may_sum}
        return not all(id(x) in known or _is_stock(x) for x in graph.operations(model))

    def _why_slice_for_loss(self, ways: Ways[T]) -> str | None:
        """Any other loss of the user's is checked, which costs less than slicing."""
        step = self._step
        try:
            found = self._dry_run(ways)
        except Exception as error:
            # It may be written for the large batch, as with `ops.eye(BATCH_SIZE)`. If
            # the fault lies elsewhere, slicing raises it again.
            is_final = isinstance(
                error, KerasChanged
            ) or backend.devices.is_out_of_memory(error)
            if is_final or not step.has_opaque_loss():
                raise
            return f"{step.opaque_loss_name()} fails on a micro-batch"
        if not found or not found.has_opaque_loss or found.has_hidden_output:
            return None
        if found.calls_network:
            return f"{step.opaque_loss_name()} calls a layer"
        return (
            "an output has no row for each sample" if found.has_shared_output else None
        )

    def _dry_run(self, ways: Ways[T]) -> DryRun | None:
        if (found := ways.dry_run()) is None:
            return None
        self._step.note_state(found)
        is_told = bool(self._obstacle and self._obstacle.is_inexact)
        return found._replace(
            has_shared_output=self._has_shared_output,
            is_told=is_told,
            obstacle=self._obstacle and self._obstacle.reason,
        )

    def _why_no_noise_scale(self) -> str:
        cause = self.reason or f"a layer {self._obstacle and self._obstacle.reason}"
        return noise.refusal(
            f"{cause}, so the step runs on whole windows, and no micro-batch has a "
            "gradient of its own",
            "pass `coupled_loss=False` if the step makes one update from a mean loss",
        )

    def _why_not_slice(self) -> str:
        if self._step.replicas.total > 1:
            return "On several devices, a step is summed. Train on one device."
        return "With `coupled_loss=False`, a step is summed. Leave that option out."

    def _sum(self, ways: Ways[T], why: str, warns: bool = False) -> T:
        """`why` says what stands in the way of slicing, and the remedy."""
        model = self._step.model
        try:
            found = self._dry_run(ways)
        except NotSummable as error:
            raise ValueError(
                f"The model strategy can't sum `{type(model).__name__}.train_step` "
                f"over micro-batches, as {error}. {why}"
            ) from None
        if warns:
            self._warn(why)
        if self._obstacle and self._obstacle.mixes:
            self._warn(messages.mixing_layer(model))
        elif self._obstacle and self._obstacle.is_inexact:
            self._warn(messages.summed_obstacle(model, self._obstacle.reason))
        return ways.summed(found, BUDGET)

    def _sum_fixed_size(self, ways: Ways[T], error: Exception, samples: int) -> T:
        """The code may have been written for the size of the user's own batches."""
        try:
            found = self._dry_run(ways)
        except Exception as other:
            if backend.devices.is_out_of_memory(other):
                raise
            raise ValueError(
                f"The model strategy runs `{type(self._step.model).__name__}` on each "
                f"window as one batch of {samples} samples, which failed. If it is "
                "written for a fixed batch size, make that the window's: pass batches "
                f"of that size, and `micro_batch_size`. The error was: {error}"
            ) from error
        self._slices = False
        self._warn(messages.fixed_batch_size(self._step.model, error))
        return ways.summed(found, BUDGET)

    def _beyond_budget(self, ways: Ways[T], batches: list[Any], size: int | None) -> T:
        try:
            found = self._dry_run(ways)
            # Summing would move a hand-written average or queue at each micro-batch.
            can_sum = not (self._step.has_own_step and found and found.layer_state)
        except Exception as error:
            if backend.devices.is_out_of_memory(error):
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
    axes = keras.tree.flatten([getattr(operation, x, None) for x in ("axis", "axes")])
    return (
        stock.is_from_keras(operation)
        and stock.runs_only_keras(operation)
        and operation.quantization_mode != "float8"
        and not any(axis == 0 for axis in axes)
        and not getattr(operation, "stateful", False)
        and getattr(operation, "batch_shape", [None])[0] is None
    )
