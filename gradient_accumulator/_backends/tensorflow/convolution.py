"""Computes a large 3D convolution as a sum of 2D ones, on a CPU without oneDNN.

There, the gradient of TensorFlow's own copies each voxel once for each cell of the
kernel, which takes more memory than all of a U-Net's activations.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.util import _pywrap_util_port

from gradient_accumulator._backends.tensorflow.devices import TfDevices
from gradient_accumulator._keras import Hook, calls
from gradient_accumulator._keras.patching import arguments_of
from gradient_accumulator._kernel import Tensor

# Those copies are left alone if they have at most this many numbers.
_MOST_COPIED = 2**22


def hooks() -> list[Hook]:
    has_onednn = _pywrap_util_port.IsMklEnabled()
    return [] if has_onednn else [calls.on_function(tf.nn, "convolution", _convolve)]


def _convolve(_: str, convolve: Any, *args: Any, **kwargs: Any) -> Tensor:
    call = arguments_of(convolve, args, kwargs)
    volumes, kernel = map(tf.convert_to_tensor, (call["input"], call["filters"]))
    if not _is_wasteful(volumes, kernel, call):
        return convolve(*args, **kwargs)
    depth, shape = kernel.shape[0], tf.shape(volumes)
    planes = tf.reshape(volumes, tf.concat([[-1], shape[2:]], 0))
    planes.set_shape([None, *volumes.shape[2:]])
    is_same = call["padding"] == "SAME"
    ends = [(depth - 1) // 2, depth // 2] if is_same else [0, 0]
    length = shape[1] if is_same else shape[1] - depth + 1

    def share(index: int) -> Tensor:
        """What one plane of the kernel adds to the result."""
        flat = tf.nn.conv2d(planes, kernel[index], 1, call["padding"])
        whole = tf.reshape(flat, tf.concat([shape[:2], tf.shape(flat)[1:]], 0))
        return tf.pad(whole, [[0, 0], ends, *[[0, 0]] * 3])[:, index : index + length]

    return sum(map(share, range(1, depth)), share(0))


def _is_wasteful(volumes: Tensor, kernel: Tensor, call: dict[str, Any]) -> bool:
    steps = tf.nest.flatten([call["strides"], call["dilations"]])
    is_plain = {*steps} <= {1, None} and call["data_format"] in (None, "NDHWC")
    if not (is_plain and volumes.shape.rank == kernel.shape.rank == 5):
        return False
    if kernel.shape[0] == 1 or kernel.shape[3] != volumes.shape[4]:
        return False
    # A volume whose size the graph doesn't know counts as large.
    voxels = volumes.shape[1:4].num_elements() or _MOST_COPIED
    is_large = voxels * kernel.shape[:4].num_elements() > _MOST_COPIED
    return is_large and not TfDevices().has_own_memory()
