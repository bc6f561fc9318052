"""The operands of integer kernels: the qparams of activations, and weights and biases in integers."""

import torch

from lowerkit.backends.kit.rules import require
from lowerkit.backends.kit.stored import Stored
from lowerkit.ir.quantized import QParams, spread

# Kernels take only scales that are normal float32 numbers, as their inverses must be.
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-37, 1e37
# A kernel adds the products to the bias in int32, so the bias must leave room for them.
_LARGEST_BIAS = 2**31 - 2**26


def checked_qparams(scale: float, zero_point: int, dtype: torch.dtype, *, takes_int16: bool = False) -> QParams:
    """Return the arguments of a QUANTIZE or DEQUANTIZE as a kernel holds them, or decline the op if none can."""
    is_taken = dtype == torch.int8 or (takes_int16 and dtype == torch.int16)
    taken = "int8 and int16 run" if takes_int16 else "int8 runs"
    require(is_taken, f"it is quantized to {dtype}, and only {taken} here", kind="quantization")
    require(
        _SMALLEST_SCALE < scale < _LARGEST_SCALE,
        f"its scale {scale} is beyond what a kernel can hold",
        kind="quantization",
    )
    qparams = QParams(torch.tensor(scale, dtype=torch.float32).item(), zero_point, dtype)
    least, greatest = qparams.limits
    require(
        least <= zero_point <= greatest, f"its zero point {zero_point} does not fit in {dtype}", kind="quantization"
    )
    return qparams


def qparams_of(node: Stored) -> QParams:
    """Return the qparams of a tensor of bytes. A node that has none only moves its input, and has that one's."""
    while node.qparams is None and node.inputs:
        node = node.inputs[0]
    return node.qparams or QParams(1.0, 0)


def per_channel(weight: Stored) -> Stored | None:
    """Return a quantized weight in symmetric int8, with one scale for each index of its first dim.

    The result is None unless that holds the weight exactly. Zero points are subtracted from the integers where those
    have room for it, as 4-bit ones always have.
    """
    quantized = weight.quantized
    if quantized is None or weight.data is None or weight.dtype != torch.float32:
        return None
    integers = quantized.integers
    by_channel = spread(quantized.scales, integers.shape[:1] + quantized.scales.shape[1:]).flatten(1)
    by_channel = by_channel.expand(len(integers), -1)
    scales = by_channel[:, 0].contiguous()
    if (by_channel != by_channel[:, :1]).any() or not scales.min() > _SMALLEST_SCALE:
        return None
    if quantized.zero_points is not None:
        integers = integers.short() - spread(quantized.zero_points, integers.shape)
        if integers.abs().max() > 127:
            return None
    return Stored("Constant", weight.shape, torch.int8, data=integers.to(torch.int8), scales=scales)


def int32_bias(bias: torch.Tensor | None, scales: torch.Tensor) -> Stored | None:
    """Return a layer's bias in int32, or None if it does not fit. A layer without a bias gets zeros.

    `scales` has the scale of each output channel's sum, which is the input's scale times the weight's.
    """
    integers = torch.zeros_like(scales) if bias is None else (bias.reshape(-1) / scales).round()
    if not integers.abs().max() < _LARGEST_BIAS:
        return None
    return Stored("Constant", (len(integers),), torch.int32, data=integers.to(torch.int32), scales=scales)
