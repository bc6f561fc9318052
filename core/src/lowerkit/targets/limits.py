"""Refuses a model that is too large, before anything is compiled or run."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from lowerkit import ir
from lowerkit.errors import LowerkitError
from lowerkit.ir import MethodGraph, op_info
from lowerkit.ir.dims import Dims
from lowerkit.upstream.pytorch import largest_size
from lowerkit.upstream.symbols import find_fullest_shape

# ExecuTorch holds sizes in 32 bits, as do many of its devices. Weights lie outside the flatbuffer, and have no limit.
MAX_TENSOR_BYTES = 2**31 - 1


class _Tensor(NamedTuple):
    """A tensor that an op gives, or needs while it runs."""

    role: str
    shape: list[Any]
    element_bytes: int


def require_sizes_fit(method: MethodGraph, dims: Dims) -> None:
    """Check each tensor with every dynamic dim at its largest, since memory is planned for that."""
    largest_sizes: dict[object, int] = {}

    def find_largest(size: Any) -> int:
        if isinstance(size, int):
            return size
        if size.node.expr not in largest_sizes:
            largest_sizes[size.node.expr] = dims.range(size)[1] or largest_size(size)
        return largest_sizes[size.node.expr]

    for node in (*ir.placeholders(method.graph), *method.ops()):
        results = [_Tensor("the result", list(x.shape), x.element_size()) for x in ir.tensors(ir.value(node))]
        for tensor in (*results, *_list_inner_tensors(node)):
            shape = [find_largest(size) for size in tensor.shape]
            if not _is_planned_by_each_bound(node, method):
                shape = find_fullest_shape(tensor.shape) or shape
            if (size := math.prod(shape) * tensor.element_bytes) > MAX_TENSOR_BYTES:
                what = f"{tensor.role} of {ir.describe(node)}" if ir.has_origin(node) else repr(node.name)
                advice = "Use smaller inputs, or lower the max of a Dim" if dims.bounds else "Use smaller inputs"
                raise LowerkitError(
                    f"{what} takes {size / 1e9:.1f} GB at shape {shape}, and the limit for a tensor that is not a "
                    f"weight is 2 GB. {advice}."
                )


def _is_planned_by_each_bound(node: Node, method: MethodGraph) -> bool:
    """A check on two sizes saves no memory for a method's results, nor in the body of a branch or a loop."""
    readers = [user for result in (node, *ir.getitems(node)) for user in result.users]
    return node.graph is not method.graph or any(user.op == "output" for user in readers)


def _list_inner_tensors(node: Node) -> Iterator[_Tensor]:
    """Yield what an op that a backend keeps whole holds inside it, where that can be larger than its result.

    An op that is taken apart needs no entry here, since its pieces are checked once they have been placed.
    """
    family = op_info.family(node)
    if family not in ("scaled_dot_product_attention", "matmul", "lstm", "gru"):
        return
    first, second, *_ = ir.tensors([ir.value(x) for x in ir.leaves(node) if isinstance(x, Node)])
    result = ir.tensors(ir.value(node))[0]
    element_bytes = result.element_size()
    if family == "scaled_dot_product_attention":
        # The result has a row for each query of each head, also where heads share their keys.
        yield _Tensor("the matrix of scores", [*result.shape[:-1], second.shape[-2]], element_bytes)
    elif family == "matmul":
        if min(first.dim(), second.dim()) > 2:  # Otherwise the batch is folded into the rows of one product.
            for operand in (first, second):
                yield _Tensor("a broadcast operand", [*result.shape[:-2], *operand.shape[-2:]], element_bytes)
    else:
        weights: Any = ir.arguments(node)["params"]
        yield _Tensor("the tensor of gates", [*result.shape[:-1], ir.value(weights[0]).shape[0]], element_bytes)
