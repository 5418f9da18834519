"""What `test_processes.py` has two processes do, beside the cases of `jobs.py`.

Each takes the process's index and a shared folder, and checks what it can itself.
"""

import contextlib
import functools
import itertools
import time
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from benchmarks.collectives import count_collectives
from tests.backends.jobs import EVEN, STEPS, UNEVEN, Batches, dealt
from tests.shared.models import OwnStep
from tests.shared.oracle import (
    BACKEND,
    EXACT,
    accumulating,
    adam,
    assert_same_logs,
    batches,
    distance,
    fit,
    flat,
    fresh,
    large,
    mlp,
    regression,
    sgd,
)
from tests.shared.trainers import Narrow, spread

SCENES = {}


def scene(*backends):
    def register(function):
        if BACKEND in (backends or [BACKEND]):
            SCENES[function.__name__] = function
        return function

    return register


def own_batches(index, sizes=UNEVEN):
    return dealt(regression(), sizes)[0][index]


@scene()
def collectives(index, folder):
    """For 24 batches, in windows of 8."""
    models = {name: accumulating(name, steps=8) for name in ("model", "optimizer")}
    models["built-in"] = large(optimizer=lambda: sgd(gradient_accumulation_steps=8))
    counts = {}
    for name, model in models.items():
        fit(model, regression(96), 4)
        counts[name] = count_collectives(lambda x=model: fit(x, regression(96), 4)).sums
    assert counts == {"model": 3, "optimizer": 3, "built-in": 24}, counts


@scene()
def refusals(index, folder):
    with pytest.raises(ValueError, match="several workers"):
        accumulating("model", micro_batch_size="auto")
    with pytest.raises(ValueError, match=r"`verify` .* several processes"):
        ga.verify(accumulating("model", steps=2), *regression(8))
    with pytest.raises(ValueError, match=r"same on all processes.*steps=\[2, 3\]"):
        fit(accumulating("model", steps=2 + index), regression(8), 4)


@scene("jax")
def refusals_on_jax(index, folder):
    with pytest.raises(ValueError, match=r"own `train_step`.*processes of jax"):
        fit(accumulating("model", OwnStep, steps=2), regression(8), 4)
    eager = accumulating("model", compiling={"run_eagerly": True}, steps=2)
    with pytest.raises(ValueError, match="must compile the step"):
        fit(eager, regression(8), 4)
    with pytest.raises(ValueError, match=r"own `train_step`.*processes of jax"):
        fit(accumulating("optimizer", OwnStep, steps=2), regression(8), 4)
    with sharded().scope(), pytest.raises(ValueError, match=r"doesn't support .*Model"):
        accumulating("model", steps=2)


@scene("torch")
def refusals_on_torch(index, folder):
    with (
        sharded().scope(),
        pytest.raises(ValueError, match=r"Model.* is not supported"),
    ):
        ga.get_accumulator("optimizer", steps=2)
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    for strategy in ("model", "optimizer"):
        model = accumulating(strategy, steps=2)
        before = flat(model)
        with pytest.raises(ValueError, match="`learning_rate` must be the same on all"):
            fit(model, regression(8), 4, callbacks=[halve][index:])
        assert np.array_equal(flat(model), before)


def sharded():
    devices = keras.distribution.list_devices()
    mesh = keras.distribution.DeviceMesh((1, len(devices)), ["batch", "model"], devices)
    layouts = keras.distribution.LayoutMap(mesh)
    return keras.distribution.ModelParallel(
        layout_map=layouts, auto_shard_dataset=False
    )


@scene("jax")
def sharded_over_processes(index, folder):
    """The engine can't run there, so each batch is added with its own count."""
    with sharded().scope():
        coupled = accumulating("optimizer", loss="dice", steps=2)
        before = flat(coupled)
        with pytest.raises(ValueError, match=r"`ModelParallel`.*use `DataParallel`"):
            fit(coupled, regression(8), 4)
        assert np.array_equal(flat(coupled), before)
        model = accumulating("optimizer", steps=2)
        fit(model, regression(22), 4)
        return flat(model)


@scene("jax")
def sharded_with_the_built_in(index, folder):
    """Keras's own accumulation takes a step that the library refuses there."""
    with sharded().scope():
        model = large(optimizer=lambda: sgd(gradient_accumulation_steps=2), loss="dice")
        fit(model, regression(16), 4)
        return flat(model)


@scene()
def an_error_on_one(index, folder):
    """Both raise, and can then train on together."""

    class Faulty(Batches):
        def __getitem__(self, position):
            if index and position == 3:
                raise OSError("A file is missing.")
            return super().__getitem__(position)

    model, batches = accumulating("model", steps=STEPS), own_batches(index, EVEN)
    with pytest.raises((RuntimeError, OSError), match="A file is missing"):
        fit(model, Faulty(batches))
    assert int(model.optimizer.iterations.numpy()) == 1
    fit(model, Batches(batches[STEPS:]))
    return flat(model)


@scene()
def draws(index, folder):
    """With the same sample on both processes, dropout still keeps other inputs."""
    parts = [keras.Input((64,)), layers.Dropout(0.5, seed=1), layers.Dense(1)]
    model = accumulating("model", lambda: keras.Sequential(parts), steps=1)
    before = flat([parts[2].kernel])
    fit(model, (np.ones((1, 64)), np.full((1, 1), 9.0)), 1)
    steps = np.abs(flat([parts[2].kernel]) - before)
    # An input is kept on neither process, on either, or on both.
    assert len(set(np.round(steps / steps.max(), 3))) == 4
    return flat(model.variables)


@scene()
def by_hand(index, folder):
    models = [accumulating(name, steps=STEPS) for name in ("model", "optimizer")]
    for model, batch in itertools.product(models, own_batches(index, EVEN)[:4]):
        model.train_on_batch(*batch)
    return list(map(flat, models))


class Tally(layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight((), "zeros", trainable=False, aggregation="sum")
        self.size = self.add_weight((), "zeros", trainable=False, aggregation="mean")

    def call(self, x, training=False):
        if training:
            self.seen.assign_add(float(x.shape[0]))
            self.size.assign(float(x.shape[0]))
        return x


@scene()
def layer_state(index, folder):
    """Each variable is pooled as its `aggregation` says."""
    tally = Tally()
    model = accumulating("model", lambda: mlp(tally), steps=STEPS, coupled_loss=False)
    with warnings.catch_warnings(action="ignore", category=ga.InexactWarning):
        fit(model, Batches(own_batches(index, ([2] * 4, [4] * 4))))
    assert (float(tally.seen.numpy()), float(tally.size.numpy())) == (24, 3)


def with_open_window():
    return accumulating("optimizer", steps=STEPS, monitor="noise_scale")


@scene()
def open_window(index, folder):
    """The file is from one process. Only jax's processes share one sum."""
    model, dropped = with_open_window(), pytest.warns(match="holds an open window")
    model.optimizer.build(model.trainable_variables)
    with dropped if BACKEND == "torch" else contextlib.nullcontext():
        model.load_weights(folder / "open.weights.h5")
    assert int(model.optimizer.pending_steps.numpy()) == (BACKEND == "jax")


@scene()
def own_step(index, folder):
    model = accumulating("model", OwnStep, steps=STEPS, coupled_loss=False)
    fit(model, Batches(own_batches(index)))
    return flat(model)


class ByShare(keras.Sequential):
    """Its loss compares the samples of a share, and `update` makes the update."""

    def train_step(self, data):
        self.zero_grad()
        loss = spread(self.forward_of(self)(data[0]))
        loss.backward()
        self.update(self)
        return {"loss": loss.detach()}


def by_share(forward_of, by_torch=False):
    import torch

    model = ByShare([keras.Input((5,)), Narrow(4, "tanh"), Narrow(2)])
    weights = [v.value for v in model.trainable_variables]
    own = torch.optim.SGD(weights, 0.2)

    def update(model):
        grads = [x.grad for x in weights]
        with torch.no_grad():
            own.step() if by_torch else model.optimizer.apply(grads)

    vars(model).update(forward_of=forward_of, update=update)
    return model


@scene("torch")
def slices_on_each_process(index, folder):
    """The reference is plain Keras on the same processes, through its DDP."""

    def through_ddp(model):
        return model.ddp_model

    def centring():
        centre = layers.Lambda(lambda x: x - ops.mean(x, 0))
        return keras.Sequential([keras.Input((5,)), Narrow(4), centre, Narrow(2)])

    data = tuple(x[index::2] for x in regression(40))
    pairs = [(centring, centring)]
    for by_torch, forward in itertools.product((0, 1), (through_ddp, lambda x: x)):
        builds = (
            functools.partial(by_share, x, by_torch) for x in (forward, through_ddp)
        )
        pairs.append(tuple(builds))
    for build, reference in pairs:
        goal, model = large(reference), accumulating("model", build, steps=3)
        start, expected = flat(goal), fit(goal, data, 12, epochs=2)
        Narrow.most = 0
        history = fit(model, Batches(batches(data, 4)), epochs=2)
        assert Narrow.most <= 4
        assert distance(model, goal, start) <= EXACT
        assert_same_logs(history, expected)
    with pytest.raises(ValueError, match="one has no samples left"):
        fit(model, Batches(batches(data, 4)[: 3 + index]))


class WithRatio(keras.Sequential):
    def compute_metrics(self, *arguments, **options):
        logs = super().compute_metrics(*arguments, **options)
        return logs | {"ratio": logs["mae"] / logs["loss"]}


@scene()
def a_derived_log(index, folder):
    def build():
        return WithRatio([keras.Input((5,)), layers.Dense(2)])

    model = accumulating("model", build, compiling={"metrics": ["mae"]}, steps=STEPS)
    history = fit(model, Batches(own_batches(index)))
    ratio = np.divide(history["mae"], history["loss"])
    np.testing.assert_allclose(history["ratio"], ratio, 1e-5)


class OwnTest(keras.Sequential):
    def test_step(self, *arguments):
        return super().test_step(*arguments)


@scene()
def own_test_step(index, folder):
    """Keras's step reads the metrics, which must not wait for a finished process."""

    def build():
        return OwnTest([keras.Input((5,)), layers.Dense(2)])

    def evaluate(sizes):
        shares, windows = dealt(regression(), sizes)
        plain = large(build)
        x, y = (np.concatenate(parts) for parts in zip(*windows, strict=True))
        kernel, bias = plain.get_weights()
        model = accumulating("model", build, steps=STEPS)
        found = [model.evaluate(Batches(shares[index]), verbose=0) for _ in range(2)]
        np.testing.assert_allclose(found, np.mean((x @ kernel + bias - y) ** 2), 1e-5)

    for sizes in [([4], [4, 4]), ([4, 2], [4, 4])] if BACKEND == "jax" else []:
        with pytest.raises(ValueError, match=r"`test_step` .* in number or in size"):
            evaluate(sizes)
    evaluate(EVEN if BACKEND == "jax" else ([4], [4, 2, 4]))


@scene()
def monitored(index, folder):
    """The noise scale starts as NaN, and is that again after a load."""
    names, logs = ["gradient_norm", "noise_scale"], {}
    for strategy in ("model", "optimizer"):
        model = accumulating(strategy, steps=STEPS, monitor=names)
        logs[strategy] = fit(model, Batches(own_batches(index, EVEN)[:4]))
        model.save_weights(path := folder / f"{strategy}{index}.weights.h5")
        model.load_weights(path)
        fit(model, Batches(own_batches(index, EVEN)[:2]))
    return logs


@scene()
def not_a_number(index, folder):
    """A NaN on one process reaches the logs of both, which can then stop together."""
    x, y = regression(8)
    model = accumulating("model", steps=STEPS, compiling={"metrics": ["mae"]})
    stop = keras.callbacks.TerminateOnNaN()
    history = fit(model, (x * [1, np.nan][index], y), 4, epochs=3, callbacks=[stop])
    assert np.isnan(history["loss"]).tolist() == [True]


class Positives(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="positives")
        self.count = self.add_variable((), "zeros")

    def update_state(self, y, y_pred, sample_weight=None):
        self.count.assign_add(ops.sum(ops.cast(y > 0, "float32")))

    def result(self):
        return self.count


@scene("torch")
def a_result_that_is_a_variable(index, folder):
    """With a monitor, Keras keeps the last step's logs. Without, it reads them anew."""
    shares, windows = dealt(regression(), UNEVEN)
    for monitor in (None, "gradient_norm"):
        compiling = {"metrics": [Positives()]}
        model = accumulating("model", compiling=compiling, steps=STEPS, monitor=monitor)
        history = fit(model, Batches(shares[index]))
        assert history["positives"] == [sum((y > 0).sum() for _, y in windows)]


@scene("torch")
def a_sliced_layer_sees_its_share(index, folder):
    plain, x = mlp(layers.BatchNormalization()), regression(8)[0] * (index + 1)
    layer = ga.get_accumulator("layer", plain, micro_batch_size=2)
    ours, wanted = (flat([one(x, training=True)]) for one in (layer, plain))
    np.testing.assert_allclose(ours, wanted, 1e-5, 1e-6)


@scene()
def saving(index, folder):
    """The chief saves alone. None of that may wait for the other."""
    models = [
        accumulating(x, optimizer=adam, steps=STEPS) for x in ("model", "optimizer")
    ]
    for model in models:
        fit(model, Batches(own_batches(index, EVEN)[:4]))
    if not index:
        for name, model in zip(("model", "optimizer"), models, strict=True):
            model.save(folder / f"{name}.keras")
            model.save_weights(folder / f"{name}.weights.h5")
        (folder / "saved").touch()
    while not (folder / "saved").exists():
        time.sleep(0.05)


@scene("torch")
def other_seeds(index, folder):
    """Each process starts from the chief's weights, as in plain Keras."""
    model = accumulating("model", steps=STEPS)
    model.set_weights([x + index for x in model.get_weights()])
    fit(model, Batches(own_batches(index)))
    return flat(model)


def loop(model, optimizer, batches, around=contextlib.nullcontext, forward=None):
    for x, y in batches:
        model.zero_grad()
        with around():
            y_pred = (forward or model)(ops.array(x))
            ops.mean(ops.square(y_pred - ops.array(y))).backward()
        variables = model.trainable_variables
        optimizer.apply([v.value.grad for v in variables], variables, weight=len(x))
    optimizer.flush()
    return flat(model)


@scene("torch")
def own_loop(index, folder):
    """The chief's data runs out first, and its `flush` joins the other's update."""
    from torch.nn.parallel import DistributedDataParallel

    def optimizer():
        return ga.get_accumulator("optimizer", sgd(), steps=STEPS)

    batches, model = own_batches(index), fresh(mlp)
    model.set_weights([x + index for x in model.get_weights()])
    with pytest.raises(ValueError, match="hold different weights"):
        loop(model, optimizer(), batches)
    wrapper = DistributedDataParallel(model)
    unequal = own_batches(index, ([2, 2], [4, 4]))
    with pytest.warns(ga.InexactWarning, match="under its `no_sync"):
        loop(model, optimizer(), unequal, forward=wrapper)
    model.set_weights(fresh(mlp).get_weights())
    return loop(model, optimizer(), batches, wrapper.no_sync, wrapper)
