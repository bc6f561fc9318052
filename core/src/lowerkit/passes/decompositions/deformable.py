"""torchvision's deformable convolution."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lowerkit.passes.decompositions.registry import rewrite


@rewrite("torchvision.deform_conv2d.default")
def deform_conv2d(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    """Sample what each tap of the kernel meets, and then apply the weights as a convolution of one pixel.

    The image is held as a table with a row for each pixel and group of offsets, which the runtime gathers with one
    copy for each row. It has a border of zeros, at which every sample outside the image ends up.
    """
    strides, paddings, dilations, (groups, offset_groups, has_mask) = (
        *(settings[i : i + 2] for i in (0, 2, 4)),
        settings[6:],
    )
    (batch, channels, height, width), kernel = x.shape, weight.shape[2:]
    table = F.pad(x, (1, 1, 1, 1)).permute(0, 2, 3, 1).reshape(-1, channels // offset_groups)
    # From here on the dims are the batch, the two of the result, the two of the kernel, and the groups of offsets.
    shifts = offset.unflatten(1, (offset_groups, *kernel, 2)).permute(4, 0, 5, 6, 2, 3, 1)
    rows, columns = (
        _list_neighbours(shifts[axis], axis, x.shape[2 + axis], strides[axis], paddings[axis], dilations[axis])
        for axis in (0, 1)
    )
    if has_mask:
        factors = mask.unflatten(1, (offset_groups, *kernel)).permute(0, 4, 5, 2, 3, 1)
        rows = [(row, share * factors) for row, share in rows]

    line = (width + 2) * offset_groups
    firsts = torch.arange(batch).view(-1, 1, 1, 1, 1, 1) * ((height + 2) * line) + torch.arange(offset_groups)
    rows = [(firsts + row * line, share) for row, share in rows]
    columns = [(column * offset_groups, share) for column, share in columns]
    corners = [
        table.index_select(0, (row + column).flatten()) * (row_share * column_share).reshape(-1, 1)
        for row, row_share in rows
        for column, column_share in columns
    ]
    samples = sum(corners[1:], corners[0]).view(batch, *offset.shape[2:], -1, groups, channels // groups)
    taps = samples.transpose(3, 4).flatten(3).permute(0, 3, 1, 2)
    return F.conv2d(taps, weight.permute(0, 2, 3, 1).reshape(weight.shape[0], -1, 1, 1), bias, groups=groups)


def _list_neighbours(
    shifts: Tensor, axis: int, size: Any, stride: int, padding: int, dilation: int
) -> list[tuple[Tensor, Tensor]]:
    """Return the pixel before and the one after each sample along an axis, counted from the border, and its share."""
    starts = torch.arange(shifts.shape[1 + axis], dtype=shifts.dtype) * stride - padding
    taps = torch.arange(shifts.shape[3 + axis], dtype=shifts.dtype) * dilation
    centres = starts.view(-1, *[1] * (4 - axis)) + taps.view(-1, *[1] * (2 - axis)) + shifts
    before = centres.floor()
    share, pixel = centres - before, before.long()
    return [((pixel + 1).clamp(0, size + 1), 1 - share), ((pixel + 2).clamp(0, size + 1), share)]
