"""A network that is ready to run level by level, for any number of windows."""

from collections.abc import Sequence
from typing import Any

from gradient_accumulator._backends.protocols import Function
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.segments.cost import NormCost, Swept
from gradient_accumulator._engine.segments.cutting import cut
from gradient_accumulator._engine.segments.passes import Passes, Target
from gradient_accumulator._engine.segments.program import Program
from gradient_accumulator._engine.segments.space import Layout, Space
from gradient_accumulator._engine.window import elements_of, size_of


class Network:
    """`batch` is the micro-batch that was read. `like` and `target` go to `Passes`."""

    def __init__(
        self,
        program: Program,
        batch: Any,
        store: Any,
        like: Function,
        target: Target | None = None,
    ) -> None:
        self.program, self.segments = program, cut(program)
        self.passes = Passes(program, like, target)
        self.space = Space(program, self.segments, store)
        self._samples = max(1, size_of(batch))
        self._elements = self._samples * max(1, elements_of(batch))
        self._told: set[tuple[bool, bool]] = set()

    @property
    def depth(self) -> int:
        """How many times the window must wait for a mean and a variance."""
        return sum(max(len(x.hidden), bool(x.norms)) for x in self.segments)

    def scale(self, batch: Any) -> float:
        """Its activations over those read, if they grow with the samples' length."""
        size = size_of(batch)
        return float(size * max(1 / self._samples, elements_of(batch) / self._elements))

    def layout(self, micro_batches: Sequence[Any]) -> Layout | None:
        """Returns None if there is no room to store the window."""
        scales = list(map(self.scale, micro_batches))
        return self.space.layout(sum(scales), max(scales))

    def tell_once(self, layout: Layout, cost: NormCost) -> None:
        """Says what a window costs, unless an earlier one has cost more or the same."""
        kind = len(layout.groups) > 1, layout.is_on_disk
        if any(all(map(bool.__ge__, told, kind)) for told in self._told):
            return
        line = (
            f"exact_batch: level by level, for a depth of {self.depth} in batch norm "
            f"layers, {layout.describe()}."
        )
        hiding = [call for call in self.program.calls if call.hides_norms]
        swept, why = [Swept([x.operation], len(x.norms)) for x in hiding], None
        if hiding:
            most = max(len(call.norms) for call in hiding)
            names = messages.names(call.operation for call in hiding)
            why = f"batch norm is hidden in {names}"
            line += (
                f" Batch norm is hidden in {names}, so that part alone takes up to "
                f"{2 * most + 2} sweeps."
            )
        cost.report(line, swept, why, is_news=any(kind))
        self._told.add(kind)
