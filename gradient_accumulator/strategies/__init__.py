"""The strategies, and `get_accumulator`, which picks one."""

from gradient_accumulator.strategies import _layer, model  # noqa: F401
from gradient_accumulator.strategies._contract import (
    list_strategies,
    register_strategy,
    unwrap,
)
from gradient_accumulator.strategies._get import get_accumulator
from gradient_accumulator.strategies.optimizer import AccumulatingOptimizer, FlushWindow

__all__ = [
    "AccumulatingOptimizer",
    "FlushWindow",
    "get_accumulator",
    "list_strategies",
    "register_strategy",
    "unwrap",
]
