"""The table that the rules register in, and the layouts that are particular to XNNPACK."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from lowerkit.plugin import Order, Rules, Shape, TensorType, arguments, contiguous
from lowerkit_xnnpack.graph import Graph, Value

aten = torch.ops.aten
rule: Rules[Value] = Rules(Graph)


def ROWS(node: Node, operands: Sequence[TensorType], shape: Shape) -> Order:
    """For kernels that work along the innermost dim: the op's `dim`, or its last, goes there."""
    if not shape or operands[0].rank != len(shape):
        return contiguous(len(shape))
    last = arguments(node).get("dim", -1) % len(shape)
    return (*(dim for dim in operands[0].order if dim != last), last)


def REDUCED(node: Node, operands: Sequence[TensorType], shape: Shape) -> Order:
    """The dims that are left stay in their order."""
    x, dims = operands[0], arguments(node).get("dim", [])
    if len(shape) in (0, x.rank):
        return x.order if shape else ()
    dropped = {dim % x.rank for dim in (dims if isinstance(dims, list | tuple) else [dims])}
    kept = [dim for dim in range(x.rank) if dim not in dropped]
    return tuple(kept.index(dim) for dim in x.order if dim in kept)
