"""Fine-tunes a pretrained ResNet-18 at micro-batch 2, with each normalization.

Needs the extras `language` and `examples`, and downloads timm's weights from Hugging
Face. The images are scikit-learn's scans of handwritten digits. The distance is that of
the weights from the large batch's, after the first update and after the last. Training
amplifies float32's rounding; the large batch with its samples reversed shows by how
much.
"""

import argparse
import time
from typing import Any

import keras
import keras_hub
import numpy as np
from sklearn.datasets import load_digits

import gradient_accumulator as ga

MICRO_BATCH, SIDE = 2, 32
LARGE = ("large batch", "large batch, reversed")
RUNS = (*LARGE, "exact_batch", "batch", "frozen", "group")


def digits() -> tuple[np.ndarray, np.ndarray]:
    found = load_digits()
    images = keras.ops.image.resize(found.images[..., None] / 8 - 1, (SIDE, SIDE))
    order = np.random.default_rng(0).permutation(len(found.target))
    images = keras.ops.convert_to_numpy(images).astype("float32")
    return np.repeat(images, 3, -1)[order], found.target[order]


def classifier(is_tiny: bool) -> keras.Model:
    keras.utils.set_random_seed(0)
    models = keras_hub.models
    if is_tiny:
        backbone = models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    else:
        backbone = models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    for layer in backbone.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            # ImageNet's statistics must give way to the digits' within a few updates.
            layer.momentum = 0.7
    return models.ImageClassifier(backbone, num_classes=10)


def weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([v.numpy().ravel() for v in model.trainable_weights])


def train(run: str, options: argparse.Namespace) -> tuple[Any, float, float]:
    """Returns the weights' two changes, the held-out accuracy and the seconds."""
    steps, updates = (2, 2) if options.tiny else (options.steps, options.updates)
    model, size = classifier(options.tiny), steps * MICRO_BATCH
    order = np.arange(updates * size) % 1400
    if run not in LARGE:
        model = ga.get_accumulator("model", model, steps=steps, normalization=run)
        size = MICRO_BATCH
    elif run.endswith("reversed"):
        order = order.reshape(-1, size)[:, ::-1].ravel()
    model.compile(
        keras.optimizers.Adam(options.rate, epsilon=1e-4),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        run_eagerly=options.tiny,
    )
    x, y = digits()
    start, changes, clock = weights(model), [], time.perf_counter()
    for part in np.split(order, [steps * MICRO_BATCH]):
        model.fit(x[part], y[part], batch_size=size, shuffle=False, verbose=0)
        changes.append(weights(model) - start)
    seconds = time.perf_counter() - clock
    found = model.predict(x[1400:], batch_size=100, verbose=0).argmax(-1)
    return np.stack(changes), float(np.mean(found == y[1400:])), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--updates", type=int, default=24)
    parser.add_argument("--rate", type=float, default=0.005)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    options = parser.parse_args()
    results = {run: train(run, options) for run in RUNS}
    goal = results["large batch"][0]
    print(f"{'run':22}{'first':>10}{'last':>10}{'accuracy':>10}{'seconds':>9}")
    for run, (change, accuracy, seconds) in results.items():
        first, last = np.linalg.norm(change - goal, axis=1) / np.linalg.norm(
            goal, axis=1
        )
        print(f"{run:22}{first:10.1e}{last:10.1e}{accuracy:10.3f}{seconds:9.0f}")


if __name__ == "__main__":
    main()
