"""Evaluates a trace that reads a head, a chunk of positions at a time."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import optree
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._backends.traces import Node
from gradient_accumulator._engine.analysis.queries import reached_from
from gradient_accumulator._engine.analysis.traced import Traced
from gradient_accumulator._engine.deferred.formula import Slot, compute, formulas_in
from gradient_accumulator._engine.head.flow import Flow, Group, size_of
from gradient_accumulator._engine.head.sizes import chunk_size
from gradient_accumulator._engine.head.tracing import is_read
from gradient_accumulator._engine.step.forward_pass import WindowContext
from gradient_accumulator._engine.step.prediction import Prediction
from gradient_accumulator._engine.summing.objectives import Objective
from gradient_accumulator._engine.summing.plan import MicroBatch
from gradient_accumulator._kernel import Tensor, Variable, is_float

Values = dict[int, Tensor]


class Learning(NamedTuple):
    """The gradient that the caller is taking: that of a scalar times a factor."""

    # The scalar's key.
    scalar: int
    factor: Tensor
    variables: Sequence[Variable]
    # Takes the gradients of the head's weights chunk by chunk, each with its position
    # among the variables. Without it they are added up, and left to the caller.
    add: Callable[[Iterable[tuple[int, Tensor | None]]], None] | None = None

    @classmethod
    def of(
        cls,
        objective: Objective,
        batch: MicroBatch,
        context: WindowContext,
        scalar: int,
        weight: Tensor,
    ) -> "Learning | None":
        """That of `Objective.shared_scalar`, for a micro-batch of this weight."""
        if not objective.variables:
            return None
        factor = objective.scaled(ops.ones((), objective.dtype))
        factor *= objective.share(batch.data, context)
        add = batch.add and functools.partial(batch.add, weight=weight)
        # The noise scale needs the norm of the micro-batch's whole gradient.
        add = None if objective.step.measures_noise else add
        return cls(scalar, factor, objective.variables, add)


def evaluate(
    made: Traced,
    wanted: Any,
    inputs: Any,
    nodes: Sequence[Node] | None = None,
    others: Values | None = None,
    learning: Learning | None = None,
    by: Callable[..., list[Tensor]] | None = None,
) -> tuple[Any, Tensor]:
    """As `Traced.evaluate`. No gradient flows through a read to what is wanted.

    Instead, it also returns a scalar that has the gradient which `learning` describes
    for the reads' operands. The value of that is of no use.
    """
    keys, structure = optree.tree_flatten(wanted)
    nodes = made.trace.nodes if nodes is None else nodes
    flow = Flow(made.trace, nodes, keys)
    outlined = [x._replace(run=_placeholder) if is_read(x) else x for x in nodes]
    needed = flow.needed() | (set(keys) - flow.reached)
    known = made.evaluate({key: key for key in needed}, inputs, outlined, others, by)
    reads, pushed = dict[int, Tensor](), list[tuple[Tensor, Tensor]]()
    if flow.groups:
        with backend.gradients.apart(learning.variables if learning else ()):
            loops = _Loops(made, flow, nodes, known, learning)
            reads, gradients = loops.run(keys)
        pushed = [
            (g, known[x] if isinstance(x, int) else x.value) for g, x in gradients
        ]
    values = _after_reads(made, flow, keys, known | reads)
    dtype = ops.dtype(learning.factor) if learning else "float32"
    by_operand, operands = [g for g, _ in pushed], [x for _, x in pushed]
    scalar = backend.gradients.push_back(by_operand, operands, dtype) if pushed else 0.0
    return structure.unflatten(values), scalar


def _placeholder(first: Tensor, *_: Any) -> list[Tensor]:
    return [first]


def _after_reads(made: Traced, flow: Flow, keys: list[int], known: Values) -> list[Any]:
    readers: Any = {k: functools.partial(known.get, k) for k in known}
    return made.trace.evaluate(keys, readers, flow.nodes)


class _Loops:
    """Those of one micro-batch."""

    def __init__(
        self,
        made: Traced,
        flow: Flow,
        nodes: Sequence[Node],
        known: Values,
        learning: Learning | None,
    ) -> None:
        self._made, self._flow, self._nodes = made, flow, nodes
        self._learning = learning
        detached = backend.gradients.detached
        self._known = {
            key: detached(x) if ops.is_tensor(x) and is_float(x) else x
            for key, x in known.items()
        }

    def run(self, wanted: list[int]) -> tuple[Values, list[tuple[Tensor, Any]]]:
        """The reads, and each gradient with its operand's key or with its variable."""
        flow, known, learning = self._flow, self._known, self._learning
        scalars = [learning.scalar] if learning else []
        in_loss, trace = flow.exits(scalars), self._made.trace
        # The route totals hides what its own nodes do, so the trace's own are judged.
        own = Flow(trace, trace.nodes, scalars)
        is_separable, later = all(map(own.is_separable, scalars)), []
        used = {*scalars, *(x for node in own.nodes for x in node.operands)}
        flags = flow.counted(wanted, known), flow.counted(scalars, known)
        for group, counted, learned in zip(flow.groups, *flags, strict=True):
            if counted.shape[0] == 0:
                continue
            sources = self._sources(group)
            # A group that learns gets its reads in its backward loop, if it can.
            if is_learned := any(sources) and not used.isdisjoint(group.formulas):
                learned = _at_least_one(learned)
                counted = ops.logical_or(counted, learned)
                later.append((group, counted, learned, sources))
            if not (is_learned and is_separable):
                counted = _at_least_one(counted)
                self._forward(group, counted)
                self._fill(group, counted, counted)
            elif flow.exits(wanted) != in_loss:
                # A metric may count positions that the loss doesn't.
                self._forward(group, ops.logical_and(counted, ops.logical_not(learned)))
        gradients = []
        for group, counted, learned, sources in later:
            gradients += self._backward(group, learned, *sources)
            self._fill(group, counted, learned)
        return self._reads(), gradients

    def _reads(self) -> Values:
        return {
            k: self._known[k] for group in self._flow.groups for k in group.formulas
        }

    def _sources(self, group: Group) -> tuple[list[int], dict[int, Variable]]:
        """The operands' keys and the variables, by position, that get a gradient."""
        if self._learning is None:
            return [], {}
        made, variables = self._made, self._learning.variables
        pairs = zip(made.variables, made.variable_keys, strict=True)
        live = {key for variable, key in pairs if variable.trainable} | made.trace.live
        parts = optree.tree_leaves(made.inputs, lambda x: isinstance(x, Prediction))
        live.update(optree.tree_leaves([x for x in parts if isinstance(x, Prediction)]))
        live = reached_from(live, self._nodes)
        keys = dict.fromkeys(slot.index for slot in group.slots)
        floats = (x for x in keys if ops.is_tensor(self._known[x]))
        inside = formulas_in(*group.formulas.values())
        read = {id(v) for x in inside for v in x.function.variables}
        return (
            [key for key in floats if key in live and is_float(self._known[key])],
            {i: v for i, v in enumerate(variables) if id(v) in read},
        )

    def _forward(self, group: Group, flags: Tensor) -> None:
        def step(write: Callable[[Values, Values], Values], reads: Values) -> Values:
            return write(reads, self._known)

        reads = {key: self._known[key] for key in group.formulas}
        self._known |= self._repeat(group, flags, False, step, reads)

    def _backward(
        self,
        group: Group,
        flags: Tensor,
        operands: list[int],
        variables: dict[int, Variable],
    ) -> list[tuple[Tensor, Any]]:
        learning, known = self._learning, self._known
        assert learning is not None
        kept = [] if learning.add else list(variables.values())

        def step(write: Callable[[Values, Values], Values], carried: Any) -> Any:
            def scalar(floats: list[Tensor]) -> tuple[Tensor, Values]:
                reads = write(
                    carried[0], known | dict(zip(operands, floats, strict=True))
                )
                (value,) = _after_reads(
                    self._made, self._flow, [learning.scalar], known | reads
                )
                factor = learning.factor
                return ops.cast(value, factor.dtype) * factor, reads

            reads, by_variable, by_operand = backend.gradients.compute(
                scalar, list(variables.values()), [known[key] for key in operands]
            )
            if learning.add:
                learning.add(list(zip(variables, by_variable, strict=True)))
            pairs = zip(carried[1], [*by_operand, *by_variable], strict=False)
            return reads, [
                x if g is None else x + ops.cast(g, x.dtype) for x, g in pairs
            ]

        like = [*(known[key] for key in operands), *kept]
        zeros = [ops.zeros(ops.shape(x), _kernel.sum_dtype(x.dtype)) for x in like]
        reads = {key: known[key] for key in group.formulas}
        reads, gradients = self._repeat(
            group, flags, bool(variables), step, (reads, zeros)
        )
        self._known |= reads
        return list(zip(gradients, [*operands, *kept], strict=True))

    def _repeat(
        self, group: Group, flags: Tensor, is_trained: bool, step: Any, carried: Any
    ) -> Any:
        """Runs `step(write, carried)` for each chunk of the flagged positions.

        `write(reads, operands)` returns the reads with the chunk's values in them.
        """
        # Each position's number among the flagged ones, from 1 on.
        numbers = ops.cumsum(ops.cast(flags, "int32"))
        count = ops.sum(ops.cast(flags, "int32"))

        def body(start: Any, size: Any, carried: Any) -> Any:
            # A last chunk of compiled code is filled up with its last position.
            wanted = ops.minimum(start + 1 + ops.arange(size, dtype="int32"), count)
            places = ops.searchsorted(numbers, wanted)
            row = numbers - (start + 1)
            is_inside = ops.logical_and(flags, ops.logical_and(row >= 0, row < size))
            row = ops.clip(row, 0, size - 1)

            def write(reads: Values, operands: Values) -> Values:
                def value_of(slot: Slot) -> Tensor:
                    return operands[slot.index]

                chunks = compute(list(group.formulas.values()), value_of, places)
                return {
                    key: _where(
                        is_inside, ops.take(ops.reshape(x, (-1,)), row), reads[key]
                    )
                    for key, x in zip(group.formulas, chunks, strict=True)
                }

            return step(write, carried)

        size = chunk_size(size_of(flags), *self._sizes(group), is_trained)
        return backend.compiling.repeat(count, size, body, carried)

    def _sizes(self, group: Group) -> tuple[int, int]:
        """How many numbers the head takes for a position, and how many it gives."""
        width = max(x.function.width for x in formulas_in(*group.formulas.values()))
        rows = (self._known[x.index].shape[-1] for x in group.slots if x.has_rows)
        return max((depth for depth in rows if depth < width), default=1), width

    def _fill(self, group: Group, flags: Tensor, real: Tensor) -> None:
        """Gives each position that isn't flagged the reads of one that is `real`.

        They are multiplied by zero, and a made-up value might turn into NaN first.
        """
        first = ops.sum(ops.cast(ops.cumsum(ops.cast(real, "int32")) < 1, "int32"))
        places = ops.where(flags, ops.arange(size_of(flags), dtype="int32"), first)
        for key in group.formulas:
            read = self._known[key]
            filled = ops.take(ops.reshape(read, (-1,)), places)
            self._known[key] = ops.reshape(filled, ops.shape(read))


def _at_least_one(flags: Tensor) -> Tensor:
    """The head's weights get a gradient even if nothing counts, as Keras's would."""
    is_first = ops.arange(size_of(flags), dtype="int32") < 1
    return ops.where(ops.any(flags), flags, is_first)


def _where(flags: Tensor, values: Tensor, read: Tensor) -> Tensor:
    """The first two are flat, and the result has the shape of the third."""
    chosen = ops.where(flags, values, ops.reshape(read, (-1,)))
    return ops.reshape(chosen, ops.shape(read))
