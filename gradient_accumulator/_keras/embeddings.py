"""On torch, gives an embedding the sparse gradient that Keras doesn't ask for."""

from collections.abc import Iterable
from typing import Any

from gradient_accumulator._keras.patching import Hook
from gradient_accumulator._kernel import Tensor


def sparse_lookups(functional: Any, tables: Iterable[Tensor]) -> Hook:
    """Hooks `torch.nn.functional`. A lookup that it misses is slower, but right."""
    known = set(map(id, tables))

    def lookup(embedding: Any, *args: Any, **options: Any) -> Tensor:
        # This is the form in which `keras.ops.take` calls it.
        if len(args) == 2 and not options and id(args[1]) in known:
            return embedding(*args, sparse=True)
        return embedding(*args, **options)

    return Hook(functional, "embedding", lookup)
