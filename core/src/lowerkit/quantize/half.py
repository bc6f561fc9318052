"""The mode "fp16": which ops are its layers, and which others follow them into float16.

The graph stays in float32, and its ops are only marked. Running them in float16 is the backend's work.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.float16.analysis import find_float32_ops
from lowerkit.float16.operands import LAYERS, is_float32
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.quantize.layers import Layer, Precisions, is_table
from lowerkit.quantize.roles import Roles
from lowerkit.settings import FLOAT, FP16


@dataclass(frozen=True)
class Float16Choice:
    layers: Mapping[OpId, Layer] = field(default_factory=dict)
    # These other ops are in float16 if one of their operands is.
    followers: Collection[OpId] = ()


def choose_float16(method: MethodGraph, requested: Sequence[Layer], roles: Roles) -> Float16Choice:
    """Sort the ops for which float16 is `requested` into layers and followers, and leave out where it is unsafe."""
    wanted = [request for request in requested if request.precision == FP16 and is_float32(request.node)]
    if not wanted:
        return Float16Choice()
    unsafe = {node: reason for graph in method.graphs() for node, reason in find_float32_ops(graph).items()}
    layers, followers = {}, set()
    for request in wanted:
        node, op_id = request.node, ir.identity(request.node)
        obstacle = unsafe.get(node)
        if any(map(ir.quantized_weight, node.all_input_nodes)):
            obstacle = "its weight is quantized already"
        if is_table(node) and op_info.weight_of(node):  # The portable kernel copies rows of any dtype.
            layers[op_id] = Layer(node, FLOAT, obstacle) if obstacle else request
            continue
        obstacle = obstacle or roles.why_not_float16(node)
        if op_info.family(node) in LAYERS:
            layers[op_id] = Layer(node, FLOAT, obstacle) if obstacle else request
        elif not obstacle:
            followers.add(op_id)
    return Float16Choice(layers, followers)


def mark_float16_ops(graph: Graph, precisions: Precisions, followers: Collection[OpId]) -> None:
    """Mark the layers that `precisions` has in float16, and the followers that read their results."""
    in_float16: set[Node] = set()
    for node in graph.nodes:
        op_id = ir.identity(node)
        reads_float16 = not in_float16.isdisjoint(node.all_input_nodes)
        if precisions.get(op_id) == FP16 or (reads_float16 and (op_id in followers or ir.is_getitem(node))):
            ir.add_mark(node, ir.Mark.IN_FLOAT16)
            if not is_table(node):  # Its rows are converted back at once.
                in_float16.add(node)
