"""How many positions go through the head at once.

Each chunk reads all of the head's weights, and with a trained head it also makes a
gradient of their size. So small chunks save memory and cost time. The numbers here come
from measuring both, with 50,000 to 250,000 words and 64 to 768 numbers for a position.
"""

import math
from typing import Any

from keras import ops

from gradient_accumulator._backends import backend

# Where the other limits allow it, a chunk has this share of the positions.
_CHUNKS = 16
# A chunk has at least this many logits, or calling its operations would take longer
# than running them. An accelerator needs many more, to keep all of its cores busy.
_LEAST_ON_HOST, _LEAST_ON_DEVICE = 2**21, 2**25


def chunk_size(positions: Any, depth: int, width: int, is_trained: bool) -> Any:
    """For a head that makes `width` logits of `depth` numbers.

    `positions` is a tensor in a graph that doesn't know it, and then so is the result.
    """
    logits = _LEAST_ON_DEVICE if backend.devices.has_own_memory() else _LEAST_ON_HOST
    by_depth = backend.gradients.rows_for_a_matrix if is_trained else 1 / 6
    least = math.ceil(max(32, logits / width, by_depth * depth))
    clip = ops.clip if ops.is_tensor(positions) else lambda x, a, b: min(max(x, a), b)
    # Equal chunks leave nothing to fill up, if all positions count.
    return -(-positions // clip(-(-positions // least), 2, _CHUNKS))
