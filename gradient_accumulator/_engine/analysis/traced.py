"""Traces Keras code, with its variables as inputs and its writes as outputs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.traces import Node, Spec, Trace, Untraceable
from gradient_accumulator._engine.analysis import reading
from gradient_accumulator._engine.analysis.made_up import resized
from gradient_accumulator._engine.analysis.reading import Reading
from gradient_accumulator._keras import Sandbox, attributes, call_with, random
from gradient_accumulator._keras.variables import current
from gradient_accumulator._kernel import Tensor, Variable

T = TypeVar("T")


class Traced(NamedTuple):
    trace: Trace
    variables: Sequence[Variable]
    # The function's inputs and its results, with a key in the place of each tensor.
    inputs: Any
    results: Any
    # The variables that it writes, each with the key of its new value.
    seeds: list[tuple[Variable, int]]
    state: list[tuple[Variable, int]]

    def evaluate(
        self,
        wanted: Any,
        inputs: Any,
        nodes: Sequence[Node] | None = None,
        others: dict[int, Tensor] | None = None,
        by: Callable[..., list[Tensor]] | None = None,
    ) -> Any:
        """Gives a value for each key in `wanted`, a structure of any form.

        An input that those don't need may be a `Spec`. `others` go with other `nodes`.
        `by(self, keys, readers, nodes)` may take the place of `Trace.evaluate`.
        """
        trace = self.trace
        values = dict(zip(trace.inputs, optree.tree_leaves(inputs), strict=False))
        readers: dict[int, Callable[[], Tensor]] = {
            key: functools.partial(lambda x: x, value)
            for key, value in (values | (others or {})).items()
        }
        for variable, key in zip(self.variables, self.variable_keys, strict=True):
            readers[key] = functools.partial(_value_of, variable)
        keys, structure = optree.tree_flatten(wanted)
        run = functools.partial(by, self) if by else trace.evaluate
        return structure.unflatten(run(keys, readers, nodes))

    @property
    def variable_keys(self) -> list[int]:
        return self.trace.inputs[len(self.trace.inputs) - len(self.variables) :]


def _value_of(variable: Variable) -> Tensor:
    return ops.convert_to_tensor(current(variable))


def specs_of(inputs: Any) -> Any:
    def spec_of(leaf: Any) -> Spec:
        if not (isinstance(leaf, Spec) or backend.slices.is_dense(leaf)):
            raise Untraceable("takes a sparse or ragged tensor")
        return Spec.of(leaf)

    return optree.tree_map(spec_of, inputs)


class Twins(NamedTuple):
    """The traces for two sizes of batch, and those sizes."""

    first: Traced
    second: Traced
    samples: tuple[int, int]

    @classmethod
    def of(
        cls, make: Callable[[Any], Traced], specs: Any, samples: int, most: int = 0
    ) -> "Twins":
        """Takes the specs of the inputs for a batch of `samples`.

        The second is for `most` samples or more, as code may change with the size.
        """

        def starting_at(size: int) -> Twins:
            sizes = size, size * max(2, math.ceil(most / size))
            each = (
                functools.partial(resized, samples=samples, wanted=n) for n in sizes
            )
            first, second = (make(optree.tree_map(resize, specs)) for resize in each)
            return cls(first, second, sizes)

        try:
            return starting_at(4)
        except Untraceable:
            raise
        except Exception:
            # The code may take its samples in groups of three or eight.
            return starting_at(24)

    def read(self, loss: int, others: Any = (), live: Any = ()) -> Reading:
        """As `reading.read`. The weights and the seeds are `live` in any case."""
        first = self.first
        pairs = zip(first.variables, first.variable_keys, strict=True)
        trained = [key for v, key in pairs if v.trainable or random.is_seed(v)]
        return reading.read(
            [first.trace, self.second.trace],
            loss,
            optree.tree_leaves(others),
            batch=optree.tree_leaves(first.inputs),
            live=[*trained, *optree.tree_leaves(live)],
            samples=self.samples,
        )


def holding_nothing(metrics: Sequence[keras.Metric], make: Callable[[], T]) -> T:
    """Returns the trace that `make` makes, unless one of the metrics keeps a tensor."""

    def held() -> list[Tensor]:
        values = (x for metric in metrics for x in attributes.held(metric))
        return list(filter(attributes.is_tensor, values))

    def run() -> T:
        before, result = held(), make()
        if [*map(id, held())] != [*map(id, before)]:
            raise Untraceable("has a metric that keeps its tensors in Python")
        return result

    return attributes.Replay(metrics)(run)


def trace(
    function: Callable[[Any], Any], specs: Any, variables: Sequence[Variable]
) -> Traced:
    """Traces `function(inputs)`, for inputs that are nested as `specs` are."""
    leaves, structure = optree.tree_flatten(specs)
    written: list[Variable] = []
    forms: list[Any] = []

    def refuse_draw(*_: Any, **__: Any) -> None:
        raise Untraceable("draws from Python's or NumPy's generator")

    def flat(tensors: list[Tensor]) -> list[Tensor]:
        inputs = structure.unflatten(tensors[: len(leaves)])
        with Sandbox(zip(variables, tensors[len(leaves) :], strict=True)) as sandbox:
            results = call_with(random.on_python_draw(refuse_draw), function, inputs)
            outputs, form = optree.tree_flatten(results)
            outputs = list(map(ops.convert_to_tensor, outputs))
        written[:], forms[:] = (variable for variable, _ in sandbox.writes), [form]
        return [*outputs, *(value for _, value in sandbox.writes)]

    made = backend.trace(flat, [*leaves, *(Spec.of(current(v)) for v in variables)])
    count = forms[0].num_leaves
    writes = list(zip(written, made.outputs[count:], strict=True))
    return Traced(
        made,
        variables,
        structure.unflatten(made.inputs[: len(leaves)]),
        forms[0].unflatten(made.outputs[:count]),
        seeds=[pair for pair in writes if random.is_seed(pair[0])],
        state=[pair for pair in writes if not random.is_seed(pair[0])],
    )
