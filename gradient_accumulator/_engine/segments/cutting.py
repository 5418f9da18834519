"""Cuts a forward pass into segments, between which the whole window must wait.

A segment begins with batch norm calls whose moments are known, and runs as far as it
can: up to the inputs of the next ones, which it measures. A layer that hides batch
norm has a segment to itself, so that the sweeps which it needs repeat nothing else.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Recorder
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis.recordable import recorder_for
from gradient_accumulator._engine.segments.program import Call, Program, Unreadable
from gradient_accumulator._engine.segments.values import (
    OTHER,
    Boundary,
    Values,
    value_of,
)
from gradient_accumulator._engine.step.forward_pass import StopPass
from gradient_accumulator._keras import batch_norm, call_with, calls, losses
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


def cut(program: Program) -> list[Segment]:
    """The last segment hides no batch norm, and gives the network's outputs."""
    # A layer that hides batch norm has an odd stage, and any other call an even one.
    stages: dict[int, int] = {}
    run_at: dict[int, list[Call]] = {}
    measured_at: dict[int, list[Call]] = {}
    for call in program.calls:
        ready = max((stages.get(key, 0) for key in call.inputs), default=0)
        if call.hides_norms:
            stage = ready + 1 + ready % 2
        elif call.is_norm:
            stage = ready + 2 - ready % 2
            measured_at.setdefault(ready, []).append(call)
        else:
            stage = ready + ready % 2
        run_at.setdefault(stage, []).append(call)
        stages.update(dict.fromkeys([*call.outputs, *call.losses], stage))
    run_at.setdefault(max(run_at) + max(run_at) % 2, [])
    segments: list[Segment] = []
    needed = {*program.outputs, *program.adders}
    for stage in sorted(run_at, reverse=True):
        own, measured = run_at[stage], measured_at.get(stage, [])
        made = {key for call in own for key in (*call.outputs, *call.losses)}
        used = {key for call in (*own, *measured) for key in call.inputs}
        # The last segment also takes the outputs that earlier ones have made.
        takes, gives = (used if segments else used | needed) - made, needed & made
        if any(program.sizes[key] is None for key in takes if key in stages):
            raise Unreadable("something other than a dense tensor passes a batch norm")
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
    added: list[Tensor] = []
    numbers: Iterator[int] = iter(())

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

    def on_add_loss(layer: keras.Layer, value: Tensor) -> Tensor:
        added.append(ops.convert_to_tensor(value))
        return value

    def run(call: Call, values: Values) -> Values:
        nonlocal numbers
        numbers = iter(call.norms)
        added.clear()
        if call.is_product and call.outputs[0] in unread:
            with backend.gradients.without_products():
                return call(values)
        with contextlib.suppress(StopPass):
            made = call(_copied(values, call, boundary) if call.is_custom else values)
            if next(numbers, None) is not None or len(added) != len(call.losses):
                raise ValueError(messages.irregular_calls(call.operation))
            return made | dict(zip(call.losses, map(value_of, added), strict=True))
        return {}

    hooks = [batch_norm.on_training_call(on_norm), calls.no_remat()]
    if any(call.losses or call.is_custom for call in chosen):
        hooks.append(losses.on_add_loss(on_add_loss))
    return call_with(hooks, run_calls, chosen, boundary.values, run), seen


def _copied(values: Values, call: Call, boundary: Boundary) -> Values:
    """The call's inputs, with copies of the stored ones if it could write to those."""
    copies = {key: values[key] for key in call.inputs}
    for key in copies.keys() & boundary.values.keys():
        copies[key] = {
            name: x if name == OTHER else backend.slices.snapshot(x, True)
            for name, x in copies[key].items()
        }
    return copies
