"""What the library asks of a framework. The defaults suit one eager device."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import keras
import numpy as np
import optree
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends.devices import Context, Devices
from gradient_accumulator._backends.ordering import Ordering
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._backends.slices import Slices
from gradient_accumulator._backends.traces import Tracer
from gradient_accumulator._keras import Hook, call_with, optimizers
from gradient_accumulator._keras.loop import WindowedLoop
from gradient_accumulator._keras.saving import SavedState
from gradient_accumulator._keras.variables import state_variable
from gradient_accumulator._kernel import Tensor, Variable

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
Branch = Callable[[], None]
Body = Callable[[Any, Any, T], T]
Mode = Literal["eager", "graph", "XLA"]
Grads = list[Tensor | None]
# Takes tensors, and returns a scalar to differentiate and anything else of interest.
Scalar = Callable[[list[Tensor]], tuple[Tensor, Any]]
# Takes gradients, each with its variable's position, and the weight to add them with.
Add = Callable[[Iterable[tuple[int, Tensor | None]], Tensor], None]
# Takes `(arguments, *shared)`, and deals the arguments out to the local replicas.
Compiled = Callable[..., list[Any]]
Bytes = np.ndarray[Any, np.dtype[np.uint8]]
Addends = list[tuple[Variable, Tensor]]
Collect = Callable[[Grads, list[Variable]], None]
# Saves some state, and returns the function that puts it back.
Save = Callable[[], Callable[[], None]]


class Gradients(Protocol):
    """Taking gradients, and applying them."""

    # A product's gradient for its matrix is a new matrix, which must then be added up.
    # That costs little from this many rows on, for each number that a row has.
    rows_for_a_matrix: float = 1
    # Whether sparse cross-entropy adds up a row of logits in another order when the
    # rows are the positions of samples than when they are a plain matrix.
    rounds_by_rank: bool = False

    @abstractmethod
    def compute(
        self, function: Scalar, variables: Sequence[Variable], inputs: list[Tensor]
    ) -> tuple[Any, Grads, Grads]:
        """Differentiates `function(inputs)`, which returns `(scalar, extra)`.

        Returns `extra`, the variables' gradients and the inputs' gradients.
        """

    def add_weighted(
        self, function: Scalar, variables: Sequence[Variable], add: Add, is_narrow: bool
    ) -> Any:
        """Gives `add` the gradients in the way that costs least, and returns `extra`.

        Their weight is `extra[0]`. `is_narrow` tells of layers with under 32 bits.
        """
        extra, gradients, _ = self.compute(function, variables, [])
        add(enumerate(gradients), extra[0])
        return extra

    @abstractmethod
    def apart(self, variables: Sequence[Variable]) -> Context:
        """A block that the running `compute` for these variables doesn't record.

        The block may take gradients of its own. Its tensors must come in `detached`.
        """

    def is_recording(self) -> bool:
        """Whether the running code has left the recording for gradients on."""
        return True

    def depends(
        self, function: Callable[[list[Tensor]], Tensor], inputs: list[Tensor]
    ) -> bool:
        """Whether a gradient of `function(inputs)` would reach the inputs at all."""
        _, _, gradients = self.compute(lambda xs: (function(xs), None), [], inputs)
        return any(gradient is not None for gradient in gradients)

    @abstractmethod
    def on_gradient(self, value: Tensor, notify: Callable[[], None]) -> None:
        """Calls `notify`, now or later, if the caller differentiates through it."""

    def apply(self, optimizer: Any, grads: Grads, variables: list[Variable]) -> None:
        """Makes one update of a built optimizer."""
        optimizer.apply(grads, variables)

    def already_summed(self, optimizer: Any) -> list[Hook]:
        """Keeps an optimizer from summing its gradients over the replicas again."""
        return []

    def positions(self, optimizer: Any, variables: Sequence[Variable]) -> list[int]:
        """Where each variable stands among those that the optimizer was built with."""
        built = optimizers.built_variables(optimizer)
        known = {self.identity(v): position for position, v in enumerate(built)}
        positions = [known.get(self.identity(variable), -1) for variable in variables]
        if -1 in positions:
            unknown = variables[positions.index(-1)]
            raise ValueError(
                f"Unknown variable: {unknown}. An optimizer trains only the variables "
                "that it was built with, so make a new one."
            )
        return positions

    def identity(self, variable: Variable) -> int:
        """The same for all the forms in which an optimizer may get a variable."""
        return id(variable)

    def project(self, values: Tensor, factors: Tensor) -> Tensor:
        """`values @ factors` for a vector, which a GPU must not round to TF32."""
        return ops.sum(values * factors, -1)

    def times_transpose(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right.T`, with no transposed copy of `right` or of its gradient."""
        return ops.tensordot(left, right, ([1], [1]))

    def push_back(self, gradients: Grads, outputs: list[Tensor], dtype: str) -> Tensor:
        """A scalar that has these gradients for the outputs. Its value is of no use."""
        return _kernel.dot(gradients, outputs, dtype)

    def without_products(self) -> Context:
        """Lets convolutions and matrix products give anything, but for their gradients.

        A compiler drops an operation whose result isn't read, and needs no telling.
        """
        return contextlib.nullcontext()

    def dense(self, gradient: Tensor) -> Tensor:
        """A gradient as an ordinary tensor, with repeated rows summed."""
        return ops.convert_to_tensor(gradient)

    def squared_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """That of all the gradients together, in float32 or wider."""
        dtype = _kernel.sum_dtype(*(gradient.dtype for gradient in gradients))
        squares = (ops.sum(ops.square(ops.cast(x, dtype))) for x in gradients)
        return sum(squares, ops.zeros((), dtype))

    def detached(self, value: Tensor) -> Tensor:
        """A value that was seen inside the user's differentiation, for use after it."""
        return ops.stop_gradient(ops.convert_to_tensor(value))


class Function(NamedTuple):
    """A function of one micro-batch, which reads and writes Keras variables."""

    # It is called as `call(argument, *shared)`.
    call: Callable[..., Any]
    mode: Mode
    replicas: Replicas
    # Every variable that it may use, and those whose old values nobody needs after it.
    state: Sequence[Variable]
    donated: Sequence[Variable] = ()
    # Whether only its result matters, so that other work may be skipped.
    is_pure: bool = False
    # Functions that may come to the same program share this, to compile it only once.
    executables: dict[Any, Any] | None = None


class Recorder(Protocol):
    """May run a function only once, and repeat its operations for other arguments.

    So it must always get the same function, which does nothing but make nested tensors
    from those in its argument and from the `constants`.
    """

    def __init__(self, constants: Iterable[Tensor]) -> None: ...

    def __call__(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Returns what `function(argument)` would."""


class Compiling(Protocol):
    """Compiling functions, and control flow that works inside them."""

    # Whether a failed computation leaves its outputs unusable, and says so later.
    fails_late: bool = False
    # Whether one trace can serve for several sizes. `trace` then takes a `Spec` too.
    has_unknown_sizes: bool = False
    # Only a framework that compiles nothing needs one.
    recorder: type[Recorder] | None = None

    @abstractmethod
    def compile(self, function: Function) -> Compiled: ...

    def is_traced(self, mode: Mode) -> bool:
        """Whether Python code runs once to make a graph, and not on every call."""
        return False

    def may_reorder(self, mode: Mode) -> bool:
        """Whether a weight's update may overtake a read that it doesn't depend on."""
        return False

    def trace(self, function: Function, arguments: Sequence[Any]) -> None:
        """Runs the function's Python code, computing as little as possible."""
        self.compile(function)(arguments)

    def concrete(self, value: Tensor) -> np.ndarray[Any, Any] | None:
        """The value in NumPy, or None while it is being traced."""
        return np.asarray(ops.convert_to_numpy(value))

    def cond(
        self, holds: Tensor, then: Branch, otherwise: Branch = lambda: None
    ) -> None:
        """Runs one branch, which may update variables. All replicas must agree."""
        if (known := self.concrete(holds)) is None:
            self._traced_cond(holds, then, otherwise)
        else:
            (then if known else otherwise)()

    def _traced_cond(self, holds: Tensor, then: Branch, otherwise: Branch) -> None:
        """Never needed where all values are concrete."""
        return

    def repeat(self, count: Tensor, size: Any, body: Body[T], carried: T) -> T:
        """Runs `carried = body(start, size, carried)` for each chunk of `count` items.

        The body may update variables. A compiled one has the same size in each round,
        so its last chunk may reach past the count.
        """
        if (known := self.concrete(count)) is None:
            return self._traced_repeat(count, size, body, carried)
        # Chunks of equal size take the same time, and need less memory.
        rounds = -(-int(known) // int(size))
        for start, end in itertools.pairwise(
            np.linspace(0, known, rounds + 1, dtype=int)
        ):
            carried = body(int(start), int(end - start), carried)
        return carried

    def _traced_repeat(self, count: Tensor, size: Any, body: Body[T], carried: T) -> T:
        """Never needed where all values are concrete."""
        return carried

    def outside_trace(self) -> Context:
        """A context for creating state while a step is being traced."""
        return contextlib.nullcontext()

    def verbatim(self, function: F) -> F:
        """Keeps the framework from rewriting `function`'s control flow."""
        return function


class Buffers(Protocol):
    """Tensors, and the memory behind variables."""

    # Whether cross-entropies use the logits that an activation hangs on its output.
    carry_logits: bool = False

    def to_tensors(self, batch: Any) -> Any:
        """A batch from one of Keras's loops, as a structure of tensors."""
        return batch

    def add_weighted(self, addends: Addends, weight: Tensor, may_be_zero: bool) -> None:
        """Does `_kernel.add_weighted` in place, for each total and its value."""
        for total, value in addends:
            total.assign(_kernel.add_weighted(total.value, value, weight))

    def total(self, variable: Variable) -> Tensor:
        """What `add_weighted` has added up on this replica, if possible not copied."""
        return ops.convert_to_tensor(variable.value)

    def take(self, variable: Variable) -> Tensor:
        """Like `total`, but the variable gives its memory up to the result, if it can.

        The caller may write into the result, and keep it. The variable is of no use
        until it has been cleared.
        """
        return self.total(variable)

    def clear(self, variables: Sequence[Variable]) -> None:
        """Sets the variables to zero, whatever they hold."""
        for variable in variables:
            variable.assign(ops.zeros(variable.shape, variable.dtype))

    def add_up(self, values: Sequence[Tensor]) -> Tensor:
        """The sum of small tensors from any replicas, if possible with no wait."""
        return np.sum(self.to_host(values), 0)

    def to_host(self, values: Sequence[Any]) -> list[Any]:
        """Small tensors in NumPy, for which the host waits as seldom as it can."""
        return [np.asarray(ops.convert_to_numpy(value)) for value in values]

    def control_variable(self, shape: Any, dtype: str, name: str) -> Variable:
        """A counter or flags that decide what runs next, kept where that is decided."""
        return state_variable(shape, dtype, name)

    def control_value(self, variable: Variable) -> Tensor:
        """A small variable's value to decide on, if possible without a wait for it."""
        return variable.value

    def assign_control(self, variable: Variable, value: Tensor) -> None:
        """Assigns to a `control_variable`, without going by way of the device."""
        variable.assign(value)

    def count_up(self, variable: Variable) -> Tensor:
        """Adds one to a `control_variable`, and returns its new value."""
        count = self.control_value(variable) + 1
        self.assign_control(variable, count)
        return count

    def nans(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """NaN, in a form that a variable can take on any devices."""
        return ops.full(shape, np.nan, dtype)

    def copy(self, value: Tensor) -> Tensor:
        """The value, safe from the caller refilling the array that it came from."""
        return ops.copy(value)

    def keep(self, batch: Any) -> Any:
        """A batch from one of Keras's loops, safe from a loader that reuses arrays."""
        return optree.tree_map(self.copy, self.to_tensors(batch))

    def split(self, value: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Cuts `value` along its first axis."""
        ends = np.cumsum(sizes).tolist()
        return [value[end - size : end] for size, end in zip(sizes, ends, strict=True)]

    def from_array(self, array: np.ndarray[Any, Any], like: Tensor) -> Tensor:
        """A part of a batch, with the dtype of `like` and spread as that is."""
        return ops.convert_to_tensor(array, ops.dtype(like))

    def has_bytes(self, value: Tensor) -> bool:
        """Whether `to_bytes` can take this dense tensor."""
        return True

    @abstractmethod
    def is_on_host(self, value: Tensor) -> bool: ...

    @abstractmethod
    def to_bytes(self, value: Tensor) -> tuple[Bytes, Callable[[Bytes], Tensor]]:
        """Its bytes on the host, and a function that makes it again from those."""

    def wait(self, variable: Variable) -> None:
        """Raises the error, if any, of the computation that last wrote `variable`."""
        return


class Trainer:
    """How Keras's steps, its `fit` and its files work on the framework."""

    loop: type[WindowedLoop]
    # A base class that brings an object's `variables` into the framework's checkpoints.
    holder: type = object
    # Whether its step passes state around, so an optimizer can't write a layer's.
    is_stateless = False
    # Whether Keras builds a model ahead of its first step, and not by tracing that.
    builds_ahead = True
    # The method of a data adapter that gives the batches in the framework's form.
    reader: str

    def run_step(self, model: keras.Model, training: bool, batch: Any) -> Any:
        """Runs the model's train or test step on its variables, for the logs."""
        return (model.train_step if training else model.test_step)(batch)

    def on_replicas(self, model: keras.Model, training: bool) -> list[Hook]:
        """Readies the model for `run_step` on each process. Returns hooks for that."""
        return []

    def gradients_in(self, optimizer: Any) -> Grads:
        """Those that one of the framework's own optimizers is about to apply."""
        return []

    def on_other_optimizer(self, handler: Callable[[Any, Save], None]) -> Context:
        """Calls `handler` before one of the framework's own optimizers makes a step."""
        return contextlib.nullcontext()

    def set_gradients_aside(self, model: keras.Model) -> Callable[[], None]:
        """Clears any gradients that the weights hold. Its result puts them back."""
        return lambda: None

    def own_step(self, model: keras.Model, batch: Any, collect: Collect) -> Any:
        """Runs `model.train_step`, giving `collect` what it would have applied."""

        def apply(grads: Grads, trainable_variables: Any = None) -> None:
            collect(list(grads), list(trainable_variables or model.trainable_variables))

        hook = optimizers.instead_of(model.optimizer, "apply", apply)
        return call_with([hook], self.run_step, model, True, batch)

    def is_lost(self, variable: Variable) -> bool:
        """Whether a step of Keras's own took the variable's value, and then failed."""
        return False

    def checkpoint(self, state: SavedState, owner: Any = None, name: str = "") -> None:
        """Readies `state` for the framework's own checkpoints, as a part of `owner`."""


class Backend(NamedTuple):
    gradients: Gradients
    compiling: Compiling
    buffers: Buffers
    devices: Devices
    replicas: type[Replicas]
    slices: Slices
    ordering: Ordering
    trainer: Trainer
    trace: Tracer
