"""Ops that only move data. None can rescale, so each shares its operand's scale and zero point."""

from collections.abc import Sequence

from torch.fx import Node

from lowerkit.plugin import (
    INHERITED,
    PERMUTED,
    RESHAPED,
    Int8,
    Order,
    Shape,
    TensorType,
    add_slicing_rules,
    channels_last,
    concat,
    contiguous,
    example,
    narrow,
    pad,
    pad_amounts,
    refuse,
    require,
)
from lowerkit_nxp.graph import TfliteValue
from lowerkit_nxp.ops.table import aten, rule

SHARES = Int8.SHARES_QPARAMS
_MAX_SLICES = 16

add_slicing_rules(rule)


def _after_permute(node: Node, operands: Sequence[TensorType], shape: Shape) -> Order:
    """A permute is free if it leaves an image channels-last. Otherwise it really transposes, and ends the format."""
    order = PERMUTED(node, operands, shape)
    return order if order == channels_last(4) else contiguous(len(shape))


@rule(aten.view.default, int8=SHARES)
@rule(aten.squeeze.dims, aten.squeeze.dim, aten.unsqueeze.default, layout=RESHAPED, int8=SHARES)
def view(x: TfliteValue, _how: object, *, out: TensorType) -> TfliteValue:
    """A format ends at a view, unless that only adds or drops dims of size 1."""
    return x.reshaped(out.shape)


@rule(aten.permute.default, layout=_after_permute, int8=SHARES)
def permute(x: TfliteValue, dims: list[int]) -> TfliteValue:
    return x.permute(dims)


@rule(aten.index_select.default, layout=INHERITED, int8=SHARES)
def index_select(x: TfliteValue, dim: int, index: TfliteValue) -> TfliteValue:
    if index.data is None or not x.rank or not 0 < index.data.numel() <= _MAX_SLICES:
        refuse(
            f"Neutron has no gather, and slices stand in only for up to {_MAX_SLICES} fixed indices", kind="missing_op"
        )
    return concat([narrow(x, dim, start, 1) for start in index.data.reshape(-1).tolist()], dim, x.grid)


@rule(aten.cat.default, layout=INHERITED, int8=SHARES)
def cat(parts: list[TfliteValue], dim: int, *, out: TensorType) -> TfliteValue:
    require(all(part.rank == out.rank and example(part.shape[dim]) for part in parts), "a tensor is empty")
    return concat(parts, dim, out.qparams)


@rule(aten.constant_pad_nd.default, layout=INHERITED, int8=SHARES)
def constant_pad(x: TfliteValue, amounts: list[int], value: float, *, out: TensorType) -> TfliteValue:
    return pad(x.graph.quantized(x, out.qparams), pad_amounts(x.rank, amounts), float(value))


@rule(aten.reflection_pad1d.default, aten.reflection_pad2d.default, layout=INHERITED, int8=SHARES, preserve=True)
def reflection_pad(x: TfliteValue, amounts: list[int], *, out: TensorType) -> TfliteValue:
    require(min(amounts) >= 0, "it crops as well as reflects")
    if not any(amounts):
        return x
    by_dim = pad_amounts(x.rank, amounts)
    stored_amounts = x.graph.numbers([by_dim.get(dim, (0, 0)) for dim in x.order])
    return x.graph.op("MIRROR_PAD", [x, stored_amounts], out.shape, x.order, None)
