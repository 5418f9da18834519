"""Runs the segments of a forward pass in turn, each as a `Checkpoint` if it can be."""

from collections.abc import Callable

import optree
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.segments.checkpoint import Checkpoint
from gradient_accumulator._engine.segments.cutting import Segment, runs_once
from gradient_accumulator._engine.segments.effects import held_floats
from gradient_accumulator._engine.segments.program import Call, Program
from gradient_accumulator._engine.segments.values import (
    Values,
)
from gradient_accumulator._engine.step.protocol import Norms
from gradient_accumulator._keras import attributes
from gradient_accumulator._kernel import Tensor


class Chain:
    """Runs the segments of one forward pass. `norms` is as for `Checkpoint`."""

    def __init__(self, norms: Norms | None) -> None:
        self._norms, self._token = norms, ops.zeros((), "float32")

    def run(
        self,
        program: Program,
        segments: list[Segment],
        values: Values,
        once: Callable[[Call, Values], Values] = Call.__call__,
        is_inner: bool = False,
    ) -> Values:
        """Returns the outputs' values. `once` makes a call that isn't recomputed.

        A network's last segment isn't recomputed, as the backward pass begins with it.
        That of a program that `is_inner` is, as more of the network follows it.
        """
        last_uses = {key: i for i, x in enumerate(segments) for key in x.takes}
        last_uses |= dict.fromkeys(program.outputs, len(segments))
        first = 0 if is_inner else _frozen_beginning(segments, values)
        for index, segment in enumerate(segments):
            is_kept = index < first or (index == len(segments) - 1 and not is_inner)
            if not is_kept and _can_recompute(program, segment, values):
                checkpoint = Checkpoint(program, segment, values, self._norms)
                made, self._token = checkpoint.run(self._token)
            else:
                made = segment.by_calls(values, once)
            values = {
                key: x
                for key, x in (values | made).items()
                if last_uses.get(key, 0) > index
            }
        return values


def _frozen_beginning(segments: list[Segment], inputs: Values) -> int:
    """How many segments a graph needn't keep anything of, as no gradient reaches them.

    TensorFlow records even what comes of frozen weights, so its tensors can't tell.
    """
    tensors = list(filter(attributes.is_tensor, optree.tree_leaves(inputs)))
    slices = backend.slices
    if any(slices.is_recorded(x) or not slices.is_symbolic(x) for x in tensors):
        return 0
    is_trained = [any(v.trainable for v in x.variables) for x in segments]
    return is_trained.index(True) if any(is_trained) else 0


def _may_be_recorded(tensor: Tensor) -> bool:
    # A graph's gradient may be asked for only once the graph is complete.
    return backend.slices.is_recorded(tensor) or backend.slices.is_symbolic(tensor)


def _can_recompute(program: Program, segment: Segment, values: Values) -> bool:
    passing = (program.sizes[key] for key in (*segment.takes, *segment.gives))
    if None in passing or runs_once(program, segment.calls[0]):
        return False
    layers = segment.layers
    # A gradient can't follow a tensor that comes in by another way than a call.
    held = held_floats([x for x in layers if not stock.runs_only_keras(x)])
    if any(map(_may_be_recorded, held)) or any(map(backend.slices.is_tapped, layers)):
        return False
    inputs = optree.tree_leaves([values[key] for key in segment.takes if key in values])
    is_trained = any(variable.trainable for variable in segment.variables)
    return is_trained or any(map(_may_be_recorded, inputs))
