"""In `fit`, the optimizer strategy says once what it can't check."""

import keras
import pytest
from keras import ops

import gradient_accumulator as ga
from tests.shared import own_losses
from tests.shared.oracle import (
    BACKEND,
    EXACT,
    accumulating,
    compare,
    distance,
    fit,
    flat,
    fresh,
    mlp,
    only_on,
    regression,
    sgd,
    tagger,
    tokens,
)
from tests.shared.own_losses import Net, mean_square, text, told, unmasked
from tests.shared.trainers import Trainer, apply, gradients

pytestmark = pytest.mark.eager
framework = pytest.importorskip(BACKEND)


class OwnLoss(Net):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return own_losses.rmse(y, y_pred)


class Stepping(Net):
    """Keras's own step, `updates` times, and then `after`."""

    updates = 1

    def after(self):
        pass

    def train_step(self, *arguments):
        if BACKEND != "jax":
            for _ in range(self.updates):
                logs = super().train_step(*arguments)
            self.after()
            return logs
        state, batch = arguments
        for _ in range(self.updates):
            logs, state = super().train_step(state, batch)
        trained, fixed, *rest = state
        variables = self.trainable_variables + self.non_trainable_variables
        with keras.StatelessScope(
            zip(variables, [*trained, *fixed], strict=True)
        ) as scope:
            self.after()
        fixed = list(map(scope.get_current_value, self.non_trainable_variables))
        return logs, (trained, fixed, *rest)


class Twice(Stepping):
    updates = 2


class Averaging(Stepping):
    def prepare(self):
        self.average = self.add_weight((2,), "zeros", trainable=False)

    def after(self):
        self.average.assign(0.5 * self.average + 0.5 * self.out.bias)


@pytest.mark.parametrize(
    ("build", "data", "loss"),
    [
        (unmasked, text(), own_losses.per_valid_token),
        (mlp, regression(24), own_losses.Summing()),
        (mlp, regression(24), own_losses.in_batch_negatives),
        (OwnLoss, regression(24), None),
        (Stepping, regression(24), own_losses.rmse),
        (Twice, regression(24), "mse"),
        (Averaging, regression(24), "mse"),
    ],
)
@pytest.mark.slow
def test_it_names_the_model_strategy_which_is_exact(build, data, loss):
    model = accumulating("optimizer", build, loss=loss, steps=3)
    (message,) = told(lambda: fit(model, data, 4, epochs=2))
    assert 'get_accumulator("model"' in message
    route = "slice" if build in (Stepping, Twice, Averaging) else "cache"
    compare("model", build, data, loss=loss, route=route)


def per_sample(y, y_pred):
    return ops.mean(ops.abs(y - y_pred), -1)


@pytest.mark.parametrize(
    ("build", "data", "loss"),
    [
        (mlp, regression(24), per_sample),
        (lambda: tagger(mask_zero=False), tokens(), own_losses.per_token),
        (Stepping, regression(24), "mse"),
    ],
)
def test_what_keras_reduces_is_exact_and_not_told(build, data, loss):
    compare("optimizer", build, data, loss=loss)


@only_on("tensorflow", "torch", because="on jax, `fit` carries one optimizer's state")
@pytest.mark.parametrize("around", [lambda x: x, ga.MovingAverage])
def test_looking_at_a_step_adds_nothing_to_the_optimizers_that_it_holds(around):
    def step(self, data):
        return self.descend("net", lambda: mean_square(data[1], self.net(data[0])))

    def trained(optimizer, batch_size):
        model = fresh(lambda: Trainer(step, optimizer=optimizer, net=mlp()))
        model.compile(run_eagerly=True)
        start = flat(model.net)
        fit(model, regression(16), batch_size)
        return model.net, start

    def held():
        return around(ga.get_accumulator("optimizer", sgd(), steps=2))

    with pytest.warns(ga.InexactWarning, match="Trainer.train_step"):
        found, _ = trained(held, 4)
    assert distance(found, *trained(sgd, 8)) <= EXACT


def test_with_one_step_there_is_nothing_to_check():
    compare("optimizer", data=regression(8), loss=mean_square, steps=1)


@only_on("tensorflow", "torch", because="the step uses a tape")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_step_under_another_name_or_compiled_by_the_user(is_compiled):
    def descend(model, batch):
        def loss():
            return own_losses.rmse(batch[1], model(batch[0]))

        _, grads = gradients(loss, model.trainable_variables)
        apply(model.optimizer, grads, model.trainable_variables)
        return {"loss": 0.0}

    is_graph = is_compiled and BACKEND == "tensorflow"
    step = framework.function(descend) if is_graph else descend
    build = type("Descending", (Net,), {"train_step": step})
    model = accumulating("optimizer", build, compiling={"run_eagerly": False}, steps=3)
    (message,) = told(lambda: fit(model, regression(24), 4))
    assert "Descending.train_step" in message
