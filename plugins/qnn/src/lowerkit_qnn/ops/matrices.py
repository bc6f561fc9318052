"""Matrix products."""

from lowerkit.plugin import ROWS, Int8, broadcast, contiguous, product
from lowerkit_qnn.graph import QnnValue, require_float, with_rank
from lowerkit_qnn.ops.table import aten, rule


@rule(aten.linear.default, layout=ROWS, preserve=True, int8=Int8.WEIGHTED)
def linear(x: QnnValue, weight: QnnValue, bias: QnnValue | None = None) -> QnnValue:
    """Multiply by a `weight` of [outputs, inputs]."""
    require_float(x, weight)
    if weight.data is None or weight.rank != 2:
        return matmul(x, weight.transpose(0, -1)) + (bias or 0)
    if bias and (bias.data is None or bias.shape != weight.shape[:1]):
        return linear(x, weight) + bias
    x = x.innermost(-1)
    count = product(x.shape[:-1])
    operands = [x.graph.reinterpret(x, (count, x.shape[-1]), (0, 1)), weight.arranged((0, 1)), *filter(None, [bias])]
    rows = x.graph.emit("FullyConnected", operands, (count, weight.shape[0]), (0, 1))
    return x.graph.reinterpret(rows, (*x.shape[:-1], weight.shape[0]), x.order)


@rule(aten.matmul.default, preserve=True, int8=Int8.WEIGHTED)
@rule(aten.mm.default, aten.bmm.default, int8=Int8.WEIGHTED)
def matmul(a: QnnValue, b: QnnValue) -> QnnValue:
    """Multiply as `torch.matmul` does, with its broadcasting and its rules for vectors."""
    require_float(a, b)
    if b.rank == 1:
        return matmul(a, b.reshaped((*b.shape, 1))).reshaped(a.shape[:-1])
    if b.rank == 2 and b.data is not None:
        return linear(a, b.transpose(0, 1))
    if a.rank == 1:
        return matmul(with_rank(a, 2), b).reshaped((*b.shape[:-2], b.shape[-1]))
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    order = contiguous(len(shape))
    return a.graph.emit("MatMul", [with_rank(x, len(shape)).arranged(order) for x in (a, b)], shape, order)


@rule(aten.addmm.default, int8=Int8.WEIGHTED)
def addmm(bias: QnnValue, a: QnnValue, b: QnnValue, beta: float, alpha: float) -> QnnValue:
    if alpha == beta == 1:
        return linear(a, b.transpose(0, 1), bias)
    return matmul(a, b) * alpha + (bias * beta if beta else 0)


def along(x: QnnValue, dim: int, matrix: QnnValue) -> QnnValue:
    """Apply `matrix`, which is [outputs, inputs], to each vector along `dim`."""
    return linear(x.transpose(dim, -1), matrix).transpose(dim, -1)
