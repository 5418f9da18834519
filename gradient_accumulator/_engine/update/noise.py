"""The gradient noise scale, in its simple form (McCandlish et al. 2018).

A micro-batch's gradient is the true gradient plus noise, whose squared norm falls with
the number of samples. So the micro-batches' norms, set against the norm of their mean,
tell the two apart. The noise scale is the batch size at which they are equally large.
"""

from typing import NamedTuple

from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._keras.variables import local_variable
from gradient_accumulator._kernel import Tensor

# A micro-batch in which everything is masked has less weight than this.
_NO_WEIGHT = 2.0**-40

COUPLED = (
    "its gradient is no mean of the samples' own gradients, and the noise scale "
    "compares those"
)


def refusal_of_slicing(why_sliced: str) -> str:
    return refusal(
        f"{why_sliced}, so the step runs on whole windows, and no micro-batch has a "
        "gradient of its own",
        "pass `coupled_loss=False` if the step makes one update from a mean loss",
    )


def refusal_of_one_micro_batch(remedy: str) -> str:
    why = "it compares a window's micro-batches, and there is only one"
    return refusal(why, remedy)


def refusal(why: str, remedy: str = "") -> str:
    return (
        f'`monitor` holds "noise_scale", which means nothing here: {why}. '
        f'Leave out "noise_scale"{remedy and f", or {remedy}"}.'
    )


class Estimate(NamedTuple):
    """What one window shows. Only an average over many windows is of use."""

    # The squared norms of one sample's noise, and of the true gradient.
    noise: Tensor
    signal: Tensor
    is_valid: Tensor


class Spread:
    """Adds up the squared norms of a window's micro-batch gradients.

    `is_summed` says that the window's gradient will be their sum, and not their mean.
    """

    def __init__(self, dtype: str, is_summed: bool = False) -> None:
        # The weighted squared norms, the micro-batches, their weight and their samples.
        self.variable = local_variable((4,), dtype, "spread")
        self._dtype, self._is_summed = dtype, is_summed

    def add(self, square: Tensor, weight: Tensor, samples: Tensor) -> None:
        """`square` is the squared norm of `weight` times a micro-batch's gradient."""
        tensors = [ops.convert_to_tensor(x) for x in (square, weight, samples)]
        square, weight, samples = (ops.cast(x, self._dtype) for x in tensors)
        # At weight zero, the gradient may be NaN.
        counted = ops.stack([square / weight, ops.ones_like(weight), weight])
        counted = ops.where(weight > _NO_WEIGHT, counted, ops.zeros_like(counted))
        self._add(ops.concatenate([counted, samples[None]]))

    def add_to_squares(self, amount: Tensor) -> None:
        self._add(ops.pad(ops.cast(amount, self._dtype)[None], [[0, 3]]))

    def _add(self, values: Tensor) -> None:
        backend.buffers.add_weighted([(self.variable, values)], 1.0, False)

    def spoil(self) -> None:
        """Has the open window left out, as some of its micro-batches weren't seen."""
        self.variable.assign(backend.buffers.nans((4,), self._dtype))

    def estimate(self, square: Tensor, scale: Tensor) -> Estimate:
        """`square` is the window gradient's squared norm, loss `scale` and all."""
        local = backend.buffers.total(self.variable)
        (totals,) = backend.replicas.all_sum([local])
        squares, count, weight, samples = ops.unstack(totals)
        square, scale = ops.cast(square, self._dtype), ops.cast(scale, self._dtype)
        square = square / weight**2 if self._is_summed else square
        noise = ops.maximum(squares - weight * square, 0) / (count - 1)
        signal = square - noise / weight
        # The weights may count tokens or pixels, but a batch size counts samples.
        estimates = [noise * (samples / weight) / scale**2, signal / scale**2]
        is_valid = ops.logical_and(count > 1, _kernel.all_finite([squares, *estimates]))
        return Estimate(estimates[0], estimates[1], is_valid)
