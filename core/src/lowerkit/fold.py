"""Constant folding."""

import operator

import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.evaluate import call
from lowerkit.shapes import type_of
from lowerkit.upstream.pytorch import FakeTensorMode, Op, pytree

# A result larger than its operands makes the file larger, so it is folded only up to this many elements.
GROWTH_LIMIT = 1 << 18


def fold(graph: Graph, fake_mode: FakeTensorMode) -> None:
    for node in ir.ops(graph):
        if _is_foldable(node):
            result = call(node, ir.constant)
            with graph.inserting_before(node):
                folded = pytree.tree_map_only(torch.Tensor, lambda data: ir.add_constant(graph, data, fake_mode), result)
            operands = node.all_input_nodes
            ir.substitute(node, folded)
            for operand in operands:
                if not operand.users:  # Frees an intermediate weight now, and not after all of them exist.
                    del operand.meta["constant"]
                    graph.erase_node(operand)
    ir.drop_unused(graph)


def _is_foldable(node: Node) -> bool:
    op, results = node.target, ir.tensors(ir.value(node))
    if not isinstance(op, Op) or not results or ir.is_random(node):
        return False
    # A folded dequantize would store the weight in float again.
    if "dequantize" in op.name() or any(user.target is operator.getitem and not ir.tensors(ir.value(user)) for user in node.users):
        return False
    operands = [ir.constant(operand) for operand in node.all_input_nodes]
    if any(data is None for data in operands) or not all(type_of(result).is_static() for result in results):
        return False
    if any(isinstance(leaf, ir.SYMBOLIC) for leaf in pytree.tree_leaves((node.args, node.kwargs))):
        return False
    before = sum(data.numel() for data in operands if data is not None)
    return sum(result.numel() for result in results) <= max(before, GROWTH_LIMIT)
