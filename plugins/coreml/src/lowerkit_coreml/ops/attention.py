"""Scaled dot-product attention, whole."""

import math

import numpy as np
import torch
from coremltools.converters.mil import Builder as mb

from lowerkit.plugin import require, static
from lowerkit_coreml.graph import MilGraph, MilValue, Var, type_name
from lowerkit_coreml.movement import take, with_rank
from lowerkit_coreml.ops.table import aten, rule

# Added to a score, this leaves it no weight, and unlike -inf gives no NaN when a whole row has it.
_LEFT_OUT = {"fp16": -3e4, "fp32": -1e30}
# Beside a mask value below this, float32 keeps nothing of a score either, so a row of such values is an even mix.
_SWALLOWS_SCORES = -(2.0**24)


@rule(aten.scaled_dot_product_attention.default)
def attention(
    graph: MilGraph,
    query: MilValue,
    key: MilValue,
    value: MilValue,
    mask: MilValue | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Var:
    require(not dropout_p, f"dropout_p={dropout_p}: its random numbers would not be PyTorch's")
    usual = 1 / math.sqrt(static(query.shape[-1], "its scale depends on a dynamic size"))
    scale = usual if scale is None else scale
    k, v = (_for_each_head(graph, x, query) if enable_gqa else x.var for x in (key, value))
    q, bias, attends = query.var, None, None
    if mask:
        bias, attends, has_scores = _bias(graph, mask)
        q = q if has_scores is None else mb.mul(x=q, y=has_scores)
    elif is_causal:
        bias = _causal(graph, query, key)
    same_batch = query.rank >= 3 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    # coremltools' own tests expect Core ML's attention op to fail when it has a mask and dynamic shapes.
    safe = bias is None or all(x.is_static() for x in (query, key, value, mask) if x)
    if graph.target >= 18 and same_batch and safe:
        q = q if scale == usual else mb.mul(x=q, y=graph.number(scale / usual))
        y = mb.scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=bias and with_rank(bias, q.rank))
    else:
        scores = mb.matmul(x=mb.mul(x=q, y=graph.number(scale)), y=k, transpose_y=True)
        y = mb.matmul(x=mb.softmax(x=scores if bias is None else mb.add(x=scores, y=bias), axis=-1), y=v)
    return y if attends is None else mb.mul(x=y, y=attends)


def _for_each_head(graph: MilGraph, x: MilValue, query: MilValue) -> Var:
    heads, groups = (static(one.shape[-3], "its head count is dynamic") for one in (query, x))
    return x.var if heads == groups else take(graph, x.var, x.rank - 3, [n * groups // heads for n in range(heads)])


def _bias(graph: MilGraph, mask: MilValue) -> tuple[Var, Var, Var | None]:
    """Return what to add to the scores, and two factors for each row.

    The first is 0 if the row is fully masked, as PyTorch gives zeros for those. The second, if there is one, is 0 if
    the row's mask is finite but so low that its scores do not count.
    """
    low, has_scores = _LEFT_OUT[graph.float], None
    if mask.dtype == torch.bool:
        kept = graph.cast(mask.var, graph.float)
        bias = mb.mul(x=mb.sub(x=graph.number(1), y=kept), y=graph.number(low))
    else:  # In fp16 the lowest float32 would become -inf, which means something else.
        given = mask.source if mask.data is None else mb.const(val=mask.data.float().numpy())
        number = np.float32 if type_name(given) == "fp32" else np.float16
        kept = graph.cast(mb.greater(x=given, y=number(-math.inf)), graph.float)
        if number is np.float32 and graph.float == "fp16":
            # A softmax is the same if its row is shifted. With its largest value at 0, any mask fits in fp16.
            finite = mb.maximum(x=given, y=np.float32(_LEFT_OUT["fp32"]))
            largest = mb.reduce_max(x=finite, axes=[-1], keep_dims=True)
            given = mb.sub(x=finite, y=largest)
            has_scores = graph.cast(mb.greater(x=largest, y=np.float32(_SWALLOWS_SCORES)), "fp16")
        bias = graph.cast(mb.maximum(x=given, y=number(max(low, float(np.finfo(number).min)))), graph.float)
    return bias, mb.reduce_max(x=kept, axes=[-1], keep_dims=True), has_scores


def _causal(graph: MilGraph, query: MilValue, key: MilValue) -> Var:
    """Places are counted with `cumsum`, since `range_1d` is suspected of failing with a dynamic end."""
    rows, columns = (mb.cumsum(x=graph.ones(x.shape[-2], "int32"), axis=0) for x in (query, key))
    ahead = mb.greater(x=columns, y=mb.expand_dims(x=rows, axes=[1]))
    return mb.mul(x=graph.cast(ahead, graph.float), y=graph.number(_LEFT_OUT[graph.float]))
