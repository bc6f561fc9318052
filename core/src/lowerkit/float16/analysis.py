"""Puts the findings together, for all the methods of a program."""

from collections.abc import Collection, Iterator, Sequence, Set
from functools import cached_property
from typing import Any

from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.float16.operands import is_float32, read_operands
from lowerkit.float16.paths import PathFinder
from lowerkit.float16.scales import find_extreme_values


def find_float32_ops(graph: Graph, with_wide_norms: Collection[Node] = ()) -> dict[Node, str]:
    """Return the ops that cannot be computed in float16, in the order of the graph, each with its first reason.

    `with_wide_norms` are the ops on a backend that `has_wide_norms`.
    """
    operands = read_operands(graph)
    paths = PathFinder(operands)
    reasons: dict[Node, str] = {}
    for findings in (
        paths.find_logarithms_and_divisions(),
        paths.find_angles(),
        find_extreme_values(operands),
        paths.find_biases_of_scores(),
        paths.find_sums_of_squares(),
        (found for found in paths.find_norms_with_a_tiny_epsilon() if found[0] not in with_wide_norms),
        paths.find_arithmetic_on_integers(),
        paths.find_interpolations(),
    ):
        for node, reason in findings:
            reasons.setdefault(node, reason)
    # An op that the model itself computes in float16 is as the model's author wants it.
    in_float32 = [node for node in ir.ops(graph) if any(map(is_float32, (node, *node.all_input_nodes)))]
    return {node: reasons[node] for node in in_float32 if node in reasons}


class Float32Ops(Set[Node]):
    """The ops that no backend may compute in less than float32.

    The analysis reads every weight, so it waits until a backend first asks. One that has no float16 never does.
    """

    def __init__(
        self, graphs: Sequence[Graph], required: Collection[Node], with_wide_norms: Collection[Node] = ()
    ) -> None:
        """`required` has the ops that verification has found, which the analysis need not explain."""
        self._graphs, self._required, self._with_wide_norms = graphs, required, with_wide_norms

    @cached_property
    def reasons(self) -> dict[Node, str]:
        """Why the analysis keeps each op in float32."""
        found = (find_float32_ops(graph, self._with_wide_norms) for graph in self._graphs)
        return {node: reason for reasons in found for node, reason in reasons.items()}

    @cached_property
    def _nodes(self) -> frozenset[Node]:
        return frozenset({*self._required, *self.reasons})

    def __contains__(self, node: object) -> bool:
        return node in self._nodes

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def __hash__(self) -> int:
        return hash(self._nodes)

    @classmethod
    def _from_iterable(cls, nodes: Any) -> frozenset[Any]:
        return frozenset(nodes)
