"""Steps in on each update that a step makes, through any of Keras's optimizers."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from gradient_accumulator._keras.optimizers import built_variables, no_build
from gradient_accumulator._keras.patching import Hook, as_it_is, call_with, defining
from gradient_accumulator._keras.variables import Sandbox
from gradient_accumulator._kernel import Tensor, Variable

# Takes an optimizer, gradients and their variables. It returns the gradients for that
# optimizer to apply, or None if it has dealt with them itself.
UpdateHandler = Callable[[Any, list[Tensor], list[Variable]], list[Tensor] | None]


def on_update(
    handler: UpdateHandler, default: Callable[[], list[Variable]]
) -> list[Hook]:
    """Only the outermost optimizer of a stack counts.

    `default()` gives the variables of an optimizer that is told none, and not built.
    """

    def variables_of(optimizer: Any) -> list[Variable]:
        return built_variables(optimizer) if optimizer.built else default()

    def apply(
        original: Any,
        optimizer: Any,
        grads: Any,
        trainable_variables: Any = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        if not (grads := list(grads)):
            return None
        # An accumulating optimizer has another name for them.
        passed = options.pop("variables", trainable_variables)
        variables = variables_of(optimizer) if passed is None else list(passed)
        if (grads := handler(optimizer, grads, variables)) is None:
            return None
        return call_with(
            inside, lambda: original(optimizer, grads, variables, *more, **options)
        )

    def stateless_apply(
        original: Any,
        optimizer: Any,
        optimizer_variables: Sequence[Tensor],
        grads: Any,
        trainable_variables: Sequence[Tensor],
        **options: Any,
    ) -> Any:
        variables, slots = variables_of(optimizer), optimizer_variables
        state = [*zip(variables, trainable_variables, strict=True)]
        with Sandbox(
            [*state, *zip(optimizer.variables, slots, strict=True)]
        ) as sandbox:
            grads = handler(optimizer, list(grads), variables)
        weights = list(map(sandbox.get_current_value, variables))
        trained = set(map(id, variables))
        for variable, value in sandbox.writes:
            if id(variable) not in trained:
                variable.assign(value)
        if grads is None:
            return weights, slots
        return call_with(
            inside, lambda: original(optimizer, slots, grads, weights, **options)
        )

    hooks = [
        Hook(cls, function.__name__, function)
        for function in (apply, stateless_apply)
        for cls in defining(keras.Optimizer, function.__name__)
    ]
    inside = [as_it_is(hook.owner, hook.name) for hook in hooks]
    return hooks


def untouched(loss_scale: float) -> list[Hook]:
    """Keeps all optimizers unbuilt, and has them scale a loss by a fixed factor."""
    scaling = defining(keras.Optimizer, "scale_loss")
    return [
        *map(no_build, defining(keras.Optimizer, "build")),
        *(Hook(cls, "scale_loss", lambda _, __, x: x * loss_scale) for cls in scaling),
    ]
