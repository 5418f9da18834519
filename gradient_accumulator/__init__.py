"""Train at the memory of a small batch and get the weights of the large one."""

__version__ = "2.0.0"

from gradient_accumulator import testing
from gradient_accumulator._checks import InexactWarning
from gradient_accumulator._engine.update.gradient_sum import GradientSum
from gradient_accumulator.clippers import (
    Clipper,
    get_clipper,
    list_clippers,
    register_clipper,
)
from gradient_accumulator.compat import (
    AccumBatchNormalization,
    GradientAccumulateModel,
    GradientAccumulateOptimizer,
    adaptive_clip_grad,
    compute_norm,
    replace_batchnorm_layers,
    unitwise_norm,
)
from gradient_accumulator.normalization import (
    AccumulatingBatchNormalization,
    get_normalization,
    list_normalizations,
    register_normalization,
    share_weights,
)
from gradient_accumulator.optimizers import MovingAverage, MultiOptimizer
from gradient_accumulator.strategies import (
    AccumulatingOptimizer,
    FlushWindow,
    get_accumulator,
    list_strategies,
    register_strategy,
    unwrap,
)
from gradient_accumulator.testing._verify import verify

__all__ = [
    "AccumBatchNormalization",
    "AccumulatingBatchNormalization",
    "AccumulatingOptimizer",
    "Clipper",
    "FlushWindow",
    "GradientAccumulateModel",
    "GradientAccumulateOptimizer",
    "GradientSum",
    "InexactWarning",
    "MovingAverage",
    "MultiOptimizer",
    "adaptive_clip_grad",
    "compute_norm",
    "get_accumulator",
    "get_clipper",
    "get_normalization",
    "list_clippers",
    "list_normalizations",
    "list_strategies",
    "register_clipper",
    "register_normalization",
    "register_strategy",
    "replace_batchnorm_layers",
    "share_weights",
    "testing",
    "unitwise_norm",
    "unwrap",
    "verify",
]
