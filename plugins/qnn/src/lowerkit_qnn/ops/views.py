"""Ops that only move data, by places that are known at lowering time."""

from collections.abc import Sequence

import torch

from lowerkit.plugin import (
    INHERITED,
    PERMUTED,
    RESHAPED,
    Int8,
    Op,
    Size,
    TensorType,
    add_slicing_rules,
    concat,
    example,
    narrow,
    pad,
    pad_amounts,
    require,
)
from lowerkit_qnn.graph import QnnValue, require_float, with_rank
from lowerkit_qnn.ops.table import aten, rule


def take(x: QnnValue, dim: int, places: Sequence[int]) -> QnnValue:
    """Return the elements at these places along `dim`."""
    indices, axis = x.graph.constant(torch.tensor(places, dtype=torch.int32)), x.axis(dim)
    shape = (*x.shape[:dim], len(places), *x.shape[dim + 1 :])
    return x.graph.emit("Gather", [x, indices], shape, x.order, axis=axis)


def _subsample(x: QnnValue, dim: int, step: int) -> QnnValue:
    shape = (*x.shape[:dim], (x.shape[dim] - 1) // step + 1, *x.shape[dim + 1 :])
    return x.graph.emit_slice(x, dim, 0, shape, step)


def _tile(x: QnnValue, counts: Sequence[Size]) -> QnnValue:
    if set(counts) <= {1}:
        return x
    shape = tuple(size * count for size, count in zip(x.shape, counts, strict=True))
    multiples = [example(counts[dim]) for dim in x.order]
    return x.graph.emit("Tile", [x], shape, x.order, fold=lambda data: data.repeat(multiples), multiples=multiples)


add_slicing_rules(rule, subsample=_subsample)


@rule(
    aten.view.default,
    aten.unsqueeze.default,
    aten.squeeze.dims,
    aten.squeeze.dim,
    layout=RESHAPED,
    int8=Int8.SHARES_QPARAMS,
)
def view(x: QnnValue, _argument: object, *, out: TensorType) -> QnnValue:
    return x.reshaped(out.shape)


@rule(aten.permute.default, layout=PERMUTED, int8=Int8.SHARES_QPARAMS)
def permute(x: QnnValue, dims: list[int]) -> QnnValue:
    return x.permute(dims)


@rule(aten.expand.default, layout=INHERITED)
def expand(x: QnnValue, _size: object = None, _implicit: bool = False, *, out: TensorType) -> QnnValue:
    x = with_rank(x, out.rank)
    return _tile(x, [new if old == 1 else 1 for old, new in zip(x.shape, out.shape, strict=True)])


@rule(aten.repeat.default, layout=INHERITED)
def repeat(x: QnnValue, repeats: list[int]) -> QnnValue:
    return _tile(with_rank(x, len(repeats)), repeats)


@rule(aten.cat.default, layout=INHERITED, int8=Int8.SHARES_QPARAMS)
def cat(parts: list[QnnValue], dim: int, *, out: TensorType) -> QnnValue:
    return concat([part.to(out.dtype) for part in parts], dim)


@rule(aten.slice_scatter.default, layout=INHERITED)
def overwrite(x: QnnValue, new: QnnValue, dim: int, start: int | None, end: int | None) -> QnnValue:
    size = example(x.shape[dim])
    start, end, _ = slice(start, end).indices(size)
    before, after = ([narrow(x, dim, a, b - a)] if a < b else [] for a, b in ((0, start), (end, size)))
    return concat([*before, new.to(x.dtype), *after], dim)


@rule(aten.flip.default, layout=INHERITED)
def flip(x: QnnValue, dims: list[int]) -> QnnValue:
    for dim in dims if x.rank else ():
        x = take(x, dim, range(example(x.shape[dim]))[::-1])
    return x


@rule(aten.index_select.default, layout=INHERITED)
def index_select(x: QnnValue, dim: int, index: QnnValue) -> QnnValue:
    require(index.data is not None and x.rank, "its indices are computed at run time", kind="not_constant")
    assert index.data is not None
    return take(x, dim, index.data.flatten().tolist())


@rule(aten.constant_pad_nd.default, layout=INHERITED, int8=Int8.SHARES_QPARAMS)
def constant_pad(x: QnnValue, amounts: list[int], value: float) -> QnnValue:
    require_float(x)
    return pad(x, pad_amounts(x.rank, amounts), value)


def _register_pad(op: Op, *, reflects: bool) -> None:
    @rule(op, layout=INHERITED, preserve=True)
    def pad_from_inside(x: QnnValue, amounts: list[int]) -> QnnValue:
        for dim, (before, after) in pad_amounts(x.rank, amounts).items():
            last = example(x.shape[dim]) - 1
            places = range(-before, last + after + 1)
            if before or after:
                x = take(x, dim, [last - abs(last - abs(n)) if reflects else min(max(n, 0), last) for n in places])
        return x


for _dims in (1, 2, 3):
    _register_pad(getattr(aten, f"reflection_pad{_dims}d").default, reflects=True)
    _register_pad(getattr(aten, f"replication_pad{_dims}d").default, reflects=False)
