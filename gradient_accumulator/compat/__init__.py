"""The API of GradientAccumulator 0.5.2, as adapters over this library."""

from gradient_accumulator.compat._agc import (
    adaptive_clip_grad,
    compute_norm,
    unitwise_norm,
)
from gradient_accumulator.compat._layers import (
    AccumBatchNormalization,
    replace_batchnorm_layers,
)
from gradient_accumulator.compat._model import GradientAccumulateModel
from gradient_accumulator.compat._optimizer import GradientAccumulateOptimizer
