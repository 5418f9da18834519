"""Batch norm layers for training in windows."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import ops
from keras.layers import BatchNormalization as BatchNorm

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._checks import check_steps
from gradient_accumulator._keras import batch_norm, graph
from gradient_accumulator._keras.saving import filed_as
from gradient_accumulator._kernel import Tensor, Variable
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator.normalization._window import LayerWindow

_built: "weakref.WeakSet[AccumulatingBatchNormalization]" = weakref.WeakSet()


class _FiledAsStock(BatchNorm):
    """Lets a model and its converted copy load each other's weight files."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # A subclass of the user's may have other weights, so it keeps its name.
        is_ours = type(self).__module__.startswith(f"{PACKAGE}.")
        return filed_as(BatchNorm, self) if is_ours else type(self)


@keras.saving.register_keras_serializable(PACKAGE)
class AccumulatingBatchNormalization(_FiledAsStock):
    """Batch norm whose moving statistics are the large batch's.

    Each micro-batch is normalized by its own mean and variance, as in Keras's
    layer. The moving statistics move once per window, by the mean and variance of
    all the window's values. The weights are those of Keras's layer, and no more.

    Under the model strategy or in a sliced layer, a model whose batch norm layers are
    all of this class runs as ``"batch"``, unless you pass another ``normalization``.

    Args:
        *args: As for ``keras.layers.BatchNormalization``.
        steps: Forward passes per window. The model strategy ignores this, and
            uses its own windows.
        **kwargs: As for ``keras.layers.BatchNormalization``.
    """

    def __init__(self, *args: Any, steps: int = 1, **kwargs: Any) -> None:
        steps = check_steps(steps)
        super().__init__(*args, **kwargs)
        self.steps = steps
        self._window: LayerWindow | None = None

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self._window = LayerWindow(self)
        self.window_state = self._window.saved
        backend.trainer.checkpoint(self.window_state, self, "window")
        _built.add(self)

    @property
    def variables(self) -> list[Variable]:
        # jax carries only listed variables through a step. These are no weights.
        return [*super().variables, *(self._window.variables if self._window else ())]

    def call(self, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
        trains = training and self.trainable and not batch_norm.is_symbolic()
        if not trains or batch_norm.is_hooked() or self._window is None:
            return super().call(inputs, training=training, mask=mask)
        call = batch_norm.count_call(self)
        self._window.open(call)
        if self.steps == 1:
            return super().call(inputs, training=training, mask=mask)
        outputs, moments = normalize_by_own_moments(self, inputs, mask)
        pooled = _kernel.pool(moments, backend.replicas.all_sum)
        self._window.add(call, _kernel.Moments(*map(ops.stop_gradient, pooled)))
        return outputs

    def flush(self) -> None:
        """Closes a partial window. An accumulating optimizer's ``flush`` calls this."""
        if self._window:
            self._window.flush()

    def reset(self) -> None:
        """Drops a partial window. An accumulating optimizer's ``reset`` calls this."""
        if self._window:
            self._window.clear()

    def _undo(self) -> None:
        """Puts the moving statistics back to where the last window found them."""
        if self._window:
            self._window.undo()

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "steps": self.steps}


@keras.saving.register_keras_serializable(PACKAGE)
class ExactBatchNormalization(AccumulatingBatchNormalization):
    """Asks the model strategy, or a sliced layer, to run its model as "exact_batch"."""

    def __init__(self, *args: Any, store: str | None = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.store = store

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "store": self.store}


@keras.saving.register_keras_serializable(PACKAGE)
class FrozenBatchNormalization(_FiledAsStock):
    """Always normalizes by its moving statistics; its scale and offset still train."""

    def call(self, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
        return super().call(inputs, training=False, mask=mask)


def normalize_by_own_moments(
    layer: BatchNorm, inputs: Tensor, mask: Any
) -> tuple[Tensor, _kernel.Moments]:
    """The layer's output in training, and this replica's moments. Moves nothing."""
    local = _kernel.moments(inputs, layer.axis, mask)
    is_pooled = layer.synchronized and backend.replicas.can_synchronize
    used = _kernel.pool(local, backend.replicas.all_sum) if is_pooled else local
    return batch_norm.normalize(layer, inputs, mask, used.mean, used.variance), local


def trained_norms(layer: keras.Layer) -> list[BatchNorm]:
    """The batch norm layers inside that use a batch's own statistics in training."""
    norms = [x for x in graph.all_layers(layer) if isinstance(x, BatchNorm)]
    return [
        x for x in norms if x.trainable and not isinstance(x, FrozenBatchNormalization)
    ]


def runs_exactly(
    mode: str | None, model: keras.Layer, called: Sequence[keras.Layer]
) -> bool:
    """Whether these calls of batch norm get the whole window's moments.

    With no `mode` they do, unless the user has chosen accumulating layers throughout.
    That is asked only once there are calls, as a model may make layers as it builds.
    """
    if not called or mode is not None:
        return bool(called) and mode == "exact_batch"
    return not all(map(asks_for_batch, (*called, *trained_norms(model))))


def asks_for_batch(layer: keras.Layer) -> bool:
    is_ours = isinstance(layer, AccumulatingBatchNormalization)
    return is_ours and not isinstance(layer, ExactBatchNormalization)


def layers_holding(variables: Iterable[Variable]) -> list[keras.Layer]:
    """The accumulating layers whose scale or offset is among `variables`."""
    held = {id(variable) for variable in variables}
    return [x for x in _built if id(x.gamma) in held or id(x.beta) in held]
