"""On torch, a network of Keras's own layers is recorded once and then played."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from gradient_accumulator._backends import backend
from tests.shared.norms import gently, norm
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    compare,
    fit,
    flat,
    mlp,
    normal,
    only_on,
    regression,
    tagger,
    tokens,
)

pytestmark = only_on("torch", because="The other backends compile the step.")

if BACKEND == "torch":
    import torch

    from gradient_accumulator._backends.torch import recording


def coupled(y, y_pred):
    return ops.mean(ops.square(y - y_pred)) + ops.var(y_pred)


class OwnStep(keras.Model):
    def __init__(self, network):
        super().__init__()
        self.network, self.built = network, True

    def call(self, x):
        return self.network(x)

    def train_step(self, data):
        loss = coupled(data[1], self.network(data[0], training=True))
        variables = self.trainable_variables
        gradients = torch.autograd.grad(loss, [v.value for v in variables])
        with torch.no_grad():
            self.optimizer.apply(list(gradients), variables)
        return {"loss": loss.detach()}


ROUTES = pytest.mark.parametrize("route", ["cache", "slice"])


def model_for(route, build):
    if route == "slice":
        return accumulating("model", lambda: OwnStep(build()), steps=4)
    return accumulating("model", build, loss=coupled, steps=4, coupled_loss=True)


@pytest.fixture
def plays(monkeypatch):
    """Gets an entry for each recording that is played to its end."""
    results, play = [], recording.Recording.play

    def noting(*args):
        played = play(*args)
        results.extend(True for _ in played)
        return played

    monkeypatch.setattr(recording.Recording, "play", noting)
    return results


def attending():
    x = keras.Input((5,))
    rows = layers.Dense(4)(layers.Reshape((5, 1))(x))
    rows = layers.MultiHeadAttention(2, 2, dropout=0.3)(rows, rows)
    rows = layers.LSTM(3)(layers.Dropout(0.5)(layers.LayerNormalization()(rows)))
    return keras.Model(x, layers.Dense(2)(rows)[:, :2] * 2)


@ROUTES
@pytest.mark.parametrize("build", [lambda: mlp(layers.Dropout(0.5)), attending])
def test_playing_changes_no_digit_and_no_draw(route, build, plays, monkeypatch):
    def trained():
        model = model_for(route, build)
        # The last micro-batch is short.
        fit(model, regression(30), 4)
        return flat(model)

    played = trained()
    assert len(plays) >= 8
    monkeypatch.setattr(backend.compiling, "recorder", None)
    np.testing.assert_array_equal(played, trained())


def test_a_mask_reaches_the_loss(plays):
    loss = "sparse_categorical_crossentropy"
    compare(build=tagger, data=tokens(), loss=loss, coupled_loss=True, route="cache")
    assert plays


@ROUTES
@pytest.mark.parametrize("kind", ["lambda", "hook", "regularizer", "remat", "seed"])
def test_a_layer_that_does_more_than_compute_always_runs(route, kind, plays):
    def build():
        if kind == "lambda":
            return keras.Sequential([keras.Input((5,)), layers.Lambda(ops.sin), mlp()])
        if kind == "seed":
            return mlp(layers.Dropout(0.5, seed=1))
        if kind == "remat":
            with keras.RematScope("full"):
                return mlp()
        options = {"activity_regularizer": "l2"} if kind == "regularizer" else {}
        network = keras.Sequential([keras.Input((5,)), layers.Dense(2, **options)])
        if kind == "hook":
            network.layers[0].register_forward_hook(lambda *_: None)
        return network

    fit(model_for(route, build), regression(16), 4)
    assert not plays


@ROUTES
def test_an_attribute_counts_from_the_next_window(route, monkeypatch):
    def trained():
        dropout = layers.Dropout(0.5)
        model = model_for(route, lambda: mlp(dropout))
        change = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: setattr(
                dropout, "rate", dropout.rate / 2
            )
        )
        fit(model, regression(48), 4, callbacks=[change])
        return flat(model)

    played = trained()
    monkeypatch.setattr(backend.compiling, "recorder", None)
    np.testing.assert_array_equal(played, trained())


def reversing(x):
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, gradient: -gradient)

    return Reversal.apply(x)


def without_gradient(x):
    with torch.no_grad():
        factor = x * 2
    return x * factor


def in_half_precision(x):
    with torch.autocast("cpu", torch.bfloat16):
        return x @ x.T


UNFAITHFUL = {
    "branch": lambda x: x if x[0, 0] > 0 else -x,
    "number": lambda x: x * x.sum().item(),
    "numpy": lambda x: x * torch.from_numpy(x.detach().numpy().copy()),
    "shape from data": lambda x: x * len((x + torch.rand(1))[x > 0]) * torch.rand(1),
    "tensor in a slice": lambda x: x[: (x > 0).sum(0).max()],
    "in place": lambda x: x * torch.as_tensor(np.ones(1, "float32")).add_(1),
    "custom gradient": reversing,
    "no_grad": without_gradient,
    "autocast": in_half_precision,
    "vmap": lambda x: torch.vmap(torch.sin)(x),
}


@pytest.mark.parametrize("name", UNFAITHFUL)
def test_code_that_no_recording_can_repeat_runs_itself(name):
    def results(apply):
        torch.manual_seed(0)
        for seed in range(6):
            x = torch.tensor(normal(4, 3, seed=seed), requires_grad=True)
            y = apply(UNFAITHFUL[name], x)
            yield y.detach().float()
            yield from torch.autograd.grad(y.sum(), x)

    expected = flat(list(results(lambda function, x: function(x))))
    played = flat(list(results(recording.TorchRecorder([]))))
    np.testing.assert_array_equal(played, expected)


def test_other_shapes_are_recorded_once_they_repeat():
    recorder, sizes = recording.TorchRecorder([]), []

    def function(x):
        sizes.append(len(x))
        return x / len(x)

    for size in (2, 2, 3, 4, 2, 3, 3, 3, 3):
        assert recorder(function, torch.ones(size)).sum() == pytest.approx(1)
    assert sizes == [2, 3, 4, 3, 3]


def test_code_that_writes_only_to_its_own_tensors_is_played():
    runs = []

    def code(x):
        runs.append(x)
        return (x + 1).mul_(3)

    recorder = backend.compiling.recorder([])
    results = [recorder(code, torch.full((2,), float(i))).tolist() for i in range(3)]
    assert results == [[3, 3], [6, 6], [9, 9]]
    assert len(runs) == 1


def test_code_that_writes_to_a_view_of_its_input_always_runs():
    runs = []

    def code(x):
        runs.append(x)
        return x.reshape(-1).mul_(3)

    recorder = backend.compiling.recorder([])
    for _ in range(3):
        recorder(code, torch.ones(2, 2))
    assert len(runs) == 3


def test_each_level_of_batch_norm_is_played(monkeypatch):
    def build():
        normed = (x for _ in range(2) for x in (layers.Dense(4), norm(), layers.ELU()))
        return mlp(*normed)

    played, play = [], recording.Recording.play
    monkeypatch.setattr(
        recording.Recording, "play", lambda *x: played.append(1) or play(*x)
    )
    options = {"batch_size": 2, "steps": 4}
    compare(["model"], build, regression(16), gently, **options)
    # Two levels go forward and backward, for three of four micro-batches in 4 windows.
    assert len(played) == 2 * 2 * 3 * 4
