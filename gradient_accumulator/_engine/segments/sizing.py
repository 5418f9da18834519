"""Chooses where `remat` cuts, from the sizes of the tensors.

The backward pass holds all that crosses a cut, and the tensors of the one segment that
it is recomputing. The cuts are those that make the sum of the two least. For a chain of
`n` equal blocks, that is about the square root of `n` of each (Chen et al. 2016).
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.segments.program import Call, Program

# Only the results of layers can be seen. With what a layer makes on the way, and with
# the gradients, they count this many times: for a light layer, and for any other, such
# as attention, a normalization, or the user's code.
_LIGHT, _HEAVY = 2, 6
# Each segment takes time to compile, which a smaller saving than this isn't worth.
_NEGLIGIBLE = 1.1
# The sizes that are tried for a segment lie this factor apart.
_STEP = 1.15


def bytes_made(program: Program, call: Call) -> int:
    """About what a gradient through the call needs."""
    results = sum(program.sizes[key] or 0 for key in call.outputs)
    if call.is_bag:
        return results
    if call.scratch is None or stock.normalizes(call.operation):
        return _HEAVY * (results + call.inner)
    return _LIGHT * (results + call.scratch)


def split(program: Program, parts: list[list[Call]]) -> list[list[Call]]:
    """Cuts these parts, which make all the program's calls, into smaller ones."""
    ordered = [call for part in parts for call in part]
    chain = _Chain(program, ordered)
    forced = {*itertools.accumulate(map(len, parts), initial=0)}
    # No gradient goes back through a frozen beginning, so it isn't recomputed either.
    is_trained = [any(v.trainable for v in call.variables) for call in ordered]
    frozen = is_trained.index(True) if any(is_trained) else 0
    if any(call.variables for call in ordered[:frozen]) and chain.can_cut(frozen):
        forced.add(frozen)
    total, least = chain.before[-1], max(1, *np.diff(chain.before))
    count = math.ceil(math.log(max(total, least) / least, _STEP))
    limits = [least * _STEP**power for power in range(count, -1, -1)]
    choices = [chain.cuts(sorted(forced), limit) for limit in limits]
    peaks = list(map(chain.peak, choices))
    best = next(i for i, x in enumerate(peaks) if x <= _NEGLIGIBLE * min(peaks))
    cuts, result, start = choices[best], [], 0
    for part in parts:
        inside = [x for x in cuts if start < x < start + len(part)]
        bounds = itertools.pairwise([start, *inside, start + len(part)])
        result += [ordered[first:end] for first, end in bounds]
        start += len(part)
    return result


class _Chain:
    """Calls in the order in which they run. A cut at `i` comes before the `i`th."""

    def __init__(self, program: Program, calls: list[Call]) -> None:
        self.before = np.cumsum([0, *(bytes_made(program, x) for x in calls)])
        made = {key: i for i, call in enumerate(calls) for key in call.outputs}
        last = {key: i for i, call in enumerate(calls) for key in call.inputs}
        last |= dict.fromkeys(program.outputs, len(calls))
        keys = sorted(made.keys() & last.keys())
        self._made, self._last = (np.array([x[k] for k in keys]) for x in (made, last))
        sizes = [program.sizes[key] for key in keys]
        self._sizes = np.array([size or 0 for size in sizes])
        # What can't be stored is larger than all else together, and so is never cut.
        self._never = 2 * int(self.before[-1]) + 1
        self._crossing = np.zeros(len(calls) + 1, "int64")
        for first, end, size in zip(self._made, self._last, sizes, strict=True):
            self._crossing[first + 1 : end + 1] += self._never if size is None else size

    def can_cut(self, place: int) -> bool:
        return bool(self._crossing[place] < self._never)

    def cuts(self, forced: Sequence[int], limit: float) -> list[int]:
        """The `forced` ones and more, with about `limit` bytes from one to the next.

        This works from the end, as the last segment needn't be recomputed.
        """
        cuts = list(forced)
        for start, end in itertools.pairwise(forced):
            while end - start > 1 and self.before[end] - self.before[start] > limit:
                # It is the narrowest place that leaves the segment over half full.
                sizes = self.before[end] - np.array([limit, limit / 2])
                first, last = np.searchsorted(self.before, sizes).clip(
                    start + 1, end - 1
                )
                end = int(
                    first + np.argmin(self._crossing[first : max(last, first + 1)])
                )
                if self.can_cut(end):
                    cuts.append(end)
        return sorted(cuts)

    def peak(self, cuts: list[int]) -> int:
        """The most bytes that are held while any one segment is recomputed."""
        made, last = (
            np.searchsorted(cuts, x, "right") for x in (self._made, self._last)
        )
        kept = np.bincount(made.astype(int), self._sizes * (last > made), len(cuts))
        return int(max(np.cumsum(kept)[: len(cuts) - 1] + np.diff(self.before[cuts])))
