"""A network that is ready to run level by level, for any number of windows."""

from collections.abc import Callable, Sequence
from typing import Any

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Function
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness, stock
from gradient_accumulator._engine.batch import bytes_of, elements_of, size_of
from gradient_accumulator._engine.segments.cost import NormCost, Swept
from gradient_accumulator._engine.segments.cutting import cut
from gradient_accumulator._engine.segments.merging import Merging
from gradient_accumulator._engine.segments.passes import Passes, Target
from gradient_accumulator._engine.segments.program import Unreadable
from gradient_accumulator._engine.segments.shapes import Read, Shapes
from gradient_accumulator._engine.segments.space import Layout, Space
from gradient_accumulator._engine.segments.values import Value


class StaleReading(Exception):
    """The network must be read anew."""


class Network:
    """Reads the network for a micro-batch's `inputs`, whose samples are in `batch`.

    `like` and `target` go to `Passes`. `is_lean` is set for `remat`.
    """

    def __init__(
        self,
        read: Read,
        inputs: list[Value],
        batch: Any,
        store: Any,
        like: Function,
        target: Target | None = None,
        is_lean: bool = False,
    ) -> None:
        self.shapes = Shapes(read(inputs), inputs, like.mode)
        self.program = program = self.shapes.program
        self.segments = cut(program, by_size=is_lean)
        self.passes = Passes(program, like, target)
        self.space = Space(
            program, self.segments, store, like.replicas.workers, is_lean
        )
        trained = self.passes.trained(*self.segments) if target else []
        self.merging = Merging(program, self.segments, sum(map(bytes_of, trained)))
        self.merging.is_on &= not is_lean
        self._is_eager = not backend.compiling.is_traced(like.mode)
        self._may_be_stale, self._readers = False, self._readers_now()
        self._samples = max(1, size_of(batch))
        self._elements = self._samples * max(1, elements_of(batch))
        self._told: set[tuple[bool, bool]] = set()

    def prepare(
        self, merged: Callable[[int], list[list[Value]]], count: int, read: Read
    ) -> int:
        """Gets ready for the inputs `merged(count)`, or failing that for `merged(1)`.

        Returns the count that it is ready for.
        Raises `StaleReading` if eager code has changed, and whatever `read` raises.
        """
        parts = merged(count)
        if self._may_be_stale and not (
            self._readers == self._readers_now() and self.shapes.refresh(parts)
        ):
            raise StaleReading
        try:
            self.shapes.learn(parts, read)
        except (Unreadable, Exception) as error:
            if count == 1 or (isinstance(error, Exception) and harness.is_final(error)):
                raise
        else:
            self._may_be_stale = self._is_eager
            return count
        # The code takes no larger batch, or does other things for one.
        self.merging.is_on = False
        return self.prepare(merged, 1, read)

    def _readers_now(self) -> list[bool]:
        """A sum or a product stops being one when it gets an activation or a hook."""
        layers = (x.operation for x in self.program.calls if x.is_sum or x.is_product)
        return list(map(stock.has_readers, layers))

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
            cause = f"{hiding[0].operation.name!r} {hiding[0].why_whole}"
            why = f"batch norm is hidden in {names} ({cause})"
            line += (
                f" Batch norm is hidden in {names}, so that part alone takes up to "
                f"{2 * most + 2} sweeps: {cause}."
            )
        cost.report(line, swept, why, is_news=any(kind))
        self._told.add(kind)
