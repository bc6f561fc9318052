"""`grid_sample`."""

import functools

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


def _samples_wide_pixels(node: Node) -> bool:
    x, result = ir.value(node.all_input_nodes[0]), ir.value(node)
    if x.dtype != torch.float32 or not fixed(*x.shape[1:]):
        return False
    # The place of a pixel in its image is computed in float32, which is exact up to 2 ** 24.
    is_exact = (x.shape[2] + 2) * (x.shape[3] + 2) <= 2**24
    is_dense = typical(x.numel()) <= _MOST_PIXELS_FOR_A_SAMPLE * typical(result.numel())
    return x.shape[1] >= WIDE and is_exact and is_dense and is_large(node, typical(result.numel()))


@rewrite(aten.grid_sampler_2d.default, when=_samples_wide_pixels, needs_backend=True)
def sample_whole_pixels(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """Gather each neighbour with all its channels in one copy, where the kernel goes through the channels in turn.

    With padding by zeros the image gets a border of them, at which every neighbour outside it ends up.
    """
    edge = int(padding == _ZEROS)
    batch, channels, height, width = x.shape
    image = F.pad(x.permute(0, 2, 3, 1), (0, 0, edge, edge, edge, edge))
    table, pixels = image.flatten(0, 2), image.shape[1] * image.shape[2]
    columns, rows = (
        _list_neighbours(along.flatten(1), size, mode, padding, align_corners=align_corners)
        for along, size in zip(grid.unbind(3), (width, height), strict=True)
    )

    def gather(place: Tensor) -> Tensor:
        place = place.int().clamp(0, pixels - 1)  # A NaN in the grid may have become any integer.
        if not fixed(batch) or batch > 1:
            place = place + torch.arange(batch).unsqueeze(1) * pixels
        return table.index_select(0, place.flatten())

    terms = (
        gather(row * image.shape[2] + column) * (row_share * column_share).flatten().unsqueeze(1)
        for row, row_share in rows
        for column, column_share in columns
    )
    return functools.reduce(torch.add, terms).view(*grid.shape[:3], channels).permute(0, 3, 1, 2)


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
        weights = {0: torch.ones(())}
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
    """Sample every slice in two dims, then each point's own column along the depth."""
    batch, channels, depth = x.shape[:3]
    points = grid.reshape(batch, -1, 1, 3)
    slices = aten.grid_sampler_2d(x.flatten(1, 2), points[..., :2], mode, padding, align_corners)
    columns = slices.view(batch, channels, depth, -1).permute(0, 3, 1, 2).reshape(-1, channels, depth, 1)
    along = F.pad(points[..., 2:].reshape(-1, 1, 1, 1), (1, 0))
    sampled = aten.grid_sampler_2d(columns, along, mode, padding, align_corners)
    return sampled.view(batch, *grid.shape[1:4], channels).permute(0, 4, 1, 2, 3)
