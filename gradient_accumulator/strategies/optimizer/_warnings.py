"""Warns of what keeps an accumulating optimizer's `fit` from being exact."""

from typing import Any

import keras
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import Warner
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._keras import compiled, frames, iterators, losses
from gradient_accumulator._keras.variables import local_variable
from gradient_accumulator.normalization import AccumulatingBatchNormalization, _layers
from gradient_accumulator.normalization import _windowed as windowed
from gradient_accumulator.strategies.optimizer._length import WindowLength
from gradient_accumulator.strategies.optimizer._own_code import cause_in_own_code


class Warnings:
    """Is shown each model and batch by `FitWatch`, and gives each warning once."""

    def __init__(self, optimizer: Any, length: WindowLength) -> None:
        self._optimizer, self._length = optimizer, length
        self._replicas = backend.replicas()
        self._batch_size: int | None = None
        self._is_size_traced = self._has_compared = False
        self._checked: set[int] = set()
        self._warner = Warner()
        # What will be inexact once a window has several batches.
        self._deferred: dict[str, None] = {}

    def build(self) -> None:
        # These are the last batch's size, and whether a size has ever changed.
        self._sizes = local_variable((2,), "float32", "sizes")

    def on_new_steps(self, layers: list[AccumulatingBatchNormalization]) -> None:
        for cause in self._deferred:
            self._warn(cause)
        self._check_steps(layers)

    def _warn(self, cause: str) -> None:
        """A window of one batch is exact, but `steps` may rise with no new trace."""
        self._deferred[cause] = None
        if self._length.most > 1 or self._replicas.are_independent:
            self._warner(cause)

    def _compare_processes(self, samples: int) -> None:
        """On jax, Keras's own step joins a batch from each of them."""
        on_all = self._replicas.on_joined_processes
        sizes = on_all(samples)
        # A `tf.data.Dataset` can't tell its length inside a trace of TensorFlow's.
        counts = on_all(iterators.batches_per_epoch()) if len(sizes) > 1 else []
        if len(set(counts) - {0}) > 1:
            raise ValueError(
                "On jax, Keras's step takes a batch from every process, so those with "
                f"more would wait for good. Received: {counts} batches. Batch with "
                "`drop_remainder=True`, or use the model strategy, which takes any."
            )
        self._has_compared = True
        if len(set(sizes)) > 1 and self._optimizer.reduction == "mean":
            self._warner(messages.unequal_sizes())

    def check_batch(self, x: Any) -> None:
        leaf = next(leaf for leaf in keras.tree.flatten(x) if leaf is not None)
        # Only the first batch is traced on all processes at once.
        if not self._has_compared:
            self._compare_processes(leaf.shape[0])
        # Independent processes weigh each batch by its samples.
        if self._optimizer.reduction == "sum" or self._replicas.are_independent:
            return
        if self._batch_size not in (None, leaf.shape[0]):
            self._warn(messages.unequal_sizes())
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
                self._warn(messages.unequal_sizes())

    def check_model(
        self, model: keras.Model, step: frames.Caller, is_own: bool
    ) -> None:
        """`is_own` says that the model was compiled with this optimizer."""
        trained = _layers.trained_norms(model)
        self._check_batch_norm(trained, windowed.listeners(model) if is_own else [])
        self._check_windowed(model, is_own)
        # An accumulating layer is the user's choice of each micro-batch's statistics.
        if unchosen := [x for x in trained if not _layers.asks_for_batch(x)]:
            self._warn(messages.batch_norm(unchosen))
        if id(model) not in self._checked:
            self._checked.add(id(model))
            if cause := cause_in_own_code(model, step):
                self._warn(cause)
        is_masked = backend.trainer.is_masked(step)
        for loss in compiled.losses(model):
            self._check_loss(loss, is_masked, step.get("sample_weight") is not None)

    def _check_batch_norm(
        self, layers: list[keras.Layer], listeners: list[keras.Layer]
    ) -> None:
        ours = [x for x in layers if isinstance(x, AccumulatingBatchNormalization)]
        self._check_steps(ours)
        guarded = [] if backend.trainer.is_stateless else ours
        exposed = [x for x in (*layers, *listeners) if x not in guarded]
        if exposed and self._optimizer.skip_nonfinite:
            self._warner(
                "`skip_nonfinite` on the optimizer strategy cannot hold back the "
                f"moving statistics of {messages.names(exposed)}. Use the model "
                "strategy."
            )

    def _check_steps(self, layers: list[AccumulatingBatchNormalization]) -> None:
        pairs = self._length.schedule.pairs
        if strays := [x for x in layers if pairs != [(0, x.steps)]]:
            remedy = f"Give the layers steps={pairs[0][1]}. " * (len(pairs) == 1)
            self._warner(
                f"The `steps` of {messages.names(strays)} differs from the "
                f"optimizer's. {remedy}For `steps` that change, use the model strategy."
            )

    def _check_windowed(self, model: keras.Model, is_own: bool) -> None:
        if inexact := windowed.declared(model, as_exact=False):
            self._warn(messages.declared_inexact(inexact))
        if backend.replicas(model).total > 1 and (unpooled := windowed.unpooled(model)):
            self._warner(messages.unpooled_state(unpooled))
        listeners = windowed.listeners(model)
        if listeners and (backend.trainer.is_stateless or not is_own):
            self._warner(
                f"The optimizer strategy can't tell {messages.names(listeners)} here "
                "that a window has ended. Use the model strategy."
            )

    def _check_loss(self, loss: keras.Loss, is_masked: bool, is_weighted: bool) -> None:
        sums = loss.reduction in ("sum", "none", None)
        if stock.is_known_to_couple(loss):
            self._warn(messages.coupled_loss(loss))
        elif sums and self._optimizer.reduction == "mean":
            self._warn(messages.other_reduction(loss, sums))
        elif not sums and (
            is_masked
            or losses.option_of(loss, "ignore_class") is not None
            or (is_weighted and loss.reduction == "mean_with_sample_weight")
        ):
            self._warn(messages.own_counts(loss))
