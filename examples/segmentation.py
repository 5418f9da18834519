"""A 3D U-Net with batch norm and Dice, at micro-batch 2 with 8 steps.

Compares plain accumulation and exact batch norm with the large batch, each in its
own process so that its memory can be told. The exact runs go level by level, and keep
their tensors in a temporary file or in memory. Training amplifies float32's rounding;
the large batch with its samples reversed shows by how much. Writes `segmentation.png`.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import keras
import numpy as np
from keras import layers
from matplotlib.figure import Figure

import gradient_accumulator as ga

STEPS, MICRO_BATCH = 8, 2
RUNS: dict[str, dict[str, Any] | None] = {
    "large batch": None,
    "large batch, reversed": None,
    "plain accumulation": {"coupled_loss": False, "normalization": "batch"},
    "exact": {},
    "exact, in memory": {
        "normalization": ga.get_normalization("exact_batch", store="memory")
    },
}


def volumes(count: int, side: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy volumes; about half hold one small, slightly brighter ball."""
    rng = np.random.default_rng(seed)
    grid = np.indices((side,) * 3)[None]
    centres = rng.uniform(0.2, 0.8, (count, 3, 1, 1, 1)) * side
    radii = rng.uniform(0.08, 0.25, count) * side * (rng.random(count) < 0.5)
    inside = np.linalg.norm(grid - centres, axis=1) < radii[:, None, None, None]
    labels = inside[..., None].astype("float32")
    return labels + rng.normal(0, 0.7, labels.shape).astype("float32"), labels


def unet(side: int) -> keras.Model:
    def block(x: Any, filters: int) -> Any:
        x = layers.Conv3D(filters, 3, padding="same", use_bias=False)(x)
        # Smooth, unlike ReLU, whose kink would turn rounding into real differences.
        return layers.Activation("silu")(layers.BatchNormalization(momentum=0.6)(x))

    keras.utils.set_random_seed(0)
    inputs = keras.Input((side, side, side, 1))
    fine = block(inputs, 8)
    coarse = layers.UpSampling3D()(block(layers.AveragePooling3D(2)(fine), 8))
    joined = block(layers.Concatenate()([fine, coarse]), 8)
    return keras.Model(inputs, layers.Conv3D(1, 1, activation="sigmoid")(joined))


def weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([array.ravel() for array in model.get_weights()])


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def train(name: str, side: int, epochs: int) -> dict[str, Any]:
    model, size = unet(side), STEPS * MICRO_BATCH
    if (options := RUNS[name]) is not None:
        model = ga.get_accumulator("model", model, steps=STEPS, **options)
        size = MICRO_BATCH
    model.compile(keras.optimizers.SGD(0.5, momentum=0.8), "dice")
    data, (x, y) = volumes(32, side, seed=0), volumes(8, side, seed=1)
    if name.endswith("reversed"):
        order = np.arange(32).reshape(-1, size)[:, ::-1].ravel()
        data = data[0][order], data[1][order]
    start, memory, clock = weights(model), peak_megabytes(), time.perf_counter()
    history = model.fit(*data, size, epochs, shuffle=False, verbose=0).history
    seconds, memory = time.perf_counter() - clock, peak_megabytes() - memory
    found = model.predict(x, batch_size=MICRO_BATCH, verbose=0) > 0.5
    return {
        "change": weights(model) - start,
        "dice": 2 * np.sum(found * y) / (found.sum() + y.sum()),
        "seconds": seconds,
        "memory": memory,
        "loss": history["loss"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=32, help="voxels along each axis")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        runs = {
            n: pool.submit(train, n, options.side, options.epochs).result()
            for n in RUNS
        }
    goal, figure = runs["large batch"]["change"], Figure(layout="constrained")
    axes = figure.subplots()
    print(f"{'run':22}{'distance':>10}{'Dice':>7}{'seconds':>9}{'peak growth, MB':>17}")
    for (name, run), style in zip(
        runs.items(), ("-", ":", "--", "o", "+"), strict=True
    ):
        distance = np.linalg.norm(run["change"] - goal) / np.linalg.norm(goal)
        figures = f"{run['dice']:7.3f}{run['seconds']:9.0f}{run['memory']:17.0f}"
        print(f"{name:22}{distance:10.1e}{figures}")
        axes.plot(range(1, options.epochs + 1), run["loss"], style, label=name)
    axes.set(xlabel="epoch", ylabel="Dice loss in training")
    axes.legend()
    figure.savefig("segmentation.png")
    print("Saved the loss curves to segmentation.png")


if __name__ == "__main__":
    main()
