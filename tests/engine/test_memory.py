"""From the first window on, nothing needs more than a micro-batch does."""

import inspect
import math

import keras
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from tests.shared.oracle import accumulating, fit, mlp, normal, python, regression

LENGTH, WIDTH, STEPS = 64, 3, 4
SAMPLE = LENGTH * WIDTH
X, Y = normal(STEPS, LENGTH, WIDTH), normal(STEPS, LENGTH, WIDTH, seed=1)


class Sizes:
    """The most elements that each piece of code has computed on at once."""

    def __init__(self):
        self.most = {}

    def note(self, name, x):
        # A trace that is only read computes nothing.
        frame = inspect.currentframe()
        while frame and not frame.f_code.co_filename.endswith("tracing.py"):
            frame = frame.f_back
        if frame is None and None not in x.shape:
            self.most[name] = max(self.most.get(name, 0), math.prod(x.shape))


class Spy(keras.Layer):
    def __init__(self, sizes, function=ops.tanh):
        super().__init__()
        self.note, self.function = sizes.note, function

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.note("layer", x)
        return self.function(x)


def picking(x):
    """Only numbers can show that each row stays where it is."""
    return ops.take(x, ops.arange(ops.shape(x)[0]), 0)


def mean(y, y_pred):
    return ops.mean(ops.square(y - y_pred))


def root(y, y_pred):
    return ops.sqrt(mean(y, y_pred))


def spread(y, y_pred):
    return ops.var(y - y_pred)


def centred():
    return layers.Lambda(lambda x: x - ops.max(x, 0), output_shape=lambda shape: shape)


# The route, the loss, a layer more, and the line that tells of the window's outputs.
ROUTES = {
    "sum": ("sum", "mse", layers.Identity, None),
    "batch norm": ("sum", "mse", layers.BatchNormalization, None),
    "linear totals": ("totals", mean, layers.Identity, None),
    "totals": ("totals", root, layers.Identity, None),
    "cache": ("cache", spread, layers.Identity, "Caching"),
    "slice": ("slice", mean, centred, "Slicing"),
}


@pytest.mark.usefixtures("no_budget")
@pytest.mark.parametrize("function", [ops.tanh, picking])
@pytest.mark.parametrize("case", ROUTES)
def test_no_layer_or_loss_gets_more_than_a_micro_batch(case, function, capsys):
    route, own_loss, more, line = ROUTES[case]
    sizes = Sizes()

    def loss(y, y_pred):
        sizes.note("loss", y_pred)
        return own_loss(y, y_pred)

    inside = [layers.Dense(WIDTH), Spy(sizes, function), layers.Dense(WIDTH), more()]
    network = keras.Sequential([keras.Input((LENGTH, WIDTH)), *inside])
    model = ga.get_accumulator(
        "model", network, steps=STEPS, normalization="exact_batch"
    )
    model.compile("sgd", own_loss if own_loss == "mse" else loss)
    fit(model, (X, Y), 1)
    assert sizes.most["layer"] == SAMPLE
    if line:
        assert line in capsys.readouterr().out
    else:
        assert sizes.most.get("loss", 0) <= SAMPLE
    assert ga.verify(model, X, Y, batch_size=1).route.startswith(route)


def test_a_layer_of_one_length_is_read_and_computes_on_no_second_sample():
    sizes = Sizes()
    spy = Spy(sizes, lambda x: ops.reshape(x, (-1, 8, 8, WIDTH)) + ops.ones((8, 1)))
    inputs = keras.Input((LENGTH, WIDTH))
    spy.compute_output_shape = lambda _: (None, 8, 8, WIDTH)
    network = keras.Model(inputs, ops.mean(spy(layers.Dense(WIDTH)(inputs)), (1, 2)))
    model = accumulating("model", lambda: network, steps=STEPS)
    fit(model, (X, Y[:, 0]), 1)
    assert sizes.most["layer"] == SAMPLE


UNDER_A_CAP = """
import sys
import keras
from keras import layers, ops
import gradient_accumulator as ga
from benchmarks import common, device_memory

way, size, *room = sys.argv[1:]
device = device_memory.device()
if room:
    device.cap(float(*room), device.total())

class Block(keras.Layer):
    def call(self, x):
        return ops.reshape(ops.tanh(x), (-1, 2**12, x.shape[-1]))

wide = [layers.Dense(2**12), Block(), layers.GlobalAveragePooling1D(), layers.Dense(1)]
model = keras.Sequential([keras.Input((2**12, 2)), *wide])
if way == "ours":
    model = ga.get_accumulator("model", model, steps=4)
model.compile("sgd", "mse")
x, y = common.normal(4, 2**12, 2), common.normal(4, 1)
print(device.peak(lambda: common.timed_fit(model, x, y, batch_size=int(size))))
"""


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpu")
def test_it_trains_under_a_cap_that_plain_keras_just_fits_in():
    def run(*arguments):
        return python(UNDER_A_CAP, *arguments, MALLOC_MMAP_THRESHOLD_="65536")

    room = 1.2 * float(run("plain", 1).stdout.split()[-1]) + 40
    while run("plain", 1, room).returncode:
        room *= 1.2
        assert room < 2000
    assert run("plain", 4, room).returncode
    done = run("ours", 1, room)
    assert done.returncode == 0, done.stderr[-2000:]


def full(*_):
    raise MemoryError


def note_of(model, data=None):
    with pytest.raises(MemoryError) as caught:
        fit(model, data or regression(12), 4)
    (note,) = (x for x in caught.value.__notes__ if "ran out of memory" in x)
    return note


def test_a_full_memory_in_a_probe_names_the_layer_and_a_remedy_that_works():
    class Fussy(keras.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return full() if x.shape[0] == 2 else x

    def build():
        return mlp(Fussy(name="fussy"))

    note = note_of(accumulating("model", build, steps=3))
    assert "tried 'fussy' on a few made-up samples" in note
    assert "`coupled_loss=False`" in note
    model = accumulating("model", build, steps=3, coupled_loss=False)
    fit(model, regression(12), 4)
    assert int(model.optimizer.iterations) == 1


def test_a_full_memory_in_the_update_does_not_blame_the_micro_batch():
    note = note_of(accumulating("model", steps=3, clipper=full))
    assert "it made the update" in note
    assert "Train fewer weights" in note
