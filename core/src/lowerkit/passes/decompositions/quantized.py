"""Quantization ops in plain arithmetic, so that a program needs no library of quantized kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional as F

from lowerkit import ir
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE, ROUND_ROWS, QuantizedWeight, round_rows, spread
from lowerkit.passes.decompositions.registry import aten, rewrite
from lowerkit.upstream import exir  # noqa: F401  (registers torchao's ops)
from lowerkit.upstream.pytorch import untraced

torchao = torch.ops.torchao
rewrite(ROUND_ROWS)(round_rows)


@rewrite(QUANTIZE)
def quantize(x: Tensor, scale: float, zero: int, low: int, high: int, dtype: torch.dtype) -> Tensor:
    return ((x.float() * (1 / scale)).round() + zero).clamp(low, high).to(dtype)


@rewrite(DEQUANTIZE)
def dequantize(
    x: Tensor, scale: float, zero: int, _low: int, _high: int, _dtype: Any, out: torch.dtype | None
) -> Tensor:
    return ((x.float() - zero) * scale).to(out or torch.float32)


@rewrite(aten.fake_quantize_per_tensor_affine.default, aten.fake_quantize_per_tensor_affine.tensor_qparams)
def fake_quantize(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> Tensor:
    """This serves where the pass `adopt_fake_quantized` cannot, as for more than 8 bits."""
    rounded: Tensor = (((x * (1 / scale)).round() + zero).clamp(low, high) - zero) * scale
    return rounded.reshape(x.shape).to(x.dtype)


@rewrite(aten.fake_quantize_per_channel_affine.default)
def fake_quantize_channels(x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int) -> Tensor:
    shape = [-1 if dim == axis % x.dim() else 1 for dim in range(x.dim())]
    return fake_quantize(x, scales.reshape(shape), zeros.reshape(shape), low, high)


@rewrite(aten._fake_quantize_learnable_per_tensor_affine.default)
def fake_quantize_as_learnt(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, _factor: float) -> Tensor:
    return fake_quantize(x, scale, zero.round().clamp(low, high), low, high)


@rewrite(aten._fake_quantize_learnable_per_channel_affine.default)
def fake_quantize_channels_as_learnt(
    x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int, _factor: float
) -> Tensor:
    return fake_quantize_channels(x, scales, zeros.round().clamp(low, high), axis, low, high)


def _has_quantized_table(node: Node) -> bool:
    return ir.quantized_weight(ir.arguments(node)["weight"]) is not None


@rewrite(aten.embedding.default, when=_has_quantized_table)
def quantized_embedding(table: Tensor, ids: Tensor, *_for_training: Any, node: Node) -> Tensor:
    """Look up the integers, the zero points and the scales apart, so that the file holds the table in integers."""
    weight = ir.quantized_weight(ir.arguments(node)["weight"])
    assert weight
    if weight.bits == 4 and not table.shape[1] % 2:
        rows = _look_up_nibbles(weight, ids, table.dtype)
    else:
        rows = F.embedding(ids, weight.integers).to(table.dtype)
    if weight.zero_points is not None:
        rows = rows - _look_up_qparams(weight.zero_points, ids, table)
    return rows * _look_up_qparams(weight.scales, ids, table)


def _look_up_nibbles(weight: QuantizedWeight, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the integers in the rows `ids` of a table that is stored with two in each byte, as floats."""
    with untraced():
        packed = weight.pack_nibbles()
    pairs = F.embedding(ids, packed).to(dtype)
    high = (pairs * (1 / 16)).floor()
    return torch.stack([pairs - high * 16, high], -1).flatten(-2) - 8


def _look_up_qparams(qparams: Tensor, ids: Tensor, table: Tensor) -> Tensor:
    """Return the scales or the zero points of the table's rows `ids`, in a form that broadcasts to those rows."""
    row_blocks, column_blocks = qparams.shape
    with untraced():
        if row_blocks == 1 and table.shape[0] > 1:  # All rows have the same, so there is nothing to look up.
            return spread(qparams, table.shape)[0].to(table.dtype)
        by_row = spread(qparams, torch.Size([table.shape[0], column_blocks]))
        if by_row.is_floating_point() and column_blocks > 1 and torch.equal(by_row.bfloat16().float(), by_row):
            by_row = by_row.bfloat16()
    rows = F.embedding(ids, by_row)
    if rows.dtype != table.dtype:
        rows = rows.to(table.dtype)
    if column_blocks > 1:
        rows = rows.repeat_interleave(table.shape[1] // column_blocks, -1)
    return rows


def _is_by_rows(node: Node) -> bool:
    *leading, width = ir.arguments(node)["block_size"]
    return all(size == 1 for size in leading) and width == ir.value(node.all_input_nodes[0]).shape[-1]


@rewrite(torchao.choose_qparams_affine.default, when=lambda node: _is_by_rows(node) and node.args[1] == "SYMMETRIC")
def symmetric_qparams(
    x: Tensor, _how: str, _block: Any, _dtype: Any, low: int, high: int, eps: float, *_: Any, node: Node
) -> Any:
    scale = (x.abs().amax(-1) / ((high - low) / 2)).clamp(min=eps or torch.finfo(x.dtype).eps)
    pair = scale, torch.full(scale.shape, (high + low + 1) // 2)
    return [part.reshape(like.shape).to(like.dtype) for part, like in zip(pair, ir.value(node), strict=True)]


@rewrite(torchao.quantize_affine.default, when=_is_by_rows)
def quantize_rows(
    x: Tensor, _block: Any, scale: Tensor, zero: Tensor | None, dtype: torch.dtype, low: int, high: int
) -> Tensor:
    steps = (x * (1 / scale.reshape(*x.shape[:-1], 1))).round()
    return (steps if zero is None else steps + zero.reshape(*x.shape[:-1], 1)).clamp(low, high).to(dtype)


@rewrite(aten._int_mm.default)
def integer_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiply in float, which is exact while the sums stay under 2**24, and within float rounding beyond."""
    return (a.float() @ b.float()).to(torch.int32)
