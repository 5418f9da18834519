"""Joins micro-batches' targets and outputs for the loss, and cuts its gradient apart.

Micro-batches of text may each be padded to a length of their own. The large batch would
have the longest, so the shorter ones are padded further. What the network would give at
those positions isn't known, so this is exact only if the loss ignores them, which its
gradient shows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.step.trimmed import for_loss
from gradient_accumulator._engine.window import Window
from gradient_accumulator._kernel import Tensor, is_float

Shape = tuple[int, ...]


class Joiner:
    """Joins parts that have `sizes` samples, and then all workers' results.

    Args:
        sizes: The number of samples in each part.
        samples: Their number on all workers.
        gather: As in `Replicas`, if there are several workers.
        order: As in `Window`. The result has the order in which the data was given.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        samples: int,
        gather: Callable[[Tensor], Tensor] | None = None,
        order: Any = None,
    ) -> None:
        self._sizes, self._samples, self._gather = list(sizes), samples, gather
        self._order = order
        self.has_padded = False

    def data(self, batches: Sequence[Any], needs_x: bool) -> Any:
        """Keras's own loss and metrics don't read the inputs, which spares a copy."""
        data = map(for_loss, batches)
        parts = [(x if needs_x else None, y, weight) for x, y, weight in data]
        return optree.tree_map(lambda *xs: self._join(xs, with_padding_value), *parts)

    def predictions(self, parts: Sequence[Prediction]) -> Any:
        return optree.tree_map(lambda *xs: self._join(xs, _with_last_outputs), *parts)

    def _join(self, leaves: Sequence[Tensor], pad: Any) -> Tensor:
        shapes = [tuple(leaf.shape) for leaf in leaves]
        if not shapes[0]:
            return self._mean(leaves)
        if [shape[0] for shape in shapes] != self._sizes:
            raise ValueError(
                "A coupled loss joins the micro-batches' targets and outputs, so these "
                f"must have one row per sample. Received: the shapes {shapes}, for "
                f"{self._sizes} samples. Compare samples in the loss, not in the model."
            )
        if self._gather is not None and None not in shapes[0]:
            extremes = np.array([np.min(shapes, 0), np.max(shapes, 0)])
            shapes = list(map(tuple, np.asarray(self._gather(extremes))))
        if len({shape[1:] for shape in shapes}) == 1:
            whole = ops.concatenate(list(leaves))
        else:
            self.has_padded = True
            # On jax, padding on the device would compile for each pair of lengths.
            arrays = [np.asarray(ops.convert_to_numpy(leaf)) for leaf in leaves]
            padded = pad(arrays, np.max(shapes, 0)[1:])
            whole = ops.convert_to_tensor(np.concatenate(padded))
        if self._order is not None:
            whole = ops.take(whole, np.argsort(self._order), axis=0)
        return whole if self._gather is None else self._gather(whole)

    def _mean(self, values: Sequence[Tensor]) -> Tensor:
        if not is_float(values[0]):
            return values[0]
        pairs = zip(values, self._sizes, strict=True)
        local = sum(value * (size / self._samples) for value, size in pairs if size)
        local = ops.zeros_like(values[0]) + local
        if self._gather is None:
            return local
        return ops.sum(self._gather(ops.reshape(local, [1])))


def _widths(array: Any, goal: Any) -> list[tuple[int, int]]:
    return [(0, 0), *((0, int(extra)) for extra in goal - array.shape[1:])]


def with_padding_value(arrays: list[Any], goal: Any) -> list[Any]:
    """Labels are padded with zero, unless they hold a marker such as -1 or -100."""
    is_signed = arrays[0].dtype.kind == "i"
    value = min(array.min(initial=0) for array in arrays) if is_signed else 0
    return [np.pad(x, _widths(x, goal), constant_values=value) for x in arrays]


def _with_last_outputs(arrays: list[Any], goal: Any) -> list[Any]:
    """A real output keeps a logarithm finite, as zero wouldn't. A mask gets False."""
    mode: Any = "constant" if arrays[0].dtype == bool else "edge"
    return [np.pad(array, _widths(array, goal), mode) for array in arrays]


def reaches_padding(gradient: Tensor, shape: Shape) -> bool:
    """Whether a micro-batch's gradient is anything but zero beyond its own shape."""
    if tuple(gradient.shape) == shape:
        return False
    is_used = np.asarray(ops.convert_to_numpy(gradient)) != 0
    is_used[tuple(map(slice, shape))] = False
    return bool(is_used.any())


def cropped(gradient: Tensor, shape: Shape) -> Tensor:
    if tuple(gradient.shape) == shape:
        return gradient
    array = np.asarray(ops.convert_to_numpy(gradient))
    return ops.convert_to_tensor(array[tuple(map(slice, shape))])


def rows(gradient: Tensor, window: Window) -> list[Tensor]:
    """Each local micro-batch's rows of what the joined outputs have got."""
    offset, sizes = window.offset, window.sizes
    if window.order is not None:
        gradient, offset = ops.take(gradient, offset + window.order, axis=0), 0
    after = gradient.shape[0] - offset - sum(sizes)
    return backend.buffers.split(gradient, [offset, *sizes, after])[1:-1]
