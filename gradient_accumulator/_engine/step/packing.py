"""Turns a tensor, with what Keras hangs on it, into plain tensors and back.

Keras keeps a tensor's mask, and on TensorFlow its logits, as attributes. Any operation
drops those, and so does the way into or out of a compiled function.
"""

from typing import Any, NamedTuple

import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.deferred.tensor import Deferred
from gradient_accumulator._keras import losses
from gradient_accumulator._kernel import Tensor


class Packed(NamedTuple):
    """One of the first three is set, or the last. A tree of these has only tensors."""

    value: Tensor | None = None
    # The input of TensorFlow's own operation of that name, if that made the tensor in a
    # graph. A cross-entropy looks for the operation, so unpacking makes it again.
    softmax: Tensor | None = None
    sigmoid: Tensor | None = None
    mask: Tensor | None = None
    # The input of Keras's softmax or sigmoid, which a cross-entropy may use instead.
    logits: Tensor | None = None
    # As `Deferred.packed` gives it.
    deferred: Any = None

    def unpack(self) -> Tensor:
        tensor = self.value
        if self.deferred:
            ((recipe, tensors),) = self.deferred.items()
            tensor = recipe.unpacked(tensors)
        elif tensor is None:
            is_softmax = self.softmax is not None
            tensor = (
                ops.softmax(self.softmax) if is_softmax else ops.sigmoid(self.sigmoid)
            )
            losses.set_logits(tensor, None)
        if self.mask is not None:
            losses.set_mask(tensor, self.mask)
        if self.logits is not None:
            losses.set_logits(tensor, self.logits)
        return tensor


def pack(tensor: Tensor, for_loss: bool = True) -> Packed:
    """With `for_loss`, it also keeps what only a cross-entropy would look for."""
    mask = losses.get_mask(tensor)
    if isinstance(tensor, Deferred):
        return Packed(mask=mask, deferred=tensor.packed())
    if not backend.buffers.carry_logits:
        return Packed(tensor, mask=mask)
    logits = losses.get_logits(tensor)
    source = getattr(tensor, "op", None) if for_loss and logits is None else None
    if source and source.type in ("Softmax", "Sigmoid"):
        return Packed(**{source.type.lower(): source.inputs[0]}, mask=mask)
    return Packed(tensor, mask=mask, logits=logits)


def pack_all(nested: Any) -> Any:
    return optree.tree_map(pack, nested)


def unpack_all(nested: Any) -> Any:
    return optree.tree_map(Packed.unpack, nested, is_leaf=is_packed)


def is_packed(value: Any) -> bool:
    return isinstance(value, Packed)
