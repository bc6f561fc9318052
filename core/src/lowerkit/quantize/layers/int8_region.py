"""Finds which ops run in int8 in static quantization, and the scale and zero point of each of their tensors.

The region starts at the static layers, and spreads forward. An op that is no layer joins it only if all its operands
are in int8 already, so masks and integer arithmetic never do.
"""

from collections.abc import Collection

from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.backends.hookspecs import Int8
from lowerkit.ir import op_info
from lowerkit.ir.quantized import QParams
from lowerkit.quantize.calibration.ranges import Ranges
from lowerkit.quantize.layers.precisions import Precisions, is_table
from lowerkit.quantize.layers.roles import Roles, is_join, only_picks_values
from lowerkit.settings import FLOAT, FP16, INT8

# An op in one of these roles gives its results the qparams of its operands.
KEEPS_QPARAMS = (Int8.SHARES_QPARAMS, Int8.ACTIVATION)


class Int8Region:
    """The region that spreads out from one graph's layers in static int8."""

    def __init__(self, graph: Graph, precisions: Precisions, roles: Roles, ranges: Ranges) -> None:
        self._layers = {x for x in ir.ops(graph) if precisions.get(ir.identity(x)) == INT8 and not is_table(x)}
        self._roles = roles.without({op_id for op_id, precision in precisions.items() if precision in (FLOAT, FP16)})
        self._ranges = ranges
        # These are the ops that run in int8, and their getitems.
        self.nodes: set[Node] = set()
        # For each op that puts several tensors on one scale, this is the factor by which the narrowest range grows.
        self.widenings: dict[Node, float] = {}
        # Tensors that must have the same qparams are in one group, and each of them maps to that very list.
        self._groups: dict[Node, list[Node]] = {}
        # A group's qparams cover the ranges of these members. The others hold only values of those.
        self._observed: set[Node] = set()

        entries = self._find_entries(graph)
        for node in graph.nodes:
            if self._roles.of(node) in KEEPS_QPARAMS:
                if self._is_fed_int8(node):
                    self._add_sharing_op(node)
            elif node in self._layers or self._follows_its_operands(node):
                self._add_rescaling_op(node)
            if node in entries and node not in self._groups:
                self._start_group(node)
        # This has every tensor that one of the `nodes` reads or writes in int8.
        self.qparams = self._choose_qparams()

    def _find_entries(self, graph: Graph) -> set[Node]:
        """Return the tensors that must be in int8 for a layer to read them, whatever computes them."""
        fused = {self._fused_activation(node) for node in self._layers if self._roles.of(node) not in KEEPS_QPARAMS}
        entries = {x for node in self._layers if node not in fused for x in self._roles.list_operands(node)}
        # A backend without float can take the moves that lead to a layer only if those are in int8 too.
        for node in reversed(ir.ops(graph)):
            is_move = self._roles.needs_int8(node) and op_info.only_moves_data(node)
            if is_move and not entries.isdisjoint(ir.results(node)) and self._has_ranges(node):
                entries.update(self._roles.list_operands(node))
        return entries

    def _follows_its_operands(self, node: Node) -> bool:
        """Return whether an op that is no layer, such as an `add`, runs in int8 because its operands are."""
        if self._roles.of(node) is not Int8.RESCALES or self._roles.needs_int8(node):
            return False
        return self._is_fed_int8(node) and not _has_number_operand(node)

    def _is_fed_int8(self, node: Node) -> bool:
        operands = self._list_fed_operands(node)
        return bool(operands) and all(operand in self._groups for operand in operands) and self._has_ranges(node)

    def _list_fed_operands(self, node: Node) -> list[Node]:
        # A backend without float quantizes an op's constants itself. On another, a constant keeps the op in float.
        return self._roles.list_operands(node) if self._roles.needs_int8(node) else node.all_input_nodes

    def _has_ranges(self, node: Node) -> bool:
        return not any(map(self._ranges.why_missing, self._roles.list_observed(node)))

    def _fused_activation(self, node: Node) -> Node | None:
        """Return the ReLU or other clamp that is the op's only reader. Integer kernels apply one for free."""
        [user, *other_users] = node.users
        if other_users or self._roles.of(user) is not Int8.ACTIVATION or self._ranges.why_missing(user):
            return None
        return user

    def _add_rescaling_op(self, node: Node) -> None:
        # The result is rounded only after a fused activation, and so over that one's range.
        last = self._fused_activation(node) or node
        self.nodes.update([node, last, *ir.results(last)])
        for result in ir.results(last):
            self._start_group(result)

    def _add_sharing_op(self, node: Node) -> None:
        self.nodes.update([node, *ir.results(node)])
        group, *other_groups = self._list_groups(self._list_fed_operands(node))
        widths = [self._measure_width(one) for one in (group, *other_groups)] if is_join(node) else []
        for member in [*(member for other in other_groups for member in other), *ir.results(node)]:
            group.append(member)
            self._groups[member] = group
        if not only_picks_values(node):
            self._observed.update(ir.results(node))
        if narrowest := min(filter(None, widths), default=0):
            self.widenings[node] = self._measure_width(group) / narrowest

    def _start_group(self, tensor: Node) -> None:
        self._groups[tensor] = [tensor]
        self._observed.add(tensor)

    def _list_groups(self, tensors: Collection[Node]) -> list[list[Node]]:
        """Return the groups of these tensors, each once."""
        return list({id(self._groups[tensor]): self._groups[tensor] for tensor in tensors}.values())

    def _choose_qparams(self) -> dict[Node, QParams]:
        symmetric_layers = [node for node in self._layers if self._roles.of(node) is Int8.SYMMETRIC]
        symmetric = {operand for node in symmetric_layers for operand in node.all_input_nodes}
        qparams = {}
        for group in self._list_groups(self._groups):
            low, high = self._cover(group)
            chosen = QParams.covering(low, high) if symmetric.isdisjoint(group) else QParams.symmetric(low, high)
            qparams.update(dict.fromkeys(group, chosen))
        return qparams

    def _cover(self, group: Collection[Node]) -> tuple[float, float]:
        ranges = [self._range_of(tensor) for tensor in group if tensor in self._observed]
        return min(low for low, _ in ranges), max(high for _, high in ranges)

    def _measure_width(self, group: Collection[Node]) -> float:
        low, high = self._cover(group)
        return max(high, 0) - min(low, 0)

    def _range_of(self, tensor: Node) -> tuple[float, float]:
        role = self._roles.of(tensor)
        if isinstance(role, QParams) and tensor in self._layers:  # Its kernel has fixed qparams.
            return role.range
        return self._ranges.of(tensor)


def _has_number_operand(node: Node) -> bool:
    named = ir.arguments(node)
    operands = [named[name] for name in ("self", "other") if name in named]
    return named.get("alpha", 1) != 1 or not all(isinstance(operand, Node) for operand in operands)
