"""The rules: for each op, one function that decides and emits."""

from lowerkit_nxp.ops import activations, binary, convolution, matrices, pooling, reductions, views
from lowerkit_nxp.ops.table import rule

__all__ = ["activations", "binary", "convolution", "matrices", "pooling", "reductions", "rule", "views"]
