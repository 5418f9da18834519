"""Works out how many micro-batches can go through a level together.

A level holds far fewer tensors than the whole network. So it can take several
micro-batches as one, within the memory that plain accumulation needs for a single one.
That makes fewer calls, and reads each weight less often.
"""

from gradient_accumulator._engine.segments.cutting import Segment
from gradient_accumulator._engine.segments.program import Call, Program

# A level's tensors may take this share of the memory. Their gradients take as much.
_SHARE = 1 / 3


class Merging:
    """`spare` is the bytes of the weights' gradients, if they never exist together."""

    def __init__(self, program: Program, segments: list[Segment], spare: int) -> None:
        sizes = {key: size or 0 for key, size in program.sizes.items()}

        def made(calls: list[Call]) -> int:
            inside = sum(call.scratch or 0 for call in calls)
            return inside + sum(sizes[key] for call in calls for key in call.outputs)

        levels = [made(x.calls) + sum(sizes[key] for key in x.takes) for x in segments]
        # A loss makes a few tensors of the outputs' size.
        levels[-1] += 4 * sum(sizes[key] for key in program.outputs)
        self._network, self._level = made(program.calls), max(1, *levels)
        self._spare, self._longest = spare, 0
        self.is_on = all(call.scratch is not None for call in program.calls)

    def count(self, micro_batches: int, scale: float, copied: int = 0) -> int:
        """For a window of so many, each at most `scale` times the one that was read.

        Joining them copies that many bytes.
        """
        room = _SHARE * (self._network * scale + self._spare) - copied
        most = int(room / (self._level * scale)) if self.is_on else 1
        # Each new size is compiled anew. So a short window is merged as the others
        # are, and a number that leaves no remainder is better than a larger one.
        self._longest = total = max(self._longest, micro_batches)
        most = max(1, min(most, total))
        even = max(count for count in range(1, most + 1) if not total % count)
        return even if 2 * even > most else most
