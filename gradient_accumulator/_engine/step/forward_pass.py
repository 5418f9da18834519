"""One micro-batch's pass through the model, rescaled to its part in the window.

The window's loss is a weighted mean of its micro-batches' losses, each weighted
by its samples. That holds as it stands for a mean over samples and for weight
regularizers. Any other term, such as a mean over unmasked tokens or a sum, is
rescaled where Keras reduces it, so that it holds too. The user's code can
therefore combine the terms as it likes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._checks import Refusal, Warner
from gradient_accumulator._engine import messages
from gradient_accumulator._keras import (
    Hook,
    Sandbox,
    batch_norm,
    call_with,
    calls,
    losses,
)
from gradient_accumulator._kernel import Moments, Tensor
from gradient_accumulator.normalization import _layers

# The weight of a micro-batch in which everything is masked. It is lost beside any
# real count, yet keeps the regularizers when the whole window is masked.
_ALMOST_NOTHING = 2.0**-60
_IRREGULAR = (
    "The loss's terms changed from one micro-batch to the next, so they can't be "
    "weighted. Compute the same Keras losses, with one value per sample, for every "
    "batch; or pass `coupled_loss=True`."
)


class WindowContext(NamedTuple):
    """What every micro-batch must know of the whole window."""

    samples: Tensor
    # One for each loss term; None when each is proportional to the samples.
    denominators: Tensor | None = None
    # One for each `add_loss`: 1 if it sums over the samples, 0 if it averages.
    is_summed: Tensor | None = None
    # One for each call of a batch norm layer, to use in place of the micro-batch's.
    moments: list[Moments] | None = None
    # The objective's gradients for each of those calls' mean and variance, in turn.
    moment_gradients: list[Tensor | None] | None = None
    # On the route totals, those that are known, in one vector.
    totals: Tensor | None = None
    # Each condition's outcome. They are the one key of a dict, which is how they get
    # into a trace as they are.
    outcomes: dict[tuple[bool, ...], None] | None = None
    # If the targets differ in length, a sample's positions once they are padded alike.
    positions: Tensor | None = None


class StopPass(BaseException):
    """Ends a pass early. Keras would rewrap an `Exception`."""


class _Position(NamedTuple):
    """How many calls of each kind a pass has made."""

    terms: int = 0
    added_losses: int = 0
    moments: int = 0


class ForwardPass:
    """Gives the hooks for one pass, and records what they see, in order.

    Args:
        samples: The micro-batch's size.
        batch_norm_mode: As in `Step`.
        context: The window's; None leaves every term and batch norm call as it is.
        stop_at: The index of the batch norm call at which to raise `StopPass`.
        share: As in `Trimmed`.
    """

    def __init__(
        self,
        samples: Tensor,
        batch_norm_mode: str | None,
        context: WindowContext | None = None,
        stop_at: int | None = None,
        share: Tensor | None = None,
    ) -> None:
        self.samples = samples
        self._mode = batch_norm_mode
        self._context = context
        self._stop_at = stop_at
        self._share = share
        self.terms: list[losses.Term] = []
        self.term_values: list[Tensor] = []
        self.added_losses: list[tuple[keras.Layer, Tensor]] = []
        # The layer of each batch norm call in training mode, and the moments to pool.
        self.pooled_layers: list[keras.Layer] = []
        self.moments: list[Moments] = []
        # The indices of the pooled calls that the backward pass has run again.
        self.repeats: list[int] = []
        # Each move of the statistics that Keras would have made by now.
        self._moves: list[tuple[keras.Layer, Tensor, Tensor]] = []
        # For a layer that is run again, where its first run began.
        self._start: _Position | None = None

    def hooks(self, add_loss: bool = True, norms: bool = True) -> list[Hook]:
        is_frozen = self._mode == "frozen"
        otherwise = None if self._start is None else self._on_inference
        on_norm = batch_norm.on_training_call(self._on_norm, is_frozen, otherwise)
        return [
            losses.on_term(self._on_term),
            *([losses.on_add_loss(self._on_add_loss)] if add_loss else []),
            *([on_norm] if norms else []),
            calls.on_remat(functools.partial(self._repeatable, add_loss, norms)),
        ]

    def _position(self) -> _Position:
        made = len(self.terms), len(self.added_losses), len(self.moments)
        pairs = zip(made, self._start or _Position(), strict=True)
        return _Position(*map(sum, pairs))

    def _repeatable(
        self, add_loss: bool, norms: bool, call: Callable[..., Any]
    ) -> Callable[..., Any]:
        """Has a rematerialized layer compute in the backward pass what it does now."""
        # The recorded graph holds `run`, which so must hold none of its tensors.
        samples, mode, context, has_run = self.samples, self._mode, self._context, False
        carried = self._position(), self.repeats, self._moves

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return call(*args, **kwargs)
            again = ForwardPass(samples, mode, context)
            again._start, again.repeats, again._moves = carried
            hooks = again.hooks(add_loss, norms)
            return call_with(hooks, lambda: call(*args, **kwargs))

        return run

    def denominators(self) -> list[Tensor]:
        return [t.denominator(self.samples, self.samples.dtype) for t in self.terms]

    def count(self) -> Tensor:
        """The weight of a micro-batch whose loss is a single mean."""
        (count,) = self.denominators()
        if not self.terms[0].is_weighted:
            return count
        least = _ALMOST_NOTHING * ops.minimum(self.samples, 1)
        return ops.where(ops.equal(count, 0), least, count)

    def inverse_share(self) -> Tensor:
        """The factor that undoes the micro-batch's weight, so a sum counts in full."""
        assert self._context is not None
        return _kernel.ratio(self._context.samples, self.samples)

    def through_moments(self, value: Tensor) -> Tensor:
        """Adds a term whose gradient is the loss's, by way of the window's moments."""
        context, parts = self._context, []
        if not (context and context.moments and context.moment_gradients):
            return value
        for own, whole in zip(self.moments, context.moments, strict=True):
            share = _kernel.ratio(own.size, whole.size)
            parts += [share * own.mean, share * _kernel.spread_about(own, whole.mean)]
        added = _kernel.dot(context.moment_gradients, parts, value.dtype)
        return value + added * self.inverse_share()

    def _on_term(self, term: losses.Term, value: Tensor) -> Tensor:
        if self._share is not None and not (
            term.is_weighted or term.reduction == "sum"
        ):
            # The large batch divides by its padded positions too.
            term, value = term._replace(share=self._share), _times(value, self._share)
        factor = self._factor(term, self._position().terms)
        self.terms.append(term)
        self.term_values.append(value if factor is None else _times(value, factor))
        return self.term_values[-1]

    def _factor(self, term: losses.Term, index: int) -> Tensor | None:
        if self._context is None:
            return None
        if term.reduction == "sum":
            return self.inverse_share()
        denominators = self._context.denominators
        if denominators is None and not term.is_weighted:
            return None
        if denominators is None or index >= denominators.shape[0]:
            raise ValueError(_IRREGULAR)
        own = term.denominator(self.samples, self.samples.dtype)
        return _kernel.ratio(own, denominators[index]) * self.inverse_share()

    def _on_add_loss(self, layer: keras.Layer, value: Tensor) -> Tensor:
        is_summed = self._context.is_summed if self._context else None
        index = self._position().added_losses
        if is_summed is not None and index < is_summed.shape[0]:
            # The factor is 1 for a mean, and the inverse share for a sum.
            value = _times(value, 1 + is_summed[index] * (self.inverse_share() - 1))
        self.added_losses.append((layer, value))
        return value

    def _on_norm(self, layer: keras.Layer, inputs: Tensor, mask: Any) -> Tensor:
        if self._mode == "frozen":
            return batch_norm.stock_call(layer, inputs, mask, training=False)
        # torch stops Keras's recomputation as soon as it has all that it needs.
        if self._start is not None:
            self.repeats.append(self._position().moments)
        outputs, own = self.normalize(layer, inputs, mask, self.known(1).get(0))
        self.note(layer, own)
        return outputs

    # The next three are those of `Norms`.

    def known(self, count: int) -> dict[int, tuple[Tensor, Tensor]]:
        window = self._context.moments if self._context else None
        ahead = (window or [])[self._position().moments :][:count]
        return {i: (x.mean, x.variance) for i, x in enumerate(ahead)}

    @staticmethod
    def normalize(
        layer: keras.Layer, inputs: Tensor, mask: Any, known: Any
    ) -> tuple[Tensor, Moments]:
        if known is None:
            return _layers.normalize_by_own_moments(layer, inputs, mask)
        own = _kernel.moments(inputs, layer.axis, mask)
        return batch_norm.normalize(layer, inputs, mask, *known), own

    def note(self, layer: keras.Layer, own: Moments) -> None:
        index = self._position().moments
        used = self.known(1).get(0) or map(ops.stop_gradient, own[1:])
        self.pooled_layers.append(layer)
        self.moments.append(own)
        if index == self._stop_at:
            raise StopPass
        self._moves.append((layer, *used))

    def _on_inference(self, layer: keras.Layer, inputs: Tensor, mask: Any) -> Tensor:
        """Keras 3.16 runs a rematerialized graph again without its `training`.

        The large batch would by then have moved the statistics that it reads.
        """
        moves = [moments for moved, *moments in self._moves if moved is layer]
        # A later batch norm then gets other inputs, whose moments no sweep has found.
        is_wrong = moves and len(self._moves) - len(self.repeats) > 1
        if is_wrong and self._mode != "batch":
            if self._mode is None:
                raise Refusal(messages.rematerialized_graph())
            Warner()(messages.rematerialized_graph())
        with Sandbox():
            for moments in moves:
                batch_norm.advance(layer, *moments)
            return batch_norm.stock_call(layer, inputs, mask, training=False)


def _times(value: Tensor, factor: Tensor) -> Tensor:
    dtype = _kernel.sum_dtype(value.dtype)
    return ops.cast(value, dtype) * ops.cast(factor, dtype)
