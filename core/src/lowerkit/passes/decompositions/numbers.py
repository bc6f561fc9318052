"""Arithmetic on integers, and on numbers that are known only at run time."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.passes.decompositions.registry import aten, rewrite
from lowerkit.upstream.pytorch import Op, call, pytree, schema

# These go by the name of the sympy function. Those such as `sqrt` have their name in torch.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Mul": torch.mul,
    "Pow": torch.pow,
    "FloatPow": torch.pow,
    "FloatTrueDiv": torch.div,
    "IntTrueDiv": torch.div,
    "ToFloat": torch.clone,
}


def _is_integral(node: Node) -> bool:
    return not ir.value(node).is_floating_point()


@rewrite(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, when=_is_integral)
def remainder(x: Any, y: Any) -> Tensor:
    """The kernel gives integers the sign of the dividend, where PyTorch gives that of the divisor."""
    return x - torch.floor_divide(x, y) * y


@rewrite(aten.add.Tensor, aten.sub.Tensor, when=lambda node: ir.arguments(node)["alpha"] != 1)
def with_alpha(x: Any, y: Any, alpha: Any, *, node: Node) -> Tensor:
    """The optimized kernels scale the wrong operand when they broadcast the first."""
    dtype = ir.value(node).dtype
    return call(node.target, x, (y.to(dtype) if isinstance(y, Tensor) else y) * alpha, 1)


def _promotes_an_integer(node: Node) -> bool:
    if op_info.family(node) not in ("add", "sub", "rsub", "mul", "div", "pow", "clamp", "maximum", "minimum"):
        return False
    dtypes = {ir.value(operand).dtype for operand in node.all_input_nodes} - {ir.value(node).dtype}
    return any(not dtype.is_floating_point for dtype in dtypes)


@rewrite(when=_promotes_an_integer)
def promoted(*arguments: Any, node: Node) -> Any:
    """Some kernels refuse to promote, and with the cast apart a backend can take the arithmetic."""
    return call(node.target, *(x.to(ir.value(node).dtype) if isinstance(x, Tensor) else x for x in arguments))


def _indexes_a_scalar(node: Node) -> bool:
    first, *_ = (*node.args, None)
    is_scalar = isinstance(first, Node) and isinstance(ir.value(first), Tensor) and not ir.value(first).dim()
    return (
        is_scalar
        and len(node.all_input_nodes) == 1
        and not op_info.only_moves_data(node)
        and "dim" in ir.arguments(node)
        and node.target is not aten.select_backward.default  # Its dim is one of its result.
    )


@rewrite(when=_indexes_a_scalar)
def along_a_scalar(x: Tensor, *rest: Any, node: Node) -> Any:
    """PyTorch lets a 0-d tensor have a dim 0, on which kernels abort."""
    return pytree.tree_map(lambda y, like: y.reshape(like.shape), call(node.target, x.view(1), *rest), ir.value(node))


def _has_dynamic_operand(node: Node) -> bool:
    return torch.Tag.pointwise in node.target.tags and any(isinstance(x, ir.SYMBOLIC) for x in ir.leaves(node))  # type: ignore[union-attr]


@rewrite(when=_has_dynamic_operand)
def dynamic_operand(*arguments: Any, node: Node) -> Any:
    """Make a tensor of a number such as `x.shape[0] ** 0.5`, which backends can take and kernels can compute."""
    op: Any = node.target
    overloads: list[Op] = [op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())]
    for overload in overloads:
        parameters = schema(overload).arguments
        takes_tensor = ["Tensor" in str(parameter.type) for parameter in parameters]
        needs_tensor = [isinstance(x, (Tensor, *ir.SYMBOLIC)) for x in arguments]
        if len(parameters) != len(arguments):
            continue
        if all(takes or not needs for takes, needs in zip(takes_tensor, needs_tensor, strict=True)):
            given = [
                _as_tensor(x, ir.value(node)) if takes and x is not None else x
                for takes, x in zip(takes_tensor, arguments, strict=True)
            ]
            return call(overload, *given).to(ir.value(node).dtype)
    return NotImplemented


def _as_tensor(number: Any, result: Tensor) -> Tensor:
    if isinstance(number, Tensor):
        return number
    is_float = isinstance(number, float | torch.SymFloat) or result.is_floating_point()
    dtype = torch.promote_types(result.dtype, torch.float32) if is_float else torch.int64
    if isinstance(number, torch.SymFloat):
        return _compute_as_tensor(number.node.expr, number.node.shape_env).to(dtype)
    return torch.scalar_tensor(number, dtype=dtype)


def _compute_as_tensor(expr: Any, env: Any) -> Tensor:
    """The runtime has no powers or roots of numbers, but it has them of tensors."""
    name = type(expr).__name__.removeprefix("OpaqueUnaryFn_")
    function = _FUNCTIONS.get(name) or getattr(torch, name, None)
    if expr.is_Number or expr.is_integer or function is None:
        wrap = env.create_symintnode if expr.is_integer else env.create_symfloatnode
        return torch.scalar_tensor(float(expr) if expr.is_Number else wrap(expr, hint=None), dtype=torch.float64)
    first, *rest = (_compute_as_tensor(argument, env) for argument in expr.args)
    return reduce(function, rest, first) if rest else function(first)


def _has_number_for_a_tensor(node: Node) -> bool:
    pairs = zip(schema(node.target).arguments, ir.arguments(node).values(), strict=True)
    return any(str(parameter.type) == "Tensor" and isinstance(x, int | float) for parameter, x in pairs)


@rewrite(when=lambda node: _has_number_for_a_tensor(node) and ir.value(node).dtype != torch.bool)
def number_as_a_tensor(*arguments: Any, node: Node) -> Any:
    """ExecuTorch would round the number to float32, or to the half precision that PyTorch does not compute in."""
    dtype = ir.value(node).dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype

    def operand(parameter: Any, x: Any) -> Any:
        if str(parameter.type) != "Tensor":
            return x
        return x.to(wide) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=wide)

    return call(node.target, *map(operand, schema(node.target).arguments, arguments)).to(dtype)


@rewrite(aten.__lshift__.Scalar, aten.__lshift__.Tensor)
def shift_left(x: Tensor, bits: Any) -> Tensor:
    return torch.bitwise_left_shift(x, bits)


@rewrite(aten.__rshift__.Scalar, aten.__rshift__.Tensor)
def shift_right(x: Tensor, bits: Any) -> Tensor:
    return torch.bitwise_right_shift(x, bits)
