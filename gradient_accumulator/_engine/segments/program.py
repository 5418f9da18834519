"""A network's forward pass as a flat list of calls, which can run apart."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import keras

from gradient_accumulator._engine.segments.values import Value, Values
from gradient_accumulator._keras.graph import Node
from gradient_accumulator._kernel import Variable


class Unreadable(BaseException):
    """Says why the calls can't run apart. Keras would rewrap an `Exception`."""


class Call(NamedTuple):
    """One call of a layer or an operation, some glue, or the way into a graph.

    *Glue* is what a layer's own code computes between its calls of other layers.
    """

    operation: Any
    # Takes the values of `inputs`, and returns those of `outputs`.
    run: Callable[[list[Value]], list[Value]]
    inputs: list[int]
    outputs: list[int]
    # The numbers of its calls of batch norm in training mode.
    norms: Sequence[int] = ()
    # Whether it normalizes its first input, and does nothing before that.
    is_norm: bool = False
    # Whether batch norm gets its first input as it is, and no mask.
    is_bare: bool = False
    # The keys of the values that it gives to `add_loss`.
    losses: Sequence[int] = ()
    variables: Sequence[Variable] = ()
    seeds: Sequence[Variable] = ()
    # Whether `operation` itself is called, and isn't only what this is a part of.
    runs_operation: bool = False
    # Whether any code of the user's runs in it, and whether it may draw random numbers.
    is_custom: bool = False
    is_random: bool = False
    # Whether it only adds or joins its inputs, so that its gradient reads no value.
    is_sum: bool = False
    # Whether it is one convolution or matrix product, with at most a bias after it.
    is_product: bool = False
    # The bytes of the tensors inside it, or None if there may be any number of those.
    scratch: int | None = 0
    # If the reader has failed to take it apart, this completes "it ...".
    why_whole: str | None = None
    # The bytes of the results of the layers that it calls.
    inner: int = 0
    # If it must not run a second time, this completes "it ...".
    why_once: str | None = None
    # Whether it takes a bag's rows in slices, and so recomputes those by itself.
    is_bag: bool = False

    @property
    def hides_norms(self) -> bool:
        return bool(self.norms) and not self.is_norm

    def __call__(self, values: Values) -> Values:
        results = self.run([values[key] for key in self.inputs])
        return dict(zip(self.outputs, results, strict=False))


class Bags(Protocol):
    """Finds the calls on rows that a sample has folded into the batch axis."""

    def around(self, operation: Any, tensors: list[Any]) -> Callable[..., Any] | None:
        """If this call is one, a function `(run, tensors)` that makes it in slices."""

    def joined(
        self, nodes: list[Node], values: dict[int, Any], wanted: list[int]
    ) -> list[Node]:
        """A graph's nodes that are still to run, with any leading such calls as one."""


class Detail(NamedTuple):
    """How `remat` has a network read: all of its graphs are taken apart."""

    # The ids of the other layers to take apart.
    opened: Collection[int]
    bags: Bags
    # Whether the calls will run in their own order, where some may run only once.
    is_in_order: bool


class Program(NamedTuple):
    """A forward pass. The keys of its inputs count up from 0."""

    calls: list[Call]
    # The keys of the tensors in the network's result, and what puts that together.
    outputs: list[int]
    pack: Callable[[list[Value]], Any]
    # The layer of each batch norm call in training mode.
    norms: list[keras.Layer]
    # For each key of a value of `add_loss`, the layer that added it.
    adders: dict[int, keras.Layer]
    # Each tensor's bytes in the pass that was read, or None if it can't be stored.
    sizes: dict[int, int | None]
    # For each layer that has glue, `Opened.refresh`.
    refreshes: list[Callable[[], bool]]

    def result(self, values: Values) -> Any:
        return self.pack([values[key] for key in self.outputs])
