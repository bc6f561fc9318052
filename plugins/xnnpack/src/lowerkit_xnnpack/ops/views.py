"""Ops that only move data."""

from itertools import accumulate

from lowerkit.plugin import (
    INHERITED,
    PERMUTED,
    REDUCED,
    RESHAPED,
    Int8,
    Size,
    TensorType,
    pad_amounts,
    product,
    refuse,
    require,
)
from lowerkit_xnnpack import movement
from lowerkit_xnnpack.graph import Value, with_rank
from lowerkit_xnnpack.movement import concat, every, narrow, reshape, take, unsqueeze
from lowerkit_xnnpack.ops.table import aten, rule


@rule(
    aten.view.default,
    aten.squeeze.dims,
    aten.squeeze.dim,
    aten.unsqueeze.default,
    layout=RESHAPED,
    symbolic=["size"],
    int8=Int8.SHARES_QPARAMS,
)
def view(x: Value, _how: object, *, out: TensorType) -> Value:
    return reshape(x, out.shape)


@rule(aten.permute.default, layout=PERMUTED, int8=Int8.SHARES_QPARAMS)
def permute(x: Value, dims: list[int]) -> Value:
    return x.permute(dims)


@rule(aten.expand.default, layout=INHERITED, symbolic=["size"])
def expand(x: Value, _size: list[Size], _implicit: bool, *, out: TensorType) -> Value:
    return movement.expand(x, out.shape)


@rule(aten.repeat.default, layout=INHERITED)
def repeat(x: Value, repeats: list[int]) -> Value:
    require(all(repeats), "a tensor is empty")
    x = with_rank(x, len(repeats))
    for dim, count in enumerate(repeats):
        if x.shape[dim] == 1:
            x = movement.expand(x, (*x.shape[:dim], count, *x.shape[dim + 1 :]))
        else:
            x = concat([x] * count, dim)
    return x


def _index(x: Value, dim: int, index: int) -> int:
    size = x.shape[dim]
    if index >= 0:
        return index
    return max(index + size, 0) if isinstance(size, int) else refuse("XNNPACK cannot count back from a dynamic size")


@rule(aten.slice.Tensor, layout=INHERITED, symbolic=["end"], int8=Int8.SHARES_QPARAMS)
def slice_(x: Value, dim: int, start: int | None, _end: Size | None, step: int, *, out: TensorType) -> Value:
    count = out.shape[dim]
    require(count != 0, "a tensor is empty")
    return every(narrow(x, dim, _index(x, dim, start or 0), (count - 1) * step + 1), dim, step)


@rule(aten.select.int, layout=REDUCED, int8=Int8.SHARES_QPARAMS)
def select(x: Value, dim: int, index: int, *, out: TensorType) -> Value:
    return reshape(narrow(x, dim, _index(x, dim, index), 1), out.shape)


@rule(aten.split_with_sizes.default, layout=INHERITED, int8=Int8.SHARES_QPARAMS)
def split(x: Value, sizes: list[int], dim: int) -> list[Value | None]:
    starts = accumulate(sizes, initial=0)
    return [narrow(x, dim, start, size) if size else None for start, size in zip(starts, sizes, strict=False)]


@rule(aten.cat.default, layout=INHERITED, int8=Int8.SHARES_QPARAMS)
def cat(parts: list[Value], dim: int, *, out: TensorType) -> Value:
    require(all(part.rank == out.rank for part in parts), "a tensor is empty")
    return concat([part.to(out.dtype) for part in parts], dim)


@rule(aten.slice_scatter.default, layout=INHERITED)
def overwrite(x: Value, new: Value, dim: int, start: int | None, _end: int | None, step: int) -> Value:
    require(step == 1, f"step={step}: XNNPACK has no scatter")
    first, count = _index(x, dim, start or 0), new.shape[dim]
    if not isinstance(count, int):
        refuse("XNNPACK cannot count from a dynamic size")
    kept = [
        [narrow(x, dim, at, size)] if size != 0 else []
        for at, size in ((0, first), (first + count, x.shape[dim] - first - count))
    ]
    return concat([*kept[0], new.to(x.dtype), *kept[1]], dim)


@rule(aten.select_scatter.default, layout=INHERITED, preserve=True)
def overwrite_one(x: Value, new: Value, dim: int, index: int) -> Value:
    return overwrite(x, unsqueeze(new, dim), dim, index, None, 1)


@rule(aten.copy.default, layout=INHERITED)
def copy(_old: Value, new: Value, *, out: TensorType) -> Value:
    return movement.expand(new.to(out.dtype), out.shape)


@rule(aten.constant_pad_nd.default, layout=INHERITED, int8=Int8.SHARES_QPARAMS)
def constant_pad(x: Value, amounts: list[int], value: float) -> Value:
    return movement.pad(x, pad_amounts(x.rank, amounts), float(value))


@rule(aten.reflection_pad1d.default, aten.reflection_pad2d.default, layout=INHERITED, preserve=True)
@rule(aten.reflection_pad3d.default, layout=INHERITED, preserve=True)
def reflection_pad(x: Value, amounts: list[int]) -> Value:
    for dim, (before, after) in pad_amounts(x.rank, amounts).items():
        last = _length(x, dim, after) - 1
        x = _bordered(x, dim, [*range(before, 0, -1)], [*range(last - 1, last - 1 - after, -1)], (before, after))
    return x


@rule(aten.replication_pad1d.default, aten.replication_pad2d.default, layout=INHERITED, preserve=True)
@rule(aten.replication_pad3d.default, layout=INHERITED, preserve=True)
def replication_pad(x: Value, amounts: list[int]) -> Value:
    for dim, (before, after) in pad_amounts(x.rank, amounts).items():
        x = _bordered(x, dim, [0] * before, [_length(x, dim, after) - 1] * after, (before, after))
    return x


@rule(aten.flip.default, layout=INHERITED)
def flip(x: Value, dims: list[int]) -> Value:
    for dim in dims if x.rank else ():
        x = take(x, dim, range(_length(x, dim, needed=True))[::-1])
    return x


@rule(aten.roll.default, layout=INHERITED, preserve=True)
def roll(x: Value, shifts: list[int], dims: list[int]) -> Value:
    if not dims or not x.rank:
        return reshape(roll(reshape(x, [product(x.shape)]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = _length(x, dim, needed=True)
        x = take(x, dim, [(index - shift) % size for index in range(size)])
    return x


@rule(aten.index_select.default, layout=INHERITED, int8=Int8.SHARES_QPARAMS)
def index_select(x: Value, dim: int, index: Value) -> Value:
    if index.data is None or not x.rank:
        refuse("XNNPACK has no gather")
    return take(x, dim, index.data.reshape(-1).tolist())


def _length(x: Value, dim: int, needed: object) -> int:
    size = x.shape[dim]
    require(isinstance(size, int) or not needed, "XNNPACK cannot count back from a dynamic size")
    return size if isinstance(size, int) else 0


def _bordered(x: Value, dim: int, first: list[int], last: list[int], amounts: tuple[int, int]) -> Value:
    require(min(amounts) >= 0, "it crops as well as pads")
    before, after = ([take(x, dim, indices)] if indices else [] for indices in (first, last))
    return concat([*before, x, *after], dim)
