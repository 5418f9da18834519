"""What XLA, the default on a GPU, can't do: read int32 from the host, and assert."""

import contextlib

import keras
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from keras import ops

import gradient_accumulator as ga
from gradient_accumulator._backends import backend
from gradient_accumulator._keras import Sandbox
from tests.shared.oracle import (
    BACKEND,
    STRATEGIES,
    accumulating,
    adam,
    compare,
    fit,
    flat,
    mlp,
    normal,
    normed,
    only_on,
    regression,
    sgd,
)
from tests.shared.trainers import DATA, encoder, framework, wrapped

TENSORFLOW = only_on("tensorflow", because="it is about TensorFlow's devices and XLA")
COMPILED = only_on("tensorflow", "jax", because="torch decides eagerly")
LEAVES_SOME_OUT = pytest.mark.filterwarnings("ignore:Gradients do not exist")
SLOW = pytest.mark.slow
EAGER = {"run_eagerly": True}


class Halving(ga.Clipper):
    """Halves every second gradient, and counts in int32."""

    def build(self, variables):
        self.count = self.add_variable(dtype="int32")

    def clip(self, gradients, variables):
        self.count.assign_add(ops.ones((), "int32"))
        factor = ops.cast(1 + ops.mod(self.count, 2), "float32") / 2
        return [gradient * factor for gradient in gradients]


@TENSORFLOW
def test_no_variable_that_the_library_makes_is_int32():
    def note(create, **options):
        made.append(create(**options))
        return made[-1]

    made, logs = [], ["gradient_norm", "noise_scale", "clipped"]
    options = {"steps": {0: 2, 1: 3}, "skip_nonfinite": True, "compiling": EAGER}
    with framework.variable_creator_scope(note):
        for clipper in [*ga.list_clippers(), Halving()]:
            limit = (
                {"limit": 1.0} if clipper in ("value", "norm", "global_norm") else {}
            )
            ga.get_clipper(clipper, **limit)([ops.ones(2)], [keras.Variable([1.0, 2])])
        for strategy in ("model", "optimizer"):
            model = accumulating(
                strategy, mlp, lambda: ga.MovingAverage(sgd()), monitor=logs, **options
            )
            fit(model, regression(8), 4)
        for name in set(ga.list_normalizations()) - {"exact_batch"}:
            ga.get_accumulator("layer", normed(), steps=2, normalization=name)
        exact = accumulating("model", normed, normalization="exact_batch", **options)
        fit(exact, regression(8), 4)
        fit(wrapped(encoder, EAGER, skip_nonfinite=True), DATA, 4)
        ga.GradientSum(model.trainable_variables)
    names = {variable.name.partition(":")[0].rpartition("/")[2] for variable in made}
    assert names >= {"pending_steps", "skipped_windows", "recorded", "state", "count"}
    assert names >= {"averaged_at", "schedule", "window", "is_finite", "moments"}
    assert not [variable.name for variable in made if variable.dtype == "int32"]


@TENSORFLOW
@STRATEGIES
@SLOW
def test_xla_trains_where_int32_is_kept_on_another_device(strategy):
    # The second CPU stands in for the host, and the first for a GPU.
    def place(create, **options):
        with framework.device("CPU:1" if options["dtype"] == "int32" else "CPU:0"):
            return create(**options)

    def halving(gradients, variables, factors=iter([1, 0.5] * 4)):  # noqa: B008
        factor = next(factors)
        return [gradient * factor for gradient in gradients]

    with framework.variable_creator_scope(place), framework.device("CPU:0"):
        options = {"clipper": Halving(), "skip_nonfinite": True, "clip": halving}
        compare(strategy, compiling={"jit_compile": True}, **options)


def everything():
    """It moves a variable even at a gradient of zero, in each way that Keras has."""
    options = {"use_ema": True, "ema_momentum": 0.5}
    return adam(weight_decay=0.5, global_clipnorm=2.0, **options)


def four_variables():
    variables = [keras.Variable(normal(2, seed=i)) for i in range(4)]
    variables[2].constraint = keras.constraints.MinMaxNorm(0, 0.1, 0.5)
    variables[3].overwrite_with_gradient = True
    return variables


class Loop:
    """A compiled step for each set of variables, beside plain Keras on each window."""

    def __init__(self, make=everything, mode="XLA", strategy=None):
        with strategy.scope() if strategy else contextlib.nullcontext():
            self.variables = four_variables()
            self.optimizer = ga.get_accumulator("optimizer", make(), steps=2)
            self.optimizer.build(self.variables)
        self.expected, self.plain = four_variables(), make()
        self.plain.build(self.expected)
        self.mode, self.strategy, self.steps = mode, strategy, {}
        self.scale = float(self.plain.scale_loss(1.0))

    def gradients(self, names, scale):
        values = (ops.array([i + 1.0, -0.5]) for i in range(4))
        return [
            (x if name == "d" else x * scale) if name in names else None
            for name, x in zip("abcd", values, strict=True)
        ]

    def step(self, names):
        if names not in self.steps:
            self.steps[names] = self.compiled(names)
        return self.steps[names]

    def compiled(self, names):
        optimizer, variables, strategy = self.optimizer, self.variables, self.strategy
        gradients = self.gradients(names, self.scale / (2 if strategy else 1))

        def apply():
            optimizer.apply(gradients, variables) if names else optimizer.flush()

        if BACKEND == "tensorflow":
            run = (lambda: strategy.run(apply)) if strategy else apply
            is_xla = self.mode == "XLA"
            return framework.function(run, jit_compile=is_xla, autograph=False)
        state = [*variables, *optimizer.variables]

        @framework.jit
        def stateless(values):
            with keras.StatelessScope(list(zip(state, values, strict=True))) as scope:
                apply()
            return list(map(scope.get_current_value, state))

        def run():
            after = stateless([variable.value for variable in state])
            for variable, value in zip(state, after, strict=True):
                variable.assign(value)

        return run

    def check(self, *window, run=None):
        """Each entry names a micro-batch's variables. An empty one is a flush."""
        for step in [run] if run else map(self.step, window):
            step()
        batches = [names for names in window if names]
        summed = self.gradients("".join(batches), self.scale)
        for i, name in enumerate("abc"):
            if count := sum(name in names for names in batches):
                summed[i] *= count / len(batches)
        backend.gradients.apply(self.plain, summed, self.expected)
        np.testing.assert_allclose(
            flat([*self.variables, *self.optimizer.inner_optimizer.variables]),
            flat([*self.expected, *self.plain.variables]),
            1e-5,
            1e-7,
        )


def scaled():
    return keras.optimizers.LossScaleOptimizer(everything())


@pytest.mark.wide
@COMPILED
@LEAVES_SOME_OUT
@pytest.mark.parametrize(
    ("make", "mode"),
    [
        (everything, "XLA"),
        (everything, "graph"),
        pytest.param(scaled, "XLA", marks=SLOW),
    ],
)
def test_each_micro_batch_may_leave_out_other_variables(make, mode):
    loop, names = Loop(make, mode), st.sampled_from(["a", "ab", "cd", "abcd"])

    @given(names, st.just("") | names)
    @example("abcd", "a")
    @example("ab", "a")
    @example("ab", "")
    def window(first, second):
        loop.check(first, second)

    window()


@TENSORFLOW
@LEAVES_SOME_OUT
def test_steps_that_are_compiled_already_and_run_inside_another_function():
    loop = Loop()
    loop.check("a", "ab")
    both = framework.function(lambda: [loop.step("ab")(), loop.step("a")()])
    loop.check("ab", "a", run=both)


@COMPILED
@LEAVES_SOME_OUT
def test_a_variable_that_has_a_gradient_only_in_a_loaded_window():
    saved, loop = Loop(), Loop()
    saved.step("ab")()
    loop.optimizer.set_weights([v.numpy() for v in saved.optimizer.variables])
    loop.check("ab", "a", run=loop.step("a"))


@LEAVES_SOME_OUT
@SLOW
def test_replicas_may_leave_out_variables_too(mirrored):
    loop = Loop(mode="graph", strategy=mirrored)
    for window in [("ac", "a"), ("ab", "a"), ("a", "a")]:
        loop.check(*window)


@TENSORFLOW
@SLOW
@LEAVES_SOME_OUT
def test_fit_runs_several_steps_at_once_with_a_variable_that_is_never_used():
    def build():
        model = mlp()
        model.spare = keras.Variable([1.0, 2.0])
        return model

    options = {"jit_compile": True, "steps_per_execution": 2}
    compare("optimizer", build, compiling=options)


@TENSORFLOW
def test_first_axes_that_differ_are_refused_by_a_sliced_layer():
    class Product(keras.Layer):
        def call(self, a, b):
            return a * b

    layer = ga.get_accumulator("layer", Product(), micro_batch_size=4)
    spec, x = framework.TensorSpec([None, 5]), normal(8, 5)
    step = framework.function(lambda a, b: layer(a, b), [spec, spec], jit_compile=True)
    np.testing.assert_allclose(step(x, x), x * x, 1e-6)
    with pytest.raises(framework.errors.InvalidArgumentError, match="first_axes"):
        step(x, x[:5])


@only_on("jax", because="only jax donates its sums")
def test_cleared_sums_of_one_shape_stay_apart_on_an_accelerator(monkeypatch):
    """There, equal outputs that reuse donated buffers are given a single one."""
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    sums = [keras.Variable(np.zeros(3, "float32")) for _ in range(4)]

    def cleared(values):
        with Sandbox(zip(sums, values, strict=True)):
            backend.buffers.clear(sums)
            return [variable.value for variable in sums]

    values = [ops.array([1, np.nan, np.inf])] * 4
    program = jax.jit(cleared).lower(values).compiler_ir().body.operations[0]
    # jax drops an argument on which no output depends.
    assert len(program.arguments) == 4
    assert not flat(jax.jit(cleared)(values)).any()


@pytest.mark.slow
@pytest.mark.jax
def test_many_blocks_of_one_shape():
    """On jax's GPU, this fails unless the test above passes."""

    def build():
        blocks = [[keras.layers.Dense(n) for n in (2048, 8)] for _ in range(8)]
        return keras.Sequential([keras.Input((8,)), *keras.tree.flatten(blocks)])

    data = normal(24, 8), normal(24, 8, seed=1)
    compare(
        build=build, data=data, optimizer=lambda: keras.optimizers.SGD(0.1), limit=1e-4
    )
