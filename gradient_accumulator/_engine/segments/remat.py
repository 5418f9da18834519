"""`remat=True`: a network runs in segments, and each is recomputed for its gradient.

The reader, the cuts and the segments are those of exact batch norm. But no window has
to wait between these segments, so they need no store and no host to drive them: each is
a `Checkpoint`, and the framework's own backward pass goes through them.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Function, Mode
from gradient_accumulator._backends.replicas import Replicas
from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.analysis.pieces import Piece, Template
from gradient_accumulator._engine.analysis.probe import prepare, tapped
from gradient_accumulator._engine.deferred.tensor import unguarded
from gradient_accumulator._engine.segments import attention, sizing
from gradient_accumulator._engine.segments.chain import Chain
from gradient_accumulator._engine.segments.cutting import (
    Segment,
    cut_in_order,
    runs_once,
)
from gradient_accumulator._engine.segments.program import (
    Bags,
    Call,
    Detail,
    Program,
    Unreadable,
)
from gradient_accumulator._engine.segments.reader import Run, read_program
from gradient_accumulator._engine.segments.values import Value, Values
from gradient_accumulator._engine.step.protocol import Norms
from gradient_accumulator._keras import (
    Hook,
    attributes,
    call_with,
    calls,
    graph,
    random,
)
from gradient_accumulator._kernel import Tensor

# A layer's own code is taken apart if it makes more than this share of the tensors.
_OPENED_FROM = 1 / 5
# Each shape of the inputs may need a reading of its own. So many are kept.
_MOST_READINGS = 32


class _Reading(NamedTuple):
    program: Program
    segments: list[Segment]
    # As the network leaves them.
    surroundings: calls.Surroundings


class Remat:
    """Serves one step or sliced layer.

    Args:
        bags: Takes the number of samples, if that is known.
        tell: Gets a line about each network.
    """

    def __init__(
        self,
        bags: Callable[[int | None], Bags],
        tell: Callable[[str], None],
    ) -> None:
        self._bags = bags
        self._tell, self._told = tell, set[keras.Model]()
        # For each network, the layers in it that are taken apart, by their ids.
        self._opened: dict[Hashable, dict[int, keras.Layer]] = {}
        self._readings: dict[Hashable, _Reading | None] = {}

    def bags(self, samples: Any) -> Bags:
        """For a pass over so many samples, which in a graph may be a tensor."""
        return self._bags(samples if isinstance(samples, int) else None)

    def hooks(
        self, samples: Any, norms: Norms | None, variant: Any, inner: list[Hook]
    ) -> list[Hook]:
        """Has each outermost call of a layer run in segments.

        A reading holds only for its `variant`, which stands for the other hooks.
        These take the place of any on the calls of layers, but for the `inner` ones.
        """
        run = _Pass(self, samples, norms, variant, inner)
        return [*_inside(), *calls.on_call(run.call)]

    def call(self, layer: Any, call: Any, arguments: Any, samples: Any) -> Any:
        """Returns `call(*args, **kwargs)`. Batch norm does what it would anyway."""
        shapes = [x.shape for x in Template.of(arguments)[1] if len(x.shape)]
        samples = samples or next((shape[0] for shape in shapes), None)
        return _Pass(self, samples, None, None).call(layer, call, arguments)

    def run(self, piece: Piece, samples: Any, norms: Norms | None) -> Any:
        """As `piece.function`, for a piece that is no call of a layer too."""
        return _Pass(self, samples, norms, None).piece(piece)

    def read(
        self,
        network: Any,
        run: Run,
        inputs: list[Value],
        samples: Any,
        is_in_order: bool = False,
    ) -> Program:
        """As `read_program`. The first reading finds the layers to take apart."""
        key = network.key if isinstance(network, graph.Stretch) else network
        is_settled, opened = key in self._opened, self._opened.setdefault(key, {})
        detail = Detail(opened, self.bags(samples), is_in_order)
        while True:
            program = read_program(network, run, inputs, detail)
            total = sum(sizing.bytes_made(program, call) for call in program.calls)
            large = {
                id(call.operation): call.operation
                for call in program.calls
                if call.inner
                and sizing.bytes_made(program, call) > _OPENED_FROM * total
                and not (call.is_bag or isinstance(call.operation, keras.layers.RNN))
            }
            if is_settled or large.keys() <= opened.keys():
                return _leanly(program)
            opened |= large

    def reading(self, piece: Piece, samples: Any, variant: Any) -> _Reading | None:
        """None if the piece can't be taken apart."""
        specs = tuple(map(Spec.of, piece.tensors))
        size = sum(math.prod(x or 1 for x in spec.shape) for spec in specs)
        # A graph's calls hold for any shape, and its cuts for any of about that size.
        general = piece.key(), *piece.constants(), variant, size.bit_length()
        general += tuple(None in spec.shape for spec in specs)
        for key in (general, (general, specs)):
            if key in self._readings and _is_fresh(known := self._readings.pop(key)):
                self._readings[key] = known
                return known
        reading = self._new_reading(piece, samples)
        has_glue = reading and reading.program.refreshes
        self._readings[(general, specs) if has_glue else general] = reading
        if len(self._readings) > _MOST_READINGS:
            del self._readings[next(iter(self._readings))]
        return reading

    def _new_reading(self, piece: Piece, samples: Any) -> _Reading | None:
        with unguarded():
            if prepare(piece):
                return None
        tensors, piece = piece.tensors, piece._replace(tensors=[])
        programs, after = list[Program](), list[calls.Surroundings]()

        def run(tensors: list[Tensor]) -> Any:
            outputs, surroundings = piece.run(tensors)
            after[:] = [surroundings]
            return outputs

        def read(tensors: list[Tensor]) -> None:
            inputs = [{"value": x} for x in tensors]
            with harness.sandboxed(), unguarded():
                programs.append(self.read(piece.network, run, inputs, samples, True))

        # A trace of its own leaves no operations in the one that is under way.
        is_traced = any(map(backend.slices.is_symbolic, tensors))
        mode: Mode = "XLA" if is_traced else "eager"
        constants = list(map(backend.gradients.detached, tensors))
        trace = functools.partial(
            backend.compiling.trace, Function(read, mode, Replicas(), []), [constants]
        )
        try:
            with _restoring(piece.inside(), is_traced), random.python_state_kept():
                call_with(_inside(), trace)
        except Unreadable as reason:
            if isinstance(piece.network, keras.Model):
                self._tell_once(piece, messages.remat_by_layers(piece.network, reason))
            return None
        program = _with_forks_once(programs[-1])
        if not program.calls:
            return None
        reading = _Reading(program, cut_in_order(program), *after)
        if isinstance(piece.network, keras.Model):
            self._tell_once(piece, _description(piece.network, reading))
        return reading

    def _tell_once(self, piece: Piece, line: str) -> None:
        if piece.network not in self._told:
            self._told.add(piece.network)
            self._tell(line)


class _Pass:
    """One forward pass."""

    def __init__(
        self,
        remat: Remat,
        samples: Any,
        norms: Norms | None,
        variant: Any,
        inner: Sequence[Hook] = (),
    ) -> None:
        self._inside = [*_inside(), *inner]
        self._remat, self._samples = remat, samples
        self._norms, self._variant = norms, variant
        self._bags = remat.bags(samples)
        self._chain: Any = None
        # The layers whose own code is running as it is written.
        self._as_written: list[Any] = []
        self._transformations: Any = None

    def call(self, layer: keras.Layer, call: Callable[..., Any], arguments: Any) -> Any:
        def function(call_arguments: Any) -> Any:
            return call(*call_arguments[0], **call_arguments[1])

        if self._as_written and layer is self._as_written[-1]:
            return function(arguments)
        # A loop or a map of the framework's might drop a custom gradient.
        now = backend.slices.transformations([])
        is_transformed = bool(self._as_written) and now != self._transformations
        piece = Piece.of(id(layer), layer, [layer], function, arguments)
        if piece is None or is_transformed:
            return call_with(self._inside, function, arguments)
        return self.piece(piece)

    def piece(self, piece: Piece) -> Any:
        network = piece.network
        if not self._as_written:
            self._chain = Chain(self._norms)
        run = functools.partial(piece.function, piece.arguments.filled(piece.tensors))
        if in_slices := self._bags.around(network, piece.tensors):
            return in_slices(lambda _: run(), piece.tensors)
        is_leaf = len(piece.inside()) == 1 and isinstance(network, keras.Layer)
        if is_leaf or isinstance(network, keras.layers.RNN):
            return call_with(self._inside, run)
        # A hook on a layer would miss its call, if the layer were taken apart.
        if tapped(piece):
            return self._descend(network, run)
        reading = self._remat.reading(piece, self._samples, self._variant)
        if reading is None:
            return self._descend(network, run)
        return call_with(self._inside, self._by_segments, piece, reading)

    def _descend(self, layer: Any, run: Callable[[], Any]) -> Any:
        """Runs the layer's own code once, and the layers that it calls in segments."""
        outer = self._transformations
        self._transformations = backend.slices.transformations([])
        self._as_written.append(layer)
        try:
            return call_with([*_inside(), *calls.on_call(self.call)], run)
        finally:
            self._as_written.pop()
            self._transformations = outer

    def _by_segments(self, piece: Piece, reading: _Reading) -> Any:
        program, segments, surroundings = reading
        values: Values = {i: {"value": x} for i, x in enumerate(piece.tensors)}
        is_inner = bool(self._as_written)
        values = self._chain.run(program, segments, values, self._once, is_inner)
        surroundings.pass_on()
        # The inputs get their masks back, which a call may have had to take off.
        piece.arguments.filled(piece.tensors)
        return program.result(values)

    def _once(self, call: Call, values: Values) -> Values:
        is_nested = call.inner and (call.why_once or call.why_whole)
        if is_nested and not isinstance(call.operation, keras.layers.RNN):
            made: Values = self._descend(call.operation, lambda: call(values))
            return made
        return call(values)


def _leanly(program: Program) -> Program:
    """Its calls have these hooks wherever they run, as in a level of batch norm."""
    hooks = _lean_operations()
    lean = [
        call._replace(run=functools.partial(call_with, hooks, call.run))
        for call in program.calls
    ]
    return program._replace(calls=lean)


def _lean_operations() -> list[Hook]:
    """No cut goes through an operation, so these take the largest ones apart."""
    return [*attention.hooks(), *backend.slices.for_remat()]


def _with_forks_once(program: Program) -> Program:
    """A layer of the user's may make one of the network's results from another."""

    def marked(call: Call) -> Call:
        has_fork = len(call.outputs) > 1 and {*call.outputs} & {*program.outputs}
        is_new = call.is_custom and has_fork and not call.why_once
        return call._replace(why_once="has several results") if is_new else call

    return program._replace(calls=list(map(marked, program.calls)))


def _inside() -> list[Hook]:
    """Those under which a segment's layers run as they are written."""
    plain = [*calls.on_no_call(), calls.no_remat(), *backend.slices.inlining()]
    return [*plain, *_lean_operations()]


def _is_fresh(reading: _Reading | None) -> bool:
    """Traces the glue again, as the code may have changed since."""
    refreshes = reading.program.refreshes if reading else []
    with unguarded():
        return all(call_with(_inside(), refresh) for refresh in refreshes)


@contextlib.contextmanager
def _restoring(layers: list[keras.Layer], is_traced: bool) -> Iterator[None]:
    """A trace of its own writes to no variable, so it needs less than the harness."""
    if not is_traced:
        with harness.restoring(layers):
            yield
        return
    saved = attributes.SavedAttributes(layers), attributes.SavedContainers(layers)
    try:
        yield
    finally:
        for state in saved:
            state.restore()


def _description(network: keras.Model, reading: _Reading) -> str:
    program, segments, _ = reading
    once = [call for call in program.calls if call.why_once]
    has_bags = any(call.is_bag for call in program.calls)
    count = sum(not runs_once(program, x.calls[0]) for x in segments)
    why = f"{once[0].operation.name!r} {once[0].why_once}" if once else None
    return messages.remat(network, count, has_bags, why)
