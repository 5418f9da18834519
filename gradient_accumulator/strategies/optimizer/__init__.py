"""The optimizer strategy."""

from typing import Any

from gradient_accumulator._engine.update.monitor import MonitorLike
from gradient_accumulator._schedule import StepsLike
from gradient_accumulator.clippers import ClipperLike
from gradient_accumulator.optimizers import get_optimizer
from gradient_accumulator.strategies._contract import register_strategy
from gradient_accumulator.strategies.optimizer._flush import FlushWindow
from gradient_accumulator.strategies.optimizer._optimizer import AccumulatingOptimizer


@register_strategy("optimizer")
def optimizer_strategy(
    target: Any = None,
    *,
    steps: StepsLike,
    clipper: ClipperLike | None = None,
    reduction: str = "mean",
    skip_nonfinite: bool = False,
    monitor: MonitorLike = None,
) -> AccumulatingOptimizer:
    inner = get_optimizer("target", "rmsprop" if target is None else target)
    return AccumulatingOptimizer(
        inner,
        steps=steps,
        clipper=clipper,
        reduction=reduction,
        skip_nonfinite=skip_nonfinite,
        monitor=monitor,
    )
