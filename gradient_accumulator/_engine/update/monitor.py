"""Logs of what each update did."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from keras import ops

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._checks import MONITORED, check_choice
from gradient_accumulator._engine.update.noise import Spread
from gradient_accumulator._keras import read, state_variable
from gradient_accumulator._kernel import Logs, Tensor, Variable
from gradient_accumulator.clippers import Clipper
from gradient_accumulator.clippers._contract import logs_of

MonitorLike = str | Iterable[str] | None
# The noise scale grows as a model learns, so in a long epoch its averages must forget.
_MEMORY = 100
# A clipper that rescales by about 1 moves a gradient by less than this share.
_ROUNDING = 1e-6


class Monitor:
    """The ``monitor`` attribute of an accumulating model or optimizer."""

    def __init__(self, names: MonitorLike) -> None:
        requested: Any = () if names is None else names
        is_many = isinstance(requested, list | tuple | set | frozenset)
        requested = requested if is_many else [requested]
        chosen = {check_choice("monitor", name, MONITORED) for name in requested}
        self.names = [name for name in MONITORED if name in chosen]
        self.clipper: Clipper | None = None
        self._values: dict[str, Variable] = {}
        # The updates, and those of them that were clipped.
        self._counts: Variable = None
        # The windows that gave an estimate, with their mean noise and mean signal.
        self._means: Variable = None

    def result(self) -> Logs:
        """The logs, as scalar tensors by name. There are none before it is built."""
        return {name: read(variable) for name, variable in self.logs().items()}

    def reset_state(self) -> None:
        """Starts the averages anew. The results stand until the next update."""
        backend.buffers.clear(self._averages())

    def logs(self) -> dict[str, Variable]:
        return {**self._values, **(logs_of(self.clipper) if self.clipper else {})}

    @property
    def measures_noise(self) -> bool:
        return "noise_scale" in self.names

    @property
    def variables(self) -> list[Variable]:
        return [*self._values.values(), *self._averages()]

    def _averages(self) -> list[Variable]:
        return [x for x in (self._counts, self._means) if x is not None]

    def build(self) -> None:
        if self._values:
            return
        for name in self.names:
            start = backend.buffers.nans if name == "noise_scale" else "zeros"
            self._values[name] = state_variable((), "float32", name, initializer=start)
        if "clipped" in self.names:
            self._counts = state_variable((2,), "float32", "clip_counts")
        if self.measures_noise:
            self._means = state_variable((3,), "float32", "noise_means")

    def blank(self, name: str) -> None:
        self._values[name].assign(backend.buffers.nans((), "float32"))

    def start_window(self) -> None:
        """From here on, `gradient_norm` is that of all gradients seen, together."""
        if "gradient_norm" in self._values:
            self._values["gradient_norm"].assign(0.0)

    def see_gradients(
        self, gradients: Sequence[Tensor], scale: Tensor, spread: Spread | None = None
    ) -> None:
        """Takes an update's gradients, still multiplied by the loss `scale`."""
        if not (spread or "gradient_norm" in self._values):
            return
        square = backend.gradients.squared_norm(gradients)
        if (norm := self._values.get("gradient_norm")) is not None:
            unscaled = ops.cast(square, "float32") / ops.cast(scale, "float32") ** 2
            norm.assign(ops.sqrt(ops.square(norm.value) + unscaled))
        if spread:
            self._see_noise(*spread.estimate(square, scale))

    def _see_noise(self, noise: Tensor, signal: Tensor, is_valid: Tensor) -> None:
        before, shown = self._means.value, self._values["noise_scale"]
        count = ops.minimum(before[:1] + 1, _MEMORY)
        estimates = ops.cast(ops.stack([noise, signal]), "float32")
        means = before[1:] + (estimates - before[1:]) / count
        # Where noise hides the true gradient, its estimate may be zero or less.
        ratio = means[0] / ops.maximum(means[1], 0)
        self._means.assign(ops.where(is_valid, ops.concatenate([count, means]), before))
        # An earlier epoch's value must not stand in for one that has no estimate.
        so_far = ops.where(before[0] > 0, shown.value, math.nan)
        shown.assign(ops.where(is_valid, ratio, so_far))

    def watch(self, clipper: Clipper, gradients: Grads, variables: Any) -> Grads:
        """Returns the clipped gradients, and counts whether they have changed."""
        if self._counts is None:
            return clipper(gradients, variables)
        # On torch, a clipper may write into the tensors that it is given.
        originals = [ops.copy(x) for x in gradients if x is not None]
        clipped = clipper(gradients, variables)
        pairs = zip(originals, (x for x in clipped if x is not None), strict=True)
        self._count(originals, [old - ops.cast(new, old.dtype) for old, new in pairs])
        return clipped

    def _count(self, gradients: list[Tensor], moves: list[Tensor]) -> None:
        square, moved = map(backend.gradients.squared_norm, (gradients, moves))
        flags = ops.stack([ops.isfinite(square), moved > _ROUNDING**2 * square])
        counts = self._counts.value + ops.cast(flags, "float32")
        self._counts.assign(counts)
        self._values["clipped"].assign(ops.divide_no_nan(counts[1], counts[0]))


def joined(logs: Logs, added: Logs) -> Logs:
    """A step's logs and the monitor's. Where both have a name, the step keeps it."""
    for name in logs.keys() & added.keys():
        warnings.warn(
            f"The model logs {name!r} itself, which hides the accumulation's log of "
            "that name. Rename yours, or read `monitor.result()`.",
            stacklevel=2,
        )
    return logs | {name: x for name, x in added.items() if name not in logs}
