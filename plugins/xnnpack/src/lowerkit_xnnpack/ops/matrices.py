"""Matrix products."""

from lowerkit_xnnpack import contraction
from lowerkit_xnnpack.graph import Value
from lowerkit_xnnpack.ops.table import ROWS, aten, rule


@rule(aten.linear.default, layout=ROWS, preserve=True)
def linear(x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.rank == 2:
        return contraction.linear(x, weight, bias)
    y = contraction.matmul(x, weight)
    return y if bias is None else y + bias


@rule(aten.matmul.default, preserve=True)
@rule(aten.mm.default, aten.bmm.default)
def matmul(a: Value, b: Value) -> Value:
    return contraction.matmul(a, b)


@rule(aten.addmm.default)
def addmm(bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    y = contraction.matmul(a, b) * alpha
    return y + bias * beta if beta else y  # With beta 0 not even a NaN in the bias counts.
