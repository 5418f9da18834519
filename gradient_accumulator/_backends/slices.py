"""What slicing asks of a framework, and the lists of tensors that it passes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn, TypeVar

import keras
from keras import ops

from gradient_accumulator._checks import Refusal
from gradient_accumulator._keras import Hook
from gradient_accumulator._kernel import Tensor, Variable, is_float, sum_dtype

T = TypeVar("T")
Tensors = list[Tensor | None]
# Takes a slice of the rows, and the tensors that all slices share. Returns results with
# a row for each sample, which are joined, and results that are summed over the slices.
Body = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]
# Takes each result's gradient, whether each input's is wanted, and the inputs as they
# are recorded by then. Returns the inputs' gradients.
Backward = Callable[[Tensors, list[bool], Tensors], Tensors]
# Takes a function, and returns one whose operations aren't recorded for a gradient.
Pause = Callable[[Callable[..., Any]], Callable[..., Any]]


class Unsliceable(BaseException):
    """Ends a probe, with the reason. Keras would rewrap an `Exception`."""


DRAWS_ELSEWHERE = "draws from outside `keras.random`"


def refuse_draw(*args: Any, **kwargs: Any) -> NoReturn:
    raise Unsliceable(DRAWS_ELSEWHERE)


class Slices(ABC):
    """What slicing asks of a framework."""

    # Whether code can change a gradient with no call that `on_custom_gradient` sees.
    hides_gradients: bool = False

    # Whether a gradient stops at `assign`, and then counts as the variable's own.
    assign_cuts_gradients = True

    # How much memory the compiled code of a `map` takes, relative to other frameworks.
    loop_cost = 1

    @abstractmethod
    def map(
        self, body: Body, rows: Tensors, shared: Tensors, size: int
    ) -> tuple[Tensors, Tensors]:
        """Runs `body` on at most `size` rows at a time, and is differentiable."""

    @abstractmethod
    def with_gradient(
        self, results: Tensors, inputs: Tensors, backward: Backward
    ) -> Tensors:
        """The results, recorded as a function of the inputs with that gradient."""

    def is_symbolic(self, tensor: Tensor) -> bool:
        """Whether it has no value yet, so that a compiler orders the work on it."""
        return False

    @abstractmethod
    def is_recorded(self, tensor: Tensor) -> bool:
        """Whether a gradient may be taken through what is now done with the tensor."""

    def pause(self) -> Pause | None:
        """If the code that runs now has switched gradients off, what does so again."""
        return None

    @abstractmethod
    def transformations(self, tensors: Sequence[Tensor]) -> Any:
        """Equal at two points of a trace, unless one is inside a map, loop or gradient.

        That goes for anything else that changes what code does with these tensors.
        """

    def version(self, tensor: Tensor) -> int:
        """Changes whenever the tensor is written in place."""
        return 0

    def constant(self, tensor: Tensor) -> Tensor:
        """The tensor's value, with which nothing is recorded."""
        return ops.stop_gradient(tensor)

    @abstractmethod
    def can_host_drive(self, tensors: Sequence[Tensor]) -> bool:
        """Whether Python has the tensors' values now, and again for their gradient."""

    @abstractmethod
    def vjp(
        self,
        function: Callable[[Tensors], Tensors],
        inputs: Tensors,
        wanted: list[bool],
        gradients: Tensors,
    ) -> Tensors:
        """The gradients of the `wanted` inputs, given those of the results."""

    def require(self, holds: Tensor, message: str) -> None:
        """Raises unless the condition holds, or has a graph do so when it runs."""
        if not holds:
            raise Refusal(message)

    def on_sources(self, handler: Callable[[list[Any]], None]) -> list[Hook]:
        """Tells of the tensors at which code asks for a gradient."""
        return []

    def through_hooks(self, variable: Variable, gradient: Tensor) -> Tensor:
        """A weight's gradient from `vjp`, once the user's hooks on it have run."""
        return gradient

    def as_written(self, old: Tensor, new: Tensor) -> Tensor:
        """What a layer reads back from a weight that it has normalized in place."""
        if not (self.assign_cuts_gradients and is_float(new)):
            return new
        return ops.stop_gradient(new) + (old - ops.stop_gradient(old))

    @abstractmethod
    def snapshot(self, value: Tensor, may_change: bool) -> Tensor:
        """A variable's contents as a tensor, which passes its gradient on."""

    @abstractmethod
    def saved(self, variable: Variable, may_change: bool = True) -> Tensor | None:
        """A variable's present value, even during a trace. None if it has none yet."""

    @abstractmethod
    def is_dense(self, tensor: Tensor) -> bool:
        """Whether it is neither sparse nor ragged."""

    def inlining(self) -> list[Hook]:
        """Runs the Python code of the user's compiled functions, not an old trace."""
        return []

    def starts_at_end(self) -> bool:
        """Whether a loop that is made here and now runs its last slice first."""
        return False

    def first_reads(self) -> list[Hook]:
        """Has every loop of one call see the same value of a framework's variable."""
        return []

    def for_loops(self) -> list[Hook]:
        """What makes a step's loops faster, and changes no result."""
        return []

    def for_remat(self) -> list[Hook]:
        """What has single operations need less memory, and changes no result."""
        return []

    def no_dropout(self, notify: Callable[[], None]) -> list[Hook]:
        """Switches off any dropout that draws from the framework, and tells of it."""
        return []

    def no_draws(
        self, notify: Callable[[], None] = lambda: None, slope: int = 0
    ) -> list[Hook]:
        """Replaces the framework's commonest draws, and tells of each.

        All samples get the same values, unless a `slope` has those rise or fall.
        """
        return []

    @abstractmethod
    def may_trace(self, tensors: Sequence[Tensor]) -> bool:
        """Whether code that gets these can be traced too, with no harm to later runs.

        Eager code may keep a tensor for its next call, and a trace's has no value.
        """

    def stand_for(self, weights: Sequence[tuple[Variable, Tensor]]) -> None:
        """Learns which of a trace's inputs are variables, and so have a value later."""
        return

    @abstractmethod
    def on_custom_gradient(self, notify: Callable[[], None]) -> list[Hook]:
        """Tells when eager code may have defined a gradient of its own."""

    def refusing_hidden(self, run: Callable[[], T], reads: dict[int, Variable]) -> T:
        """Raises `Unsliceable` if `run` does what its results needn't show.

        Args:
            run: Eager code, such as a draw of noise whose weight is still zero.
            reads: Gets each variable that it reads, by its id.
        """
        return run()

    def is_tapped(self, layer: keras.Layer) -> bool:
        """Whether a gradient may pass the layer by another way than its call."""
        return False

    def replayable(self) -> Callable[[Tensor], AbstractContextManager[Any]]:
        """Gives each slice, by its rows' numbers, the same draws from the framework."""
        return lambda numbers: nullcontext()

    def as_now(self) -> Callable[[], AbstractContextManager[Any]]:
        """Makes contexts with the framework's present RNG state and precision."""
        return nullcontext

    def on_lasting_draw(self, notify: Callable[[], None]) -> list[Hook]:
        """Tells of each draw from the framework that `as_now` can't repeat."""
        return []

    def aside(self) -> AbstractContextManager[Any]:
        """A context that leaves the framework's generator as it was, if it can."""
        return nullcontext()

    def same_draws(self, run: Callable[[], T]) -> T:
        """Runs eager code so that it draws the same from the framework each time."""
        with self.aside():
            return run()

    def own_variables(self, layer: keras.Layer) -> list[Any]:
        """The framework's variables that the layer holds without Keras knowing."""
        return []

    def stamp(self, variable: Any) -> Any:
        """For one of `own_variables`. Two are equal only if no write came between."""
        return object()

    def put_back(self, variable: Any, value: Tensor) -> None:
        """Assigns to one of Keras's variables, or to one of the framework's."""
        variable.assign(value)

    def has_other_sources(self, run: Callable[[], Tensors], known: Tensors) -> bool:
        """Whether a gradient of `run()` would reach anything but the `known` values."""
        run()
        return False


def count_of(rows: Tensors) -> Any:
    return ops.shape(present(rows)[0][1])[0]


def widened(value: Tensor) -> Tensor:
    """The value in a dtype that is fit to sum in."""
    return ops.cast(value, sum_dtype(value.dtype)) if is_float(value) else value


def each(
    function: Callable[..., Tensor], tensors: Tensors, *more: Sequence[Any]
) -> Tensors:
    """Maps over the tensors, and leaves each None in its place."""
    rows = zip(tensors, *more, strict=True)
    return [None if row[0] is None else function(*row) for row in rows]


def present(tensors: Sequence[T | None]) -> list[tuple[int, T]]:
    return [(i, x) for i, x in enumerate(tensors) if x is not None]


def placed(values: Sequence[T], positions: Sequence[int], count: int) -> list[T | None]:
    """A list of `count` entries, which are None except at the positions."""
    by_position = dict(zip(positions, values, strict=True))
    return [by_position.get(i) for i in range(count)]
