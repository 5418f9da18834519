"""One `fit` for each route, and the loop that replans."""

import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis.probes import Probes
from gradient_accumulator._engine.batch import join
from gradient_accumulator._engine.executors.sliced import SliceExecutor
from gradient_accumulator._engine.segments.cost import NormCost
from gradient_accumulator._engine.window import UncutWindow
from gradient_accumulator.strategies.model._step import ModelStep
from gradient_accumulator.strategies.model._wrapped import accumulation_of
from tests.shared.models import OwnStep, labelled, segmenter
from tests.shared.oracle import (
    accumulating,
    adam,
    compare,
    fit,
    flat,
    latest_route,
    mlp,
    normal,
    normed,
    only_on,
    regression,
)
from tests.shared.own_losses import mean_square, rmse
from tests.shared.padded import trimmed
from tests.shared.totals import Hiding
from tests.shared.trainers import DATA, Trainer, contrast, framework, net, wrapped

EAGER = {"run_eagerly": True}


def centring():
    return mlp(layers.Lambda(lambda x: x - ops.mean(x, 0)))


ROUTES = {
    "sum, as nothing": {},
    "sum, checked on every window": {"loss": mean_square},
    "cache, as the loss 'dice'": {
        "build": segmenter,
        "data": labelled(24),
        "loss": "dice",
    },
    "cache, as the loss 'rmse' is no sum": {"loss": rmse},
    "totals, as the loss in `Hiding": {"build": Hiding, "loss": None},
    "slice, as a layer mixes": {"build": centring},
    "slice, as `OwnStep` has": {"build": OwnStep},
    "sum, as nothing in the step is known to couple the samples; exact batch norm": {
        "build": normed,
        "normalization": "exact_batch",
    },
}


@pytest.mark.as_users_do
@pytest.mark.parametrize("name", ROUTES)
def test_each_route_is_exact_in_the_memory_of_a_micro_batch(name):
    model = compare(
        **{"data": regression(24), **ROUTES[name]}, route=name.split(",")[0]
    )
    assert str(latest_route(model)).startswith(name)


@pytest.mark.as_users_do
def test_the_optimizer_strategy_and_a_trimmed_sum():
    compare("optimizer", optimizer=adam)
    trimmed()


def test_the_oracle_fails_if_the_whole_window_runs_at_once(monkeypatch):
    start = UncutWindow.__init__
    monkeypatch.setattr(
        UncutWindow, "__init__", lambda self, batches, _: start(self, [join(batches)])
    )
    with pytest.raises(AssertionError, match="12 rows at once"):
        compare(data=regression(24), compiling=EAGER)


def test_the_oracle_fails_on_another_route():
    with pytest.raises(AssertionError, match=r"took \['cache'\]"):
        compare(data=regression(24), compiling=EAGER, coupled_loss=True)


def test_an_error_in_a_sliced_step_is_not_taken_for_a_fixed_size():
    """Whatever its words are, the step runs at other sizes."""
    failures = [ValueError("This shape has the wrong size in a dimension.")]

    def step(self, data):
        if failures and data[0][0].shape[0] == 12:
            raise failures.pop()
        return contrast(self, data)

    model = wrapped(lambda: Trainer(step, net=net(5, 2)), EAGER)
    with pytest.raises(ValueError, match="the wrong size"):
        fit(model, DATA, 4)
    fit(model, DATA, 4)
    assert latest_route(model).name == "slice"


def limited(most, error):
    class Limited(OwnStep):
        def train_step(self, *arguments):
            if arguments[-1][0].shape[0] > most:
                raise error
            return super().train_step(*arguments)

    return Limited


@pytest.mark.parametrize(("most", "error"), [(4, AssertionError), (8, KeyError("No."))])
def test_a_limit_on_the_size_is_found_whatever_its_error_says(most, error):
    model = accumulating("model", limited(most, error), compiling=EAGER, steps=3)
    with pytest.raises(ValueError, match=r"only one size of batch.*Error"):
        fit(model, regression(12), 4)


def test_an_error_at_every_size_gets_no_advice_about_sizes():
    model = accumulating("model", limited(0, NameError("A typo.")), steps=3)
    with pytest.raises(NameError, match="A typo") as caught:
        fit(model, regression(12), 4)
    assert "fixed batch size" not in str(vars(caught.value))


@only_on("torch", because="only there do draws and buffers lie outside Keras's state")
def test_trying_a_size_leaves_torchs_own_state_alone():
    def step(self, data):
        self.calls.add_(1 + framework.rand(()))
        return contrast(self, data)

    model = wrapped(lambda: Trainer(step, net=net(5, 2), calls=ops.zeros(())))
    settings = accumulation_of(model).settings
    tried = ModelStep(ga.unwrap(model), settings, True, True)
    executor = SliceExecutor(tried, Probes(), NormCost(tried.model, print, True))
    before, batch = framework.get_rng_state(), backend.buffers.to_tensors(DATA)
    assert executor.error_for(batch, 4) is None
    assert model.calls == 0
    assert framework.equal(framework.get_rng_state(), before)
    assert all(v.value.grad is None for v in model.trainable_variables)


def test_a_window_that_fails_on_every_route_teaches_nothing():
    def loss(y, y_pred):
        # Keras builds the loss on jax by tracing it.
        if has_started and ops.max(y) > 100:
            raise KeyError("An odd label.")
        return mean_square(y, y_pred)

    (x, y), odd, has_started = regression(12), normal(12, 2), False
    odd[-1] = 1000
    model = accumulating("model", loss=loss, compiling=EAGER, steps=3)
    fit(model, (x, y), 4)
    before, has_started = flat(model), True
    with pytest.raises(Exception, match="An odd label"):
        fit(model, (x, odd), 4)
    assert np.array_equal(flat(model), before)
    fit(model, (x, y), 4)
    assert latest_route(model).is_checked
