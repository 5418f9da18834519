"""What XLA, the default on a GPU, can't do: read int32 from the host, and assert."""

import keras
import numpy as np
import pytest
from keras import ops

import gradient_accumulator as ga
from tests.oracle import (
    BACKEND,
    STRATEGIES,
    accumulating,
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
from tests.trainers import DATA, encoder, framework, wrapped

TENSORFLOW = only_on("tensorflow", because="it is about TensorFlow's devices and XLA")
COMPILED = only_on("tensorflow", "jax", because="torch decides eagerly")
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
@pytest.mark.slow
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


class Loop:
    """Compiled steps that each give a gradient of one to some of two variables."""

    def __init__(self, steps=2):
        self.variables = [keras.Variable(0.0), keras.Variable(0.0)]
        inner = keras.optimizers.SGD(1.0)
        self.optimizer = ga.get_accumulator("optimizer", inner, steps=steps)
        self.optimizer.build(self.variables)
        self.both, self.first = self.step([1, 1]), self.step([1, None])

    def step(self, *calls):
        optimizer, variables = self.optimizer, self.variables
        calls = [[x if x is None else ops.full((), x) for x in xs] for xs in calls]

        def stateful():
            for gradients in calls:
                optimizer.apply(gradients, variables)

        def stateless(values, state):
            for gradients in calls:
                values, state = optimizer.stateless_apply(state, gradients, values)
            return values, state

        if BACKEND == "tensorflow":
            return framework.function(stateful, jit_compile=True)
        compiled, groups = framework.jit(stateless), (variables, optimizer.variables)

        def run():
            after = compiled(*([v.value for v in group] for group in groups))
            after = keras.tree.flatten(framework.block_until_ready(after))
            for variable, value in zip(keras.tree.flatten(groups), after, strict=True):
                variable.assign(value)

        return run


@COMPILED
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_variable_may_be_left_out_between_windows_but_not_within_one():
    loop = Loop()
    for step in (loop.first, loop.first, loop.both, loop.both, loop.first, loop.first):
        step()
    assert flat(loop.variables).tolist() == [-3, -1]
    # Both steps are compiled by now, so no trace can find the fault.
    loop.both()
    before = flat([*loop.variables, *loop.optimizer.variables])
    with pytest.raises(Exception, match="Pass zeros"):
        loop.first()
    assert np.array_equal(flat([*loop.variables, *loop.optimizer.variables]), before)
    zeros = loop.step([1, 0.0])
    zeros()
    assert flat(loop.variables).tolist() == [-4, -1.5]


@COMPILED
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_step_that_leaves_a_variable_out_between_its_own_calls():
    with pytest.raises(Exception, match="Pass zeros"):
        Loop().step([1, 1], [1, None])()
    loop = Loop(steps=1)
    loop.step([1, 1], [1, None])()
    assert flat(loop.variables).tolist() == [-2, -1]


@COMPILED
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_variable_that_has_a_gradient_only_in_a_loaded_window():
    saved, loop = Loop(), Loop()
    saved.both()
    loop.optimizer.set_weights([v.numpy() for v in saved.optimizer.variables])
    with pytest.raises(Exception, match="Pass zeros"):
        loop.first()


@TENSORFLOW
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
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
