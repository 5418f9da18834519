"""A part of the model that may be sliced, and its arguments as flat lists."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from gradient_accumulator._engine.step.packing import Packed, pack
from gradient_accumulator._keras import attributes, graph
from gradient_accumulator._keras.calls import Surroundings
from gradient_accumulator._kernel import Tensor

_PLAIN = (bool, int, str, bytes, type(None))


class Template(NamedTuple):
    """A nested structure with its tensors taken out, their masks among them."""

    structure: Any
    # Python values, and for each tensor a `Packed` of positions in the flat list.
    leaves: list[Any]

    @classmethod
    def of(cls, nested: Any) -> tuple["Template", list[Tensor]]:
        tensors: list[Tensor] = []

        def position(tensor: Tensor | None) -> int | None:
            if tensor is None:
                return None
            tensors.append(tensor)
            return len(tensors) - 1

        def take_out(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                leaf = ops.convert_to_tensor(leaf)
            if isinstance(leaf, keras.Variable) or not ops.is_tensor(leaf):
                return leaf
            return Packed(*map(position, pack(leaf, for_loss=False)))

        leaves = list(map(take_out, tree.flatten(nested)))
        return cls(tree.map_structure(lambda _: 0, nested), leaves), tensors

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        def put_in(leaf: Any) -> Any:
            if not isinstance(leaf, Packed):
                return leaf
            return Packed(*(i if i is None else tensors[i] for i in leaf)).unpack()

        return tree.pack_sequence_as(self.structure, list(map(put_in, self.leaves)))

    def key(self) -> Hashable:
        """Equal for templates that differ only in floats that aren't zero."""
        return repr(self.structure), tuple(map(_leaf_key, self.leaves))


def _leaf_key(leaf: Any) -> Hashable:
    if isinstance(leaf, (*_PLAIN, Packed)):
        return leaf
    # A rate of zero often switches a branch off, which the probe then wouldn't see.
    return (float, not leaf) if isinstance(leaf, float | np.floating) else id(leaf)


class Piece(NamedTuple):
    """One call of a layer, or of a stretch of a graph."""

    # It is the same for every call of the same code.
    name: Hashable
    layers: list[keras.Layer]
    function: Callable[[Any], Any]
    arguments: Template
    tensors: list[Tensor]
    # Whether each tensor has a row for each sample. All slices share the others.
    is_row: list[bool]
    surroundings: Surroundings
    # The layer, or the `graph.Stretch`, that `function` calls.
    network: Any
    # Whether it is to run in a trace, though its tensors here have values.
    is_compiled: bool = False

    @classmethod
    def of(
        cls,
        name: Hashable,
        network: Any,
        layers: list[keras.Layer],
        function: Callable[[Any], Any],
        arguments: Any,
        more_than: int = 0,
        samples: int | None = None,
    ) -> "Piece | None":
        """Returns None unless an argument has `more_than` this many rows.

        The rows are those of an argument that has the window's `samples`, if any has.
        """
        template, tensors = Template.of(arguments)
        sizes = [x.shape[0] if len(x.shape) else 0 for x in tensors]
        # jax exports with sizes that are symbols, for which it can't make a loop.
        large = [
            x for x in sizes if x is None or (isinstance(x, int) and x > more_than)
        ]
        if not large:
            return None
        count = samples if samples and samples in large else large[0]
        is_row = [x is None or x == count for x in sizes]
        now = Surroundings.now()
        return cls(name, layers, function, template, tensors, is_row, now, network)

    def key(self) -> Hashable:
        """Equal for the calls that one probe speaks for."""
        return (
            self.name,
            self.arguments.key(),
            tuple(self.is_row),
            tuple((len(x.shape), str(x.dtype)) for x in self.tensors),
            Template.of(self.surroundings.settings)[0].key(),
            # This keeps the layers alive too, so that no others can take their ids.
            tuple((x, x.trainable, attributes.switches(x)) for x in self.inside()),
        )

    def constants(self) -> list[Any]:
        """The floats among its arguments, of which `key` has only a part."""
        leaves = [*self.arguments.leaves, *self.surroundings.settings.values()]
        return [x for x in leaves if isinstance(x, float | np.floating)]

    def inside(self) -> list[keras.Layer]:
        """Its layers, and all the layers in those."""
        return [x for layer in self.layers for x in graph.all_layers(layer)]

    def run(self, tensors: Sequence[Tensor]) -> tuple[Any, Surroundings]:
        arguments = self.arguments.filled(tensors)
        return self.surroundings.run(lambda: self.function(arguments))


def select(values: Sequence[Any], chosen: Sequence[bool], wanted: bool) -> list[Any]:
    return [x for x, flag in zip(values, chosen, strict=True) if flag == wanted]


def interleave(rows: Any, others: Any, is_row: Sequence[bool]) -> list[Any]:
    """Undoes `select`. Entries beyond those that `is_row` lists are left out."""
    rows, others = iter(rows), iter(others)
    return [next(rows if flag else others) for flag in is_row]
