"""With `trim_padding`, training is that of the large batch with all of its padding."""

import warnings

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import gradient_accumulator as ga
from gradient_accumulator._engine.padding.trimmer import bucket
from tests.shared.oracle import (
    BACKEND,
    accumulating,
    assert_exact,
    assert_same_logs,
    batches,
    fit,
    flat,
    large,
    normal,
    only_on,
)
from tests.shared.padded import (
    LENGTH,
    NOT_ON_JAX,
    PER_TOKEN,
    WORDS,
    Pooled,
    Tagger,
    classes,
    cross_entropy,
    lengths,
    masked,
    named,
    nonzero,
    texts,
    token_losses,
    trimmed,
)

pytestmark = pytest.mark.eager
# The first window of `lengths()` in micro-batches of four, once it is sorted.
SORTED = [16, 8, 4]


@pytest.mark.parametrize(
    "reduction",
    [
        "sum_over_batch_size",
        pytest.param(PER_TOKEN, marks=pytest.mark.slow),
        pytest.param("sum", marks=pytest.mark.slow),
        pytest.param(
            None,
            marks=[
                pytest.mark.slow,
                only_on("tensorflow", because="Keras can't elsewhere"),
            ],
        ),
    ],
)
@pytest.mark.slow
def test_every_reduction_with_metrics_and_validation(reduction, cuts):
    trimmed(
        optimizer=lambda: keras.optimizers.SGD(
            0.01 if reduction in ("sum", None) else 0.5
        ),
        loss=cross_entropy(reduction=reduction),
        compiling={"weighted_metrics": ["sparse_categorical_accuracy"]},
        fitting=lambda: {"validation_data": named(seed=1)},
    )
    assert cuts[0] == SORTED
    assert all(min(window) < LENGTH for window in cuts)


def tokens_and_labels(**options):
    ids, _ = texts(**options)
    return ids, np.roll(ids, 1, 0)


def ignoring():
    x, labels, weights = named()
    return x, np.where(weights, labels, -100).astype("int32")


def two_heads():
    ids = keras.Input((None,), dtype="int32")
    hidden = layers.Embedding(WORDS, 4, mask_zero=True)(ids)
    pooled = layers.GlobalAveragePooling1D()(hidden)
    heads = layers.Dense(WORDS, name="tags"), layers.Dense(3, name="topic")
    return keras.Model(ids, [heads[0](hidden), heads[1](pooled)])


class TwoTaggers(Tagger):
    def call(self, x):
        logits = super().call(x)
        return logits, 2 * logits


def signals():
    mask = texts()[1]
    return np.where(mask[..., None], normal(24, LENGTH, 2), -9), normal(24, 1)


def recurrent():
    body = layers.Masking(-9), layers.SimpleRNN(3), layers.Dense(1)
    return keras.Sequential([keras.Input((None, 2)), *body])


def with_pair_mask():
    ids = keras.Input((None,), dtype="int32", name="ids")
    pairs = keras.Input((None, None), dtype="bool", name="attention_mask")
    x = layers.Embedding(WORDS, 4)(ids)
    x = layers.MultiHeadAttention(1, 2)(x, x, attention_mask=pairs)
    return keras.Model([ids, pairs], layers.Dense(WORDS)(x))


def pair_mask_data():
    x, labels, weights = named()
    pairs = x["padding_mask"][:, None] & np.tri(LENGTH, dtype=bool)
    return [x["ids"], pairs], labels, weights


class Shifting(Tagger):
    def call(self, x):
        return super().call(x)[:, :-1]


class Floored(Tagger):
    """Its maximum is never below zero, as long as any padding is left."""

    def call(self, x):
        mask = ops.cast(x["padding_mask"], "float32")[..., None]
        return self.head(ops.max(self.hidden(x) * mask, 1))


def with_categories():
    ids, kinds = keras.Input((None,), dtype="int32"), keras.Input((9,), dtype="int32")
    words = layers.Embedding(WORDS, 4, mask_zero=True)
    pooled = [average()(words(x)) for x in (ids, kinds)]
    return keras.Model([ids, kinds], layers.Dense(3)(layers.Concatenate()(pooled)))


def average():
    return layers.GlobalAveragePooling1D()


CASES = {
    "Keras's mask": (
        masked,
        tokens_and_labels(),
        # On jax, Keras's own training step loses the mask before it gets to a metric.
        {"compiling": {"metrics": ["acc"] * (BACKEND != "jax")}},
    ),
    "a classifier": (lambda: masked(average()), (texts()[0], classes()), {}),
    "left padding": (
        lambda: masked(layers.SimpleRNN(3)),
        (texts(left=True)[0], classes()),
        {},
    ),
    "left padding with a label for each position": (
        masked,
        tokens_and_labels(left=True),
        {},
    ),
    "vectors": (recurrent, signals(), {"loss": "mse"}),
    "attention_mask": (
        lambda: Pooled(name="attention_mask"),
        (named(name="attention_mask")[0], classes(), 1 + normal(24) ** 2),
        {"compiling": {"metrics": ["acc"]}},
    ),
    "a mask over pairs": (with_pair_mask, pair_mask_data(), {}),
    "ignore_class": (Tagger, ignoring(), {"loss": cross_entropy(ignore_class=-100)}),
    "a metric that divides by padding": (
        Tagger,
        ignoring(),
        {"loss": cross_entropy(ignore_class=-100), "compiling": {"metrics": ["acc"]}},
    ),
    "a weighted metric that counts padding": (
        Tagger,
        (*ignoring(), np.ones((24, LENGTH), "float32")),
        {
            "loss": cross_entropy(ignore_class=-100),
            "compiling": {"weighted_metrics": ["acc"]},
        },
    ),
    "a loss that is constant on padding": (
        Tagger,
        (named()[0], np.sign(normal(24, LENGTH, WORDS)) * named()[2][..., None]),
        {"loss": "hinge"},
    ),
    "a maximum over masked values": (Floored, (named()[0], classes()), {}),
    "a function": (
        lambda: masked(layers.Conv1D(3, 2, padding="causal"), mask_zero=False),
        (*tokens_and_labels(), texts()[1].astype("float32")),
        {"trim_padding": nonzero},
    ),
    "a head for tokens and one for texts": (
        two_heads,
        (texts()[0], (tokens_and_labels()[1], classes())),
        {"loss": [cross_entropy(), cross_entropy()]},
    ),
    "two terms": (
        TwoTaggers,
        (named()[0], (named()[1],) * 2, (named()[2],) * 2),
        {"loss": [cross_entropy(), cross_entropy(reduction=PER_TOKEN)]},
    ),
    "a model that shifts": (
        Shifting,
        (named()[0], named()[1][:, 1:], named()[2][:, 1:]),
        {},
    ),
    "micro_batch_size": (Tagger, named(), {"micro_batch_size": 4, "batch_size": 12}),
    "a short window": (Tagger, named(lengths(21)), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_kinds_of_model_and_data(case, cuts):
    build, data, options = CASES[case]
    trimmed(build, data, **options)
    assert cuts[0] == SORTED


@pytest.mark.slow
@NOT_ON_JAX
def test_keras_s_own_loss_gets_the_targets_trimmed(monkeypatch):
    seen, call = set(), keras.losses.SparseCategoricalCrossentropy.call

    def noting(loss, y, logits):
        seen.add(tuple(logits.shape[:2]))
        return call(loss, y, logits)

    noting.__module__ = call.__module__
    monkeypatch.setattr(keras.losses.SparseCategoricalCrossentropy, "call", noting)
    trimmed(compiling={"weighted_metrics": ["sparse_categorical_crossentropy"]})
    assert {(4, length) for length in SORTED} <= seen


def masked_mean(y, logits):
    mask = ops.cast(y != 1, "float32")
    return ops.sum(token_losses(y, logits) * mask) / ops.sum(mask)


def mean_with_padding(y, logits):
    return ops.mean(token_losses(y, logits) * ops.cast(y != 1, "float32"), -1)


def of_probabilities(y, probabilities):
    losses = keras.losses.sparse_categorical_crossentropy(y, probabilities)
    return losses * ops.cast(y != 1, "float32")


class OwnLoss(Tagger):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        mask = ops.cast(x["padding_mask"], "float32")
        return ops.sum(token_losses(y, y_pred) * mask) / ops.sum(mask)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (Tagger, masked_mean),
        (Tagger, mean_with_padding),
        (lambda: Tagger(activation="softmax"), of_probabilities),
        (OwnLoss, masked_mean),
    ],
)
def test_a_loss_that_masks_by_hand(build, loss, cuts):
    data, route = named()[:2], "cache" if loss is masked_mean else "sum"
    trimmed(build, data, loss, route=route, fitting=lambda: {"validation_data": data})
    assert all(window == sorted(window)[::-1] != [LENGTH] * 3 for window in cuts)


@pytest.mark.slow
@NOT_ON_JAX
@pytest.mark.usefixtures("no_budget")
def test_a_mean_beyond_the_budget_is_sorted(cuts):
    trimmed(data=named()[:2], loss=mean_with_padding, route="totals")
    assert cuts[0] == SORTED


def neighbours(_, scores):
    return ops.softplus(scores[1::2] - scores[::2])


def by_rank(y, scores):
    weights = ops.cast(ops.arange(ops.shape(scores)[0]), "float32")
    return token_losses(y, scores) * weights / 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "coupled"), [(neighbours, "auto"), (by_rank, "auto"), (by_rank, True)]
)
def test_a_loss_gets_the_samples_in_their_order(loss, coupled, cuts):
    trimmed(
        Pooled,
        (named()[0], classes()),
        loss,
        coupled_loss=coupled,
        route="cache",
        compiling={"metrics": [by_rank]},
    )
    assert cuts[-2] == SORTED


@pytest.mark.slow
@NOT_ON_JAX
def test_neighbours_stay_together_where_outputs_are_not_joined(cuts, capsys):
    trimmed(Pooled, (named()[0], classes()), neighbours, coupled_loss=False)
    assert cuts[0] == [8, 16, 8]
    assert "Trimming without sorting" in capsys.readouterr().out


def translator():
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    words = layers.Embedding(WORDS, 4, mask_zero=True)
    x = layers.MultiHeadAttention(1, 2)(words(target), words(source))
    return keras.Model([source, target], layers.Dense(WORDS)(x))


@pytest.mark.slow
@NOT_ON_JAX
@pytest.mark.parametrize(("size", "left"), [(8, False), (8, True), (LENGTH, False)])
def test_a_source_and_a_target(size, left, cuts):
    source, _ = texts(left=left)
    target, _ = texts(np.minimum(lengths(seed=1), 3), size, seed=1)
    trimmed(translator, ([source, target], (target + 1) % WORDS))
    assert cuts[0] == [16, 8, 8 if size == 8 else 4]


@pytest.mark.slow
@NOT_ON_JAX
def test_a_masked_input_of_fixed_size_is_no_sequence(cuts):
    trimmed(with_categories, ([texts()[0], texts(np.ones(24), 9)[0]], classes()))
    assert cuts[0] == [16, 9, 9]


@pytest.mark.slow
@NOT_ON_JAX
def test_a_function_may_give_a_mask_for_each_sequence(cuts):
    source, target = texts()[0], texts(np.full(24, 1), 8)[0]
    data = [source, target], target
    trimmed(translator, data, trim_padding=lambda batch: [x != 0 for x in batch[0]])
    assert cuts[0] == SORTED


@pytest.mark.slow
@NOT_ON_JAX
def test_batches_that_are_padded_each_to_its_own_length(cuts):
    data = named()
    goal, model = large(Tagger, loss=cross_entropy()), pair()[1]
    start = flat(goal)
    fit(goal, data, 12)

    def own_length(batch):
        longest = batch[0]["padding_mask"].sum(1).max()
        return keras.tree.map_structure(lambda x: x[:, :longest], batch)

    fit(model, (own_length(batch) for batch in batches(data, 4)))
    assert_exact(model, goal, start)
    assert cuts[0] == SORTED


@pytest.mark.slow
@NOT_ON_JAX
@pytest.mark.parametrize("case", ["a scalar", "another array", "a full sequence"])
def test_batches_that_differ_in_more_than_padding_are_left_as_they_are(case, cuts):
    def batch(size):
        x, y, weights = named([2, 3])
        other = np.array(size) if case == "a scalar" else np.ones((2, size), bool)
        name = "other_padding_mask" if case == "a full sequence" else "other"
        return {**x, name: other}, y, weights

    model = pair(steps=2)[1]
    for size in (3, 5):
        model.train_on_batch(*batch(size))
    assert cuts[-1] == [LENGTH] * 2


def pair(build=Tagger, **options):
    options = {"steps": 3, "trim_padding": True, **options}
    model = accumulating("model", build, loss=cross_entropy(), **options)
    return large(build, loss=cross_entropy()), model


@pytest.mark.slow
@NOT_ON_JAX
def test_evaluate_sorts_each_batch(cuts):
    x, y, weights = named()
    options = {"sample_weight": weights, "verbose": 0, "return_dict": True}
    goal, model = pair(micro_batch_size=4)
    assert_same_logs(*(m.evaluate(x, y, 12, **options) for m in (model, goal)))
    assert cuts[0] == SORTED


@pytest.mark.slow
@NOT_ON_JAX
def test_verify_holds_the_trimmed_window_against_the_padded_batch(cuts):
    x, y, weights = named(lengths(12))
    assert ga.verify(pair()[1], x, y, sample_weight=weights).exact
    # The large batch doesn't go through the engine at all.
    assert cuts == [SORTED]


@pytest.mark.slow
@NOT_ON_JAX
def test_a_window_with_no_padding_runs_no_check(monkeypatch, cuts):
    monkeypatch.delattr("gradient_accumulator._engine.padding.check.PaddingCheck.run")
    trimmed(data=named(np.full(24, LENGTH)))
    assert cuts[0] == [LENGTH] * 3


@pytest.mark.slow
@NOT_ON_JAX
def test_an_empty_sample_keeps_its_padding(cuts):
    """Attention with every position masked averages over them all."""

    class First(Tagger):
        def call(self, x):
            return super().call(x)[:, 0]

    trimmed(First, (named([0, *[2] * 23])[0], classes()))
    assert cuts[:2] == [[LENGTH, 4, 4], [4, 4, 4]]


@pytest.mark.slow
@NOT_ON_JAX
def test_a_sample_whose_loss_is_nan_alone_shows_nothing(cuts):
    x, labels, _ = named([2] * 12 + [3] * 12)
    labels[1:12] = labels[0, :1] = 1
    labels[0, 1] = 3
    trimmed(data=(x, labels), loss=masked_mean, coupled_loss=True, route="cache")
    assert cuts[-1] == [4, 4, 4]


@NOT_ON_JAX
@pytest.mark.slow
@settings(max_examples=6)
@given(
    st.lists(st.integers(0, 12), min_size=2, max_size=14).filter(any),
    st.integers(1, 4),
    st.integers(1, 3),
)
def test_any_lengths_in_any_windows(sizes, batch_size, steps):
    trimmed(
        data=named(sizes, length=12),
        batch_size=batch_size,
        steps=steps,
        compiling={"run_eagerly": BACKEND == "tensorflow"},
    )


@given(st.integers(1, 5000), st.booleans())
def test_buckets_hold_their_lengths_and_few_are_compiled(size, is_compiled):
    found = [bucket(length, size, is_compiled) for length in range(size + 1)]
    assert all(length <= x <= size for length, x in enumerate(found))
    assert all(x <= 1.5 * length for length, x in enumerate(found) if length > 32)
    assert not is_compiled or len(set(found)) <= max(4, 2 * np.ceil(np.log2(size)) - 8)


@pytest.mark.slow
@NOT_ON_JAX
def test_an_automatic_size(monkeypatch, cuts):
    call = Tagger.call

    def limited(model, x):
        if x["ids"].shape[0] > 4:
            raise MemoryError
        return call(model, x)

    goal, model = pair(steps=1, micro_batch_size="auto")
    start, expected = flat(goal), fit(goal, named(), 12)
    # On jax and torch, Keras would otherwise build the metrics on a whole batch.
    model.test_on_batch(*batches(named(), 2)[0])
    monkeypatch.setattr(Tagger, "call", limited)
    assert_same_logs(fit(model, named(), 12), expected)
    assert_exact(model, goal, start)
    assert (model.micro_batch_size, cuts[1]) == (3, [16, 8, 8, 4])


@pytest.mark.slow
@only_on("tensorflow", because="it has replicas that each take a micro-batch")
@pytest.mark.parametrize("loss", [cross_entropy(), masked_mean])
def test_two_replicas_share_a_length_in_each_round(loss, mirrored, cuts):
    trimmed(data=named(lengths(21)), loss=loss, scope=mirrored.scope)
    assert cuts[0] == [16, 16, 8, 8, 4, 4]


@only_on("jax", because="`DataParallel` has a replica on each of its two devices")
def test_data_parallel(cuts, on_cpu):
    def scope():
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        return warnings.catch_warnings()

    try:
        trimmed(scope=scope)
    finally:
        keras.distribution.set_distribution(None)
    assert cuts[0] == [16, 16, 8, 8, 4, 4]


@pytest.mark.slow
@NOT_ON_JAX
@pytest.mark.parametrize(
    ("build", "data"), [(Tagger, named()), (masked, tokens_and_labels())]
)
def test_one_hint_if_most_of_a_window_is_padding(build, data, capsys):
    fit(pair(build, trim_padding=False)[1], data, 4, epochs=2)
    share = 1 - lengths(12).mean() / LENGTH
    assert capsys.readouterr().out.count(f"{share:.0%} of this window is padding") == 1


@pytest.mark.slow
@NOT_ON_JAX
def test_no_hint_if_less_is(capsys):
    fit(pair(trim_padding=False)[1], named(np.full(12, 9)), 4)
    assert not capsys.readouterr().out


@keras.saving.register_keras_serializable("tests")
def registered(batch):
    return nonzero(batch)


@pytest.mark.slow
@NOT_ON_JAX
@pytest.mark.parametrize("option", [True, registered])
def test_the_option_is_saved(option, tmp_path, cuts):
    pair(masked, trim_padding=option)[1].save(tmp_path / "a.keras")
    fit(keras.saving.load_model(tmp_path / "a.keras"), tokens_and_labels(), 4)
    assert cuts[0] == SORTED


@pytest.mark.slow
@NOT_ON_JAX
def test_a_function_that_is_not_registered_is_left_out(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="isn't saved.*register_keras_serializable"):
        pair(masked, trim_padding=nonzero)[1].save(tmp_path / "a.keras")
    pair(masked, trim_padding=registered)[1].save(tmp_path / "b.keras")
    monkeypatch.delitem(keras.saving.get_custom_objects(), "tests>registered")
    with pytest.warns(UserWarning, match="'tests>registered' of `trim_padding` isn't"):
        loaded = [keras.saving.load_model(tmp_path / f"{x}.keras") for x in "ab"]
    assert not any("trim_padding" in x.get_config()["settings"] for x in loaded)
