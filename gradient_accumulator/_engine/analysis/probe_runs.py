"""Runs a piece of the model on made-up samples, and leaves no trace of that."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.slices import refuse_draw
from gradient_accumulator._backends.traces import Spec
from gradient_accumulator._engine import messages
from gradient_accumulator._engine.analysis import harness
from gradient_accumulator._engine.analysis.pieces import Piece, Template
from gradient_accumulator._engine.analysis.sketch import fingerprint, sketch
from gradient_accumulator._keras import (
    Sandbox,
    attributes,
    batch_norm,
    call_with,
    calls,
    graph,
    losses,
    random,
)
from gradient_accumulator._kernel import Tensor, Variable, dot, is_float


class PieceFailed(Exception):
    """The piece has raised an error. Any other error in a probe is the probe's own."""


@contextlib.contextmanager
def running_piece() -> Iterator[None]:
    """Turns the block's errors into `PieceFailed`, if they tell of the piece."""
    try:
        yield
    except Exception as error:
        if harness.is_fatal(error):
            raise
        raise PieceFailed(messages.summary(error)) from error


class ProbeResult(NamedTuple):
    """What one call gave. Variables are keyed by their ids."""

    outputs: Template
    values: list[Any]
    writes: dict[int, Any]
    # The shapes that each generator drew. The framework's own has the key 0.
    draws: dict[int, list[tuple[int, ...]]]
    norms: list[keras.Layer]
    adds_loss: bool
    has_custom_gradient: bool
    # The tensors that the layers held as attributes afterwards.
    kept: list[Tensor]


class ProbeRuns:
    """Has `count` samples like `specs`, with `length` for any size that isn't known."""

    def __init__(
        self, piece: Piece, count: int, specs: Sequence[Spec], length: int
    ) -> None:
        self._piece, self.count = piece, count
        self.layers = piece.inside()
        self.is_narrow = any("16" in str(layer.compute_dtype) for layer in self.layers)
        self.is_narrow |= backend.devices.is_autocasting()
        # These are loose, so that rounding never counts. The NaNs find what is faint.
        self.tolerance = 5e-2 if self.is_narrow else 1e-3
        self._rng = np.random.default_rng(0)
        self._inputs = []
        for spec, is_row in zip(specs, piece.is_row, strict=True):
            shape = [length if size is None else size for size in spec.shape]
            shape = [count, *shape[1:]] if is_row else shape
            self._inputs.append(self._made_up(shape, spec.dtype))
        # The layers' variables, and any others that a run has read.
        self.variables: dict[int, Variable] = {}
        self._values: dict[int, Tensor] = {}
        self._include([v for layer in piece.layers for v in layer.variables])

    def _made_up(self, shape: Any, dtype: Any, scale: float = 1) -> Tensor:
        """Values that suit a logarithm, a probability, an index and a mask alike."""
        dtype = keras.backend.standardize_dtype(dtype)
        values = np.asarray(self._rng.uniform(0.1, 0.9, tuple(shape)))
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

    def _include(self, variables: Sequence[Variable]) -> None:
        for v in variables:
            if id(v) not in self.variables:
                value = backend.slices.saved(v, may_change=is_small_state(v))
                if value is None:
                    value = self._made_up(v.shape, v.dtype, 1 / np.prod(v.shape[:-1]))
                self.variables[id(v)], self._values[id(v)] = v, value

    def run(
        self, rows: slice = slice(None), spared: int | None = None, slope: int = 0
    ) -> ProbeResult:
        """Runs these rows, or all of them with NaN in all but the `spared` one."""
        result = self._call(rows, spared, slope)
        writes = {key: _array(value) for key, value in result.writes.items()}
        return result._replace(values=list(map(_array, result.values)), writes=writes)

    def has_other_sources(self, rows: slice) -> bool:
        """Whether gradients flow into something that slicing wouldn't pass them to."""
        known = list(self._values.values())
        return backend.slices.has_other_sources(lambda: self._call(rows).values, known)

    def gradients(self, rows: slice, scale: float, with_inputs: bool) -> Any:
        """Pushes back a fixed gradient for these rows, times `scale`.

        Returns a fingerprint of what each input and each trained variable gets.
        """
        floats = [i for i, x in enumerate(self._inputs) if with_inputs and is_float(x)]
        trained = [v for v in self.variables.values() if v.trainable and is_float(v)]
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

        return np.array(list(map(_array, self._call(rows, run=differentiate).values)))

    def _rows_of(self, inputs: list[Tensor], rows: slice) -> list[Tensor]:
        """These are copies, as the piece may change its inputs in place."""
        pairs = zip(inputs, self._piece.is_row, strict=True)
        return [ops.copy(x[rows] if is_row else x) for x, is_row in pairs]

    def _call(
        self, rows: slice, spared: int | None = None, slope: int = 0, run: Any = None
    ) -> ProbeResult:
        """Calls the piece, or `run` in its place."""
        draws: dict[int, list[tuple[int, ...]]] = {}
        norms: list[keras.Layer] = []
        added: list[Tensor] = []
        custom: list[None] = []

        def poisoned(tensor: Tensor) -> Tensor:
            if spared is None or not is_float(tensor):
                return tensor
            factors = np.where(np.arange(self.count) == spared, 1, np.nan)
            factors = factors.reshape(-1, *[1] * (len(tensor.shape) - 1))
            return tensor * ops.cast(factors.astype("float32"), tensor.dtype)

        def on_lookup(ids: Tensor, vectors: Tensor) -> Tensor:
            # An integer can't be NaN, so the vectors that it looks up are.
            has_rows = len(ids.shape) > 1 and ids.shape[0] == self.count
            return poisoned(vectors) if has_rows else vectors

        def on_norm(layer: keras.Layer, inputs: Tensor, mask: Any) -> Tensor:
            norms.append(layer)
            return _by_own_size(inputs)

        def on_draw(seed: Variable, shape: tuple[int, ...]) -> None:
            draws.setdefault(id(seed), []).append(shape)

        hooks = [
            *random.predictable(on_draw, slope),
            *backend.slices.no_dropout(lambda: draws.update({0: []})),
            *backend.slices.on_custom_gradient(lambda: custom.append(None)),
            *backend.slices.inlining(),
            *random.on_python_draw(refuse_draw),
            batch_norm.on_training_call(on_norm),
            losses.instead_of_add_loss(added.append),
            graph.on_lookup(on_lookup),
        ]
        pairs = zip(self._rows_of(self._inputs, rows), self._piece.is_row, strict=True)
        inputs = [poisoned(x) if is_row else x for x, is_row in pairs]
        weights = zip(self.variables.values(), self._values.values(), strict=True)
        # `harness.restoring` has set the RNG state aside, for all runs together.
        with (
            harness.sandboxed(weights, keeps_rng_state=False) as sandbox,
            running_piece(),
        ):
            run = functools.partial(call_with, hooks, run or self._piece.run, inputs)
            outputs, _ = backend.slices.refusing_hidden(run, sandbox.reads)
        self._include(
            [*sandbox.reads.values(), *(v for x in norms for v in x.variables)]
        )
        writes = {id(variable): value for variable, value in sandbox.writes}
        held = (x for layer in self.layers for x in attributes.held(layer))
        kept = list(filter(attributes.is_tensor, held))
        flags = bool(added), bool(custom)
        return ProbeResult(*Template.of(outputs), writes, draws, norms, *flags, kept)


def is_small_state(variable: Variable) -> bool:
    """Whether it may be a seed or a moving statistic, which any call can change."""
    return not variable.trainable and len(variable.shape) < 2


def _by_own_size(inputs: Tensor) -> Tensor:
    """Stands in for batch norm, whose fresh statistics would let values overflow."""
    wide = ops.cast(inputs, "float32")
    axes = list(range(1, len(inputs.shape)))
    size = ops.mean(ops.square(wide), axes, keepdims=True)
    return ops.cast(wide * ops.rsqrt(size + 1e-3), inputs.dtype)


def _array(tensor: Tensor) -> Any:
    array = np.asarray(ops.convert_to_numpy(tensor))
    # NumPy can't compare bfloat16, whose kind of dtype is "V".
    return array.astype("float64") if array.dtype.kind in "fV" else array
