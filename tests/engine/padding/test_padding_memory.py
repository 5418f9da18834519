"""Trimming and its check need no more than a micro-batch does, and miss nothing."""

import gc
import math
import tracemalloc
import weakref
from operator import itemgetter
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers, ops

from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.padding import runs
from gradient_accumulator._keras import call_with, graph
from tests.shared.oracle import (
    accumulating,
    assert_exact,
    fit,
    flat,
    large,
    only_on,
)
from tests.shared.padded import (
    LENGTH,
    NOT_ON_JAX,
    WORDS,
    Tagger,
    cross_entropy,
    named,
    token_losses,
)

pytestmark = pytest.mark.eager


def trimming(build=Tagger, loss=None, **options):
    options = {"steps": 2, "trim_padding": True, "coupled_loss": False, **options}
    return accumulating("model", build, loss=loss or cross_entropy(), **options)


def elements(tensors):
    """The most in any one. TensorFlow may have forgotten a size."""
    shapes = (x.shape for x in keras.tree.flatten(tensors) if ops.is_tensor(x))
    return max((math.prod(n or 1 for n in shape) for shape in shapes), default=0)


def most_elements(function, *arguments):
    """The most that any layer takes or gives."""
    seen = []
    hook = graph.on_output(lambda _, *tensors: seen.append(elements(tensors)))
    call_with([hook], function, *arguments)
    return max(seen)


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_no_layer_or_loss_gets_more_than_a_micro_batch(size):
    seen = []

    def loss(y, logits):
        seen.append(elements(logits))
        return token_losses(y, logits)

    data = named([LENGTH, 2, 3, 2][: 2 * size])
    by_layers = most_elements(fit, trimming(loss=loss), data, size)
    assert by_layers == max(seen) == size * LENGTH * WORDS


@NOT_ON_JAX
def test_a_long_sample_in_a_small_batch_makes_no_large_one_long():
    data = named([2, 3, 2, 3, LENGTH])
    parts = np.s_[:4, :4], np.s_[4:]
    batches = (keras.tree.map_structure(itemgetter(part), data) for part in parts)
    goal, model = large(Tagger, loss=cross_entropy()), trimming()
    start = flat(goal)
    fit(goal, data, 5)
    assert most_elements(fit, model, batches) == LENGTH * WORDS
    assert_exact(model, goal, start)


def wide(words):
    body = layers.Embedding(WORDS, 2, mask_zero=True), layers.Dense(words)
    return keras.Sequential([keras.Input((None,), dtype="int32"), *body])


def with_masks(sizes, length):
    x, y, weights = named(sizes, length=length, pad=0)
    return x["ids"], y, weights


@only_on("torch", because="its tensors aren't NumPy's, and it compiles nothing")
def test_no_array_on_the_host_is_as_large_as_the_outputs():
    words, length = 4096, 256
    # What a first run imports would count.
    fit(trimming(), named([2, 3]), 1)
    model = trimming(lambda: wide(words))
    tracemalloc.start()
    try:
        fit(model, with_masks([2, 3], length), 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * words * length


@only_on("torch", because="its tensors can be counted while the loss runs")
def test_the_loss_runs_beside_one_prediction():
    counts, words = [], 11

    def loss(y, logits):
        gc.collect()
        tensors = (x for x in gc.get_objects() if type(x) is type(logits))
        counts.append(len({x.data_ptr() for x in tensors if x.shape[1:] == shape}))
        return token_losses(y, logits)

    shape, model = (LENGTH, words), trimming(lambda: wide(words), loss)
    # This leaves out all that exists already, which would take long to go through.
    gc.freeze()
    try:
        model.test_on_batch(*with_masks([3], LENGTH))
    finally:
        gc.unfreeze()
    assert max(counts) == 1


@NOT_ON_JAX
def test_the_programs_of_the_check_are_freed(monkeypatch):
    programs = []

    def compiled(*arguments, **options):
        program = harness.compiled(*arguments, **options)
        programs.append(weakref.ref(program))
        return program

    noting = SimpleNamespace(compiled=compiled, trace=harness.trace)
    monkeypatch.setattr(runs, "harness", noting)
    model = trimming()
    model.test_on_batch(*named([2]))
    assert {program() for program in programs} == {None}


@NOT_ON_JAX
@pytest.mark.parametrize("position", [0, 4])
def test_one_entry_that_moves_only_at_the_real_length(position, monkeypatch):
    """No gradient shows it, nor would a shorter padding. It is in one of 3 pieces."""

    class Stepped(Tagger):
        def call(self, x):
            length = x["ids"].shape[1]
            step = np.zeros((length, WORDS), "float32")
            step[position : position + 1, -1] = 0.01 * (length == LENGTH)
            return super().call(x) + ops.convert_to_tensor(step)

    monkeypatch.setattr(runs, "_PIECE", 2 * WORDS)
    with pytest.raises(ValueError, match="reads its padding"):
        trimming(Stepped).test_on_batch(*named([5]))
