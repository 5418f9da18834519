"""Cuts a forward pass into segments, each of which can run, and run again, alone.

For exact batch norm, the whole window waits between them. A segment then begins with
batch norm calls whose moments are known, and runs as far as it can: up to the inputs of
the next ones, which it measures. A layer that hides batch norm has a segment to itself,
so that the sweeps which it needs repeat nothing else.

For `remat`, the cuts are where `sizing` says, beside any for batch norm.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Recorder
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.recordable import recorder_for
from gradient_accumulator._engine.segments import sizing
from gradient_accumulator._engine.segments.program import Call, Program, Unreadable
from gradient_accumulator._engine.segments.values import (
    OTHER,
    Boundary,
    Values,
    value_of,
)
from gradient_accumulator._engine.step.forward_pass import StopPass
from gradient_accumulator._keras import (
    Hook,
    batch_norm,
    call_with,
    calls,
    graph,
    losses,
)
from gradient_accumulator._kernel import Tensor, Variable

# For calls of batch norm, the inputs and the mask that each got.
Seen = dict[int, tuple[Tensor, Tensor | None]]


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    calls: list[Call]
    # The calls of batch norm in later segments whose inputs are ready by its end.
    measured: list[Call]
    # The keys of what it needs from earlier segments, and of what later ones need.
    takes: list[int]
    gives: list[int]
    # The numbers of its own calls of batch norm, and of the hidden ones by depth.
    norms: list[int]
    hidden: list[list[int]]
    variables: list[Variable]
    seeds: list[Variable]

    @property
    def is_random(self) -> bool:
        return any(call.is_random for call in self.calls)

    @functools.cached_property
    def layers(self) -> list[keras.Layer]:
        """Those whose own code runs in it."""
        called = (call.operation for call in self.calls if call.runs_operation)
        return list({id(x): x for y in called for x in graph.layers_in(y)}.values())

    @functools.cached_property
    def unread(self) -> frozenset[int]:
        """The keys of the products whose values no gradient in the segment reads.

        Mostly that is the convolution before the next batch norm, and so most of the
        segment's work. Its gradient needs only its inputs.
        """
        read: set[int] = set()
        for call in reversed(self.calls):
            if not (call.is_sum and read.isdisjoint(call.outputs)):
                read.update(call.inputs)
        return frozenset({x.outputs[0] for x in self.calls if x.is_product} - read)

    @functools.cached_property
    def unknown(self) -> frozenset[int]:
        """The keys of all that a run `for_gradient` may leave without its value."""
        keys = set(self.unread)
        for call in self.calls:
            if not keys.isdisjoint(call.inputs):
                keys.update(call.outputs)
        return frozenset(keys)

    def recorder(self) -> Recorder | None:
        """A new one, unless the segment's Python code must run for each micro-batch."""
        if self.hidden or self.is_random:
            return None
        return recorder_for([x.operation for x in self.calls if x.runs_operation], ())

    def run(
        self, boundary: Boundary, for_gradient: bool = False
    ) -> tuple[Values, Seen]:
        """Returns its tensors, and what its calls of batch norm have got.

        Those that are made `for_gradient` alone may have any values.
        """
        return _run(self.calls, boundary, (), self.unread if for_gradient else ())

    def run_in_order(self, values: Values, for_gradient: bool) -> Values:
        """Returns what it gives. The calls draw in turn; batch norm is the caller's."""
        caller = _Caller(values, self.unread if for_gradient else ())
        hooks = caller.hooks(self.calls)
        return call_with(hooks, self.by_calls, values, caller)

    def by_calls(self, values: Values, run: Callable[[Call, Values], Values]) -> Values:
        """Has `run` make each call. A tensor is freed as soon as no call needs it."""
        values = {key: values[key] for key in self.takes if key in values}
        last_uses = {key: call for call in self.calls for key in call.inputs}
        for call in self.calls:
            values |= run(call, values)
            for key in set(call.inputs).difference(self.gives):
                if last_uses[key] is call:
                    del values[key]
        return {key: values[key] for key in self.gives if key in values}

    def run_up_to(self, boundary: Boundary, norms: Collection[int]) -> Seen:
        """Stops each layer that hides one of these calls, when it gets there."""
        chosen = [x for x in self.calls if not set(x.norms).isdisjoint(norms)]
        _, seen = _run(chosen, boundary, norms)
        return {index: seen[index] for index in norms}

    def next_inputs(self, values: Values) -> Seen:
        """What the calls that it measures will get."""
        bare = (call for call in self.measured if call.is_bare)
        seen: Seen = {x.norms[0]: (values[x.inputs[0]]["value"], None) for x in bare}
        # For the others, Keras must cast the inputs or work out the mask.
        others = [call for call in self.measured if not call.is_bare]
        norms = [call.norms[0] for call in others]
        return seen | (_run(others, Boundary(values, {}), norms)[1] if others else {})


def cut(program: Program, by_size: bool) -> list[Segment]:
    """Cuts at the batch norm calls, and with `by_size` where `sizing` says too.

    The last segment hides no batch norm, and gives the outputs.
    """
    # A layer that hides batch norm has an odd stage, and any other call an even one.
    stages: dict[int, int] = {}
    run_at: dict[int, list[Call]] = {}
    for call in program.calls:
        ready = max((stages.get(key, 0) for key in call.inputs), default=0)
        if call.hides_norms:
            stage = ready + 1 + ready % 2
        else:
            stage = ready + 2 - ready % 2 if call.is_norm else ready + ready % 2
        run_at.setdefault(stage, []).append(call)
        stages.update(dict.fromkeys([*call.outputs, *call.losses], stage))
    run_at.setdefault(0, [])
    run_at.setdefault(max(run_at) + max(run_at) % 2, [])
    parts = [run_at[stage] for stage in sorted(run_at)]
    segments = _segments(program, sizing.split(program, parts) if by_size else parts)
    passed = (key for x in segments for key in x.takes if key in stages)
    if any(program.sizes[key] is None for key in passed):
        raise Unreadable("something other than a dense tensor passes a batch norm")
    return [x for x in segments if x.calls or x.measured or x is segments[-1]]


def cut_in_order(program: Program) -> list[Segment]:
    """By size alone. A call that can't run again has a segment with no other kind."""
    # A step may take a gradient at a result from which another is made, as Grad-CAM
    # does. It would miss a path that lay inside a segment.
    used = {key for call in program.calls for key in call.inputs}
    inner = used.intersection(program.outputs) if len(program.outputs) > 1 else set()
    parts: list[list[Call]] = [[]]
    for before, call in itertools.pairwise([program.calls[0], *program.calls]):
        is_new_kind = runs_once(program, before) != runs_once(program, call)
        if parts[-1] and (is_new_kind or not inner.isdisjoint(before.outputs)):
            parts.append([])
        parts[-1].append(call)
    return _segments(program, sizing.split(program, parts), measures=False)


def runs_once(program: Program, call: Call) -> bool:
    # A chunked head's result is no tensor, and its formula must see the real weights.
    sizes = (program.sizes[key] for key in call.outputs if call.runs_operation)
    # A large layer that couldn't be taken apart has its own inner calls recomputed.
    return bool(call.why_once or call.why_whole or call.is_bag or None in sizes)


def _segments(
    program: Program, parts: list[list[Call]], measures: bool = True
) -> list[Segment]:
    places = {key: i for i, own in enumerate(parts) for x in own for key in x.outputs}
    measured_at: dict[int, list[Call]] = {}
    for call in (x for x in program.calls if x.is_norm and measures):
        ready = max(places.get(key, 0) for key in call.inputs)
        measured_at.setdefault(ready, []).append(call)
    segments: list[Segment] = []
    needed = {*program.outputs, *program.adders}
    for place, own in reversed(list(enumerate(parts))):
        measured = measured_at.get(place, [])
        made = {key for call in own for key in (*call.outputs, *call.losses)}
        used = {key for call in (*own, *measured) for key in call.inputs}
        # The last segment also takes the outputs that earlier ones have made.
        takes, gives = (used if segments else used | needed) - made, needed & made
        needed |= takes
        segments.insert(0, _segment(own, measured, takes, gives))
    return segments


def _segment(
    own: list[Call], measured: list[Call], takes: set[int], gives: set[int]
) -> Segment:
    hiding = [call.norms for call in own if call.hides_norms]
    depth = max(map(len, hiding), default=0)
    return Segment(
        own,
        measured,
        sorted(takes),
        sorted(gives),
        [index for call in own for index in call.norms],
        [[x[level] for x in hiding if level < len(x)] for level in range(depth)],
        _distinct(v for call in own for v in call.variables),
        _distinct(v for call in own for v in call.seeds),
    )


def _distinct(variables: Iterable[Variable]) -> list[Variable]:
    return list({id(v): v for v in variables}.values())


def run_calls(
    chosen: Sequence[Call], values: Values, run: Callable[[Call, Values], Values]
) -> Values:
    """Has `run` make each call, with the same draws in whatever segment or order."""
    values = dict(values)
    is_random = any(call.is_random for call in chosen)
    draws: Any = backend.slices.replayable() if is_random else None
    for call in chosen:
        with draws(call.outputs) if call.is_random else contextlib.nullcontext():
            values |= run(call, values)
    return values


def _run(
    chosen: Sequence[Call],
    boundary: Boundary,
    stops: Collection[int],
    unread: Collection[int] = (),
) -> tuple[Values, Seen]:
    seen: Seen = {}
    numbers: Iterator[int] = iter(())
    caller = _Caller(boundary.values, unread)

    def on_norm(layer: keras.Layer, inputs: Tensor, mask: Any) -> Tensor:
        if (index := next(numbers, None)) is None:
            raise ValueError(messages.irregular_calls(layer))
        seen[index] = inputs, mask
        if index in stops:
            raise StopPass
        window_moments = boundary.moments[index]
        return batch_norm.normalize_as_in_inference(
            layer, inputs, mask, window_moments[1], window_moments[2]
        )

    def run(call: Call, values: Values) -> Values:
        nonlocal numbers
        numbers = iter(call.norms)
        with contextlib.suppress(StopPass):
            made = caller(call, values)
            if next(numbers, None) is not None:
                raise ValueError(messages.irregular_calls(call.operation))
            return made
        return {}

    hooks = [batch_norm.on_training_call(on_norm), *caller.hooks(chosen)]
    return call_with(hooks, run_calls, chosen, boundary.values, run), seen


class _Caller:
    """Makes a segment's calls. What one gives to `add_loss` is among its results.

    Args:
        stored: The keys of the tensors that will be needed again, as they are.
        unread: As in `Segment`.
    """

    def __init__(self, stored: Collection[int], unread: Collection[int]) -> None:
        self._stored, self._unread = set(stored), unread
        self._added: list[Tensor] = []

    def hooks(self, chosen: Sequence[Call]) -> list[Hook]:
        if not any(call.losses or call.is_custom for call in chosen):
            return [calls.no_remat()]
        return [calls.no_remat(), losses.on_add_loss(self._on_add_loss)]

    def _on_add_loss(self, layer: keras.Layer, value: Tensor) -> Tensor:
        self._added.append(ops.convert_to_tensor(value))
        return value

    def __call__(self, call: Call, values: Values) -> Values:
        self._added.clear()
        if call.is_product and call.outputs[0] in self._unread:
            with backend.gradients.without_products():
                return call(values)
        made = call(self._copied(values, call) if call.is_custom else values)
        if len(self._added) != len(call.losses):
            raise ValueError(messages.irregular_calls(call.operation))
        return made | dict(zip(call.losses, map(value_of, self._added), strict=True))

    def _copied(self, values: Values, call: Call) -> Values:
        """The call's inputs, with copies of the stored ones, which it may write to."""
        copies = {key: values[key] for key in call.inputs}
        for key in copies.keys() & self._stored:
            copies[key] = {
                name: x if name == OTHER else backend.slices.snapshot(x, True)
                for name, x in copies[key].items()
            }
        return copies
