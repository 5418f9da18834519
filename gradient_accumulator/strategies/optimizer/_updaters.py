"""Lets the engine clip, monitor and skip with the settings of a step's optimizers."""

from collections.abc import Iterator, Sequence
from typing import Any

from gradient_accumulator._backends import backend
from gradient_accumulator._backends.protocols import Grads
from gradient_accumulator._engine.update.monitor import Monitor
from gradient_accumulator._engine.update.updater import Updater
from gradient_accumulator._keras.optimizers import built_variables
from gradient_accumulator._keras.step_optimizers import accumulators
from gradient_accumulator._kernel import Variable
from gradient_accumulator.strategies.optimizer._link import Accumulator, link_of


class OptimizersUpdater(Updater):
    """Has no state, and passes each gradient to the updater of its own optimizer.

    A window is skipped as a whole, if any of the optimizers has `skip_nonfinite`.
    """

    def __init__(self, optimizers: list[Accumulator]) -> None:
        self._optimizers = optimizers
        self._each = [link_of(x).updater for x in optimizers]
        self.skip_nonfinite = any(x.skip_nonfinite for x in self._each)
        self.monitor = self._each[0].monitor if optimizers else Monitor(None)

    @property
    def clipper(self) -> Any:  # type: ignore[override]
        return next((x.clipper for x in self._each if x.clipper), None)

    @property
    def version(self) -> int:  # type: ignore[override]
        return sum(x.version for x in self._each)

    @property
    def variables(self) -> list[Variable]:
        return [v for x in self._each for v in x.variables]

    @property
    def saved(self) -> list[Variable]:
        return [v for x in self._each for v in x.saved]

    @property
    def skipped_windows(self) -> int:
        return sum(x.skipped_windows for x in self._each)

    @property
    def reads_gradients(self) -> bool:
        return any(x.reads_gradients for x in self._each)

    def build(self, variables: Sequence[Variable]) -> None:
        """Each optimizer builds its own, for its own variables."""

    def spare_sums(self, variables: Sequence[Variable]) -> dict[int, Variable]:
        """An optimizer's sums are idle while the engine runs, so no more are made."""
        spare: dict[int, Variable] = {}
        for optimizer in (x for x in self._optimizers if x.built):
            own = _positions(optimizer, variables)
            places = backend.gradients.positions(optimizer, [variables[i] for i in own])
            sums = link_of(optimizer).window.sums.variables_at(places)
            spare |= dict(zip(own, sums, strict=True))
        return spare

    def start_window(self) -> None:
        for updater in self._each:
            updater.start_window()

    def count_skipped(self) -> None:
        for optimizer in self._optimizers:
            if optimizer.skip_nonfinite and optimizer.built:
                link_of(optimizer).updater.count_skipped()

    def measure(
        self, optimizer: Any, gradients: Grads, variables: Any, spread: Any = None
    ) -> None:
        for updater, own in _shares(optimizer, variables):
            parts = [gradients[i] for i in own], [variables[i] for i in own]
            updater.measure(optimizer, *parts, spread)

    def clip(
        self, optimizer: Any, gradients: Grads, variables: Sequence[Variable]
    ) -> Grads:
        gradients = list(gradients)
        for updater, own in _shares(optimizer, variables):
            parts = [gradients[i] for i in own], [variables[i] for i in own]
            for position, new in zip(own, updater.clip(optimizer, *parts), strict=True):
                gradients[position] = new
        return gradients


def _shares(outer: Any, variables: Any) -> Iterator[tuple[Updater, list[int]]]:
    for optimizer in accumulators(outer):
        yield link_of(optimizer).updater, _positions(optimizer, variables)


def _positions(optimizer: Accumulator, variables: Sequence[Variable]) -> list[int]:
    """Those of the variables that this optimizer trains."""
    identity = backend.gradients.identity
    own = set(map(identity, built_variables(optimizer)))
    return [i for i, variable in enumerate(variables) if identity(variable) in own]
