"""How much RAM a partition's tensors need."""

import math
from collections.abc import Sequence

from lowerkit.plugin import Stored, example
from lowerkit_nxp.tflite import ALIGNMENT


def arena_bytes(nodes: Sequence[Stored], outputs: Sequence[Stored]) -> int:
    """The most that is alive at once. Only NXP's converter knows what Neutron's own tiling adds or saves."""
    last_use = {operand: node for node in nodes for operand in node.inputs}
    sizes = {
        node: -(-math.prod(map(example, node.shape)) // ALIGNMENT) * ALIGNMENT for node in nodes if node.data is None
    }
    alive = peak = sum(size for node, size in sizes.items() if not node.inputs)
    for node in (node for node in nodes if node.inputs):
        alive += sizes[node]
        peak = max(peak, alive)
        alive -= sum(sizes.get(x, 0) for x in set(node.inputs) if last_use[x] is node and x not in outputs)
    return peak
