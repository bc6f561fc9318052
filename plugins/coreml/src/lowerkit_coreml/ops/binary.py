"""Functions of several tensors, element by element."""

import torch
from coremltools.converters.mil import Builder as mb

from lowerkit.plugin import Op, TensorType, require
from lowerkit_coreml.graph import MilGraph, MilValue, Operand, Var
from lowerkit_coreml.ops.activations import trunc
from lowerkit_coreml.ops.table import aten, rule

_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}


def _register_sum(name: str) -> None:
    @rule(getattr(aten, name).Tensor, getattr(aten, name).Scalar)
    def add_or_subtract(graph: MilGraph, x: Operand, y: Operand, alpha: float, *, out: TensorType) -> Var:
        a, b = graph.operand(x, out.dtype), graph.operand(y, out.dtype)
        return getattr(mb, name)(x=a, y=b if alpha == 1 else mb.mul(x=b, y=graph.operand(alpha, out.dtype)))


def _register_binary(name: str, *ops: Op) -> None:
    @rule(*ops)
    def binary(graph: MilGraph, x: Operand, y: Operand, *, out: TensorType) -> Var:
        require(
            name != "pow" or out.dtype.is_floating_point, "Core ML computes a power of integers in float", kind="dtype"
        )
        if name.startswith("logical"):
            require(out.dtype == torch.bool, "Core ML has no operations on bits", kind="dtype")
        return getattr(mb, name)(x=graph.operand(x, out.dtype), y=graph.operand(y, out.dtype))


def _register_comparison(name: str) -> None:
    @rule(getattr(aten, name).Tensor, getattr(aten, name).Scalar)
    def compare(graph: MilGraph, x: MilValue, y: Operand) -> Var:
        graph.keep_precision(x, y)
        floats = x.dtype.is_floating_point or (
            y.dtype.is_floating_point if isinstance(y, MilValue) else isinstance(y, float)
        )
        if floats and not x.dtype.is_floating_point:
            graph.float = "fp32"
        if x.dtype == torch.float16 and not isinstance(y, MilValue):
            y = torch.tensor(y).half().item()
        dtype = torch.float32 if floats else torch.int32
        return getattr(mb, _COMPARISONS[name])(x=graph.operand(x, dtype), y=graph.operand(y, dtype))


_register_sum("add")
_register_sum("sub")
_register_binary("mul", aten.mul.Tensor, aten.mul.Scalar)
_register_binary("maximum", aten.maximum.default)
_register_binary("minimum", aten.minimum.default)
_register_binary("pow", aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
for _name in ("and", "or", "xor"):
    _register_binary(
        f"logical_{_name}", getattr(aten, f"logical_{_name}").default, getattr(aten, f"bitwise_{_name}").Tensor
    )
for _name in _COMPARISONS:
    _register_comparison(_name)


@rule(aten.logical_not.default, aten.bitwise_not.default)
def negation(graph: MilGraph, x: MilValue, *, out: TensorType) -> Var:
    require(out.dtype == torch.bool, "Core ML has no operations on bits", kind="dtype")
    return mb.logical_not(x=graph.operand(x, torch.bool))


@rule(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(graph: MilGraph, x: Operand, y: Operand, rounding_mode: str | None = None, *, out: TensorType) -> Var:
    require(out.dtype.is_floating_point, "Core ML divides integers in float, which is not exact", kind="dtype")
    require(rounding_mode != "floor", "rounding_mode='floor' needs an exact remainder, which Core ML lacks")
    if rounding_mode:
        graph.keep_precision(x, y)
    quotient = mb.real_div(x=graph.operand(x, out.dtype), y=graph.operand(y, out.dtype))
    return trunc(quotient) if rounding_mode else quotient


@rule(aten.clamp.Tensor)
def clamp(graph: MilGraph, x: MilValue, low: MilValue | None, high: MilValue | None, *, out: TensorType) -> Var:
    y = graph.operand(x, out.dtype)
    y = mb.maximum(x=y, y=graph.operand(low, out.dtype)) if low else y
    return mb.minimum(x=y, y=graph.operand(high, out.dtype)) if high else y


@rule(aten.where.self)
def where(graph: MilGraph, condition: MilValue, x: MilValue, y: MilValue, *, out: TensorType) -> Var:
    return mb.select(cond=condition.var, a=graph.operand(x, out.dtype), b=graph.operand(y, out.dtype))
