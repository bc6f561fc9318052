"""Gathers and scatters."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.ir.types import example, product, type_of
from lowerkit.passes.decompositions.registry import aten, fixed, rewrite, uses
from lowerkit.passes.decompositions.scans import doublings
from lowerkit.upstream.pytorch import call

# These are `embedding_bag`'s numbers for its modes.
_SUM, _MEAN, _MAX = range(3)
# This is `grid_sample`'s number for that mode of interpolation.
_BILINEAR = 0
# These are its numbers for the modes of padding.
_ZEROS, _BORDER = range(2)
# Up to this number of overlaps, frames are added as shifted slices, which backends can take.
_MOST_OVERLAPS = 16
# From this number of elements on, a row is worth copying as a whole.
_WIDE = 64


@rewrite(
    aten._embedding_bag.default,
    aten._embedding_bag_forward_only.default,
    when=lambda node: not any(uses(node, result) for result in (1, 2, 3)),
)
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _scale_gradients: bool,
    mode: int,
    _sparse: bool,
    weights: Tensor | None,
    last_is_end: bool,
    padding: int,
) -> tuple[Tensor, None, None, None]:
    """Find the bag of each id, and reduce the rows into their bags. An empty bag gives zeros."""
    rows, count = F.embedding(ids, table), ids.shape[0]
    starts = (offsets[:-1] if last_is_end else offsets).long()
    is_in_order = (starts[:1] == 0).all() & (starts >= F.pad(starts, (1, 0))[:-1]).all() & (starts <= count).all()
    torch._assert_async(is_in_order, "the offsets of an embedding bag must rise from 0 to at most the number of ids")
    bags_starting = torch.zeros(count + 1, dtype=torch.int64).scatter_add(0, starts, torch.ones_like(starts))
    bags, counts = bags_starting[:count].cumsum(0) - 1, (ids != padding).to(table.dtype)
    sizes = table.new_zeros(starts.shape[0]).scatter_add(0, bags, counts).unsqueeze(1)
    if weights is not None:
        rows = rows * weights.unsqueeze(1)
    if padding >= 0:
        rows = torch.where((ids != padding).unsqueeze(1), rows, -torch.inf if mode == _MAX else 0)
    if mode == _MAX:
        ends = torch.cat([starts, torch.full((1,), count, dtype=torch.int64)])[1:]
        largest = F.pad(_find_largest_so_far(rows, bags), (0, 0, 1, 0)).index_select(0, ends)
        return torch.where(sizes > 0, largest, 0), None, None, None
    total = table.new_zeros(starts.shape[0], table.shape[1]).index_add(0, bags, rows)
    return total / sizes.clamp(min=1) if mode == _MEAN else total, None, None, None


def _find_largest_so_far(rows: Tensor, bags: Tensor) -> Tensor:
    """Return the running maximum of the rows, which starts anew with each bag."""
    for earlier in doublings(rows, 0):
        is_same_bag = (earlier(bags)[0] == bags).unsqueeze(1)
        rows = torch.where(is_same_bag, torch.maximum(earlier(rows)[0], rows), rows)
    return rows


@rewrite(aten.unfold_backward.default)
def overlap_and_add(frames: Tensor, shape: list[int], dim: int, size: int, step: int) -> Any:
    """This is the last step of an inverse STFT, whose window has one row for all the channels.

    PyTorch's own form takes an op for each place in the window to broadcast that row.
    """
    if frames.dim() != len(shape) + 1 or not shape or not fixed(size, step):
        return NotImplemented
    dim %= len(shape)
    frames = frames.movedim(dim, -2)
    count, hops = frames.shape[-2], -(-size // step)
    if hops > _MOST_OVERLAPS:
        places = (torch.arange(count).unsqueeze(1) * step + torch.arange(size)).flatten()
        total = frames.new_zeros(*frames.shape[:-2], shape[dim]).index_add(-1, places, frames.flatten(-2))
    else:
        parts = F.pad(frames, (0, hops * step - size)).split(step, -1)
        shifted = [F.pad(part, (0, 0, hop, hops - hop)) for hop, part in enumerate(parts)]
        total = functools.reduce(torch.add, shifted).flatten(-2).narrow(-1, 0, shape[dim])
    return total.movedim(-1, dim).expand(shape)


@rewrite(aten.scatter_reduce.two)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Any:
    if not x.dim():
        return scatter_reduce(x.view(1), 0, index.view(1), source.view(1), reduce, include_self).view(())
    if x.dtype == torch.bool:
        return scatter_reduce(x.long(), dim, index, source.long(), reduce, include_self) != 0
    source = source[tuple(slice(size) for size in index.shape)]
    hits = torch.zeros(x.shape, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index))
    if reduce in ("sum", "mean"):
        result = (x if include_self else torch.zeros_like(x)).scatter_add(dim, index, source)
        if reduce == "mean":
            count = (hits + int(include_self)).clamp(min=1).to(x.dtype)
            result = result / count if x.is_floating_point() else result // count
    else:
        result = _scatter_by_table(x, dim % x.dim(), index, source, reduce)
        if include_self:
            result = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}[reduce](result, x)
    return torch.where(hits > 0, result, x)


def _scatter_by_table(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> Tensor:
    """Each target looks at every source along `dim`, so memory grows with the product of the two lengths."""
    limits = (-torch.inf, torch.inf) if x.is_floating_point() else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    neutral = {"prod": 1, "amax": limits[0], "amin": limits[1]}[reduce]
    targets = torch.arange(x.shape[dim]).view(-1, *[1] * (x.dim() - dim))
    table = torch.where(index.unsqueeze(dim) == targets, source.unsqueeze(dim), neutral)
    result: Tensor = getattr(table, reduce)(dim + 1).to(x.dtype)
    return F.pad(result, [n for d in reversed(range(x.dim())) for n in (0, x.shape[d] - result.shape[d])])


@rewrite(aten.index_reduce.default)
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    shape = [-1 if d == dim % x.dim() else 1 for d in range(x.dim())]
    places = index.to(torch.int64).view(shape).expand(source.shape)
    return x.scatter_reduce(dim, places, source, reduce, include_self=include_self)


@rewrite(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else torch.full(index.shape, source, dtype=x.dtype)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


def _writes_selected_rows(node: Node) -> bool:
    """Return whether the op writes a number of wide rows that depends on data, as into a detector's pooled regions."""
    x, (places, *others), rows, accumulates = ir.arguments(node).values()
    if accumulates or others or places is None or ir.state(x) or not ir.data_dependent_sizes(places):
        return False
    x, places, rows = (type_of(ir.value(one)) for one in (x, places, rows))
    has_whole_rows = rows.shape == (*places.shape, *x.shape[1:]) and rows.dtype == x.dtype
    return (
        has_whole_rows and places.rank == 1 and places.dtype == torch.int64 and example(product(x.shape[1:])) >= _WIDE
    )


@rewrite(aten.index_put.default, when=_writes_selected_rows)
def write_rows(x: Tensor, indices: list[Tensor | None], rows: Tensor, _accumulates: bool) -> Tensor:
    """The kernel works out the place of each element by itself, whereas a gather copies whole rows."""
    sources = torch.arange(x.shape[0]).index_put(indices, torch.arange(rows.shape[0]) + x.shape[0])
    return torch.cat([x, rows]).index_select(0, sources)


@rewrite(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


@rewrite(aten.diagonal_scatter.default, aten.as_strided_scatter.default)
def write_through_a_view(x: Tensor, new: Tensor, *view: Any, node: Node) -> Tensor:
    places = torch.arange(x.numel()).view(x.shape)
    places = places.diagonal(*view) if node.target is aten.diagonal_scatter.default else places.as_strided(*view)
    return put(x, places, new.to(x.dtype), False)


def _has_narrow_index(node: Node) -> bool:
    index = ir.arguments(node).get("index")
    return isinstance(index, Node) and ir.value(index).dtype != torch.int64


@rewrite(aten.gather.default, aten.scatter.src, aten.scatter.value, aten.scatter_add.default, when=_has_narrow_index)
def with_wide_index(x: Tensor, dim: int, index: Tensor, *rest: Any, node: Node) -> Any:
    return call(node.target, x, dim, index.long(), *rest)


@rewrite(aten.histc.default)
def histc(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    x = x.flatten()
    if low == high:
        low, high = x.min(), x.max()
        widening = (low == high).to(x.dtype)
        low, high = low - widening, high + widening
    inside = (x >= low) & (x <= high)
    places = torch.where(inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return torch.zeros(bins, dtype=x.dtype).scatter_add(0, places, inside.to(x.dtype))


@rewrite(aten.embedding_renorm.default)
def embedding_renorm(table: Tensor, ids: Tensor, largest: float, order: float) -> Tensor:
    rows = F.embedding(ids.flatten(), table)
    norms = torch.linalg.vector_norm(rows, order, dim=1, keepdim=True)
    return table.index_put([ids.flatten()], torch.where(norms > largest, rows * (largest / (norms + 1e-7)), rows))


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
