"""Ops that only move data, by places that are known at lowering time."""

from itertools import accumulate

import numpy as np
from coremltools.converters.mil import Builder as mb

from lowerkit.plugin import Op, Size, TensorType, pad_amounts, require, static
from lowerkit_coreml.graph import MilGraph, MilValue, Var
from lowerkit_coreml.movement import pad, reshape, sliced, stretched, take, with_rank
from lowerkit_coreml.ops.table import aten, rule


def unrounded(x: MilValue) -> Var:
    """Return the variable of an operand that is only moved, in the precision that it has."""
    x.graph.keep_precision(x)
    return x.var


@rule(aten.view.default, symbolic=["size"])
def view(graph: MilGraph, x: MilValue, _size: list[Size], *, out: TensorType) -> Var:
    return reshape(graph, unrounded(x), out.shape)


@rule(aten.unsqueeze.default)
def unsqueeze(x: MilValue, dim: int) -> Var:
    return mb.expand_dims(x=unrounded(x), axes=[dim]) if x.rank else unrounded(x)


@rule(aten.squeeze.dims, aten.squeeze.dim)
def squeeze(x: MilValue, dims: list[int] | int, *, out: TensorType) -> Var:
    axes = [dim for dim in (dims if isinstance(dims, list) else [dims]) if out.rank and x.shape[dim] == 1]
    return mb.squeeze(x=unrounded(x), axes=axes) if axes else unrounded(x)


@rule(aten.permute.default)
def permute(x: MilValue, dims: list[int]) -> Var:
    return mb.transpose(x=unrounded(x), perm=dims)


@rule(aten.expand.default, symbolic=["size"])
def expand(graph: MilGraph, x: MilValue, _size: object, _implicit: bool, *, out: TensorType) -> Var:
    shape = (1,) * (out.rank - x.rank) + x.shape
    counts = [new if old == 1 else 1 for old, new in zip(shape, out.shape, strict=True)]
    y = with_rank(unrounded(x), out.rank)
    if out.is_static():
        return y if set(counts) <= {1} else mb.tile(x=y, reps=counts)
    for dim, count in enumerate(counts):
        if count != 1:
            y = stretched(graph, y, dim, count)
    return y


@rule(aten.copy.default)
def copy(graph: MilGraph, _old: MilValue, new: MilValue, *, out: TensorType) -> Var:
    return expand(graph, new, None, False, out=out)


@rule(aten.repeat.default, symbolic=["repeats"])
def repeat(graph: MilGraph, x: MilValue, repeats: list[Size]) -> Var:
    y, shape = with_rank(unrounded(x), len(repeats)), [1] * (len(repeats) - x.rank) + list(x.shape)
    for dim, count in enumerate(repeats):
        if isinstance(count, int):
            continue
        if shape[dim] == 1:
            y, shape[dim] = stretched(graph, y, dim, count), count
        else:
            graph.check((count, *shape))
            shape[dim] *= count
            y = reshape(graph, stretched(graph, mb.expand_dims(x=y, axes=[dim]), dim, count), tuple(shape))
    fixed = [count if isinstance(count, int) else 1 for count in repeats]
    return y if set(fixed) <= {1} else mb.tile(x=y, reps=fixed)


@rule(aten.slice.Tensor, symbolic=["start", "end"])
def slice_(graph: MilGraph, x: MilValue, dim: int, start: Size | None, end: Size | None, step: int) -> Var:
    size = x.shape[dim]
    if isinstance(size, int) and isinstance(start, int | None) and isinstance(end, int | None):
        start, end, _ = slice(start, end).indices(size)
    to_the_end = end == size or (isinstance(end, int) and end >= 2**31 - 1)
    return sliced(graph, unrounded(x), dim, start or 0, None if to_the_end else end, step)


@rule(aten.select.int, symbolic=["index"])
def select(graph: MilGraph, x: MilValue, dim: int, index: Size) -> Var:
    y = sliced(graph, unrounded(x), dim, index, index + 1 or None)
    return mb.squeeze(x=y, axes=[dim]) if x.rank > 1 else y


@rule(aten.split_with_sizes.default, symbolic=["split_sizes"])
def split(graph: MilGraph, x: MilValue, sizes: list[Size], dim: int) -> list[Var]:
    pairs = zip(accumulate(sizes, initial=0), sizes, strict=False)
    return [None if size == 0 else sliced(graph, unrounded(x), dim, start, start + size) for start, size in pairs]


@rule(aten.cat.default)
def cat(graph: MilGraph, parts: list[MilValue], dim: int, *, out: TensorType) -> Var:
    graph.keep_precision(*parts)
    return mb.concat(values=[graph.operand(part, out.dtype) for part in parts], axis=dim)


@rule(aten.slice_scatter.default)
def overwrite(
    graph: MilGraph, x: MilValue, new: MilValue, dim: int, start: int | None, end: int | None, step: int
) -> Var:
    require(step == 1, f"step={step}: only a whole run can be replaced")
    graph.keep_precision(x, new)
    size = static(x.shape[dim], "it writes into a dynamic dimension")
    start, end, _ = slice(start, end).indices(size)
    before, after = ([sliced(graph, x.var, dim, a, b)] if a < b else [] for a, b in ((0, start), (end, size)))
    return mb.concat(values=[*before, graph.operand(new, x.dtype), *after], axis=dim)


@rule(aten.constant_pad_nd.default)
def constant_pad(graph: MilGraph, x: MilValue, amounts: list[int], value: float) -> Var:
    return pad(graph, unrounded(x), pad_amounts(x.rank, amounts), value)


def _register_pad(mode: str, *ops: Op) -> None:
    @rule(*ops)
    def pad_from_inside(graph: MilGraph, x: MilValue, amounts: list[int]) -> Var:
        """Core ML does this only in the last two dims."""
        require(min(amounts) >= 0, "it crops as well as pads")
        y, sides = unrounded(x), pad_amounts(x.rank, amounts)
        if len(sides) == 3:
            last = static(x.shape[-3], "it pads a dynamic depth") - 1
            before, after = sides.pop(x.rank - 3)
            places = range(-before, last + after + 1)
            inside = [last - abs(last - abs(n)) if mode == "reflect" else min(max(n, 0), last) for n in places]
            y = take(graph, y, x.rank - 3, inside)
        flat = [side for dim in sorted(sides) for side in sides[dim]]
        return mb.pad(x=y, pad=flat, mode=mode, constant_val=graph.number(0))


for _mode, _name in (("reflect", "reflection"), ("replicate", "replication")):
    _register_pad(_mode, *(getattr(aten, f"{_name}_pad{n}d").default for n in (1, 2, 3)))


@rule(aten.flip.default)
def flip(x: MilValue, dims: list[int]) -> Var:
    return mb.reverse(x=unrounded(x), axes=dims) if dims else unrounded(x)


@rule(aten.pixel_shuffle.default)
def pixel_shuffle(x: MilValue, factor: int) -> Var:
    require(x.rank == 4, "Core ML shuffles only a batch of images")
    return mb.pixel_shuffle(x=unrounded(x), upscale_factor=factor)


@rule(aten.pixel_unshuffle.default)
def pixel_unshuffle(graph: MilGraph, x: MilValue, factor: int) -> Var:
    require(x.rank == 4, "Core ML shuffles only a batch of images")
    graph.needs(16, "pixel_unshuffle")
    return mb.pixel_unshuffle(x=unrounded(x), downscale_factor=np.uint32(factor))
