"""Matrix products."""

import math

from lowerkit.plugin import ROWS, Int8, QParams, TensorType, Window, contiguous, require
from lowerkit_nxp.graph import TfliteValue
from lowerkit_nxp.ops.convolution import NHWC, convolve
from lowerkit_nxp.ops.table import aten, rule


@rule(aten.linear.default, layout=ROWS, preserve=True, int8=Int8.WEIGHTED)
def linear(x: TfliteValue, weight: TfliteValue, bias: TfliteValue | None, *, out: TensorType) -> TfliteValue:
    """This is a convolution of one tap, which is where Neutron is known to take a scale for each output."""
    require(
        weight.rank == 2 and weight.data is not None,
        "its weight is not a constant matrix, as Neutron needs",
        kind="not_constant",
    )
    require(x.data is None, "its input is a constant")
    outputs, inputs = weight.sizes
    if bias is not None:
        last_size = bias.sizes[-1] if bias.rank else 1
        require(math.prod(bias.sizes) == last_size == outputs, "its bias is not one number for each output")
    x, graph = x.innermost(-1), x.graph
    rows = graph.reinterpret(x, (1, inputs, 1, math.prod(x.sizes[:-1])), NHWC)
    y = convolve(rows, weight.reshaped((outputs, inputs, 1, 1)), bias, [Window(1, 1, 1, 0, 0)] * 2, 1, out.qparams)
    return graph.reinterpret(y, out.shape, x.order)


@rule(aten.mm.default, int8=Int8.WEIGHTED)
def product(x: TfliteValue, weight: TfliteValue, *, out: TensorType) -> TfliteValue:
    return linear(x, weight.transpose(0, 1), None, out=out)


@rule(aten.addmm.default, int8=Int8.WEIGHTED)
def product_with_bias(bias: TfliteValue, x: TfliteValue, weight: TfliteValue, *, out: TensorType) -> TfliteValue:
    return linear(x, weight.transpose(0, 1), bias, out=out)


@rule(aten.bmm.default, int8=Int8.SYMMETRIC)
def batched_product(a: TfliteValue, b: TfliteValue, *, out: TensorType) -> TfliteValue:
    """Neutron's batched product takes only zero points of 0."""
    a, b = (x.arranged(contiguous(3)) for x in (a, b))
    a, b = (x.graph.quantized(x, QParams.symmetric(*x.grid.range) if x.grid.zero_point else None) for x in (a, b))
    return a.graph.op("BATCH_MATMUL", [a, b], out.shape, contiguous(3), out.qparams)
