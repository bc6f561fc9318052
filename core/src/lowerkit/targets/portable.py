"""Tells which ops ExecuTorch's own kernels can run."""

from functools import cache
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.upstream import exir, runtime
from lowerkit.upstream.pytorch import Op, schema

aten, higher_order = torch.ops.aten, torch.ops.higher_order
_CONTROL_FLOW = (higher_order.cond, higher_order.map_impl, higher_order.scan, higher_order.while_loop)
# The runtime handles these itself.
_BUILT_IN = (aten._local_scalar_dense.default, ir.CHECK)
# The wheel's runtime and those of Android and Apple builds have these beside the portable kernels.
OPTIMIZED_ONLY = frozenset({"aten::_fft_c2r.out", "aten::_fft_r2c.out", "aten::linear.out"})


def kernel_op(op: Any) -> Any:
    """Return the op as the runtime has it. The runtime has no views, but a copying op for each."""
    if not isinstance(op, Op) or not op.is_view:
        return op
    copying_ops = getattr(aten, f"{schema(op).name.removeprefix('aten::')}_copy", None)
    return getattr(copying_ops, schema(op).overload_name or "default", op)


@cache
def has_kernel(op: Any) -> bool:
    """Return whether this host's runtime can run the op. `other_library` tells if a device's may not."""
    if not isinstance(op, Op):
        return op in _CONTROL_FLOW
    return op in _BUILT_IN or exir.kernel_name(kernel_op(op)) in runtime.kernels()


def other_library(op: Any) -> str | None:
    """Return what an app must link for the op's kernel, unless the portable kernels have it."""
    name = exir.kernel_name(kernel_op(op)) if isinstance(op, Op) else None
    if name in OPTIMIZED_ONLY:
        return "ExecuTorch's optimized kernels, which Android and Apple builds have, and embedded builds do not"
    if name and not name.startswith(("aten::", "dim_order_ops::")):
        return f"the kernel {name}, which this process has loaded, and which is not one of the portable kernels"
    return None


def require_kernel(node: Node, reasons: dict[str, str]) -> None:
    """Refuse an op that no backend took, for these reasons, and that has no kernel either."""
    if not has_kernel(node.target):
        declined = "".join(f" {backend} declined it: {reason}." for backend, reason in reasons.items())
        raise LowerkitError(
            f"nothing can run {ir.describe(node)}: ExecuTorch has no kernel for it, and lowerkit no rewrite."
            f"{declined} Give lower a function that computes it with other ops, from the same arguments: "
            f"decompositions={{torch.ops.{ir.op_name(node)}: function}}. Or move that step out of the model."
        )
