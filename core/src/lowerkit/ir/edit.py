"""Changes a graph in ways that keep its rules. A new node goes to the graph's insertion point."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from lowerkit.ir import attributes
from lowerkit.ir.checks import may_fail
from lowerkit.ir.data_sizes import find_size_sources
from lowerkit.ir.graph import MethodGraph, getitems, map_arguments, op_name, symbols, tensors
from lowerkit.ir.provenance import Origin
from lowerkit.ir.quantized import QuantizedWeight
from lowerkit.upstream.pytorch import FakeTensorMode, as_when_exporting, schema


def add_op(
    op: Any,
    args: Sequence[Any],
    beside: Node | MethodGraph,
    name: str,
    *,
    kwargs: Mapping[str, Any] | None = None,
    result: Any = None,
    is_piece: bool = False,
    graph: Graph | None = None,
) -> Node:
    """Add an op, with its value, its id and its origin.

    Args:
        beside: The op for which it is added, whose line in the model it gets. For an op at the border of the method,
            which belongs to no line, this is the method.
        name: What tells it from the other ops that are added for the same op.
        result: Its fake result, if the caller knows it. Otherwise the op is run on fake tensors.
        is_piece: Whether it computes a part of `beside`, which a report then says.
        graph: The body that it goes to, if not to the graph of `beside`.
    """
    node = (beside.graph if graph is None else graph).call_function(op, tuple(args), dict(kwargs or {}))
    attributes.set_value(node, _infer_result(node, beside) if result is None else result)
    if isinstance(beside, MethodGraph):
        attributes.set_source(node, (beside.name, f"{name}_{node.name}"), Origin())
    else:
        where = attributes.origin(beside).piece_of(op_name(beside)) if is_piece else attributes.origin(beside).beside()
        attributes.set_source(node, (*attributes.identity(beside), name), where)
    return node


def _infer_result(node: Node, beside: Node | MethodGraph) -> Any:
    source: Any = beside if isinstance(beside, MethodGraph) else tensors(attributes.value(beside))[0]
    fake_mode = source.fake_mode
    args, kwargs = map_arguments(
        node, lambda x: make_fake(attributes.value(x), fake_mode) if isinstance(x, Node) else x
    )
    op: Any = node.target
    with fake_mode, as_when_exporting():
        return op(*args, **kwargs)


def add_constant(
    graph: Graph, data: torch.Tensor, fake_mode: FakeTensorMode, quantized: QuantizedWeight | None = None
) -> Node:
    """Add a constant. If it is a `quantized` weight, then `data` is the floats that this stands for."""
    node = graph.get_attr("constant")
    attributes.set_value(node, make_fake(data, fake_mode))
    attributes.set_constant(node, data)
    attributes.set_quantized_weight(node, quantized)
    return node


def add_placeholder(graph: Graph, name: str, fake: Any) -> Node:
    node = graph.placeholder(name)
    attributes.set_value(node, fake)
    return node


def make_fake(like: torch.Tensor, fake_mode: FakeTensorMode, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return a contiguous fake tensor with the shape of `like`."""
    with fake_mode:
        return torch.empty(like.shape, dtype=dtype or like.dtype)


def set_arguments(node: Node, named: Mapping[str, Any]) -> None:
    """Set all of an op's arguments, from a mapping like the one that `arguments` returns."""
    keywords = [parameter.name for parameter in schema(node.target).arguments if parameter.kwarg_only]
    node.args = tuple(given for name, given in named.items() if name not in keywords)
    node.kwargs = {name: named[name] for name in keywords}


def set_outputs(graph: Graph, outputs: Sequence[Any]) -> None:
    graph.output_node().args = (tuple(outputs),)


def substitute(node: Node, result: Any) -> None:
    """Erase `node`, and have its readers read `result`: a node, or one for each of its results."""
    if isinstance(result, Node):
        node.replace_all_uses_with(result)
    else:
        for getitem in getitems(node):
            substitute(getitem, result[getitem.args[1]])
    node.graph.erase_node(node)


def drop_unused(graph: Graph) -> None:
    """Erase the ops and constants that nothing needs."""
    # An op without readers may be the one that finds a size which later arguments hold.
    finders = find_size_sources(graph)
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        if not node.users and node.op in ("call_function", "get_attr") and node not in needed and not may_fail(node):
            graph.erase_node(node)
        elif finders:
            needed.update(finders[symbol] for symbol in symbols(node) if symbol in finders)
