"""In-place adds, which keep an embedding's gradient sparse."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import optree
import tensorflow as tf

from gradient_accumulator import _kernel
from gradient_accumulator._backends.protocols import Addends, Buffers, Bytes
from gradient_accumulator._backends.tensorflow.replicas import is_distributed
from gradient_accumulator._kernel import Tensor, Variable

_SHARED = (np.float16, np.float32, np.float64)
_SCATTERED = "_was_scattered_into"
# Marks a graph that the library calls itself, without XLA.
NEVER_XLA = "_is_never_xla"


class TfBuffers(Buffers):
    carry_logits = True

    def to_tensors(self, batch: Any) -> Any:
        def leaf(value: Any) -> Any:
            # This is how Keras gets a None through `tf.data`.
            if isinstance(value, tf.experimental.Optional):
                return None
            return value if is_distributed(value) else as_tensor(value)

        return optree.tree_map(leaf, batch)

    def add_weighted(self, addends: Addends, weight: Tensor, may_be_zero: bool) -> None:
        for total, value in addends:
            # A replica-local variable refuses to scatter, but its handle doesn't.
            handle, dtype = total.value.handle, total.value.dtype
            if isinstance(value, tf.IndexedSlices):
                if not tf.distribute.has_strategy():
                    setattr(total, _SCATTERED, True)
                tf.raw_ops.ResourceScatterAdd(
                    resource=handle,
                    indices=value.indices,
                    updates=_kernel.weighted(value.values, weight, dtype),
                )
            elif may_be_zero:
                addend = _kernel.weighted(value, weight, dtype)
                tf.raw_ops.AssignAddVariableOp(resource=handle, value=addend)
            else:
                # A descent step at a negative rate multiplies and adds in one pass.
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=handle,
                    alpha=-keras.ops.cast(weight, dtype),
                    delta=tf.cast(value, dtype),
                )

    def total(self, variable: Variable) -> Tensor:
        # After a scatter, TensorFlow copies the variable for each read and assignment.
        # XLA lacks the operation that stops it, and may compile any graph of a user's.
        if hasattr(variable, _SCATTERED) and is_never_xla():
            tf.raw_ops.DisableCopyOnRead(resource=variable.value.handle)
        return tf.convert_to_tensor(variable.value)

    def take(self, variable: Variable) -> Tensor:
        total = self.total(variable)
        # XLA can't change a variable's shape, and reuses its memory without help.
        if is_distributed(variable.value) or not is_never_xla():
            return total
        # An operation writes over its input if nothing else refers to that. So the
        # variable lets go of it first, for a value with no elements.
        handle = variable.value.handle
        empty = tf.zeros(tf.minimum(_held_shape(variable), 0), variable.dtype)
        emptied = tf.raw_ops.AssignVariableOp(resource=handle, value=empty)
        with tf.control_dependencies([emptied]):
            return tf.identity(total)

    def clear(self, variables: Sequence[Variable]) -> None:
        # Left to itself, a graph would make all of the zeros at once, while the old
        # values are still in use, and even if the update that uses them then fails.
        earlier = _stateful_operations()
        for variable in variables:
            with tf.control_dependencies(earlier):
                if is_distributed(variable.value):
                    super().clear([variable])
                else:
                    earlier = [_write_zeros(variable)]

    def control_value(self, variable: Variable) -> Tensor:
        # A variable that is mirrored over replicas doesn't convert to a Python number.
        return tf.convert_to_tensor(variable.value)

    def copy(self, value: Tensor) -> Tensor:
        if isinstance(value, tf.__internal__.CompositeTensor):
            return tf.nest.map_structure(self.copy, value, expand_composites=True)
        # By default, the copy of a batch on the host would go to a GPU.
        with tf.device(getattr(value, "device", None)):
            return tf.raw_ops.DeepCopy(x=value)

    def split(self, value: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        if isinstance(value, tf.RaggedTensor):
            return super().split(value, sizes)
        if not isinstance(value, tf.SparseTensor):
            return list(tf.split(value, list(sizes)))
        rest = list(value.shape[1:])
        return [
            tf.sparse.slice(value, [end - size] + [0] * len(rest), [size, *rest])
            for size, end in zip(sizes, np.cumsum(sizes), strict=True)
        ]

    def has_bytes(self, value: Tensor) -> bool:
        return bool(value.dtype != tf.string)

    def is_on_host(self, value: Tensor) -> bool:
        return "CPU:" in value.backing_device

    def to_bytes(self, value: Tensor) -> tuple[Bytes, Callable[[Bytes], Tensor]]:
        # Unlike `numpy`, this doesn't copy a tensor that is on the host already.
        array = value._numpy()
        dtype, shape = array.dtype, array.shape
        # DLPack saves a copy, but only of NumPy's own floats, and for the first CPU.
        can_share = value.backing_device.endswith("CPU:0") and dtype in _SHARED

        # The function that gets the tensor moves it to its own device.
        def rebuild(data: Bytes) -> Tensor:
            elements = data.view(dtype).reshape(shape)
            if can_share and elements.flags.writeable:
                return tf.experimental.dlpack.from_dlpack(elements.__dlpack__())
            return tf.convert_to_tensor(elements)

        return array.reshape(-1).view("uint8"), rebuild


def is_never_xla() -> bool:
    if tf.executing_eagerly():
        return True
    return bool(getattr(tf.compat.v1.get_default_graph(), NEVER_XLA, False))


def _write_zeros(variable: Variable) -> Any:
    """Returns the operation that does so, or None if there is no graph."""
    handle = variable.value.handle
    if hasattr(variable, _SCATTERED) and not is_never_xla():
        # Scattering the zeros saves the copy that assigning them would make.
        return tf.raw_ops.ResourceScatterUpdate(
            resource=handle,
            indices=tf.range(variable.shape[0]),
            updates=tf.zeros((), variable.dtype),
        )
    # Zeros of a known shape would become a constant, which the graph holds for good and
    # the next add must copy. The shape that is held is too small after `take`.
    zeros = tf.zeros(tf.maximum(_held_shape(variable), variable.shape), variable.dtype)
    return tf.raw_ops.AssignVariableOp(resource=handle, value=zeros)


def _held_shape(variable: Variable) -> Tensor:
    """The shape of the variable's present value, which a graph can't know ahead."""
    return tf.raw_ops.VariableShape(input=variable.value.handle)


def _stateful_operations() -> list[Any]:
    """One operation that waits for all reads and writes that the graph has so far."""
    if tf.executing_eagerly():
        return []
    operations = tf.compat.v1.get_default_graph().get_operations()
    return [tf.group([x for x in operations if x.op_def.is_stateful])]


def as_tensor(value: Any) -> Tensor:
    return value if tf.is_tensor(value) else tf.convert_to_tensor(value)
