"""Decides, at each call of a layer, what runs in slices and what runs whole.

A layer that treats each sample alone is sliced, with all that is inside it. Any other
runs on the whole window as it is written, and the same is then asked of the layers that
it calls. In a graph, each longest stretch between two such layers is sliced as one.
"""

import bisect
import contextvars
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.analysis.pieces import (
    Piece,
    Template,
    select,
)
from gradient_accumulator._engine.analysis.probes import Probes
from gradient_accumulator._engine.analysis.verdicts import (
    INNER_RESULT,
    LEAST_NORMS,
    Obstacle,
    Traits,
    Verdict,
)
from gradient_accumulator._engine.batch import MOST_VIEWS, bytes_of, is_folded
from gradient_accumulator._engine.segments.cost import NormCost
from gradient_accumulator._engine.slicing.bags import rows_in_slice
from gradient_accumulator._engine.slicing.leveled_call import (
    LeveledCall,
    Levels,
)
from gradient_accumulator._engine.slicing.sliced_call import Outdated, SlicedCall
from gradient_accumulator._keras import (
    Hook,
    batch_norm,
    call_with,
    calls,
    graph,
)
from gradient_accumulator._keras.graph import Node
from gradient_accumulator.normalization import AccumulatingBatchNormalization
from gradient_accumulator.normalization._layers import runs_exactly

T = TypeVar("T")

# The layers on either side of it can still be sliced. A sliced layer tells of this.
_SYNCHRONIZED = Obstacle("pools its statistics over the replicas", is_unproven=True)


# `verify` sets this, to see what the sliced layers would give for the large batch.
switched_off = contextvars.ContextVar("switched_off", default=False)


class Slicer:
    """Serves one run of a step, or one call of a sliced layer.

    Args:
        size: The most samples in a slice, or None to slice nothing.
        batch_norm_mode: As in `Step`.
        probes: What earlier calls have found out. This one adds to it.
        cost: Learns what exact batch norm is about to cost.
        samples: The window's size, if that is known.
        levels: Lets "exact_batch" go level by level, and has any `remat`.
        on_inner_gradient: Gets a network's name, if the code in `run` takes a gradient
            at a result from which its slices have made another. With None, no network
            that has such results is sliced as one.
        bag_norms: As in `Route`.
    """

    def __init__(
        self,
        size: int | None,
        batch_norm_mode: str | None,
        probes: Probes,
        cost: NormCost,
        samples: int | None = None,
        levels: Levels | None = None,
        on_inner_gradient: Callable[[str], None] | None = None,
        bag_norms: Mapping[keras.Layer, int | None] = {},
    ) -> None:
        self._bag_norms = bag_norms
        self._on_inner_gradient = on_inner_gradient
        # By their ids, such results. Each has a weak reference, and its network's name.
        self._inner: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._size, self._mode, self._probes = size, batch_norm_mode, probes
        self._cost, self._samples = cost, samples
        self.kept, self._remat = 0, levels.remat if levels else None
        may_be_exact = batch_norm_mode in (None, "exact_batch")
        self._levels = levels if may_be_exact and levels and levels.store else None
        # A call refers to this slicer, and must be freed as soon as its outputs are.
        self._leveled: list[weakref.ref[LeveledCall]] = []
        # The innermost layers that ran on the whole window, by name, with the reasons.
        self.whole: dict[str, Obstacle] = {}

    def run(self, function: Callable[..., T], *args: Any) -> T:
        hooks = whole_batch_norm(self._mode)
        if self._size is not None or self._remat:
            hooks += [*calls.on_call(self.call), *backend.slices.for_loops()]
            hooks += backend.slices.on_sources(self._check_sources)
        return call_with([*hooks, *backend.slices.inlining()], function, *args)

    def _check_sources(self, sources: list[Any]) -> None:
        for source in sources:
            reference, name = self._inner.get(id(source), (None, ""))
            if reference and reference() is source and self._on_inner_gradient:
                self._on_inner_gradient(name)

    def close(self) -> None:
        """Frees what calls have stored for a gradient that the step didn't take."""
        for call in filter(None, (reference() for reference in self._leveled)):
            call.close()

    def call(self, layer: keras.Layer, call: Callable[..., Any], arguments: Any) -> Any:
        """Returns `call(*args, **kwargs)`, for the layer's `(args, kwargs)`."""

        def function(call_arguments: Any) -> Any:
            return call(*call_arguments[0], **call_arguments[1])

        piece = self._piece(id(layer), layer, [layer], function, arguments)
        if self._hides_bag([layer], arguments):
            return call_with(graph.on_graph(layer, self._graph), function, arguments)
        if piece is None and self._remat:
            # The call is no larger than a slice, and so needs only the segments.
            return self._remat.call(layer, call, arguments, self._samples)
        if piece is None or _gains_nothing(layer):
            return function(arguments)
        if graph.has_inner_output(layer):
            return call_with(graph.on_graph(layer, self._graph), function, arguments)
        verdict, outputs = self._sliced(piece)
        if isinstance(verdict, Traits):
            return outputs
        before, kept = len(self.whole), self.kept
        # A recurrent layer calls its cell at each time step, from inside a loop.
        is_recurrent = isinstance(layer, keras.layers.RNN)
        hooks = (
            calls.on_no_call() if is_recurrent else graph.on_graph(layer, self._graph)
        )
        outputs = call_with(hooks, function, arguments)
        if len(self.whole) == before:
            self.whole[layer.name] = verdict
        if self.kept == kept:
            self._keep(sum(map(bytes_of, Template.of(outputs)[1])))
        return outputs

    def _piece(
        self,
        name: Hashable,
        network: Any,
        layers: list[keras.Layer],
        function: Callable[[Any], Any],
        arguments: Any,
    ) -> Piece | None:
        """Returns None for a call that is no larger than a slice."""
        if self._size is None:
            return None
        return Piece.of(
            name, network, layers, function, arguments, self._size, self._samples
        )

    def _hides_bag(self, operations: list[Any], arguments: Any) -> bool:
        """Whether slices of the arguments would each take whole bags to batch norm."""
        if not (self._bag_norms and self._samples):
            return False
        inside = (x for operation in operations for x in graph.layers_in(operation))
        has_rows = any(is_folded(x, self._samples) for x in Template.of(arguments)[1])
        return not has_rows and any(map(self._bag_norms.__contains__, inside))

    def _judged(self, piece: Piece) -> Verdict:
        verdict = self._probes.of_piece(piece, self._size or 2)
        norms = verdict.norms if isinstance(verdict, Traits) else []
        # Keras gives any other batch norm only its replica's share, as the slices do.
        is_spread = any(x.synchronized for x in norms)
        if is_spread and backend.replicas.is_one_of_several() and self._is_exact(norms):
            return _SYNCHRONIZED
        if self._on_inner_gradient is None and _hides_path(piece, verdict):
            return INNER_RESULT
        return verdict

    def _is_exact(self, norms: list[keras.Layer]) -> bool:
        return runs_exactly(self._mode, self._cost.model, norms)

    def _sliced(self, piece: Piece) -> tuple[Verdict, Any]:
        """The piece's traits and its outputs, or the obstacle and None."""
        for _ in range(2):
            if isinstance(verdict := self._judged(piece), Obstacle):
                return verdict, None
            try:
                outputs = self._call_of(piece, verdict).run()
            except Outdated:
                self._probes.forget(piece)
                continue
            if _hides_path(piece, verdict):
                results, name = Template.of(outputs)[1], piece.network.name
                self._inner |= {id(x): (weakref.ref(x), name) for x in results}
            return verdict, outputs
        return Obstacle("does other things for other samples"), None

    def _call_of(self, piece: Piece, traits: Traits) -> SlicedCall:
        rows = self._rows(piece)
        if not self._is_exact(traits.norms):
            return SlicedCall(
                piece, traits, rows, self._mode, self._keep, remat=self._remat
            )
        if self._levels is None or len(traits.norms) < LEAST_NORMS:
            swept = SlicedCall(
                piece, traits, rows, "exact_batch", self._keep, remat=self._remat
            )
            swept.report_sweeps(self._cost)
            return swept
        # As in a compiled step, each call in the step's code is compiled on its own.
        key = len(self._leveled), piece.key()
        call = LeveledCall(self._levels, key, piece, traits, rows, self._keep)
        self._leveled.append(weakref.ref(call))
        return call

    def _rows(self, piece: Piece) -> int:
        """How many rows make a slice."""
        assert self._size is not None
        first = select(piece.tensors, piece.is_row, True)[0]
        if not (self._samples and first.shape[0]):
            return self._size
        # A few views of each sample still go through a network in slices of the given
        # size. More rows than that are tokens or a bag's, so their slices are larger.
        most = MOST_VIEWS * math.ceil(self._samples / self._size)
        size = max(self._size, math.ceil(int(first.shape[0]) / most))
        if not is_folded(first, self._samples):
            return size
        if chosen := [x for x in map(self._bag_norms.get, piece.inside()) if x]:
            return min(chosen)
        rows = select(piece.tensors, piece.is_row, True)
        return min(size, rows_in_slice(rows)) if self._remat else size

    def _keep(self, size: int) -> None:
        self.kept += size

    def _graph(
        self, nodes: list[Node], values: dict[int, Any], wanted: list[int]
    ) -> None:
        while nodes:
            stretch = functools.partial(self._stretch, nodes, values, wanted)

            def is_too_long(length: int, stretch: Any = stretch) -> bool:
                piece, _ = stretch(length)
                return piece is None or isinstance(self._judged(piece), Obstacle)

            later = [x.operation for x in nodes]
            # Ahead of the fold, a probe would have to take several whole bags.
            is_ahead = self._hides_bag(later, [values[x] for x in nodes[0].inputs])
            lengths = range(1, 1 if is_ahead else _longest(nodes, wanted) + 1)
            length = bisect.bisect(lengths, False, key=is_too_long)
            # A single node asks for itself, when its layer is called.
            piece, keys = stretch(length) if length > 1 else (None, [])
            verdict, outputs = self._sliced(piece) if piece else (None, [])
            if isinstance(verdict, Traits):
                values.update(zip(keys, outputs, strict=True))
            else:
                length = 1
                nodes[0].run(values)
            nodes = nodes[length:]

    def _stretch(
        self, nodes: list[Node], values: dict[int, Any], wanted: list[int], length: int
    ) -> tuple[Piece | None, list[int]]:
        """The first `length` nodes as a piece, and the keys of what it gives."""
        stretch = graph.Stretch.leading(length, nodes, values, wanted)
        inputs = [values[key] for key in stretch.takes]
        piece = self._piece(stretch.key, stretch, stretch.layers, stretch, inputs)
        return piece, stretch.gives


def whole_batch_norm(mode: str | None) -> list[Hook]:
    """For batch norm that sees the whole window, and so has nothing to pool."""
    hooks = [batch_norm.as_stock(AccumulatingBatchNormalization)]
    if mode == "frozen":
        frozen = functools.partial(batch_norm.stock_call, training=False)
        hooks.append(batch_norm.on_training_call(frozen, ignores_moments=True))
    return hooks


def _hides_path(piece: Piece, verdict: Verdict) -> bool:
    """Whether a gradient at one of its results would miss the path to another.

    jax has no gradient at a result. In a graph, `_longest` keeps such paths outside.
    """
    if backend.trainer.is_stateless or isinstance(verdict, Obstacle):
        return False
    is_stretch = isinstance(piece.network, graph.Stretch)
    if not verdict.has_inner_result or (is_stretch and not piece.network.has_fork):
        return False
    inside = piece.inside()
    return any(
        not stock.runs_only_keras(x) or graph.has_inner_output(x) for x in inside
    )


def _longest(nodes: list[Node], wanted: list[int]) -> int:
    """How many nodes come before the first that uses an output which they have made.

    A step may ask for the gradient at that output, as Grad-CAM does. It would miss the
    path to the later outputs, if that lay inside the same slices.
    """
    made: set[int] = set()
    for index, node in enumerate(nodes):
        if not made.isdisjoint(node.inputs):
            return index
        made.update(key for key in node.outputs if key in wanted)
    return len(nodes)


def _gains_nothing(layer: keras.Layer) -> bool:
    """Whether the layer needs little more memory than its inputs and its outputs."""
    if isinstance(layer, keras.layers.BatchNormalization):
        return True
    is_alone = len(graph.all_layers(layer)) == 1 and not layer.weights
    is_light = not isinstance(layer, keras.layers.Lambda | keras.layers.Attention)
    return is_alone and is_light and stock.is_from_keras(layer)
