"""The plain large-batch run, and what tests need to compare with it."""

import contextlib
import functools
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis import probe, traced
from gradient_accumulator._engine.run import Planner
from gradient_accumulator.strategies.model._wrapped import accumulation_of

BACKEND = keras.backend.backend()
ROOT = Path(__file__).parents[2]
EXACT = 1e-5
STRATEGIES = pytest.mark.parametrize("strategy", ["model", "optimizer"])
# As `compare`'s strategy, this holds both against one reference.
BOTH = ("model", "optimizer")
# The compile arguments of a test that names no mode. `conftest.py` sets them.
DEFAULT_MODE = {}
# With `--both-strategies`, this gains the other, for each case whose options allow it.
DEFAULT_STRATEGIES = ["model"]
OPTIMIZERS_OPTIONS = {"steps", "clipper", "skip_nonfinite", "monitor"}
# The layers that a network's activations grow with.
WEIGHTED = layers.Dense, layers.EinsumDense, layers.Embedding, layers.Conv1D.__base__


def only_on(*backends, because):
    # By `on`, CI picks the tests that no other backend would run.
    names = " ".join(backends)
    return pytest.mark.skipif(BACKEND not in backends, reason=because, on=names)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def regression(samples=48):
    return normal(samples, 5), normal(samples, 2, seed=1)


def tokens(samples=24, length=6):
    """Padded with zeros; samples 2 and 3 are all padding."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, length + 1, samples)
    lengths[2:4] = 0
    x = rng.integers(1, 7, (samples, length)) * (np.arange(length) < lengths[:, None])
    return x.astype("int32"), rng.integers(0, 3, (samples, length)).astype("int32")


def mlp(*middle, activation=None, **first):
    hidden = layers.Dense(4, "tanh", **first)
    return keras.Sequential(
        [keras.Input((5,)), hidden, *middle, layers.Dense(2, activation)]
    )


def normed(*more):
    return mlp(layers.BatchNormalization(momentum=0.8, name="norm"), *more)


def tagger(*middle, mask_zero=True):
    embedding = layers.Embedding(7, 4, mask_zero=mask_zero)
    inputs = keras.Input((None,), dtype="int32")
    return keras.Sequential([inputs, embedding, *middle, layers.Dense(3, "softmax")])


def sgd(**options):
    return keras.optimizers.SGD(0.2, momentum=0.9, **options)


def adam(**options):
    # A large epsilon keeps Adam from amplifying the rounding of a near-zero gradient.
    return keras.optimizers.Adam(0.05, epsilon=1e-3, **options)


def seed(value):
    # Keras's layers draw their seeds from Python's generator. Seeding TensorFlow's too
    # would drop its cached kernels, which makes every later operation slower.
    (random.seed if BACKEND == "tensorflow" else keras.utils.set_random_seed)(value)


def fresh(build):
    seed(0)
    return build()


def flat(values):
    values = values.weights if hasattr(values, "weights") else values
    arrays = [np.array(ops.convert_to_numpy(v), "float64").ravel() for v in values]
    return np.concatenate([[], *arrays])


def distance(found, goal, start):
    return np.linalg.norm(flat(found) - flat(goal)) / np.linalg.norm(flat(goal) - start)


def innermost(optimizer):
    while hasattr(optimizer, "inner_optimizer"):
        optimizer = optimizer.inner_optimizer
    return optimizer


def densified(optimizer, clip=None):
    """Keras on TensorFlow treats the repeated rows of a sparse gradient apart."""
    apply = optimizer.apply

    def dense(gradient):
        if type(gradient).__name__ != "IndexedSlices":
            return gradient
        return sys.modules["tensorflow"].convert_to_tensor(gradient)

    def apply_dense(grads, trainable_variables=None):
        grads = [dense(gradient) for gradient in grads]
        if clip:
            grads = clip(
                grads, trainable_variables or vars(optimizer)["_trainable_variables"]
            )
        return apply(grads, trainable_variables)

    vars(optimizer)["apply"] = apply_dense
    return optimizer


def auto_clip():
    """AutoClip in NumPy. On jax, a `Clipper` here would lose its state every step."""
    history = []

    def clip(gradients, variables):
        history.append(np.linalg.norm(flat(gradients)))
        factor = float(min(1, np.percentile(history, 10) / history[-1]))
        return [gradient * factor for gradient in gradients]

    return clip


def large(build=mlp, optimizer=sgd, loss="mse", clip=None, **compiling):
    """The reference. Eager where that is quickest; it is plain Keras either way."""
    model = fresh(build)
    compiling = {"run_eagerly": BACKEND == "tensorflow" or bool(clip), **compiling}
    model.compile(densified(optimizer(), clip), loss, **compiling)
    return model


def accumulating(
    strategy, build=mlp, optimizer=sgd, loss="mse", compiling=None, **options
):
    is_built_in = strategy == "built-in"
    arguments = {"gradient_accumulation_steps": options["steps"]} if is_built_in else {}
    model, optimizer = fresh(build), optimizer(**arguments)
    if strategy == "model":
        model = ga.get_accumulator("model", model, **options)
    elif not is_built_in:
        optimizer = ga.get_accumulator("optimizer", optimizer, **options)
    compiling = compiling or {}
    has_mode = compiling.keys() & {"run_eagerly", "jit_compile"}
    model.compile(optimizer, loss, **compiling, **{} if has_mode else DEFAULT_MODE)
    return model


def fit(model, data, batch_size=None, **options):
    options = {"shuffle": False, "verbose": 0, **options}
    if not isinstance(data, tuple):
        return model.fit(data, **options).history
    x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
    return model.fit(x, y, batch_size, sample_weight=weight, **options).history


def batches(data, size):
    count = len(keras.tree.flatten(data)[0])
    starts = range(0, count, size)
    return [
        keras.tree.map_structure(lambda a, i=i: a[i : i + size], data) for i in starts
    ]


def latest_route(model):
    """That of a wrapped model's latest window of training."""
    return accumulation_of(model).planners._planners["train"].planner.route  # noqa: SLF001


def assert_exact(model, reference, start, limit=EXACT):
    assert distance(model, reference, start) <= limit
    ours, goal = (innermost(m.optimizer).variables for m in (model, reference))
    assert len(ours) == len(goal)
    kinds = [variable.name.rpartition("_")[2] for variable in goal]
    for mine, theirs, kind in zip(ours, goal, kinds, strict=True):
        # A slot whose true gradient is zero holds only the rounding of the others.
        alike = flat([v for v, other in zip(goal, kinds, strict=True) if other == kind])
        size = 10 * np.linalg.norm(flat([theirs])) + np.linalg.norm(alike)
        assert np.linalg.norm(flat([mine]) - flat([theirs])) <= limit * size, kind


def assert_same_logs(found, goal):
    assert found.keys() == goal.keys()
    for key in goal:
        np.testing.assert_allclose(found[key], goal[key], 2e-5, 1e-6, err_msg=key)


@contextlib.contextmanager
def watching():
    """Yields the routes that training takes, and the rows that its networks get."""
    routes, rows, running = [], [], []
    run = Planner.run

    def noting_route(planner, window):
        if not vars(planner)["_step"].needs_gradients:
            return run(planner, window)
        running.append(planner)
        try:
            logs = run(planner, window)
        finally:
            running.pop()
        routes.append(planner.route.name)
        return logs

    def on_shapes_alone(trace, *args, **kwargs):
        # A trace for a reading computes nothing, whatever size it is for.
        count = len(rows)
        try:
            return trace(*args, **kwargs)
        finally:
            del rows[count:]

    def noting_rows(call):
        @functools.wraps(call)
        def noting(layer, *args, **kwargs):
            inputs = keras.tree.flatten([args, kwargs])[0]
            # A vector holds positions, and TensorFlow's graph may not know the size.
            if running and len(inputs.shape) > 1 and inputs.shape[0] is not None:
                rows.append(int(inputs.shape[0]))
            return call(layer, *args, **kwargs)

        return noting

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planner, "run", noting_route)
        for module, name in ((traced, "trace"), (probe, "judge_by_trace")):
            skipping = functools.partial(on_shapes_alone, getattr(module, name))
            patch.setattr(module, name, skipping)
        for kind in WEIGHTED:
            patch.setattr(kind, "call", noting_rows(kind.call))
        yield routes, rows


def compare(
    strategy="model",
    build=mlp,
    data=None,
    optimizer=sgd,
    loss="mse",
    batch_size=4,
    compiling=None,
    fitting=dict,
    scope=contextlib.nullcontext,
    clip=None,
    reference=None,
    limit=EXACT,
    logs=True,
    route="sum",
    rows=None,
    **options,
):
    """Trains both ways for two epochs, and checks weights, optimizer state and logs.

    The windows must take the `route`, or these routes in turn. No layer with weights
    may get more than a micro-batch at once, or than `rows`. A list of strategies is
    taken as it stands, also with `--both-strategies`.
    """
    data = regression() if data is None else data
    options = options if "micro_batch_size" in options else {"steps": 3, **options}
    # A function gives each model metrics of its own.
    arguments = compiling if callable(compiling) else lambda: compiling or {}
    modes = ("jit_compile", "run_eagerly")
    shared = {k: v for k, v in arguments().items() if k not in modes}
    goal = large(reference or build, optimizer, loss, clip, **shared)
    weights = goal.get_weights() if goal.built else None
    window = batch_size * options.get("steps", 1)

    def train(model, size):
        settings = fitting()
        (keras.utils.set_random_seed if "shuffle" in settings else seed)(1)
        return fit(model, data, size, epochs=2, **settings)

    start = goal
    if not all(layer.built for layer in [goal, *goal.layers]):
        # Its first weights exist only once it has trained, so a twin trains at rate 0.
        start = large(
            reference or build, lambda: keras.optimizers.SGD(0.0), loss, **shared
        )
        train(start, window)
    start = flat(start)
    # The reference goes first, as a distribution on jax stays in force once it is set.
    expected = train(goal, window)
    if strategy == "model" and options.keys() <= OPTIMIZERS_OPTIONS:
        strategy = DEFAULT_STRATEGIES
    for name in keras.tree.flatten(strategy):
        with scope():
            model = accumulating(name, build, optimizer, loss, arguments(), **options)
        if weights is not None:
            model.set_weights(weights)
        with watching() as (routes, seen):
            found = train(model, batch_size)
        assert_exact(model, goal, start, limit)
        most = model.micro_batch_size if name == "model" else None
        size = most * backend.replicas(model).width if most else batch_size
        taken, widest = list(dict.fromkeys(routes)), max(seen, default=0)
        assert taken == keras.tree.flatten(route), f"The windows took {taken}."
        # The probe needs two samples, and four confirm a reading of totals.
        least = 4 if "totals" in taken else 2
        assert widest <= (rows or max(least, size)), (
            f"A layer got {widest} rows at once."
        )
        if logs:
            found.pop("skipped_windows", None)
            assert_same_logs(found, expected)
    return model


def run_page(page):
    """Runs a page of the manual, less its checks. Returns the names it defines."""
    text = (ROOT / "docs" / page).read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    names = {"__name__": "page"}
    exec(re.sub(r"^(ga\.testing\.|assert ga\.verify).*", "", code, flags=re.M), names)
    return names


def python(code, *arguments, timeout=240, **environment):
    """Runs code in a new process, from the repository's root."""
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run_python(code, *arguments, **environment):
    done = python(code, *arguments, **environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
