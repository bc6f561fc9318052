"""Prints a graph for a person to read, with a line for each node:

    linear: float32[batch, 8] = aten.linear.default(x, constant, constant_1)  # in fc at model.py:12

This form may change from release to release, so no program should parse it.
"""

from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.ir import MethodGraph
from lowerkit.runtime.signature.signature import dtype_name
from lowerkit.wording import place

INDENT = "  "
# A constant with at most this many elements is shown with its values.
_MOST_VALUES = 4


class Printer:
    """Formats the nodes of one method."""

    def __init__(self, dim_names: Mapping[sympy.Symbol, str] | None = None, *, origins: bool = True) -> None:
        """`dim_names` are the user's names for the dynamic dims, and `origins` adds each op's module and line."""
        self._dim_names = {symbol: sympy.Symbol(name) for symbol, name in (dim_names or {}).items()}
        self._origins = origins

    def format_method(self, method: MethodGraph) -> str:
        lines = list(self._format_graph(method.graph))
        lines += [f"{node.name} <- {self._format_argument(new)}" for node, new in method.writes.items()]
        lines.append(self._format_return(method.results))
        return "".join([f"method {method.name}:\n", *(f"{INDENT}{line}\n" for line in lines)])

    def format_node(self, node: Node) -> str:
        """Return the line of a placeholder, a constant or an op."""
        line = f"{node.name}: {self._format_type(ir.value(node))} = {self._format_definition(node)}"
        comments = [mark.name.lower().replace("_", " ") for mark in ir.marks(node) if mark.name]
        if self._origins and ir.has_origin(node) and not ir.is_getitem(node):
            origin = ir.origin(node)
            comments.append(place(origin.module, PurePath(origin.source).name))
            if origin.part_of:
                comments.append(f"part of {origin.part_of[0]}")
        return f"{line}  # {', '.join(comments)}" if comments else line

    def _format_graph(self, graph: Graph) -> Iterator[str]:
        for node in self._list_nodes(graph):
            if (body := ir.body(node)) is not None:
                yield f"{node.name}:"
                for line in (*self._format_graph(body), self._format_return(ir.outputs(body))):
                    yield INDENT + line
            else:
                yield self.format_node(node)

    def _list_nodes(self, graph: Graph) -> list[Node]:
        return [node for node in graph.nodes if node.op != "output"]

    def _format_return(self, results: list[Any]) -> str:
        return f"return {', '.join(map(self._format_argument, results))}"

    def _format_definition(self, node: Node) -> str:
        if node.op == "placeholder":
            return "state" if ir.state(node) else "input"
        if weight := ir.quantized_weight(node):
            zero_points = "" if weight.zero_points is None else " and zero points"
            return f"int{weight.bits} weight with scales{zero_points} of shape {list(weight.scales.shape)}"
        if (data := ir.constant(node)) is not None:
            if data.numel() > _MOST_VALUES:
                return "constant"
            return f"constant {self._format_argument(data.flatten().tolist())}"
        if ir.is_getitem(node):
            return f"{node.args[0]}[{node.args[1]}]"
        arguments = [self._format_argument(argument) for argument in node.args]
        arguments += [f"{name}={self._format_argument(argument)}" for name, argument in node.kwargs.items()]
        return f"{ir.op_name(node)}({', '.join(arguments)})"

    def _format_type(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return dtype_name(value.dtype) + self._format_argument(list(value.shape))
        if isinstance(value, list | tuple):
            return f"({', '.join(map(self._format_type, value))})"
        return type(value).__name__

    def _format_argument(self, argument: Any) -> str:
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self._format_argument, argument))}]"
        if isinstance(argument, ir.SYMBOLIC):
            return str(argument.node.expr.xreplace(self._dim_names))
        if isinstance(argument, torch.dtype):
            return dtype_name(argument)
        if isinstance(argument, float):
            return str(float(f"{argument:.4g}"))
        return repr(argument)
