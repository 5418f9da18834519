"""A call that runs level by level keeps what the code around it has set up."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers, ops

from tests.shared.levels import (
    EAGER,
    HOST_ONLY,
    Code,
    decaying,
    dense,
    residual,
)
from tests.shared.norms import gently, norm
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    compare,
    distance,
    fit,
    flat,
    large,
    mlp,
    only_on,
    regression,
)
from tests.shared.trainers import framework

pytestmark = pytest.mark.eager

X, Y = regression(11)


def around(code, **parts):
    """A model with a block that has two batch norms, and runs `code` between them."""

    def whole(self, x):
        return x + self.second(code(self, self.first(x)))

    makers = {"first": norm, "inner": dense, "second": norm} | parts
    return lambda: mlp(Code(whole, **{name: make() for name, make in makers.items()}))


TORCH_ONLY = only_on("torch", because="the code is torch's own")


@TORCH_ONLY
@pytest.mark.parametrize("strategy", ["model", "cached"])
def test_a_part_under_no_grad_gets_no_gradient_and_goes_by_levels(strategy, capsys):
    def code(self, x):
        with framework.no_grad():
            target = self.teacher(x)
        return self.inner(x) * target

    options = {"coupled_loss": True, "route": "cache"} if strategy == "cached" else {}
    compare("model", around(code, teacher=residual), (X, Y), decaying, **options)
    told = capsys.readouterr().out
    assert "level by level, for a depth of 4 " in told
    assert "sweeps" not in told


def mapped(self, x):
    return ops.vectorized_map(lambda row: self.inner(row[None])[0], x)


def looped(self, x):
    return ops.fori_loop(0, 2, lambda _, state: self.inner(state), x)


def differentiated(self, x):
    if BACKEND == "jax":
        return framework.grad(lambda z: ops.sum(self.inner(z) + z * z))(x)
    if BACKEND == "torch":
        return framework.func.grad(lambda z: ops.sum(self.inner(z) + z * z))(x)
    with framework.GradientTape() as tape:
        tape.watch(x)
        total = ops.sum(self.inner(x) + x * x)
    return tape.gradient(total, x)


def rescaled(self, x):
    self.scaler.factor = 0.5
    x = self.scaler(self.inner(x))
    self.scaler.factor = 2.0
    return self.scaler(x)


def conditioned(self, x):
    self.scaler.factor = ops.tanh(x)
    x = self.scaler(self.inner(x))
    self.scaler.factor = 1.0
    return x


def with_moved_statistics(self, x):
    return self.first(self.inner(x), training=False) * self.first.moving_variance


@pytest.mark.parametrize(
    "code",
    [
        x if x is rescaled else pytest.param(x, marks=pytest.mark.slow)
        for x in (rescaled, conditioned, mapped, looped, differentiated)
    ],
)
def test_a_call_keeps_what_the_code_has_set_up_around_it(code):
    def scaler():
        return Code(lambda self, x: ops.tanh(x * self.factor), factor=1.0)

    compare("model", around(code, scaler=scaler), (X, Y), gently)


@pytest.mark.slow
def test_statistics_that_are_read_after_their_move():
    compare("model", around(with_moved_statistics), (X, Y), gently, route="slice")


@pytest.mark.slow
def test_a_graph_that_reads_them_is_refused_until_one_layer_makes_both_calls():
    def twice(self, x):
        return self.norm(self.inner(self.norm(x, training=True)), training=False)

    def graph():
        inputs, parts = keras.Input((5,)), SimpleNamespace(norm=norm(), inner=dense())
        return keras.Model(inputs, layers.Dense(2)(twice(parts, dense()(inputs))))

    model = accumulating("model", graph, gently, steps=2)
    before = flat(model)
    with pytest.raises(ValueError, match="in the `call` of one layer"):
        fit(model, regression(8), 4)
    np.testing.assert_array_equal(flat(model), before)
    block = lambda: mlp(Code(twice, norm=norm(), inner=dense()))  # noqa: E731
    compare("model", block, (X, Y), gently, route="slice")


@TORCH_ONLY
def test_a_call_under_autocast_or_a_checkpoint_stays_there():
    from torch.utils.checkpoint import checkpoint

    seen = set()

    def note(self, x):
        seen.add(framework.is_autocast_enabled("cpu"))
        return x * 2

    def cast(self, x):
        with framework.autocast("cpu", framework.bfloat16):
            return self.noting(x)

    def saving(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)

    compare("model", around(cast, noting=lambda: Code(note)), (X, Y), gently)
    assert seen == {True}
    compare("model", around(saving), (X, Y), gently)


@TORCH_ONLY
@pytest.mark.parametrize("is_read_again", [False, True])
def test_a_block_that_writes_to_its_input(is_read_again, capsys):
    def code(self, x):
        x += 1
        return self.second(ops.tanh(self.first(x * x)))

    def build():
        inputs = keras.Input((5,))
        hidden = layers.Dense(4)(inputs)
        outputs = Code(code, first=norm(), second=norm())(hidden)
        outputs = outputs * hidden if is_read_again else outputs
        return keras.Model(inputs, layers.Dense(2)(outputs))

    compare("model", build, (X, Y), gently)
    assert ("writes to its input" in capsys.readouterr().out) == is_read_again


def plain_chain():
    return mlp(norm(), layers.Dense(4, name="product"), norm(), dense(), norm())


def changed_after_an_epoch(change):
    def fitting():
        callback = keras.callbacks.Callback()
        callback.on_epoch_end = lambda epoch, _: epoch or change(callback.model)
        return {"callbacks": [callback]}

    return {"compiling": EAGER, "fitting": fitting}


@HOST_ONLY
@pytest.mark.parametrize("change", ["activation", "hook", "weight's hook"])
@pytest.mark.slow
def test_a_product_may_get_a_reader_between_windows(change):
    if change != "activation" and BACKEND != "torch":
        pytest.skip("only torch has hooks")

    def edit(model):
        layer = model.get_layer("product")
        if change == "activation":
            layer.activation = keras.activations.tanh
        elif change == "hook":
            layer.register_forward_hook(lambda _, __, outputs: outputs.tanh())
        else:
            layer.kernel.value.register_hook(lambda gradient: gradient.triu())

    compare("model", plain_chain, (X, Y), gently, **changed_after_an_epoch(edit))


@HOST_ONLY
@pytest.mark.parametrize("at_first", [False, True])
@pytest.mark.slow
def test_a_flag_may_start_or_stop_batch_norm(at_first):
    def code(self, x):
        return self.second(ops.tanh(self.first(x))) if self.is_on else x

    def build():
        model = mlp(Code(code, "block", first=norm(), second=norm(), is_on=True))
        model.get_layer("block").is_on = at_first
        return model

    def edit(model):
        model.get_layer("block").is_on = not at_first

    compare("model", build, (X, Y), gently, **changed_after_an_epoch(edit))


@HOST_ONLY
@pytest.mark.slow
def test_batch_norm_that_starts_by_an_outer_setting_asks_for_compile():
    knobs = {"is_on": True}

    def build():
        knobs["is_on"] = True
        code = lambda self, x: self.norm(x) if knobs["is_on"] else x  # noqa: E731
        model = mlp(Code(code, norm=norm()))
        knobs["is_on"] = False
        return model

    model, goal = (
        accumulating("model", build, gently, compiling=EAGER, steps=2),
        large(build, gently),
    )
    start, data = flat(goal), regression(8)
    fit(model, data, 4)
    fit(goal, data, 8)
    knobs["is_on"], before = True, flat(model)
    with pytest.raises(ValueError, match="call `compile` again"):
        fit(model, data, 4)
    np.testing.assert_array_equal(flat(model), before)
    for each, size in ((model, 4), (goal, 8)):
        each.compile(gently(), "mse", **EAGER)
        fit(each, data, size)
    assert distance(model, goal, start) < 1e-5


@HOST_ONLY
@pytest.mark.slow
def test_validation_and_a_second_fit_are_no_change(capsys):
    build = around(lambda self, x: self.drop(x), drop=lambda: layers.Dropout(0.1))
    model = accumulating("model", build, gently, compiling=EAGER, steps=2)
    for _ in range(2):
        fit(model, regression(8), 4, epochs=2, validation_data=regression(8))
    assert capsys.readouterr().out.count("level by level") == 1
