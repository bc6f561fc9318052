"""`as_strided` is the one op that reads its operand's memory and not its value."""

import operator

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.shapes import example, size_of
from lowerkit.upstream.pytorch import Op

aten = torch.ops.aten


def make_explicit(node: Node) -> None:
    """Point an `as_strided` at a tensor whose row-major order is the memory that it meant.

    Call this while the operand's fake value still has PyTorch's strides.
    """
    if node.target not in (aten.as_strided.default, aten.as_strided_copy.default):
        return
    base, size, stride, offset = ir.arguments(node).values()
    if offset is None:
        offset = ir.value(base).storage_offset()
    while _is_view(base):
        base = base.args[0]
    memory = ir.value(base)
    order = sorted(range(memory.dim()), key=lambda dim: -example(size_of(memory.stride(dim))))
    if order != sorted(order):
        with node.graph.inserting_before(node):
            base = node.graph.call_function(aten.permute.default, (base, order))
        base.meta.update(val=memory.permute(order), origin=ir.origin(node).piece("memory", ir.op_name(node)))
    node.args, node.kwargs = (base, size, stride, offset), {}


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return isinstance(node.target, Op) and node.target.is_view
