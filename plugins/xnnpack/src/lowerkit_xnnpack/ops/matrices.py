"""Matrix products."""

from lowerkit.plugin import ROWS, Int8
from lowerkit_xnnpack import contraction
from lowerkit_xnnpack.graph import XnnValue
from lowerkit_xnnpack.ops.table import aten, rule


@rule(aten.linear.default, layout=ROWS, preserve=True, int8=Int8.WEIGHTED)
def linear(x: XnnValue, weight: XnnValue, bias: XnnValue | None) -> XnnValue:
    if weight.rank == 2:
        return contraction.linear(x, weight, bias)
    y = contraction.matmul(x, weight)
    return y if bias is None else y + bias


@rule(aten.matmul.default, preserve=True, int8=Int8.WEIGHTED)
@rule(aten.mm.default, aten.bmm.default, int8=Int8.WEIGHTED)
def matmul(a: XnnValue, b: XnnValue) -> XnnValue:
    return contraction.matmul(a, b)


@rule(aten.addmm.default, int8=Int8.WEIGHTED)
def addmm(bias: XnnValue, a: XnnValue, b: XnnValue, beta: float, alpha: float) -> XnnValue:
    y = contraction.matmul(a, b) * alpha
    return y + bias * beta if beta else y  # With beta 0 not even a NaN in the bias counts.
