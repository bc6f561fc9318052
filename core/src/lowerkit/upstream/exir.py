"""What ExecuTorch's compiler knows of ops: which it takes apart, and what their kernels are called."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torchgen.model import SchemaKind

from lowerkit.logs import quiet
from lowerkit.upstream.pytorch import Op, schema

with quiet():
    from executorch.exir import EdgeCompileConfig
    from executorch.exir.dialects._ops import ops
    from executorch.exir.dialects.edge.op.api import to_variant
    from executorch.exir.passes import dim_order_ops_registry  # noqa: F401
    from executorch.exir.tracer import _default_decomposition_table

# This copies into the given order in memory, which is the one kernel that reads a channels-last tensor for us.
RELAYOUT = torch.ops.dim_order_ops._clone_dim_order.default
# This is the one kernel that converts to a complex dtype.
CONVERT = torch.ops.dim_order_ops._to_dim_order_copy.default


@cache
def decompositions() -> dict[Op, Callable[..., Any]]:
    """Return what ExecuTorch takes apart on the way to its kernels."""
    return {op: how for op, how in _default_decomposition_table().items() if op is not CONVERT}


def edge_config(ops: list[Op]) -> EdgeCompileConfig:
    """Return the settings under which ExecuTorch leaves these ops as they are."""
    # The validity check calls len() on a delegate's result, which fixes a dynamic dim, and rejects ops
    # that do have a kernel. `portable.has_kernel` decides instead. Every tensor is contiguous.
    return EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True, preserve_ops=ops)


def as_edge_op(op: Op) -> Any:
    """Return ExecuTorch's own form of the op. Its search for the `out` form of a plain one fails for some, as `pow`."""
    family = getattr(getattr(ops.edge, op.namespace), op.overloadpacket.__name__)
    return getattr(family, schema(op).overload_name or "default")


def kernel_name(op: Op) -> str | None:
    """Return the name under which the runtime would look for `op`, or None if it has no `out` form."""
    try:
        out = schema(to_variant(op, SchemaKind.out))
    except (RuntimeError, AssertionError, AttributeError, ValueError):
        return None
    return f"{out.name}.{out.overload_name}"
