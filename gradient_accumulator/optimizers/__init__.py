"""The base of the optimizer wrappers; per-layer and averaging optimizers."""

from gradient_accumulator.optimizers._moving_average import MovingAverage
from gradient_accumulator.optimizers._multi import MultiOptimizer
from gradient_accumulator.optimizers._wrapper import OptimizerWrapper, get_optimizer
