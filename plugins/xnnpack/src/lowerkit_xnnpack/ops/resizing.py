"""Resizing images."""

from collections.abc import Sequence
from typing import Any

import torch

from lowerkit.plugin import (
    CHANNELS_LAST,
    Op,
    TensorType,
    concat,
    contiguous,
    dynamic_dims,
    narrow,
    refuse,
    resize_matrices,
    static,
    whole_factors,
)
from lowerkit_xnnpack.arithmetic import clamp, in_float32
from lowerkit_xnnpack.contraction import along
from lowerkit_xnnpack.convolutions import NHWC
from lowerkit_xnnpack.graph import XnnValue, require_float
from lowerkit_xnnpack.ops.convolution import convolution
from lowerkit_xnnpack.ops.table import aten, rule

_ALIGN_CORNERS = 0x8
# A block of a matrix has about this number of inputs. With fewer outputs or blocks, cutting does not pay.
_BLOCK, _LEAST_OUTPUTS, _LEAST_BLOCKS = 64, 8, 4
Scales = list[float] | None


def resize_by_matrices(x: XnnValue, out: TensorType, op: Op, *options: bool, scales: Scales = None) -> XnnValue:
    for dim, matrix in resize_matrices(op, x, out, *options, scales=scales):
        x = _apply_banded(x, dim, matrix.to(x.dtype))
    return x


def _apply_banded(x: XnnValue, dim: int, matrix: torch.Tensor) -> XnnValue:
    """Each output reads only a few neighbours, so a long dim is cut into blocks, whose work is linear in its length."""
    count = min(matrix.shape[1] // _BLOCK, len(matrix) // _LEAST_OUTPUTS)
    if count < _LEAST_BLOCKS:
        return along(x, dim, x.graph.constant(matrix))
    x, parts = x.innermost(dim), []
    for block in matrix.tensor_split(count):
        read = block.any(0).nonzero()
        start, size = int(read[0]), int(read[-1] - read[0]) + 1
        parts.append(along(narrow(x, dim, start, size), dim, x.graph.constant(block.narrow(1, start, size).clone())))
    return concat(parts, dim)


def _upsample_by_convolution(x: XnnValue, factors: Sequence[int], kernels: Sequence[torch.Tensor]) -> XnnValue:
    """Upsample each channel by a transposed convolution, which unlike XNNPACK's resize takes dynamic sizes."""
    channels = static(x.shape[1], "its channel count is dynamic")
    weight = x.graph.constant(torch.outer(*kernels).to(x.dtype).expand(channels, 1, -1, -1))
    padding = [(len(kernel) - factor) // 2 for kernel, factor in zip(kernels, factors, strict=True)]
    return convolution(x, weight, None, list(factors), padding, [1, 1], True, [0, 0], channels)


@rule(aten.upsample_nearest2d.vec, layout=CHANNELS_LAST, symbolic=["output_size"], preserve=True)
def nearest(x: XnnValue, _size: list[int] | None, scales: Scales, *, out: TensorType) -> XnnValue:
    require_float(x)
    factors = whole_factors(x, out, scales)
    if not factors:
        return resize_by_matrices(x, out, aten.upsample_nearest2d.default, scales=scales)
    if dynamic_dims(x.shape) > 1:
        return _upsample_by_convolution(x, factors, [torch.ones(factor) for factor in factors])
    batch, channels, height, width = x.shape
    rows = x.graph.reinterpret(x.arranged(NHWC), (batch * height, 1, width, 1, channels), contiguous(5))
    grown = concat([concat([rows] * factors[1], 3)] * factors[0], 1)
    return x.graph.reinterpret(grown, out.shape, NHWC)


@rule(aten.upsample_bilinear2d.vec, layout=CHANNELS_LAST, symbolic=["output_size"], preserve=True)
@in_float32
def bilinear(x: XnnValue, _size: list[int] | None, align_corners: bool, scales: Scales, *, out: TensorType) -> XnnValue:
    if not out.is_static(2, 3):
        factors = whole_factors(x, out, scales)
        if not factors or align_corners:
            refuse(
                "its result has a dynamic size, and it does not just multiply the sizes by integers",
                kind="dynamic_size",
            )
        tents = [_tent(factor) for factor in factors]
        # At the border some of the weights fall outside. Dividing by the rest is the same as repeating the edge.
        ones = clamp(narrow(x, 1, 0, 1), 1, 1)
        return _upsample_by_convolution(x, factors, tents) / _upsample_by_convolution(ones, factors, tents)
    # XNNPACK places its samples by the ratio of the sizes, and PyTorch by the scale factor if it has one.
    sizes = zip(x.shape[2:], out.shape[2:], scales or (), strict=False)
    by_ratio = align_corners or all(isinstance(old, int) and old * scale == new for old, new, scale in sizes)
    if not by_ratio or (align_corners and 1 in out.shape[2:]):
        return resize_by_matrices(x, out, aten.upsample_bilinear2d.default, align_corners, scales=scales)
    size: dict[str, Any] = {
        "new_height": out.shape[2],
        "new_width": out.shape[3],
        "flags": _ALIGN_CORNERS if align_corners else 0,
    }
    return x.graph.emit("StaticResizeBilinear2D", [x.arranged(NHWC)], out.shape, NHWC, **size)


def _tent(factor: int) -> torch.Tensor:
    length = 2 * factor - factor % 2
    return 1 - (torch.arange(length) - (length - 1) / 2).abs() / factor


def _register_by_matrices(op: Op) -> None:
    @rule(op.overloadpacket.vec, layout=CHANNELS_LAST, preserve=True)
    @in_float32
    def resize(
        x: XnnValue, _size: list[int] | None, align_corners: bool, scales: Scales, *, out: TensorType
    ) -> XnnValue:
        return resize_by_matrices(x, out, op, align_corners, scales=scales)


for _op in (aten.upsample_bicubic2d, aten._upsample_bicubic2d_aa, aten._upsample_bilinear2d_aa):
    _register_by_matrices(_op.default)
