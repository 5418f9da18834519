"""A model's own step runs once on each window, and is exact as it is written."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from tests.shared.models import Greedy, Tested
from tests.shared.oracle import (
    BACKEND,
    adam,
    batches,
    distance,
    fit,
    flat,
    fresh,
    normal,
    only_on,
    sgd,
    tagger,
    tokens,
)
from tests.shared.trainers import (
    DATA,
    Narrow,
    Trainer,
    apply,
    assert_same_state,
    averaged,
    compare_steps,
    contrast,
    encoder,
    framework,
    gan,
    gradients,
    net,
    plain,
    spread,
    wrapped,
)
from tests.shared.updates import scaled

pytestmark = pytest.mark.eager
TENSORFLOW = only_on("tensorflow", because="it is about TensorFlow's own functions")
TORCH = only_on("torch", because="it is about torch's own classes")
ONE_WINDOW = batches(DATA, 12)[0]


def sharpness_aware():
    def step(self, data):
        def loss():
            return ops.sum(ops.square(self.net(data[0][0])))

        variables = self.net.trainable_variables
        _, grads = gradients(loss, variables, self)
        size = ops.sqrt(sum(ops.sum(ops.square(g)) for g in grads))
        for variable, g in zip(variables, grads, strict=True):
            variable.assign_add(0.1 * g / size)
        value, sharp = gradients(loss, variables, self)
        for variable, g in zip(variables, grads, strict=True):
            variable.assign_sub(0.1 * g / size)
        apply(self.by_part["net"], [ops.clip(g, -0.5, 0.5) for g in sharp], variables)
        return value

    return Trainer(step, net=net(5, 2))


def twice():
    return Trainer(
        lambda *x: contrast(*x) + contrast(*x), net=net(5, 2), optimizer=adam
    )


@pytest.mark.parametrize("build", [gan, averaged, sharpness_aware, twice])
def test_steps_that_are_no_sum_over_samples(build):
    compare_steps(build)


@pytest.mark.parametrize("mode", [None, {"run_eagerly": True}])
@pytest.mark.slow
def test_a_gradient_penalty(mode):
    compare_steps(
        lambda: gan(penalty=1.0), ONE_WINDOW, mode=mode, micro_batch_size=5, most=5
    )


@pytest.mark.slow
@only_on("tensorflow", because="jax always uses XLA, and torch never")
def test_under_xla():
    compare_steps(lambda: gan(penalty=1.0), mode={"jit_compile": True})


@pytest.mark.slow
@pytest.mark.jax
def test_convolutions_with_a_second_derivative():
    def build():
        return Trainer(gan(penalty=1.0).step, ("maker", "critic"), **parts())

    def parts():
        image = [layers.Reshape((2, 2, 1)), layers.Conv2DTranspose(4, 3, 2)]
        grouped = [layers.Conv2D(4, 2, 2, activation="tanh"), layers.DepthwiseConv2D(1)]
        critic = net(5, 1, *image, *grouped, layers.Flatten())
        return {"maker": net(3, 5), "critic": critic}

    compare_steps(build, ONE_WINDOW)


def test_a_loss_that_is_masked_by_hand_on_sparse_gradients():
    def step(self, data):
        def loss():
            each = keras.losses.sparse_categorical_crossentropy(
                data[1], self.net(data[0])
            )
            mask = ops.cast(data[0] > 0, "float32")
            return ops.sum(each * mask) / ops.sum(mask)

        return self.descend("net", loss)

    compare_steps(lambda: Trainer(step, net=tagger(mask_zero=False)), tokens())


@TENSORFLOW
@pytest.mark.slow
def test_a_compiled_step_with_noise_for_a_global_batch_size():
    class Compiled(Trainer):
        @framework.function
        def train_step(self, data):
            noise = framework.random.stateless_normal((12, 5), (1, 2))
            if ops.mean(noise) < 10:  # Only AutoGraph can trace this.
                noise = noise / 2
            return self.logs(contrast(self, [[data[0][0] + noise]]))

    def build():
        return Compiled(None, net=net(5, 2))

    model = compare_steps(build, ONE_WINDOW, micro_batch_size=4)
    # A trace that the plain model has made is not reused.
    ga.unwrap(model).train_step(keras.tree.map_structure(ops.array, ONE_WINDOW))
    Narrow.most = 0
    again = ga.get_accumulator("model", model, micro_batch_size=3)
    fit(again, ONE_WINDOW, 12)
    assert Narrow.most == 3


@only_on("tensorflow", because="elsewhere, Keras can't train such a model either")
@pytest.mark.slow
def test_networks_that_the_step_builds():
    def build():
        return Trainer(step, net=keras.Sequential([Narrow(4, "tanh"), Narrow(2)]))

    def step(self, data):
        self.net(data[0][0])
        return contrast(self, data)

    goal, model = plain(build), wrapped(build, skip_nonfinite=True)
    fit(goal, DATA, 12)
    fit(model, DATA, 4)
    np.testing.assert_allclose(flat(model), flat(goal), 1e-4, 1e-6)


@only_on("tensorflow", "torch", because="jax has no global generator under `jit`")
def test_the_steps_own_noise_is_the_large_batchs_draw_for_draw():
    def step(self, data):
        x = data[0][0]
        own = framework.random.normal if BACKEND == "tensorflow" else framework.randn
        noise = keras.random.normal(ops.shape(x)) + ops.array(own(ops.shape(x)))
        return contrast(self, [[x + noise]])

    found = []
    for make, size in ((plain, 12), (wrapped, 4)):
        model = make(lambda: Trainer(step, net=net(5, 2)))
        model.run_eagerly = True
        keras.utils.set_random_seed(1)
        fit(model, ONE_WINDOW, size, epochs=2)
        found.append(flat(model))
    np.testing.assert_allclose(*found, 1e-4, 1e-6)


@TORCH
def test_a_torch_optimizer_and_module():
    def step(self, data):
        self.zero_grad()
        loss = spread(self.net(data[0][0]))
        loss.backward()
        self.held[0].step()
        return loss.detach()

    def build():
        model = Trainer(step, (), net=net(5, 2, linear()))
        vars(model)["held"] = [framework.optim.SGD(model.parameters(), 0.1, 0.9)]
        return model

    def linear():
        return layers.TorchModuleWrapper(
            framework.nn.Linear(4, 4), output_shape=(None, 4)
        )

    x = DATA[0][0].copy()
    x[13] = np.nan
    with pytest.warns(UserWarning, match="nothing to clip"):
        model = compare_steps(build, clipper="auto", skip_nonfinite=True)
    goal = fresh(build)
    goal.set_weights(model.get_weights())
    assert ga.verify(model, *DATA).exact
    fit(model, ((x[12:], DATA[0][1][12:]), DATA[1][12:]), 4)
    assert np.array_equal(flat(model), flat(goal))
    with pytest.raises(ValueError, match="another optimizer, 'SGD'"):
        fit(wrapped(build, coupled_loss=False), DATA, 4)


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 4}])
@pytest.mark.slow
def test_an_own_test_step_sees_the_large_batches(options):
    fitting = {"validation_data": DATA}
    compare_steps(lambda: Tested(contrast, net=net(5, 2)), fitting=fitting, **options)


@pytest.mark.slow
def test_labelled_and_unlabelled_batches_of_different_sizes():
    def step(self, data):
        (x, labels), (unlabelled,) = data
        y = ops.cast(labels, "float32")

        def loss():
            outputs = self.net(ops.concatenate([x, unlabelled]))
            return ops.mean(ops.square(outputs[: ops.shape(x)[0]] - y)) + spread(
                outputs
            )

        return self.descend("net", loss)

    def zipped(size):
        labelled = batches((normal(19, 5), DATA[1][:, None]), size)
        yield from zip(
            labelled, batches((normal(57, 5, seed=1),), 3 * size), strict=True
        )

    def build():
        return Trainer(step, net=net(5, 2))

    goal, model = plain(build), wrapped(build)
    start = flat(goal)
    assert ga.verify(model, zipped(4)).exact
    fit(goal, zipped(12), steps_per_epoch=2)
    Narrow.most = 0
    fit(model, zipped(4), steps_per_epoch=5)
    assert Narrow.most <= 4
    assert_same_state(model, goal, start)


def test_train_on_batch_changes_nothing_until_the_window_is_full():
    goal, model = plain(averaged), wrapped(averaged)
    start = flat(goal)
    goal.train_on_batch(*ONE_WINDOW)
    for batch in batches(ONE_WINDOW, 4):
        assert np.array_equal(flat(model), start)
        assert np.isfinite(model.train_on_batch(*batch, return_dict=True)["latest"])
    assert_same_state(model, goal, start)


@pytest.mark.slow
def test_the_clipper_sees_each_update():
    def reference():
        return gan(optimizer=lambda: sgd(global_clipnorm=0.05))

    clipper = ga.get_clipper("global_norm", limit=0.05)
    compare_steps(gan, ONE_WINDOW, reference, clipper=clipper)


@pytest.mark.slow
def test_a_skipped_window_undoes_all_its_updates():
    def step(self, data):
        # The first update is sound, and only the second meets the NaN.
        contrast(self, [[ops.nan_to_num(data[0][0])]])
        return contrast(self, data)

    def build():
        return Trainer(step, net=net(5, 2, layers.BatchNormalization()))

    data = (normal(36, 5), normal(36, 3)), np.zeros(36)
    data[0][0][[1, 30]] = np.nan
    goal = plain(build)
    model = wrapped(build, skip_nonfinite=True, normalization="exact_batch")
    start, expected = flat(goal), fit(goal, batches(data, 12)[1], 12)
    found = fit(model, data, 4)
    assert_same_state(model, goal, start)
    assert found["skipped_windows"] == [2]
    assert found["tracked_loss"] == pytest.approx(expected["tracked_loss"], 1e-5)


@pytest.mark.parametrize("options", [{"skip_nonfinite": True}, {"clipper": "auto"}])
@pytest.mark.slow
def test_an_overflow_halves_the_scale_and_no_clipper_hides_it(options):
    def step(self, data):
        return self.descend("net", lambda: 1e6 * spread(self.net(data[0][0])))

    def build():
        return Trainer(step, net=net(5, 2), optimizer=lambda: scaled(2.0**127))

    model = wrapped(build, **options)
    before = flat(model.net)
    fit(model, ONE_WINDOW, 4)
    assert np.array_equal(flat(model.net), before)
    assert float(model.by_part["net"].dynamic_scale.numpy()) == 2.0**126


@pytest.mark.parametrize("name", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.slow
def test_mixed_precision(name, policy):
    policy(name)

    def step(self, data):
        return self.descend(
            "net", lambda: spread(ops.cast(self.net(data[0][0]), "float32"))
        )

    def build():
        return Trainer(step, net=net(5, 2), optimizer=scaled)

    goal, model = plain(build), wrapped(build)
    start = flat(goal.net)
    fit(goal, DATA, 12)
    fit(model, DATA, 4)
    assert distance(model.net, goal.net, start) < 0.02


def two_norms():
    norm = layers.BatchNormalization
    return norm(momentum=0.8), Narrow(3, "tanh", use_bias=False), norm(momentum=0.8)


@pytest.mark.parametrize(
    "build", [lambda: encoder(*two_norms()), lambda: gan(*two_norms(), penalty=1.0)]
)
@pytest.mark.slow
def test_exact_batch(build):
    compare_steps(build, ONE_WINDOW)


@pytest.mark.slow
def test_frozen_batch_norm():
    def reference():
        return encoder(ga.get_normalization("frozen")(layers.BatchNormalization()))

    def build():
        return encoder(layers.BatchNormalization())

    compare_steps(build, ONE_WINDOW, reference, normalization="frozen")


@pytest.mark.slow
def test_under_batch_the_statistics_move_once():
    def build():
        return encoder(layers.BatchNormalization(momentum=0.8, name="norm"))

    goal, model = plain(build), wrapped(build, normalization="batch")
    fit(goal, ONE_WINDOW, 12)
    fit(model, ONE_WINDOW, 4)
    found, expected = (flat(x.net.non_trainable_weights) for x in (model, goal))
    np.testing.assert_allclose(found, expected, 1e-5, 1e-7)


@pytest.mark.slow
def test_running_out_of_memory_after_the_first_update():
    def build(room):
        def step(self, data):
            loss = contrast(self, data)
            return loss + self.descend("late", lambda: spread(self.late(data[0][0])))

        parts = {"net": net(5, 2), "late": net(5, 2, Greedy(room))}
        return Trainer(step, tuple(parts), **parts)

    model = compare_steps(
        lambda: build(6), ONE_WINDOW, lambda: build(99), 12, micro_batch_size="auto"
    )
    assert model.micro_batch_size == 6


def test_it_says_once_what_it_does(capsys):
    fit(wrapped(encoder), DATA, 4, epochs=2)
    (line,) = capsys.readouterr().out.splitlines()
    assert "`Trainer` has its own `train_step`" in line
    assert "window of 12 samples, and all else on 4" in line


def test_an_optimizer_that_accumulates_too_is_refused():
    def optimizer():
        return ga.get_accumulator("optimizer", sgd(), steps=3)

    with pytest.raises(ValueError, match="must not accumulate already"):
        fit(wrapped(lambda: gan(optimizer=optimizer)), DATA, 4)
