"""Finds which ops run in integers in the static modes, and the qparams of each of their tensors.

The region starts at the static layers, and spreads forward. An op that is no layer joins it only if all its operands
are in it already, so masks and integer arithmetic never do.

Each op computes in one dtype. That of a layer follows from its mode, and any other op takes the widest of its
operands'. An operand that was written in the other dtype is quantized again for it.
"""

from collections.abc import Collection, Iterable

import torch
from torch.fx import Graph, Node

from lowerkit import ir
from lowerkit.backends.hookspecs import Int8
from lowerkit.ir import op_info
from lowerkit.ir.quantized import QParams
from lowerkit.quantize.calibration.ranges import Ranges
from lowerkit.quantize.layers.precisions import Precisions, is_table
from lowerkit.quantize.layers.roles import Roles, is_join, only_picks_values
from lowerkit.settings import FLOAT, FP16, STATIC_MODES, W8A16

# An op in one of these roles gives its results the qparams of its operands.
KEEPS_QPARAMS = (Int8.SHARES_QPARAMS, Int8.ACTIVATION)


class StaticRegion:
    """The region that spreads out from one graph's static layers."""

    def __init__(self, graph: Graph, precisions: Precisions, roles: Roles, ranges: Ranges) -> None:
        self._layers = {
            node: dtype
            for node in ir.ops(graph)
            if (dtype := STATIC_MODES.get(precisions.get(ir.identity(node), FLOAT))) and not is_table(node)
        }
        self._roles = roles.without({op_id for op_id, precision in precisions.items() if precision in (FLOAT, FP16)})
        self._ranges = ranges
        # These are the ops that run in integers, and their getitems, each with the dtype in which it computes.
        self.nodes: dict[Node, torch.dtype] = {}
        # For each op that puts several tensors on one scale, this is its step over the narrowest one's in int8.
        self.widenings: dict[Node, float] = {}
        # Tensors that must have the same qparams are in one group, and each of them maps to that very list.
        self._groups: dict[Node, list[Node]] = {}
        # A group's qparams cover the ranges of these members. The others hold only values of those.
        self._observed: set[Node] = set()

        self._entries = self._find_entries(graph)
        for node in graph.nodes:
            if self._roles.of(node) in KEEPS_QPARAMS:
                if self._is_fed_integers(node):
                    self._add_sharing_op(node)
            elif node in self._layers or self._follows_its_operands(node):
                self._add_rescaling_op(node)
            if node in self._entries and node not in self._groups:
                self._start_group(node)
        symmetric_layers = [node for node in self._layers if self._roles.of(node) is Int8.SYMMETRIC]
        self._symmetric = {operand for node in symmetric_layers for operand in node.all_input_nodes}
        self._chosen: dict[tuple[int, torch.dtype], QParams] = {}
        # This has every tensor that one of the `nodes` reads or writes, as it is first quantized.
        self.qparams = {
            tensor: self.choose_qparams(tensor, self._dtype_of(tensor))
            for group in self._list_groups(self._groups)
            for tensor in group
        }

    def choose_qparams(self, tensor: Node, dtype: torch.dtype) -> QParams:
        """Return the qparams with which an op that computes in this dtype reads or writes the tensor."""
        group = self._groups[tensor]
        if dtype.itemsize < self._dtype_of(tensor).itemsize and not self._ranges.why_missing(tensor):
            # A layer quantizes it again, and so need not cover the others of its group.
            return QParams.covering(*self._ranges.of(tensor, dtype), dtype)
        if (key := (id(group), dtype)) not in self._chosen:
            choose = QParams.covering if self._symmetric.isdisjoint(group) else QParams.symmetric
            self._chosen[key] = choose(*self._cover(group, dtype), dtype)
        return self._chosen[key]

    def _find_entries(self, graph: Graph) -> dict[Node, torch.dtype]:
        """Return the tensors that must be quantized for a layer to read them, each with the widest dtype of those."""
        fused = {self._fused_activation(node) for node in self._layers if self._roles.of(node) not in KEEPS_QPARAMS}
        entries: dict[Node, torch.dtype] = {}
        for node, dtype in self._layers.items():
            for operand in () if node in fused else self._roles.list_operands(node):
                entries[operand] = _widest([dtype, entries.get(operand, dtype)])
        # A backend without float can take the moves that lead to a layer only if those are in int8 too.
        for node in reversed(ir.ops(graph)):
            is_move = self._roles.needs_int8(node) and op_info.only_moves_data(node)
            if is_move and not entries.keys().isdisjoint(ir.results(node)) and self._has_ranges(node):
                entries = dict.fromkeys(self._roles.list_operands(node), torch.int8) | entries
        return entries

    def _dtype_of(self, tensor: Node) -> torch.dtype:
        return self.nodes.get(tensor) or self._entries[tensor]

    def _choose_dtype(self, node: Node) -> torch.dtype:
        return self._layers.get(node) or _widest(map(self._dtype_of, self._list_fed_operands(node)))

    def _follows_its_operands(self, node: Node) -> bool:
        """Return whether an op that is no layer, such as an `add`, runs in integers because its operands do."""
        if self._roles.of(node) is not Int8.RESCALES or self._roles.needs_int8(node):
            return False
        return self._is_fed_integers(node) and not _has_number_operand(node)

    def _is_fed_integers(self, node: Node) -> bool:
        operands = self._list_fed_operands(node)
        if not operands or not all(operand in self._groups for operand in operands):
            return False
        return self._has_ranges(node) and self._can_compute_in(node, self._choose_dtype(node))

    def _can_compute_in(self, node: Node, dtype: torch.dtype) -> bool:
        return dtype == torch.int8 or self._roles.has_mode(node, W8A16)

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
        self.nodes |= dict.fromkeys([node, last, *ir.results(last)], self._choose_dtype(node))
        for result in ir.results(last):
            self._start_group(result)

    def _add_sharing_op(self, node: Node) -> None:
        self.nodes |= dict.fromkeys([node, *ir.results(node)], self._choose_dtype(node))
        group, *other_groups = self._list_groups(self._list_fed_operands(node))
        widths = [self._measure_width(one) for one in (group, *other_groups)] if is_join(node) else []
        for member in [*(member for other in other_groups for member in other), *ir.results(node)]:
            group.append(member)
            self._groups[member] = group
        if not only_picks_values(node):
            self._observed.update(ir.results(node))
        if narrowest := min(filter(None, widths), default=0):
            steps_in_one_of_int8 = 256 ** (self.nodes[node].itemsize - 1)
            self.widenings[node] = self._measure_width(group) / narrowest / steps_in_one_of_int8

    def _start_group(self, tensor: Node) -> None:
        self._groups[tensor] = [tensor]
        self._observed.add(tensor)

    def _list_groups(self, tensors: Collection[Node]) -> list[list[Node]]:
        """Return the groups of these tensors, each once."""
        return list({id(self._groups[tensor]): self._groups[tensor] for tensor in tensors}.values())

    def _cover(self, group: Collection[Node], dtype: torch.dtype) -> tuple[float, float]:
        ranges = [self._range_of(tensor, dtype) for tensor in group if tensor in self._observed]
        return min(low for low, _ in ranges), max(high for _, high in ranges)

    def _measure_width(self, group: Collection[Node]) -> float:
        low, high = self._cover(group, torch.int8)
        return max(high, 0) - min(low, 0)

    def _range_of(self, tensor: Node, dtype: torch.dtype) -> tuple[float, float]:
        role = self._roles.of(tensor)
        if isinstance(role, QParams) and tensor in self._layers:  # Its kernel has fixed qparams.
            return role.range
        return self._ranges.of(tensor, dtype)


def _widest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: dtype.itemsize)


def _has_number_operand(node: Node) -> bool:
    named = ir.arguments(node)
    operands = [named[name] for name in ("self", "other") if name in named]
    return named.get("alpha", 1) != 1 or not all(isinstance(operand, Node) for operand in operands)
