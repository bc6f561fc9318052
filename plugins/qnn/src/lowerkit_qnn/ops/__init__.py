"""The rules: for each op, one function that decides and emits."""

from lowerkit_qnn.ops import (
    activations,
    attention,
    binary,
    convolution,
    matrices,
    norms,
    pooling,
    quantized,
    reductions,
    views,
)
from lowerkit_qnn.ops.table import rule

__all__ = [
    "activations",
    "attention",
    "binary",
    "convolution",
    "matrices",
    "norms",
    "pooling",
    "quantized",
    "reductions",
    "rule",
    "views",
]
