"""Private names of ExecuTorch's compiler and file format."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torchgen.model import SchemaKind

from lowerkit.quiet import quiet
from lowerkit.upstream.pytorch import Op, schema

with quiet():
    from executorch.exir import EdgeCompileConfig
    from executorch.exir._serialize._flatbuffer_program import _flatbuffer_to_program, _program_to_flatbuffer
    from executorch.exir._serialize._program import _ExtendedHeader as ExtendedHeader
    from executorch.exir._serialize._program import _insert_flatbuffer_header
    from executorch.exir._serialize.data_serializer import DataEntry, DataPayload
    from executorch.exir.dialects.edge.op.api import to_variant
    from executorch.exir.passes import dim_order_ops_registry  # noqa: F401
    from executorch.exir.tracer import _default_decomposition_table

# A copy into the given order in memory, which is the one kernel that reads a channels-last tensor for us.
RELAYOUT = torch.ops.dim_order_ops._clone_dim_order.default
# The one kernel that converts to a complex dtype.
CONVERT = torch.ops.dim_order_ops._to_dim_order_copy.default

__all__ = [
    "CONVERT",
    "RELAYOUT",
    "DataEntry",
    "DataPayload",
    "ExtendedHeader",
    "decompositions",
    "edge_config",
    "flatbuffer",
    "kernel_name",
    "mutable_data",
    "parse",
    "with_header",
]


@cache
def decompositions() -> dict[Op, Callable[..., Any]]:
    """What ExecuTorch takes apart on the way to its kernels."""
    return {op: how for op, how in _default_decomposition_table().items() if op is not CONVERT}


def edge_config(ops: list[Op]) -> EdgeCompileConfig:
    # The validity check calls len() on a delegate's result, which fixes a dynamic dim, and rejects ops
    # that do have a kernel. `portable.has_kernel` asks the runtime instead. Every tensor is contiguous.
    return EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True, preserve_ops=ops)


def kernel_name(op: Op) -> str | None:
    """The name under which the runtime would look for `op`, or None if it has no `out` form."""
    try:
        out = schema(to_variant(op, SchemaKind.out))
    except (RuntimeError, AssertionError, AttributeError, ValueError):
        return None
    return f"{out.name}.{out.overload_name}"


def mutable_data(manager: Any) -> list[bytes]:
    """The starting values of the state, in the order in which the program numbers them."""
    return [buffer.storage for buffer in manager._emitter_output.mutable_data or []]


def flatbuffer(program: Any) -> bytes:
    return bytes(_program_to_flatbuffer(program).data)


def with_header(data: bytes, header: bytes) -> bytes:
    return bytes(_insert_flatbuffer_header(data, "ET..", header))


def parse(data: bytes) -> Any:
    return _flatbuffer_to_program(data)
