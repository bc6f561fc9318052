"""Convolutions, padding, attention and norms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.passes.decompositions.registry import aten, fixed, is_large, not_yet_rewritten, rewrite, uses


def slices_as_batch(x: Tensor) -> Tensor:
    """Turn [N, C, D, H, W] into [N * D, C, H, W], which moves nothing when it lies channels-last."""
    return x.transpose(1, 2).flatten(0, 1)


def batch_as_slices(y: Tensor, batch: int) -> Tensor:
    return y.unflatten(0, (batch, y.shape[0] // batch)).transpose(1, 2)


def for_each_dim(values: Sequence[int], count: int) -> list[int]:
    """Return a value for each of `count` dims, from an argument that may give one for all."""
    return list(values) * count if len(values) == 1 else list(values)


@rewrite(aten.convolution.default)
def convolution_3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Any:
    """Sum convolutions in two dims over the kernel's depth."""
    if x.dim() != 5:
        return NotImplemented
    # The first of each is for the depth, and the rest is for the convolutions in two dims.
    step, *stride = for_each_dim(stride, 3)
    edge, *padding = for_each_dim(padding, 3)
    gap, *dilation = for_each_dim(dilation, 3)
    extra, *output_padding = for_each_dim(output_padding or [0], 3)
    span = (weight.shape[2] - 1) * gap
    if transposed:  # Along the depth, this is a plain convolution of the input spread out with zeros.
        spread = F.pad(x.unsqueeze(3), (0, 0, 0, 0, 0, step - 1)).flatten(2, 3)
        x = F.pad(spread, (0, 0, 0, 0, span - edge, span - edge + extra - step + 1))
        weight, step = weight.flip(2), 1
    else:
        x = F.pad(x, (0, 0, 0, 0, edge, edge))
    total = None
    for index, plane in enumerate(weight.unbind(2)):
        slices = slices_as_batch(x[:, :, index * gap : x.shape[2] - span + index * gap : step])
        part = aten.convolution(
            slices, plane, None if index else bias, stride, padding, dilation, transposed, output_padding, groups
        )
        total = part if total is None else total + part
    assert total is not None
    return batch_as_slices(total, x.shape[0])


@rewrite(aten.constant_pad_nd.default)
def cropping_pad(x: Tensor, amounts: list[int], value: float) -> Any:
    if not any(fixed(amount) and amount < 0 for amount in amounts):
        return NotImplemented
    crops = [-amount if fixed(amount) and amount < 0 else 0 for amount in amounts]
    x = F.pad(x, [amount + crop for amount, crop in zip(amounts, crops, strict=True)], value=value)
    for index in range(0, len(amounts), 2):
        dim = x.dim() - 1 - index // 2
        x = x.narrow(dim, crops[index], x.shape[dim] - crops[index] - crops[index + 1])
    return x


@rewrite(aten._pad_circular.default)
def circular_pad(x: Tensor, amounts: list[int]) -> Any:
    """PyTorch's own fills an empty tensor in place, which no backend can take."""
    if not fixed(*amounts) or min(amounts) < 0:
        return NotImplemented
    for index in range(0, len(amounts), 2):
        dim, before, after = x.dim() - 1 - index // 2, amounts[index], amounts[index + 1]
        x = torch.cat([x.narrow(dim, x.shape[dim] - before, before), x, x.narrow(dim, 0, after)], dim)
    return x


@rewrite(aten.scaled_dot_product_attention.default, when=lambda node: ir.arguments(node)["is_causal"])
def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: None, dropout: float, _causal: bool, scale: float, grouped: bool
) -> Any:
    """With the mask as a tensor, a backend that cannot make one of dynamic size can still do the rest."""
    if mask is not None:
        return NotImplemented
    allowed = torch.arange(query.shape[-2]).unsqueeze(1) >= torch.arange(key.shape[-2])
    return F.scaled_dot_product_attention(query, key, value, allowed, dropout, scale=scale, enable_gqa=grouped)


@rewrite(aten.batch_norm.default)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> Any:
    """Call the forms that have kernels. A norm that updates its statistics has been functionalized before this."""
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)[0]
    return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)[0]


@rewrite(aten.instance_norm.default)
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    by_input: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> Any:
    """PyTorch's own merges the batch into the channels, which forces a transpose and fixes the batch size."""
    if not by_input:
        return batch_norm(x, weight, bias, mean, variance, False, momentum, eps, False)
    return F.group_norm(x, x.shape[1], weight, bias, eps) if fixed(x.shape[1]) else NotImplemented


@rewrite(aten.bilinear.default)
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    mixed = F.linear(y, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (mixed * x.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@rewrite(aten.addbmm.default)
def addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@rewrite(aten.addmm.default, when=is_large)
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Any:
    """The optimized kernel of `mm` is ten times as fast. Half precision is left alone, as it would round twice."""
    if a.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    product = torch.mm(a, b) * alpha
    return product + bias * beta if beta else product


@rewrite(aten.native_layer_norm.default, when=lambda node: not_yet_rewritten(node) and not uses(node, 1))
def centred_layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    """The kernel takes the variance as E[x²] - E[x]², which cancels unless the mean is near zero."""
    return aten.native_layer_norm(x - x.mean(list(range(-len(shape), 0)), keepdim=True), shape, weight, bias, eps)


@rewrite(aten.native_group_norm.default, when=lambda node: not_yet_rewritten(node) and not uses(node, 1))
def centred_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    """Subtract the mean first, since this kernel's variance cancels as that of layer norm does."""
    rows = x.reshape(batch, groups, channels // groups * area)
    centred = (rows - rows.mean(2, keepdim=True)).reshape(x.shape)
    return aten.native_group_norm(centred, weight, bias, batch, channels, area, groups, eps)


@rewrite(aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default)
def dropout_in_eval_mode(x: Tensor, share: float, training: bool) -> Any:
    return NotImplemented if training and share else x
