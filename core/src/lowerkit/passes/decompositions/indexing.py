"""Gathers and scatters."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.passes.decompositions.registry import aten, rewrite
from lowerkit.upstream.pytorch import call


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
