"""Where exact batch norm keeps its tensors, and what happens when there is no room."""

import contextlib
import os
import re
import signal
import stat
import tempfile
import types
from unittest import mock

import keras
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._backends import backend
from gradient_accumulator._engine.segments.store import Store
from tests.shared.levels import EAGER, HOST_ONLY, chain, filling, open_files
from tests.shared.norms import EXACT_BATCH, gently, stored
from tests.shared.oracle import (
    accumulating,
    compare,
    fit,
    flat,
    normed,
    only_on,
    python,
    regression,
)

pytestmark = pytest.mark.eager
DATA = regression(12)
# The bytes of one level of `chain`, for that window.
LEVEL = 12 * 4 * 4


@pytest.fixture
def largest_file(monkeypatch):
    sizes, close = [0], Store.close

    def noting(store):
        sizes.append(vars(store)["_file_size"])
        close(store)

    monkeypatch.setattr(Store, "close", noting)
    return lambda: max(sizes)


@pytest.mark.parametrize(
    ("levels", "told"),
    [(7, "two more forward passes"), (20, "one more forward"), (2, "no room to store")],
)
@pytest.mark.slow
@HOST_ONLY
def test_auto_stores_as_many_levels_as_fit(levels, told, disk, largest_file, capsys):
    disk.free = 2 * levels * LEVEL
    compare("model", lambda: chain(8), DATA, gently, compiling=EAGER, **EXACT_BATCH)
    assert told in capsys.readouterr().out
    assert largest_file() <= levels * LEVEL
    assert (largest_file() > 0) == (levels > 2)


@HOST_ONLY
def test_auto_goes_on_when_a_write_fails(disk, capsys):
    with filling() as opened:
        compare("model", lambda: chain(2), DATA, gently, compiling=EAGER, **EXACT_BATCH)
    assert len(opened) == 1
    assert "no room to store" in capsys.readouterr().out


@HOST_ONLY
def test_auto_avoids_a_directory_that_is_held_in_memory(
    disk, tmp_path, monkeypatch, capsys
):
    def told(*in_memory):
        mounts = [
            types.SimpleNamespace(mountpoint=x, fstype="tmpfs") for x in in_memory
        ]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
        fit(
            accumulating("model", normed, compiling=EAGER, steps=3, **EXACT_BATCH),
            DATA,
            4,
        )
        return capsys.readouterr().out

    assert f"a file in {str(tmp_path)!r}" in told(f"{tmp_path}2")
    assert "a file in '/var/tmp'" in told(str(tmp_path))
    assert "no room to store" in told("/")


@pytest.mark.parametrize("fault", ["No space left", "MB are free", "No such file"])
@HOST_ONLY
def test_a_full_or_lost_directory_is_an_error_that_changes_nothing(fault, tmp_path):
    def build():
        return normed(layers.Dropout(0.5, seed=0), layers.BatchNormalization())

    # A checked loss would otherwise take the error for a fault of its own.
    loss = lambda y, y_pred: ops.mean(ops.square(y - y_pred))  # noqa: E731
    model = accumulating(
        "model", build, gently, loss, EAGER, steps=3, **stored(tmp_path)
    )
    before, usage = flat(model.variables), types.SimpleNamespace(free=LEVEL)
    with contextlib.ExitStack() as stack:
        if fault == "No such file":
            tmp_path.rmdir()
        elif fault == "MB are free":
            stack.enter_context(mock.patch("shutil.disk_usage", return_value=usage))
        else:
            stack.enter_context(filling())
        with pytest.raises(
            OSError, match=f"{re.escape(str(tmp_path))}.*{fault}.*`store`"
        ):
            fit(model, DATA, 4)
    np.testing.assert_array_equal(flat(model.variables), before)
    tmp_path.mkdir(exist_ok=True)
    fit(model, DATA, 4)
    assert int(model.optimizer.iterations.numpy()) == 1


@pytest.mark.parametrize("store", ["memroy", "", 3, True, b"/", __file__])
def test_a_bad_store_is_refused_at_once(store):
    with pytest.raises(ValueError, match=f"Received: store={re.escape(repr(store))}"):
        ga.get_normalization("exact_batch", store=store)


@HOST_ONLY
def test_a_saved_model_opens_where_its_directory_is_missing(tmp_path):
    (directory := tmp_path / "scratch").mkdir()
    accumulating("model", normed, steps=3, **stored(directory)).save(
        tmp_path / "a.keras"
    )
    directory.rmdir()
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    with pytest.raises(OSError, match="scratch"):
        fit(loaded, DATA, 4)


class Watching(layers.Layer):
    """Calls `look` in place of its own work, once that is set."""

    look = None

    def call(self, x):
        if Watching.look:
            Watching.look()
        return x * 1


@HOST_ONLY
def test_the_file_is_private_and_goes_with_an_interrupt(tmp_path, monkeypatch):
    found = []

    def look():
        if files := open_files(tmp_path):
            found.append((stat.S_IMODE(files[0].stat().st_mode), os.listdir(tmp_path)))
            raise KeyboardInterrupt

    options = {"compiling": EAGER, "steps": 3, **stored(tmp_path)}
    model = accumulating("model", lambda: normed(Watching()), **options)
    fit(model, DATA, 4)
    assert not open_files(tmp_path)
    monkeypatch.setattr(Watching, "look", look)
    with pytest.raises(KeyboardInterrupt) as held:
        fit(model, DATA, 4)
    assert found == [(0o600, [])]
    assert held.traceback
    assert not open_files(tmp_path)


KILLED = """
import os, sys
from keras import ops
from gradient_accumulator._engine.segments.store import Store
store = Store(0, sys.argv[1])
store.put(0, {"value": ops.ones((100,))})
print(float(ops.sum(store.fetch({0: 0})()[0]["value"])), flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
@HOST_ONLY
def test_a_killed_process_leaves_no_file(tmp_path):
    done = python(KILLED, tmp_path)
    assert (done.returncode, done.stdout.split()) == (-signal.SIGKILL, ["100.0"])
    assert not os.listdir(tmp_path)


DTYPES = st.sampled_from(["float32", "bfloat16", "float16", "int32", "bool"])


@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 1, 5, 12]), DTYPES)),
    st.sampled_from([0, 40]),
    st.booleans(),
    st.booleans(),
)
def test_a_store_gives_back_what_it_holds(writes, memory, is_on_host, in_background):
    store, held, most = Store(memory, tempfile.gettempdir()), {}, 0
    with (
        mock.patch.object(backend.buffers, "is_on_host", return_value=is_on_host),
        mock.patch.object(
            backend.devices, "allows_background_copy", return_value=in_background
        ),
    ):
        for number, (name, rows, dtype) in enumerate(writes):
            store.drop(name)
            held[name] = ops.cast(
                (np.arange(rows * 3) + number).reshape(-1, 3) % 7, dtype
            )
            store.put(name, {"value": held[name]})
            most = max(most, sum(ops.convert_to_numpy(x).nbytes for x in held.values()))
        found = store.fetch({name: name for name in held})()
    for name, tensor in held.items():
        assert (found[name]["value"].dtype, found[name]["value"].shape) == (
            tensor.dtype,
            tensor.shape,
        )
        np.testing.assert_array_equal(flat([found[name]["value"]]), flat([tensor]))
    assert vars(store)["_file_size"] <= most
    store.close()


@only_on("tensorflow", "jax", because="torch puts a tensor back where it was")
def test_a_tensor_comes_back_on_the_callers_device():
    with keras.device("cpu:1"):
        store, tensor = Store(0, tempfile.gettempdir()), ops.convert_to_tensor(DATA[0])
        store.put(0, {"value": tensor})
        assert store.fetch({0: 0})()[0]["value"].device == tensor.device
    store.close()
