"""Cuts a partition with many weights into several, for a delegate that holds all of its weights twice while it loads.

A cut is made only where it costs next to nothing: at one tensor, which needs no change of layout, and which the
backend could not have fused away.
"""

from collections.abc import Collection, Iterator
from itertools import accumulate, pairwise

from torch.fx import Node

from lowerkit import ir
from lowerkit.ir import op_info
from lowerkit.ir.quantized import DEQUANTIZE, QUANTIZE, ROUND_ROWS
from lowerkit.ir.types import Formats, contiguous
from lowerkit.ir.weights import memory
from lowerkit.placement.partition import Step

# Each part has at least this many bytes of weights.
_LEAST_BYTES = 8_000_000
# Each part has at least this share of the partition's weights.
_LEAST_SHARE = 0.05


def split_by_weights(step: Step, formats: Formats, followers: Collection[Node]) -> list[Step]:
    """Return the parts of a partition, in order. `followers` are the ops that must stay with an earlier one."""
    uses = _find_uses_of_weights(step)
    added = [0] * len(step.nodes)
    for size, first, _ in uses:
        added[first] += size
    # This has the bytes of the weights that are read up to each node.
    totals = list(accumulate(added))
    least = max(_LEAST_BYTES, _LEAST_SHARE * totals[-1])
    if totals[-1] < 2 * least:
        return [step]
    # A weight that two parts read would be packed for each.
    within_uses = {index for _, first, last in uses for index in range(first, last)}
    starts, before = [0], 0
    for index in _find_cut_points(step, formats):
        is_free = index not in within_uses and step.nodes[index + 1] not in followers
        if is_free and min(totals[index] - before, totals[-1] - totals[index]) >= least:
            starts.append(index + 1)
            before = totals[index]
    return [Step(step.backend, step.nodes[start:end]) for start, end in pairwise([*starts, len(step.nodes)])]


def _find_uses_of_weights(step: Step) -> list[tuple[int, int, int]]:
    """Return the bytes of each layer's weight, with the positions of the first and the last node that read it."""
    uses: dict[object, tuple[int, int, int]] = {}
    for index, node in enumerate(step.nodes):
        if weight := _weight_of(node):
            data, quantized = ir.constant_data(weight), ir.quantized_weight(weight)
            size = data.numel() * quantized.bits // 8 if quantized else data.nbytes
            _, first, _ = uses.get(memory(data), (size, index, index))
            uses[memory(data)] = size, first, index
    return list(uses.values())


def _find_cut_points(step: Step, formats: Formats) -> Iterator[int]:
    """Yield each position after which the only activation still to be read is the new one, and may cross a border.

    An activation is what has been through a layer. A mask, which every layer reads, is none.
    """
    last_reader = {operand: index for index, node in enumerate(step.nodes) for operand in node.all_input_nodes}
    live: set[Node] = set()
    for index, node in enumerate(step.nodes):
        if _weight_of(node) or not live.isdisjoint(node.all_input_nodes):
            live.add(node)
        live = {activation for activation in live if last_reader.get(activation, 0) > index}
        if live == {node} and _may_cross(node, formats):
            yield index


def _may_cross(node: Node, formats: Formats) -> bool:
    [result, *others] = ir.tensors(ir.value(node))
    is_contiguous = formats.get(node, contiguous(result.dim())) == contiguous(result.dim())
    is_quantized = node.target in (QUANTIZE, DEQUANTIZE, ROUND_ROWS) or any(x.target is QUANTIZE for x in node.users)
    could_be_fused = len(node.users) == 1 and not any(_weight_of(x) or x.target is ROUND_ROWS for x in node.users)
    return is_contiguous and not (others or ir.getitems(node) or is_quantized or could_be_fused)


def _weight_of(node: Node) -> Node | None:
    weight = None if ir.is_getitem(node) else op_info.weight_of(node)
    return weight.node if weight else None
