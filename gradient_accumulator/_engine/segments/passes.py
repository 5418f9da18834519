"""The compiled functions that take one micro-batch through one segment.

The loss depends on a batch norm call's inputs `z` directly, and through the window's
mean and variance. Once the gradients for those two are known, the second way adds
`offset + slope * (z - mean)` to the gradient for `z`: the call's *correction*.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Compiled, Function, Grads, Recorder
from gradient_accumulator._engine.segments.cutting import Seen, Segment
from gradient_accumulator._engine.segments.program import Program
from gradient_accumulator._engine.segments.values import (
    Boundary,
    Values,
    added,
    restored,
    value_of,
)
from gradient_accumulator._engine.segments.window_moments import Pooling
from gradient_accumulator._engine.update.sums import Sums
from gradient_accumulator._keras.variables import Sandbox, assign, current, read
from gradient_accumulator._kernel import Tensor, Variable


class Task(NamedTuple):
    """One micro-batch at one segment."""

    values: Values
    # The seeds to start from. None starts from the present ones, and advances them.
    seeds: list[Tensor] | None
    # All the micro-batches of a sweep share it.
    recorder: Recorder | None
    # For the backward pass: what each later segment has found for its outputs, and
    # the weight with which the micro-batch's gradients count. Zero's inverse is zero.
    gradients: Sequence[Values] = ()
    weight: Tensor | None = None
    inverse_weight: Tensor | None = None


class Shared(NamedTuple):
    """What is the same for all the micro-batches."""

    moments: dict[int, Tensor]
    # Values for the segment's variables, unless it is to read their own.
    weights: list[Tensor] | None
    # The offset, the slope and the mean, stacked.
    corrections: dict[int, Tensor]


class ForwardResult(NamedTuple):
    values: Values
    # For each call that it has measured: the size, the mean and the variance, stacked.
    moments: dict[int, Tensor]
    seeds_before: list[Tensor]
    seeds_after: list[Tensor]


class BackwardResult(NamedTuple):
    gradient: Boundary
    # By each variable's position in the segment: its gradient, or None if
    # that has been added to the sums. One that got none is left out.
    by_variable: dict[int, Tensor | None]


class Target(NamedTuple):
    """The sums that a backward pass adds to, and each variable's place, by its id."""

    sums: Sums
    positions: dict[int, int]


class Passes:
    """Compiles each function when it is first needed.

    Args:
        program: The forward pass.
        like: Says how to compile, and on which replicas to run.
        target: Takes the weights' gradients. Without it they are returned.
    """

    def __init__(self, program: Program, like: Function, target: Target | None) -> None:
        self._program, self._target = program, target
        self._like = like._replace(executables={})
        # Only a summed step's outputs go on to a loss in the same compiled function.
        normed = {call.inputs[0] for call in program.calls if call.is_norm}
        self._for_loss = {*program.outputs} - normed if target else set()
        self.replicas = like.replicas
        self._compiled: dict[Any, Compiled] = {}
        self.pooling = Pooling(self._like)

    def forward(self, segment: Segment) -> Compiled:
        return self._compile(self._forward, segment)

    def hidden_moments(self, segment: Segment, depth: int) -> Compiled:
        return self._compile(self._hidden_moments, segment, depth)

    def backward(self, segment: Segment, wanted: Collection[int] | None) -> Compiled:
        """Differentiates for the moments. Given keys, for those and the weights too."""
        sums: list[Variable] = []
        if self._target and wanted is not None:
            places = (self._target.positions[id(v)] for v in self.trained(segment))
            sums = self._target.sums.variables_at(places)
        keys = None if wanted is None else frozenset(wanted)
        return self._compile(self._backward, segment, keys, sums=sums)

    def trained(self, *segments: Segment) -> list[Variable]:
        """A model trains only the variables that it lists, whatever it reads."""
        variables = {id(v): v for x in segments for v in x.variables}.values()
        if self._target is None:
            return [v for v in variables if v.trainable and _kernel.is_float(v)]
        return [v for v in variables if id(v) in self._target.positions]

    def _compile(
        self, method: Callable[..., Any], segment: Segment, *fixed: Any, sums: Any = ()
    ) -> Compiled:
        key = method.__name__, segment, fixed
        if key not in self._compiled:
            call = functools.partial(method, segment, *fixed)
            state = segment.variables if self._target else []
            function = self._like._replace(call=call, state=state, donated=sums)
            self._compiled[key] = backend.compiling.compile(function)
        return self._compiled[key]

    def _forward(self, segment: Segment, task: Task, shared: Shared) -> ForwardResult:
        with _sandbox(segment, task, shared):
            before = list(map(read, segment.seeds))
            values, _ = _run(segment, task, Boundary(task.values, shared.moments))
            after = list(map(current, segment.seeds))
            moments = self._moments(segment.next_inputs(values))
        if task.seeds is None:
            assign(segment.seeds, after)
        return ForwardResult(self._outputs(segment, values), moments, before, after)

    def _outputs(self, segment: Segment, values: Values) -> Values:
        outputs = {key: values[key] for key in segment.gives}
        for key in outputs.keys() & self._for_loss:
            outputs[key] = value_of(restored(outputs[key]), for_loss=True)
        return outputs

    def _hidden_moments(
        self, segment: Segment, depth: int, task: Task, shared: Shared
    ) -> ForwardResult:
        boundary = Boundary(task.values, shared.moments)
        with _sandbox(segment, task, shared):
            seen = segment.run_up_to(boundary, segment.hidden[depth])
        return ForwardResult({}, self._moments(seen), [], [])

    def _moments(self, seen: Seen) -> dict[int, Tensor]:
        norms = self._program.norms
        return {
            index: ops.stack(_kernel.moments(inputs, norms[index].axis, mask))
            for index, (inputs, mask) in seen.items()
        }

    def _backward(
        self, segment: Segment, wanted: Any, task: Task, shared: Shared
    ) -> BackwardResult:
        upstream = added([*task.gradients, *self._corrected(segment, task, shared)])
        places = [(key, name) for key, parts in upstream.items() for name in parts]
        hidden = [
            i for level in segment.hidden for i in level if i in shared.corrections
        ]
        inputs = {key: task.values[key] for key in segment.takes}
        boundary = Boundary({k: inputs[k] for k in wanted or ()}, shared.moments)
        floats = boundary.floats()
        trained = [] if wanted is None else self.trained(segment)

        def function(sources: Grads) -> Grads:
            start = boundary.with_floats(sources[: len(floats)])
            with Sandbox(zip(trained, sources[len(floats) :], strict=True)):
                start = start._replace(values=inputs | start.values)
                values, seen = _run(segment, task, start, for_gradient=True)
            values |= self._outputs(segment, values)
            terms = (self._term(i, *seen[i], task, shared) for i in hidden)
            return [*(values[key][name] for key, name in places), *terms]

        gradients = [upstream[key][name] for key, name in places]
        gradients += [ops.ones((), shared.corrections[i].dtype) for i in hidden]
        with _sandbox(segment, task, shared):
            sources = [*floats, *map(current, trained)]
            source_gradients = backend.slices.vjp(
                function, sources, [True] * len(sources), gradients
            )
        dense = [
            g if g is None else backend.gradients.dense(g)
            for g in source_gradients[: len(floats)]
        ]
        pairs = zip(trained, source_gradients[len(floats) :], strict=True)
        by_id = {id(v): g for v, g in pairs if g is not None}
        return BackwardResult(
            boundary.only(dense), self._delivered(segment, by_id, task)
        )

    def _delivered(
        self, segment: Segment, by_id: dict[int, Tensor], task: Task
    ) -> dict[int, Tensor | None]:
        ids = dict(enumerate(map(id, segment.variables)))
        by_place = {place: by_id[key] for place, key in ids.items() if key in by_id}
        if self._target is None:
            return {i: backend.gradients.dense(g) for i, g in by_place.items()}
        sums, positions = self._target
        hooked, variables = backend.slices.through_hooks, segment.variables
        pairs = [
            (positions[ids[i]], hooked(variables[i], g)) for i, g in by_place.items()
        ]
        # Only with several replicas can a micro-batch have no samples, and weight zero.
        sums.add(pairs, task.weight, self.replicas.total > 1, counts=0)
        return dict.fromkeys(by_place)

    def _corrected(self, segment: Segment, task: Task, shared: Shared) -> list[Values]:
        """The corrections of the next batch norm calls, from their stored inputs.

        So those inputs needn't be computed again. A compiler then drops the operation
        that made them, which is mostly the segment's one convolution.
        """
        seen = segment.next_inputs(task.values)
        return [
            {call.inputs[0]: {"value": self._correction(i, *seen[i], task, shared)}}
            for call in segment.measured
            if (i := call.norms[0]) in shared.corrections
        ]

    def _term(
        self, index: int, inputs: Tensor, mask: Any, task: Task, shared: Shared
    ) -> Tensor:
        """A scalar whose gradient for a hidden call's inputs is their correction."""
        fixed = self._correction(index, ops.stop_gradient(inputs), mask, task, shared)
        return ops.sum(fixed * ops.cast(inputs, fixed.dtype))

    def _correction(
        self, index: int, inputs: Tensor, mask: Any, task: Task, shared: Shared
    ) -> Tensor:
        rows, rank = shared.corrections[index], len(inputs.shape)
        if after := rank - 1 - self._program.norms[index].axis % rank:
            rows = ops.reshape(rows, [3, -1, *[1] * after])
        # The micro-batch's gradients are yet to be multiplied by its weight.
        scaled = rows * ops.cast(task.inverse_weight, rows.dtype)
        correction = (ops.cast(inputs, rows.dtype) - rows[2]) * scaled[1] + scaled[0]
        if mask is None:
            return correction
        is_kept = ops.expand_dims(ops.cast(mask, "bool"), -1)
        return ops.where(is_kept, correction, ops.zeros_like(correction))


def _run(
    segment: Segment, task: Task, boundary: Boundary, for_gradient: bool = False
) -> tuple[Values, Seen]:
    """`Segment.run`, but with a recorder it returns only what others will read."""
    if task.recorder is None:
        return segment.run(boundary, for_gradient)

    def run(arguments: tuple[Boundary, list[Tensor]]) -> Values:
        with Sandbox(zip(segment.variables, arguments[1], strict=True)):
            values, _ = segment.run(arguments[0], for_gradient)
        measured = (key for call in segment.measured for key in call.inputs)
        return {key: values[key] for key in (*segment.gives, *measured)}

    return task.recorder(run, (boundary, list(map(current, segment.variables)))), {}


def _sandbox(segment: Segment, task: Task, shared: Shared) -> Sandbox:
    weights = zip(segment.variables, shared.weights or (), strict=False)
    return Sandbox([*weights, *zip(segment.seeds, task.seeds or (), strict=False)])
