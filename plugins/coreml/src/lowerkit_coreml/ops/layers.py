"""Matrix products and convolutions."""

from dataclasses import replace

from coremltools.converters.mil import Builder as mb

from lowerkit.plugin import Convolution, Int8, QuantizedWeight, require
from lowerkit_coreml.graph import MilGraph, MilValue, Var
from lowerkit_coreml.movement import pad, per_channel
from lowerkit_coreml.ops.table import aten, rule


@rule(aten.linear.default, int8=Int8.WEIGHTED)
def linear(x: MilValue, weight: MilValue, bias: MilValue | None) -> Var:
    require(x.dtype.is_floating_point, "Core ML multiplies matrices of integers in float", kind="dtype")
    takes_bias = bias is None or (bias.data is not None and bias.shape == weight.shape[:1])
    if weight.data is not None and weight.rank == 2:
        y = mb.linear(x=x.var, weight=weight.var, bias=bias.var if bias and takes_bias else None)
        return y if takes_bias or not bias else mb.add(x=y, y=bias.var)
    y = _product(x, weight, transposed=weight.rank == 2)
    return mb.add(x=y, y=bias.var) if bias else y


@rule(aten.matmul.default, aten.mm.default, aten.bmm.default, int8=Int8.WEIGHTED)
def matmul(a: MilValue, b: MilValue) -> Var:
    require(a.dtype.is_floating_point, "Core ML multiplies matrices of integers in float", kind="dtype")
    return linear(a, _transpose_constant(b), None) if b.data is not None and b.rank == 2 else _product(a, b)


@rule(aten.addmm.default, int8=Int8.WEIGHTED)
def addmm(graph: MilGraph, bias: MilValue, a: MilValue, b: MilValue, beta: float, alpha: float) -> Var:
    if alpha == beta == 1 and b.data is not None:
        return linear(a, _transpose_constant(b), bias)
    y = mb.mul(x=matmul(a, b), y=graph.number(alpha))
    return mb.add(x=y, y=mb.mul(x=bias.var, y=graph.number(beta))) if beta else y


def _transpose_constant(weight: MilValue) -> MilValue:
    """Return a constant matrix transposed now, so that Core ML gets it as the weight of a linear layer."""
    quantized = weight.quantized
    if quantized:
        zero_points = None if quantized.zero_points is None else quantized.zero_points.T
        quantized = QuantizedWeight(quantized.integers.T, quantized.bits, quantized.scales.T, zero_points)
    return replace(weight, shape=weight.shape[::-1], source=weight.source.T, quantized=quantized)


def _product(a: MilValue, b: MilValue, *, transposed: bool = False) -> Var:
    """Vectors become matrices here, since MIL's own rule for them fails beside a batch."""
    left = mb.expand_dims(x=a.var, axes=[0]) if a.rank == 1 else a.var
    right = mb.expand_dims(x=b.var, axes=[1]) if b.rank == 1 else b.var
    y = mb.matmul(x=left, y=right, transpose_y=transposed)
    added = []
    if a.rank == 1:
        added.append(y.rank - 2)
    if b.rank == 1:
        added.append(y.rank - 1)
    return mb.squeeze(x=y, axes=added) if added and len(added) < y.rank else y


@rule(aten.convolution.default, int8=Int8.WEIGHTED)
def convolution(
    graph: MilGraph,
    x: MilValue,
    weight: MilValue,
    bias: MilValue | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Var:
    require(
        weight.data is not None,
        "its weight is computed at run time, which Core ML runs only for some shapes",
        kind="not_constant",
    )
    geometry = Convolution.from_arguments(weight.shape, stride, padding, dilation, transposed, output_padding)
    # Core ML has no output padding. It is added afterwards, and only then the bias, which must fill it too.
    takes_bias = bias is not None and bias.data is not None and not any(geometry.output_padding)
    y = (mb.conv_transpose if transposed else mb.conv)(
        x=x.var,
        weight=weight.var,
        bias=bias.var if bias and takes_bias else None,
        strides=[window.stride for window in geometry.windows],
        pad_type="custom",
        pad=[side for window in geometry.windows for side in (window.before, window.after)],
        dilations=[window.dilation for window in geometry.windows],
        groups=groups,
    )
    y = pad(graph, y, {dim: (0, amount) for dim, amount in enumerate(geometry.output_padding, 2)}, 0)
    if bias and not takes_bias:
        y = mb.add(x=y, y=per_channel(graph, bias.var, x.rank))
    return y
