"""Two real worker processes, one of which is killed."""

import contextlib
import json
import re

import keras
import numpy as np
import pytest

from tests.shared.oracle import EXACT, distance, fit, flat, fresh, only_on
from tests.shared.padded import masked
from tests.shared.worker_cases import (
    train_trimmed,
    train_with_own_loss,
    train_with_sweeps,
)

pytestmark = only_on("tensorflow", because="tf.distribute is TensorFlow's")


@pytest.mark.slow
def test_two_workers_give_one_devices_weights_after_one_dies(tmp_path, launch):
    from examples.multi_worker import EPOCHS, dataset, network

    done = launch(
        "python", "-m", "tests.backends.workers", tmp_path, count=1, timeout=400
    )
    assert done.codes == [0], done.stderr[-4000:]
    killed, resumed = json.loads(done.stdout.splitlines()[-1])
    assert (killed[1], resumed) == (-9, [0, 0]), done.stderr[-4000:]

    goal = network()
    start = flat(goal)
    goal.compile(keras.optimizers.Adam(0.02), "mse")
    history = fit(goal, dataset(43, 18), epochs=EPOCHS, validation_data=dataset(9, 18))
    swept = train_with_sweeps(contextlib.nullcontext, 1)
    swept_start = np.concatenate([np.repeat([1, 0, 0, 1], 4), start])
    checked = train_with_own_loss(contextlib.nullcontext, 1)
    trimmed = train_trimmed(contextlib.nullcontext, 1)
    for index in range(2):
        found = np.load(tmp_path / f"{index}.npz")
        assert found["epochs"].tolist() == [1, 2]
        assert distance([found["fit"]], goal, start) <= EXACT
        assert distance([found["loop"]], goal, start) <= EXACT
        assert distance([found["sweeps"]], swept, swept_start) <= EXACT
        assert distance([found["checked"]], checked, start) <= EXACT
        assert distance([found["trimmed"]], trimmed, flat(fresh(masked))) <= EXACT
        for key, values in history.items():
            np.testing.assert_allclose(found[key], values[1:], 1e-5)
    for name in ("fit", "loop"):
        assert (
            distance(keras.saving.load_model(tmp_path / f"{name}.keras"), goal, start)
            <= EXACT
        )


@pytest.mark.slow
def test_the_guides_command(tmp_path, launch):
    script = "examples/launch/tensorflow.sh"
    done = launch("sh", script, "--backup", tmp_path, count=1, timeout=300)
    assert done.codes == [0], done.stderr[-4000:]
    (difference, _) = re.findall(r"differ by at most (\d\.\de.\d\d)", done.stdout)
    assert float(difference) <= EXACT
