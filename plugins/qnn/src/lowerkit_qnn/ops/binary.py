"""Functions of several tensors, element by element."""

import torch

from lowerkit.plugin import INHERITED, Int8, Op, TensorType, require
from lowerkit_qnn.graph import FLOATS, Operand, QnnGraph, QnnValue, elementwise
from lowerkit_qnn.ops.table import aten, rule


def _as_floats(graph: QnnGraph, out: TensorType, *operands: Operand) -> list[QnnValue]:
    """Return the operands in the dtype of the result, as PyTorch promotes them."""
    require(out.dtype in FLOATS, f"it computes in {out.dtype}", kind="dtype")
    return [x.to(out.dtype) if isinstance(x, QnnValue) else graph.full((), x, out.dtype) for x in operands]


@rule(aten.add.Tensor, aten.add.Scalar, layout=INHERITED, int8=Int8.RESCALES)
def add(graph: QnnGraph, x: Operand, y: Operand, alpha: float, *, out: TensorType) -> QnnValue:
    a, b = _as_floats(graph, out, x, y)
    return a + b * alpha


@rule(aten.sub.Tensor, aten.sub.Scalar, layout=INHERITED, int8=Int8.RESCALES)
def subtract(graph: QnnGraph, x: Operand, y: Operand, alpha: float, *, out: TensorType) -> QnnValue:
    a, b = _as_floats(graph, out, x, y)
    return a - b * alpha


def _register(kind: str, *ops: Op, int8: Int8 | None = None) -> None:
    @rule(*ops, layout=INHERITED, int8=int8)
    def binary(graph: QnnGraph, x: Operand, y: Operand, *, out: TensorType) -> QnnValue:
        return elementwise(kind, *_as_floats(graph, out, x, y))


_register("ElementWiseMultiply", aten.mul.Tensor, aten.mul.Scalar, int8=Int8.RESCALES)
_register("ElementWiseDivide", aten.div.Tensor, aten.div.Scalar)
_register("ElementWiseMaximum", aten.maximum.default)
_register("ElementWiseMinimum", aten.minimum.default)


@rule(aten.pow.Tensor_Scalar, layout=INHERITED)
def power(graph: QnnGraph, x: QnnValue, exponent: float, *, out: TensorType) -> QnnValue:
    [base] = _as_floats(graph, out, x)
    if exponent in (2, 3):
        return base * base * (base if exponent == 3 else 1)
    require(exponent in (0.5, -0.5), f"the exponent is {exponent}")
    return base.apply("ElementWiseSquareRoot" if exponent > 0 else "ElementWiseRsqrt")


@rule(aten.where.self, layout=INHERITED)
def where(graph: QnnGraph, condition: QnnValue, x: QnnValue, y: QnnValue, *, out: TensorType) -> QnnValue:
    require(condition.dtype == torch.bool, f"its condition is {condition.dtype}", kind="dtype")
    return elementwise("ElementWiseSelect", condition, *_as_floats(graph, out, x, y))
