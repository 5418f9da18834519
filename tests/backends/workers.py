"""Run by `test_multi_worker.py`: starts two workers, and is each of them.

Workers listen on every interface, so the test gives this a network of its own,
which has nothing but loopback.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def launch(folder, kill, port):
    cluster = {"worker": [f"127.0.0.1:{port + index}" for index in range(2)]}
    workers = []
    for index in range(2):
        config = json.dumps(
            {"cluster": cluster, "task": {"type": "worker", "index": index}}
        )
        command = [
            sys.executable,
            "-m",
            "tests.backends.workers",
            str(folder),
            str(int(kill)),
        ]
        workers.append(
            subprocess.Popen(command, env={**os.environ, "TF_CONFIG": config})
        )
    try:
        deadline = time.monotonic() + 150
        while time.monotonic() < deadline:
            codes = [worker.poll() for worker in workers]
            if any(codes) or None not in codes:
                return codes
            time.sleep(0.1)
        raise TimeoutError("The workers hang.")
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def work(folder, kill):
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    import keras
    import numpy as np
    import pytest

    import gradient_accumulator as ga
    from examples import multi_worker
    from tests.shared import worker_cases
    from tests.shared.oracle import flat

    index, epochs = strategy.cluster_resolver.task_id, []

    def die(batch, logs):
        if kill and index == 1 and epochs == [0, 1]:
            os.kill(os.getpid(), signal.SIGKILL)

    note = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: epochs.append(epoch), on_train_batch_end=die
    )
    fitted = multi_worker.with_fit(strategy, folder / "backup", note)
    looped = multi_worker.with_own_loop(strategy)
    swept = worker_cases.train_with_sweeps(strategy.scope, 3)
    history = fitted.history.history
    found = {"fit": flat(fitted), "loop": flat(looped), "sweeps": flat(swept)}
    found["checked"] = flat(worker_cases.train_with_own_loss(strategy.scope, 3))
    found["trimmed"] = flat(worker_cases.train_trimmed(strategy.scope, 3))
    np.savez(folder / f"{index}.npz", epochs=epochs, **found, **history)
    with pytest.raises(ValueError, match="several workers"):
        ga.get_accumulator("model", fitted, micro_batch_size="auto")
    with pytest.raises(ValueError, match=r"`verify` .* several processes"):
        ga.verify(fitted, np.ones((6, 4)), np.ones((6, 1)))
    strategy.run(
        lambda: looped.optimizer.apply([tf.ones(w.shape) for w in looped.weights])
    )
    # The chief saves alone, inside a window too. None of this may wait for the other.
    if index == 0:
        fitted.save(folder / "fit.keras")
        with pytest.warns(UserWarning, match="not saved"):
            looped.save(folder / "loop.keras")
        with pytest.warns(UserWarning, match="not saved"):
            tf.train.Checkpoint(optimizer=looped.optimizer).write(folder / "checkpoint")
        (folder / "saved").touch()
    while not (folder / "saved").exists():
        time.sleep(0.1)
    sys.stdout.flush()
    os._exit(0)  # Skips TensorFlow's slow goodbye to the other worker.


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        work(Path(sys.argv[1]), kill=sys.argv[2] == "1")
    print(
        json.dumps(
            [launch(sys.argv[1], kill, port) for kill, port in [(1, 23450), (0, 23460)]]
        )
    )
