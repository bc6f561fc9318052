"""Running products, extremes and log-sums, in as many steps as the length has bits, and exact sums."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.passes.decompositions.registry import aten, fixed, rewrite
from lowerkit.upstream.pytorch import largest_size


def _scan(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combine each element with the one that lies 1, 2, 4 and more places back."""
    length = x.shape[dim] if x.dim() else 1
    for step in (1 << bit for bit in range(max(largest_size(length) - 1, 0).bit_length())):
        if fixed(length):  # Backends can take slices.
            combined = combine(x.narrow(dim, 0, length - step), x.narrow(dim, step, length - step))
            x = torch.cat([x.narrow(dim, 0, step), combined], dim)
        else:
            earlier = _count_along(x, dim, torch.int64) - step
            x = torch.where(earlier >= 0, combine(x.index_select(dim, earlier.flatten().clamp(min=0)), x), x)
    return x


def _count_along(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return torch.arange(x.shape[dim], dtype=dtype).view([-1 if d == dim % x.dim() else 1 for d in range(x.dim())])


@rewrite(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return _scan(x.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)), dim, torch.mul)


@rewrite(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(x, dim, torch.logaddexp)


@rewrite(aten.cummax.default, aten.cummin.default, exact=True)
def running_extreme(x: Tensor, dim: int, *, node: Node) -> tuple[Any, Any]:
    """Among equal values the last wins, and a NaN wins over all."""
    if not x.dim():
        return x, torch.zeros((), dtype=torch.int64)
    is_max = node.target is aten.cummax.default
    values = _scan(x, dim, torch.maximum if is_max else torch.minimum)
    is_record = x >= values if is_max else x <= values
    if x.is_floating_point():  # A backend's maximum may drop a NaN.
        is_nan = x.isnan()
        follows_nan = is_nan.cumsum(dim) > 0
        values, is_record = torch.where(follows_nan, torch.nan, values), (is_record & ~follows_nan) | is_nan
    dtype = torch.float32 if largest_size(x.shape[dim]) <= 2**24 else torch.int64
    return values, _scan(is_record.to(dtype) * _count_along(x, dim, dtype), dim, torch.maximum).long()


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
