"""The primitives in which PyTorch's reference decompositions end, back in ATen ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.passes.decompositions.registry import aten, rewrite

prims = torch.ops.prims
_SAME_IN_TORCH = (
    "abs add ceil cos eq erfc exp exp2 floor fmax fmin ge gt hypot le lgamma log log1p lt maximum minimum mul "
    "ne neg pow reciprocal round rsqrt sign signbit sin sqrt sub tanh where"
).split()


@rewrite(prims.convert_element_type.default)
def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


@rewrite(prims.broadcast_in_dim.default)
def broadcast(x: Tensor, shape: Sequence[Any], dims: Sequence[int]) -> Tensor:
    return x.reshape([x.shape[dims.index(dim)] if dim in dims else 1 for dim in range(len(shape))]).expand(shape)


@rewrite(prims.iota.default)
def iota(length: Any, start: int, step: int, dtype: torch.dtype, _device: Any, _requires_grad: bool) -> Tensor:
    return torch.arange(start, start + length * step, step, dtype=dtype)


@rewrite(aten.empty_permuted.default, aten.empty_strided.default, prims.empty_strided.default)
def empty(shape: Sequence[Any], *_layout: Any, node: Node) -> Tensor:
    """This is how `empty_like` keeps the strides of its operand, which mean nothing in a program."""
    return torch.empty(shape, dtype=ir.value(node).dtype)


@rewrite(prims.sum.default, prims.amax.default, prims.amin.default)
def reduction(x: Tensor, dims: Sequence[int], dtype: torch.dtype | None, *, node: Node) -> Tensor:
    result: Tensor = getattr(torch, op_info.family(node))(x, list(dims)) if dims else x
    return result.to(dtype or x.dtype)


@rewrite(prims.var.default)
def variance(x: Tensor, dims: Sequence[int], correction: float | None, dtype: torch.dtype | None) -> Tensor:
    return torch.var(x, list(dims), correction=correction).to(dtype or x.dtype)


@rewrite(prims.div.default)
def divide(x: Tensor, y: Any) -> Tensor:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


@rewrite(*(getattr(prims, name).default for name in _SAME_IN_TORCH))
def elementwise(*operands: Any, node: Node) -> Tensor:
    return getattr(torch, op_info.family(node))(*operands)
