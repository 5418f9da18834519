import functools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from gradient_accumulator import _kernel
from tests.shared.oracle import flat, normal

SIZES = st.lists(st.integers(0, 4), min_size=1, max_size=4).filter(sum)


@given(SIZES, st.sampled_from([0.0, 1000.0]), st.sampled_from([1, -1]))
def test_merged_moments_are_those_of_all_values(sizes, offset, axis):
    values = normal(sum(sizes), 3, 2) + np.float32(offset)
    parts = np.split(values, np.cumsum(sizes)[:-1])
    each = (_kernel.moments(ops.convert_to_tensor(part), axis) for part in parts)
    merged = functools.reduce(_kernel.merge, each)
    axes = (0, 2) if axis == 1 else (0, 1)
    exact = values.astype("float64")
    np.testing.assert_allclose(flat([merged.mean]), exact.mean(axes), 1e-6, 1e-6)
    np.testing.assert_allclose(flat([merged.variance]), exact.var(axes), 1e-3, 1e-4)


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=5).filter(sum))
def test_weighted_sums_give_the_weighted_mean(weights):
    values = normal(len(weights), 3)
    total = ops.zeros((3,))
    for value, weight in zip(values, weights, strict=True):
        # At weight zero, a micro-batch's mean is NaN.
        value = ops.convert_to_tensor(value if weight else value * np.nan)
        total = _kernel.add_weighted(total, value, weight)
    means = _kernel.means([total], ops.convert_to_tensor(float(sum(weights))))
    np.testing.assert_allclose(flat(means), np.average(values, 0, weights), 1e-5, 1e-6)
