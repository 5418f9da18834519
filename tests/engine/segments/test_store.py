"""Where exact batch norm keeps its tensors, and what happens when there is no room."""

import contextlib
import os
import re
import signal
import stat
import tempfile
import threading
import types
import weakref
from concurrent.futures import Future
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
from gradient_accumulator._engine.segments import store as store_module
from gradient_accumulator._engine.segments.store import Store
from gradient_accumulator._engine.segments.store_file import StoreFile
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


def file_size(store):
    return getattr(vars(store)["_file"], "size", 0)


@pytest.fixture
def largest_file(monkeypatch):
    sizes, close = [0], Store.close

    def noting(store):
        sizes.append(file_size(store))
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
NAMES = st.integers(0, 3)
PUTS = st.tuples(NAMES, st.sampled_from([0, 1, 5, 12]), DTYPES)


@given(
    st.lists(PUTS | NAMES),
    st.sampled_from([0, 40, 150]),
    st.sampled_from([0, 40, 150]),
    st.sampled_from([0, 50, 2**20]),
    st.booleans(),
    st.booleans(),
)
def test_a_store_gives_back_what_it_holds(
    steps, memory, device, worth_a_thread, is_on_host, in_background
):
    """A step puts a tensor, or begins a fetch that isn't waited for until the end."""
    store, held, most = Store(memory, tempfile.gettempdir(), device), {}, 0
    fetches = []
    with (
        mock.patch.object(store_module, "_WORTH_A_THREAD", worth_a_thread),
        mock.patch.object(backend.buffers, "is_on_host", return_value=is_on_host),
        mock.patch.object(
            backend.devices, "allows_background_copy", return_value=in_background
        ),
    ):
        for number, step in enumerate(steps):
            if step in held:
                fetches.append((store.fetch({0: step}), held[step]))
            elif isinstance(step, tuple):
                name, rows, dtype = step
                store.drop(name)
                values = (np.arange(rows * 3) + number).reshape(-1, 3) % 7
                held[name] = ops.cast(values, dtype)
                store.put(name, {"value": held[name]})
            most = max(most, sum(ops.convert_to_numpy(x).nbytes for x in held.values()))
            assert vars(store)["_host"].used <= memory
            assert vars(store)["_device"].used <= device
        fetches += [(store.fetch({0: name}), tensor) for name, tensor in held.items()]
        pairs = [(wait()[0]["value"], tensor) for wait, tensor in fetches]
    for loaded, tensor in pairs:
        assert (loaded.dtype, loaded.shape) == (tensor.dtype, tensor.shape)
        np.testing.assert_array_equal(flat([loaded]), flat([tensor]))
    assert file_size(store) <= most
    store.close()


@pytest.fixture
def moves(monkeypatch):
    """The first element of each float32 tensor that is written to a file, or read."""
    noted = types.SimpleNamespace(written=[], read=[])
    write, read = StoreFile.write, StoreFile.read

    def writing(file, data, extents):
        noted.written.append(data.view("float32")[0])
        write(file, data, extents)

    def reading(file, extents):
        data = read(file, extents)
        noted.read.append(data.view("float32")[0])
        return data

    monkeypatch.setattr(StoreFile, "write", writing)
    monkeypatch.setattr(StoreFile, "read", reading)
    return noted


def put(store, number):
    """Puts 16 bytes, which hold their own name."""
    store.put(number, {"value": ops.full((4,), number, "float32")})


@pytest.mark.parametrize("place", ["host", "device"])
def test_the_oldest_levels_go_to_the_file_and_no_gradient_does(
    place, moves, tmp_path, monkeypatch
):
    monkeypatch.setattr(backend.buffers, "is_on_host", lambda _: place == "host")
    device = 32 if place == "device" else 0
    store = Store(48 - device, str(tmp_path), device)
    for level in range(1, 9):
        put(store, level)
        store.fetch({0: level})()
    assert not moves.read
    put(store, -8)
    for level in range(8, 1, -1):
        store.fetch({0: level - 1, 1: -level})()
        store.drop(level)
        store.drop(-level)
        put(store, 1 - level)
    store.close()
    assert moves.written == [1, 2, 3, 4, 5, 6]
    assert moves.read == [6, 5, 4, 3, 2, 1]


def test_a_level_that_is_larger_than_the_memory_keeps_its_start_there(moves, tmp_path):
    store = Store(32, str(tmp_path))
    for number in range(4):
        put(store, number)
    store.fetch({number: number for number in range(4)})()
    store.close()
    assert moves.written == moves.read == [2, 3]


@pytest.mark.parametrize(("limit", "most"), [(8, 1), (40, 2), (2**20, 4)])
def test_few_bytes_wait_for_a_slow_disk(limit, most, tmp_path, monkeypatch):
    """The disk finishes a write only once the caller has had to wait for it."""
    turns, write, result = threading.Semaphore(0), StoreFile.write, Future.result
    written, waiting = [], []

    def slowly(*arguments):
        assert turns.acquire(timeout=60)
        write(*arguments)
        written.append(1)

    def waited(future):
        turns.release()
        return result(future)

    monkeypatch.setattr(StoreFile, "write", slowly)
    monkeypatch.setattr(Future, "result", waited)
    monkeypatch.setattr(store_module, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(backend.devices, "needs_every_core", lambda: False)
    monkeypatch.setattr(store_module, "_BACKLOG_BYTES", limit)
    store = Store(0, str(tmp_path))
    for number in range(8):
        put(store, number)
        waiting.append(number + 1 - len(written))
    turns.release(8)
    store.close()
    assert max(waiting) == most


@pytest.mark.parametrize("is_busy", [False, True])
def test_the_thread_writes_only_if_it_has_a_core(
    is_busy, tmp_path, monkeypatch, on_cpu
):
    writers = []
    note = lambda *_: writers.append(threading.current_thread())  # noqa: E731
    monkeypatch.setattr(StoreFile, "write", note)
    monkeypatch.setattr(store_module, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(backend.devices, "needs_every_core", lambda: is_busy)
    store = Store(0, str(tmp_path))
    for number in range(6):
        put(store, number)
    store.close()
    assert (writers[0] is threading.current_thread()) == is_busy


def test_a_tensor_that_has_gone_to_the_file_is_let_go(tmp_path, on_cpu):
    store, tensor = Store(16, str(tmp_path)), ops.ones((4,)) * 2
    store.put(0, {"value": tensor})
    store.fetch({0: 0})()
    reference = weakref.ref(tensor)
    del tensor
    assert reference() is not None
    put(store, 1)
    assert reference() is None
    store.close()


@only_on("tensorflow", "jax", because="torch puts a tensor back where it was")
def test_a_tensor_comes_back_on_the_callers_device():
    with keras.device("cpu:1"):
        store, tensor = Store(0, tempfile.gettempdir()), ops.convert_to_tensor(DATA[0])
        store.put(0, {"value": tensor})
        assert store.fetch({0: 0})()[0]["value"].device == tensor.device
    store.close()
