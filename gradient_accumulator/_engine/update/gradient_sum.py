"""The sums that every built-in strategy keeps, for a strategy of the user's."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._checks import check_number, check_steps
from gradient_accumulator._engine.update.sums import Sums
from gradient_accumulator._kernel import Tensor, Variable


class GradientSum(backend.trainer.holder):  # type: ignore[name-defined]
    """Weighted sums of gradients, one for each variable, and their mean.

    It replaces this loop:

    >>> gradients, weights = [2.0, 6.0], [3, 1]
    >>> total = 0.0
    >>> for gradient, weight in zip(gradients, weights):
    ...     total = total + weight * gradient
    >>> total / sum(weights)
    3.0

    with this one:

    >>> sums = ga.GradientSum([keras.Variable(0.0)])
    >>> for gradient, weight in zip(gradients, weights):
    ...     sums.add([keras.ops.array(gradient)], weight)
    >>> float(sums.mean()[0])
    3.0

    It adds in place and in float32 or wider, touches only the rows that a sparse
    gradient has, and ignores a gradient of weight zero even if that is NaN. It works
    eagerly and compiled, on every backend.

    Args:
        variables: Those that the gradients are for. Only their shapes and dtypes count.

    Attributes:
        count: A variable that counts the calls of :meth:`add` since the last clearing.
        variables: All of the state. List it among the variables of your optimizer or
            model, which then saves it, and on jax carries it through a step.
    """

    def __init__(self, variables: Iterable[Variable]) -> None:
        templates = list(variables) if isinstance(variables, Iterable) else []
        if not templates or not all(
            hasattr(variable, "assign") for variable in templates
        ):
            raise ValueError(
                "`variables` must be a list of one or more variables. "
                f"Received: variables={variables!r}."
            )
        self._templates, self._present = templates, set[int]()
        with backend.compiling.outside_trace():
            self._sums = Sums(templates)
            self.count = backend.buffers.control_variable((), "int", "count")
        self.variables = [self.count, *self._sums.variables]

    @backend.compiling.verbatim
    def add(self, gradients: Iterable[Tensor | None], weight: Any = 1.0) -> None:
        """Adds one micro-batch.

        Args:
            gradients: One gradient, or ``None``, for each variable.
            weight: What the micro-batch's mean loss was divided by, such as its number
                of samples or of unmasked tokens.
        """
        gradients, weight = list(gradients), checked_weight(weight)
        if len(gradients) != len(self._templates):
            raise ValueError(
                "`gradients` must have one entry for each variable. Received: "
                f"{len(gradients)} gradients for {len(self._templates)} variables."
            )
        check_shapes("gradients", gradients, self._templates)
        self._present |= self._sums.add(
            enumerate(gradients), weight, may_be_zero(weight)
        )
        backend.buffers.count_up(self.count)

    @backend.compiling.verbatim
    def mean(self) -> list[Tensor | None]:
        """Each sum, divided by the total weight; over all replicas, if there are any.

        A variable that was never given a gradient gets ``None``.
        """
        positions = range(len(self._templates))
        means = self._sums.read(sorted(self._present or positions))
        return list(map(means.get, positions))

    @backend.compiling.verbatim
    def clear(self) -> None:
        """Sets the sums and the count to zero."""
        self._sums.clear()
        backend.buffers.clear([self.count])

    @backend.compiling.verbatim
    def every(self, steps: int, update: Callable[[list[Tensor | None]], Any]) -> None:
        """Calls ``update(mean())`` and clears, if ``count`` has reached ``steps``.

        Unlike an ``if``, it works in compiled code, and ``update`` may write variables.
        """

        def close() -> None:
            update(self.mean())
            self.clear()

        count = backend.buffers.control_value(self.count)
        backend.compiling.cond(count >= check_steps(steps), close)


def checked_weight(weight: Any) -> Any:
    """A float, or else a scalar tensor whose value isn't known yet."""
    is_array = isinstance(weight, np.ndarray | keras.Variable) or ops.is_tensor(weight)
    if not is_array:
        return check_number("weight", weight)
    if len(weight.shape):
        raise ValueError(
            f"`weight` must be a scalar. Received: a weight of shape "
            f"{tuple(weight.shape)}."
        )
    known = backend.compiling.concrete(weight)
    if known is None:
        return weight
    value = known.item()
    return check_number("weight", value if isinstance(value, numbers.Real) else weight)


def may_be_zero(weight: Any) -> bool:
    return not isinstance(weight, float) or not weight


def check_shapes(
    name: str, gradients: Sequence[Tensor], variables: Sequence[Variable]
) -> None:
    for gradient, variable in zip(gradients, variables, strict=True):
        shape = getattr(gradient, "shape", None)
        # TensorFlow may not even know the rank.
        if shape is None or getattr(shape, "rank", 0) is None:
            continue
        if None in tuple(shape) or tuple(shape) == tuple(variable.shape):
            continue
        raise ValueError(
            f"A gradient in `{name}` must have its variable's shape, {variable.shape}. "
            f"Received: shape {tuple(shape)} for {variable.name!r}."
        )
