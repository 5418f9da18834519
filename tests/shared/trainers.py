"""Models with a `train_step` of their own, written once for all backends."""

import traceback

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from tests.shared.oracle import (
    BACKEND,
    DEFAULT_MODE,
    EXACT,
    assert_same_logs,
    distance,
    fit,
    flat,
    fresh,
    normal,
    sgd,
)

framework = pytest.importorskip(BACKEND)
# Images, noise, and labels. Windows of 12 leave a last one of 4 + 3.
DATA = (normal(19, 5), normal(19, 3, seed=1)), np.arange(19, dtype="int32") % 3


def gradients(function, variables, layer=None):
    """The value of `function()`, and its gradients. It may use all of `layer`."""
    if BACKEND == "tensorflow":
        with framework.GradientTape() as tape:
            value = function()
        return value, tape.gradient(value, variables)
    if BACKEND == "torch":
        value, weights = function(), [v.value for v in variables]
        found = framework.autograd.grad(value.sum(), weights, allow_unused=True)
        return value.detach(), list(found)
    every = layer.variables if layer else variables
    others = [(v, v.value) for v in every if all(v is not x for x in variables)]

    def stateless(values):
        mapping = [*others, *zip(variables, values, strict=True)]
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            value = function()
        return value.sum(), (value, [scope.get_current_value(v) for v, _ in others])

    differentiate = framework.grad(stateless, has_aux=True)
    found, (value, state) = differentiate([v.value for v in variables])
    for (variable, _), new in zip(others, state, strict=True):
        variable.assign(new)
    return value, found


def slope(function, x):
    """The gradient of `function(x)` for `x`, which can be differentiated again."""
    if BACKEND == "jax":
        return framework.grad(lambda x: function(x).sum())(x)
    if BACKEND == "torch":
        x = x if x.requires_grad else x.clone().requires_grad_()
        return framework.autograd.grad(function(x).sum(), x, create_graph=True)[0]
    with framework.GradientTape() as tape:
        tape.watch(x)
        value = function(x)
    return tape.gradient(value, x)


def apply(optimizer, grads, variables):
    if BACKEND == "tensorflow":
        optimizer.apply_gradients(zip(grads, variables, strict=True))
    elif BACKEND == "torch":
        with framework.no_grad():
            optimizer.apply(grads, variables)
    else:
        values = [[v.value for v in xs] for xs in (optimizer.variables, variables)]
        weights, slots = optimizer.stateless_apply(values[0], grads, values[1])
        state = [*variables, *optimizer.variables]
        for variable, value in zip(state, [*weights, *slots], strict=True):
            variable.assign(value)


class Trainer(keras.Model):
    """Runs `step(self, data)`. The parts named in `trained` get optimizers."""

    def __init__(self, step, trained=("net",), optimizer=sgd, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            setattr(self, name, part)
        self.by_part = {name: optimizer() for name in trained}
        self.tracker = keras.metrics.Mean(name="tracked_loss")
        # Keras's `fit` needs these on jax and torch, and TensorFlow must do without.
        self.built = BACKEND != "tensorflow"
        if BACKEND == "jax":
            for name, own in self.by_part.items():
                own.build(parts[name].trainable_variables)
            self.slots = [v for own in self.by_part.values() for v in own.variables]

    @property
    def metrics(self):
        return [self.tracker]

    def descend(self, name, loss_of):
        optimizer, variables = (
            self.by_part[name],
            getattr(self, name).trainable_variables,
        )
        scaled, grads = gradients(
            lambda: optimizer.scale_loss(loss_of()), variables, self
        )
        loss = scaled / optimizer.scale_loss(1.0)
        apply(optimizer, grads, variables)
        return loss

    def train_step(self, *arguments):
        return self.run(self.step, *arguments)

    def run(self, step, *arguments):
        if BACKEND != "jax":
            return self.logs(step(self, arguments[0][:2]))
        state, data = arguments
        groups = [self.trainable_variables, self.non_trainable_variables]
        groups += [self.optimizer.variables] * (len(state) - 3) + [
            self.metrics_variables
        ]
        pairs = zip(keras.tree.flatten(groups), keras.tree.flatten(state), strict=True)
        with keras.StatelessScope(list(pairs)) as scope:
            logs = self.logs(step(self, data[:2]))
        return logs, tuple([*map(scope.get_current_value, group)] for group in groups)

    def logs(self, loss):
        self.tracker.update_state(ops.mean(loss))
        return {"tracked_loss": self.tracker.result(), "latest": ops.mean(loss)}


class Narrow(layers.Dense):
    """Notes the most rows that it has been given at once."""

    most = 0

    def call(self, x, training=None):
        # A trace of the probe's computes nothing, whatever size it is for.
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        if isinstance(x.shape[0], int) and "judge_by_trace" not in callers:
            Narrow.most = max(Narrow.most, x.shape[0])
        return super().call(x)


def net(inputs, outputs, *middle):
    hidden = Narrow(4, "tanh", use_bias=not middle)
    return keras.Sequential([keras.Input((inputs,)), hidden, *middle, Narrow(outputs)])


def spread(z):
    """A loss that no weighting of micro-batches gives."""
    return ops.mean(ops.logsumexp(z @ ops.transpose(z), 1)) - ops.mean(ops.std(z, 0))


def contrast(self, data):
    return self.descend("net", lambda: spread(self.net(data[0][0], training=True)))


def encoder(*middle, **options):
    return Trainer(contrast, net=net(5, 2, *middle), **options)


def gan(*middle, penalty=0.0, **options):
    def step(self, data):
        real, noise = data[0]

        def critic_loss():
            fake = self.maker(noise, training=True)
            scores = self.critic(ops.concatenate([real, fake]), training=True)
            on_real, on_fake = ops.split(scores, 2)
            loss = ops.mean(ops.softplus(on_fake - ops.mean(on_real)))
            if penalty:
                norms = ops.norm(slope(self.critic, (real + fake) / 2), axis=1)
                loss += penalty * ops.mean(ops.square(norms - 1))
            return loss

        self.descend("critic", critic_loss)
        return self.descend(
            "maker", lambda: -ops.mean(self.critic(self.maker(noise, training=True)))
        )

    parts = {"maker": net(3, 5, *middle), "critic": net(5, 1)}
    return Trainer(step, tuple(parts), **parts, **options)


def averaged():
    """An average of the weights gives the keys, and a queue holds the last ones."""

    def step(self, data):
        keys = self.average(data[0][0])

        def loss():
            queries = self.net(data[0][0])
            return spread(queries + keys) + ops.mean(
                queries @ ops.transpose(self.queue)
            )

        value = self.descend("net", loss)
        for slow, fast in zip(self.average.weights, self.net.weights, strict=True):
            slow.assign(ops.stop_gradient(0.8 * slow + 0.2 * fast))
        self.queue.assign(ops.concatenate([keys, self.queue])[:16])
        return value

    model = Trainer(step, net=net(5, 2), average=net(5, 2))
    model.average.trainable = False
    model.average.set_weights(model.net.get_weights())
    model.queue = keras.Variable(normal(16, 2), trainable=False)
    return model


def wrapped(build, mode=None, **options):
    options = options if "micro_batch_size" in options else {"steps": 3, **options}
    model = ga.get_accumulator("model", fresh(build), **options)
    model.compile(sgd(), **(DEFAULT_MODE if mode is None else mode))
    return model


def plain(build):
    model = fresh(build)
    model.compile(sgd(), run_eagerly=BACKEND == "tensorflow")
    return model


def slots(model):
    return flat([v for own in model.by_part.values() for v in own.variables])


def assert_same_state(model, goal, start, limit=EXACT):
    assert distance(model, goal, start) <= limit
    np.testing.assert_allclose(slots(model), slots(goal), 100 * limit, limit)


def compare_steps(build, data=DATA, reference=None, most=4, limit=EXACT, **options):
    """Two epochs at a batch of 12, against micro-batches of 4."""
    fitting = {"epochs": 2, **options.pop("fitting", {})}
    goal, model = plain(reference or build), wrapped(build, **options)
    start, expected = flat(goal), fit(goal, data, 12, **fitting)
    Narrow.most = 0
    found = fit(model, data, 12 if "micro_batch_size" in options else 4, **fitting)
    assert Narrow.most <= most
    assert_same_state(model, goal, start, limit)
    if limit == EXACT:
        found.pop("skipped_windows", None)
        assert_same_logs(found, expected)
    return model
