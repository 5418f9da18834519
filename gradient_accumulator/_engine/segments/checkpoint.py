"""Runs one segment and keeps only its inputs. Its gradient runs it again.

To the framework, the segment is one operation with a custom gradient. So it may stand
anywhere: in compiled code, in a slice, or under a gradient that is differentiated too.

The segment is made a pure function of its inputs and its variables. Whatever else it
does is a result like any other, and takes effect once, after the first run: its calls
of `add_loss`, the moments of its batch norm, and its writes to seeds and other state.
"""

import contextvars
from typing import Any

import keras

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.slices import Tensors, placed, present
from gradient_accumulator._engine.analysis.probe_runs import is_small_state
from gradient_accumulator._engine.segments.cutting import Segment
from gradient_accumulator._engine.segments.program import Program
from gradient_accumulator._engine.segments.second_pass import SecondPassCheck
from gradient_accumulator._engine.segments.values import (
    Values,
    restored,
    value_of,
)
from gradient_accumulator._engine.step.protocol import Norms
from gradient_accumulator._keras import (
    Hook,
    attributes,
    batch_norm,
    call_with,
    calls,
    losses,
    patching,
)
from gradient_accumulator._keras.variables import WatchedSandbox, assign, current
from gradient_accumulator._kernel import Moments, Tensor, Variable, is_float


class Checkpoint:
    """One run of a segment, for these `values` of what it takes.

    Without `norms`, batch norm does whatever it does around this run.
    """

    def __init__(
        self, program: Program, segment: Segment, values: Values, norms: Norms | None
    ) -> None:
        self._program, self._segment, self._norms = program, segment, norms
        # The last segment also takes the network's other results, and leaves them be.
        used = {key for call in segment.calls for key in call.inputs}
        self._takes = [key for key in segment.takes if key in used]
        self._places = [(key, name) for key in self._takes for name in values[key]]
        self._known = norms.known(len(segment.norms)) if norms else {}
        self._variables = list(segment.variables)
        self._inputs = [
            *(values[key][name] for key, name in self._places),
            *(x for moments in self._known.values() for x in moments),
            *map(self._snapshot, self._variables),
        ]
        # The second run may come later and in another thread, but must be the same.
        self._hooks = call_with(_without_pass(norms), patching.in_place)
        self._as_at_first = backend.slices.as_now()
        self._normalize: Any = norms.normalize if norms else None
        layers = segment.layers
        self._replay = attributes.Replay(layers)
        is_narrow = any("16" in str(layer.compute_dtype) for layer in layers)
        self._check = SecondPassCheck(segment.calls[-1].operation.name, is_narrow)
        self._is_checked = any(x.is_custom for x in segment.calls)
        # What the first run's results are, in their order, and which are floats.
        self._floats: tuple[list[int], int] = [], 0
        self._made: list[tuple[int, str]] = []
        self._normed: list[keras.Layer] = []
        self._written: list[Variable] = []
        self._may_need: list[bool] = []

    def _snapshot(self, variable: Variable) -> Tensor:
        is_written = any(variable is seed for seed in self._segment.seeds)
        may_change = is_written or is_small_state(variable)
        return backend.slices.snapshot(current(variable), may_change)

    def run(self, token: Tensor) -> tuple[Values, Tensor]:
        """Returns what the segment gives, and a token for the next one.

        The tokens and their gradients have compiled segments run one at a time.
        """
        constants = list(map(backend.gradients.detached, self._inputs))
        earlier = [token, *constants[: len(self._places)]]
        constants = backend.ordering.after(earlier, constants, self._held(constants))
        results = self._function(constants, is_first=True)
        results = list(map(backend.gradients.detached, results))
        positions = [i for i, x in enumerate(results) if is_float(x)]
        inputs, floats = [*self._inputs, token], [results[i] for i in positions]
        # The gradient mustn't hold on to the results, which will hold on to it.
        self._inputs, self._floats = [], (positions, len(results))
        self._may_need = self._needs(inputs)
        number = backend.ordering.link(floats)
        floats.append(backend.gradients.detached(token) if number is None else number)
        *floats, token = backend.slices.with_gradient(floats, inputs, self._backward)
        for position, result in zip(positions, floats, strict=True):
            results[position] = result
        norms, self._norms = self._norms, None
        return self._take_effect(results, norms), token

    def _needs(self, inputs: Tensors) -> list[bool]:
        """Whether each may need a gradient, which a graph can't know before its end."""
        first = len(inputs) - 1 - len(self._variables)
        frozen = {i for i, v in enumerate(self._variables, first) if not v.trainable}
        return [
            backend.slices.is_recorded(x)
            or (backend.slices.is_symbolic(x) and i not in frozen)
            for i, x in enumerate(inputs)
        ]

    def _held(self, inputs: Tensors) -> set[int]:
        """The positions of the inputs that must wait for the work before the segment.

        From a seed or a bias alone, a compiler may make a tensor as large as any in the
        segment, and would do so for all segments at the start. To hold back a weight's
        matrix would copy it.
        """
        first = len(inputs) - len(self._variables)
        return {i for i, x in present(inputs) if i < first or len(x.shape) < 2}

    def _function(self, inputs: Tensors, is_first: bool = False) -> list[Tensor]:
        remaining, segment = iter(inputs), self._segment
        values: Values = {key: {} for key in self._takes}
        for key, name in self._places:
            values[key][name] = next(remaining)
        known = {index: (next(remaining), next(remaining)) for index in self._known}
        normed: list[tuple[keras.Layer, Moments]] = []

        def on_norm(layer: keras.Layer, inputs: Tensor, mask: Any) -> Tensor:
            window = known.get(len(normed))
            outputs, own = self._normalize(layer, inputs, mask, window)
            normed.append((layer, own))
            return outputs

        hooks = [batch_norm.on_training_call(on_norm)] if self._normalize else []
        pairs = zip(self._variables, remaining, strict=True)
        with WatchedSandbox(pairs, backend.slices.as_written) as sandbox:
            made = call_with(hooks, segment.run_in_order, values, not is_first)
        for key in made.keys() & self._program.outputs:
            made[key] = value_of(restored(made[key]), for_loss=True)
        if is_first:
            self._note(made, [layer for layer, _ in normed], sandbox)
        outputs = [made[key][name] for key, name in self._made]
        # In a graph, the check would keep work alive that the gradient doesn't need.
        if self._is_checked and not any(map(backend.slices.is_symbolic, outputs)):
            unread = segment.unknown
            keyed = zip(self._made, outputs, strict=True)
            self._check.see([x for (key, _), x in keyed if key not in unread], is_first)
        moments = (x for _, own in normed for x in own)
        return [*outputs, *moments, *(value for _, value in sandbox.writes)]

    def _note(
        self, made: Values, normed: list[keras.Layer], sandbox: WatchedSandbox
    ) -> None:
        self._made = [(key, name) for key in made for name in made[key]]
        self._normed, self._written = normed, [v for v, _ in sandbox.writes]
        # Eager code may use a variable that it didn't when it was read.
        listed = set(map(id, self._variables))
        others = [v for key, v in sandbox.reads.items() if key not in listed]
        self._variables += others
        self._inputs += [backend.slices.snapshot(current(v), True) for v in others]

    def _take_effect(self, results: list[Tensor], norms: Any) -> Values:
        remaining = iter(results)
        made: Values = {key: {} for key in self._segment.gives}
        for key, name in self._made:
            made[key][name] = next(remaining)
        for layer in self._normed:
            norms.note(layer, Moments(*(next(remaining) for _ in Moments._fields)))
        assign(self._written, remaining)
        for key in (key for call in self._segment.calls for key in call.losses):
            keras.Layer.add_loss(self._program.adders[key], restored(made[key]))
        return made

    def _backward(
        self, gradients: Tensors, wanted: list[bool], inputs: Tensors
    ) -> Tensors:
        wanted = list(map(all, zip(wanted, self._may_need, strict=True)))
        first = len(inputs) - 1 - len(self._variables)
        upstream = placed(gradients[:-1], *self._floats)

        def pull() -> Tensors:
            own, flags = inputs[:-1], wanted[:-1]
            with self._as_at_first():
                return backend.ordering.vjp_after(
                    self._function, own, flags, upstream, gradients, self._held(own)
                )

        pulled: Tensors = [None] * (len(inputs) - 1)
        if present(upstream) and any(wanted[:-1]):
            run = contextvars.Context().run
            pulled = self._replay(lambda: run(call_with, self._hooks, pull))
        return [*pulled, backend.ordering.link([*gradients, *pulled[first:]])]


def _without_pass(norms: Norms | None) -> list[Hook]:
    """Take the place of the hooks that hold the tensors of the pass around a segment.

    Those tensors hold the segment's gradient in turn, and torch frees no such cycle.
    """
    hooks = [losses.on_term(_second), losses.on_add_loss(_second), calls.no_remat()]
    return hooks + ([batch_norm.on_training_call(_second)] if norms else [])


def _second(_: Any, value: Tensor, *__: Any) -> Tensor:
    return value
