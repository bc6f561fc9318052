"""Running products, extremes and log-sums, in as many steps as the length has bits, and exact sums."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.passes.decompositions.registry import aten, fixed, rewrite
from lowerkit.upstream.pytorch import largest_size


def doublings(x: Tensor, dim: int) -> Iterator[Callable[[Tensor], tuple[Tensor, Tensor]]]:
    """Yield, for the distances 1, 2, 4 and on, a function that gives what lies so far back, and where anything does."""
    length = x.shape[dim]
    place = torch.arange(length)
    shape = [length if d == dim % x.dim() else 1 for d in range(x.dim())]

    def look_back(places: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return y.index_select(dim, places.clamp(min=0)), (places >= 0).view(shape)

    for bit in range(max(largest_size(length) - 1, 0).bit_length()):
        yield partial(look_back, place - (1 << bit))


def _scan(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    for earlier in doublings(x, dim) if x.dim() else ():
        before, exists = earlier(x)
        x = torch.where(exists, combine(before, x), x)
    return x


@rewrite(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))
    length = x.shape[dim] if x.dim() else 1
    if not fixed(length):
        return _scan(x, dim, torch.mul)
    for step in (1 << bit for bit in range(max(length - 1, 0).bit_length())):  # Slices, which backends can take.
        x = torch.cat(
            [x.narrow(dim, 0, step), x.narrow(dim, step, length - step) * x.narrow(dim, 0, length - step)], dim
        )
    return x


@rewrite(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(x, dim, torch.logaddexp)


@rewrite(aten.cummax.default, aten.cummin.default)
def running_extreme(x: Tensor, dim: int, *, node: Node) -> tuple[Any, Any]:
    """Among equal values the last wins, and a NaN wins over all."""
    if not x.dim():
        return x, torch.zeros((), dtype=torch.int64)
    beats = torch.gt if node.target is aten.cummax.default else torch.lt
    places = torch.arange(x.shape[dim]).view([-1 if d == dim % x.dim() else 1 for d in range(x.dim())]).expand(x.shape)
    for earlier in doublings(x, dim):
        before, exists = earlier(x)
        wins = exists & (beats(before, x) | ((before != before) & (x == x)))  # noqa: PLR0124  (a test for NaN)
        x, places = torch.where(wins, before, x), torch.where(wins, earlier(places)[0], places)
    return x, places


def _needs_more_than_float32(node: Node) -> bool:
    x, dims, *_ = ir.arguments(node).values()
    return bool(dims) and ir.value(x).dim() > 0 and ir.value(x).dtype in (torch.int32, torch.int64, torch.float64)


@rewrite(aten.sum.dim_IntList, when=_needs_more_than_float32)
def exact_sum(x: Tensor, dims: Sequence[int], _keepdim: bool, _dtype: Any, *, node: Node) -> Tensor:
    """The kernel for a sum along a dim adds in float32, whatever the dtype. That for a running sum does not."""
    result = ir.value(node)
    rows = x.movedim(tuple(dims), tuple(range(-len(dims), 0))).flatten(-len(dims))
    # The zero in front is the sum of an empty row.
    return F.pad(rows, (1, 0)).cumsum(-1, dtype=result.dtype).select(-1, rows.shape[-1]).reshape(result.shape)
