"""Takes one window through a network segment by segment, forward and then backward.

Forward, every micro-batch goes through a segment before any enters the next, so the
moments of the next batch norm calls are known in time. Backward, every micro-batch
goes back through a segment before any enters the one before it, so the gradients for
those moments are known in time too.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Compiled
from gradient_accumulator._backends.slices import widened
from gradient_accumulator._engine.segments.cutting import Segment
from gradient_accumulator._engine.segments.network import Network
from gradient_accumulator._engine.segments.passes import Shared, Task
from gradient_accumulator._engine.segments.space import Layout, inner_keys
from gradient_accumulator._engine.segments.store import Store
from gradient_accumulator._engine.segments.values import Boundary, Value, Values, added
from gradient_accumulator._engine.segments.window_moments import WindowMoments
from gradient_accumulator._kernel import Tensor

# A pass is slower while it is recorded, so a sweep needs this many micro-batches.
_WORTH_RECORDING = 3


class Traversal:
    """Holds what one window has stored, until `close`.

    Args:
        network: The segments, and their compiled functions.
        layout: Where their tensors wait.
        inputs: Each micro-batch's inputs.
        weights: The weight with which each micro-batch's gradients count.
        around: A context for a segment's random or custom code, on a micro-batch of
            that number. It gives the same draws from the framework each time.
        values: The variables' values by their ids, if not those that they hold.
        spread: Takes the seeds of a segment's first micro-batch, and returns those of
            all. It goes with `values`. Without it, each goes on from the one before.
    """

    def __init__(
        self,
        network: Network,
        layout: Layout,
        inputs: Sequence[list[Value]],
        weights: Sequence[Tensor],
        around: Callable[[Segment, int], Any],
        values: dict[int, Tensor] | None = None,
        spread: Callable[[Segment, list[Tensor]], list[list[Tensor]]] | None = None,
    ) -> None:
        self._passes, self._layout, self._around = network.passes, layout, around
        self._inputs = list(map(network.shapes.tagged, inputs))
        self._values, self._spread = values, spread
        pairs = [(x, np.asarray(x and 1 / x, x.dtype)) for x in weights]
        self._weight_pairs = backend.buffers.to_tensors(pairs)
        self.moments = WindowMoments(network.program.norms, self._passes.pooling)
        # For each segment, the seeds from which each micro-batch starts.
        self._seeds: dict[Segment, list[Any]] = {}
        # The seeds as the first micro-batch has left them, by their ids.
        self.seeds_after: dict[int, Tensor] = {}
        self.reopen()

    def reopen(self) -> None:
        """Starts with an empty store. The moments and the seeds stay as they were."""
        layout = self._layout
        self._store = Store(layout.memory, layout.directory, layout.device)
        # For each key, the segments that have stored a gradient for it.
        self._users: dict[int, dict[Segment | None, None]] = {}
        self.moments.forget_gradients()
        self.is_closed = False

    def close(self) -> None:
        self._store.close()
        self.is_closed = True

    def forward(self, segments: Collection[Segment]) -> None:
        """Runs these segments, and finds the moments of all the batch norm calls."""
        groups = self._layout.groups
        for number, group in enumerate(groups):
            for segment in filter(segments.__contains__, group):
                self._forward(segment)
            if number < len(groups) - 1:
                inner = inner_keys(groups, number)
                for index in range(len(self._inputs)):
                    self._drop(index, inner)

    def stored(self, keys: Sequence[int]) -> Iterator[Values]:
        """Each micro-batch's values for these keys."""
        return (values for values, _ in self._loaded(keys, ()))

    def give(self, user: Segment | None, index: int, gradient: Boundary) -> None:
        """Takes what a segment, or the network's caller, has found for its inputs."""
        self.moments.add_gradients(gradient.moments, self._weight_pairs[index][0])
        for key, value in gradient.values.items():
            self._users.setdefault(key, {})[user] = None
            self._store.put((index, key, user), value)

    def backward(
        self, segments: Collection[Segment], wanted: Collection[int] = ()
    ) -> tuple[dict[int, Tensor | None], list[Values]]:
        """Goes back through the segments that `forward` has run, and frees the store.

        Returns two things. One has the gradient of each variable that got one, by its
        id, or None if that has been added to the sums. The other has each micro-batch's
        gradients for the `wanted` inputs.
        """
        by_variable: dict[int, Tensor | None] = {}
        self.moments.settle_gradients()
        # These keys have a gradient to pass on. A frozen beginning gives none of them.
        live, trained = set(wanted), set[Segment]()
        for segment in (x for group in self._layout.groups for x in group):
            if self._passes.trained(segment) or not live.isdisjoint(segment.takes):
                live.update(segment.gives)
                trained.add(segment)
        for group in reversed(self._layout.groups):
            chosen = list(filter(segments.__contains__, group))
            for segment in chosen if trained.intersection(chosen) else ():
                if any((0, key) not in self._store for key in segment.gives):
                    self._forward(segment)
            for segment in filter(trained.__contains__, reversed(chosen)):
                self._backward(segment, live, by_variable)
        return by_variable, [added(parts) for _, parts in self._loaded((), wanted)]

    def _forward(self, segment: Segment) -> None:
        passes = self._passes
        if self._spread and segment not in self._seeds:
            # An earlier segment may have drawn from the same generator.
            now = (self._values or {}) | self.seeds_after
            first = [now[id(v)] for v in segment.seeds]
            self._seeds[segment] = self._spread(segment, first)
        for depth, norms in enumerate(segment.hidden):
            if self.moments.are_known(norms):
                continue
            if segment.seeds and segment not in self._seeds:
                # A pass that stops early can't show where the next one's seeds begin.
                results = self._sweep(passes.forward(segment), segment)
                self._seeds[segment] = [x.seeds_before for x in results]
            results = self._sweep(passes.hidden_moments(segment, depth), segment)
            self.moments.pool([x.moments for x in results])
        measured, seeds = [], []
        for index, result in enumerate(self._sweep(passes.forward(segment), segment)):
            for key, value in result.values.items():
                if (index, key) not in self._store:
                    self._store.put((index, key), value)
            measured.append(result.moments)
            seeds.append(result.seeds_before)
            if index == 0:
                ids = map(id, segment.seeds)
                self.seeds_after.update(zip(ids, result.seeds_after, strict=True))
            del result
        self._seeds.setdefault(segment, seeds)
        if not self.moments.are_known(measured[0]):
            self.moments.pool(measured)

    def _backward(
        self, segment: Segment, live: Collection[int], by_variable: dict[int, Any]
    ) -> None:
        passes, ids = self._passes, list(map(id, segment.variables))
        # Each of these sweeps gets one more level right, from the deepest down.
        for _ in segment.hidden:
            results = self._sweep(passes.backward(segment, None), segment, True)
            for result, (weight, _) in zip(results, self._weight_pairs, strict=True):
                self.moments.add_gradients(result.gradient.moments, weight)
            self.moments.settle_gradients()
        keys = [key for key in segment.takes if key in live]
        results = self._sweep(passes.backward(segment, keys), segment, True)
        for index, (gradient, parts) in enumerate(results):
            self._drop(index, segment.gives)
            self.give(segment, index, gradient)
            for place, part in parts.items():
                before = by_variable.get(ids[place])
                is_first = part is None or before is None
                by_variable[ids[place]] = part if is_first else widened(before) + part
        self.moments.settle_gradients()

    def _drop(self, index: int, keys: Collection[int]) -> None:
        for key in keys:
            self._store.drop((index, key))
            for user in self._users.get(key, ()):
                self._store.drop((index, key, user))

    def _sweep(
        self, function: Compiled, segment: Segment, is_backward: bool = False
    ) -> Iterator[Any]:
        """Runs the function on every micro-batch, one for each replica at a time."""
        keys, pulled, corrected = segment.takes, [], []
        if is_backward:
            keys = [*keys, *(key for call in segment.measured for key in call.inputs)]
            pulled = segment.gives
            corrected = [*segment.norms, *(x.norms[0] for x in segment.measured)]
        shared = Shared(
            self.moments.tensors(segment.norms),
            [self._values[id(v)] for v in segment.variables] if self._values else None,
            self.moments.corrections(corrected),
        )
        seeds, local = self._seeds.get(segment), self._passes.replicas.local
        recorder = segment.recorder() if len(self._inputs) >= _WORTH_RECORDING else None
        tasks: list[Task] = []
        for index, (values, gradients) in enumerate(self._loaded(keys, pulled)):
            start = seeds[index] if seeds else None if segment.seeds else []
            weights = self._weight_pairs[index] if is_backward else ()
            tasks.append(Task(values, start, recorder, gradients, *weights))
            if len(tasks) == local:
                with (
                    self._around(segment, index)
                    if segment.is_random
                    else contextlib.nullcontext()
                ):
                    results = function(tasks, shared)
                del values, gradients, tasks[:]
                while results:
                    yield results.pop(0)

    def _loaded(
        self, keys: Sequence[int], pulled: Collection[int]
    ) -> Iterator[tuple[Values, list[Values]]]:
        """Each micro-batch's values for `keys`, and its gradients for `pulled`.

        While the caller works on one micro-batch, the store loads the next.
        """
        store, sources = self._store, len(self._inputs[0])
        uses = [(key, user) for key in pulled for user in self._users.get(key, ())]

        def fetch(index: int) -> Callable[[], dict[Any, Value]]:
            names: dict[Any, Any] = {k: (index, k) for k in keys if k >= sources}
            # Eager code may branch on the data, and leave a micro-batch no gradient.
            names |= {use: (index, *use) for use in uses if (index, *use) in store}
            return store.fetch(names)

        ahead = fetch(0)
        for index, inputs in enumerate(self._inputs):
            fetched = ahead()
            if index + 1 < len(self._inputs):
                ahead = fetch(index + 1)
            values = {
                key: inputs[key] if key < sources else fetched[key] for key in keys
            }
            yield values, [{use[0]: fetched[use]} for use in uses if use in fetched]
