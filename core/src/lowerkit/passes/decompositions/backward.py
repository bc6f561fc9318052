"""Ops of a backward pass, which a model has if it takes a gradient. PyTorch's own definitions serve for the others."""

from typing import Any

from torch import Tensor

from lowerkit.passes.decompositions.layers import for_each_dim
from lowerkit.passes.decompositions.registry import aten, fixed, rewrite


@rewrite(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(gradient: Tensor, x: Tensor, *window_and_places: Any) -> Tensor:
    """The kernel adds to whatever its result's memory holds."""
    zeros = x.new_zeros(*x.shape[:-2], x.shape[-2] * x.shape[-1])
    return zeros.scatter_add(-1, window_and_places[-1].flatten(-2), gradient.flatten(-2)).view(x.shape)


@rewrite(aten.convolution_backward.default)
def convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    _bias_shape: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    _output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> Any:
    """The gradient of the input is a convolution in the other direction, which backends can take."""
    if any(wanted[1:]):
        return NotImplemented
    windows = zip(*(for_each_dim(part, x.dim() - 2) for part in (stride, padding, dilation)), strict=True)
    # This is the end of the input that no window of a strided convolution has reached.
    left_out = [
        0 if transposed or step == 1 else (x.shape[dim] + 2 * edge - gap * (weight.shape[dim] - 1) - 1) % step
        for dim, (step, edge, gap) in enumerate(windows, 2)
    ]
    if not fixed(*left_out):
        return NotImplemented
    result = aten.convolution(gradient, weight, None, stride, padding, dilation, not transposed, left_out, groups)
    return result[(..., *map(slice, x.shape[2:]))], None, None
