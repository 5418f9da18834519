"""Two real processes of torch or jax give the weights of one device."""

import itertools
import pickle

import coverage
import keras
import numpy as np
import pytest

from tests.backends.jobs import CASES, EVEN, UNEVEN, Batches, dealt
from tests.backends.scenes import SCENES, with_open_window
from tests.shared.models import OwnStep
from tests.shared.oracle import (
    BACKEND,
    EXACT,
    accumulating,
    adam,
    assert_exact,
    assert_same_logs,
    batches,
    distance,
    fit,
    flat,
    innermost,
    large,
    mlp,
    only_on,
    regression,
    sgd,
)

pytestmark = [
    only_on("jax", "torch", because="`test_multi_worker.py` is for TensorFlow"),
    pytest.mark.slow,
    pytest.mark.jax,
]


@pytest.fixture
def on_two(launch, tmp_path):
    """Runs cases and scenes by name. Returns what each process found for each."""

    def run(names, devices=1):
        python = ["python"]
        if coverage.Coverage.current():
            python += ["-m", "coverage", "run", "-p", "--source=gradient_accumulator"]
        flags = f"--xla_force_host_platform_device_count={devices}"
        command = *python, "-m", "tests.backends.ranks", "run", tmp_path, *names
        done = launch(*command, timeout=600, XLA_FLAGS=flags)
        assert done.codes == [0, 0], done.stderr[-8000:]
        paths = {name: [tmp_path / f"{name}{i}" for i in range(2)] for name in names}
        return {k: [pickle.loads(x.read_bytes()) for x in paths[k]] for k in paths}

    return run


def check_case(name, results):
    case = CASES[name]
    goal = case.reference()
    start, history = flat(goal), case.on_one(goal)
    slots = flat(innermost(goal.optimizer).variables)
    for weights, state, logs in results:
        assert distance([weights], goal, start) <= EXACT, name
        np.testing.assert_allclose(state, slots, 1e-4, 1e-6, err_msg=name)
        if case.strategy == "model" and case.skips is not None:
            assert logs.pop("skipped_windows") == [1, 2]
        assert_same_logs(logs, history)
    assert np.array_equal(results[0][0], results[1][0]), name


def check_scene(found, windows, build=mlp):
    goal = large(build)
    start = flat(goal)
    fit(goal, Batches(windows))
    assert all(distance([weights], goal, start) <= EXACT for weights in found)


def check_monitors(found):
    """They log what one device does, given the same micro-batches."""
    names = ["gradient_norm", "noise_scale"]
    for strategy in ("model", "optimizer"):
        shares, _ = dealt(regression(), EVEN)
        parts = [x for pair in zip(*shares, strict=True) for x in pair][:8]
        data = tuple(np.concatenate(x) for x in zip(*parts, strict=True))
        one = accumulating(strategy, steps=4, monitor=names)
        goal = fit(one, data, 4)
        for logs, name in itertools.product(found, names):
            np.testing.assert_allclose(logs[strategy][name], goal[name], 1e-3)


def test_two_processes_give_one_devices_weights(on_two, tmp_path):
    unfinished = with_open_window()
    unfinished.train_on_batch(*regression(4))
    unfinished.save_weights(tmp_path / "open.weights.h5")
    found = on_two([*CASES, *SCENES])
    for name in CASES:
        check_case(name, found[name])

    even, uneven = (dealt(regression(), sizes)[1] for sizes in (EVEN, UNEVEN))
    check_scene(found["an_error_on_one"], even)
    check_scene(itertools.chain(*found["by_hand"]), even[:2])
    check_scene(found["own_step"], uneven, OwnStep)
    for name in ("other_seeds", "own_loop") if BACKEND == "torch" else ():
        check_scene(found[name], uneven)
    if BACKEND == "jax":
        check_scene(found["sharded_over_processes"], batches(regression(22), 8))
        summed = large(
            optimizer=lambda: sgd(gradient_accumulation_steps=2), loss="dice"
        )
        start = flat(summed)
        fit(summed, regression(16), 4)
        for weights in found["sharded_with_the_built_in"]:
            assert distance([weights], summed, start) <= EXACT
    assert np.array_equal(*found["draws"])
    check_monitors(found["monitored"])

    # What the chief has saved resumes on one process.
    goal = large(optimizer=adam)
    start = flat(goal)
    fit(goal, Batches(even))
    for strategy in ("model", "optimizer"):
        resumed = keras.saving.load_model(tmp_path / f"{strategy}.keras")
        fit(resumed, even[2], 4)
        assert_exact(resumed, goal, start)


@only_on("jax", because="a process of torch has one device")
def test_two_devices_on_each_process(on_two):
    for name, results in on_two(["masks", "exact_batch"], devices=2).items():
        check_case(name, results)


def test_a_death_is_an_error_and_the_guides_command_resumes(launch, tmp_path):
    from examples import processes

    done = launch("python", "-m", "tests.backends.ranks", "die", tmp_path, timeout=200)
    assert done.codes == [1, -9], done.stderr[-4000:]
    assert "Another process has died" in done.stderr
    script = f"examples/launch/{BACKEND}.sh"
    done = launch("sh", script, "--backup", tmp_path, count=1, timeout=200)
    assert done.codes == [0], done.stderr[-4000:]
    assert ("Epoch 1/3" in done.stdout, "Epoch 2/3" in done.stdout) == (False, True)

    goal = processes.network()
    start, window = flat(goal), processes.STEPS * processes.BATCH_SIZE
    goal.compile(keras.optimizers.Adam(0.02), "mse")
    fit(goal, processes.dataset(59, window), epochs=processes.EPOCHS)
    assert_exact(keras.saving.load_model(tmp_path / "model.keras"), goal, start)
