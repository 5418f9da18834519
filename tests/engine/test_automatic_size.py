"""`micro_batch_size="auto"`, with allocations that really fail, and devices' errors."""

import numpy as np
import pytest
from keras import layers

from tests.shared.models import Counter, Greedy, labelled, segmenter
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    assert_exact,
    assert_same_logs,
    compare,
    fit,
    flat,
    large,
    mlp,
    regression,
    sgd,
)
from tests.shared.trainers import framework


@pytest.mark.parametrize(
    ("loss", "normalization"), [("mse", None), ("dice", "exact_batch")]
)
@pytest.mark.slow
def test_it_halves_and_counts_each_sample_once(loss, normalization, capsys):
    def build(room):
        norm = [layers.BatchNormalization()] if normalization else []
        return segmenter(Counter(), *norm, Greedy(room))

    # The first micro-batch fits, so the failure comes in the middle of a window.
    x, y = labelled(44)
    small = [(x[i:j], y[i:j]) for i, j in [(0, 3), (3, 22), (22, 24), (24, 44)]]
    compiling = {"metrics": ["mae"]}
    goal = large(lambda: build(99), loss=loss, **compiling)
    options = {"steps": 2, "micro_batch_size": "auto", "normalization": normalization}
    model = accumulating("model", lambda: build(6), sgd, loss, compiling, **options)
    start = flat(goal)
    assert model.micro_batch_size is None
    assert_same_logs(
        fit(model, (b for b in small), steps_per_epoch=4), fit(goal, (x, y), 22)
    )
    assert_exact(model, goal, start)
    assert model.micro_batch_size == 5
    assert "micro_batch_size=5" in capsys.readouterr().out


@pytest.mark.parametrize("size", ["auto", 2])
def test_when_nothing_fits_the_error_is_raised_and_the_model_is_whole(size):
    model = accumulating("model", lambda: mlp(Greedy(0)), micro_batch_size=size)
    before = flat(model)
    with pytest.raises(Exception, match=r"(?i)OOM|memory") as caught:
        fit(model, regression(4), 4)
    advice = "mixed precision" if size == "auto" else "`micro_batch_size` below 2"
    assert advice in str(caught.value.__notes__)
    assert np.array_equal(flat(model), before)
    assert not flat(model.optimizer.variables[2:]).any()


# What each framework raises, where its allocator isn't the one to notice.
FULL = {
    "torch": [
        "MPS backend out of memory (MPS allocated: 17.5 GiB, max allowed: 18.1 GiB).",
        "Invalid buffer size: 19.38 GiB",
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "Native API failed. Native API returns: UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
    ],
    "tensorflow": [
        "Failed copying input tensor to GPU:0: Dst tensor is not initialized.",
        "Failed to launch a kernel: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "CUDNN_STATUS_ALLOC_FAILED",
    ],
    "jax": [
        "INTERNAL: Failed to load a module: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "INTERNAL: CUBLAS_STATUS_ALLOC_FAILED",
    ],
}


def device_error(message):
    if BACKEND == "tensorflow":
        return framework.errors.InternalError(None, None, message)
    return RuntimeError(message)


def train_with_room_for_five(make_error):
    class Cramped(layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            # Keras builds on jax by tracing, which takes no memory.
            if x.shape[0] > 5 and "Tracer" not in type(x).__name__:
                raise make_error()
            return x

    return compare(
        build=lambda: mlp(Cramped()),
        reference=lambda: mlp(layers.Identity()),
        data=regression(16),
        batch_size=16,
        compiling={"run_eagerly": True},
        micro_batch_size="auto",
        rows=16,
    )


@pytest.mark.parametrize("message", FULL[BACKEND])
def test_it_knows_a_devices_own_words_for_a_full_memory(message):
    assert train_with_room_for_five(lambda: device_error(message)).micro_batch_size == 4


@pytest.mark.parametrize("fault", ["another", "the user's"])
def test_any_other_error_is_raised_at_once(fault, capsys):
    def make_error():
        if fault == "another":
            return device_error("CUDA error: an illegal memory access was encountered")
        return KeyError("This id is out of memory bank 3.")

    with pytest.raises(Exception, match=r"illegal memory access|memory bank"):
        train_with_room_for_five(make_error)
    assert "going on" not in capsys.readouterr().out
