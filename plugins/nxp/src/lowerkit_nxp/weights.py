"""The constant operands of a convolution, in integers."""

from dataclasses import replace

import torch

from lowerkit.plugin import QParams, QuantizedWeight, Stored, int32_bias, per_channel, refuse, require
from lowerkit_nxp.graph import TfliteValue


def to_integers(
    x: TfliteValue, weight: TfliteValue, bias: TfliteValue | None, result: QParams | None
) -> tuple[TfliteValue, TfliteValue]:
    """Return the int8 weight and the int32 bias of a layer. `weight` lies in memory with its output channels first."""
    require(
        weight.data is not None,
        "its weight is computed at run time, and Neutron needs a constant one",
        kind="not_constant",
    )
    require(
        bias is None or bias.data is not None,
        "its bias is computed at run time, and Neutron needs a constant one",
        kind="not_constant",
    )
    int8 = per_channel(weight.node)
    if not int8 or int8.scales is None:
        refuse(_why_not_int8(weight.node), kind="quantization")
    sum_scales = int8.scales * x.grid.scale
    int32 = int32_bias(bias.data if bias else None, sum_scales)
    if not int32:
        refuse("its bias does not fit in int32 at these scales", kind="quantization")
    require(
        result and sum_scales.max() / result.scale < 2**7,
        "its scales in and out are too far apart",
        kind="quantization",
    )
    return replace(weight, node=int8), TfliteValue(int32.shape, torch.int32, (0,), x.graph, int32)


def make_depthwise_weight(x: TfliteValue, factors: torch.Tensor, offsets: torch.Tensor) -> TfliteValue:
    """Return a weight of one tap that multiplies each channel of `x` by its factor, for a bias of `offsets`.

    With a scale for each channel, int8 holds the factors almost exactly.
    """
    # The scale may have to be larger than the factor needs, for the offset to fit in int32.
    scales = torch.maximum(factors.abs() / 127, offsets.abs() / x.grid.scale / 2**30).clamp(min=1e-20)
    integers = (factors / scales).round().to(torch.int8)
    weight = QuantizedWeight(integers.view(-1, 1, 1, 1), 8, scales.view(-1, 1, 1, 1))
    return x.graph.quantized_constant(weight.dequantize(), weight)


def _why_not_int8(weight: Stored) -> str:
    if weight.quantized and weight.quantized.zero_points is not None:
        return "its weight has zero points, and Neutron takes only symmetric int8 with a scale for each output channel"
    return "its weight is not quantized to int8 with a scale for each output channel"
