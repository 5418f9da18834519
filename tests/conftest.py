import contextlib
import gc
import os
import types

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# With oneDNN, TensorFlow waits ten seconds before it gives up on an allocation.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
# Each worker has one core, which an idle thread of torch's would spin on.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The models are tiny, so compiling is what takes the time.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# On a GPU, TensorFloat-32 would round the reference by more than the limit for exact.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

BACKEND = keras.backend.backend()

if BACKEND == "tensorflow":
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")
    # Each worker has one core, and the models are too small to share out.
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.debugging.disable_traceback_filtering()
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0],
        [tf.config.LogicalDeviceConfiguration()] * 2,
    )
    # Closing an iterator waits for its autotuner to wake, which can take a minute.
    # Every iterator passes its dataset through this method.
    untuned = tf.data.Options()
    untuned.autotune.enabled = False
    tf.data.Dataset._apply_debug_options = lambda data: data.with_options(untuned)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--no-shortcuts",
        action="store_true",
        help="on TensorFlow, compile and optimize all, and use Keras's array pipeline",
    )
    parser.addoption(
        "--both-strategies",
        action="store_true",
        help="hold the optimizer strategy to each case of the model strategy too",
    )


def pytest_configure(config):
    # Not in `pyproject.toml`, where it would import the package ahead of coverage.
    inexact = "error::gradient_accumulator.InexactWarning"
    config.addinivalue_line("filterwarnings", inexact)
    if BACKEND == "tensorflow" and not config.option.no_shortcuts:
        # Optimizing a tiny graph takes longer than all of its runs.
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk the frameworks'.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks as `core` each test's first case for each strategy and plugin."""
    seen = set()
    for item in items:
        case = item.callspec.params if hasattr(item, "callspec") else {}
        key = item.function, str(case.get("strategy")), str(case.get("name"))
        if key not in seen:
            item.add_marker("core")
        elif item.get_closest_marker("wide"):
            item.add_marker("slow")
        seen.add(key)


@pytest.fixture(autouse=True)
def _shortcuts(request, monkeypatch):
    """Spares a test on TensorFlow the work that it isn't about."""
    from tests.shared import oracle
    from tests.shared.oracle import DEFAULT_MODE

    marks = {mark.name for mark in request.node.iter_markers()}
    # A test with one of these fixtures counts what a single training does.
    counts = {"capsys", "probed", "work"} & set(request.fixturenames)
    if request.config.option.both_strategies and not counts:
        monkeypatch.setattr(oracle, "DEFAULT_STRATEGIES", ["optimizer", "model"])
    if BACKEND != "tensorflow" or request.config.option.no_shortcuts:
        return
    if "eager" in marks and "core" not in marks:
        monkeypatch.setitem(DEFAULT_MODE, "run_eagerly", True)
    if request.path.name != "test_inputs.py":
        monkeypatch.setattr(ArrayDataAdapter, "get_tf_dataset", plain_batches)


def plain_batches(adapter, stock=ArrayDataAdapter.get_tf_dataset):
    """Keras's own pipeline for arrays takes longer to set up than most fits to run."""
    arrays = keras.tree.lists_to_tuples(adapter._inputs)
    is_plain = all(isinstance(x, np.ndarray) for x in keras.tree.flatten(arrays))
    if adapter._shuffle or not is_plain:
        return stock(adapter)
    return tf.data.Dataset.from_tensor_slices(arrays).batch(adapter._batch_size)


@pytest.fixture(scope="session")
def mirrored():
    """One for the process: a second would reuse its collective keys."""
    if BACKEND != "tensorflow":
        pytest.skip("tf.distribute belongs to the TensorFlow backend")
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture
def on_cpu():
    """For a test in which CPUs stand in for other devices, or for several."""
    from gradient_accumulator._backends import backend

    if not backend.buffers.is_on_host(keras.ops.zeros(())):
        pytest.skip("it needs the CPU as Keras's device")


@pytest.fixture
def two_devices(request):
    if BACKEND == "torch":
        pytest.skip("torch has one device for each process: see `test_processes.py`")
    if BACKEND == "tensorflow":
        yield request.getfixturevalue("mirrored").scope
        return
    request.getfixturevalue("on_cpu")
    distribution = keras.distribution.DataParallel(
        devices=keras.distribution.list_devices()
    )
    assert len(distribution.device_mesh.devices) == 2

    def scope():
        keras.distribution.set_distribution(distribution)
        return contextlib.nullcontext()

    yield scope
    keras.distribution.set_distribution(None)


@pytest.fixture
def launch():
    from benchmarks import launch

    if not launch.can_isolate():
        end = pytest.fail if os.environ.get("MUST_RUN_PROCESSES") else pytest.skip
        end("processes listen on every interface, and can't be isolated here")
    return launch.launch


@pytest.fixture
def no_budget(monkeypatch):
    """Has every model count as having large outputs."""
    monkeypatch.setattr("gradient_accumulator._engine.choose.BUDGET", 0)


@pytest.fixture
def disk(monkeypatch, tmp_path):
    """Has "auto" keep nothing in memory. Its `free` is the disk's free bytes."""
    usage = types.SimpleNamespace(free=2**40)
    space = "gradient_accumulator._engine.segments.space"
    monkeypatch.setattr(f"{space}._IN_MEMORY", 0)
    monkeypatch.setattr(
        "gradient_accumulator._engine.segments.space._LEAST_IN_MEMORY", 0
    )
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return usage


@pytest.fixture
def allows_tf32():
    """Allows TensorFloat-32, and gives a function that tells whether it still is."""
    framework = pytest.importorskip(BACKEND)
    if BACKEND == "tensorflow":
        yield framework.config.experimental.tensor_float_32_execution_enabled
    elif BACKEND == "jax":
        # Unlike jax's context manager, this holds in all threads, as a device's does.
        framework.config.update("jax_default_matmul_precision", "tensorfloat32")
        yield lambda: framework.config.jax_default_matmul_precision != "highest"
        framework.config.update("jax_default_matmul_precision", "highest")
    else:
        kinds = framework.backends.cuda.matmul, framework.backends.cudnn.conv
        framework.set_float32_matmul_precision("high")
        yield lambda: any(kind.fp32_precision == "tf32" for kind in kinds)
        framework.set_float32_matmul_precision("highest")


@pytest.fixture
def policy():
    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True)
def _own_registries(monkeypatch):
    """What a test registers ends with the test."""
    from gradient_accumulator import clippers, normalization, strategies

    for package in (clippers, normalization, strategies):
        registry = vars(package)["_contract"].registry
        monkeypatch.setattr(registry, "_plugins", dict(vars(registry)["_plugins"]))


@pytest.fixture
def cuts(monkeypatch):
    """For each window that runs, the lengths that its micro-batches' inputs have."""
    from gradient_accumulator._engine.summing.sweeper import Sweeper

    found, accumulate = [], Sweeper.accumulate

    def length(batch):
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        x = next(iter(x.inputs.values())) if hasattr(x, "inputs") else x
        return max(a.shape[1] for a in keras.tree.flatten(x) if len(a.shape) > 1)

    def noting(sweeper, objective, window, plan):
        found.append(list(map(length, window.micro_batches)))
        return accumulate(sweeper, objective, window, plan)

    monkeypatch.setattr(Sweeper, "accumulate", noting)
    return found


@pytest.fixture
def sizes(monkeypatch):
    """The rows that each call of a `Counted` layer has had."""
    from tests.shared.levels import Counted

    monkeypatch.setattr(Counted, "sizes", [])
    return Counted.sizes


@pytest.fixture
def chunks(monkeypatch):
    """Has every head count as large, with chunks of `SIZE`. Notes each route."""
    from gradient_accumulator._engine.executors.summed import SumExecutor

    noted, run = types.SimpleNamespace(SIZE=5, routes=[]), SumExecutor.run

    def noting(executor, route, *arguments):
        finish = run(executor, route, *arguments)
        noted.routes.append(route)
        return finish

    engine = "gradient_accumulator._engine"
    monkeypatch.setattr(f"{engine}.deferred.head.LARGE", 1)
    monkeypatch.setattr(f"{engine}.head.chunks.chunk_size", lambda *_: noted.SIZE)
    monkeypatch.setattr(SumExecutor, "run", noting)
    return noted
