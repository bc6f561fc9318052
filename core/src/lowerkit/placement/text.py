"""Prints a placed method for a person to read: its steps in order, with each op's layout, and why it fell back."""

from collections.abc import Iterator

from torch.fx import Graph, Node

from lowerkit.ir.text import INDENT, Printer
from lowerkit.placement.place import Placement
from lowerkit.wording import why_not


def format_placement(placement: Placement, *, origins: bool = True) -> str:
    """`origins` adds each op's module and line."""
    return _PlacementPrinter(placement, origins=origins).format_method(placement.method)


class _PlacementPrinter(Printer):
    """Prints the inputs, constants and bodies of a graph as usual, and then its ops by their steps."""

    def __init__(self, placement: Placement, *, origins: bool) -> None:
        super().__init__(placement.dim_names, origins=origins)
        self._placement = placement

    def _list_nodes(self, graph: Graph) -> list[Node]:
        return [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]

    def _format_graph(self, graph: Graph) -> Iterator[str]:
        yield from super()._format_graph(graph)
        for step in self._placement.steps[graph]:
            yield f"delegate call to {step.backend}:" if step.backend else "portable kernels:"
            formats = self._placement.formats[step.backend] if step.backend else {}
            for node in step.nodes:
                yield INDENT + self.format_node(node)
                if node in formats:
                    yield f"{INDENT * 2}# in memory, its dims lie in the order {list(formats[node])}"
                if reasons := self._placement.reasons(node):
                    yield f"{INDENT * 2}# declined by {why_not({'reasons': reasons})}"
