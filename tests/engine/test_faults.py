import concurrent.futures
import signal

import numpy as np
import pytest
from keras import callbacks, layers

import gradient_accumulator as ga
from tests.shared.models import Extending
from tests.shared.oracle import (
    STRATEGIES,
    accumulating,
    adam,
    assert_exact,
    assert_same_logs,
    fit,
    flat,
    fresh,
    innermost,
    large,
    mlp,
    normed,
    only_on,
    python,
    regression,
)
from tests.shared.updates import scale_of, scaled, without_second_window

pytestmark = pytest.mark.eager


def poisoned(where):
    data = regression(36)
    data[where][17, 0] = [np.nan, np.inf][where]
    return data


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore::gradient_accumulator.InexactWarning")
@pytest.mark.parametrize("where", [0, 1], ids=["inputs", "targets"])
@pytest.mark.parametrize(
    "way",
    [
        None,
        "exact_batch",
        pytest.param(
            "layer",
            marks=only_on(
                "tensorflow",
                "torch",
                because="on jax an optimizer can't write layer state",
            ),
        ),
    ],
)
def test_a_nonfinite_window_changes_nothing_and_is_counted(way, where):
    def make():
        options = {"steps": 3, "clipper": "auto", "skip_nonfinite": True}
        if way != "layer":
            return accumulating("model", normed, adam, normalization=way, **options)
        return accumulating(
            "optimizer",
            lambda: ga.get_accumulator("layer", normed(), steps=3),
            adam,
            **options,
        )

    model, clean = make(), make()
    history = fit(model, poisoned(where), 4)
    expected = fit(clean, without_second_window(poisoned(where)), 4)
    holder = model.optimizer if way == "layer" else model
    assert holder.skipped_windows == 1
    state = [
        [
            *m.weights,
            *innermost(m.optimizer).variables,
            *(m.optimizer if way == "layer" else m).clipper.variables,
        ]
        for m in (model, clean)
    ]
    np.testing.assert_allclose(*map(flat, state), rtol=1e-6, atol=1e-7)
    if way != "layer":
        assert_same_logs(history, {**expected, "skipped_windows": [1]})


@STRATEGIES
def test_a_skipped_window_halves_a_dynamic_scale(strategy):
    model = accumulating(strategy, optimizer=scaled, steps=3, skip_nonfinite=True)
    fit(model, poisoned(1), 4)
    assert (scale_of(model), int(model.optimizer.iterations)) == (32, 2)


@pytest.mark.parametrize(
    ("error", "store", "calls"),
    # These fail in the forward pass, and in a backward pass that has begun to sum.
    [(RuntimeError, "auto", (2, 5)), (KeyboardInterrupt, None, (2, 8))],
)
def test_an_error_in_a_sweep_leaves_no_stale_sum(error, store, calls):
    # A number in a list would count as a switch, and have the layer probed again.
    countdown = np.array([-1])

    class Failing(layers.Layer):
        def call(self, x):
            countdown[0] -= 1
            if countdown[0] == 0:
                raise error
            return x

    options = {
        "steps": 3,
        "normalization": ga.get_normalization("exact_batch", store=store),
        "compiling": {"run_eagerly": True},
    }

    def build():
        return mlp(Failing(), layers.BatchNormalization())

    goal, model = large(build), accumulating("model", build, **options)
    start = flat(goal)
    fit(goal, regression(12), 12, epochs=3)
    fit(model, regression(12), 4)
    for call in calls:
        countdown[0] = call
        with pytest.raises(error):
            fit(model, regression(12), 4)
        fit(model, regression(12), 4)
    assert_exact(model, goal, start)


@only_on(
    "tensorflow", "torch", because="on jax, an aborted fit closes the window itself"
)
@pytest.mark.parametrize("earlier_fits", [0, 1])
def test_an_interrupted_fit_leaves_the_optimizer_no_stale_sum(earlier_fits):
    def interrupt(batch, logs):
        if batch == 1:
            raise KeyboardInterrupt

    goal, model = large(), accumulating("optimizer", steps=3)
    start = flat(goal)
    fit(goal, regression(), 12, epochs=earlier_fits + 1)
    fit(model, regression(), 4, epochs=earlier_fits)
    with pytest.raises(KeyboardInterrupt):
        fit(
            model,
            regression(),
            4,
            callbacks=[callbacks.LambdaCallback(on_train_batch_end=interrupt)],
        )
    fit(model, regression(), 4)
    assert_exact(model, goal, start)


def backed_up(kind, folder, on_batch_end=lambda batch, logs: None):
    """Three epochs, with a backup after every second update."""
    steps = 1 if kind == "large" else 3
    options = {"steps": 3, "clipper": "auto"}
    if kind == "large":
        model = accumulating("model", optimizer=adam, clipper="auto")
    else:
        model = accumulating(kind, optimizer=adam, **options)
    used = [
        callbacks.BackupAndRestore(folder / kind, save_freq=2 * steps),
        callbacks.LambdaCallback(on_train_batch_end=on_batch_end),
    ]
    return model, lambda: fit(
        model, regression(), 12 // steps, epochs=3, callbacks=used
    )


KILLED = """
import os, pathlib, signal, sys, threading
from tests.engine.test_faults import backed_up
stopped = threading.Semaphore(0)
def stop(batch, logs):
    global calls
    calls -= 1
    if not calls:
        stopped.release()
        threading.Event().wait()
# Each stops after its seventh update.
for kind, calls in (("large", 7), ("model", 7), ("optimizer", 21)):
    train = backed_up(kind, pathlib.Path(sys.argv[1]), stop)[1]
    threading.Thread(target=train, daemon=True).start()
    assert stopped.acquire(timeout=100)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_killed_process_resumes_as_the_large_batch_does(tmp_path):
    done = python(KILLED, tmp_path)
    assert done.returncode == -9, done.stderr[-2000:]
    models = {}
    for kind in ("large", "model", "optimizer"):
        models[kind], train = backed_up(kind, tmp_path)
        train()
    # Keras runs the interrupted epoch again, from its backup after six updates.
    assert int(models["large"].optimizer.iterations) == 6 + 8
    for kind in ("model", "optimizer"):
        assert_exact(models[kind], models["large"], flat(fresh(mlp)))


@pytest.fixture
def interruptible():
    """A shell has the commands that it runs in the background ignore Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@only_on("jax", because="only there does an update take the weights' buffers")
@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("options", [{}, {"build": lambda: Extending(mlp().layers)}])
def test_ctrl_c_during_the_update_leaves_the_weights_whole(options, monkeypatch):
    from gradient_accumulator._backends.jax import compiling

    build = options.get("build", mlp)
    goal, model = large(build), accumulating("model", steps=3, **options)
    handler, store = signal.getsignal(signal.SIGINT), compiling.store

    def interrupted_store(variables, values):
        if any(variable.trainable for variable in variables):
            signal.raise_signal(signal.SIGINT)
        store(variables, values)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(compiling, "store", interrupted_store)
        fit(model, regression(24), 4)
    assert signal.getsignal(signal.SIGINT) is handler
    fit(goal, regression(12), 12)
    assert_exact(model, goal, 0)
    # Only the main thread gets signals, or may handle them.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(fit, model, regression(12), 4).result()
    fit(goal, regression(12), 12)
    assert_exact(model, goal, 0)


@only_on("jax", because="only there does an update take the weights' buffers")
@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_is_not_held_back_while_the_update_is_traced():
    def clipper(gradients, variables):
        signal.raise_signal(signal.SIGINT)
        return gradients

    model = accumulating("model", steps=3, clipper=clipper)
    before = flat(model)
    with pytest.raises(KeyboardInterrupt):
        fit(model, regression(12), 4)
    assert np.array_equal(flat(model), before)
