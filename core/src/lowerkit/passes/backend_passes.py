"""Runs the graph passes that the backends bring."""

from collections.abc import Sequence

from torch.fx import Node

from lowerkit import ir
from lowerkit.backends.backend import Backend
from lowerkit.backends.hookspecs import Claim, GraphPass
from lowerkit.errors import LowerkitError, blamed_on
from lowerkit.ir import MethodGraph
from lowerkit.ir.invariants import find_violations
from lowerkit.passes.context import PassContext
from lowerkit.passes.tidy import tidy


def run_backend_passes(method: MethodGraph, context: PassContext) -> None:
    """Give each backend's passes the ops that no earlier backend takes, so that they spoil nothing for those."""
    for position, backend in enumerate(context.backends):
        for graph_pass in backend.graph_passes():
            ops_before = set(method.ops())
            offered = _list_ops_left_by(context.backends[:position], method)
            if _run(graph_pass, backend, offered, method):
                context.added_for.update({ir.identity(op): backend for op in method.ops() if op not in ops_before})
                tidy(method)


def _list_ops_left_by(backends: Sequence[Backend], method: MethodGraph) -> list[Node]:
    taken: set[Node] = set()
    for graph in method.graphs():
        for backend in backends:
            formats = backend.formats(graph, taken)
            left = [node for node in ir.ops(graph) if node not in taken]
            taken.update(node for node in left if isinstance(backend.predict_support(node, formats), Claim))
    return [node for node in method.ops() if node not in taken]


def _run(graph_pass: GraphPass, backend: Backend, ops: Sequence[Node], method: MethodGraph) -> bool:
    """Run one pass, and return whether it changed the graph. Its result is always checked, as it is foreign code."""
    who = f"the pass {getattr(graph_pass, '__name__', graph_pass)} of backend {backend.name!r}"
    with blamed_on(who):
        has_changed = bool(graph_pass(ops))
    if has_changed and (violation := next(find_violations(method), None)):
        raise LowerkitError(f"{who} broke the graph: {violation}")
    return has_changed
