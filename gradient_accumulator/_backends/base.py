"""What the library asks of a framework. The defaults suit one eager device."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends.internals.loop import WindowedLoop
from gradient_accumulator._backends.internals.losses import has_mask
from gradient_accumulator._backends.internals.patching import intercepted
from gradient_accumulator._kernel import Tensor, Variable

F = TypeVar("F", bound=Callable[..., Any])
Objective = Callable[[list[Tensor]], tuple[Tensor, Any]]
Gradients = list[Tensor | None]
Collector = Callable[[Gradients, list[Variable]], None]
# Takes gradients, each with its variable's position, and their weight.
Sink = Callable[[Iterable[tuple[int, Tensor | None]], Tensor], None]


class Replicas:
    """The devices that share a window, as seen from the host."""

    total = 1
    local = 1
    # How many devices a single replica spreads its micro-batch over.
    width = 1

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Where variables must be created."""
        return contextlib.nullcontext()

    def run(self, function: Callable[[], None]) -> None:
        """Calls `function` on every replica, from the host or from a replica."""
        function()

    def check_inside(self) -> None:
        """Raises unless the caller is one of the replicas."""

    def shares(self, batch: Any) -> list[Any]:
        """The parts of a batch that this process holds."""
        return [batch]

    def gather(self, values: Tensor) -> Tensor:
        """Joins every worker's `values` along the first axis, in worker order."""
        return values

    @property
    def worker(self) -> int:
        return 0

    @property
    def workers(self) -> int:
        return self.total // self.local


class Compiled:
    """A function of one micro-batch, which reads and writes Keras variables.

    Args:
        function: Called as `function(argument, *shared)`.
        model: Whose compile settings and replicas apply.
        state: Gives every variable that the function may read.
        donated: Gives the variables whose old values nobody will need again.
        pure: Only the result matters, so work that it doesn't need may be skipped.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        model: keras.Model,
        state: Callable[[], Sequence[Variable]],
        donated: Callable[[], Sequence[Variable]] = tuple,
        pure: bool = False,
    ) -> None:
        self.function = function
        self.model = model
        self.state = state
        self.donated = donated
        self.pure = pure

    @property
    def is_eager(self) -> bool:
        """Whether the Python code runs on every call, not just when traced."""
        return True

    def map(self, arguments: Sequence[Any], *shared: Any) -> list[Any]:
        """Runs on each argument in turn, dealing them out to the local replicas."""
        return [self.function(argument, *shared) for argument in arguments]

    def trace(self, arguments: Sequence[Any], *shared: Any) -> None:
        """Runs the function's Python code, computing as little as possible."""
        self.map(arguments, *shared)


class Backend(ABC):
    """One framework."""

    compiled: type[Compiled] = Compiled
    loop: type[WindowedLoop] = WindowedLoop
    # Whether a failed computation leaves its outputs unusable, and says so later.
    fails_late = False
    # Whether an optimizer's step can write variables that aren't its own.
    optimizer_reaches_layers = True

    @abstractmethod
    def gradients(
        self, objective: Objective, variables: Sequence[Variable], inputs: list[Tensor]
    ) -> tuple[Any, Gradients, Gradients]:
        """Differentiates `objective(inputs)`, which returns `(scalar, extra)`.

        Returns `extra`, the variables' gradients and the inputs' gradients.
        """

    def pour_gradients(
        self,
        objective: Objective,
        variables: Sequence[Variable],
        sink: Sink,
        is_full_precision: bool,
    ) -> Any:
        """Gives `sink` the weighted gradients, in the way that costs least.

        `objective([])` returns `(scalar, (weight, extra))`; this returns that pair.
        """
        pair, gradients, _ = self.gradients(objective, variables, [])
        sink(enumerate(gradients), pair[0])
        return pair

    @abstractmethod
    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether `error` is the framework's failure to allocate."""

    def replicas(self, owner: Any) -> Replicas:
        """The replicas of a model or an optimizer."""
        return Replicas()

    def build(self, model: keras.Model, batch: Any) -> None:
        """Builds what `fit` would have built before its first step."""
        model._symbolic_build(data_batch=batch)

    def all_sum(self, values: list[Tensor]) -> list[Tensor]:
        """Sums each value over the replicas, from inside one."""
        return values

    def replica_index(self) -> Tensor:
        return 0

    def add_weighted(
        self,
        totals: Sequence[Variable],
        values: Sequence[Tensor],
        weight: Tensor,
        may_be_zero: bool,
    ) -> None:
        """Does `_kernel.add_weighted` in place."""
        for total, value in zip(totals, values, strict=True):
            total.assign(_kernel.add_weighted(total.value, value, weight))

    def clear(self, variables: Sequence[Variable]) -> None:
        """Sets the variables to zero, whatever they hold."""
        for variable in variables:
            variable.assign(ops.zeros(variable.shape, variable.dtype))

    def dense(self, gradient: Tensor) -> Tensor:
        """A gradient as an ordinary tensor, with repeated rows summed."""
        return ops.convert_to_tensor(gradient)

    def detached(self, value: Tensor) -> Tensor:
        """A value that was seen inside the user's differentiation, for use after it."""
        return ops.stop_gradient(ops.convert_to_tensor(value))

    def concrete(self, value: Tensor) -> np.ndarray[Any, Any] | None:
        """The value in NumPy, or None while it is being traced."""
        return np.asarray(ops.convert_to_numpy(value))

    def cond(
        self, holds: Tensor, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        """Runs one branch, which may update variables. All replicas must agree."""
        known = self.concrete(holds)
        if known is None:
            self.traced_cond(holds, then, otherwise)
        elif known:
            then()
        else:
            otherwise()

    def traced_cond(
        self, holds: Tensor, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        raise NotImplementedError

    def require(self, holds: Tensor, message: str) -> None:
        """Stops a traced function, when it runs, unless `holds`."""

    def apply(
        self, optimizer: Any, gradients: Gradients, variables: Sequence[Variable]
    ) -> None:
        """Makes one update of a built optimizer."""
        optimizer.apply(gradients, list(variables))

    def already_summed(self, optimizers: Iterable[Any]) -> Any:
        """A context in which these optimizers don't sum over replicas again."""
        return contextlib.nullcontext()

    def own_step(self, model: keras.Model, batch: Any, collect: Collector) -> Any:
        """Runs `model.train_step`, giving `collect` what it would have applied."""

        def divert(_: Any, grads: Gradients, trainable_variables: Any = None) -> None:
            variables = trainable_variables or model.trainable_variables
            collect(list(grads), list(variables))

        with intercepted(model.optimizer, "apply", divert):
            return model.train_step(batch)

    def is_masked(self, step: dict[str, Any]) -> bool:
        """Whether a running `train_step`, given by its locals, predicts with a mask."""
        return has_mask(step.get("y_pred"))

    def keep(self, value: Tensor) -> Tensor:
        """The value, safe from the caller refilling the array that it came from."""
        return ops.copy(value)

    def split(self, value: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Cuts `value` along its first axis."""
        ends = np.cumsum(sizes).tolist()
        return [value[end - size : end] for size, end in zip(sizes, ends, strict=True)]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Undoes `split`."""
        return ops.concatenate(list(parts))

    def wait(self, variables: Sequence[Variable]) -> None:
        """Raises the error, if any, of the computation that last wrote these."""

    def is_lost(self, variable: Variable) -> bool:
        """Whether a step of Keras's own took the variable's value, and then failed."""
        return False

    @abstractmethod
    def without_tf32(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which a GPU multiplies float32 values with all their digits."""

    def outside_trace(self) -> contextlib.AbstractContextManager[Any]:
        """A context for creating state while a step is being traced."""
        return contextlib.nullcontext()

    def verbatim(self, function: F) -> F:
        """Keeps the framework from rewriting `function`'s control flow."""
        return function

    def checkpoint(self, owner: Any, name: str, state: Any) -> None:
        """Adds `state`, a `SavedState`, to the framework's own checkpoints."""
