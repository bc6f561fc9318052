"""The rules: for each op, one function that decides and emits."""

from lowerkit_coreml.ops import (
    activations,
    attention,
    binary,
    indexing,
    layers,
    norms,
    pooling,
    recurrent,
    reductions,
    views,
)
from lowerkit_coreml.ops.table import rule

__all__ = [
    "activations",
    "attention",
    "binary",
    "indexing",
    "layers",
    "norms",
    "pooling",
    "recurrent",
    "reductions",
    "rule",
    "views",
]
