"""Finds the weights that belong to no layer, and so stay in float, and says why."""

from collections.abc import Collection, Sequence

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import OpId, op_info
from lowerkit.quantize.layers.precisions import Layer, is_a_pattern
from lowerkit.settings import FLOAT, FP16

# A constant with fewer numbers than this, or with one dim as a bias has, is not reported as a weight.
_SMALLEST_WEIGHT = 64


def list_other_weights(requested: Sequence[Layer], followers: Collection[OpId]) -> dict[OpId, Layer]:
    """Return those of some ops that have a float weight, though they are no layers, so that the report has them too.

    `followers` are the ops that take the precision of their operands, and their constants with them.
    """
    layers = {}
    for request in requested:
        node = request.node
        constants = [x for x in node.all_input_nodes if ir.constant(x) is not None and not ir.quantized_weight(x)]
        # The first step of a recurrent layer has had its starting state folded into a constant.
        if ir.identity(node) in followers or ir.has_mark(node, ir.Mark.RECURRENT):
            continue
        if any(_is_a_weight(ir.constant_data(x)) for x in constants):
            reason = request.reason if request.precision == FLOAT else _explain_other_weight(node, request.precision)
            layers[ir.identity(node)] = Layer(node, FLOAT, reason)
    return layers


def _is_a_weight(data: torch.Tensor) -> bool:
    is_vector = data.numel() == max(data.shape, default=1)
    return data.is_floating_point() and not is_vector and data.numel() >= _SMALLEST_WEIGHT and not is_a_pattern(data)


def _explain_other_weight(node: Node, mode: str) -> str:
    if (dtype := ir.tensors(ir.value(node))[0].dtype) != torch.float32:
        return f"it computes in {dtype}, and only float32 is quantized"
    if mode == FP16:
        return "float16 cannot hold its values, or it does not run on a backend that has that mode"
    if op_info.family(node) in op_info.RECURRENT:
        return "a recurrent layer is quantized only on a backend that takes it and has the mode int8-dynamic"
    if op_info.family(node) in ("bmm", "baddbmm", "matmul", "mm", "addmm"):
        return "its constant is not the right operand of a product, as one matrix or a batch of up to 256"
    return "only the weights of convolutions, matrix products and embeddings are quantized"
