"""The strategy contract, one function per clause."""

import dataclasses
import warnings
from typing import Any

import keras
import numpy as np

from gradient_accumulator._checks import InexactWarning, check_choice
from gradient_accumulator._keras.graph import all_layers
from gradient_accumulator.strategies import get_accumulator, unwrap
from gradient_accumulator.strategies._contract import registry
from gradient_accumulator.testing._clauses import (
    agree,
    arrays,
    draw,
    enforce,
    reloaded,
    require,
)

_KINDS = {"optimizer": keras.Optimizer, "layer": keras.Layer, "model": keras.Model}
_STEPS, _SIZE = 4, 3


@dataclasses.dataclass
class _Setup:
    """Applies the strategy to one part of a small compiled model."""

    name: str
    kind: str
    options: dict[str, Any]

    def target(self) -> Any:
        if self.kind == "optimizer":
            return _optimizer()
        if self.kind == "layer":
            return keras.layers.BatchNormalization(momentum=0.5)
        return _network([])

    def apply(self, target: Any) -> Any:
        return get_accumulator(self.name, target, **{**self.options, "steps": _STEPS})

    def model(self, accumulates: bool = True) -> keras.Model:
        part = self.apply(self.target()) if accumulates else self.target()
        model = (
            part if self.kind == "model" else _network([part] * (self.kind == "layer"))
        )
        model.compile(part if self.kind == "optimizer" else _optimizer(), "mse")
        return model

    def promised(self, model: keras.Model) -> Any:
        """What must match the large batch's: for a layer, its moving statistics."""
        weights = model.non_trainable_weights if self.kind == "layer" else model.weights
        return np.concatenate([weight.ravel() for weight in arrays(weights)])


def check_strategy(name: str, /, *, target: str | None = None, **options: Any) -> None:
    """Checks a strategy against :doc:`its contract </contracts/strategy>`.

    Args:
        name: The strategy's name.
        target: What it takes: ``"optimizer"``, ``"layer"`` or ``"model"``. By
            default, the first of these that it accepts.
        **options: The strategy's options, other than ``steps``.

    Raises:
        AssertionError: Listing every clause that is broken.
    """
    registry.get(name)
    kinds = (
        _KINDS if target is None else [check_choice("target", target, tuple(_KINDS))]
    )
    setups = [_Setup(name, kind, options) for kind in kinds]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InexactWarning)
        setup = next(filter(_is_accepted, setups), setups[-1])
        enforce(f"The strategy {name!r}", CLAUSES, setup)


def _is_accepted(setup: _Setup) -> bool:
    try:
        setup.apply(setup.target())
    except Exception:
        return False
    return True


def _optimizer() -> keras.Optimizer:
    # With a schedule, a strategy that counts micro-batches as updates goes wrong.
    return keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.2, 6), 0.9)


def _network(first: list[keras.Layer]) -> keras.Model:
    dense = [keras.layers.Dense(4, "tanh"), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((5,)), *first, *dense])
    for seed, weight in enumerate(w for layer in dense for w in layer.weights):
        weight.assign(draw(weight.shape, seed))
    return model


def _fit(model: keras.Model, batch_size: int) -> None:
    x, y = draw((3 * _STEPS * _SIZE, 5), 0), draw((3 * _STEPS * _SIZE, 2), 1)
    model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0)


def keeps_kind(setup: _Setup) -> None:
    result = setup.apply(setup.target())
    require(
        isinstance(result, _KINDS[setup.kind]), f"{result!r} is no Keras {setup.kind}"
    )


def adds_no_weights(setup: _Setup) -> None:
    counts = setup.model().count_params(), setup.model(accumulates=False).count_params()
    require(counts[0] == counts[1], f"it has {counts[0]} parameters, not {counts[1]}")


def exact(setup: _Setup) -> None:
    ours, large = setup.model(), setup.model(accumulates=False)
    start = setup.promised(large)
    _fit(ours, _SIZE)
    _fit(large, _STEPS * _SIZE)
    goal = setup.promised(large)
    error = np.linalg.norm(setup.promised(ours) - goal) / np.linalg.norm(goal - start)
    require(error <= 1e-5, f"it is {error:.1e} from the large batch; the limit is 1e-5")


def unwraps(setup: _Setup) -> None:
    plain = unwrap(setup.apply(setup.target()))
    parts = all_layers(plain) if isinstance(plain, keras.Layer) else [plain]
    foreign = [p for p in parts if not type(p).__module__.startswith("keras.")]
    require(not foreign, f"`unwrap` left {foreign}; define `without_accumulation()`")


def survives_saving(setup: _Setup) -> None:
    model = setup.model()
    _fit(model, _SIZE)
    if setup.kind == "optimizer":
        # Its windows run on from call to call, so a file must hold an open one.
        model.train_on_batch(draw((_SIZE, 5), 2), draw((_SIZE, 2), 3))
    loaded = reloaded(model)
    for one in (model, loaded):
        _fit(one, _SIZE)
    is_same = agree(arrays(loaded.weights), arrays(model.weights))
    require(is_same, "the loaded model goes on to other weights")


CLAUSES = [
    keeps_kind,
    adds_no_weights,
    exact,
    unwraps,
    survives_saving,
]
