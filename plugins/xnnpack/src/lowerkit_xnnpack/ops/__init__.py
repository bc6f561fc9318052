"""The rules: for each op, one function that decides and emits."""

from lowerkit_xnnpack.ops import (
    activations,
    attention,
    binary,
    convolution,
    matrices,
    norms,
    pooling,
    quantized,
    recurrent,
    reductions,
    resizing,
    views,
)
from lowerkit_xnnpack.ops.table import rule

__all__ = [
    "activations",
    "attention",
    "binary",
    "convolution",
    "matrices",
    "norms",
    "pooling",
    "quantized",
    "recurrent",
    "reductions",
    "resizing",
    "rule",
    "views",
]
