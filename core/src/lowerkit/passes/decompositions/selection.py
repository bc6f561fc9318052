"""Ops that select a number of elements which depends on data. They end in `nonzero` or in `item`."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.passes.decompositions.registry import aten, fixed, not_yet_rewritten, rewrite, uses

# Rows are sorted with one sort for each column.
_MOST_COLUMNS = 64


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _has_a_mask(node: Node) -> bool:
    return any(_is_mask(ir.value(index)) for index in node.all_input_nodes[1:])


def find_places(mask: Tensor) -> Tensor:
    """Return the places of the true elements in the flattened mask."""
    return mask.flatten().nonzero().select(1, 0)


@rewrite(aten.index.Tensor, when=_has_a_mask)
def index_by_mask(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """The kernel searches the mask again for each element that it gives."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1:
        [(dim, mask)] = given
        return x.flatten(dim, dim + mask.dim() - 1).index_select(dim, find_places(mask))
    places: list[Tensor | None] = []
    for index in indices:
        places += index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
    return aten.index.Tensor(x, places)


@rewrite(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten().index_select(0, find_places(mask))


def _may_add_up_nothing(node: Node) -> bool:
    right: Any = node.args[-1]
    inner_size = ir.value(right).shape[-2]
    return not_yet_rewritten(node) and ir.may_be_zero(inner_size)


@rewrite(aten.addmm.default, aten.bmm.default, aten.mm.default, when=_may_add_up_nothing)
def product_over_a_selection(*arguments: Any, node: Node) -> Tensor:
    """Add a term of 0. With no term at all, the kernels leave their result as the last call left it."""
    *bias, a, b = arguments[: len(node.args)]
    return node.target(*bias, F.pad(a, (0, 1)), F.pad(b, (0, 0, 0, 1)), **node.kwargs)  # type: ignore[operator]


@rewrite(aten.bincount.default)
def bincount(x: Tensor, weights: Tensor | None, least: int, *, node: Node) -> Tensor:
    x, dtype = x.long(), ir.value(node).dtype
    length: Any = torch.cat([x + 1, torch.full((1,), least, dtype=torch.int64)]).max().item()
    torch._check(length >= least)
    amounts = torch.ones_like(x) if weights is None else weights.to(dtype)
    return torch.zeros(length, dtype=dtype).scatter_add(0, x, amounts)


@rewrite(aten._unique.default, aten._unique2.default)
def unique(x: Tensor, *_flags: bool, node: Node) -> Any:
    return _merge_runs(x, None, node, sorts=True)


@rewrite(aten.unique_dim.default)
def unique_along(x: Tensor, dim: int, *_flags: bool, node: Node) -> Any:
    return _merge_runs(x, dim, node, sorts=True)


@rewrite(aten.unique_consecutive.default)
def unique_consecutive(x: Tensor, _with_inverse: bool, _with_counts: bool, dim: int | None, *, node: Node) -> Any:
    return _merge_runs(x, dim, node, sorts=False)


@rewrite(aten.unique_dim_consecutive.default)
def unique_consecutive_along(x: Tensor, dim: int, *_flags: bool, node: Node) -> Any:
    return _merge_runs(x, dim, node, sorts=False)


def _merge_runs(x: Tensor, dim: int | None, node: Node, *, sorts: bool) -> Any:
    """Return the first item of each run of equal ones, the run of each item, and the length of each run."""
    items = x.flatten() if dim is None else x.movedim(dim, 0)
    rows = items.unsqueeze(-1).flatten(1)
    count, width = rows.shape
    if sorts and not (fixed(width) and width <= _MOST_COLUMNS):
        return NotImplemented
    order = place = torch.arange(count)
    for column in reversed(range(width)) if sorts else ():
        order = order.index_select(0, rows[:, column].index_select(0, order).sort(stable=True).indices)
    rows = rows.index_select(0, order)
    is_first = (rows != rows.index_select(0, (place - 1).clamp(min=0))).any(1) | (place == 0)
    firsts = order.index_select(0, find_places(is_first))
    values = items.index_select(0, firsts).movedim(0, dim or 0)

    run = is_first.long().cumsum(0) - 1
    inverse = counts = None
    if uses(node, 1):
        inverse = torch.zeros_like(run).scatter(0, order, run).reshape(x.shape if dim is None else [count])
    if uses(node, 2):
        counts = torch.zeros_like(firsts).scatter_add(0, run, torch.ones_like(run))
    return values, inverse, counts
