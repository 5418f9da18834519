"""Every kind of input that `fit` takes, and every way of stepping through it."""

import keras
import numpy as np
import pytest
from keras import layers

import gradient_accumulator as ga
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._engine.window import Window
from gradient_accumulator._keras import iterators
from tests.shared.oracle import (
    BACKEND,
    STRATEGIES,
    accumulating,
    assert_exact,
    assert_same_logs,
    batches,
    compare,
    fit,
    flat,
    large,
    mlp,
    normal,
    normed,
    only_on,
    regression,
    sgd,
    tagger,
    tokens,
)

DATA = regression(46)


class Sequence(keras.utils.PyDataset):
    def __init__(self, size):
        super().__init__()
        self.batches, self.epochs = batches(DATA, size), 0

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]

    def on_epoch_end(self):
        self.epochs += 1


def dataset(size):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(DATA).batch(size)


def loader(size):
    torch = pytest.importorskip("torch", reason="a DataLoader needs the torch extra")
    tensors = torch.utils.data.TensorDataset(*map(torch.from_numpy, DATA))
    return torch.utils.data.DataLoader(tensors, size)


def endless(size):
    while True:
        yield from batches(DATA, size)


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(
    ("make", "epochs"),
    [
        (Sequence, 2),
        (dataset, 2),
        (lambda size: dataset(size).filter(lambda x, y: True), 3),
        (lambda size: (batch for batch in batches(DATA, size)), 1),
        pytest.param(
            loader, 2, marks=only_on("torch", because="it is torch's own input")
        ),
    ],
    ids=["PyDataset", "tf.data", "unknown length", "generator", "DataLoader"],
)
def test_input_types(make, epochs):
    goal, model = large(), accumulating("model", steps=5)
    start = flat(goal)
    expected = fit(goal, DATA, 20, epochs=epochs)
    assert_same_logs(fit(model, make(4), epochs=epochs), expected)
    assert_exact(model, goal, start)


@pytest.mark.parametrize("make", [endless, lambda size: dataset(size).repeat()])
@pytest.mark.parametrize("steps_per_execution", [1, 2])
@pytest.mark.slow
def test_steps_per_epoch_that_is_no_multiple_of_steps(make, steps_per_execution):
    goal = large()
    model = accumulating(
        "model", steps=3, compiling={"steps_per_execution": steps_per_execution}
    )
    start = flat(goal)
    fit(model, make(4), steps_per_epoch=5, epochs=2)
    for first, last in [(0, 12), (12, 20), (20, 32), (32, 40)]:
        goal.train_on_batch(DATA[0][first:last], DATA[1][first:last])
    assert_exact(model, goal, start)


@pytest.mark.slow
def test_shuffled_arrays_make_the_same_windows():
    compare(fitting=lambda: {"shuffle": True, "validation_split": 0.25})


def test_batches_of_different_lengths_are_exact_and_not_retraced():
    traces = []

    class Traced(layers.Layer):
        supports_masking = True

        def call(self, x):
            if hasattr(x, "graph"):
                traces.append(x.shape)
            return x

    x, y = tokens(48, length=16)
    parts = [
        (a[:, : 5 + i], b[:, : 5 + i]) for i, (a, b) in enumerate(batches((x, y), 4))
    ]
    for i in range(12):
        x[4 * i : 4 * i + 4, 5 + i :] = 0
    build, loss = lambda: tagger(Traced()), "sparse_categorical_crossentropy"
    goal, model = (
        large(build, loss=loss),
        accumulating("model", build, loss=loss, steps=3),
    )
    start = flat(goal)
    fit(goal, (x, y), 12)
    traces.clear()
    fit(model, (part for part in parts), steps_per_epoch=12)
    assert_exact(model, goal, start)
    if BACKEND == "tensorflow":
        # The probe has three. Then come the dry run, the first shape, and any shape.
        assert len(traces) == 3 + 3


@only_on("tensorflow", because="only TensorFlow has ragged tensors")
@pytest.mark.parametrize("kind", ["sparse", "ragged"])
@pytest.mark.parametrize("coupled_loss", [False, "auto"], ids=["summed", "sliced"])
@pytest.mark.slow
def test_sparse_and_ragged_inputs_are_cut(kind, coupled_loss):
    import tensorflow as tf

    class Densify(layers.Layer):
        def call(self, x):
            dense = (
                tf.sparse.to_dense(x)
                if kind == "sparse"
                else x.to_tensor(shape=[None, 5])
            )
            return tf.reshape(dense, [-1, 5])

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.densify, self.net = Densify(), mlp()

        def call(self, x):
            return self.net(self.densify(x))

    x = np.where(DATA[0] > 0, DATA[0], 0)
    x = (
        tf.sparse.from_dense(x)
        if kind == "sparse"
        else tf.RaggedTensor.from_tensor(x, padding=0)
    )
    data = tf.data.Dataset.from_tensor_slices((x, DATA[1])).batch(12)
    goal = large(Model)
    model = accumulating("model", Model, micro_batch_size=5, coupled_loss=coupled_loss)
    start = flat(goal)
    assert_same_logs(fit(model, data), fit(goal, data))
    assert_exact(model, goal, start)


class TakesOptional(keras.Model):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def call(self, inputs):
        x, shift = inputs
        return self.net(x if shift is None else x + shift)


@pytest.mark.parametrize("coupled_loss", ["auto", True])
def test_an_input_that_a_generator_gives_as_none(coupled_loss):
    def data(size):
        return (((x, None), y) for x, y in batches(regression(24), size))

    goal = large(TakesOptional)
    model = accumulating("model", TakesOptional, steps=3, coupled_loss=coupled_loss)
    start = flat(goal)
    expected = fit(goal, data(12), steps_per_epoch=2)
    assert_same_logs(fit(model, data(4), steps_per_epoch=6), expected)
    assert_exact(model, goal, start)


@only_on("tensorflow", because="its tensors may share the memory of a loader")
def test_sparse_batches_are_held_until_their_window_ends():
    import tensorflow as tf

    def build():
        return keras.Sequential([keras.Input((5,), sparse=True), *mlp().layers])

    def data(size):
        x, y = regression(24)
        sparse = tf.sparse.from_dense(np.maximum(x, 0))
        return tf.data.Dataset.from_tensor_slices((sparse, y)).batch(size)

    goal, model = large(build), accumulating("model", build, steps=3)
    start = flat(goal)
    assert_same_logs(fit(model, data(4)), fit(goal, data(12)))
    assert_exact(model, goal, start)


def test_a_batch_that_cannot_be_cut_is_refused():
    model = accumulating("model", micro_batch_size=2)
    model.train_on_batch(*regression(4))
    with pytest.raises(ValueError, match=r"first axis.*micro_batch_size"):
        model.train_on_batch(normal(4, 5), normal(3, 2))
    with pytest.raises(ValueError, match="only empty batches"):
        model.train_on_batch(*regression(0))


def test_train_on_batch_accumulates_across_calls():
    options = {"steps": 3, "normalization": "exact_batch"}
    goal, model = large(normed), accumulating("model", normed, **options)
    start = flat(goal)
    x, y = np.empty((4, 5), "float32"), np.empty((4, 2), "float32")
    for window in batches(regression(24), 12):
        for index, batch in enumerate(batches(window, 4)):
            x[:], y[:] = batch  # One buffer, refilled, as loaders do.
            before = flat(model)
            loss = model.train_on_batch(x, y)
            assert loss > 0
            assert np.array_equal(flat(model), before) == (index < 2)
        assert loss == pytest.approx(goal.train_on_batch(*window), rel=1e-5)
    assert_exact(model, goal, start)


def test_evaluate_is_kerass_own_until_a_batch_is_to_be_cut():
    model, goal = accumulating("model", steps=3), large()
    for size in (None, 2, None):
        model.micro_batch_size = size
        fit(model, DATA, 4, validation_data=DATA)
        goal.set_weights(model.get_weights())
        loss = model.evaluate(*DATA, verbose=0)
        assert loss == pytest.approx(goal.evaluate(*DATA, verbose=0), rel=1e-5)
        is_plain = model.test_function is ga.unwrap(model).test_function
        assert is_plain == (size is None)


def test_held_batches_are_applied_by_fit_or_reported_as_dropped(tmp_path):
    goal, model = large(), accumulating("model", steps=3)
    start = flat(goal)
    for one, size in ((goal, 12), (model, 4)):
        one.train_on_batch(*regression(4))
        fit(one, DATA, size)
    assert_exact(model, goal, start)
    model.train_on_batch(*regression(4))
    with pytest.raises(ValueError, match="same structure"):
        model.train_on_batch(*regression(4), sample_weight=np.ones(4))
    with pytest.warns(UserWarning, match="not saved"):
        model.save_weights(tmp_path / "a.weights.h5")
    model.compile("sgd", "mse")
    with pytest.warns(UserWarning, match="compiled again.*dropped"):
        model.train_on_batch(*regression(4))


def test_evaluate_runs_in_micro_batches_and_equals_the_plain_model():
    seen = []

    class Spy(layers.Layer):
        def call(self, x):
            seen.append(x.shape[0])
            return x

    compiling = {"run_eagerly": True, "metrics": ["mae"]}
    loss = keras.losses.MeanSquaredError("sum")
    model = accumulating(
        "model", lambda: mlp(Spy()), sgd, loss, compiling, steps=2, micro_batch_size=3
    )
    plain = ga.unwrap(model)
    expected = (
        plain.evaluate(*DATA, batch_size=16, verbose=0),
        plain.test_on_batch(*DATA),
    )
    seen.clear()
    found = model.evaluate(*DATA, batch_size=16, verbose=0), model.test_on_batch(*DATA)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert max(size or 0 for size in seen) == 3
    history = fit(model, DATA, 4, validation_data=DATA, validation_batch_size=16)
    assert history["val_loss"][0] == pytest.approx(
        plain.evaluate(*DATA, 16, verbose=0)[0]
    )


def test_a_batch_without_a_batch_axis_is_refused():
    with pytest.raises(ValueError, match="an array with a batch axis"):
        Window([(np.float32(1), np.float32(1))], None, Replicas())


def test_a_windows_batches_are_released_before_the_next_is_read(monkeypatch):
    windows, held = [], []

    class Watched(iterators.Batches):
        def append(self, batch):
            if not self:
                held.append(sum(map(len, windows)))
                windows.append(self)
            super().append(batch)

    monkeypatch.setattr(iterators, "Batches", Watched)
    fit(accumulating("model", steps=3), regression(), 4)
    assert held == [0] * 4


def test_data_that_ends_inside_a_window_reports_its_last_batch():
    ends = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(batch)
    )
    seven = (batch for batch in batches(regression(28), 4))
    fit(accumulating("model", steps=3), seven, callbacks=[note])
    assert ends == [2, 5, 6]


class EvaluatesFirst(keras.Sequential):
    def fit(self, x, y, *args, **kwargs):
        self.evaluate(x, y, verbose=0)
        super().fit(x, y, *args, **kwargs)
        return super().fit(x, y, *args, **kwargs)


def test_a_subclass_may_evaluate_first_and_fit_twice():
    compare(build=lambda: EvaluatesFirst([keras.Input((5,)), *mlp().layers]))


class WithUnusedLayer(keras.Model):
    def __init__(self):
        super().__init__()
        self.net, self.unused = mlp(), layers.Dense(1)

    def call(self, x):
        return self.net(x)


def test_validation_with_a_layer_that_is_never_built():
    compare(build=WithUnusedLayer, fitting=lambda: {"validation_data": DATA})


def test_validation_batch_size_by_position():
    model = accumulating("model", loss="dice", steps=3)
    arguments = 4, 1, 0, None, 0.0, DATA, False, None, None, 0, None, None, 10
    found = model.fit(*DATA, *arguments).history["val_loss"][0]
    assert found == pytest.approx(ga.unwrap(model).evaluate(*DATA, 10, verbose=0), 1e-5)


def aligned(array):
    """A copy at a multiple of 64 bytes, where the frameworks share its memory."""
    raw = np.zeros(array.nbytes + 64, "uint8")
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype)
    copy[:] = array.ravel()
    return copy.reshape(array.shape)


class Refills(Sequence):
    """Gives the same two arrays every time."""

    def __init__(self, size):
        super().__init__(size)
        self.batches = self.batches[: 40 // size]
        self.buffers = tuple(map(aligned, self.batches[0]))

    def __getitem__(self, index):
        for buffer, values in zip(self.buffers, self.batches[index], strict=True):
            buffer[:] = values
        return self.buffers


def test_a_loader_that_refills_one_buffer(monkeypatch):
    # Reading ahead would spoil the batches of a plain model too.
    if BACKEND == "tensorflow":
        monkeypatch.setattr("tensorflow.data.Dataset.prefetch", lambda data, *_: data)
    elif BACKEND == "jax":
        ahead = (
            "keras.src.backend.jax.trainer.JAXEpochIterator._one_batch_ahead_iterator"
        )
        monkeypatch.setattr(ahead, lambda _, batches: batches)
    goal, model = large(), accumulating("model", steps=5)
    fit(goal, (DATA[0][:40], DATA[1][:40]), 20)
    fit(model, Refills(4), callbacks=[waiting()])
    assert_exact(model, goal, 0)


def waiting():
    """On jax, even a plain model's step is still running as the next batch is read."""
    return keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: float(logs["loss"])
    )


def test_train_on_batch_with_one_buffer():
    goal, model, source = large(), accumulating("model", steps=5), Refills(4)
    goal.train_on_batch(DATA[0][:20], DATA[1][:20])
    for index in range(5):
        model.train_on_batch(*source[index])
    assert_exact(model, goal, 0)


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 12}])
def test_the_datas_epoch_ends_after_its_last_window(options):
    """A dataset may then shuffle in place, or mine with the trained weights."""
    model, updates = accumulating("model", steps=5), []
    model.optimizer.build(model.trainable_variables)

    class Watches(Sequence):
        def on_epoch_end(self):
            updates.append(int(model.optimizer.iterations))

    fit(model, Watches(4), epochs=2, **options)
    assert sorted(set(updates)) == [0, 3, 6]
    assert updates[-2:] == [3, 6]


@STRATEGIES
def test_steps_per_epoch_below_steps_warns(strategy):
    model = accumulating(strategy, steps=3)
    options = {"callbacks": [ga.FlushWindow()]}
    with pytest.raises(ga.InexactWarning, match=r"steps_per_epoch=2.* pass 6 for 2"):
        fit(model, endless(4), steps_per_epoch=2, **options)
    goal = large()
    fit(goal, DATA, 12, steps_per_epoch=2)
    fit(model, endless(4), steps_per_epoch=6, **options)
    assert_exact(model, goal, 0)
    # If that is all the data, the large batch would be as short.
    fit(model, regression(8), 4, steps_per_epoch=2, **options)
