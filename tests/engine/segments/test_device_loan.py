"""Where "auto" keeps its tensors on an accelerator, for which the CPU stands in."""

import types

import pytest

import gradient_accumulator as ga
from gradient_accumulator._backends import backend
from gradient_accumulator._engine.segments import host
from gradient_accumulator._engine.segments.store import Store
from tests.shared.levels import EAGER, HOST_ONLY, chain
from tests.shared.norms import EXACT_BATCH, gently, norm
from tests.shared.oracle import accumulating, compare, fit, regression
from tests.shared.slices import X, sliced
from tests.shared.trainers import Narrow, Trainer, compare_steps, contrast, net

pytestmark = [pytest.mark.eager, HOST_ONLY]
DATA = regression(12)
DEVICE, HOST = "the device's memory", "the host's memory"


@pytest.fixture
def machine(disk, monkeypatch):
    """Has the free bytes of the `device` and of the `host`, and notes what is used.

    The device runs out at the `fails_at`-th tensor that is put while it holds some.
    """
    state = types.SimpleNamespace(device=2**30, host=2**30, fails_at=0, used=set())
    put = Store.put

    def putting(store, name, value):
        put(store, name, value)
        parts = vars(store)
        places = {DEVICE: parts["_device"].used, HOST: parts["_host"].used}
        state.used.update(filter(places.get, places), ["a file"] * bool(parts["_file"]))
        state.fails_at -= bool(places[DEVICE])
        if places[DEVICE] and state.fails_at == 0:
            state.used.clear()
            raise MemoryError

    monkeypatch.setattr(Store, "put", putting)
    monkeypatch.setattr(backend.buffers, "is_on_host", lambda _: False)
    monkeypatch.setattr(backend.devices, "has_own_memory", lambda: True)
    monkeypatch.setattr(backend.devices, "free_memory", lambda: state.device)
    monkeypatch.setattr(host, "available_memory", lambda: state.host)
    return state


def three_norms():
    return net(5, 2, norm(), Narrow(4, "tanh"), norm(), Narrow(4, "tanh"), norm())


def train(**options):
    options = {"compiling": EAGER, "steps": 3, **EXACT_BATCH, **options}
    fit(accumulating("model", lambda: chain(2), **options), DATA, 4)


@pytest.mark.parametrize(
    ("device", "memory", "places"),
    [
        (1800, 300, [DEVICE, HOST, "a file"]),
        (2**30, 2**30, [DEVICE]),
        # The network's own passes need that much.
        (1000, 2**30, [HOST]),
        (0, 0, ["a file"]),
    ],
)
def test_auto_fills_the_fastest_place_first(device, memory, places, machine, capsys):
    machine.device, machine.host = device, memory
    compare("model", lambda: chain(2), DATA, gently, compiling=EAGER, **EXACT_BATCH)
    line = capsys.readouterr().out.partition(" MB in ")[2]
    assert line.startswith(", then ".join(places))
    assert line.count(", then ") == len(places) - 1
    assert machine.used == set(places)


def test_memory_by_name_is_the_hosts(machine):
    train(normalization=ga.get_normalization("exact_batch", store="memory"))
    assert machine.used == {HOST}


def test_the_processes_of_a_host_share_its_memory(machine, monkeypatch):
    machine.device, machine.host = 0, 4000
    train()
    assert machine.used == {HOST}
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    train()
    assert machine.used == {HOST, "a file"}


@pytest.mark.parametrize("fails_at", [9, 2], ids=["backward", "forward"])
def test_a_window_that_fills_the_device_runs_again_off_it(fails_at, machine, capsys):
    machine.fails_at = fails_at
    compare("model", lambda: chain(2), DATA, gently, compiling=EAGER, **EXACT_BATCH)
    assert capsys.readouterr().out.count("from now on no tensors wait there") == 1
    assert machine.used == {HOST}


def test_the_micro_batch_is_not_halved_for_the_store(machine):
    machine.fails_at = 2
    options = {"steps": 3, "micro_batch_size": "auto", **EXACT_BATCH}
    model = accumulating("model", lambda: chain(2), compiling=EAGER, **options)
    fit(model, DATA, 4)
    assert machine.used == {HOST}
    assert model.micro_batch_size is None


@pytest.mark.slow
@pytest.mark.parametrize("fails_at", [2, 17], ids=["forward", "backward"])
def test_a_sliced_step_that_fills_the_device_runs_again_off_it(fails_at, machine):
    machine.fails_at = fails_at
    compare_steps(
        lambda: Trainer(contrast, optimizer=gently, net=three_norms()), **EXACT_BATCH
    )
    assert machine.fails_at == 0
    assert machine.used == {HOST}


def test_a_memory_that_is_full_without_the_store_is_an_error(machine, monkeypatch):
    rooms = []

    def full(store, *_):
        rooms.append(vars(store)["_device"].room > 0)
        raise MemoryError

    monkeypatch.setattr(Store, "put", full)
    with pytest.raises(MemoryError):
        train()
    assert rooms == [True, False]


def test_a_call_that_no_one_could_run_again_keeps_nothing_on_the_device(machine):
    sliced(three_norms(), **EXACT_BATCH)(X, training=True)
    assert machine.used == {HOST}
