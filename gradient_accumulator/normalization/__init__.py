"""Normalizations: the contract, the layers, and converting a model."""

from gradient_accumulator.normalization._built_in import share_weights
from gradient_accumulator.normalization._contract import (
    Normalization,
    NormalizationLike,
    get_normalization,
    list_normalizations,
    register_normalization,
)
from gradient_accumulator.normalization._convert import convert, to_stock
from gradient_accumulator.normalization._delegation import install, run_in_place
from gradient_accumulator.normalization._layers import AccumulatingBatchNormalization
