"""In-place adds, which keep an embedding's gradient sparse."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import optree
import tensorflow as tf

from gradient_accumulator import _kernel
from gradient_accumulator._backends.protocols import Addends, Buffers, Bytes
from gradient_accumulator._kernel import Tensor, Variable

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
            is_ready = isinstance(value, tf.distribute.DistributedValues)
            return value if is_ready else as_tensor(value)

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
        if hasattr(variable, _SCATTERED) and _is_never_xla():
            tf.raw_ops.DisableCopyOnRead(resource=variable.value.handle)
        return tf.convert_to_tensor(variable.value)

    def clear(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            if isinstance(variable.value, tf.distribute.DistributedValues):
                super().clear([variable])
            elif hasattr(variable, _SCATTERED) and not _is_never_xla():
                # Scattering the zeros saves the copy that assigning them would make.
                tf.raw_ops.ResourceScatterUpdate(
                    resource=variable.value.handle,
                    indices=tf.range(variable.shape[0]),
                    updates=tf.zeros((), variable.dtype),
                )
            else:
                # Zeros of a known shape would become a constant, which the graph holds
                # for good and the next add must copy.
                handle = variable.value.handle
                zeros = tf.zeros(tf.raw_ops.VariableShape(input=handle), variable.dtype)
                tf.raw_ops.AssignVariableOp(resource=handle, value=zeros)

    def control_value(self, variable: Variable) -> Tensor:
        # A variable that is mirrored over replicas doesn't convert to a Python number.
        return tf.convert_to_tensor(variable.value)

    def copy(self, value: Tensor) -> Tensor:
        if isinstance(value, tf.__internal__.CompositeTensor):
            return tf.nest.map_structure(self.copy, value, expand_composites=True)
        # By default, the copy of a batch on the host would go to a GPU.
        with tf.device(getattr(value, "device", None)):
            return tf.raw_ops.DeepCopy(x=value)

    def snapshot(self, values: list[Tensor]) -> list[Tensor]:
        return [value.read_value() for value in values]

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

        # The function that gets the tensor moves it to its own device.
        def rebuild(data: Bytes) -> Tensor:
            return tf.convert_to_tensor(data.view(dtype).reshape(shape))

        return array.reshape(-1).view("uint8"), rebuild


def _is_never_xla() -> bool:
    return bool(getattr(tf.compat.v1.get_default_graph(), NEVER_XLA, False))


def as_tensor(value: Any) -> Tensor:
    return value if tf.is_tensor(value) else tf.convert_to_tensor(value)
