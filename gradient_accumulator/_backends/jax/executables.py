"""Compiles a program once, however many functions come to the same.

A deep network repeats its blocks, so most of its levels differ only in their arguments.
jax would compile each again, which takes longer than all else before the first update.
"""

from collections.abc import Callable
from typing import Any

import jax


def shared_jit(function: Callable[..., Any], executables: dict[Any, Any]) -> Any:
    """As a `jax.jit` that donates its first argument. It adds to `executables`."""
    known: dict[Any, tuple[Any, Any]] = {}

    def compiled(
        donated: list[Any], leaves: list[Any], structure: Any
    ) -> tuple[Any, Any]:
        results = []

        # The names in a structure would get into the program, and tell it from others.
        def flat(donated: list[Any], leaves: list[Any]) -> list[Any]:
            flattened = jax.tree.flatten(
                function(donated, *structure.unflatten(leaves))
            )
            results.append(flattened[1])
            return list(flattened[0])

        lowered = jax.jit(flat, donate_argnums=0, keep_unused=True).lower(
            donated, leaves
        )
        # Any further argument is a constant, whose value the text doesn't show.
        main = lowered.compiler_ir().body.operations[0]
        is_whole = len(main.arguments) == len(donated) + len(leaves)
        key = (lowered.as_text(), len(donated)) if is_whole else flat
        if key not in executables:
            executables[key] = lowered.compile()
        return executables[key], results[0]

    def call(donated: list[Any], *others: Any) -> Any:
        leaves, structure = jax.tree.flatten(others)
        key = structure, tuple(map(jax.typeof, leaves))
        if key not in known:
            known[key] = compiled(donated, leaves, structure)
        executable, results = known[key]
        return results.unflatten(executable(donated, leaves))

    return call
