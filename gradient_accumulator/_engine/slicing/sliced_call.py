"""Runs one piece of the model on the whole window, a slice at a time.

Every slice starts from the same variables, so it can be run again for its gradient.
Only its seeds are shifted, by its first row. What the first slice writes is written
once, when all have run.

Batch norm's moments are results like any other, and are pooled outside the loop. For
`exact_batch`, one loop for each level of depth finds them, and the next loop takes them
as inputs. The framework then differentiates through all the loops. `leveled_call` has a
faster way for deep graphs.
"""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from gradient_accumulator import _kernel
from gradient_accumulator._backends import backend
from gradient_accumulator._backends.slices import Tensors, count_of
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import stock
from gradient_accumulator._engine.analysis.pieces import (
    Piece,
    Template,
    interleave,
    select,
)
from gradient_accumulator._engine.analysis.probe_runs import is_small_state
from gradient_accumulator._engine.analysis.recordable import recorder_for
from gradient_accumulator._engine.analysis.verdicts import Traits
from gradient_accumulator._engine.batch import bytes_of
from gradient_accumulator._engine.segments.cost import NormCost, Swept
from gradient_accumulator._engine.segments.second_pass import SecondPassCheck
from gradient_accumulator._engine.step.forward_pass import StopPass
from gradient_accumulator._engine.step.protocol import Recomputing
from gradient_accumulator._keras import (
    attributes,
    batch_norm,
    call_with,
    calls,
    graph,
    losses,
)
from gradient_accumulator._keras.random import shifted
from gradient_accumulator._keras.variables import WatchedSandbox, assign, current
from gradient_accumulator._kernel import Moments, Tensor


class Outdated(BaseException):
    """The piece no longer has the traits that were found. Nothing has changed yet."""


class SlicedCall:
    """One call. `keep` learns the bytes of its results before they are made.

    With the `draws` of an earlier call, it repeats that one's random numbers. With
    `remat`, each slice runs in segments.
    """

    def __init__(
        self,
        piece: Piece,
        traits: Traits,
        size: int,
        batch_norm_mode: str | None,
        keep: Callable[[int], None],
        draws: Any = None,
        remat: Recomputing | None = None,
    ) -> None:
        self._remat = remat
        self._piece, self._traits, self._size = piece, traits, size
        self._mode, self._keep = batch_norm_mode, keep
        self._norms = [] if batch_norm_mode == "frozen" else traits.norms
        written = set(map(id, traits.written))
        self._values = {
            id(v): backend.slices.snapshot(
                current(v), id(v) in written or is_small_state(v)
            )
            for v in traits.variables
        }
        self._trained = [
            v for v in traits.variables if v.trainable and _kernel.is_float(v)
        ]
        self._draws: Any = draws or (traits.is_random and backend.slices.replayable())
        # The backward loop may run later and in another thread, but under these hooks.
        self._context = contextvars.copy_context()
        # By then, the step may have switched a flag of a layer, such as `trainable`.
        layers = piece.inside()
        self._replay = attributes.Replay(layers)
        # Each slice starts from the same counters, so that they advance only once.
        self._counters = attributes.SavedAttributes(layers)
        self._first_reads = backend.slices.first_reads()
        self._is_forward = True
        is_narrow = any("16" in str(layer.compute_dtype) for layer in layers)
        is_narrow |= backend.devices.is_autocasting()
        self._second_pass = SecondPassCheck(piece.network.name, is_narrow)
        # jax runs no Python code for the gradient, and Keras's own reads nothing else.
        is_stock = all(map(stock.runs_only_keras, layers))
        self._is_checked = not (is_stock or backend.trainer.is_stateless)
        self._first: tuple[Template, list[Any], calls.Surroundings] | None = None

    def run(self) -> Any:
        known: dict[int, Moments] = {}
        for level in self._levels():
            rows, _ = self._sweep(dict(known), level, is_last=False)
            known |= _pooled(level, rows)
        unknown = [i for i in range(len(self._norms)) if i not in known]
        rows, once = self._sweep(known, unknown, is_last=True)
        self._is_forward = False
        assert self._first is not None
        template, dtypes, surroundings = self._first
        count = sum(self._traits.is_row)
        latest = _pooled(unknown, rows[count:])
        # The loop has summed these in a wider dtype.
        once = list(map(ops.cast, once, dtypes))
        writes = once[len(self._traits.is_row) - count :]
        assign(self._traits.written, map(ops.stop_gradient, writes))
        for index, layer in enumerate(self._norms):
            _, *moments = (known | latest)[index]
            batch_norm.advance(layer, *map(ops.stop_gradient, moments))
        surroundings.pass_on()
        return template.filled(interleave(rows, once, self._traits.is_row))

    def report_sweeps(self, cost: NormCost, why: str | None = None) -> None:
        """`why` says what keeps the call from going level by level."""
        depth = len(self._levels())
        what = f"for each call of {self._piece.network.name!r}"
        line = messages.sweeps(what, 2 * depth + 2, depth, why)
        cost.report(line, [Swept(self._piece.layers, depth)], why)

    def _levels(self) -> list[list[int]]:
        """The batch norm calls whose moments each loop before the last one finds."""
        if self._mode != "exact_batch" or not self._norms:
            return []
        depths = list(range(1, len(self._norms) + 1))
        if len(self._piece.layers) == 1:
            depths = graph.call_depths(self._piece.layers[0], self._norms)
        levels = range(1, max(depths) + 1)
        return [[i for i, x in enumerate(depths) if x == level] for level in levels]

    def _sweep(
        self, known: dict[int, Moments], wanted: list[int], is_last: bool
    ) -> tuple[Tensors, Tensors]:
        """One loop. Each but the last gives only the `wanted` calls' moments."""
        piece = self._piece
        rows = select(piece.tensors, piece.is_row, True)
        shared = [
            *select(piece.tensors, piece.is_row, False),
            *(self._values[id(v)] for v in self._trained),
            *(x for moments in known.values() for x in moments[1:]),
        ]
        rows.append(ops.arange(count_of(rows), dtype="int32"))
        body = functools.partial(self._slice, list(known), wanted, is_last)
        recorder = not self._remat and recorder_for(
            [piece.network], self._values.values()
        )
        apply = recorder or operator.call

        def as_at_first(tensors: tuple[Tensors, Tensors]) -> tuple[Tensors, Tensors]:
            run = functools.partial(self._context.copy().run, body, *tensors)
            if not self._is_forward:
                return self._replay(run)
            self._counters.reset()
            return run()

        def with_draws(part: Tensors, others: Tensors) -> Any:
            with self._draws(part[-1]) if self._draws else contextlib.nullcontext():
                return apply(as_at_first, (part, others))

        return backend.slices.map(with_draws, rows, shared, self._size)

    def _slice(
        self,
        known: list[int],
        wanted: list[int],
        is_last: bool,
        rows: Tensors,
        shared: Tensors,
    ) -> tuple[Tensors, Tensors]:
        others = iter(shared)
        inputs = interleave(rows, others, self._piece.is_row)
        values = self._values | {id(v): next(others) for v in self._trained}
        window_moments = {index: (next(others), next(others)) for index in known}
        start = ops.min(rows[-1]) if self._traits.seeds else None
        for seed in self._traits.seeds:
            values[id(seed)] = shifted(values[id(seed)], start)
        norms = _Norms(self._mode, window_moments, None if is_last else wanted[-1])
        added: list[Tensor] = []
        hooks = [
            *calls.on_no_call(),
            *backend.slices.inlining(),
            *self._first_reads,
            batch_norm.on_training_call(norms),
            losses.instead_of_add_loss(lambda _, loss: added.append(loss)),
        ]
        if self._traits.norms or self._traits.written:
            hooks.append(calls.no_remat())
        pairs = [(v, values[id(v)]) for v in self._traits.variables]
        outputs = None
        with WatchedSandbox(pairs, backend.slices.as_written) as sandbox:
            with contextlib.suppress(StopPass):
                outputs = call_with(hooks, self._run, inputs, norms)
            writes = [current(v) for v in self._traits.written]
        if self._is_forward and (added or self._is_unforeseen(sandbox, norms, is_last)):
            raise Outdated
        moments = [_by_row(norms.moments[index], rows[-1]) for index in wanted]
        if outputs is None:
            return moments, []
        joined, once = self._results(*outputs, writes, rows[-1])
        return [*joined, *moments], once

    def _run(self, inputs: Tensors, norms: "_Norms") -> tuple[Any, calls.Surroundings]:
        if (remat := self._remat) is None:
            return self._piece.run(inputs)
        piece = self._piece._replace(tensors=inputs)
        samples = count_of(select(inputs, piece.is_row, True))
        own = None if self._mode == "frozen" else norms
        return piece.surroundings.run(lambda: remat.run(piece, samples, own))

    def _is_unforeseen(
        self, sandbox: WatchedSandbox, norms: Any, is_last: bool
    ) -> bool:
        written = set(map(id, self._traits.written))
        expected = self._norms if is_last else self._norms[: len(norms.layers)]
        return (
            not sandbox.reads.keys() <= self._values.keys()
            or any(id(v) not in written for v, _ in sandbox.writes)
            or [*map(id, norms.layers)] != [*map(id, expected)]
        )

    def _results(
        self, outputs: Any, surroundings: Any, writes: Tensors, numbers: Tensor
    ) -> tuple[Tensors, Tensors]:
        """The results with rows, and the others, which only the first slice gives."""
        template, tensors = Template.of(outputs)
        if self._is_forward and [len(x.shape) for x in tensors] != self._traits.ranks:
            raise Outdated
        joined = select(tensors, self._traits.is_row, True)
        if self._is_checked:
            self._second_pass.see(joined, self._is_forward)
        once: list[Tensor] = [*select(tensors, self._traits.is_row, False), *writes]
        if self._first is None:
            self._first = template, [x.dtype for x in once], surroundings
            rows = select(self._piece.tensors, self._piece.is_row, True)
            self._keep((rows[0].shape[0] or 0) * sum(bytes_of(x, 1) for x in joined))
        is_first = ops.equal(ops.min(numbers), 0) if once else None
        summable = (x if _kernel.is_float(x) else _as_integer(x) for x in once)
        return joined, [ops.where(is_first, x, ops.zeros_like(x)) for x in summable]


class _Norms:
    """Stands in for a slice's batch norm calls, and notes their moments."""

    def __init__(
        self,
        mode: str | None,
        window_moments: dict[int, tuple[Tensor, Tensor]],
        stop_at: Any,
    ) -> None:
        self._mode, self._window_moments, self._stop_at = mode, window_moments, stop_at
        self.layers: list[keras.Layer] = []
        self.moments: dict[int, Moments] = {}

    def __call__(self, layer: keras.Layer, inputs: Tensor, mask: Any) -> Tensor:
        if self._mode == "frozen":
            return batch_norm.stock_call(layer, inputs, mask, training=False)
        outputs, own = self.normalize(layer, inputs, mask, self.known(1).get(0))
        self.note(layer, own)
        return outputs

    # The next three are those of `Norms`.

    def known(self, count: int) -> dict[int, tuple[Tensor, Tensor]]:
        ahead = {i - len(self.layers): x for i, x in self._window_moments.items()}
        return {i: ahead[i] for i in range(count) if i in ahead}

    @staticmethod
    def normalize(
        layer: keras.Layer, inputs: Tensor, mask: Any, known: Any
    ) -> tuple[Tensor, Moments]:
        if known is not None:
            outputs = batch_norm.normalize(layer, inputs, mask, *known)
            return outputs, Moments(known[0], *known)
        own = _kernel.moments(inputs, layer.axis, mask)
        # That took the mean for a constant. This term is zero, and so is its gradient,
        # but it puts right the second derivative, which a gradient penalty sees.
        drift = ops.square(own.mean - ops.stop_gradient(own.mean))
        own = own._replace(variance=own.variance - drift)
        return batch_norm.normalize(layer, inputs, mask, own.mean, own.variance), own

    def note(self, layer: keras.Layer, own: Moments) -> None:
        index = len(self.layers)
        self.layers.append(layer)
        if index not in self._window_moments:
            self.moments[index] = own
        if index == self._stop_at:
            raise StopPass


def _by_row(moments: Moments, numbers: Tensor) -> Tensor:
    """A slice's moments, once for each of its rows, which share its size equally."""
    ones = ops.ones_like(numbers, moments.mean.dtype)
    shares = moments._replace(size=moments.size / ops.sum(ones))
    return ops.reshape(ones, (-1, 1, 1)) * ops.stack(shares)


def _pooled(indices: list[int], by_row: Tensors) -> dict[int, Moments]:
    def total(values: list[Tensor]) -> list[Tensor]:
        return [ops.sum(value, 0) for value in values]

    parts = (Moments(*ops.unstack(rows, 3, axis=1)) for rows in by_row)
    return {i: _kernel.pool(x, total) for i, x in zip(indices, parts, strict=True)}


def _as_integer(tensor: Tensor) -> Tensor:
    is_bool = keras.backend.standardize_dtype(tensor.dtype) == "bool"
    return ops.cast(tensor, "int32") if is_bool else tensor
