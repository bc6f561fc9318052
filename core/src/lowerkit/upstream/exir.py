"""Private names of ExecuTorch's compiler and file format."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from lowerkit.quiet import quiet
from lowerkit.upstream.pytorch import Op, schema

with quiet():
    from executorch.exir import EdgeCompileConfig
    from executorch.exir._serialize._flatbuffer_program import _program_to_flatbuffer
    from executorch.exir._serialize._program import _ExtendedHeader as ExtendedHeader
    from executorch.exir._serialize._program import _insert_flatbuffer_header
    from executorch.exir._serialize.generated.executorch_flatbuffer.KernelTypes import KernelTypes
    from executorch.exir._serialize.generated.executorch_flatbuffer.Program import Program as ProgramTable
    from executorch.exir._serialize.generated.executorch_flatbuffer.Tensor import Tensor as TensorTable
    from executorch.exir.operator.convert import to_out_variant
    from executorch.exir.tensor import get_scalar_type
    from executorch.exir.tracer import _default_decomposition_table

__all__ = [
    "ExtendedHeader",
    "ProgramTable",
    "decompositions",
    "edge_config",
    "flatbuffer",
    "kernel_name",
    "mutable_data",
    "tensor_facts",
    "with_header",
]


@cache
def decompositions() -> dict[Op, Callable[..., Any]]:
    """What ExecuTorch takes apart on the way to its kernels."""
    return dict(_default_decomposition_table().items())


def edge_config(ops: list[Op]) -> EdgeCompileConfig:
    # The validity check calls len() on a delegate's result, which fixes a dynamic dim, and
    # rejects ops that do have a kernel. `portable.has_kernel` asks the runtime instead.
    return EdgeCompileConfig(_check_ir_validity=False, preserve_ops=ops)


def kernel_name(op: Op) -> str | None:
    """The name under which the runtime would look for `op`, or None if it has no `out` form."""
    try:
        out = schema(to_out_variant(op)[0])
    except (RuntimeError, AssertionError):
        return None
    return f"{out.name}.{out.overload_name}"


def mutable_data(manager: Any) -> list[bytes]:
    """The starting values of the state, in the order in which the program numbers them."""
    return [buffer.storage for buffer in manager._emitter_output.mutable_data or []]


def flatbuffer(program: Any) -> bytes:
    return bytes(_program_to_flatbuffer(program).data)


def with_header(data: bytes, header: bytes) -> bytes:
    return bytes(_insert_flatbuffer_header(data, "ET..", header))


def tensor_facts(value: Any) -> tuple[torch.dtype, list[int], list[int], bool] | None:
    """Of a value in a flatbuffer: dtype, largest sizes, dim order, and whether it is dynamic. None if no tensor."""
    if value.ValType() != KernelTypes.Tensor:
        return None
    tensor = TensorTable()
    tensor.Init(value.Val().Bytes, value.Val().Pos)
    sizes = [tensor.Sizes(index) for index in range(tensor.SizesLength())]
    order = [tensor.DimOrder(index) for index in range(tensor.DimOrderLength())]
    return get_scalar_type(tensor.ScalarType()), sizes, order, bool(tensor.ShapeDynamism())
