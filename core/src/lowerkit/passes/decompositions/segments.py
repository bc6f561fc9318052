"""Reduces rows into the targets that an index names: bags of embeddings, `index_add` and `scatter_reduce`.

The runtime's kernels for this work out the place of each element by itself, and can only add. Here the rows of each
target are brought together by gathers, which copy whole rows, and are combined by elementwise ops.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.passes.decompositions.registry import aten, is_large, repeat, rewrite, typical, uses
from lowerkit.passes.decompositions.rows import (
    WIDE,
    as_table,
    crop,
    indexes_adjacent_dims,
    is_row_index,
    list_row_places,
)

# These are `embedding_bag`'s numbers for its modes.
_SUM, _MEAN, _MAX = range(3)
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "amax": torch.maximum,
    "amin": torch.minimum,
}
# Each row of a block takes two ops.
_LARGEST_BLOCK = 32
# With this many times more targets than rows, the runtime's kernel is faster than the passes over all targets.
_SPARSE = 8


def _find_neutral(how: str, dtype: torch.dtype) -> float:
    limits = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return {"sum": 0, "prod": 1, "amax": limits[0], "amin": limits[1]}[how]


def _count_rows(targets: Tensor, count: Any) -> Tensor:
    """Return how many rows each target has. The kernel refuses a target that is out of range."""
    return torch.zeros(count, dtype=torch.int64).scatter_add(0, targets, torch.ones_like(targets))


def _reduce_by_target(rows: Tensor, targets: Tensor, sizes: Tensor, how: str) -> Tensor:
    """Combine the rows of each target, which has `sizes` of them. One with no rows gets the neutral value."""
    order = targets.topk(targets.shape[0], largest=False).indices
    neutral = rows.new_full((1, rows.shape[1]), _find_neutral(how, rows.dtype))
    return _reduce_runs(torch.cat([rows, neutral]), order, sizes, how)


def _reduce_runs(table: Tensor, order: Tensor, sizes: Tensor, how: str) -> Tensor:
    """Combine the rows of `table` that `order` lists, in runs of these sizes. The table's last row is neutral.

    Each run is filled up to whole blocks, and all blocks are reduced at once. A block is as long as a typical run, so
    that the filling at most doubles the work, and few blocks are left to join.
    """
    total, count = order.shape[0], sizes.shape[0]
    block = min(max(typical(total) // max(typical(count), 1), 1), _LARGEST_BLOCK)
    blocks_of_run = (sizes + (block - 1)) // block
    ends, row_ends = blocks_of_run.cumsum(0), sizes.cumsum(0)
    # No sizes need more blocks than this. One more stays neutral, for the runs that are empty.
    spare = (total + count * (block - 1)) // block
    place = torch.arange(spare + 1)
    run = _count_rows(ends, spare + 1).cumsum(0)
    rank = place - F.pad(ends, (1, 0)).index_select(0, run)
    first = F.pad(row_ends, (1, 0)).index_select(0, run) + rank * block
    end = F.pad(row_ends, (0, 1)).index_select(0, run)

    listed = first + torch.arange(block).unsqueeze(1)
    listed = listed + (end - listed).clamp(0, 1).sub(1) * (listed - total)
    sources = torch.cat([order, torch.full((1,), table.shape[0] - 1, dtype=order.dtype)])[listed.flatten()]
    combine = _COMBINE[how]
    blocks = functools.reduce(combine, [table.index_select(0, one) for one in sources.view(block, spare + 1)])
    blocks = _scan_blocks(blocks, rank, F.pad(blocks_of_run, (0, 1)).max(), combine)
    return blocks.index_select(0, torch.where(sizes > 0, ends - 1, place[-1]))


def _scan_blocks(blocks: Tensor, rank: Tensor, longest: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combine each block with all that come before it in its run, at distances that double up to the longest run."""

    def step(bit: Tensor, blocks: Tensor, rank: Tensor, place: Tensor) -> list[Tensor]:
        distance = torch.ones_like(bit) << bit
        return [combine(blocks, blocks.index_select(0, torch.where(rank >= distance, place - distance, place[-1])))]

    steps = (longest > 2 ** torch.arange(32)).sum().view(1)
    return repeat(steps, step, [blocks], [rank, torch.arange(rank.shape[0])])[0]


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
    *,
    node: Node,
) -> tuple[Tensor, None, None, None]:
    """Reduce the rows of the ids into their bags. An empty bag gives zeros."""
    rows, count = F.embedding(ids, table), ids.shape[0]
    starts = (offsets[:-1] if last_is_end else offsets).long()
    ends = torch.cat([starts, torch.full((1,), count, dtype=torch.int64)])[1:]
    is_in_order = (starts[:1] == 0).all() & (starts <= ends).all()
    torch._assert_async(is_in_order, "the offsets of an embedding bag must rise from 0 to at most the number of ids")
    how, order, sizes = "amax" if mode == _MAX else "sum", torch.arange(count), ends - starts
    counts = sizes
    if weights is not None:
        rows = rows * weights.unsqueeze(1)
    if padding >= 0:
        order = torch.where(ids != padding, order, count)
        counted = F.pad((ids != padding).long(), (1, 0)).cumsum(0)
        counts = counted.index_select(0, ends) - counted.index_select(0, starts)
    rows = F.pad(rows, (0, 0, 0, 1), value=_find_neutral(how, rows.dtype))
    if mode == _MAX or is_large(node, typical(count) * typical(table.shape[1])):
        result = _reduce_runs(rows, order, sizes, how)
    else:
        bags = _count_rows(ends, count + 1)[:count].cumsum(0)
        result = table.new_zeros(starts.shape[0], table.shape[1]).index_add(0, bags, rows.index_select(0, order))
    if mode == _MAX:
        result = torch.where(counts.unsqueeze(1) > 0, result, 0)
    return result / counts.clamp(min=1).unsqueeze(1).to(table.dtype) if mode == _MEAN else result, None, None, None


def _add_rows(table: Tensor, targets: Tensor, rows: Tensor) -> Tensor:
    return table + _reduce_by_target(rows, targets, _count_rows(targets, table.shape[0]), "sum")


def _accumulates_many(node: Node) -> bool:
    x, _, values, accumulates = ir.arguments(node).values()
    is_float = ir.value(x).dtype == ir.value(values).dtype and ir.value(x).dtype in (torch.float32, torch.float64)
    return accumulates and is_float and indexes_adjacent_dims(node)


@rewrite(aten.index_put.default, when=_accumulates_many)
def accumulate_rows(x: Tensor, indices: list[Tensor | None], values: Tensor, _accumulates: bool, *, node: Node) -> Any:
    table, targets, rows, restore = as_table(x, indices, values)
    count, width = map(typical, rows.shape)
    if width < WIDE or typical(table.shape[0]) > _SPARSE * count or not is_large(node, count * width):
        return NotImplemented
    return restore(_add_rows(table, targets, rows))


@rewrite(aten.scatter_add.default, when=is_row_index)
def scatter_add_rows(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if x.dtype not in (torch.float32, torch.float64) or typical(x.numel()) > _SPARSE * typical(index.numel()):
        return NotImplemented
    table, targets, rows = _flatten_scatter(x, dim % x.dim(), index, source, by_rows=True)
    return _add_rows(table, targets, rows).view(x.shape)


def _flatten_scatter(x: Tensor, dim: int, index: Tensor, source: Tensor, *, by_rows: bool) -> tuple[Tensor, ...]:
    """Return `x` as a table, the row of it that each row of the source goes to, and those rows."""
    kept = dim + 1 if by_rows else x.dim()
    width = math.prod(x.shape[kept:])
    rows = crop(source, index.shape).reshape(math.prod(index.shape[:kept]), width)
    return x.reshape(math.prod(x.shape[:kept]), width), list_row_places(x.shape[:kept], dim, index), rows


@rewrite(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool, *, node: Node
) -> Any:
    if not x.dim():
        return x.view(1).scatter_reduce(0, index.view(1), source.view(1), reduce, include_self=include_self).view(())
    if x.dtype == torch.bool:
        return x.long().scatter_reduce(dim, index, source.long(), reduce, include_self=include_self) != 0
    by_rows, how = is_row_index(node), "sum" if reduce == "mean" else reduce
    table, targets, rows = _flatten_scatter(x, dim % x.dim(), index, source, by_rows=by_rows)
    sizes = _count_rows(targets, table.shape[0])
    if how != "sum":
        result = _reduce_by_target(rows, targets, sizes, how)
    elif by_rows:
        result = torch.zeros_like(table).index_add(0, targets, rows)
    else:
        result = table.new_zeros(table.shape[0]).scatter_add(0, targets, rows.flatten()).unsqueeze(1)
    if include_self:
        result = _COMBINE[how](result, table)
    if reduce == "mean":
        divisor = (sizes + int(include_self)).clamp(min=1).to(x.dtype).unsqueeze(1)
        result = result / divisor if x.is_floating_point() else result // divisor
    if not include_self:
        place = torch.arange(table.shape[0])
        result = torch.cat([table, result]).index_select(0, place + sizes.clamp(max=1) * table.shape[0])
    return result.view(x.shape)


@rewrite(aten.index_reduce.default)
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    x, source = x.movedim(dim, 0), source.movedim(dim, 0)
    places = index.to(torch.int64).view(-1, *[1] * (x.dim() - 1)).expand(source.shape)
    return x.scatter_reduce(0, places, source, reduce, include_self=include_self).movedim(0, dim)


@rewrite(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_with(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else torch.full(index.shape, source, dtype=x.dtype)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")
