"""How many positions go through the head at once."""

import os
from collections.abc import Sequence
from typing import Any

from keras import ops

from gradient_accumulator._kernel import Tensor


def chunk_size(positions: Any, rows: Sequence[Tensor], is_trained: bool) -> Any:
    if "CHUNK" in os.environ:
        return int(os.environ["CHUNK"])
    depth = max(x.shape[-1] for x in rows)
    least = max(32, depth // 2 if is_trained else 0)
    if isinstance(positions, int):
        return min(positions, max(least, positions // 16))
    return ops.maximum(least, positions // 16)
