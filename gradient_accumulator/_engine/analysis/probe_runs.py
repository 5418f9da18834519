"""Runs a piece of the model on made-up samples, and leaves no trace of that."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._engine.analysis.made_up import with_rows
from gradient_accumulator._engine.analysis.observation import Observation, observe
from gradient_accumulator._engine.analysis.pieces import Piece, Template
from gradient_accumulator._engine.analysis.sketch import fingerprint, on_host, sketch
from gradient_accumulator._keras import (
    Sandbox,
    call_with,
    calls,
    graph,
)
from gradient_accumulator._kernel import (
    Array,
    Tensor,
    Variable,
    dot,
    is_float,
    sum_dtype,
)

# The most numbers for one sample that a result takes to the host.
_SHORT_ROW = 2**16


class Poison(NamedTuple):
    """Multiplies the floats of all samples but one by `factor`."""

    spared: int
    # As in `random.predictable`.
    slope: int = 0
    # Whether their integers and flags are changed too, which can't be NaN.
    changes_integers: bool = False
    factor: float = math.nan

    def applied(self, tensor: Tensor, count: int) -> Tensor:
        dtype = ops.dtype(tensor)
        is_spared = np.arange(count) == self.spared
        is_spared = is_spared.reshape(-1, *[1] * (len(tensor.shape) - 1))
        if is_float(tensor):
            factors = np.where(is_spared, 1, self.factor).astype("float32")
            return tensor * ops.cast(factors, dtype)
        if not self.changes_integers or dtype == "string":
            return tensor
        others = ops.logical_not(tensor) if dtype == "bool" else tensor + 2
        return ops.where(is_spared, tensor, others)


class ProbeRuns:
    """Has `count` samples like `specs`.

    With `records`, the weights want a gradient, as in training. On torch, that has
    every run keep its activations.
    """

    def __init__(
        self, piece: Piece, count: int, specs: Sequence[Spec], records: bool
    ) -> None:
        self._piece, self.count, self._records = piece, count, records
        self.is_narrow = any("16" in str(x.compute_dtype) for x in piece.inside())
        self.is_narrow |= any("16" in spec.dtype for spec in specs if spec.is_float)
        self.is_narrow |= backend.devices.is_autocasting()
        # These are loose, so that rounding never counts. The NaNs find what is faint.
        self.tolerance = 5e-2 if self.is_narrow else 1e-3
        # What any run has done so far.
        self.has_custom_gradient = self.draws_elsewhere = self.adds_loss = False
        # How many numbers the latest run's results had.
        self.result_size = 0
        self._rng = np.random.default_rng(0)
        specs = with_rows(specs, piece.is_row, count)
        self._inputs = [self._made_up(spec.shape, spec.dtype) for spec in specs]
        # The layers' variables, and any others that a run has read.
        self._variables: dict[int, Variable] = {}
        self._values: dict[int, Tensor] = {}
        self._include(v for layer in piece.layers for v in layer.variables)

    def _made_up(self, shape: Any, dtype: Any, scale: float = 1) -> Tensor:
        """Values that suit a logarithm, a probability, an index and a mask alike."""
        dtype = keras.backend.standardize_dtype(dtype)
        values = np.asarray(0.1 + 0.8 * self._rng.random(tuple(shape), "float32"))
        if dtype == "string":
            lengths = np.arange(1, values.size + 1).reshape(values.shape)
            return ops.convert_to_tensor(np.char.multiply("a ", lengths))
        if keras.backend.is_float_dtype(dtype):
            return ops.cast(np.asarray(values * scale, "float32"), dtype)
        if values.ndim < 2:
            return ops.cast(np.array(values > 0.4), dtype)
        # As text does, the samples differ in length, and none is all padding.
        last = np.linspace(0, values.shape[-1] - 1, len(values))
        is_real = np.arange(values.shape[-1]) <= last.reshape(
            -1, *[1] * (values.ndim - 1)
        )
        return ops.cast(np.broadcast_to(is_real, values.shape).copy(), dtype)

    def _include(self, variables: Iterable[Variable]) -> None:
        for v in variables:
            if id(v) not in self._variables:
                value = backend.slices.saved(v, may_change=is_small_state(v))
                if value is None:
                    value = self._made_up(v.shape, v.dtype, 1 / np.prod(v.shape[:-1]))
                self._variables[id(v)], self._values[id(v)] = v, value

    @property
    def switches(self) -> list[Any]:
        """The variables that hold one number and aren't trained, Keras's or not."""
        own = (v for v in self._variables.values() if not v.trainable)
        return [*filter(_is_one_number, own), *switches_outside_keras(self._piece)]

    @contextlib.contextmanager
    def switched(self, value: int) -> Iterator[None]:
        """A block in which all the `switches` have this value."""
        slices, before = backend.slices, dict(self._values)
        with contextlib.ExitStack() as undo:
            undo.callback(self._values.update, before)
            for v in self.switches:
                new = ops.cast(np.full(tuple(v.shape), value, "int32"), ops.dtype(v))
                if id(v) in before:
                    self._values[id(v)] = new
                elif (old := slices.saved(v)) is not None:
                    undo.callback(slices.put_back, v, old)
                    slices.put_back(v, new)
            yield

    def run(
        self, rows: slice | Array = slice(None), poison: Poison | None = None
    ) -> Observation:
        result = self._call(rows, poison)
        self.result_size = sum(math.prod(x.shape) for x in result.values)
        writes = {key: summary_of(value) for key, value in result.writes.items()}
        return result._replace(
            values=list(map(summary_of, result.values)), writes=writes
        )

    def has_other_sources(self, rows: slice) -> bool:
        """Whether gradients flow into something that slicing wouldn't pass them to."""
        known = list(self._values.values())
        return backend.slices.has_other_sources(lambda: self._call(rows).values, known)

    def gradients(self, rows: slice, scale: float, with_inputs: bool) -> Any:
        """Pushes back a fixed gradient for these rows, times `scale`.

        Returns a fingerprint of what each input and each trained variable gets.
        """
        floats = [i for i, x in enumerate(self._inputs) if with_inputs and is_float(x)]
        trained = [v for v in self._variables.values() if v.trainable and is_float(v)]
        factors = np.linspace(1, 2, self.count, dtype="float32")[rows] * scale

        def scalar(sources: list[Tensor]) -> tuple[Tensor, None]:
            by_position = dict(zip(floats, sources, strict=False))
            inputs = [by_position.get(i, x) for i, x in enumerate(self._inputs)]
            with Sandbox(zip(trained, sources[len(floats) :], strict=True)):
                outputs, _ = self._piece.run(self._rows_of(inputs, rows))
            results = (x for x in Template.of(outputs)[1] if is_float(x) and x.shape)
            by_row = [sketch(x) for x in results if x.shape[0] == len(factors)]
            upstream = [ops.convert_to_tensor(factors)] * len(by_row)
            return dot(upstream, by_row, "float32"), None

        # The backward pass may call layers again, so it needs the same surroundings.
        def differentiate(_: Any) -> tuple[list[Tensor], None]:
            sources = [self._inputs[i] for i in floats]
            sources += [self._values[id(v)] for v in trained]
            run = functools.partial(backend.gradients.compute, scalar, [], sources)
            _, _, gradients = call_with([calls.no_remat()], run)
            dense = backend.gradients.dense
            return [fingerprint(dense(g)) for g in gradients if g is not None], None

        return np.array(list(map(on_host, self._call(rows, run=differentiate).values)))

    def _rows_of(self, inputs: list[Tensor], rows: slice | Array) -> list[Tensor]:
        """These are copies, as the piece may change its inputs in place."""
        pairs = zip(inputs, self._piece.is_row, strict=True)
        picked = np.arange(self.count, dtype="int32")[rows]
        return [
            ops.take(x, picked, 0) if is_row else ops.copy(x) for x, is_row in pairs
        ]

    def _call(
        self, rows: slice | Array, poison: Poison | None = None, run: Any = None
    ) -> Observation:
        """Calls the piece, or `run` in its place."""

        slope = poison.slope if poison else 0

        def poisoned(tensor: Tensor) -> Tensor:
            return poison.applied(tensor, self.count) if poison else tensor

        def on_lookup(ids: Tensor, vectors: Tensor) -> Tensor:
            # An integer can't be NaN, so the vectors that it looks up are.
            has_rows = len(ids.shape) > 1 and ids.shape[0] == self.count
            return poisoned(vectors) if has_rows else vectors

        def call(reads: dict[int, Variable]) -> Any:
            on_inputs = functools.partial(run or self._piece.run, inputs)
            return backend.slices.refusing_hidden(on_inputs, reads)[0]

        note = functools.partial(setattr, self)
        hooks = [
            *backend.slices.on_custom_gradient(
                lambda: note("has_custom_gradient", True)
            ),
            *backend.slices.no_draws(lambda: note("draws_elsewhere", True), slope),
            graph.on_lookup(on_lookup),
        ]
        pairs = zip(self._rows_of(self._inputs, rows), self._piece.is_row, strict=True)
        inputs = [poisoned(x) if is_row else x for x, is_row in pairs]
        values = [
            x if self._records else ops.stop_gradient(x) for x in self._values.values()
        ]
        weights = zip(self._variables.values(), values, strict=True)
        result = call_with(hooks, observe, self._piece, call, weights, slope)
        self.adds_loss |= result.adds_loss
        self._include(result.variables.values())
        return result


def switches_outside_keras(piece: Piece) -> list[Any]:
    variables = (v for x in piece.inside() for v in backend.slices.own_variables(x))
    return list(filter(_is_one_number, variables))


def _is_one_number(variable: Any) -> bool:
    return math.prod(variable.shape) == 1 and ops.dtype(variable) != "string"


def is_small_state(variable: Variable) -> bool:
    """Whether it may be a seed or a moving statistic, which any call can change."""
    return not variable.trainable and len(variable.shape) < 2


def summary_of(tensor: Tensor) -> Any:
    """The tensor on the host. Its last axes are sketched until its rows are short.

    A NaN stays in its row, and an infinity, as in a masked score, doesn't become one.
    """
    if not is_float(tensor):
        return np.asarray(ops.convert_to_numpy(tensor))
    shape = tuple(tensor.shape)
    rank = sum(math.prod(shape[1 : i + 1]) <= _SHORT_ROW for i in range(len(shape)))
    if rank == len(shape):
        return on_host(tensor)
    wide = (
        ops.cast(tensor[i : i + 1], sum_dtype(tensor.dtype)) for i in range(shape[0])
    )
    return np.concatenate([on_host(sketch(ops.clip(x, -1e9, 1e9), rank)) for x in wide])
