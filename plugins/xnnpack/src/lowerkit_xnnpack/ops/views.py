"""Ops that only move data."""

from collections.abc import Sequence
from itertools import pairwise

from lowerkit.plugin import (
    INHERITED,
    PERMUTED,
    RESHAPED,
    Int8,
    Size,
    TensorType,
    add_slicing_rules,
    concat,
    example,
    narrow,
    pad,
    pad_amounts,
    product,
    refuse,
    require,
    static,
)
from lowerkit_xnnpack import movement
from lowerkit_xnnpack.graph import XnnValue, with_rank
from lowerkit_xnnpack.movement import reshape, subsample, take, unsqueeze
from lowerkit_xnnpack.ops.table import aten, rule

_MANY_ELEMENTS = 1 << 12

add_slicing_rules(rule, reshape=reshape, subsample=subsample)


@rule(
    aten.view.default,
    aten.squeeze.dims,
    aten.squeeze.dim,
    aten.unsqueeze.default,
    layout=RESHAPED,
    symbolic=["size"],
    int8=Int8.SHARES_QPARAMS,
)
def view(x: XnnValue, _how: object, *, out: TensorType) -> XnnValue:
    return reshape(x, out.shape)


@rule(aten.permute.default, layout=PERMUTED, int8=Int8.SHARES_QPARAMS)
def permute(x: XnnValue, dims: list[int]) -> XnnValue:
    return x.permute(dims)


@rule(aten.expand.default, layout=INHERITED, symbolic=["size"])
def expand(x: XnnValue, _size: list[Size], _implicit: bool, *, out: TensorType) -> XnnValue:
    return movement.expand(x, out.shape)


@rule(aten.repeat.default, layout=INHERITED)
def repeat(x: XnnValue, repeats: list[int]) -> XnnValue:
    require(all(repeats), "a tensor is empty")
    x = with_rank(x, len(repeats))
    for dim, count in enumerate(repeats):
        if x.shape[dim] == 1:
            x = movement.expand(x, (*x.shape[:dim], count, *x.shape[dim + 1 :]))
        else:
            x = concat([x] * count, dim)
    return x


@rule(aten.cat.default, layout=INHERITED, int8=Int8.SHARES_QPARAMS)
def cat(parts: list[XnnValue], dim: int, *, out: TensorType) -> XnnValue:
    require(all(part.rank == out.rank for part in parts), "a tensor is empty")
    return concat([part.to(out.dtype) for part in parts], dim)


@rule(aten.slice_scatter.default, layout=INHERITED)
def overwrite(x: XnnValue, new: XnnValue, dim: int, start: int | None, _end: int | None, step: int) -> XnnValue:
    require(step == 1, f"step={step}: XNNPACK has no scatter")
    first = start or 0
    if first < 0:
        first = max(first + _length(x, dim), 0)
    end = first + static(new.shape[dim], "XNNPACK cannot count from a dynamic size")
    parts = []
    if first > 0:
        parts.append(narrow(x, dim, 0, first))
    parts.append(new.to(x.dtype))
    if end != x.shape[dim]:
        parts.append(narrow(x, dim, end, x.shape[dim] - end))
    return concat(parts, dim)


@rule(aten.select_scatter.default, layout=INHERITED, preserve=True)
def overwrite_one(x: XnnValue, new: XnnValue, dim: int, index: int) -> XnnValue:
    return overwrite(x, unsqueeze(new, dim), dim, index, None, 1)


@rule(aten.copy.default, layout=INHERITED)
def copy(_old: XnnValue, new: XnnValue, *, out: TensorType) -> XnnValue:
    return movement.expand(new.to(out.dtype), out.shape)


@rule(aten.constant_pad_nd.default, layout=INHERITED, int8=Int8.SHARES_QPARAMS)
def constant_pad(x: XnnValue, amounts: list[int], value: float) -> XnnValue:
    return pad(x, pad_amounts(x.rank, amounts), float(value))


@rule(aten.reflection_pad1d.default, aten.reflection_pad2d.default, layout=INHERITED, preserve=True)
@rule(aten.reflection_pad3d.default, layout=INHERITED, preserve=True)
def reflection_pad(x: XnnValue, amounts: list[int]) -> XnnValue:
    for dim, (before, after) in pad_amounts(x.rank, amounts).items():
        last = _length(x, dim) - 1 if after else 0
        require(min(before, after) >= 0, "it crops as well as pads")
        x = _add_borders(x, dim, range(before, 0, -1), range(last - 1, last - 1 - after, -1))
    return x


@rule(aten.replication_pad1d.default, aten.replication_pad2d.default, layout=INHERITED, preserve=True)
@rule(aten.replication_pad3d.default, layout=INHERITED, preserve=True)
def replication_pad(x: XnnValue, amounts: list[int]) -> XnnValue:
    for dim, (before, after) in pad_amounts(x.rank, amounts).items():
        last = _length(x, dim) - 1 if after else 0
        require(min(before, after) >= 0, "it crops as well as pads")
        x = _add_borders(x, dim, [0] * before, [last] * after)
    return x


@rule(aten.flip.default, layout=INHERITED)
def flip(x: XnnValue, dims: list[int]) -> XnnValue:
    for dim in dims if x.rank else ():
        x = _take_long_runs(x, dim, range(_length(x, dim))[::-1])
    return x


@rule(aten.roll.default, layout=INHERITED, preserve=True)
def roll(x: XnnValue, shifts: list[int], dims: list[int]) -> XnnValue:
    if not dims or not x.rank:
        return reshape(roll(reshape(x, [product(x.shape)]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = _length(x, dim)
        x = take(x, dim, [(index - shift) % size for index in range(size)])
    return x


@rule(aten.index_select.default, layout=INHERITED, int8=Int8.SHARES_QPARAMS)
def index_select(x: XnnValue, dim: int, index: XnnValue) -> XnnValue:
    if index.data is None or not x.rank:
        refuse("XNNPACK has no gather", kind="missing_op")
    return _take_long_runs(x, dim, index.data.reshape(-1).tolist())


def _take_long_runs(x: XnnValue, dim: int, indices: Sequence[int]) -> XnnValue:
    """A slice makes a call for each run in memory. Where those would be single elements, transposing is faster."""
    slices = 1 + sum(after != before + 1 for before, after in pairwise(indices))
    is_innermost = x.is_static() and product(x.stored_shape[x.axis(dim) + 1 :]) == 1
    is_worth_it = 2 * slices > example(x.shape[dim]) and example(product(x.shape)) >= _MANY_ELEMENTS
    if is_innermost and is_worth_it and x.data is None:
        outermost = (dim % x.rank, *(other for other in x.order if other != dim % x.rank))
        return take(x.arranged(outermost), dim, indices).arranged(x.order)
    return take(x, dim, indices)


def _length(x: XnnValue, dim: int) -> int:
    return static(x.shape[dim], "XNNPACK cannot count back from a dynamic size")


def _add_borders(x: XnnValue, dim: int, before: Sequence[int], after: Sequence[int]) -> XnnValue:
    """Return `x` between copies of its own elements at these indices along `dim`."""
    parts = [x]
    if before:
        parts.insert(0, take(x, dim, before))
    if after:
        parts.append(take(x, dim, after))
    return concat(parts, dim)
