"""Scaled dot-product attention, as two products and a softmax."""

import math

import torch

from lowerkit.plugin import example, require
from lowerkit_qnn.graph import QnnValue
from lowerkit_qnn.ops.matrices import matmul
from lowerkit_qnn.ops.reductions import reduce, softmax
from lowerkit_qnn.ops.table import aten, rule
from lowerkit_qnn.ops.views import take

# Added to a score, this leaves it no weight, and unlike -inf gives no NaN when a whole row has it.
_LEFT_OUT = -3e4


@rule(aten.scaled_dot_product_attention.default, preserve=True)
def attention(
    query: QnnValue,
    key: QnnValue,
    value: QnnValue,
    mask: QnnValue | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> QnnValue:
    require(not dropout_p, f"dropout_p={dropout_p}: its random numbers would not be PyTorch's")
    if enable_gqa:
        key, value = (_repeat_heads(x, example(query.shape[-3])) for x in (key, value))
    if is_causal:
        mask = query.graph.constant(torch.ones(example(query.shape[-2]), example(key.shape[-2])).tril().bool())
    # The query is scaled, and not the scores, which might overflow first.
    scaled = query * (1 / math.sqrt(example(query.shape[-1])) if scale is None else scale)
    # What all keys have in common shifts each row of scores, which a softmax ignores and float16 would round coarsely.
    centred = key - reduce("ReduceMean", key, [key.rank - 2])
    scores = matmul(scaled, centred.transpose(-2, -1))
    if not mask:
        return _average(value, scores)
    bias, kept = _read_mask(mask, query.dtype)
    # PyTorch gives zeros for a row that is fully masked.
    return _average(value, scores + bias) * reduce("ReduceMax", kept, [kept.rank - 1])


def _average(values: QnnValue, scores: QnnValue) -> QnnValue:
    """The weights from the NPU's softmax do not quite add up to 1, and that bias would grow from layer to layer."""
    weights = softmax(scores, -1)
    return matmul(weights, values) / reduce("ReduceSum", weights, [weights.rank - 1])


def _read_mask(mask: QnnValue, dtype: torch.dtype) -> tuple[QnnValue, QnnValue]:
    """Return what to add to the scores, and a tensor that is 0 where the mask leaves a score out and otherwise 1."""
    if mask.dtype == torch.bool:
        kept = mask.to(dtype)
        return (kept - 1) * -_LEFT_OUT, kept
    data = mask.data
    require(data is not None, "its mask is computed in float, where float16 cannot tell low numbers from -inf")
    assert data is not None
    largest = data.amax(-1, keepdim=True)
    require(bool((largest.isneginf() | (largest > _LEFT_OUT)).all()), "a row of its mask is too low for float16")
    # A softmax is the same if its row is shifted. With its largest value at 0, any mask fits in float16.
    bias = (data - largest).nan_to_num(_LEFT_OUT).clamp(min=_LEFT_OUT)
    return mask.graph.constant(bias.to(dtype)), mask.graph.constant(data.isneginf().logical_not().to(dtype))


def _repeat_heads(x: QnnValue, heads: int) -> QnnValue:
    groups = example(x.shape[-3])
    return x if groups == heads else take(x, x.rank - 3, [head * groups // heads for head in range(heads)])
