"""Has a sigmoid whose results are ranked round as PyTorch's does.

PyTorch divides 1 by `1 + exp(-x)`, which near 1 gives only every other float. So confident scores are often tied, and a
sort leaves those in their order. A kernel that tells them apart ranks them otherwise, and NMS then keeps other boxes.
"""

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, op_info
from lowerkit.ir.inline import replace_op
from lowerkit.passes.context import PassContext

_SUPPRESSING = frozenset({"batched_nms", "nms"})
# Each value that these ops give is one of their operand's.
_PICKING = frozenset({"amax", "max", "sort", "topk"})


def round_ranked_sigmoids(method: MethodGraph, context: PassContext) -> None:
    """Write out each sigmoid that gives the scores of an NMS. Quantization would move those by far more."""
    if context.is_quantizing:
        return
    waiting = [node.args[1] for node in method.ops() if op_info.family(node) in _SUPPRESSING]
    seen: set[Node] = set()
    while waiting:
        node = waiting.pop()
        if not isinstance(node, Node) or node in seen:
            continue
        seen.add(node)
        if ir.is_getitem(node) or op_info.only_moves_data(node) or op_info.family(node) in _PICKING:
            waiting += [x for x in node.all_input_nodes if ir.tensors(ir.value(x))[0].is_floating_point()]
    for node in list(method.ops()):
        if node in seen and node.target is torch.ops.aten.sigmoid.default:
            replace_op(node, lambda x: (x.neg().exp() + 1).reciprocal())
