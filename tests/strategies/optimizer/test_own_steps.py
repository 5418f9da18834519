"""A model's own `train_step`, with optimizers that accumulate."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
from keras import ops

import gradient_accumulator as ga
from gradient_accumulator._keras.step_optimizers import used_by
from tests.shared import trainers
from tests.shared.models import OwnStep
from tests.shared.oracle import (
    EXACT,
    accumulating,
    assert_same_logs,
    batches,
    distance,
    fit,
    flat,
    fresh,
    large,
    mlp,
    only_on,
    regression,
    sgd,
)
from tests.shared.own_losses import Net, mean_square
from tests.shared.trainers import DATA, Narrow, Trainer, gan, net

pytestmark = pytest.mark.eager
TAPED = only_on("tensorflow", "torch", because="the step uses a tape")


def compiled(build):
    """As GANs are, with a default `optimizer` that the step never uses."""
    model = fresh(build)
    model.compile()
    return model


def trained(model):
    """On jax, its weights include the optimizers' state."""
    return [*model.maker.weights, *model.critic.weights]


def accumulator(steps=3, **options):
    return ga.get_accumulator("optimizer", sgd(), steps=steps, **options)


@pytest.mark.wide
@pytest.mark.parametrize("limit", [None, 0.05])
def test_a_gan_runs_once_for_each_window(limit):
    options = {"monitor": "gradient_norm"}
    if limit:
        options["clipper"] = ga.get_clipper("global_norm", limit=limit)
    goal = compiled(lambda: gan(optimizer=lambda: sgd(global_clipnorm=limit)))
    model = compiled(lambda: gan(optimizer=lambda: accumulator(**options)))
    start, expected = flat(trained(goal)), fit(goal, DATA, 12, epochs=2)
    Narrow.most = 0
    found = fit(model, DATA, 4, epochs=2)
    assert Narrow.most <= 4
    assert distance(trained(model), trained(goal), start) <= EXACT
    assert all(found.pop(f"{x}_gradient_norm")[-1] > 0 for x in ("maker", "critic"))
    assert_same_logs(found, expected)


def test_a_skipped_window_is_undone_for_both_and_counted():
    goal = compiled(gan)
    model = compiled(lambda: gan(optimizer=lambda: accumulator(skip_nonfinite=True)))
    start, window = flat(trained(goal)), batches(DATA, 12)[0]
    fit(goal, window, 12)
    fit(model, window, 4)
    fit(model, ((window[0][0] * np.nan, window[0][1]), window[1]), 4)
    assert distance(trained(model), trained(goal), start) <= EXACT
    assert [x.skipped_windows for x in model.by_part.values()] == [1, 1]


def apart(*optimizers):
    """Two networks that have nothing to do with each other."""

    def step(self, data):
        self.descend("one", lambda: mean_square(data[1], self.one(data[0])))
        return self.descend("two", lambda: mean_square(data[1], self.two(data[0])))

    parts = {"one": net(5, 2), "two": net(5, 2)}
    return compiled(
        lambda: Trainer(step, tuple(parts), iter(optimizers).__next__, **parts)
    )


@pytest.mark.parametrize(("flushes", "updates"), [(False, [3, 5]), (True, [4, 6])])
def test_with_different_steps_each_sums_its_own_gradients(flushes, updates):
    model = apart(accumulator(3), accumulator(2))
    callbacks = [ga.FlushWindow()] * flushes
    fit(model, regression(20), 4, epochs=2, callbacks=callbacks)
    assert [int(x.iterations) for x in model.by_part.values()] == updates


def test_a_plain_optimizer_beside_one_that_accumulates_updates_on_each_batch():
    model, small, big = (
        apart(*x) for x in [(accumulator(), sgd()), *[(sgd(), sgd()) for _ in range(2)]]
    )
    for other in (small, big):
        for mine, theirs in zip(other.layers, model.layers, strict=True):
            mine.set_weights(theirs.get_weights())
    starts = flat(model.one), flat(model.two)
    for one, size in ((model, 4), (small, 4), (big, 12)):
        fit(one, regression(24), size)
    assert distance(model.one, big.one, starts[0]) <= EXACT
    assert distance(model.two, small.two, starts[1]) <= EXACT


def test_the_noise_scale_has_the_step_run_on_each_batch_and_says_so():
    model = accumulating("optimizer", OwnStep, steps=3, monitor="noise_scale")
    options = {"steps": 3, "monitor": "noise_scale", "coupled_loss": False}
    with pytest.warns(ga.InexactWarning, match='Leave out "noise_scale"'):
        found = fit(model, regression(), 4)
    expected = fit(accumulating("model", OwnStep, **options), regression(), 4)
    np.testing.assert_allclose(found["noise_scale"], expected["noise_scale"], 1e-3)


def test_an_own_step_is_exact_with_the_logs_that_leave_out_the_noise_scale():
    model = accumulating("optimizer", OwnStep, steps=3, monitor="gradient_norm")
    goal = large(OwnStep)
    start = flat(goal)
    fit(model, regression(18), 4)
    fit(goal, regression(18), 12)
    assert distance(model, goal, start) <= EXACT


class WithPart(Net):
    def prepare(self):
        self.part = mlp()
        self.part.compile(sgd())


class OfItsOwn(WithPart):
    def train_step(self, data):
        return self.optimizer


class OfBoth(OfItsOwn):
    def train_step(self, data):
        return super().train_step(data), (lambda: self.part.optimizer)()


class OfAnyPart(WithPart):
    def train_step(self, data):
        return [part.optimizer for part in [self.part]]


@pytest.mark.parametrize(
    ("kind", "names"),
    [(WithPart, "own"), (OfItsOwn, "own"), (OfBoth, "own part"), (OfAnyPart, "part")],
)
def test_a_compiled_optimizer_counts_only_if_the_step_names_it(kind, names):
    model = compiled(kind)
    known = {"own": model.optimizer, "part": model.part.optimizer}
    assert set(map(id, used_by(model))) == {id(known[x]) for x in names.split()}


@TAPED
def test_an_optimizer_that_the_step_hides_is_refused_until_it_is_an_attribute():
    def updates(is_attribute):
        hidden = sgd()

        def step(self, data):
            variables = self.other.trainable_variables
            loss, grads = trainers.gradients(
                lambda: mean_square(data[1], self.other(data[0])), variables, self
            )
            trainers.apply(hidden, grads, variables)
            return loss

        parts = {"net": net(5, 2), "other": net(5, 2)}
        parts |= {"second": hidden} if is_attribute else {}
        fit(
            compiled(lambda: Trainer(step, optimizer=accumulator, **parts)),
            regression(12),
            4,
        )
        return int(hidden.iterations)

    with pytest.raises(ValueError, match="Keep that optimizer in an attribute"):
        updates(False)
    assert updates(True) == 3


@TAPED
def test_the_weight_that_a_step_passes_is_no_longer_needed():
    class Weighing(Net):
        def train_step(self, data):
            variables = self.trainable_variables
            loss, grads = trainers.gradients(
                lambda: mean_square(data[1], self(data[0])), variables, self
            )
            is_ours = isinstance(self.optimizer, ga.AccumulatingOptimizer)
            self.optimizer.apply(grads, variables, *[ops.shape(data[0])[0]] * is_ours)
            return {"loss": loss}

    goal, model = fresh(Weighing), accumulating("optimizer", Weighing, steps=3)
    goal.compile(sgd())
    for one in (goal, model):
        keras.utils.set_random_seed(0)
        one(regression(1)[0])
    start = flat(goal)
    fit(goal, regression(18), 12)
    fit(model, regression(18), 4)
    assert distance(model, goal, start) <= EXACT


@TAPED
@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_accumulator_in_a_closure_is_refused_and_exact_as_an_attribute(
    replicas, request
):
    def build(optimizer, is_attribute=True):
        def descend(model, batch):
            variables = model.trainable_variables
            loss, grads = trainers.gradients(
                lambda: trainers.spread(model(batch[0])), variables, model
            )
            trainers.apply(optimizer, grads, variables)
            return {"loss": loss}

        model = compiled(type("Descending", (Net,), {"train_step": descend}))
        model(regression(1)[0])
        if is_attribute:
            model.descent = optimizer
        return model

    scope = request.getfixturevalue("two_devices") if replicas > 1 else nullcontext
    with scope():
        hiding = build(accumulator(), False)
        goal, model = build(sgd()), build(accumulator())
    start = flat(goal)
    with pytest.raises(ValueError, match="Keep that optimizer in an attribute"):
        fit(hiding, regression(18), 4)
    np.testing.assert_array_equal(flat(hiding), start)
    fit(goal, regression(18), 12)
    fit(model, regression(18), 4)
    assert distance(model, goal, start) <= EXACT
