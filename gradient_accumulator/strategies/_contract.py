"""What a strategy is: how one is named, and taken off again."""

from collections.abc import Callable
from typing import Any

import keras

from gradient_accumulator._checks import refuse_keras_2
from gradient_accumulator._keras.optimizers import stack
from gradient_accumulator._registry import P, Registry
from gradient_accumulator.normalization import to_stock
from gradient_accumulator.normalization._convert import replace_layers

registry = Registry("strategy", "strategies", ("target",))


def register_strategy(name: str, *, overwrite: bool = False) -> Callable[[P], P]:
    """A decorator that names a function ``(target, **options) -> accumulator``.

    Args:
        name: What users pass to :func:`get_accumulator`.
        overwrite: Whether to replace another strategy of that name.
    """
    return registry.register(name, overwrite)


def list_strategies() -> list[str]:
    """The names of the registered and the installed strategies."""
    return registry.names()


def unwrap(target: Any) -> Any:
    """Returns the plain Keras model, optimizer or layer, with the same variables.

    A plain one comes back as it is.
    """
    refuse_keras_2("target", target)
    if not isinstance(target, keras.Layer | keras.Optimizer):
        raise TypeError(
            "`target` must be a Keras model, optimizer or layer. "
            f"Received: target={target!r}."
        )
    while is_wrapped(target):
        target = target.without_accumulation()
    if not isinstance(target, keras.Layer):
        return target
    return to_stock(replace_layers(target, is_wrapped, unwrap))


def is_wrapped(target: Any) -> bool:
    return hasattr(type(target), "without_accumulation")


def refuse_accumulating(name: str, optimizer: Any) -> None:
    """Raises if anything in the optimizer's stack accumulates already."""
    for inner in stack(optimizer):
        if steps := getattr(inner, "gradient_accumulation_steps", None):
            cause = f"has gradient_accumulation_steps={steps}. Remove that argument"
        elif getattr(inner, "accumulates", False):
            cause = (
                f"is the optimizer strategy, with steps={inner.steps}. Use one "
                "strategy; `unwrap` takes the other off"
            )
        else:
            continue
        raise ValueError(
            f"`{name}` must not accumulate already, or gradients are accumulated "
            f"twice. Received: the optimizer {inner.name!r}, which {cause}."
        )
