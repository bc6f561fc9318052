"""Arithmetic on integers, and on numbers that are known only at run time."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.rewrites.registry import aten, call, rewrite
from lowerkit.upstream.pytorch import Op, compute_as_tensors, schema


def _is_integral(node: Node) -> bool:
    return not ir.value(node).is_floating_point()


@rewrite(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, when=_is_integral)
def remainder(x: Any, y: Any) -> Tensor:
    """The kernel gives integers the sign of the dividend, where PyTorch gives that of the divisor."""
    return x - torch.floor_divide(x, y) * y


def _has_dynamic_operand(node: Node) -> bool:
    return torch.Tag.pointwise in node.target.tags and any(isinstance(x, ir.SYMBOLIC) for x in ir.leaves(node))  # type: ignore[union-attr]


@rewrite(when=_has_dynamic_operand)
def dynamic_operand(*arguments: Any, node: Node) -> Any:
    """`x / x.shape[0] ** 0.5` with the number as a tensor, which backends can take and kernels can compute."""
    op: Any = node.target
    twins: list[Op] = [op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())]
    for twin in twins:
        parameters = schema(twin).arguments
        kinds = ["Tensor" in str(parameter.type) for parameter in parameters]
        needed = [isinstance(x, (Tensor, *ir.SYMBOLIC)) for x in arguments]
        if len(kinds) == len(needed) and all(kind or not need for kind, need in zip(kinds, needed, strict=True)):
            given = [_as_tensor(x, ir.value(node)) if kind and x is not None else x for kind, x in zip(kinds, arguments, strict=True)]
            return call(twin, *given).to(ir.value(node).dtype)
    return NotImplemented


def _as_tensor(number: Any, result: Tensor) -> Tensor:
    if isinstance(number, Tensor):
        return number
    if isinstance(number, torch.SymFloat):
        wrap = number.node.shape_env.create_symintnode
        expr = number.node.expr
        sizes = {s: torch.scalar_tensor(wrap(s, hint=None), dtype=torch.int64) for s in expr.free_symbols if s.is_integer}
        if len(sizes) == len(expr.free_symbols):
            return compute_as_tensors(expr, sizes).to(torch.float32 if result.dtype != torch.float64 else torch.float64)
    is_float = isinstance(number, float | torch.SymFloat) or result.is_floating_point()
    return torch.scalar_tensor(number, dtype=torch.promote_types(result.dtype, torch.float32) if is_float else torch.int64)
