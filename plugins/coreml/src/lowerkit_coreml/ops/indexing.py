"""Ops that move data by indices in a tensor."""

import torch
from coremltools.converters.mil import Builder as mb

from lowerkit.plugin import Size, TensorType, refuse, require
from lowerkit_coreml.graph import MilGraph, MilValue, Var
from lowerkit_coreml.movement import gather, sliced
from lowerkit_coreml.ops.table import aten, rule
from lowerkit_coreml.ops.views import unrounded

# An index that has passed only through these still has the values that the caller gave.
_KEEP_VALUES = ("cast", "expand_dims", "reshape", "slice_by_index", "squeeze", "tile", "transpose")


@rule(aten.embedding.default)
def embedding(
    graph: MilGraph, table: MilValue, ids: MilValue, _padding: int, _scale_gradients: bool, _sparse: bool
) -> Var:
    rows = gather(graph, "gather", unrounded(table), _clamp_to_range(graph, ids, ids.var, table.shape[0]), axis=0)
    return rows if ids.rank else mb.squeeze(x=rows, axes=[0])


@rule(aten.index_select.default)
def index_select(graph: MilGraph, x: MilValue, dim: int, index: MilValue) -> Var:
    return gather(graph, "gather", unrounded(x), _clamp_to_range(graph, index, index.var, x.shape[dim]), axis=dim)


@rule(aten.gather.default)
def gather_along(graph: MilGraph, x: MilValue, dim: int, index: MilValue) -> Var:
    y = unrounded(x)
    for axis, (have, want) in enumerate(zip(x.shape, index.shape, strict=False)):
        y = y if axis == dim or have == want else sliced(graph, y, axis, 0, want)
    return gather(graph, "gather_along_axis", y, _clamp_to_range(graph, index, index.var, x.shape[dim]), axis=dim)


@rule(aten.index.Tensor)
def index(graph: MilGraph, x: MilValue, indices: list[MilValue | None], *, out: TensorType) -> Var:
    dims = {dim: _count_from_front(graph, one, x.shape[dim]) for dim, one in enumerate(indices) if one}
    if len(dims) == 1:
        [(dim, places)] = dims.items()
        y = gather(graph, "gather", unrounded(x), places, axis=dim)
        return mb.squeeze(x=y, axes=[dim]) if y.rank > max(out.rank, 1) else y
    require(max(dims) < len(dims) and all(one.rank for one in indices if one), "its indices are not for the first dims")
    zeros = mb.mul(x=dims[0], y=0)
    for places in list(dims.values())[1:]:
        zeros = mb.mul(x=zeros, y=places)
    stacked = mb.stack(values=[mb.add(x=places, y=zeros) for places in dims.values()], axis=zeros.rank)
    return gather(graph, "gather_nd", unrounded(x), stacked)


@rule(aten.index_put.default)
def index_put(graph: MilGraph, x: MilValue, indices: list[MilValue | None], new: MilValue, accumulate: bool) -> Var:
    """Write whole rows by one vector of indices, as a cache is written."""
    (dim, places), *others = [(dim, one) for dim, one in enumerate(indices) if one]
    rows = (*x.shape[:dim], *places.shape, *x.shape[dim + 1 :])
    require(not others and places.rank == 1 and new.shape == rows, "Core ML writes only whole rows by one vector")
    graph.keep_precision(x, new)
    at, mode = _count_from_front(graph, places, x.shape[dim]), "add" if accumulate else "update"
    return mb.scatter(data=x.var, indices=at, updates=graph.operand(new, x.dtype), axis=dim, mode=mode)


def _count_from_front(graph: MilGraph, index: MilValue, size: Size) -> Var:
    """Return the indices counted from the front. From iOS 17 on, a negative one reads outside the tensor."""
    if index.dtype in (torch.bool, torch.uint8):
        refuse("it indexes with a mask", kind="missing_op")
    if index.data is not None and index.data.min() >= 0:
        return index.var
    places = mb.select(cond=mb.less(x=index.var, y=0), a=mb.add(x=index.var, y=graph.sizes([size])), b=index.var)
    return _clamp_to_range(graph, index, places, size)


def _clamp_to_range(graph: MilGraph, index: MilValue, places: Var, size: Size) -> Var:
    """Clamp the `places` that come from an `index` which the partition computes.

    The runtime warms a model up on zeros as it loads it. An index such as `length - 1` is then out of range, and
    Core ML does not check.
    """
    source = index.var
    while source.op is not None and source.op.op_type in _KEEP_VALUES:
        source = source.op.x
    if source.op is None or source.op.op_type == "const":
        return places
    last = size - 1 if isinstance(size, int) else mb.sub(x=graph.sizes([size]), y=1)
    return mb.minimum(x=mb.maximum(x=places, y=0), y=last)
