"""The mode "fp16": which ops are its layers, and which others follow them into float16.

The graph stays in float32, and its ops are only marked. Running them in float16 is the backend's work.
"""

from collections.abc import Callable, Collection

import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.float16.analysis import find_float32_ops
from lowerkit.float16.operands import LAYERS, is_float32
from lowerkit.ir import MethodGraph, OpId, op_info

aten = torch.ops.aten


def select_float16_ops(
    method: MethodGraph, wanted: Collection[Node], why_backend_cannot: Callable[[Node], str | None]
) -> tuple[dict[Node, str | None], set[OpId]]:
    """Sort the ops for which float16 is `wanted`.

    Returns:
        The layers among them, each with the reason why it must stay in float32 if it must. And the followers, which
        are the other ops that are in float16 if one of their operands is.
    """
    layers: dict[Node, str | None] = {}
    followers = set()
    graphs = method.graphs() if wanted else ()  # The analysis reads every weight.
    unsafe = {node: reason for graph in graphs for node, reason in find_float32_ops(graph).items()}
    for node in filter(is_float32, wanted):
        is_quantized = any(map(ir.quantized_weight, node.all_input_nodes))
        obstacle = "its weight is quantized already" if is_quantized else unsafe.get(node)
        # The portable kernel copies a table's rows in any dtype.
        if node.target is aten.embedding.default and op_info.weight_of(node):
            layers[node] = obstacle
        elif op_info.family(node) in LAYERS:
            layers[node] = obstacle or why_backend_cannot(node)
        elif not (obstacle or why_backend_cannot(node)):
            followers.add(ir.identity(node))
    return layers, followers


def mark_float16_ops(graph: Graph, layers: Collection[OpId], followers: Collection[OpId]) -> None:
    """Mark these layers, and the followers that read their results."""
    in_float16: set[Node] = set()
    for node in graph.nodes:
        op_id = ir.identity(node)
        reads_float16 = not in_float16.isdisjoint(node.all_input_nodes)
        if op_id in layers or (reads_float16 and (op_id in followers or ir.is_getitem(node))):
            ir.add_mark(node, ir.Mark.IN_FLOAT16)
            if node.target is not aten.embedding.default:  # A table's rows are converted back at once.
                in_float16.add(node)
