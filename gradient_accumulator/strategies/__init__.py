"""The strategies, and `get_accumulator`, which picks one."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, overload

import keras

from gradient_accumulator._checks import check_options, refuse_keras_2
from gradient_accumulator._engine.update.monitor import MonitorLike
from gradient_accumulator._schedule import Schedule, StepsLike
from gradient_accumulator.clippers import ClipperLike
from gradient_accumulator.normalization import (
    AccumulatingBatchNormalization,
    NormalizationLike,
)
from gradient_accumulator.strategies import _layer, model
from gradient_accumulator.strategies._contract import (
    list_strategies,
    register_strategy,
    registry,
    unwrap,
)
from gradient_accumulator.strategies.model._settings import STEPS_HINT
from gradient_accumulator.strategies.optimizer import AccumulatingOptimizer, FlushWindow

__all__ = ["AccumulatingOptimizer", "FlushWindow", "get_accumulator", "unwrap"]
__all__ += ["list_strategies", "register_strategy"]

L = TypeVar("L", bound=keras.Layer)
M = TypeVar("M", bound=keras.Model)


@overload
def get_accumulator(
    strategy: Literal["model"],
    target: M,
    *,
    steps: StepsLike = ...,
    micro_batch_size: int | Literal["auto"] | None = ...,
    clipper: ClipperLike | None = ...,
    normalization: NormalizationLike | None = ...,
    coupled_loss: bool | Literal["auto"] = ...,
    skip_nonfinite: bool = ...,
    trim_padding: bool | Callable[[Any], Any] = ...,
    monitor: MonitorLike = ...,
    remat: bool = ...,
) -> M: ...
@overload
def get_accumulator(
    strategy: Literal["optimizer"],
    target: keras.Optimizer | str | dict[str, Any] | None = ...,
    *,
    steps: StepsLike,
    clipper: ClipperLike | None = ...,
    reduction: Literal["mean", "sum"] = ...,
    skip_nonfinite: bool = ...,
    monitor: MonitorLike = ...,
) -> AccumulatingOptimizer: ...
@overload
def get_accumulator(
    strategy: Literal["layer"],
    target: L,
    *,
    micro_batch_size: int,
    normalization: NormalizationLike | None = ...,
    remat: bool = ...,
) -> L: ...
@overload
def get_accumulator(
    strategy: Literal["layer"], target: None = ..., *, steps: int
) -> AccumulatingBatchNormalization: ...
@overload
def get_accumulator(
    strategy: Literal["layer"],
    target: keras.Layer | None = ...,
    *,
    steps: int = ...,
    normalization: NormalizationLike | None = ...,
) -> keras.Layer: ...
@overload
def get_accumulator(strategy: str, target: Any = ..., **options: Any) -> Any: ...
def get_accumulator(strategy: str, target: Any = None, **options: Any) -> Any:
    """Makes a model, an optimizer or a layer train in windows.

    Args:
        strategy: ``"model"``, ``"optimizer"``, ``"layer"``, or a plugin's name.
        target: What to accumulate. Bad arguments leave it untouched.
        **options: The strategy's options; see :doc:`/strategies`.

    Returns:
        An object of the target's kind, to use in its place.
    """
    function = registry.get(strategy)
    check_options(f"the {strategy!r} strategy", function, options, skip=1)
    refuse_keras_2("target", target)
    _check_steps(function, options)
    result = function(target, **options)
    # A strategy that follows a schedule gives the current number as its `steps`.
    is_scheduled = isinstance(options.get("steps"), Mapping)
    if is_scheduled and isinstance(getattr(result, "steps", None), Mapping):
        raise ValueError(
            f"The {strategy!r} strategy follows no schedule, so `steps` must be a "
            f"number. Received: steps={options['steps']!r}."
        )
    return result


def _check_steps(function: Callable[..., Any], options: dict[str, Any]) -> None:
    """Checks `steps` on behalf of any strategy, whose own default is always allowed."""
    parameters = inspect.signature(function).parameters
    default = getattr(parameters.get("steps"), "default", inspect.Parameter.empty)
    if (steps := options.get("steps", default)) is default:
        return
    if not (isinstance(steps, str) and steps == default):
        schedule = Schedule(steps, STEPS_HINT * ("micro_batch_size" in parameters))
        options["steps"] = (
            schedule.most if schedule.is_constant else dict(schedule.pairs)
        )
