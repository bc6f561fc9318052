"""`grid_sample`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.passes.decompositions.registry import aten, fixed, is_large, rewrite, typical
from lowerkit.passes.decompositions.resizing import weigh_cubically
from lowerkit.passes.decompositions.rows import WIDE

# These are `grid_sample`'s numbers for its modes of interpolation, and of padding.
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
# Up to this number of pixels in the image for each sample, transposing the image pays.
_MOST_PIXELS_FOR_A_SAMPLE = 16


def _is_worth_gathering(node: Node) -> bool:
    x, result = ir.value(node.all_input_nodes[0]), ir.value(node)
    if not fixed(*x.shape[1:]) or not is_large(node, typical(result.numel())):
        return False
    if x.dim() == 5:  # There is no kernel.
        return x.dtype in (torch.float32, torch.float64)
    is_dense = typical(x.numel()) <= _MOST_PIXELS_FOR_A_SAMPLE * typical(result.numel())
    return x.dtype == torch.float32 and x.shape[1] >= WIDE and is_dense


@rewrite(aten.grid_sampler_2d.default, when=_is_worth_gathering, exact=True, needs_backend=True)
@rewrite(aten.grid_sampler_3d.default, when=_is_worth_gathering, exact=True)
def sample_whole_pixels(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """Gather each neighbour with all its channels in one copy, where the kernel goes through the channels in turn.

    With padding by zeros the image gets a border of them, at which every neighbour outside it ends up.
    """
    batch, channels, *sizes = x.shape
    image = F.pad(x.movedim(1, -1), [0, 0] + [int(padding == _ZEROS)] * 2 * len(sizes))
    # Each neighbour is its place among the pixels and its weight. The grid lists the dims from the last.
    neighbours: list[tuple[Any, Any]] = [(0, 1)]
    for dim, along in zip(range(len(sizes), 0, -1), grid.flatten(1, -2).unbind(2), strict=True):
        steps = [
            # A NaN in the grid may become any integer.
            (pixel.long().clamp(0, image.shape[dim] - 1) * math.prod(image.shape[dim + 1 : -1]), share)
            for pixel, share in _list_neighbours(along, sizes[dim - 1], mode, padding, align_corners=align_corners)
        ]
        neighbours = [(step + place, share * weight) for step, share in steps for place, weight in neighbours]
    is_one_image = fixed(batch) and batch == 1
    first: Any = 0 if is_one_image else torch.arange(batch).unsqueeze(1) * math.prod(image.shape[1:-1])
    table = image.flatten(0, -2)
    terms = (
        table.index_select(0, (place + first).flatten()) * weight.flatten().unsqueeze(1) for place, weight in neighbours
    )
    return functools.reduce(torch.add, terms).view(*grid.shape[:-1], channels).movedim(-1, 1)


def _list_neighbours(
    along: Tensor, size: int, mode: int, padding: int, *, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Return the pixels around each sample along one axis, counted from the border, each with its weight."""

    def bring_inside(place: Tensor) -> Tensor:
        if padding == _ZEROS:
            return place.clamp(-1, size)
        if padding == _REFLECTION and size > 1:
            low, period = (0, 2 * size - 2) if align_corners else (-0.5, 2 * size)
            place = (place - ((place - low) / period + 0.5).floor() * period - low).abs() + low
        return place.clamp(0, size - 1)

    centre = (along + 1) * ((size - 1) / 2) if align_corners else (along + 1) * (size / 2) - 0.5
    if mode != _BICUBIC and padding != _ZEROS:
        centre = bring_inside(centre)
    pixel = centre.round() if mode == _NEAREST else centre.floor()
    share = centre - pixel
    if mode == _NEAREST:
        weights = {0: torch.ones((), dtype=along.dtype)}
    else:
        weights = {0: 1 - share, 1: share} if mode == _BILINEAR else weigh_cubically(share)
    return [(bring_inside(pixel + step) + int(padding == _ZEROS), weight) for step, weight in weights.items()]


def _meets_arms_fixed_kernel(node: Node) -> bool:
    named = ir.arguments(node)
    return (named["interpolation_mode"], named["padding_mode"]) == (_BILINEAR, _ZEROS) and not fixed(
        *ir.value(node).shape
    )


@rewrite(aten.grid_sampler_2d.default, when=_meets_arms_fixed_kernel)
def grid_sample_of_dynamic_size(x: Tensor, grid: Tensor, mode: int, _padding: int, align_corners: bool) -> Tensor:
    """On Arm, the kernel for these modes leaves its result at the largest size.

    Padding with zeros is the same as padding with the border, and fading out over the pixel beyond it.
    """
    sampled = aten.grid_sampler_2d(x, grid, mode, _BORDER, align_corners)
    for axis, size in enumerate((x.shape[3], x.shape[2])):
        # This is twice the distance to the edge at which the grid is 1 or -1, in pixels.
        inside = (1 - grid[..., axis].abs()) * (size - 1 if align_corners else size)
        sampled = sampled * (inside / 2 + (1 if align_corners else 0.5)).clamp(0, 1).unsqueeze(1)
    return sampled


@rewrite(aten.grid_sampler_3d.default)
def grid_sample_3d(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """Sample every slice in two dims, then each point's own column along the depth. The work grows with the depth."""
    batch, channels, depth = x.shape[:3]
    points = grid.reshape(batch, -1, 1, 3)
    slices = aten.grid_sampler_2d(x.flatten(1, 2), points[..., :2], mode, padding, align_corners)
    columns = slices.view(batch, channels, depth, -1).permute(0, 3, 1, 2).reshape(-1, channels, depth, 1)
    along = F.pad(points[..., 2:].reshape(-1, 1, 1, 1), (1, 0))
    sampled = aten.grid_sampler_2d(columns, along, mode, padding, align_corners)
    return sampled.view(batch, *grid.shape[1:4], channels).permute(0, 4, 1, 2, 3)
