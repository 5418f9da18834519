"""Looks at how jax has cut a window's sums over its devices."""

import gc

from gradient_accumulator._engine.update.sums import Sums


def assert_sums_are_cut_as(model):
    gc.collect()
    shapes = [v.shape for v in model.trainable_variables]
    alive = [x.saved[1:][: len(shapes)] for x in gc.get_objects() if type(x) is Sums]
    *_, sums = (x for x in alive if [v.shape for v in x] == shapes)
    pairs = [
        (v.value, x.value) for v, x in zip(model.trainable_variables, sums, strict=True)
    ]
    assert all(v.sharding.is_equivalent_to(x.sharding, v.ndim) for v, x in pairs)
    assert not all(x.is_fully_replicated for _, x in pairs)
