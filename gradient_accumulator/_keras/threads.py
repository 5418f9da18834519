"""The settings that Keras keeps for each thread."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from gradient_accumulator._keras.variables import get_global, set_global

# `keras.device` on torch, two options of `keras.config`, and the generator of unseeded
# draws. Keras's scopes are left out, as they belong to the call that opened them.
_NAMES = ("torch_device", "dtype_policy", "flash_attention", "global_seed_generator")


def settings() -> dict[str, Any]:
    """Those of the calling thread."""
    return {name: get_global(name) for name in _NAMES}


@contextlib.contextmanager
def using(values: Mapping[str, Any]) -> Iterator[None]:
    """Gives the calling thread these settings, for the length of the block."""
    before = {name: get_global(name) for name in values}
    try:
        for name, value in values.items():
            set_global(name, value)
        yield
    finally:
        for name, value in before.items():
            set_global(name, value)
