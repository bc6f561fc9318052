"""Scaled dot-product attention, whole."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from lowerkit.plugin import arguments, concat, example, narrow, require, static
from lowerkit_xnnpack.arithmetic import FLOAT_MAX, clamp, in_float32, maximum
from lowerkit_xnnpack.contraction import matmul, total
from lowerkit_xnnpack.graph import XnnValue, with_rank
from lowerkit_xnnpack.movement import reshape, unsqueeze
from lowerkit_xnnpack.ops.reductions import softmax_along
from lowerkit_xnnpack.ops.table import aten, rule

# Added to a score, this leaves it no weight, and unlike -inf gives no NaN when a whole row has it.
LEFT_OUT = -1e30
# This leaves room for a score below it, and float16's steps of 32 here absorb most scores, as float32's do there.
_LEFT_OUT_IN_FLOAT16 = -5e4
# Arm takes a float16 under 6e-5 for zero, which a value times one of a thousand weights often is. The core's estimate
# of the error assumes this gain.
_GAIN_IN_FLOAT16 = 64
_ROWS_AT_ONCE = 256


@rule(aten.scaled_dot_product_attention.default, preserve=True)
@in_float32
def attention(
    query: XnnValue,
    key: XnnValue,
    value: XnnValue,
    mask: XnnValue | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> XnnValue:
    require(not dropout_p, f"dropout_p={dropout_p}: XNNPACK has no random numbers")
    if scale is None:
        scale = 1 / math.sqrt(static(query.shape[-1], "its scale depends on a dynamic size"))
    # All of this depends on the mask alone, so layers that share a mask share the nodes.
    bias, attends = mask and (mask.unexpanded or mask), None
    if bias and not _has_finite_mask(query.graph.op):
        bias, attends = _read_mask(bias)
    if is_causal:
        bias = _make_causal_bias(query, key) + (bias or 0)
    grouped = enable_gqa and not query.shape[-3] == key.shape[-3] == value.shape[-3]
    gain = 1
    if query.graph.op_is_float16:
        bias, gain = bias and clamp(bias, low=_LEFT_OUT_IN_FLOAT16), _GAIN_IN_FLOAT16
    with query.graph.marking_for_float16(True):
        y = (_attend_in_groups if grouped else _attend)(query * scale, key, value * gain, bias)
        return y * ((attends or 1) / gain)


def _attend(query: XnnValue, key: XnnValue, value: XnnValue, bias: XnnValue | None) -> XnnValue:
    def whole(query: XnnValue, key: XnnValue, value: XnnValue, bias: XnnValue | None) -> XnnValue:
        return matmul(softmax_along(matmul(query, key.transpose(-2, -1)) + (bias or 0), -1), value)

    def by_head(rows: int, *operands: Any) -> XnnValue:
        """Attend by heads and blocks of rows, so that the scores are still in the CPU's cache when they are used."""
        blocks = [(start, min(rows, length - start)) for start in range(0, length, rows)]
        results = []
        for head in range(heads):
            q, k, v, b = (x and _narrow_unless_broadcast(x, -3, head, 1) for x in operands)
            parts = []
            for start, size in blocks:
                block_query = _narrow_unless_broadcast(q, -2, start, size)
                parts.append(whole(block_query, k, v, b and _narrow_unless_broadcast(b, -2, start, size)))
            results.append(concat(parts, -2))
        return concat(results, -3)

    forms: dict[str, Callable[..., XnnValue]] = {"whole": whole}
    if query.rank == key.rank == value.rank == 4 and query.is_static(1, 2):
        heads, length = map(example, query.shape[1:3])
        forms["by head"] = partial(by_head, length)
        if length > _ROWS_AT_ONCE:
            forms["by head and rows"] = partial(by_head, _ROWS_AT_ONCE)
    return query.graph.choose("attention", forms, query, key, value, bias)


def _narrow_unless_broadcast(x: XnnValue, dim: int, start: int, size: int) -> XnnValue:
    """Narrow `x`, unless it only broadcasts along that dim."""
    return x if x.rank < -dim or x.shape[dim] == 1 else narrow(x, dim, start, size)


def _has_finite_mask(op: Node | None) -> bool:
    """Return whether the attention's mask comes from a clamp, and so has no -inf."""
    mask = op and arguments(op)["attn_mask"]
    if not mask or mask.target is not aten.clamp.default:
        return False
    low = arguments(mask)["min"]
    return isinstance(low, int | float) and low >= LEFT_OUT


def _read_mask(mask: XnnValue) -> tuple[XnnValue, XnnValue]:
    """Return what to add to the scores, and a factor for each row.

    The factor is 1, or 0 for a row that is fully masked, for which PyTorch gives zeros.
    """
    if mask.dtype == torch.bool:
        kept = mask.to(torch.float32)
        return (1 - kept) * LEFT_OUT, clamp(total(kept, [-1]), high=1)
    kept = clamp(mask * 0.5 + FLOAT_MAX, 0, 1)  # 0 only for -inf.
    attends = clamp(total(kept, [-1]), high=1)
    return maximum(mask, 1 - 1 / (1 - attends)), attends


def _make_causal_bias(query: XnnValue, key: XnnValue) -> XnnValue:
    sizes = [
        static(size, "is_causal needs a mask of dynamic size, which a delegate cannot make")
        for size in (query.shape[-2], key.shape[-2])
    ]
    row, column = (query.graph.constant(torch.arange(float(size))) for size in sizes)
    return clamp(column - unsqueeze(row, 1), 0, 1) * LEFT_OUT


def _attend_in_groups(query: XnnValue, key: XnnValue, value: XnnValue, bias: XnnValue | None) -> XnnValue:
    """The queries of a group get a dim of their own, over which keys and values broadcast without a copy."""
    *batch, heads, length, _ = query.shape
    groups = static(key.shape[-3], "its head count is dynamic")
    require(groups == value.shape[-3] and query.is_static(-3), "its keys and values have different head counts")

    def split(x: XnnValue) -> XnnValue:
        x = with_rank(x, max(x.rank, 3))
        outer = groups if x.shape[-3] != 1 else 1
        return reshape(x, (*x.shape[:-3], outer, x.shape[-3] // outer, *x.shape[-2:]))

    y = _attend(split(query), split(key), split(value), bias and split(bias))
    return reshape(y, (*batch, heads, length, y.shape[-1]))
