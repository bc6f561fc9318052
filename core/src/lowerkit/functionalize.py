"""Removes mutation from an exported graph, without a retrace where that is safe."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from lowerkit import ir
from lowerkit.upstream import exir
from lowerkit.upstream.pytorch import HigherOrderOperator, Op, schema, shares_memory


def functionalized(program: ExportedProgram) -> ExportedProgram:
    """A graph whose only in-place ops are those for which `functional_twin` has an answer."""
    # The retrace is as slow as the export itself, and many models do not need it.
    if any(map(_needs_a_retrace, program.graph.nodes)):
        program = program.run_decompositions({})
    # Only a retrace of the whole graph can take apart an op whose result's size depends on data.
    tried: set[Any] = set()
    while ops := {op for op in _sized_by_data(program) if op in exir.decompositions()} - tried:
        program = program.run_decompositions({op: exir.decompositions()[op] for op in ops})
        tried |= ops
    return program


def functional_twin(node: Node) -> Op | None:
    """`relu` for a `relu_` of a float tensor that nothing else can see."""
    op = node.target
    if not isinstance(op, Op) or not schema(op).is_mutable or not node.all_input_nodes:
        return None
    if torch.Tag.pointwise not in op.tags and op is not torch.ops.aten.detach_.default:
        return None
    family = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
    twin = getattr(family, schema(op).overload_name or "default", None)
    written, result = node.all_input_nodes[0], ir.value(node)
    operands = ir.tensors([ir.value(x) for x in node.all_input_nodes])
    # Out of place, the result could have another dtype.
    if twin is None or schema(twin).is_mutable or any(x.dtype != result.dtype for x in operands):
        return None
    return twin if result.is_floating_point() and len(written.users) == 1 and _owns_its_memory(written) else None


def _owns_its_memory(node: Node) -> bool:
    if not isinstance(node.target, Op):
        return False
    if schema(node.target).is_mutable:  # It is checked in its own turn.
        return True
    return not any(shares_memory(ir.value(node), x) for x in ir.tensors([ir.value(x) for x in node.all_input_nodes]))


def _needs_a_retrace(node: Node) -> bool:
    op = node.target
    if not isinstance(op, Op):
        return isinstance(op, HigherOrderOperator)
    if schema(op).is_mutable:
        return functional_twin(node) is None
    # The norms update their running statistics in place, and their schemas do not say so.
    named = ir.arguments(node)
    updates_statistics = named.get("running_mean") and named.get("training", named.get("use_input_stats"))
    # The "export" ops reach into tensor subclasses, which the retrace unwraps.
    return bool(updates_statistics) or op.namespace == "export"


def _sized_by_data(program: ExportedProgram) -> set[Any]:
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, GraphModule)]
    return {node.target for graph in graphs for node in graph.nodes if node.meta.get("unbacked_bindings")}
