"""Networks with batch norm, each with its loss and a window of data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

from benchmarks import common


class Workload(NamedTuple):
    build: Callable[[], keras.Model]
    loss: str
    micro_batch: int
    steps: int

    def data(self, model: keras.Model) -> tuple[Any, Any]:
        samples = self.micro_batch * self.steps
        x = common.normal(samples, *model.input_shape[1:]).astype(keras.config.floatx())
        if self.loss == "dice":
            return x, (x[..., :1] > 0).astype(x.dtype)
        return x, np.arange(samples) % 10


def chain(depth: int, side: int) -> keras.Model:
    model = keras.Sequential([keras.Input((side, side, 1))])
    for _ in range(depth):
        model.add(layers.Conv2D(16, 3, padding="same"))
        model.add(layers.BatchNormalization())
        model.add(layers.ReLU())
    model.add(layers.Conv2D(1, 1, activation="sigmoid"))
    return model


def unet(side: int, classes: int = 1) -> keras.Model:
    """Three resolutions, with two convolutions at each on the way down and up."""

    def block(x: Any, filters: int) -> Any:
        for _ in range(2):
            x = layers.Conv3D(filters, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    x = inputs = keras.Input((side, side, side, 1))
    skips = []
    for filters in (8, 16):
        skips.append(block(x, filters))
        # TensorFlow has no 3D pooling in float64.
        x = layers.Conv3D(filters, 2, strides=2)(skips[-1])
    x = block(x, 32)
    for skip in reversed(skips):
        x = block(
            layers.Concatenate()([layers.UpSampling3D()(x), skip]), skip.shape[-1]
        )
    activation = "softmax" if classes > 1 else "sigmoid"
    return keras.Model(inputs, layers.Conv3D(classes, 1, activation=activation)(x))


class Normed(layers.Layer):
    """A convolution, and batch norm after it."""

    def __init__(self, filters: int, size: int, strides: int = 1) -> None:
        super().__init__()
        self.convolution = layers.Conv2D(filters, size, strides, "same")
        self.norm = layers.BatchNormalization(epsilon=1.001e-5)

    def call(self, x: Any) -> Any:
        return self.norm(self.convolution(x))


class Bottleneck(layers.Layer):
    def __init__(self, filters: int, strides: int, projects: bool) -> None:
        super().__init__()
        self.shortcut = Normed(4 * filters, 1, strides) if projects else None
        self.narrow, self.middle = Normed(filters, 1, strides), Normed(filters, 3)
        self.widen = Normed(4 * filters, 1)

    def call(self, x: Any) -> Any:
        branch = self.widen(ops.relu(self.middle(ops.relu(self.narrow(x)))))
        return ops.relu(branch + (self.shortcut(x) if self.shortcut else x))


class SubclassedResNet(keras.Model):
    """The layers of Keras's ResNet-50, with no graph for the library to read."""

    input_shape = (None, 64, 64, 3)

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.pool = Normed(64, 7, 2), layers.MaxPooling2D(3, 2, "same")
        self.blocks = [
            Bottleneck(64 << stage, 2 if stage and not index else 1, not index)
            for stage, count in enumerate((3, 4, 6, 3))
            for index in range(count)
        ]
        self.head = layers.Dense(10, "softmax")
        self(np.zeros((1, *self.input_shape[1:]), keras.config.floatx()))

    # Keras hands `training` on to the blocks, but only if the model takes it.
    def call(self, x: Any, training: bool = False) -> Any:
        x = self.pool(ops.relu(self.stem(x)))
        for block in self.blocks:
            x = block(x)
        return self.head(ops.mean(x, (1, 2)))


def _classifier(name: str) -> Callable[[], keras.Model]:
    options = {"weights": None, "input_shape": (64, 64, 3), "classes": 10}
    return lambda: getattr(keras.applications, name)(**options)


_LABELS = "sparse_categorical_crossentropy"
WORKLOADS = {
    "ResNet-50": Workload(_classifier("ResNet50"), _LABELS, 4, 16),
    "ResNet-50, subclassed": Workload(SubclassedResNet, _LABELS, 4, 16),
    "MobileNetV2": Workload(_classifier("MobileNetV2"), _LABELS, 4, 16),
    "3D U-Net": Workload(lambda: unet(32), "dice", 2, 16),
    "4 layers": Workload(lambda: chain(4, 32), "dice", 2, 8),
    "16 layers": Workload(lambda: chain(16, 32), "dice", 2, 8),
    "50 layers": Workload(lambda: chain(50, 32), "dice", 2, 8),
    "16 layers, 96 pixels": Workload(lambda: chain(16, 96), "dice", 4, 16),
    "tiny": Workload(lambda: chain(2, 4), "dice", 2, 2),
}
