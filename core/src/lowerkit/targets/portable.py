"""Tells which ops ExecuTorch's own kernels can run."""

from functools import cache
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.ir.cache_ops import CACHE_VIEW
from lowerkit.targets.kernel_bugs import KERNEL_BUGS, CallTensor, KernelBug
from lowerkit.targets.releases import OLDEST_INSTALLED, RELEASES, Release, list_kernels
from lowerkit.upstream import exir
from lowerkit.upstream.pytorch import Op, schema
from lowerkit.upstream.runtime import kernels as list_loaded_kernels

aten, higher_order = torch.ops.aten, torch.ops.higher_order
CONTROL_FLOW = (higher_order.cond, higher_order.map_impl, higher_order.scan, higher_order.while_loop)
# The runtime handles these itself.
_BUILT_IN = (aten._local_scalar_dense.default, ir.CHECK, CACHE_VIEW)
# The wheel's runtime and those of Android and Apple builds have these beside the portable kernels.
OPTIMIZED_ONLY = frozenset({"aten::_fft_c2r.out", "aten::_fft_r2c.out", "aten::linear.out"})
# The name of each of ExecuTorch's own kernels starts with one of these.
_OWN_NAMESPACES = ("aten::", "dim_order_ops::")


def kernel_op(op: Any) -> Any:
    """Return the op as the runtime has it. The runtime has no views, but a copying op for each."""
    if not isinstance(op, Op) or not op.is_view:
        return op
    copying_ops = getattr(aten, f"{schema(op).name.removeprefix('aten::')}_copy", None)
    return getattr(copying_ops, schema(op).overload_name or "default", op)


@cache
def _name_kernel(op: Any) -> str | None:
    return exir.kernel_name(kernel_op(op)) if isinstance(op, Op) and op is not CACHE_VIEW else None


def has_kernel(op: Any, runtime: Release) -> bool:
    """Return whether that release can run the op. `other_library` tells if a device's build of it may not."""
    if op in CONTROL_FLOW or op in _BUILT_IN:
        return True
    name = _name_kernel(op)
    if name and not name.startswith(_OWN_NAMESPACES):  # The user has registered it, or nobody has.
        return name in list_loaded_kernels()
    return name in list_kernels(min(runtime, OLDEST_INSTALLED))


def find_bug(node: Node, runtime: Release) -> KernelBug | None:
    """Return the bug that the op's kernel would meet in that release, if there is one."""
    for bug in KERNEL_BUGS:
        if runtime < bug.fixed_in and _name_kernel(node.target) in bug.kernels and bug.shows(_list_tensors(node)):
            return bug
    return None


def _list_tensors(node: Node) -> list[CallTensor]:
    tensors = ir.tensors([ir.value(x) for x in (*ir.leaves(node), node) if isinstance(x, Node)])
    return [CallTensor(x.dtype, [size if isinstance(size, int) else str(size) for size in x.shape]) for x in tensors]


def other_library(op: Any) -> str | None:
    """Return what an app must link for the op's kernel, unless the portable kernels have it."""
    name = _name_kernel(op)
    if name in OPTIMIZED_ONLY:
        return "ExecuTorch's optimized kernels, which Android and Apple builds have, and embedded builds do not"
    if name and not name.startswith(_OWN_NAMESPACES):
        return f"the kernel {name}, which this process has loaded, and which is not one of the portable kernels"
    return None


def require_kernel(node: Node, reasons: dict[str, str], runtime: Release) -> None:
    """Refuse an op that no backend took, for these reasons, and that has no sound kernel in that release either."""
    bug = find_bug(node, runtime)
    if has_kernel(node.target, runtime) and not bug:
        return
    sound = [release for release in RELEASES if has_kernel(node.target, release) and not find_bug(node, release)]
    fault = f"its kernel in ExecuTorch {runtime} {bug.symptom}" if bug else f"ExecuTorch {runtime} has no kernel for it"
    declined = "".join(f" {backend} declined it: {reason}." for backend, reason in reasons.items())
    later = f' It runs with runtime="{sound[0]}", if your app has that release.' if sound else ""
    raise LowerkitError(
        f"nothing can run {ir.describe(node)}: {fault}, and lowerkit has no rewrite."
        f"{declined}{later} Give lower a function that computes it with other ops, from the same arguments: "
        f"decompositions={{torch.ops.{ir.op_name(node)}: function}}. Or move that step out of the model."
    )
