"""Chooses the ops that the pass `write_as_products` rewrites, since their mode cannot quantize them as they are."""

import torch

from lowerkit import ir
from lowerkit.ir import MethodGraph, OpId, op_info
from lowerkit.quantize.layers.precisions import Layer, read_requested
from lowerkit.quantize.layers.roles import find_roles
from lowerkit.settings import INT8_DYNAMIC, INTEGER_MODES, STATIC_MODES, Request

aten = torch.ops.aten


def find_ops_for_products(method: MethodGraph, request: Request, mode: str) -> set[OpId]:
    """Return the ops that can be quantized only if they are first written as plain matrix products or tables."""
    assert request.quantize
    requested = read_requested(method, request.model, request.quantize, mode)
    wanted = [one.node for one in requested if _needs_rewriting(one)]
    if not wanted:
        return set()
    roles = find_roles(method, request.backends)
    # A table needs no backend.
    return {ir.identity(node) for node in wanted if op_info.picks_matrices(node) or roles.has_mode(node, INT8_DYNAMIC)}


def _needs_rewriting(request: Layer) -> bool:
    node = request.node
    if request.precision not in INTEGER_MODES or any(map(ir.quantized_weight, node.all_input_nodes)):
        return False
    if node.target is aten.convolution.default:
        return request.precision not in STATIC_MODES
    if node.target in (aten.bmm.default, aten.matmul.default):
        return ir.constant(node.args[1]) is not None and not op_info.weight_of(node)
    return op_info.picks_matrices(node) or op_info.family(node) in op_info.RECURRENT
