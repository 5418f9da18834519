"""What an accumulating optimizer can learn of the `fit` that drives it.

Keras tells an optimizer nothing of its model, so this finds the running
`train_step` on the call stack. In a loop of the user's own it does nothing.
"""

import weakref
from typing import Any

import keras
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import Warner
from gradient_accumulator._engine import causes
from gradient_accumulator._engine.sums import local_variable
from gradient_accumulator._keras import (
    compiled,
    frames,
    graph,
    loop,
    losses,
    optimizers,
)
from gradient_accumulator.normalization import AccumulatingBatchNormalization, _layers
from gradient_accumulator.strategies.optimizer._own_code import doubt


class FitWatch:
    """Warns of an inexact run, and drops the window that an aborted `fit` left."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._model: Any = lambda: None
        self._wrapped: Any = None
        self._open_fit: Any = None
        self._batch_size: int | None = None
        self._is_size_traced = False
        self._checked: set[int] = set()
        self._warn = Warner()

    def build(self) -> None:
        # These are the last batch's size, and whether a size has ever changed.
        self._sizes = local_variable((2,), "float32", "sizes")

    def layers(self) -> list[AccumulatingBatchNormalization]:
        """The accumulating layers whose windows follow the optimizer's."""
        model = self._model()
        if model is None:
            return _layers.layers_holding(optimizers.built_variables(self._optimizer))
        inside = graph.all_layers(model)
        kind = AccumulatingBatchNormalization
        return [x for x in inside if isinstance(x, kind) and x.trainable]

    def keep_open_window(self) -> None:
        """Notes that the open window is wanted, and no rest of an aborted `fit`."""
        self._open_fit = None

    def step(self) -> None:
        """To be called whenever the Python code of `apply` runs."""
        model, step = frames.running_step() or (None, None)
        if step is None or not isinstance(model, keras.Model):
            return
        if model is not self._model():
            if any(o is self._optimizer for o in optimizers.stack(model.optimizer)):
                self._model = weakref.ref(model)
            self._check_model(model, step)
        if model is self._model():
            self._follow(model)
        if not compiled.overrides(model, "train_step"):
            self._check_batch(step.get("x"))

    def _follow(self, model: keras.Model) -> None:
        """Sees to it that a `fit` doesn't go on with an unfinished one's window."""
        if model.train_function is None or model.train_function is self._wrapped:
            return
        self._open_fit = getattr(model, "history", None)
        # On jax, `fit` closes the window even when it is aborted.
        if not backend.trainer.is_stateless:
            self._wrapped = loop.on_new_fit(model, self._start_fit)

    def _start_fit(self, history: Any) -> None:
        if self._open_fit is not None:
            self._optimizer.reset()
        self._open_fit = history

    def _check_batch(self, x: Any) -> None:
        if self._optimizer.reduction == "sum" or self._optimizer.steps == 1:
            return
        leaf = next(leaf for leaf in keras.tree.flatten(x) if leaf is not None)
        if self._batch_size not in (None, leaf.shape[0]):
            self._warn(causes.unequal_sizes())
        self._batch_size = self._batch_size or leaf.shape[0]
        if self._batch_size is None:
            # One trace serves all sizes, so it must note a change for `check_sizes`.
            size = ops.cast(ops.shape(leaf)[0], "float32")
            last, has_changed = ops.unstack(self._sizes.value)
            has_changed = ops.maximum(has_changed, last * ops.abs(size - last))
            self._sizes.assign(ops.stack([size, has_changed]))
            self._is_size_traced = True

    def check_sizes(self) -> None:
        """Warns of a change of the batch size that only the running graph could see."""
        if self._is_size_traced:
            sizes = backend.compiling.concrete(self._sizes)
            if sizes is not None and sizes[1]:
                self._warn(causes.unequal_sizes())

    def _check_model(self, model: keras.Model, step: frames.Call) -> None:
        trained = _layers.trained_norms(model)
        self._check_batch_norm(trained)
        if self._optimizer.steps == 1:
            return
        if trained:
            self._warn(causes.batch_norm(trained))
        if id(model) not in self._checked:
            self._checked.add(id(model))
            if cause := doubt(model, step):
                self._warn(cause)
        is_masked = backend.trainer.is_masked(step)
        for loss in compiled.losses(model):
            self._check_loss(loss, is_masked, step.get("sample_weight") is not None)

    def _check_batch_norm(self, layers: list[keras.Layer]) -> None:
        ours = [x for x in layers if isinstance(x, AccumulatingBatchNormalization)]
        if strays := [x for x in ours if x.steps != self._optimizer.steps]:
            self._warn(
                f"The `steps` of {causes.names(strays)} differs from the optimizer's. "
                f"Give the layers steps={self._optimizer.steps}."
            )
        guarded = [] if backend.trainer.is_stateless else ours
        exposed = [x for x in layers if x not in guarded]
        if exposed and self._optimizer.skip_nonfinite:
            self._warn(
                "`skip_nonfinite` on the optimizer strategy cannot hold back the "
                f"moving statistics of {causes.names(exposed)}. Use the model "
                "strategy."
            )

    def _check_loss(self, loss: keras.Loss, is_masked: bool, is_weighted: bool) -> None:
        sums = loss.reduction in ("sum", "none", None)
        if causes.is_known_to_couple(loss):
            self._warn(causes.coupled_loss(loss))
        elif sums and self._optimizer.reduction == "mean":
            self._warn(causes.other_reduction(loss, sums))
        elif not sums and (
            is_masked
            or losses.option_of(loss, "ignore_class") is not None
            or (is_weighted and loss.reduction == "mean_with_sample_weight")
        ):
            self._warn(causes.own_counts(loss))
