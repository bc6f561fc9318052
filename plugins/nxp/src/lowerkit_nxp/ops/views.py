"""Ops that only move data. None can rescale, so each shares its operand's scale and zero point."""

from collections.abc import Sequence
from itertools import accumulate

from torch.fx import Node

from lowerkit.plugin import (
    INHERITED,
    PERMUTED,
    REDUCED,
    RESHAPED,
    Int8,
    Order,
    Shape,
    TensorType,
    channels_last,
    contiguous,
    example,
    pad_amounts,
    refuse,
    require,
)
from lowerkit_nxp.graph import Value
from lowerkit_nxp.movement import concat, narrow, pad
from lowerkit_nxp.ops.table import aten, rule

SHARES = Int8.SHARES_QPARAMS
_MAX_SLICES = 16


def _after_permute(node: Node, operands: Sequence[TensorType], shape: Shape) -> Order:
    """A permute is free if it leaves an image channels-last. Otherwise it really transposes, and ends the format."""
    order = PERMUTED(node, operands, shape)
    return order if order == channels_last(4) else contiguous(len(shape))


@rule(aten.view.default, int8=SHARES)
@rule(aten.squeeze.dims, aten.squeeze.dim, aten.unsqueeze.default, layout=RESHAPED, int8=SHARES)
def view(x: Value, _how: object, *, out: TensorType) -> Value:
    """A format ends at a view, unless that only adds or drops dims of size 1."""
    return x.reshaped(out.shape)


@rule(aten.permute.default, layout=_after_permute, int8=SHARES)
def permute(x: Value, dims: list[int]) -> Value:
    return x.permute(dims)


@rule(aten.slice.Tensor, layout=INHERITED, int8=SHARES)
def slice_(x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    taken = range(x.sizes[dim])[start:end:step]
    require(taken, "a tensor is empty")
    require(step == 1 or len(taken) == 1, f"step={step}: Neutron's slice has no step")
    return narrow(x, dim, taken[0], len(taken))


@rule(aten.select.int, layout=REDUCED, int8=SHARES)
def select(x: Value, dim: int, index: int, *, out: TensorType) -> Value:
    return narrow(x, dim, index % x.sizes[dim], 1).reshaped(out.shape)


@rule(aten.split_with_sizes.default, layout=INHERITED, int8=SHARES)
def split(x: Value, sizes: list[int], dim: int) -> list[Value | None]:
    starts = accumulate(sizes, initial=0)
    return [narrow(x, dim, start, size) if size else None for start, size in zip(starts, sizes, strict=False)]


@rule(aten.index_select.default, layout=INHERITED, int8=SHARES)
def index_select(x: Value, dim: int, index: Value) -> Value:
    if index.data is None or not x.rank or not 0 < index.data.numel() <= _MAX_SLICES:
        refuse(f"Neutron has no gather, and slices stand in only for up to {_MAX_SLICES} fixed indices")
    return concat([narrow(x, dim, start, 1) for start in index.data.reshape(-1).tolist()], dim, x.grid)


@rule(aten.cat.default, layout=INHERITED, int8=SHARES)
def cat(parts: list[Value], dim: int, *, out: TensorType) -> Value:
    require(all(part.rank == out.rank and example(part.shape[dim]) for part in parts), "a tensor is empty")
    return concat(parts, dim, out.qparams)


@rule(aten.constant_pad_nd.default, layout=INHERITED, int8=SHARES)
def constant_pad(x: Value, amounts: list[int], value: float, *, out: TensorType) -> Value:
    return pad(x.graph.quantized(x, out.qparams), pad_amounts(x.rank, amounts), float(value))


@rule(aten.reflection_pad1d.default, aten.reflection_pad2d.default, layout=INHERITED, int8=SHARES, preserve=True)
def reflection_pad(x: Value, amounts: list[int]) -> Value:
    return pad(x, pad_amounts(x.rank, amounts), None)
