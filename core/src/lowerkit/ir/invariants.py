"""Checks that a graph keeps the rules in `graph`, so that a faulty pass is caught at once, not stages later."""

from collections.abc import Iterator

import torch
from torch.fx import Graph, GraphModule, Node

from lowerkit import ir
from lowerkit.ir import MethodGraph
from lowerkit.upstream.pytorch import Op, schema


def find_violations(method: MethodGraph) -> Iterator[str]:
    """Yield a sentence for each way in which the method breaks a rule."""
    names = {node.name for node in ir.placeholders(method.graph)}
    if unknown := [name for name in method.written if name not in names]:
        yield f"the method writes to {unknown[0]}, which is not one of its placeholders"

    ops_by_id: dict[ir.OpId, Node] = {}
    for graph in method.graphs():
        yield from _check_order(graph)
        for node in graph.nodes:
            if node.op == "get_attr":
                yield from _check_attribute(node)
            elif node.op == "call_function":
                yield from _check_op(node)
                if (first := ops_by_id.setdefault(ir.identity(node), node)) is not node:
                    yield f"{first.name} and {node.name} have the same id, {ir.identity(node)}"
            elif node.op not in ("placeholder", "output"):
                yield f"{node.name} is a {node.op} node, and only functions may be called"


def _check_order(graph: Graph) -> Iterator[str]:
    defined: set[Node] = set()
    for node in graph.nodes:
        for operand in node.all_input_nodes:
            if operand not in defined:
                yield f"{node.name} reads {operand.name}, which does not come before it in the same graph"
        defined.add(node)


def _check_attribute(node: Node) -> Iterator[str]:
    if ir.body(node) is not None:
        return
    data, fake = ir.constant(node), ir.value(node)
    if data is None:
        yield f"{node.name} holds neither a tensor nor a graph"
    elif not isinstance(fake, torch.Tensor) or (fake.shape, fake.dtype) != (data.shape, data.dtype):
        yield f"the value of {node.name} does not have the shape and dtype of its tensor"
    elif (weight := ir.quantized_weight(node)) and weight.integers.shape != data.shape:
        yield f"the integers of {node.name} do not have the shape of its tensor"


def _check_op(node: Node) -> Iterator[str]:
    if not ir.has_origin(node):
        yield f"{node.name} has no origin"
    if ir.value(node) is None:
        yield f"{node.name} has no value"
    if isinstance(node.target, Op) and schema(node.target).is_mutable:
        yield f"{node.name} writes to an operand"
    # An op such as `item` has a node, since only it can tell its size. Even then, readers get the SymInt.
    may_be_a_number = ir.has_mark(node, ir.Mark.FINDS_A_SIZE) or ir.is_getitem(node)
    if isinstance(ir.value(node), ir.SYMBOLIC) and not may_be_a_number:
        yield f"{node.name} computes a size, which should stand in the arguments as a SymInt"
    for leaf in ir.leaves(node):
        if isinstance(leaf, torch.Tensor | GraphModule):
            yield f"{node.name} has a {type(leaf).__name__} in its arguments, which should be a get_attr node"
        elif isinstance(leaf, Node) and isinstance(ir.value(leaf), ir.SYMBOLIC):
            yield f"{node.name} reads the size {leaf.name} from a node, and should have it as a SymInt"
