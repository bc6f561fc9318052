"""The part of the report that lists each op: where it runs, what it gives, and what it costs."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.backend import PORTABLE
from lowerkit.driver.method import Prepared
from lowerkit.driver.report_data.quantization import name_op
from lowerkit.emit.build import Build
from lowerkit.ir import OpId, op_info
from lowerkit.ir.dims import Dims
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE
from lowerkit.ir.types import Size, example
from lowerkit.ir.weights import memory
from lowerkit.placement.partition import Step
from lowerkit.quantize.layers.groups import group_layers
from lowerkit.quantize.layers.precisions import is_table
from lowerkit.runtime.signature.signature import dtype_name
from lowerkit.settings import FP16, INT8, INTEGER_MODES, W8A16

_CLAMPS = ("relu", "hardtanh", "clamp")


def describe_ops(methods: Sequence[Prepared], build: Build) -> list[dict[str, Any]]:
    partitions = [step for placement in build.placements for step in placement.partitions()]
    partition_of = {node: index for index, step in enumerate(partitions) for node in step.nodes}
    pairs = zip(methods, build.placements, strict=True)
    ops = [(method, placement, node) for method, placement in pairs for node in placement.method.ops()]
    index_of = {result: index for index, (*_, node) in enumerate(ops) for result in (node, *ir.getitems(node))}
    input_names = {
        node: slot.name
        for method, placement in zip(methods, build.placements, strict=True)
        for node, slot in zip(placement.method.inputs, method.signature.inputs, strict=True)
    }
    # An id starts with the method and the op that was exported, and those of the op's pieces go on from there. So do
    # those of the ops in a branch or a loop, which only their modules tell apart.
    first_pieces: dict[Hashable, int] = {}
    counted_weights: set[Hashable] = set()
    tied = {op_id for method in methods for op_id in _list_tied_layers(method)}
    graphs = [graph for placement in build.placements for graph in placement.method.graphs()]
    checking = {node for graph in graphs for node in ir.find_checking_ops(graph)}
    described = []
    for index, (method, placement, node) in enumerate(ops):
        step = partitions[partition_of[node]] if node in partition_of else None
        precision, dims, operands = (
            _find_precision(node, method, step, build),
            method.context.dims,
            node.all_input_nodes,
        )
        # A table holds the integers of the layer that is tied to it, though as a constant of its own.
        weights = [x for x in operands if ir.identity(node)[:2] not in tied or not ir.quantized_weight(x)]
        # A conversion that was claimed with another op is no more than the type of that op's tensor.
        is_a_type = node in placement.followers and node.target in (QUANTIZE, DEQUANTIZE)
        flops = 0 if is_a_type else op_info.symbolic_flops(node)
        described.append(
            {
                "method": method.name,
                **name_op(node),
                "backend": step.backend if step else PORTABLE,
                "reasons": placement.reasons(node),
                "kinds": {backend: decline.kind for backend, decline in placement.declines[node].items()},
                "serves_check": node in checking,
                "part_of": list(ir.origin(node).part_of),
                "first_piece": first_pieces.setdefault((ir.identity(node)[:2], ir.origin(node).module), index),
                "precision": precision,
                "results": [_describe_tensor(result, dims) for result in _list_results(node)],
                "operands": [one for x in operands if (one := _describe_operand(x, input_names, dims))],
                "flops": example(flops),
                "flops_formula": _describe_flops(flops, dims),
                "weight_bytes": sum(_count_weight_bytes(x, precision, counted_weights) for x in weights),
                "reads": [index_of[operand] for operand in operands if operand in index_of],
                "partition": partition_of.get(node),
                "instruction": None if step else build.instructions.get(node),
            }
        )
    return described


def _list_tied_layers(method: Prepared) -> Iterator[OpId]:
    """Yield each quantized layer whose weight is that of a table."""
    for group in group_layers(method.quantization.layers.values()) if method.quantization else ():
        if any(map(is_table, group.nodes)):
            yield from (ir.identity(node)[:2] for node in group.nodes if not is_table(node))


def _find_precision(node: Node, method: Prepared, step: Step | None, build: Build) -> str:
    """Return what the op computes in: a mode of quantization, or else the dtype of its result."""
    results = ir.tensors(ir.value(node))
    own = dtype_name(results[0].dtype) if results else ""
    if step is None or own != "float32":
        return own
    op_id, layers = ir.identity(node), method.quantization.layers if method.quantization else {}
    # The id of a layer's piece starts with the layer's.
    layer = next((layers[op_id[:end]] for end in range(len(op_id), 0, -1) if op_id[:end] in layers), None)
    if layer and layer.precision in INTEGER_MODES:
        return layer.precision
    if dequantize := node if node.target is DEQUANTIZE else _find_conversion_before(node):
        return W8A16 if ir.arguments(dequantize)["dtype"] == torch.int16 else INT8
    is_kept_wide = node in build.compilation.in_float32 or ir.has_mark(node, ir.Mark.IN_FLOAT32)
    return FP16 if build.compiled[step].computes_in == torch.float16 and not is_kept_wide else own


def _find_conversion_before(node: Node) -> Node | None:
    """Return the DEQUANTIZE of an operand, if the op stands for one on integers, as a quantized graph writes it."""
    operands = node.all_input_nodes
    # An integer kernel applies the clamp that alone reads its result, so no conversion stands between the two.
    if op_info.family(node) in _CLAMPS and len(operands[0].users) == 1:
        operands = [*operands, *operands[0].all_input_nodes]
    readers = [user for result in ir.results(node) for user in result.users]
    if not all(x.target is QUANTIZE for x in readers):
        return None
    return next((x for x in operands if x.target is DEQUANTIZE), None)


def _describe_flops(flops: Size, dims: Dims) -> int | str:
    """Return the count in the user's names for dims. One that depends on data stays as it is in the example."""
    return flops if isinstance(flops, int) else dims.formula(flops.expr) or flops.example


def _list_results(node: Node) -> list[torch.Tensor]:
    """Of several results, return those that are used. A norm also gives its statistics, which nothing reads."""
    return ir.tensors([ir.value(result) for result in ir.getitems(node) or [node]])


def _describe_tensor(tensor: torch.Tensor, dims: Dims) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else dims.formula(size) for size in tensor.shape]
    return {"dtype": dtype_name(tensor.dtype), "shape": shape}


def _describe_operand(node: Node, input_names: Mapping[Node, str], dims: Dims) -> dict[str, Any] | None:
    """Describe a tensor that no op makes."""
    if not isinstance(value := ir.value(node), torch.Tensor):
        return None
    if ir.constant(node) is not None:
        bits = {"dtype": f"int{weight.bits}"} if (weight := ir.quantized_weight(node)) else {}
        return {"name": "constant", **_describe_tensor(value, dims), **bits}
    name = "state" if ir.state(node) else input_names.get(node)
    return {"name": name, **_describe_tensor(value, dims)} if name else None


def _count_weight_bytes(node: Node, precision: str, counted: set[Hashable]) -> int:
    """Return the size of a weight that is not among those `counted`, so that a shared one counts for its first op."""
    if (data := ir.constant(node)) is None or memory(data) in counted:
        return 0
    counted.add(memory(data))
    if (weight := ir.quantized_weight(node)) is None:
        return data.nbytes // 2 if precision == FP16 and data.dtype == torch.float32 else data.nbytes
    bytes_per_scale = 2 if weight.bits == 4 else 4  # The scales of a 4-bit weight are stored in 16 bits.
    zero_point_bytes = 0 if weight.zero_points is None else weight.zero_points.nbytes
    return data.numel() * weight.bits // 8 + weight.scales.numel() * bytes_per_scale + zero_point_bytes
