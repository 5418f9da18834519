"""torch's accelerators, with stand-ins for their generators, threads and waits."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._backends import backend
from tests.shared.oracle import (
    accumulating,
    compare,
    fit,
    mlp,
    normal,
    normed,
    only_on,
    regression,
    sgd,
    tagger,
    tokens,
)
from tests.shared.trainers import encoder, wrapped
from tests.shared.trainers import framework as torch

pytestmark = only_on("torch", because="it is about torch's devices")
SPARSE = "sparse_categorical_crossentropy"


class Accelerator:
    """Has dropout draw from a generator that only the device's module can reach."""

    def __init__(self, kind, monkeypatch):
        self.kind, self.masks = kind, set()
        self.generator = generator = torch.Generator().manual_seed(0)
        functions = {
            "device_count": lambda: 1,
            "is_initialized": lambda: True,
            "get_rng_state": lambda device: generator.get_state(),
            "set_rng_state": lambda state, device: generator.set_state(state),
            "manual_seed": generator.manual_seed,
            "manual_seed_all": generator.manual_seed,
        }
        module, device = getattr(torch, kind), torch.device(kind)
        # A function that the real module lacks must be missing here too.
        for name in functions.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, functions[name])
        monkeypatch.setattr(torch.nn.functional, "dropout", self.dropout)
        monkeypatch.setattr(
            torch.accelerator, "current_accelerator", lambda *_, **__: device
        )

    def dropout(self, inputs, p, **_):
        noise = torch.rand(inputs.shape, generator=self.generator)
        if not inputs.is_meta:
            self.masks.add(noise.numpy().tobytes())
        return inputs * (noise.to(inputs.device) > p) / (1 - p)


@pytest.fixture(params=["mps", "xpu"])
def accelerator(request, monkeypatch, on_cpu):
    return Accelerator(request.param, monkeypatch)


@pytest.mark.parametrize("route", ["Dice", "exact batch norm", "own step"])
def test_a_second_pass_draws_the_masks_of_the_first(route, accelerator):
    x, y = regression(48)
    if route == "Dice":
        model = accumulating(
            "model", lambda: mlp(layers.Dropout(0.5)), sgd, "dice", steps=3
        )
    elif route == "own step":
        model, x = wrapped(lambda: encoder(layers.Dropout(0.5))), (x, x)
    else:
        options = {"steps": 3, "normalization": "exact_batch"}
        middle = layers.Dropout(0.5), layers.BatchNormalization()
        model = accumulating("model", lambda: normed(*middle), **options)
    fit(model, (x, y), 4)
    accelerator.masks.clear()
    fit(model, (x, y), 4)
    assert len(accelerator.masks) == 12


def test_a_draw_on_the_device_is_found_while_its_weight_is_zero(accelerator):
    class Noise(keras.Layer):
        def call(self, x):
            rows.append(len(x))
            return x + 0 * torch.rand(x.shape, generator=accelerator.generator)

    rows, before = [], accelerator.generator.get_state()
    ga.get_accumulator("layer", Noise(), micro_batch_size=4)(normal(11, 5))
    assert rows[-1] == 11
    # The probe's own draws have been undone.
    expected = torch.Generator().set_state(before)
    torch.rand((11, 5), generator=expected)
    assert torch.equal(accelerator.generator.get_state(), expected.get_state())


def test_an_accelerator_that_is_not_in_use_is_not_started(monkeypatch):
    Accelerator("xpu", monkeypatch)
    monkeypatch.setattr(torch.xpu, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.xpu, "get_rng_state", lambda _: pytest.fail("started"))
    compare(loss="dice", route="cache")


def test_every_pass_runs_under_the_devices_autocast(accelerator):
    class Watching(keras.Layer):
        def call(self, x):
            seen.add(torch.is_autocast_enabled(accelerator.kind))
            return x * x

    seen, x = set(), torch.ones(11, 5, requires_grad=True)
    with torch.autocast(accelerator.kind, torch.float16):
        outputs = ga.get_accumulator("layer", Watching(), micro_batch_size=4)(x)
    outputs.sum().backward()
    assert seen == {True}


def test_a_backward_pass_in_autograds_own_thread_draws_the_same():
    class Noise(keras.Layer):
        def call(self, x):
            return x * keras.random.normal(x.shape)

    x = ops.ones((11, 5)).requires_grad_()
    outputs = ga.get_accumulator("layer", Noise(), micro_batch_size=4)(x)
    # For a tensor on an accelerator, autograd goes to another thread by itself.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(outputs.sum().backward).result()
    assert torch.equal(x.grad, outputs)


@pytest.mark.parametrize("store", ["memory", "file"])
def test_only_the_callers_thread_moves_a_tensor(store, tmp_path, monkeypatch, on_cpu):
    threads, to_bytes = {"out": set(), "back": set()}, backend.buffers.to_bytes

    def noting(way, function, argument):
        threads[way].add(threading.current_thread())
        return function(argument)

    def moved(tensor):
        data, rebuild = noting("out", to_bytes, tensor)
        return data, lambda data: noting("back", rebuild, data)

    monkeypatch.setattr(backend.buffers, "to_bytes", moved)
    monkeypatch.setattr(backend.buffers, "is_on_host", lambda _: False)
    store = str(tmp_path) if store == "file" else store
    compare(
        build=normed, normalization=ga.get_normalization("exact_batch", store=store)
    )
    assert threads["out"] == threads["back"] == {threading.current_thread()}


def test_the_probe_has_the_callers_device_and_stream(monkeypatch, on_cpu):
    class Watching(keras.Layer):
        def call(self, x):
            seen.add((own.device, own.stream, torch.get_default_device().type))
            return x

    @contextlib.contextmanager
    def stream(chosen):
        own.stream = chosen
        yield

    # As for CUDA, each thread has a current device and a current stream.
    own, seen = type("Own", (threading.local,), {"device": 0, "stream": 0})(), set()
    monkeypatch.setattr(torch.cpu, "current_device", lambda: own.device)
    monkeypatch.setattr(torch.cpu, "set_device", lambda x: setattr(own, "device", x))
    monkeypatch.setattr(torch.cpu, "current_stream", lambda: own.stream)
    monkeypatch.setattr(torch.cpu, "stream", stream)
    own.device, own.stream, x = 1, 2, torch.ones(11, 5)
    with torch.device("meta"):
        ga.get_accumulator("layer", Watching(), micro_batch_size=4)(x)
    assert seen == {(1, 2, "meta")}


def precision():
    """torch's newer switches, and the older settings unless it refuses to read them."""
    kinds = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    values = [x.fp32_precision for x in (*kinds, torch.backends.cudnn.conv)]
    with contextlib.suppress(RuntimeError):
        values.append(torch.backends.cudnn.allow_tf32)
        values.append(torch.get_float32_matmul_precision())
    return values


@pytest.mark.parametrize("way", ["older", "newer"])
def test_the_probe_uses_all_digits_and_leaves_the_settings_as_they_were(way):
    class Watching(keras.Layer):
        def call(self, x):
            seen.append(precision())
            return x

    seen = []
    try:
        if way == "older":
            torch.set_float32_matmul_precision("medium")
        else:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        before = precision()
        ga.get_accumulator("layer", Watching(), micro_batch_size=4)(normal(11, 5))
        assert seen[0] == ["ieee", "ieee", "ieee", False, "highest"]
        assert seen[-1] == precision() == before
    finally:
        torch.set_float32_matmul_precision("highest")


@contextlib.contextmanager
def counting_reads(*on_host):
    """Lists the calls that would make the host wait for a tensor on a device.

    Only the variables that are `on_host` say that they are.
    """
    names = {"item", "tolist", "numpy", "__array__", "equal"}
    names |= {"__bool__", "__float__", "__int__", "__index__"}

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function == torch.Tensor.is_cpu.__get__:
                return any(args[0] is variable.value for variable in on_host)
            if function.__name__ in names:
                reads.append(function.__name__)
            return function(*args, **(kwargs or {}))

    reads = []
    with Counting():
        yield reads


def two_taggers():
    inputs = keras.Input((None,), dtype="int32")
    x = layers.Embedding(7, 4, mask_zero=True)(inputs)
    return keras.Model(inputs, [layers.Dense(3, "softmax")(x) for _ in range(2)])


def own_loss(y, y_pred):
    return ops.mean(ops.square(y - y_pred), -1)


def own_tagging_loss(y, y_pred):
    return keras.losses.sparse_categorical_crossentropy(y, y_pred)


def averaging():
    return ga.MovingAverage(ga.get_accumulator("optimizer", sgd(), steps=4))


IDS, TAGS = tokens(48)
TWO = {"build": two_taggers, "data": (IDS, (TAGS, TAGS))}
LOGS = {"clipper": "auto", "monitor": ["gradient_norm", "noise_scale", "clipped"]}
# The strategy, its options, and the reads in a window.
SUMMED = {
    "plain": ("model", {}, 0),
    "a mask": ("model", {"build": tagger, "loss": SPARSE, "data": (IDS, TAGS)}, 0),
    "two denominators": ("model", {**TWO, "loss": [SPARSE] * 2}, 0),
    "a clipper and logs": ("model", LOGS, 0),
    "an own loss": ("model", {"loss": own_loss}, 1),
    "two own losses": ("model", {**TWO, "loss": [own_tagging_loss] * 2}, 1),
    "skipping": ("model", {"skip_nonfinite": True}, 1),
    "optimizer": ("optimizer", {}, 0),
    "optimizer, skipping": ("optimizer", {"skip_nonfinite": True}, 1),
    "optimizer, a schedule": ("optimizer", {"steps": {0: 4, 99: 2}}, 1),
    "optimizer, averaged": ("optimizer", {"averaged": True}, 1),
}


@pytest.mark.parametrize("case", SUMMED)
def test_a_summed_window_waits_for_the_device_at_most_once(case):
    strategy, options, expected = SUMMED[case]
    options = {"steps": 4, **options}
    data, is_averaged = options.pop("data", regression(48)), options.pop("averaged", 0)
    model = accumulating(strategy, **options)
    if is_averaged:
        model.compile(averaging(), "mse")
    fit(model, data, 4)
    marks, names = [], ("pending_steps", "given", "skipped_windows")
    on_host = [v for v in model.optimizer.variables if v.name in names]
    mark = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: marks.append(len(reads))
    )
    with counting_reads(*on_host) as reads:
        fit(model, data, 4, callbacks=[mark])
    # A callback gets no logs at a batch's start, and these two are a window apart.
    calls = len(marks) // 3
    assert marks[2 * calls] - marks[calls] == expected


def test_a_gradient_sum_never_waits_for_its_count():
    variable, means = keras.Variable(0.0), []
    sums = ga.GradientSum([variable])
    sums.add([ops.ones(())])
    with counting_reads(sums.count) as reads:
        for _ in range(5):
            sums.add([ops.ones(())])
            sums.every(3, means.append)
    assert (len(means), reads) == (2, [])


def test_what_the_host_decides_on_is_kept_there():
    # A device that holds no data stands in for an accelerator.
    with keras.device("meta"):
        variable = keras.Variable(0.0)
        optimizer = ga.get_accumulator("optimizer", steps=2, skip_nonfinite=True)
        optimizer.build([variable])
        variables = [*optimizer.variables, *ga.GradientSum([variable]).variables]
    on_host = {v.name for v in variables if v.value.is_cpu}
    assert on_host == {"pending_steps", "given", "skipped_windows", "count"}


WRITES = ["add", "clear", "assign", "through data", "new data", "stateless"]


@given(st.lists(st.sampled_from(WRITES), max_size=8))
def test_the_host_sees_every_write_to_a_count(writes):
    sums, count = ga.GradientSum([keras.Variable(0.0)]), 0
    for write in writes:
        if write == "add":
            sums.add([ops.ones(())])
        elif write == "clear":
            sums.clear()
        elif write == "assign":
            sums.count.assign(7)
        elif write == "through data":
            sums.count.value.data.fill_(7)
        elif write == "new data":
            sums.count.value.data = torch.tensor(7, dtype=torch.int32)
        else:
            with keras.StatelessScope():
                sums.add([ops.ones(())])
        count = {"add": count + 1, "clear": 0, "stateless": count}.get(write, 7)
        assert backend.buffers.control_value(sums.count) == count


def test_an_optimizer_loads_in_inference_mode(tmp_path):
    model = accumulating("optimizer", steps={0: 2, 1: 3})
    for _ in range(3):
        model.train_on_batch(*regression(4))
    model.save(tmp_path / "a.keras")
    with torch.inference_mode():
        loaded = keras.saving.load_model(tmp_path / "a.keras")
        assert (loaded.optimizer.steps, loaded.optimizer.pending_steps) == (3, 1)


def test_a_failed_attempt_is_freed_before_the_next():
    class Hungry(keras.Layer):
        def call(self, x):
            held.append(sum(reference() is not None for reference in made))
            made.append(weakref.ref(activation := ops.tanh(x)))
            if len(x) > 4 and not x.is_meta:
                raise RuntimeError("MPS backend out of memory")
            return activation

    made, held = [], []
    options = {"micro_batch_size": "auto", "coupled_loss": False}
    model = accumulating("model", lambda: mlp(Hungry()), **options)
    gc.disable()
    try:
        fit(model, regression(16), 16)
    finally:
        gc.enable()
    assert model.micro_batch_size == 4
    assert held[-4:] == [0] * 4


def bad_calls(index, chance):
    """Calls that a GPU asserts against, if `index` is 3 or `chance` is NaN."""
    x, ids, p = ops.ones((3, 3)), ops.array([0, index], "int64"), ops.full((3,), chance)
    functional = torch.nn.functional
    return {
        "embedding": lambda: functional.embedding(ids, x),
        "gather": lambda: x.gather(1, ids[None]),
        "index_add": lambda: x.index_add(0, ids, x[:2]),
        "scatter": lambda: x.clone().scatter_(1, ids[None], 2.0),
        "index": lambda: x[:, ids],
        "index_put": lambda: x.index_put((ids,), x[:2]),
        "multinomial": lambda: torch.multinomial(p, 1),
        "bernoulli": lambda: torch.bernoulli(p),
        "cross_entropy": lambda: functional.cross_entropy(x[:2], ids),
        "binary_cross_entropy": lambda: functional.binary_cross_entropy(p, x[0]),
    }


def test_a_run_that_only_tries_keeps_bad_values_from_the_kernels():
    """On a GPU, a kernel's assertion would fail every later call in the process."""
    from gradient_accumulator._backends.torch.assertions import RaisingOnHost

    for name, call in bad_calls(3, float("nan")).items():
        with pytest.raises((IndexError, RuntimeError)) as caught, RaisingOnHost():
            call()
        assert any(entry.name == "_check" for entry in caught.traceback), name
    for name, call in bad_calls(2, 0.5).items():
        torch.manual_seed(0)
        expected = call()
        torch.manual_seed(0)
        with RaisingOnHost():
            assert torch.equal(call(), expected), name
