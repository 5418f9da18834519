"""Is each of the two processes that `test_processes.py` starts."""

import faulthandler
import os
import pickle
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import keras

import gradient_accumulator as ga

INDEX = int(os.environ["KERAS_DISTRIBUTION_PROCESS_ID"])


def run(folder, *names):
    """Runs those cases and scenes, and leaves what each returns in a file."""
    keras.distribution.initialize()
    distribution = keras.distribution.DataParallel(auto_shard_dataset=False)
    keras.distribution.set_distribution(distribution)
    from tests.backends.jobs import CASES
    from tests.backends.scenes import SCENES

    warnings.simplefilter("error", ga.InexactWarning)
    for name in names:
        # If the processes wait for each other, this shows where.
        faulthandler.dump_traceback_later(150, exit=True)
        found = CASES[name].on_process(INDEX) if name in CASES else None
        found = SCENES[name](INDEX, folder) if name in SCENES else found
        (folder / f"{name}{INDEX}").write_bytes(pickle.dumps(found))
    # gloo aborts a process that exits while its threads still hold Keras's tensors.
    time.sleep(0.5)


def die(folder):
    """The second process is killed in the example's second epoch."""
    from examples import processes

    class Killer(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.is_due = INDEX == epoch == 1

        def on_train_batch_end(self, batch, logs=None):
            if self.is_due:
                os.kill(os.getpid(), signal.SIGKILL)

    processes.train(folder, Killer())


if __name__ == "__main__":
    try:
        {"run": run, "die": die}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
    except BaseException:
        traceback.print_exc()
        # This skips jax's long wait for the other process to say goodbye.
        os._exit(1)
