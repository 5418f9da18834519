"""Takes the rows that samples fold into the batch axis through their network in slices.

A *bag* is such a sample, as a slide is with its tiles and a video with its frames. Its
rows reach a network by a reshape, or through `TimeDistributed`. That layer's steps are
folded too: each becomes a sample with a single step.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any

import keras
from keras import ops
from keras.layers import TimeDistributed

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis.pieces import Piece, Template, select
from gradient_accumulator._engine.analysis.probes import Probes
from gradient_accumulator._engine.analysis.verdicts import Traits
from gradient_accumulator._engine.batch import is_folded
from gradient_accumulator._engine.slicing.sliced_call import Outdated, SlicedCall
from gradient_accumulator._keras import attributes, call_with, calls, graph
from gradient_accumulator._keras.graph import Node, Stretch
from gradient_accumulator._kernel import Tensor
from gradient_accumulator.normalization._layers import trained_norms

# A slice has about this many numbers in its inputs, on a CPU and on an accelerator.
_NUMBERS, _NUMBERS_ON_DEVICE = 2**17, 2**21
# A bag makes at least this many slices. If its size isn't known, it is taken for this.
_LEAST_SLICES, _USUAL_ROWS = 16, 256


def rows_in_slice(tensors: list[Tensor]) -> int:
    """For tensors that all have a bag's rows."""
    numbers = sum(math.prod(n or 1 for n in x.shape[1:]) for x in tensors)
    most = _NUMBERS_ON_DEVICE if backend.devices.has_own_memory() else _NUMBERS
    rows = math.ceil((tensors[0].shape[0] or _USUAL_ROWS) / _LEAST_SLICES)
    return int(max(1, min(most // max(numbers, 1), rows)))


class BagSlicer:
    """Slices the bags of one step or sliced layer.

    Args:
        batch_norm_mode: As in `Step`.
        size: The rows in a slice, if the user has chosen that.
    """

    def __init__(self, batch_norm_mode: str | None, size: int | None = None) -> None:
        self.is_frozen, self._size = batch_norm_mode == "frozen", size
        self._probes = Probes()
        # By their ids, the operations that have been seen to get a bag's rows.
        self.folded: dict[int, Any] = {}

    def __call__(self, samples: int | None) -> "_Bags":
        return _Bags(self, samples)

    def traits(self, piece: Piece | None) -> Traits | None:
        """None unless its slices give all that the whole piece would."""
        verdict = piece and self._probes.of_piece(piece, 2)
        if not isinstance(verdict, Traits) or not all(verdict.is_row):
            return None
        # Each step of `TimeDistributed` has its own statistics, state and shared draws.
        has_norms = verdict.norms and not self.is_frozen
        has_state = len(verdict.written) > len(verdict.seeds)
        return None if has_norms or has_state else verdict

    def run(self, piece: Piece | None, whole: Callable[[], Any]) -> Any:
        """The piece's outputs, or those of `whole` if it can't be sliced."""
        if piece and (traits := self.traits(piece)):
            rows = select(piece.tensors, piece.is_row, True)
            size = self._size or rows_in_slice(rows)
            mode = "frozen" if self.is_frozen else "batch"
            try:
                if (rows[0].shape[0] or math.inf) > size:
                    return SlicedCall(piece, traits, size, mode, lambda _: None).run()
            except Outdated:
                self._probes.forget(piece)
        return call_with(calls.on_no_call(), whole)

    def layer(
        self, layer: keras.Layer, call: Callable[..., Any], arguments: Any
    ) -> Any:
        """Returns `call(*args, **kwargs)`, for the layer's `(args, kwargs)`."""

        def function(call_arguments: Any) -> Any:
            return call(*call_arguments[0], **call_arguments[1])

        return self.network(id(layer), layer, function, arguments)

    def network(
        self,
        name: Hashable,
        network: Any,
        function: Callable[[Any], Any],
        arguments: Any,
    ) -> Any:
        """Returns `function(arguments)`, which calls a layer or a stretch."""
        piece = _piece_of(name, network, function, arguments)
        if not _is_over_time(network):
            return self.run(piece, lambda: function(arguments))
        if piece is None or self.traits(piece) is None:
            return call_with(calls.on_no_call(), function, arguments)
        folded = piece.arguments.filled(piece.tensors)
        template, outputs = Template.of(self.run(piece, lambda: function(folded)))
        bags = ops.shape(Template.of(arguments)[1][0])[:2]
        return template.filled(
            [ops.reshape(x, (*bags, *ops.shape(x)[2:])) for x in outputs]
        )


def _piece_of(
    name: Hashable, network: Any, function: Callable[[Any], Any], arguments: Any
) -> Piece | None:
    """The call, on rows that are a bag's."""
    layers = network.layers if isinstance(network, Stretch) else [network]
    template, tensors = Template.of(arguments)
    if _is_over_time(network):
        if not all(len(x.shape) > 1 and backend.slices.is_dense(x) for x in tensors):
            return None
        arguments = template.filled(
            [ops.reshape(x, (-1, 1, *ops.shape(x)[2:])) for x in tensors]
        )
    return Piece.of(name, network, layers, function, arguments)


class _Bags:
    """Finds the bags in a pass over so many samples, if that number is known."""

    def __init__(self, slicer: BagSlicer, samples: int | None) -> None:
        self._slicer, self._samples = slicer, samples

    def _gets_bag(self, operation: Any, tensors: list[Any]) -> bool:
        first = next(filter(attributes.is_tensor, tensors), None)
        is_real = not calls.infers_shapes(tensors)
        if first is None or not (is_real and backend.slices.is_dense(first)):
            return False
        known = self._slicer.folded
        if len(first.shape) > 2 and first.shape[0] is None:
            # TensorFlow forgets the sizes that vary, after a trace that has had them.
            is_bag = self._samples is not None or id(operation) in known
        else:
            is_bag = self._samples is not None and is_folded(first, self._samples)
        if is_bag:
            known[id(operation)] = operation
        # One layer over a sequence of vectors is no bag's network, and may be a head.
        is_network = len(first.shape) > 3 or _is_deep(operation)
        return is_bag or (is_network and _is_over_time(operation))

    def around(self, operation: Any, tensors: list[Any]) -> Callable[..., Any] | None:
        if isinstance(operation, _BagStretch):
            return lambda run, tensors: run(tensors)
        is_own = isinstance(operation, keras.Layer) and not graph.is_readable(operation)
        if not (is_own and _is_deep(operation) and self._gets_bag(operation, tensors)):
            return None
        if trained_norms(operation) and not self._slicer.is_frozen:
            return None
        return functools.partial(call_with, calls.on_call(self._slicer.layer))

    def joined(
        self, nodes: list[Node], values: dict[int, Any], wanted: list[int]
    ) -> list[Node]:
        first = nodes[0]
        if not self._gets_bag(first.operation, [values[key] for key in first.inputs]):
            return nodes
        over_time = itertools.takewhile(lambda x: _is_over_time(x.operation), nodes)
        most = len(list(over_time)) or len(nodes)

        def is_too_long(length: int) -> bool:
            stretch = Stretch.leading(length, nodes, values, wanted)
            inputs = [values[key] for key in stretch.takes]
            piece = _piece_of(stretch.key, stretch, stretch, inputs)
            return self._slicer.traits(piece) is None

        length = bisect.bisect(range(1, most + 1), False, key=is_too_long)
        stretch = Stretch.leading(length, nodes, values, wanted)
        if not _is_deep(stretch):
            return nodes

        def run(values: dict[int, Any]) -> None:
            inputs = [values[key] for key in stretch.takes]
            outputs = self._slicer.network(stretch.key, stretch, stretch, inputs)
            values.update(zip(stretch.gives, outputs, strict=True))

        sliced = _BagStretch.leading(length, nodes, values, wanted)
        return [Node(sliced, stretch.takes, stretch.gives, run), *nodes[length:]]


class _BagStretch(Stretch):
    """Stands for a stretch in a node that slices it."""


def _is_over_time(operation: Any) -> bool:
    each = operation.operations if isinstance(operation, Stretch) else [operation]
    return all(getattr(type(x), "call", None) is TimeDistributed.call for x in each)


def _is_deep(operation: Any) -> bool:
    """Whether it makes tensors that slices would keep from existing whole."""
    inside = graph.layers_in(operation)
    return sum(len(graph.all_layers(x)) == 1 for x in inside) > 1
