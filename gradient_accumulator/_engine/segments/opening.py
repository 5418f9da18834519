"""Takes apart a layer's own code, into steps that can run apart.

That is done for a layer that calls batch norm, and under `remat` for a large one.

The steps are its inner calls, and the glue that works out each argument of those and
each of its results. Glue starts from the nearest tensors that earlier steps have made,
so a residual sum needs the block before it, and no more. Its operations come from a
trace, so they hold for one shape of the inputs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from gradient_accumulator._backends.slices import Pause
from gradient_accumulator._backends.traces import Node, Trace, Untraceable, needed_for
from gradient_accumulator._engine.analysis.pieces import Template
from gradient_accumulator._engine.segments.inner_calls import Form, InnerCall, LayerCode
from gradient_accumulator._engine.segments.program import Call
from gradient_accumulator._engine.segments.values import Value, value_of
from gradient_accumulator._engine.step.packing import Packed
from gradient_accumulator._keras import batch_norm
from gradient_accumulator._keras.calls import Surroundings
from gradient_accumulator._keras.variables import current
from gradient_accumulator._kernel import Tensor, Variable

# A `Value` in a trace: the key of each of its parts.
Parts = tuple[tuple[str, int], ...]


class Step(NamedTuple):
    """Its `inputs` and `outputs` are names, which count the layer's tensors from 0."""

    # That of an `InnerCall`, or "glue".
    kind: str
    operation: keras.Layer
    # An inner call's takes tensors and returns a list of those. Glue's has `Value`s.
    run: Callable[[list[Any]], list[Any]]
    inputs: list[int]
    outputs: list[int]
    surroundings: Surroundings = Surroundings(None, None)
    # What else is known of glue.
    glue: Call | None = None
    pause: Pause | None = None


class Opened:
    """Takes the arguments of `LayerCode`, and raises `Untraceable` as that does.

    Attributes:
        steps: In an order in which they can run.
        outputs: The names of the leaves of the layer's result.
    """

    def __init__(
        self,
        layer: keras.Layer,
        run: Callable[[list[Any]], Any],
        tensors: list[Any],
        on_norm: batch_norm.NormHandler,
    ) -> None:
        self._layer, self._code = layer, LayerCode(layer, run, tensors, on_norm)
        wiring = _Wiring(layer, self._code)
        self.steps, self.outputs = wiring.steps, wiring.outputs
        self.pack = functools.partial(tree.pack_sequence_as, wiring.structure)
        self._code.end.pass_on()

    def enter(self, inputs: list[Any]) -> list[Value]:
        """The values of the first names, given the layer's inputs."""
        template, tensors = Template.of(inputs)
        return [
            {name: tensors[place] for name, place in parts}
            for parts in _parts(template, range(len(tensors)))
        ]

    def run_step(self, index: int, arguments: list[Any]) -> list[Any]:
        return self.steps[index].run(arguments)

    def refresh(self) -> bool:
        """Traces the glue again, as eager code may have changed since.

        Returns False if the new steps don't fit in the places of the old.
        """
        try:
            new = _Wiring(self._layer, self._code)
        except Untraceable:
            return False
        fits = [*map(_outline, new.steps)] == [*map(_outline, self.steps)]
        self.steps = new.steps
        return fits and new.outputs == self.outputs


def _outline(step: Step) -> Any:
    glue = step.glue or Call(None, step.run, [], [])
    kind = step.kind, glue.is_random, glue.is_sum, step.pause is None
    return kind, step.inputs, step.outputs, [*map(id, glue.variables)]


class _Wiring:
    """The steps of a new trace of the layer's glue."""

    def __init__(self, layer: keras.Layer, code: LayerCode) -> None:
        trace, calls, results = code.trace()
        self._layer, self._trace, self.structure = layer, trace, results[0].structure
        self.steps: list[Step] = []
        self._count = 0
        self._names: dict[Parts, int] = {}
        # For each key that has a name, that name and which part of it the key is.
        self._holders: dict[int, tuple[int, str]] = {}
        sources, targets = iter(trace.inputs), iter(trace.outputs)
        places = trace.inputs[len(trace.inputs) - len(code.variables) :]
        self._variables = dict(zip(places, code.variables, strict=True))

        def next_of(form: Form, keys: Any) -> list[Parts]:
            return _parts(form.template, [next(keys) for _ in form.specs])

        for parts in next_of(code.inputs, sources):
            self._name(parts)
        for call in calls:
            inputs = list(map(self._needed, next_of(call.arguments, targets)))
            outputs = list(map(self._name, next_of(call.results, sources)))
            run = functools.partial(_call, call)
            step = Step(call.kind, call.operation, run, inputs, outputs)
            self.steps.append(
                step._replace(surroundings=call.surroundings, pause=call.pause)
            )
        tensors = map(self._needed, next_of(results, targets))
        self.outputs = [
            next(tensors) if isinstance(leaf, Packed) else self._constant(leaf)
            for leaf in results.template.leaves
        ]

    def _name(self, parts: Parts) -> int:
        name, self._count = self._count, self._count + 1
        self._names.setdefault(parts, name)
        for part, key in parts:
            self._holders.setdefault(key, (name, part))
        return name

    def _needed(self, parts: Parts) -> int:
        """The name of a tensor, for which it adds glue unless it is there already."""
        if parts not in self._names:
            keys = [key for _, key in parts]
            # Any other operation may run again in other glue, but a draw must not.
            for node in filter(self._draws, self._nodes(keys)):
                self._add_glue([(("value", key),) for key in node.results])
        if parts not in self._names:
            self._add_glue([parts])
        return self._names[parts]

    def _constant(self, leaf: Any) -> int:
        name = self._name(())
        glue = Call(self._layer, lambda _: [value_of(leaf)], [], [])
        self.steps.append(Step("glue", self._layer, glue.run, [], [name], glue=glue))
        return name

    def _draws(self, node: Node) -> bool:
        if node.kind == "random":
            raise Untraceable("draws from outside `keras.random`")
        return not self._trace.live.isdisjoint(node.results)

    def _nodes(self, keys: list[int]) -> list[Node]:
        """The operations between these keys and the nearest that have names."""
        return needed_for(keys, self._trace.nodes, self._holders)

    def _add_glue(self, wanted: list[Parts]) -> None:
        trace, keys = self._trace, [key for parts in wanted for _, key in parts]
        nodes = self._nodes(keys)
        used = sorted({*keys, *(key for node in nodes for key in node.operands)})
        held = {key: self._holders[key] for key in used if key in self._holders}
        inputs = sorted({name for name, _ in held.values()})
        places = {key: (inputs.index(name), part) for key, (name, part) in held.items()}
        variables = {key: self._variables[key] for key in self._variables.keys() & used}
        inside = {key for node in nodes for key in node.results} - set(keys)
        specs = (trace.specs[key] for key in inside)
        sizes = [(x.shape, np.dtype(x.dtype).itemsize) for x in specs if x.is_float]
        run = functools.partial(_glue, trace, nodes, wanted, places, variables)
        glue = Call(
            self._layer,
            run,
            [],
            [],
            variables=[variables[key] for key in sorted(variables)],
            is_random=any(map(self._draws, nodes)),
            is_sum=all(node.name.lower() in ("add", "addv2") for node in nodes),
            scratch=sum(math.prod(x or 1 for x in shape) * n for shape, n in sizes),
        )
        outputs = list(map(self._name, wanted))
        self.steps.append(Step("glue", self._layer, run, inputs, outputs, glue=glue))


def _parts(template: Template, keys: Sequence[int]) -> list[Parts]:
    """Those of each of the template's tensors, given a key for each position."""
    tensors = (leaf._asdict() for leaf in template.leaves if isinstance(leaf, Packed))
    return [
        tuple((name, keys[i]) for name, i in tensor.items() if i is not None)
        for tensor in tensors
    ]


def _call(call: InnerCall, tensors: list[Tensor]) -> list[Tensor]:
    template, remaining = call.arguments.template, iter(tensors)
    leaves = [next(remaining) if isinstance(x, Packed) else x for x in template.leaves]
    results = call.function(tree.pack_sequence_as(template.structure, leaves))
    pairs = zip(tree.flatten(results), call.results.template.leaves, strict=True)
    return [result for result, like in pairs if isinstance(like, Packed)]


def _glue(
    trace: Trace,
    nodes: list[Node],
    wanted: list[Parts],
    places: dict[int, tuple[int, str]],
    variables: dict[int, Variable],
    values: list[Value],
) -> list[Value]:
    sources: dict[int, Callable[[], Tensor]] = {
        key: functools.partial(current, variable) for key, variable in variables.items()
    }
    for key, (index, part) in places.items():
        sources[key] = functools.partial(values[index].__getitem__, part)
    keys = [key for parts in wanted for _, key in parts]
    tensors = map(ops.convert_to_tensor, trace.evaluate(keys, sources, nodes))
    return [{name: next(tensors) for name, _ in parts} for parts in wanted]
