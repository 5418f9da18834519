"""The inputs of a micro-batch whose padding has been cut off.

Only the network is sure to ignore padding: a loss may still divide by it. So the
outputs are padded back to their full length, and the loss sees what it would have seen.
Where it is Keras's own, the targets are cut instead, which spares the loss's work on
the padding too. Its terms and the metrics are then told how much was cut.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import optree
from keras import ops
from keras.utils import unpack_x_y_sample_weight

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.step.packing import pack_all, unpack_all
from gradient_accumulator._kernel import Tensor


class TimeAxis(NamedTuple):
    """An axis of an output that shrinks as much as an axis of an input does."""

    axis: int
    # The input's position among the inputs' arrays, and its axis.
    source: int
    source_axis: int
    is_left: bool


class Form(NamedTuple):
    """What compiled code must know in advance. Each form is traced on its own."""

    # TensorFlow would otherwise forget the length, which a model may read as a number.
    lengths: tuple[int, ...]
    # For each tensor of the prediction, the axes along which to pad it back.
    outputs: tuple[tuple[TimeAxis, ...], ...] = ()


class Trimmed(NamedTuple):
    """Stands in a batch in the place of `x`."""

    # The form is the one key of a dict, which is how it gets into a trace as it is.
    inputs: dict[Form, Any]
    # The inputs at their full length, unless nothing needs them.
    padded: Any = None
    # If the targets are cut too, the share of their positions that is left.
    share: Tensor | None = None


def predict(network: Callable[[Any], Any], x: Any) -> Any:
    """`network(x)`, with outputs as long as the batch's targets."""
    if not isinstance(x, Trimmed):
        return network(x)
    ((form, inputs),) = x.inputs.items()
    y_pred = network(inputs)
    if not any(form.outputs):
        return y_pred
    tensors, structure = optree.tree_flatten(pack_all(y_pred))
    short, full = optree.tree_leaves(inputs), optree.tree_leaves(x.padded)
    for index, axes in enumerate(form.outputs):
        for axis, source, along, is_left in axes:
            extra = ops.shape(full[source])[along] - ops.shape(short[source])[along]
            tensors[index] = padded_back(tensors[index], axis, extra, is_left)
    return unpack_all(structure.unflatten(tensors))


def padded_back(tensor: Tensor, axis: int, extra: Any, is_left: bool) -> Tensor:
    """Repeats the outermost output, as zero might make a loss NaN. A mask is False."""
    outermost = slice(1) if is_left else slice(-1, None)
    edge = backend.gradients.detached(tensor[(*[slice(None)] * axis, outermost)])
    if ops.dtype(tensor) == "bool":
        edge = ops.zeros_like(edge)
    shape = list(ops.shape(tensor))
    shape[axis] = extra
    padding = ops.broadcast_to(edge, shape)
    return ops.concatenate([padding, tensor] if is_left else [tensor, padding], axis)


def for_loss(batch: Any) -> tuple[Any, Any, Any]:
    """The batch as the loss and the metrics get it: `(x, y, sample_weight)`."""
    x, y, weight = unpack_x_y_sample_weight(batch)
    return x.padded if isinstance(x, Trimmed) else x, y, weight


def for_loss_alone(batch: Any, needs_x: bool) -> tuple[Any, Any, Any]:
    """The batch with no more of its inputs than `for_loss` and `share_of` need."""
    x, y, weight = for_loss(batch)
    return Trimmed({}, x if needs_x else None, share_of(batch)), y, weight


def share_of(batch: Any) -> Tensor | None:
    # A step of the user's may take any batch, which Keras would refuse to unpack.
    x = batch[0] if isinstance(batch, tuple) else None
    return x.share if isinstance(x, Trimmed) else None
