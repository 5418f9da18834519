"""Reaches Keras's private names, and fails loudly when one is not as expected."""

import pkgutil
from typing import Any

import keras

OLDEST, NEWEST = "3.15", "3.16"


class KerasChanged(RuntimeError):
    """Code that tries something and goes on after a failure must let this through."""


def changed(what: str) -> RuntimeError:
    """The error for a Keras that doesn't work as the tested ones do."""
    return KerasChanged(
        f"gradient_accumulator cannot run on Keras {keras.__version__}: {what}. It is "
        f"tested on Keras {OLDEST} to {NEWEST}. Install one of those, as with "
        f'`pip install "keras=={NEWEST}.*"`.'
    )


def private(owner: Any, name: str) -> Any:
    """`getattr`, for a name that Keras doesn't promise to keep."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise changed(f"`{name}` is gone") from error


def set_private(owner: Any, name: str, value: Any) -> None:
    """Replaces an attribute. Creating one would succeed, but Keras wouldn't read it."""
    private(owner, name)
    vars(owner)[name] = value


def imported(path: str) -> Any:
    """The module at `path` under `keras.src`, or the member that follows a colon."""
    try:
        return pkgutil.resolve_name(f"keras.src.{path}")
    except (ImportError, AttributeError) as error:
        raise changed(f"`keras.src.{path}` is gone") from error
