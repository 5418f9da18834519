"""One micro-batch's pass through the model, rescaled to its part in the window.

The window's loss is a weighted mean of its micro-batches' losses, each weighted
by its samples. That holds as it stands for a mean over samples and for weight
regularizers. Any other term, such as a mean over unmasked tokens or a sum, is
rescaled where Keras reduces it, so that it holds too. `compute_loss` and
`train_step` can therefore combine the terms as they like.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends.internals import losses, norms
from gradient_accumulator._backends.internals.losses import Term
from gradient_accumulator._kernel import Moments, Tensor
from gradient_accumulator.normalization._layers import (
    AccumulatingBatchNormalization,
    normalize_by_own_moments,
)

Statistics = list[tuple[Tensor, Tensor]]

_IRREGULAR = (
    "The loss's terms changed from one micro-batch to the next, so they can't be "
    "weighted. Compute the same Keras losses, with one value per sample, for every "
    "batch; or pass `coupled_loss=True`."
)


class Totals(NamedTuple):
    """What a pass needs to know of the whole window."""

    samples: Tensor
    # One for each term; None when each is proportional to the samples.
    denominators: Tensor | None
    # One for each `add_loss`: 1 if it sums over the samples, 0 if it averages.
    summing: Tensor | None


class Reached(BaseException):
    """Ends a pass early. Keras would rewrap an `Exception`."""


class Pass:
    """Watches a micro-batch go through, and keeps what it saw.

    Args:
        samples: The micro-batch's size.
        totals: The window's; None leaves every term as it is.
        mode: How to run batch norm; see `Settings.statistics`.
        statistics: The window's mean and variance for each batch norm call, to use
            in place of the micro-batch's own.
        last_call: The batch norm call at which to raise `Reached`.
    """

    def __init__(
        self,
        samples: Tensor,
        totals: Totals | None,
        mode: str | None,
        statistics: Statistics | None = None,
        last_call: int | None = None,
    ) -> None:
        self.samples = samples
        self._totals = totals
        self._mode = mode
        self._statistics = statistics
        self._last_call = last_call
        self.terms: list[Term] = []
        self.values: list[Tensor] = []
        self.additions: list[tuple[keras.Layer, Tensor]] = []
        self.norm_layers: list[keras.Layer] = []
        self.pooled_layers: list[keras.Layer] = []
        self.moments: list[Moments] = []

    @contextlib.contextmanager
    def watching(
        self, additions: bool = True, batch_norm: bool = True
    ) -> Iterator["Pass"]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(losses.watching_terms(self._on_term))
            if additions:
                stack.enter_context(losses.watching_additions(self._on_addition))
            if batch_norm:
                stack.enter_context(norms.watching_norms(self._on_norm))
            yield self

    def denominators(self) -> list[Tensor]:
        return [
            term.denominator(self.samples, self.samples.dtype) for term in self.terms
        ]

    def inverse_share(self) -> Tensor:
        """The factor that makes a sum over this micro-batch count in full."""
        assert self._totals is not None
        return _kernel.ratio(self._totals.samples, self.samples)

    def _on_term(self, term: Term, value: Tensor) -> Tensor:
        self.terms.append(term)
        factor = self._factor(term, len(self.values))
        self.values.append(value if factor is None else _times(value, factor))
        return self.values[-1]

    def _factor(self, term: Term, index: int) -> Tensor | None:
        if self._totals is None:
            return None
        if term.reduction == "sum":
            return self.inverse_share()
        denominators = self._totals.denominators
        if denominators is None and not term.is_weighted:
            return None
        if denominators is None or index >= denominators.shape[0]:
            raise ValueError(_IRREGULAR)
        own = term.denominator(self.samples, self.samples.dtype)
        return _kernel.ratio(own, denominators[index]) * self.inverse_share()

    def _on_addition(self, layer: keras.Layer, value: Tensor) -> Tensor:
        summing = self._totals.summing if self._totals else None
        index = len(self.additions)
        if summing is not None and index < summing.shape[0]:
            value = _times(value, 1 + summing[index] * (self.inverse_share() - 1))
        self.additions.append((layer, value))
        return value

    def _on_norm(self, layer: keras.Layer, inputs: Tensor, mask: Any) -> Tensor:
        if self._mode == "frozen":
            return norms.stock(layer, inputs, mask, training=False)
        self.norm_layers.append(layer)
        if self._mode is None and not isinstance(layer, AccumulatingBatchNormalization):
            return norms.stock(layer, inputs, mask, training=True)
        index = len(self.moments)
        self.pooled_layers.append(layer)
        if self._statistics is None:
            outputs, moments = normalize_by_own_moments(layer, inputs, mask)
            self.moments.append(moments)
            return outputs
        self.moments.append(_kernel.moments(inputs, layer.axis, mask))
        if index == self._last_call:
            raise Reached
        return norms.normalize(layer, inputs, mask, *self._statistics[index])


def _times(value: Tensor, factor: Tensor) -> Tensor:
    dtype = _kernel.sum_dtype(value.dtype)
    return ops.cast(value, dtype) * ops.cast(factor, dtype)


def dot(left: Sequence[Tensor | None], right: Sequence[Tensor], dtype: str) -> Tensor:
    """The sum of all elementwise products. Its gradient for `right` is `left`."""
    products = (
        ops.sum(ops.cast(a, dtype) * ops.cast(b, dtype))
        for a, b in zip(left, right, strict=True)
        if a is not None
    )
    return sum(products, ops.zeros((), dtype))
