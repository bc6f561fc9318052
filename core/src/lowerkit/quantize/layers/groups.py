"""Groups the layers whose precision changes together, and tells what each group takes in bytes and in arithmetic."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import OpId, op_info
from lowerkit.ir.weights import memory
from lowerkit.quantize.layers.precisions import Layer, Precisions, is_table, read_weight
from lowerkit.quantize.layers.weights import Int4Format
from lowerkit.settings import FLOAT, FP16, INT4, INT8, INT8_DYNAMIC, W8A16


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """The layers that share a weight, which would otherwise be stored twice. An op without one stands alone."""

    nodes: Sequence[Node]
    # The precision of its layers. That of a table among them follows from this.
    precision: str

    @property
    def flops(self) -> int:
        return sum(map(op_info.flops, self.nodes))

    def in_precision(self, precision: str) -> dict[OpId, str]:
        """Return the precision of each op, if the group has this one. A table has no activation to differ in."""
        of_tables = INT8 if precision in (INT8_DYNAMIC, W8A16) else precision
        return {ir.identity(node): of_tables if is_table(node) else precision for node in self.nodes}

    def read_precisions(self, precisions: Precisions) -> dict[OpId, str]:
        """Return the part of `precisions` that is the group's. A join, which is no layer, is in int8."""
        return {op_id: precisions.get(op_id, INT8) for op_id in map(ir.identity, self.nodes)}

    def make_layers(self, precision: str, reason: str) -> dict[OpId, Layer]:
        precisions = self.in_precision(precision)
        return {
            op_id: Layer(node, precisions[op_id], reason) for op_id, node in zip(precisions, self.nodes, strict=True)
        }

    def count_bytes(self, precision: str, int4: Int4Format) -> int:
        """Return the size of the group's weight in this precision, with its scales."""
        if not _has_weight(self.nodes[0]):
            return 0
        data, channel_dim = read_weight(self.nodes[0])
        if precision == INT4:
            return int4.count_bytes(data.numel())
        if precision in (INT8, W8A16, INT8_DYNAMIC):
            return data.numel() + 4 * data.shape[channel_dim]
        return data.numel() * (2 if precision == FP16 else 4)


def group_layers(layers: Iterable[Layer]) -> list[LayerGroup]:
    """Return the groups of the layers that are not in float."""
    by_weight: Mapping[Hashable, list[Layer]] = defaultdict(list)
    for layer in layers:
        if layer.precision != FLOAT:
            weight = memory(read_weight(layer.node)[0]) if _has_weight(layer.node) else layer.node
            by_weight[weight, layer.precision == INT4, layer.precision == FP16].append(layer)
    groups = []
    for members in by_weight.values():
        leader = next((layer for layer in members if not is_table(layer.node)), members[0])
        groups.append(LayerGroup([layer.node for layer in members], leader.precision))
    return groups


def _has_weight(node: Node) -> bool:
    return node.target in op_info.WEIGHTED and op_info.weight_of(node) is not None
