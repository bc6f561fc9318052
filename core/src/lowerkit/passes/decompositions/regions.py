"""torchvision's pools over regions of interest, and the search for keypoints in them.

The program loops over the regions, since all the pixels that a detector's thousand regions read would take a gigabyte.
An image is held as a table with a row for each pixel, which the runtime gathers with one copy for each row.

What holds for each bin along an axis is in one vector: first for the rows of bins, and then for the columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit.ir.detection_ops import FIND_PEAKS
from lowerkit.ir.recorder import map_rows
from lowerkit.passes.decompositions.registry import repeat, rewrite, uses
from lowerkit.passes.decompositions.resizing import weigh_bicubically

# A heat map is resized in squares with this side.
_TILE = 32


@dataclass(frozen=True)
class _Bins:
    """The bins into which each region is split."""

    rows: int
    columns: int
    # Whether each bin has channels of its own in the image.
    is_position_sensitive: bool = False

    def per_axis(self, for_rows: Any, for_columns: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        """Return a vector that has the first number for each row of bins, and the second for each column."""
        pairs = ((self.rows, for_rows), (self.columns, for_columns))
        return torch.cat([torch.full((count,), number, dtype=dtype) for count, number in pairs])

    def number(self, dtype: torch.dtype) -> Tensor:
        """Return each bin's place along its axis."""
        return torch.cat([torch.arange(self.rows, dtype=dtype), torch.arange(self.columns, dtype=dtype)])

    def read_edges(self, rois: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Return where each region starts and ends along the axis of each bin."""
        start, end = (rois.index_select(1, self.per_axis(column + 1, column)) * scale for column in (1, 3))
        return start, end

    def tabulate(self, x: Tensor, rois: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the table, each region's offsets in it, and the distance between two pixels along each bin's axis."""
        _, channels, height, width = x.shape
        count = self.rows * self.columns if self.is_position_sensitive else 1
        table = x.unflatten(1, (channels // count, count)).permute(0, 3, 4, 2, 1).flatten(0, 3)
        offsets = rois[:, :1].long() * self.per_axis(height * width * count, 0)
        if self.is_position_sensitive:
            offsets = offsets + self.number(torch.int64) * self.per_axis(self.columns, 1)
        return table, offsets, self.per_axis(width * count, count)

    def pair(self, combine: Callable[[Tensor, Tensor], Tensor], taps: Tensor) -> Tensor:
        """Combine each tap of a row of bins with each tap of a column. The result has a row for each bin."""
        rows, columns = taps[: self.rows, None, :, None], taps[None, self.rows :, None, :]
        return combine(rows, columns).reshape(self.rows * self.columns, -1)

    def add_up(self, table: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        """Return [bins, channels] sums of pixels, from the places and the weights of the taps along each axis."""
        places, weights = self.pair(torch.add, places), self.pair(torch.mul, weights)
        pixels = table.index_select(0, places.flatten()).unflatten(0, places.shape)
        return (weights.unsqueeze(1) @ pixels).squeeze(1)

    def walk(self, counts: Tensor, step: Callable[..., Tensor], start: Tensor, operands: Sequence[Tensor]) -> Tensor:
        """Loop over a grid with these counts along the two axes, and carry a result for each bin.

        The step gets that result, the place in the grid along each bin's axis, and the operands.
        """

        def take_step(index: Tensor, result: Tensor, width: Tensor, *rest: Tensor) -> list[Tensor]:
            place = torch.cat([index // width, index % width]).index_select(0, self.per_axis(0, 1))
            return [step(result, place, *rest)]

        height, width = (part.max().clamp(min=0).reshape(1) for part in counts.split([self.rows, self.columns]))
        return repeat(height * width, take_step, [start], [width, *operands])[0]

    def pool_each(self, pool: Callable[..., Tensor], regions: Sequence[Tensor], operands: Sequence[Tensor]) -> Tensor:
        """Stack what the function gives for each region, which is [bins, channels], as [regions, channels, ...]."""
        [pooled] = map_rows(lambda *given: [pool(*given).permute(1, 0)], regions, operands)
        return pooled.unflatten(2, (self.rows, self.columns))


def _uses_only_values(node: Node) -> bool:
    return not uses(node, 1)


@rewrite("torchvision.roi_align.default", exact=True)
def roi_align(x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, samples: int, aligned: bool) -> Tensor:
    return _align(_Bins(rows, columns), x, rois, scale, samples, aligned=aligned)


@rewrite("torchvision.ps_roi_align.default", when=_uses_only_values, exact=True)
def ps_roi_align(x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, samples: int) -> tuple[Tensor, None]:
    return _align(_Bins(rows, columns, is_position_sensitive=True), x, rois, scale, samples, aligned=True), None


def _align(bins: _Bins, x: Tensor, rois: Tensor, scale: float, samples: int, *, aligned: bool) -> Tensor:
    """Average bilinear samples in each bin. Unless their number is given, a bin has one for each pixel in it."""
    table, offsets, strides = bins.tabulate(x, rois)
    start, end = (edge - 0.5 if aligned else edge for edge in bins.read_edges(rois, scale))
    side = (end - start if aligned else (end - start).clamp(min=1)) / bins.per_axis(bins.rows, bins.columns, x.dtype)
    first, limits = start + bins.number(x.dtype) * side, bins.per_axis(x.shape[2], x.shape[3], x.dtype)
    if samples > 0:
        steps, counts = torch.arange(samples, dtype=x.dtype), torch.full_like(limits, samples)
        taps = _sample(steps, first, side, counts, offsets, strides, limits)
        return bins.pool_each(lambda places, weights, table: bins.add_up(table, places, weights), taps, [table])

    def add_sample(total: Tensor, place: Tensor, *rest: Tensor) -> Tensor:
        return total + bins.add_up(rest[-1], *_sample(place.to(total.dtype).unsqueeze(1), *rest[:-1]))

    def pool(*given: Tensor) -> Tensor:
        counts, zeros = given[2], given[-1].new_zeros(bins.rows * bins.columns, given[-1].shape[1])
        total = bins.walk(counts.long(), add_sample, zeros, given)
        # torchvision divides by the number of samples here even if that is 0.
        return torch.where(counts[0] * counts[-1] == 0, torch.nan, total) if bins.is_position_sensitive else total

    return bins.pool_each(pool, [first, side, side.ceil(), offsets], [strides, limits, table])


def _sample(steps: Tensor, *per_bin: Tensor) -> tuple[Tensor, Tensor]:
    """Return the places and the weights of the two pixels around each sample. One far outside the image counts as 0."""
    first, side, count, offset, stride, limit = (one.unsqueeze(-1) for one in per_bin)
    centre = first + (steps + 0.5) * side / count
    is_inside = (centre >= -1) & (centre <= limit)
    centre = torch.minimum(torch.where(is_inside, centre, 0).clamp(min=0), limit - 1)
    low, share = centre.floor(), is_inside.to(centre.dtype) / count
    pixels = torch.cat([low, torch.minimum(low + 1, limit - 1)], -1).long()
    return offset + pixels * stride, torch.cat([(1 - (centre - low)) * share, (centre - low) * share], -1)


@rewrite("torchvision.roi_pool.default", when=_uses_only_values, exact=True)
def roi_pool(x: Tensor, rois: Tensor, scale: float, rows: int, columns: int) -> tuple[Tensor, None]:
    bins = _Bins(rows, columns)
    table, offsets, strides = bins.tabulate(x, rois)
    first, counts = _find_windows(bins, rois, scale, bins.per_axis(x.shape[2], x.shape[3]), includes_end=True)

    def take_larger(largest: Tensor, place: Tensor, *window: Tensor) -> Tensor:
        return torch.maximum(largest, _read_window(bins, place, *window))

    def pool(*window: Tensor) -> Tensor:
        counts, table = window[1], window[-1]
        lowest = table.new_full((rows * columns, table.shape[1]), torch.finfo(table.dtype).min)
        return torch.where(bins.pair(torch.mul, counts[:, None]) > 0, bins.walk(counts, take_larger, lowest, window), 0)

    return bins.pool_each(pool, [first, counts, offsets], [strides, table]), None


@rewrite("torchvision.ps_roi_pool.default", when=_uses_only_values, exact=True)
def ps_roi_pool(x: Tensor, rois: Tensor, scale: float, rows: int, columns: int) -> tuple[Tensor, None]:
    bins = _Bins(rows, columns, is_position_sensitive=True)
    table, offsets, strides = bins.tabulate(x, rois)
    first, counts = _find_windows(bins, rois, scale, bins.per_axis(x.shape[2], x.shape[3]) - 1, includes_end=False)

    def add_pixel(total: Tensor, place: Tensor, *window: Tensor) -> Tensor:
        is_inside = bins.pair(torch.logical_and, (place < window[1])[:, None])
        return total + _read_window(bins, place, *window) * is_inside.to(total.dtype)

    def pool(*window: Tensor) -> Tensor:
        counts, table = window[1], window[-1]
        total = bins.walk(counts, add_pixel, table.new_zeros(rows * columns, table.shape[1]), window)
        return total / bins.pair(torch.mul, counts[:, None]).clamp(min=1).to(total.dtype)

    return bins.pool_each(pool, [first, counts, offsets], [strides, table]), None


def _find_windows(
    bins: _Bins, rois: Tensor, scale: float, limits: Tensor, *, includes_end: bool
) -> tuple[Tensor, Tensor]:
    """Return the first pixel of each bin, and its number of pixels. A region's edges are rounded away from 0."""
    start, end = (edge.trunc() + (edge.frac() * 2).trunc() for edge in bins.read_edges(rois, scale))
    side = (end - start + int(includes_end)).clamp(min=1) / bins.per_axis(bins.rows, bins.columns, rois.dtype)
    number = bins.number(rois.dtype)
    edges = ((number * side).floor() + start, ((number + 1) * side).ceil() + start)
    first, last = (torch.minimum(edge.long().clamp(min=0), limits) for edge in edges)
    return first, last - first


def _read_window(
    bins: _Bins, place: Tensor, first: Tensor, count: Tensor, offset: Tensor, stride: Tensor, table: Tensor
) -> Tensor:
    """Return each bin's pixel at this place, or its last one if it has fewer."""
    pixel = (first + torch.minimum(place, count - 1)).clamp(min=0)
    return table.index_select(0, bins.pair(torch.add, (offset + pixel * stride)[:, None]).flatten())


@rewrite(FIND_PEAKS, exact=True)
def find_peaks(maps: Tensor, sizes: Tensor) -> list[Tensor]:
    return map_rows(_find_peaks_in_box, [maps, sizes])


def _find_peaks_in_box(maps: Tensor, size: Tensor) -> list[Tensor]:
    """Resize a tile at a time, so that no size depends on the box."""
    tiles = (size + _TILE - 1) // _TILE
    start = [maps.new_full(maps.shape[:1], -torch.inf), torch.zeros(maps.shape[:1], dtype=torch.int64)]
    return repeat(tiles[:1] * tiles[1:], _search_tile, start, [maps, size, tiles[1:]])


def _search_tile(index: Tensor, best: Tensor, where: Tensor, maps: Tensor, size: Tensor, width: Tensor) -> list[Tensor]:
    """Of equal values, the one at the first place wins. A tile that juts out repeats the last pixel."""
    corner = torch.cat([index // width, index % width]) * _TILE
    rows, columns = torch.minimum(corner.unsqueeze(1) + torch.arange(_TILE), size.unsqueeze(1) - 1)
    weigh = partial(weigh_bicubically, dtype=maps.dtype)
    tile = weigh(rows, maps.shape[1], size[0]) @ (maps @ weigh(columns, maps.shape[2], size[1]).permute(1, 0))
    height, place = tile.flatten(1).max(1)
    place = rows.index_select(0, place // _TILE) * size[1] + columns.index_select(0, place % _TILE)
    is_better = (height > best) | ((height == best) & (place < where))
    return [torch.where(is_better, height, best), torch.where(is_better, place, where)]
