"""Quantize and dequantize. `integers` later turns what lies between them into integer kernels."""

import torch

from lowerkit.plugin import DEQUANTIZE, INHERITED, QUANTIZE, ROUND_ROWS, ROWS, checked_qparams
from lowerkit_xnnpack.arithmetic import clamp, unary
from lowerkit_xnnpack.graph import XnnValue
from lowerkit_xnnpack.ops.table import rule


@rule(QUANTIZE, layout=INHERITED)
def quantize(x: XnnValue, scale: float, zero_point: int, low: int, high: int, dtype: torch.dtype) -> XnnValue:
    qparams, x = checked_qparams(scale, zero_point, dtype), x.to(torch.float32)
    if (low, high) != (-128, 127):
        x = clamp(x, (low - zero_point) * scale, (high - zero_point) * scale)
    return x.graph.emit("Convert", [x], x.shape, x.order, dtype=torch.int8, qparams=qparams)


@rule(DEQUANTIZE, layout=INHERITED)
def dequantize(
    x: XnnValue, scale: float, zero_point: int, _low: int, _high: int, dtype: torch.dtype, result: torch.dtype | None
) -> XnnValue:
    return x.dequantized(checked_qparams(scale, zero_point, dtype)).to(result or torch.float32)


@rule(ROUND_ROWS, layout=ROWS)
def round_rows(x: XnnValue) -> XnnValue:
    return unary("RoundRows", x.innermost(-1))
