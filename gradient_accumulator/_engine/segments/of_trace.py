"""`remat` for a network that runs from a trace, as one does that has totals inside.

Each of the trace's operations stands for a call, and all else is as for layers.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from gradient_accumulator._backends.traces import Node, Spec, needed_for
from gradient_accumulator._engine.analysis.traced import Traced
from gradient_accumulator._engine.segments.chain import Chain
from gradient_accumulator._engine.segments.cutting import cut_in_order
from gradient_accumulator._engine.segments.program import Call, Program
from gradient_accumulator._engine.segments.values import OTHER, Value, restored
from gradient_accumulator._kernel import Tensor

Readers = Mapping[int, Callable[[], Tensor]]
# Tensors of these kinds can cross a cut. A trace also has handles, keys and lists.
_NUMERIC = ("float", "bfloat", "int", "uint", "bool")


def evaluate(
    made: Traced, wanted: Sequence[int], readers: Readers, nodes: Sequence[Node]
) -> list[Tensor]:
    """As `Trace.evaluate`."""
    trace, needed = made.trace, needed_for(wanted, nodes)
    variables = dict(zip(made.variable_keys, made.variables, strict=True))
    fixed: dict[int, Callable[[], Any]] = {key: readers[key] for key in variables}
    fixed |= {k: functools.partial(trace.constants.get, k) for k in trace.constants}

    def call_of(node: Node) -> Call:
        is_live = not trace.live.isdisjoint((*node.operands, *node.results))
        return Call(
            node,
            functools.partial(_run, node, fixed),
            [key for key in node.operands if key not in fixed],
            list(node.results),
            variables=[variables[key] for key in node.operands if key in variables],
            why_once="draws" if is_live or node.kind == "random" else None,
        )

    calls = list(map(call_of, needed))
    made_here = {key for call in calls for key in call.outputs}
    sources = {key for call in calls for key in call.inputs} - made_here
    values = {key: _value(readers[key]()) for key in sources}
    # The keys beyond the trace's own are those of totals, which are small.
    sizes = {
        key: _bytes(trace.specs[key]) if 0 <= key < len(trace.specs) else 0
        for key in made_here | sources
    }
    outputs = [key for key in wanted if key in made_here]
    program = Program(calls, outputs, list, [], {}, sizes, [])
    results = Chain(None).run(program, cut_in_order(program), values) if calls else {}
    others = {**readers, **fixed}
    return [restored(results[k]) if k in made_here else others[k]() for k in wanted]


def _run(node: Node, fixed: Readers, values: list[Value]) -> list[Value]:
    passed = map(restored, values)
    operands = (fixed[key]() if key in fixed else next(passed) for key in node.operands)
    return list(map(_value, node.run(*operands)))


def _value(result: Any) -> Value:
    is_array = ops.is_tensor(result) or isinstance(result, np.ndarray)
    return {"value": result} if is_array else {OTHER: result}


def _bytes(spec: Spec) -> int | None:
    # Python's own numbers have the dtypes "int" and "float".
    if not spec.dtype.startswith(_NUMERIC) or spec.dtype in ("int", "float"):
        return None
    return math.prod(x or 1 for x in spec.shape) * int(np.dtype(spec.dtype).itemsize)
