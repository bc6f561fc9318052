"""A graph pass for the attention of a language model, which reads its keys and values from a cache.

The portable kernels write and read the cache, so each layer has a partition of its own, and no node can be shared
between layers. A token's time goes into many small nodes. So what all layers have in common becomes ops of the graph,
which the core computes once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit.plugin import arguments, constant, replace_op, tensor_types
from lowerkit_xnnpack.ops.attention import LEFT_OUT

aten = torch.ops.aten


def share_work_of_masks(ops: Sequence[Node]) -> bool:
    """Rewrite each attention that `narrow_kv_cache` has given the used part of a cache."""
    changed = [replace_op(node, _attend) for node in ops if reads_a_cache(node)]
    return any(changed)


def reads_a_cache(node: Node) -> bool:
    if node.target is not aten.scaled_dot_product_attention.default:
        return False
    named = arguments(node)
    if named["key"].target is not aten.index_select.default or not named["attn_mask"]:
        return False
    query, mask = (tensor_types(named[name])[0] for name in ("query", "attn_mask"))
    is_plain = query.dtype == torch.float32 and query.rank == 4 and query.is_static(0, 1) and not named["is_causal"]
    return is_plain and mask.dtype == torch.bool and constant(named["attn_mask"]) is None


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *rest: Any, **options: Any) -> Tensor:
    bias = aten.mul.Tensor(aten.sub.Tensor(_to_float(mask), 1.0), -LEFT_OUT)
    attends = aten.clamp.default(aten.sum.dim_IntList(_to_float(mask), [-1], True), None, 1.0)
    batch, heads, length, width = query.shape
    groups = key.shape[1]
    is_for_each_row = (
        mask.dim() >= 2 and str(mask.shape[-2]) == str(length) and (mask.dim() == 2 or mask.shape[-3] == 1)
    )
    if 1 <= groups < heads and groups == value.shape[1] and is_for_each_row:
        # The heads that share their keys become rows of one product, which then reads those keys once.
        query = aten.view.default(query, [batch, groups, -1, width])
        bias = aten.cat.default([bias] * (heads // groups), -2)
        options = options | {"enable_gqa": False}
    # The clamp changes nothing. It shows the rule that no score is left out by -inf, which needs more care.
    bias = aten.clamp.default(bias, LEFT_OUT)
    y = aten.scaled_dot_product_attention.default(query, key, value, bias, *rest, **options)
    return aten.mul.Tensor(aten.view.default(y, [batch, heads, length, value.shape[-1]]), attends)


def _to_float(flags: Tensor) -> Tensor:
    return aten._to_copy.default(flags, dtype=torch.float32)
