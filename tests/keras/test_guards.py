"""Each change to a private part of Keras stops training with one clear error."""

import functools
import inspect
import pickle
import re
import runpy
import sys
import tempfile
import textwrap
import types

import keras
import pytest
from keras import layers, losses
from keras.optimizers import LossScaleOptimizer
from keras.src.backend.common import global_state, variables
from keras.src.layers import layer as layer_module
from keras.src.legacy.saving import saving_options
from keras.src.losses import loss as loss_module
from keras.src.saving import saving_lib
from keras.src.saving.serialization_lib import SerializableDict
from keras.src.trainers import compile_utils
from keras.src.trainers.data_adapters import array_data_adapter
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.utils.tracking import Tracker

import gradient_accumulator as ga
from gradient_accumulator._keras import compiled, guards, loop, patching
from gradient_accumulator._keras import variables as variables_of
from tests.shared.models import Penalty, labelled, segmenter
from tests.shared.oracle import (
    ROOT,
    accumulating,
    compare,
    fit,
    flat,
    mlp,
    normed,
    only_on,
    regression,
    sgd,
)
from tests.shared.totals import Hiding
from tests.shared.updates import OwnEvaluate, scaled

pytestmark = pytest.mark.filterwarnings("ignore::gradient_accumulator.InexactWarning")
SOURCES = sorted((ROOT / "gradient_accumulator" / "_keras").glob("*.py"))
DATA, EAGER = regression(8), {"run_eagerly": True}
TENSORFLOW = only_on("tensorflow", because="only its Keras backend has this")
JAX = only_on("jax", because="only its Keras backend has this")


@pytest.fixture(autouse=True)
def _without_lasting_hooks():
    """They hold on to the methods of Keras that these tests replace."""

    def remove():
        for name in ("fit", "train_on_batch"):
            vars(patching)["_remove"]((id(keras.Model), name), patching.keep)

    remove()
    yield
    remove()


def refused(what):
    version, tested = re.escape(keras.__version__), "3.15 to 3.16"
    message = rf"(?s)Keras {version}: .*{what}.*tested on Keras {tested}"
    return pytest.raises(RuntimeError, match=message)


class Hidden:
    """An attribute that Keras can still use, but the library can't, as if renamed."""

    def __init__(self, name, inherited):
        self.name, self.inherited = name, inherited

    def __get__(self, owner, cls=None):
        if sys._getframe(1).f_globals["__name__"].startswith("gradient_accumulator"):
            raise AttributeError(self.name)
        if self.name in getattr(owner, "__dict__", ()):
            return vars(owner)[self.name]
        if self.inherited is None:
            raise AttributeError(self.name)
        return self.inherited.__get__(owner, cls)

    def __set__(self, owner, value):
        vars(owner)[self.name] = value

    def __delete__(self, owner):
        del vars(owner)[self.name]


def hide(monkeypatch, owner, name):
    if inspect.ismodule(owner):
        cls = type("Module", (types.ModuleType,), {name: Hidden(name, None)})
        monkeypatch.setattr(owner, "__class__", cls)
    else:
        hidden = Hidden(name, inspect.getattr_static(owner, name, None))
        monkeypatch.setattr(owner, name, hidden, raising=False)


def rewrite(monkeypatch, owner, name, old, new):
    """Replaces a function of Keras by one whose source says `new` for `old`."""
    function = inspect.getattr_static(owner, name)
    function = inspect.unwrap(getattr(function, "fget", function))
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    # A keyword argument keeps its name.
    source = re.sub(re.escape(old) + "(?!=[a-z_]+,)", new, source)
    source = source.replace("super()", "super(_owner, self)")
    # As a module of Keras, in which what the library patches is looked up as usual.
    monkeypatch.setitem(function.__globals__, "_owner", owner)
    made = {}
    exec(source, function.__globals__, made)
    monkeypatch.setattr(owner, name, made[name])


def defining(cls, name):
    return next(base for base in cls.__mro__ if name in vars(base))


def training(strategy="model", build=mlp, data=DATA, fitting=None, **options):
    def run():
        model = accumulating(strategy, build, compiling=EAGER, steps=2, **options)
        fit(model, data, 4, **(fitting or {}))

    return run


def converting(build=normed):
    def run():
        model = build()
        model.compile("sgd", "mse")
        ga.get_accumulator("layer", model, steps=2)

    return run


def functional():
    inputs = keras.Input((5,))
    return keras.Model(inputs, layers.BatchNormalization()(inputs))


def two_outputs():
    inputs = keras.Input((5,))
    return keras.Model(inputs, [layers.Dense(2)(inputs) for _ in range(2)])


def verifying():
    ga.verify(accumulating("model", steps=2), *DATA)


def with_metric():
    fit(
        accumulating("model", compiling={**EAGER, "metrics": ["mae"]}, steps=2), DATA, 4
    )


def pickling():
    pickle.dumps(accumulating("model", steps=2))


def reloading():
    model = ga.get_accumulator("layer", normed(), steps=2)
    with tempfile.TemporaryDirectory() as folder:
        model.save_weights(f"{folder}/a.weights.h5")
        model.load_weights(f"{folder}/a.weights.h5")


def regrouping():
    """As if other processes trained too."""
    model = accumulating("model", steps=2)
    vars(model)["_has_own_data"] = lambda: True
    fit(model, DATA, 4)


def old_norm():
    ga.AccumBatchNormalization()(DATA[0])


plain = training()
exact = training(build=normed, normalization="exact_batch")
swept = training(
    build=normed, normalization=ga.get_normalization("exact_batch", store=None)
)
in_layer = training("optimizer", lambda: ga.get_accumulator("layer", normed(), steps=2))
flushing = training("optimizer", OwnEvaluate, fitting={"callbacks": [ga.FlushWindow()]})
by_weight = training(
    data=(*DATA, DATA[0][:, 0] ** 2), loss=losses.Huber(1.0, "mean_with_sample_weight")
)
overflow = training(
    data=(DATA[0], DATA[1] * 1e38), optimizer=scaled, skip_nonfinite=True
)
adding = functools.partial(training, build=lambda: mlp(Penalty(keras.ops.sum)))
coupled = training(
    build=lambda: mlp(layers.ActivityRegularization(1.0)), coupled_loss=True
)
with_totals = training(build=Hiding, loss=None)
TRAINER = defining(keras.Model, "fit")
(ITERATOR,) = (
    x for x in EpochIterator.__subclasses__() if x.__module__ == TRAINER.__module__
)

# Each private name, the class or module that has it, and a program that needs it.
NAMES = [
    ("_flatten_layers", keras.Layer, plain),
    ("_trainable_variables", keras.Layer, converting()),
    ("_non_trainable_variables", keras.Layer, exact),
    ("_layers", keras.Layer, converting()),
    ("_trainable", keras.Layer, converting()),
    ("_tracker", keras.Layer, converting()),
    ("config", Tracker, converting()),
    ("stored_ids", Tracker, converting()),
    ("_post_build", keras.Layer, converting()),
    ("_run_through_graph", keras.Function, exact),
    ("_inbound_nodes", keras.Operation, swept),
    ("_moments", layers.BatchNormalization, exact),
    ("_seed_generators", keras.Layer, plain),
    ("_value", keras.Variable, plain),
    (
        "_autocast",
        keras.Variable,
        lambda: variables_of.is_autocast(keras.Variable(0.0)),
    ),
    ("_layout", keras.Variable, lambda: variables_of.layout_of(keras.Variable(0.0))),
    ("get_current_value", keras.StatelessScope, in_layer),
    ("state_mapping", keras.StatelessScope, in_layer),
    ("reduce_weighted_values", loss_module, plain),
    ("scale_loss_for_distribution", loss_module, plain),
    ("unscale_loss_for_distribution", loss_module, with_totals),
    ("apply_mask", loss_module, by_weight),
    ("fn", losses.Huber.__base__, plain),
    ("_fn", keras.metrics.MeanMetricWrapper, with_metric),
    ("_clear_losses", keras.Layer, adding(coupled_loss=False)),
    ("_nodes_by_depth", keras.Function, adding()),
    ("_outputs_struct", keras.Function, adding()),
    ("can_convert_arrays", array_data_adapter, verifying),
    ("_compile_config", keras.Model, converting()),
    ("config", SerializableDict, converting()),
    ("_loss_tracker", keras.Model, plain),
    ("_compile_metrics", keras.Model, plain),
    ("_compile_loss", keras.Model, plain),
    ("_flat_losses", compile_utils.CompileLoss, plain),
    ("loss", compile_utils.CompileLoss.Loss, plain),
    (
        "metrics",
        compile_utils.CompileLoss,
        training(build=two_outputs, data=(DATA[0], [DATA[1]] * 2), loss=["mse"] * 2),
    ),
    ("steps_per_execution", EpochIterator, plain),
    ("steps_per_epoch", EpochIterator, plain),
    ("data_adapter", EpochIterator, plain),
    ("num_batches", EpochIterator, plain),
    ("on_epoch_end", array_data_adapter.ArrayDataAdapter, plain),
    ("has_path", saving_lib.H5IOStore, reloading),
    ("_reduction_axes", layers.BatchNormalization, old_norm),
    ("catch_stop_iteration", ITERATOR, plain),
    ("_eval_epoch_iterator", keras.Model, training(fitting={"validation_data": DATA})),
    ("_unpickle_model", keras.Model, pickling),
    ("_get_metrics_result_or_logs", TRAINER, flushing),
    ("_trainable_variables", keras.Optimizer, training("optimizer")),
    (
        "_model_variables_moving_average",
        keras.Optimizer,
        training("optimizer", optimizer=lambda: LossScaleOptimizer(sgd(use_ema=True))),
    ),
    ("_stateful_handle_non_finite_grads", LossScaleOptimizer, overflow),
    pytest.param(
        "_functional",
        keras.Sequential,
        exact,
        marks=only_on("tensorflow", "jax", because="torch finds it as a submodule"),
    ),
    pytest.param(
        "_remat_mode",
        keras.Layer,
        training(coupled_loss=True),
        marks=only_on("torch", because="only it records a network"),
    ),
    pytest.param(
        "_initialize_ddp",
        TRAINER,
        lambda: compiled.distribute(mlp()),
        marks=pytest.mark.skipif(
            not compiled.knows_of_processes(), reason="Keras has it on torch, from 3.16"
        ),
    ),
    pytest.param("_all_reduce_sum_gradients", keras.Optimizer, plain, marks=TENSORFLOW),
    pytest.param("_maybe_symbolic_build", TRAINER, plain, marks=JAX),
    pytest.param("_losses_override", keras.Layer, coupled, marks=JAX),
    pytest.param("_get_iterator", ITERATOR, regrouping, marks=JAX),
    pytest.param("_jax_state_synced", keras.Model, plain, marks=JAX),
    pytest.param(
        "_symbolic_build",
        TRAINER,
        verifying,
        marks=only_on("jax", "torch", because="on TensorFlow, the first trace builds"),
    ),
]


@pytest.mark.parametrize(("name", "owner", "program"), NAMES)
def test_a_renamed_name(name, owner, program, monkeypatch):
    hide(monkeypatch, owner, name)
    with refused(f"`{name}` is gone"):
        program()


def test_every_name_that_the_library_looks_up_is_renamed_above():
    text = "".join(path.read_text() for path in SOURCES)
    looked_up = set(re.findall(r'private\([^"\n]*, "(\w+)"', text))
    assert len(looked_up) > 30
    assert looked_up <= {getattr(case, "values", case)[0] for case in NAMES}


IMPORTS = [
    pytest.param(path, target, id=target)
    for path in SOURCES
    for target in re.findall(r'(?m)^\w+ = imported\("(.*)"\)', path.read_text())
]


@pytest.mark.parametrize(("path", "target"), IMPORTS)
def test_a_moved_module_or_member(path, target, monkeypatch):
    module, _, member = f"keras.src.{target}".partition(":")
    if member:
        monkeypatch.delattr(sys.modules[module], member)
    else:
        package, _, name = module.rpartition(".")
        monkeypatch.delattr(sys.modules[package], name)
        monkeypatch.setitem(sys.modules, module, None)
    with refused(f"`keras.src.{target}` is gone"):
        runpy.run_path(str(path))


def as_h5():
    accumulating("model", steps=2).get_config()


def stateless():
    optimizer = ga.get_accumulator("optimizer", sgd(), steps=2)
    optimizer.build([keras.Variable(1.0)])
    state, one = [v.value for v in optimizer.variables], [keras.ops.ones(())]
    optimizer.stateless_apply(state, one, one, weight=2)


# Each function of Keras, a change to its source, a program, and what the error says.
REWRITES = [
    (
        (layers.BatchNormalization, "call"),
        ("self._moments(", "BatchNormalization._moments(self, "),
        exact,
        "no longer calls `_moments`",
    ),
    (
        (defining(keras.Model, "compile"), "compile"),
        ("and self.optimizer\n", "and self.optimizer is not None\n"),
        training("optimizer"),
        "`compile` decides on loss scaling",
    ),
    (
        (defining(keras.Model, "compile"), "compile"),
        ("auto_scale_loss", "scale_loss"),
        training("optimizer"),
        "no variable `auto_scale_loss`",
    ),
    (
        (keras.Loss, "__call__"),
        ("reduce_weighted_values(", "(lambda x, **_: ops.mean(x))("),
        plain,
        "no longer calls `reduce_weighted_values`",
    ),
    (
        (keras.Loss, "__call__"),
        ("mask=mask,", ""),
        plain,
        "`reduce_weighted_values` gets other arguments",
    ),
    (
        (loss_module, "reduce_values"),
        ("scale_loss_for_distribution(loss)", "loss"),
        plain,
        "no longer calls `scale_loss_for_distribution`",
    ),
    (
        (keras.Layer, "__call__"),
        ("self.add_loss(loss)", "self._losses.append(loss)"),
        plain,
        "no longer calls `add_loss`",
    ),
    (
        (keras.Layer, "_get_call_context"),
        ('"current_call_ctx"', '"call_context"'),
        in_layer,
        "`current_call_ctx` is gone",
    ),
    (
        (variables.Variable, "assign"),
        ("scope.add_update((self, value))", "scope.state_mapping[id(self)] = value"),
        in_layer,
        "written without `add_update`",
    ),
    (
        (defining(keras.Variable, "value"), "value"),
        ("scope.get_current_value(self)", "scope.state_mapping.get(id(self))"),
        plain,
        "read without `get_current_value`",
    ),
    (
        (keras.Layer, "weights"),
        ("return weights", "return []"),
        converting(),
        "`_tracker` no longer holds its weights",
    ),
    (
        (saving_options, "keras_option_scope"),
        ('"use_legacy_config"', '"is_legacy"'),
        as_h5,
        "`use_legacy_config` is gone",
    ),
    (
        (TRAINER, "fit"),
        ("self._get_metrics_result_or_logs(logs)", "logs"),
        flushing,
        "no longer calls `_get_metrics_result_or_logs`",
    ),
    (
        (saving_lib, "_load_container_state"),
        ("weights_store", "file"),
        reloading,
        "no variable `weights_store`",
    ),
    pytest.param(
        (keras.Optimizer, "_backend_update_step"),
        ("self._all_reduce_sum_gradients(", "list("),
        plain,
        "no longer calls `_all_reduce_sum_gradients`",
        marks=TENSORFLOW,
    ),
    pytest.param(
        (keras.Layer, "losses"),
        ("if self._losses_override:", "if False:"),
        coupled,
        "no longer reads `_losses_override`",
        marks=JAX,
    ),
    pytest.param(
        (keras.Optimizer, "stateless_apply"),
        ("self.apply(", "type(self).apply(self, "),
        stateless,
        "no longer calls `apply`",
        marks=JAX,
    ),
]


@pytest.mark.parametrize(("function", "change", "program", "what"), REWRITES)
def test_a_hook_that_keras_bypasses(function, change, program, what, monkeypatch):
    rewrite(monkeypatch, *function, *change)
    # Under another name, a call context would outlive its layer's call.
    state = global_state.GLOBAL_STATE_TRACKER
    monkeypatch.setattr(state, "call_context", None, raising=False)
    with refused(what):
        program()


@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_a_loop_that_does_not_show_its_iterator_changes_no_weight(method, monkeypatch):
    model = accumulating("model", steps=2, micro_batch_size=2)
    before = flat(model)
    # Without the overrides, it is as if Keras's methods had other names.
    for cls in (loop.WindowedLoop, loop.JaxLoop):
        for name in {"_symbolic_build", "_maybe_symbolic_build"} & {*vars(cls)}:
            monkeypatch.delattr(cls, name)
    with refused(f"`{method}` could not be made to pass whole windows"):
        getattr(model, method)(*DATA, batch_size=4, verbose=0)
    assert (flat(model) == before).all()


def test_an_iterator_under_another_name(monkeypatch):
    code = (fit := inspect.unwrap(TRAINER.fit)).__code__
    names = tuple("batches" if x == "epoch_iterator" else x for x in code.co_varnames)
    monkeypatch.setattr(fit, "__code__", code.replace(co_varnames=names))
    with refused("no variable `epoch_iterator`"):
        training(fitting={"validation_data": DATA})()


def test_a_loop_under_another_name(monkeypatch):
    model, fit = accumulating("model", steps=2), inspect.unwrap(TRAINER.fit)
    monkeypatch.setattr(fit, "__code__", fit.__code__.replace(co_name="run"))
    with refused("a loop started outside `fit`"):
        fit(model, *DATA)


def test_random_numbers_that_bypass_the_backend(monkeypatch):
    monkeypatch.setattr(keras.random, "dropout", lambda x, *args, **options: x)
    with refused("no longer calls `dropout`"):
        plain()


def test_batch_norm_that_is_called_another_way(monkeypatch):
    monkeypatch.setattr(layers.BatchNormalization, "__call__", lambda self, x, **_: x)
    with refused("no longer calls `call`"):
        plain()


@TENSORFLOW
def test_logits_under_another_name(monkeypatch):
    monkeypatch.setattr(keras.activations, "sigmoid", keras.ops.tanh)
    with refused("`_keras_logits` is gone"):
        plain()


def test_a_scaler_that_no_longer_shows_itself_to_its_inner_optimizer(monkeypatch):
    cls, line = LossScaleOptimizer, "self.inner_optimizer.loss_scale_factor = None"
    rewrite(monkeypatch, cls, "__init__", line, "pass")
    outer = cls(ga.get_accumulator("optimizer", sgd(), steps=2))
    with pytest.raises(ValueError, match="Put it inside"):
        outer.build([keras.Variable(1.0)])


@pytest.mark.parametrize(
    ("name", "owner", "case"),
    [
        ("_enumerate_iterator", EpochIterator, {}),
        ("_call_has_training_arg", keras.Layer, {"build": normed}),
        ("_var_key", keras.Optimizer, {"strategy": "optimizer"}),
        (
            "initial_scale",
            LossScaleOptimizer,
            {"optimizer": scaled, "skip_nonfinite": True},
        ),
        (
            "_fn_kwargs",
            losses.Dice,
            {
                "build": segmenter,
                "data": labelled(),
                "loss": losses.Dice(axis=(0, 1)),
                "route": "cache",
            },
        ),
    ],
)
@pytest.mark.slow
def test_names_that_have_a_public_way_may_go(name, owner, case, monkeypatch):
    hide(monkeypatch, owner, name)
    compare(compiling=EAGER, **case)
    assert not re.search(rf"\b{name}\b", "".join(p.read_text() for p in SOURCES))


def test_the_tested_range_is_the_one_that_is_required():
    required = f'"keras>={guards.OLDEST}"'
    assert required in (ROOT / "pyproject.toml").read_text()


def test_a_call_context_under_another_name(monkeypatch):
    model = accumulating("model", lambda: mlp(Penalty(keras.ops.max)), steps=2)
    context = layer_module.CallContext(None)
    monkeypatch.setattr(keras.Layer, "_get_call_context", lambda self: context)
    with refused("`current_call_ctx` is gone"):
        fit(model, DATA, 4)
