"""Lets `verify` run a strategy that was written from scratch."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.state import Rollback
from gradient_accumulator._engine.update.gradient_sum import GradientSum
from gradient_accumulator._keras import Hook, call_with, optimizers
from gradient_accumulator._kernel import Array, Variable
from gradient_accumulator._registry import PACKAGE
from gradient_accumulator.testing._clauses import arrays

# This is taken before `with_new_sums` replaces it.
_add = GradientSum.add


def is_plugin(part: Any) -> bool:
    kinds = type(part).__mro__
    owner = next((x for x in kinds if "without_accumulation" in vars(x)), None)
    return owner is not None and not owner.__module__.startswith(f"{PACKAGE}.")


def steps_of(plugin: Any) -> int:
    steps = getattr(plugin, "steps", None)
    if not isinstance(steps, numbers.Integral):
        raise ValueError(
            f"`{type(plugin).__name__}` must have the length of its windows as the "
            f"attribute `steps`, to be verified. Received: steps={steps!r}."
        )
    return int(steps)


def fault(plugin: Any) -> str:
    return (
        f"The strategy `{type(plugin).__name__}` doesn't make one update from the mean "
        "of a window's gradients. `check_strategy` shows that on a small model."
    )


def fault_or_limit(model: keras.Model) -> str:
    """For a model's step, which doesn't show its micro-batches' gradients."""
    return (
        f"The strategy `{type(model).__name__}` is at fault, if `check_strategy` says "
        "so. Otherwise the loss is no plain mean over equal batches: use the model "
        "strategy."
    )


def combined(
    plugin: keras.Optimizer,
    parts: Sequence[Sequence[Array]],
    variables: Sequence[Variable],
) -> list[Array]:
    """What a new copy of the optimizer hands its plain one, given these gradients.

    That is zeros, unless it makes just one update.
    """
    values, config = arrays(variables), plugin.get_config()
    kinds = [(variable.dtype, variable.name) for variable in variables]

    def run() -> list[Array]:
        copy, seen = type(plugin).from_config(config), []
        scratch = [
            keras.Variable(value, dtype=dtype, name=name)
            for value, (dtype, name) in zip(values, kinds, strict=True)
        ]

        def note(grads: Any, trainable_variables: Any = None) -> None:
            pairs = zip(trainable_variables or scratch, grads, strict=True)
            known = {id(v): gradient for v, gradient in pairs if gradient is not None}
            seen.append(arrays([known.get(id(v), np.zeros(v.shape)) for v in scratch]))

        copy.build(scratch)
        hook = optimizers.instead_of(copy.without_accumulation(), "apply", note)
        for part in parts:
            pairs = zip(part, scratch, strict=True)
            gradients = [ops.convert_to_tensor(x, v.dtype) for x, v in pairs]
            call_with([hook], copy.apply, gradients, scratch)
        return seen[0] if len(seen) == 1 else list(map(np.zeros_like, values))

    # A new thread has none of the hooks and scopes in which `verify` runs the step.
    return backend.devices.in_new_thread(run)


def with_new_sums(rollback: Rollback) -> Hook:
    """Has a run start each `GradientSum` from zero, which the rollback then undoes."""
    seen: set[int] = set()

    def add(sums: Any, *args: Any, **kwargs: Any) -> None:
        if id(sums) not in seen:
            seen.add(id(sums))
            rollback.note(*sums.variables)
            sums.clear()
        _add(sums, *args, **kwargs)

    return optimizers.instead_of(GradientSum, "add", add)


def with_plain_step(model: keras.Model) -> list[Hook]:
    """Has a plugin's model train as the one that it was made from."""
    if not is_plugin(model):
        return []
    step = functools.partial(type(model.without_accumulation()).train_step, model)
    return [optimizers.instead_of(model, "train_step", step)]
