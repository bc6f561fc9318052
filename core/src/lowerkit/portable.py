"""What ExecuTorch's own kernels can run."""

from functools import cache
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.upstream import exir, runtime
from lowerkit.upstream.pytorch import Op, schema

aten, higher_order = torch.ops.aten, torch.ops.higher_order
_CONTROL_FLOW = (higher_order.cond, higher_order.map_impl, higher_order.scan)
# The runtime handles these itself, or never sees them.
_BUILT_IN = (aten._local_scalar_dense.default, aten._assert_scalar.default)


def kernel_op(op: Any) -> Any:
    """The op as the runtime has it: with no views, only their copying twins."""
    if not isinstance(op, Op) or not op.is_view:
        return op
    twins = getattr(aten, f"{schema(op).name.removeprefix('aten::')}_copy", None)
    return getattr(twins, schema(op).overload_name or "default", op)


@cache
def has_kernel(op: Any) -> bool:
    if not isinstance(op, Op):
        return op in _CONTROL_FLOW
    return op in _BUILT_IN or exir.kernel_name(kernel_op(op)) in runtime.kernels()


def require_kernel(node: Node, reasons: dict[str, str]) -> None:
    if not has_kernel(node.target):
        declined = "".join(f" {backend} declined it: {reason}." for backend, reason in reasons.items())
        raise LowerkitError(
            f"nothing can run {ir.describe(node)}: ExecuTorch has no kernel for it, and lowerkit no rewrite."
            f"{declined} Write that step with other ops, or move it out of the model."
        )
