"""Runs a contract's clauses, and what several contracts need to do so."""

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Function, Mode
from gradient_accumulator._engine.analysis.sketch import on_host
from gradient_accumulator._kernel import Array, Tensor, Variable

MODES: tuple[Mode, ...] = ("eager", "graph", "XLA")


def enforce(
    subject: str, clauses: Sequence[Callable[[Any], None]], argument: Any
) -> None:
    """Raises one error that names every clause that fails; a clause is a function."""
    broken = []
    for clause in clauses:
        try:
            with backend.devices.full_precision():
                clause(argument)
        except AssertionError as error:
            broken.append(f"- {clause.__name__}: {error}")
        except Exception as error:
            broken.append(f"- {clause.__name__}: it raised {error!r}")
    if broken:
        raise AssertionError(
            f"{subject} breaks {len(broken)} of its contract's {len(clauses)} "
            "clauses:\n" + "\n".join(broken)
        )


def require(holds: Any, message: str) -> None:
    # `python -O` would remove an `assert` statement.
    if not holds:
        raise AssertionError(message)


def arrays(values: Sequence[Tensor]) -> list[Array]:
    return list(map(on_host, values))


def agree(left: Sequence[Array], right: Sequence[Array]) -> bool:
    return len(left) == len(right) and all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-4, atol=1e-6)
        for a, b in zip(left, right, strict=True)
    )


def draw(shape: Sequence[int], seed: int, scale: float = 1.0) -> Array:
    values = np.random.default_rng(seed).normal(0, scale, shape)
    return np.asarray(values, "float32")


def in_mode(
    mode: Mode, function: Callable[[Any], Any], state: Sequence[Variable]
) -> Callable[[Any], Any]:
    """`function`, run as a model compiled in this mode would run it."""
    described = Function(function, mode, backend.replicas(), state)
    compiled = backend.compiling.compile(described)
    return lambda argument: compiled([argument])[0]


def reloaded(model: keras.Model) -> keras.Model:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.keras")
        model.save(path)
        return keras.saving.load_model(path)
