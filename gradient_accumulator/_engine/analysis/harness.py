"""Sets up every run of the user's code that must change nothing.

Three kinds of state are at stake. A `Sandbox` holds back the writes to Keras's
variables. The framework's RNG state is set aside. What a layer keeps in its attributes,
or in variables that Keras doesn't know, can only be put back afterwards.
A GPU is at stake too, as a kernel's failed assertion would leave it unusable.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import Refusal
from gradient_accumulator._engine.state import Rollback
from gradient_accumulator._engine.step.protocol import Step
from gradient_accumulator._keras import (
    Hook,
    attributes,
    call_with,
    calls,
    losses,
    random,
)
from gradient_accumulator._keras.guards import KerasChanged
from gradient_accumulator._keras.variables import WatchedSandbox
from gradient_accumulator._kernel import Tensor, Variable

T = TypeVar("T")


@contextlib.contextmanager
def sandboxed(
    values: Iterable[tuple[Variable, Tensor]] = (), keeps_rng_state: bool = True
) -> Iterator[WatchedSandbox]:
    """A block in which these variables have these values, and no write lasts."""
    aside = backend.slices.aside() if keeps_rng_state else contextlib.nullcontext()
    with WatchedSandbox(values) as sandbox, aside, backend.devices.raising_on_host():
        yield sandbox


@contextlib.contextmanager
def restoring(layers: Sequence[keras.Layer]) -> Iterator[list[Any]]:
    """Puts back what no sandbox holds, and then lists the variables among that."""
    rollback, changed = Rollback(), list[Any]()
    rollback.note_layers(layers)
    rollback.note_other(layers, lambda: attributes.SavedContainers(layers).restore)
    try:
        with backend.slices.aside():
            yield changed
    finally:
        changed += rollback.changed_outside_keras()
        rollback.restore()


def comparable() -> list[Hook]:
    """Makes a result depend on nothing but the samples, whatever the batch is."""
    hooks = [*losses.as_on_one_device(), calls.no_remat()]
    return [
        *hooks,
        *random.no_randomness(),
        *backend.slices.no_draws(),
        *backend.slices.no_dropout(lambda: None),
    ]


def trace(
    step: Step,
    inspect: Callable[[Any, WatchedSandbox], T],
    batches: Sequence[Any],
) -> T:
    """Returns the Python objects that `inspect(batch, sandbox)` finds.

    It takes a batch for each local replica, and computes as little as the backend can.
    """
    results: list[T] = []

    def call(batch: Any) -> None:
        with sandboxed() as sandbox:
            results.append(inspect(batch, sandbox))

    with step.replicas.scope():
        backend.compiling.trace(step.function(call), batches)
    # TensorFlow traces twice if it creates variables. This is the last trace's first
    # replica, whose batch is never empty.
    return results[-len(batches)]


def compiled(
    step: Step,
    function: Callable[..., Any],
    is_compared: bool = False,
    is_pure: bool = True,
) -> Callable[..., Any]:
    """Compiles `function(argument, *shared)` as the step is, for its tensors.

    A result that `is_compared` with that for other batches is `comparable`, and is
    taken with all digits, as TensorFloat-32 rounds one row differently from several.
    `is_pure` is as in `Function`.
    """

    def call(*arguments: Any) -> Any:
        with sandboxed():
            return call_with(comparable() if is_compared else [], function, *arguments)

    on_replicas = backend.compiling.compile(step.function(call, is_pure=is_pure))
    precision = (
        backend.devices.full_precision if is_compared else contextlib.nullcontext
    )

    def run(argument: Any, *shared: Any) -> Any:
        with precision():
            return on_replicas([argument] * step.replicas.local, *shared)[0]

    return run


def is_fatal(error: Exception) -> bool:
    """Whether the error must reach the caller, as it says nothing of the code tried."""
    is_ours = isinstance(error, KerasChanged | Refusal)
    return is_ours or backend.devices.is_out_of_memory(error)


def is_final(error: Exception) -> bool:
    """The same, or whether it is a warning that the user has made an error."""
    return is_fatal(error) or isinstance(error, Warning)
