"""The fused ops of `nn.Transformer`. Export never takes the path that has them, but TorchScript does."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lowerkit.passes.decompositions.registry import aten, rewrite

_PADDING_MASK = 1


@rewrite(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    _needs_weights: bool,
    averages_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor]:
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    query, key, value = (F.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = query * query.shape[-1] ** -0.5 @ key.mT
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _PADDING_MASK else mask) != 0, -torch.inf)
    weights = scores.softmax(-1)
    result = F.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, weights.mean(1) if averages_weights else weights


@rewrite(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (uses_gelu, is_norm_first, eps), (mask, mask_type) = rest[:4], rest[4:7], rest[15:]
    norms, up, down = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15]

    def attend(y: Tensor) -> Tensor:
        arguments: Any = (y, y, y, width, heads, *projections, mask, False, False, mask_type)
        return multi_head_attention(*arguments)[0]

    def feed_forward(y: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(y, *up)), *down)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if is_norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x
