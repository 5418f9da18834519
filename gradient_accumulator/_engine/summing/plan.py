"""What the stages find out about a window. Each returns a new plan."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from gradient_accumulator._engine.step.forward_pass import WindowContext
from gradient_accumulator._kernel import Logs, Tensor


class MicroBatch(NamedTuple):
    data: Any
    # The seeds and layer state from which it starts, once a sweep has noted them.
    state: list[Tensor] | None = None
    # A coupled loss's gradient for each of its outputs.
    output_gradients: list[Tensor | None] | None = None
    # In their place, a function that takes its `Prediction` and finds them.
    find_gradients: Callable[[Any], list[Tensor | None]] | None = None
    # Level by level: the `Boundary` from which it starts, in place of its inputs.
    boundary: Any = None
    # Inside the last sweep: adds gradients to the sums, ahead of all the others.
    add: Callable[..., None] | None = None


class Contribution(NamedTuple):
    """What compiled code hands back to the host, once it has added to the sums."""

    logs: Logs
    # The positions of the sums that it had nothing for. They are the keys of a dict,
    # because a compiled function can return those at no cost, and can't return a set.
    missing: dict[int, None]
    # As in `Outcome`.
    kept: Any = None
    pulled: Any = None

    @classmethod
    def of(cls, logs: Logs, added: set[int], count: int) -> "Contribution":
        return cls(logs, dict.fromkeys(i for i in range(count) if i not in added))


class EarlierLevels(Protocol):
    """The part of the network that the window has already gone forward through."""

    def boundaries(self) -> Iterator[Any]:
        """Loads each micro-batch's `boundary`."""

    def take(self, index: int, gradient: Any) -> None:
        """Takes the gradient for a micro-batch's boundary."""

    def backward(self) -> set[int]:
        """Adds its weights' gradients to the sums, and returns their positions."""

    def moments(self) -> list[Tensor]:
        """Each batch norm call's stacked size, mean and variance."""


class Plan(NamedTuple):
    context: WindowContext
    micro_batches: list[MicroBatch]
    # Closes what a stage has opened, however the window ends.
    resources: ExitStack
    earlier: EarlierLevels | None = None
    # That of a loss which a stage has taken on the whole window.
    contribution: Contribution | None = None
    # Whether that loss is first checked for an effect of the batches' order.
    checks_order: bool = False

    def with_context(self, **fields: Any) -> "Plan":
        return self._replace(context=self.context._replace(**fields))

    def with_each(self, field: str, values: list[Any]) -> "Plan":
        """The plan, with one of `values` in that field of each micro-batch."""
        pairs = zip(self.micro_batches, values, strict=True)
        return self._replace(micro_batches=[m._replace(**{field: x}) for m, x in pairs])
