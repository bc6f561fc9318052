"""Scaled dot-product attention, whole."""

import math

import torch

from lowerkit.plugin import require, static
from lowerkit_xnnpack.arithmetic import FLOAT_MAX, clamp, in_float32, maximum
from lowerkit_xnnpack.contraction import matmul, total
from lowerkit_xnnpack.graph import Value, with_rank
from lowerkit_xnnpack.movement import reshape, unsqueeze
from lowerkit_xnnpack.ops.reductions import softmax_along
from lowerkit_xnnpack.ops.table import aten, rule

# Added to a score, this leaves it no weight, and unlike -inf gives no NaN when a whole row has it.
_LEFT_OUT = -1e30


@rule(aten.scaled_dot_product_attention.default, preserve=True)
@in_float32
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    require(not dropout_p, f"dropout_p={dropout_p}: XNNPACK has no random numbers")
    if scale is None:
        scale = 1 / math.sqrt(static(query.shape[-1], "its scale depends on a dynamic size"))
    if enable_gqa and not query.shape[-3] == key.shape[-3] == value.shape[-3]:
        return _grouped(query, key, value, mask, is_causal, scale)
    scores = matmul(query * scale, key.transpose(-2, -1))
    if is_causal:
        scores += _causal(scores)
    if mask is None:
        return matmul(softmax_along(scores, -1), value)
    # All of this depends on the mask alone, so layers that share a mask share the nodes.
    bias, attends = _bias(mask.unexpanded or mask)
    return matmul(softmax_along(scores + bias, -1), value) * attends


def _bias(mask: Value) -> tuple[Value, Value]:
    """What to add to the scores, and for each row 1, or 0 if it is fully masked: PyTorch gives zeros for those."""
    if mask.dtype == torch.bool:
        kept = mask.to(torch.float32)
        return (1 - kept) * _LEFT_OUT, clamp(total(kept, [-1]), high=1)
    kept = clamp(mask * 0.5 + FLOAT_MAX, 0, 1)  # 0 only for -inf.
    attends = clamp(total(kept, [-1]), high=1)
    return maximum(mask, 1 - 1 / (1 - attends)), attends


def _causal(scores: Value) -> Value:
    sizes = [
        static(size, "is_causal needs a mask of dynamic size, which a delegate cannot make")
        for size in scores.shape[-2:]
    ]
    row, column = (scores.graph.constant(torch.arange(float(size))) for size in sizes)
    return clamp(column - unsqueeze(row, 1), 0, 1) * _LEFT_OUT


def _grouped(query: Value, key: Value, value: Value, mask: Value | None, is_causal: bool, scale: float) -> Value:
    """The queries of a group get a dim of their own, over which keys and values broadcast without a copy."""
    *batch, heads, length, _ = query.shape
    groups = static(key.shape[-3], "its head count is dynamic")
    require(groups == value.shape[-3] and query.is_static(-3), "its keys and values have different head counts")

    def split(x: Value) -> Value:
        x = with_rank(x, max(x.rank, 3))
        outer = groups if x.shape[-3] != 1 else 1
        return reshape(x, (*x.shape[:-3], outer, x.shape[-3] // outer, *x.shape[-2:]))

    y = attention(split(query), split(key), split(value), mask and split(mask), 0, is_causal, scale, False)
    return reshape(y, (*batch, heads, length, y.shape[-1]))
