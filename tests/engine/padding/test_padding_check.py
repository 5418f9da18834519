"""What would change the result with `trim_padding` is refused before any update."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._engine.padding import trimmer
from tests.shared.oracle import accumulating, assert_exact, fit, flat, large, normal
from tests.shared.padded import (
    LENGTH,
    NOT_ON_JAX,
    Pooled,
    Tagger,
    classes,
    cross_entropy,
    masked,
    named,
    nonzero,
    texts,
    token_losses,
    trimmed,
)

pytestmark = [
    pytest.mark.eager,
    pytest.mark.filterwarnings("ignore:Layer .* does not support masking"),
]
IDS, MASK = texts()
TAGS, LABELLED = (IDS, IDS, MASK.astype("float32")), (IDS, classes())
READS = "reads its padding"


def refused(match, build, data, loss=None, **options):
    options = {"steps": 3, "trim_padding": True, **options}
    model = accumulating("model", build, loss=loss or cross_entropy(), **options)
    start = flat(model)
    with pytest.raises(ValueError, match=match):
        fit(model, data, 4)
    assert np.array_equal(flat(model), start)
    assert not model.optimizer.iterations.numpy()


def unmasked(*middle):
    return masked(*middle, mask_zero=False)


class Gated(layers.Layer):
    """Two gates that are still shut hide it from any value, and from any gradient."""

    def build(self, shape):
        self.gates = [self.add_weight((), "zeros") for _ in range(2)]

    def call(self, x):
        return x + self.gates[0] * self.gates[1] * ops.flip(x, 1)


class ByLength(Tagger):
    def call(self, x):
        mask = ops.cast(x["padding_mask"], "float32")[..., None]
        return self.head(ops.mean(self.hidden(x) * mask, 1))


class Strided(Tagger):
    def call(self, x):
        return super().call(x)[:, ::2]


def long_on_the_left():
    """By the end of each text, a fresh recurrent layer has all but forgotten."""
    return texts(np.full(24, 40), 48, left=True)[0], classes()


NETWORKS = {
    "average pooling": (lambda: unmasked(layers.GlobalAveragePooling1D()), LABELLED),
    "max pooling": (lambda: masked(layers.GlobalMaxPooling1D()), LABELLED),
    "a convolution": (lambda: masked(layers.Conv1D(3, 3, padding="same")), TAGS),
    "a recurrent layer": (lambda: unmasked(layers.SimpleRNN(3)), LABELLED),
    "shut gates": (lambda: unmasked(Gated()), TAGS),
    "a faint memory": (lambda: unmasked(layers.GRU(3)), long_on_the_left()),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", NETWORKS)
def test_a_network_that_reads_its_padding(case):
    refused(READS, *NETWORKS[case], trim_padding=lambda batch: batch[0] != 0)


def test_a_mean_that_divides_by_the_padded_length():
    refused(READS, ByLength, (named()[0], classes()))


@pytest.mark.slow
@NOT_ON_JAX
def test_a_length_that_hardly_shows_in_the_outputs():
    """The padding is zeroed, so that only the number of steps over it counts."""

    class Faint(Tagger):
        def call(self, x):
            mask = ops.cast(x["padding_mask"], "float32")[..., None]
            return 1 + 1e-3 * self.head(ops.mean(self.hidden(x) * mask, 1))

    refused(READS, Faint, (named()[0], classes()))


@pytest.mark.slow
@NOT_ON_JAX
def test_vectors_that_are_read():
    def build():
        body = layers.GRU(3), layers.Dense(3)
        return keras.Sequential([keras.Input((None, 2)), *body])

    x = normal(24, 48, 2) * (long_on_the_left()[0] != 0)[..., None]
    refused(READS, build, (x, classes()), trim_padding=lambda b: b[0].any(-1))


@pytest.mark.slow
@NOT_ON_JAX
def test_half_precision_hides_nothing(policy):
    policy("mixed_bfloat16")
    refused(READS, *NETWORKS["shut gates"], trim_padding=nonzero)


@pytest.mark.slow
@NOT_ON_JAX
def test_left_padding_with_a_position_embedding():
    refused("With left padding, so does a position", Tagger, named(left=True))


@pytest.mark.slow
@NOT_ON_JAX
def test_lengths_that_cut_real_tokens():
    lengths = {"trim_padding": lambda batch: np.ones(len(batch[0]), int)}
    refused("mark every real", lambda: masked(layers.SimpleRNN(3)), LABELLED, **lengths)


def test_a_fixed_input_length():
    def build():
        ids = keras.Input((LENGTH,), dtype="int32")
        return keras.Model(ids, masked()(ids))

    refused(r"keras.Input\(\(None,\)\)", build, TAGS)


@pytest.mark.slow
@NOT_ON_JAX
def test_outputs_that_cannot_be_padded_back():
    x, y, weights = named()
    refused("no entry for each position", Strided, (x, y[:, ::2], weights[:, ::2]))


def hinge_on_padding(y, logits):
    """A fresh model gives it no gradient at all."""
    return ops.relu(ops.max(logits, -1) - 0.5)


@pytest.mark.parametrize("loss", [cross_entropy(), token_losses, hinge_on_padding])
def test_a_loss_on_padded_positions(loss):
    refused("the loss counts padded positions", Tagger, named()[:2], loss)


@pytest.mark.slow
@NOT_ON_JAX
@pytest.mark.parametrize("row", [3, 7])
def test_one_weight_on_one_padded_position(row):
    x, y, weights = named()
    weights[row, -2] = 1
    refused("the loss counts padded", Tagger, (x, y, weights))


@pytest.mark.slow
@NOT_ON_JAX
def test_a_sample_of_weight_zero_vouches_for_no_other():
    x, y, _ = named([1] + [3] * 23)
    weights = (np.arange(24) > 0).astype("float32")[:, None]
    refused("the loss counts padded", Tagger, (x, y, weights))


@pytest.mark.slow
@NOT_ON_JAX
def test_padding_that_starts_to_count_later_stops_before_that_update():
    x, y, weights = named()
    weights[20, -1] = 1
    goal = large(Tagger, loss=cross_entropy())
    model = accumulating(
        "model", Tagger, loss=cross_entropy(), steps=3, trim_padding=True
    )
    start = flat(goal)
    fit(goal, keras.tree.map_structure(lambda a: a[:12], (x, y, weights)), 12)
    with pytest.raises(ValueError, match="the loss counts padded"):
        fit(model, (x, y, weights), 4)
    assert_exact(model, goal, start)


@pytest.mark.slow
@NOT_ON_JAX
@pytest.mark.parametrize("label", [5, 0])
def test_a_metric_on_padded_positions(label):
    x, y, weights = named()
    data = x, np.where(weights, y, label).astype("int32"), weights
    options = {"compiling": {"metrics": ["acc"]}}
    refused("metric 'acc' counts .*weighted_metrics", Tagger, data, **options)


@pytest.mark.slow
@NOT_ON_JAX
def test_evaluate_and_verify_refuse_too():
    model = accumulating("model", Tagger, loss=cross_entropy(), trim_padding=True)
    for run in (model.evaluate, lambda *data: ga.verify(model, *data)):
        with pytest.raises(ValueError, match="the loss counts padded"):
            run(*named()[:2])


@pytest.mark.slow
@NOT_ON_JAX
@pytest.mark.parametrize(
    ("option", "match"),
    [
        (True, "needs an input named `padding_mask`.*lambda batch"),
        (lambda batch: 3, r"a length for each sample.*the shapes \[\(\)\]"),
        (lambda batch: None, "a length for each sample"),
        (lambda batch: batch[0][:, 1:], r"the shapes \[\(4, 15\)\], for 4 samples"),
        (lambda batch: [1, 2, 3, 17], r"from 0 to 16.*\[1, 2, 3, 17\]"),
        (lambda batch: nonzero(batch) / 2.5, "whole numbers"),
    ],
)
def test_lengths_that_cannot_be_found(option, match):
    refused(match, unmasked, TAGS, trim_padding=option)


def test_one_length_for_two_sequences():
    x, y, weights = named()
    data = {**x, "other": IDS[:, :8]}, y, weights
    refused(r"\[8, 16\]. For a source", Tagger, data, trim_padding=lambda b: [1] * 4)


@pytest.mark.parametrize("value", ["yes", 1, None])
def test_a_bad_option(value):
    with pytest.raises(ValueError, match=f"Received: trim_padding={value!r}"):
        ga.get_accumulator("model", masked(), trim_padding=value)


class Centred(Pooled):
    def call(self, x):
        logits = super().call(x)
        return logits - ops.roll(logits, 1, 0)


class OwnSteps(Pooled):
    def train_step(self, *arguments):
        return super().train_step(*arguments)

    def test_step(self, *arguments):
        return super().test_step(*arguments)


def normed():
    return masked(layers.GlobalAveragePooling1D(), layers.BatchNormalization())


@pytest.mark.slow
@NOT_ON_JAX
@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (Centred, {"route": "slice"}, "a layer mixes samples"),
        (OwnSteps, {"route": "slice"}, "has its own `train_step`"),
        (OwnSteps, {"coupled_loss": False}, "has its own `train_step`"),
        (normed, {"normalization": "exact_batch"}, "batch norm"),
    ],
)
def test_what_is_never_trimmed_is_told_and_stays_exact(build, options, reason, cuts):
    data = LABELLED if build is normed else (named()[0], classes())
    with pytest.warns(UserWarning, match=f"`trim_padding` has no effect.*{reason}"):
        trimmed(build, data, logs=build is not OwnSteps, **options)
    assert {length for window in cuts for length in window} <= {LENGTH}


class Fours(Tagger):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        losses = token_losses(y, y_pred) * sample_weight
        if len(y) > 1 and ops.all(y == y[0]) and ops.any(y != y[0, 0]):
            raise ValueError("It needs samples that differ.")
        return ops.mean(losses)


class Counting(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.calls.assign_add(1)
        return x


class Distilled(Tagger):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(ops.mean(self.words(y), -1) * sample_weight * y_pred[..., 0])


@pytest.mark.slow
@NOT_ON_JAX
@pytest.mark.filterwarnings("ignore::gradient_accumulator.InexactWarning")
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (Fours, "can't be checked"),
        (lambda: Tagger(Counting()), "the step changes"),
        (Distilled, "the loss can't run apart"),
    ],
)
def test_what_is_summed_and_cannot_be_checked_keeps_its_padding(build, reason, cuts):
    options = {"steps": 3, "trim_padding": True, "coupled_loss": False}
    options["compiling"] = {"run_eagerly": True}
    model = accumulating("model", build, loss=cross_entropy(), **options)
    with pytest.warns(UserWarning, match=f"no effect, as .*{reason}"):
        fit(model, named(), 4)
    assert cuts == [[LENGTH] * 3] * 2


@pytest.mark.slow
@NOT_ON_JAX
def test_an_array_without_a_row_for_each_sample_keeps_the_padding(cuts):
    x, y, weights = named([2, 3])
    model = accumulating("model", Tagger, loss=cross_entropy(), trim_padding=True)
    with pytest.warns(UserWarning, match="no row for each sample"):
        model.train_on_batch({**x, "table": np.ones(5)}, y, weights)
    assert cuts == [[LENGTH]]


def eager(build, loss=None, **options):
    options = {"trim_padding": True, "compiling": {"run_eagerly": True}, **options}
    return accumulating("model", build, loss=loss or cross_entropy(), **options)


@NOT_ON_JAX
def test_a_test_step_of_the_users_is_not_trimmed():
    model = eager(OwnSteps, micro_batch_size=2)
    with pytest.warns(UserWarning, match="no effect.*its own `test_step`"):
        model.evaluate(named([2, 3])[0], classes(2), verbose=0)


@NOT_ON_JAX
def test_samples_whose_losses_are_nan_keep_their_padding(cuts):
    model = eager(Tagger, lambda y, logits: token_losses(y, logits) * np.nan)
    model.test_on_batch(*named([2, 3, 4]))
    assert cuts == [[LENGTH]]


@NOT_ON_JAX
def test_a_refusal_on_another_worker_stops_this_one(monkeypatch):
    model = eager(Tagger)
    monkeypatch.setattr(Replicas, "most", lambda replicas, value: trimmer.REFUSED)
    with pytest.raises(ValueError, match="refused on another worker"):
        model.train_on_batch(*named([2, 3]))


@NOT_ON_JAX
def test_running_out_of_memory_is_no_verdict_on_the_model(monkeypatch):
    def fail(*arguments):
        raise MemoryError

    for method in ("with_noise", "predict"):
        runs = "gradient_accumulator._engine.padding.runs.PaddingRuns"
        monkeypatch.setattr(f"{runs}.{method}", fail)
        with pytest.raises(MemoryError):
            eager(Tagger).train_on_batch(*named([2, 3]))


@NOT_ON_JAX
def test_an_error_in_the_function_says_what_it_gets():
    with pytest.raises(TypeError, match="gets one argument: the whole batch"):
        eager(Tagger, trim_padding=lambda x, y: x).train_on_batch(*named([2, 3]))
