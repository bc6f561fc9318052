"""Functions of several tensors, element by element."""

import math

import torch

from lowerkit.plugin import INHERITED, Int8, TensorType, require
from lowerkit_xnnpack.arithmetic import maximum, minimum, trunc
from lowerkit_xnnpack.graph import FLOATS, Operand, XnnValue
from lowerkit_xnnpack.movement import expand
from lowerkit_xnnpack.ops.table import aten, rule

# Masks fill with less than this to mean "leave out".
_MASKING = -1e4


def _promote(out: TensorType, *operands: Operand) -> list[XnnValue]:
    """Return the operands as values of the dtype in which PyTorch computes the op.

    PyTorch applies a number to float16 in float32, which matters unless the number is a float16 too.
    """
    require(out.dtype in FLOATS, f"XNNPACK does not compute in {out.dtype}", kind="dtype")
    numbers = [x for x in operands if not isinstance(x, XnnValue)]
    wide = any(x.rank == 0 and x.dtype != out.dtype for x in operands if isinstance(x, XnnValue))
    exact = out.dtype == torch.float32 or all(torch.tensor(float(x)).half().item() == x for x in numbers)
    dtype = out.dtype if exact and not wide else torch.float32
    graph = next(x.graph for x in operands if isinstance(x, XnnValue))
    return [x.to(dtype) if isinstance(x, XnnValue) else graph.full((), x, dtype) for x in operands]


@rule(aten.add.Tensor, aten.add.Scalar, layout=INHERITED, int8=Int8.RESCALES)
def add(x: Operand, y: Operand, alpha: float, *, out: TensorType) -> XnnValue:
    a, b, factor = _promote(out, x, y, alpha)
    return (a + b * factor).to(out.dtype)


@rule(aten.sub.Tensor, aten.sub.Scalar, layout=INHERITED, int8=Int8.RESCALES)
def subtract(x: Operand, y: Operand, alpha: float, *, out: TensorType) -> XnnValue:
    a, b, factor = _promote(out, x, y, alpha)
    return (a - b * factor).to(out.dtype)


@rule(aten.mul.Tensor, aten.mul.Scalar, layout=INHERITED, int8=Int8.RESCALES)
def multiply(x: Operand, y: Operand, *, out: TensorType) -> XnnValue:
    a, b = _promote(out, x, y)
    return (a * b).to(out.dtype)


@rule(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode, layout=INHERITED)
def divide(x: Operand, y: Operand, rounding_mode: str | None = None, *, out: TensorType) -> XnnValue:
    require(rounding_mode != "floor", "rounding_mode='floor' needs an exact remainder, which XNNPACK lacks")
    a, b = _promote(out, x, y)
    quotient = (a / b).to(out.dtype)
    return trunc(quotient) if rounding_mode else quotient


@rule(aten.minimum.default, layout=INHERITED)
def smaller(x: XnnValue, y: XnnValue, *, out: TensorType) -> XnnValue:
    return minimum(*_promote(out, x, y)).to(out.dtype)


@rule(aten.maximum.default, layout=INHERITED)
def larger(x: XnnValue, y: XnnValue, *, out: TensorType) -> XnnValue:
    return maximum(*_promote(out, x, y)).to(out.dtype)


@rule(aten.clamp.Tensor, layout=INHERITED)
def clamp_to_tensors(x: XnnValue, low: XnnValue | None, high: XnnValue | None, *, out: TensorType) -> XnnValue:
    a, floor, ceiling = _promote(out, x, low or -math.inf, high or math.inf)
    return minimum(maximum(a, floor), ceiling).to(out.dtype)


@rule(aten.where.self, layout=INHERITED)
def where(condition: XnnValue, x: XnnValue, y: XnnValue, *, out: TensorType) -> XnnValue:
    """Minimum and maximum select exactly, but some CPUs let a NaN through them from the side not chosen.

    `where` is often there to drop NaNs, so only the masks of attention and choices of constants are taken.
    """
    fills = [value.data for value in (x, y) if value.data is not None]
    masks = len(fills) == 2 or any(bool((fill <= _MASKING).all()) for fill in fills)
    require(
        masks and not any(fill.isnan().any() for fill in fills),
        "XNNPACK has no select that drops NaNs",
        kind="missing_op",
    )
    chosen, a, b = _promote(out, condition, x, y)
    selected = maximum(minimum(a, (chosen - 0.5) * math.inf), minimum(b, (0.5 - chosen) * math.inf))
    return expand(selected, out.shape).to(out.dtype)
