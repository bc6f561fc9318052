"""Computes a half-precision model in float32, which every backend and kernel has and which holds it exactly."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import MethodGraph, lazy
from lowerkit.ir.weights import memory
from lowerkit.passes.context import PassContext
from lowerkit.runtime.signature.signature import dtype_name
from lowerkit.upstream.pytorch import pytree

aten = torch.ops.aten


def upcast_half_precision(method: MethodGraph, context: PassContext) -> None:
    """Upcast bfloat16, in which no backend computes, and float16 before quantization, which starts from float32."""
    for dtype in [torch.bfloat16, torch.float16] if context.is_quantizing else [torch.bfloat16]:
        if _upcast(method, dtype):
            context.notes.append(f"The model is in {dtype_name(dtype)}. The program computes in float32.")


def _upcast(method: MethodGraph, half: torch.dtype) -> bool:
    """Compute in float32 what is in `half`, and return whether anything was. The method's borders keep their dtype."""
    ops = list(method.ops())
    # An op that reinterprets bits needs the dtype that it was written for.
    if not any(_has_dtype(node, half) for node in ops) or any(node.target is aten.view.dtype for node in ops):
        return False
    graph = method.graph
    half_outputs = [index for index, result in enumerate(ir.outputs(graph)) if _has_dtype(result, half)]
    _widen_inner_nodes(method, half)

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node in ir.placeholders(graph):
            if _has_dtype(node, half):
                readers, widened = list(node.users), _add_cast(node, torch.float32, method)
                for reader in readers:
                    reader.replace_input_with(node, widened)
    outputs = ir.outputs(graph)
    with graph.inserting_before(graph.output_node()):
        for index in half_outputs:
            outputs[index] = _add_cast(outputs[index], half, method)
    ir.set_outputs(graph, outputs)
    return True


def _widen_inner_nodes(method: MethodGraph, half: torch.dtype) -> None:
    """Put float32 for `half` in the arguments, the data and the result of all but the method's own placeholders."""
    borders = set(ir.placeholders(method.graph))
    weights: dict[Hashable, torch.Tensor] = {}
    for node in [node for graph in method.graphs() for node in graph.nodes if node not in borders]:
        if (data := ir.constant(node)) is not None and _has_dtype(node, half):
            key = (memory(data), data.shape, data.stride())  # Tied weights stay tied.
            if key not in weights:
                weights[key] = lazy.widen(data)
            ir.set_constant(node, weights[key])
        retype(node, {half: torch.float32}, method)


def retype(node: Node, dtypes: Mapping[torch.dtype, torch.dtype], method: MethodGraph) -> None:
    """Replace these dtypes in the node's arguments and in its fake result. The data of a constant is left alone."""

    def replace(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.dtype in dtypes:
            return ir.make_fake(leaf, method.fake_mode, dtypes[leaf.dtype])
        return dtypes.get(leaf, leaf) if isinstance(leaf, torch.dtype) else leaf

    node.args, node.kwargs = ir.map_arguments(node, replace)
    ir.set_value(node, pytree.tree_map(replace, ir.value(node)))


def _has_dtype(node: object, dtype: torch.dtype) -> bool:
    return isinstance(node, Node) and any(tensor.dtype == dtype for tensor in ir.tensors(ir.value(node)))


def _add_cast(node: Node, dtype: torch.dtype, method: MethodGraph) -> Node:
    result = ir.make_fake(ir.value(node), method.fake_mode, dtype)
    return ir.add_op(aten._to_copy.default, (node,), method, "upcast", kwargs={"dtype": dtype}, result=result)
