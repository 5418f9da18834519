import math

import keras
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers, ops

from gradient_accumulator._engine.segments.cutting import cut_in_order
from gradient_accumulator._engine.segments.program import Call, Program
from tests.shared.slices import assert_same


def chain(sizes, skips=()):
    """Each call takes the result before it, and any that a skip brings to it."""
    calls = [
        Call(None, None, [i, *(start for start, end in skips if end == i)], [i + 1])
        for i in range(len(sizes))
    ]
    by_key = {0: 0, **dict(enumerate(sizes, 1))}
    return Program(calls, [len(sizes)], list, [], {}, by_key, [])


def peak(program):
    """The most bytes that are kept or recomputed at once."""
    kept, most = set(), 0
    for segment in cut_in_order(program):
        made = {key for call in segment.calls for key in call.outputs}
        most = max(most, sum(map(program.sizes.get, kept | made)))
        kept.update(segment.gives)
    return most


@given(st.integers(4, 400))
def test_memory_grows_with_the_square_root_of_the_depth(depth):
    assert peak(chain([100] * depth)) <= 2.5 * math.sqrt(depth) * 100


@given(st.integers(4, 40), st.integers(20, 1000))
def test_the_cuts_are_where_little_passes(blocks, width):
    program = chain([width, width, 1] * blocks)
    passing = {program.sizes[key] for x in cut_in_order(program) for key in x.gives}
    assert peak(program) <= 3 * width + 3 * math.sqrt(2 * width * blocks)
    assert passing == {1}


@given(st.lists(st.integers(1, 999) | st.none(), min_size=1, max_size=40), st.data())
def test_each_call_runs_once_and_has_all_that_it_takes(sizes, data):
    place = st.integers(0, len(sizes) - 1)
    skips = data.draw(st.lists(st.tuples(place, place).map(sorted), max_size=5))
    program = chain([*sizes, 1], skips)
    segments, known = cut_in_order(program), {0}
    assert [call for x in segments for call in x.calls] == program.calls
    for segment in segments:
        assert known >= set(segment.takes)
        assert None not in map(program.sizes.get, segment.gives)
        known.update(segment.gives)


# For each layer: its width, which earlier result it takes, and whether it is trained.
LAYERS = st.tuples(st.sampled_from([2, 3, 24]), st.integers(1, 3), st.booleans())


@pytest.mark.slow
@settings(max_examples=8, phases=[Phase.generate])
@given(st.lists(LAYERS, min_size=5, max_size=9))
def test_any_graph_has_its_plain_gradient(plan):
    def build():
        results = [keras.Input((5,))]
        for width, back, is_trained in plan:
            joined = layers.Concatenate()([results[-1], results[-back:][0]])
            results.append(layers.Dense(width, "tanh", trainable=is_trained)(joined))
        return keras.Model(results[0], layers.Dense(2)(results[-1]))

    assert_same(build, lambda f, x: ops.sum(ops.square(f(x))), size=11, remat=True)
