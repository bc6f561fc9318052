"""Quantize and dequantize. `integers` later turns what lies between them into integer ops."""

import torch

from lowerkit.plugin import DEQUANTIZE, INHERITED, QUANTIZE, checked_qparams, require
from lowerkit_qnn.graph import QnnValue
from lowerkit_qnn.ops.table import rule


@rule(QUANTIZE, layout=INHERITED)
def quantize(x: QnnValue, scale: float, zero_point: int, low: int, high: int, dtype: torch.dtype) -> QnnValue:
    qparams = checked_qparams(scale, zero_point, dtype, takes_int16=True)
    require((low, high) == qparams.limits, f"it quantizes to {low}..{high}, not to all of {dtype}", kind="quantization")
    return x.apply("Quantize", dtype=dtype, qparams=qparams)


@rule(DEQUANTIZE, layout=INHERITED)
def dequantize(x: QnnValue, _scale: float, _zero_point: int, _low: int, _high: int, _dtype: torch.dtype) -> QnnValue:
    """It is claimed only together with a QUANTIZE that has the same arguments."""
    return x.apply("Dequantize", dtype=torch.float32)
