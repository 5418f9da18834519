"""The probe works as its caller would, and blames no layer for what it fails at."""

import contextlib
import sys

import keras
import numpy as np
import pytest
from keras import ops

import gradient_accumulator as ga
from gradient_accumulator._engine.analysis import probe_runs
from tests.shared.oracle import BACKEND, accumulating, fit, flat, mlp, normal, only_on
from tests.shared.trainers import framework

X = normal(11, 5)


class Doubling(keras.Layer):
    """Notes its numbers of rows, and has `before` look at or change its input."""

    def __init__(self, before=lambda x: x):
        super().__init__()
        vars(self).update(before=before, rows=[])
        self.built = True

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.rows.append(x.shape[0])
        return 2 * self.before(x)


def picking(x):
    """Only numbers can show that each row stays where it is."""
    return ops.take(x, ops.arange(x.shape[0]), 0)


def run(layer, is_traced=False, scope=contextlib.nullcontext):
    sliced = ga.get_accumulator("layer", layer, micro_batch_size=4)

    def step(x):
        with scope():
            return sliced(x)

    return (framework.function(step, autograph=False) if is_traced else step)(X)


def assert_sliced(layer, outputs, tolerance=1e-6):
    np.testing.assert_allclose(flat([outputs]), 2 * X.ravel(), tolerance)
    assert max(layer.rows) == 4


@pytest.mark.parametrize("mode", ["eager", "around a trace", "in a trace"])
def test_it_runs_on_the_callers_device(mode, monkeypatch):
    if mode != "eager" and BACKEND != "tensorflow":
        pytest.skip("only TensorFlow's graphs have devices of their own")
    name = "cpu" if BACKEND == "torch" else "cpu:1"
    if BACKEND == "torch":
        # With a device that holds no data as the default, the CPU is the other one.
        module = sys.modules[keras.device("cpu").func.__module__]
        monkeypatch.setattr(module, "DEFAULT_DEVICE", "meta")

    def on_one_device(x):
        is_eager = not any(kind in type(x).__name__ for kind in ("Tracer", "Symbolic"))
        if is_eager and (ops.ones(()) + 1).device != chosen:
            raise RuntimeError("Expected all tensors to be on the same device.")
        return x

    with keras.device(name):
        layer, chosen = Doubling(on_one_device), (ops.ones(()) + 1).device
        if mode != "in a trace":
            assert_sliced(layer, run(layer, is_traced=mode != "eager"))
    if mode == "in a trace":
        assert_sliced(layer, run(layer, True, lambda: keras.device(name)))


def test_it_has_the_callers_settings_of_keras(policy):
    def watch(x):
        flash = keras.config.is_flash_attention_enabled()
        seen.add((keras.config.dtype_policy().name, flash))
        return x

    seen, layer = set(), Doubling(watch)
    policy("mixed_bfloat16")
    keras.config.disable_flash_attention()
    try:
        run(layer)
    finally:
        keras.config.enable_flash_attention()
    assert seen == {("mixed_bfloat16", False)}


@only_on("jax", because="only there does a thread choose 64 bits")
def test_it_has_the_callers_width():
    seen = set()
    with framework.enable_x64():
        run(Doubling(lambda x: seen.add(framework.numpy.ones(()).dtype.name) or x))
    assert seen == {"float64"}


def test_rounding_that_depends_on_the_rows_is_not_taken_for_mixing(allows_tf32):
    def rounded(x):
        # A device picks its kernel by the shape, and one for four rows rounds more.
        return x * (1 + 2**-8) if allows_tf32() and x.shape[0] == 4 else x

    layer = Doubling(rounded)
    assert_sliced(layer, run(layer), 2**-7)
    assert allows_tf32()


@pytest.mark.parametrize("part", ["_made_up", "_rows_of"])
def test_a_failure_of_its_own_is_told_as_that(part, monkeypatch, capsys):
    def broken(*_):
        raise TypeError("this device has no such dtype")

    monkeypatch.setattr(probe_runs.ProbeRuns, part, broken)
    with pytest.warns(UserWarning, match="probe failed in its own code.*no such dtype"):
        outputs = run(Doubling(picking))
    np.testing.assert_allclose(flat([outputs]), 2 * X.ravel())
    assert "as it couldn't be probed" in capsys.readouterr().out


def test_a_layer_that_fails_in_it_is_told_with_the_error(capsys):
    def whole_only(x):
        if x.shape[0] < len(X):
            raise ValueError("too few rows")
        return x

    layer = Doubling(whole_only)
    sliced = ga.get_accumulator("layer", layer, micro_batch_size=4)
    for _ in range(2):
        np.testing.assert_allclose(flat([sliced(X)]), 2 * X.ravel())
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"Not slicing {layer.name!r}")
    assert "(ValueError: too few rows)" in line
    whole = Doubling(whole_only)
    model = accumulating("model", lambda: mlp(whole), micro_batch_size=4)
    fit(model, (X, X[:, :2]), len(X))
    assert "(ValueError: too few rows)" in capsys.readouterr().out


def test_a_full_memory_does_not_pass_for_a_layer_that_refuses_nan():
    def faintly_mixing(x):
        if np.isnan(flat([x])).any():
            raise MemoryError
        return x + 0 * ops.mean(x, 0)

    with pytest.raises(MemoryError):
        run(Doubling(faintly_mixing))
