"""Argument checks, and the warning for a run that cannot be exact."""

import difflib
import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

# This is far below 2**24, where a float32 sum stops noticing one more addend.
MAX_STEPS = 2**20
MONITORED = ("gradient_norm", "clipped", "noise_scale")


class InexactWarning(UserWarning):
    """Training will differ from the large batch's.

    The message gives the cause and the remedy. To make it an error, call
    ``warnings.simplefilter("error", ga.InexactWarning)``.
    """


class Refusal(ValueError):
    """Ends a run that the user must decide on, so no other route is tried for it."""


class Warner:
    """Gives each `InexactWarning` once."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def __call__(self, cause: str) -> None:
        if cause not in self._warned:
            message = f"Training is not exact. {cause}"
            warnings.warn(message, InexactWarning, stacklevel=2)
            self._warned.add(cause)


def warn_of_overfull(owner: str, pending: int, steps: int) -> None:
    warnings.warn(
        f"The state loaded into {owner!r} has {pending} pending micro-batches, which a "
        f"window of steps={steps} cannot hold, so they are dropped. Load it with the "
        "`steps` that it was saved with, or call `flush()` before saving.",
        stacklevel=2,
    )


def warn_of_assigning(name: str, value: Any, assignable: Iterable[str]) -> None:
    names = ", ".join(f"`{x}`" for x in assignable)
    warnings.warn(
        f"Assigning `{name}` changes nothing in the accumulation. Received: "
        f"{name}={value!r}. Only these can be assigned: {names}.",
        stacklevel=3,
    )


def check_integer(
    name: str, value: Any, least: int = 1, most: int | None = None, hint: str = ""
) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or value < least or (most is not None and value > most):
        rule = f"of at least {least}" + (f" and at most {most}" if most else "")
        raise ValueError(
            f"`{name}` must be an integer {rule}. "
            f"Received: {name}={value!r}. {hint}".strip()
        )
    return int(value)


def check_steps(steps: Any, name: str = "steps", hint: str = "") -> int:
    return check_integer(name, steps, most=MAX_STEPS, hint=hint)


def check_number(
    name: str, value: Any, *, positive: bool = False, most: float = math.inf
) -> float:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    in_range = is_real and math.isfinite(value) and 0 <= value <= most
    if not in_range or (positive and value == 0):
        rule = "above 0" if positive else "of at least 0"
        rule += f" and at most {most:g}" if math.isfinite(most) else ""
        raise ValueError(
            f"`{name}` must be a finite number {rule}. Received: {name}={value!r}."
        )
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}.")
    return value


def check_alike(settings: Sequence[dict[str, Any]]) -> None:
    """Takes each process's settings. With different ones, their weights would part."""
    for name in settings[0]:
        values = [own[name] for own in settings]
        if len(set(map(repr, values))) > 1:
            raise ValueError(
                f"`{name}` must be the same on all processes. Received: "
                f"{name}={values}. Whatever sets it, such as a callback or a "
                "checkpoint, must do so alike on each."
            )


def describe_choices(value: Any, choices: Iterable[str]) -> str:
    """Lists the choices, and names the one closest to what was given."""
    names = sorted(choices)
    text = f"The choices are: {', '.join(map(repr, names)) or 'none'}."
    closest = difflib.get_close_matches(str(value).lower(), names, n=1)
    return f"{text} Did you mean {closest[0]!r}?" if closest else text


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"Unknown `{name}`. Received: {name}={value!r}. "
            + describe_choices(value, choices)
        )
    return value


def check_options(
    owner: str, function: Callable[..., Any], options: Mapping[str, Any], skip: int
) -> None:
    """Checks `options` against the parameters that follow the first `skip`."""
    parameters = list(inspect.signature(function).parameters.values())
    named = {
        p.name: p
        for p in parameters[skip:]
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for option, value in options.items():
        if option not in named and not takes_any:
            raise TypeError(
                f"Unknown option for {owner}. Received: {option}={value!r}. "
                + describe_choices(option, named)
            )
    for option, parameter in named.items():
        if parameter.default is parameter.empty and option not in options:
            raise TypeError(f"Missing option for {owner}: pass `{option}`.")


def refuse_keras_2(name: str, value: Any) -> None:
    packages = ("tf_keras", "tensorflow.python.keras", "tensorflow_addons")
    if any(cls.__module__.startswith(packages) for cls in type(value).__mro__):
        raise TypeError(
            f"`{name}` must be a Keras 3 object; Keras 2 (`tf_keras`) is not "
            f"supported. Received: {name}={value!r}. Build it with `import keras`, "
            "and unset TF_USE_LEGACY_KERAS."
        )
