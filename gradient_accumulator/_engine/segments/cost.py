"""Says what exact batch norm costs, and stops a default that would be slow by surprise.

Level by level, a window takes one more forward pass at any depth. By sweeps, each
layer of a swept part runs again for each level of that part's depth. The benchmarks'
suite `sweeps` gives about 0.7 times plain accumulation for each level. A part counts by
its share of the model's layers, as nothing cheaper to find says more about its time.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import keras

from gradient_accumulator._checks import Refusal
from gradient_accumulator._engine import messages
from gradient_accumulator._keras import graph

# Each of these is a multiple of plain accumulation's time.
_FIRST_LEVEL, _EACH_FURTHER_LEVEL, _MOST_BY_DEFAULT = 1.3, 0.7, 5


class Swept(NamedTuple):
    """Layers that are swept together, and their depth in calls of batch norm."""

    layers: Sequence[keras.Layer]
    depth: int


class NormCost:
    """For one step or sliced layer, whose networks all report to it before they run.

    Args:
        model: What holds those networks.
        tell: Gets the lines.
        is_default: Whether it trains with no `normalization` chosen.
    """

    def __init__(
        self, model: keras.Layer, tell: Callable[[str], None], is_default: bool
    ) -> None:
        self.model, self._tell, self._is_default = model, tell, is_default
        # For the id of each layer that is swept, the depth of its part.
        self._depths: dict[int, int] = {}
        self._lines: set[str] = set()

    def report(
        self,
        line: str,
        swept: Iterable[Swept] = (),
        why: str | None = None,
        is_news: bool = False,
    ) -> None:
        """Tells the line, or raises a `Refusal` if the default would be too slow.

        `why` says what keeps the `swept` parts from going level by level. A step may
        have several networks, but a user who has asked for nothing gets one line,
        unless a later network has such a reason, or its store `is_news`.
        """
        if self._is_default and why:
            self._refuse_if_slow(swept, why)
        if line in self._lines:
            return
        if self._is_default and not self._lines:
            self._tell(f"{line} {messages.CHEAPER_NORMS}")
        elif why or is_news or not self._is_default:
            self._tell(line)
        self._lines.add(line)

    def _refuse_if_slow(self, swept: Iterable[Swept], why: str) -> None:
        depths = dict(self._depths)
        for layers, depth in swept:
            for layer in _innermost(layers):
                depths[id(layer)] = max(depth, depths.get(id(layer), 0))
        count = len({*depths, *map(id, _innermost([self.model]))})
        further = sum(depth - 1 for depth in depths.values()) / count
        times = _FIRST_LEVEL + _EACH_FURTHER_LEVEL * further
        if times > _MOST_BY_DEFAULT:
            deepest = max(depths.values())
            raise Refusal(messages.slow_sweeps(math.ceil(times), deepest, why))
        self._depths = depths


def _innermost(layers: Iterable[keras.Layer]) -> list[keras.Layer]:
    """The layers inside these that do the work, and don't only hold others."""
    inside = (x for layer in layers for x in graph.all_layers(layer))
    working = (x for x in inside if not isinstance(x, keras.layers.InputLayer))
    return [x for x in working if len(graph.all_layers(x)) == 1]
